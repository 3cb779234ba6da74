"""`solve`: check, search, judge, and report in the caller's units."""

import math
from typing import Any

import torch
from torch import Tensor

from tdoanet.inputs import Array, choose
from tdoanet.solvers.algebra import dot, outer, where_true
from tdoanet.solvers.descent import ITERATIONS, OPTIMIZERS, MakeOptimizer, descend
from tdoanet.solvers.fix import Fix, Status
from tdoanet.solvers.gradients import follow, follow_covariance
from tdoanet.solvers.pairs import Graph
from tdoanet.solvers.pose import Frame, Posed, events_at_once, pose
from tdoanet.solvers.problem import Problem
from tdoanet.solvers.query import Layout, Query, read_query
from tdoanet.solvers.search import Found, search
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
        bounds: ``(low_corner, high_corner)`` of a box that holds the source, each ``(..., dims)``. Sides may be infinite.
        method: ``"auto"``, a name in `OPTIMIZERS`, or a function from parameters to a `torch.optim.Optimizer`.
        start: ``(..., dims)``, where an optimizer starts in place of the centroid. ``"auto"`` adds it to its own starts.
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
        return _unanswered(layout.batch, dims, size, sensor_count, query.sensors.device)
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
    return _report(posed, query, layout, found, position, verdict, graph)


def _after_descent(verdict: Verdict, overall: Tensor, last: Tensor, minimum: Tensor, arrived: Tensor) -> Verdict:
    """No number of iterations helps an event that has no position, so its status is the search's."""
    status = torch.where(arrived, verdict.status, Status.NOT_CONVERGED.value)
    status = torch.where(_placed(overall) & (overall != Status.INCONSISTENT.value), status, overall)
    heading = torch.where(_placed(status), last, verdict.heading)
    return Verdict(status, verdict.covariance + outer(last - minimum), heading, verdict.alternative)


def _placed(status: Tensor) -> Tensor:
    return (status != Status.DIRECTION_ONLY.value) & (status != Status.UNDERDETERMINED.value)


def _report(
    posed: Posed, query: Query, layout: Layout, found: Found, position: Tensor, verdict: Verdict, graph: bool
) -> tuple[Tensor, ...]:
    """The fields of a `Fix`, with the batch last."""
    frame, best, (status, covariance, heading, alternative) = posed.frame, found.best, verdict
    kept = posed.problem.without(best.rejected)
    placed, known = _placed(status), status != Status.UNDERDETERMINED.value
    ambiguous = status == Status.AMBIGUOUS.value
    if graph:  # a NaN, even one that is masked later, would reach the gradients that events share
        kept = kept.reweighted(torch.where(known, kept.weights, 1.0))
        position, heading = torch.where(known, position, 0.5), torch.where(known, heading, 0.5)
        position = follow(kept, position, where_true(known))
        heading = torch.where(placed, position, follow(kept._replace(box=None), heading, where_true(known & ~placed)))
        alternative = follow(kept, alternative.nan_to_num(), where_true(ambiguous))
        smooth = where_true(placed & ~found.shape.curved)
        covariance = follow_covariance(kept, layout.noise, position, covariance, smooth)

    fitted = kept.ranges(position)
    if layout.pairs is None:
        residuals = posed.values - fitted - (kept.times - fitted - kept.centred(kept.times - fitted))
        inliers, rejected = posed.kept & ~best.rejected, best.rejected
    else:
        residuals = posed.values - fitted[layout.pairs[:, 0]] + fitted[layout.pairs[:, 1]]
        inliers = posed.kept & ~best.rejected[layout.pairs].any(1)
        rejected = posed.heard & (Graph(layout.pairs, len(fitted)).totals(inliers.T.double()).T == 0)
    residuals = torch.where(posed.used & known, residuals / frame.rate, torch.nan)
    measurable = known & (best.spare > 0)
    noise = torch.where(measurable, (best.cost * kept.variance() / best.spare).sqrt() / frame.rate, torch.nan).detach()

    covariance = covariance * (frame.radius * frame.radius)
    if not layout.noise.stated:
        covariance = torch.where(measurable, covariance, torch.inf)
    if frame.height is not None:
        covariance = torch.nn.functional.pad(covariance, (0, 0, 0, 1, 0, 1))
        heading = torch.cat([heading, frame.height.unsqueeze(0)])
    if graph:  # the frame's centre is held fixed, and the sensors' is not
        share = posed.heard / posed.heard.sum(0).clamp(min=1)
        shift = (query.sensors.nan_to_num(0.0, 0.0, 0.0) * share).sum(1) / frame.radius
        heading = heading - (shift - shift.detach())
    direction = heading / (dot(heading, heading) + 1e-300).sqrt()
    return (
        torch.where(placed, _metres(position, frame, query), torch.nan),
        torch.where(placed, covariance, torch.nan),
        torch.where(known, direction, torch.nan),
        torch.where(ambiguous, _metres(alternative, frame, query), torch.nan),
        residuals,
        inliers,
        status,
        rejected,
        noise,
        best.spare.clamp(min=0).long(),
    )


def _metres(position: Tensor, frame: Frame, query: Query) -> Tensor:
    position = torch.addcmul(frame.centre[: len(position)], position, frame.radius)
    if query.low is not None and query.high is not None:  # rounding may have carried it just outside
        inside = position.detach().clamp(query.low[: len(position)].detach(), query.high[: len(position)].detach())
        position = inside + (position - position.detach())
    return position if query.height is None else torch.cat([position, query.height.expand(1, position.shape[1])])


def _unanswered(batch: tuple[int, ...], dims: int, size: int, sensors: int, device: torch.device) -> Fix:
    def full(value: float, *tail: int, dtype: torch.dtype = torch.float64) -> Tensor:
        return torch.full(batch + tail, value, dtype=dtype, device=device)

    return Fix(
        position=full(math.nan, dims),
        covariance=full(math.nan, dims, dims),
        direction=full(math.nan, dims),
        alternative=full(math.nan, dims),
        residuals=full(math.nan, size),
        inliers=full(0, size, dtype=torch.bool),
        status=full(Status.UNDERDETERMINED.value, dtype=torch.int64),
        rejected=full(0, sensors, dtype=torch.bool),
        noise=full(math.nan),
        spare=full(0, dtype=torch.int64),
    )
