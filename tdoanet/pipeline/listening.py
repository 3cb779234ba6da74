"""Recordings and the flags that say how to hear them, for every command that reads sound."""

import logging
from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import polars as pl
import torch

from tdoanet.estimators import METHODS
from tdoanet.inputs import Band
from tdoanet.io import Events, Recordings, Sensors
from tdoanet.io.detector_tables import are_detections, detections_of, join_events, read_event_tables
from tdoanet.io.results import BAND, name_lists, with_columns
from tdoanet.io.speeds import read_speeds
from tdoanet.io.tables import FilePath, as_paths
from tdoanet.localize import Calls
from tdoanet.localize.conditioning import Audio
from tdoanet.localize.history import History
from tdoanet.localize.locate import checked_sources
from tdoanet.localize.locator import Locator
from tdoanet.localize.measurement import Estimator
from tdoanet.localize.naming import SURE_LABEL
from tdoanet.localize.survey import Survey
from tdoanet.localize.windows import Travel, Window, batches, marked_window, steady_windows
from tdoanet.networks import SHIPPED, load
from tdoanet.pipeline.mistakes import Suspicion, require_own_channels, screened_audio
from tdoanet.pipeline.runner import Runner
from tdoanet.pipeline.site import SiteOptions, report_uncovered, required

log = logging.getLogger(__name__)


