"""Sensor tables, and the waypoints of handheld receivers and Google Earth."""

import zipfile
from collections.abc import Sequence
from dataclasses import dataclass, field
from pathlib import Path
from xml.etree import ElementTree

import numpy as np
import polars as pl

from tdoanet.atomic import reading
from tdoanet.io import positions, speeds
from tdoanet.io.delimited import Grid
from tdoanet.io.frames import Frame
from tdoanet.io.names import channel_names
from tdoanet.io.tables import FilePath, Table, read_table
from tdoanet.io.times import TimeForm, is_dated, to_seconds
from tdoanet.io.units import METRES, METRES_A_SECOND, SECONDS
from tdoanet.model.clocks import Clocks

_KINDS = ("sensor", "station", "receiver", "recorder", "microphone", "mic", "hydrophone", "aru", "anchor", "node")
NAME_HEADINGS = [kind + suffix for kind in _KINDS for suffix in ("", "name", "id")] + ["serial", "device", "deviceid"]
ROLES = {
    "sensor": [*NAME_HEADINGS, "name", "id", "label", "site", "point"],
    "file": ["file", "filename", "recording", "audiofile", "filepath", "path"],
    "channel": ["channel", "chan", "ch"],
    "start": ["start", "starttime", "recordingstart", "starttimestamp", "startutc", "startdatetime"],
    "position_std": ["positionstd"],
    "survey_std": ["surveystd"],
    "speed_std": ["speedstd"],
    "time": ["time"],
    "clock_time": ["clocktime"],
    "clock_offset": ["clockoffset"],
    "clock_std": ["clockstd"],
    **positions.ROLES,
    **speeds.ROLES,
}
WAYPOINT_SUFFIXES = {".gpx", ".kml", ".kmz"}
MAX_SENSORS = 100_000
ROWS_AT_ONCE = 2**18  # of a long table, to bound the memory of intermediate results


@dataclass(frozen=True)
class Sensors:
    """Named sensors. ``positions`` ``(sensors, dims)`` are in metres; ``frame`` leads back to the table's own.

    A calibrated table also gives ``position_std`` ``(sensors,)`` in metres, ``speed_std`` in metres a second, and
    ``clocks``, by which `read_arrivals` and `read_recordings` correct what they read.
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

    @property
    def path(self) -> Path:
        return self.table.path

    @property
    def speed(self) -> float | None:
        """Metres a second: the mean of the table's speed or temperature column, if it has one."""
        values = speeds.read_speeds(self.table)
        return None if values is None else float(np.nanmean(values))


def read_sensors(path: FilePath, *, crs: str | None = None) -> Sensors:
    """Read a table of sensors' names and positions: ``x,y,z``, ``easting,northing,elevation`` or ``lat,lon,alt``.

    Heights may be left out. Without a column of names the sensors are 1, 2, ... ``crs`` names the map projection of
    eastings and northings, as in ``"EPSG:32612"``. A GPX or KML file gives its waypoints.
    """
    if Path(path).suffix.lower() in WAYPOINT_SUFFIXES:
        return sensors_at(Path(path), *_read_waypoints(reading(Path(path))))
    return _sensors_of(read_table(path, ROLES), crs)


def sensors_at(path: Path, names: Sequence[str | None], places: Sequence[Sequence[str | float]]) -> Sensors:
    """Sensors at longitudes, latitudes and heights. The heights count if all have one, and not all are zero."""
    columns = {"name": list(names)} if any(names) else {}
    for axis, heading in enumerate(("longitude", "latitude", "height")):
        columns[heading] = [str(place[axis]).strip() if axis < len(place) else "" for place in places]
    if not all(columns["height"]) or not any(str(text).strip("0.") for text in columns["height"]):
        del columns["height"]
    return _sensors_of(Table(path, Grid.of(pl.DataFrame(columns), "point"), ROLES), None)


