"""Pair delays → arrivals. Delays round a loop of sensors must add up to zero, which exposes wrong pairs before any
position is known.

Here the batch is the first axis, as LAPACK wants it.
"""

import math
from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from tdoanet.model.nodes import group_sums
from tdoanet.solvers.algebra import where_true

REWEIGHTINGS = 12
WRONG_PAIR = 6.0  # times the pair's std, or the typical misclosure if that is larger


class Graph:
    """Sensors joined by ``(pairs, 2)`` indices."""

    def __init__(self, pairs: Tensor, sensors: int) -> None:
        self.pairs, self.sensors, (self.first, self.second) = pairs, sensors, pairs.T.contiguous()
        self.ends = pairs.T.flatten()
        self.places = torch.cat([self.ends * (sensors + 1), self.ends * sensors + pairs.T.flip(0).flatten()])

    def differences(self, values: Tensor) -> Tensor:
        return values.index_select(1, self.first) - values.index_select(1, self.second)

    def totals(self, values: Tensor, signed: bool = False) -> Tensor:
        """For each sensor, the sum over its pairs: if ``signed``, less those in which it is the second."""
        return _sums([values, -values if signed else values], self.ends, self.sensors)

    def laplacian(self, weights: Tensor, signed: bool = True) -> Tensor:
        links = -weights if signed else weights
        entries = _sums([weights, weights, links, links], self.places, self.sensors**2)
        return entries.unflatten(1, (self.sensors, self.sensors))

    def groups(self, used: Tensor) -> Tensor:
        """``(batch, sensors, sensors)``: 1 where a chain of used pairs joins two sensors, and on the diagonal."""
        joined = self.laplacian(used.float(), signed=False) + torch.eye(self.sensors, device=used.device)
        for _ in range(math.ceil(math.log2(self.sensors))):
            joined = (joined @ joined).clamp(max=1)
        return joined.double()

    def arrivals(self, delays: Tensor, weights: Tensor, anchor: Tensor) -> Tensor:
        """The weighted least-squares arrivals. Delays leave their origin free, and a faint ``anchor`` matrix fixes it.

        With `groups` for the anchor, the arrivals add up to zero within each group.
        """
        weights = weights / weights.detach().sum(1, keepdim=True).clamp(min=1e-300)
        system = self.laplacian(weights).add_(anchor, alpha=self.sensors**-2)
        return torch.linalg.solve_ex(system, self.totals(weights * delays, signed=True)).result

    def variances(self, variances: Tensor, used: Tensor) -> Tensor:
        """Each arrival's variance, such that a pair's is as nearly as possible the sum of its two sensors'."""
        ends = self.ends.expand(len(used), -1)
        halves = torch.where(used, variances / 2, torch.inf).repeat(1, 2)
        guess = halves.new_full((len(used), self.sensors), torch.inf).scatter_reduce(1, ends, halves, "amin")
        guess = guess.nan_to_num(posinf=1.0)
        if variances.shape[1] == 1:
            return guess
        # Relative errors count, and the guess settles what the pairs leave open.
        weights = used / variances**2
        excess = variances - guess[:, self.pairs[:, 0]] - guess[:, self.pairs[:, 1]]
        system = self.laplacian(weights, signed=False) + (1e-9 / guess**2).diag_embed()
        return torch.maximum(guess + torch.linalg.solve_ex(system, self.totals(weights * excess)).result, guess / 100)


def _sums(parts: list[Tensor], places: Tensor, size: int) -> Tensor:
    """``(batch, size)``, with the columns of the ``parts`` added at their ``places``."""
    values = torch.cat(parts, 1)
    return values.new_zeros(values.shape[0], size).scatter_add_(1, places.expand_as(values), values)


def robust_arrivals(
    graph: Graph,
    delays: Tensor,
    trust: Tensor,
    anchor: Tensor,
    times: Tensor,
    variances: Sequence[Tensor],
    middle: Tensor | None = None,
) -> tuple[Tensor, Tensor]:
    """From first arrivals ``times`` to those that wrong pairs do not move, and each pair's agreement, from 0 to 1.

    This is least squares, reweighted with Geman and McClure's loss once for each of the pairs' ``variances``. Given
    ``middle`` ``(batch, 1)``, the squared misclosure of that rank is the least that a variance can be.
    """
    for variance in variances:
        squares = (delays - graph.differences(times)).detach().square()
        if middle is not None:
            variance = variance.maximum(squares.masked_fill(trust == 0, torch.inf).sort(1).values.gather(1, middle))
        agreement = (1 + squares / variance).pow(-2).clamp(min=1e-10)
        times = graph.arrivals(delays, trust * agreement, anchor)
    return times, agreement


