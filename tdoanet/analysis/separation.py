"""One source's sound, from channels that are lined up on it.

A mask gives the source's share of each cell of the spectrogram, from which its steering vector is learnt. A small array
then steers nulls at all else (the MVDR beamformer). Far recorders get the multichannel Wiener filter: the combination
that comes nearest to the masked best channel, which is that channel where nothing coheres.

Spectra are ``(bins, sensors, frames)``.
"""

from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn import functional

from tdoanet import dsp
from tdoanet.spectrogram import noise_floor

OVERLAP = 4  # frames over each sample, of which every other is independent
ITERATIONS = 6  # of each fit; more change the sound by under a decibel
DIRECT_SHARE = 0.7  # of a source's sound, in the prior. The rest comes from all round.
PRIOR_FRAMES = 8  # The geometry counts for as much as so many frames of a source's own sound.
UNLISTED = 0.02  # the odds that a source sounds where it has no row, and the weight of such frames in its filter
LOADING = 1e-5  # of a covariance's diagonal: microphones match no better than 50 dB
POOL = (3, 5)  # bins and frames, over which a cell's power is steady to about 2.5 dB
FLOOR_FRAMES, FLOOR_BIAS = 8, 1.5  # The noise floor of pooled powers over so many frames is their mean over this.
FADING = (
    15.0  # times by which echoes and a source's beam may make a cell louder at one recorder than the others suggest
)
BEAM = 4.0  # times by which a source may be louder towards one recorder than towards most
LOUDEST = 0.05  # of a sound's cells: these show how loud it is at each recorder
SKIRT = 0.15  # Outside its band a sound is taken to have halved at this logarithm of the ratio of frequencies.
HARMONIC = 0.7  # the correlation with a band's amplitude from which sound outside it is kept whole
SILENCE = 1e-20  # a power far under the noise of any recording that peaks at 1
LEAKS = 4.0  # A cell of the beam is another sound's up to this many times the mean that those leak into it.
STEADY = 1.25  # A sound that is not this many times louder than the moments round it goes on through them.


class Mask(NamedTuple):
    share: Tensor  # (bins, sensors or 1, frames)
    reference: int  # the sensor that hears the source best
    noise: Tensor | None = None  # (bins, sensors): the steady background's power, at recorders that are far apart
    silent: Tensor | None = None  # (frames,): 1 where the source has no row, at a small array


class Voice(NamedTuple):
    """What the rows say of a source."""

    steering: Tensor  # (bins, sensors): how its direct sound reaches the lined-up channels
    active: Tensor  # (frames,)


def mask_by_phases(spectra: Tensor, voices: Sequence[Voice], diffuse: Tensor) -> Mask:
    """For the first of ``voices``, at a small array whose coherence in a diffuse field is ``(bins, sensors, sensors)``.

    Each cell belongs to one voice or to the background, each a complex angular central Gaussian with a covariance at
    every frequency (guided source separation). Those are learnt, so they take in the room's echoes and the
    microphones' gains. The geometry is their prior, and the rows say when each voice is likely.
    """
    count, eye = spectra.shape[1], torch.eye(spectra.shape[1], device=spectra.device)
    units = spectra * (dsp.power(spectra).sum(1, keepdim=True) + SILENCE).rsqrt()
    direct = [voice.steering[..., None] * voice.steering[:, None].conj() for voice in voices]
    prior = torch.stack([*(DIRECT_SHARE * one + (1 - DIRECT_SHARE) * diffuse for one in direct), diffuse + 0j], 1)
    listed = torch.stack([*(voice.active for voice in voices), torch.ones_like(voices[0].active)]).clamp(min=UNLISTED)
    step = dsp.at_once(len(listed) * count * spectra.shape[2], spectra)
    covariance, weights, share = prior.clone(), listed, torch.empty_like(units.real[:, :1])
    for iteration in range(ITERATIONS + 1):
        factor = torch.linalg.cholesky(covariance + LOADING * count * eye)
        whitening, widths = torch.linalg.inv(factor).flatten(1, 2), factor.diagonal(0, -2, -1).real.log().sum(-1)
        totals, log_weights = torch.zeros_like(weights), weights.log()
        for bins in (slice(first, first + step) for first in range(0, len(units), step)):
            distances = dsp.power(whitening[bins] @ units[bins]).unflatten(1, (-1, count)).sum(2) + 1e-10
            posterior = (log_weights - count * distances.log() - 2 * widths[bins, :, None]).softmax(1)
            if iteration == ITERATIONS:
                share[bins] = posterior[:, :1]
                continue
            totals += posterior.sum(0)
            weighted = torch.view_as_real(units[bins])[:, None] * (posterior / distances)[:, :, None, :, None]
            scatter = (torch.view_as_complex(weighted).flatten(1, 2) @ units[bins].mH).unflatten(1, (-1, count))
            scatter = scatter * count / (scatter.diagonal(0, -2, -1).real.sum(-1)[..., None, None] + SILENCE)
            frames = posterior.sum(-1)[..., None, None]
            covariance[bins] = (frames * scatter + PRIOR_FRAMES * prior[bins]) / (frames + PRIOR_FRAMES)
        weights = (totals / len(units) + UNLISTED**2) * listed
    return Mask(share, 0, silent=1 - voices[0].active)