def _read_waypoints(path: Path) -> tuple[list[str | None], list[list[str]]]:
    """Each point's name, and its longitude, latitude and height as text. Tracks, routes and outlines are skipped."""
    try:
        if path.suffix.lower() == ".kmz":
            with zipfile.ZipFile(path) as archive:
                content = archive.read(next((name for name in archive.namelist() if name.endswith(".kml")), "doc.kml"))
        else:
            content = path.read_bytes()
        root = ElementTree.fromstring(content.lstrip())
    except (OSError, KeyError, zipfile.BadZipFile, ElementTree.ParseError) as error:
        raise ValueError(f"Cannot read the waypoints of {path}: {error}. Export them again.") from error
    points = {
        point: [point.get("lon", ""), point.get("lat", ""), point.findtext("{*}ele", "")]
        for point in root.iterfind("{*}wpt")
    } | {
        mark: coordinates.split(",")
        for mark in root.iterfind(".//{*}Placemark")
        if (coordinates := mark.findtext(".//{*}Point/{*}coordinates"))
    }
    if not points:
        raise ValueError(f"{path} holds no waypoints. Mark one at each sensor, under the sensor's name.")
    return [point.findtext("{*}name") for point in points], list(points.values())


def _sensors_of(table: Table, crs: str | None) -> Sensors:
    if positions.has_positions(table):
        table.require_rows()
    column = _name_column(table)
    names = pl.Series(channel_names(len(table))) if column is None else table.text(column)
    distinct, codes = factorize(names)
    if len(distinct) > MAX_SENSORS:
        raise ValueError(f"{table.path} has {len(distinct):,} sensors; a table may have {MAX_SENSORS:,}.")
    clocks, is_local = _clocks(table, codes)

    # The further rows of a sensor's clock may repeat its position or leave it out.
    is_placed = (names.is_first_distinct() | positions.is_placed(table)).to_numpy()
    table.keep(is_placed)
    first_rows = first_of_each(codes[is_placed], len(distinct))
    local, frame = positions.read_positions(table, crs, distinct_rows=first_rows)
    require_one_position(table, column or 0, local, first_rows[codes[is_placed]])
    table.keep(names.filter(is_placed).is_first_distinct())
    position_std, speed_std = _std(table, "position_std", METRES), _std(table, "speed_std", METRES_A_SECOND)
    if position_std is not None:
        position_std = np.where(np.isnan(position_std), np.nanmax(position_std), position_std)
    shared = _std(table, "survey_std", METRES)
    speed_error, survey_std = (None if std is None else float(np.nanmean(std)) for std in (speed_std, shared))
    names_read, places = distinct.to_list(), local[first_rows]
    return Sensors(names_read, places, frame, table, position_std, speed_error, clocks, is_local, survey_std)


def _clocks(table: Table, sensor: np.ndarray) -> tuple[Clocks | None, bool]:
    """The clocks, if the table gives any, and whether their times are dates without a zone."""
    std = _std(table, "clock_std", SECONDS)
    offset = table.optional_numbers("clock_offset", SECONDS)
    if std is None and np.isnan(offset).all():
        return None, False
    time, dated, form = np.full(len(table), np.nan), False, TimeForm()
    has_several = (np.bincount(sensor) > 1)[sensor]
    if has_several.any():
        table.subset(has_several).text("clock_offset")
        # Dates hold for any of a deployment's files, and seconds only if the earliest is among them.
        role = "clock_time" if table.has_values("clock_time") else "time"
        ticks, form = table.subset(has_several).times_and_form(role)
        time[has_several], dated = to_seconds(ticks), is_dated(ticks)
    std = np.nan_to_num(0.0 if std is None else std, posinf=np.inf)
    clocks = Clocks.of(sensor=sensor, offset=np.nan_to_num(offset), time=time, std=std, dated=dated)
    return clocks, form == TimeForm("date")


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
        row = int(moved.argmax())
        raise table.error(row, column, f"has another position on line {table.line(earlier[row])}. Keep one of them")


def _name_column(table: Table) -> str | int | None:
    if "sensor" in table:
        return "sensor"
    if "channel" in table and table.text("channel").n_unique() == len(table):
        return "channel"
    # Under whatever heading, a first column of different words is the names.
    first = table.text(0, required=False)
    is_known = any(table.headings[0].name in names for names in ROLES.values())
    is_words = first.cast(pl.Float64, strict=False).has_nulls() and first.drop_nulls().n_unique() == len(table)
    return 0 if is_words and not is_known else None
