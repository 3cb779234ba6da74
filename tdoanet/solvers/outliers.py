"""The outlier test: which sensors might be wrong. Each proposal is fitted in full, and the scores decide.

An event may lose at most half of its spare measurements. Past that, two different sets of sensors can both be blamed.
"""

import itertools
import math
from functools import cache
from typing import NamedTuple

import torch
from torch import Tensor

from tdoanet.solvers.algebra import dot, pick, take, times, where_true
from tdoanet.solvers.candidates import Candidates, pieces
from tdoanet.solvers.initial_guesses import closed_form
from tdoanet.solvers.noise import OUTLIER_PENALTY, Noise
from tdoanet.solvers.problem import Local, Problem

LOOK_AHEAD = 5  # removals tried in the linear model, because outliers of like size mask each other from a single test
RUNNER_UP = 0.5  # of the best removal's gain: others that gain this much are fitted in full too
SUSPECTS = 8  # single sensors tried in one round, at most
CONSENSUS = 5.5  # times the median absolute residual, which is 3.7 standard deviations
SUBSETS = 64  # with a third of the sensors wrong, all of these hold a wrong one in 1 event of 8,000


class Screening(NamedTuple):
    doubtful: Tensor  # (batch,)
    gains: Tensor  # (sensors, batch): the cost saved by leaving each sensor out
    group: Tensor  # (sensors, batch): the sensors that are best left out together


def allowed(best: Candidates) -> Tensor:
    """How many more sensors each event may lose."""
    return ((best.spare - best.rejected.sum(0)) / 2).floor_()


def screen(kept: Problem, noise: Noise, best: Candidates, local: Local, covariance: Tensor) -> Screening:
    """Leave out the worst sensor, then the next, in the cost linearised at each event's best position.

    The residuals are R times the arrivals, where R = W − WJ (JᵀWJ)⁻¹ JᵀW. Leaving out sensor k takes the outer
    product of R's k-th column, over its k-th element, off R.
    """
    room, weights, design = allowed(best) * (best.cost > OUTLIER_PENALTY), kept.weights, local.weighted[:-1]
    steps = min(LOOK_AHEAD, int(room.max()))
    if steps < 1:
        return Screening(room > 0, torch.zeros_like(weights), torch.zeros_like(best.rejected))
    response = (covariance.unsqueeze(2) * design).sum(1)
    downhill = local.gram[-1, :-1]
    pull, share = local.weighted[-1] - dot(response, downhill.unsqueeze(1)), weights / kept.total
    own = weights.addcmul(weights, share, value=-1) if kept.precision is None else kept.precision.diagonal().T
    redundancy, least = own - dot(design, response), weights * 1e-9
    removed, found = [], []
    for step in range(steps):
        errors = (pull / redundancy).where(redundancy > least, 0.0)
        gains = errors * pull
        if step == 0:
            first = gains
        chosen = torch.zeros_like(weights).scatter_(0, gains.max(0, keepdim=True).indices, 1.0)
        found.append(torch.stack([gains, errors, weights]).mul_(chosen).sum(1))
        removed.append(chosen)
        if step + 1 < steps:
            column = kept.weighted(kept.centred(chosen)) - dot(response, (design * chosen).sum(1, keepdim=True))
            design = torch.cat([design, column.unsqueeze(0)])
            response = torch.cat([response, (column / dot(column, chosen)).unsqueeze(0)])
            pull, redundancy = pull.addcmul(column, found[-1][1], value=-1), redundancy - column * response[-1]

    gain, error, weight = torch.stack(found, 1)
    depth = torch.arange(1, steps + 1, device=room.device).unsqueeze(1)
    cost, spare = (
        (best.cost - dot(times(covariance, downhill), downhill) - gain.cumsum(0)).clamp_(min=0),
        best.spare - depth,
    )
    scores = noise.score(cost, spare) + noise.penalty(error, weight, cost, spare).cumsum(0)
    score, last = scores.where((depth <= room) & (gain > 0), torch.inf).min(0)
    # The largest of n squared normal residuals grows as 2 log n, so among many sensors a removal must gain more.
    doubtful = score < noise.score(best.cost, best.spare) - 2 * (best.spare / SUSPECTS).clamp_(min=1).log_()
    group = (torch.stack(removed) * (depth <= (last + 1) * doubtful).unsqueeze(1)).any(0)
    return Screening(doubtful, first, group)


def removals(problem: Problem, best: Candidates, screening: Screening, gross: Tensor) -> tuple[Tensor, Tensor]:
    """Events, and for each a set of sensors to reject. The linear model is not trusted with a ``gross`` misfit."""
    event = where_true(screening.doubtful | (gross & (allowed(best) > 0)))
    rejected, gains, group = (pick(values, event) for values in (best.rejected, screening.gains, screening.group))
    tried = (pick(problem.weights, event) > 0) & ~rejected & (gross[event] | (gains > gains.amax(0) * RUNNER_UP))
    if gains.shape[0] > SUSPECTS:
        tried &= torch.zeros_like(tried).scatter_(0, gains.masked_fill(~tried, -1).topk(SUSPECTS, 0).indices, True)
    sensor, single = tried.nonzero().unbind(1)
    several = where_true(group.sum(0) > 1)
    masks = [pick(rejected, single).scatter_(0, sensor.unsqueeze(0), True), pick(rejected | group, several)]
    return event[torch.cat([single, several])], torch.cat(masks, 1)


def least_median(problem: Problem, event: Tensor) -> Tensor:
    """The sensors that disagree with the best closed form from small subsets of each event's: RANSAC, by the median."""
    sensors, size = problem.times.shape[0], problem.dims + 2
    some = take(problem, event)
    # Subsets are drawn in order of arrival, which does not depend on how the sensors are numbered.
    order = some.times.masked_fill(some.weights == 0, torch.inf).argsort(0)
    counts, which = (some.weights > 0).sum(0).unique(return_inverse=True)
    table = torch.stack([_subsets(count, size) for count in counts.tolist()], -1).to(event.device)
    members = order.gather(0, pick(table, which).flatten(0, 1)).view(size, -1)  # (size, subsets × events)

    owner = torch.arange(event.shape[0], device=event.device).repeat(SUBSETS)
    masks, spreads = [], []
    for part in pieces(problem, owner.shape[0]):
        whole = take(some, owner[part])
        weights = torch.zeros_like(whole.weights).scatter_(0, members[:, part], 1.0)
        subset = whole.reweighted(weights)._replace(precision=None)
        roots = subset.confine(closed_form(subset))
        costs = subset.cost(roots)
        mask, spread = consensus(whole, torch.where(costs[1] < costs[0], roots[1], roots[0]))
        masks.append(mask)
        spreads.append(spread.nan_to_num(torch.inf))
    chosen = torch.cat(spreads).view(SUBSETS, -1).argmin(0)
    return torch.cat(masks, 1).view(sensors, SUBSETS, -1).gather(1, chosen.expand(sensors, 1, -1))[:, 0]


def consensus(problem: Problem, position: Tensor) -> tuple[Tensor, Tensor]:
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
