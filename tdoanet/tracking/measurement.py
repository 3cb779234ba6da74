"""The measurement model: from a track's state to arrivals. Arrivals are in metres here, as seconds times the speed."""

import math
from typing import NamedTuple

import numpy as np
import torch

from tdoanet.model import Deployment
from tdoanet.tracking.kalman import Mixture

FAR = 100.0  # array sizes: the range at which a bare direction is followed, where every wavefront is flat
HELD = 0.01  # of that range: how closely it is held
FLAT = 0.02  # of the array's width: an axis along which it is thinner shows nothing
NUDGE = 1e-5  # array sizes: the step of the central differences that give a range's gradient
RELINEARISE = 0.02  # of the distance to the nearest sensor: an update that moves further is worked out again
MOST_PASSES = 2  # besides one for each sensor
SEEN = 0.02  # metres by which arrivals must differ for each metre that the source moves, for that axis to be seen
OUTLIER = 4.0  # standard deviations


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
        self.patterns, self.widths, self.axes = np.linalg.svd(self.sensors)
        self.seen = int((self.widths > FLAT * self.widths[0]).sum())  # axes along which the sensors are spread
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

    def update(self, state: Mixture, detection: Detection, far: bool) -> tuple[Mixture, bool]:
        """The iterated extended Kalman update, and whether the arrivals that it kept fit the prediction.

        Only differences of arrivals are measured, since the time of emission is unknown.
        """
        heard, dims = np.flatnonzero(np.isfinite(detection.arrivals)), self.dims
        about, fits = state.mean, False
        for _ in range(MOST_PASSES + len(heard)):
            arrivals, design = self.linearise(about)
            differences = np.diff(np.eye(len(heard)), axis=0)
            noise = (differences * detection.std[heard] ** 2) @ differences.T
            innovation, design = differences @ (detection.arrivals - arrivals)[heard], differences @ design[heard]
            if far:
                distance = math.sqrt(about[:dims] @ about[:dims])
                innovation = np.append(innovation, FAR * self.size - distance)
                design = np.vstack([design, np.append(about[:dims] / distance, np.zeros(len(about) - dims))])
                noise, differences = np.pad(noise, (0, 1)), np.pad(differences, ((0, 1), (0, 0)))
                noise[-1, -1] = (HELD * FAR * self.size) ** 2
            innovation += design @ (about - state.mean)
            updated = state.updated(innovation, design, noise)
            moved, about = (updated.mean - about)[:dims], updated.mean
            if moved @ moved > RELINEARISE**2 * np.square(about[:dims] - self.sensors[:, :dims]).sum(1).min():
                continue
            # An arrival that is far off, and accounts for most of the misfit, is left out.
            precision = np.linalg.inv(design @ state.covariance @ design.T + noise)
            gains = (innovation @ precision @ differences) ** 2 / (differences * (precision @ differences)).sum(0)
            misfit = innovation @ precision @ innovation
            if len(heard) <= dims + 2 or gains.max() < max(OUTLIER**2, misfit / 3):
                fits = misfit < OUTLIER**2 + 3 * len(heard)
                break
            heard = np.delete(heard, gains.argmax())
        if far:
            return self._unmirrored(updated), fits
        # Biases that look like a move of the source are taken for one, so that no mistake lives on in them.
        gradient = self.linearise(about)[1][:, :dims]
        gradient = gradient - gradient.mean(0)
        means = updated.means.copy()
        moves = means[:, 2 * dims :] @ gradient @ np.linalg.inv(gradient.T @ gradient + SEEN**2 * np.eye(dims))
        means[:, :dims] = (means[:, :dims] + moves).clip(self.low, self.high)
        means[:, 2 * dims :] -= moves @ gradient.T
        return Mixture(updated.weights, means, updated.covariances), fits

    def _unmirrored(self, state: Mixture) -> Mixture:
        """A flat array hears a direction and its mirror image alike, so all tracks keep to one side of it."""
        dims, normal = self.dims, self.axes[-1]
        if self.seen == len(normal) or dims < len(normal) or state.mean[:dims] @ normal >= 0:
            return state
        mirror = np.eye(len(state.mean))
        mirror[: 2 * dims, : 2 * dims] -= 2 * np.kron(np.eye(2), np.outer(normal, normal))
        return Mixture(state.weights, state.means @ mirror, mirror @ state.covariances @ mirror)
