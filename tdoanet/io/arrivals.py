"""Arrival tables: a row an arrival, a column a sensor, or a row a pair."""

import logging
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
import polars as pl

from tdoanet.io import cells, positions, speeds
from tdoanet.io.frames import Frame
from tdoanet.io.names import channel_names, find_name, listed, match_channels
from tdoanet.io.sensors import NAME_HEADINGS, Sensors, factorize, first_of_each, read_sensors, require_one_position
from tdoanet.io.tables import Column, FilePath, Table, read_table
from tdoanet.io.units import SECONDS, parse_heading

log = logging.getLogger(__name__)

_EVENTS = ("event", "shot", "call", "click", "ping", "pulse", "message", "detection", "emission")
ROLES = {
    "event": [kind + suffix for kind in _EVENTS for suffix in ("", "id", "name", "number", "no")] + ["id"],
    "sensor": [*NAME_HEADINGS, "channel", "name"],
    "time": ["arrivaltime", "arrival", "toa", "timeofarrival", "time", "timestamp", "datetime", "t"],
    "first": ["first", "sensor1", "sensora", "sensori"],
    "second": ["second", "sensor2", "sensorb", "sensorj"],
    "delay": ["delay", "tdoa", "timedelay", "timedifference"],
    "std": ["std", "timestd", "delaystd", "sigma"],
    "valid": ["valid"],
    **positions.ROLES,
    **speeds.ROLES,
}
TRUTHS = {"true": True, "1": True, "yes": True, "false": False, "0": False, "no": False}
MAX_CELLS = 10**8  # events times the most measurements that one event has


@dataclass(frozen=True)
class Arrivals:
    """A table's events, in the shapes that ``solve`` takes: either ``times``, or ``delays`` and ``pairs``.

    An event has only as many slots as the best-heard event has sensors, however large the network.
    """

    events: pl.Series  # names, in order of appearance
    names: list[str]  # of the sensors
    slots: np.ndarray  # (events, slots): an index into names, or -1
    sensors: np.ndarray  # (slots, dims) or (events, slots, dims), metres
    frame: Frame
    times: np.ndarray | None  # (events, slots), seconds from one of the event's own arrivals; NaN if not heard
    delays: np.ndarray | None  # (events, pairs), seconds; NaN if missing or not valid
    pairs: np.ndarray | None  # (pairs, 2) slots
    std: np.ndarray | None  # like times or delays
    speed: np.ndarray | None  # (events,), metres a second, from a column of either table


class _Layout(NamedTuple):
    """Where each mention of a sensor in an event goes."""

    slot: np.ndarray  # (mentions,)
    earlier: np.ndarray  # (mentions,): the first mention of the same sensor in the same event
    slots: np.ndarray  # as in Arrivals


def read_arrivals(
    path: FilePath, sensors: Sensors | FilePath | None = None, *, crs: str | None = None, speed: bool = True
) -> Arrivals:
    """Read a table of arrival times or delays. ``sensors`` may be left out if the rows hold positions.

    Times keep every digit: each event's are subtracted exactly before they become floats. With ``speed=False``,
    columns of speed and temperature are not read.
    """
    if sensors is not None and not isinstance(sensors, Sensors):
        sensors = read_sensors(sensors, crs=crs)
    # Sensors' names may be the headings, and then they are what marks the heading row.
    table = read_table(path, ROLES | {"names": [parse_heading(name).name for name in sensors.names] if sensors else []})
    is_pairs = "delay" in table and "first" in table and "second" in table
    is_long = "sensor" in table and "time" in table and not is_pairs
    columns = {} if is_long or is_pairs or sensors is None else _sensor_columns(table, sensors)
    if not (is_long or is_pairs or len(columns) > 1):
        raise table.lacks(
            "no arrivals. Head its columns event,sensor,time or event,first,second,delay, "
            "or name them as the sensor table (--sensors) names the sensors"
        )
    table.require_rows()
    if "event" in table:
        events, event = factorize(table.text("event"))
    elif columns:
        events, event = pl.Series(channel_names(len(table))), np.arange(len(table))
    else:
        events, event = pl.Series(["1"]), np.zeros(len(table), np.int64)

    event_speeds = _event_speeds(table, events, event, sensors) if speed else None
    if is_long:
        return _from_rows(table, events, event, sensors, event_speeds, crs)
    if sensors is None:
        raise ValueError(f"{path} holds no sensor positions. Give a sensor table with --sensors.")
    if is_pairs:
        return _from_pairs(table, events, event, sensors, event_speeds)
    return _from_columns(table, events, event, sensors, event_speeds, columns)


