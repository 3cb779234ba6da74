"""Stretches of one audio file, read exactly."""

import logging
import math
import os
import re
import struct
from collections.abc import Collection, Iterator
from contextlib import suppress
from fractions import Fraction
from pathlib import Path
from typing import NamedTuple

import numpy as np
import soundfile

from tdoanet.io.mp3 import BLOCK_FRAMES as MP3_BLOCK_FRAMES
from tdoanet.io.mp3 import Mp3Decoder
from tdoanet.io.resampling import resample
from tdoanet.io.series import SampleFile
from tdoanet.io.tables import FilePath

log = logging.getLogger(__name__)

AUDIO_SUFFIXES = {".wav", ".flac", ".mp3", ".ogg", ".oga", ".opus", ".aif", ".aiff", ".w64", ".rf64", ".bwf", ".caf"}
BLOCK_FRAMES = 2**14  # decoded and transposed at a time, within the cache
MAX_CHUNK_BYTES = 2**20  # of metadata
UNKNOWN_SIZE = 2**32 - 1  # of a chunk. RF64 gives the true size in its ds64 chunk
# What libsndfile logs on opening a W64, AIFF or Ogg file that ends before its header says.
_CUT_OFF = re.compile(r"(riff|SSND) : \d+ \(should be|lacks an end-of-stream")
# A triggered AudioMoth replaces silence by one block of the file, whose first samples are the bits, as ±1 and lowest
# first, of how many blocks it stands for. The rest are zeros. Its names end in T, and its comment gives the trigger.
AUDIOMOTH_BLOCK, AUDIOMOTH_BITS = 256, 32  # samples of 16 bits
_TRIGGERED = re.compile(r"\d{6}T(?![^\W_])|(Amplitude threshold|Frequency trigger)")


def audio_files(folder: FilePath, suffixes: Collection[str] = AUDIO_SUFFIXES) -> list[Path]:
    """The audio files in a folder and its subfolders, in order of name, without hidden ones."""
    found = (path for path in Path(folder).rglob("*") if path.suffix.lower() in suffixes and path.is_file())
    depth = len(Path(folder).parts)
    return sorted(path for path in found if not any(part.startswith(".") for part in path.parts[depth:]))


def read_audio(path: FilePath, sample_rate: int | None = None) -> tuple[np.ndarray, int]:
    """A whole file as float32 ``(channels, samples)``, resampled to ``sample_rate`` if given, and its rate."""
    file = AudioFile(path)
    rate = sample_rate or file.sample_rate
    step = Fraction(file.sample_rate, rate)
    signals = resample(file.read, step, 0, math.ceil(file.frames / step))
    file.close()
    return signals, rate


class Chunk(NamedTuple):
    """A part of a WAV file. Recorders keep in them what libsndfile does not read."""

    name: str
    offset: int  # of its content, in bytes
    size: int  # as its header states it, which may be more than the file holds


def wav_chunks(path: Path) -> Iterator[Chunk]:
    """Each chunk of a WAV or RF64 file, up to its end or the first damage. A file of another format has none."""
    with path.open("rb") as file:
        header = file.read(36)
        if header[:4] not in (b"RIFF", b"RF64", b"BW64"):
            return
        file.seek(12)
        while len(head := file.read(8)) == 8 and all(32 <= byte < 127 for byte in head[:4]):
            name, size = struct.unpack("<4sI", head)
            if size == UNKNOWN_SIZE and header[12:16] == b"ds64":
                size = int.from_bytes(header[28:36], "little")
            yield Chunk(name.decode(), file.tell(), size)
            file.seek(size, 1)
            if size % 2 and file.peek(1)[:1] == b"\0":  # not every writer pads to an even size, as it should
                file.seek(1, 1)


