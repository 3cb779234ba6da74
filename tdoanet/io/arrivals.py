"""Arrival tables: a row an arrival, a column a sensor, or a row a pair."""

import logging
import re
from collections.abc import Callable, Iterable
from dataclasses import dataclass, field, replace
from functools import partial
from pathlib import Path

import numpy as np
import polars as pl

from tdoanet.io import positions, speeds
from tdoanet.io.exports import DETECTION_EXPORTS
from tdoanet.io.folders import read_each
from tdoanet.io.frames import Frame
from tdoanet.io.logs import TimeAxis
from tdoanet.io.names import NameFinder, channel_names, listed, match_channels, match_names
from tdoanet.io.sensors import (
    NAME_HEADINGS,
    ROWS_AT_ONCE,
    Sensors,
    factorize,
    first_of_each,
    read_sensors,
    require_one_position,
)
from tdoanet.io.slots import lay_out, place, require_size, spread
from tdoanet.io.tables import Column, FilePath, JoinedTable, Table, as_paths, read_table
from tdoanet.io.times import PART_ROLES, TimeForm, counter_form, is_dated, to_seconds, to_ticks
from tdoanet.io.units import ANGLES, SECONDS, parse_heading
from tdoanet.model.clocks import Clocks

log = logging.getLogger(__name__)

_EVENTS = ("event", "shot", "call", "click", "ping", "pulse", "message", "detection", "emission")
_LOGGED = ("ticks", "dateandtime", "dateandtimeutc", "detectiontime", "epo")  # by counters and tag receivers
ROLES = {
    "event": [kind + suffix for kind in _EVENTS for suffix in ("", "id", "name", "number", "no")] + ["id"],
    "sensor": [*NAME_HEADINGS, "channel", "name"],
    "time": ["arrivaltime", "arrival", "toa", "timeofarrival", "time", "timestamp", "datetime", "t", *_LOGGED],
    "tag": ["tag", "tagid", "transmitter", "transmitterid", "fish", "animal", "track"],
    "start": ["start"],
    "end": ["end"],
    "corrected": ["clockcorrected"],
    "first": ["first", "sensor1", "sensora", "sensori"],
    "second": ["second", "sensor2", "sensorb", "sensorj"],
    "delay": ["delay", "tdoa", "timedelay", "timedifference"],
    "std": ["std", "timestd", "delaystd", "sigma"],
    "valid": ["valid"],
    "round_trip": ["roundtrip", "roundtriptime", "twowaytraveltime", "twtt", "rtt"],
    "bearing": ["bearing"],
    "elevation_angle": ["elevationangle"],
    "bearing_std": ["bearingstd"],
    **positions.ROLES,
    **speeds.ROLES,
    **PART_ROLES,
}
# From each detection's tag, sensor and seconds to its ping's number from 0, or -1 for one to drop.
Group = Callable[[np.ndarray, np.ndarray, np.ndarray, Sensors], np.ndarray]
# The units of what a row may hold besides its time.
READINGS = {"round_trip": SECONDS, **dict.fromkeys(("bearing", "elevation_angle", "bearing_std"), ANGLES)}
TRUTHS = {"true": True, "1": True, "yes": True, "false": False, "0": False, "no": False}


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
    # (events,), the exact ticks of the table's clock from which times count; for pairs, their time, if they have one
    origins: pl.Series | None = None
    form: TimeForm = field(default_factory=TimeForm)  # how the table writes a time
    clock_std: np.ndarray | None = None  # (events, slots), seconds, the error left by the sensor table's clocks
    tags: pl.Series | None = None  # (events,), where the table has a tag column
    single_pairs: bool = False  # whether each event is one pair, measured at a time of its own
    readings: dict[str, np.ndarray] = field(default_factory=dict)  # like times: the table's columns among READINGS
    # Where each row is measured at a time of its own: (rows,), its event. The arrays above then have a row for each.
    series: np.ndarray | None = None

    @property
    def axis(self) -> TimeAxis:
        """Of `origin_seconds`."""
        if self.origins is None or not self.origins.count():
            return TimeAxis("the table of measurements", None, False)
        return TimeAxis("the table of measurements", 0.0, is_dated(self.origins), self.form.east)

    @property
    def origin_seconds(self) -> np.ndarray | None:
        """``origins`` as float64 seconds, which for dates since 1970 are good to 0.2 µs."""
        return None if self.origins is None else to_seconds(self.origins)

    def on_clock(self, seconds: np.ndarray) -> pl.Series:
        """A time for each event, counted as ``times`` are, written on the table's clock and in its form."""
        if self.origins is None or self.times is None:  # delays tell nothing of when
            return pl.repeat(None, len(self.events), dtype=pl.Float64, eager=True).alias("time")
        return self.form.write(self.origins, seconds)


