"""Which sensors are near which, so that a sound costs no more in a large network than in a small one."""

import math
from typing import NamedTuple

import numpy as np

from tdoanet.localize.geometry import Geometry
from tdoanet.model import Deployment
from tdoanet.spectrogram import ONSET_FRAME

NEAREST = 12  # sensors at which a sound is sought: in a grid, the two rings round its source
WHOLE_ARRAY = 64  # sensors, or 2,016 pairs: the most that are all searched at once


class Neighbours(NamedTuple):
    """A sensor, which comes first, and the working sensors nearest to it."""

    sensors: np.ndarray
    deployment: Deployment  # theirs, on the CPU and in three dimensions
    reach: np.ndarray  # the most frames by which each may lead or lag the first
    tolerance: float  # frames: the standard deviation of a lag
    travel: int  # the frames that a sound needs to reach the farthest, whatever their clocks show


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
            travel = math.ceil(float(near.travel_times(near.sensors[0]).max()) * self.rate) + 1
            self._known[sensor] = Neighbours(sensors, near, reach, tolerance, travel)
        return self._known[sensor]

    def by_distance(self, sensor: int) -> np.ndarray:
        """This sensor and then all the other working ones."""
        places = self.deployment.sensors.numpy()
        distances = np.linalg.norm(places[self.working] - places[sensor], axis=1)
        return self.working[np.lexsort((self.working != sensor, distances))]


class SmallNodes(NamedTuple):
    """Groups of sensors that a spectrogram cannot tell apart. Where sounds are sought, each is its first sensor."""

    first: np.ndarray  # (sensors,), the first of each one's group

    @classmethod
    def of(cls, deployment: Deployment) -> "SmallNodes":
        geometry, first = Geometry(deployment.on_cpu().flatten(()), 1), np.arange(deployment.count)
        for group in geometry.groups or ():
            first[group] = group[0] if geometry.take(group).crossing < ONSET_FRAME else group
        return cls(first)

    @property
    def sizes(self) -> np.ndarray:
        """``(sensors,)``, of each one's group."""
        return np.bincount(self.first)[self.first]

    def whole(self, sensors: np.ndarray) -> np.ndarray:
        """All the members of the groups of these first sensors, group by group."""
        return np.nonzero(np.asarray(sensors)[:, None] == self.first)[1]


def nearest_sensors(deployment: Deployment, nodes: SmallNodes) -> np.ndarray:
    """``(sensors, NEAREST or fewer)``: each sensor and those nearest to it. A small node counts as its first."""
    network = Neighbourhoods(deployment, np.unique(nodes.first), 1)
    return np.array([network.by_distance(sensor)[:NEAREST].copy() for sensor in nodes.first])


def is_large(deployment: Deployment) -> bool:
    """Whether there are too many sensors for each sound to use them all."""
    return deployment.count > WHOLE_ARRAY
