"""Common-mode interference: what reaches several channels by wire, such as a click, hum, noise or crosstalk.

A wire differs from a path through air or water in three ways.

1. It takes no time. The channels' cross-spectrum is real at every frequency, which puts its peak within a few
   hundredths of a sample of lag 0. In air that is a millimetre: a source near the centre of an array is far from it.
2. Nothing follows it. A sound that does reach several sensors at once is followed by echoes, which differ among them.
3. Sensors that are not on the wire never get it. A sound reaches them at another time.
"""

import itertools
import math
from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from tdoanet import dsp
from tdoanet.estimators import gcc
from tdoanet.estimators.cancellation import FRAME, cancel
from tdoanet.estimators.checks import condition
from tdoanet.estimators.correlation import OVERSAMPLING
from tdoanet.estimators.response import Job
from tdoanet.geometry import LARGE_ARRAY, all_pairs
from tdoanet.spectrogram import short_time_spectra

RAMP = FRAME // 8  # samples of taper at each end of a frame, by which the frames overlap
HOP = FRAME - RAMP
LONGEST = 2**19  # samples that are judged together, which bounds the memory
DYNAMIC_RANGE = 1e-5  # of the mean power: weaker bins hold the taper's leakage, which is alike in all channels
SIGNIFICANT = 5.0  # standard deviations: chance gets there once in two million tries
SUPPORTING = 2.0  # standard deviations, for one pair when all pairs together are significant
SKEW = 0.03  # samples by which the filters of a recorder's channels may differ
COINCIDENCE = 0.01  # of a pair's spacing: a delay that is known no better may be 0 by chance
NEIGHBOURHOOD = 16  # samples either side of lag 0, within which a higher peak shows that lag 0 is its side lobe
SIDE_LOBE = 0.9  # of that peak's height
HARMLESS = 0.75  # of a pair's highest peak: a lower one at lag 0 misleads nothing, and is most often an echo
APERIODIC = 1.5  # the same for a burst: a vowel whose period is a pair's delay peaks at lag 0 and at that delay alike
ECHO_TIME = 0.05  # s within which the first echoes arrive
RINGING = 4  # samples for which the channels' own filters ring
FAINTEST_ECHO = 0.01  # of the direct sound's energy
EXCESS = 1.5  # of a correlation over its counterpart. An unrelated source in a room stays below 9 times in 10
LEVEL_RATIO = 4.0  # Sensors that are equally far from a source differ by less than this in amplitude.
COMPACT = 2 * NEIGHBOURHOOD  # samples to cross an array in which every source lies close to lag 0
LEAST_DELAY = 0.25  # samples from lag 0, for a peak to be another source
REMNANT = 0.15  # of a normalised correlation: what cancelling a strong signal can leave
LASTING = 0.2  # of the frames: bursts in so many are one interferer, seen in a sound's pauses
CONTEXT = 8  # frames either side of a burst
ROUNDS = 3  # interferers with gains of their own, at most


class ZeroLag(NamedTuple):
    """The polarity of the pairs that have a peak at exactly lag 0, and 0 for the others."""

    polarities: Tensor  # (batch, 2, sensors, sensors): in all frames together; in those that show it on their own
    bursts: Tensor  # (batch, frames): how strongly each frame shows it on its own; 0 for most


def remove_common_mode(
    signals: Tensor, sample_rate: float, spacings: Tensor | float, broadside: Tensor | bool = False, copies: bool = True
) -> Tensor:
    """Take what is electrical and common out of ``(batch, sensors, samples)``, and silence copies of one track.

    Where there is none, for IQ, and for windows of ``FRAME`` samples or fewer, the result is ``signals`` itself.

    Args:
        signals: Of any type. Channels that are not finite are left as they are.
        sample_rate: In hertz.
        spacings: Seconds from sensor to sensor: anything that broadcasts to ``(batch, sensors, sensors)``.
        broadside: Whether a distant source can reach all sensors at once, as with a line or a flat array.
            There, and in a compact array, a common signal stays unless it hides another source.
        copies: Whether to silence channels that are copies of each other.
    """
    batch, sensors, samples = signals.shape
    if signals.is_complex() or samples <= FRAME:
        return signals
    lags = torch.as_tensor(spacings, device=signals.device).expand(batch, sensors, sensors) * sample_rate
    length = math.ceil(samples / math.ceil(samples / LONGEST))
    rows_at_once, cleaned = dsp.at_once(sensors * length, signals), signals
    for first, start in itertools.product(range(0, batch, rows_at_once), range(0, samples, length)):
        rows, span = slice(first, first + rows_at_once), slice(start, start + length)
        found = _zero_lag(signals[rows, :, span], lags[rows])
        for row in (found.polarities.flatten(1).any(-1).nonzero()[:, 0] + first).tolist():
            spared = bool(lags[row].max() <= COMPACT or torch.as_tensor(broadside).expand(batch)[row])
            if (result := _cleaned(signals[row, :, span], sample_rate, lags[row], spared, copies)) is not None:
                if cleaned is signals:
                    cleaned = signals.to(result.dtype, copy=True)
                cleaned[row, :, span] = result
    return cleaned


