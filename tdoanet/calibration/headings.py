"""A first guess of the nodes' headings, where those may be further off than least squares can reach."""

import math
from dataclasses import replace

import torch
from torch import Tensor

from tdoanet.solvers.joint.adjustment import Adjustment

FREE_TURN = 0.2  # radians of stated error, from which a heading is searched for
TURNS = 36  # that are tried round the compass
STEPS = 10  # of least squares for the sources


def find_headings(fit: Adjustment, heading_std: Tensor, known: Tensor) -> None:
    """Place the sources by the times between the nodes, and turn each node to face them.

    ``heading_std`` is ``(nodes,)`` radians. A node that heard any ``known`` source is turned to those alone.
    """
    term, table = fit.arrivals, fit.table
    assert term.turns is not None
    node, is_contrast = term.turns - fit.turns[0], ~term.is_timed
    rough = replace(term, std=torch.as_tensor(fit.least).clamp(min=table.crossing / TURNS), weight=1.0 * term.is_timed)
    state = fit.solver.move_events([rough, fit.sources], fit.state, STEPS)

    is_guide = known[term.event] | (node.bincount(known[term.event].double())[node] == 0)
    blur = table.span / float(table.deployment.speed.mean()) * 2 * math.pi / TURNS
    bearings = replace(term, std=blur, weight=1.0 * (is_contrast & is_guide))
    angles, costs = torch.arange(TURNS).double().sub(TURNS // 2) * (2 * math.pi / TURNS), []
    for angle in angles:
        turned = state._replace(shared=state.shared.index_fill(0, fit.turns, angle))
        misfit = node.bincount(bearings.costs(bearings.residuals(turned)), len(fit.turns))
        costs.append(misfit + (angle / heading_std.clamp(min=1 / TURNS**2)) ** 2)
    best = angles[torch.stack(costs).argmin(0)].where(heading_std > FREE_TURN, 0.0)
    fit.state = state._replace(shared=state.shared.index_copy(0, fit.turns, best))
