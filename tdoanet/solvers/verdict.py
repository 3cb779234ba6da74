"""From an event's candidates to its covariance and status."""

import math
from typing import NamedTuple

import torch
from torch import Tensor

from tdoanet.solvers.algebra import (
    dot,
    identity,
    inverse,
    longest_axis,
    lowest,
    outer,
    pick,
    take,
    times,
    trace,
    unit,
    where_true,
)
from tdoanet.solvers.candidates import Candidates, hoped
from tdoanet.solvers.fix import Status
from tdoanet.solvers.noise import DECISIVE, POSSIBLE, Noise, far_allowance
from tdoanet.solvers.problem import FAR, Problem, gram
from tdoanet.solvers.refine import refine
from tdoanet.solvers.shape import RANGE_MARGIN, Found
from tdoanet.solvers.starts import plane, plane_waves

SEPARATE = 10.0  # standard deviations between two minima at which the ridge between them passes the 95% level
SINGULAR = 1e12  # ratio of the largest variance to the least, past which only rounding limits the largest
VAGUE = 0.7  # standard deviation, over the distance from the array, at which a position says nothing
VAGUE_DIRECTION = 0.3  # radians
NOISY = 0.02  # radii: noise that may be this large can turn a plane wave into a fit close to the array
ROOMY = 4.0  # radii: bounds that end within this rule out a far source
UNCHECKED_RANGE = 15.0  # radii: with nothing known about the noise, a longer range is as likely to come from it


class Verdict(NamedTuple):
    status: Tensor
    covariance: Tensor  # (dims, dims, batch)
    heading: Tensor  # (dims, batch): a point in the source's direction
    alternative: Tensor  # (dims, batch)


def judge(problem: Problem, noise: Noise, found: Found, hidden: Tensor | None = None) -> Verdict:
    """``hidden`` is noise that no residual shows, as a multiple of the stated variance."""
    pool, best, shape = found
    scale, wide, dof = noise.scales(best.cost, best.spare)
    if hidden is not None:
        wide = wide + hidden
    information, covariance = shape.information, shape.covariance
    if problem.box is not None:  # no position is less certain than its box is wide
        half_width = ((problem.box[1] - problem.box[0]) / 2).clamp(min=1e-3 * (wide * problem.variance()).sqrt())
        limit = torch.where(half_width < FAR / 4, wide / half_width**2, 0.0)
        information = information + limit * identity(problem.dims, limit)
        covariance = inverse(information)

    status, heading = torch.zeros_like(best.event), best.position
    distance = dot(heading, heading)
    unchecked = (best.spare == 0) & (distance > UNCHECKED_RANGE**2) & (not noise.stated)
    variance = trace(covariance)
    loose = (variance * scale > VAGUE**2) | (variance * trace(information) > SINGULAR)
    noisy = wide * problem.variance() * DECISIVE > NOISY**2
    hard = where_true((shape.curved | shape.remote | unchecked | loose | noisy) & (best.spare >= 0))
    if hard.shape[0]:
        some = take(best, hard)
        kept = take(problem, hard).without(some.rejected)
        bent = _bent_covariance(kept, some.position, pick(information, hard), wide[hard])
        covariance, heading = covariance.index_copy(2, hard, bent), heading.clone()
        status[hard], heading[:, hard] = _extent(kept, some, bent, scale[hard], dof[hard], unchecked[hard], noisy[hard])
    covariance = covariance * wide

    alternative = torch.full_like(heading, torch.nan)
    if pool is not None:  # otherwise every event has converged, and fits
        covariance, alternative = _rivals(problem, noise, pool, best, covariance, dof)
        status.masked_fill_((status == Status.OK.value) & ~alternative[0].isnan(), Status.AMBIGUOUS.value)
        status.masked_fill_(~best.converged & (status <= Status.AMBIGUOUS.value), Status.NOT_CONVERGED.value)
        spare = best.spare + (status == Status.DIRECTION_ONLY.value)  # a range that is not fitted uses nothing up
        status.masked_fill_(noise.misfit(best.cost, spare, problem.variance()), Status.INCONSISTENT.value)
    status.masked_fill_(~((best.spare >= 0) & (variance + best.cost < torch.inf)), Status.UNDERDETERMINED.value)
    return Verdict(status, covariance, heading, alternative)


def _bent_covariance(kept: Problem, position: Tensor, information: Tensor, scale: Tensor) -> Tensor:
    """The covariance, over ``scale``, with the cost followed to second order along its weakest axis v.

    A move of δ along v changes the ranges by Jvδ + kδ²/2. The part of k that no other move can undo limits δ, even in
    the plane of a flat array, where Jv is 0. The rest bends the valley, and widens the other axes.
    """
    local, linear = kept.linearise(position), inverse(information)
    axis = longest_axis(linear)
    across = inverse(information + trace(information) * outer(axis))
    curvature = kept.centred((1 - dot(local.rows[:-1], axis.unsqueeze(1)) ** 2) / local.ranges)
    bend = times(across, times(local.weighted[:-1], curvature))
    rest = kept.centred(curvature - dot(local.rows[:-1], bend.unsqueeze(1)))
    stiffness = (dot(rest, kept.weighted(rest)).clamp(min=0) * scale).sqrt()
    added = (stiffness - 1 / dot(axis, times(linear, axis))).clamp(min=0)
    covariance = inverse(information + added * outer(axis))
    return covariance + outer(bend) * dot(axis, times(covariance, axis)) ** 2 * scale