class Listening:
    """The sounds of some recordings, located a task at a time. The arguments are the flags of ``tdoanet locate``."""

    def __init__(
        self,
        recordings: Recordings,
        options: SiteOptions,
        events: FilePath | Iterable[FilePath] | None,
        window: float | None,
        detect: bool,
        sources: int | None,
        method: str | Path | torch.nn.Module,
        band: Sequence[float] | None,
        max_offset: float | None,
    ) -> None:
        if (events is not None) + (window is not None) + detect > 1:
            raise ValueError("Give only one of --events, --window and --detect.")
        survey = required(recordings.sensors)
        tables = read_event_tables(events, recordings)
        self.recordings, self.options, self.paths = recordings, options, [table.table.path for table in tables]
        self.marked, self.is_survey = join_events(tables) if tables else None, detect or are_detections(tables)
        self.inputs = [*recordings.paths, survey.path, *self.paths, method, *as_paths(options.weather)]
        self.flags = options.flags | {"window": window, "detect": detect, "sources": sources, "method": method}
        self.flags |= {"band": band, "max_offset": max_offset, "iq": recordings.is_iq, "rate": recordings.sample_rate}

        speeds = None if options.stated_speed else _table_speeds(survey, tables)
        self.deployment = options.of_recordings(recordings, speeds)
        audio, edges = audio_of(recordings), read_band(band, recordings)
        model = read_method(method, self.deployment.sensors.device)
        estimator = Estimator(audio.sample_rate, model, edges, audio.centre_frequency, max_offset)
        require_own_channels(recordings, audio, self.deployment)
        audio, self.diagnosis = screened_audio(audio, self.deployment) if self.is_survey else (audio, None)
        self.locator = locator = Locator(audio, self.deployment, estimator, checked_sources(sources))
        self.tasks: Iterable[Any]
        self.named: Callable[[Iterable[Calls]], Iterable[Calls]] = iter
        if self.is_survey:
            detections = None if self.marked is None else detections_of(self.marked, recordings)
            self.work = _Measuring(job := Survey.of(locator, detections))
            self.named = partial(job.named, detections=detections)
            self.total = len(stretches := list(job.stretches(detections)))
            self.tasks = stretches
        else:
            windows, self.total = plan_windows(recordings, tables, window, edges, locator.travel)
            if isinstance(speeds, np.ndarray):
                windows = (replace(one, speed=float(speeds[one.index])) for one in windows)
            self.work, self.tasks = _Measuring(locator), batches(windows)

    @contextmanager
    def run(self, runner: Runner) -> Iterator[Iterator[Calls]]:
        """The calls of each task that has any, in order. Write the output inside this context."""
        unit, size = ("stretch", lambda _: 1) if self.is_survey else ("event", len)
        history, everyone, counts = History(self.deployment), np.arange(self.deployment.count), Counter[bool]()

        suspicion = Suspicion(self.deployment.count)
        if self.diagnosis:
            self.diagnosis.report(self.recordings.names)

        def assessed(calls: Calls) -> Calls:
            counts.update(map(all, self.deployment.covers(calls.span.mean(1, keepdim=True).numpy(), everyone)))
            suspicion.add(calls := history(calls))
            return self.diagnosis.judged(calls) if self.diagnosis else calls

        with runner.run(
            self.work, self.tasks, total=self.total, unit=unit, size=size, inputs=self.inputs, options=self.flags
        ) as results:
            parts = (Calls(**{column.name: column.to_torch() for column in rows}) for _, rows in results if len(rows))
            yield (assessed(calls) for calls in self.named(parts) if len(calls))
        report_uncovered(counts[False], counts.total(), "events", self.options, self.recordings.sensors)
        if found := history.drift():
            log.warning(found.describe_drift(self.recordings.names))
        elif self.total and not (self.diagnosis and self.diagnosis.findings):
            suspicion.diagnosis(self.locator.audio, self.deployment).report(self.recordings.names, outcome=False)

    def events(self, calls: Calls, before: int = 0) -> pl.DataFrame:
        """Each call's ``event``, ``start`` and ``end``. A survey's are numbered on from those ``before`` them."""
        numbers = (
            (np.arange(len(calls)) + before) // (self.locator.sources or 1) if self.is_survey else calls.event.numpy()
        )
        return event_columns(numbers, calls.span.numpy(), None if self.is_survey else self.marked)

    def with_facts(self, rows: pl.DataFrame, calls: Calls) -> pl.DataFrame:
        """``rows``, each followed by what was found of its call, and by its own row of the event tables."""
        rows = rows.with_columns(pl.Series(BAND, calls.band.numpy()))
        if self.is_survey:
            heard_by, (low, high) = calls.heard_by.numpy(), calls.band.numpy().round(1).T
            rows = rows.with_columns(
                recorders=name_lists(heard_by >= 0, self.recordings.names, heard_by),
                low_freq=pl.Series(low, nan_to_null=True),
                high_freq=pl.Series(high, nan_to_null=True),
            )
        if self.marked is None or not self.marked.columns.width:
            return rows
        columns = self.marked.columns[calls.event.numpy()]
        if self.is_survey and (labels := self.marked.labels):
            others, confidence = calls.other_events.numpy(), calls.label_confidence.numpy()
            rows = rows.with_columns(
                label_confidence=pl.Series(np.floor(confidence * 1e3) / 1e3),
                other_labels=name_lists(others >= 0, self.marked.columns[labels[0]].to_list(), others),
            )
            is_sure = pl.Series(~(confidence < SURE_LABEL))
            columns = columns.with_columns(pl.when(is_sure).then(columns[label]).alias(label) for label in labels)
        return with_columns(rows, columns)


@dataclass(frozen=True)
class _Measuring:
    """A task's `Calls` as columns, in which they pass between processes and are kept for ``--resume``."""

    job: Locator | Survey

    def __call__(self, task: Any) -> pl.DataFrame:
        calls = self.job(task)
        return pl.DataFrame({name: values.numpy() for name, values in calls.tensors.items()} if len(calls) else {})


def audio_of(recordings: Recordings) -> Audio:
    return Audio(
        recordings.read_samples,
        recordings.sample_rate,
        recordings.spans,
        recordings.recorders.tolist(),
        recordings.is_iq,
        recordings.centre_frequency,
        recordings.clock_std,
    )


