"""From the problem's units back to the caller's, with the gradients.

Those come from the implicit function theorem at the minimum: the iterations are not part of the graph.
"""

import math

import torch
from torch import Tensor

from tdoanet.geometry import dot
from tdoanet.model import Deployment
from tdoanet.model.deployment import THIN
from tdoanet.model.nodes import is_one_group
from tdoanet.model.propagation import wind_delay
from tdoanet.solvers.algebra import identity, inverse, is_positive_definite, outer, take, times, trace, unit, where_true
from tdoanet.solvers.assessment import Verdict
from tdoanet.solvers.candidates import FLAT, Minima
from tdoanet.solvers.covariance import angle_errors
from tdoanet.solvers.fix import Fix, Status, has_position, status_of
from tdoanet.solvers.initial_guesses import plane
from tdoanet.solvers.measurements import Measurements
from tdoanet.solvers.noise import DECISIVE, Noise
from tdoanet.solvers.normalisation import Normalised, Scaling
from tdoanet.solvers.pairs import Graph
from tdoanet.solvers.problem import FAR_RADII, Problem

OFF_LEVEL = 0.25  # radians: the usual elevation of a source or of its first echoes, which a line takes for azimuth


def report(
    deployment: Deployment,
    measured: Measurements,
    normalised: Normalised,
    minima: Minima,
    position: Tensor,
    assessment: Verdict,
    graph: bool,
) -> Fix:
    """With the batch last. With ``graph``, the results are given their derivatives."""
    best = minima.best
    scaling, pairs, (reason, covariance, heading, alternative, is_plain) = (
        normalised.scaling,
        measured.pairs,
        assessment,
    )
    status = status_of(reason)
    kept = normalised.problem if minima.pool is None else normalised.problem.without(best.rejected)
    placed, known = has_position(status), status != Status.UNDERDETERMINED.value
    ambiguous = (status <= Status.AMBIGUOUS.value) & ~alternative[0].isnan()
    if graph:  # a NaN, even one that is masked later, would reach the gradients that events share
        kept = kept.reweighted(torch.where(known, kept.weights, 1.0))
        position, heading = torch.where(known, position, 0.5), torch.where(known, heading, 0.5)
        position = follow(kept, position, where_true(known))
        heading = torch.where(placed, position, follow(kept._replace(box=None), heading, where_true(known & ~placed)))
        alternative = follow(kept, alternative.nan_to_num(), where_true(ambiguous))
        covariance = follow_covariance(kept, measured.noise, position, covariance, placed)

    fitted = kept.ranges(position)
    if pairs is None:
        emission = dot(kept.times - fitted, kept.weights) / kept.total
        residuals = normalised.values - fitted - emission
        if kept.of_ranges:
            residuals, emission = 2 * (residuals + emission), emission * torch.nan
        elif kept.origins is not None:
            residuals = kept.within(residuals.where(normalised.used, 0.0), kept.origins)
        inliers, rejected = normalised.kept & ~best.rejected, best.rejected
        time = scaling.origin + torch.where(placed, emission, dot(kept.times, kept.weights) / kept.total) / scaling.rate
    else:
        residuals = normalised.values - fitted[pairs[:, 0]] + fitted[pairs[:, 1]]
        inliers = normalised.kept & ~best.rejected[pairs].any(1)
        rejected = normalised.heard & (Graph(pairs, len(fitted)).totals(inliers.T.double()).T == 0)
        time = torch.full_like(best.cost, torch.nan)
    measurable = known & (best.spare > 0)
    noise = torch.where(measurable, (best.cost * kept.variance() / best.spare).sqrt() / scaling.rate, torch.nan)

    if scaling.height is not None:
        covariance = torch.nn.functional.pad(covariance, (0, 0, 0, 1, 0, 1))
        heading = torch.cat([heading, scaling.height.unsqueeze(0)])
    has_error = known if measured.noise.stated else measurable
    azimuth_std, elevation_std = torch.where(has_error, angle_errors(heading.detach(), covariance.detach()), torch.nan)
    other_azimuth = torch.full_like(azimuth_std, torch.nan)
    if not is_plain:
        other_azimuth, azimuth_std = _sides(kept, heading.detach(), alternative.detach(), status, azimuth_std)
    covariance = covariance * (scaling.radius * scaling.radius)
    if deployment.survey_std is not None:
        covariance = covariance + deployment.survey_std**2 * identity(len(covariance), covariance)
    if kept.nodes is not None and deployment.position_std is not None:
        shift = (deployment.position_std.T * normalised.heard).amax(0) * is_one_group(kept.nodes, normalised.heard)
        covariance = covariance + shift**2 * identity(len(covariance), covariance)
    if not measured.noise.stated:
        covariance = torch.where(measurable, covariance, torch.inf)
    if graph:  # the centre is held fixed, and the sensors' own is not
        share = normalised.heard / normalised.heard.sum(0).clamp(min=1)
        shift = (deployment.sensors.permute(2, 1, 0).nan_to_num(0.0, 0.0, 0.0) * share).sum(1) / scaling.radius
        heading = heading - (shift - shift.detach())
    position, alternative = _metres(torch.stack([position, alternative]), scaling, deployment)
    if deployment.wind is not None:
        source = torch.where(placed, position, scaling.centre) - deployment.centre.T
        time = time + wind_delay(source, deployment.speed, deployment.wind.T, 0)
    return Fix(
        position=torch.where(placed, position, torch.nan),
        covariance=torch.where(placed, covariance, torch.nan),
        direction=torch.where(known, heading / (dot(heading, heading) + 1e-300).sqrt(), torch.nan),
        alternative=torch.where(ambiguous, alternative, torch.nan),
        residuals=torch.where(normalised.used & known, residuals / scaling.rate, torch.nan),
        inliers=inliers,
        rejected=rejected,
        noise=noise.detach(),
        spare=best.spare.clamp(min=0).long(),
        reason=reason,
        time=torch.where(known, time, torch.nan),
        azimuth_std=azimuth_std,
        elevation_std=elevation_std,
        alternative_azimuth=other_azimuth,
    )