class AudioFile(SampleFile):
    """A file that libsndfile reads. One that is cut off is named in one warning."""

    def __init__(self, path: FilePath) -> None:
        path = Path(path)
        if not path.is_file():
            raise ValueError(f"Cannot read the recording {path}: there is no such file.")
        try:
            with soundfile.SoundFile(path) as file:
                super().__init__(path, file.samplerate, file.channels, file.frames)
                self.format: str = file.format
                self.tags: dict[str, str] = file.copy_metadata()
                is_mono_16_bit = (file.channels, file.subtype) == (1, "PCM_16")
                is_cut_off = bool(_CUT_OFF.search(file.extra_info))
            self._mp3 = Mp3Decoder(path) if self.format == "MP3" else None
            if self._mp3 and not self._mp3.has_header():
                self.frames = self._mp3.count_frames()
        except (soundfile.LibsndfileError, TypeError) as error:  # TypeError: a .raw file, which has no header
            reason = getattr(error, "error_string", "It has no header.")
            raise ValueError(
                f"Cannot read the recording {path}: {reason} Use WAV, FLAC, MP3 or Ogg; "
                "raw IQ needs --format, or a name that ends in .cu8, .cs8, .cs16 or .cf32."
            ) from error
        if not 0 < self.frames < 2**62:  # libsndfile gives the largest count for a length that it cannot tell
            raise ValueError(f"Cannot read the recording {path}: its header gives no length. Export it again.")

        self._chunks = {chunk.name: chunk for chunk in wav_chunks(path)}
        self._reported = False
        if data := self._chunks.get("data"):
            size = path.stat().st_size
            is_cut_off = data.offset + data.size > size and data.size != UNKNOWN_SIZE
            self._warn_of_unlisted_samples(max(chunk.offset + chunk.size for chunk in self._chunks.values()), size)
            if is_mono_16_bit and _TRIGGERED.search(f"{path.stem} {self.tags.get('comment')}"):
                _expand(self, data.offset)
        if is_cut_off:
            self._report_damage(self.frames)
        elif self.format == "FLAC":
            self.read(self.frames - 1, self.frames)

    def chunk(self, name: str) -> bytes:
        if name not in self._chunks:
            return b""
        with self.path.open("rb") as file:
            file.seek(self._chunks[name].offset)
            return file.read(min(self._chunks[name].size, MAX_CHUNK_BYTES))

    def pair_channels(self) -> None:
        """Take each two channels as the I and Q of one."""
        if self.channels % 2:
            raise ValueError(f"{self.path} has {self.channels} channel(s), which cannot be I and Q. Leave out --iq.")
        self.is_iq, self.channels = True, self.channels // 2

    def _fill(self, signals: np.ndarray, place: int, skipped: int) -> None:
        start, done = place + skipped, 0
        with suppress(soundfile.LibsndfileError):
            for block in self._blocks(start, start + signals.shape[1]):
                if not len(block):
                    break
                signals[:, done : done + len(block)] = block.view(self.dtype).T
                done += len(block)
        if done < signals.shape[1]:
            if not os.access(self.path, os.R_OK):
                raise OSError(f"The recording {self.path} is gone, or can no longer be read. Restore it and run again.")
            self._report_damage(start + done)

    def close(self) -> None:
        if self._mp3:
            self._mp3.close()

    def _blocks(self, start: int, stop: int) -> Iterator[np.ndarray]:
        if self._mp3:
            for index in range(start // MP3_BLOCK_FRAMES, (stop - 1) // MP3_BLOCK_FRAMES + 1):
                first = index * MP3_BLOCK_FRAMES
                yield self._mp3.block(index)[max(start - first, 0) : stop - first]
            return
        # A handle cannot be shared between threads, so each read has its own. Vorbis seeks exactly only in a file just
        # opened, and soundfile seeks after every read, so it is read in one piece.
        size = stop - start if self.format == "OGG" else BLOCK_FRAMES
        with soundfile.SoundFile(self.path) as file:
            file.seek(start)
            for first in range(start, stop, size):
                yield file.read(min(size, stop - first), "float32", always_2d=True)

    def _warn_of_unlisted_samples(self, listed: int, size: int) -> None:
        """A recorder that loses power, or writes past 4 GB, leaves a header that tells of too few samples."""
        if size - listed > max(self.sample_rate, MAX_CHUNK_BYTES // 256):
            log.warning(
                f"{self.path} holds {size - listed:,} bytes beyond the {self.frames / self.sample_rate:.2f} s that its "
                "header tells of, which are not read. `sox --ignore-length IN OUT` mends such a header."
            )

    def _report_damage(self, frame: int) -> None:
        if not self._reported:
            self._reported = True
            log.warning(
                f"{self.path} is cut off or damaged, at or before {frame / self.sample_rate:.2f} s. "
                "What is missing counts as silence."
            )


def _expand(file: AudioFile, offset: int) -> None:
    """Put back a triggered AudioMoth's silences. Blocks count from the start of the file."""
    lead = -(offset // 2) % AUDIOMOTH_BLOCK
    count = max(file.frames - lead, 0) // AUDIOMOTH_BLOCK
    samples = np.memmap(file.path, "<i2", "r", offset, (file.frames,))
    blocks = samples[lead : lead + count * AUDIOMOTH_BLOCK].reshape(count, AUDIOMOTH_BLOCK)
    found = np.flatnonzero((np.abs(blocks[:, :AUDIOMOTH_BITS]) == 1).all(1))
    found = found[~blocks[found, AUDIOMOTH_BITS:].any(1) & (blocks[found, :AUDIOMOTH_BITS] == 1).any(1)]
    silent = (blocks[found, :AUDIOMOTH_BITS] == 1) @ (1 << np.arange(AUDIOMOTH_BITS, dtype=np.int64))
    ends = np.append(lead + found * AUDIOMOTH_BLOCK, file.frames)
    starts = np.append(0, ends[:-1] + AUDIOMOTH_BLOCK)
    file.leave_gaps(starts, ends, np.append(0, np.cumsum(silent - 1)) * AUDIOMOTH_BLOCK)
