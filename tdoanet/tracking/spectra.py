"""Short-time spectra, and how far each bin rises above the sound before it.

A sound's direct path arrives first, so a bin that is rising holds little of its echoes (the precedence effect).
"""

from dataclasses import dataclass
from functools import cached_property

import numpy as np
import torch
from numpy.lib.stride_tricks import sliding_window_view

from tdoanet.dsp import fast_length
from tdoanet.inputs import Band

FRAME = 0.032  # s: about as long as speech and most calls stay steady
PAST = 3  # frames whose mean power is the background of the next


@dataclass(frozen=True)
class Frames:
    """How a ``window`` of so many seconds is cut into frames that overlap by half."""

    rate: float
    window: float
    band: Band

    @cached_property
    def size(self) -> int:
        return fast_length(max(16, round(min(FRAME, self.window) * self.rate)))

    @cached_property
    def count(self) -> int:
        return max(1, round(2 * self.window * self.rate / self.size))

    @cached_property
    def offsets(self) -> np.ndarray:
        """The samples that `spectra` takes, counted from the middle of the window. The last show how a click ends."""
        hop = self.size // 2
        return np.arange((self.count + PAST + 2) * hop) - PAST * hop - (self.count + 1) * hop // 2

    @cached_property
    def times(self) -> np.ndarray:
        """The middles of the frames, in seconds from that of the window."""
        return (np.arange(self.count) - (self.count - 1) / 2) * self.size / 2 / self.rate

    @cached_property
    def hertz(self) -> np.ndarray:
        return np.fft.rfftfreq(self.size, 1 / self.rate)

    @cached_property
    def inside(self) -> np.ndarray:
        """1 for the bins within the band. A constant offset leaks into the first two, and the last has no phase."""
        (low, high), step = self.band or (0, np.inf), self.hertz[1]
        return (
            (self.hertz >= max(low - step / 2, 2 * step))
            & (self.hertz <= high + step / 2)
            & (self.hertz < self.hertz[-1])
        ).astype(np.float32)

    @cached_property
    def taper(self) -> np.ndarray:
        return np.hanning(self.size + 1)[:-1].astype(np.float32)

    def spectra(self, samples: np.ndarray) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
        """``(channels, frames, bins)`` spectra of the samples at `offsets`, their power, and that of the background."""
        level = np.abs(samples).max(1, keepdims=True)
        frames = sliding_window_view(samples / np.where(level > 0, level, 1), self.size, 1)[:, : -1 : self.size // 2]
        spectra = torch.fft.rfft(torch.from_numpy(frames * self.taper)).numpy()
        power = spectra.real**2 + spectra.imag**2 + np.float32(1e-12)
        background = np.mean([power[:, back : back + self.count] for back in range(PAST)], 0)
        return spectra[:, PAST:], power[:, PAST:], background
