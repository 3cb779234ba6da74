"""The covariance of a fit: the linearised one, and what must be added to it for a 95% ellipse to hold."""

import math
from statistics import NormalDist

import torch
from torch import Tensor

from tdoanet.geometry import dot
from tdoanet.model.medium import PathErrors
from tdoanet.model.propagation import rays
from tdoanet.solvers.algebra import (
    eliminate,
    gram,
    identity,
    inverse,
    longest_axis,
    lowest,
    outer,
    pick,
    product,
    take,
    times,
    trace,
    unit,
)
from tdoanet.solvers.candidates import Candidates, pieces
from tdoanet.solvers.noise import DECISIVE, RISK, Noise
from tdoanet.solvers.problem import Problem

SEPARATE = 10.0  # standard deviations between two minima at which the ridge between them passes the 95% level
# Two positions are one place if they are so many times further apart in height than on the map, and within these radii.
STEEP, NEAR_ON_THE_MAP = 2.0, 0.5
SHARED_PATH = 2.0  # radii from the sensors: further out, the paths to all of them run together, and bend alike


def medium_covariance(kept: Problem, position: Tensor, covariance: Tensor, scale: Tensor, errors: PathErrors) -> Tensor:
    """What errors of the medium add to a fit whose ``covariance`` is (JᵀWJ)⁻¹, and whose noise is ``scale`` / W.

    They are consider parameters (Schmidt, 1966): θ, of unit variance, is not estimated, and adds Aθ to the arrivals.
    A wrong speed adds a share of each range, and a wind a share of each sensor's x or y. That moves the fit by Gθ, with
    G = (JᵀWJ)⁻¹ JᵀWA. The rest of Aθ shows in the residuals, so θ is taken with its mean and spread given those.
    """
    if len(parts := pieces(kept, scale.shape[0])) > 1:
        errors = PathErrors(*(error.expand_as(scale) for error in errors))
        some = ((take(kept, at), position[:, at], covariance[..., at], scale[at], take(errors, at)) for at in parts)
        return torch.cat([medium_covariance(*part) for part in some], -1)
    vectors, ranges = rays(position.unsqueeze(1), kept.sensors, 0, kept.off_plane)
    bearings = vectors / ranges
    gain = product(covariance, kept.weighted(kept.centred(bearings)))
    effects = torch.cat([errors.shared_effects(ranges, kept.sensors), (kept.times - ranges)[None]])
    moves = gram(effects[:3], gain)  # Gᵀ
    effects[:3].sub_(product(moves, bearings))
    effects = kept.centred(effects)
    visible, seen = (gram(kept.weighted(effects[:3]), effects) / scale).split_with_sizes([3, 1], 1)
    solved = eliminate(torch.cat([visible + identity(3, scale), moves, seen], 1), 3)
    spread, shift = product(moves.transpose(0, 1), solved).split_with_sizes([kept.dims, 1], 1)
    bends = gain * (errors.path * ranges.clamp(max=SHARED_PATH))
    return gram(bends, bends).add_(spread).addcmul_(shift, shift.transpose(0, 1))


def plane_wave_covariance(kept: Problem, heading: Tensor, scale: Tensor, errors: PathErrors | None) -> Tensor:
    """The covariance, across the line of sight, of a source that is held at the distance of ``heading``."""
    information = kept.linearise(heading).information
    radial = 1e6 * trace(information) * outer(unit(heading))
    covariance = across_covariance((information + radial) / scale, heading) / scale
    return covariance * scale + (0 if errors is None else medium_covariance(kept, heading, covariance, scale, errors))


def across_covariance(information: Tensor, heading: Tensor) -> Tensor:
    """The inverse of the ``information`` on a far point whose range is held.

    Level with a flat array, a turn of δ upwards changes the delays only by δ² / 2, and that is what limits it.
    """
    distance = dot(heading, heading)
    precision = (trace(information) * distance - dot(heading, times(information, heading))).clamp(min=0)
    limit = (precision.sqrt() / 2 + 1 / math.pi**2) / distance
    return inverse(information + limit * identity(len(heading), limit))


