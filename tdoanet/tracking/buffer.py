"""The latest stretch of a stream of samples, and the frames of the window that is heard at each step."""

from dataclasses import dataclass
from functools import cached_property

import numpy as np
import torch

from tdoanet.dsp import fast_length
from tdoanet.inputs import Band
from tdoanet.spectrogram import PAST_FRAMES, Spectrogram

STEADY_SECONDS = 0.032  # A frame is about as long as speech and most calls stay steady.
TAPS, PHASES = 8, 64  # of the windowed sinc that reads between samples: right to a fortieth of one at 0.8 of Nyquist
RUN = 16  # samples that share one shift: at a fortieth of the speed of sound, that is 0.2 samples off at their ends

_OFFSETS = np.arange(TAPS) - (TAPS // 2 - 1) - ((np.arange(PHASES) + 0.5) / PHASES)[:, None]
_KERNELS = (np.sinc(_OFFSETS) * np.cos(np.pi * _OFFSETS / (TAPS + 1)) ** 2).astype(np.float32)


@dataclass(frozen=True)
class StepWindow:
    """The frames that cover so many ``seconds``."""

    seconds: float
    frames: Spectrogram

    @classmethod
    def of(cls, seconds: float, sample_rate: float, band: Band) -> "StepWindow":
        size = fast_length(max(RUN, round(min(STEADY_SECONDS, seconds) * sample_rate)))
        return cls(seconds, Spectrogram(sample_rate, size, band))

    @cached_property
    def times(self) -> np.ndarray:
        """The middles of the frames, in seconds from that of the window."""
        count = self.frames.frames(self.seconds)
        return (np.arange(count) - (count - 1) / 2) / self.frames.rate

    @cached_property
    def offsets(self) -> np.ndarray:
        """The samples that `spectra` takes, counted from the middle of the window. The last show how a click ends."""
        count, hop = len(self.times), self.frames.hop
        return np.arange((count + PAST_FRAMES + 2) * hop) - PAST_FRAMES * hop - (count + 1) * hop // 2

    def spectra(self, samples: np.ndarray) -> list[np.ndarray]:
        """`Spectrogram.over_background` of the ``(channels, samples)`` at `offsets`."""
        return [values.numpy() for values in self.frames.over_background(torch.from_numpy(samples[:, :-1]))]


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

    @property
    def live(self) -> int:
        """How many channels are not silent at present."""
        return int(self.read(self.stop - RUN**2, self.stop).any(1).sum())

    def read(self, first: int, stop: int) -> np.ndarray:
        samples = np.zeros((len(self._samples), stop - first), np.float32)
        low, high = max(first, self._first), min(stop, self.stop)
        if low < high:
            samples[:, low - first : high - first] = self._samples[:, low - self._first : high - self._first]
        return samples

    @staticmethod
    def middles(offsets: np.ndarray) -> np.ndarray:
        """Of the runs of consecutive ``offsets`` that share a shift."""
        return offsets[::RUN] + (RUN - 1) / 2

    def shifted(self, offsets: np.ndarray, shifts: np.ndarray) -> np.ndarray:
        """The samples at consecutive ``offsets`` plus fractional ``shifts``, ``(channels, runs or 1)``."""
        steps = np.floor((offsets[::RUN] + shifts) * PHASES).astype(np.int64)
        whole = steps // PHASES - (TAPS // 2 - 1)
        samples = self.read(first := int(whole.min()), int(whole.max()) + RUN + TAPS)
        whole += samples.shape[1] * np.arange(len(samples))[:, None] - first
        runs = samples.ravel().take(whole + np.arange(RUN + TAPS - 1)[:, None, None])
        kernels = _KERNELS.T[:, steps % PHASES]
        shifted = runs[:RUN] * kernels[0]
        for tap in range(1, TAPS):
            shifted += runs[tap : tap + RUN] * kernels[tap]
        return shifted.transpose(1, 2, 0).reshape(len(samples), -1)[:, : len(offsets)]