def _from_rows(
    table: Table,
    events: pl.Series,
    event: np.ndarray,
    sensors: Sensors | None,
    speed: np.ndarray | None,
    crs: str | None,
) -> Arrivals:
    if sensors is None and not positions.has_positions(table):
        raise ValueError(f"{table.path} holds no sensor positions. Give a sensor table with --sensors.")
    if sensors is None:
        distinct, sensor = factorize(table.text("sensor"))
        names = distinct.to_list()
    else:
        names, sensor = sensors.names, _sensor_indices(table, ["sensor"], sensors)
    layout = _lay_out(table, event, sensor, len(events), len(names))
    if sensors is None:
        local, frame = positions.read_positions(table, crs)
        require_one_position(table, "sensor", local, layout.earlier)
        # A slot that no sensor fills takes the place of one that does, and so leaves the array's size as it is.
        placed = np.repeat(local[first_of_each(event, len(events)), None], layout.slots.shape[1], 1)
        placed[event, layout.slot] = local
    else:
        placed, frame = _place(layout.slots, sensors), sensors.frame
        if positions.has_positions(table):
            log.info(f"Positions are taken from {sensors.path}, not from the columns of {table.path}.")

    seconds = _from_event_origin(table.times("time", required=False), event, len(events))
    _require_one_value(table, "sensor", seconds, layout.earlier, "time")
    std = _std(table, np.isfinite(seconds))
    times, std = (_spread(values, event, layout.slot, layout.slots.shape) for values in (seconds, std))
    frame, placed = frame.per_event(placed)
    return Arrivals(events, names, layout.slots, placed, frame, times, None, None, std, speed)


