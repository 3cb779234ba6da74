"""Recordings matched to sensors and laid on one clock, at one rate."""

import logging
import math
from collections.abc import Iterable, Sequence
from fractions import Fraction
from functools import cached_property, partial
from itertools import pairwise
from os import PathLike
from pathlib import Path
from typing import NamedTuple

import numpy as np
import polars as pl

from tdoanet.io import radio as receivers
from tdoanet.io.audio import AUDIO_SUFFIXES, AudioFile, audio_files
from tdoanet.io.matching import Source, match_sources
from tdoanet.io.names import listed
from tdoanet.io.resampling import resample, shift
from tdoanet.io.samples import SampleFile
from tdoanet.io.sensors import Sensors, read_sensors, sensors_at
from tdoanet.io.series import Series, join
from tdoanet.io.stamps import Stamp
from tdoanet.io.starts import Starts, start_times
from tdoanet.io.tables import FilePath
from tdoanet.io.times import DATED_SECONDS, TICKS, TimeForm
from tdoanet.model.clocks import Clocks

log = logging.getLogger(__name__)

SUFFIXES = AUDIO_SUFFIXES | receivers.RADIO_SUFFIXES
MAX_CHANNELS = 10_000
MAX_SAMPLES = 2**27  # in one read, over all channels: half a gigabyte, or 17 minutes of 8 channels at 16 kHz
# A recorder's next file may start this many seconds before its last ends, as names hold whole seconds.
SPLIT_SECONDS = 1
MAX_RATIO_TERMS = 1000  # of a change of rate; what a simple ratio leaves over is treated as drift
SHOWN_FILES = 24


class Track(NamedTuple):
    """One channel of one series of files: part or all of what a sensor recorded."""

    sensor: int
    series: Series
    channel: int


