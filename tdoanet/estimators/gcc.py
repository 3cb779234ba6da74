"""Generalised cross-correlation (Knapp and Carter, 1976).

    r(τ) = Σ W(f) · X_i(f) · X_j*(f) · exp(2πj f τ)

The methods differ in the weighting ``W``. Below, ``P`` is a power spectrum and ``γ²`` the coherence, both smoothed
over neighbouring bins.
"""

import math
from collections.abc import Callable
from dataclasses import dataclass
from functools import lru_cache

import torch
from torch import Tensor

from tdoanet import dsp
from tdoanet.estimators.correlation import (
    FEW_PEAKS,
    MANY_PEAKS,
    MARGIN,
    OVERSAMPLING,
    Correlation,
    correlation_from_sums,
    spectrum_sums,
)
from tdoanet.estimators.response import Job

SEGMENT = 2**17  # samples: longer recordings are averaged over segments, so time is linear and memory bounded
CACHE_BINS = 2**16  # bins in flight at once on a CPU; more would leave its cache
FLOOR = 1e-10  # of the power in a bin, for signals scaled to span 1: single precision's rounding


@dataclass(frozen=True)
class Grid:
    """What depends on the sizes alone."""

    size: int  # of the FFT
    redundancy: float  # bins for each independent one, from the zero padding
    width: int  # bins in a block of a smoothed spectrum
    taper: Tensor  # (samples,)
    band: Tensor  # (bins,), 1 inside and 0 outside
    moments: Tensor  # (bins, 3): the powers 0, 1 and 2 of ω inside the band

    def smooth(self, values: Tensor) -> Tensor:
        return dsp.block_means(values, self.width)

    def spread(self, blocks: Tensor) -> Tensor:
        return dsp.spread_blocks(blocks, self.width, len(self.band))


@dataclass(frozen=True)
class Weighting:
    """``W = sensor(P_i) · sensor(P_j) · pair(...)``. Work on each sensor is shared by all its pairs."""

    sensor: Callable[[Tensor, Grid], Tensor] | None = None
    pair: Callable[[Tensor, Tensor, Tensor, Tensor, Grid], Tensor] | None = None
    unbiased: bool = False


def _inverse_magnitude(power: Tensor, grid: Grid) -> Tensor:
    return power.rsqrt()


def _inverse_smooth_magnitude(power: Tensor, grid: Grid) -> Tensor:
    return grid.spread(grid.smooth(power).rsqrt())


def _inverse_first_power(cross: Tensor, magnitude: Tensor, power: Tensor, first: Tensor, grid: Grid) -> Tensor:
    return grid.spread(grid.smooth(power).reciprocal().index_select(1, first))


def _coherence_odds(cross: Tensor, magnitude: Tensor, power: Tensor, first: Tensor, grid: Grid) -> Tensor:
    """``γ / (1 - γ²)``, which on top of SCOT's is Hannan and Thomson's weighting.

    The unknown delay turns the cross-spectrum's phase from bin to bin, so plain smoothing would cancel it. The
    product of two bins a fixed distance apart has the same phase everywhere, and the mean ``γ²``.
    """
    gap = math.ceil(2 * grid.redundancy - 0.5)
    agreement = dsp.power(grid.smooth(cross * cross.roll(gap, -1).conj()))
    agreement = agreement / (grid.smooth(magnitude * magnitude.roll(gap, -1)).square() + 1e-30)
    # Blocks that unrelated channels could match all get the same low weight: their differences are only noise.
    chance = min(0.5, 3 * grid.redundancy / grid.width)
    coherence = ((agreement - chance) / (1 - chance)).clamp(0.15**2, 0.999**2).sqrt()
    return grid.spread(coherence.sqrt() / (1 - coherence))


WEIGHTINGS = {
    "xcorr": Weighting(),  # W = 1
    "ncc": Weighting(),  # W = 1 / √(E_i · E_j); every response is scaled so, and gains drop out of all of them
    "unbiased": Weighting(unbiased=True),  # W = 1, and r(τ) over the number of samples that overlap at τ
    "phat": Weighting(sensor=_inverse_magnitude),  # W = 1 / |X_i · X_j|
    "scot": Weighting(sensor=_inverse_smooth_magnitude),  # W = 1 / √(P_i · P_j)
    "roth": Weighting(pair=_inverse_first_power),  # W = 1 / P_i
    "ml": Weighting(sensor=_inverse_smooth_magnitude, pair=_coherence_odds),  # W = γ / ((1 - γ²) · √(P_i · P_j))
}


