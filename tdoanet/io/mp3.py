"""Exact stretches of an MP3 file, around what libsndfile and libmpg123 get wrong."""

import io
import os
import threading
from pathlib import Path
from typing import Any

import numpy as np
import soundfile

BLOCK_FRAMES = 2**19  # decoded at a time
KEPT_BLOCKS = 3  # neighbouring reads overlap by less than this
RUN_IN = 2**14  # frames; an MP3 frame borrows bits from those before it, so the first after a seek are wrong
# Below this rate, in hertz, a file is MPEG-2. Seeking in one makes libmpg123 print errors that cannot be turned off,
# so it is decoded from its start instead, at a few thousand times real time.
LEAST_SEEKABLE_RATE = 32_000
BIT_RATE_RANGE = 20  # the highest bit rate over the lowest


class _Forward(soundfile.SoundFile):
    """soundfile seeks after every read of a seekable file, which would spoil the next."""

    def seekable(self) -> bool:
        return False


class _Inflated(io.FileIO):
    """A file that overstates its size. Without a header, libsndfile guesses a length from it, and reads no further."""

    def seek(self, offset: int, whence: int = os.SEEK_SET) -> int:
        return super().seek(offset + (BIT_RATE_RANGE * self._size() if whence == os.SEEK_END else 0), whence)

    def readinto(self, buffer: Any) -> int:
        return len(buffer) if self.tell() > self._size() else super().readinto(buffer) or 0

    def _size(self) -> int:
        return os.fstat(self.fileno()).st_size


class Mp3Decoder:
    """Decodes block by block, and keeps its place and the latest blocks between reads."""

    def __init__(self, path: Path) -> None:
        self.path, self._lock = path, threading.Lock()
        self._blocks: dict[int, np.ndarray] = {}
        self._file: _Forward | None = None
        self._source: io.FileIO | None = None
        self._position = self._process = 0

    def __reduce__(self) -> tuple[type, tuple[Path]]:
        return Mp3Decoder, (self.path,)

    def has_header(self) -> bool:
        """Whether the first frame is a Xing or Info header, which gives the length."""
        with self.path.open("rb") as file:
            while (head := file.read(10)).startswith(b"ID3"):  # a tag, whose size has seven bits a byte
                file.seek(sum(byte << 7 * place for place, byte in enumerate(head[:5:-1])), 1)
            head += file.read(64)
        return b"Xing" in head or b"Info" in head

    def count_frames(self) -> int:
        index = 0
        while len(last := self.block(index)) == BLOCK_FRAMES:
            index += 1
        self.close()
        return index * BLOCK_FRAMES + len(last)

    def block(self, index: int) -> np.ndarray:
        """``(frames, channels)``; short or empty at the end of the file."""
        with self._lock:
            block = self._blocks.pop(index) if index in self._blocks else self._decode(index * BLOCK_FRAMES)
            self._blocks = dict([*self._blocks.items(), (index, block)][-KEPT_BLOCKS:])
            return block

    def close(self) -> None:
        with self._lock:
            self._blocks.clear()
            self._close_file()

    def _decode(self, first: int) -> np.ndarray:
        if self._file is None or first < self._position or self._process != os.getpid():  # a fork shares the offset
            self._close_file()
            self._source = None if self.has_header() else _Inflated(self.path)
            self._file, self._position, self._process = _Forward(self._source or self.path), 0, os.getpid()
        if first > self._position and self._file.samplerate >= LEAST_SEEKABLE_RATE:
            self._position = self._file.seek(first - RUN_IN)
        while True:
            skipped = min(first - self._position, BLOCK_FRAMES)
            block = self._file.read(skipped or BLOCK_FRAMES, "float32", always_2d=True)
            self._position += skipped or BLOCK_FRAMES
            if not skipped:
                return block

    def _close_file(self) -> None:
        for file in (self._file, self._source):
            if file is not None:
                file.close()
        self._file = self._source = None