class Recordings:
    """Every sensor's signal on one time axis, whose zero is the start of the earliest file. Nothing is read yet.

    It pickles, and any number of threads may read it.

    Attributes:
        names: the sensors that have a recording.
        sample_rate: the lowest of the files' rates.
        spans: the ``(start, end)`` seconds in which two or more sensors record.
        origin: time zero in seconds since 1970, where the files tell; in UTC if they state a zone.
        zones: the time zones that they state, in seconds east of UTC.
        is_iq: whether the samples are complex.
        centre_frequency: the hertz to which all receivers are brought, where their files tell.
        clocks: the sensors' clocks on this time axis, from a calibrated table. Every read is corrected by them.
    """

    def __init__(
        self, names: list[str], tracks: list[Track], origin: Fraction | None, zones: set[int], sensors: Sensors | None
    ) -> None:
        self.names, self.tracks, self.origin, self.zones, self.sensors = names, tracks, origin, zones, sensors
        self.files = list(dict.fromkeys(file for series in {t.series: 0 for t in tracks} for file in series.files))
        self.slowest = min(self.files, key=lambda file: file.sample_rate)
        self.sample_rate, self.is_iq = self.slowest.sample_rate, self.slowest.is_iq
        self.centre_frequency = _common_centre(self.files)
        self.clocks = self._own_clocks()
        self._owners = np.array([track.sensor for track in tracks])
        readings = np.array([(track.series.start, track.series.end) for track in tracks], float)
        self._starts, self._ends = self.true_times(self._owners[:, None], readings).T
        self.spans = _shared_spans(self._starts, self._ends, self._owners)
        self._open: set[SampleFile] = set()

    @property
    def positions(self) -> np.ndarray:
        """``(sensors, dims)`` in metres."""
        if self.sensors is None:
            raise ValueError("These recordings have no positions: give read_recordings a sensor table.")
        return self.sensors.positions[self.rows]

    @cached_property
    def rows(self) -> list[int]:
        """Where each of ``names`` stands among the sensor table's."""
        rows = {name: row for row, name in enumerate(self.sensors.names if self.sensors else self.names)}
        return [rows[name] for name in self.names]

    @property
    def paths(self) -> list[Path]:
        """Every file that is read."""
        halves = (path for file in self.files for path in (file.path, getattr(file, "data_path", None)))
        return list(dict.fromkeys(filter(None, halves)))

    def true_times(self, sensors: np.ndarray, readings: np.ndarray) -> np.ndarray:
        """The seconds on this time axis at which the clocks of ``sensors`` showed ``readings``."""
        return readings if self.clocks is None else readings - self.clocks.offset_at_reading(sensors, readings)

    def clock_std(self, seconds: float | np.ndarray) -> np.ndarray | None:
        """``(..., sensors)`` seconds, the error that is left in each clock. An untied one is silent, and has 0."""
        if self.clocks is None:
            return None
        std = self.clocks.std(np.arange(len(self.names)), np.asarray(seconds)[..., None])
        return np.where(np.isinf(std), 0, std)

    def on_clock(self, seconds: np.ndarray) -> pl.Series:
        """Seconds on this time axis as ISO 8601, in the files' time zone if they share one; null if undated."""
        east = min(self.zones) if len(self.zones) == 1 else 0
        zone = f"{'-+'[east > 0]}{abs(east) // 3600:02}:{abs(east) // 60 % 60:02}" if east else "Z" * bool(self.zones)
        origins = pl.Series([round((self.origin or 0) * TICKS) if self.is_dated else None], dtype=pl.Int128)
        return TimeForm("date", zone=zone).write(origins.new_from_index(0, len(seconds)), seconds).alias("clock_time")

    @property
    def is_dated(self) -> bool:
        return self.origin is not None and self.origin > DATED_SECONDS

    def local_zone(self, table: Path) -> int:
        """The seconds east of UTC of the times in ``table``, which states no zone."""
        if len(self.zones) > 1:
            raise ValueError(f"The recordings are in several time zones, so the times in {table} need one. Add it.")
        return min(self.zones, default=0)

    def read(self, start: float | None = None, end: float | None = None) -> np.ndarray:
        """``(sensors, samples)`` from ``start`` to ``end`` seconds; by default, all that sensors share.

        The samples are float32, or complex64 for IQ.
        """
        first = round((self.spans[0][0] if start is None else start) * self.sample_rate)
        return self.read_samples(first, round((self.spans[-1][1] if end is None else end) * self.sample_rate))

    def read_samples(self, first: int, stop: int, sensors: Sequence[int] | None = None) -> np.ndarray:
        """Samples ``first`` to ``stop`` of all or some ``sensors``, with zeros where one was not recording."""
        rows = {sensor: row for row, sensor in enumerate(range(len(self.names)) if sensors is None else sensors)}
        rate = self.sample_rate
        self.require_size(stop - first, len(rows))
        is_reached = (self._starts < stop / rate) & (self._ends > first / rate)
        self._close_others(is_reached, first / rate, stop / rate)
        # The channels of one file are read together, unless each has a clock of its own.
        shared: dict[tuple[Series, int], list[int]] = {}
        for index in np.flatnonzero(is_reached & np.isin(self._owners, list(rows))).tolist():
            sensor, series, _ = self.tracks[index]
            shared.setdefault((series, self._clock_twins[sensor]), []).append(index)

        signals = np.zeros((len(rows), stop - first), self.slowest.dtype)
        for (series, clock), indices in shared.items():
            # An edge that is within rounding of a sample belongs to that sample.
            low, high = (math.ceil(edges[indices[0]] * rate - 1e-3) for edges in (self._starts, self._ends))
            low, high = max(first, low), min(stop, high)
            if low < high:
                tracks = [self.tracks[index] for index in indices]
                block = self._read_series(series, [track.channel for track in tracks], clock, low, high)
                places = [rows[track.sensor] for track in tracks]
                if block.shape == signals.shape and places == sorted(places):
                    return np.ascontiguousarray(block)
                signals[places, low - first : high - first] = block
        return signals

    def require_size(self, samples: int, channels: int) -> None:
        limit = MAX_SAMPLES // (1 + self.is_iq)
        if not 0 <= samples * channels <= limit:
            raise ValueError(
                f"Cannot take {samples / self.sample_rate:g} s of {listed([one.path.name for one in self.files], 2)} "
                f"as one event: with {channels} channels the limit is {limit / channels / self.sample_rate:.4g} s. "
                "Use --window, --detect or shorter events."
            )

    def _read_series(self, series: Series, channels: list[int], sensor: int, first: int, stop: int) -> np.ndarray:
        """Samples ``first`` to ``stop`` of this time axis, from a series that was timed by the clock of ``sensor``."""
        rate, clocks = self.sample_rate, self.clocks
        ratio = Fraction(series.sample_rate, rate)
        step = ratio.limit_denominator(MAX_RATIO_TERMS)
        begins = series.start * rate

        def frames(low: int, high: int) -> np.ndarray:
            signals = series.read(low, high, self.centre_frequency)
            return signals if channels == list(range(len(signals))) else signals[channels]

        def lead(samples: np.ndarray) -> np.ndarray:
            offsets = np.zeros(len(samples)) if clocks is None else clocks.offset(sensor, samples / rate) * rate
            ahead = offsets - float(begins)
            elapsed = samples + ahead  # on the recorder's clock
            return ahead + elapsed * float(ratio / step - 1) + series.frames_ahead(elapsed / rate) / float(step)

        signals = shift(partial(resample, frames, step), lead, first, stop)
        if clocks is not None and (is_untied := np.isinf(clocks.knots[sensor].std)).any():
            signals[:, np.interp(np.arange(first, stop) / rate, clocks.knots[sensor].time, is_untied) > 0] = 0
        return signals

    def _close_others(self, is_reached: np.ndarray, start: float, end: float) -> None:
        """Only an MP3 stays open between reads, and only while they are near it."""
        near: set[SampleFile] = set()
        for index in np.flatnonzero(is_reached) if self._has_mp3 else ():
            series = self.tracks[index].series
            low, high = series.starts.searchsorted(np.array([start, end]) + series.starts[0] - self._starts[index])
            near.update(series.files[max(low - 2, 0) : high + 1])
        left, self._open = self._open - near, near
        for file in left:
            file.close()

    @cached_property
    def _has_mp3(self) -> bool:
        return any(isinstance(file, AudioFile) and file.format == "MP3" for file in self.files)

    @cached_property
    def _clock_twins(self) -> list[int]:
        """For each sensor, the first that has the same clock."""
        if self.clocks is None:
            return [0] * len(self.names)
        firsts: dict[bytes, int] = {}
        marks = (np.stack([time, offset, np.isinf(std)]).tobytes() for time, offset, std in self.clocks.knots)
        return [firsts.setdefault(mark, sensor) for sensor, mark in enumerate(marks)]

    def _own_clocks(self) -> Clocks | None:
        if self.sensors is None or self.sensors.clocks is None:
            return None
        clocks, path = self.sensors.clocks.take(self.rows), self.sensors.path
        if untied := [name for name, tied in zip(self.names, clocks.tied, strict=True) if not tied]:
            log.warning(f"Taken as silent, since {path} does not tie their clocks to the others: {listed(untied)}.")
        if not clocks.dated:
            return clocks
        if self.origin is None or not self.is_dated:
            raise ValueError(f"The clocks of {path} are dated, and the recordings are not. Give its times in seconds.")
        return clocks.shifted(float(self.origin + (self.local_zone(path) if self.sensors.has_local_times else 0)))