@torch.no_grad()
def _zero_lag(signals: Tensor, spacings: Tensor) -> ZeroLag:
    """From short-time spectra of unit magnitude, so that a pause or an empty band shows what a loud sound covers."""
    slopes = (signals if signals.is_floating_point() else signals.double()).diff().float()
    window = dsp.taper(FRAME, RAMP, slopes)
    parts = [short_time_spectra(part, window, HOP).transpose(1, 2) for part in (slopes, slopes[..., -FRAME:])]
    spectra = torch.cat(parts, 1)
    power = dsp.power(spectra)
    angular = torch.linspace(0, math.pi, power.shape[-1], dtype=power.dtype, device=power.device)
    telling = _telling(angular, spacings.amax((1, 2))[:, None, None, None])
    power.add_(power.mean(-1, keepdim=True), alpha=DYNAMIC_RANGE).rsqrt_().nan_to_num_(0, 0)
    phasors = spectra.mul_(power.mul_(telling))
    agreement = _gram(phasors, phasors).triu_(1) / math.sqrt(FRAME / 4)  # in standard deviations
    significant = _significant(torch.cat([agreement.sum(1, keepdim=True) / math.sqrt(spectra.shape[1]), agreement], 1))
    batch, sensors, _ = signals.shape
    found = ZeroLag(agreement.new_zeros(batch, 2, sensors, sensors), agreement.new_zeros(agreement.shape[:2]))
    rows = significant.flatten(1).any(-1).nonzero()[:, 0]
    if not len(rows):
        return found

    phasors, steady, bursts = phasors[rows].nan_to_num_(), significant[rows, 0], significant[rows, 1:]
    # A frame counts if the slope of its phase is within what random phases would give.
    bursts = bursts & (_gram(phasors, phasors * (1j * angular)).abs() < 2 * angular.norm() / math.sqrt(2))
    found.bursts[rows] = (agreement[rows].abs() * bursts).sum((-2, -1))
    counted = torch.stack([steady[:, None].expand_as(bursts), bursts], 1)
    places, at_once = (steady | bursts.any(1)).nonzero(), dsp.at_once(signals.shape[-1], signals)
    for start in range(0, len(places), at_once):
        item, first, second = places[start : start + at_once].T
        cross = torch.view_as_real(phasors[item, :, first].mul_(phasors[item, :, second].conj())).flatten(-2)
        cross = (counted[item, :, :, first, second].to(cross.dtype) @ cross).unflatten(-1, (-1, 2))
        spacing = spacings[rows[item], first, second, None]
        cross = torch.view_as_complex(cross) * _telling(angular, spacing[..., None])
        heights = _height_at_zero(cross, angular, spacing)
        found.polarities[rows[item], :, first, second] = heights
    heights = found.polarities + found.polarities.mT
    # Among many pairs, echoes meet at lag 0 now and then, and so does a sound's direct path in a compact array.
    # A pair that is in no triangle therefore counts only in a wide array, if the peak lasts and is its highest.
    # In a large array some sensors are always equally far from a source, and each doubling asks for one more.
    linked, chance = heights.sign().abs(), max(0, math.ceil(math.log2(sensors / LARGE_ARRAY)))
    linked = linked * (linked @ linked > chance)
    grouped = (linked @ linked > chance) | (sensors == 2)
    grouped[:, 0] |= (heights[:, 0].abs() > 1) & (spacings > COMPACT) & (chance == 0)
    return found._replace(polarities=heights.sign() * grouped)


def _telling(angular: Tensor, spacing: Tensor) -> Tensor:
    """Any sound is nearly common to sensors within a wavelength of each other, so such bins show nothing."""
    return (angular > (2 * math.pi / spacing).clamp(max=math.pi / 4)).to(angular.dtype)


