"""Explanations of events: a minimum of the cost, the sensors left out of it, its probability and its curvature."""

import math
from typing import NamedTuple

import torch
from torch import Tensor

from tdoanet.dsp import CACHE_VALUES
from tdoanet.geometry import dot
from tdoanet.model.nodes import group_sums
from tdoanet.solvers.algebra import inverse, join, lowest, pick, product, take, times, trace, where_true
from tdoanet.solvers.initial_guesses import closed_form, plane
from tdoanet.solvers.newton import refine
from tdoanet.solvers.noise import DECISIVE, OUTLIER_PENALTY, Noise, far_allowance
from tdoanet.solvers.problem import Local, Problem

MOST_GAIN = 30.0  # refining is taken to divide a closed form's cost by this at most
SLACK = 1e-8  # radii²: what its ridge and rounding may add to each squared residual, even on exact data
FLAT = 1e-3  # radii: an array thinner than this has an upper side
UPPER_SIDE = 0.01  # the score by which that side is preferred: enough to break a tie, and no more
NO_FIT = 1e300  # the score of an event that has too few sensors to be fitted
NONLINEAR = 0.05  # second-order change in the residuals across the ellipse, in standard deviations, that is ignored


class Candidates(NamedTuple):
    """Any number for each event."""

    event: Tensor  # (candidates,) index into the batch
    rejected: Tensor  # (sensors, candidates)
    position: Tensor  # (dims, candidates)
    cost: Tensor
    spare: Tensor
    score: Tensor  # −2 log probability, comparable within an event
    converged: Tensor

    def renumbered(self) -> "Candidates":
        """The same candidates, as the only ones of events 0, 1, 2 and so on."""
        return self._replace(event=torch.arange(self.event.shape[0], device=self.event.device))


def chunk_size(values: int, device: torch.device) -> int:
    """How many events to take at once, if each has ``values`` numbers."""
    threads = 32 if device.type != "cpu" or torch.compiler.is_compiling() else torch.get_num_threads()
    return max(1, CACHE_VALUES // 2 * threads // values)


def lower_bound(problem: Problem, costs: Tensor) -> Tensor:
    """The least that a closed form's cost could fall to."""
    return (costs / MOST_GAIN).sub_(problem.total, alpha=SLACK).clamp_(min=0)


def fit_from(
    problem: Problem, noise: Noise, event: Tensor, rejected: Tensor, starts: Tensor, rough: bool = True
) -> Candidates:
    """Fit the given events without their rejected sensors, once from each of ``(starts, dims, events)``."""
    event, rejected, starts = event.repeat(len(starts)), rejected.repeat(1, len(starts)), torch.cat(list(starts), -1)
    found = []
    for part in pieces(problem, event.shape[0]):
        whole = take(problem, event[part])
        kept = whole.without(rejected[:, part])
        position, cost, converged = refine(kept, kept.confine(starts[:, part]), rough)
        cost = cost.clamp(min=0)
        score = noise.score(cost, kept.spare) + _penalty(whole, noise, rejected[:, part], kept, position, cost)
        score = score.nan_to_num_(NO_FIT, NO_FIT)
        found.append(Candidates(event[part], rejected[:, part], position, cost, kept.spare, score, converged))
    return join(found)


def fit_without(problem: Problem, noise: Noise, event: Tensor, rejected: Tensor, best: Candidates) -> Candidates | None:
    """Fit events without their rejected sensors, from those starts that could compete with each event's best."""
    starts, scores, bounds = [], [], []
    for part in pieces(problem, event.shape[0]):
        whole = take(problem, event[part])
        kept = whole.without(rejected[:, part])
        roots = kept.confine(closed_form(kept))
        costs = kept.cost(roots)
        roots, costs = torch.where(costs[1] < costs[0], roots.flip(0), roots), costs.sort(0).values
        if kept.precision is not None:  # the closed form knows nothing of correlations or of separate clocks
            roots[1] = pick(best.position, event[part])
        penalty = _penalty(whole, noise, rejected[:, part], kept, roots[0], lower_bound(kept, costs[0]))
        starts.append(roots)
        scores.append(noise.score(costs[0], kept.spare) + penalty)
        bounds.append(noise.score(lower_bound(kept, costs), kept.spare) + penalty)
    bar = best.score.scatter_reduce(0, event, torch.cat(scores).nan_to_num_(NO_FIT), "amin") + DECISIVE
    chosen = where_true(((torch.cat(bounds, -1) < bar[event]) | (problem.precision is not None)).flatten())
    if chosen.shape[0] == 0:
        return None
    index, start = chosen % event.shape[0], pick(torch.cat(list(torch.cat(starts, -1)), -1), chosen)
    return fit_from(problem, noise, event[index], pick(rejected, index), start.unsqueeze(0))


def winners(problem: Problem, pool: Candidates) -> Candidates:
    """Each event's likeliest candidate. Ties go to the upper side of a flat array, and then to the nearer position."""
    count = problem.rank.shape[0]
    least, index = lowest(pool.score, pool.event, count)
    tied = pool.score < least[pool.event] + 3 * UPPER_SIDE
    contested = where_true(
        torch.zeros_like(least).index_add_(0, pool.event, tied.to(least.dtype))[pool.event] * tied > 1
    )
    if contested.shape[0]:
        event, position = pool.event[contested], pick(pool.position, contested)
        centre, normal, thickness = plane(take(problem, event))
        side = dot(position - centre, normal).sign() * (thickness < FLAT**2)
        preference = UPPER_SIDE * (dot(position, position).log1p() / 100 - side)
        index = lowest(pool.score.index_add(0, contested, preference.nan_to_num()), pool.event, count)[1]
    return take(pool, index)


def pieces(problem: Problem, count: int) -> list[slice]:
    sensors = problem.times.shape[0]
    size = chunk_size(sensors if problem.precision is None else sensors * sensors // 4, problem.times.device)
    return [slice(first, first + size) for first in range(0, count, size)]


def _penalty(whole: Problem, noise: Noise, rejected: Tensor, kept: Problem, position: Tensor, cost: Tensor) -> Tensor:
    residuals = kept.within(kept.residuals(position), kept.origins if kept.nodes is None else kept.nodes)
    penalties = noise.penalty(residuals, whole.weights, cost, kept.spare)
    if kept.nodes is not None:
        # A node that is wrong as a whole is one mishap, which turns its wavefront by as much as its residuals show.
        size = group_sums(rejected.to(cost.dtype), kept.nodes, 0)
        differences, usual = size - (1.0 + kept.of_bearings), torch.div(*noise.posterior(cost, kept.spare)).log()
        spread = (penalties - OUTLIER_PENALTY - usual) * differences.clamp(max=kept.dims - 1)
        spread = spread + (usual + math.log(2 * math.pi * math.e)) * differences
        is_whole = (size > 1) & (group_sums(kept.weights, kept.nodes, 0) == 0)
        penalties = torch.where(is_whole, (spread + OUTLIER_PENALTY) / size, penalties)
    return (penalties * rejected).sum(0)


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
    """Whether a fit runs towards infinity or lies on a bound, so that a better one may be anywhere.

    No fit can rule out a far one whose cost is under the least of `far_allowance`.
    """
    is_remote = curvature.remote & (best.cost > DECISIVE / 3)
    if problem.box is None:
        return is_remote
    return is_remote | ((best.position == problem.box[0]) | (best.position == problem.box[1])).any(0)