def read_arrivals(
    path: FilePath | Iterable[FilePath],
    sensors: Sensors | FilePath | None = None,
    *,
    crs: str | None = None,
    speed: bool = True,
    tick_rate: float | None = None,
    tick_bits: int | None = None,
    require_positions: bool = True,
    group: Group | None = None,
    timed: bool = False,
) -> Arrivals:
    """Read a table of arrival times or delays. ``sensors`` may be left out if the rows hold positions.

    Several tables, or a folder of them, are read as one. Each may be one sensor's, and be named after it.

    Times keep every digit: each event's are subtracted exactly before they become floats, and are corrected by the
    clocks of a calibrated sensor table. With ``tick_rate`` in hertz they are a hardware counter's, which wraps at
    ``tick_bits`` bits. With ``speed=False``, columns of speed and temperature are not read. With
    ``require_positions=False``, sensors that no table places are at NaN. ``group`` makes events of the rows of a
    detection table, ``time,receiver,tag``. With ``timed``, pairs that have a time and no event are an event each.
    """
    counter = counter_form(tick_rate, tick_bits)
    if sensors is not None and not isinstance(sensors, Sensors):
        sensors = read_sensors(sensors, crs=crs)
    table = _read_all(as_paths(path), sensors)
    path = table.path
    is_pairs = "delay" in table and "first" in table and "second" in table
    has_places = positions.has_positions(table) and not is_pairs
    is_trips, is_bearings = (table.has_values(role) and not is_pairs for role in ("round_trip", "bearing"))
    is_long = ("time" in table or is_trips or is_bearings) and not is_pairs
    is_long &= "sensor" in table or (has_places and sensors is None)
    if sensors is None and not (is_long and has_places):
        if not require_positions:
            sensors = _unplaced(table, ["first", "second"] if is_pairs else ["sensor"] if is_long else [])
        elif is_long or is_pairs:
            raise ValueError(f"{path} holds no sensor positions. Give a sensor table with --sensors.")
    columns = {} if is_long or is_pairs or sensors is None else _sensor_columns(table, sensors)
    if not (is_long or is_pairs or len(columns) > 1):
        raise table.lacks(
            "no arrivals. Head its columns event,sensor,time or event,first,second,delay or event,sensor,bearing, "
            "or name them as the sensor table (--sensors) names the sensors"
        )
    table.require_rows()
    # An id that differs in each row names the row or its sensor, and not an event.
    has_events = "event" in table and not (is_long and ("sensor" not in table or "tag" in table) and _is_row_id(table))
    single_pairs = timed and is_pairs and "time" in table and not has_events
    if is_long and "tag" in table and "sensor" in table and "time" in table and not (has_events or is_trips):
        if group is None:
            raise ValueError(f"{path} holds detections. Read it with read_detections.")
        sensors = sensors or _first_places(table, crs)
        event = _pings(table, sensors, counter, group)
        events = _numbered(event.max() + 1)
    elif has_events:
        events, event = factorize(table.text("event"))
    elif columns or single_pairs:
        events, event = _numbered(len(table)), np.arange(len(table))
    else:
        events, event = pl.Series(["1"]), np.zeros(len(table), np.int64)

    event_speeds, series = _event_speeds(table, events, event, sensors) if speed else None, None
    tags = table.text("tag", required=False).gather(first_of_each(event, len(events))) if "tag" in table else None
    if is_trips or (is_pairs and has_events and sensors and _is_series(table, event, sensors)):
        if sensors is None:
            raise ValueError(f"{path} holds round trips. Give the sensor's path in a table of its own, with --sensors.")
        series, names_read, events, event = event, events, _numbered(len(table)), np.arange(len(table))
    if sensors is None or is_long:
        arrivals = _from_rows(table, events, event, sensors, counter, crs)
    elif is_pairs:
        arrivals = _from_pairs(table, events, event, sensors, counter)
        if single_pairs:
            _require_order(table)
    else:
        arrivals = _from_columns(table, events, sensors, counter, columns)
    if sensors is not None and sensors.clocks is not None:
        # `tdoanet delays` marks what it measured on recordings that the same clocks had already corrected.
        arrivals = _correct(arrivals, sensors.clocks, sensors.path, is_pairs and "corrected" in table)
    if is_bearings and not (arrivals.frame.is_map or (sensors and "heading" in sensors.table)):
        raise ValueError(
            f"{path} has bearings, and x and y do not say which way is north. If y points north, head the sensors' "
            "columns easting and northing; or give their latitude and longitude."
        )
    events = events if series is None else names_read
    return replace(arrivals, events=events, speed=event_speeds, tags=tags, single_pairs=single_pairs, series=series)