def read_recordings(
    paths: FilePath | Iterable[FilePath],
    sensors: Sensors | FilePath | None = None,
    *,
    iq: bool | None = None,
    rate: float | None = None,
    radio: bool = False,
) -> Recordings:
    """Open one multichannel file, a file a sensor, or a folder, and match what they hold to ``sensors``.

    Files are aligned by the sensor table's ``start`` column, or else by the times in their names or metadata. Without
    a table, channels are named 1, 2, ... and files by their names, and SigMF files give their own positions. An audio
    file that cannot be read is left out, with a warning, as long as two sensors remain.

    ``iq`` says whether an audio file's two channels are I and Q. By default they are if the file says so or, for a
    ``radio`` signal, if each receiver has such a file. ``rate`` is the sample rate of raw IQ files, in hertz.
    """
    if sensors is not None and not isinstance(sensors, Sensors):
        sensors = read_sensors(sensors)
    given = [Path(paths)] if isinstance(paths, str | PathLike) else [Path(path) for path in paths]
    files, unreadable = _open_all(given, rate)
    _settle_iq(files, iq, radio and not (sensors is not None and "channel" in sensors.table))
    names, sources = match_sources(files, sensors, named=set(given), unreadable=unreadable)
    if not 2 <= len(names) <= MAX_CHANNELS:
        raise ValueError(
            f"{listed([str(path) for path in given], 3)}: {len(names)} sensor(s) found, but from 2 to {MAX_CHANNELS:,} "
            "are needed. Give a multichannel file, or a file for each sensor."
        )
    stamps, basis = _starts(names, sources, sensors)
    origin = min(stamp.utc for stamp in set(stamps))
    zones = {stamp.zone for stamp in stamps if stamp.zone is not None}
    if sensors is None and len(files) > 1 and all(file.location for file in files):
        sensors = sensors_at(given[0], names, [file.location or () for file in files])
    recordings = Recordings(names, _tracks(names, sources, stamps, origin), origin if basis else None, zones, sensors)
    _require_overlap(recordings, basis)
    _show(recordings, basis)
    return recordings


def is_recording(path: FilePath) -> bool:
    """Whether a path is for `read_recordings`, as a folder or by its suffix, and so not a table."""
    return Path(path).is_dir() or Path(path).suffix.lower() in SUFFIXES


