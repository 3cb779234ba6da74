"""A recording's samples, whatever its format; and one recorder's files, joined where nothing was lost between them."""

from bisect import bisect_right
from collections.abc import Sequence
from dataclasses import dataclass
from fractions import Fraction
from functools import cached_property
from itertools import accumulate, pairwise
from pathlib import Path

import numpy as np
import torch

from tdoanet.dsp import shift_frequency

MAX_DRIFT = 1e-4  # seconds a second, between the clock that names the files and the one that takes the samples
OFFSET_FRAMES = 2**18  # A receiver's constant offset is measured over so many.


@dataclass(eq=False)
class SampleFile:
    """A recording's header, and its samples on request. It pickles, and any number of threads may read it."""

    path: Path
    sample_rate: int  # hertz; nominal, where there is a `timing`
    channels: int
    frames: int
    is_iq: bool = False
    start: Fraction | None = None  # seconds since 1970 in UTC, where the format has an exact time of its own
    # Frame numbers and the true seconds since the first frame, for a rate that is known better than `sample_rate`.
    timing: tuple[np.ndarray, np.ndarray] | None = None
    centre_frequency: float | None = None  # hertz
    location: tuple[float, ...] | None = None  # longitude, latitude and perhaps height
    # Where the recording has gaps, or the file holds other things: (segments, 3), in order, with each one's first
    # frame, its place in the file, and its number of frames.
    segments: np.ndarray | None = None

    @property
    def duration(self) -> Fraction:
        return Fraction(self.frames, self.sample_rate) if self.timing is None else Fraction(self.timing[1][-1])

    @property
    def dtype(self) -> type[np.generic]:
        return np.complex64 if self.is_iq else np.float32

    def read(self, start: int, stop: int) -> np.ndarray:
        """Frames ``start`` to ``stop`` as ``(channels, samples)`` of `dtype`; zeros where the file has none."""
        signals = np.zeros((self.channels, stop - start), self.dtype)
        segments = np.array([[0, 0, self.frames]]) if self.segments is None else self.segments
        reached = slice(max(segments[:, 0].searchsorted(start, "right") - 1, 0), segments[:, 0].searchsorted(stop))
        for first, place, count in segments[reached].tolist():
            if (low := max(start, first)) < (high := min(stop, first + count)):
                self._fill(signals[:, low - start : high - start], place, low - first)
        return signals

    def leave_gaps(self, starts: np.ndarray, ends: np.ndarray, delays: np.ndarray) -> None:
        """Put each stretch of the stored frames later, by its number of frames in ``delays``."""
        self.segments, self.frames = np.stack([starts + delays, starts, ends - starts], -1), int(ends[-1] + delays[-1])

    def chunk(self, name: str) -> bytes:
        """The content of a WAV file's chunk of metadata, or nothing."""
        return b""

    def _fill(self, signals: np.ndarray, place: int, skipped: int) -> None:
        """With the frames of the segment at ``place``, but for the first few."""
        raise NotImplementedError

    def close(self) -> None:
        """Let go of what was kept to make the next read quick."""


@dataclass(eq=False, kw_only=True)
class RawFile(SampleFile):
    """Interleaved numbers. A segment's place is in bytes."""

    number: np.dtype  # of a sample, or of its I or Q
    data_path: Path | None = None  # where the numbers are, if not in `path`

    def _fill(self, signals: np.ndarray, place: int, skipped: int) -> None:
        width, size = self.channels * (1 + self.is_iq), self.number.itemsize
        count, offset = width * signals.shape[1], place + skipped * width * size
        values = np.fromfile(self.data_path or self.path, self.number, count, offset=offset)
        values = values.astype(np.float32, copy=False)
        if self.number.kind != "f":
            full_scale = 2 ** (8 * size - 1)
            if self.number.kind == "u":
                values -= full_scale - 0.5
            values *= 1 / full_scale
        signals[:] = values.reshape(signals.shape[1], width).view(self.dtype).T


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
            shift = torch.full((len(signals),), (own - centre_frequency) / self.sample_rate, dtype=torch.float64)
            signals = shift_frequency(torch.from_numpy(signals), shift, start).numpy()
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
