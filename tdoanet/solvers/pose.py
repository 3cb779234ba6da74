"""Measurements in the caller's units → a `Problem` in the array's own frame. Gradients pass through."""

from typing import NamedTuple

import torch
from torch import Tensor

from tdoanet.solvers.algebra import dot, identity, outer
from tdoanet.solvers.candidates import chunk_size
from tdoanet.solvers.noise import KNOWN
from tdoanet.solvers.pairs import WRONG_PAIR, Graph, join_pairs
from tdoanet.solvers.problem import FAR, Problem
from tdoanet.solvers.query import Layout, Query

QUIETEST = 1e-9  # radii: the least noise assumed, well above what the solver's own rounding adds
LATEST = 1e3  # radii: a time further than this from the rest is plainly wrong, and is cut to keep the sums finite
OPEN_LOOP = 0.04  # radii of misclosure among the kept pairs, past which they cannot describe one source


class Frame(NamedTuple):
    centre: Tensor  # (dims, batch) metres
    radius: Tensor  # (batch,) metres
    rate: Tensor  # (batch,) radii a second
    height: Tensor | None  # (batch,) radii


class Posed(NamedTuple):
    problem: Problem
    frame: Frame
    used: Tensor  # (measurements, batch): given, and from sensors with positions
    values: Tensor  # (measurements, batch) radii
    kept: Tensor  # (measurements, batch): used, and not a wrong pair
    heard: Tensor  # (sensors, batch)
    contradictory: Tensor | None  # (batch,): the kept pairs disagree among themselves


