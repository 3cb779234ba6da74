"""Between a table's own coordinates and the Cartesian metres in which positions are solved."""

from dataclasses import dataclass, replace
from functools import cache
from typing import Any, ClassVar

import numpy as np

from tdoanet.io.units import METRES

WGS84 = "EPSG:4326"
LEVELLING_STEPS = 3  # each cuts the error in height by (distance / Earth's radius)² / 2: a thousandfold at 300 km
# Over a network wider than this, in metres, "up" turns by more than half a degree.
LEVEL_SPAN = 60_000.0


@dataclass(frozen=True)
class Frame:
    """Cartesian metres, which are used as they stand. ``is_map`` says that x, y and z are east, north and up."""

    is_map: bool = False
    crs: str | None = None
    axes: tuple[str, str, str] = ("x", "y", "z")
    is_depth: bool = False  # whether heights were given as depths, so that height 0 is the surface
    # The table's units of length, across and up. Coordinates here are in metres, until `results.in_own_units`.
    units: tuple[str, str] = ("m", "m")

    @property
    def scales(self) -> np.ndarray:
        """``(3,)``: what turns the table's coordinates, in the order of ``axes``, to metres or leaves them degrees."""
        across, up = (METRES[unit] for unit in self.units)
        return np.array([across, across, up])

    def to_local(self, coordinates: np.ndarray) -> np.ndarray:
        """``(..., dims)`` in the order of ``axes``, to metres."""
        return coordinates

    def from_local(self, points: np.ndarray) -> np.ndarray:
        """``(..., dims)`` metres, to the order and units of ``axes``."""
        return points

    def level(self, points: np.ndarray, height: float | np.ndarray) -> np.ndarray:
        """The local z ``(...)`` at which a point above ``points`` ``(..., dims)`` has the given height."""
        return np.full(points.shape[:-1], height)

    def upright(self, points: np.ndarray, covariance: np.ndarray) -> np.ndarray:
        """``covariance`` ``(..., dims, dims)``, turned to east, north and up as they are at ``points``."""
        return covariance

    def from_upright(self, points: np.ndarray, vectors: np.ndarray) -> np.ndarray:
        """``(..., 3)`` vectors that are east, north and up at ``points``, along the local axes."""
        return vectors

    def per_event(self, sensors: np.ndarray) -> tuple["Frame", np.ndarray]:
        """A frame that is level at each event's ``sensors`` ``(events, sensors, dims)``, and the sensors in it."""
        return self, sensors

    def centred_on(self, coordinates: np.ndarray) -> "Frame":
        """One frame for all of ``coordinates`` ``(points, dims)``."""
        return self

    def box(self, corners: np.ndarray) -> np.ndarray:
        """The local box ``(2, ..., dims)`` that holds the box between ``corners`` ``(2, dims)``."""
        return corners


