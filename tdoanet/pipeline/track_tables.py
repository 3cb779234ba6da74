"""The inputs of ``tdoanet track`` that are separate events: a table, or the sounds that ``locate`` finds."""

import logging
from pathlib import Path
from typing import Any

import numpy as np
import polars as pl
import torch

from tdoanet.inputs import positive
from tdoanet.io import Arrivals, Recordings, Sensors
from tdoanet.io.detections import read_detections
from tdoanet.io.sensors import factorize
from tdoanet.model import Deployment
from tdoanet.pipeline.site import Site, SiteOptions
from tdoanet.pipeline.solve_table import first_places
from tdoanet.pipeline.track_rows import Paths, in_order, track_rows
from tdoanet.solvers import Fix, solve
from tdoanet.solvers.joint.table import Table
from tdoanet.tracking.offline import as_single_pairs, require_times, table_tracks

log = logging.getLogger(__name__)

ADVICE = "It takes three events that fit one path."


def from_table(
    path: Path, survey: Sensors | None, options: SiteOptions, counter: dict[str, Any], std: float | None, **flags: Any
) -> Paths:
    """``flags`` are those of `table_tracks`."""
    arrivals = read_detections(
        path,
        survey,
        speed=options.stated_speed,
        clock_std=options.clock_std or 0.0,
        crs=options.crs,
        timed=True,
        **counter,
    )
    seconds, origin = _seconds(arrivals, path)
    frame, places = first_places(arrivals)
    sensors = (
        arrivals.sensors if frame is arrivals.frame else frame.to_local(arrivals.frame.from_local(arrivals.sensors))
    )
    ids = arrivals.slots[0] if sensors.ndim == 2 else arrivals.slots.clip(0)
    site = options.site(frame, sensors, arrivals.speed, survey, ids, arrivals.clock_std)
    measured: dict[str, Any] = {"arrivals": arrivals.times, "delays": arrivals.delays, "pairs": arrivals.pairs}
    deployment = site.deployment if arrivals.single_pairs else _curved(site, measured)
    table = Table.of(
        deployment, ids, seconds, **measured, std=arrivals.std if std is None else positive(std, "--std", "seconds")
    )
    table = as_single_pairs(table) if arrivals.single_pairs else table
    require_times(table, str(path))
    tags, tag = (None, None) if arrivals.tags is None else factorize(arrivals.tags.fill_null("untagged"))
    # A correlation peak's width knows nothing of wind or echoes, so it is only the least noise there is.
    least_std = std is None and arrivals.std is not None and arrivals.pairs is not None
    parts, origins = [], arrivals.origins
    assert origins is not None
    extremes = [origins.arg_min() or 0, origins.arg_max() or 0]

    def on_clock(events: np.ndarray, after: np.ndarray) -> pl.Series:
        """Large times are written as decimals, so every part is written together with the largest."""
        return arrivals.form.write(origins.gather(np.append(extremes, events)), np.append([0, 0], after))[2:]

    for tracks in table_tracks(
        table,
        None if tag is None else tag + 1,
        arrivals.single_pairs,
        names=arrivals.names,
        least_std=least_std,
        **flags,
    ):
        time, event, slots = tracks.time.numpy(), tracks.event.numpy(), None
        if arrivals.single_pairs:
            columns = {"time": on_clock(np.full(len(time), origin), time)}
        else:
            columns = {"time": on_clock(event, time), "event": arrivals.events.gather(event)}
            time, slots = time + seconds[event], arrivals.slots[event]
        if tags is not None:
            columns["track"] = tags.gather(tracks.track.numpy() - 1)
        parts.append((time, track_rows(tracks, frame, arrivals.names, slots, **columns)))
    used, dims = np.isfinite(places[:, 0]), deployment.dims
    shown = np.pad(places[used], ((0, 0), (0, 1)))[:, :dims]
    return Paths(in_order(parts), frame, np.array(arrivals.names)[used].tolist(), shown, ADVICE)


def _seconds(arrivals: Arrivals, path: Path) -> tuple[np.ndarray, int]:
    """Each event's seconds after one of them, and which that is. A clock that wraps is taken the shorter way round."""
    origins = arrivals.origins
    if origins is None or not origins.count():
        raise ValueError(f"{path} does not tell when its delays were measured. Give it a column headed time.")
    if arrivals.times is None and origins.has_nulls():
        raise ValueError(
            f"{path}: the event {arrivals.events[origins.is_null().arg_true()[0]]!r} has no time. Fill it in."
        )
    first, origins = origins.is_not_null().arg_true()[0], origins.forward_fill().backward_fill()
    if arrivals.form.period:
        seconds = np.append(0, arrivals.form.seconds(origins[1:] - origins[:-1]).cumsum())
    else:
        seconds = arrivals.form.seconds(origins - origins[:1])
    # An event's time is that of whichever arrival was listed first, so neighbours may differ by their own spread.
    back = np.diff(seconds) < (
        0 if arrivals.times is None else -2 * np.fmax.reduce(np.abs(arrivals.times), None, initial=0)
    )
    if arrivals.tags is not None:
        back &= (arrivals.tags[1:] == arrivals.tags[:-1]).fill_null(True).to_numpy()
    if back.any() and not arrivals.single_pairs:
        row = int(back.argmax())
        log.warning(
            f"{path}: the times are out of order, as the event {arrivals.events[row + 1]!r} comes before "
            f"{arrivals.events[row]!r}. They are taken in order of time. If the clock was reset, split the table."
        )
    return seconds, first


def _curved(site: Site, measured: dict[str, Any]) -> Deployment:
    """With what the Earth's curve does to each event's height or paths, where that matters."""
    tried = [site.deployment]

    def fit(deployment: Deployment) -> Fix:
        tried.append(deployment)
        return solve(deployment, **measured)

    if site.along_ground or (site.height is not None and site.frame.crs):
        site.fit(fit)
    return tried[-1]


def from_events(recordings: list[Path], options: dict[str, Any], audio: Recordings, site: Site, **flags: Any) -> Paths:
    """``options`` are those of ``locate``, and ``flags`` those of `table_tracks`."""
    from tdoanet.pipeline.locate_recordings import locate

    events = locate(recordings, arrivals=True, **options)
    arrivals = events["arrivals"].to_numpy().reshape(len(events), len(audio.names))
    seconds = np.fmin(np.fmin.reduce(arrivals, 1, initial=np.inf), events["end"].to_numpy())
    measured = {"arrivals": arrivals - seconds[:, None], "delays": None, "pairs": None}
    table, parts = Table.of(_curved(site, measured), None, seconds, **measured), []
    for tracks in table_tracks(table, None, False, names=audio.names, **flags):
        own, time = events[tracks.event.numpy()], (tracks.time + torch.from_numpy(seconds)[tracks.event]).numpy()
        columns = {name: own[name] for name in ("event", "start", "end")}
        rows = track_rows(
            tracks, site.frame, audio.names, None, time=pl.Series(time.round(6), nan_to_null=True), **columns
        )
        rows = rows.insert_column(2, audio.on_clock(time)) if audio.is_dated else rows
        carried = own.columns[own.columns.index("elevation_std") + 1 :]  # from a table of events
        parts.append(
            (time, rows.hstack(own.select(name for name in carried if name not in ("arrivals", *rows.columns))))
        )
    return Paths(in_order(parts), site.frame, audio.names, site.sensors, ADVICE, (audio, site.deployment))
