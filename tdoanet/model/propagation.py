"""How long a signal takes from a source to a sensor.

Rays are straight, at one speed c, in a uniform horizontal wind w. To first order in the Mach number |w| / c, the
travel time from p to s is

    |s − p| / c − w · (s − p) / c².

The next order is 0.1% of it in a wind of 10 m/s. The wind's term is a part that belongs to the sensor, which acts as
a clock offset, less a part that belongs to the source, which only moves the emission time.
"""

from torch import Tensor

from tdoanet.geometry import dot


def rays(points: Tensor, sensors: Tensor, axis: int = -1, lift: Tensor | None = None) -> tuple[Tensor, Tensor]:
    """The vectors from ``sensors`` to ``points``, and their lengths. Both have their coordinates along ``axis``.

    ``lift`` is the squared distance along any coordinate that they lack. A length's gradient is the vector over it.
    """
    vectors = points - sensors
    return vectors, dot(vectors, vectors, axis).add_(1e-30 if lift is None else lift).sqrt_()


def wind_delay(points: Tensor, speed: Tensor, wind: Tensor, axis: int = -1) -> Tensor:
    """The seconds that the wind adds to a signal's travel along the vectors ``points``: negative downwind."""
    return -(points.narrow(axis, 0, 2) * wind).sum(axis) / (speed * speed)