@dataclass(frozen=True, kw_only=True)
class EarthFrame(Frame):
    """East, north and up from ``origin``, for latitudes and longitudes or a known map projection.

    The origin is longitude, latitude and height: ``(3,)``, or ``(events, 3)`` for points whose first axis is events.
    Points with two coordinates lie at the origin's height.
    """

    origin: np.ndarray
    GEOCENTRIC: ClassVar = "EPSG:4978"
    GEODETIC: ClassVar = "EPSG:4979"

    @classmethod
    def around(cls, coordinates: np.ndarray, crs: str) -> "EarthFrame":
        """The frame at the middle of ``coordinates`` ``(points, dims)``, which are in ``crs``."""
        axes = ("latitude", "longitude", "height") if is_geographic(crs) else ("x", "y", "z")
        geodetic = cls(True, crs, axes, origin=np.zeros(3)).own_to_geodetic(coordinates)
        # Averaged in space, so that a network across the 180th meridian has its middle in the right place.
        origin = _convert(cls.GEOCENTRIC, cls.GEODETIC, _convert(cls.GEODETIC, cls.GEOCENTRIC, geodetic).mean(0))
        return cls(True, crs, axes, origin=np.append(origin[:2], geodetic[:, 2].mean()))

    def to_local(self, coordinates: np.ndarray) -> np.ndarray:
        geocentric = _convert(self.GEODETIC, self.GEOCENTRIC, self.own_to_geodetic(coordinates))
        return self._from_geocentric(geocentric)[..., : coordinates.shape[-1]]

    def from_local(self, points: np.ndarray) -> np.ndarray:
        own = self.geodetic(points)
        own[..., :2] = _convert(WGS84, self.crs, own[..., :2])
        return self._swap(own)[..., : points.shape[-1]]

    def own_to_geodetic(self, coordinates: np.ndarray) -> np.ndarray:
        """WGS 84 longitude, latitude and height ``(..., 3)`` of ``coordinates`` in the order of ``axes``."""
        heights = coordinates[..., 2] if coordinates.shape[-1] == 3 else self._origin_for(coordinates)[..., 2]
        horizontal = _convert(self.crs, WGS84, self._swap(coordinates)[..., :2])
        return np.stack(np.broadcast_arrays(horizontal[..., 0], horizontal[..., 1], heights), -1)

    def geodetic(self, points: np.ndarray) -> np.ndarray:
        """WGS 84 longitude, latitude and height ``(..., 3)`` of local ``points``."""
        return _convert(self.GEOCENTRIC, self.GEODETIC, self._to_geocentric(points))

    def level(self, points: np.ndarray, height: float | np.ndarray) -> np.ndarray:
        lifted = np.concatenate([points[..., :2], np.zeros_like(points[..., :1])], -1)
        for _ in range(LEVELLING_STEPS):
            lifted[..., 2] += height - self.geodetic(lifted)[..., 2]
        return lifted[..., 2]

    def upright(self, points: np.ndarray, covariance: np.ndarray) -> np.ndarray:
        dims = points.shape[-1]
        turn = (_east_north_up(self.geodetic(points)) @ _east_north_up(self.origin).mT)[..., :dims, :dims]
        # A known height has no variance, and must not gain any.
        turns = np.isfinite(covariance).all((-2, -1), keepdims=True) & (covariance[..., -1:, -1:] > 0)
        return np.where(turns, turn @ np.where(turns, covariance, 0) @ turn.mT, covariance)

    def from_upright(self, points: np.ndarray, vectors: np.ndarray) -> np.ndarray:
        turn = _east_north_up(self._origin_for(points)) @ _east_north_up(self.geodetic(points)).mT
        return (turn @ vectors[..., None])[..., 0]

    def per_event(self, sensors: np.ndarray) -> tuple[Frame, np.ndarray]:
        if sensors.ndim < 3 or np.ptp(sensors[..., :2], axis=(0, 1)).max() < LEVEL_SPAN:
            return self, sensors
        geocentric = self._to_geocentric(sensors)
        origin = _convert(self.GEOCENTRIC, self.GEODETIC, geocentric.mean(1))
        origin[:, 2] = self.origin[2]
        frame = replace(self, origin=origin)
        return frame, frame._from_geocentric(geocentric)[..., : sensors.shape[-1]]

    def centred_on(self, coordinates: np.ndarray) -> Frame:
        return self if self.origin.ndim == 1 else replace(self, origin=self.around(coordinates, str(self.crs)).origin)

    def box(self, corners: np.ndarray) -> np.ndarray:
        # The box's faces are curved in local metres, so points all over it are taken. Open heights stay open.
        closed = np.where(np.isfinite(corners), corners, 0)
        samples = (np.linspace(low, high, count) for low, high, count in zip(*closed, (5, 5, 2), strict=False))
        grid = np.stack(np.meshgrid(*samples), -1).reshape(-1, corners.shape[-1])
        local = self.to_local(grid[(None,) * (self.origin.ndim - 1)])
        box = np.stack([local.min(-2), local.max(-2)])
        corners = np.expand_dims(corners, tuple(range(1, box.ndim - 1)))
        return np.where(np.isfinite(corners), box, corners)

    def _origin_for(self, points: np.ndarray) -> np.ndarray:
        return self.origin[:, None] if self.origin.ndim == 2 and points.ndim == 3 else self.origin

    def _swap(self, coordinates: np.ndarray) -> np.ndarray:
        """Tables put latitude first, and pyproj longitude."""
        return coordinates[..., [1, 0, 2][: coordinates.shape[-1]]] if self.axes[0] == "latitude" else coordinates

    def _from_geocentric(self, geocentric: np.ndarray) -> np.ndarray:
        origin = self._origin_for(geocentric)
        offsets = geocentric - _convert(self.GEODETIC, self.GEOCENTRIC, origin)
        return np.einsum("...ij,...j->...i", _east_north_up(origin), offsets)

    def _to_geocentric(self, points: np.ndarray) -> np.ndarray:
        origin = self._origin_for(points)
        if points.shape[-1] == 2:
            points = np.concatenate([points, self.level(points, origin[..., 2])[..., None]], -1)
        offsets = np.einsum("...ij,...i->...j", _east_north_up(origin), points)
        return _convert(self.GEODETIC, self.GEOCENTRIC, origin) + offsets


