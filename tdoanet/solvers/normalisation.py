"""Measurements in the caller's units → a `Problem` in units of the array's radius. Gradients pass through."""

from typing import NamedTuple

import torch
from torch import Tensor

from tdoanet.geometry import dot
from tdoanet.model import Deployment
from tdoanet.model.medium import PathErrors, typical_errors, worst_error
from tdoanet.model.nodes import UNTIED_CROSSINGS, group_means, is_one_group, leaders
from tdoanet.solvers.algebra import identity, outer
from tdoanet.solvers.measurements import Measurements
from tdoanet.solvers.noise import KNOWN, MISFIT_LEVEL
from tdoanet.solvers.pairs import WRONG_PAIR, Graph, join_pairs
from tdoanet.solvers.problem import FAR_RADII, Problem

QUIETEST = 1e-9  # radii: the least noise assumed, well above what the solver's own rounding adds
LATEST = 1e3  # radii: a time further than this from the rest is plainly wrong, and is cut to keep the sums finite
WIDTH = 3.0  # radii across a typical array
WORST_TURN = 0.07  # of a node's radius: the noise of echoes that turn its bearing by about 4°
LEAST_PATH = 1e-4  # of its length: the error of a path through a medium of which nothing is known
OPEN_LOOP = 0.04  # radii of misclosure among the kept pairs, past which they cannot describe one source


class Scaling(NamedTuple):
    """From the caller's units to the problem's: lengths are in radii from the centre of the sensors that heard."""

    centre: Tensor  # (dims, batch) metres
    radius: Tensor  # (batch,) metres
    rate: Tensor  # (batch,) radii a second
    origin: Tensor  # (batch,) seconds: the time from which the arrivals count
    height: Tensor | None  # (batch,) radii
    # (batch,) radii, in which a wavefront is measured: the RMS radius of the nodes, or of sensors on one clock.
    span: Tensor | float = 1.0
    bearing_noise: Tensor | float = 0.0  # (batch,) radii, if it is known. Bearings may be far noisier than is usual.

    def worst_noise(self) -> Tensor:
        """The most that the medium and the survey add to a real array's arrivals, in radii."""
        if isinstance(self.span, Tensor):
            return (WORST_TURN * self.span).clamp(min=MISFIT_LEVEL * self.bearing_noise)
        return WIDTH * worst_error(WIDTH * self.radius)

    def to_radii(self, points: Tensor) -> Tensor:
        return (points - self.centre) / self.radius


class Normalised(NamedTuple):
    problem: Problem
    scaling: Scaling
    errors: PathErrors | None  # of the medium, where the problem's weights do not allow for them already
    used: Tensor  # (measurements, batch): given, and from sensors with positions
    values: Tensor  # (measurements, batch) radii
    kept: Tensor  # (measurements, batch): used, and not a wrong pair
    heard: Tensor  # (sensors, batch)
    open_loops: Tensor | None  # (batch,): the kept pairs disagree among themselves


