"""`solve`: check, search, judge, and report in the caller's units."""

import math
from typing import Any

import torch
from torch import Tensor

from tdoanet.inputs import Array, choose
from tdoanet.solvers.algebra import outer
from tdoanet.solvers.descent import ITERATIONS, OPTIMIZERS, MakeOptimizer, descend
from tdoanet.solvers.fix import Fix, Status
from tdoanet.solvers.pose import events_at_once, pose
from tdoanet.solvers.problem import Problem
from tdoanet.solvers.query import Layout, Query, read_query
from tdoanet.solvers.report import has_position, report, unanswered
from tdoanet.solvers.search import search
from tdoanet.solvers.verdict import Verdict, judge

METHODS: dict[str, MakeOptimizer | None] = {"auto": None, **OPTIMIZERS}


def solve(
    sensors: Array,
    *,
    speed: Array,
    arrivals: Array | None = None,
    delays: Any = None,
    pairs: Array | None = None,
    std: Array | None = None,
    covariance: Array | None = None,
    height: Array | None = None,
    bounds: tuple[Array, Array] | Array | None = None,
    method: str | MakeOptimizer = "auto",
    start: Array | None = None,
    iterations: int | None = None,
    position_std: Array | None = None,
    clock_std: Array | None = None,
    offsets: Array | None = None,
    offset_std: Array | None = None,
    std_dof: float | None = None,
) -> Fix:
    """Find where each event came from. Leading axes are a batch, and broadcast between all the arguments.

    Args:
        sensors: ``(..., sensors, 2 or 3)`` metres, in any Cartesian frame. A row of NaN is an absent sensor.
        speed: ``(...)`` metres a second.
        arrivals: ``(..., sensors)`` seconds from any origin; NaN where a sensor heard nothing.
        delays: instead of arrivals, ``(..., pairs)`` seconds, or a `Delays`, whose invalid pairs are left out.
        pairs: ``(pairs, 2)`` sensor indices. The delay of ``(i, j)`` is ``t_i - t_j``. By default all ``i < j``.
        std: the noise of each measurement in seconds: a number or ``(..., measurements)``. Pairs are taken as
            differences of independent arrivals. Without it, each event's noise is estimated from its residuals.
        covariance: instead of ``std``, ``(..., measurements, measurements)`` seconds².
        height: ``(...)``, the source's known z.
        bounds: ``(low_corner, high_corner)`` of a box that holds the source, each ``(..., dims)``; inf is allowed.
        method: ``"auto"``, a name in `OPTIMIZERS`, or a function from parameters to a `torch.optim.Optimizer`.
        start: ``(..., dims)``, where an optimizer starts in place of the centroid. ``"auto"`` adds it to its own.
        iterations: the most steps that an optimizer takes; 2,000 by default. ``"auto"`` needs no limit.
        position_std: the sensors' survey error in metres: a number or ``(..., sensors)``.
        clock_std: the error of their clocks in seconds, likewise.
        offsets: ``(..., sensors)`` seconds by which each sensor is known to be late. They are taken off.
        offset_std: ``(...)`` seconds, the error of offsets that were fitted to these events. It leaves no residuals, so
            it only widens the covariance.
        std_dof: for a ``std`` that is itself an estimate, the degrees of freedom that it is worth (see `pool_noise`).
            With 0 it is the least noise, believed until an event's residuals show more. A `Delays` is taken so.

    >>> sensors = torch.tensor([[0.0, 0, 0], [100, 0, 0], [0, 100, 0], [0, 0, 100], [90, 80, 70]])
    >>> arrivals = (sensors - torch.tensor([30.0, 40, 20])).norm(dim=-1) / 1500
    >>> fix = solve(sensors, speed=1500, arrivals=arrivals, std=1e-5)
    >>> fix.position.round(decimals=3).tolist(), Status(int(fix.status)).name
    ([30.0, 40.0, 20.0], 'OK')
    """
    make = method if callable(method) else choose(METHODS, method, "method")
    if iterations is not None and (not hasattr(iterations, "__index__") or iterations < 0):
        raise ValueError(f"iterations must be a whole number of steps, zero or more, got {iterations!r}.")
    query, layout = read_query(
        sensors,
        arrivals,
        delays,
        pairs,
        std_dof,
        speed=speed,
        std=std,
        covariance=covariance,
        height=height,
        bounds=bounds,
        start=start,
        position_std=position_std,
        clock_std=clock_std,
        offsets=offsets,
        offset_std=offset_std,
    )
    count, (size, _), (dims, sensor_count, _) = math.prod(layout.batch), query.values.shape, query.sensors.shape
    if count == 0 or size == 0:
        return unanswered(layout.batch, dims, size, sensor_count, query.sensors.device)
    graph = torch.is_grad_enabled() and any(field is not None and field.requires_grad for field in query)
    step = events_at_once(query, layout)
    steps = ITERATIONS if iterations is None else iterations

    with torch.inference_mode(not graph):
        parts = [
            _solve(query.part(slice(first, first + step)), layout, min(step, count - first), make, steps, graph)
            for first in range(0, count, step)
        ]
    # Joined outside inference mode, so that the caller gets ordinary tensors.
    fields = (torch.cat([part.movedim(-1, 0) for part in field]) for field in zip(*parts, strict=True))
    return Fix(*(field.view(layout.batch + field.shape[1:]) for field in fields))


def _solve(
    query: Query, layout: Layout, count: int, make: MakeOptimizer | None, iterations: int, graph: bool
) -> tuple[Tensor, ...]:
    posed = pose(query, layout, count)
    problem, frame, noise = posed.problem, posed.frame, layout.noise
    with torch.no_grad():
        if graph:
            problem = Problem(*(None if field is None else field.detach() for field in problem))  # type: ignore[arg-type]
        start = None if query.start is None else ((query.start - frame.centre) / frame.radius)[: problem.dims]
        hidden = None if query.offset_std is None else (query.offset_std * frame.rate) ** 2 / problem.variance()
        found = search(problem, noise, start)
        if make is None:
            position, verdict = found.best.position, judge(problem, noise, found, hidden)
        else:
            overall = judge(problem, noise, found, hidden).status
            found, position, arrived = descend(problem, noise, found, start, make, iterations)
            verdict = _after_descent(
                judge(problem, noise, found, hidden), overall, position, found.best.position, arrived
            )
        if posed.contradictory is not None:
            verdict.status.masked_fill_(posed.contradictory & (problem.spare >= 0), Status.INCONSISTENT.value)
    return report(posed, query, layout, found, position, verdict, graph)


def _after_descent(verdict: Verdict, overall: Tensor, last: Tensor, minimum: Tensor, arrived: Tensor) -> Verdict:
    """No number of iterations helps an event that has no position, so its status is the search's."""
    status = torch.where(arrived, verdict.status, Status.NOT_CONVERGED.value)
    status = torch.where(has_position(overall) & (overall != Status.INCONSISTENT.value), status, overall)
    heading = torch.where(has_position(status), last, verdict.heading)
    return Verdict(status, verdict.covariance + outer(last - minimum), heading, verdict.alternative)
