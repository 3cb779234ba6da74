"""Rows of results as GeoJSON features (RFC 7946)."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from itertools import pairwise
from typing import TextIO

import numpy as np
import polars as pl

from tdoanet.io.frames import EarthFrame, unbroken
from tdoanet.io.results import in_own_units, position_columns

ELLIPSE_CORNERS = 48
DEGREE_PLACES = 10  # a hundredth of a millimetre
MAX_ELLIPSE_METRES = 2e6  # a larger one is no outline on a globe; its size stays in the point's properties
ROWS_AT_ONCE = 20_000

Sensors = tuple[list[str], np.ndarray]  # their names, and their local metres (sensors, dims)


@contextmanager
def writer(file: TextIO, frame: EarthFrame, sensors: Sensors | None) -> Iterator[Callable[[pl.DataFrame], None]]:
    """A function that writes rows' features at once. The tracks' lines and the sensors follow the last of them."""
    opening = '{"type":"FeatureCollection","features":[\n'
    is_open = False
    tracked: list[pl.DataFrame] = []

    def add(texts: pl.Series) -> None:
        nonlocal is_open
        if len(texts):
            file.write((",\n" if is_open else opening) + texts.str.join(",\n").item())
            is_open = True

    def write(rows: pl.DataFrame) -> None:
        for part in rows.iter_slices(ROWS_AT_ONCE):
            add(features(part, frame))
        if "track" in rows.columns:
            placed = rows.drop_nulls(["track", frame.axes[0]])
            tracked.append(placed.select("track", *frame.axes, "^(time|clock_time)$"))
        file.flush()

    try:
        yield write
        if tracked:
            add(_lines(pl.concat(tracked), frame))
        if sensors:
            places = pl.DataFrame({"sensor": sensors[0], **position_columns(sensors[1], frame)})
            places = places.with_columns(pl.col(pl.Float64).round(DEGREE_PLACES))  # as the table had them
            add(_encode(in_own_units(places, frame), "sensor", "Point", _geodetic(places, frame, "")))
        if not is_open:
            file.write(opening)
            is_open = True
    finally:
        if is_open:  # an interrupted run still leaves a whole document
            file.write("\n]}\n")


def features(rows: pl.DataFrame, frame: EarthFrame) -> pl.Series:
    """One text a feature, told apart by the property ``feature``.

    Every row gives a ``position``, with no geometry if it has none, then its 95% ``ellipse`` and its ``alternative``
    where it has them.
    """
    points, others = (_geodetic(rows, frame, prefix) for prefix in ("", "alternative_"))
    major, minor, azimuth = rows.select("ellipse_major", "ellipse_minor", "ellipse_azimuth").to_numpy().T
    has_ellipse = (major < MAX_ELLIPSE_METRES) & np.isfinite(points[:, 0])
    rings = _rings(points[has_ellipse], major[has_ellipse], minor[has_ellipse], azimuth[has_ellipse])
    has_other = np.isfinite(others[:, 0])
    kinds = (
        ("position", np.ones(len(rows), bool), "Point", points),
        ("ellipse", has_ellipse, "Polygon", rings[:, None]),
        ("alternative", has_other, "Point", others[has_other]),
    )
    rows = in_own_units(rows, frame)
    texts = [_encode(rows.filter(kept), kind, geometry, places) for kind, kept, geometry, places in kinds if kept.any()]
    order = np.argsort(np.concatenate([np.flatnonzero(kept) for _, kept, *_ in kinds]), kind="stable")
    return pl.concat(texts).gather(order)


def _lines(rows: pl.DataFrame, frame: EarthFrame) -> pl.Series:
    """A ``track`` through the positions of each track that has two or more, with its first and last times."""
    times = pl.col("^(time|clock_time)$")
    ends = times.first().name.prefix("first_"), times.last().name.prefix("last_")
    texts = [pl.Series(dtype=pl.String)]
    for track in rows.partition_by("track"):
        if len(track) > 1:
            line = _geodetic(track, frame, "")
            line[:, 0] = np.unwrap(line[:, 0], period=360)
            properties = track.select(pl.first("track"), pl.len().alias("positions"), *ends)
            texts.append(_encode(properties, "track", "LineString", line[None]))
    return pl.concat(texts)


def _geodetic(rows: pl.DataFrame, frame: EarthFrame, prefix: str) -> np.ndarray:
    coordinates = rows.select(prefix + axis for axis in frame.axes).to_numpy()
    dims = 3 if np.isfinite(coordinates[:, 2]).any() else 2
    return frame.own_to_geodetic(coordinates)[:, :dims]


def _rings(centres: np.ndarray, major: np.ndarray, minor: np.ndarray, azimuth: np.ndarray) -> np.ndarray:
    """Closed, anticlockwise outlines ``(ellipses, corners + 1, 2)`` in longitude and latitude."""
    import pyproj

    turn = np.arange(ELLIPSE_CORNERS + 1) % ELLIPSE_CORNERS * (2 * np.pi / ELLIPSE_CORNERS)
    offsets = (major[:, None] * np.cos(turn) + 1j * minor[:, None] * np.sin(turn)) * np.exp(
        1j * np.radians(azimuth[:, None])
    )
    longitude, latitude = (np.broadcast_to(centres[:, [axis]], offsets.shape) for axis in (0, 1))
    east, north, _ = pyproj.Geod(ellps="WGS84").fwd(longitude, latitude, 90 - np.angle(offsets, True), np.abs(offsets))
    return np.stack([unbroken(east, longitude), north], -1)


def _cut(line: np.ndarray, is_ring: bool) -> list[list]:
    """The parts of an unbroken ``(points, dims)`` line on each side of the 180th meridian."""
    turns, parts = np.floor((line[:, 0] + 180) / 360), [[line[0]]]
    for (before, after), (was, turn) in zip(pairwise(line), pairwise(turns), strict=True):
        if turn != was:
            crossing = before + (after - before) * (360 * max(was, turn) - 180 - before[0]) / (after[0] - before[0])
            parts[-1].append(crossing)
            parts.append([crossing])
        parts[-1].append(after)
    if is_ring:
        parts = [parts[-1] + parts[0][1:], *parts[1:-1]] if len(parts) > 1 else [parts[0][:-1]]
    shifted = (np.array(part + part[:1] * is_ring) for part in parts)
    cut = [part - np.eye(len(line[0]))[0] * 360 * np.round(part[:, 0].mean() / 360) for part in shifted]
    return [(part[None] if is_ring else part).round(DEGREE_PLACES).tolist() for part in cut]


def _encode(rows: pl.DataFrame, kind: str, geometry: str, coordinates: np.ndarray) -> pl.Series:
    """A shape that crosses the 180th meridian is cut there, as RFC 7946 asks."""
    longitudes = coordinates[..., 0].reshape(len(rows), -1)
    texts = _texts(rows, kind, geometry, pl.Series(coordinates.round(DEGREE_PLACES)), np.isfinite(longitudes[:, 0]))
    if geometry != "Point" and len(crossing := np.flatnonzero(abs(longitudes).max(1) > 180)):
        parts = [_cut(line.reshape(-1, line.shape[-1]), geometry == "Polygon") for line in coordinates[crossing]]
        texts.scatter(crossing, _texts(rows[crossing], kind, f"Multi{geometry}", pl.Series(parts), crossing >= 0))
    return texts


def _texts(rows: pl.DataFrame, kind: str, geometry: str, coordinates: pl.Series, is_placed: np.ndarray) -> pl.Series:
    shape = pl.struct(type=pl.lit(geometry), coordinates=pl.lit(coordinates))
    feature = pl.struct(
        type=pl.lit("Feature"),
        geometry=pl.when(pl.Series(is_placed)).then(shape),
        properties=pl.struct(pl.lit(kind).alias("feature"), pl.all()),
    )
    return rows.select(feature.struct.json_encode()).to_series()
