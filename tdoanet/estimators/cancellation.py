"""Cancels an interferer that several channels hold with no delay between them.

Each cell of a short-time spectrum is one common signal ``c`` of power ``P`` with real gains ``g``, among private
signals ``n`` of powers ``D``. The estimate of ``c`` with the least variance is

    ĉ = Σ (g_i / D_i) · x_i / s,    s = Σ g_i² / D_i,    x_i = g_i · c + n_i.

It also holds private signal of power ``1 / s``. Subtracting all of ``g · ĉ`` would therefore mix the channels, and
leave a negative peak at lag 0. So the Wiener share ``1 / (1 + sP)`` of ``ĉ`` stays, and unrelated noise stands in
for the rest of the private part: the channels come out uncorrelated, each at its private level.
"""

import math

import torch
import torch.nn.functional as F
from torch import Tensor

from tdoanet import dsp
from tdoanet.spectrogram import Spectrogram

FRAME = 512  # samples: enough bins for one frame to show a click
FRAMES, BINS = 3, 17  # Powers are averaged over so many, which are about 30 independent cells.
BURST_BINS = 65  # A burst must stand out over so many: more than a voice's harmonics or formants fill.
BURST_RATIO = 2.0  # times the power that the private signals explain
CLICK_RATIO = 30.0  # the same in a compact array's upper octave, which a sound a tenth of a sample off lag 0 can reach
PAUSES = 0.25  # of the frames: in so many a talker leaves each frequency empty
CHANCE_POWER = 2.5  # times that quantile: the most that an interferer's averaged power reaches by chance
MATCHING = 1e-2  # A recorder's channels differ in response by this share of the power, which limits subtraction.
ORIGIN = 0.05  # of the others' private power: a channel with less is the interferer itself
OVERLAP_LOSS = 1.06  # Cells that are scaled one by one lose this factor of power where their frames overlap.
SILENCE = 17  # samples: so many zeros in a row are no signal
TINY = 1e-20  # of power, for signals of unit variance


