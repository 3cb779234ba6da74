"""The transition model, and a Kalman filter that does not know how freely its source moves.

The model is that of nearly constant velocity (Bar-Shalom, Li and Kirubarajan, 2001, section 6.2).
Along each axis the acceleration is white noise of spectral density q, in m²/s³, so the velocity is a random walk. Over
a time t, the state (position, velocity) moves by F = [[1, t], [0, 1]] and gains the covariance

    Q = q · [[t³/3, t²/2], [t²/2, t]].

The smoother estimates q. The filter has interacting multiple models (Blom and Bar-Shalom, 1988), which differ only in
q, and the measurements decide which of them count.

The state is the position, the velocity and, where arrivals are followed, the metres by which each sensor hears this
source late. Those biases come from the survey, the clocks and bent paths, and change only as the source moves.
"""

import math
from functools import cached_property

import numpy as np

DENSITIES = 10.0 ** np.arange(-5, 1)  # of the square of the top speed, each second: from nearly straight to erratic
FIRST_SPEEDS = np.geomspace(0.25, 1, len(DENSITIES))  # of the top speed: the spread of each model's first velocity
SWITCH = 0.02  # the chance of passing to each neighbouring model between two measurements
VERTICAL = 0.1  # of the horizontal variances: most sources keep about level, and the models make up for the others
OVERHEAD = 0.2  # radians from the zenith, within which the azimuth's rate means little
BIAS_TIME = 30.0  # s in which wind and temperature renew the biases of a source that stands still

_SWITCHES = SWITCH * (np.eye(len(DENSITIES), k=1) + np.eye(len(DENSITIES), k=-1))
_SWITCHES += np.diag(1 - _SWITCHES.sum(1))


def transition(elapsed: np.ndarray | float) -> np.ndarray:
    """F for one axis, ``(..., 2, 2)``."""
    return np.eye(2) + np.multiply.outer(elapsed, [[0, 1], [0, 0]])


def process_noise(elapsed: np.ndarray | float) -> np.ndarray:
    """Q / q for one axis, ``(..., 2, 2)``. Time may also run backwards."""
    powers = np.array([[3, 2], [2, 1]])
    return np.power.outer(elapsed, powers) * np.sign(elapsed)[..., None, None] / powers


def on_axes(matrices: np.ndarray, axes: np.ndarray) -> np.ndarray:
    """``(..., 2, 2)`` matrices for a state of the positions, then the velocities, with each axis's factor."""
    blocks = matrices[..., :, None, :, None] * np.diag(axes)[:, None]
    return blocks.reshape(*matrices.shape[:-2], 2 * len(axes), 2 * len(axes))


class Mixture:
    """A Gaussian for each model: ``(models,)`` weights, ``(models, n)`` means and ``(models, n, n)`` covariances.

    ``evidence`` is the log density of the measurement that led to it.
    """

    def __init__(self, weights: np.ndarray, means: np.ndarray, covariances: np.ndarray, evidence: float = 0.0) -> None:
        self.weights, self.means, self.covariances, self.evidence = weights, means, covariances, evidence
        self.mean = weights @ means

    @cached_property
    def covariance(self) -> np.ndarray:
        apart = self.means - self.mean
        own = self.weights @ self.covariances.reshape(len(apart), -1)
        return own.reshape(len(self.mean), -1) + (apart.T * self.weights) @ apart

    def switched(self) -> "Mixture":
        """After each model has had its chance to give way to a neighbour."""
        weights = _SWITCHES @ self.weights
        shares, apart = _SWITCHES * self.weights / weights[:, None], self.means - self.mean
        moments, means = self.covariances + apart[:, :, None] * apart[:, None], shares @ apart
        moments = (shares @ moments.reshape(len(apart), -1)).reshape(moments.shape)
        return Mixture(weights, self.mean + means, moments - means[:, :, None] * means[:, None])

    def updated(self, innovation: np.ndarray, design: np.ndarray, noise: np.ndarray) -> "Mixture":
        """Given a measurement that exceeds its value at `mean` by ``innovation``, with the derivative ``design``."""
        innovations = innovation - (self.means - self.mean) @ design.T
        cross = design @ self.covariances
        spreads = cross @ design.T + noise
        solved = np.linalg.solve(spreads, np.concatenate([cross, innovations[..., None]], 2))
        changes = cross.mT @ solved
        costs = (innovations * solved[..., -1]).sum(1) + np.linalg.slogdet(spreads)[1]
        least, covariances = costs.min(), self.covariances - changes[..., :-1]
        weights = self.weights * np.exp((least - costs) / 2) + 1e-30
        evidence = math.log(total := weights.sum()) - (least + len(innovation) * math.log(2 * math.pi)) / 2
        return Mixture(weights / total, self.means + changes[..., -1], (covariances + covariances.mT) / 2, evidence)


