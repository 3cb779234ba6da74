"""Stretches of one audio file, read exactly and at any rate."""

import logging
import math
import os
import re
from collections.abc import Callable, Iterator
from contextlib import contextmanager, nullcontext, suppress
from fractions import Fraction
from pathlib import Path

import numpy as np
import soundfile

from tdoanet.io.tables import FilePath

log = logging.getLogger(__name__)

AUDIO_SUFFIXES = {".wav", ".flac", ".mp3", ".ogg", ".oga", ".opus", ".aif", ".aiff", ".w64", ".rf64", ".bwf", ".caf"}
BLOCK_FRAMES = 2**14  # decoded and transposed at a time, within the cache
MP3_RUN_IN = 2**14  # frames; an MP3 frame borrows bits from those before it, so the first after a seek are wrong
# The resampling kernel: this many zero crossings each side of a Kaiser window. Images are some 85 dB down.
ZERO_CROSSINGS, KAISER_BETA = 32, 8.6
# What libsndfile logs on opening a WAV, AIFF or Ogg file that ends before its header says.
_CUT_OFF = re.compile(r"(data|SSND) : \d+ \(should be|lacks an end-of-stream")


def audio_files(folder: FilePath) -> list[Path]:
    """The audio files in a folder and its subfolders, in order of name, without hidden ones."""
    found = (path for path in Path(folder).rglob("*") if path.suffix.lower() in AUDIO_SUFFIXES and path.is_file())
    return sorted(path for path in found if not any(part.startswith(".") for part in path.relative_to(folder).parts))


def read_audio(path: FilePath, sample_rate: int | None = None) -> tuple[np.ndarray, int]:
    """A whole file as float32 ``(channels, samples)``, resampled to ``sample_rate`` if given, and its rate."""
    file = AudioFile(path)
    rate = sample_rate or file.sample_rate
    step = Fraction(file.sample_rate, rate)
    return resample(file.read, Fraction(0), step, math.ceil(file.frames / step)), rate


class AudioFile:
    """An audio file's header, and its samples on request. A file that is cut off is named in one warning."""

    def __init__(self, path: FilePath) -> None:
        self.path = Path(path)
        self._handle: soundfile.SoundFile | None = None
        self._reported = False
        if not self.path.is_file():
            raise ValueError(f"Cannot read the recording {path}: there is no such file.")
        try:
            with soundfile.SoundFile(self.path) as file:
                self.sample_rate: int = file.samplerate
                self.channels: int = file.channels
                self.frames: int = file.frames
                self.format: str = file.format
                self.tags: dict[str, str] = file.copy_metadata()
                self.has_broadcast_header = "\nbext : " in file.extra_info
                cut_off = _CUT_OFF.search(file.extra_info)
        except (soundfile.LibsndfileError, TypeError) as error:  # TypeError: a .raw file, which has no header
            reason = getattr(error, "error_string", "It has no header.")
            raise ValueError(f"Cannot read the recording {path}: {reason} Use WAV, FLAC, MP3 or Ogg.") from error
        if not 0 < self.frames < 2**62:  # libsndfile gives the largest count for a length that it cannot tell
            raise ValueError(f"Cannot read the recording {path}: its header gives no length. Export it again.")
        if cut_off:
            self._report_damage(self.frames)
        elif self.format == "FLAC":
            self.read(self.frames - 1, self.frames)

    def read(self, start: int, stop: int) -> np.ndarray:
        """Frames ``start`` to ``stop`` as float32 ``(channels, samples)``; zeros where the file has none."""
        signals = np.zeros((self.channels, stop - start), np.float32)
        position, end = max(start, 0), min(stop, self.frames)
        if position >= end:
            return signals
        # Vorbis seeks exactly only in a file just opened. MP3 finds its place quickly only in one kept open.
        is_mp3 = self.format == "MP3"
        run_in = min(position, MP3_RUN_IN) if is_mp3 else 0
        # soundfile seeks after every read, so those two are read in one piece.
        block_frames = end - position if is_mp3 or self.format == "OGG" else BLOCK_FRAMES
        with suppress(soundfile.LibsndfileError), _quiet_decoder() if is_mp3 else nullcontext():
            file = self._handle = self._handle or soundfile.SoundFile(self.path)
            file.seek(position - run_in)
            while position < end:
                block = file.read(run_in + min(block_frames, end - position), "float32", always_2d=True)[run_in:]
                if not len(block):
                    break
                signals[:, position - start : position - start + len(block)] = block.T
                position, run_in = position + len(block), 0
        if position < end or not is_mp3:
            self.close()
        if position < end:
            self._report_damage(position)
        return signals

    def close(self) -> None:
        if self._handle is not None:
            self._handle.close()
            self._handle = None

    def _report_damage(self, frame: int) -> None:
        if not self._reported:
            self._reported = True
            log.warning(
                f"{self.path} is cut off or damaged, at or before {frame / self.sample_rate:.2f} s. "
                "What is missing counts as silence."
            )


@contextmanager
def _quiet_decoder() -> Iterator[None]:
    """libmpg123 prints errors about the frames that follow a seek, which are thrown away, and cannot be told not to."""
    errors, nowhere = os.dup(2), os.open(os.devnull, os.O_WRONLY)
    try:
        os.dup2(nowhere, 2)
        yield
    finally:
        os.dup2(errors, 2)
        os.close(errors)
        os.close(nowhere)


def resample(read: Callable[[int, int], np.ndarray], first: Fraction, step: Fraction, count: int) -> np.ndarray:
    """The signal at the frames ``first + k * step``, for ``k < count``, which need not be whole.

    ``read(start, stop)`` gives ``(channels, samples)``. One kernel changes the rate and makes the shift, so
    neighbouring stretches join exactly and nothing moves in time.
    """
    if step == 1 and first.denominator == 1:
        return read(int(first), int(first) + count)
    from scipy.signal import upfirdn  # takes half a second to import, and most recordings never need it

    up, down = step.denominator, step.numerator
    stretch = max(step, Fraction(1))
    reach = math.ceil(ZERO_CROSSINGS * stretch)
    start = math.floor(first) - reach
    signals = read(start, math.ceil(first + count * step) + reach)
    # upfirdn gives y[m] = Σ x[j] h[m·down - j·up]. The kernel's centre is put where y[skip] falls on `first`.
    skip = math.ceil((first - start + reach) / step)
    centre = float(skip * down - (first - start) * up)
    crossings = (np.arange(math.ceil(centre) + reach * up + 1) - centre) / float(up * stretch)
    taper = np.i0(KAISER_BETA * np.sqrt(np.maximum(1 - (crossings / ZERO_CROSSINGS) ** 2, 0))) / np.i0(KAISER_BETA)
    kernel = np.sinc(crossings) * taper * (np.abs(crossings) < ZERO_CROSSINGS) / float(stretch)
    return upfirdn(kernel.astype(np.float32), signals, up, down)[:, skip : skip + count]
