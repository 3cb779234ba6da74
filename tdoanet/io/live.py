"""Sound from a pipe, as it comes: a WAV stream, or raw samples."""

import io
import logging
import math
import queue
import re
import threading
from collections.abc import Iterator
from pathlib import Path
from typing import BinaryIO

import numpy as np
import soundfile

from tdoanet.inputs import choose
from tdoanet.io.matching import by_channel
from tdoanet.io.sensors import Sensors
from tdoanet.io.series import SampleFile

log = logging.getLogger(__name__)

RAW_FORMATS = {"s16": ("PCM_16", 2), "s24": ("PCM_24", 3), "s32": ("PCM_32", 4), "f32": ("FLOAT", 4)}  # and their bytes
READ_BYTES = 2**16  # A pipe holds so many, and they are read at once.
QUEUED = 1024  # reads that may wait their turn, so that a recorder is not held up by a slow moment: 64 MB at most
PATIENCE = 0.1  # s of one wait. Ctrl-C may go to another thread, and would not wake an endless one
LONGEST_CHUNK = 2**24  # bytes of a header's chunk
CHECKED_SAMPLES, MOST_CHANNELS = 2**16, 64  # of a raw stream, from which its number of channels is checked
ALIKE, MORE_ALIKE = 0.5, 0.2  # correlations between samples: that are one channel's, and by which two counts differ


