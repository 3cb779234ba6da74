"""Tests of a peak that hold for every method, beyond its height over steady noise.

Transients. A correlation's energy ``E = Σ r(τ)²`` is spread evenly over the lags only if the channels are steady. If
they are unrelated, with power envelopes ``e``, the variance at a lag is

    E · Σ e_i(n + τ) · e_j(n) / (Σ e_i · Σ e_j),

so two unrelated thumps have a high peak wherever they overlap. One click heard twice fails that test too, since it has
so few samples. But its peak stands far above the lags beside it, which is radar's constant false alarm rate (CFAR)
test, or its waveforms are all but the same. A pair must pass one of the three.

Drift. One delay must hold throughout: no loud quarter of the window may peak clearly at another lag instead.

Loop closure. The delays round three sensors must add up to zero.
"""

import math
from collections.abc import Sequence
from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from tdoanet import dsp
from tdoanet.estimators.correlation import LOBE, OVERSAMPLING, Correlation
from tdoanet.estimators.response import Amended, Job, Peak, Response
from tdoanet.estimators.transform import Transform, make_transform

LEAST_SAMPLES = 256  # a shorter window has no parts to compare
BLOCK = 32  # samples of a coarse envelope
STEADY = 3.0  # times the variance that steady channels would give: a method's own test has that much to spare
EXCERPT = 2**13  # samples round the loudest overlap, in which a transient is tested
SMOOTHING = 9  # samples of a fine envelope
CLEAR_STDS = 4.5  # standard deviations: the highest of a few hundred lags, at any instant, seldom gets there by chance
CFAR_LOSS = 1.5  # A few cells beside a peak can understate the spread at it by this factor.
ALIKE = 0.8  # of the squared correlation coefficient: waveforms so alike are one sound, however simple
GUARD, REFERENCE = 1.5, 12.0  # half widths of a peak: that belong to it, and that are compared with it on each side
NEARBY = 512  # samples either side of the peak that are looked at
PARTS = 4
LONGEST_PART = 2**14  # samples
LOUD_SHARE = 0.2  # of the energy in the part that shows the delay best: fainter parts may hold only its echoes
RIVAL = 6.0  # standard deviations of a peak that is beyond doubt
ABSENT = 0.4  # of that peak: the height below which the part does not show the window's delay
CLOSURE_STDS, CLOSURE_STEPS = 4.0, 1.0  # of a loop's misfit; echoes shift a peak by a fraction of a step beyond its std
MOST_LOOPS = 16  # Each pair is tested in no more loops.
SURER = 10.0  # times less doubt than the loop's weakest pair, for a pair to escape the blame


class Suspects(NamedTuple):
    """Some pairs of a job. Each field has a row for each."""

    rows: Tensor
    sensors: Tensor  # (suspects, 2)
    delay: Tensor  # samples
    slack: Tensor  # samples either side of the delay that count as the same peak
    limit: Tensor  # samples
    overlap: Tensor  # (suspects, blocks): the share of the channels' joint power, by the second channel's clock

    def select(self, index: Tensor) -> "Suspects":
        return Suspects(*(field[index] for field in self))


def examine(job: Job, response: Response, peak: Peak, *, onsets: bool, drift: bool) -> tuple[Tensor, Tensor] | None:
    """Which pairs stay valid, and the most nats that each can claim; None if all are beyond doubt.

    Args:
        job: What was given to the method.
        response, peak: Its answer.
        onsets: Whether it matched onsets, and so takes waveforms that differ for one sound.
        drift: Whether to test for drift as well as for transients.
    """
    wanted = peak.valid > peak.settled
    if job.signals.shape[-1] < LEAST_SAMPLES or not wanted.any():
        return None
    return _examined(job, response, peak, wanted, onsets, drift)


