"""How loud a sound is at the array, and one metre from its source. 0 dB is a root mean square of full scale."""

import math

import numpy as np
from scipy import ndimage

from tdoanet.geometry import SOUND_AT_ZERO_CELSIUS, ZERO_CELSIUS

ACTIVE_MARGIN = 15.9  # dB under a sound's level, down to which a moment is part of it, as in ITU-T P.56
HUMIDITY = 60.0  # percent, for the air's absorption, which the sensors' levels then correct
ABSORPTION_STD = 0.5  # of that absorption, as a share of it: the range of everyday humidities
LEVEL_STD = 0.1  # dB to which even the best sensors agree


def active_level(powers: np.ndarray, bridge: int) -> float:
    """Decibels of the mean of frames' ``powers`` while the sound lasts. A pause of under ``bridge`` frames counts."""
    if not powers.any():
        return math.nan
    ranked = np.sort(powers)[::-1]
    means = ranked.cumsum() / np.arange(1, len(ranked) + 1)
    is_within = np.append(ranked > means * 10 ** (-ACTIVE_MARGIN / 10), False)
    is_on = np.pad(powers >= ranked[is_within.argmin() - 1], bridge)
    return 10 * math.log10(powers[ndimage.binary_closing(is_on, np.ones(bridge))[bridge:-bridge]].mean())


def absorption(hertz: float, speed: float, salinity: float | None) -> float:
    """Decibels a metre, in the air or water that has this ``speed``, and else 0.

    Air follows ISO 9613-1 at sea level, and water Thorp's formula, whose relaxations are those of its salts.

    >>> round(1000 * absorption(8000, 343.2, None)), round(1000 * absorption(100_000, 1500, 35))
    (89, 34)
    """
    if math.isclose(speed, 1500, rel_tol=0.1):
        squared, salt = (hertz / 1000) ** 2, 1 if salinity is None or math.isnan(salinity) else salinity / 35
        return 1e-3 * squared * (salt * (0.11 / (1 + squared) + 44 / (4100 + squared)) + 2.75e-4)
    if not math.isclose(speed, SOUND_AT_ZERO_CELSIUS, rel_tol=0.15):
        return 0.0
    kelvin = ZERO_CELSIUS * (speed / SOUND_AT_ZERO_CELSIUS) ** 2
    warmth, vapour = kelvin / 293.15, HUMIDITY * 10 ** (4.6151 - 6.8346 * (273.16 / kelvin) ** 1.261)
    oxygen = 24 + 4.04e4 * vapour * (0.02 + vapour) / (0.391 + vapour)
    nitrogen = warmth**-0.5 * (9 + 280 * vapour * math.exp(-4.17 * (warmth ** (-1 / 3) - 1)))
    gases = (0.01275, 2239.1, oxygen), (0.1068, 3352.0, nitrogen)
    relaxation = sum(size * math.exp(-heat / kelvin) / (pitch + hertz**2 / pitch) for size, heat, pitch in gases)
    return 8.686 * hertz**2 * (1.84e-11 * warmth**0.5 + warmth**-2.5 * relaxation)


def source_level(levels: np.ndarray, ranges: np.ndarray, weights: np.ndarray, per_metre: float) -> float:
    """Decibels at 1 m, from each sensor's, for spherical spreading and about this absorption.

    The absorption is refitted as far as the sensors' differing ranges show it above their scatter.
    """
    weights = weights / weights.sum()
    spread = levels + 20 * np.log10(ranges) + per_metre * (ranges - 1)
    level, distance = weights @ spread, weights @ ranges
    farther, louder, count = ranges - distance, spread - level, 1 / (weights @ weights)
    if count <= 2 or not (width := weights @ farther**2):
        return float(level)
    slope = weights @ (farther * louder) / width
    scatter = weights @ (louder - slope * farther) ** 2 * count / (count - 2) + LEVEL_STD**2
    doubt = (ABSORPTION_STD * per_metre) ** 2
    return float(level - min(slope * doubt / (doubt + scatter / (count * width)), per_metre) * (distance - 1))
