"""Recordings matched to sensors and laid on one clock, at one rate."""

import logging
import math
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from fractions import Fraction
from itertools import pairwise
from os import PathLike
from pathlib import Path

import numpy as np

from tdoanet.io.audio import AudioFile, audio_files, resample
from tdoanet.io.matching import Source, match_sources
from tdoanet.io.names import listed
from tdoanet.io.sensors import Sensors, read_sensors
from tdoanet.io.starts import start_times
from tdoanet.io.tables import FilePath
from tdoanet.io.times import TICKS

log = logging.getLogger(__name__)

MAX_CHANNELS = 256
MAX_SAMPLES = 2**27  # in one read, over all channels: half a gigabyte, or 17 minutes of 8 channels at 16 kHz
# A recorder's next file may start this many seconds before its last ends, as names hold whole seconds.
SPLIT_SECONDS = 1
SHOWN_FILES = 24


@dataclass(frozen=True)
class Clip:
    """One channel of one file: part or all of what a sensor recorded."""

    sensor: int
    file: AudioFile
    channel: int
    start: Fraction  # seconds after the earliest recording began

    @property
    def end(self) -> Fraction:
        return self.start + Fraction(self.file.frames, self.file.sample_rate)


class Recordings:
    """Every sensor's signal on one time axis, whose zero is the start of the earliest file. Nothing is read yet.

    ``names`` are the sensors that have a recording, and ``positions`` ``(sensors, dims)`` theirs, in metres.
    ``sample_rate`` is the lowest of the files' rates. ``spans`` lists the ``(start, end)`` seconds in which two or
    more sensors record. ``origin`` is time zero in seconds since 1970, where the files tell.
    """

    def __init__(self, names: list[str], clips: list[Clip], origin: Fraction | None, sensors: Sensors | None) -> None:
        self.names, self.clips, self.origin, self.sensors = names, clips, origin, sensors
        self.slowest = min((clip.file for clip in clips), key=lambda file: file.sample_rate)
        self.sample_rate = self.slowest.sample_rate
        self.spans = _shared_spans(clips)
        self._starts, self._ends = np.array([(clip.start, clip.end) for clip in clips], float).T
        self._open: set[AudioFile] = set()

    @property
    def positions(self) -> np.ndarray:
        if self.sensors is None:
            raise ValueError("These recordings have no positions: give read_recordings a sensor table.")
        return self.sensors.positions[[self.sensors.names.index(name) for name in self.names]]

    @property
    def paths(self) -> list[Path]:
        return list(dict.fromkeys(clip.file.path for clip in self.clips))

    def read(self, start: float | None = None, end: float | None = None) -> np.ndarray:
        """Float32 ``(sensors, samples)`` from ``start`` to ``end`` seconds; by default, all that sensors share."""
        first = round((self.spans[0][0] if start is None else start) * self.sample_rate)
        return self.read_samples(first, round((self.spans[-1][1] if end is None else end) * self.sample_rate))

    def read_samples(self, first: int, stop: int, sensors: Sequence[int] | None = None) -> np.ndarray:
        """Samples ``first`` to ``stop`` of all or some ``sensors``, with zeros where one was not recording."""
        rows = {sensor: row for row, sensor in enumerate(range(len(self.names)) if sensors is None else sensors)}
        rate = self.sample_rate
        self.require_size(stop - first, len(rows))
        reached = np.flatnonzero((self._starts < stop / rate) & (self._ends > first / rate))
        shared: dict[tuple[AudioFile, Fraction], list[Clip]] = {}
        for clip in (self.clips[index] for index in reached if self.clips[index].sensor in rows):
            shared.setdefault((clip.file, clip.start), []).append(clip)
        for file in self._open - {file for file, _ in shared}:
            file.close()
        self._open = {file for file, _ in shared}

        signals = np.zeros((len(rows), stop - first), np.float32)
        for (file, start), clips in shared.items():
            low, high = max(first, math.ceil(start * rate)), min(stop, math.ceil(clips[0].end * rate))
            if low < high:
                frame = (Fraction(low, rate) - start) * file.sample_rate
                block = resample(file.read, frame, Fraction(file.sample_rate, rate), high - low)
                if block.shape == signals.shape and [clip.channel for clip in clips] == [*range(len(rows))] == [
                    rows[clip.sensor] for clip in clips
                ]:
                    return block
                for clip in clips:
                    signals[rows[clip.sensor], low - first : high - first] = block[clip.channel]
        return signals

    def require_size(self, samples: int, channels: int) -> None:
        if not 0 <= samples * channels <= MAX_SAMPLES:
            raise ValueError(
                f"Cannot take {samples / self.sample_rate:g} s of {listed([path.name for path in self.paths], 2)} as "
                f"one event: with {channels} channels the limit is {MAX_SAMPLES / channels / self.sample_rate:.0f} s. "
                "Use --window, --detect or shorter events."
            )


