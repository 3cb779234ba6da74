"""Sensor tables."""

from dataclasses import dataclass, field
from pathlib import Path

import numpy as np
import polars as pl

from tdoanet.io import positions, speeds
from tdoanet.io.frames import Frame
from tdoanet.io.names import channel_names
from tdoanet.io.tables import FilePath, Table, read_table

_KINDS = ("sensor", "station", "receiver", "recorder", "microphone", "mic", "hydrophone", "aru", "anchor", "node")
NAME_HEADINGS = [kind + suffix for kind in _KINDS for suffix in ("", "name", "id")] + ["serial", "device", "deviceid"]
ROLES = {
    "sensor": [*NAME_HEADINGS, "name", "id", "label", "site", "point"],
    "file": ["file", "filename", "recording", "audiofile", "filepath", "path"],
    "channel": ["channel", "chan", "ch"],
    "start": ["start", "starttime", "recordingstart", "starttimestamp", "startutc", "startdatetime"],
    **positions.ROLES,
    **speeds.ROLES,
}
MAX_SENSORS = 100_000


@dataclass(frozen=True)
class Sensors:
    """Named sensors. ``positions`` ``(sensors, dims)`` are in metres; ``frame`` leads back to the table's own."""

    names: list[str]
    positions: np.ndarray
    frame: Frame
    table: Table = field(repr=False)  # a row a sensor, for the columns that only some callers need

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
    eastings and northings, as in ``"EPSG:32612"``.
    """
    table = read_table(path, ROLES)
    if positions.has_positions(table):
        table.require_rows()
    if len(table) > MAX_SENSORS:
        raise ValueError(f"{path} has {len(table):,} rows; a sensor table may have {MAX_SENSORS:,}.")
    local, frame = positions.read_positions(table, crs)
    column = _name_column(table)
    if column is None:
        return Sensors(channel_names(len(table)), local, frame, table)

    names = table.text(column)
    distinct, codes = factorize(names)
    first_rows = first_of_each(codes, len(distinct))
    require_one_position(table, column, local, first_rows[codes])
    table.keep(names.is_first_distinct())
    return Sensors(distinct.to_list(), local[first_rows], frame, table)


def factorize(text: pl.Series) -> tuple[pl.Series, np.ndarray]:
    """The distinct values in order of appearance, and each row's index among them."""
    distinct = text.unique(maintain_order=True)
    return distinct, text.cast(pl.Enum(distinct)).to_physical().to_numpy().astype(np.int64)


def first_of_each(codes: np.ndarray, count: int) -> np.ndarray:
    """The first row that holds each code below ``count``; ``len(codes)`` for one that none holds."""
    first_rows = np.full(count, len(codes))
    np.minimum.at(first_rows, codes, np.arange(len(codes)))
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