def normalise(deployment: Deployment, measured: Measurements) -> Normalised:
    sensors = deployment.sensors.permute(2, 1, 0).contiguous()
    values, pairs = measured.values.contiguous().expand(-1, measured.events), measured.pairs
    placed = sensors.abs().sum(0) < 1e100
    usable = placed if deployment.clock_std is None else placed & (torch.inf > deployment.clock_std.T)
    used = (values.abs() < torch.inf) & (usable if pairs is None else usable[pairs].all(1))
    if measured.std is not None:
        used = used & (measured.std < torch.inf)
    if measured.covariance is not None:
        used = used & measured.covariance.diagonal().T.isfinite()
    graph = None if pairs is None else Graph(pairs, deployment.count)
    heard = used if graph is None else graph.totals(used.T.double()).T > 0

    origin = values.new_zeros(())
    if graph is None and not measured.of_ranges:
        origin = torch.where(used, values.detach(), torch.nan).nanmedian(0).values.nan_to_num()
    scaling, offsets, spacing, spread = _scaling(deployment, torch.where(placed, sensors, 0.0), heard, origin)
    values = values - origin
    if (late := deployment.lateness()) is not None:
        late = late.T.expand(len(heard), -1)
        values = values - (late if pairs is None else late[pairs[:, 0]] - late[pairs[:, 1]])
    values = torch.where(used, values, 0.0) * scaling.rate
    nodes, origins = _groups(deployment, scaling, heard)
    if origins is not None and pairs is None:
        values = values - group_means(values.detach(), used, origins, 0) * used
    elif origins is not None and pairs is not None:
        used = used & (origins[pairs[:, 0]] == origins[pairs[:, 1]])

    # Rounding to a spacing q adds a variance of q² / 12.
    tick = (origin.abs() * scaling.rate.detach() + 4.0) * measured.resolution
    extra = ((tick * tick + spacing * spacing) / 12.0 + QUIETEST**2).unsqueeze(0)
    if deployment.position_std is not None and nodes is None:
        extra = extra + (deployment.position_std.T / scaling.radius) ** 2
    if deployment.clock_std is not None and deployment.clock_ids is None:
        extra = extra + (deployment.clock_std.T.nan_to_num(posinf=0.0) * scaling.rate) ** 2
    elif deployment.clock_std is not None and deployment.clock_ids is not None and nodes is None:
        # A scale of the noise also scales the errors that sensors share, so it must not start far below those.
        clocks = leaders(deployment.clock_ids).T.expand_as(heard)
        shared = deployment.clock_std.detach().T.nan_to_num(posinf=0.0) * scaling.rate * ~is_one_group(clocks, heard)
        extra = extra + shared.minimum(WORST_TURN / 2 * _span(offsets, heard, clocks)) ** 2 * (not measured.noise.dof)
    is_known = measured.noise.dof == KNOWN
    if is_known and deployment.path_std is not None and nodes is None:  # a typical path is about one radius long
        extra = extra + deployment.path_std**2
    if not measured.noise.stated and (nodes is not None or measured.of_ranges):
        # Errors of a stated size can only be weighed against a noise of some size.
        span = _span(offsets, heard, nodes)
        extra = extra + (span * typical_errors(deployment.speed, span * scaling.radius).path.clamp(min=LEAST_PATH)) ** 2
    std = None if measured.std is None else measured.std.nan_to_num(1.0, 1.0) * scaling.rate
    covariance = None
    if measured.covariance is not None:
        covariance = torch.where(outer(used), measured.covariance, 0.0) * scaling.rate**2

    if graph is None:
        timing = _from_arrivals(values.clamp(-LATEST, LATEST), used, std, covariance, extra, measured)
    else:
        timing = _from_pairs(graph, values.clamp(-LATEST, LATEST), used, std, covariance, extra, measured)

    origins = origins if graph is None else timing.origins
    if nodes is not None or origins is not None:
        scaling = scaling._replace(span=_span(offsets, heard, origins if nodes is None else nodes))
    if scaling.height is None:
        off_plane = torch.full_like(extra[:1], 1e-30)
    else:
        offsets, off_plane = offsets[:2], (offsets[2] - scaling.height) ** 2 + 1e-30
    box = None
    if deployment.low is not None and deployment.high is not None:
        low, high = (
            scaling.to_radii(corner.detach().T)[: len(offsets)] for corner in (deployment.low, deployment.high)
        )
        box = torch.stack(
            [torch.minimum(low.clamp(min=-FAR_RADII), high), torch.maximum(high.clamp(max=FAR_RADII), low)]
        )
    total = timing.weights.sum(0)
    problem = Problem(
        offsets, off_plane, timing.times, timing.weights, total, timing.rank * spread, timing.precision, box
    )

    if origins is not None:
        is_split = graph is not None and covariance is not None
        problem = problem._replace(origins=origins) if is_split else problem.with_origins(origins)
    if nodes is not None or measured.of_ranges:
        if measured.of_ranges and covariance is not None:
            raise ValueError("Round trips take std, and no covariance.")
        precision = timing.weights * identity(len(heard), total) if measured.of_ranges else problem.precision
        problem = problem._replace(
            precision=precision, nodes=nodes, of_bearings=deployment.of_bearings, of_ranges=measured.of_ranges
        )
        problem = problem._replace(rank=problem.differences(timing.weights > 0) * (spread | measured.of_ranges))
        if nodes is not None and measured.noise.dof:
            scaling = scaling._replace(bearing_noise=problem.variance().detach().sqrt())
        return Normalised(problem, scaling, None, used, values, timing.kept, heard, timing.open_loops)
    errors = None
    if not is_known:
        errors = deployment.path_errors(scaling.radius)
        if deployment.path_std is None:  # each path bends in its own way, so a spare sensor shows that as noise
            errors = PathErrors(errors.speed, errors.wind, errors.path * (problem.spare <= 0.0))
    elif deployment.speed_std is not None or deployment.wind_std is not None:
        # Known noise is tested by χ², so the errors of the medium must be part of it. A wrong speed scales the
        # arrivals, none of which can truly be more than a few radii from the rest.
        stated = deployment.path_errors(scaling.radius, typical=False)
        problem = problem.marginalised(stated.shared_effects(problem.times.clamp(-3, 3), offsets))
    return Normalised(problem, scaling, errors, used, values, timing.kept, heard, timing.open_loops)