@torch.no_grad()
def _examined(
    job: Job, response: Response, peak: Peak, wanted: Tensor, onsets: bool, drift: bool
) -> tuple[Tensor, Tensor]:
    rows, pairs = places = wanted.nonzero(as_tuple=True)
    delay, sensors, step = peak.delay[places], job.pairs[pairs], response.step
    overlap, inflation = _overlap(job.signals, rows, sensors, delay)
    slack = (2 * peak.std[places]).clamp(min=step / OVERSAMPLING).clamp(max=NEARBY / 8)
    suspects = Suspects(rows, sensors, delay, slack, job.limits[places], overlap)
    nats, tested = torch.full_like(delay, math.inf), inflation > STEADY
    first = response.first if isinstance(response, Amended) else response
    if onsets:  # several sensors, or several sounds, bear each other out
        tested &= (job.signals.shape[1] == 2) & (_sliding(overlap, EXCERPT // BLOCK).amax(-1) > 1 - LOUD_SHARE)
    elif isinstance(first, Correlation) and math.isfinite(first.samples) and tested.any():  # of waveforms, not filters
        tested &= ~_stands_out(first, peak.delay)[places]
    for some in _split(tested, min(EXCERPT, job.signals.shape[-1])):
        nats[some] = _deviations(job, suspects.select(some)).double().square() / 2
    valid = nats > CLEAR_STDS**2 / 2
    if drift:
        # The waveforms of sounds that match only in their onsets peak anywhere.
        for some in _split(
            valid & (inflation <= STEADY) if onsets else valid, min(PARTS * LONGEST_PART, job.signals.shape[-1])
        ):
            valid[some] = ~_drifts(job, suspects.select(some))
    ceiling = torch.full_like(peak.delay, math.inf).index_put_(places, nats.where(nats <= CLEAR_STDS**2 / 2, math.inf))
    return peak.valid.index_put(places, valid), ceiling


def _stands_out(correlation: Correlation, delay: Tensor) -> Tensor:
    """Which ``(batch, pairs)`` peaks pass the CFAR test beyond doubt in the method's own correlation."""
    values, lobe = correlation.values, OVERSAMPLING * correlation.statistics.lobe.sqrt().float()
    reach, middle = min(int((GUARD + REFERENCE) * lobe.max()), NEARBY), values.shape[-1] // 2
    offsets = torch.arange(-reach, reach + 1, device=values.device)
    centre = (OVERSAMPLING * delay.nan_to_num()[..., None]).round().long()
    squares = dsp.power(values.gather(-1, (centre + middle + offsets).clamp_(0, 2 * middle)))
    distance = (offsets / lobe).where((centre + offsets).abs() <= middle, 0)
    has_sides = (middle - centre.abs()).clamp(max=reach) > (GUARD + REFERENCE / 3) * lobe
    return has_sides[..., 0] & (squares[..., reach] > RIVAL**2 * _beside(squares, distance))


def _beside(squares: Tensor, distance: Tensor) -> Tensor:
    """The variance beside a peak, on its louder side, from ``(..., lags)`` that are so many half widths from it."""
    sides = (torch.stack([distance, -distance]) - (GUARD + REFERENCE / 2)).abs_().lt_(REFERENCE / 2)
    return ((squares * sides).sum(-1) / sides.sum(-1)).amax(0) * CFAR_LOSS**2


def _split(wanted: Tensor, samples: int) -> Sequence[Tensor]:
    return dsp.cached_parts(wanted.nonzero()[:, 0], samples) if wanted.any() else ()


def _sliding(values: Tensor, width: int) -> Tensor:
    """The sum over about ``width`` values centred on each."""
    totals = F.pad(values, (width // 2 + 1, width // 2)).cumsum(-1, dtype=torch.float64)
    return (totals[..., width // 2 * 2 + 1 :] - totals[..., : values.shape[-1]]).to(values.dtype)


def _overlap(signals: Tensor, rows: Tensor, sensors: Tensor, delay: Tensor) -> tuple[Tensor, Tensor]:
    """``Suspects.overlap``, and by what factor the envelopes raise the variance at the delay."""
    used, rows = rows.unique_consecutive(return_inverse=True)
    some = dsp.cached_parts(used, signals[0].numel())
    powers = dsp.join([_block_powers(signals.index_select(0, part)) for part in some])
    powers = F.normalize(_sliding(powers, 3), p=1, dim=-1, eps=1e-30)
    count = powers.shape[-1]
    index = torch.arange(count, device=rows.device) + (delay / BLOCK).round().long()[:, None, None]
    first = powers[rows, sensors[:, 0]].gather(-1, index.clamp(0, count - 1).expand(-1, 2, -1))
    joint = first * powers[rows, sensors[:, 1]] * ((index >= 0) & (index < count))
    return F.normalize(joint.sum(1), p=1, dim=-1, eps=1e-30), count * joint.sum(-1).amax(-1)


def _block_powers(signals: Tensor) -> Tensor:
    """``(..., 2, blocks)`` of the low and the high frequencies: whitening can lift a transient from under a rumble."""
    blocks = signals.unfold(-1, BLOCK, BLOCK)
    parts = [torch.view_as_real(part).flatten(-2) if part.is_complex() else part for part in (blocks, blocks.diff())]
    return torch.stack([torch.linalg.vector_norm(part, dim=-1) for part in parts], -2).square_()


def _aligned(job: Job, suspects: Suspects, starts: Tensor, length: int) -> Tensor:
    """``(suspects, parts, 2, length)`` from ``(suspects, parts)`` starts, with the whole samples of the delay gone."""
    samples = job.signals.shape[-1]
    lead = suspects.delay.round().long()[:, None]
    starts = starts.minimum(samples - length - lead.relu()).maximum((-lead).clamp(0, samples - length))
    starts = torch.stack([starts + lead, starts], -1)
    inside = starts.clamp(0, samples - length)
    cut = job.signals.unfold(-1, length, 1)[suspects.rows[:, None, None], suspects.sensors[:, None], inside]
    if (beyond := (starts != inside).nonzero(as_tuple=True))[0].numel():
        index = torch.arange(length, device=starts.device) + (starts - inside)[beyond][:, None]
        cut[beyond] = cut[beyond].gather(-1, index.clamp(0, length - 1)) * ((index >= 0) & (index < length))
    return cut


def _spectra(cut: Tensor, size: int, band: tuple[float, float] | None) -> tuple[Tensor, Tensor, Transform]:
    """The spectra of ``(..., samples)``, and the gain of each block that whitens them."""
    transform = make_transform(cut.shape[-1], size, band, cut.dtype, cut.device)
    spectra = dsp.spectrum(cut * transform.taper, size)
    spectra = spectra if band is None else spectra * transform.band
    power = transform.smooth_power(spectra) + 1e-10
    return spectra, power.rsqrt() * ~transform.is_leakage(power), transform


def _deviations(job: Job, suspects: Suspects) -> Tensor:
    """By how many standard deviations each peak exceeds chance: by the CFAR test or, if that fails, the other two."""
    samples, real = job.signals.shape[-1], not job.signals.is_complex()
    length = min(EXCERPT, samples)
    middle = _sliding(suspects.overlap, length // BLOCK // 2).add_(suspects.overlap).argmax(-1, keepdim=True) * BLOCK
    reach = min(NEARBY, length // 2)
    cut = _aligned(job, suspects, (middle - length // 2).clamp(0, samples - length), length)[:, 0]
    spectra, gains, transform = _spectra(cut, size := dsp.fast_length(length + reach), job.band)
    spectra = torch.stack([spectra, spectra * transform.spread(gains)]) * transform.band
    cross = spectra[..., 0, :] * spectra[..., 1, :].conj()
    weights = dsp.power(cross)
    squares = dsp.power(dsp.central_lags(cross, size, reach, real=real, oversampling=OVERSAMPLING))
    lags = torch.linspace(-reach, reach, squares.shape[-1], dtype=squares.dtype, device=squares.device)
    lags = lags - (suspects.delay - suspects.delay.round()).to(lags)[:, None]
    top, place = (squares * (lags.abs() <= suspects.slack[:, None])).max(-1)

    angular, shares = 2 * math.pi * dsp.frequencies(size, cut), F.normalize(weights, p=1, dim=-1, eps=1e-30)
    lobe = LOBE * (shares @ angular.square() - (shares @ angular).square()).clamp(min=1e-6).rsqrt()[..., None]
    distance = (torch.arange(len(lags[0]), device=lags.device) - place[..., None]) / (OVERSAMPLING * lobe)
    degrees = 1 if real else 2  # of freedom, in the square of a value
    variances = (top / _beside(squares, distance) * degrees).nan_to_num(0).amax(0)

    rest = (variances <= CLEAR_STDS**2).nonzero()[:, 0]
    if len(rest):
        turn = angular * ((place[:, rest] - reach * OVERSAMPLING).to(angular) / OVERSAMPLING)[..., None]
        energy = weights[:, rest].sum(-1) * (2 * size if real else size) + 1e-30
        running, totals = _over_envelopes(spectra[:, rest], turn, energy, size, real)
        running = (running * degrees).nan_to_num(0).masked_fill(top[:, rest] > ALIKE * totals * size**2, math.inf)
        variances[rest] = variances[rest].maximum(running.amax(0))
    return variances.sqrt()


def _over_envelopes(spectra: Tensor, turn: Tensor, energy: Tensor, size: int, real: bool) -> tuple[Tensor, Tensor]:
    """The squared correlation over the variance that the envelopes give it, and the product of the channels' energies.

    ``turn`` holds the phases that align the two of ``(..., 2, bins)`` spectra, and ``energy`` is the correlation's.
    """
    inverse = torch.fft.irfft if real else torch.fft.ifft
    first, second = inverse(spectra[..., 0, :] * torch.complex(turn.cos(), turn.sin())), inverse(spectra[..., 1, :])
    powers = dsp.power(first), dsp.power(second)
    totals = powers[0].sum(-1) * powers[1].sum(-1) + 1e-30
    # The sum runs from the start to every instant, since echoes may bury a direct sound that matched.
    variance = (powers[0] * _sliding(powers[1], SMOOTHING)).cumsum(-1) * (energy / totals / SMOOTHING)[..., None]
    running = dsp.power((first * second.conj()).cumsum(-1) * size) / (variance + 1e-4 * variance[..., -1:])
    return running.amax(-1), totals


def _drifts(job: Job, suspects: Suspects) -> Tensor:
    """Whether a loud part of the window has a clear peak, and none at the window's delay."""
    count = suspects.overlap.shape[-1] // PARTS
    length = min(count * BLOCK, LONGEST_PART)
    parts = suspects.overlap[:, : PARTS * count].unflatten(-1, (PARTS, count))
    starts = count * BLOCK * torch.arange(PARTS, device=parts.device)
    if length < count * BLOCK:
        starts = starts + (_sliding(parts, length // BLOCK).argmax(-1) * BLOCK - length // 2).clamp(
            0, count * BLOCK - length
        )
    reach = min(length // 2 - 1, max(NEARBY // 2, 2 * job.max_lag))
    heights = _part_heights(_aligned(job, suspects, starts, length), reach, job.band)
    lags = torch.arange(0.25 - reach, reach, dtype=heights.dtype, device=heights.device)
    lags = lags + suspects.delay.round().to(lags)[:, None]
    delay, slack, limit = (one.to(lags)[:, None] for one in (suspects.delay, suspects.slack, suspects.limit))
    highest = (heights * (limit + 0.5 - lags.abs()).ge_(0)[:, None]).amax(-1)
    # A wide std may cover a drift, so the parts are compared at the one lag within it that suits them best.
    place = dsp.argmax(heights.square().sum(-2).mul_((slack + 0.5 - (lags - delay).abs_()).ge_(0)))[1]
    here = heights.gather(-1, place[..., None].expand(-1, -1, PARTS, 1))[..., 0]
    energies = parts.sum(-1)
    loud = energies > LOUD_SHARE**2 * energies.gather(-1, here.amax(0).argmax(-1, keepdim=True))
    elsewhere = ((highest > RIVAL) & (here < ABSENT * highest)).any(0) & ~(here > RIVAL).all(0)
    return (loud & elsewhere).any(-1)


def _part_heights(cut: Tensor, reach: int, band: tuple[float, float] | None) -> Tensor:
    """The plain and the whitened correlation of ``(..., 2, length)``, on a new first axis, in standard deviations.

    Each value is the higher of a whole lag's, from ``-reach`` on, and that of its sum with the next, in which a peak
    between the two shows. Far lags wrap round.
    """
    spectra, gains, transform = _spectra(cut, dsp.fast_length(cut.shape[-1]), band)
    cross = spectra[..., 0, :] * spectra[..., 1, :].conj()
    cross = torch.stack([cross, cross * transform.spread(gains.prod(-2))])
    values = dsp.central_lags(cross, transform.size, reach, real=not cut.is_complex())
    both = values[..., :-1].abs(), (values[..., :-1] + values[..., 1:]).abs()
    return torch.maximum(*(one.div_(one.mean(-1, keepdim=True) * math.sqrt(math.pi / 2) + 1e-30) for one in both))


@torch.no_grad()
def closes_loops(peak: Peak, pairs: Tensor, sensors: int, step: float) -> Tensor:
    """``peak.valid``, less the pairs that are to blame for loops of valid pairs that do not add up."""
    first, second = pairs.unbind(-1)
    number = torch.full((sensors, sensors), len(pairs), device=pairs.device)  # a pair that is absent is never valid
    number[second, first] = number[first, second] = torch.arange(len(pairs), device=pairs.device)
    thirds = torch.linspace(0, sensors - 1, min(sensors, MOST_LOOPS), device=pairs.device).round().long()
    one, two = number[first[:, None], thirds], number[second[:, None], thirds]  # (pairs, thirds)
    origin = F.pad(first, (0, 1))

    def round_loop(values: Tensor) -> tuple[Tensor, ...]:
        padded = F.pad(values, (0, 1))
        return values[..., None], *(padded.index_select(1, side.flatten()).view(-1, *side.shape) for side in (one, two))

    own, out, back = round_loop(peak.delay)
    signs = (origin[one] == first[:, None]) * 2 - 1, (origin[two] == second[:, None]) * 2 - 1
    misfit = (own - out * signs[0] + back * signs[1]).abs_() - CLOSURE_STEPS * step
    valid = peak.valid
    if not (misfit * ((one < len(pairs)) & (two < len(pairs))) > 0).any():
        return valid
    fails = misfit > CLOSURE_STDS * torch.stack(torch.broadcast_tensors(*round_loop(peak.std))).norm(dim=0)
    own, out, back = round_loop(1.01 - peak.confidence)
    blamed = fails & (SURER * own > out.maximum(back))
    # First go the pairs that close no loop, then those that close few, so that one wrong pair takes no others with it.
    for share in (1, 0.5, 0):
        own, out, back = round_loop(valid)
        loops = own & out & back
        failed, closed = (loops & blamed).sum(-1), (loops & ~fails).sum(-1)
        valid = valid & ~((failed > 0) & (failed >= share * (failed + closed)))
    return valid