class LiveAudio(SampleFile):
    """Reads the header at once. Raw samples need a ``rate``. They are by default s16, a channel a sensor."""

    def __init__(
        self,
        stream: BinaryIO,
        sensors: Sensors,
        rate: float | None = None,
        channels: int | None = None,
        format: str | None = None,
    ) -> None:
        super().__init__(Path("Standard input"), 0, channels or len(sensors.names), 0)
        self._chunks: dict[bytes, bytes] = {}
        self._queue: queue.Queue[bytes | OSError] = queue.Queue(QUEUED)
        self._held, self._has_ended, self._is_closed = bytearray(), False, False
        # A buffered reader would wait for a whole block, and would hold a lock that stops Python from exiting.
        threading.Thread(target=self._drain, args=(getattr(stream, "raw", stream),), daemon=True).start()
        try:
            self._open(rate, channels, format)
            self._channels = [source.channel for source in by_channel([self], sensors)]
        except BaseException:
            self.close()
            raise

    def blocks(self) -> Iterator[np.ndarray]:
        """Float32 ``(sensors, samples)``: all that has arrived, up to about a second, as soon as there is any."""
        most = max(round(self.rate), 1) * self._width
        unchecked = np.zeros(0, np.float32) if self._is_raw else None
        while self._wait(self._width):
            while len(self._held) < most and not self._queue.empty() and self._wait(len(self._held) + 1):
                pass
            if self._left < self._width and not self._after_samples():
                return
            size = int(min(len(self._held), most, self._left)) // self._width * self._width
            self._left -= size
            frames, _ = soundfile.read(io.BytesIO(self._take(size)), dtype="float32", always_2d=True, **self._format)
            if unchecked is not None and len(unchecked := np.append(unchecked, frames)) >= CHECKED_SAMPLES:
                self._check_channels(unchecked)
                unchecked = None
            yield frames.T[self._channels]
        if self._held and self._is_raw:
            log.warning(f"Standard input ended partway through a set of {self.channels} samples. Check --channels.")

    def chunk(self, name: str) -> bytes:
        return self._chunks.get(name.encode(), b"")

    def close(self) -> None:
        self._is_closed = True
        while not self._queue.empty():
            self._queue.get()

    def _open(self, rate: float | None, channels: int | None, format: str | None) -> None:
        if not self._wait(12):
            raise ValueError(
                "Standard input holds no sound. Pipe a recorder into it, as in: arecord -c 8 | tdoanet track - ..."
            )
        self._is_raw = not re.match(rb"(RIFF|RF64)....WAVE", self._held, re.DOTALL)
        if self._is_raw:
            if rate is None:
                raise ValueError(
                    "Standard input is not WAV. For raw samples, give their --rate. Give a table by its path."
                )
            subtype, size = choose(RAW_FORMATS, format or "s16", "--format")
            self.rate, self._left, self._width = rate, math.inf, size * self.channels
        else:
            self._take(12)
            self._chunks = self._find_samples()
            layout = self.chunk("fmt ")
            header = b"RIFF\xff\xff\xff\x7fWAVEfmt " + len(layout).to_bytes(4, "little") + layout + b"data" + bytes(4)
            try:
                info = soundfile.info(io.BytesIO(header))
            except soundfile.LibsndfileError as error:
                raise ValueError(f"Cannot read the WAV header on standard input: {error.error_string}") from error
            self.rate, self.channels, subtype = info.samplerate, info.channels, info.subtype
            self._width = int.from_bytes(layout[12:14], "little")
            if not subtype.startswith(("PCM", "FLOAT", "DOUBLE")) or not self._width:
                raise ValueError(
                    f"Standard input holds {info.subtype_info}. Send plain samples, as with arecord -f S16_LE."
                )
            if self._width == 4 * self.channels and subtype == "PCM_24":  # ALSA's S24_LE, as libsndfile reads a file
                subtype = "PCM_32"
            if rate not in (None, self.rate) or channels not in (None, self.channels):
                raise ValueError(
                    f"Standard input is WAV at {self.rate} Hz, with {self.channels} channel(s). Leave --rate and "
                    "--channels out."
                )
        self._format = {
            "format": "RAW",
            "samplerate": 1,
            "channels": self.channels,
            "subtype": subtype,
            "endian": "LITTLE",
        }

    def _find_samples(self) -> dict[bytes, bytes]:
        """Read on to the next chunk of samples, and return the chunks before it."""
        chunks, self._left = {}, 0.0
        while self._wait(8):
            name, size = self._take(4), int.from_bytes(self._take(4), "little")
            if name == b"data":
                self._left = size or math.inf
                break
            size = 4 if name == b"RIFF" else min(size + size % 2, LONGEST_CHUNK)  # arecord starts afresh every 2 GB
            self._wait(size)
            chunks[name] = self._take(size)
        return chunks

    def _after_samples(self) -> bool:
        """Whether sound follows the length that the header gave. A writer to a pipe can only guess that length."""
        self._wait(9)
        if match := re.match(
            rb"\0?(?=(RIFF|LIST|bext|iXML|axml|cue |id3 |ID3 |_PMX|JUNK|guan|wamd|smpl|PEAK))", self._held
        ):
            self._take(match.end())
            self._find_samples()
            return self._left > 0
        self._left = math.inf
        return True

    def _check_channels(self, samples: np.ndarray) -> None:
        """Raw samples do not say how many channels they have, but each resembles the last of its own channel most."""
        count = self.channels
        rows = (len(samples) - MOST_CHANNELS - count) // count
        samples = samples - samples.mean()

        def likeness(step: int) -> float:
            now, later = (samples[first : first + rows * count].reshape(rows, count) for first in (0, step))
            return float(((now * later).sum(0) / np.sqrt((now**2).sum(0) * (later**2).sum(0) + 1e-30)).min())

        best = max((step for step in range(2, MOST_CHANNELS + 1) if step % count), key=likeness)
        if likeness(best) > max(ALIKE, likeness(count) + MORE_ALIKE):
            raise ValueError(
                f"The raw samples on standard input seem to have {best} channels, and not {count}. Give --channels and "
                "--format, or send WAV, which states them."
            )

    def _drain(self, stream: BinaryIO) -> None:
        try:
            while not self._is_closed and (data := stream.read(READ_BYTES)):
                self._queue.put(data)
            self._queue.put(b"")
        except OSError as error:
            self._queue.put(error)

    def _wait(self, size: int) -> bool:
        """Until ``size`` bytes are held. False if the stream ends first."""
        while len(self._held) < size and not self._has_ended:
            try:
                data = self._queue.get(timeout=PATIENCE)
            except queue.Empty:
                continue
            if isinstance(data, OSError):
                raise data
            self._held += data
            self._has_ended = not data
        return len(self._held) >= size

    def _take(self, size: int) -> bytes:
        data = bytes(self._held[:size])
        del self._held[:size]
        return data
