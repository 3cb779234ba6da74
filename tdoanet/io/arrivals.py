"""Arrival tables: a row an arrival, a column a sensor, or a row a pair."""

import logging
import re
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import NamedTuple

import numpy as np
import polars as pl

from tdoanet.io import positions, speeds
from tdoanet.io.frames import Frame
from tdoanet.io.names import channel_names, find_name, listed, match_channels
from tdoanet.io.sensors import NAME_HEADINGS, Sensors, factorize, first_of_each, read_sensors, require_one_position
from tdoanet.io.tables import Column, FilePath, Table, read_table
from tdoanet.io.times import TimeForm, counter_form, is_dated, to_seconds, to_ticks
from tdoanet.io.units import SECONDS, parse_heading
from tdoanet.model.clocks import Clocks

log = logging.getLogger(__name__)

_EVENTS = ("event", "shot", "call", "click", "ping", "pulse", "message", "detection", "emission")
ROLES = {
    "event": [kind + suffix for kind in _EVENTS for suffix in ("", "id", "name", "number", "no")] + ["id"],
    "sensor": [*NAME_HEADINGS, "channel", "name"],
    "time": ["arrivaltime", "arrival", "toa", "timeofarrival", "time", "timestamp", "datetime", "t", "ticks"],
    "start": ["start"],
    "corrected": ["clockcorrected"],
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
    origins: pl.Series | None = None  # (events,), the exact ticks of the table's clock from which times count
    form: TimeForm = field(default_factory=TimeForm)  # how the table writes a time
    clock_std: np.ndarray | None = None  # (events, slots), seconds, the error left by the sensor table's clocks

    @property
    def origin_seconds(self) -> np.ndarray | None:
        """``origins`` as float64 seconds, which for dates since 1970 are good to 0.2 µs."""
        return None if self.origins is None else to_seconds(self.origins)

    @property
    def dated(self) -> bool:
        """Whether the table's clock counts from 1970."""
        return self.origins is not None and is_dated(self.origins)

    def on_clock(self, seconds: np.ndarray) -> pl.Series:
        """A time for each event, counted as ``times`` are, written on the table's clock and in its form."""
        if self.origins is None:  # delays tell nothing of when
            return pl.repeat(None, len(self.events), dtype=pl.Float64, eager=True).alias("time")
        return self.form.write(self.origins, seconds)


class _Layout(NamedTuple):
    """Where each mention of a sensor in an event goes."""

    slot: np.ndarray  # (mentions,)
    earlier: np.ndarray  # (mentions,): the first mention of the same sensor in the same event
    slots: np.ndarray  # as in Arrivals


def read_arrivals(
    path: FilePath,
    sensors: Sensors | FilePath | None = None,
    *,
    crs: str | None = None,
    speed: bool = True,
    tick_rate: float | None = None,
    tick_bits: int | None = None,
    require_positions: bool = True,
) -> Arrivals:
    """Read a table of arrival times or delays. ``sensors`` may be left out if the rows hold positions.

    Times keep every digit: each event's are subtracted exactly before they become floats, and are corrected by the
    clocks of a calibrated sensor table. With ``tick_rate`` in hertz they are a hardware counter's, which wraps at
    ``tick_bits`` bits. With ``speed=False``, columns of speed and temperature are not read. With
    ``require_positions=False``, sensors that no table places are at NaN.
    """
    counter = counter_form(tick_rate, tick_bits)
    if sensors is not None and not isinstance(sensors, Sensors):
        sensors = read_sensors(sensors, crs=crs)
    # Sensors' names may be the headings, and then they are what marks the heading row.
    names = [parse_heading(name).name for name in sensors.names] if sensors else []
    table = read_table(path, ROLES | {"names": names})
    is_pairs = "delay" in table and "first" in table and "second" in table
    has_places = positions.has_positions(table) and not is_pairs
    is_long = "time" in table and not is_pairs and ("sensor" in table or (has_places and sensors is None))
    if sensors is None and not (is_long and has_places):
        if not require_positions:
            sensors = _unplaced(table, ["first", "second"] if is_pairs else ["sensor"] if is_long else [])
        elif is_long or is_pairs:
            raise ValueError(f"{path} holds no sensor positions. Give a sensor table with --sensors.")
    columns = {} if is_long or is_pairs or sensors is None else _sensor_columns(table, sensors)
    if not (is_long or is_pairs or len(columns) > 1):
        raise table.lacks(
            "no arrivals. Head its columns event,sensor,time or event,first,second,delay, "
            "or name them as the sensor table (--sensors) names the sensors"
        )
    table.require_rows()
    # Where rows with places have no other name, an id that differs in each names the sensor.
    if "event" in table and not (is_long and "sensor" not in table and _is_row_id(table)):
        events, event = factorize(table.text("event"))
    elif columns:
        events, event = pl.Series(channel_names(len(table))), np.arange(len(table))
    else:
        events, event = pl.Series(["1"]), np.zeros(len(table), np.int64)

    event_speeds = _event_speeds(table, events, event, sensors) if speed else None
    if sensors is None or is_long:
        arrivals = _from_rows(table, events, event, sensors, counter, crs)
    elif is_pairs:
        arrivals = _from_pairs(table, events, event, sensors, counter)
    else:
        arrivals = _from_columns(table, events, event, sensors, counter, columns)
    if sensors is not None and sensors.clocks is not None:
        origins = arrivals.origins
        timed_by = next((role for role in ("time", "start") if role in table), None)
        if is_pairs and timed_by and not sensors.clocks.steady:
            origins = _event_origins(table.times(timed_by), event, len(events))
        # `tdoanet delays` marks what it measured on recordings that the same clocks had already corrected.
        arrivals = _correct(arrivals, sensors.clocks, sensors.path, origins, is_pairs and "corrected" in table)
    return replace(arrivals, speed=event_speeds)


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
    if sensors is not None:
        names, sensor = sensors.names, _sensor_indices(table, ["sensor"], sensors)
    else:
        local, frame = positions.read_positions(table, crs)
        places = pl.DataFrame(local).select(pl.concat_str(pl.all(), separator=" ")) if named_by == "time" else None
        distinct, sensor = factorize(table.text(named_by) if places is None else places.to_series())
        names = distinct.to_list() if places is None else channel_names(len(distinct))
    layout = _lay_out(table, event, sensor, len(events), len(names))
    if sensors is None:
        require_one_position(table, named_by, local, layout.earlier)
        # A slot that no sensor fills takes the place of one that does, and so leaves the array's size as it is.
        placed = np.repeat(local[first_of_each(event, len(events)), None], layout.slots.shape[1], 1)
        placed[event, layout.slot] = local
    else:
        placed, frame = _place(layout.slots, sensors), sensors.frame
        if positions.has_positions(table):
            log.info(f"Positions are taken from {sensors.path}, not from the columns of {table.path}.")

    ticks, form = _read_times(table, "time", counter)
    origins = _event_origins(ticks, event, len(events))
    seconds = form.seconds(ticks - origins.gather(event))
    _require_one_value(table, named_by, seconds, layout.earlier, "time")
    std = _std(table, np.isfinite(seconds))
    times, std = (_spread(values, event, layout.slot, layout.slots.shape) for values in (seconds, std))
    frame, placed = frame.per_event(placed)
    return Arrivals(events, names, layout.slots, placed, frame, times, None, None, std, None, origins, form)


def _from_columns(
    table: Table,
    events: pl.Series,
    event: np.ndarray,
    sensors: Sensors,
    counter: TimeForm | None,
    columns: dict[int, int],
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
    return Arrivals(events, sensors.names, slots, placed, sensors.frame, times, None, None, std, None, origins, form)


def _from_pairs(
    table: Table,
    events: pl.Series,
    event: np.ndarray,
    sensors: Sensors,
    counter: TimeForm | None,
) -> Arrivals:
    sensor = _sensor_indices(table, ["first", "second"], sensors)
    layout = _lay_out(table, np.tile(event, 2), sensor, len(events), len(sensors.names))
    first, second = layout.slot.reshape(2, -1)
    table.refuse(first == second, "second", "is the first sensor too")
    width = layout.slots.shape[1]
    codes, pair = np.unique(first * width + second, return_inverse=True)
    _require_size(table, len(events), len(codes))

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
    delays, std = (_spread(values, event, pair, (len(events), len(codes))) for values in (seconds, std))
    frame, placed = sensors.frame.per_event(_place(layout.slots, sensors))
    pairs = np.stack(np.divmod(codes, width), -1)
    return Arrivals(events, sensors.names, layout.slots, placed, frame, None, delays, pairs, std, None)


def _correct(arrivals: Arrivals, clocks: Clocks, source: Path, origins: pl.Series | None, is_done: bool) -> Arrivals:
    """Take each clock's offset off its times. What a clock heard while it was tied to no other is left out."""
    if origins is not None and is_dated(origins) == clocks.dated:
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


def _event_origins(ticks: pl.Series, event: np.ndarray, events: int) -> pl.Series:
    """The first time listed for each event."""
    known = np.flatnonzero(ticks.is_not_null().to_numpy())
    return ticks.gather(np.append(known, 0)[first_of_each(event[known], events)])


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
