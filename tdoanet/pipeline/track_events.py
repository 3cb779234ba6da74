"""The inputs of ``tdoanet track`` that are separate events: a table, or the sounds that are found in recordings."""

import logging
from collections.abc import Iterable, Iterator
from dataclasses import replace
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import polars as pl

from tdoanet.diagnosis import screened
from tdoanet.io import Arrivals, Frame, Recordings, Sensors
from tdoanet.io.results import fine_column, fix_rows, with_residuals
from tdoanet.io.sensors import factorize
from tdoanet.io.writers import ROWS_AT_ONCE
from tdoanet.localize import Calls
from tdoanet.model import Deployment
from tdoanet.pipeline.listening import Listening
from tdoanet.pipeline.runner import Runner
from tdoanet.pipeline.site import SiteOptions, required
from tdoanet.pipeline.solve_table import event_table, first_places, report_pooling, slots_of
from tdoanet.tracking import Tracks
from tdoanet.tracking.offline import pooled, require_times, table_tracks

log = logging.getLogger(__name__)


class TrackTable(NamedTuple):
    """What one kind of input gives the command."""

    rows: Iterable[pl.DataFrame]  # in order of time; at least one part, if only for its headings
    frame: Frame
    names: list[str]
    sensors: np.ndarray
    advice: str = "It takes three events that fit one path."  # for a run that finds no track
    sound: tuple[Recordings, Deployment] | None = None
    time_unit: float = 1.0  # seconds, where times are numbers
    measurements: list[str] | None = None  # the names of the rows' residuals, if they are not ``names``


def from_table(
    arrivals: Arrivals,
    path: Path,
    survey: Sensors | None,
    options: SiteOptions,
    std: float | None,
    pool: bool,
    **flags: Any,
) -> TrackTable:
    """``flags`` are those of `table_tracks`."""
    (seconds, origin), (frame, places), single = _seconds(arrivals, path), first_places(arrivals), arrivals.single_pairs
    if frame is not arrivals.frame:
        arrivals = replace(arrivals, frame=frame, sensors=frame.to_local(arrivals.frame.from_local(arrivals.sensors)))
    tags, tag = (None, None) if arrivals.tags is None else factorize(arrivals.tags.fill_null("untagged"))
    table = event_table(arrivals, survey, options, std, seconds, None if tag is None else tag + 1)
    require_times(table := table.as_single_pairs() if single else table, str(path))
    table, diagnosis = screened(table, pool)
    diagnosis.report(arrivals.names)
    table = report_pooling(*pooled(table, single), arrivals.names) if pool else table
    parts, origins = [], arrivals.origins
    assert origins is not None
    extremes = [origins.arg_min() or 0, origins.arg_max() or 0]

    def on_clock(events: np.ndarray, after: np.ndarray) -> pl.Series:
        """Large times are written as decimals, so every part is written together with the largest."""
        return arrivals.form.write(origins.gather(np.append(extremes, events)), np.append([0, 0], after))[2:]

    for tracks in map(diagnosis.judged, table_tracks(table, single, **flags)):
        time, event, slots = tracks.time.numpy(), tracks.event.numpy(), None
        if single:
            columns = {"time": on_clock(np.full(len(time), origin), time)}
        else:
            columns = {"time": on_clock(event, time), "event": arrivals.events.gather(event)}
            time, slots = time + seconds[event], slots_of(arrivals)[event]
        if tags is not None:
            columns["track"] = tags.gather(tracks.track.numpy() - 1)
        parts.append((time, track_rows(tracks, frame, arrivals.names, slots, **columns)))
    used = np.isfinite(places[:, 0])
    shown = np.pad(places[used], ((0, 0), (0, 1)))[:, : table.deployment.dims]
    names, timed = np.array(arrivals.names)[used].tolist(), [] if "bearing" in arrivals.readings else arrivals.names
    return TrackTable(in_order(parts), frame, names, shown, time_unit=float(arrivals.form.unit), measurements=timed)


def from_calls(listening: Listening, runner: Runner, pool: bool, sources: int | None) -> TrackTable:
    audio, deployment, parts = listening.recordings, listening.deployment, []
    with listening.run(runner) as results:
        calls = Calls.join([Calls.none(deployment.dims), *results])
    table, events, frame = calls.events(deployment), listening.events(calls), required(audio.sensors).frame
    table = report_pooling(*pooled(table, False), audio.names) if pool else table
    for tracks in table_tracks(table, False, None, sources):
        own, time = calls[tracks.event], (tracks.time + table.times[tracks.event]).numpy()
        columns = events[tracks.event.numpy()].with_columns(time=fine_column(time)).to_dict()
        rows = track_rows(tracks, frame, audio.names, own.ids.numpy(), **columns)
        parts.append((time, listening.with_facts(dated(rows, audio, time), own)))
    return TrackTable(in_order(parts), frame, audio.names, deployment.sensors.cpu().numpy(), sound=(audio, deployment))


def track_rows(
    tracks: Tracks, frame: Frame, names: list[str], slots: np.ndarray | None = None, **columns: pl.Series
) -> pl.DataFrame:
    """``columns`` hold ``time`` and perhaps ``track``, ``event``, ``start`` and ``end``."""
    number = pl.Series(tracks.track.numpy()).replace(-1, None)
    none, velocity = number.clear(len(number)), dict(zip("xyz", tracks.velocity.numpy().T, strict=False))
    head = {
        "track": number,
        "time": none,
        **{f"velocity_{axis}": fine_column(velocity.get(axis, np.full(len(none), np.nan))) for axis in "xyz"},
        "event": none.cast(pl.String),
        **dict.fromkeys(("start", "end"), none.cast(pl.Float64)),
        "source": number,
    }
    rows = pl.DataFrame(head | columns).hstack(fix_rows(tracks, frame, names, slots).drop("time"))
    return with_residuals(rows.with_columns(measured=pl.col("spare") > 0), tracks, slots)


def dated(rows: pl.DataFrame, audio: Recordings, seconds: np.ndarray) -> pl.DataFrame:
    """With a ``clock_time`` after the ``time``, if the recordings have dates."""
    return rows.insert_column(rows.get_column_index("time") + 1, audio.on_clock(seconds)) if audio.is_dated else rows


def in_order(parts: list[tuple[np.ndarray, pl.DataFrame]]) -> Iterator[pl.DataFrame]:
    """The rows of all ``parts``, by the seconds that come with each. A slice at a time, so as not to copy them all."""
    seconds, rows = np.concatenate([part[0] for part in parts]), pl.concat([part[1] for part in parts], rechunk=False)
    order = np.argsort(seconds, kind="stable")
    for first in range(0, max(len(order), 1), ROWS_AT_ONCE):
        yield rows[order[first : first + ROWS_AT_ONCE]]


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
