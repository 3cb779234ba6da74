"""``tdoanet solve``: a table of arrival times, delays or detections → positions."""

import logging
from dataclasses import replace
from functools import partial
from typing import Any

import numpy as np
import polars as pl

from tdoanet import solvers
from tdoanet.inputs import choose
from tdoanet.io import Arrivals, Frame, read_sensors
from tdoanet.io.detections import read_detections
from tdoanet.io.results import fix_rows
from tdoanet.io.tables import FilePath
from tdoanet.io.times import TICKS
from tdoanet.io.writers import GEOJSON_SUFFIXES
from tdoanet.pipeline.output import Output, guarded
from tdoanet.pipeline.site import Site, SiteOptions
from tdoanet.pipeline.summary import Summary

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
    survey = read_sensors(sensors, crs=options.crs) if sensors else None
    counter: dict[str, Any] = {"tick_rate": tick_rate, "tick_bits": tick_bits}
    arrivals = read_detections(
        table, survey, speed=options.stated_speed, clock_std=options.clock_std or 0.0, crs=options.crs, **counter
    )
    ids = arrivals.slots[0] if arrivals.sensors.ndim == 2 else arrivals.slots.clip(0)
    site = options.site(arrivals.frame, arrivals.sensors, arrivals.speed, survey, ids, arrivals.clock_std)

    measured: dict[str, Any] = {"arrivals": arrivals.times, "delays": arrivals.delays, "pairs": arrivals.pairs}
    frame, shown = site.frame, None
    if out.plot or (out.file and out.file.suffix.lower() in GEOJSON_SUFFIXES):
        frame, places = first_places(replace(arrivals, sensors=site.sensors))
        used = np.isfinite(places[:, 0])
        shown = np.array(arrivals.names)[used].tolist(), places[used]
    with out.open(frame, sensors=shown) as write:
        if std is not None:
            noise: dict[str, Any] = {"std": std}
        elif arrivals.std is not None and arrivals.pairs is None:
            noise = {"std": arrivals.std}
        else:
            noise = {} if no_pool else _pooled(site, measured, ids, arrivals)
            if arrivals.std is not None:
                # A correlation peak's width knows nothing of wind or echoes, so it is only the least noise there is.
                noise |= {"std": arrivals.std, "std_dof": 0}
        fix = site.fit(partial(solvers.solve, **measured, **noise, method=method))
        rows = fix_rows(fix, site.frame, arrivals.names, arrivals.slots)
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


def _pooled(site: Site, measured: dict[str, Any], ids: np.ndarray, arrivals: Arrivals) -> dict[str, Any]:
    times, period = arrivals.origin_seconds, arrivals.form.period
    if times is not None:
        times = pl.Series(times, nan_to_null=True).forward_fill().backward_fill().fill_null(0).to_numpy()
        times = np.unwrap(times, period=period / TICKS) if period else times
    pooled = solvers.pool_noise(site.deployment, **measured, ids=ids, times=times)
    if pooled is None:
        return {}
    log.info(f"{pooled.describe(arrivals.names)} --std or --no-pool turns pooling off.")
    return pooled.arguments(ids, times)


def first_places(arrivals: Arrivals) -> tuple[Frame, np.ndarray]:
    """One frame for the whole table, and where in it each sensor first stood: NaN for one that is in no event."""
    used, first = np.unique(arrivals.slots, return_index=True)
    placed = np.broadcast_to(arrivals.sensors, (*arrivals.slots.shape, arrivals.sensors.shape[-1]))
    coordinates = arrivals.frame.from_local(placed).reshape(arrivals.slots.size, -1)[first[used >= 0]]
    frame, places = arrivals.frame.centred_on(coordinates), np.full((len(arrivals.names), placed.shape[-1]), np.nan)
    places[used[used >= 0]] = frame.to_local(coordinates)
    return frame, places