def _read_all(paths: list[Path], sensors: Sensors | None) -> Table:
    is_one = len(paths) == 1 and not paths[0].is_dir()
    # Sensors' names may be the headings, and then they are what marks the heading row.
    roles = ROLES | {"names": [parse_heading(name).name for name in sensors.names] if sensors and is_one else []}
    find = NameFinder(sensors.names if sensors else [])

    def read(path: Path) -> Table:
        table = read_table(path, roles, exports=DETECTION_EXPORTS)
        if len(columns := table.matches("sensor")) > 1 and len({table.headings[one].name for one in columns}) > 1:
            table.assign("sensor", [max(columns, key=partial(_naming, table, sensors))])
        if not is_one:
            table.index("time"), table.index("event" if "event" in table else "tag")
            if "sensor" not in table and (owner := find([path.stem, path.parent.name])) is not None and sensors:
                table.put("sensor", sensors.names[owner])
            table.index("sensor")
        return table

    if is_one:
        return read(paths[0])
    tables = read_each(paths, read, sensors)
    return JoinedTable(
        paths[0] if len(paths) == 1 else paths[0].parent, [one for one in tables if len(one)] or tables, roles
    )


def _naming(table: Table, sensors: Sensors | None, column: int) -> tuple[bool, bool]:
    """Whether all of a column's cells are names in the sensor table, and whether none is empty."""
    names = table.text(column, required=False).unique()
    is_filled = not names.has_nulls()
    return is_filled and sensors is not None and len(match_names(names.to_list(), sensors.names)) == len(
        names
    ), is_filled


def _is_series(table: Table, event: np.ndarray, sensors: Sensors) -> bool:
    """Whether an event's pairs were measured at several times, and that matters: sensors move, or a pair repeats."""
    if "time" not in table:
        return False
    columns = {role: table.text(role, required=False) for role in ("first", "second", "time")}
    rows = pl.DataFrame({"event": event, **columns}).drop_nulls()
    same = ["event"] if sensors.paths else ["event", "first", "second"]
    return rows.n_unique([*same, "time"]) > rows.n_unique(same)


def _numbered(count: int) -> pl.Series:
    return pl.int_range(1, count + 1, eager=True).cast(pl.String)


def _require_order(table: Table) -> None:
    """Each pair's times run one way. A step back is a clock that was reset, which would tangle two stretches."""
    series = {role: table.text(role, required=False) for role in ("tag", "first", "second") if role in table}
    steps = pl.DataFrame(series | {"time": to_seconds(table.times("time"))}).select(pl.col("time").diff().over(*series))
    if (steps["time"] > 0).any():
        problem = "is earlier than this pair's time in a row above. Sort the table by time or, if the clock was reset,"
        table.refuse(steps["time"] < 0, "time", f"{problem} split it there")