def read_recordings(paths: FilePath | Iterable[FilePath], sensors: Sensors | FilePath | None = None) -> Recordings:
    """Open one multichannel file, a file a sensor, or a folder, and match what they hold to ``sensors``.

    Files are aligned by the sensor table's ``start`` column, or else by the times in their names or metadata. Without
    a table, channels are named 1, 2, ... and files by their names. A file that cannot be read is left out, with a
    warning, as long as two sensors remain.
    """
    if sensors is not None and not isinstance(sensors, Sensors):
        sensors = read_sensors(sensors)
    given = [Path(paths)] if isinstance(paths, str | PathLike) else [Path(path) for path in paths]
    files, unreadable = _open_all(given)
    names, sources = match_sources(files, sensors, named=set(given), unreadable=unreadable)
    if not 2 <= len(names) <= MAX_CHANNELS:
        raise ValueError(
            f"{listed([str(path) for path in given], 3)}: {len(names)} sensor(s) found, but from 2 to {MAX_CHANNELS} "
            "are needed. Give a multichannel file, or a file for each sensor."
        )
    starts, basis = _starts(names, sources, sensors)
    origin = min(starts)
    clips = [Clip(*source, start - origin) for source, start in zip(sources, starts, strict=True)]
    clips.sort(key=lambda clip: (clip.sensor, clip.start))
    _require_one_at_a_time(names, clips)
    recordings = Recordings(names, clips, origin if basis else None, sensors)
    _require_overlap(recordings, basis)
    _show(recordings, basis)
    return recordings


def _open_all(given: list[Path]) -> tuple[list[AudioFile], list[Path]]:
    paths: dict[Path, Path] = {}
    for path in given:
        found = audio_files(path) if path.is_dir() else [path]
        if not path.exists():
            raise ValueError(f"Cannot read the recording {path}: there is no such file or folder.")
        if not found:
            raise ValueError(f"{path} holds no WAV, FLAC, MP3 or Ogg files.")
        paths |= {file.resolve(): file for file in found}
    if not paths:
        raise ValueError("No recordings were given.")
    files, errors = [], {}
    for path in paths.values():
        try:
            files.append(AudioFile(path))
        except ValueError as error:
            errors[path] = error
    if errors and sum(file.channels for file in files) < 2:
        raise next(iter(errors.values()))
    for failure in errors.values():
        log.warning(f"{failure} It is left out.")
    return files, list(errors)


def _starts(names: list[str], sources: list[Source], sensors: Sensors | None) -> tuple[list[Fraction], str | None]:
    if sensors is not None and "start" in sensors.table and sensors.table.text("start", required=False).count():
        if len(sources) > len(names):
            raise ValueError(
                f"{sensors.path} gives each sensor one start, but some have several recordings. "
                "Give one for each, or remove the column so that the files' names are used."
            )
        stated = dict(zip(sensors.names, sensors.table.times("start").to_list(), strict=True))
        return [Fraction(stated[names[source.sensor]], TICKS) for source in sources], sensors.path.name
    files = list(dict.fromkeys(source.file for source in sources))
    starts, basis = start_times(files, names)
    by_file = dict(zip(files, starts, strict=True))
    return [by_file[source.file] for source in sources], basis


