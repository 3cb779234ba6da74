"""The measurement model: from a track's state to arrivals. Arrivals are in metres here, as seconds times the speed."""

import math
from typing import NamedTuple

import numpy as np
import torch

from tdoanet.localize.directions import array_axes
from tdoanet.model import Deployment
from tdoanet.solvers import Status, solve
from tdoanet.solvers.far_field import VAGUE_DIRECTION
from tdoanet.tracking.kalman import Filter, Mixture

DIRECTION_SIZES = 100.0  # A bare direction is followed at this many array sizes, where every wavefront is flat.
RANGE_HELD = 0.01  # of that range: how closely it is held
RELINEARISE = 0.02  # of the distance to the nearest sensor: an update that moves further is worked out again
MOST_PASSES = 2  # besides one for each sensor
LEAST_GRADIENT = 0.02  # An axis is seen if a metre's move along it changes the arrivals by so many metres.
OUTLIER = 4.0  # standard deviations
TOP_TURN, TOP_MACH = 0.5, 0.03  # A fast source moves by this share of its range a second, or of the signal's speed.


class Detection(NamedTuple):
    """One source's sound in one window."""

    time: float  # seconds: when it reached the sensors, on average
    arrivals: np.ndarray  # (sensors,) metres from any origin; NaN where it was not heard
    std: np.ndarray  # (sensors,) metres
    log_odds: float  # against chance
    clicks: np.ndarray  # seconds, like `time`, of each click; none in a sound that lasts


class MeasurementModel:
    """Points are ``(..., dims)`` metres from the centre of the sensors, without a height that is known.

    ``biases`` are the ``(sensors,)`` metres by which each may hear a source late for as long as that stays put.
    """

    def __init__(self, deployment: Deployment, biases: np.ndarray) -> None:
        self.deployment, self.count, self.dims = deployment, deployment.count, deployment.unknowns - 1
        self.speed, self.centre, self.biases = float(deployment.speed), deployment.centre.numpy(), biases
        self.sensors = deployment.sensors.numpy() - self.centre
        self.size = float(torch.pdist(deployment.sensors).max()) or 1.0
        _, self.widths, axes = array_axes(self.sensors[:, : self.dims])
        is_flat = len(self.widths) < self.dims and (self.dims == deployment.dims or len(self.widths) == 1)
        self.normal = axes[-1] if is_flat else None
        late = deployment.lateness()
        self.late = np.zeros(self.count) if late is None else self.speed * late.numpy()
        self.low, self.high = (
            np.full(self.dims, side) if corner is None else self.from_site(corner.numpy())
            for corner, side in ((deployment.low, -math.inf), (deployment.high, math.inf))
        )

    def from_site(self, points: np.ndarray) -> np.ndarray:
        return (points - self.centre)[..., : self.dims]

    def to_site(self, points: np.ndarray) -> torch.Tensor:
        return self.deployment.at_height(torch.from_numpy(points + self.centre[: self.dims]))

    def ranges(self, points: np.ndarray) -> np.ndarray:
        """``(..., sensors)``: the travel times and the sensors' known offsets."""
        return self.speed * self.deployment.arrivals(self.to_site(points)).numpy()

    def linearise(self, state: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """The arrivals ``(sensors,)`` that a filter's state implies, and their derivative in it."""
        times, gradient = self.deployment.travel(self.to_site(state[: self.dims]))
        times = times if self.deployment.offsets is None else times + self.deployment.offsets
        gradient = self.speed * gradient.numpy()[:, : self.dims]
        design = np.concatenate([gradient, np.zeros_like(gradient), np.eye(self.count)], 1)
        return self.speed * times.numpy() + state[2 * self.dims :], design

    def place(self, detection: Detection) -> np.ndarray | None:
        """The position that one detection gives on its own, if it gives one."""
        std = np.hypot(detection.std, self.biases) / self.speed
        fix = solve(self.deployment, arrivals=detection.arrivals / self.speed, std=std, std_dof=0)
        return self.from_site(fix.position.numpy()) if fix.status in (Status.OK, Status.AMBIGUOUS) else None

    def start(
        self, detection: Detection, position: np.ndarray, velocity: np.ndarray | None = None, far: bool = False
    ) -> Filter:
        """A filter from one detection near ``position``. It follows only the direction if that hides the range."""
        distance, furthest = float(np.linalg.norm(position)) + 1e-9 * self.size, DIRECTION_SIZES * self.size
        if far := far or distance > furthest or self.count <= self.dims:
            position, distance = position * (furthest / distance), furthest
        reach = max(distance, self.size)
        speed = TOP_TURN * reach if far else min(TOP_TURN * reach, TOP_MACH * self.speed)
        born = Filter(detection.time, position, (reach / 2) ** 2 * np.eye(self.dims), speed, far, self.biases, reach)
        born.state = self.update(born.state, detection, far)[0]
        if not far and self.lacks_range(born):
            return self.start(detection, position, velocity, True)
        return born if velocity is None else born.moving(velocity)

    def lacks_range(self, filter: Filter) -> bool:
        position, covariance = filter.state.mean[: self.dims], filter.state.covariance[: self.dims, : self.dims]
        square = position @ position
        return bool(square > self.size**2 and position @ covariance @ position > (VAGUE_DIRECTION * square) ** 2)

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
                innovation = np.append(innovation, DIRECTION_SIZES * self.size - distance)
                design = np.vstack([design, np.append(about[:dims] / distance, np.zeros(len(about) - dims))])
                noise, differences = np.pad(noise, (0, 1)), np.pad(differences, ((0, 1), (0, 0)))
                noise[-1, -1] = (RANGE_HELD * DIRECTION_SIZES * self.size) ** 2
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
        moves = (
            means[:, 2 * dims :] @ gradient @ np.linalg.inv(gradient.T @ gradient + LEAST_GRADIENT**2 * np.eye(dims))
        )
        means[:, :dims] = (means[:, :dims] + moves).clip(self.low, self.high)
        means[:, 2 * dims :] -= moves @ gradient.T
        return Mixture(updated.weights, means, updated.covariances), fits

    def _unmirrored(self, state: Mixture) -> Mixture:
        """A flat array hears a direction and its mirror image alike, so all tracks keep to one side of it."""
        dims, normal = self.dims, self.normal
        if normal is None or state.mean[:dims] @ normal >= 0:
            return state
        mirror = np.eye(len(state.mean))
        mirror[: 2 * dims, : 2 * dims] -= 2 * np.kron(np.eye(2), np.outer(normal, normal))
        return Mixture(state.weights, state.means @ mirror, mirror @ state.covariances @ mirror)
