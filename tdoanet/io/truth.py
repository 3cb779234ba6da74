"""Tables of where sources were: the known places of recordings, and what some tool made of them."""

import logging
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from functools import lru_cache
from pathlib import Path
from typing import NamedTuple

import numpy as np

from tdoanet.io import events, positions
from tdoanet.io.frames import EarthFrame
from tdoanet.io.opening import read_recordings
from tdoanet.io.recordings import Recordings
from tdoanet.io.sensors import Sensors
from tdoanet.io.tables import FilePath, Table, raise_all, read_table
from tdoanet.io.units import DEGREES, METRES, SECONDS

ROLES = {
    **positions.ROLES,
    "file": [*events.ROLES["file"], "path", "recording"],
    "start": events.ROLES["start"],
    "end": events.ROLES["end"],
    "time": ["time"],
    "azimuth": ["azimuth"],
    "elevation": ["elevation"],
    "distance": ["distance", "range"],
    "status": ["status"],
}
INSTANT = 0.25  # s taken on each side of a sound whose row gives only its time


@dataclass(frozen=True)
class Places:
    """The rows of such a table, in the sensors' local metres. NaN stands for whatever a row does not give.

    Attributes:
        points: ``(rows, 3)``.
        angles: ``(rows, 2)``: degrees of azimuth from +x to +y, and of elevation, seen from the array's centre.
        files: each row's recording, as it is written; empty if the table names none.
        spans, times: ``(rows, 2)`` seconds of start and end, and ``(rows,)`` of emission.
    """

    table: Table
    points: np.ndarray
    angles: np.ndarray
    files: list[str]
    spans: np.ndarray
    times: np.ndarray


class Take(NamedTuple):
    """A stretch of a recording, and the ``rows`` of the sources that sound in it."""

    recordings: Recordings
    start: float
    end: float
    rows: np.ndarray

    def read(self) -> np.ndarray:
        return self.recordings.read(self.start, self.end)


def read_places(path: FilePath, sensors: Sensors, *, required: bool = True) -> Places:
    """Read positions, or directions with or without a ``distance``. Rows may lack both unless they are ``required``."""
    table = read_table(path, ROLES)
    table.require_rows()
    has_points = positions.has_positions(table)
    if not has_points and "azimuth" not in table:
        raise table.lacks("no places. Head their columns x,y,z or azimuth,elevation")
    points, centre = np.full((len(table), 3), np.nan), _in_three(sensors.positions.mean(0))
    # Beside positions, an elevation is a height, unless the table has another column for that.
    is_angle = not has_points or len(table.matches("height")) > 1
    elevation = table.optional_numbers("elevation", DEGREES) if is_angle else np.full(len(table), np.nan)
    angles = np.column_stack([table.optional_numbers("azimuth", DEGREES), elevation])
    if "elevation" in table:
        table.refuse(np.abs(elevation) > 90, "elevation", "is not an angle from -90 to 90 degrees")
    if has_points and (is_placed := positions.is_placed(table).to_numpy()).any():
        points[is_placed] = _in_three(_local(table.subset(is_placed), sensors))
    if np.isfinite(distance := table.optional_numbers("distance", METRES)).any():
        reached = np.nan_to_num(centre) + distance[:, None] * unit_vectors(angles)
        points = np.where(np.isnan(points[:, :1]), reached, points)
    if sensors.positions.shape[1] == 2:
        points[:, 2] = np.nan
    angles = np.where(np.isfinite(points[:, :1]), angles_of(points - centre), angles)
    if required:
        table.refuse(np.isnan(angles[:, 0]), "azimuth" if "azimuth" in table else 0, "the row needs a place")
    spans = np.column_stack([table.optional_numbers(role, SECONDS) for role in ("start", "end")])
    if "end" in table:
        table.refuse(spans[:, 1] < spans[:, 0], "end", "lies before the start")
    files = table.text("file").to_list() if table.has_values("file") else []
    return Places(table, points, angles, files, spans, table.optional_numbers("time", SECONDS))


def read_takes(truth: Places, sensors: Sensors, speed: float) -> list[Take]:
    """Rows with the same file and times are one take. Every faulty one is named at once.

    A ``file`` is a multichannel recording or a folder, relative to the table. Without one it is the table's folder.
    """
    with only_warnings():
        outcomes = list(_takes(truth, sensors, speed))
    raise_all([one for one in outcomes if isinstance(one, str)])
    return [one for one in outcomes if isinstance(one, Take)]


def _takes(truth: Places, sensors: Sensors, speed: float) -> Iterator[Take | str]:
    table, groups = truth.table, dict[tuple[str, str], list[int]]()
    for row, (span, time) in enumerate(zip(truth.spans, truth.times, strict=True)):
        key = truth.files[row] if truth.files else "", str(time if np.isnan(span).all() else span.tolist())
        groups.setdefault(key, []).append(row)
    opened = lru_cache(None)(lambda name: read_recordings(table.path.parent / Path(name.replace("\\", "/")), sensors))
    for (name, _), (row, *others) in groups.items():
        try:
            recordings = opened(name)
        except ValueError as error:
            yield f"{table.place(row)}: {error}"
            continue
        first, last, span = recordings.spans[0][0], recordings.spans[-1][1], truth.spans[row]
        if np.isnan(span).all():
            ranges = np.linalg.norm(np.nan_to_num(_in_three(recordings.positions) - truth.points[row]), axis=1)
            span = truth.times[row] + np.array([ranges.min() / speed - INSTANT, ranges.max() / speed + INSTANT])
        start, end = float(np.fmax(span[0], first)), float(np.fmin(span[1], last))
        if start < end:
            yield Take(recordings, start, end, np.array([row, *others]))
        else:
            yield f"{table.place(row)}: its recording runs from {first:g} to {last:g} s. Give times within that."


@contextmanager
def only_warnings() -> Iterator[None]:
    """Keep quiet about each of many recordings that are opened in turn, unless something is wrong with it."""
    logger = logging.getLogger("tdoanet")
    level = logger.level
    logger.setLevel(max(level, logging.WARNING))
    try:
        yield
    finally:
        logger.setLevel(level)


def unit_vectors(angles: np.ndarray) -> np.ndarray:
    """``(..., 3)`` from ``(..., 2)`` degrees. An unknown elevation counts as 0."""
    azimuth, elevation = np.radians(angles[..., 0]), np.radians(np.nan_to_num(angles[..., 1]))
    return np.stack([np.cos(azimuth) * np.cos(elevation), np.sin(azimuth) * np.cos(elevation), np.sin(elevation)], -1)


def angles_of(vectors: np.ndarray) -> np.ndarray:
    """The ``(..., 2)`` degrees of azimuth and elevation of ``(..., 2 or 3)`` vectors."""
    x, y, z = np.moveaxis(_in_three(vectors), -1, 0)
    return np.degrees(np.stack([np.arctan2(y, x), np.arctan2(z, np.hypot(x, y))], -1))


def _in_three(points: np.ndarray) -> np.ndarray:
    return np.concatenate([points, np.full((*points.shape[:-1], 3 - points.shape[-1]), np.nan)], -1)


def _local(table: Table, sensors: Sensors) -> np.ndarray:
    own, frame = positions.read_positions(table, None if "latitude" in table else sensors.frame.crs)
    if isinstance(frame, EarthFrame) != isinstance(sensors.frame, EarthFrame) or frame.axes != sensors.frame.axes:
        raise ValueError(f"{table.path} and {sensors.path} have different kinds of coordinates. Give both the same.")
    return sensors.frame.to_local(frame.from_local(own))
