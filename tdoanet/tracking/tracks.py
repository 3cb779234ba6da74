"""What tracking returns."""

import math
from dataclasses import dataclass, replace
from typing import Self

import torch
from torch import Tensor
from torch.nn import functional

from tdoanet.model import Deployment
from tdoanet.solvers import Reason
from tdoanet.solvers.estimates import Estimates, assess_estimates
from tdoanet.solvers.fix import FixRows, decide, unanswered
from tdoanet.tracking.manager import LOST_INTERVALS


@dataclass(frozen=True)
class Tracks(FixRows):
    """Rows of `Fix`, each of one source at one ``time``. ``tracks[rows]`` picks some, as a mask or by number.

    ``spare`` counts the differences of arrivals that the row kept, and is 0 where nothing was measured.

    Attributes:
        track: ``(rows,)``, the tag where tags were given, and else a number from 1. It is -1 for an event of no track.
        velocity: ``(rows, dims)`` metres a second; NaN where the position is.
        event: ``(rows,)``, the row of the ``arrivals`` that it answers; -1 for recordings and single pairs.
    """

    track: Tensor
    velocity: Tensor
    event: Tensor

    def coasting(self, unheard: Tensor) -> Self:
        """With the test of a pause, for rows that are so many of their usual intervals from any measurement."""
        return replace(self, reason=decide(self.reason, pause=unheard > LOST_INTERVALS))

    def in_the_plane(self) -> Self:
        return replace(super().in_the_plane(), velocity=self.velocity[:, :2])

    @classmethod
    def unanswered(cls, rows: int, dims: int, sensors: int) -> "Tracks":
        """Rows of no track."""
        fix = unanswered((rows,), dims, sensors, sensors, torch.device("cpu"))
        fix = replace(fix, reason=torch.full_like(fix.reason, Reason.NO_TRACK.value))
        none = torch.full((rows,), -1)
        return cls(**fix.tensors, track=none, velocity=fix.position.clone(), event=none.clone())


def report(
    deployment: Deployment,
    estimates: Estimates,
    time: Tensor,
    velocity: Tensor,
    residuals: Tensor,
    inliers: Tensor,
    spare: Tensor,
) -> Tracks:
    """The rows of track 1. ``deployment`` has the sensors that hear it, and ``velocity`` the unknown coordinates."""
    fix = assess_estimates(deployment, estimates).map(lambda values: values.movedim(-1, 0).clone())
    noise = (residuals.where(inliers, 0).square().sum(1) / spare).sqrt().where(spare > 0, math.nan)
    rejected = residuals.isfinite() & ~inliers
    fix = replace(fix, time=time, residuals=residuals, inliers=inliers, rejected=rejected, noise=noise, spare=spare)
    velocity = functional.pad(velocity, (0, deployment.dims - velocity.shape[1])).where(
        fix.position.isfinite(), math.nan
    )
    return Tracks(**fix.tensors, track=torch.ones_like(spare), velocity=velocity, event=torch.full_like(spare, -1))