def _sides(kept: Problem, heading: Tensor, alternative: Tensor, status: Tensor, std: Tensor) -> tuple[Tensor, Tensor]:
    """The azimuth of a second position, or of a bare direction's mirror image in a line or an upright plane.

    Also returns the azimuth's ``std``, with what the unknown elevation adds to it at a line.
    """
    other = alternative[:2].where(status == Status.AMBIGUOUS.value, torch.nan)
    if (far := status == Status.DIRECTION_ONLY.value).any():
        kept, point = kept.map(Tensor.detach), heading[: kept.dims]
        _, normal, thickness = plane(kept)
        image = point - 2 * dot(point, normal) * normal
        fits = (thickness < FLAT**2) | (kept.cost(image) < kept.cost(point) + DECISIVE)
        if kept.box is not None:
            fits &= ((image.sign() * kept.box).amax(0) >= image.abs().clamp(max=1)).all(0)
        other = image[:2].where(far & fits, other)
        if kept.dims == 2:
            along = (1 - dot(unit(point), normal).square()).clamp(min=0).sqrt()
            turn = (along * math.cos(OFF_LEVEL)).acos() - along.acos()
            std = std.hypot(turn.rad2deg() * (far & (thickness < THIN**2)))
    apart = (torch.complex(*other) / torch.complex(*heading[:2])).angle().rad2deg().abs()
    return (torch.atan2(other[1], other[0]).rad2deg() % 360).where(apart > std.nan_to_num(1.0), torch.nan), std


def _metres(position: Tensor, scaling: Scaling, deployment: Deployment) -> Tensor:
    dims, low, high, height = position.shape[1], deployment.low, deployment.high, deployment.height
    position = torch.addcmul(scaling.centre[:dims], position, scaling.radius)
    if low is not None and high is not None:  # rounding may have carried it just outside
        inside = position.detach().clamp(low.detach().T[:dims], high.detach().T[:dims])
        position = inside + (position - position.detach())
    return position if height is None else torch.cat([position, height.expand(2, 1, position.shape[2])], 1)


def follow(kept: Problem, position: Tensor, event: Tensor) -> Tensor:
    """``position`` unchanged, but for the given events moving with the measurements as the minimum does.

    The gradient g is 0 at a minimum, so dp = −H⁻¹ dg. A coordinate on a bound stays there.
    """
    some, here = take(kept, event), position[:, event]
    local = some.linearise(here)
    with torch.no_grad():
        low, high = some.limits()
        free = (here > low) & (here < high)
        # A source at infinity keeps its distance, whichever box it was found in.
        free &= ~((here.abs() >= FAR_RADII * (1 - 1e-9)) & (here.abs() == here.abs().amax(0)))
        information = local.information
        held = identity(some.dims, here) * ~free * trace(information)
        hessian, information = local.hessian() * outer(free) + held, information * outer(free) + held
        response = inverse(torch.where(is_positive_definite(hessian), hessian, information)) * outer(free)
    downhill = local.downhill
    return position.index_add(1, event, times(response.nan_to_num(0.0, 0.0, 0.0), downhill - downhill.detach()))


def follow_covariance(kept: Problem, noise: Noise, position: Tensor, covariance: Tensor, chosen: Tensor) -> Tensor:
    """``covariance`` unchanged, but for the chosen events changing as its linear approximation does, if close."""
    with torch.no_grad():
        ratio = trace(_linear_covariance(kept, noise, position)) / trace(covariance)
        event = where_true(chosen & (ratio > 0) & (ratio < 2))
    linear = _linear_covariance(take(kept, event), noise, position[:, event])
    return covariance.index_add(2, event, linear - linear.detach())


def _linear_covariance(kept: Problem, noise: Noise, position: Tensor) -> Tensor:
    system = kept.linearise(position).gram
    inverted = torch.linalg.inv_ex(system[:-1, :-1].permute(2, 0, 1)).inverse.permute(1, 2, 0)
    return inverted * noise.scales(system[-1, -1], kept.spare, torch.full_like(kept.total, torch.inf))[1]
