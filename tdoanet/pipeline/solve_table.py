"""``tdoanet solve``: a table of arrival times, delays or detections → positions."""

import logging
from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import numpy as np
import polars as pl
import torch

from tdoanet import solvers
from tdoanet.diagnosis import screened
from tdoanet.geometry import speed_of_sound
from tdoanet.inputs import choose, positive
from tdoanet.io import Arrivals, Frame, Sensors
from tdoanet.io.results import fix_rows, with_residuals
from tdoanet.io.tables import FilePath
from tdoanet.io.times import TICKS
from tdoanet.io.writers import GEOJSON_SUFFIXES
from tdoanet.model import Deployment
from tdoanet.pipeline.output import Output, Summary, guarded
from tdoanet.pipeline.site import SiteOptions, report_uncovered, required
from tdoanet.solvers import EventTable, PooledNoise
from tdoanet.solvers.bearings import CORNERS
from tdoanet.solvers.joint.pooling import pool_events

log = logging.getLogger(__name__)


@guarded
def solve(
    table: FilePath | Sequence[FilePath],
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
    times, events = event_seconds(arrivals), None
    if arrivals.series is None:
        events = event_table(arrivals, survey, options, std, times)
    frame, shown = arrivals.frame, None
    if out.plot or (out.file and out.file.suffix.lower() in GEOJSON_SUFFIXES):
        frame, places = first_places(arrivals)
        dims = options.dims or places.shape[1]
        places = np.column_stack([places, frame.level(np.nan_to_num(places), 0.0)])[:, :dims]
        used = np.isfinite(places[:, 0])
        shown = np.array(arrivals.names)[used].tolist(), places[used]
    with out.open(frame, sensors=shown) as write:
        if events is None:
            fix = _solve_series(arrivals, required(survey), options, std, times, method)
            rows = fix_rows(fix, arrivals.frame, arrivals.names)
        else:
            events, diagnosis = screened(events, not no_pool)
            diagnosis.report(arrivals.names)
            events = events if no_pool else report_pooling(*pool_events(events), arrivals.names)
            fix = diagnosis.judged(solvers.solve(events, method=method))
            rows = fix_rows(fix, arrivals.frame, arrivals.names, slots_of(arrivals))
            rows = rows.with_columns(arrivals.on_clock(fix.time.cpu().numpy()).alias("time"))
        if arrivals.tags is not None:
            rows.insert_column(0, arrivals.tags.alias("tag"))
        write(rows.insert_column(0, arrivals.events.alias("event")))
    summary = Summary()
    summary.add(rows)
    summary.report(from_recordings=False)
    if out.plot and shown:
        from tdoanet.pipeline.pictures import draw_results

        names, measured = _measurements(arrivals)
        rows = with_residuals(rows, fix, measured)
        paths = [log.values for log in survey.paths.log.logs if log] if survey and survey.paths else []
        draw_results(
            out.plot, rows, frame, *shown, paths=paths, time_unit=float(arrivals.form.unit), measurements=names
        )
    return out.table


def _measurements(arrivals: Arrivals) -> tuple[list[str], np.ndarray | None]:
    """The names of the sensors or pairs that have residuals in seconds, and ``(events, residuals)`` which each is."""
    if arrivals.series is not None or arrivals.readings:
        return [], None
    if arrivals.pairs is None:
        return arrivals.names, arrivals.slots
    pairs, which = np.unique(arrivals.slots[:, arrivals.pairs].reshape(-1, 2), axis=0, return_inverse=True)
    names = [" − ".join(arrivals.names[sensor] for sensor in pair) for pair in pairs]
    return names, which.reshape(len(arrivals.slots), -1)


def event_seconds(arrivals: Arrivals) -> np.ndarray | None:
    """Each event's origin on a clock that does not wrap."""
    if (times := arrivals.origin_seconds) is None:
        return None
    times = pl.Series(times, nan_to_null=True).forward_fill().backward_fill().fill_null(0).to_numpy()
    return np.unwrap(times, period=arrivals.form.period / TICKS) if arrivals.form.period else times


def event_table(
    arrivals: Arrivals,
    survey: Sensors | None,
    options: SiteOptions,
    std: float | None,
    times: np.ndarray | None,
    labels: np.ndarray | None = None,
) -> EventTable:
    """A table's events, with what the flags say. ``std`` replaces the table's own errors."""
    if arrivals.series is not None:
        raise ValueError(
            "Each event of the table is a still source, measured at many times. Only `tdoanet solve` takes it."
        )
    ids, frame = arrivals.slots[0] if arrivals.sensors.ndim == 2 else arrivals.slots.clip(0), arrivals.frame
    is_bearings, speed, seconds = "bearing" in arrivals.readings, arrivals.speed, arrivals.times
    if is_bearings and seconds is not None:
        # A time that all of an event's rows repeat only dates it. Bearings alone need no speed.
        seconds = np.where(np.fmax.reduce(abs(seconds), 1, keepdims=True) > 0, seconds, np.nan)
        speed = np.array(speed_of_sound(0.0)) if speed is None and np.isnan(seconds).all() else speed
    if survey is not None and survey.paths:
        deployment = options.timed(options.deployment(frame, survey.positions, speed, survey), arrivals.axis, survey)
        deployment = _at_events(deployment, arrivals, torch.from_numpy(arrivals.slots.clip(0)), options, survey)
        deployment = deployment.with_clock_errors(arrivals.clock_std)
    else:
        deployment = options.deployment(frame, arrivals.sensors, speed, survey, ids, arrivals.clock_std)
        deployment = _at_events(options.timed(deployment, arrivals.axis), arrivals, None, options, survey)
    # A correlation peak's width knows nothing of wind or echoes, so it is only the least noise there is.
    is_floor = std is None and arrivals.std is not None and arrivals.pairs is not None
    noise = {
        "std": arrivals.std if std is None else positive(std, "--std", "seconds"),
        "std_dof": 0 if is_floor else None,
    }
    measured = {"arrivals": seconds, "delays": arrivals.delays, "pairs": arrivals.pairs}
    table = EventTable.in_slots(deployment, ids, times, labels, **measured, **noise)
    if not is_bearings:
        return table if deployment.is_grouped else table.with_rounding()
    bearings, upward, errors = map(arrivals.readings.get, ("bearing", "elevation_angle", "bearing_std"))
    # Bearings count from north as it is at each sensor.
    north = frame.from_upright(arrivals.sensors, np.broadcast_to([0.0, 1, 0], (*arrivals.sensors.shape[:-1], 3)))
    if upward is None and options.height is None and table.deployment.dims == 3 and not table.values.isfinite().any():
        return event_table(arrivals, survey, replace(options, dims=2), std, times, labels)
    return table.with_bearings(bearings + np.degrees(np.arctan2(north[..., 0], north[..., 1])), upward, errors, True)


def slots_of(arrivals: Arrivals) -> np.ndarray:
    """The sensor of each slot of their `event_table`."""
    return arrivals.slots.repeat(CORNERS, 1) if "bearing" in arrivals.readings else arrivals.slots


def _at_events(
    deployment: Deployment, arrivals: Arrivals, ids: torch.Tensor | None, options: SiteOptions, survey: Sensors | None
) -> Deployment:
    """As it is at each event's time. An event is left out whole if a sensor that heard it is outside a log."""
    if not deployment.changes:
        return deployment
    assert arrivals.origin_seconds is not None
    late = np.zeros(arrivals.slots.shape) if arrivals.times is None else np.nan_to_num(arrivals.times)
    heard = np.isfinite(arrivals.readings.get("bearing", late if arrivals.times is None else arrivals.times))
    if arrivals.pairs is not None and arrivals.delays is not None:
        heard = np.isfinite(arrivals.delays) @ (arrivals.pairs[..., None] == np.arange(heard.shape[1])).any(1)
    seconds = arrivals.origin_seconds[:, None] + late
    outside = (heard & ~deployment.covers(seconds, arrivals.slots.clip(0))).any(1)
    report_uncovered(int(outside.sum()), len(outside), "events", options, survey)
    return deployment.at(seconds, ids).with_clock_errors(np.where(outside[:, None], np.inf, late * 0))


def _solve_series(
    arrivals: Arrivals, survey: Sensors, options: SiteOptions, std: float | None, times: np.ndarray | None, method: str
) -> solvers.Fix:
    speed = None if arrivals.speed is None else float(arrivals.speed.mean())
    deployment = options.timed(options.deployment(survey.frame, survey.positions, speed, survey), arrivals.axis, survey)
    if arrivals.clock_std is not None:
        worst = np.zeros(deployment.count)
        np.maximum.at(worst, arrivals.slots, arrivals.clock_std)
        deployment = deployment.with_clock_errors(worst)
    values = arrivals.readings.get("round_trip", arrivals.delays)
    assert values is not None
    times = np.zeros(len(values)) if times is None else times
    column, rows = np.isfinite(values).argmax(1), np.arange(len(values))
    measured: dict[str, Any] = {"round_trips": values[rows, column], "ids": arrivals.slots[rows, column]}
    if arrivals.pairs is not None:
        measured = {"delays": values[rows, column], "pairs": arrivals.slots[rows[:, None], arrivals.pairs[column]]}
    outside = ~deployment.covers(times[:, None], measured.get("pairs", arrivals.slots[rows, column, None])).all(1)
    report_uncovered(int(outside.sum()), len(times), "rows", options, survey)
    errors = std if std is not None or arrivals.std is None else arrivals.std[rows, column]
    return solvers.solve_series(deployment, times=times, events=arrivals.series, std=errors, method=method, **measured)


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
