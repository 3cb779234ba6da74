from dataclasses import dataclass

import numpy as np
import pytest


@dataclass
class Planted:
    """A network with known faults, and what its clocks read. It uses none of the package."""

    sensors: np.ndarray
    survey: np.ndarray
    sources: np.ndarray
    times: np.ndarray
    arrivals: np.ndarray  # counted from `times`
    travel: np.ndarray  # (events, sensors)
    offsets: np.ndarray
    speed: float
    std: float

    def clock_errors(self, found):
        """(events, sensors) seconds, without what all clocks share; and the stated std."""
        sensor, readings = np.arange(len(self.sensors)), self.times[:, None] + self.travel + self.offsets
        fitted = found.clocks.offset_at_reading(sensor, readings)
        errors, std = fitted - self.offsets, found.clocks.std(sensor, readings - fitted)
        return errors - np.median(errors, 1, keepdims=True), std

    def shape_error(self, found):
        """RMS metres, after the best rigid motion or reflection."""
        a, b = (x - x.mean(0) for x in (found.deployment.sensors.numpy(), self.sensors))
        left, _, right = np.linalg.svd(a.T @ b)
        return np.sqrt(((a @ left @ right - b) ** 2).sum(1).mean())


def planted(
    seed=0, sensors=10, events=200, dims=2, size=100.0, speed=343.0, noise=0.03, span=3600.0, offset=0.0, drift=0.0,
    wander=0.0, jumps=(), survey=0.0, outliers=0.0, missing=0.0, spots=None, flat=False,
):  # fmt: skip
    """`noise` and `survey` are metres. `jumps` are (sensor, share of the span, seconds)."""
    rng, extent = np.random.default_rng(seed), np.array([size, size, size / (50 if flat else 2)])[:dims]
    placed, sources = rng.random((sensors, dims)) * extent, rng.random((spots or events, dims)) * extent
    sources, times = sources[np.arange(events) % len(sources)], np.sort(rng.random(events)) * span
    travel = np.linalg.norm(sources[:, None] - placed, axis=2) / speed
    at = times[:, None] + travel
    offsets = rng.uniform(-offset, offset, sensors) + rng.uniform(-drift, drift, sensors) * at
    offsets += wander * np.sin(2 * np.pi * (at / span * rng.uniform(1, 2, sensors) + rng.random(sensors)))
    for sensor, share, seconds in jumps:
        offsets[times > share * span, sensor] += seconds
    late = rng.normal(0, noise, at.shape) + (rng.random(at.shape) < outliers) * rng.uniform(0, size / 5, at.shape)
    arrivals = np.where(rng.random(at.shape) < missing, np.nan, travel + offsets + late / speed)
    surveyed = placed + rng.normal(0, survey, placed.shape) * [1, 1, 0.1 if flat else 1][:dims]
    return Planted(placed, surveyed, sources, times, arrivals, travel, offsets, speed, noise / speed)


@pytest.fixture
def plant():
    return planted
