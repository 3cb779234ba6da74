"""Sensor tables."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from pathlib import Path

import numpy as np
import polars as pl

from tdoanet.atomic import reading
from tdoanet.io import nodes, places, positions, speeds
from tdoanet.io.delimited import Grid
from tdoanet.io.frames import Frame
from tdoanet.io.logs import Logged
from tdoanet.io.names import channel_names
from tdoanet.io.nodes import Nodes
from tdoanet.io.tables import FilePath, Table, read_table
from tdoanet.io.times import PART_ROLES, TIME_HEADINGS, TimeForm, from_serial_days, is_dated, to_seconds, to_ticks
from tdoanet.io.units import METRES, METRES_A_SECOND, SECONDS
from tdoanet.model import Paths
from tdoanet.model.clocks import Clocks
from tdoanet.model.nodes import FREE_CLOCK, turned

_KINDS = ("sensor", "station", "receiver", "recorder", "microphone", "mic", "hydrophone", "aru", "anchor", "node")
NAME_HEADINGS = [kind + suffix for kind in _KINDS for suffix in ("", "name", "id")] + ["serial", "device", "deviceid"]
ROLES = {
    "sensor": [
        *(name for name in NAME_HEADINGS if name not in nodes.ROLES["node"]),
        "name",
        "id",
        "label",
        "site",
        "point",
    ],
    "file": ["file", "filename", "recording", "audiofile", "filepath", "path"],
    "channel": ["channel", "chan", "ch"],
    "start": ["start", "starttime", "recordingstart", "starttimestamp", "startutc", "startdatetime"],
    "position_std": ["positionstd"],
    "survey_std": ["surveystd"],
    "speed_std": ["speedstd"],
    "sensitivity": ["sensitivity"],
    "time": TIME_HEADINGS,
    "clock_time": ["clocktime"],
    "clock_offset": ["clockoffset"],
    "clock_std": ["clockstd"],
    **positions.ROLES,
    **speeds.ROLES,
    **nodes.ROLES,
    **PART_ROLES,
}
FASTEST_DRIFT = 1e-3  # seconds a second, of any sound card or logger
MINUTE = 60
MAX_SENSORS = 100_000
ROWS_AT_ONCE = 2**18  # of a long table, to bound the memory of intermediate results


@dataclass(frozen=True)
class Sensors:
    """Named sensors. ``positions`` ``(sensors, dims)`` are in metres; ``frame`` leads back to the table's own.

    A calibrated table also gives ``position_std`` ``(sensors,)`` in metres, ``speed_std`` in metres a second, and
    ``clocks``, by which `read_arrivals` and `read_recordings` correct what they read. A sensor that moves has
    the first place of its path among the ``positions``.
    """

    names: list[str]
    positions: np.ndarray
    frame: Frame
    table: Table = field(repr=False)  # a row a sensor, for the columns that only some callers need
    position_std: np.ndarray | None = None
    speed_std: float | None = None
    clocks: Clocks | None = None
    has_local_times: bool = False  # whether the clocks' dates state no time zone
    survey_std: float | None = None  # metres, the error that all the positions share
    nodes: Nodes | None = None
    paths: Logged[Paths] | None = None
    salinity: float | None = None  # parts a thousand; None in air, and NaN in water of which it is not known

    @property
    def path(self) -> Path:
        return self.table.path

    @property
    def speed(self) -> float | None:
        """Metres a second: the mean of the table's speed or temperature column, if it has one."""
        values = speeds.read_speeds(self.table, self.salinity)
        return None if values is None else float(np.nanmean(values))

    def sensitivity(self, rows: Sequence[int]) -> np.ndarray:
        """For these sensors, the sound pressure level of full scale in decibels, or 0 if the table gives none."""
        if not self.table.has_values("sensitivity"):
            return np.zeros(len(rows))
        table = self.table.subset(np.isin(np.arange(len(self.names)), rows))
        problem = "is no sound pressure level at full scale. Give one like 120, and not the microphone's dB re 1 V/Pa"
        table.refuse(table.numbers("sensitivity") <= 0, "sensitivity", problem)
        return self.table.numbers("sensitivity", required=False)[list(rows)]


