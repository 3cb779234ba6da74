"""The latest stretch of a stream of samples."""

import numpy as np
from numpy.lib.stride_tricks import sliding_window_view

TAPS, PHASES = 8, 64  # of the windowed sinc that reads between samples: right to a fortieth of one at 0.8 of Nyquist

_OFFSETS = np.arange(TAPS) - (TAPS // 2 - 1) - ((np.arange(PHASES) + 0.5) / PHASES)[:, None]
_KERNELS = (np.sinc(_OFFSETS) * np.cos(np.pi * _OFFSETS / (TAPS + 1)) ** 2).astype(np.float32)


class Buffer:
    """Samples are numbered from the stream's start. Those that it does not hold read as zeros."""

    def __init__(self, channels: int, keep: int) -> None:
        self.keep, self.stop = keep, 0
        self._samples, self._first = np.zeros((channels, 2 * keep), np.float32), 0

    def append(self, block: np.ndarray) -> None:
        """At most ``keep`` samples, after which the ``keep`` before them are still held."""
        if self.stop + block.shape[1] > self._first + self._samples.shape[1]:
            self._samples[:, : self.keep] = self.read(self.stop - self.keep, self.stop)
            self._first = self.stop - self.keep
        self._samples[:, self.stop - self._first :][:, : block.shape[1]] = block
        self.stop += block.shape[1]

    def read(self, first: int, stop: int) -> np.ndarray:
        samples = np.zeros((len(self._samples), stop - first), np.float32)
        low, high = max(first, self._first), min(stop, self.stop)
        if low < high:
            samples[:, low - first : high - first] = self._samples[:, low - self._first : high - self._first]
        return samples

    def resample(self, places: np.ndarray) -> np.ndarray:
        """Each channel at its own ``(channels, samples)`` fractional sample numbers."""
        first = int(np.floor(places.min()))
        steps = ((places - first) * PHASES).astype(np.int64)
        samples = self.read(first - (TAPS // 2 - 1), int(places.max()) + TAPS)
        whole = steps // PHASES + samples.shape[1] * np.arange(len(samples))[:, None]
        taps = sliding_window_view(samples.ravel(), TAPS)[whole]
        return np.einsum("cst,cst->cs", taps, _KERNELS.take(steps % PHASES, 0))
