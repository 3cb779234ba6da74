"""Spectra, correlation and peak interpolation. Time and frequency run along the last axis."""

import math
from collections.abc import Sequence
from functools import lru_cache

import torch
from torch import Tensor

CACHE_VALUES = 2**17  # So many numbers fit a CPU core's cache, and long work is cut into parts of about that size.
GPU_VALUES = 2**25  # A GPU needs so many at once to be kept busy.
# Lengths whose FFT is fast: a power of two times a small odd factor.
_ODD_FACTORS = (1, 3, 5, 9, 15, 25, 27, 135)


@lru_cache(maxsize=256)
def fast_length(samples: int) -> int:
    """The first fast, even FFT length that holds ``samples``."""
    return min(odd << max(1, (-(-samples // odd) - 1).bit_length()) for odd in _ODD_FACTORS)


def spectrum(signals: Tensor, size: int) -> Tensor:
    """All ``size`` bins of complex signals, or the non-negative half of real ones."""
    return torch.fft.fft(signals, size) if signals.is_complex() else torch.fft.rfft(signals, size)


def real_inverse_fft(spectra: Tensor, samples: int, norm: str = "backward") -> Tensor:
    """``irfft`` that ignores an imaginary part at 0 Hz and at the Nyquist frequency, as only the CPU's does itself."""
    if not spectra.is_cpu:
        is_edge = 2 * torch.arange(spectra.shape[-1], device=spectra.device) % samples == 0
        spectra = torch.complex(spectra.real, spectra.imag.masked_fill(is_edge, 0))
    return torch.fft.irfft(spectra, samples, norm=norm)


def frequencies(size: int, like: Tensor) -> Tensor:
    """The bins of ``spectrum(like, size)``, in cycles a sample."""
    bins = torch.fft.fftfreq if like.is_complex() else torch.fft.rfftfreq
    return bins(size, dtype=like.dtype.to_real(), device=like.device)


def power(values: Tensor) -> Tensor:
    """Squared magnitudes; several times faster than through the complex ``abs``."""
    if not values.is_complex():
        return values.square()
    return torch.add(*torch.view_as_real(values.resolve_conj()).square().unbind(-1))


def taper(samples: int, ramp: float, like: Tensor) -> Tensor:
    """A window that rises over ``ramp`` samples at each end."""
    rise = (torch.arange(0.5, samples, dtype=like.dtype.to_real(), device=like.device) / ramp).clamp(max=1)
    return (torch.minimum(rise, rise.flip(0)) * (math.pi / 2)).sin().square()


def shift_frequency(signals: Tensor, shifts: Tensor, first: int = 0) -> Tensor:
    """Move complex ``(..., samples)``, numbered from ``first``, up by ``shifts``, ``(...)`` cycles a sample."""
    samples = signals.shape[-1]
    block = math.isqrt(samples) + 1
    # Phases need float64, which is slow, so they are the products of a coarse and a fine table.
    phases = 2 * math.pi * shifts[..., None] * torch.arange(block, dtype=torch.float64, device=signals.device)
    fine, coarse = ((1j * turn).exp().to(signals.dtype) for turn in (phases, block * phases + first * phases[..., 1:2]))
    return (coarse[..., None] * fine[..., None, :]).flatten(-2)[..., :samples].mul_(signals)


def segments(signals: Tensor, length: int, overlap: int) -> Tensor:
    """A view ``(..., segments, about length)`` of stretches that cover ``signals`` and share ``overlap`` samples."""
    samples = signals.shape[-1]
    if samples <= length:
        return signals.unsqueeze(-2)
    count = math.ceil((samples - overlap) / (length - overlap))
    step = (samples - overlap) // count
    return signals.unfold(-1, samples - (count - 1) * step, step)


def evenly(count: int) -> Tensor:
    """Numbers from 0 to 1 of which the least few lie evenly among all, however many are taken: the golden sequence."""
    return torch.arange(count, dtype=torch.float64) * ((math.sqrt(5) - 1) / 2) % 1


def split(values: Tensor, size: int, axis: int = 0) -> Sequence[Tensor]:
    """``torch.split``, at no cost where there is one part."""
    return (values,) if values.shape[axis] <= size else values.split(size, axis)


def at_once(each: int, like: Tensor) -> int:
    """How many items of ``each`` values to work on together: what a CPU's cache holds, or enough to fill a GPU."""
    return max(1, (2 * CACHE_VALUES if like.is_cpu else GPU_VALUES) // each)


def cached_parts(items: Tensor, each: int) -> Sequence[Tensor]:
    """Along the first axis, `at_once` at a time."""
    return split(items, at_once(each, items))


def join(parts: Sequence[Tensor], axis: int = 0) -> Tensor:
    """``torch.cat``, with no copy of a lone part."""
    return parts[0] if len(parts) == 1 else torch.cat(list(parts), axis)


def central_lags(cross: Tensor, size: int, reach: int, *, real: bool, oversampling: int = 1) -> Tensor:
    """The correlation whose spectrum is ``cross``, from lag ``-reach`` to ``reach`` in steps of ``1 / oversampling``.

    It is the plain sum over bins, with no division by ``size``. A real signal's bins count twice.
    """
    if real:
        circular = torch.fft.irfft(cross, oversampling * size, norm="forward")
    else:
        gap = cross.new_zeros(*cross.shape[:-1], (oversampling - 1) * size)
        circular = torch.fft.ifft(
            torch.cat([cross[..., : size // 2], gap, cross[..., size // 2 :]], -1), norm="forward"
        )
    steps = oversampling * reach
    return torch.cat([circular[..., circular.shape[-1] - steps :], circular[..., : steps + 1]], -1)


def cross_correlate(signals: Tensor, pairs: Tensor, max_lag: int) -> Tensor:
    """``Σ x_i(n + lag) · x_j*(n)`` of ``(..., sensors, samples)``: ``(..., pairs, 2 · max_lag + 1)``, with no wrap.

    >>> cross_correlate(torch.tensor([[0.0, 0, 1], [0, 1, 0]]), torch.tensor([[0, 1]]), 2).round().abs()
    tensor([[0., 0., 0., 1., 0.]])
    """
    size = fast_length(signals.shape[-1] + max_lag + 1)
    spectra = spectrum(signals, size)
    cross = spectra[..., pairs[:, 0], :] * spectra[..., pairs[:, 1], :].conj()
    return central_lags(cross, size, max_lag, real=not signals.is_complex()) / size


def largest(values: Tensor, count: int, block: int = 64) -> tuple[Tensor, Tensor]:
    """``topk``, unsorted. In a long row it looks only in the blocks with the largest maxima."""
    length = values.shape[-1]
    if length < 4 * count * block:
        return values.topk(count, sorted=False)
    best = values.unfold(-1, block, block).amax(-1).topk(count, sorted=False).indices
    places = (best[..., None] * block + torch.arange(block, device=values.device)).flatten(-2)
    tail = torch.arange(length - length % block, length, device=values.device).expand(*places.shape[:-1], -1)
    places = torch.cat([places, tail], -1)
    tops, index = values.gather(-1, places).topk(count, sorted=False)
    return tops, places.gather(-1, index)


def argmax(values: Tensor) -> tuple[Tensor, Tensor]:
    """The largest value and its index, each ``(..., 1)``."""
    # torch finds a maximum eight times as fast as its place, which pays for the blocks once there are enough values.
    return largest(values, 1) if values.numel() > 2**15 else tuple(values.max(-1, keepdim=True))  # type: ignore[return-value]


def log_sum_exp(values: Tensor) -> Tensor:
    """``logsumexp`` over the last axis, which is many times slower where most of the terms underflow."""
    return values.amax(-1) - values.log_softmax(-1).amax(-1)


def cosine_peak(before: Tensor, middle: Tensor, after: Tensor) -> tuple[Tensor, Tensor]:
    """The offset and height ``A`` of ``A · cos(ω · (n - offset))`` through three samples round a peak of either sign.

    The fit is exact for a narrow band at any carrier. For a full band sampled twice over it is good to 0.01 sample.
    """
    twice = middle + middle
    frequency = ((before + after) / twice).clamp(-0.5, 1 - 1e-9).acos()
    phase = ((after - before) / (twice * frequency.sin())).atan().clamp(-frequency, frequency)
    return phase / frequency, middle / phase.cos().clamp(min=0.5)
