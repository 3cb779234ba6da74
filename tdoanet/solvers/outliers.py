"""Which sensors might be wrong. These are only proposals: each is fitted in full, and the scores decide.

An event may lose at most half of its spare measurements. Past that, two different sets of sensors can both be blamed.
"""

import itertools
import math
from functools import cache
from typing import NamedTuple

import torch
from torch import Tensor

from tdoanet.solvers.algebra import dot, eliminate, pick, take, where_true
from tdoanet.solvers.candidates import Candidates, pieces
from tdoanet.solvers.noise import Noise
from tdoanet.solvers.problem import Local, Problem
from tdoanet.solvers.starts import closed_form

LOOK_AHEAD = 5  # removals tried in the linear model, because outliers of like size hide each other from a single test
SUSPICION = 2.0  # a removal is fitted in full if the linear model scores it at most this much worse than none
SUSPECTS = 8  # single sensors tried in one round
CROWD = 10  # spare measurements from which residuals can be judged against their own median
CONSENSUS = 5.5  # times the median absolute residual, which is 3.7 standard deviations
SUBSETS = 64  # with a third of the sensors wrong, all of these hold a wrong one in 1 event of 8,000
BEST_SUBSETS = 4


class Suspicion(NamedTuple):
    doubtful: Tensor  # (batch,)
    gains: Tensor  # (sensors, batch): the cost saved by leaving each sensor out
    group: Tensor  # (sensors, batch): the sensors that are best left out together


def allowed(best: Candidates) -> Tensor:
    """How many more sensors each event may lose."""
    return ((best.spare - best.rejected.sum(0)) / 2).floor_()


def screen(kept: Problem, noise: Noise, best: Candidates, local: Local) -> Suspicion:
    """Leave out the worst sensor, then the next, in the cost linearised at each event's best position."""
    dims, room = kept.dims, allowed(best)
    spare, lead = best.spare, torch.full_like(room, SUSPICION)
    base = noise.score(best.cost, spare)
    first = torch.zeros_like(kept.weights)
    group = removed = torch.zeros_like(best.rejected)
    steps = min(LOOK_AHEAD, int(room.max()))
    for step in range(steps):
        solved = eliminate(torch.cat([local.gram, local.weighted], 1), dims)
        pull, weights = solved[dims, 1:], kept.weights
        own = weights - weights * weights / weights.sum(0) if kept.precision is None else kept.precision.diagonal().T
        redundancy = own - dot(local.weighted[:dims], solved[:dims, 1:])
        errors = torch.where((redundancy > 1e-9 * weights) & (weights > 0), pull / redundancy, 0.0)
        gains = errors * pull
        gain, worst = gains.max(0, keepdim=True)
        cost, spare = (solved[dims, 0] - gain[0]).clamp_(min=0), spare - 1
        base = base - noise.price(errors.gather(0, worst)[0], weights.gather(0, worst)[0], cost, spare)
        change = noise.score(cost, spare) - base
        latest = torch.zeros_like(removed).scatter_(0, worst, gain > 0)
        removed, better = removed | latest, (change < lead) & (room > step)
        lead, group = torch.where(better, change, lead), torch.where(better, removed, group)
        if step == 0:
            first = gains
        if step + 1 < steps:
            kept = kept.without(latest)
            local = kept.regress(local.rows, local.ranges)
    return Suspicion(lead < SUSPICION, first, group)


def removals(problem: Problem, best: Candidates, suspicion: Suspicion, gross: Tensor) -> tuple[Tensor, Tensor]:
    """Events, and for each a set of sensors to reject. Where the misfit is ``gross`` the linear model is not trusted."""
    event = where_true((suspicion.doubtful | gross) & (allowed(best) > 0))
    rejected, gains, group = (pick(values, event) for values in (best.rejected, suspicion.gains, suspicion.group))
    tried = (pick(problem.weights, event) > 0) & ~rejected & (gross[event] | (gains > gains.amax(0) / 2))
    if gains.shape[0] > SUSPECTS:
        tried &= torch.zeros_like(tried).scatter_(0, gains.masked_fill(~tried, -1).topk(SUSPECTS, 0).indices, True)
    sensor, single = tried.nonzero().unbind(1)
    several = where_true(group.sum(0) > 1)
    masks = [pick(rejected, single).scatter_(0, sensor.unsqueeze(0), True), pick(rejected | group, several)]
    return event[torch.cat([single, several])], torch.cat(masks, 1)


