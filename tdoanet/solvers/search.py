"""The global search. Every event gets a closed form and a few steps; only doubtful ones get more."""

from typing import NamedTuple

import torch
from torch import Tensor

from tdoanet.solvers import outliers
from tdoanet.solvers.algebra import dot, inverse, join, pick, put, take, times, trace, where_true
from tdoanet.solvers.candidates import HOPE, NO_FIT, Candidates, fit_from, fit_without, pieces, winners
from tdoanet.solvers.noise import DECISIVE, Noise, allowance
from tdoanet.solvers.problem import Local, Problem
from tdoanet.solvers.refine import TRUSTED_STEP, hurry, settled
from tdoanet.solvers.starts import closed_form, plane, scattered

ROUNDS = 6  # each may reject several sensors
IMPROVEMENT = 0.5  # in score, that earns another round
THIN = 0.25  # radii: an array thicker than this has no mirror images that the closed form could miss
ROUGH_MARGIN = 30.0  # in score: a first fit that has not converged may still gain this much
BENT = 0.02  # radii of noise, past which the linear model may blame the wrong sensor
GROSS = 0.01  # radii of noise, for one spare measurement, that earns a closer look
LOST = 0.02  # radii of noise, for one spare measurement, past which a fit may lie in the wrong valley
CURVED = 0.05  # second-order change in the residuals across the ellipse, in standard deviations, that is ignored
OUTSIDE = 2.0  # radii


class Shape(NamedTuple):
    """The cost round each event's best candidate."""

    information: Tensor  # (dims, dims, batch): JᵀWJ
    covariance: Tensor  # its inverse, for the stated noise
    curved: Tensor  # whether the linear model fails within the error ellipse
    remote: Tensor  # whether the range may be unknown


class Found(NamedTuple):
    pool: Candidates | None  # all the minima of those events that may have several
    best: Candidates
    shape: Shape


class _Glance(NamedTuple):
    plain: Tensor  # whether the first fit is all that the event needs
    other_root: Tensor
    hope: Tensor  # the best score that the other root might reach


def search(problem: Problem, noise: Noise, start: Tensor | None) -> Found:
    parts = pieces(problem, problem.rank)
    glances = [_glance(take(problem, part) if len(parts) > 1 else problem, noise) for part in parts]
    first, shape, suspicion, glance = (join(records) for records in zip(*glances, strict=True))
    if len(parts) > 1:
        first = first._replace(event=torch.arange(first.event.shape[0], device=first.event.device))
    plain = glance.plain
    if start is not None:  # one that lies in the first fit's bowl has nothing to add
        offset = start - first.position
        bowl = dot(offset, times(shape.information, offset))
        plain = plain & ((problem.cost(start) - first.cost - bowl).abs() < bowl / 10 + 1e-3 * first.cost + 1)
    hard = where_true((first.spare >= 0) & ~plain)
    if hard.shape[0] == 0:
        return Found(None, first, shape)

    local = torch.arange(hard.shape[0], device=hard.device)
    deep = _Search(take(problem, hard), noise, take(first, hard)._replace(event=local))
    deep.run(take(suspicion, hard), take(glance, hard), None if start is None else pick(start, hard))
    best = put(first, hard, deep.best._replace(event=hard))
    return Found(deep.pool._replace(event=hard[deep.pool.event]), best, put(shape, hard, deep.shape()))


def _glance(problem: Problem, noise: Noise) -> tuple[Candidates, Shape, outliers.Suspicion, _Glance]:
    """Fit all the sensors from the closed form's better root, and see whether anything is in doubt."""
    roots = problem.confine(closed_form(problem))
    costs = problem.cost(roots)
    root, other_root = roots.where(costs[0] <= costs[1], roots.flip(0))
    position = hurry(problem, root)
    least, most = costs.amin(0), costs.amax(0)
    position = position.where(problem.cost(position) <= least, root)

    local, spare = problem.linearise(position), problem.spare
    covariance, downhill, cost = inverse(local.gram[:-1, :-1]), local.gram[-1, :-1], local.gram[-1, -1].clamp(min=0)
    step = times(covariance, downhill)
    converged = settled(problem, position, cost, dot(step, downhill))
    position = problem.confine(position + step).where(converged & (dot(step, step) < TRUSTED_STEP**2), position)
    score, hope = noise.score(torch.stack([cost, most / HOPE]), spare).nan_to_num_(NO_FIT, NO_FIT)
    event = torch.arange(cost.shape[0], device=cost.device)
    first = Candidates(
        event, torch.zeros_like(problem.times, dtype=torch.bool), position, cost, spare, score, converged
    )

    shape = describe(problem, noise, first, local, covariance)
    suspicion = outliers.screen(problem, noise, first, local, covariance)
    doubtful = (
        suspicion.doubtful | _misfit(problem, noise, first, GROSS) | shape.curved | _unsure(problem, first, shape)
    )
    if problem.times.shape[0] > outliers.CROWD + problem.dims:
        doubtful[outliers.reconsidered(problem, first)[0]] = True
    if problem.precision is not None:
        doubtful |= _several_clocks(problem)
    return first, shape, suspicion, _Glance(converged & (hope > score + DECISIVE) & ~doubtful, other_root, hope)


def conclude(problem: Problem, noise: Noise, pool: Candidates, best: Candidates) -> Found:
    kept = problem.without(best.rejected)
    local = kept.linearise(best.position)
    return Found(pool, best, describe(kept, noise, best, local, inverse(local.gram[:-1, :-1])))