def angle_errors(heading: Tensor, covariance: Tensor) -> Tensor:
    """The standard deviations in degrees, ``(2, batch)``, of a point's azimuth and elevation seen from the origin."""
    x, y, *z = heading.unbind()
    east = torch.stack([-y, x, *map(torch.zeros_like, z)])
    level = dot(east, east)
    # In two dimensions there is no elevation.
    up = torch.linalg.cross(heading, east, dim=0) / dot(heading, heading) if z else east * torch.nan
    gradients = torch.stack([east / level, up / level.sqrt()])
    variances = dot(product(gradients, covariance), gradients, 1)
    return variances.clamp(0.0, math.pi**2).sqrt().rad2deg()


def second_order_covariance(
    kept: Problem, position: Tensor, information: Tensor, prior: Tensor, scale: Tensor
) -> Tensor:
    """The covariance, over ``scale``, with the cost followed to second order along its weakest axis v.

    ``prior`` is the part of the ``information`` that comes from bounds.

    A move of δ along v changes the ranges by Jvδ + kδ²/2. The part of k that no other move can undo limits δ, even in
    the plane of a flat array, where Jv is 0. The rest bends the valley, and widens the other axes.
    """
    local, linear = kept.linearise(position), inverse(information)
    axis = longest_axis(linear)
    across = inverse(local.information + prior + trace(local.information + prior) * outer(axis))
    curvature = kept.centred((1.0 - dot(local.rows[:-1], axis.unsqueeze(1)).square()) / local.ranges)
    bend = times(across, times(local.weighted[:-1], curvature))
    rest = kept.centred(curvature - dot(local.rows[:-1], bend.unsqueeze(1)))
    stiffness = (dot(rest, kept.weighted(rest)).clamp(min=0) * scale).sqrt()
    added = (stiffness - 1 / dot(axis, times(linear, axis))).clamp(min=0)
    covariance = inverse(information + added * outer(axis))
    return covariance + outer(bend) * dot(axis, times(covariance, axis)) ** 2 * scale


def is_vertical(offset: Tensor) -> Tensor:
    """Whether ``(dims, batch)`` radii between two positions are mainly a height, and little on the map."""
    level = dot(offset[:2], offset[:2])
    return (level < NEAR_ON_THE_MAP**2) & (level * STEEP**2 < offset[2:].square().sum(0))


def spanning(offset: Tensor, chosen: Tensor) -> Tensor:
    """What a covariance needs, for its 95% intervals to reach the ``chosen`` of ``(dims, batch)`` offsets."""
    return outer(offset.where(chosen, 0.0) / NormalDist().inv_cdf(1 - RISK / 2))


def second_modes(
    problem: Problem, noise: Noise, pool: Candidates, best: Candidates, covariance: Tensor, dof: Tensor, largest: Tensor
) -> tuple[Tensor, Tensor]:
    """The covariance widened for likely minima nearby, and the likeliest separate one.

    One that lies elsewhere on the map comes before one that differs mainly in height.
    """
    count, event = best.event.shape[0], pool.event
    # A score integrates over the noise's scale. The factor makes a gap between two of them a likelihood ratio.
    close = (pool.score - best.score[event]) * (1 + 1 / dof[event]) < DECISIVE
    close &= (pool.cost == best.cost[event]) | ~noise.misfit(
        pool.cost, pool.spare, problem.variance()[event], largest[event]
    )

    offset = pool.position - pick(best.position, event)
    apart = dot(offset, times(inverse(pick(covariance, event)), offset))
    # A minimum that implies more noise is broader by as much.
    breadth = (
        torch.div(*noise.posterior(pool.cost, pool.spare)) / torch.div(*noise.posterior(best.cost, best.spare))[event]
    )
    separate = apart > SEPARATE**2 * breadth.clamp(min=1)
    score = pool.score + DECISIVE * is_vertical(offset)
    score, index = lowest(score.masked_fill(~(close & separate), torch.inf), event, count)
    alternative = torch.where(score < torch.inf, pick(pool.position, index), torch.nan)

    share = torch.sigmoid((best.score[event] - pool.score) / 2)
    merged = close & ~separate & (share > RISK)  # what a 95% ellipse must allow for
    reach, index = lowest(torch.where(merged, -share * apart, 0.0).nan_to_num(), event, count)
    # Rejecting a sensor that was only unlucky also makes the rest look quieter than they are.
    louder = -lowest(torch.where(merged, share * (1 - breadth), 0.0).nan_to_num(), event, count)[0].clamp(max=0)
    covariance = covariance * (1 + louder)
    return covariance + torch.where(reach < 0, outer(pick(offset, index)) * share[index], 0.0), alternative
