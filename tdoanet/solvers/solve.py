"""`solve`: check, normalise, search, assess, and report in the caller's units."""

from typing import Any, Unpack

import torch
from torch import Tensor

from tdoanet.inputs import Array, choose, needs_graph
from tdoanet.model import Deployment, Knowledge
from tdoanet.solvers.algebra import outer, uncompiled
from tdoanet.solvers.assessment import Verdict, assess
from tdoanet.solvers.descent import ITERATIONS, OPTIMIZERS, MakeOptimizer, descend
from tdoanet.solvers.events import EventTable
from tdoanet.solvers.fix import Fix, Reason, has_position, status_of, unanswered
from tdoanet.solvers.measurements import Measurements, check_measurements, in_chunks
from tdoanet.solvers.normalisation import normalise
from tdoanet.solvers.report import report
from tdoanet.solvers.search import search
from tdoanet.solvers.shared_errors import as_found, early_searches, with_shared_errors

METHODS: dict[str, MakeOptimizer | None] = {"auto": None, **OPTIMIZERS}

CURVE_PASSES = 5  # each cuts the error from the Earth's curve some thirtyfold
CURVE_TOLERANCE = 1e-3  # metres, and as a share of a position's error: a smaller change of the curve's effect ends them


def solve(
    sensors: Array | Deployment | EventTable,
    *,
    arrivals: Array | None = None,
    delays: Any = None,
    pairs: Array | None = None,
    round_trips: Array | None = None,
    std: Array | None = None,
    covariance: Array | None = None,
    method: str | MakeOptimizer = "auto",
    start: Array | None = None,
    iterations: int | None = None,
    std_dof: float | None = None,
    **known: Unpack[Knowledge],
) -> Fix:
    """Find where each event came from. Leading axes are a batch, and broadcast between all the arguments.

    Args:
        sensors: ``(..., sensors, 2 or 3)`` metres, in any Cartesian frame, or a `Deployment`. An `EventTable` also
            holds the measurements and their noise.
        arrivals: ``(..., sensors)`` seconds from any origin; NaN where a sensor heard nothing.
        delays: instead of arrivals, ``(..., pairs)`` seconds, or a `Delays`, whose invalid pairs are left out.
        pairs: ``(pairs, 2)`` sensor indices. The delay of ``(i, j)`` is ``t_i - t_j``. By default all ``i < j``.
        round_trips: or else ``(..., sensors)`` seconds from each sensor to the source and back. The speed of sound is
            then only a first guess, unless ``speed_std`` is given.
        std: the noise of each measurement in seconds: a number or ``(..., measurements)``. Pairs are taken as
            differences of independent arrivals. Without it, each event's noise is estimated from its residuals.
        covariance: instead of ``std``, ``(..., measurements, measurements)`` seconds².
        method: ``"auto"``, a name in `OPTIMIZERS`, or a function from parameters to a `torch.optim.Optimizer`.
        start: ``(..., dims)``, where an optimizer starts in place of the centroid. ``"auto"`` adds it to its own.
        iterations: the most steps that an optimizer takes; 2,000 by default. ``"auto"`` needs no limit.
        std_dof: for a ``std`` that is itself an estimate, the degrees of freedom that it is worth (see `pool_noise`).
            With 0 it is the least noise, believed until an event's residuals show more. A `Delays` is taken so.
        known: the ``speed`` in metres a second, and anything else of a `Deployment`: ``height``, ``bounds``,
            ``position_std``, ``clock_std``, ``offsets``, ``speed_std``, ``wind`` and so on.

    >>> sensors = torch.tensor([[0.0, 0, 0], [100, 0, 0], [0, 100, 0], [0, 0, 100], [90, 80, 70]])
    >>> arrivals = (sensors - torch.tensor([30.0, 40, 20])).norm(dim=-1) / 1500
    >>> from tdoanet import Status
    >>> fix = solve(sensors, speed=1500, arrivals=arrivals, std=1e-5)
    >>> fix.position.round(decimals=3).tolist(), Status(int(fix.status)).name
    ([30.0, 40.0, 20.0], 'OK')
    """
    make = method if callable(method) else choose(METHODS, method, "method")
    if iterations is not None and (not hasattr(iterations, "__index__") or iterations < 0):
        raise ValueError(f"iterations must be a whole number of steps, zero or more, got {iterations!r}.")
    given: dict[str, Any] = {"arrivals": arrivals, "delays": delays, "pairs": pairs, "std": std, "std_dof": std_dof}
    if isinstance(sensors, EventTable):
        given = sensors.arguments(**given, round_trips=round_trips)
        sensors = sensors.deployment.to(sensors.device)
    deployment, measured, batch = check_measurements(
        Deployment.of(sensors, **known), **given, round_trips=round_trips, covariance=covariance, start=start
    )
    if measured.events == 0 or len(measured.values) == 0:
        return unanswered(batch, deployment.dims, len(measured.values), deployment.count, measured.values.device)
    graph = needs_graph(*measured, *deployment.tensors.values())
    steps = ITERATIONS if iterations is None else iterations
    with torch.inference_mode(not graph):
        solver = _solve if deployment.earth is None else _solve_on_the_globe
        first, *others = (solver(*chunk, make, steps, graph) for chunk in in_chunks(deployment, measured))

    def join(*parts: Tensor) -> Tensor:  # outside inference mode, so that the caller gets ordinary tensors
        if measured.events == 1:
            return parts[0].view(batch + parts[0].shape[:-1]).clone()
        return torch.cat([part.movedim(-1, 0) for part in parts]).view(batch + parts[0].shape[:-1])

    # torch.compile would make a graph of each field's join, which costs more than the joins.
    return uncompiled(Fix.map)(first, join, *others)


