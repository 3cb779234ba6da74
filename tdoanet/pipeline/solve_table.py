"""``tdoanet solve``: a table of arrival times, delays or detections → positions."""

import logging
from dataclasses import replace
from typing import Any

import numpy as np
import polars as pl

from tdoanet import solvers
from tdoanet.inputs import choose, positive
from tdoanet.io import Arrivals, Frame, Sensors
from tdoanet.io.results import fix_rows
from tdoanet.io.tables import FilePath
from tdoanet.io.times import TICKS
from tdoanet.io.writers import GEOJSON_SUFFIXES
from tdoanet.pipeline.output import Output, Summary, guarded
from tdoanet.pipeline.site import SiteOptions
from tdoanet.solvers import EventTable, PooledNoise
from tdoanet.solvers.joint.pooling import pool_events

log = logging.getLogger(__name__)


@guarded
def solve(
    table: FilePath,
    *,
    sensors: FilePath | None = None,
    method: str = "auto",
    std: float | None = None,
    no_pool: bool = False,
    tick_rate: float | None = None,
    tick_bits: int | None = None,
    output: FilePath | None = None,
    plot: FilePath | None = None,
    collect: bool = True,
    **site_options: Any,
) -> pl.DataFrame:
    """A position for each event of a table. ``site_options`` are the fields of `SiteOptions`."""
    out = Output.of(output, plot, collect)
    choose(solvers.METHODS, method, "--method")
    options = SiteOptions(**site_options)
    survey = options.survey(sensors)
    arrivals = options.arrivals(table, survey, tick_rate=tick_rate, tick_bits=tick_bits)
    times, period = arrivals.origin_seconds, arrivals.form.period
    if times is not None:
        times = pl.Series(times, nan_to_null=True).forward_fill().backward_fill().fill_null(0).to_numpy()
        times = np.unwrap(times, period=period / TICKS) if period else times
    events = event_table(arrivals, survey, options, std, times)

    frame, shown = arrivals.frame, None
    if out.plot or (out.file and out.file.suffix.lower() in GEOJSON_SUFFIXES):
        placed = events.deployment.sensors.numpy()
        frame, places = first_places(
            replace(arrivals, sensors=np.broadcast_to(placed, (len(events), *placed.shape[1:])))
        )
        used = np.isfinite(places[:, 0])
        shown = np.array(arrivals.names)[used].tolist(), places[used]
    with out.open(frame, sensors=shown) as write:
        fix = solvers.solve(events if no_pool else report_pooling(*pool_events(events), arrivals.names), method=method)
        rows = fix_rows(fix, arrivals.frame, arrivals.names, arrivals.slots)
        rows = rows.with_columns(arrivals.on_clock(fix.time.cpu().numpy()).alias("time"))
        if arrivals.tags is not None:
            rows.insert_column(0, arrivals.tags.alias("tag"))
        write(rows.insert_column(0, arrivals.events.alias("event")))
    summary = Summary()
    summary.add(rows)
    summary.report(from_recordings=False)
    if out.plot and shown:
        from tdoanet.pipeline.pictures import draw_results

        draw_results(out.plot, rows, frame, *shown)
    return out.table


def event_table(
    arrivals: Arrivals,
    survey: Sensors | None,
    options: SiteOptions,
    std: float | None,
    times: np.ndarray | None,
    labels: np.ndarray | None = None,
) -> EventTable:
    """A table's events, with what the flags say. ``std`` replaces the table's own errors."""
    ids = arrivals.slots[0] if arrivals.sensors.ndim == 2 else arrivals.slots.clip(0)
    deployment = options.deployment(arrivals.frame, arrivals.sensors, arrivals.speed, survey, ids, arrivals.clock_std)
    # A correlation peak's width knows nothing of wind or echoes, so it is only the least noise there is.
    is_floor = std is None and arrivals.std is not None and arrivals.pairs is not None
    noise = {
        "std": arrivals.std if std is None else positive(std, "--std", "seconds"),
        "std_dof": 0 if is_floor else None,
    }
    measured = {"arrivals": arrivals.times, "delays": arrivals.delays, "pairs": arrivals.pairs}
    return EventTable.in_slots(deployment, ids, times, labels, **measured, **noise)


def report_pooling(table: EventTable, found: PooledNoise | None, names: list[str]) -> EventTable:
    if found is not None:
        log.info(f"{found.describe(names)} --std or --no-pool turns pooling off.")
    return table


def first_places(arrivals: Arrivals) -> tuple[Frame, np.ndarray]:
    """One frame for the whole table, and where in it each sensor first stood: NaN for one that is in no event."""
    used, first = np.unique(arrivals.slots, return_index=True)
    placed = np.broadcast_to(arrivals.sensors, (*arrivals.slots.shape, arrivals.sensors.shape[-1]))
    coordinates = arrivals.frame.from_local(placed).reshape(arrivals.slots.size, -1)[first[used >= 0]]
    frame, places = arrivals.frame.centred_on(coordinates), np.full((len(arrivals.names), placed.shape[-1]), np.nan)
    places[used[used >= 0]] = frame.to_local(coordinates)
    return frame, places
