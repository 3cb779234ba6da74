"""The global search. Every event gets a closed form and a few steps; only doubtful ones get more."""

from typing import NamedTuple

import torch
from torch import Tensor

from tdoanet.solvers import outliers
from tdoanet.solvers.algebra import dot, inverse, join, pick, take, times, trace, where_true
from tdoanet.solvers.candidates import Candidates, first_fits, fit_from, fit_without, winners
from tdoanet.solvers.noise import DECISIVE, Noise, allowance
from tdoanet.solvers.problem import Local, Problem
from tdoanet.solvers.starts import mirrored, scattered

ROUNDS = 6  # each may reject several sensors
GROSS = 0.01  # radii of noise, for one spare measurement, past which a fit may lie in the wrong valley
CURVED = 0.05  # second-order change in the residuals across the ellipse, in standard deviations, that is ignored
OUTSIDE = 2.0  # radii


class Shape(NamedTuple):
    """The cost round each event's best candidate."""

    information: Tensor  # (dims, dims, batch): JᵀWJ
    covariance: Tensor  # its inverse, for the stated noise
    curved: Tensor  # whether the linear model fails within the error ellipse
    remote: Tensor  # whether the range may be unknown


class Found(NamedTuple):
    pool: Candidates
    best: Candidates
    shape: Shape


def search(problem: Problem, noise: Noise, start: Tensor | None) -> Found:
    pool = first_fits(problem, noise)
    count = problem.rank.shape[0]
    everyone, nothing = pool.event[:count], pool.rejected[:, :count]
    if start is not None:
        pool = join([pool, fit_from(problem, noise, everyone, nothing, start.unsqueeze(0))])
    if problem.precision is not None:  # the closed form assumes one clock
        apart = where_true(problem.rank + 1 < (problem.weights > 0).sum(0))
        pool = _restart(problem, noise, pool, take(pool, apart))

    best = winners(problem, pool)
    local, size = problem.linearise(best.position), pool.event.shape[0]
    pool, best = _reject(problem, noise, pool, best, problem, local, everyone)
    lost = where_true(_gross(problem, noise, best))
    if lost.shape[0]:
        pool = _restart(problem, noise, pool, take(best, lost))
        lost = lost[problem.spare[lost] >= 4]  # with less to spare, single removals have tried everything
        if lost.shape[0] and (more := fit_without(problem, noise, *outliers.sampled(problem, lost), best)):
            pool = join([pool, more])
        before, best = best.score, winners(problem, pool)
        pool, best = _reject_again(problem, noise, pool, best, before)

    kept = problem
    if pool.event.shape[0] > size:
        kept = problem.without(best.rejected)
        local = kept.linearise(best.position)
    shape = describe(kept, noise, best, local)
    unsure = shape.remote | ~best.converged
    if problem.box is not None:
        unsure |= ((best.position == problem.box[0]) | (best.position == problem.box[1])).any(0)
    doubtful = where_true((shape.curved | unsure) & (best.spare >= 0))
    if doubtful.shape[0] == 0:
        return Found(pool, best, shape)

    pool = _restart(problem, noise, pool, take(best, doubtful[unsure[doubtful]]))
    some = take(winners(problem, pool), doubtful)
    image = mirrored(take(problem, doubtful).without(some.rejected), some.position)
    pool = join([pool, fit_from(problem, noise, doubtful, some.rejected, image.unsqueeze(0))])
    return conclude(problem, noise, pool, winners(problem, pool))


def conclude(problem: Problem, noise: Noise, pool: Candidates, best: Candidates) -> Found:
    kept = problem.without(best.rejected)
    return Found(pool, best, describe(kept, noise, best, kept.linearise(best.position)))


def describe(kept: Problem, noise: Noise, best: Candidates, local: Local) -> Shape:
    information, bearings = local.gram[:-1, :-1], local.rows[:-1]
    covariance = inverse(information)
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


def _gross(problem: Problem, noise: Noise, best: Candidates) -> Tensor:
    return noise.misfit(best.cost, best.spare, problem.variance(), GROSS) & (best.spare >= 0)


def _restart(problem: Problem, noise: Noise, pool: Candidates, some: Candidates) -> Candidates:
    if some.event.shape[0] == 0:
        return pool
    return join([pool, fit_from(problem, noise, some.event, some.rejected, scattered(take(problem, some.event)))])


def _reject(
    problem: Problem,
    noise: Noise,
    pool: Candidates,
    best: Candidates,
    kept: Problem,
    local: Local,
    active: Tensor,
    rounds: int = ROUNDS,
) -> tuple[Candidates, Candidates]:
    """Try other sets of inliers for the ``active`` events, which ``kept`` and ``local`` describe."""
    whole, some = (problem, best) if kept is problem else (take(problem, active), take(best, active))
    suspicion, gross = outliers.screen(kept, noise, some, local), _gross(kept, noise, some)
    if kept is problem and not (suspicion.doubtful | gross | (some.spare >= outliers.CROWD)).any():
        return pool, best
    proposals = [outliers.removals(whole, some, suspicion, gross), outliers.reconsidered(whole, some)]
    event, rejected = (torch.cat(parts, -1) for parts in zip(*proposals, strict=True))
    more = fit_without(problem, noise, active[event], rejected, best) if event.shape[0] else None
    if more is None:
        return pool, best
    pool = join([pool, more])
    return _reject_again(problem, noise, pool, winners(problem, pool), best.score, rounds - 1)


def _reject_again(
    problem: Problem, noise: Noise, pool: Candidates, best: Candidates, before: Tensor, rounds: int = ROUNDS
) -> tuple[Candidates, Candidates]:
    """Go on with the events whose score has improved."""
    active = where_true(best.score < before - 0.1)
    if active.shape[0] == 0 or rounds == 0:
        return pool, best
    kept = take(problem, active).without(pick(best.rejected, active))
    return _reject(problem, noise, pool, best, kept, kept.linearise(pick(best.position, active)), active, rounds)
