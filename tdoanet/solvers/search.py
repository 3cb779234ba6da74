"""The global search. Every event gets a closed form and two steps; only doubtful ones go on to `Restarts`."""

from typing import NamedTuple

import torch
from torch import Tensor

from tdoanet.geometry import dot
from tdoanet.solvers import outliers
from tdoanet.solvers.algebra import inverse, join, pick, put, take, times, where_true
from tdoanet.solvers.candidates import NO_FIT, SLACK, Candidates, lower_bound, pieces
from tdoanet.solvers.curvature import Curvature, Minima, at_an_edge, describe
from tdoanet.solvers.initial_guesses import closed_form
from tdoanet.solvers.newton import gauss_newton, settled
from tdoanet.solvers.noise import DECISIVE, Noise
from tdoanet.solvers.problem import Problem
from tdoanet.solvers.restarts import GROSS, Restarts

TOLERANCE = 1e-5  # share of the cost that the last step may gain; what it leaves is smaller by the noise over the range
LAST_STEP = 1e-3  # radii: where the cost is flat, a step that gains nothing can be long, and is not taken unseen


class _InitialFit(NamedTuple):
    plain: Tensor  # whether the first fit is all that the event needs
    other_root: Tensor
    its_bound: Tensor  # a lower bound on the score that the other root could reach


def search(problem: Problem, noise: Noise, start: Tensor | None) -> Minima:
    parts = pieces(problem, problem.rank.shape[0])
    fits = [_initial_fit(take(problem, part) if len(parts) > 1 else problem, noise) for part in parts]
    first, curvature, screening, initial = (join(records) for records in zip(*fits, strict=True))
    if len(parts) > 1:
        first = first.renumbered()
    plain = initial.plain
    if start is not None:  # one that lies in the first fit's bowl has nothing to add
        offset = start - first.position
        bowl = dot(offset, times(curvature.information, offset))
        plain = plain & ((problem.cost(start) - first.cost - bowl).abs() < bowl / 10 + 1e-3 * first.cost + 1)
    hard = where_true((first.spare >= 0.0) & ~plain)
    if hard.shape[0] == 0:
        return Minima(None, first, curvature)

    pools = []
    for part in pieces(problem, hard.shape[0]):  # an event may gather dozens of candidates
        event = hard[part]
        restarts, seen = Restarts(take(problem, event), noise, take(first, event).renumbered()), take(initial, event)
        hint = None if start is None else pick(start, event)
        pool, best, final = restarts.run(take(screening, event), seen.other_root, seen.its_bound, hint)
        assert pool is not None
        pools.append(pool._replace(event=event[pool.event]))
        first, curvature = put(first, event, best._replace(event=event)), put(curvature, event, final)
    return Minima(join(pools), first, curvature)


def _initial_fit(problem: Problem, noise: Noise) -> tuple[Candidates, Curvature, outliers.Screening, _InitialFit]:
    """Fit all the sensors from the closed form's better root, and see whether anything is in doubt."""
    roots = problem.confine(closed_form(problem))
    costs = problem.cost(roots)
    root, other_root = roots.where(torch.le(*costs.unbind()), roots.flip(0)).unbind()
    position = gauss_newton(problem, root)
    local, spare = problem.linearise(position), problem.spare
    improved = local.cost <= costs.amin(0).add_(problem.total, alpha=SLACK)
    if not improved.all():
        position = position.where(improved, root)
        local = problem.linearise(position)

    covariance, downhill, cost = inverse(local.information), local.downhill, local.cost.clamp(min=0.0)
    step = times(covariance, downhill)
    converged = settled(problem, position, cost, dot(step, downhill), TOLERANCE) & (dot(step, step) < LAST_STEP**2)
    position = problem.confine(position + step).where(converged, position)
    scores = noise.score(torch.stack([cost, lower_bound(problem, costs.amax(0))]), spare)
    score, its_bound = scores.nan_to_num_(NO_FIT, NO_FIT).unbind()
    event, rejected = torch.arange(cost.shape[0], device=cost.device), torch.zeros_like(problem.times, dtype=torch.bool)
    first = Candidates(event, rejected, position, cost, spare, score, converged)

    curvature = describe(problem, noise, first, local, covariance)
    screening = outliers.screen(problem, noise, first, local, covariance)
    doubtful = screening.doubtful | curvature.nonlinear | at_an_edge(problem, first, curvature)
    doubtful |= noise.misfit(cost, spare, problem.variance(), GROSS)
    if problem.precision is not None:
        doubtful |= problem.has_several_clocks()
    plain = converged & (its_bound > score + DECISIVE) & ~doubtful
    return first, curvature, screening, _InitialFit(plain, other_root, its_bound)
