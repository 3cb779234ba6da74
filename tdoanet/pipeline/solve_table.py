"""``tdoanet solve``: a table of arrival times or delays → positions."""

import logging
from functools import partial
from typing import Any

import numpy as np
import polars as pl

from tdoanet import solvers
from tdoanet.inputs import choose
from tdoanet.io import Arrivals, read_arrivals, read_sensors
from tdoanet.io.results import fix_rows
from tdoanet.io.tables import FilePath
from tdoanet.pipeline.output import Output
from tdoanet.pipeline.site import Site, SiteOptions
from tdoanet.pipeline.summary import Summary

log = logging.getLogger(__name__)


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
    out.spare([table, sensors])
    choose(solvers.METHODS, method, "--method")
    options = SiteOptions(**site_options)
    survey = read_sensors(sensors, crs=options.crs) if sensors else None
    arrivals = read_arrivals(
        table, survey, crs=options.crs, speed=options.stated_speed is None, tick_rate=tick_rate, tick_bits=tick_bits
    )
    ids = arrivals.slots[0] if arrivals.sensors.ndim == 2 else arrivals.slots.clip(0)
    site = options.site(arrivals.frame, arrivals.sensors, arrivals.speed, survey, ids, arrivals.clock_std)

    measured: dict[str, Any] = {"arrivals": arrivals.times, "delays": arrivals.delays, "pairs": arrivals.pairs}
    with out.open(site.frame) as write:
        if std is not None:
            noise: dict[str, Any] = {"std": std}
        elif arrivals.std is not None:
            # A correlation peak's width knows nothing of wind or echoes, so it is only the least that the noise can be.
            noise = {"std": arrivals.std, "std_dof": None if arrivals.pairs is None else 0}
        else:
            noise = {} if no_pool else _pooled(site, measured, ids, arrivals)
        fix = site.fit(partial(solvers.solve, **measured, **noise, method=method))
        rows = fix_rows(fix, site.frame, arrivals.names, arrivals.slots)
        rows = rows.with_columns(arrivals.on_clock(fix.time.cpu().numpy()).alias("time"))
        write(rows.insert_column(0, arrivals.events.alias("event")))
    summary = Summary()
    summary.add(rows)
    summary.report(from_recordings=False)
    if out.plot:
        _draw(out, rows, arrivals, site)
    return out.table


def _pooled(site: Site, measured: dict[str, Any], ids: np.ndarray, arrivals: Arrivals) -> dict[str, Any]:
    times = arrivals.origin_seconds
    pooled = solvers.pool_noise(site.deployment, **measured, ids=ids, times=times)
    if pooled is None:
        return {}
    log.info(f"{pooled.describe(arrivals.names)} --std or --no-pool turns pooling off.")
    return pooled.arguments(ids, times)


def _draw(out: Output, rows: pl.DataFrame, arrivals: Arrivals, site: Site) -> None:
    from tdoanet.pipeline.pictures import draw_results

    # Sensors that move between events are drawn where they first stood.
    used, first = np.unique(arrivals.slots, return_index=True)
    placed = np.broadcast_to(site.sensors, (*arrivals.slots.shape, site.deployment.dims))
    coordinates = site.frame.from_local(placed).reshape(arrivals.slots.size, -1)[first[used >= 0]]
    names = [arrivals.names[sensor] for sensor in used[used >= 0]]
    frame = site.frame.centred_on(coordinates)
    assert out.plot is not None
    draw_results(out.plot, rows, frame, names, frame.to_local(coordinates))
