"""The columns that place a sensor, in a sensor table or beside arrival times."""

import logging
import re
from dataclasses import replace

import numpy as np
import polars as pl

from tdoanet.io.frames import WGS84, EarthFrame, Frame, is_geographic, may_swap_axes
from tdoanet.io.tables import Table
from tdoanet.io.units import DEGREES, METRES

log = logging.getLogger(__name__)

_AXIS = ("{}", "pos{}", "{}pos", "position{}", "{}position", "{}coord", "{}coordinate", "sensor{}", "mic{}", "point{}")
ROLES = {
    "x": [form.format("x") for form in _AXIS],
    "y": [form.format("y") for form in _AXIS],
    "easting": ["easting", "east", "eastings", "utme", "utmx", "utmeasting"],
    "northing": ["northing", "north", "northings", "utmn", "utmy", "utmnorthing"],
    "latitude": ["latitude", "lat", "decimallatitude"],
    "longitude": ["longitude", "lon", "long", "lng", "decimallongitude"],
    "height": [*(form.format("z") for form in _AXIS), "elevation", "elev", "ele", "altitude", "alt", "height", "up"],
    "depth": ["depth"],
    "zone": ["zone", "utmzone"],
    "crs": ["crs", "epsg", "srid"],
}
_PART = r"(\d+(?:\.\d*)?)"
_SEXAGESIMAL = rf"""^([NSEW])? *([+−-])?{_PART}(?:[°º˚D: ]+{_PART}(?:['′’´M: ]+{_PART})?)?[°º˚'′’´"″” ]*([NSEW])?$"""
MAX_METRES = 1e12  # beyond this, a cell is some other kind of number


def has_positions(table: Table) -> bool:
    return any(first in table and second in table for first, second in _HORIZONTAL)


def place_cells(table: Table) -> list[pl.Series]:
    return [table.text(role, required=False) for pair in _HORIZONTAL for role in pair if role in table]


def is_placed(table: Table) -> pl.Series:
    """Which rows have anything in a column of positions."""
    return pl.select(pl.any_horizontal(False, *(pl.lit(one).is_not_null() for one in place_cells(table)))).to_series()


def read_positions(
    table: Table, crs: str | None, distinct_rows: np.ndarray | slice = slice(None)
) -> tuple[np.ndarray, Frame]:
    """Each row's position ``(rows, dims)`` in local metres, and the frame that leads back to the table's own.

    A frame on the globe has its origin at the middle of the ``distinct_rows``.
    """
    kinds = [(first, second) for first, second in _HORIZONTAL if first in table and second in table]
    if not kinds:
        raise table.lacks("no positions. Head their columns x,y,z or easting,northing,elevation or lat,lon,alt")
    roles = kinds[0]
    if roles == ("x", "y") and _DEGREES in kinds and table.text("x").equals(table.text("longitude")):
        roles = _DEGREES  # GIS programs add X and Y to what they export, in whatever unit the layer has
    if len(kinds) > 1:
        log.info(f"{table.path}: positions are taken from {' and '.join(table.heading(role).text for role in roles)}.")

    if roles != _DEGREES:
        crs = crs or _stated_crs(table)
        if crs and is_geographic(crs):
            roles = roles[::-1]
    elif not (crs and is_geographic(crs)):
        crs = WGS84
    if crs and is_geographic(crs):
        columns = [_degrees(table, role, letters) for role, letters in zip(roles, ("NS", "EW"), strict=True)]
        table.refuse(np.abs(columns[0]) > 90, roles[0], "is not a latitude in degrees, from -90 to 90")
        table.refuse(np.abs(columns[1]) > 360, roles[1], "is not a longitude in degrees, from -180 to 180")
    else:
        columns = [_metres(table, role) for role in roles]
    vertical = next((role for role in ("height", "depth") if role in table), None)
    if vertical and table.has_values(vertical):
        columns.append(_metres(table, vertical) if vertical == "height" else -_metres(table, vertical))
    coordinates = np.stack(columns, -1)
    across = _unit(table, roles[0])
    units = across, _unit(table, vertical) if vertical and len(columns) == 3 else across
    is_depth = vertical == "depth" and len(columns) == 3

    if crs is None:
        _warn_of_degrees(table, coordinates)
        return coordinates, Frame(is_map=roles[0] == "easting", is_depth=is_depth, units=units)
    if roles == ("x", "y") and may_swap_axes(crs, coordinates[:, :2]):
        raise ValueError(
            f"{table.path}: on the grid {crs}, surveyors' x points north and GIS programs' x east. "
            "Head the columns easting and northing."
        )
    frame = replace(EarthFrame.around(coordinates[distinct_rows], crs), is_depth=is_depth, units=units)
    positions = frame.to_local(coordinates)
    if not np.isfinite(positions).all():
        raise ValueError(f"{table.path} has positions that lie outside {crs}. Check the coordinate system.")
    return positions, frame


