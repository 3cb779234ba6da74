"""A survey: stretches of the recordings in which the calls are found, given their labels, and located."""

from collections.abc import Iterator
from dataclasses import dataclass, replace
from functools import partial
from typing import Any, ClassVar, NamedTuple

import numpy as np
import polars as pl
import torch

from tdoanet.inputs import Band
from tdoanet.localize.detection import WITNESSES
from tdoanet.localize.events import FEWEST, MARGIN, Detector, Event
from tdoanet.localize.sounds import GAP, LONGEST
from tdoanet.localize.spectrogram import spectrum_of
from tdoanet.pipeline.detections import Detections
from tdoanet.pipeline.locator import Locator
from tdoanet.pipeline.windows import Window, frame_rows, with_columns

SPARE = 3  # sensors beyond a position's unknowns: enough to name a faulty one. Further ones add cost, and echoes
ROUGH = 0.5  # m: a survey's errors above this outweigh a faint sensor's, and two more sensors average them down
LABEL_SHARE = 0.05  # of a label's spectrum, left out at each end of its band


class Stretch(NamedTuple):
    """A task. It owns the calls that start from sample ``start`` to ``stop``, and may read between the ``limits``."""

    start: int
    stop: int
    limits: tuple[int, int]
    detections: Detections | None  # those that reach into it or its overlap


class Call(NamedTuple):
    """What is known of a call before it is located."""

    window: Window
    recorders: list[int]  # that heard it, the loudest first
    row: int | None  # its surest detection
    duration: float = 0  # seconds, at its source, if it is known
    is_song: bool = False