def read_sensors(path: FilePath, *, crs: str | None = None) -> Sensors:
    """Read a table of sensors' names and positions: ``x,y,z``, ``easting,northing,elevation`` or ``lat,lon,alt``.

    Heights may be left out. Without a column of names the sensors are 1, 2, ... ``crs`` names the map projection of
    eastings and northings, as in ``"EPSG:32612"``. Waypoints, a GIS layer and an array's XML are read too.
    """
    if Path(path).suffix.lower() not in places.XML_SUFFIXES | places.GIS_SUFFIXES:
        return _sensors_of(read_table(path, ROLES), crs)
    columns, own = places.read_places(reading(Path(path)))
    return _sensors_of(Table(Path(path), Grid.of(columns, "point"), ROLES), own or crs)


def sensors_at(path: Path, names: Sequence[str], points: Sequence[Sequence[float]]) -> Sensors:
    """Sensors at longitudes, latitudes and perhaps heights."""
    columns = pl.DataFrame({"name": names} | places.place_columns(points))
    return _sensors_of(Table(path, Grid.of(columns, "point"), ROLES), None)


def _sensors_of(table: Table, crs: str | None) -> Sensors:
    if positions.has_positions(table):
        table.require_rows()
    column = _name_column(table, nodes.mark_offsets(table))
    names = _unnamed(table) if column is None else _spelt_alike(table, table.text(column))
    distinct, codes = factorize(names)
    if len(distinct) > MAX_SENSORS:
        raise ValueError(f"{table.path} has {len(distinct):,} sensors; a table may have {MAX_SENSORS:,}.")
    whole = table.subset(np.ones(len(table), bool))
    # The further rows of a sensor's clock may repeat its position or leave it out.
    is_placed = (names.is_first_distinct() | positions.is_placed(table)).to_numpy()
    table.keep(is_placed)
    sensor = codes[is_placed]
    first_rows = first_of_each(sensor, len(distinct))
    local, frame = positions.read_positions(table, crs, distinct_rows=first_rows)
    is_moved = (local != local[first_rows[sensor]]).any(-1)
    if table.has_values("heading") and any(role in table for role in nodes.OFFSETS):
        heading = table.optional_numbers("heading")
        is_moved |= abs(heading - heading[first_rows[sensor]]) > 0
    if "time" not in table and "clock_time" not in table:
        require_one_position(table, column or 0, local, first_rows[sensor])
    moves = (np.bincount(sensor, is_moved) > 0)[sensor]
    times, dated, form = _times(table, moves)
    grouped = nodes.read_nodes(table, local, sensor, times if moves.any() else None)
    if grouped is not None and grouped.offsets is not None:
        if local.shape[1] == 2 and grouped.offsets[:, 2].any():
            local = np.column_stack([local, frame.level(local, 0.0)])
        arms = frame.from_upright(local, turned(grouped.offsets, np.nan_to_num(grouped.heading)))
        local = local + arms[:, : local.shape[1]]
    paths = None
    if moves.any():
        rows = np.flatnonzero(moves)
        instant = np.unique(
            np.column_stack([sensor[rows], times[rows]]), axis=0, return_index=True, return_inverse=True
        )
        require_one_position(table.subset(moves), column or 0, local[rows], instant[1][instant[2]])
        log = Paths.of(sensor=sensor[rows], time=times[rows], position=local[rows], count=len(distinct), dated=dated)
        paths, first_rows = Logged(log, table.path, form), _earliest(sensor, times)
    grouped = grouped and grouped.take(first_rows)
    clocks, is_local = _clocks(whole, codes, grouped, np.isin(codes, sensor[moves]))
    table.keep(names.filter(is_placed).is_first_distinct())
    position_std, speed_std = _std(table, "position_std", METRES), _std(table, "speed_std", METRES_A_SECOND)
    if position_std is not None:
        position_std = np.where(np.isnan(position_std), np.nanmax(position_std), position_std)
    shared = _std(table, "survey_std", METRES)
    speed_error, survey_std = (None if std is None else float(np.nanmean(std)) for std in (speed_std, shared))
    facts = position_std, speed_error, clocks, is_local, survey_std, grouped, paths, speeds.read_salinity(table)
    return Sensors(distinct.to_list(), local[first_rows], frame, table, *facts)


