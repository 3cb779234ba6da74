"""``tdoanet locate``: recordings → positions, a batch of events at a time."""

from collections.abc import Iterable, Sequence
from functools import cache, partial
from pathlib import Path
from typing import Any

import numpy as np
import polars as pl
import torch

from tdoanet.io import Events, Sensors, read_events, read_recordings, read_sensors
from tdoanet.io.speeds import read_speeds
from tdoanet.io.tables import FilePath
from tdoanet.pipeline.locator import Locator
from tdoanet.pipeline.output import Output
from tdoanet.pipeline.site import SiteOptions
from tdoanet.pipeline.stream import work_through
from tdoanet.pipeline.summary import Summary
from tdoanet.pipeline.windows import Window, plan_windows, read_band, read_method

MAPPED_EVENTS = 12  # whose likelihood a plot shows


def locate(
    recordings: FilePath | Iterable[FilePath],
    *,
    sensors: FilePath,
    events: FilePath | None = None,
    window: float | None = None,
    detect: bool = False,
    sources: int | None = None,
    method: str | Path | torch.nn.Module = "auto",
    band: Sequence[float] | None = None,
    output: FilePath | None = None,
    plot: FilePath | None = None,
    collect: bool = True,
    **site_options: Any,
) -> pl.DataFrame:
    """A position for each event of the recordings. ``site_options`` are the fields of `SiteOptions`."""
    if (events is not None) + (window is not None) + detect > 1:
        raise ValueError("Give only one of --events, --window and --detect.")
    out, options = Output.of(output, plot, collect), SiteOptions(**site_options)
    survey = read_sensors(sensors, crs=options.crs)
    audio = read_recordings(recordings, survey)
    out.spare([*audio.paths, sensors, events, method])
    marked = read_events(events, audio) if events else None
    speeds = None if options.stated_speed else _table_speeds(survey, marked)
    site = options.site(survey.frame, audio.positions, speeds, survey, [survey.names.index(one) for one in audio.names])
    device, edges = site.deployment.sensors.device, read_band(band, audio)
    locator = Locator(audio, site, marked, read_method(method, device), sources)
    windows, count = (
        (locator.detect(edges), None) if detect else plan_windows(audio, marked, window, edges, cache(locator.travel))
    )

    summary = Summary()
    drawn: list[pl.DataFrame] = []
    mapped: list[Window] = []
    with out.open(site.frame, keep_partial=True) as write:
        for batch, rows in work_through(windows, count, audio, device, locator):
            write(rows)
            summary.add(rows)
            if out.plot:
                is_found = (rows["status"] != "underdetermined").to_numpy()
                drawn.append(rows.filter(is_found))
                mapped += [batch[row] for row in np.flatnonzero(is_found[:: sources or 1])]
                del mapped[MAPPED_EVENTS:]
        if not summary.statuses:  # there was no event, and the table still has its headings
            write(rows := locator([], torch.zeros(0, len(audio.names), audio.sample_rate)))
            drawn.append(rows)
    summary.report(from_recordings=True)
    if out.plot:
        from tdoanet.pipeline.pictures import draw_results

        likelihoods = {
            marked.names[one.index] if marked else str(one.index + 1): partial(locator.likelihood, one)
            for one in mapped
        }
        draw_results(out.plot, pl.concat(drawn), site.frame, audio.names, site.sensors, likelihoods)
    return out.table


def _table_speeds(sensors: Sensors, events: Events | None) -> float | np.ndarray | None:
    """Each event's own speed where the event table has a column for it, and else the sensor table's."""
    speeds = read_speeds(events.table) if events else None
    if events is None or speeds is None:
        return sensors.speed
    speeds = np.where(np.isnan(speeds), sensors.speed or np.nan, speeds)
    role = "speed" if "speed" in events.table else "temperature"
    events.table.refuse(np.isnan(speeds), role, "the event needs one. Fill it in, or give --speed or --temperature")
    return speeds
