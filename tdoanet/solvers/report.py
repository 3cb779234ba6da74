"""From the array's frame back to the caller's units."""

import math

import torch
from torch import Tensor

from tdoanet.solvers.algebra import dot, where_true
from tdoanet.solvers.fix import Fix, Status
from tdoanet.solvers.gradients import follow, follow_covariance
from tdoanet.solvers.pairs import Graph
from tdoanet.solvers.pose import Frame, Posed
from tdoanet.solvers.query import Layout, Query
from tdoanet.solvers.shape import Found
from tdoanet.solvers.verdict import Verdict


def has_position(status: Tensor) -> Tensor:
    return (status != Status.DIRECTION_ONLY.value) & (status != Status.UNDERDETERMINED.value)


def report(
    posed: Posed, query: Query, layout: Layout, found: Found, position: Tensor, verdict: Verdict, graph: bool
) -> tuple[Tensor, ...]:
    """The fields of a `Fix`, with the batch last."""
    frame, best, (status, covariance, heading, alternative) = posed.frame, found.best, verdict
    kept = posed.problem.without(best.rejected)
    placed, known = has_position(status), status != Status.UNDERDETERMINED.value
    ambiguous = status == Status.AMBIGUOUS.value
    if graph:  # a NaN, even one that is masked later, would reach the gradients that events share
        kept = kept.reweighted(torch.where(known, kept.weights, 1.0))
        position, heading = torch.where(known, position, 0.5), torch.where(known, heading, 0.5)
        position = follow(kept, position, where_true(known))
        heading = torch.where(placed, position, follow(kept._replace(box=None), heading, where_true(known & ~placed)))
        alternative = follow(kept, alternative.nan_to_num(), where_true(ambiguous))
        covariance = follow_covariance(kept, layout.noise, position, covariance, placed)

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


def unanswered(batch: tuple[int, ...], dims: int, size: int, sensors: int, device: torch.device) -> Fix:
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
