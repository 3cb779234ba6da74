"""How long a signal takes from a source to a sensor.

Rays are straight, at one speed c, in a uniform horizontal wind w. To first order in the Mach number |w| / c, the
travel time from p to s is

    |s − p| / c − w · (s − p) / c².

The next order is 0.1% of it in a wind of 10 m/s. The wind's term is a part that belongs to the sensor, which acts as
a clock offset, less a part that belongs to the source, which only moves the emission time.

On the globe, x, y and z are east, north and up at an origin of latitude φ. A level surface through that origin is

    x² + y² + z² + 2Rz + k (y cos φ + z sin φ)² = 0,

where R is its radius of curvature towards the east, and k the second eccentricity squared.
"""

import torch
from torch import Tensor

from tdoanet.geometry import dot

EQUATOR, ECCENTRICITY_SQUARED = 6_378_137.0, 6.694_379_990_14e-3  # of WGS 84; the radius is in metres


def rays(points: Tensor, sensors: Tensor, axis: int = -1, off_plane: Tensor | None = None) -> tuple[Tensor, Tensor]:
    """The vectors from ``sensors`` to ``points``, and their lengths. Both have their coordinates along ``axis``.

    ``off_plane`` is the squared distance along a coordinate that they lack. A length's gradient is the vector over it.
    """
    vectors = points - sensors
    return vectors, dot(vectors, vectors, axis).add_(1e-30 if off_plane is None else off_plane).sqrt_()


def wind_delay(points: Tensor, speed: Tensor, wind: Tensor, axis: int = -1) -> Tensor:
    """The seconds that the wind adds to a signal's travel along the vectors ``points``: negative downwind."""
    level, wind = torch.broadcast_tensors(points.narrow(axis, 0, 2), wind)
    return -dot(level, wind, axis) / (speed * speed)


def level_surface(points: Tensor, earth: Tensor, height: Tensor | float) -> tuple[Tensor, Tensor, Tensor]:
    """The z of the level surface that lies ``height`` over the origin, at the x and y of ``(..., 2 or 3)`` points.

    ``earth`` is ``(..., 2)``, the origin's latitude and height. Also returns the slope ``(..., 2)``, and R.
    """
    (x, y), latitude = points[..., :2].unbind(-1), earth[..., 0].deg2rad()
    sin, cos = latitude.sin(), latitude.cos()
    normal = EQUATOR * (1 - ECCENTRICITY_SQUARED * sin**2).rsqrt()
    radius = normal + earth[..., 1] + height
    k = ECCENTRICITY_SQUARED / (1 - ECCENTRICITY_SQUARED) * normal / radius
    linear, constant = radius + k * y * cos * sin, x**2 + y**2 + k * (y * cos) ** 2
    # Points far past the edge of the globe are only ever tried, and need no more than finite answers.
    root = (linear**2 - (1 + k * sin**2) * constant).maximum((radius / 4) ** 2).sqrt()
    z = (-constant / (linear.abs() + root)).maximum(-radius)
    slope = -torch.stack(torch.broadcast_tensors(x, y + k * cos * (y * cos + z * sin)), -1) / root[..., None]
    return z + height, slope, radius


def level_rays(points: Tensor, sensors: Tensor, earth: Tensor, height: Tensor) -> tuple[Tensor, Tensor]:
    """`rays` to sources that keep to a level surface, whatever their z. The gradient is along that surface."""
    z, slope, _ = level_surface(points, earth, height)
    across, up = points[..., :2] - sensors[..., :2], (z - sensors[..., 2]).unsqueeze(-1)
    return torch.cat([across + up * slope, 0 * up], -1), torch.cat([across, up], -1).norm(dim=-1)


def ground_rays(points: Tensor, sensors: Tensor, earth: Tensor) -> tuple[Tensor, Tensor]:
    """`rays` that follow the ground from place to place. A third coordinate is a height over that ground."""
    (z, slope, radius), (sensor_z, _, _) = (level_surface(each, earth, 0.0) for each in (points, sensors))
    vectors, up = points - sensors, (z - sensor_z).unsqueeze(-1)
    across, over = vectors[..., :2], vectors[..., 2:]
    sine = (torch.cat([across, up], -1).norm(dim=-1, keepdim=True) / (2 * radius[..., None])).clamp(min=1e-30)
    angle = sine.clamp(max=3 / 4).asin()
    stretch = angle / angle.sin()  # of the arc over its chord
    lengths = torch.cat([2 * radius[..., None] * sine * stretch, over], -1).norm(dim=-1)
    return torch.cat([(across + up * slope) * stretch / angle.cos(), over], -1), lengths
