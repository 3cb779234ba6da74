"""The global search. Every event gets a closed form and two steps.

Only doubtful ones go on to `Restarts`: more starts and other sets of inliers, each for those that are still in doubt.
"""

from typing import NamedTuple

import torch
from torch import Tensor

from tdoanet.geometry import dot
from tdoanet.solvers import outliers
from tdoanet.solvers.algebra import inverse, join, pick, put, take, times, uncompiled, where_true
from tdoanet.solvers.candidates import (
    NO_FIT,
    SLACK,
    Candidates,
    Curvature,
    Minima,
    at_an_edge,
    conclude,
    describe,
    fit_from,
    fit_without,
    lower_bound,
    pieces,
    winners,
)
from tdoanet.solvers.initial_guesses import closed_form, scattered
from tdoanet.solvers.newton import gauss_newton, settled
from tdoanet.solvers.noise import DECISIVE, Noise
from tdoanet.solvers.problem import Problem

ROUNDS = 6  # of rejection, at most; each may take several sensors
# Radii of noise, beyond what was stated, from which a fit may lie in the wrong valley or hide several outliers.
GROSS = 0.01
TOLERANCE = 1e-5  # share of the cost that the last step may gain; what it leaves is smaller by the noise over the range
LAST_STEP = 1e-3  # radii: where the cost is flat, a step that gains nothing can be long, and is not taken unseen


class Restarts:
    """The candidates found so far for a batch of events, and the best of each."""

    def __init__(self, problem: Problem, noise: Noise, first: Candidates) -> None:
        self.problem, self.noise, self.first, self.pool, self.best = problem, noise, first, first, first

    def run(self, screening: outliers.Screening, other_root: Tensor, its_bound: Tensor, start: Tensor | None) -> Minima:
        """``its_bound`` is a lower bound on the score that the closed form's ``other_root`` could reach."""
        problem, first = self.problem, self.first
        if problem.precision is not None:  # the closed form assumes one clock
            self._restart(problem.lacks_closed_form(), scattered(problem), first.rejected)
        if problem.nodes is not None:
            self._reject_nodes()
        # Outliers come first: once they are gone, most other starts cannot compete.
        self._reject(first.event, screening if problem.precision is None else None)

        before = self.best.rejected
        self._restart(its_bound < self.best.score + DECISIVE, other_root, first.rejected)
        if start is not None:
            self._restart(first.spare >= 0, start, self.best.rejected)
            self._restart(first.spare >= 2, start, outliers.consensus(problem, start)[0])
        # Two outliers can pull a fit until others look guilty. With under 4 to spare, only one may be rejected.
        is_masked = (self._misfit() | (self.best.rejected.sum(0) > 1)) & (problem.spare >= 4)
        event = where_true(is_masked & (problem.origins is None and problem.nodes is None))
        if event.shape[0]:
            self._add(fit_without(problem, self.noise, event, outliers.least_median(problem, event), self.best))
        self._reject(self._changed(before))

        edge = at_an_edge(problem, self.best, conclude(problem, self.noise, self.pool, self.best).curvature)
        self._restart(edge, scattered(problem), self.best.rejected)
        return self._finish()

    def _add(self, more: Candidates | None) -> None:
        if more is not None:
            self.pool = join([self.pool, more])
            self.best = winners(self.problem, join([self.best, more]))

    def _changed(self, rejected: Tensor) -> Tensor:
        return where_true((self.best.rejected != rejected).any(0))

    def _misfit(self) -> Tensor:
        return self.noise.misfit(self.best.cost, self.best.spare, self.problem.variance(), GROSS)

    def _restart(self, chosen: Tensor, starts: Tensor, rejected: Tensor) -> None:
        """Fit the chosen events from ``(dims, events)`` or ``(starts, dims, events)``."""
        event = where_true(chosen)
        if event.shape[0]:
            starts = pick(starts, event).view(-1, self.problem.dims, event.shape[0])
            self._add(fit_from(self.problem, self.noise, event, pick(rejected, event), starts))

    def _reject(self, event: Tensor, screening: outliers.Screening | None = None) -> None:
        """Leave out more sensors, for as long as that makes the events likelier."""
        for _ in range(ROUNDS):
            if event.shape[0] == 0 or self.problem.of_bearings:
                return
            whole, best, before = take(self.problem, event), take(self.best, event), self.best.rejected
            if screening is None:
                kept = whole.without(best.rejected)
                local = kept.linearise(best.position)
                screening = outliers.screen(kept, self.noise, best, local, inverse(local.information))
            index, rejected = outliers.removals(whole, best, screening, self._misfit()[event])
            if index.shape[0]:
                self._add(fit_without(self.problem, self.noise, event[index], rejected, self.best))
            event, screening = self._changed(before), None

    def _reject_nodes(self) -> None:
        """Likewise for whole nodes. A wrong one may have pulled the fit far off, so each also starts in the array."""
        event = self.first.event
        for _ in range(ROUNDS):
            before, (event, rejected) = self.best.rejected, outliers.node_removals(self.problem, self.best, event)
            if event.shape[0] == 0:
                return
            starts = torch.stack([pick(self.best.position, event), pick(scattered(self.problem)[-1], event) / 10])
            self._add(fit_from(self.problem, self.noise, event, rejected, starts))
            event = self._changed(before)

    def _finish(self) -> Minima:
        """Drop the candidates that cannot matter, and take the rest all the way to their minima."""
        alive = self.pool.score <= self.best.score[self.pool.event] + DECISIVE
        pool, rough = (
            take(self.pool, where_true(alive & mask)) for mask in (self.pool.converged, ~self.pool.converged)
        )
        if rough.event.shape[0]:
            starts = rough.position.unsqueeze(0)
            pool = join([pool, fit_from(self.problem, self.noise, rough.event, rough.rejected, starts, rough=False)])
        return conclude(self.problem, self.noise, pool, winners(self.problem, pool))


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
    return uncompiled(_restarted)(problem, noise, start, hard, first, curvature, screening, initial)


def _restarted(
    problem: Problem,
    noise: Noise,
    start: Tensor | None,
    hard: Tensor,
    first: Candidates,
    curvature: Curvature,
    screening: outliers.Screening,
    initial: _InitialFit,
) -> Minima:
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
    if torch.compiler.is_compiling() or not improved.all():  # a question would cut the graph in two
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
        doubtful |= problem.lacks_closed_form()
    plain = converged & (its_bound > score + DECISIVE) & ~doubtful
    return first, curvature, screening, _InitialFit(plain, other_root, its_bound)