class Filter:
    """The estimate after the last measurement. Positions count from the centre of the sensors.

    Args:
        position, covariance: ``(dims,)`` metres and ``(dims, dims)`` metres², at ``time`` seconds.
        top_speed: a speed that the source is not expected to exceed by much, in metres a second.
        far: whether only the direction is followed. The source then moves on a sphere round the sensors.
        biases: ``(sensors,)`` metres, their standard deviations.
        reach: the metres over which the source ranges. Once it has moved so far, its paths and their biases are new.
    """

    def __init__(
        self,
        time: float,
        position: np.ndarray,
        covariance: np.ndarray,
        top_speed: float,
        far: bool,
        biases: np.ndarray | None = None,
        reach: float = math.inf,
    ) -> None:
        self.time, self.top_speed, self.far, self.dims, self.reach = time, top_speed, far, len(position), reach
        self.variances = np.zeros(0) if biases is None else biases**2
        self._predicted: tuple[float, Mixture, Mixture] | None = None
        dims, models = self.dims, len(DENSITIES)
        self.axes = top_speed**2 * np.array([1, 1, VERTICAL][:dims])
        covariances = np.tile(np.diag(np.concatenate([np.zeros(2 * dims), self.variances])), (models, 1, 1))
        covariances[:, :dims, :dims] = covariance
        covariances[:, dims : 2 * dims, dims : 2 * dims] = FIRST_SPEEDS[:, None, None] ** 2 * np.diag(self.axes)
        mean = np.concatenate([position, np.zeros(dims + len(self.variances))])
        self.state = Mixture(np.full(models, 1 / models), np.tile(mean, (models, 1)), covariances)

    def predict(self, time: float) -> Mixture:
        if self._predicted is None or self._predicted[:2] != (time, self.state):
            self._predicted = time, self.state, self._predict(time)
        return self._predicted[2]

    def _predict(self, time: float) -> Mixture:
        state, dims, elapsed = self.state, self.dims, time - self.time
        position, velocity = state.mean[:dims], state.mean[dims : 2 * dims]
        kept = math.exp(-abs(elapsed) / BIAS_TIME - (velocity @ velocity) * (elapsed / self.reach) ** 2)
        matrix, step = kept * np.eye(len(state.mean)), on_axes(transition(elapsed), np.ones(dims))
        if (
            self.far
        ):  # a straight line would leave the sphere, so the model holds in a frame that turns with the azimuth
            level = position[:2] @ position[:2] + OVERHEAD**2 * (position @ position)
            angle = elapsed * (position[0] * velocity[1] - position[1] * velocity[0]) / level
            turn, (cos, sin) = np.eye(dims), (math.cos(angle), math.sin(angle))
            turn[:2, :2], step[:2, :2] = [[cos, -sin], [sin, cos]], [[1, angle], [-angle, 1]]
            step = np.kron(np.eye(2), turn) @ step
        matrix[: 2 * dims, : 2 * dims] = step
        covariances = matrix @ state.covariances @ matrix.T
        noise = on_axes(process_noise(elapsed), self.axes)
        covariances[:, : 2 * dims, : 2 * dims] += DENSITIES[:, None, None] * noise
        if len(self.variances):
            covariances[:, 2 * dims :, 2 * dims :] += np.diag((1 - kept**2) * self.variances)
        return Mixture(state.weights, state.means @ matrix.T, covariances)

    def moving(self, velocity: np.ndarray) -> "Filter":
        """Itself, with this first guess of the velocity."""
        means = self.state.means.copy()
        means[:, self.dims : 2 * self.dims] = velocity
        self.state = Mixture(self.state.weights, means, self.state.covariances)
        return self

    def resume(self, old: "Filter") -> None:
        """Take over what an earlier filter learned of how freely the same source moves."""
        weights = self.state.weights * old.state.weights + 1e-30
        self.state = Mixture(weights / weights.sum(), self.state.means, self.state.covariances)

    def accept(self, time: float, state: Mixture) -> None:
        self.time, self.state = time, state.switched()