def _groups(deployment: Deployment, scaling: Scaling, heard: Tensor) -> tuple[Tensor | None, Tensor | None]:
    """The `Problem`'s nodes, and its origins in so far as the errors of the clocks and the nodes part them."""
    if deployment.clock_ids is None:
        return None, None
    nodes, origins = None, torch.zeros_like(heard, dtype=torch.int64)
    for level, (ids, std) in enumerate(
        [(deployment.clock_ids, deployment.clock_std), (deployment.nodes, deployment.node_std)]
    ):
        nodes = None if ids is None else leaders(ids).T.expand_as(heard)
        if nodes is not None and std is not None:
            errors = group_means(std.detach().T.nan_to_num(posinf=0.0).expand_as(heard), heard, nodes, 0)
            origins = origins.where(errors * scaling.rate < UNTIED_CROSSINGS, 1 + nodes + level * len(heard))
    return nodes, leaders(origins.T).T if origins.any() else None


def _span(offsets: Tensor, heard: Tensor, groups: Tensor | None) -> Tensor:
    """The RMS distance of the sensors from the centres of their groups, or 1 where each is alone."""
    if groups is None:
        return offsets.new_ones(heard.shape[1])
    arms = (offsets - group_means(offsets, heard, groups, 1)).detach() * heard
    span = (arms.square().sum((0, 1)) / arms.any(0).sum(0)).sqrt()
    return span.where(span > QUIETEST, 1.0)


def _scaling(
    deployment: Deployment, sensors: Tensor, heard: Tensor, origin: Tensor
) -> tuple[Scaling, Tensor, Tensor, Tensor]:
    """The scaling, the sensors in radii, the spacing of their coordinates, and whether they are at several spots."""
    mask = heard.to(sensors.dtype)
    share = mask / mask.sum(0).clamp(min=1.0)
    centre = dot(sensors.detach(), share, 1)
    offsets = (sensors - centre.unsqueeze(1)) * mask
    radius = dot(dot(offsets, offsets).detach(), share).sqrt()
    magnitude = centre.abs().amax(0) + radius
    spread = radius > magnitude * 1e-14 + 1e-100
    radius = torch.where(spread, radius, 1.0)
    height = None if deployment.height is None else (deployment.height - centre[2]) / radius
    scaling = Scaling(centre, radius, deployment.speed / radius, origin, height)
    return scaling, offsets / radius, magnitude / radius * deployment.resolution, spread


class _Timing(NamedTuple):
    times: Tensor
    weights: Tensor
    rank: Tensor
    precision: Tensor | None
    kept: Tensor
    open_loops: Tensor | None
    origins: Tensor | None = None


