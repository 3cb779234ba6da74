"""The Fourier transform behind a correlation: what depends only on its sizes and its band."""

import math
from dataclasses import dataclass
from functools import cached_property, lru_cache

import torch
import torch.nn.functional as F
from torch import Tensor

from tdoanet import dsp
from tdoanet.estimators.correlation import OVERSAMPLING, WeightStatistics, weight_statistics

LONGEST_RAMP = 256  # samples of taper at each end of a window
LEAKAGE_MARGIN = 30.0  # times its mean: leakage comes from a few samples, so its level scatters widely
CACHED_SIZE = 2**16  # larger transforms are not kept: they would hold on to much memory
# A few lags are oversampled by a filter, at half the cost of a longer inverse transform. It is exact to a thousandth
# below PASSBAND, so the last 1.6% of the spectrum, where a recorder's own filter leaves nothing, is not used then.
FEW_LAGS, TAPS = 128, 112  # samples either side
PASSBAND = 0.492  # cycles a sample
KAISER = 5.6  # the window's β for 60 dB


@dataclass(frozen=True)
class Transform:
    size: int  # of the FFT
    bins: int
    real: bool  # whether the signals are
    redundancy: float  # bins for each independent one, from the zero padding
    width: int  # bins in a block of a smoothed spectrum
    taper: Tensor  # (samples,)
    band: Tensor  # (bins,), 1 inside and 0 outside
    flat_band: Tensor  # the same, scaled so that phases which all agree give a correlation of 1
    moments: Tensor  # (3, bins): the powers 0, 1 and 2 of ω inside the band
    interpolator: Tensor | None  # (whole lags, oversampled lags), where few lags are wanted
    flat: WeightStatistics  # of weights that are all 1

    def smooth(self, values: Tensor, each: int = 1) -> Tensor:
        """The mean over about two blocks, for each block. ``each`` bin may have several values; missing ones are 0."""
        blocks, width = -(-self.bins // self.width), each * self.width
        sums = F.pad(values, (width, (blocks + 1) * width - values.shape[-1])).unflatten(-1, (-1, width)).sum(-1)
        return torch.add(sums[..., 2:] + sums[..., :-2], sums[..., 1:-1], alpha=2) / (4 * self.width)

    def smooth_power(self, spectra: Tensor) -> Tensor:
        return self.smooth(torch.view_as_real(spectra).flatten(-2).square(), 2)

    def is_leakage(self, powers: Tensor) -> Tensor:
        """Which blocks of smoothed powers hold no more than the taper spreads to them from the others.

        Leakage comes from the window's ends, which all channels share, so whitening it would make a peak near lag 0.
        """
        return powers < powers.detach() @ self._leakage

    @cached_property
    @torch.inference_mode(False)
    def _leakage(self) -> Tensor:
        """``(blocks, blocks)``: the share of each one's power that reaches each other, round a circle."""
        blocks = -(-self.bins // self.width)
        response = dsp.power(torch.fft.rfft(self.taper.double(), self.size)) / (self.size * self.taper.square().sum())
        shares = F.pad(response, (self.width // 2, blocks * self.width))[: blocks * self.width].view(blocks, -1).sum(-1)
        index = torch.arange(blocks, dtype=torch.int32, device=shares.device)
        steps = (index[:, None] - index).abs_()
        shares[:3] = 0  # smoothing reaches the nearer ones
        return (LEAKAGE_MARGIN * shares).to(self.taper)[steps if self.real else steps.minimum(blocks - steps)]

    def spread(self, blocks: Tensor) -> Tensor:
        """Give each bin its block's value."""
        return blocks.unsqueeze(-1).expand(*blocks.shape, self.width).flatten(-2)[..., : self.bins]

    def correlation(self, cross: Tensor, reach: int) -> Tensor:
        """The values of ``Correlation``, to ``reach`` samples either side of lag 0."""
        if self.interpolator is None:
            return dsp.central_lags(cross, self.size, reach, real=self.real, oversampling=OVERSAMPLING)
        return dsp.central_lags(cross, self.size, reach + TAPS, real=True) @ self.interpolator

    def statistics(self, sums: Tensor) -> WeightStatistics:
        return weight_statistics(sums, self.redundancy, self.real)

    def sums(self, weights: Tensor) -> Tensor:
        """Sums over bins of ``w`` and then of ``w²``, each times 1, ω and ω²: ``(..., 6)``."""
        return torch.cat([F.linear(weights, self.moments), F.linear(weights.square(), self.moments)], -1)


def edge_taper(samples: int, like: Tensor) -> Tensor:
    """Whitening lifts the leakage from a window's abrupt edges, which is common to all channels, into a peak at 0."""
    return dsp.taper(samples, min(samples / 32, LONGEST_RAMP), like)


def make_transform(
    samples: int,
    size: int,
    band: tuple[float, float] | None,
    dtype: torch.dtype,
    device: torch.device,
    reach: int | None = None,
) -> Transform:
    """With a ``reach``, the transform may serve that one only."""
    few = reach is not None and reach <= FEW_LAGS and size >= 8 * (reach + TAPS) and not dtype.is_complex
    make = _transform if size <= CACHED_SIZE else _transform.__wrapped__
    return make(samples, size, band, dtype, device, reach if few and (band is None or band[1] < PASSBAND) else None)


@lru_cache(maxsize=16)
@torch.inference_mode(False)  # cached tensors must also serve later calls that need gradients
def _transform(
    samples: int,
    size: int,
    band: tuple[float, float] | None,
    dtype: torch.dtype,
    device: torch.device,
    reach: int | None,
) -> Transform:
    like = torch.empty(0, dtype=dtype, device=device)
    frequencies = dsp.frequencies(size, like)
    low, high = band or (-0.5, 0.5 if reach is None else PASSBAND)
    # Neither the mean nor the Nyquist bin has a phase. A band narrower than a bin keeps its nearest.
    inside = (frequencies >= low - 0.5 / size) & (frequencies <= high + 0.5 / size)
    inside = (inside & (frequencies != 0) & (frequencies.abs() < 0.5 - 0.25 / size)).to(frequencies.dtype)
    moments = inside * (2 * math.pi * frequencies) ** torch.arange(3, device=device)[:, None]
    flat = weight_statistics(moments.sum(-1).repeat(2), size / samples, not dtype.is_complex)
    width = max(4, round(size / math.sqrt(samples) / 2.5))
    return Transform(
        size=size,
        bins=len(inside),
        real=not dtype.is_complex,
        redundancy=size / samples,
        width=width,
        taper=edge_taper(samples, like),
        band=inside,
        flat_band=inside * flat.scale,
        moments=moments,
        interpolator=None if reach is None else _interpolator(reach).to(like),
        flat=flat,
    )


def _interpolator(reach: int) -> Tensor:
    """A sinc in a Kaiser window, from the lags within ``reach + TAPS`` to the oversampled ones within ``reach``."""
    whole = torch.arange(-reach - TAPS, reach + TAPS + 1, dtype=torch.float64)
    distance = whole[:, None] - torch.linspace(-reach, reach, 2 * OVERSAMPLING * reach + 1, dtype=torch.float64)
    window = (KAISER * (1 - (distance / TAPS).square()).relu().sqrt()).i0() * (distance.abs() <= TAPS)
    return distance.sinc() * window / window.max()