def _open_all(given: list[Path], rate: float | None) -> tuple[list[SampleFile], list[Path]]:
    paths: dict[Path, Path] = {}
    for path in given:
        found = audio_files(path, SUFFIXES) if path.is_dir() else [path]
        if not path.exists():
            raise ValueError(f"Cannot read the recording {path}: there is no such file or folder.")
        if not found:
            raise ValueError(f"{path} holds no WAV, FLAC, MP3, Ogg, SigMF or raw IQ files.")
        found = [one.with_suffix(receivers.SIGMF_META) if one.suffix == receivers.SIGMF_DATA else one for one in found]
        paths |= {file.resolve(): file for file in found}
    if not paths:
        raise ValueError("No recordings were given.")
    files: list[SampleFile] = []
    errors = {}
    for path in paths.values():
        if path.suffix.lower() in receivers.RADIO_SUFFIXES or receivers.is_kiwi(path):
            files.append(receivers.open_radio(path, rate))
            continue
        try:
            files.append(AudioFile(path))
        except ValueError as error:
            errors[path] = error
    # A SigMF description may point at a WAV or raw file beside it, which is then no recording of its own.
    described = {data.resolve() for file in files if (data := getattr(file, "data_path", None)) and data != file.path}
    files = [file for file in files if not described or file.path.resolve() not in described]
    if errors and sum(file.channels for file in files) < 2:
        raise next(iter(errors.values()))
    for failure in errors.values():
        log.warning(f"{failure} It is left out.")
    return files, list(errors)


def _settle_iq(files: list[SampleFile], iq: bool | None, radio: bool) -> None:
    audio = [file for file in files if isinstance(file, AudioFile)]
    if iq is None:
        is_likely = radio or any(file.is_iq for file in files) or any(map(receivers.says_iq, audio))
        iq = is_likely and len(files) > 1 and all(file.channels == 2 for file in audio)
    for file in audio if iq else []:
        receivers.take_as_iq(file)
    if len(kinds := {file.is_iq: file.path for file in files}) > 1:
        raise ValueError(f"{kinds[True]} holds I and Q, and {kinds[False]} does not. Give recordings of one kind.")


def _common_centre(files: list[SampleFile]) -> float | None:
    """The middle of the band that all the receivers share."""
    bands = [(file.centre_frequency, file.sample_rate / 2, file.path) for file in files if file.centre_frequency]
    if not bands:
        return None
    low, above = max((centre - half, path) for centre, half, path in bands)
    high, below = min((centre + half, path) for centre, half, path in bands)
    if low >= high:
        raise ValueError(
            f"{below} reaches up to {high:.10g} Hz and {above} down to {low:.10g} Hz, so they share no signal. "
            "Leave one of them out."
        )
    return (low + high) / 2


