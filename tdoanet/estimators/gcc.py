"""Generalised cross-correlation (Knapp and Carter, 1976).

    r(τ) = Σ W(f) · G(f) · exp(2πj f τ),    G = X_i · X_j*

The methods differ in the weighting ``W``. Below, ``P`` is a power spectrum and ``γ²`` the coherence, both smoothed
over neighbouring bins. A long recording's spectra are first summed over segments.
"""

import math
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import cached_property

import torch
from torch import Tensor

from tdoanet import dsp
from tdoanet.estimators.correlation import FEW_PEAKS, MANY_PEAKS, MARGIN, Correlation
from tdoanet.estimators.response import Job
from tdoanet.estimators.transform import LONGEST_RAMP, Transform, make_transform

SEGMENT = 2**13  # samples, or 8 times the largest lag. Past two segments, one FFT of it all only costs time and memory
GAP_WEIGHT = 3e7  # the mean of samples / P for signals that span 1: about 60 dB below the strong bins
FLOOR = 1e-10  # of the power in a bin, for signals scaled to span 1: single precision's rounding


@dataclass
class Spectra:
    """What a weighting may use."""

    cross: Tensor  # (batch, pairs, bins)
    powers: Tensor | None  # (batch, pairs, 2, blocks): P_i and P_j, if the weighting asked for them
    leakage: Tensor | None  # the same: whether they are only the taper's leakage
    transform: Transform
    scale: Tensor | None = None  # (batch, sensors, 1, bins): the weights of sensors that were whitened one by one

    @cached_property
    def magnitude(self) -> Tensor:
        return dsp.power(self.cross).add_(FLOOR**2).sqrt()

    def power(self, channel: int) -> Tensor:
        assert self.powers is not None
        return self.powers[:, :, channel]


def _phat(spectra: Spectra) -> Tensor:
    return dsp.power(spectra.cross).add_(FLOOR**2).rsqrt_()


def _scot(spectra: Spectra) -> Tensor:
    return spectra.transform.spread((spectra.power(0) * spectra.power(1)).rsqrt())


def _roth(spectra: Spectra) -> Tensor:
    return spectra.transform.spread(spectra.power(0).reciprocal())


def _maximum_likelihood(spectra: Spectra) -> Tensor:
    """Hannan and Thomson's weighting.

    The unknown delay turns the cross-spectrum's phase from bin to bin, so plain smoothing would cancel it. The
    product of two bins a fixed distance apart has the same phase everywhere, and the mean ``γ²``.
    """
    cross, magnitude, transform = spectra.cross, spectra.magnitude, spectra.transform
    gap = math.ceil(2 * transform.redundancy - 0.5)
    agreement = dsp.power(transform.smooth(cross[..., gap:] * cross[..., :-gap].conj()).to(torch.complex128))
    agreement = agreement / transform.smooth(magnitude[..., gap:] * magnitude[..., :-gap]).double().square().add(1e-90)
    # Blocks that unrelated channels could match all get the same low weight: their differences are only noise.
    chance = min(0.5, 3 * transform.redundancy / transform.width)
    coherence = ((agreement - chance) / (1 - chance)).clamp(0.15**2, 0.999**2).sqrt().to(magnitude.dtype)
    return transform.spread((coherence / (spectra.power(0) * spectra.power(1))).sqrt() / (1 - coherence))


@dataclass(frozen=True)
class Weighting:
    weights: Callable[[Spectra], Tensor] | None = None
    smoothed: bool = False  # whether it uses P
    white: bool = False  # whether it spreads the weight evenly over the band
    flat: bool = False  # whether W · |G| is 1 in every bin, so that the transform already knows the peak's shape
    unbiased: bool = False


WEIGHTINGS = {
    "xcorr": Weighting(),  # W = 1
    "ncc": Weighting(),  # W = 1 / √(E_i · E_j); every response is normalised, so gains drop out of them all
    "unbiased": Weighting(unbiased=True),  # W = 1, and r(τ) over the number of samples that overlap at τ
    "phat": Weighting(_phat, white=True, flat=True),  # W = 1 / |G|
    "scot": Weighting(_scot, smoothed=True, white=True),  # W = 1 / √(P_i · P_j)
    "roth": Weighting(_roth, smoothed=True, white=True),  # W = 1 / P_i
    "ml": Weighting(_maximum_likelihood, smoothed=True),  # W = γ / ((1 - γ²) · √(P_i · P_j))
}


_PHAT_WITH_GAPS = Weighting(_phat, smoothed=True, white=True)  # for spectra that hold only leakage in places