def _spelt_alike(table: Table, names: pl.Series) -> pl.Series:
    """A row that repeats a name in another case is that sensor's, unless it has another position."""
    if names.n_unique() == names.str.to_lowercase().n_unique():
        return names
    place = pl.concat_str(positions.place_cells(table) or pl.lit(None), separator=" ")
    rows, folded = pl.select(name=names, place=place), pl.col("name").str.to_lowercase()
    rows = rows.with_columns(pl.col("place").forward_fill().over(folded))
    return rows.select(pl.col("name").first().over(folded, "place")).to_series()


def _times(table: Table, rows: np.ndarray) -> tuple[np.ndarray, bool, TimeForm]:
    """Seconds for these ``rows`` and NaN for the others, whether they are dates, and their form."""
    seconds = np.full(len(table), np.nan)
    if not rows.any():
        return seconds, False, TimeForm()
    # Dates hold for any of a deployment's files, and seconds only if the earliest is among them.
    ticks, form = table.subset(rows).times_and_form("clock_time" if table.has_values("clock_time") else "time")
    seconds[rows] = to_seconds(ticks)
    return seconds, is_dated(ticks), form


def _earliest(sensor: np.ndarray, times: np.ndarray) -> np.ndarray:
    order = np.lexsort((times, sensor))
    return order[np.unique(sensor[order], return_index=True)[1]]


def _clocks(table: Table, sensor: np.ndarray, grouped: Nodes | None, moves: np.ndarray) -> tuple[Clocks | None, bool]:
    """The clocks, if the table gives any, and whether their times are dates without a zone."""
    std, count = _std(table, "clock_std", SECONDS), int(sensor.max()) + 1
    offset = table.optional_numbers("clock_offset", SECONDS)
    if std is None and np.isnan(offset).all():
        return None, False
    # Of a path's rows, those are the clock's that have an offset, or else the first.
    rows = ~moves | ~np.isnan(offset)
    rows[first_of_each(sensor, count)[np.bincount(sensor, rows) == 0]] = True
    std = np.nan_to_num(np.zeros(len(rows)) if std is None else std, posinf=np.inf)
    table, sensor, offset, std = table.subset(rows), sensor[rows], offset[rows], std[rows]
    has_several = (np.bincount(sensor) > 1)[sensor]
    if has_several.any():
        table.subset(has_several).text("clock_offset")
    time, dated, form, rounding = _clock_times(table, has_several, sensor, offset)
    if grouped is not None:  # a whole node that is not tied to the others still gives its bearings
        node, size = grouped.ids[sensor], np.bincount(grouped.ids)
        std[(np.bincount(node, np.isfinite(std)) == 0)[node] & (size[node] > 1)] = FREE_CLOCK
    clocks = Clocks.of(sensor=sensor, offset=np.nan_to_num(offset), time=time, std=std, dated=dated)
    if rounding:  # an error in a knot's time is one in its offset, by the drift
        std = np.hypot(std, rounding * np.array([own.drift()[0] for own in clocks.knots])[sensor])
        clocks = Clocks.of(sensor=sensor, offset=np.nan_to_num(offset), time=time, std=std, dated=dated)
    return clocks, form == TimeForm("date")


