"""The Fourier transform behind a correlation: what depends only on its sizes and its band."""

import math
from dataclasses import dataclass
from functools import lru_cache

import torch
import torch.nn.functional as F
from torch import Tensor

from tdoanet import dsp
from tdoanet.estimators.correlation import OVERSAMPLING, WeightStatistics, weight_statistics

LONGEST_RAMP = 256  # samples of taper at each end of a window
CACHED_SIZE = 2**16  # larger transforms are not kept: they would hold on to much memory


@dataclass(frozen=True)
class Transform:
    size: int  # of the FFT
    real: bool  # whether the signals are
    redundancy: float  # bins for each independent one, from the zero padding
    width: int  # bins in a block of a smoothed spectrum
    taper: Tensor  # (samples,)
    band: Tensor  # (bins,), 1 inside and 0 outside
    moments: Tensor  # (3, bins): the powers 0, 1 and 2 of ω inside the band
    flat: WeightStatistics  # of weights that are all 1

    def smooth(self, values: Tensor) -> Tensor:
        """The mean over about two blocks, for each block. Bins missing at the end count as 0."""
        blocks = -(-len(self.band) // self.width)
        sums = (
            F.pad(values, (self.width, (blocks + 1) * self.width - values.shape[-1]))
            .unflatten(-1, (-1, self.width))
            .sum(-1)
        )
        return torch.add(sums[..., 2:] + sums[..., :-2], sums[..., 1:-1], alpha=2) / (4 * self.width)

    def spread(self, blocks: Tensor) -> Tensor:
        """Give each bin its block's value."""
        return blocks.unsqueeze(-1).expand(*blocks.shape, self.width).flatten(-2)[..., : len(self.band)]

    def correlation(self, cross: Tensor, reach: int) -> Tensor:
        return dsp.central_lags(cross, self.size, reach, real=self.real, oversampling=OVERSAMPLING)

    def statistics(self, sums: Tensor) -> WeightStatistics:
        return weight_statistics(sums, self.redundancy, self.real)

    def sums(self, weights: Tensor) -> Tensor:
        """Sums over bins of ``w`` and then of ``w²``, each times 1, ω and ω²: ``(..., 6)``."""
        return torch.cat([F.linear(weights, self.moments), F.linear(weights.square(), self.moments)], -1)


def make_transform(
    samples: int, size: int, band: tuple[float, float] | None, dtype: torch.dtype, device: torch.device
) -> Transform:
    return (_transform if size <= CACHED_SIZE else _transform.__wrapped__)(samples, size, band, dtype, device)


@lru_cache(maxsize=16)
@torch.inference_mode(False)  # cached tensors must also serve later calls that need gradients
def _transform(
    samples: int, size: int, band: tuple[float, float] | None, dtype: torch.dtype, device: torch.device
) -> Transform:
    like = torch.empty(0, dtype=dtype, device=device)
    frequencies = dsp.frequencies(size, like)
    low, high = band or (-0.5, 0.5)
    # Neither the mean nor the Nyquist bin has a phase. A band narrower than a bin keeps its nearest.
    inside = (frequencies >= low - 0.5 / size) & (frequencies <= high + 0.5 / size)
    inside = (inside & (frequencies != 0) & (frequencies.abs() < 0.5 - 0.25 / size)).to(frequencies.dtype)
    moments = inside * (2 * math.pi * frequencies) ** torch.arange(3, device=device)[:, None]
    return Transform(
        size=size,
        real=not dtype.is_complex,
        redundancy=size / samples,
        width=max(4, round(size / math.sqrt(samples) / 2.5)),
        # Whitening lifts the leakage from a window's abrupt edges, which is common to all channels, into a peak at 0.
        taper=dsp.taper(samples, min(samples / 32, LONGEST_RAMP), like),
        band=inside,
        moments=moments,
        flat=weight_statistics(moments.sum(-1).repeat(2), size / samples, not dtype.is_complex),
    )