def correlate(job: Job, weighting: Weighting) -> Correlation:
    reach, samples = job.max_lag + MARGIN, job.signals.shape[-1]
    length = max(SEGMENT, 8 * reach)
    segments = dsp.segments(job.signals, length if samples > 2 * length else samples, reach + LONGEST_RAMP)
    length = segments.shape[-1]
    transform = make_transform(
        length, dsp.fast_length(length + min(reach, length)), job.band, segments.dtype, segments.device, reach
    )
    values, sums = [], []
    # One segment's phases are the same whether each sensor or each pair is whitened, and sensors are fewer.
    phases = weighting.flat and segments.shape[2] == 1 and job.pairs.shape[0] > segments.shape[1]
    for spectra in _cross_spectra(segments, job.pairs, transform, weighting, phases):
        cross = spectra.cross
        if not phases:
            weights = transform.flat_band if weighting.flat else transform.band
            weights = weights if weighting.weights is None else weighting.weights(spectra) * weights
            if spectra.leakage is not None and (not cross.is_cpu or spectra.leakage.any()):
                weights = weights * transform.spread(~spectra.leakage.any(2))
            cross = cross * weights
        if weighting.flat and _has_gaps(spectra, None if phases else weights, samples):
            return correlate(job, _PHAT_WITH_GAPS)
        values.append(transform.correlation(cross, reach))
        if not weighting.flat:
            sums.append(transform.sums(spectra.magnitude.detach() * weights.detach()))
    size = (*job.limits.shape, -1)
    emphasis = None
    if weighting.unbiased:
        # Where less than an eighth of the samples overlap, the mean of so few products would outvote any peak.
        lags = torch.linspace(-reach, reach, values[0].shape[-1], device=segments.device)
        emphasis = (1 - lags.abs() / samples).clamp(min=1 / 8).reciprocal()
    statistics = transform.statistics(_join(sums, size)) if sums else transform.flat
    joined = _join(values, size)
    return Correlation(
        joined * statistics.scale if sums else joined,
        job.limits[..., None],
        statistics,
        samples=length,
        candidates=FEW_PEAKS if weighting.white and job.band is None else MANY_PEAKS,
        emphasis=emphasis,
    )


def _has_gaps(spectra: Spectra, weights: Tensor | None, samples: int) -> bool:
    """Whether PHAT's weights, scaled by ``Transform.flat_band``, show bins so weak that they may be leakage."""
    if not spectra.cross.is_cpu:  # asking would make a GPU wait
        return True
    weights = spectra.scale.square() if weights is None else weights  # type: ignore[union-attr]
    return weights.sum(-1).max().item() * samples > GAP_WEIGHT


def _join(parts: list[Tensor], size: tuple[int, ...]) -> Tensor:
    return parts[0] if len(parts) == 1 else torch.cat([part.flatten(0, 1) for part in parts]).view(size)


def _cross_spectra(
    segments: Tensor, pairs: Tensor, transform: Transform, weighting: Weighting, phases: bool
) -> Iterator[Spectra]:
    """From ``(batch, sensors, segments, samples)``, a cache's worth of the batch and the pairs at a time, in order.

    With ``phases`` the spectra come already weighted by PHAT.
    """
    _, sensors, count, _ = segments.shape
    at_once = max(
        1, (dsp.CACHE_VALUES * torch.get_num_threads() if segments.is_cpu else 2 * dsp.GPU_VALUES) // transform.bins
    )
    blocks = [
        (some, some.tolist() if some.shape[0] == 1 and some.is_cpu else None) for some in dsp.split(pairs, at_once)
    ]
    for part in dsp.split(segments, max(1, at_once // (max(pairs.shape[0], sensors) * count))):
        crosses: list[Tensor] = []
        power = scale = None
        for group in dsp.split(part, max(1, at_once // sensors), 2):
            group = dsp.spectrum(group * transform.taper if weighting.weights else group, transform.size)
            if weighting.smoothed:
                power = transform.smooth_power(group).sum(2) + (FLOOR if power is None else power)
            if phases:
                scale = dsp.power(group).add_(FLOOR).rsqrt() * transform.flat_band.sqrt()
                group = group * scale
            for spectra in group.unbind(2):
                conjugates = spectra.conj_physical()
                for index, (some, lone) in enumerate(blocks):
                    if lone:  # views spare two copies
                        factors = spectra.narrow(1, lone[0][0], 1), conjugates.narrow(1, lone[0][1], 1)
                    else:
                        factors = spectra.index_select(1, some[:, 0]), conjugates.index_select(1, some[:, 1])
                    if index < len(crosses):
                        crosses[index].addcmul_(*factors)
                    else:
                        crosses.append(torch.mul(*factors))
        leakage = None if power is None else transform.is_leakage(power)
        for cross, (some, _) in zip(crosses, blocks, strict=True):
            powers, gaps = (None if field is None else field[:, some] for field in (power, leakage))
            yield Spectra(cross, powers, gaps, transform, scale)
