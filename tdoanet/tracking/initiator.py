"""Birth: `locate`'s search of all space, without the peaks of the sources that are already followed."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
import torch

from tdoanet.localize.association import associate
from tdoanet.localize.geometry import Geometry
from tdoanet.localize.grid_search import grid_search
from tdoanet.localize.likelihood import without
from tdoanet.localize.measurement import Estimator
from tdoanet.solvers import Status, solve
from tdoanet.tracking.measurement import FAR, Detection, MeasurementModel

LEAST_ODDS = 4.0  # log odds at which a place is worth following for a while. Confirmation is the real test


class Birth(NamedTuple):
    detection: Detection
    position: np.ndarray
    far: bool


def search(
    signals: torch.Tensor,
    time: float,
    estimator: Estimator,
    model: MeasurementModel,
    geometry: Geometry,
    known: Sequence[np.ndarray],
) -> Birth | None:
    """The strongest source in ``(sensors, samples)``, besides those whose arrivals in metres are ``known``."""
    delays, likelihoods = estimator.likelihoods(signals[None], geometry)
    for arrivals in known:
        likelihoods = without(likelihoods, torch.from_numpy(arrivals / model.speed)[None].to(signals.device), geometry)
    found = grid_search(likelihoods, geometry)
    if not found.log_odds.item() > LEAST_ODDS:
        return None
    heard = associate(delays, likelihoods, geometry, found.position)
    std = (heard.std[0].cpu().numpy().clip(1 / estimator.sample_rate)) * model.speed
    detection = Detection(time, heard.times[0].cpu().numpy() * model.speed, std, found.log_odds.item(), np.zeros(0))
    return place(detection, model)


def place(detection: Detection, model: MeasurementModel) -> Birth | None:
    """Where one detection alone puts its source, if it tells."""
    fix = solve(model.deployment, arrivals=detection.arrivals / model.speed, std=detection.std / model.speed, std_dof=0)
    if fix.status in (Status.OK, Status.AMBIGUOUS):
        arrivals = np.where(fix.inliers.numpy(), detection.arrivals, np.nan)
        return Birth(detection._replace(arrivals=arrivals), model.from_site(fix.position.numpy()), False)
    direction = fix.direction.numpy()[: model.dims]
    if fix.status == Status.DIRECTION_ONLY and direction.any():
        return Birth(detection, FAR * model.size * direction / np.linalg.norm(direction), True)
    return None
