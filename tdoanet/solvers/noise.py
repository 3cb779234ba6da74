"""How well a fit agrees with the noise, when that is given, estimated beforehand, or unknown.

The true variances are the stated ones times an unknown scale. A statement worth ν₀ degrees of freedom gives the scale
a scaled inverse χ² prior, and after a fit with ν spare measurements the posterior has ν₀ + ν. Known noise is the limit
of large ν₀. With ν₀ = 0 the stated variances are only a floor: rounding, survey error, or a correlation peak's width.
"""

import math
from statistics import NormalDist
from typing import NamedTuple

import torch
from torch import Tensor

KNOWN = 1e8  # degrees of freedom that stand for noise known exactly
DECISIVE = 12.0  # twice the log odds (400 to 1) past which an explanation is dropped

# Before an event is seen, one arrival in twenty is taken to be a gross error. Its size is equally likely in each of
# three decades above the noise, and echoes and detours make it late three times as often as early.
OUTLIER_RATE = 0.05
OUTLIER_PENALTY = -2 * math.log(OUTLIER_RATE * 0.75 / math.log(1000))
EARLY_PENALTY = 2 * math.log(3)

RISK = 0.05  # An error bar misses this often.
ELLIPSE_SCALE = math.sqrt(-2 * math.log(RISK))  # standard deviations along each axis of such an ellipse
CONTRADICTED = NormalDist().inv_cdf(1 - RISK)  # normal deviates
MISFIT_LEVEL = 4.0  # normal deviates: honest noise is called inconsistent once in 30,000 events


class Noise(NamedTuple):
    dof: float  # ν₀
    stated: bool  # whether the caller said anything about the timing noise

    def posterior(self, cost: Tensor, spare: Tensor) -> tuple[Tensor, Tensor]:
        """The sum of squares and the degrees of freedom, whose ratio estimates the scale."""
        if self.dof:
            return cost + self.dof, spare + self.dof
        dof = spare.clamp(min=1.0)
        return cost + dof, dof

    def score(self, cost: Tensor, spare: Tensor) -> Tensor:
        """−2 log of the probability of the inliers, with the scale integrated out."""
        if self.dof == KNOWN:
            return cost.add(spare, alpha=math.log(2 * math.pi))
        squares, dof = self.posterior(cost, spare)
        return squares.mul_(math.pi).log_().mul_(dof).sub_((dof / 2.0).lgamma_(), alpha=2)

    def penalty(self, errors: Tensor, weights: Tensor, cost: Tensor, spare: Tensor) -> Tensor:
        """−2 log of the probability that an arrival is off by ``errors``, given a fit to the other arrivals."""
        squares, dof = self.posterior(cost, spare)
        size = torch.maximum(errors * errors * weights, squares / dof)
        return size.log_().add_(errors < 0.0, alpha=EARLY_PENALTY) + OUTLIER_PENALTY

    def exceeded(self, cost: Tensor, spare: Tensor, level: float = MISFIT_LEVEL) -> Tensor:
        """Whether the cost is more than the stated noise allows, by Wilson and Hilferty's χ² quantile."""
        spare = spare.clamp(min=1.0)
        if self.dof and self.dof != KNOWN:
            cost = (spare / 2 + self.dof) * (cost / self.dof).log1p_()
        spread = spare.reciprocal().mul_(2 / 9)
        return (cost / spare).pow_(1 / 3).add_(spread).sub_(spread.sqrt(), alpha=level) > 1.0

    def misfit(self, cost: Tensor, spare: Tensor, variance: Tensor, largest: Tensor | float) -> Tensor:
        """Whether noise cannot account for the cost. ``variance`` is a typical arrival's, as stated."""
        exceeded = self.exceeded(cost, spare)
        if self.dof == KNOWN:
            return exceeded
        # A fit hides more of a fault the fewer measurements it has to spare, so the limit is lower for it.
        huge = cost * variance > spare.clamp(min=1.0).mul_(spare.clamp(1.0, 6.0)).mul_(largest**2)
        return exceeded | huge if self.dof else exceeded & huge

    def scales(self, cost: Tensor, spare: Tensor, worst: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        """The scale's estimate, the same widened so that 95% ellipses cover, and its degrees of freedom.

        ``worst`` is the scale that the worst paths and survey would give.
        """
        squares, dof = self.posterior(cost, spare)
        if not self.dof:
            squares = cost
        scale = squares / dof
        wide = scale * widening(dof)
        if self.stated and not self.dof:
            # The noise lies between the floor and the worst, unless the residuals show more.
            wide = wide.where(self.exceeded(cost / worst, spare, CONTRADICTED), wide.minimum(worst))
            dof = dof.masked_fill(~self.exceeded(cost, spare, CONTRADICTED), KNOWN)
        return scale.clamp(min=1.0), wide.clamp(min=1.0), dof


def widening(dof: Tensor) -> Tensor:
    """For a variance that is estimated from so few numbers, so that 95% ellipses cover.

    It is the F(2, ν) distribution's 95% point over the χ²(2) distribution's, both of which have closed forms.
    """
    return (ELLIPSE_SCALE**2 / dof).expm1() * dof / ELLIPSE_SCALE**2


def far_allowance(scale: Tensor, dof: Tensor, distance: Tensor) -> Tensor:
    """By how much a plane wave's cost must exceed that of a fit at a squared ``distance``, to be ruled out.

    Most of space is far away, so the farther the fit, the more it must win by. Arrays are built round their sources,
    so a fit at the centre needs only a third of `DECISIVE`.
    """
    outside = (distance + 1.0).div_(distance + 3.0)
    level = outside.mul_(DECISIVE).add_(distance.log1p())
    return scale * dof * (level / (dof + 1.0)).expm1_()
