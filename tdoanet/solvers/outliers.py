"""The outlier test: which sensors might be wrong. Each proposal is fitted in full, and the scores decide.

An event may lose at most half of its spare measurements. Past that, two different sets of sensors can both be blamed.
"""

import itertools
import math
from functools import cache
from typing import NamedTuple

import torch
from torch import Tensor

from tdoanet.geometry import dot
from tdoanet.model.nodes import group_sums
from tdoanet.solvers.algebra import pick, product, take, times, where_true
from tdoanet.solvers.candidates import Candidates, pieces
from tdoanet.solvers.initial_guesses import closed_form
from tdoanet.solvers.noise import OUTLIER_PENALTY, Noise
from tdoanet.solvers.problem import Local, Problem

LOOK_AHEAD = 5  # removals tried in the linear model, because outliers of like size mask each other from a single test
RUNNER_UP = 0.5  # of the best removal's gain: others that gain this much are fitted in full too
SUSPECTS = 8  # single sensors tried in one round, at most
CONSENSUS = 5.5  # times the median absolute residual, which is 3.7 standard deviations
SUBSETS = 64  # With a third of the sensors wrong, all of these hold a wrong one in 1 event of 8,000.


class Screening(NamedTuple):
    doubtful: Tensor  # (batch,)
    gains: Tensor  # (sensors, batch): the cost saved by leaving each sensor out
    group: Tensor  # (sensors, batch): the sensors that are best left out together


def allowed(best: Candidates) -> Tensor:
    """How many more sensors each event may lose."""
    return ((best.spare - best.rejected.sum(0)) / 2.0).floor_()


def screen(kept: Problem, noise: Noise, best: Candidates, local: Local, covariance: Tensor) -> Screening:
    """Leave out the worst sensor, then the next, in the cost linearised at each event's best position.

    The residuals are R times the arrivals, where R = W − WJ (JᵀWJ)⁻¹ JᵀW. Leaving out sensor k takes the outer
    product of R's k-th column, over its k-th element, off R.
    """
    room, weights = allowed(best) * (best.cost > OUTLIER_PENALTY), kept.weights
    most = (len(weights) - kept.dims - (not kept.of_ranges)) // 2 if torch.compiler.is_compiling() else int(room.max())
    steps = min(LOOK_AHEAD, most)
    if steps < 1:
        return Screening(room > 0, torch.zeros_like(weights), torch.zeros_like(best.rejected))
    design, downhill = local.weighted[:-1], local.downhill
    response = product(covariance, design)
    pull = local.weighted[-1] - dot(response, downhill.unsqueeze(1))
    if kept.precision is None:  # W is then the diagonal of the weights, less one more outer product
        design, response = torch.cat([design, weights[None]]), torch.cat([response, (weights / kept.total)[None]])
    redundancy = (weights if kept.precision is None else kept.precision.diagonal().T) - dot(design, response)
    columns: list[tuple[Tensor, Tensor]] = []
    least, removed, found = weights * 1e-9, [], []
    for step in range(steps):
        errors = (pull / redundancy).masked_fill_(redundancy <= least, 0.0)
        gains = errors * pull
        if step == 0:
            first = gains
        gain, sensor = gains.max(0, keepdim=True)
        error, weight = errors.gather(0, sensor), weights.gather(0, sensor)
        found.append((gain, error, weight))
        removed.append(sensor)
        if step + 1 < steps:
            column = -dot(response, _at(design, sensor))
            if kept.precision is None:
                column.scatter_add_(0, sensor, weight)
            else:
                column += _at(kept.precision, sensor).squeeze(1)
            for earlier, scaled in columns:
                column.addcmul_(scaled, earlier.gather(0, sensor), value=-1)
            scaled = column / column.gather(0, sensor)
            columns.append((column, scaled))
            pull, redundancy = pull.addcmul_(column, error, value=-1), redundancy.addcmul_(column, scaled, value=-1)

    gain, error, weight = map(torch.cat, zip(*found, strict=True))
    depth = torch.arange(1, steps + 1, dtype=room.dtype, device=room.device).unsqueeze(1)
    cost = (best.cost - dot(times(covariance, downhill), downhill) - gain.cumsum(0)).clamp_(min=0.0)
    spare = best.spare - depth
    scores = noise.score(cost, spare) + noise.penalty(error, weight, cost, spare).cumsum(0)
    score, last = scores.masked_fill_(~((depth <= room) & (gain > 0.0)), torch.inf).min(0)
    # The largest of n squared normal residuals grows as 2 log n, so among many sensors a removal must gain more.
    doubtful = score < noise.score(best.cost, best.spare) - 2.0 * (best.spare / SUSPECTS).clamp_(min=1.0).log_()
    taken = (depth <= (last + 1) * doubtful).to(weights.dtype)
    group = torch.zeros_like(weights).scatter_add_(0, torch.cat(removed), taken) > 0.0
    return Screening(doubtful, first, group)


def _at(rows: Tensor, sensor: Tensor) -> Tensor:
    """``(rows, 1, batch)`` from ``(rows, sensors, batch)``, at each event's own ``(1, batch)`` sensor."""
    return rows.gather(1, sensor.expand(rows.shape[0], 1, -1))


def removals(problem: Problem, best: Candidates, screening: Screening, gross: Tensor) -> tuple[Tensor, Tensor]:
    """Events, and for each a set of sensors to reject. The linear model is not trusted with a ``gross`` misfit."""
    event = where_true(screening.doubtful | (gross & (allowed(best) > 0)))
    rejected, gains, group = (pick(values, event) for values in (best.rejected, screening.gains, screening.group))
    tried = (pick(problem.weights, event) > 0) & ~rejected & (gross[event] | (gains > gains.amax(0) * RUNNER_UP))
    if problem.nodes is not None:  # without one of its few sensors, a node's wrong bearing would no longer show
        size = group_sums((pick(problem.weights, event) > 0).double() * ~rejected, pick(problem.nodes, event), 0)
        is_spared = (size > 1) & (size <= problem.dims + 1)
        tried, group = tried & ~is_spared, group & ~is_spared
    if gains.shape[0] > SUSPECTS:
        tried &= torch.zeros_like(tried).scatter_(0, gains.masked_fill(~tried, -1).topk(SUSPECTS, 0).indices, True)
    sensor, single = tried.nonzero().unbind(1)
    several = where_true(group.sum(0) > 1)
    masks = [pick(rejected, single).scatter_(0, sensor.unsqueeze(0), True), pick(rejected | group, several)]
    return event[torch.cat([single, several])], torch.cat(masks, 1)


def node_removals(problem: Problem, best: Candidates, event: Tensor) -> tuple[Tensor, Tensor]:
    """Of these events, those that may lose a node whole, once for each such node; and the sensors then rejected."""
    assert problem.nodes is not None
    nodes, used = pick(problem.nodes, event), pick(problem.weights, event) > 0
    rejected, first = pick(best.rejected, event), torch.arange(len(nodes), device=nodes.device).unsqueeze(1)
    is_tried = (nodes == first) & (group_sums((used & ~rejected).double(), nodes, 0) > 1)
    node, index = (is_tried & (best.cost[event] > OUTLIER_PENALTY)).nonzero().unbind(1)
    event, rejected = event[index], pick(rejected, index) | (pick(used, index) & (pick(nodes, index) == node))
    some = take(problem._replace(precision=None), event)
    allowed = where_true(2 * (some.differences((some.weights > 0) & ~rejected) - some.dims) >= some.spare.clamp(min=1))
    return event[allowed], pick(rejected, allowed)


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