def plan_windows(
    recordings: Recordings, tables: list[Events], window: float | None, band: Band, travel: Travel
) -> tuple[Iterable[Window], int]:
    """The windows for ``--events``, ``--window`` or the whole recording, and how many they are."""
    audio, nyquist, windows = audio_of(recordings), recordings.sample_rate / 2, list[Window]()
    if not tables:
        return steady_windows(audio, window, band, travel)
    for events in tables:
        if (events.bands[:, 1] > nyquist).any():
            log.warning(
                f"{events.table.place(int((events.bands[:, 1] > nyquist).argmax()))}: this band and any like it are "
                f"cut at {nyquist:g} Hz, the Nyquist frequency of {recordings.slowest.path}."
            )
        low, high = band or (0, nyquist)
        lows, highs = np.fmax(events.bands[:, 0], low), np.fmin(events.bands[:, 1], high)
        if (empty := lows >= highs).any():
            raise ValueError(f"{events.table.place(int(empty.argmax()))}: the event's band lies outside --band.")
        rows = zip(
            events.starts, events.ends, events.sensors, events.recorder, lows.tolist(), highs.tolist(), strict=True
        )
        for start, end, listed, recorder, low, high in rows:
            sensors = [sensor for sensor, name in enumerate(recordings.names) if not listed or name in listed]
            edges = None if (low, high) == (0, nyquist) else (low, high)
            marked = marked_window(audio, len(windows), start, end, sensors, edges, travel)
            recordings.require_size(marked.stop - marked.first, len(marked.sensors))
            windows.append(replace(marked, heard_by=(recordings.names.index(recorder) if recorder else -1,)))
    return windows, len(windows)


def event_columns(numbers: np.ndarray, spans: np.ndarray, events: Events | None) -> pl.DataFrame:
    """``event``, ``start`` and ``end``, for events that are numbered from 0, and named by a table if there is one."""
    names = pl.Series(numbers + 1) if events is None else pl.Series([events.names[number] for number in numbers])
    start, end = spans.reshape(-1, 2).round(9).T
    return pl.DataFrame({"event": names.cast(pl.String), "start": start, "end": end})


def read_band(band: Sequence[float] | None, recordings: Recordings) -> Band:
    if band is None:
        return None
    (low, high), nyquist = band, recordings.sample_rate / 2
    if not (-nyquist if recordings.is_iq else 0) <= low < high:
        raise ValueError(f"--band {low:g} {high:g} must be two frequencies in hertz, the lower first.")
    if high > nyquist:
        raise ValueError(
            f"--band {low:g} {high:g} reaches above {nyquist:g} Hz, the Nyquist frequency of "
            f"{recordings.slowest.path}. Give a band below it."
        )
    return low, high


def read_method(name: str | Path | torch.nn.Module, device: torch.device) -> str | torch.nn.Module:
    """An estimator's name or a model as it is, or else the model that it names."""
    if isinstance(name, torch.nn.Module) or (isinstance(name, str) and name in METHODS):
        return name
    if name not in SHIPPED and not Path(name).suffix and not Path(name).exists():
        raise ValueError(f"Unknown --method {name!r}. Give a checkpoint's path, or one of: {', '.join(METHODS)}.")
    return load(name).to(device)


def _table_speeds(sensors: Sensors, tables: list[Events]) -> float | np.ndarray | None:
    """Each event's own speed where an event table has a column for it, and else the sensor table's."""
    columns = [read_speeds(events.table, sensors.salinity) for events in tables]
    if all(speeds is None or not len(speeds) for speeds in columns):
        return sensors.speed
    filled = []
    for events, column in zip(tables, columns, strict=True):
        speeds = np.full(len(events.starts), np.nan) if column is None else column
        filled.append(np.where(np.isnan(speeds), sensors.speed or np.nan, speeds))
        role = next(role for role in ("speed", "temperature", "start") if role in events.table)
        problem = "the event needs a speed or temperature. Fill it in, or give --speed or --temperature"
        events.table.refuse(np.isnan(filled[-1]), role, problem)
    return np.concatenate(filled)
