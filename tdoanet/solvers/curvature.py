"""What the cost looks like round a minimum, and which of its features raise a doubt."""

from typing import NamedTuple

from torch import Tensor

from tdoanet.geometry import dot
from tdoanet.solvers.algebra import inverse, product, times, trace
from tdoanet.solvers.candidates import Candidates
from tdoanet.solvers.noise import Noise, far_allowance
from tdoanet.solvers.problem import Local, Problem

NONLINEAR = 0.05  # second-order change in the residuals across the ellipse, in standard deviations, that is ignored


class Curvature(NamedTuple):
    information: Tensor  # (dims, dims, batch): JᵀWJ
    covariance: Tensor  # its inverse, for the stated noise
    nonlinear: Tensor  # whether the linear model fails within the error ellipse
    remote: Tensor  # whether the range may be unknown


class Minima(NamedTuple):
    pool: Candidates | None  # all the minima of those events that may have several
    best: Candidates
    curvature: Curvature


def describe(kept: Problem, noise: Noise, best: Candidates, local: Local, covariance: Tensor) -> Curvature:
    bearings = local.rows[:-1]
    squares, dof = noise.posterior(best.cost, best.spare)
    scale = squares / dof
    # Over the error ellipse, a range's second-order term averages half of tr((I − uuᵀ) covariance) / ρ.
    along = dot(bearings, product(covariance, bearings))
    bend = kept.centred((trace(covariance) - along) / local.ranges)
    nonlinear = ~(scale * dot(bend, kept.weighted(bend)) < (2 * NONLINEAR) ** 2)
    remote = may_be_far(best.position, covariance, far_allowance(scale, dof, dot(best.position, best.position)))
    return Curvature(local.information, covariance, nonlinear, remote)


def may_be_far(position: Tensor, covariance: Tensor, allowance: Tensor) -> Tensor:
    """Whether the inverse range is within the square root of ``allowance`` standard deviations of 0."""
    distance = dot(position, position)
    return dot(position, times(covariance, position)) * allowance > distance * (distance + 1.0)


def conclude(problem: Problem, noise: Noise, pool: Candidates, best: Candidates) -> Minima:
    kept = problem.without(best.rejected)
    local = kept.linearise(best.position)
    return Minima(pool, best, describe(kept, noise, best, local, inverse(local.information)))


def at_an_edge(problem: Problem, best: Candidates, curvature: Curvature) -> Tensor:
    """Whether a fit runs towards infinity or lies on a bound, so that a better one may be anywhere."""
    if problem.box is None:
        return curvature.remote
    return curvature.remote | ((best.position == problem.box[0]) | (best.position == problem.box[1])).any(0)