def _first_places(table: Table, crs: str | None) -> Sensors:
    """The sensors of rows that hold their positions, which must not move."""
    names, codes = factorize(table.text("sensor"))
    first_rows = first_of_each(codes, len(names))
    local, frame = positions.read_positions(table, crs, distinct_rows=first_rows)
    require_one_position(table, "sensor", local, first_rows[codes])
    return Sensors(names.to_list(), local[first_rows], frame, table)


def _pings(table: Table, sensors: Sensors, counter: TimeForm | None, group: Group) -> np.ndarray:
    """Each detection's ping. Rows that belong to none are dropped from the table."""
    seconds = to_seconds(_read_times(table, "time", counter)[0])
    table.keep(np.isfinite(seconds))
    tag, sensor = factorize(table.text("tag"))[1], _sensor_indices(table, ["sensor"], sensors)
    ping = group(tag.astype(np.int64), sensor.astype(np.int64), seconds[np.isfinite(seconds)], sensors)
    table.keep(ping >= 0)
    table.require_rows()
    return ping[ping >= 0]


def _read_times(table: Table, column: Column, counter: TimeForm | None) -> tuple[pl.Series, TimeForm]:
    heading = table.heading(column)
    if counter is None:
        if "ticks" in (heading.name, heading.unit):
            raise ValueError(f"{table.path} counts ticks. Give --tick-rate HZ, and --tick-bits N if the counter wraps.")
        return table.times_and_form(column, required=False)
    if heading.unit not in ("", "ticks"):
        raise ValueError(f"{table.path}: {heading.text!r} has a unit of its own. Leave out --tick-rate.")
    counts = pl.lit(table.exact_numbers(column, required=False))
    ticks = pl.select(counts * counter.unit.numerator // counter.unit.denominator).to_series()
    if counter.period:
        table.refuse(ticks >= pl.Series([counter.period], dtype=pl.Int128), column, "needs more than --tick-bits bits")
    return ticks, counter


def _unplaced(table: Table, roles: list[str]) -> Sensors:
    """The sensors that the columns ``roles`` name or, with none, that head the columns of times."""
    if roles:
        names = factorize(pl.concat([table.text(role) for role in roles]))[0].to_list()
    else:
        names = [one.text for index, one in enumerate(table.headings) if _times_or_none(table, index, None) is not None]
    return Sensors(names, np.full((len(names), 3), np.nan), Frame(), table)


def _is_row_id(table: Table) -> bool:
    return table.heading("event").name == "id" and table.text("event").n_unique() == len(table)


def _from_rows(
    table: Table,
    events: pl.Series,
    event: np.ndarray,
    sensors: Sensors | None,
    counter: TimeForm | None,
    crs: str | None,
) -> Arrivals:
    named_by = "sensor" if "sensor" in table else "event" if "event" in table and _is_row_id(table) else "time"
    roles = [role for role in READINGS if table.has_values(role)]
    ticks, form = (
        _read_times(table, "time", counter) if "time" in table else (to_ticks([np.nan] * len(table)), TimeForm())
    )
    if sensors is not None:
        # A sensor that heard nothing need not be in the sensor table.
        is_kept = (ticks.is_not_null() | table.text("sensor").is_in(sensors.names)).to_numpy()
        if ticks.count() and not is_kept.all() and not roles:
            table, ticks, event = table.subset(is_kept), ticks.filter(is_kept), event[is_kept]
        names, sensor = sensors.names, _sensor_indices(table, ["sensor"], sensors)
    else:
        local, frame = positions.read_positions(table, crs)
        places = pl.DataFrame(local).select(pl.concat_str(pl.all(), separator=" ")) if named_by == "time" else None
        distinct, sensor = factorize(table.text(named_by) if places is None else places.to_series())
        names = distinct.to_list() if places is None else channel_names(len(distinct))
    layout = lay_out(table, event, sensor, len(events), len(names))
    if sensors is None:
        require_one_position(table, named_by, local, layout.earlier)
        # A slot that no sensor fills takes the place of one that does, and so leaves the array's size as it is.
        placed = np.repeat(local[first_of_each(event, len(events)), None], layout.slots.shape[1], 1)
        placed[event, layout.slot] = local
    else:
        placed, frame = place(layout.slots, sensors), sensors.frame
        if positions.has_positions(table) and sensors.path != table.path:
            log.info(f"Positions are taken from {sensors.path}, not from the columns of {table.path}.")

    origins = _event_origins(ticks, event, len(events))
    seconds = np.empty(len(event))
    for part in (slice(first, first + ROWS_AT_ONCE) for first in range(0, len(event), ROWS_AT_ONCE)):
        seconds[part] = form.seconds(ticks[part] - origins.gather(event[part]))
    del ticks, sensor
    _require_one_value(table, named_by, seconds, layout.earlier, "time")
    read = {role: table.numbers(role, READINGS[role], required=False) for role in roles}
    for role, values in read.items():
        _require_one_value(table, named_by, values, layout.earlier, role)
    none = np.full(len(table), np.nan)
    table.refuse(abs(read.get("elevation_angle", none)) > 90, "elevation_angle", "is not an angle from -90 to 90")
    for role in read.keys() & {"round_trip", "bearing_std"}:
        table.refuse(read[role] <= 0, role, "is not above zero. Leave a missing one empty")
    std = _std(table, np.isfinite(read.get("round_trip", seconds)))
    times, std, *rest = (
        spread(each, event, layout.slot, layout.slots.shape) for each in (seconds, std, *read.values())
    )
    frame, placed = _per_event(frame, placed, sensors)
    arrivals = Arrivals(events, names, layout.slots, placed, frame, times, None, None, std, None, origins, form)
    return replace(arrivals, readings=dict(zip(read, rest, strict=True)))  # type: ignore[arg-type]


def _per_event(frame: Frame, placed: np.ndarray, sensors: Sensors | None) -> tuple[Frame, np.ndarray]:
    """Paths and nodes keep to the table's one frame."""
    return (frame, placed) if sensors and (sensors.paths or sensors.nodes) else frame.per_event(placed)


def _from_columns(
    table: Table, events: pl.Series, sensors: Sensors, counter: TimeForm | None, columns: dict[int, int]
) -> Arrivals:
    if len(events) < len(table):
        table.refuse(~table.text("event").is_first_distinct(), "event", "has an earlier row too. Give each event one")
    # A column of times that the sensor table does not name is a sensor missing from it, and not a remark.
    unnamed = (index for index in table.unread() if index not in columns.values())
    others = {index: ticks for index in unnamed if (ticks := _times_or_none(table, index, counter)) is not None}
    own, forms = zip(*(_read_times(table, index, counter) for index in columns.values()), strict=True)
    form = next((form for form in forms if form.kind != "number"), forms[0])  # an empty column tells nothing
    origins = pl.select(pl.coalesce(map(pl.lit, own))).to_series()
    seconds = form.seconds(pl.concat([ticks - origins for ticks in (*own, *others.values())]))
    times, other_times = np.split(seconds.reshape(-1, len(events)).T, [len(columns)], 1)
    reach = np.fmax.reduce(np.abs(times), 1)
    for index, values in zip(others, other_times.T, strict=True):
        if 2 * (np.abs(values) <= 3 * reach).sum() > np.isfinite(values).sum():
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
    return Arrivals(events, sensors.names, slots, placed, sensors.frame, times, None, None, std, None, origins, form)


def _from_pairs(
    table: Table,
    events: pl.Series,
    event: np.ndarray,
    sensors: Sensors,
    counter: TimeForm | None,
) -> Arrivals:
    sensor = _sensor_indices(table, ["first", "second"], sensors)
    layout = lay_out(table, np.tile(event, 2), sensor, len(events), len(sensors.names))
    first, second = layout.slot.reshape(2, -1)
    table.refuse(first == second, "second", "is the first sensor too")
    width = layout.slots.shape[1]
    codes, pair = np.unique(first * np.int64(width) + second, return_inverse=True)
    require_size(table, len(events), len(codes))

    if counter is None:
        seconds = table.numbers("delay", SECONDS, required=False)
    else:
        seconds = counter.seconds(_read_times(table, "delay", counter)[0])
    if "valid" in table:
        valid = table.text("valid").str.to_lowercase().replace_strict(TRUTHS, default=None)
        table.refuse(valid.is_null(), "valid", "is neither true nor false")
        seconds = np.where(valid.to_numpy(), seconds, np.nan)
    cell = event * len(codes) + pair
    _require_one_value(table, "second", seconds, first_of_each(cell, len(events) * len(codes))[cell], "delay")
    std = _std(table, np.isfinite(seconds))
    delays, std = (spread(values, event, pair, (len(events), len(codes))) for values in (seconds, std))
    frame, placed = _per_event(sensors.frame, place(layout.slots, sensors), sensors)
    pairs = np.stack(np.divmod(codes, width), -1)
    origins, form = None, TimeForm()
    if timed_by := next((role for role in ("time", "start") if role in table), None):
        ticks, form = table.times_and_form(timed_by, required=False)
        if timed_by == "start" and "end" in table:
            ticks = pl.select((pl.lit(ticks) + pl.lit(table.times("end", required=False))) // 2).to_series()
        origins = _event_origins(ticks, event, len(events))
    return Arrivals(events, sensors.names, layout.slots, placed, frame, None, delays, pairs, std, None, origins, form)


def _correct(arrivals: Arrivals, clocks: Clocks, source: Path, is_done: bool) -> Arrivals:
    """Take each clock's offset off its times. What a clock heard while it was tied to no other is left out."""
    origins = arrivals.origins
    if origins is not None and origins.count() and is_dated(origins) == clocks.dated:
        when = np.nan_to_num(to_seconds(origins))[:, None]
    elif clocks.steady or is_done:
        when = np.full((len(arrivals.events), 1), max(knots.time.mean() for knots in clocks.knots))
    else:
        raise ValueError(
            f"The clocks of {source} drift, and the arrival table does not tell when on them its events were. "
            f"Give it a time column of {'dates' if clocks.dated else 'seconds'}, like the sensor table's."
        )
    sensor, times = arrivals.slots.clip(0), arrivals.times
    readings = when if times is None else when + np.nan_to_num(times)
    offsets = clocks.offset(sensor, when) if times is None else clocks.offset_at_reading(sensor, readings)
    std = clocks.std(sensor, when if times is None else readings - offsets)
    offsets = np.where(np.isinf(std), np.nan, 0 if is_done else offsets)
    if untied := [arrivals.names[index] for index in np.unique(arrivals.slots[np.isinf(std)]) if index >= 0]:
        log.warning(f"Left out wherever {source} does not tie their clocks to the others: {listed(untied)}.")
    arrivals = replace(arrivals, clock_std=np.where(np.isinf(std), 0, std))
    if times is None or origins is None:
        return replace(arrivals, delays=arrivals.delays + np.diff(offsets[:, arrivals.pairs])[..., 0])
    times = times - offsets
    first = np.nan_to_num(np.take_along_axis(times, np.isfinite(times).argmax(1)[:, None], 1))
    times = arrivals.form.seconds(to_ticks((times - first).ravel())).reshape(times.shape)  # counters wrap afresh
    return replace(arrivals, times=times, origins=origins + to_ticks(first[:, 0]))


def _sensor_columns(table: Table, sensors: Sensors) -> dict[int, int]:
    """The column of each sensor that has one, under a heading like ``A``, ``A (ms)``, ``time_A`` or ``tA``."""
    columns: dict[int, int] = {}
    known = {name for role, names in ROLES.items() if role not in ("first", "second") for name in names}
    exact = {name: sensor for sensor, name in enumerate(sensors.names)}
    plain = {_letters(name): sensor for name, sensor in exact.items()}
    words = ("", "ch", *ROLES["time"], *ROLES["sensor"])

    def named(text: str) -> int | None:
        parts = (part for word in words for part in (text.removeprefix(word), text.removesuffix(word)))
        return None if text in known else next((plain[part] for part in parts if part in plain), None)

    for index, heading in enumerate(table.headings):
        text = heading.text.removeprefix("'")
        sensor = exact.get(text, named(_letters(text)) if not text.endswith((")", "]")) else None)
        if sensor is not None:  # the end of a heading such as Ridge_S or time_C is no unit
            table.headings[index] = heading._replace(unit="") if parse_heading(text).unit else heading
        elif (sensor := named(heading.name)) is None:
            continue
        if sensor in columns:
            raise ValueError(
                f"{table.path}: {table.headings[columns[sensor]].text!r} and {heading.text!r} are both columns of the "
                f"sensor {sensors.names[sensor]!r}. Remove one."
            )
        columns[sensor] = index
    return columns


def _letters(text: str) -> str:
    return re.sub(r"[\W_]", "", text.casefold())


def _times_or_none(table: Table, index: int, counter: TimeForm | None) -> pl.Series | None:
    roles = ROLES.keys() - (() if positions.has_positions(table) else positions.ROLES)
    if any(table.headings[index].name in ROLES[role] for role in roles) or not table.headings[index].text:
        return None
    try:
        return _read_times(table, index, counter)[0]
    except ValueError:
        return None


def _sensor_indices(table: Table, roles: list[str], sensors: Sensors) -> np.ndarray:
    """The row of the sensor table for every cell of the columns ``roles``, one column after the other."""
    distinct, codes = factorize(pl.concat([table.text(role) for role in roles]))
    used = distinct.to_list()
    rows = match_names(used, sensors.names)
    # `tdoanet delays` without a sensor table names channels by their numbers.
    if len(roles) == 2 and not set(used) <= set(sensors.names) and set(used) == set(channel_names(len(used))):
        channels = match_channels(len(used), sensors.names) or []
        rows = {str(channel + 1): row for row, channel in enumerate(channels)} or rows
    if renamed := {name: sensors.names[row] for name, row in rows.items() if name != sensors.names[row]}:
        log.info(f"Matched {listed([f'{name} to {own}' for name, own in renamed.items()])}.")
        for role in roles:
            table.rewrite(role, table.text(role).replace(renamed))
    indices = np.array([rows.get(name, -1) for name in used], np.int32)[codes]
    for role, part in zip(roles, np.split(indices, len(roles)), strict=True):
        table.refuse(part < 0, role, f"is not in {sensors.path}, which names {listed(sensors.names)}")
    return indices


def _event_origins(ticks: pl.Series, event: np.ndarray, events: int) -> pl.Series:
    """The first time listed for each event."""
    first_rows = first_of_each(np.where(ticks.is_null().to_numpy(), events, event), events + 1)[:-1]
    return ticks.gather(first_rows % len(event))  # an event with none gets any


def _std(table: Table, is_measured: np.ndarray) -> np.ndarray | None:
    if not table.has_values("std"):
        return None
    std = np.full(len(table), np.nan)
    std[is_measured] = table.subset(is_measured).numbers("std", SECONDS)
    table.refuse(std <= 0, "std", "is not a positive number of seconds")
    return std


def _event_speeds(table: Table, events: pl.Series, event: np.ndarray, sensors: Sensors | None) -> np.ndarray | None:
    values = speeds.read_speeds(table, sensors.salinity if sensors else None)
    if values is None:
        shared = sensors.speed if sensors else None
        return None if shared is None else np.full(len(events), shared)
    known = np.isfinite(values)
    counts = np.bincount(event, known)
    role = "speed" if "speed" in table else "temperature"
    table.refuse(counts[event] == 0, role, "its event needs one. Fill it in, or give --speed or --temperature")
    return np.bincount(event, np.where(known, values, 0)) / counts


def _require_one_value(table: Table, column: Column, values: np.ndarray, earlier: np.ndarray, what: str) -> None:
    again = np.flatnonzero(earlier != np.arange(len(earlier), dtype=np.int32))
    differs = ~np.isclose(values[again], values[earlier[again]], rtol=0, atol=0, equal_nan=True)
    if differs.any():
        row = int(again[differs.argmax()])
        remedy = "Keep one of them" if "event" in table else "Tell the events apart in a column headed event"
        raise table.error(
            row, column, f"has another {what} for this event on line {table.line(earlier[row])}. {remedy}"
        )