def is_geographic(crs: str) -> bool:
    """Whether ``crs`` counts degrees. One that counts neither degrees nor metres on a map is refused."""
    import pyproj

    try:
        system = pyproj.CRS(crs)
    except pyproj.exceptions.CRSError as error:
        raise ValueError(f"Unknown coordinate system {crs!r}. Give a code such as EPSG:32612.") from error
    system = system.to_2d() if system.is_compound else system  # whose is_vertical is true as well
    if system.is_geocentric or system.is_vertical or system.axis_info[0].unit_name not in ("metre", "degree"):
        raise ValueError(f"{crs!r} is not a map in metres or degrees. Convert the positions to UTM or WGS 84.")
    return system.is_geographic


def may_swap_axes(crs: str, coordinates: np.ndarray) -> bool:
    """Whether ``x`` and ``y`` ``(points, 2)`` on a map may be north and east, although GIS programs mean the reverse.

    They may if the grid's own X points north; or if its northing comes first, and only so are the points on the grid.
    """
    import pyproj

    system = pyproj.CRS(crs)
    first, second = system.axis_info[:2]
    if first.direction not in ("north", "south") or second.direction not in ("east", "west"):
        return False
    if first.abbrev.upper() == "X" or system.area_of_use is None:
        return True
    low, high = np.reshape(system.area_of_use.bounds, (2, 2))
    places = _convert(crs, WGS84, np.stack([coordinates.mean(0), coordinates.mean(0)[::-1]]))
    as_given, swapped = ((places >= low) & (places <= high)).all(1)
    return bool(swapped and not as_given)


def _east_north_up(geodetic: np.ndarray) -> np.ndarray:
    """The three directions at a longitude and latitude, as rows in geocentric axes: ``(..., 3, 3)``."""
    longitude, latitude = np.radians(geodetic[..., 0]), np.radians(geodetic[..., 1])
    east = np.stack([-np.sin(longitude), np.cos(longitude), np.zeros_like(longitude)], -1)
    up = np.stack([np.cos(latitude) * np.cos(longitude), np.cos(latitude) * np.sin(longitude), np.sin(latitude)], -1)
    return np.stack([east, np.cross(up, east), up], -2)


def _convert(source: str | None, target: str | None, points: np.ndarray) -> np.ndarray:
    """``points`` ``(..., 2 or 3)`` in another coordinate system, with NaN where they have no place in it."""
    if source == target:
        return points
    converted = np.stack(_transformer(source, target).transform(*np.moveaxis(points, -1, 0)), -1)
    return np.where(np.isfinite(converted), converted, np.nan)


@cache
def _transformer(source: str, target: str) -> Any:
    import pyproj  # tables in plain metres never need it

    return pyproj.Transformer.from_crs(source, target, always_xy=True)


def unbroken(longitude: np.ndarray, middle: np.ndarray | float) -> np.ndarray:
    """Degrees within half a turn of ``middle``, so that a shape stays whole at the 180th meridian."""
    return middle + (longitude - middle + 180) % 360 - 180
