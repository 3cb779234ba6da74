"""What every recording has, whatever its format; and samples that lie in a file as plain numbers."""

from dataclasses import dataclass
from fractions import Fraction
from pathlib import Path

import numpy as np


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

    @property
    def duration(self) -> Fraction:
        return Fraction(self.frames, self.sample_rate) if self.timing is None else Fraction(self.timing[1][-1])

    @property
    def dtype(self) -> type[np.generic]:
        return np.complex64 if self.is_iq else np.float32

    def read(self, start: int, stop: int) -> np.ndarray:
        """Frames ``start`` to ``stop`` as ``(channels, samples)`` of `dtype`; zeros where the file has none."""
        raise NotImplementedError

    def close(self) -> None:
        """Let go of what was kept to make the next read quick."""


@dataclass(eq=False, kw_only=True)
class RawFile(SampleFile):
    """Interleaved numbers, in segments between which the file holds other things or the recording has gaps."""

    number: np.dtype  # of a sample, or of its I or Q
    segments: np.ndarray  # (segments, 3), in order: the first frame, its offset in bytes, and the number of frames
    data_path: Path | None = None  # where the numbers are, if not in `path`

    def read(self, start: int, stop: int) -> np.ndarray:
        width = self.channels * (1 + self.is_iq)
        values = np.zeros((stop - start, width), np.float32)
        firsts = self.segments[:, 0]
        reached = self.segments[max(firsts.searchsorted(start, "right") - 1, 0) : firsts.searchsorted(stop)]
        full_scale = 1 if self.number.kind == "f" else 2 ** (8 * self.number.itemsize - 1)
        with (self.data_path or self.path).open("rb") as file:
            for first, offset, count in reached.tolist():
                low, high = max(start, first), min(stop, first + count)
                if low < high:
                    file.seek(offset + (low - first) * width * self.number.itemsize)
                    part = values[low - start : high - start]
                    part[:] = np.fromfile(file, self.number, part.size).reshape(part.shape)
                    if self.number.kind == "u":
                        part -= full_scale - 0.5
                    if full_scale > 1:
                        part *= 1 / full_scale
        return values.view(self.dtype).T