def _solve_on_the_globe(
    deployment: Deployment, measured: Measurements, make: MakeOptimizer | None, iterations: int, graph: bool
) -> Fix:
    """The solver's rays are straight, so each pass takes the curve as it is where the last one put the sources."""
    points = deployment.centre.expand(measured.events, -1)
    straight = deployment.straightened(points)
    for _ in range(CURVE_PASSES):
        fix = _solve(straight, measured, make, iterations, graph)
        points = fix.position.detach().T.where(fix.position.isfinite().T, points)
        change = (deployment.arrivals(points) - straight.arrivals(points)).abs().amax(1) * deployment.speed
        change = change + (deployment.at_height(points) - straight.at_height(points)).norm(dim=1)
        if not (change > CURVE_TOLERANCE * (1 + fix.covariance[0, 0].nan_to_num(0, 0).sqrt())).any():
            break
        straight = deployment.straightened(points)
    return fix


def _solve(
    deployment: Deployment, measured: Measurements, make: MakeOptimizer | None, iterations: int, graph: bool
) -> Fix:
    plain, noise = normalise(deployment, measured), measured.noise
    normalised, scaling = with_shared_errors(deployment, plain, noise), plain.scaling
    start = None if measured.start is None else scaling.to_radii(measured.start.detach())[: plain.problem.dims]
    for _ in range(early_searches(deployment, plain.problem)):
        with torch.no_grad():
            first = search(normalised.problem.map(Tensor.detach), noise, start).best
        normalised = as_found(deployment, plain, noise, first, normalised.problem)
    with torch.no_grad():
        problem = normalised.problem.map(Tensor.detach) if graph else normalised.problem
        hidden = None
        if deployment.offset_std is not None:
            hidden = (deployment.offset_std * scaling.rate) ** 2 / problem.variance()
        minima = search(problem, noise, start)
        assessment = (assess if minima.pool is None else uncompiled(assess))(problem, noise, minima, normalised, hidden)
        position = minima.best.position
    if not assessment.is_plain:
        # A line sees only the angle to itself. Of that cone, the two level sides are given.
        is_blind = (assessment.reason == Reason.GEOMETRY.value) | (assessment.reason == Reason.TOO_FEW_SENSORS.value)
        if 2 * is_blind.sum() > len(is_blind) and (level := deployment.level_with_a_line()) is not deployment:
            return _solve(level, measured, make, iterations, graph)
    with torch.no_grad():
        if make is not None:
            minima, position, arrived = descend(problem, noise, minima, start, make, iterations)
            reached = assess(problem, noise, minima, normalised, hidden)
            # No number of iterations mends what the global search found to be worse than a slow optimizer.
            reason = reached.reason.where(arrived, Reason.ITERATIONS.value)
            reason = reason.where(assessment.reason <= Reason.ITERATIONS.value, assessment.reason)
            placed, shortfall = has_position(status_of(reason)), outer(position - minima.best.position)
            covariance, heading = reached.covariance + shortfall * placed, position.where(placed, reached.heading)
            assessment = Verdict(reason, covariance, heading, reached.alternative)
    return (report if assessment.is_plain else uncompiled(report))(
        deployment, measured, normalised, minima, position, assessment, graph
    )