def mask_by_levels(spectra: Tensor, voice: Voice, frames: Tensor, outside: Tensor) -> Mask:
    """At recorders so far apart that only their levels agree. The source's gains are measured in these ``frames``.

    ``outside`` ``(bins,)`` is how far each lies outside the source's band, as the logarithm of a ratio of frequencies.
    The source is in every channel at the same moment, so the channel in which a cell is weakest bounds it in all. What
    exceeds that is a sound nearer to some other recorder.
    """
    active, inside, padding = frames > 0, outside <= outside.min(), [side // 2 for side in POOL]
    power = functional.avg_pool2d(dsp.power(spectra).transpose(0, 1), POOL, 1, padding, count_include_pad=False)
    is_off = functional.max_pool1d((power.amax(1) <= SILENCE).float(), 2 * FLOOR_FRAMES + 1, 1, FLOOR_FRAMES) > 0
    own, spreading = (power := power + SILENCE)[:, inside][..., active], dsp.power(voice.steering[0])
    gains, floor = _gains(own.flatten(1), spreading), _floor(power, (voice.active == 0) & ~is_off, active, inside)
    is_steady = floor is None
    floor = (_unshared(spectra[..., active], inside) if floor is None else floor) + SILENCE

    bounds = functional.max_pool2d(power, POOL, 1, padding) / gains[:, None, None]
    bound = FADING * gains[:, None, None] * bounds.masked_fill(is_off[:, None], torch.inf).amin(0)
    # Harmonics lie outside a band, and rise and fall with what is in it.
    broad = functional.avg_pool2d(power, (2 * (reach := len(inside) // 32) + 1, 1), 1, (reach, 0))
    together = (_swings(broad) @ _swings(power[:, inside].sum(1))[..., None] / HARMONIC).clamp(0, 1)
    share = bound.minimum((power - floor).clamp(min=0)) / power
    share = share * torch.maximum(1 / (1 + (outside[:, None] / SKIRT) ** 2), together**4)

    # A recorder that seems far louder than its range allows has another source beside it.
    plausible = BEAM * spreading * (gains / spreading).median()
    signal = gains.minimum(plausible) * (1 - floor[:, inside].sum((1, 2)) / own.mean(-1).sum(1)).clamp(min=UNLISTED)
    others = 1.0 if is_steady else ((1 - share[:, inside][..., active]) * own).sum((1, 2))
    return Mask(share.transpose(0, 1), int((signal * spreading.sqrt() / others).argmax()), floor[..., 0].T)


def _gains(cells: Tensor, spreading: Tensor) -> Tensor:
    """The source's relative power at each sensor, from those of ``(sensors, cells)`` that are loud at all of them."""
    levels, gains = cells.log(), spreading.log()[:, None]
    for _ in range(ITERATIONS):
        loud = levels[:, (levels - gains).amin(0).topk(max(1, round(LOUDEST * levels.shape[1]))).indices]
        gains = (loud - loud.mean(0)).median(1, keepdim=True).values
    return gains.exp().flatten()


def _floor(power: Tensor, is_quiet: Tensor, active: Tensor, inside: Tensor) -> Tensor | None:
    """``(sensors, bins, 1)``: the background in the quiet frames. None if the source may go on through them."""
    if (is_quiet.sum(1) < 2 * FLOOR_FRAMES).any():
        return None
    floor, in_band = FLOOR_BIAS * noise_floor(power.mT, is_quiet[..., None], FLOOR_FRAMES).mT, power[:, inside].sum(1)
    is_louder = in_band[:, active].mean(1) > STEADY * floor[:, inside].sum((1, 2))
    has_peak = in_band[:, active].amax(1) > STEADY * (in_band * is_quiet).amax(1)
    return floor if (is_louder | has_peak).any() else None


def _unshared(spectra: Tensor, inside: Tensor) -> Tensor:
    """``(sensors, bins, 1)``: the noise under a steady sound, as the power that the other channels do not predict.

    That holds only where the sound coheres. If most of every channel is its own, nothing is known to be noise.
    """
    covariance, spare = _covariance(spectra, 1.0), 1 - OVERLAP / 2 * spectra.shape[1] / spectra.shape[2]
    alone = 1 / torch.linalg.inv(covariance).diagonal(0, 1, 2).real / max(spare, UNLISTED)
    coheres = (2 * alone[inside].sum(0) < covariance.diagonal(0, 1, 2).real[inside].sum(0)).any()
    return (alone * coheres / spectra.shape[2]).float().T[..., None]


def _covariance(spectra: Tensor, weights: Tensor | float) -> Tensor:
    """``(bins, sensors, sensors)``, summed over the frames, and loaded so that it has an inverse."""
    covariance = ((spectra * weights) @ spectra.mH).to(torch.cdouble)
    covariance.diagonal(0, 1, 2).mul_(1 + LOADING).add_(SILENCE)
    return covariance


def _swings(power: Tensor) -> Tensor:
    """Amplitudes along the last axis, whose dot products are correlations."""
    amplitude = power.sqrt()
    return functional.normalize(amplitude - amplitude.mean(-1, keepdim=True), dim=-1, eps=SILENCE)


def filtered(spectra: Tensor, mask: Mask, active: Tensor) -> tuple[Tensor, Tensor]:
    """The source ``(bins, frames)`` as its reference sensor hears it, and its power ``(sensors, frames)`` at each.

    Its subspace is fitted to the ``active`` frames: the strongest eigenvector of its covariance, and any that noise
    does not reach (the Marchenko-Pastur edge).
    """
    share, weights = mask.share[:, min(mask.reference, mask.share.shape[1] - 1)], active.clamp(min=UNLISTED**2)
    noise = torch.ones_like(spectra.real[..., :1]) if mask.noise is None else mask.noise[..., None].sqrt()
    own, whitened = (share * weights)[:, None], spectra / noise
    frames = own.sum(-1) + SILENCE
    values, vectors = torch.linalg.eigh(((whitened * own) @ whitened.mH).to(torch.cdouble) / frames[..., None])
    if mask.silent is not None:
        source, gains = _distortionless(spectra, vectors[..., -1:], share, mask.silent), vectors[..., -1].to(spectra)
        return source * gains[:, mask.reference, None], dsp.power(gains).T @ dsp.power(source)
    edge = (1 + (OVERLAP / 2 * spectra.shape[1] / frames).sqrt()) ** 2
    is_kept = (values == values[:, -1:]) | (values > edge)
    images = noise * (((vectors * is_kept[:, None]) @ vectors.mH).to(spectra.dtype) @ whitened)
    wanted = spectra @ (weights * share * images[:, mask.reference]).conj()[..., None]
    taps = torch.linalg.solve(_covariance(spectra, weights), wanted.to(torch.cdouble)).to(spectra.dtype)
    return (taps.mH @ spectra)[:, 0] * share.sqrt(), (mask.share * dsp.power(images)).sum(0)


def _distortionless(spectra: Tensor, steering: Tensor, share: Tensor, silent: Tensor) -> Tensor:
    """The sound along ``steering``. The nulls are fitted to the ``silent`` frames, or they would cancel it too."""
    others = (1 - share) * (silent + UNLISTED)
    taps = torch.linalg.solve(_covariance(spectra, others[:, None]), steering)
    beam = ((taps / (steering.mH @ taps)).mH.to(spectra.dtype) @ spectra)[:, 0]
    # A mask loses the cells that two sounds fill alike. They are kept wherever the beam is louder than its leaks.
    power, rest = dsp.power(beam) + SILENCE, (1 - share) * dsp.power(spectra).mean(1)
    others = (1 - share) * (silent + UNLISTED**2)
    leak = (others * power).sum(1, keepdim=True) / ((others * rest).sum(1, keepdim=True) + SILENCE)
    return beam * torch.maximum(share.sqrt(), 1 - LEAKS * leak * rest / power)
