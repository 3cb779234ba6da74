"""Recordings matched to sensors and laid on one clock, at one rate."""

import logging
import math
from collections.abc import Sequence
from fractions import Fraction
from functools import cached_property, partial
from itertools import pairwise
from pathlib import Path
from typing import NamedTuple

import numpy as np
import polars as pl

from tdoanet.io.audio import AudioFile
from tdoanet.io.logs import TimeAxis
from tdoanet.io.names import listed
from tdoanet.io.resampling import resample, shift
from tdoanet.io.sensors import Sensors
from tdoanet.io.series import SampleFile, Series
from tdoanet.io.times import DATED_SECONDS, TICKS, TimeForm
from tdoanet.model.clocks import Clocks

log = logging.getLogger(__name__)

MAX_SAMPLES = 2**27  # in one read, over all channels: half a gigabyte, or 17 minutes of 8 channels at 16 kHz
MAX_RATIO_TERMS = 1000  # of a change of rate; what a simple ratio leaves over is treated as drift


class SensorChannel(NamedTuple):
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
        tracks: what each sensor recorded; ``owners``, ``starts`` and ``ends`` are their sensors and seconds.
        spans: the ``(start, end)`` seconds in which two or more sensors record.
        origin: time zero in seconds since 1970, where the files tell; in UTC if they state a zone.
        zones: the time zones that they state, in seconds east of UTC.
        is_iq: whether the samples are complex.
        centre_frequency: the hertz to which all receivers are brought, where their files tell.
        clocks: the sensors' clocks on this time axis, from a calibrated table. Every read is corrected by them.
    """

    def __init__(
        self,
        names: list[str],
        tracks: list[SensorChannel],
        origin: Fraction | None,
        zones: set[int],
        sensors: Sensors | None,
    ) -> None:
        self.names, self.tracks, self.origin, self.zones, self.sensors = names, tracks, origin, zones, sensors
        self.files = list(dict.fromkeys(file for series in {t.series: 0 for t in tracks} for file in series.files))
        self.slowest = min(self.files, key=lambda file: file.sample_rate)
        self.sample_rate, self.is_iq = self.slowest.sample_rate, self.slowest.is_iq
        self.centre_frequency = _common_centre(self.files)
        self.clocks = self._own_clocks()
        self.owners = np.array([track.sensor for track in tracks])
        readings = np.array([(track.series.start, track.series.end) for track in tracks], float)
        self.starts, self.ends = self.true_times(self.owners[:, None], readings).T
        self.spans = _shared_spans(self.starts, self.ends, self.owners)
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
    def has_spare_channels(self) -> bool:
        """Whether the sensors were given the first channels of one recorder that has more, for want of a column."""
        is_guess = self.sensors is not None and not self.sensors.table.has_values("channel")
        channels = sorted({track.channel for track in self.tracks})
        return is_guess and channels == list(range(len(self.names))) and self.slowest.channels > len(channels)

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

    @property
    def axis(self) -> TimeAxis:
        origin = float(self.origin or 0) if self.is_dated else 0.0
        return TimeAxis("the recordings' names", origin, self.is_dated, min(self.zones, default=None))

    @cached_property
    def recorders(self) -> np.ndarray:
        """``(sensors,)``, the same number for those that are channels of one file."""
        series = {track.sensor: track.series for track in reversed(self.tracks)}
        numbers = {one: sensor for sensor, one in series.items()}
        return np.array([numbers[series[sensor]] for sensor in range(len(self.names))])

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
        is_reached = (self.starts < stop / rate) & (self.ends > first / rate)
        self._close_others(is_reached, first / rate, stop / rate)
        # The channels of one file are read together, unless each has a clock of its own.
        shared: dict[tuple[Series, int], list[int]] = {}
        for index in np.flatnonzero(is_reached & np.isin(self.owners, list(rows))).tolist():
            sensor, series, _ = self.tracks[index]
            shared.setdefault((series, self._same_clock[sensor]), []).append(index)

        signals = np.zeros((len(rows), stop - first), self.slowest.dtype)
        for (series, clock), indices in shared.items():
            # An edge that is within rounding of a sample belongs to that sample.
            low, high = (math.ceil(edges[indices[0]] * rate - 1e-3) for edges in (self.starts, self.ends))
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
            low, high = series.starts.searchsorted(np.array([start, end]) + series.starts[0] - self.starts[index])
            near.update(series.files[max(low - 2, 0) : high + 1])
        left, self._open = self._open - near, near
        for file in left:
            file.close()

    @cached_property
    def _has_mp3(self) -> bool:
        return any(isinstance(file, AudioFile) and file.format == "MP3" for file in self.files)

    @cached_property
    def _same_clock(self) -> list[int]:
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