class Joined(NamedTuple):
    times: Tensor  # (batch, sensors)
    kept: Tensor  # (batch, pairs)
    groups: Tensor  # (batch, sensors, sensors)
    loops: Tensor  # (batch,): how many independent loops the kept pairs form
    misclosure: Tensor  # (batch,): the sum of their squared misclosures, in variances


def join_pairs(graph: Graph, delays: Tensor, variances: Tensor, used: Tensor, trust: Tensor | None) -> Joined:
    """``trust`` weights the pairs at the start of the search for wrong ones."""
    joined = _fit(graph, delays, variances, used)
    with torch.no_grad():
        loose = ((delays - graph.differences(joined.times)) ** 2 > WRONG_PAIR**2 * variances) & used
        doubtful = where_true(loose.any(1) & (joined.loops > 1))
        if doubtful.shape[0] == 0:
            return joined
        prior = (used if trust is None else used * trust.nan_to_num().clamp(min=1e-3))[doubtful].double()
        groups, loops = joined.groups[doubtful], joined.loops[doubtful]
        agreeing = _agreeing(graph, delays[doubtful], variances[doubtful], prior, groups, loops)
    return _fit(graph, delays, variances, used.index_copy(0, doubtful, agreeing))


def _fit(graph: Graph, delays: Tensor, variances: Tensor, kept: Tensor) -> Joined:
    groups = graph.groups(kept[:1]).expand(len(kept), -1, -1) if kept.all() else graph.groups(kept)
    weights = kept / variances
    times = graph.arrivals(delays, weights, groups)
    loops = kept.sum(1) - graph.sensors + (1 / groups.sum(1)).sum(1).round()
    return Joined(times, kept, groups, loops, (weights * (delays - graph.differences(times)) ** 2).sum(1).detach())


def _agreeing(graph: Graph, delays: Tensor, variances: Tensor, prior: Tensor, groups: Tensor, loops: Tensor) -> Tensor:
    """The pairs that agree with the majority."""
    used, times = prior > 0, graph.arrivals(delays, prior, groups)
    # A tree of pairs always closes, so the typical misclosure is the median of those beyond a tree.
    middle = (used.sum(1) - (loops / 2).floor().long() - 1).unsqueeze(1)
    agreement = robust_arrivals(graph, delays, prior, groups, times, [variances] * REWEIGHTINGS, middle)[1]
    kept = used & (agreement > (1 + WRONG_PAIR**2) ** -2)
    # A sensor whose pairs all contradict each other ends up following one of them, for no reason.
    alone = (graph.totals(kept.double()) == 1) & (graph.totals(used.double()) > 2)
    return kept & ~alone[:, graph.pairs].any(-1)


def arrivals_from_pairs(delays: Tensor, pairs: Tensor, sensors: int) -> Tensor:
    """`join_pairs` for ``(events, pairs)`` delays of unknown noise. Only each event's largest group gets arrivals."""
    times, _, tied = _groups(delays, pairs, sensors)
    return times.where(tied, torch.nan)


def node_arrivals(delays: Tensor, pairs: Tensor, nodes: Tensor) -> tuple[Tensor, Tensor]:
    """Likewise, but each node's largest group gets them too. Also returns which are tied to the event's largest."""
    times, groups, tied = _groups(delays, pairs, nodes.shape[1])
    inside = (groups * (nodes.unsqueeze(1) == nodes.unsqueeze(2))).sum(1)
    is_most = (inside > 1) & (2 * inside > group_sums((groups.sum(1) > 1).double(), nodes))
    return times.where(is_most | (tied & (group_sums(is_most.double(), nodes) == 0)), torch.nan), tied


def _groups(delays: Tensor, pairs: Tensor, sensors: int) -> tuple[Tensor, Tensor, Tensor]:
    """The arrivals, the groups that the agreeing pairs join, and which sensors are in the largest."""
    used, graph = delays.isfinite(), Graph(pairs, sensors)
    delays = delays.where(used, 0.0)
    rounding = (1e-9 * delays.abs().amax(1, keepdim=True)).square() + 1e-200
    times, _, groups, *_ = join_pairs(graph, delays, rounding, used, None)
    # Of groups that began equal, the first is taken whatever its wrong pairs, so that events keep to the same sensors.
    largest = (graph.groups(used).sum(1) * sensors - (groups.sum(1) < 2) * sensors**2).argmax(1)
    return times, groups, groups[torch.arange(len(times)), largest] > 0
