"""The solver's assessment of positions that something else estimated, such as the states of a track.

A position with its covariance stands for the arrivals that it implies, at the noise that would give such an ellipse,
or at that of one measurement if that is less: the ellipse also holds steady errors, which hide no range.
Those go through the same tests as the minimum of one event, with the mirror image as the only other candidate.
"""

from typing import NamedTuple

import torch
from torch import Tensor

from tdoanet.geometry import dot
from tdoanet.model import Deployment
from tdoanet.solvers.algebra import identity, inverse, join, outer, pick, product, where_true
from tdoanet.solvers.assessment import assess
from tdoanet.solvers.candidates import Candidates, Minima, describe, fit_from, lower_bound
from tdoanet.solvers.far_field import sees_direction
from tdoanet.solvers.fix import Fix, Reason, decide
from tdoanet.solvers.initial_guesses import plane
from tdoanet.solvers.measurements import Measurements
from tdoanet.solvers.noise import DECISIVE, KNOWN, Noise
from tdoanet.solvers.normalisation import normalise
from tdoanet.solvers.problem import Problem
from tdoanet.solvers.report import report
from tdoanet.solvers.shared_errors import with_shared_errors


class Estimates(NamedTuple):
    """Every field has the rows first. Lengths are in metres."""

    position: Tensor
    covariance: Tensor  # over the coordinates that are not known
    noise: Tensor  # seconds, of one measured arrival
    distant: Tensor  # whether only the direction was estimated, by a point far away
    misfit: Tensor  # whether the measurements contradict the estimate
    paused: Tensor  # whether nothing was measured, so that the row keeps the reason of the one before it
    earlier: Tensor  # that reason, where the row before it is not among these; else -1


@torch.inference_mode()
def assess_estimates(deployment: Deployment, estimates: Estimates) -> Fix:
    """With the batch last. ``deployment`` has the sensors that bear the estimates out, and one batch axis."""
    rows, noise, distant = len(estimates.position), Noise(KNOWN, stated=True), estimates.distant
    straight = deployment.straightened(estimates.position)
    names = "sensors", "speed", "survey_std", "height", "low", "high"  # the covariance has the other errors already
    straight = Deployment(**{name: getattr(straight, name) for name in (*names, "nodes", "node_std")})
    times = straight.travel_times(estimates.position).T
    std = None if straight.nodes is None else estimates.noise.reshape(1, -1)
    measured = Measurements(times, std, None, None, None, None, rows, noise, 0.0, 0.0)
    normalised = normalise(straight, measured)
    problem, scaling = normalised.problem, normalised.scaling
    position = scaling.to_radii(estimates.position.T)[: problem.dims]
    covariance = estimates.covariance.permute(1, 2, 0) / scaling.radius**2
    if problem.nodes is None:
        variance = (problem.linearise(position).information * covariance).sum((0, 1)) / (problem.dims - 1.0 * distant)
        variance = variance.minimum((estimates.noise * straight.speed / scaling.radius) ** 2 / problem.variance())
        problem = problem.reweighted(problem.weights / variance.clamp(min=1e-30))
    else:
        problem = with_shared_errors(straight, normalised, noise, position).problem

    # A flat array hears a source and its mirror image alike.
    centre, normal, _ = plane(problem)
    height = dot(position - centre, normal)
    image = position - 2 * height * normal
    image_cost = problem.cost(image)
    if (turned := distant & (image_cost < DECISIVE) & (height * _side(problem, centre, normal) < 0)).any():
        reflection = identity(problem.dims, normal) - 2 * outer(normal) * turned
        position, covariance = image.where(turned, position), product(product(reflection, covariance), reflection)

    event, zero = torch.arange(rows), torch.zeros_like(position[0])
    rejected, converged = torch.zeros_like(times, dtype=torch.bool), torch.ones_like(distant)
    best = Candidates(event, rejected, position, zero, problem.spare, noise.score(zero, problem.spare), converged)
    allowed = problem.box is None or ((image >= problem.box[0]) & (image <= problem.box[1])).all(0)
    pool, mirrored = None, where_true(~distant & allowed & (lower_bound(problem, image_cost) < DECISIVE))
    if mirrored.shape[0]:
        pool = join([best, fit_from(problem, noise, mirrored, pick(rejected, mirrored), pick(image, mirrored)[None])])
    curvature = describe(problem, noise, best, problem.linearise(position), covariance)
    minima = Minima(pool, best, curvature._replace(information=inverse(covariance)))
    assessment = assess(problem, noise, minima, normalised, None, distant)

    # Motion alone seems to fix what the sensors cannot see, such as the angle round a line of them.
    reason = decide(assessment.reason, geometry=~sees_direction(problem, zero + 1), misfit=estimates.misfit)
    reason = estimates.earlier.where(estimates.earlier >= 0, reason)
    reason = reason[(event * (~estimates.paused | (estimates.earlier >= 0))).cummax(0).values]
    is_lacking = assessment.alternative.isnan() & (reason == Reason.SECOND_POSITION.value)  # as in a pause
    alternative = image.where(is_lacking, assessment.alternative)
    assessment = assessment._replace(reason=reason, alternative=alternative)
    return report(straight, measured, normalised, minima, position, assessment, graph=False)


def _side(problem: Problem, centre: Tensor, normal: Tensor) -> Tensor:
    """1 where a bare direction is given on the upper side of a flat array, and -1 where the bounds lie mostly below."""
    if problem.box is None:
        return torch.ones_like(normal[0])
    return torch.where(dot(problem.box.mean(0) - centre, normal) < -problem.variance().sqrt(), -1.0, 1.0)
