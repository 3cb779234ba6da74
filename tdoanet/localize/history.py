"""What the residuals of many events show, and one event's cannot: clocks that drift apart, or a survey that is off.

With one or two sensors to spare, a fit now and then hides such an error by chance, and gets a small ellipse. The events
just before it came through the same clocks, so their typical residual is the least that its own noise can be.
"""

import logging
import math
import statistics
from collections import deque
from dataclasses import replace

import torch
from torch import Tensor

from tdoanet.localize.fit import UNRELATED
from tdoanet.localize.locator import Calls
from tdoanet.model import Deployment
from tdoanet.model.medium import WORST_PATH
from tdoanet.solvers import PooledNoise, Status
from tdoanet.solvers.fix import decide
from tdoanet.solvers.joint.pooling import pool_events

log = logging.getLogger(__name__)

RECENT_EVENTS = 9  # Their median stands for the present: enough that a few echoes do not move it.
GROWTH = 3.0  # times the first events' residuals: medians of so many seldom differ this much by chance
# Errors that have grown are alike in all recent events, which so measure only a few of them. This is the root of the
# 95% point of F(2, 3) over that of χ²(2) / 2: what a noise that is known from three numbers must be widened by.
FEW_ERRORS = 1.8
# Where most events fit no position, the clocks are not to be trusted, and a fit must beat chance by these odds instead.
UNSYNCHRONISED_ODDS = 1e4


class History:
    """The last step in the assessment of a recording's calls, which it must be given in order of time."""

    def __init__(self, deployment: Deployment) -> None:
        self.deployment = deployment.on_cpu()
        self.noises: deque[float] = deque(maxlen=RECENT_EVENTS)
        self.failed: deque[bool] = deque(maxlen=RECENT_EVENTS)
        self.latest: deque[Calls] = deque(maxlen=RECENT_EVENTS**2)
        self.first_noise, self.has_grown = math.nan, False

    def __call__(self, calls: Calls) -> Calls:
        """With error bars no smaller than the recent residuals imply, and the test of a chance fit among failures."""
        sensors = self.deployment.at(calls.span[:, :1], calls.ids.where(calls.ids >= 0, calls.ids[:, :1]))
        crossing = (sensors.sensors.amax(1) - sensors.sensors.amin(1)).norm(dim=1) / calls.speed
        # The divisor is the root of the median of χ² over its degrees of freedom, which keeps medians unbiased.
        noise = calls.noise / (1 - 2 / (3**2 * calls.spare.clamp(min=1))) ** (3 / 2)
        rows = zip(noise.tolist(), crossing.tolist(), calls.span[:, 0].tolist(), strict=True)
        least = noise.new_tensor([self._least_noise(*row) for row in rows])
        factor = (least / _assumed_noise(calls, sensors)).nan_to_num(1, 1).clamp(min=1)
        is_doubted = torch.tensor([self._is_doubted(status) for status in calls.status.tolist()], dtype=torch.bool)
        is_checked = noise * UNSYNCHRONISED_ODDS ** (1 / calls.spare) < UNRELATED * crossing
        self.latest.append(calls)
        return replace(
            calls,
            reason=decide(calls.reason, chance_fit=calls.ok & is_doubted & ~is_checked),
            covariance=calls.covariance * factor[:, None, None] ** 2,
            azimuth_std=calls.azimuth_std * factor,
            elevation_std=calls.elevation_std * factor,
        )

    def drift(self) -> PooledNoise | None:
        """What pooling finds in the latest events, if their residuals have grown because the clocks drift."""
        found = pool_events(Calls.join(list(self.latest)).events(self.deployment))[1] if self.has_grown else None
        return found if found is not None and (found.drifts is not None or found.drifting) else None

    def _is_doubted(self, status: int) -> bool:
        is_doubted = sum(self.failed) > max(1, len(self.failed) / 2)
        if status != Status.UNDERDETERMINED:
            self.failed.append(status == Status.INCONSISTENT)
        return is_doubted

    def _least_noise(self, noise: float, crossing: float, time: float) -> float:
        if math.isfinite(noise):
            self.noises.append(noise)
        if 2 * len(self.noises) < RECENT_EVENTS:
            return 0.0
        typical = statistics.median(self.noises)
        self.first_noise = typical if math.isnan(self.first_noise) else self.first_noise
        if typical > max(GROWTH * self.first_noise, WORST_PATH * crossing / GROWTH) and not self.has_grown:
            self.has_grown = True
            log.warning(
                f"By {time:.0f} s the residuals have grown from {self.first_noise:.2g} s to {typical:.2g} s, as they "
                "do when clocks drift apart or a sensor moves. The ellipses are widened to match."
            )
        return typical * (FEW_ERRORS if self.has_grown else 1)


def _assumed_noise(calls: Calls, sensors: Deployment) -> Tensor:
    """The seconds of noise that alone would give each fix its horizontal variance."""
    used = calls.inliers[..., None]
    gradient = sensors.travel(calls.position)[1][..., :2] * used
    gradient = (gradient - gradient.sum(1, True) / used.sum(1, True)) * used
    dilution = torch.linalg.inv_ex(gradient.mT @ gradient).inverse.diagonal(0, 1, 2).sum(1)
    return (calls.covariance.diagonal(0, 1, 2)[:, :2].sum(1) / dilution).sqrt()