@dataclass(frozen=True)
class Survey:
    """Turns each `Stretch` into its rows, which have no ``event`` until `number` has given them one."""

    UNIT: ClassVar = "stretch"

    locator: Locator
    detector: Detector
    spectra: np.ndarray | None  # (labels, bands)
    no_detections: Detections | None  # none of their rows, for their headings

    @classmethod
    def plan(cls, locator: Locator, band: Band, detections: Detections | None) -> tuple["Survey", list[Stretch], int]:
        """The job, its tasks, and how many they are."""
        recordings = locator.recordings
        detector = Detector.of(locator.steady(0), recordings.sample_rate, band, recordings.is_iq)
        spectra = None if detections is None else detections.spectra(recordings, detector.analysis)
        survey = cls(locator, detector, spectra, None if detections is None else detections[:0])
        stretches = list(survey.stretches(detections))
        return survey, stretches, len(stretches)

    def stretches(self, detections: Detections | None) -> Iterator[Stretch]:
        """All of the recordings, or else only where there are detections."""
        rate, length, overlap = self.locator.recordings.sample_rate, self.detector.length, self.detector.overlap
        reached = None if detections is None else np.maximum.accumulate(detections.ends)
        for span in self.locator.recordings.spans:
            limits = round(span[0] * rate), round(span[1] * rate)
            for start in range(*limits, length):
                stop = min(start + length, limits[1])
                if detections is None or reached is None:
                    yield Stretch(start, stop, limits, None)
                    continue
                first = reached.searchsorted((start - overlap) / rate, "right")
                some = detections[first : detections.starts.searchsorted((stop + overlap) / rate)]
                if len(some):
                    yield Stretch(start, stop, limits, some)

    def __call__(self, stretch: Stretch) -> pl.DataFrame:
        rate, detections = self.locator.recordings.sample_rate, stretch.detections
        if detections is None:
            calls = [self._call(event, 0, None) for event in self._events(stretch, stretch.start, stretch.stop, None)]
        else:
            calls = self._detected_calls(stretch, detections)
        first, last = stretch.start == stretch.limits[0], stretch.stop == stretch.limits[1]
        calls = [
            call
            for call in calls
            if (first or stretch.start <= round(call.window.start * rate))
            and (last or round(call.window.start * rate) < stretch.stop)
        ]
        calls.sort(key=lambda call: call.window.start)
        rows = self.rows(calls, detections)
        return rows if self.locator.sources else rows.filter(~self._are_parts(rows, calls, detections))

    def rows(self, calls: list[Call], detections: Detections | None) -> pl.DataFrame:
        locator, names = self.locator, self.locator.recordings.names
        windows = [call.window for call in calls]
        bands = np.reshape([call.window.band or (np.nan, np.nan) for call in calls], (-1, 2)).round(1)
        facts = pl.DataFrame(
            {
                "recorders": pl.Series(
                    [";".join(names[one] for one in call.recorders) for call in calls], dtype=pl.String
                ),
                "low_freq": pl.Series(bands[:, 0], nan_to_null=True),
                "high_freq": pl.Series(bands[:, 1], nan_to_null=True),
            }
        )
        owners = np.repeat(np.arange(len(calls)), locator.sources or 1)
        rows = frame_rows(windows, locator.rows([[window] for window in windows]), None).hstack(facts[owners])
        if detections is None:
            return rows
        return with_columns(rows, detections.columns, np.array([call.row for call in calls], int)[owners])

    @staticmethod
    def size(stretch: Stretch) -> int:
        return 1

    def headings(self) -> pl.DataFrame:
        return self.rows([], self.no_detections)

    def likelihood(self, row: dict[str, Any], points: np.ndarray) -> np.ndarray:
        recordings = self.locator.recordings
        sensors = tuple(self.detector.nearest[recordings.names.index(row["recorders"].split(";")[0])].tolist())
        first, stop = (round(time * recordings.sample_rate) for time in (row["start"] - MARGIN, row["end"] + MARGIN))
        band = None if row["low_freq"] is None else (row["low_freq"], row["high_freq"])
        return self.locator.likelihood(Window(0, row["start"], row["end"], first, stop, sensors, band), points)

    def number(self, rows: pl.DataFrame, before: int) -> pl.DataFrame:
        """Name each call by its place in the whole table, which has ``before`` rows so far."""
        event = (pl.int_range(pl.len()) + before) // (self.locator.sources or 1) + 1
        return rows.with_columns(event=event.cast(pl.String))

    def _are_parts(self, rows: pl.DataFrame, calls: list[Call], detections: Detections | None) -> np.ndarray:
        """Which rows belong to a longer one: by time, band and ellipse, and with its label.

        Spectrograms time a slow note too roughly to tell that it belongs to a song, and the waveforms do not.
        """
        frame, ok = self.locator.site.frame, (rows["status"] == "ok").to_numpy()
        places = frame.to_local(rows.select(frame.axes[: self.detector.deployment.dims]).to_numpy()[ok])[:, :2]
        time, low, high, bar = rows.select("time", "low_freq", "high_freq", "ellipse_major").to_numpy()[ok].T
        length = np.array([call.duration for call in calls])[ok]
        labels = np.array([0 if detections is None else detections.label[call.row] for call in calls])[ok]
        shared = np.minimum.outer(time + length, time + length) - np.maximum.outer(time, time)
        whole = np.maximum.outer(time + length, time + length) - np.minimum.outer(time, time)
        is_song = np.array([call.is_song for call in calls], bool)[ok]
        within = (shared > length[:, None] / 2) | (np.outer(is_song, is_song) & (shared > -GAP) & (whole < LONGEST))
        within &= np.minimum.outer(high, high) > np.maximum.outer(low, low)
        within &= np.linalg.norm(places[:, None] - places, axis=-1) < np.add.outer(bar, bar)
        within &= np.equal.outer(labels, labels) & np.less.outer(*[length.argsort(kind="stable").argsort()] * 2)
        are_parts = np.zeros(len(rows), bool)
        are_parts[ok] = within.any(1)
        return are_parts

    def _events(self, stretch: Stretch, start: int, stop: int, sensors: list[int] | None) -> list[Event]:
        recordings = self.locator.recordings
        detector = replace(self.detector, deployment=self.locator.steady((start + stop) / 2 / recordings.sample_rate))
        together = recordings.files[0].channels
        return detector.events(recordings.read_samples, start, stop, stretch.limits, sensors, together)

    def _detected_calls(self, stretch: Stretch, detections: Detections) -> list[Call]:
        assert self.spectra is not None
        rate, nearest = self.locator.recordings.sample_rate, self.detector.nearest
        start = min(max(stretch.start, round(detections.starts.min() * rate)), stretch.stop)
        stop = max(min(stretch.stop, round(detections.ends.max() * rate)), start)
        events = self._events(stretch, start, stop, np.unique(nearest[detections.sensor]).tolist())
        explained = detections.explain(events, self.spectra)
        calls = []
        for event, rows in zip(events, explained, strict=True):
            if len(rows):
                # Where two callers side by side were taken as one, the part that earned the label is located.
                best = detections.best(rows)
                band = self._band(np.minimum(spectrum_of(event.pattern), self.spectra[detections.label[best]]))
                calls.append(self._call(replace(event, band=band or event.band), int(detections.index[best]), best))
        left = np.setdiff1d(np.arange(len(detections)), np.concatenate([[], *explained]))
        return calls + [self._unfound(detections, rows, events) for rows in detections.groups(left, nearest)]

    def _call(self, event: Event, index: int, row: int | None) -> Call:
        rate, count = self.locator.recordings.sample_rate, len(event.sensors)
        if not self.detector.is_small:
            deployment = self.detector.deployment
            is_rough = deployment.position_std is not None and bool(deployment.position_std.median() > ROUGH)
            count = max(FEWEST, deployment.unknowns + SPARE) + 2 * is_rough
        best = event.at_best(count)
        window = Window(
            index,
            round(event.onset, 3),
            round(min(float(event.onsets[: event.heard].max()) + event.duration, event.end), 3),
            round(best.start * rate),
            round(best.end * rate),
            tuple(sorted(event.sensors[:count])),
            event.band,
            partial(best.isolate, sample_rate=rate),
            (event.sensors[0], float(event.onsets[0])),
        )
        return Call(window, list(event.sensors[: event.heard]), row, event.duration, not event.is_impulse)

    def _band(self, spectrum: np.ndarray) -> Band:
        """The hertz that hold nearly all of a spectrum, and one more band on each side."""
        first, last = spectrum.cumsum().searchsorted(spectrum.sum() * np.array([LABEL_SHARE, 1 - LABEL_SHARE]))
        return self.detector.analysis.edges(max(0, first - 1), last + 1) if spectrum.any() else None

    def _unfound(self, detections: Detections, rows: np.ndarray, events: list[Event]) -> Call:
        """Detections that no sound explains. Their clip is searched in their label's band, if nothing else is in it."""
        assert self.spectra is not None
        rate, best = self.locator.recordings.sample_rate, detections.best(rows)
        start, end = float(detections.starts[best]), float(detections.ends[best])
        by_confidence = rows[np.argsort(-detections.confidence[rows], kind="stable")]
        recorders = list(dict.fromkeys(detections.sensor[by_confidence].tolist()))
        sensors = tuple(sorted({*recorders[:FEWEST], *self.detector.nearest[recorders[0], :FEWEST].tolist()}))
        band = self._band(self.spectra[detections.label[best]])
        is_taken = any(
            event.start < end and event.end > start and set(event.sensors[: event.heard]) & set(sensors)
            for event in events
            if band is None or (event.band[0] < band[1] and event.band[1] > band[0])
        )
        margin = self.locator.travel(sensors)
        first, stop = round((start - margin) * rate), round((end + margin) * rate)
        isolate = torch.zeros_like if is_taken or len(recorders) < WITNESSES else None
        return Call(
            Window(int(detections.index[best]), start, end, first, stop, sensors, band, isolate), recorders, best
        )
