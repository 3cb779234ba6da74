"""Changing a stream's rate, and shifting it by fractions of a sample, with nothing moved in time by accident."""

import math
from collections.abc import Callable
from fractions import Fraction
from functools import cache, lru_cache

import numpy as np
import torch
from numpy.lib.stride_tricks import sliding_window_view
from torch import fft

# The kernel: a sinc with this many zero crossings each side, under a Kaiser window. Images are some 85 dB down.
ZERO_CROSSINGS, KAISER_BETA = 32, 8.6
# A shift is held for a block of samples. A drift of 50 ppm then leaves a sawtooth of ±0.005 samples, with no mean.
FFT_SIZE = 256
BLOCK = FFT_SIZE - 2 * ZERO_CROSSINGS
BLOCKS_AT_ONCE = 2048
PHASES = 1024  # kernels in the table, for a shift that varies
WHOLE = 1e-6  # samples; a shift that is this near to a whole number is one

# Samples ``start`` to ``stop`` of a stream, as ``(channels, samples)``.
Read = Callable[[int, int], np.ndarray]


def resample(read: Read, step: Fraction, first: int, stop: int) -> np.ndarray:
    """The stream at the samples ``k * step``, for ``k`` from ``first`` to ``stop``. Neighbouring reads join exactly."""
    if step == 1:
        return read(first, stop)
    from scipy.signal import resample_poly  # takes half a second to import, and most recordings never need it

    up, down = step.denominator, step.numerator
    margin = math.ceil(ZERO_CROSSINGS * max(step, Fraction(1)) / down)
    low, high = first // up - margin, -(-stop // up) + margin
    signals = resample_poly(read(low * down, high * down), up, down, axis=1, window=_low_pass(max(up, down)))
    return signals[:, first - low * up : stop - low * up]


def shift(read: Read, lead: Callable[[np.ndarray], np.ndarray], first: int, stop: int) -> np.ndarray:
    """The stream at the samples ``k + lead(k)``, for ``k`` from ``first`` to ``stop``. ``lead`` may drift and jump.

    Each block is filtered by overlap-save with the kernel for its own fraction of a sample. Blocks lie on a fixed
    grid, so a sample does not depend on the read that it is part of.
    """
    blocks = np.arange(first // BLOCK, -(-stop // BLOCK)) * BLOCK
    leads = lead(blocks + (BLOCK - 1) / 2)
    wholes = np.floor(leads + WHOLE).astype(np.int64)
    fractions, is_steady = leads - wholes, np.ptp(leads) < WHOLE
    if is_steady and fractions[0] < WHOLE:
        return read(first + int(wholes[0]), stop + int(wholes[0]))

    starts = blocks + wholes - (ZERO_CROSSINGS - 1)
    jumps = np.flatnonzero(np.abs(np.diff(wholes)) > BLOCK) + 1
    parts = []
    for part in np.split(np.arange(len(blocks)), np.union1d(jumps, np.arange(0, len(blocks), BLOCKS_AT_ONCE)[1:])):
        low = int(starts[part].min())
        signals = read(low, int(starts[part].max()) + FFT_SIZE)
        windows = torch.from_numpy(sliding_window_view(signals, FFT_SIZE, 1)[:, starts[part] - low])
        forward, inverse = (fft.fft, fft.ifft) if windows.is_complex() else (fft.rfft, fft.irfft)
        spectra = forward(windows)
        table = (_responses(fractions[:1]) if is_steady else _response_table())[:, : spectra.shape[-1]]
        spectra *= torch.from_numpy(table if is_steady else table[np.rint(fractions[part] * PHASES).astype(int)])
        parts.append(inverse(spectra)[..., :BLOCK].flatten(1).numpy())
    return (parts[0] if len(parts) == 1 else np.concatenate(parts, 1))[:, first - blocks[0] : stop - blocks[0]]


def _kernel(crossings: np.ndarray) -> np.ndarray:
    taper = np.i0(KAISER_BETA * np.sqrt(np.maximum(1 - (crossings / ZERO_CROSSINGS) ** 2, 0))) / np.i0(KAISER_BETA)
    return np.sinc(crossings) * taper


@lru_cache(8)
def _low_pass(stretch: int) -> np.ndarray:
    taps = np.arange(-ZERO_CROSSINGS * stretch, ZERO_CROSSINGS * stretch + 1)
    return (_kernel(taps / stretch) / stretch).astype(np.float32)


def _responses(fractions: np.ndarray) -> np.ndarray:
    """``(fractions, FFT_SIZE)``: the spectrum that reads a window each fraction of a sample ahead."""
    taps = np.arange(1 - ZERO_CROSSINGS, ZERO_CROSSINGS + 1)
    return np.fft.fft(_kernel(taps - fractions[:, None]), FFT_SIZE).conj().astype(np.complex64)


@cache
def _response_table() -> np.ndarray:
    return _responses(np.arange(PHASES + 1) / PHASES)
