"""``tdoanet locate``: recordings → positions, a task at a time."""

import logging
from collections.abc import Iterable, Sequence
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import polars as pl
import torch

from tdoanet.io import Events, Sensors, read_events, read_recordings, read_sensors
from tdoanet.io.names import listed
from tdoanet.io.speeds import read_speeds
from tdoanet.io.tables import FilePath
from tdoanet.pipeline.detections import Detections, are_detections, event_tables, join_events, label_heading
from tdoanet.pipeline.drift import DriftMonitor
from tdoanet.pipeline.locator import Locator
from tdoanet.pipeline.output import Output, guarded
from tdoanet.pipeline.runner import Runner
from tdoanet.pipeline.site import SiteOptions
from tdoanet.pipeline.summary import Summary
from tdoanet.pipeline.survey import Survey
from tdoanet.pipeline.windowed import Windowed
from tdoanet.pipeline.windows import read_band, read_method

log = logging.getLogger(__name__)

MAPPED_EVENTS = 12  # whose likelihood a plot shows


@guarded
def locate(
    recordings: FilePath | Iterable[FilePath],
    *,
    sensors: FilePath | None = None,
    events: FilePath | Iterable[FilePath] | None = None,
    window: float | None = None,
    detect: bool = False,
    sources: int | None = None,
    method: str | Path | torch.nn.Module = "auto",
    band: Sequence[float] | None = None,
    iq: bool | None = None,
    rate: float | None = None,
    max_offset: float | None = None,
    output: FilePath | None = None,
    plot: FilePath | None = None,
    collect: bool = True,
    arrivals: bool = False,
    workers: int | str | None = None,
    scheduler: str | None = None,
    resume: bool = False,
    **site_options: Any,
) -> pl.DataFrame:
    """A position for each event of the recordings. ``site_options`` are the fields of `SiteOptions`.

    ``arrivals`` adds a column of arrays: when each row's sound reached each sensor, or NaN for one that was not used.
    """
    if (events is not None) + (window is not None) + detect > 1:
        raise ValueError("Give only one of --events, --window and --detect.")
    out, options = Output.of(output, plot, collect), SiteOptions(**site_options)
    runner = Runner(out, workers, scheduler, resume, options.device)
    survey = None if sensors is None else read_sensors(sensors, crs=options.crs)
    audio = read_recordings(recordings, survey, iq=iq, rate=rate, radio=options.is_radio(survey))
    if (survey := audio.sensors) is None:
        raise ValueError("The sensors' positions are needed, and these recordings do not hold them. Give --sensors.")
    paths = event_tables(events, sensors)
    inputs = [*audio.paths, sensors, *paths, method]
    tables = [read_events(path, audio) for path in paths]
    speeds = None if options.stated_speed else _table_speeds(survey, tables)
    site = options.site(survey.frame, audio.positions, speeds, survey, audio.rows)
    locator = Locator(audio, site, read_method(method, site.deployment.sensors.device), sources, max_offset, arrivals)
    edges, marked = read_band(band, audio), join_events(tables) if tables else None
    job: Survey | Windowed
    tasks: Iterable[Any]
    if detect or are_detections(tables):
        job, tasks, total = Survey.plan(locator, edges, None if marked is None else Detections.of(marked, audio))
    else:
        job, tasks, total = Windowed.plan(locator, edges, tables, marked, window)

    summary, monitor = Summary(), DriftMonitor()
    drawn = [monitor(job.headings())]
    flags = site_options | {"window": window, "detect": detect, "sources": sources, "method": method, "band": band}
    flags |= {"iq": iq, "rate": rate, "max_offset": max_offset}
    with runner.run(job, tasks, total=total, unit=job.UNIT, size=job.size, inputs=inputs, options=flags) as results:
        with out.open(site.frame, keep_partial=True, sensors=(audio.names, site.sensors)) as write:
            for _, found in results:
                if len(found):
                    write(rows := monitor(job.number(found, summary.statuses.total())))
                    summary.add(rows)
                    drawn += [rows] if out.plot else []
            if not summary.statuses:
                write(drawn[0])
        if marked is not None and not marked.names:
            log.warning(f"There are no events in {listed([str(path) for path in paths], 3)}.")
        else:
            summary.report(from_recordings=True)
        if out.plot:
            _draw(out.plot, pl.concat(drawn), job, label_heading(marked.columns) if marked else None)
    return out.table


def _draw(path: Path, rows: pl.DataFrame, job: Survey | Windowed, label: str | None) -> None:
    from tdoanet.pipeline.pictures import draw_results

    site, audio = job.locator.site, job.locator.recordings
    firsts = rows.filter(pl.col("source") == 1).with_row_index("index").filter(pl.col("status") != "underdetermined")
    likelihoods = {row["event"]: partial(job.likelihood, row) for row in firsts.head(MAPPED_EVENTS).to_dicts()}
    deployment = job.locator.steady(audio.spans[0][0])
    if isinstance(job, Windowed) and site.deployment.speed.ndim:
        deployment = replace(deployment, speed=site.deployment.speed.repeat_interleave(job.locator.sources or 1))
    draw_results(path, rows, site.frame, audio.names, site.sensors, likelihoods, label=label, sound=(audio, deployment))


def _table_speeds(sensors: Sensors, tables: list[Events]) -> float | np.ndarray | None:
    """Each event's own speed where an event table has a column for it, and else the sensor table's."""
    columns = [read_speeds(events.table) for events in tables]
    if all(speeds is None or not len(speeds) for speeds in columns):
        return sensors.speed
    filled = []
    for events, column in zip(tables, columns, strict=True):
        speeds = np.full(len(events.starts), np.nan) if column is None else column
        filled.append(np.where(np.isnan(speeds), sensors.speed or np.nan, speeds))
        role = next(role for role in ("speed", "temperature", "start", "end") if role in events.table)
        problem = "the event needs a speed or temperature. Fill it in, or give --speed or --temperature"
        events.table.refuse(np.isnan(filled[-1]), role, problem)
    return np.concatenate(filled)