def _extent(
    kept: Problem, best: Candidates, covariance: Tensor, scale: Tensor, dof: Tensor, unchecked: Tensor, noisy: Tensor
) -> tuple[Tensor, Tensor]:
    """Whether each event has a position, a direction or neither, and a point in that direction."""
    position, variance = best.position, trace(covariance)
    distance = dot(position, position)
    singular = ~(variance * trace(kept.linearise(position).gram[:-1, :-1]) < SINGULAR)
    vague = singular | (variance * scale > VAGUE**2 * (1 + distance))
    status = torch.where(vague, Status.UNDERDETERMINED.value, Status.OK.value)

    room = far_allowance(scale, dof, distance)
    radial = dot(position, times(covariance, position)) * room * RANGE_MARGIN
    remote = unchecked | (radial > distance * (1 + distance))
    ghost = noisy & (distance < UNCHECKED_RANGE**2)
    remote |= ghost & (hoped(kept, kept.cost(plane_waves(kept) * FAR).amin(0)) < best.cost + room)
    if kept.box is not None:
        corner = kept.box.abs().amax(0)
        remote &= dot(corner, corner) > ROOMY**2
    remote = where_true(remote | vague)
    if remote.shape[0] == 0:
        return status, position
    some = take(kept, remote)
    heading, cost = _plane_wave(some, pick(position, remote))
    fits = (cost < best.cost[remote] + room[remote]) | unchecked[remote]
    offsets = some.centred(some.sensors)
    aperture = torch.linalg.eigvalsh(gram(some.weighted(offsets), offsets).nan_to_num().permute(2, 0, 1))
    aimed = aperture[:, 1] > torch.maximum(scale[remote] / VAGUE_DIRECTION**2, aperture[:, -1] / SINGULAR)
    far = torch.where(aimed, Status.DIRECTION_ONLY.value, Status.UNDERDETERMINED.value)
    status[remote] = torch.where(fits, far, status[remote])
    fitted = pick(position, remote)
    if kept.lift.shape[0] > 1:  # at a known height a plane wave is level, and only the fit shows the elevation
        fits &= dot(unit(heading), unit(fitted)) < math.cos(VAGUE_DIRECTION)
    return status, position.index_copy(1, remote, heading.where(fits, fitted))


def _plane_wave(kept: Problem, position: Tensor) -> tuple[Tensor, Tensor]:
    """The best source at infinity, and its cost. A tie goes to the upper side, unless bounds chose the lower."""
    count = position.shape[1]
    start = torch.cat(list(plane_waves(kept)), -1)
    start = start * (FAR / start.abs().amax(0))
    face = start.abs() == start.abs().amax(0)
    face &= face.cumsum(0) == 1
    box = torch.stack([start.where(face, -100 * FAR), start.where(face, 100 * FAR)])
    twice = take(kept, torch.arange(2 * count, device=start.device) % count)
    headings, costs, _ = refine(twice._replace(box=box), start)
    lower = costs[count:] < costs[:count]
    heading, cost = headings[:, count:].where(lower, headings[:, :count]), torch.minimum(costs[:count], costs[count:])

    centre, normal, _ = plane(kept)
    side = normal if kept.box is None else normal.where(dot(position - centre, normal) > -1e-3, -normal)
    image = heading - 2 * dot(heading, side).clamp(max=0) * side
    return image.where(kept.cost(image) < cost * 1.001 + 0.01, heading), cost


def _rivals(
    problem: Problem, noise: Noise, pool: Candidates, best: Candidates, covariance: Tensor, dof: Tensor
) -> tuple[Tensor, Tensor]:
    """The covariance widened for likely minima nearby, and the likeliest separate one."""
    count, event = best.event.shape[0], pool.event
    behind = (pool.score - best.score[event]) * (1 + 1 / dof[event])
    # Sensors can always be dropped to fit somewhere else, so that needs better odds to count.
    close = behind < torch.where(pool.spare == best.spare[event], DECISIVE, POSSIBLE)
    close &= (pool.cost == best.cost[event]) | ~noise.misfit(pool.cost, pool.spare, problem.variance()[event])

    offset = pool.position - pick(best.position, event)
    apart = dot(offset, times(pick(inverse(covariance), event), offset))
    # A minimum that implies more noise is broader by as much.
    breadth = (
        torch.div(*noise.posterior(pool.cost, pool.spare)) / torch.div(*noise.posterior(best.cost, best.spare))[event]
    )
    separate = apart > SEPARATE**2 * breadth.clamp(min=1)
    score, index = lowest(pool.score.masked_fill(~(close & separate), torch.inf), event, count)
    alternative = torch.where(score < torch.inf, pick(pool.position, index), torch.nan)

    share = torch.sigmoid((best.score[event] - pool.score) / 2)
    merged = close & ~separate & (pool.score < best.score[event] + POSSIBLE)
    reach, index = lowest(torch.where(merged, -share * apart, 0.0).nan_to_num(), event, count)
    # Rejecting a sensor that was only unlucky also makes the rest look quieter than they are.
    louder = -lowest(torch.where(merged, share * (1 - breadth), 0.0).nan_to_num(), event, count)[0].clamp(max=0)
    covariance = covariance * (1 + louder)
    return covariance + torch.where(reach < 0, outer(pick(offset, index)) * share[index], 0.0), alternative