def _from_arrivals(
    times: Tensor, used: Tensor, std: Tensor | None, covariance: Tensor | None, extra: Tensor, measured: Measurements
) -> _Timing:
    rank = used.sum(0, dtype=times.dtype) - 1.0
    if covariance is None:
        return _Timing(
            times, _weights(extra if std is None else extra + std * std, used, measured), rank, None, used, None
        )
    covariance = covariance + identity(len(used), times) * extra
    factor = _factor(covariance.permute(2, 0, 1), used.T, measured)
    precision = torch.cholesky_inverse(factor).permute(1, 2, 0).contiguous() * outer(used)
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
    measured: Measurements,
) -> _Timing:
    delays, used, extra = delays.T, used.T, extra.T
    # Survey and clock errors belong to sensors, and so cancel round a loop.
    variances = torch.full_like(delays[:, :1], QUIETEST**2 + (4 * measured.resolution) ** 2)
    if std is not None:
        variances = variances + std.T**2
    if covariance is not None:
        variances = variances + covariance.diagonal().abs()
    trust = None if measured.confidence is None else measured.confidence.T
    times, kept, groups, loops, misclosure = join_pairs(graph, delays, variances, used, trust)

    sizes = groups.sum(1)
    linked, rank = sizes > 1, graph.sensors - (1 / sizes).sum(1).round()
    misclosure = misclosure / loops.clamp(min=1)
    gap = misclosure * kept.sum(1) / (kept / variances.detach()).sum(1).clamp(min=1e-300)
    open_loops = (misclosure > WRONG_PAIR**2 / 2) & ((gap > OPEN_LOOP**2) | (measured.noise.dof == KNOWN))

    origins = groups.argmax(1).T if (rank + 1 < linked.sum(1)).any() else None
    if covariance is not None:
        incidence = graph.differences(torch.eye(graph.sensors, dtype=times.dtype, device=times.device)).T
        total = covariance.permute(2, 0, 1) + (incidence * extra.unsqueeze(1)) @ incidence.T
        system = torch.cat([incidence.expand(len(kept), -1, -1), delays.unsqueeze(-1)], -1) * kept.unsqueeze(-1)
        whitened = torch.linalg.solve_triangular(_factor(total, kept, measured), system, upper=False)
        normal = whitened[..., :-1].mT @ whitened
        precision, weights = normal[..., :-1], normal.diagonal(0, 1, 2)
        anchor = groups * weights.detach().mean(1).clamp(min=1e-100)[:, None, None]
        times = torch.linalg.solve_ex(precision + anchor, normal[..., -1]).result
        return _Timing(times.T, weights.T, rank, precision.permute(1, 2, 0).contiguous(), kept.T, open_loops, origins)

    own = graph.variances(variances, kept)
    if measured.noise.dof != KNOWN:  # pairs that disagree show noise, which their arrivals have in part
        own = torch.maximum(own, gap.unsqueeze(1) / graph.totals(kept.double()).clamp(min=1))
    weights = _weights((own + extra).T.contiguous(), linked.T, measured)
    return _Timing(times.T.contiguous(), weights, rank, None, kept.T, open_loops, origins)


def _weights(variances: Tensor, used: Tensor, measured: Measurements) -> Tensor:
    if not measured.noise.dof and len(variances) > 1:
        # These are floors under a noise that is unknown and common to all, so none earns more than the usual weight.
        usual = torch.where(used, variances, torch.nan).nanmedian(0).values.nan_to_num()
        variances = torch.maximum(variances, usual)
    return used / variances


def _factor(covariance: Tensor, used: Tensor, measured: Measurements) -> Tensor:
    """The Cholesky factor of the used part of ``(batch, size, size)``. A ridge admits singular ones."""
    diagonal = covariance.diagonal(0, 1, 2).detach()
    ridge = max(1e-10, 4 * used.shape[1] * measured.covariance_resolution)
    covariance = covariance * (used.unsqueeze(1) & used.unsqueeze(2))
    factor, failed = torch.linalg.cholesky_ex(covariance + torch.where(used, ridge * diagonal, 1.0).diag_embed())
    skew = (covariance - covariance.mT).abs() > 1e-4 * diagonal.abs().unsqueeze(1)
    if failed.any() | skew.any():
        raise ValueError("covariance must be symmetric and positive semi-definite, in seconds². Check it, or pass std.")
    return factor