_DEGREES = ("latitude", "longitude")
_HORIZONTAL = (("easting", "northing"), ("x", "y"), _DEGREES)


def _unit(table: Table, role: str) -> str:
    unit = table.heading(role).unit
    return unit if METRES.get(unit, 1) != 1 else "m"


def _degrees(table: Table, role: str, letters: str) -> np.ndarray:
    """Decimal, or with minutes and seconds and one of the ``letters`` of the hemispheres."""
    text = table.text(role)
    if not text.str.contains(r"[°º:NSEWnsw]|\d \d").any():
        return table.numbers(role, DEGREES)
    parts = text.str.to_uppercase().str.replace_all(",", ".").str.extract_groups(_SEXAGESIMAL).struct.unnest()
    degrees, minutes, seconds = parts.select(pl.nth(2, 3, 4).cast(pl.Float64)).to_numpy().T
    side = parts.select(pl.concat_str(pl.nth(0, 1, 5), ignore_nulls=True)).to_series()
    is_wrong = (
        np.isnan(degrees) | (np.fmax(minutes, seconds) > 60) | ~side.is_in(["", "+", "-", "−", *letters]).to_numpy()
    )
    table.refuse(is_wrong, role, f"is not an angle like 51.5 or 51°30'00\"{letters[0]}")
    angle = degrees + np.nan_to_num(minutes) / 60 + np.nan_to_num(seconds) / 3600
    return np.where(side.is_in(["-", "−", letters[1]]), -angle, angle)


def _metres(table: Table, role: str) -> np.ndarray:
    metres = table.numbers(role, METRES)
    table.refuse(np.abs(metres) > MAX_METRES, role, "is too large for a position in metres")
    return metres


def _stated_crs(table: Table) -> str | None:
    """The coordinate system that a column names. A UTM zone does only with a letter that tells the hemisphere."""
    for role in ("crs", "zone"):
        if not table.has_values(role):
            continue
        values = table.text(role, required=False)
        first = values.drop_nulls()[0]
        if role == "crs":
            table.refuse((values != first).fill_null(False), role, f"differs from {first!r}. Use one for all rows")
            return f"EPSG:{first}" if first.isdecimal() else first
        if "easting" not in table and table.heading(role).name == "zone":
            return None  # beside x and y, a zone may be any part of a site
        numbers = values.str.extract(r"^0*(\d+)")
        different = (numbers != numbers.drop_nulls().first()).fill_null(False) if numbers.count() else np.zeros(0, bool)
        table.refuse(different, role, f"is another UTM zone than {first!r}. Use one zone, or latitude and longitude")
        # "S" means south to some, and the band of latitudes from 32° to 40° north to others.
        if zone := re.fullmatch(r"(\d\d?) ?([C-HJ-NP-RT-X])", first.upper()):
            return f"EPSG:{(32600 if zone[2] >= 'N' else 32700) + int(zone[1])}"
    return None


def _warn_of_degrees(table: Table, coordinates: np.ndarray) -> None:
    """An array under 10 cm wide, yet over 15 m from the origin, is likelier a field site in degrees."""
    horizontal = coordinates[:, :2]
    if np.ptp(horizontal, axis=0).max() < 0.1 and 15 < np.abs(horizontal).max() <= 180 and len(horizontal) > 2:
        log.warning(f"{table.path}: x and y are read as metres. If they are degrees, head them lon and lat.")
