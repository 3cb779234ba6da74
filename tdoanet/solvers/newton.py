"""From a start to the nearest minimum, by Gauss-Newton and then Newton steps.

Steps are taken in homogeneous coordinates: p + δ / (1 − p·δ / (1 + |p|²)). Near the array that is p + δ. Far from
it, it is a step in direction and inverse range, in which the cost is nearly quadratic all the way to infinity.
"""

from typing import NamedTuple

import torch
from torch import Tensor

from tdoanet.geometry import dot
from tdoanet.solvers.algebra import eliminate, identity, is_positive_definite, outer, pick, take, trace, where_true
from tdoanet.solvers.problem import Local, Problem

UNCHECKED_STEPS = 2
PLAIN_STEPS = 3  # most rough fits finish within these, and never pay for second derivatives
MOST_STEPS = 60
ROUGH_STEPS = 12
ROUGH_TOLERANCE = 1e-2
TOLERANCE = 1e-7  # stop when a step would gain less than this share of the cost, and take that step
RESOLUTION = 1e-13  # radii: how well float64 gives a range near the array
LONGEST_STEP = 1.0  # radians on the homogeneous sphere
TRUSTED_STEP = 1e-4  # where the cost is flat, a last step that gains nothing can be long, and is not taken
SHORTEST_STEP = 1e-9  # a search that must step shorter sits at a sensor, where the cost has a corner


class Minimum(NamedTuple):
    position: Tensor  # (dims, batch)
    cost: Tensor
    converged: Tensor


class _Walk(NamedTuple):
    position: Tensor
    cost: Tensor
    step: Tensor
    reach: Tensor  # how long a step may be
    taken: Tensor  # how long the last one was
    moving: Tensor
    unfinished: Tensor


def gauss_newton(problem: Problem, position: Tensor) -> Tensor:
    """Gauss-Newton steps with no checks, which are all that an ordinary event needs after the closed form."""
    for _ in range(UNCHECKED_STEPS):
        step = eliminate(problem.linearise(position).gram[:-1], problem.dims)[:, 0]
        norm = dot(position, position).add_(1.0)
        position = problem.confine(position.addcdiv(step, ((norm - dot(position, step)) / norm).clamp_(min=0.1)))
    return position


def settled(problem: Problem, position: Tensor, cost: Tensor, gain: Tensor, share: float = TOLERANCE) -> Tensor:
    """Whether a step that would lower the cost by ``gain`` is too small to matter."""
    return gain <= torch.addcmul(cost * share, problem.total, dot(position, position).add_(1.0), value=RESOLUTION**2)


def refine(problem: Problem, start: Tensor, rough: bool = False) -> Minimum:
    """Each event stops by its own test, so its answer does not depend on the rest of the batch.

    With ``rough``, events that converge slowly stop once their cost is known well enough to rank them.
    """
    trial, walk, result = start, None, None
    last = (ROUGH_STEPS if rough else MOST_STEPS) - 1

    for turn in range(last + 1):
        local = problem.linearise(trial)
        plain = rough and turn < PLAIN_STEPS and problem.box is None
        system = local.gram if plain else newton_system(problem, trial, local, curved=not rough or turn >= PLAIN_STEPS)
        solved = eliminate(system, problem.dims)[:, 0]
        position, cost, step = trial, local.cost, solved[:-1]
        gain = cost - solved[-1]
        if walk is None:
            reach = torch.full_like(cost, LONGEST_STEP)
        else:
            better = (cost <= walk.cost) & walk.moving
            position, cost = position.where(better, walk.position), cost.where(better, walk.cost)
            step, gain = step.where(better, walk.step), gain.where(better, cost)
            reach = (walk.reach * 4.0).clamp_(max=LONGEST_STEP).where(better, walk.taken / 4.0)
        trial, taken = _advance(problem, position, step, reach, plain)
        unfinished = ~settled(problem, position, cost, gain) & (reach > SHORTEST_STEP)
        moving = unfinished & (gain > cost * ROUGH_TOLERANCE) if rough and turn >= PLAIN_STEPS - 1 else unfinished
        final = ~unfinished & (taken < TRUSTED_STEP)
        if walk is not None:
            final, moving = final & better, moving & walk.moving
            unfinished = unfinished.where(walk.moving, walk.unfinished)
        walk = _Walk(trial.where(final, position), cost, step, reach, taken, moving, unfinished)

        left = where_true(moving)
        if 4 * left.shape[0] > 3 * moving.shape[0] and turn < last:
            continue
        if result is None:
            result, index = Minimum(walk.position, cost.clone(), ~unfinished), left
        else:
            for whole, part in zip(result, (walk.position, cost, ~unfinished), strict=True):
                whole[..., index] = part
            index = index[left]
        if left.shape[0] == 0:
            break
        problem, walk, trial = take(problem, left), take(walk, left), pick(trial, left)
    assert result is not None
    return result


def newton_system(problem: Problem, position: Tensor, local: Local, curved: bool = True) -> Tensor:
    """``local.gram`` with the true Hessian where that is positive, and without the axes that a bound holds."""
    system = local.gram.clone()
    information = system[:-1, :-1]
    if curved:
        hessian = local.hessian()
        information.copy_(hessian.where(is_positive_definite(hessian), information))
    low, high = problem.limits()
    on_low, on_high = position <= low, position >= high
    if position.is_cpu and not (on_low | on_high).any():  # asking would make a GPU wait
        return system
    downhill = system[-1, :-1]
    held = (on_low & (downhill <= 0)) | (on_high & (downhill >= 0))
    stiffness = trace(information) * held
    system *= outer(torch.cat([~held, torch.ones_like(held[:1])]).to(system.dtype))
    information += stiffness * identity(problem.dims, system)
    return system


def _advance(problem: Problem, position: Tensor, step: Tensor, reach: Tensor, plain: bool) -> tuple[Tensor, Tensor]:
    """Where ``step`` leads if it may be ``reach`` radians long at most, and the length that it then has."""
    norm = dot(position, position).add_(1.0)
    outward = dot(position, step) / norm
    length = torch.addcmul(dot(step, step) / norm, outward, outward, value=-1).clamp_(min=1e-60).sqrt_()
    taken = torch.minimum(length, reach)
    # A step through infinity ends at the edge of the box.
    stretch = (length / taken - outward).clamp_(min=0.1 if plain else 1e-30).reciprocal_()
    if not plain:
        low, high = problem.limits()
        room = (torch.where(step > 0.0, high, low) - position) / step
        stretch = stretch.minimum(room.where(room > 0.0, torch.inf).amin(0).mul_(1 + 1e-12))
    return problem.confine(torch.addcmul(position, step, stretch)), taken
