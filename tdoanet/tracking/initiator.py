"""Birth: where a new track starts, and whether it is a source that was lost."""

import math
from collections.abc import Sequence

import numpy as np
import torch

from tdoanet.localize.association import associate
from tdoanet.localize.geometry import Geometry
from tdoanet.localize.grid_search import grid_search
from tdoanet.localize.likelihood import without
from tdoanet.localize.measurement import Estimator
from tdoanet.solvers import Status, solve
from tdoanet.solvers.far_field import VAGUE_DIRECTION
from tdoanet.tracking.kalman import Filter, Mixture
from tdoanet.tracking.measurement import FAR, Detection, MeasurementModel

LEAST_ODDS = 2.0  # log odds at which a place is worth a closer look. Confirmation is the real test
BRISK_TURN, BRISK_MACH = 0.5, 0.03  # a brisk source moves by this share of its range a second, or of the signal's speed
SURPRISE = 0.1  # the odds that a lost source has moved one model more or less freely than before, and so on


def search(
    signals: torch.Tensor,
    time: float,
    estimator: Estimator,
    model: MeasurementModel,
    geometry: Geometry,
    known: Sequence[np.ndarray],
) -> tuple[Detection, np.ndarray] | None:
    """`locate`'s search of all space in ``(sensors, samples)``, without the peaks of the ``known`` arrivals."""
    delays, likelihoods = estimator.likelihoods(signals[None], geometry)
    for arrivals in known:
        likelihoods = without(likelihoods, torch.from_numpy(arrivals / model.speed)[None].to(signals.device), geometry)
    found = grid_search(likelihoods, geometry)
    if not (log_odds := found.log_odds.item()) > LEAST_ODDS:
        return None
    heard = associate(delays, likelihoods, geometry, found.position)
    arrivals, std = (model.speed * values[0].cpu().numpy() for values in (heard.times, heard.std))
    position = model.from_site(found.position[0].cpu().numpy())
    if np.isfinite(arrivals).sum() <= model.dims:  # the peaks are smeared, and the place is all that there is to go by
        arrivals, std = model.ranges(position), np.full(model.count, model.speed * geometry.path_error.item() / 4)
    return Detection(time, arrivals, std.clip(model.speed / estimator.sample_rate), log_odds, np.zeros(0)), position


def place(model: MeasurementModel, detection: Detection, biases: np.ndarray) -> np.ndarray | None:
    """The position that one detection gives on its own, if it gives one."""
    std = np.hypot(detection.std, biases) / model.speed
    fix = solve(model.deployment, arrivals=detection.arrivals / model.speed, std=std, std_dof=0)
    return model.from_site(fix.position.numpy()) if fix.status in (Status.OK, Status.AMBIGUOUS) else None


def start(
    model: MeasurementModel, detection: Detection, position: np.ndarray, biases: np.ndarray, far: bool = False
) -> Filter:
    """A filter from one detection near ``position``. It follows only the direction if that does not show the range."""
    distance = float(np.linalg.norm(position)) + 1e-9 * model.size
    if far := far or distance > FAR * model.size or model.count <= model.dims:
        position, distance = position * (FAR * model.size / distance), FAR * model.size
    reach = max(distance, model.size)
    brisk = BRISK_TURN * reach if far else min(BRISK_TURN * reach, BRISK_MACH * model.speed)
    born = Filter(detection.time, position, (reach / 2) ** 2 * np.eye(model.dims), brisk, far, biases, reach)
    born.state = model.update(born.state, detection, far)[0]
    return start(model, detection, position, biases, True) if not far and lacks_range(born, model) else born


def lacks_range(filter: Filter, model: MeasurementModel) -> bool:
    position, covariance = filter.state.mean[: model.dims], filter.state.covariance[: model.dims, : model.dims]
    square = position @ position
    return bool(square > model.size**2 and position @ covariance @ position > (VAGUE_DIRECTION * square) ** 2)


def continues(new: Filter, old: Filter) -> float:
    """The log odds, from its position and velocity, that a track is the ``old`` source and not a new one."""
    if new.far != old.far:
        return -math.inf
    dims, size, predicted = new.dims, 2 * new.dims, old.predict(new.time)
    models = np.arange(len(predicted.weights))
    weights = SURPRISE ** np.abs(models - models[:, None]) @ predicted.weights
    predicted = Mixture(weights / weights.sum(), predicted.means, predicted.covariances)
    # A new source could be anywhere in its range, or in any direction, with any velocity that a filter starts from.
    anyone = Filter(
        new.time, new.state.mean[:dims], (new.renewal / (1 if new.far else 3)) ** 2 * np.eye(dims), new.brisk, new.far
    ).state
    same, other = (
        state.updated(
            new.state.mean[:size] - state.mean[:size], np.eye(size, len(state.mean)), new.state.covariance[:size, :size]
        ).evidence
        for state in (predicted, anyone)
    )
    return same - other
