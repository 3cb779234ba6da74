"""Points from files that are no tables: waypoints, GIS layers and array geometries."""

import zipfile
from collections.abc import Sequence
from pathlib import Path
from xml.etree import ElementTree

import polars as pl

from tdoanet.io import positions
from tdoanet.io.frames import is_geographic
from tdoanet.io.units import parse_heading

XML_SUFFIXES = {".gpx", ".kml", ".kmz", ".xml"}
GIS_SUFFIXES = {".geojson", ".json", ".gpkg", ".shp", ".zip"}
_DEGREES = ("longitude", "latitude")


def read_places(path: Path) -> tuple[pl.DataFrame, str | None]:
    """A row a point, under the headings of a sensor table; and the coordinate system, if the file has its own."""
    return (_read_xml(path), None) if path.suffix.lower() in XML_SUFFIXES else _read_layer(path)


def place_columns(places: Sequence[Sequence[object]], across: Sequence[str] = _DEGREES) -> dict[str, list[str]]:
    """The heights count if all points have one, and not all are zero."""
    columns = {
        heading: [str(place[axis]).strip() if axis < len(place) else "" for place in places]
        for axis, heading in enumerate((*across, "z"))
    }
    if {"", "nan"} & set(columns["z"]) or not any(text.strip("0.") for text in columns["z"]):
        del columns["z"]
    return columns


def _read_xml(path: Path) -> pl.DataFrame:
    """Tracks, routes and outlines are skipped."""
    try:
        if path.suffix.lower() == ".kmz":
            with zipfile.ZipFile(path) as archive:
                content = archive.read(next((name for name in archive.namelist() if name.endswith(".kml")), "doc.kml"))
        else:
            content = path.read_bytes()
        root = ElementTree.fromstring(content.lstrip())
    except (OSError, KeyError, zipfile.BadZipFile, ElementTree.ParseError) as error:
        raise ValueError(f"Cannot read the waypoints of {path}: {error}. Export them again.") from error
    if microphones := [one.attrib for one in root.iter() if {"x", "y"} <= one.attrib.keys()]:
        return pl.DataFrame(microphones)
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
    names = [point.findtext("{*}name") for point in points]
    return pl.DataFrame(({"name": names} if any(names) else {}) | place_columns(list(points.values())))


def _read_layer(path: Path) -> tuple[pl.DataFrame, str | None]:
    """The points of the one layer that has any, with their attributes."""
    try:
        import pyogrio
        import shapely
    except ImportError as error:
        raise ValueError(f"{path} is a GIS file. To read it: pip install 'tdoanet[gis]'") from error
    try:
        layers = [name for name, kind in pyogrio.list_layers(path) if kind and ("Point" in kind or "Unknown" in kind)]
        if len(layers) != 1:
            raise ValueError(f"{path} has {len(layers)} layers of points. Export that of the sensors on its own.")
        about, _, shapes, fields = pyogrio.raw.read(path, layer=layers[0], datetime_as_string=True)
    except (pyogrio.errors.DataSourceError, pyogrio.errors.DataLayerError) as error:
        raise ValueError(f"Cannot read the points of {path}: {error}. Export them again.") from error
    shapes, crs = shapely.from_wkb(shapes), about["crs"]
    is_point = shapely.get_num_coordinates(shapes) == 1
    across = ("x", "y") if crs is None else _DEGREES if is_geographic(crs) else ("easting", "northing")
    columns = place_columns(shapely.get_coordinates(shapes[is_point], include_z=True).tolist(), across)
    # Attributes that hold coordinates keep their old values when a point is moved.
    stale = {name for role, names in positions.ROLES.items() if role not in ("height", "depth") for name in names}
    attributes = (
        pl.Series(name, cells[is_point].tolist()) for name, cells in zip(about["fields"], fields, strict=True)
    )
    kept = {one.name: one for one in attributes if parse_heading(one.name).name not in stale}
    return pl.DataFrame(kept | columns).fill_nan(None), crs