def _from_columns(
    table: Table,
    events: pl.Series,
    event: np.ndarray,
    sensors: Sensors,
    speed: np.ndarray | None,
    columns: dict[int, int],
) -> Arrivals:
    if len(events) < len(table):
        table.refuse(~table.text("event").is_first_distinct(), "event", "has an earlier row too. Give each event one")
    # A column of times that the sensor table does not name is a sensor missing from it, and not a remark.
    strangers = {index: _times_or_none(table, index) for index in table.unread() if index not in columns.values()}
    others = {index: ticks for index, ticks in strangers.items() if ticks is not None}
    ticks = pl.concat([*(table.times(index, required=False) for index in columns.values()), *others.values()])
    seconds = _from_event_origin(ticks, np.tile(event, len(ticks) // len(event)), len(events))
    times, other_times = np.split(seconds.reshape(-1, len(events)).T, [len(columns)], 1)
    spread = np.fmax.reduce(np.abs(times), 1)
    for index, values in zip(others, other_times.T, strict=True):
        if 2 * (np.abs(values) <= 3 * spread).sum() > np.isfinite(values).sum():
            problem = f"looks like an arrival, but {sensors.path} has no such sensor. Add it, or remove the column"
            table.refuse(np.isfinite(values), index, problem)
    if others:
        log.info(
            f"{table.path}: not used, as no sensor is so named: {listed([table.heading(i).text for i in others])}."
        )

    slots = np.array([list(columns)])
    std = _std(table, np.isfinite(times).any(1))
    std = None if std is None else np.broadcast_to(std[:, None], times.shape)
    slots, placed = np.broadcast_to(slots, times.shape), sensors.positions[slots[0]]
    return Arrivals(events, sensors.names, slots, placed, sensors.frame, times, None, None, std, speed)


def _from_pairs(
    table: Table,
    events: pl.Series,
    event: np.ndarray,
    sensors: Sensors,
    speed: np.ndarray | None,
) -> Arrivals:
    sensor = _sensor_indices(table, ["first", "second"], sensors)
    layout = _lay_out(table, np.tile(event, 2), sensor, len(events), len(sensors.names))
    first, second = layout.slot.reshape(2, -1)
    table.refuse(first == second, "second", "is the first sensor too")
    width = layout.slots.shape[1]
    codes, pair = np.unique(first * width + second, return_inverse=True)
    _require_size(table, len(events), len(codes))

    seconds = table.numbers("delay", SECONDS, required=False)
    if "valid" in table:
        valid = table.text("valid").str.to_lowercase().replace_strict(TRUTHS, default=None)
        table.refuse(valid.is_null(), "valid", "is neither true nor false")
        seconds = np.where(valid.to_numpy(), seconds, np.nan)
    cell = event * len(codes) + pair
    _require_one_value(table, "second", seconds, first_of_each(cell, len(events) * len(codes))[cell], "delay")
    std = _std(table, np.isfinite(seconds))
    delays, std = (_spread(values, event, pair, (len(events), len(codes))) for values in (seconds, std))
    frame, placed = sensors.frame.per_event(_place(layout.slots, sensors))
    pairs = np.stack(np.divmod(codes, width), -1)
    return Arrivals(events, sensors.names, layout.slots, placed, frame, None, delays, pairs, std, speed)


def _sensor_columns(table: Table, sensors: Sensors) -> dict[int, int]:
    """The column of each sensor that has one, under a heading like ``A``, ``A (ms)`` or ``time_A``."""
    columns: dict[int, int] = {}
    known = {name for names in ROLES.values() for name in names}
    exact = {name: sensor for sensor, name in enumerate(sensors.names)}
    for index, heading in enumerate(table.headings):
        text = heading.text.removeprefix("'")
        if text in exact and parse_heading(text).unit:  # the end of a name such as Ridge_S is no unit
            table.headings[index] = heading._replace(unit="")
        if text not in exact and heading.name in known:
            continue
        sensor = find_name([text], sensors.names)
        if sensor is None:
            continue
        extra = heading.name.replace(parse_heading(sensors.names[sensor]).name, "", 1)
        if text not in exact and extra not in ("", "ch", *ROLES["time"], *ROLES["sensor"]):
            continue  # such as snr_A
        if sensor in columns:
            raise ValueError(
                f"{table.path}: {table.headings[columns[sensor]].text!r} and {heading.text!r} are both columns of the "
                f"sensor {sensors.names[sensor]!r}. Remove one."
            )
        columns[sensor] = index
    return columns


def _times_or_none(table: Table, index: int) -> pl.Series | None:
    roles = ROLES.keys() - (() if positions.has_positions(table) else positions.ROLES)
    if any(table.headings[index].name in ROLES[role] for role in roles) or not table.headings[index].text:
        return None
    try:
        return table.times(index, required=False)
    except ValueError:
        return None


def _sensor_indices(table: Table, roles: list[str], sensors: Sensors) -> np.ndarray:
    """The row of the sensor table for every cell of the columns ``roles``, one column after the other."""
    distinct, codes = factorize(pl.concat([table.text(role) for role in roles]))
    used = distinct.to_list()
    rows = {name: row for row, name in enumerate(sensors.names)}
    if len(roles) == 2 and not rows.keys() >= set(used):
        # `tdoanet delays` without a sensor table names channels by their numbers and files by their names.
        if set(used) == set(channel_names(len(used))):
            if channels := match_channels(len(used), sensors.names):
                rows = {str(channel + 1): row for row, channel in enumerate(channels)}
        elif not rows.keys() & used:
            found = {name: find_name(name.split("/")[::-1], sensors.names) for name in used}
            if len(set(found.values())) == len(used):
                rows = {name: row for name, row in found.items() if row is not None}
        if rows.keys() >= set(used):
            log.info(f"Matched {listed([f'{name} to {sensors.names[rows[name]]}' for name in used])}.")
    indices = np.array([rows.get(name, -1) for name in used])[codes]
    for role, part in zip(roles, np.split(indices, len(roles)), strict=True):
        table.refuse(part < 0, role, f"is not in {sensors.path}, which names {listed(sensors.names)}")
    return indices


def _lay_out(table: Table, event: np.ndarray, sensor: np.ndarray, events: int, sensors: int) -> _Layout:
    keys, first_mentions, mention = np.unique(event * sensors + sensor, return_index=True, return_inverse=True)
    key_event, key_sensor = np.divmod(keys, sensors)
    counts = np.bincount(key_event, minlength=events)
    is_used = np.bincount(key_sensor, minlength=sensors) > 0
    _require_size(table, events, counts.max())
    if is_used.sum() == counts.max():  # every sensor keeps one slot, so all events share one set of positions
        slot = (is_used.cumsum() - 1)[key_sensor]
        slots = np.broadcast_to(np.flatnonzero(is_used), (events, counts.max()))
    else:
        slot = np.arange(len(keys)) - (counts.cumsum() - counts)[key_event]
        slots = np.full((events, counts.max()), -1)
        slots[key_event, slot] = key_sensor
    return _Layout(slot[mention], first_mentions[mention], slots)


def _place(slots: np.ndarray, sensors: Sensors) -> np.ndarray:
    if (slots == slots[0]).all():
        return sensors.positions[slots[0]]
    return sensors.positions[np.where(slots < 0, slots[:, :1], slots)]


def _spread(
    values: np.ndarray | None, event: np.ndarray, slot: np.ndarray, shape: tuple[int, ...]
) -> np.ndarray | None:
    if values is None:
        return None
    spread = np.full(shape, np.nan)
    spread[event, slot] = values
    return spread


def _from_event_origin(ticks: pl.Series, event: np.ndarray, events: int) -> np.ndarray:
    """Seconds since the first time listed for the same event."""
    known = np.flatnonzero(ticks.is_not_null().to_numpy())
    origins = np.append(known, 0)[first_of_each(event[known], events)]
    return (ticks - ticks.gather(origins[event])).cast(pl.Float64).to_numpy() / cells.TICKS


def _std(table: Table, is_measured: np.ndarray) -> np.ndarray | None:
    if "std" not in table or not table.text("std", required=False).count():
        return None
    std = np.full(len(table), np.nan)
    std[is_measured] = table.subset(is_measured).numbers("std", SECONDS)
    table.refuse(std <= 0, "std", "is not a positive number of seconds")
    return std


def _event_speeds(table: Table, events: pl.Series, event: np.ndarray, sensors: Sensors | None) -> np.ndarray | None:
    values = speeds.read_speeds(table)
    if values is None:
        shared = sensors.speed if sensors else None
        return None if shared is None else np.full(len(events), shared)
    known = np.isfinite(values)
    counts = np.bincount(event, known)
    role = "speed" if "speed" in table else "temperature"
    table.refuse(counts[event] == 0, role, "its event needs one. Fill it in, or give --speed or --temperature")
    return np.bincount(event, np.where(known, values, 0)) / counts


def _require_one_value(table: Table, column: Column, values: np.ndarray, earlier: np.ndarray, what: str) -> None:
    differs = (values != values[earlier]) & ~(np.isnan(values) & np.isnan(values[earlier]))
    if differs.any():
        row = int(differs.argmax())
        remedy = "Keep one of them" if "event" in table else "Tell the events apart in a column headed event"
        raise table.error(
            row, column, f"has another {what} for this event on line {table.line(earlier[row])}. {remedy}"
        )


def _require_size(table: Table, events: int, width: int) -> None:
    if events * width > MAX_CELLS:
        raise ValueError(
            f"{table.path} has {events:,} events with up to {width:,} measurements each; "
            f"their product may be {MAX_CELLS:,}. Split the table."
        )
