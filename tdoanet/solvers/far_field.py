"""Whether a source is too far for its range to be seen: a likelihood-ratio test of the fit against a plane wave."""

import math

import torch
from torch import Tensor

from tdoanet.geometry import dot
from tdoanet.solvers.algebra import gram, pick, take, trace, unit, where_true
from tdoanet.solvers.candidates import Candidates, lower_bound, may_be_far
from tdoanet.solvers.initial_guesses import plane, plane_waves
from tdoanet.solvers.newton import refine
from tdoanet.solvers.noise import far_allowance
from tdoanet.solvers.problem import FAR_RADII, Problem

SINGULAR = 1e12  # ratio of the largest variance to the least, past which only rounding limits the largest
VAGUE = 0.7  # standard deviation, over the distance from the array, at which a position says nothing
VAGUE_DIRECTION = 0.3  # radians of standard deviation at which a direction says nothing
NEAR_BOUNDS = 4.0  # radii: bounds that end within this rule out a far source
UNCHECKED_RANGE = 15.0  # radii: with nothing known about the noise, a longer range is as likely to come from it


def far_field_test(
    kept: Problem, best: Candidates, covariance: Tensor, scale: Tensor, dof: Tensor, unchecked: Tensor, noisy: Tensor
) -> tuple[Tensor, Tensor, Tensor]:
    """Which events have only a direction, which have not even that, and a point in each one's direction."""
    position, variance = best.position, trace(covariance)
    distance = dot(position, position)
    singular = ~(variance * trace(kept.linearise(position).information) < SINGULAR)
    blind = singular | (variance * scale > VAGUE**2 * (1 + distance))
    far = torch.zeros_like(blind)

    allowance = far_allowance(scale, dof, distance)
    remote = unchecked | may_be_far(position, covariance, allowance)
    # Much noise can turn a plane wave into a fit close to the array, whose own covariance gives no sign of it.
    remote |= noisy & (lower_bound(kept, kept.cost(plane_waves(kept) * FAR_RADII).amin(0)) < best.cost + allowance)
    if kept.box is not None:
        corner = kept.box.abs().amax(0)
        remote &= dot(corner, corner) > NEAR_BOUNDS**2
    remote = where_true(remote | blind)
    if remote.shape[0] == 0:
        return far, blind, position
    some, fitted = take(kept, remote), pick(position, remote)
    heading, cost = _plane_wave(some, fitted)
    fits = (_bounded_cost(some, heading, cost) < best.cost[remote] + allowance[remote]) | unchecked[remote]
    far[remote], blind[remote] = fits, torch.where(fits, ~sees_direction(some, scale[remote]), blind[remote])
    if kept.off_plane.shape[0] > 1:  # at a known height a plane wave is level, and only the fit shows the elevation
        fits = fits & (dot(unit(heading), unit(fitted)) < math.cos(VAGUE_DIRECTION))
    return far, blind, position.index_copy(1, remote, heading.where(fits, fitted))


def sees_direction(kept: Problem, scale: Tensor) -> Tensor:
    """Whether the array is wide enough, against the noise, along all axes but one."""
    offsets = kept.centred(kept.sensors)
    aperture = gram(kept.weighted(offsets), offsets)
    widest = trace(aperture)
    # The products of the eigenvalues in pairs, over their sum, give the middle one to within a factor of two.
    second = widest if kept.dims == 2 else (widest - (aperture * aperture).sum((0, 1)) / widest) / 2
    return second > torch.maximum(scale / VAGUE_DIRECTION**2, widest / SINGULAR)


def _bounded_cost(kept: Problem, heading: Tensor, cost: Tensor) -> Tensor:
    """Beyond a near floor or surface there is no source, so a far one that the plane wave puts there must be level."""
    if kept.box is None or kept.dims == 2:
        return cost
    limit = heading[2].clamp(*kept.box[:, 2])
    event = where_true((limit != heading[2]) & (limit.abs() < NEAR_BOUNDS))
    if event.shape[0] == 0:
        return cost
    some, start = take(kept, event), pick(heading, event)
    start[2], reach = 0.0, FAR_RADII * torch.tensor([[100.0], [100.0], [0.0]]).to(start)
    return cost.index_copy(0, event, _at_infinity(some, start + 1e-9, reach)[1])


def _at_infinity(kept: Problem, start: Tensor, reach: Tensor | float) -> tuple[Tensor, Tensor]:
    """The best point on the face of a far box that each ``start`` points to, and its cost."""
    start = start * (FAR_RADII / start.abs().amax(0))
    face = start.abs() == start.abs().amax(0)
    face &= face.cumsum(0) == 1
    return refine(kept._replace(box=torch.stack([start.where(face, side * reach) for side in (-1, 1)])), start)[:2]


def _plane_wave(kept: Problem, position: Tensor) -> tuple[Tensor, Tensor]:
    """The best source at infinity, and its cost. A tie goes to the upper side, unless bounds chose the lower."""
    count = position.shape[1]
    start = torch.cat(list(plane_waves(kept)), -1)
    twice = take(kept, torch.arange(2 * count, device=start.device) % count)
    headings, costs = _at_infinity(twice, start, 100 * FAR_RADII)
    lower = costs[count:] < costs[:count]
    heading, cost = headings[:, count:].where(lower, headings[:, :count]), torch.minimum(costs[:count], costs[count:])

    centre, normal, _ = plane(kept)
    side = normal if kept.box is None else normal.where(dot(position - centre, normal) > -1e-3, -normal)
    image = heading - 2 * dot(heading, side).clamp(max=0) * side
    return image.where(kept.cost(image) < cost * 1.001 + 0.01, heading), cost
