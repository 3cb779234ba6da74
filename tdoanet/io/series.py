"""One recorder's files, joined end to end where nothing was lost between them."""

from bisect import bisect_right
from collections.abc import Sequence
from fractions import Fraction
from functools import cached_property
from itertools import accumulate, pairwise

import numpy as np

from tdoanet.io.samples import SampleFile

MAX_DRIFT = 1e-4  # seconds a second, between the clock that names the files and the one that takes the samples
OFFSET_FRAMES = 2**18  # over which a receiver's constant offset is measured
_TURN_STEP = 1024  # samples


class Series:
    """Files that follow each other with no gap, as one stream. ``start`` is in seconds, on the recorder's clock."""

    def __init__(self, files: Sequence[SampleFile], start: Fraction) -> None:
        self.files, self.start, self.sample_rate = files, start, files[0].sample_rate
        self._firsts = [0, *accumulate(file.frames for file in files)]
        self.starts = np.array([float(start) + first / self.sample_rate for first in self._firsts[:-1]])  # of the files
        self.end = float(self.starts[-1] + float(files[-1].duration))

    def frames_ahead(self, seconds: np.ndarray) -> np.ndarray | float:
        """By how many frames the true sample rate has outrun the nominal one, ``seconds`` after the start."""
        if self.files[0].timing is None:
            return 0.0
        frames, times = self.files[0].timing
        return np.interp(seconds, times, frames - times * self.sample_rate)

    def read(self, start: int, stop: int, centre_frequency: float | None = None) -> np.ndarray:
        """Frames ``start`` to ``stop`` as ``(channels, samples)``, as if tuned to ``centre_frequency``."""
        low, high = (bisect_right(self._firsts, frame, 1, len(self.files)) - 1 for frame in (start, stop - 1))
        edges = pairwise([start, *self._firsts[low + 1 : high + 1], stop])
        parts = [
            self.files[index].read(first - self._firsts[index], last - self._firsts[index])
            for index, (first, last) in enumerate(edges, low)
        ]
        signals = parts[0] if len(parts) == 1 else np.concatenate(parts, 1)
        own = self.files[0].centre_frequency
        if own is not None and centre_frequency is not None and own != centre_frequency:
            # The receiver's spike at 0 Hz would move to a frequency at which it passes for a signal.
            signals[:, max(-start, 0) : max(self._firsts[-1] - start, 0)] -= self._offset
            signals *= _turns((own - centre_frequency) / self.sample_rate, start, stop)
        return signals

    @cached_property
    def _offset(self) -> np.ndarray:
        return self.files[0].read(0, min(self.files[0].frames, OFFSET_FRAMES)).mean(1, keepdims=True)


def join(files: Sequence[tuple[SampleFile, Fraction, Fraction]]) -> list[Series]:
    """Series from one recorder's ``(file, start, step)`` in order of time. A start is rounded to ``step`` seconds.

    A recording that is split between two seconds has the next file's name rounded, so the samples tell the time
    better than the name. Short pauses between files look the same at first, but add up to more than rounding can.
    """
    groups = [[files[0]]]
    for (before, earlier, rounding), (file, start, step) in pairwise(files):
        gap = abs(start - earlier - before.duration)
        if _kind(before) == _kind(file) and before.timing is None and (gap == 0 or gap < max(rounding, step)):
            groups[-1].append((file, start, step))
        else:
            groups.append([(file, start, step)])
    series = []
    for group in groups:
        members, starts, steps = zip(*group, strict=True)
        whole = Series(members, starts[0])
        errors = np.array(starts, float) - whole.starts
        if np.ptp(errors) <= max(steps) + MAX_DRIFT * (whole.end - whole.start):
            series.append(whole)
        else:
            series += [Series([file], start) for file, start, _ in group]
    return series


def _kind(file: SampleFile) -> tuple[object, ...]:
    return file.sample_rate, file.channels, file.centre_frequency, file.timing is None


def _turns(cycles: float, start: int, stop: int) -> np.ndarray:
    """exp(2πi·cycles·k) for k from ``start`` to ``stop``, as a product of coarse and fine steps, which is quicker."""
    coarse, fine = np.arange(start, stop, _TURN_STEP), np.arange(_TURN_STEP)
    factors = (np.exp(2j * np.pi * cycles * steps).astype(np.complex64) for steps in (coarse, fine))
    return np.outer(*factors).ravel()[: stop - start]
