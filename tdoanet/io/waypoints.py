"""The points of a GPX or KML file, as handheld receivers and Google Earth write them."""

import zipfile
from pathlib import Path
from xml.etree import ElementTree

SUFFIXES = {".gpx", ".kml", ".kmz"}


def read_waypoints(path: Path) -> tuple[list[str | None], list[list[str]]]:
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
