"""The measurement model: from a track's state to arrivals. Arrivals are in metres here, as seconds times the speed."""

import math
from typing import NamedTuple

import numpy as np
import torch

from tdoanet.model import Deployment
from tdoanet.tracking.kalman import Mixture

FAR = 100.0  # array sizes: the range at which a bare direction is followed, where every wavefront is flat
HELD = 0.01  # of that range: how closely it is held
NUDGE = 1e-5  # array sizes: the step of the central differences that give a range's gradient
RELINEARISE = 0.02  # of the distance to the nearest sensor: an update that moves further is worked out again
MOST_PASSES = 4


class Detection(NamedTuple):
    """One source's sound in one window."""

    time: float  # seconds: when it reached the sensors, on average
    arrivals: np.ndarray  # (sensors,) metres from any origin; NaN where it was not heard
    std: np.ndarray  # (sensors,) metres
    log_odds: float  # against chance
    clicks: np.ndarray  # seconds, like `time`, of each click; none in a sound that lasts


class MeasurementModel:
    """Points are ``(..., dims)`` metres from the centre of the sensors, without a height that is known."""

    def __init__(self, deployment: Deployment) -> None:
        self.deployment, self.count, self.dims = deployment, deployment.count, deployment.unknowns - 1
        self.speed, self.centre = float(deployment.speed), deployment.centre.numpy()
        self.sensors = deployment.sensors.numpy() - self.centre
        self.size = float(torch.cdist(deployment.sensors, deployment.sensors).max()) or 1.0
        self.late = np.zeros(self.count) if deployment.offsets is None else self.speed * deployment.offsets.numpy()
        self.low, self.high = (
            np.full(self.dims, side) if corner is None else self.from_site(corner.numpy())
            for corner, side in ((deployment.low, -math.inf), (deployment.high, math.inf))
        )
        self._nudges = (
            NUDGE * self.size * np.concatenate([np.zeros((1, self.dims)), np.eye(self.dims), -np.eye(self.dims)])
        )

    def from_site(self, points: np.ndarray) -> np.ndarray:
        return (points - self.centre)[..., : self.dims]

    def to_site(self, points: np.ndarray) -> np.ndarray:
        if self.deployment.height is None:
            return points + self.centre
        return np.concatenate(
            [points + self.centre[:2], np.full_like(points[..., :1], self.deployment.height.item())], -1
        )

    def ranges(self, points: np.ndarray) -> np.ndarray:
        """``(..., sensors)``: the travel times and the sensors' known offsets."""
        return self.speed * self.deployment.travel_times(torch.from_numpy(self.to_site(points))).numpy() + self.late

    def linearise(self, state: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """The arrivals ``(sensors,)`` that a filter's state implies, and their derivative in it."""
        dims = self.dims
        ranges = self.ranges(state[:dims] + self._nudges)
        gradient = (ranges[1 : 1 + dims] - ranges[1 + dims :]).T / (2 * NUDGE * self.size)
        return ranges[0] + state[2 * dims :], np.hstack([gradient, np.zeros_like(gradient), np.eye(self.count)])

    def expect(self, state: Mixture) -> tuple[np.ndarray, np.ndarray]:
        """The arrivals less their mean, and the covariance of those."""
        arrivals, design = self.linearise(state.mean)
        design = design - design.mean(0)
        return arrivals - arrivals.mean(), design @ state.covariance @ design.T

    def update(self, state: Mixture, detection: Detection, far: bool, start: np.ndarray | None = None) -> Mixture:
        """The iterated extended Kalman update, linearised first at the position ``start``.

        Only differences of arrivals are measured, since the time of emission is unknown.
        """
        heard, dims = np.flatnonzero(np.isfinite(detection.arrivals)), self.dims
        differences = np.diff(np.eye(len(heard)), axis=0)
        noise = (differences * detection.std[heard] ** 2) @ differences.T
        if far:
            noise = np.diag(np.append(np.zeros(len(noise)), (HELD * FAR * self.size) ** 2)) + np.pad(noise, (0, 1))
        about = state.mean if start is None else np.concatenate([start, state.mean[dims:]])
        for _ in range(MOST_PASSES):
            arrivals, design = self.linearise(about)
            innovation, design = differences @ (detection.arrivals - arrivals)[heard], differences @ design[heard]
            if far:
                distance = math.sqrt(about[:dims] @ about[:dims])
                innovation = np.append(innovation, FAR * self.size - distance)
                design = np.vstack([design, np.pad(about[:dims] / distance, (0, len(about) - dims))])
            updated = state.updated(innovation + design @ (about - state.mean), design, noise)
            moved, about = (updated.mean - about)[:dims], updated.mean
            if moved @ moved < RELINEARISE**2 * np.square(about[:dims] - self.sensors[:, :dims]).sum(1).min():
                break
        if far:
            return updated
        means = updated.means.copy()
        means[:, :dims] = means[:, :dims].clip(self.low, self.high)
        return Mixture(updated.weights, means, updated.covariances)