def _gram(first: Tensor, second: Tensor) -> Tensor:
    """``Re Σ first_i · second_j*`` over the bins of ``(..., sensors, bins)``; 0 for channels that are not finite."""
    return (torch.view_as_real(first).flatten(-2) @ torch.view_as_real(second).flatten(-2).mT).nan_to_num_(0, 0, 0)


def _significant(agreement: Tensor) -> Tensor:
    """Which of the upper triangle of ``(..., sensors, sensors)`` stand out, alone or with their like."""
    sensors, axes = agreement.shape[-1], (-2, -1)
    together = agreement.sum(axes, keepdim=True) > SIGNIFICANT * math.sqrt(sensors * (sensors - 1) / 2)
    alike = agreement > (agreement.amax(axes, keepdim=True) / 2).clamp_(min=SUPPORTING)
    return (agreement.abs() > SIGNIFICANT) | (together & alike)


def _height_at_zero(cross: Tensor, angular: Tensor, spacing: Tensor) -> Tensor:
    """The correlation of ``(pairs, kinds, bins)`` at lag 0 over its highest far off; 0 if no peak is at lag 0."""
    plain = torch.fft.irfft(cross)
    height = plain[..., 0] / plain[..., NEIGHBOURHOOD:-NEIGHBOURHOOD].abs().amax(-1)
    # Averaging over frequency cancels sources at distant lags, which leaves the weight to the bins that matter.
    reach = FRAME // NEIGHBOURHOOD // 4
    cross = cross * F.pad(cross.real, (reach, reach)).unfold(-1, 2 * reach + 1, 1).sum(-1).abs()
    values = dsp.central_lags(cross, FRAME, NEIGHBOURHOOD, real=True, oversampling=OVERSAMPLING).abs()
    peak = values[..., NEIGHBOURHOOD * OVERSAMPLING] > SIDE_LOBE * values.amax(-1)
    # A Newton step from lag 0 must be no longer than a wire and the noise could make it.
    slopes, curvature = cross.imag * angular, cross.real @ angular.square()
    step, noise = slopes.sum(-1).abs() / curvature.abs(), 3 * slopes.norm(dim=-1) / curvature.abs()
    exact = (step < SKEW + noise) & (noise < SKEW + COINCIDENCE * spacing.clamp(max=FRAME))
    return height.where(peak & exact & (height.abs() > height.new_tensor([HARMLESS, APERIODIC])), 0)


