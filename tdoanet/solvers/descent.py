"""The paper's solver: the cost as autograd tensors, driven by a `torch.optim` optimizer."""

from collections.abc import Callable, Iterable
from functools import partial

import torch
from torch import Tensor
from torch.optim import SGD, Adam, Optimizer, RMSprop

from tdoanet.geometry import dot, range_differences
from tdoanet.optim import RMSPropAF
from tdoanet.solvers.algebra import identity, inverse, join, times, trace
from tdoanet.solvers.candidates import Minima, conclude, fit_from
from tdoanet.solvers.initial_guesses import plane
from tdoanet.solvers.newton import newton_system
from tdoanet.solvers.noise import DECISIVE, Noise
from tdoanet.solvers.problem import Problem

MakeOptimizer = Callable[[Iterable[Tensor]], Optimizer]

# Table I of the paper.
RATE, MOMENTUM, DECAY, EPSILON = 0.01, 0.9, 0.999, 1e-6
OPTIMIZERS: dict[str, Callable[..., Optimizer]] = {
    "sgd": partial(SGD, lr=RATE),
    "sgd_momentum": partial(SGD, lr=RATE, momentum=MOMENTUM),
    "rmsprop": partial(RMSprop, lr=RATE, alpha=DECAY, eps=EPSILON),
    "adam": partial(Adam, lr=RATE, betas=(MOMENTUM, DECAY), eps=EPSILON),
    "rmsprop_af": partial(RMSPropAF, lr=RATE, eps=EPSILON),
}

ITERATIONS = 2000
ROUND = 25  # steps between changes of units
STRIDE = 0.1  # the distance to the local model's minimum in the optimizer's units: ten steps at a rate of 0.01
CURVATURE = 4.0  # of the cost in those units, so that plain SGD is stable at rates up to 0.5
SETTLED = 1e-6  # radii from the local model's minimum, at which an event stops
CONVERGED = 1e-3  # radii from the true minimum, within which the status is not NOT_CONVERGED


def tdoa_cost(positions: Tensor, sensors: Tensor, pairs: Tensor, measured: Tensor, precision: Tensor) -> Tensor:
    """The paper's equation 6, (Δd − g)ᵀ C⁻¹ (Δd − g), in the caller's own units.

    ``positions`` is ``(..., events, dims)``, the ``measured`` range differences are ``(..., events, pairs)``, and
    ``precision`` is C⁻¹, ``(..., pairs, pairs)``. One event needs no axis of its own.

    >>> sensors, pairs = torch.tensor([[0.0, 0.0], [3.0, 0.0]]), torch.tensor([[0, 1]])
    >>> tdoa_cost(torch.tensor([0.0, 4.0]), sensors, pairs, torch.tensor([1.0]), torch.eye(1))
    tensor(4.)
    """
    errors = measured - range_differences(positions, sensors, pairs)
    return (errors @ precision * errors).sum(-1)


def take_step(optimizer: Optimizer, cost: Callable[[], Tensor]) -> None:
    """One step on a batch of costs. They are summed, so that each event's gradient is its own."""

    def closure() -> Tensor:
        optimizer.zero_grad()
        total = cost().sum()
        total.backward()
        return total.detach()

    optimizer.step(closure)  # type: ignore[arg-type]


def descend(
    problem: Problem, noise: Noise, found: Minima, start: Tensor | None, make: MakeOptimizer, iterations: int
) -> tuple[Minima, Tensor, Tensor]:
    """Run an optimizer on the inliers that the search found.

    Returns the findings for the minimum that it was heading for, its last iterate, and whether it arrived at a minimum
    as good as the search's best.
    """
    best = found.best
    kept = problem.without(best.rejected)
    first = 0.1 * plane(kept)[1].nan_to_num() if start is None else start  # the centroid of a flat array is a saddle
    with torch.inference_mode(False), torch.enable_grad():
        kept = kept.map(Tensor.clone)
        last = _iterate(kept, kept.confine(first), best.position if start is None else None, make, iterations)
    reached = fit_from(problem, noise, best.event, best.rejected, last.unsqueeze(0), rough=False)
    offset = last - reached.position
    arrived = (dot(offset, offset) < CONVERGED**2) & (reached.score < best.score + DECISIVE / 2)
    return (
        conclude(problem, noise, join([best, reached] if found.pool is None else [found.pool, best, reached]), reached),
        last,
        arrived,
    )


def _iterate(problem: Problem, position: Tensor, rescue: Tensor | None, make: MakeOptimizer, iterations: int) -> Tensor:
    """A fixed learning rate suits one array size and one distance from the answer. So every few steps the optimizer's
    units are redrawn round the current point, to make the cost a round bowl of a standard width."""
    move = torch.zeros_like(position.T, memory_format=torch.contiguous_format, requires_grad=True)
    optimizer = make([move])
    if not isinstance(optimizer, Optimizer):
        raise ValueError(f"method must return a torch.optim.Optimizer for a list of parameters, got {optimizer!r:.80}.")
    usable = problem.spare >= 0
    problem = problem.reweighted(torch.where(usable, problem.weights, 1.0))
    goal = None if rescue is None else problem.cost(rescue) * (1 + 1e-3) + 1
    moving = usable

    for done in range(0, iterations, ROUND):
        axes, gain, length = _units(problem, position)
        moving = moving & (length > SETTLED)
        if rescue is not None and goal is not None:
            # An event that has settled in a poor valley, or is leaving for infinity, starts again near the best one.
            astray = ~moving | (dot(position, position) > 100 * (1 + dot(rescue, rescue)))
            astray &= usable & (problem.cost(position) > goal)
            if astray.any():
                position = torch.where(astray, problem.confine(rescue + 0.01), position)
                goal, moving = goal.masked_fill(astray, torch.inf), moving | astray
                axes, gain, _ = _units(problem, position)
        if not moving.any():
            break
        axes, factor = torch.where(moving, axes, 0.0), torch.where(moving, CURVATURE / 2 * STRIDE**2 / gain, 0.0)
        cost = partial(_rescaled_cost, problem, position, axes, factor, move)
        for _ in range(min(ROUND, iterations - done)):
            take_step(optimizer, cost)
        with torch.no_grad():
            moved = position + times(axes, move.T)
            position = torch.where(moved.isfinite().all(0), problem.confine(moved), position)
            move.zero_()
    return position


def _rescaled_cost(problem: Problem, origin: Tensor, axes: Tensor, factor: Tensor, move: Tensor) -> Tensor:
    return problem.cost(origin + times(axes, move.T)) * factor


def _units(problem: Problem, position: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    """Axes in which a damped Newton step has the length `STRIDE`, the cost that it would save, and its true length."""
    system = newton_system(problem, position, problem.linearise(position))
    hessian, downhill = system[:-1, :-1], system[-1, :-1]
    # This damping keeps the step within half the distance to the array, plus half a radius.
    damping = 2 * (dot(downhill, downhill) / (1 + dot(position, position))).sqrt() + 1e-12 * trace(hessian)
    spread = inverse(hessian + damping * identity(problem.dims, hessian))
    step = times(spread, downhill)
    gain = dot(step, downhill)
    root = torch.linalg.cholesky_ex(spread.permute(2, 0, 1)).L.permute(1, 2, 0)
    return root * gain.sqrt() / STRIDE, gain, dot(step, step).sqrt()