def cancel(signals: Tensor, signs: Tensor, *, steady: bool, compact: bool, seed: int) -> Tensor:
    """``(sensors, samples)`` without the interferer that they all hold.

    Args:
        signals: Finite.
        signs: ``(sensors,)``: the polarity in which each holds it.
        steady: Whether it lasts, or only comes in bursts.
        compact: Whether the sensors are so close that a sound is nearly common too.
        seed: Of the noise that fills in.
    """
    recorded = F.max_pool1d((signals != 0).to(signals.dtype), SILENCE, 1, SILENCE // 2)
    centred = (
        signals
        - recorded * signals.detach().where(recorded > 0, math.nan).nanmedian(-1, keepdim=True).values.nan_to_num()
    )
    scale = centred.detach().std(-1, keepdim=True) * signs[:, None]
    if not scale.all():
        return signals
    centred = centred / scale
    frames = Spectrogram(1.0, FRAME)
    spectra = frames.spectra(centred)
    gains, private = _factor(spectra.detach())
    if not gains.min() > 0:  # no cell holds one signal in all of these channels
        return signals
    if private.min() < ORIGIN * private.median() and steady and not compact:  # one channel leaks into the others
        origin = private.argmin()
        shares = (gains / gains[origin]).index_fill(0, origin, 0)
        return signals - shares[:, None] * centred[origin] * scale
    noise = torch.randn(signals.shape[-1], generator=torch.Generator().manual_seed(seed), dtype=torch.float32)
    filling = frames.spectra(noise.to(signals)) / frames.window(signals).norm()
    part = _interference(spectra, gains[:, None, None], filling, steady, compact)
    return signals - recorded * frames.signals(part, signals.shape[-1]) * scale


def _smooth(values: Tensor, frames: int = FRAMES, bins: int = BINS) -> Tensor:
    """The mean over neighbouring cells of ``(..., frames, bins)``."""
    padded = F.pad(values.reshape(-1, *values.shape[-2:]), (bins // 2,) * 2 + (frames // 2,) * 2, mode="replicate")
    return padded.unfold(-2, frames, 1).mean(-1).unfold(-1, bins, 1).mean(-1).view_as(values)


def _factor(spectra: Tensor) -> tuple[Tensor, Tensor]:
    """``g`` and ``D / g²``, from the cells of ``(sensors, frames, bins)`` in which the phases agree best."""
    sensors, power = len(spectra), dsp.power(spectra) + TINY
    agreement = (dsp.power((spectra * power.rsqrt()).sum(0)) - sensors) / (sensors * (sensors - 1))
    agreement = _smooth(agreement).clamp(0, 1)
    weights = agreement.square() / (1 + MATCHING - agreement) / _smooth(power.sum(0))
    parts = torch.view_as_real(spectra * weights.sqrt()).flatten(1).double()
    covariance = parts @ parts.T
    # The diagonal holds the private signals too, so only the rest is fitted.
    gains, others = covariance.diagonal().sqrt(), 1 - torch.eye(sensors, dtype=parts.dtype, device=parts.device)
    for _ in range(30):
        gains = (gains + (covariance * others) @ gains / (others @ gains.square())) / 2
    return (gains / gains.norm()).to(power.dtype), covariance.diagonal() / gains.square() - 1


def _interference(spectra: Tensor, gains: Tensor, noise: Tensor, steady: bool, compact: bool) -> Tensor:
    """What to subtract from ``(sensors, frames, bins)``. ``noise`` is ``(frames, bins)`` of unit power."""
    cells = spectra.detach()
    private = _smooth(dsp.power(cells)) + TINY
    for refine in (True, True, False):
        precision = (gains.square() / private).sum(0)
        weights = gains / (private * precision)
        common = (weights * cells).sum(0)
        residual = dsp.power(cells - gains * common)
        if refine:  # a channel's own share in ĉ hides that much of its private power
            private = _smooth(residual) / (1 - gains * weights).clamp(min=1e-3) + 1e-8 * private.amax(0) + TINY

    power, ratio = _smooth(dsp.power(common)), _smooth(dsp.power(common) * precision)
    excess = power - 1 / precision
    if compact:  # a sound is nearly common too, so a lasting interferer is measured in the pauses
        lasting = excess.quantile(PAUSES, 0) * steady
        upper = (ratio / (1 + precision * lasting.relu()))[:, FRAME // 4 :]
        burst = (upper + TINY).log().mean(-1, keepdim=True) > math.log(CLICK_RATIO)
    else:  # and here, where the private signals are weakest
        trust = F.normalize((precision.double().square() * (power > TINY)), p=1, dim=0).to(power.dtype)
        lasting = (excess * trust).sum(0) * steady
        burst = _smooth((ratio + TINY).log(), 1, BURST_BINS) > math.log(BURST_RATIO)
    # A sound that reaches some of the sensors at once raises ĉ too, but is not shared by every neighbouring pair.
    scaled = cells / gains
    shared = _smooth((scaled * scaled.roll(1, 0).conj()).real * precision, FRAMES, BURST_BINS).amin(0)
    interferer = excess.where(burst & (shared > (_smooth(ratio, 1, BURST_BINS) - 1) / 3), lasting)

    # Between a voice's harmonics the private level is far below its mean, and the residual shows by how much.
    level = (residual / private).sum(0) / ((len(spectra) - 1) * precision)
    wanted = _smooth(level, 3, 3) + TINY
    level = _smooth(level, 1, 3)
    interferer = interferer.maximum(-wanted / 4)  # chance goes both ways, and cutting it off would be a bias
    if compact:
        wanted = wanted.maximum(power - CHANCE_POWER * interferer.relu())
    kept = wanted / (wanted + interferer)
    kept = kept.minimum(kept.sqrt())
    fill = noise * ((1 - kept).relu() * level).sqrt()
    if steady and not compact:  # what the estimates' own noise leaves would add up over a long window
        found, due = (
            _smooth((part * precision).mean(0, keepdim=True), 1) for part in (dsp.power(kept * common + fill), level)
        )
        balance = (OVERLAP_LOSS * due / (found + TINY)).sqrt().clamp(0.7, 1.4)
        kept, fill = kept * balance, fill * balance
    part = gains * ((1 - kept) * (weights * spectra).sum(0) - fill)
    if compact:
        return part
    # Channels never match exactly, so a burst far above the usual level leaves a remnant in all of them at once.
    remnant = MATCHING * gains.square() * (power - power.median(0).values).relu()
    remnant = remnant.minimum((private - private.median(1, keepdim=True).values).relu())
    return part + (1 - (1 - remnant / private).sqrt()) * (spectra - part)