def describe(kept: Problem, noise: Noise, best: Candidates, local: Local, covariance: Tensor) -> Shape:
    information, bearings = local.gram[:-1, :-1], local.rows[:-1]
    squares, dof = noise.posterior(best.cost, best.spare)
    scale = squares / dof
    # Over the error ellipse, a range's second-order term averages half of tr((I − uuᵀ) covariance) / ρ.
    along = dot(bearings, (covariance.unsqueeze(2) * bearings).sum(1))
    bend = kept.centred((trace(covariance) - along) / local.ranges)
    curved = ~(scale * dot(bend, kept.weighted(bend)) < (2 * CURVED) ** 2)
    distance = dot(best.position, best.position)
    radial = dot(best.position, times(covariance, best.position))
    remote = (radial * allowance(scale, dof, 2 * DECISIVE) > distance * distance) & (distance > OUTSIDE**2)
    return Shape(information, covariance, curved, remote)


class _Search:
    """The candidates found so far for some doubtful events, and the best of each."""

    def __init__(self, problem: Problem, noise: Noise, first: Candidates) -> None:
        self.problem, self.noise, self.pool, self.best = problem, noise, first, first

    def run(self, suspicion: outliers.Suspicion, glance: _Glance, start: Tensor | None) -> None:
        problem, first = self.problem, self.best
        if problem.precision is not None:  # the closed form assumes one clock
            self._scatter(where_true(_several_clocks(problem)))
        self._reject(first.event, suspicion)
        before = self.best.score
        rough = where_true(~first.converged & (first.score < before + ROUGH_MARGIN))
        self._restart(rough, pick(first.position, rough).unsqueeze(0), pick(first.rejected, rough))
        second = where_true(glance.hope < self.best.score + DECISIVE)
        self._restart(second, pick(glance.other_root, second).unsqueeze(0), pick(first.rejected, second))
        if start is not None:
            self._restart(first.event, start.unsqueeze(0), self.best.rejected)
            self._restart(first.event, start.unsqueeze(0), outliers.consensus(problem, start)[0])
        self._reject(self._improved(before))

        lost = where_true(_misfit(problem, self.noise, self.best, LOST))
        if lost.shape[0]:
            before = self.best.score
            self._scatter(lost)
            lost = lost[problem.spare[lost] >= 4]  # with less to spare, single removals have tried everything
            if lost.shape[0]:
                self._add(fit_without(problem, self.noise, *outliers.sampled(problem, lost), self.best))
            self._reject(self._improved(before))

        shape = self.shape()
        unsure = _unsure(problem, self.best, shape)
        self._scatter(where_true(unsure))
        self._mirror(where_true(shape.curved | unsure))
        self._finish()

    def shape(self) -> Shape:
        return conclude(self.problem, self.noise, self.pool, self.best).shape

    def _add(self, more: Candidates | None) -> None:
        if more is not None:
            self.pool = join([self.pool, more])
            self.best = winners(self.problem, join([self.best, more]))

    def _improved(self, before: Tensor) -> Tensor:
        return where_true(self.best.score < before - IMPROVEMENT)

    def _restart(self, event: Tensor, starts: Tensor, rejected: Tensor) -> None:
        if event.shape[0]:
            self._add(fit_from(self.problem, self.noise, event, rejected, starts))

    def _scatter(self, event: Tensor) -> None:
        if event.shape[0]:
            self._restart(event, scattered(take(self.problem, event)), pick(self.best.rejected, event))

    def _mirror(self, event: Tensor) -> None:
        if event.shape[0]:
            rejected, position = pick(self.best.rejected, event), pick(self.best.position, event)
            centre, normal, thickness = plane(take(self.problem, event).without(rejected))
            image, thin = position - 2 * dot(position - centre, normal) * normal, where_true(thickness < THIN**2)
            self._restart(event[thin], pick(image, thin).unsqueeze(0), pick(rejected, thin))

    def _reject(self, event: Tensor, suspicion: outliers.Suspicion | None = None) -> None:
        """Try other sets of inliers, for as long as the events' scores improve."""
        for _ in range(ROUNDS):
            if event.shape[0] == 0:
                return
            whole, best, before = take(self.problem, event), take(self.best, event), self.best.score
            if suspicion is None:
                kept = whole.without(best.rejected)
                local = kept.linearise(best.position)
                suspicion = outliers.screen(kept, self.noise, best, local, inverse(local.gram[:-1, :-1]))
            gross = _misfit(whole, self.noise, best, GROSS) & (best.cost * whole.variance() > best.spare * BENT**2)
            proposals = outliers.removals(whole, best, suspicion, gross), outliers.reconsidered(whole, best)
            index, rejected = (torch.cat(parts, -1) for parts in zip(*proposals, strict=True))
            if index.shape[0]:
                self._add(fit_without(self.problem, self.noise, event[index], rejected, self.best))
            event, suspicion = self._improved(before), None

    def _finish(self) -> None:
        """Drop the candidates that cannot matter, and take the rest all the way to their minima."""
        pool = take(self.pool, where_true(self.pool.score <= self.best.score[self.pool.event] + DECISIVE + 2))
        done, rough = (take(pool, where_true(mask)) for mask in (pool.converged, ~pool.converged))
        if rough.event.shape[0]:
            starts = rough.position.unsqueeze(0)
            pool = join([done, fit_from(self.problem, self.noise, rough.event, rough.rejected, starts, rough=False)])
        self.pool, self.best = pool, winners(self.problem, pool)


def _misfit(problem: Problem, noise: Noise, best: Candidates, largest: float) -> Tensor:
    return noise.misfit(best.cost, best.spare, problem.variance(), largest)


def _unsure(problem: Problem, best: Candidates, shape: Shape) -> Tensor:
    if problem.box is None:
        return shape.remote
    return shape.remote | ((best.position == problem.box[0]) | (best.position == problem.box[1])).any(0)


def _several_clocks(problem: Problem) -> Tensor:
    return problem.rank + 1 < (problem.weights > 0).sum(0)