def correlate(job: Job, weighting: Weighting) -> Correlation:
    reach = job.max_lag + MARGIN
    segments = dsp.segments(job.signals, max(SEGMENT, 16 * reach), reach)
    samples = segments[0].shape[-1]
    grid = make_grid(samples, dsp.fast_length(samples + reach), job.band, job.signals.dtype, job.signals.device)
    values, sums = _correlate_segment(segments[0], job.pairs, weighting, grid, reach)
    for segment in segments[1:]:
        more_values, more_sums = _correlate_segment(segment, job.pairs, weighting, grid, reach)
        values, sums = values + more_values, sums + more_sums
    emphasis = None
    if weighting.unbiased:
        # Where less than an eighth of the samples overlap, the mean of so few products would outvote any peak.
        lags = torch.linspace(-reach, reach, values.shape[-1], device=values.device)
        emphasis = (1 - lags.abs() / job.signals.shape[-1]).clamp(min=1 / 8).reciprocal()
    white = weighting.sensor is not None and weighting.pair is None and job.band is None
    return correlation_from_sums(
        values,
        sums,
        job.limits,
        grid.redundancy,
        samples=samples,
        candidates=FEW_PEAKS if white else MANY_PEAKS,
        emphasis=emphasis,
    )


@lru_cache(maxsize=8)
@torch.inference_mode(False)  # cached tensors must also serve later calls that need gradients
def make_grid(
    samples: int, size: int, band: tuple[float, float] | None, dtype: torch.dtype, device: torch.device
) -> Grid:
    like = torch.empty(0, dtype=dtype, device=device)
    frequencies = dsp.frequencies(size, like)
    low, high = band or (-0.5, 0.5)
    # Neither the mean nor the Nyquist bin has a phase. A band narrower than a bin keeps its nearest.
    inside = (frequencies >= low - 0.5 / size) & (frequencies <= high + 0.5 / size)
    inside = (inside & (frequencies != 0) & (frequencies.abs() < 0.5 - 0.25 / size)).to(frequencies.dtype)
    angular = 2 * math.pi * frequencies
    return Grid(
        size=size,
        redundancy=size / samples,
        width=max(4, round(size / math.sqrt(samples) / 2.5)),
        # Whitening lifts the leakage from a window's abrupt edges, which is common to all channels, into a peak at 0.
        taper=dsp.taper(samples, min(samples / 32, 256), like),
        band=inside,
        moments=inside[:, None] * angular[:, None] ** torch.arange(3, device=device),
    )


def _correlate_segment(
    signals: Tensor, pairs: Tensor, weighting: Weighting, grid: Grid, reach: int
) -> tuple[Tensor, Tensor]:
    """The correlations and their ``spectrum_sums``, a cache's worth of the batch and the pairs at a time."""
    at_once = (
        max(torch.get_num_threads(), CACHE_BINS * torch.get_num_threads() // len(grid.band))
        if signals.is_cpu
        else 2**31
    )
    values, sums = [], []
    for part in signals.split(max(1, at_once // len(pairs))):
        spectra = dsp.spectrum(part if weighting.sensor is weighting.pair is None else part * grid.taper, grid.size)
        power = dsp.power(spectra) + FLOOR
        gain = grid.band if weighting.sensor is None else weighting.sensor(power, grid) * grid.band
        spectra, magnitudes = spectra * gain, power.sqrt() * gain
        conjugates = spectra.conj_physical()
        for some in pairs.split(at_once):
            first, second = some.unbind(-1)
            cross = spectra.index_select(1, first) * conjugates.index_select(1, second)
            magnitude = magnitudes.index_select(1, first) * magnitudes.index_select(1, second)
            if weighting.pair is not None:
                gain = weighting.pair(cross, magnitude, power, first, grid)
                cross, magnitude = cross * gain, magnitude * gain
            lags = dsp.central_lags(cross, grid.size, reach, real=not signals.is_complex(), oversampling=OVERSAMPLING)
            values.append(lags.flatten(0, 1))
            sums.append(spectrum_sums(magnitude.detach(), grid.moments).flatten(0, 1))
    shape = (len(signals), len(pairs), -1)
    return torch.cat(values).view(shape), torch.cat(sums).view(shape)