def _starts(names: list[str], sources: list[Source], sensors: Sensors | None) -> Starts:
    """The start of each source."""
    if sensors is not None and "start" in sensors.table and sensors.table.text("start", required=False).count():
        if len(sources) > len(names):
            raise ValueError(
                f"{sensors.path} gives each sensor one start, but some have several recordings. "
                "Give one for each, or remove the column so that the files' names are used."
            )
        ticks, form = sensors.table.times_and_form("start")
        stated = dict(zip(sensors.names, ticks.to_list(), strict=True))
        if form.period and max(stated.values()) - min(stated.values()) > form.period // 2:  # around midnight
            stated = {name: start + form.period * (start < form.period // 2) for name, start in stated.items()}
        written = (Fraction(stated[names[source.sensor]], TICKS) + (form.east or 0) for source in sources)
        return Starts([Stamp(start, form.east, Fraction(0)) for start in written], sensors.path.name)
    owners = {source.file: names[source.sensor] if sensors else "" for source in sources}
    stamps, basis = start_times(list(owners), list(owners.values()))
    by_file = dict(zip(owners, stamps, strict=True))
    return Starts([by_file[source.file] for source in sources], basis)


def _tracks(names: list[str], sources: list[Source], stamps: list[Stamp], origin: Fraction) -> list[Track]:
    own: dict[tuple[int, int], list[tuple[SampleFile, Stamp]]] = {}
    for (sensor, file, channel), stamp in zip(sources, stamps, strict=True):
        own.setdefault((sensor, channel), []).append((file, stamp))
    joined: dict[tuple[object, ...], list[Series]] = {}  # the channels of one recorder share their series
    tracks = []
    for (sensor, channel), files in sorted(own.items()):
        if (key := (files[0][1], *(file for file, _ in files))) not in joined:
            timed = sorted(((file, stamp.utc - origin, stamp.step) for file, stamp in files), key=lambda one: one[1])
            for (before, earlier, _), (after, start, _) in pairwise(timed):
                if start == earlier or start < earlier + before.duration - SPLIT_SECONDS:
                    raise ValueError(
                        f"{before.path} and {after.path} both match the sensor {names[sensor]!r}, at the same time. "
                        "Leave one out, or name each sensor's file in a file column of the sensor table."
                    )
            joined[key] = join(timed)
        tracks += [Track(sensor, series, channel) for series in joined[key]]
    return tracks


def _shared_spans(starts: np.ndarray, ends: np.ndarray, owners: np.ndarray) -> list[tuple[float, float]]:
    edges = zip([*starts.tolist(), *ends.tolist()], [-1] * len(starts) + [1] * len(ends), [*owners] * 2, strict=True)
    playing, sensors = [0] * (owners.max() + 1), 0
    spans: list[tuple[float, float]] = []
    for (time, step, sensor), (following, _, _) in pairwise(sorted(edges)):
        sensors += (playing[sensor] - step > 0) - (playing[sensor] > 0)
        playing[sensor] -= step
        if sensors > 1 and following > time:
            spans.append((spans.pop()[0] if spans and math.isclose(spans[-1][1], time) else time, following))
    return spans


def _require_overlap(recordings: Recordings, basis: str | None) -> None:
    """Refuse a sensor that never records together with the others."""
    order = np.argsort(recordings._starts)
    starts, ends, owners = recordings._starts[order], recordings._ends[order], recordings._owners[order]
    session = np.cumsum(np.append(0, starts[1:] >= np.maximum.accumulate(ends)[:-1]))  # of tracks that overlap
    hub = np.bincount(np.unique(np.stack([session, owners]), axis=1)[0]).argmax()
    is_linked = np.isin(owners, owners[session == hub])
    is_linked = np.isin(owners, owners[np.isin(session, session[is_linked])])
    if not is_linked.all():
        one, other = is_linked.argmin(), (session == hub).argmax()
        paths = [recordings.tracks[order[index]].series.files[0].path for index in (one, other)]
        raise ValueError(
            f"{paths[0]} does not overlap in time with {paths[1]}: going by {basis or 'their clocks'}, they run from "
            f"{starts[one]:.10g} to {ends[one]:.10g} s and from {starts[other]:.10g} to {ends[other]:.10g} s. "
            "Check the start times and their time zones, or leave one out."
        )


def _show(recordings: Recordings, basis: str | None) -> None:
    tracks, names, centre = recordings.tracks, recordings.names, recordings.centre_frequency
    kind = f"{recordings.sample_rate} Hz{' IQ' * recordings.is_iq}{f' round {centre:.10g} Hz' if centre else ''}"
    corrected = ", corrected by the sensor table's clocks" if recordings.clocks else ""
    if len(recordings.files) == 1:
        matches = listed([f"{channel + 1} is {names[sensor]}" for sensor, _, channel in tracks], SHOWN_FILES)
        renamed = any(names[sensor] != str(channel + 1) for sensor, _, channel in tracks)
        size = f"{len(tracks)} channels, {float(recordings.files[0].duration):g} s at {kind}{corrected}"
        log.info(f"{recordings.files[0].path}: {size}{f'; channel {matches}' if renamed else ''}.")
        return
    aligned = f"aligned by {basis}" if basis else "taken to start together, as they give no start times"
    lines = [f"{len(names)} sensors at {kind}, {aligned}{corrected}:"]
    for (sensor, series, channel), start, end in zip(tracks[:SHOWN_FILES], recordings._starts, recordings._ends):  # noqa: B905
        file = series.files[0]
        facts = [
            file.path.name + f" and {len(series.files) - 1} more, end to end" * (len(series.files) > 1),
            f"channel {channel + 1} of {file.channels}" * (file.channels > 1),
            f"from {file.sample_rate} Hz" * (file.sample_rate != recordings.sample_rate),
            f"tuned to {file.centre_frequency:.10g} Hz" if file.centre_frequency not in (None, centre) else "",
            f"{start:.10g} to {end:.10g} s",
        ]
        lines.append(f"  {names[sensor]:{max(map(len, names))}}  {', '.join(filter(None, facts))}")
    if len(tracks) > SHOWN_FILES:
        lines.append(f"  and {sum(len(track.series.files) for track in tracks[SHOWN_FILES:])} more files")
    log.info("\n".join(lines))
