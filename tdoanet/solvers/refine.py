"""From a start to the nearest minimum, by Gauss-Newton and then Newton steps.

Steps are taken in homogeneous coordinates: p + δ / (1 − p·δ / (1 + |p|²)). Near the array that is p + δ. Far from it, it is
a step in direction and inverse range, in which the cost is nearly quadratic all the way to infinity.
"""

from typing import NamedTuple

import torch
from torch import Tensor

from tdoanet.solvers.algebra import dot, eliminate, identity, is_positive_definite, outer, take, trace, where_true
from tdoanet.solvers.problem import Local, Problem

PLAIN_STEPS = 3  # ordinary events finish within these, and never pay for second derivatives
MOST_STEPS = 60
TOLERANCE = 1e-7  # stop when a step would gain less than this share of the cost, and take that step
RESOLUTION = 1e-13  # radii: how well float64 gives a range near the array
LONGEST_STEP = 1.0  # radians on the homogeneous sphere
SHORTEST_STEP = 1e-9  # a search that must step shorter sits at a sensor, where the cost has a corner


class Minimum(NamedTuple):
    position: Tensor  # (dims, batch)
    cost: Tensor
    converged: Tensor


class _Walk(NamedTuple):
    index: Tensor
    position: Tensor
    cost: Tensor
    step: Tensor
    reach: Tensor  # how long a step may be
    taken: Tensor  # how long the last one was
    resolution: Tensor
    moving: Tensor


def refine(problem: Problem, start: Tensor) -> Minimum:
    """Each event stops by its own test, so its answer does not depend on the rest of the batch."""
    count = start.shape[-1]
    trial, cost = start, start.new_full((count,), torch.inf)
    moving = torch.ones(count, dtype=torch.bool, device=start.device)
    result = Minimum(torch.empty_like(start), torch.empty_like(cost), torch.empty_like(moving))
    resolution = problem.weights.sum(0) * RESOLUTION**2
    reach = torch.full_like(cost, LONGEST_STEP)
    walk = _Walk(torch.arange(count, device=start.device), start, cost, start, reach, reach, resolution, moving)

    for turn in range(MOST_STEPS):
        local = problem.linearise(trial)
        plain = turn < PLAIN_STEPS and problem.box is None
        system = local.gram if plain else newton_system(problem, trial, local, curved=turn >= PLAIN_STEPS)
        solved = eliminate(system, problem.dims).squeeze(1)
        step, cost, position, reach = solved[:-1], local.gram[-1, -1], trial, walk.reach
        gain, moving = cost - solved[-1], walk.moving
        if turn:
            better = (cost <= walk.cost) & moving
            position, cost = torch.where(better, trial, walk.position), torch.where(better, cost, walk.cost)
            step, gain = torch.where(better, step, walk.step), torch.where(better, gain, cost)
            reach = torch.where(better, (reach * 4).clamp_(max=LONGEST_STEP), walk.taken / 4)
        norm = dot(position, position) + 1
        trial, taken = _advance(problem, position, norm, step, reach, plain)
        unfinished = gain > torch.addcmul(cost * TOLERANCE, walk.resolution, norm)
        # Where the cost is flat, a step that gains nothing can still be long, and is not to be trusted unseen.
        position = torch.where(moving & ~unfinished & (taken < 1e-4), trial, position)
        moving = moving & unfinished & (reach > SHORTEST_STEP)
        walk = _Walk(walk.index, position, cost, step, reach, taken, walk.resolution, moving)

        left = where_true(moving)
        if 2 * left.shape[0] <= moving.shape[0] or turn == MOST_STEPS - 1:
            if left.shape[0] == 0 and moving.shape[0] == count:
                return Minimum(position, cost, ~moving)
            for whole, part in zip(result, (position, cost, ~moving), strict=True):
                whole[..., walk.index] = part
            if left.shape[0] == 0:
                break
            problem, walk, trial = take(problem, left), take(walk, left), trial[:, left]
    return result


def newton_system(problem: Problem, position: Tensor, local: Local, curved: bool = True) -> Tensor:
    """``local.gram`` with the true Hessian where that is positive, and without the axes that a bound holds."""
    system = local.gram.clone()
    if curved:
        hessian = local.hessian()
        system[:-1, :-1] = torch.where(is_positive_definite(hessian), hessian, system[:-1, :-1])
    low, high = problem.limits()
    downhill = system[-1, :-1]
    held = ((position <= low) & (downhill <= 0)) | ((position >= high) & (downhill >= 0))
    stiffness = trace(system[:-1, :-1]) * held
    system *= outer(torch.cat([~held, torch.ones_like(held[:1])]).to(system.dtype))
    system[:-1, :-1] += stiffness * identity(problem.dims, system)
    return system


def _advance(
    problem: Problem, position: Tensor, norm: Tensor, step: Tensor, reach: Tensor, plain: bool
) -> tuple[Tensor, Tensor]:
    """Where ``step`` leads if it may be ``reach`` radians long at most, and the length that it then has."""
    outward = dot(position, step) / norm
    length = torch.addcmul(dot(step, step) / norm, outward, outward, value=-1).clamp_(min=1e-60).sqrt_()
    taken = torch.minimum(length, reach)
    # A step through infinity ends at the edge of the box.
    stretch = (length / taken - outward).clamp_(min=0.1 if plain else 1e-30).reciprocal_()
    if not plain:
        low, high = problem.limits()
        room = torch.where(step > 0, high - position, low - position) / step
        stretch = torch.minimum(stretch, torch.where(room > 0, room * (1 + 1e-12), torch.inf).amin(0))
    return problem.confine(torch.addcmul(position, step, stretch)), taken