def _clock_times(
    table: Table, rows: np.ndarray, sensor: np.ndarray, offset: np.ndarray
) -> tuple[np.ndarray, bool, TimeForm, float]:
    """As `_times`, for dates that a spreadsheet may have cut to the minute or saved as days; and their error."""
    time, dated, form = _times(table, rows)
    if not rows.any():
        return time, dated, form, 0.0
    has_both = table.has_values("clock_time") and table.has_values("time")
    # As seconds, days would make the clocks drift as none does.
    span, rise = (np.diff(one[rows])[np.diff(sensor[rows]) == 0] for one in (time, offset))
    is_steep = span.any() and np.median(abs(rise[span != 0] / span[span != 0])) > FASTEST_DRIFT
    if is_steep and (days := from_serial_days(to_ticks(time))) is not None:
        time, dated, form = to_seconds(days), True, TimeForm("date")
    if has_both and dated:  # the seconds beside the dates keep their digits
        starts = time[rows] - (seconds := to_seconds(table.subset(rows).times("time", required=False)))
        if np.ptp(starts) <= MINUTE:
            time[rows] = starts.max() + seconds
            return time, dated, form, 0.0
    cells = table.text("clock_time" if table.has_values("clock_time") else "time", required=False)
    return time, dated, form, MINUTE / 3**0.5 * bool(cells.str.contains(r" \d+:\d\d(?i: [ap]m)?$").any())


def _std(table: Table, role: str, units: dict[str, float]) -> np.ndarray | None:
    """A column of standard deviations, if it holds any. ``inf`` says that nothing is known."""
    if role not in table:
        return None
    std = np.full(len(table), np.inf)
    is_finite = ~table.text(role, required=False).str.contains("(?i)^inf(inity)?$").fill_null(False).to_numpy()
    std[is_finite] = table.subset(is_finite).numbers(role, units, required=False)
    table.refuse(std < 0, role, "is negative")
    return None if np.isnan(std).all() else std


def factorize(text: pl.Series) -> tuple[pl.Series, np.ndarray]:
    """The distinct values in order of appearance, and each row's int32 index among them."""
    distinct = text.unique(maintain_order=True)
    return distinct, text.cast(pl.Enum(distinct)).to_physical().to_numpy().astype(np.int32)


def first_of_each(codes: np.ndarray, count: int) -> np.ndarray:
    """The first row that holds each code below ``count``; ``len(codes)`` for one that none holds."""
    first_rows = np.full(count, len(codes), np.int32)  # a table has too few bytes for more rows
    for first in range(0, len(codes), ROWS_AT_ONCE):
        part = codes[first : first + ROWS_AT_ONCE]
        np.minimum.at(first_rows, part, np.arange(first, first + len(part), dtype=np.int32))
    return first_rows


def require_one_position(table: Table, column: str | int, local: np.ndarray, earlier: np.ndarray) -> None:
    """Refuse a row whose position is not that of the row ``earlier``, which is about the same sensor."""
    moved = (local != local[earlier]).any(-1)
    if moved.any():
        row, remedy = int(moved.argmax()), "Keep one of them or, if it moves, give each a time in the sensor table"
        raise table.error(row, column, f"has another position on line {table.line(earlier[row])}. {remedy}")


def _unnamed(table: Table) -> pl.Series:
    """1, 2 and so on; or within each node, after its name."""
    if not table.has_values("node"):
        return pl.Series(channel_names(len(table)))
    rows = pl.DataFrame({"node": table.text("node")})
    return rows.select(pl.format("{}-{}", "node", pl.int_range(1, pl.len() + 1).over("node"))).to_series()


def _name_column(table: Table, has_offsets: bool) -> str | int | None:
    if "sensor" in table:
        return "sensor"
    if "node" in table and not has_offsets and ("time" in table or table.text("node").is_unique().all()):
        return "node"
    if "channel" in table and table.text("channel").n_unique() == len(table):
        return "channel"
    # Under whatever heading, a first column of different words is the names.
    first = table.text(0, required=False)
    is_known = any(table.headings[0].name in names for names in ROLES.values())
    is_words = first.cast(pl.Float64, strict=False).has_nulls() and first.drop_nulls().n_unique() == len(table)
    return 0 if is_words and not is_known else None