def reconsidered(problem: Problem, best: Candidates) -> tuple[Tensor, Tensor]:
    """Events whose residuals point to other sensors than those rejected, and those sensors."""
    event = where_true(best.rejected.any(0) | (best.spare >= CROWD))
    if event.shape[0] == 0:
        return event, best.rejected[:, :0]
    some = take(problem, event)
    rejected, _ = _consensus(some, pick(best.position, event))
    changed = where_true((rejected != pick(best.rejected, event)).any(0))
    return event[changed], pick(rejected, changed)


def sampled(problem: Problem, event: Tensor) -> tuple[Tensor, Tensor]:
    """For each event, the sensors that disagree with the best few closed forms from small subsets of its sensors."""
    sensors, size = problem.times.shape[0], problem.dims + 2
    some = take(problem, event)
    # Subsets are drawn in order of arrival, which does not depend on how the sensors are numbered.
    order = some.times.masked_fill(some.weights == 0, torch.inf).argsort(0)
    counts, which = (some.weights > 0).sum(0).unique(return_inverse=True)
    table = torch.stack([_subsets(count, size) for count in counts.tolist()], -1).to(event.device)
    members = order.gather(0, pick(table, which).flatten(0, 1)).view(size, -1)  # (size, subsets × events)

    owner = torch.arange(event.shape[0], device=event.device).repeat(SUBSETS)
    masks, spreads = [], []
    for part in pieces(problem, owner):
        whole = take(some, owner[part])
        weights = torch.zeros_like(whole.weights).scatter_(0, members[:, part], 1.0)
        subset = whole._replace(weights=weights, precision=None)
        roots = subset.confine(closed_form(subset))
        costs = subset.cost(roots)
        mask, spread = _consensus(whole, torch.where(costs[1] < costs[0], roots[1], roots[0]))
        masks.append(mask)
        spreads.append(spread.nan_to_num(torch.inf))
    chosen = torch.cat(spreads).view(SUBSETS, -1).topk(BEST_SUBSETS, 0, largest=False).indices
    rejected = torch.cat(masks, 1).view(sensors, SUBSETS, -1).gather(1, chosen.expand(sensors, -1, -1))
    return event.repeat(BEST_SUBSETS), rejected.flatten(1)


def _consensus(problem: Problem, position: Tensor) -> tuple[Tensor, Tensor]:
    """The sensors far from the majority at ``position``, and the largest residual within that majority."""
    used = problem.weights > 0
    residuals = torch.where(used, problem.times - problem.ranges(position), torch.nan)
    # The mean of the two middle values, so that early and late arrivals are treated alike.
    middle = (residuals.nanmedian(0).values - (-residuals).nanmedian(0).values) / 2
    sizes = ((residuals - middle).abs() * problem.weights.sqrt()).nan_to_num(torch.inf)
    majority = (used.sum(0) - (problem.spare / 2).floor().long() - 1).clamp(0, used.shape[0] - 1)
    spread = sizes.sort(0).values.gather(0, majority.unsqueeze(0))[0]
    return used & (sizes > (CONSENSUS * spread).clamp(min=3)), spread


@cache
def _subsets(sensors: int, size: int) -> Tensor:
    """``(size, SUBSETS)`` indices: every subset where there are few, and otherwise a fixed random choice."""
    if math.comb(sensors, size) <= SUBSETS:
        every = itertools.cycle(itertools.combinations(range(sensors), size))
        return torch.tensor(list(itertools.islice(every, SUBSETS))).T
    draws = torch.rand(sensors, SUBSETS, generator=torch.Generator().manual_seed(0), dtype=torch.float64, device="cpu")
    return draws.topk(size, 0).indices