def _cleaned(recorded: Tensor, sample_rate: float, spacings: Tensor, spared: bool, silence: bool) -> Tensor | None:
    """``(sensors, samples)`` without its common mode, or None if it has none. ``spacings`` are in samples."""
    recorded, crossing = recorded.to(torch.promote_types(recorded.dtype, torch.float32)), float(spacings.max())
    finite = recorded.isfinite().all(-1, keepdim=True)
    copies = torch.zeros_like(finite[:, 0]).index_fill(
        0, copied_pairs(recorded.detach().where(finite, 0)).flatten(), silence
    )
    signals = original = recorded.where(finite & ~copies[:, None], 0)
    reach, sounds = math.ceil(crossing + ECHO_TIME * sample_rate), torch.zeros_like(copies)
    for seed in range(ROUNDS):
        found = _zero_lag(signals[None], spacings[None])
        polarities = found.polarities[0] * ~(sounds & sounds[:, None])
        # One interferer at a time: that of the channel with the most partners, and loops whose polarities agree.
        support = polarities.abs().sum(-1) + (polarities @ polarities * polarities).sum(-1)
        if support.max() <= 0:
            break
        is_burst, anchor = divmod(int(support.argmax()), len(signals))
        signs = polarities[is_burst, anchor].clone()
        signs[anchor] = 1
        members, start = signs.nonzero()[:, 0], int(found.bursts.argmax()) * HOP
        excerpt = signals[:, max(0, start - reach) : start + FRAME + 2 * reach] if is_burst else signals
        if _is_sound(excerpt.detach(), signs, min(reach, excerpt.shape[-1] // 3)):
            sounds[members] = True
            continue
        frames = found.bursts[0].nonzero()[:, 0].tolist()
        steady = (
            bool(2 * polarities[0, anchor].abs().sum() >= len(members)) or len(frames) > LASTING * found.bursts.numel()
        )
        signals = signals.clone()
        for span in [slice(None)] if steady or not frames else _spans(frames):
            signals[members, span] = cancel(
                signals[members, span],
                signs[members],
                steady=steady or not frames,
                compact=crossing <= COMPACT,
                seed=seed,
            )
    if signals is original or (spared and not _has_source(signals.detach(), math.ceil(crossing))):
        return original.where(finite, recorded) if copies.any() else None
    return signals.where(finite, recorded)


def _spans(frames: list[int]) -> list[slice]:
    """The samples of these frames, with enough either side to show the usual level."""
    spans: list[slice] = []
    for frame in frames:
        start, stop = max(0, frame - CONTEXT) * HOP, (frame + 1 + CONTEXT) * HOP
        spans.append(slice(spans.pop().start if spans and spans[-1].stop >= start else start, stop))
    return spans


def copied_pairs(signals: Tensor) -> Tensor:
    """``(pairs, 2)`` channels that match to the last bit, but for a gain. Which is the real one cannot be known."""
    slopes = signals.double().diff()
    products = slopes @ slopes.T
    energies = products.diagonal()
    pairs, copies = (products.square() > 0.99 * energies * energies[:, None]).triu(1).nonzero(), []
    for index, pair in enumerate(pairs):
        gain, both = products[pair[0], pair[1]] / energies[pair[1]], slopes[pair]
        steps = both.abs().where(both != 0, math.inf).amin(-1)
        steps += torch.finfo(torch.float32).eps * signals[pair].abs().amax(-1)
        if (both[0] - gain * both[1]).abs().max() <= 2 * (steps[0] + gain.abs() * steps[1]):
            copies.append(index)
    return pairs[copies]


def _is_sound(signals: Tensor, signs: Tensor, reach: int) -> bool:
    """Whether what the channels with ``signs`` share at lag 0 reaches the others at another time, or has echoes."""
    members, size = signs != 0, dsp.fast_length(signals.shape[-1] + reach)
    spectra = torch.fft.rfft(F.normalize(condition(signals)[0].diff(), dim=-1), size)
    width = size // reach // 2 | 1
    power = F.avg_pool1d(dsp.power(spectra[members]).mean(0, keepdim=True), width, 1, width // 2)
    spectra = spectra * (power + DYNAMIC_RANGE * power.mean()).rsqrt()
    common = (spectra * signs[:, None]).sum(0) / members.sum()
    energy = dsp.power(common).sum()
    rest = spectra - (spectra * common.conj()).real.sum(-1, keepdim=True) / energy * common

    def correlation(first: Tensor, second: Tensor) -> Tensor:
        return dsp.central_lags(first * second.conj(), size, reach, real=True) / (2 * energy)

    if not members.all():  # another source is as much in the members' differences as in their mean
        shared, private = (correlation(rest[~members], part).abs() for part in (common, rest[members][0]))
        chance = (dsp.power(rest[~members]).mean(-1, keepdim=True) / (2 * energy)).sqrt()
        # A source is often equally far from two sensors, and one misled pair does little harm.
        rival = EXCESS * private.max() * (members.sum() > 2)
        if ((shared > rival) & (shared > (SIGNIFICANT + 1) * chance)).any():
            return True
    # Another source gives this correlation as much energy before lag 0 as after it.
    squares = correlation(rest[members], common).square()
    early, late = squares[:, : reach - RINGING].sum(-1), squares[:, reach + RINGING + 1 :].sum(-1)
    levels = signals[members].std(-1)  # a loud channel's crosstalk is followed by the sound itself
    return bool((late > EXCESS * early + FAINTEST_ECHO).all() and levels.max() < LEVEL_RATIO * levels.min())


def _has_source(signals: Tensor, reach: int) -> bool:
    """Whether any pair of ``(sensors, samples)`` has a clear peak away from lag 0."""
    pairs, reach = all_pairs(len(signals), signals.device), min(reach + 1, signals.shape[-1] - 1)
    limits = torch.full((1, len(pairs)), reach, dtype=torch.float64, device=signals.device)
    job = Job(condition(signals[None])[0], 1.0, pairs, limits, reach, None)
    correlation = gcc.correlate(job, gcc.WEIGHTINGS["scot"])
    peak = correlation.best()
    highest = correlation.height_at(peak.delay) > (SIDE_LOBE * correlation.values.abs().amax(-1)).clamp(min=REMNANT)
    return bool((peak.valid & highest & (peak.delay.abs() > LEAST_DELAY + 3 * peak.std)).any())