def events_at_once(query: Query, layout: Layout) -> int:
    """How many events to pose together, so that memory does not grow with the batch."""
    measurements, sensors = query.values.shape[0], query.sensors.shape[1]
    matrix = max(0 if query.covariance is None else measurements, 0 if layout.pairs is None else sensors) ** 2
    return chunk_size(max(sensors // 4, measurements // 8, matrix // 16, 1), query.sensors.device)


def pose(query: Query, layout: Layout, count: int) -> Posed:
    sensors, values = query.sensors.contiguous(), query.values.contiguous().expand(-1, count)
    pairs, placed = layout.pairs, sensors.abs().sum(0) < 1e100
    used = (values.abs() < torch.inf) & (placed if pairs is None else placed[pairs].all(1))
    if query.std is not None:
        used = used & (query.std < torch.inf)
    if query.covariance is not None:
        used = used & query.covariance.diagonal().T.isfinite()
    graph = None if pairs is None else Graph(pairs, sensors.shape[1])
    heard = used if graph is None else graph.totals(used.T.double()).T > 0

    frame, offsets, blur, spread = _frame(query, layout, torch.where(placed, sensors, 0.0), heard)
    origin = values.new_zeros(())
    if graph is None:
        origin = torch.where(used, values.detach(), torch.nan).nanmedian(0).values.nan_to_num()
    values = values - origin
    if query.offsets is not None:
        late = query.offsets.expand(len(heard), -1)
        values = values - (late if pairs is None else late[pairs[:, 0]] - late[pairs[:, 1]])
    values = torch.where(used, values, 0.0) * frame.rate

    # Rounding to a spacing q adds a variance of q² / 12.
    spacing = (origin.abs() * frame.rate.detach() + 4) * layout.time_precision
    extra = ((spacing * spacing + blur * blur) / 12 + QUIETEST**2).unsqueeze(0)
    if query.position_std is not None:
        extra = extra + (query.position_std / frame.radius) ** 2
    if query.clock_std is not None:
        extra = extra + (query.clock_std * frame.rate) ** 2
    std = None if query.std is None else query.std.nan_to_num(1.0, 1.0) * frame.rate
    covariance = None
    if query.covariance is not None:
        covariance = torch.where(outer(used), query.covariance, 0.0) * frame.rate**2

    if graph is None:
        timing = _from_arrivals(values.clamp(-LATEST, LATEST), used, std, covariance, extra, layout)
    else:
        timing = _from_pairs(graph, values.clamp(-LATEST, LATEST), used, std, covariance, extra, query, layout)

    if frame.height is None:
        lift = torch.full_like(extra[:1], 1e-30)
    else:
        offsets, lift = offsets[:2], (offsets[2] - frame.height) ** 2 + 1e-30
    box = None if query.low is None or query.high is None else _box(query.low, query.high, frame)[:, : len(offsets)]
    total = timing.weights.sum(0)
    problem = Problem(offsets, lift, timing.times, timing.weights, total, timing.rank * spread, timing.precision, box)
    return Posed(problem, frame, used, values, timing.kept, heard, timing.contradictory)


def _frame(query: Query, layout: Layout, sensors: Tensor, heard: Tensor) -> tuple[Frame, Tensor, Tensor, Tensor]:
    """The frame, the sensors in it, the spacing of their coordinates, and whether they are at more than one spot."""
    mask = heard.to(sensors.dtype)
    share = mask / mask.sum(0).clamp(min=1)
    centre = (sensors.detach() * share).sum(1)
    offsets = (sensors - centre.unsqueeze(1)) * mask
    radius = dot(dot(offsets, offsets).detach(), share).sqrt()
    magnitude = centre.abs().amax(0) + radius
    spread = radius > magnitude * 1e-14 + 1e-100
    radius = torch.where(spread, radius, 1.0)
    height = None if query.height is None else (query.height - centre[2]) / radius
    frame = Frame(centre, radius, query.speed / radius, height)
    return frame, offsets / radius, magnitude / radius * layout.sensor_precision, spread


def _box(low: Tensor, high: Tensor, frame: Frame) -> Tensor:
    low, high = ((corner.detach() - frame.centre) / frame.radius for corner in (low, high))
    return torch.stack([torch.minimum(low.clamp(min=-FAR), high), torch.maximum(high.clamp(max=FAR), low)])


class _Timing(NamedTuple):
    times: Tensor
    weights: Tensor
    rank: Tensor
    precision: Tensor | None
    kept: Tensor
    contradictory: Tensor | None


def _from_arrivals(
    times: Tensor, used: Tensor, std: Tensor | None, covariance: Tensor | None, extra: Tensor, layout: Layout
) -> _Timing:
    rank = used.sum(0, dtype=times.dtype) - 1
    if covariance is None:
        return _Timing(
            times, _weights(extra if std is None else extra + std * std, used, layout), rank, None, used, None
        )
    covariance = covariance + identity(len(used), times) * extra
    factor = _factor(covariance.permute(2, 0, 1), used.T, layout)
    precision = torch.cholesky_inverse(factor).permute(1, 2, 0) * outer(used)
    pull = precision.sum(1)
    precision = precision - outer(pull) / pull.sum(0).clamp(min=1e-300)
    return _Timing(times, used / covariance.diagonal().T, rank, precision, used, None)


def _from_pairs(
    graph: Graph,
    delays: Tensor,
    used: Tensor,
    std: Tensor | None,
    covariance: Tensor | None,
    extra: Tensor,
    query: Query,
    layout: Layout,
) -> _Timing:
    delays, used, extra = delays.T, used.T, extra.T
    # Survey and clock errors belong to sensors, and so cancel round a loop.
    variances = torch.full_like(delays[:, :1], QUIETEST**2 + (4 * layout.time_precision) ** 2)
    if std is not None:
        variances = variances + std.T**2
    if covariance is not None:
        variances = variances + covariance.diagonal().abs()
    trust = None if query.confidence is None else query.confidence.T
    times, kept, groups, loops, misclosure = join_pairs(graph, delays, variances, used, trust)

    sizes = groups.sum(1)
    linked, rank = sizes > 1, graph.sensors - (1 / sizes).sum(1).round()
    misclosure = misclosure / loops.clamp(min=1)
    gap = misclosure * kept.sum(1) / (kept / variances.detach()).sum(1).clamp(min=1e-300)
    contradictory = (misclosure > WRONG_PAIR**2 / 2) & ((gap > OPEN_LOOP**2) | (layout.noise.dof == KNOWN))

    if covariance is not None:
        incidence = graph.differences(torch.eye(graph.sensors, dtype=times.dtype, device=times.device)).T
        total = covariance.permute(2, 0, 1) + (incidence * extra.unsqueeze(1)) @ incidence.T
        system = torch.cat([incidence.expand(len(kept), -1, -1), delays.unsqueeze(-1)], -1) * kept.unsqueeze(-1)
        whitened = torch.linalg.solve_triangular(_factor(total, kept, layout), system, upper=False)
        normal = whitened[..., :-1].mT @ whitened
        precision, weights = normal[..., :-1], normal.diagonal(0, 1, 2)
        anchor = groups * weights.detach().mean(1).clamp(min=1e-100)[:, None, None]
        times = torch.linalg.solve_ex(precision + anchor, normal[..., -1]).result
        return _Timing(times.T, weights.T, rank, precision.permute(1, 2, 0), kept.T, contradictory)

    own = graph.variances(variances, kept)
    if layout.noise.dof != KNOWN:  # pairs that disagree show noise, which their arrivals have in part
        own = torch.maximum(own, gap.unsqueeze(1) / graph.totals(kept.double()).clamp(min=1))
    weights = _weights((own + extra).T.contiguous(), linked.T, layout)
    clocks = None
    if (rank + 1 < linked.sum(1)).any():  # each group of sensors has an emission time of its own
        members = groups.permute(1, 2, 0) * weights
        share = members / members.sum(1, keepdim=True).clamp(min=1e-300)
        clocks = weights.unsqueeze(1) * (identity(graph.sensors, weights) - share)
    return _Timing(times.T.contiguous(), weights, rank, clocks, kept.T, contradictory)


def _weights(variances: Tensor, used: Tensor, layout: Layout) -> Tensor:
    if not layout.noise.dof and len(variances) > 1:
        # These are floors under a noise that is unknown and common to all, so none earns more than the usual weight.
        usual = torch.where(used, variances, torch.nan).nanmedian(0).values.nan_to_num()
        variances = torch.maximum(variances, usual)
    return used / variances


def _factor(covariance: Tensor, used: Tensor, layout: Layout) -> Tensor:
    """The Cholesky factor of the used part of ``(batch, size, size)``. A ridge admits singular ones."""
    diagonal = covariance.diagonal(0, 1, 2).detach()
    ridge = max(1e-10, 4 * used.shape[1] * layout.covariance_precision)
    covariance = covariance * (used.unsqueeze(1) & used.unsqueeze(2))
    factor, failed = torch.linalg.cholesky_ex(covariance + torch.where(used, ridge * diagonal, 1.0).diag_embed())
    skew = (covariance - covariance.mT).abs() > 1e-4 * diagonal.abs().unsqueeze(1)
    if failed.any() | skew.any():
        raise ValueError("covariance must be symmetric and positive semi-definite, in seconds². Check it, or pass std.")
    return factor