def _require_one_at_a_time(names: list[str], clips: list[Clip]) -> None:
    for before, after in pairwise(clips):
        if before.sensor == after.sensor and (after.start == before.start or after.start < before.end - SPLIT_SECONDS):
            raise ValueError(
                f"{before.file.path} and {after.file.path} both match the sensor {names[before.sensor]!r}, at the "
                "same time. Leave one out, or name each sensor's file in a file column of the sensor table."
            )


def _shared_spans(clips: list[Clip]) -> list[tuple[float, float]]:
    changes = sorted((time, step, clip.sensor) for clip in clips for time, step in ((clip.start, -1), (clip.end, 1)))
    playing = np.zeros(max(clip.sensor for clip in clips) + 1, int)
    spans: list[tuple[float, float]] = []
    for (time, step, sensor), (following, _, _) in pairwise(changes):
        playing[sensor] -= step
        if np.count_nonzero(playing) > 1 and following > time:
            start = spans.pop()[0] if spans and spans[-1][1] == float(time) else float(time)
            spans.append((start, float(following)))
    return spans


def _require_overlap(recordings: Recordings, basis: str | None) -> None:
    """Refuse a sensor that never records together with the sensor that has the most company."""
    owners = np.array([clip.sensor for clip in recordings.clips])
    together = np.zeros((len(recordings.names),) * 2, bool)
    for sensor, start, end in zip(owners, recordings._starts, recordings._ends, strict=True):
        together[sensor, owners[(recordings._starts < end) & (recordings._ends > start)]] = True
    hub = together.sum(1).argmax()
    apart = np.flatnonzero(~together[together[hub]].any(0))
    if len(apart):
        one, other = (recordings.clips[(owners == sensor).argmax()] for sensor in (apart[0], hub))
        raise ValueError(
            f"{one.file.path} does not overlap in time with {other.file.path}: going by {basis}, they run from "
            f"{float(one.start):.10g} to {float(one.end):.10g} s and from {float(other.start):.10g} to "
            f"{float(other.end):.10g} s. Check the start times and their time zones, or leave one out."
        )


def _show(recordings: Recordings, basis: str | None) -> None:
    clips, names = recordings.clips, recordings.names
    if len(recordings.paths) == 1:
        matches = listed([f"{clip.channel + 1} is {names[clip.sensor]}" for clip in clips], SHOWN_FILES)
        renamed = any(names[clip.sensor] != str(clip.channel + 1) for clip in clips)
        size = f"{len(clips)} channels, {float(clips[0].end):g} s at {recordings.sample_rate} Hz"
        log.info(f"{recordings.paths[0]}: {size}{f'; channel {matches}' if renamed else ''}.")
        return
    aligned = f"aligned by {basis}" if basis else "taken to start together, as they give no start times"
    lines = [f"{len(names)} sensors at {recordings.sample_rate} Hz, {aligned}:"]
    for clip in clips[:SHOWN_FILES]:
        file = clip.file
        channel = f", channel {clip.channel + 1} of {file.channels}" if file.channels > 1 else ""
        rate = f", from {file.sample_rate} Hz" if file.sample_rate != recordings.sample_rate else ""
        span = f"{float(clip.start):.10g} to {float(clip.end):.10g} s"
        lines.append(f"  {names[clip.sensor]:{max(map(len, names))}}  {file.path.name}{channel}{rate}, {span}")
    if len(clips) > SHOWN_FILES:
        lines.append(f"  and {len(clips) - SHOWN_FILES} more files")
    log.info("\n".join(lines))
