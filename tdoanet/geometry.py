"""Dot products, sensor pairs, range differences and propagation speeds."""

import math
from typing import TypeVar

import numpy as np
import torch
from torch import Tensor

SPEED_OF_LIGHT = 299_792_458.0  # m/s, in vacuum
ZERO_CELSIUS = 273.15  # K
SOUND_AT_ZERO_CELSIUS = 331.3  # m/s, in dry air
# The share of water in saturated air at 0 °C, and the constants of its rise with the temperature (Magnus).
SATURATION, MAGNUS = 6.03e-3, (17.625, 243.04)
VAPOUR_GAIN = 0.16  # the relative rise in speed for each share of water, from the gases' masses and heat capacities
PLANE_WAVE_WIDTHS = 1000  # From so many widths of the array away, every wave is flat.
LARGE_ARRAY = 16  # Of more sensors than this, a sample of the pairs says nearly all that they know.
LONG_TERM = 2048  # numbers in each term of a sum, from which a loop over the terms costs less than it saves

Temperature = TypeVar("Temperature", float, np.ndarray, Tensor)


def dot(first: Tensor, second: Tensor, axis: int = 0) -> Tensor:
    """The sum of the products along ``axis`` of ``first``, which has all the axes. Both have its full length."""
    if first.numel() < LONG_TERM * first.shape[axis] or not first.is_cpu:
        return (first * second).sum(axis)
    terms = zip(first.unbind(axis), second.unbind(axis % first.ndim - first.ndim), strict=True)
    total = torch.mul(*next(terms))
    for factors in terms:  # all the products at once would not fit in the cache
        total.addcmul_(*factors)
    return total


def all_pairs(sensors: int, device: torch.device | None = None) -> Tensor:
    """Every ``(i, j)`` with ``i < j``, in lexicographic order: ``(pairs, 2)``."""
    return torch.triu_indices(sensors, sensors, 1, device=device).T


def some_pairs(sensors: int, device: torch.device | None = None) -> Tensor:
    """Like `all_pairs`, but in a large array each sensor has only some partners, spread evenly over the others.

    >>> [len(some_pairs(sensors)) for sensors in (8, 16, 20, 80)]
    [28, 120, 120, 320]
    """
    pairs, steps = all_pairs(sensors, device), max(4, math.ceil(math.comb(LARGE_ARRAY, 2) / sensors))
    if sensors <= LARGE_ARRAY:
        return pairs
    gaps = torch.linspace(1, (sensors - 1) // 2, steps, device=device).round().long()
    gaps[1] -= gaps[1] % 2  # Odd gaps alone would never pair two sensors of the even half, or two of the odd.
    return pairs[torch.isin(pairs.diff()[:, 0], torch.cat([gaps, sensors - gaps]))]


def range_differences(positions: Tensor, sensors: Tensor, pairs: Tensor) -> Tensor:
    """``|p - s_i| - |p - s_j|`` in metres: ``(..., dims)`` and ``(..., sensors, dims)`` give ``(..., pairs)``."""
    ranges = torch.linalg.vector_norm(positions.unsqueeze(-2) - sensors, dim=-1)
    return ranges[..., pairs[:, 0]] - ranges[..., pairs[:, 1]]


def toward(sensors: np.ndarray, azimuth: np.ndarray | float, elevation: np.ndarray | float) -> np.ndarray:
    """Points ``(..., dims)`` that stand for these directions, in degrees, from ``(sensors, dims)``."""
    azimuth, elevation = np.radians(azimuth), np.radians(elevation)
    units = np.stack([np.cos(azimuth) * np.cos(elevation), np.sin(azimuth) * np.cos(elevation), np.sin(elevation)], -1)
    return sensors.mean(0) + PLANE_WAVE_WIDTHS * np.ptp(sensors, axis=0).max() * units[..., : sensors.shape[1]]


def speed_in_water(temperature: Temperature, salinity: float) -> Temperature:
    """The speed of sound near the surface, in metres a second, at °C and a ``salinity`` in parts a thousand.

    This is Coppens's formula (J. Acoust. Soc. Am. 69, 862), for 0 to 35 °C. Each metre of depth adds 0.016 m/s.

    >>> round(speed_in_water(20.0, 0), 1), round(speed_in_water(10.0, 35), 1)
    (1482.4, 1489.8)
    """
    tens = temperature / 10
    at_sea = 1449.05 + 45.7 * tens - 5.21 * tens**2 + 0.23 * tens**3
    return at_sea + (1.333 - 0.126 * tens + 0.009 * tens**2) * (salinity - 35)


def speed_of_sound(temperature: Temperature, humidity: Temperature | float = 0.0) -> Temperature:
    """The speed of sound in air, in metres a second, at ``temperature`` in °C and a relative ``humidity`` in percent.

    Water vapour is lighter than air. Its share of the molecules follows from Magnus's formula, at sea level.

    >>> round(speed_of_sound(20.0), 1), round(speed_of_sound(20.0, 50), 1)
    (343.2, 343.8)
    """
    if torch.as_tensor(temperature <= -ZERO_CELSIUS).any():
        raise ValueError(f"temperature must be in °C and above absolute zero, got {temperature!r:.80}.")
    vapour = humidity / 100 * SATURATION * math.e ** (MAGNUS[0] * temperature / (MAGNUS[1] + temperature))
    return SOUND_AT_ZERO_CELSIUS * (1 + temperature / ZERO_CELSIUS) ** 0.5 * (1 + VAPOUR_GAIN * vapour)
