"""Which sensors are near which, so that a sound costs no more in a large network than in a small one."""

import math
from typing import NamedTuple

import numpy as np

from tdoanet.localize.geometry import Geometry
from tdoanet.model import Deployment

NEAREST = 12  # sensors at which a sound is sought: in a grid, the two rings round its source
WHOLE_ARRAY = 64  # sensors, or 2,016 pairs: the most that are all searched at once


class Neighbours(NamedTuple):
    """A sensor, which comes first, and the working sensors nearest to it."""

    sensors: np.ndarray
    deployment: Deployment  # theirs, on the CPU and in three dimensions
    reach: np.ndarray  # the most frames by which each may lead or lag the first
    tolerance: float  # frames: the standard deviation of a lag


class Neighbourhoods:
    """The `Neighbours` of each sensor, worked out as they are needed. ``rate`` is in frames a second."""

    def __init__(self, deployment: Deployment, working: np.ndarray, rate: float) -> None:
        # A source may be above or below sensors that have no heights, and one outside the bounds is still heard.
        self.deployment = deployment.on_cpu().unbounded().in_three_dimensions()
        self.working, self.rate = working, rate
        self._known: dict[int, Neighbours] = {}

    def __getitem__(self, sensor: int) -> Neighbours:
        if sensor not in self._known:
            sensors = self.by_distance(sensor)[:NEAREST]
            near = self.deployment.take(sensors.tolist())
            geometry = Geometry(near.flatten(()), 1)
            reach = np.ceil(np.r_[0, geometry.limits[0, : near.count - 1].numpy()] * self.rate).astype(int) + 1
            tolerance = math.hypot(1, math.sqrt(2) * float(geometry.tolerance) * self.rate)
            self._known[sensor] = Neighbours(sensors, near, reach, tolerance)
        return self._known[sensor]

    def by_distance(self, sensor: int) -> np.ndarray:
        """This sensor and then all the other working ones."""
        places = self.deployment.sensors.numpy()
        distances = np.linalg.norm(places[self.working] - places[sensor], axis=1)
        return self.working[np.lexsort((self.working != sensor, distances))]


def nearest_sensors(deployment: Deployment) -> np.ndarray:
    """``(sensors, NEAREST or fewer)``: each sensor and those nearest to it."""
    network = Neighbourhoods(deployment, np.arange(deployment.count), 1)
    return np.array([network.by_distance(sensor)[:NEAREST].copy() for sensor in range(deployment.count)])


def is_large(deployment: Deployment) -> bool:
    """Whether there are too many sensors for each sound to use them all."""
    return deployment.count > WHOLE_ARRAY
