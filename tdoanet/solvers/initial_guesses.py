"""Where to begin looking for minima."""

import torch
from torch import Tensor

from tdoanet.geometry import dot
from tdoanet.solvers.algebra import gram, inverse, longest_axis, times, unit
from tdoanet.solvers.problem import FAR_RADII, Problem

SCATTER_RADII = (0.6, 3.0)  # radii: one ring of starts inside the array, and one outside


def closed_form(problem: Problem) -> Tensor:
    """Two positions, ``(2, dims, batch)``. On exact data they include every solution.

    With s and t centred and the emission time b, the equations |p − sᵢ|² = (tᵢ − b)² are the linear system
    sᵢ·p − tᵢ b = (qᵢ − q̄) / 2, where qᵢ = |sᵢ|² − tᵢ², and the quadric |p|² − b² + q̄ = 0. The system is singular for a
    flat array and for the fewest sensors, and nearly so for a far source, so its weakest direction is left free.
    That gives a line, which meets the quadric twice.
    """
    share = problem.weights / problem.total
    events = torch.cat([problem.sensors, -problem.times.unsqueeze(0)])
    mean = times(events, share)
    events = events - mean.unsqueeze(1)
    space, time = events.split_with_sizes([problem.dims, 1])
    squares = torch.addcmul(problem.off_plane, time, time, value=-1)[0] + dot(space, space)
    offset = dot(squares, share)
    weighted = events * share
    spread = inverse(gram(weighted, events), ridge=1e-11)
    point, line = times(spread, times(weighted, squares - offset)) / 2.0, longest_axis(spread)

    products = torch.stack([line * line, line * point, point * point], 1)
    a, b, c = (products[:-1].sum(0) - products[-1]).unbind()  # space times space, less time times time
    c = c + offset
    # A line that just misses the quadric gives starts on either side, never the saddle between them.
    q = -b - torch.addcmul(b * b, a, c, value=-1).abs_().sqrt_().copysign_(b)
    along = torch.stack([q / a, c / q]).nan_to_num_(0.0).clamp_(-FAR_RADII, FAR_RADII)
    roots = torch.addcmul(point, along.unsqueeze(1), line)
    # A root with negative ranges has been carried through infinity by noise, from the opposite direction.
    space, emission = roots.split_with_sizes([problem.dims, 1], 1)
    return space.where(emission <= 0.0, space / emission * (-FAR_RADII / 10)) + mean[:-1]


def plane_waves(problem: Problem) -> Tensor:
    """Two unit vectors u, ``(2, dims, batch)``, for which tᵢ ≈ −u·sᵢ. The array's thinnest axis is left to |u| = 1."""
    offsets = problem.centred(problem.sensors)
    weighted = problem.weighted(offsets)
    spread = inverse(gram(weighted, offsets), ridge=1e-11)
    line, slope = longest_axis(spread), -times(spread, times(weighted, problem.centred(problem.times)))
    across = slope - dot(slope, line) * line
    # Never in the plane of a flat array, where the cost may have a saddle.
    along = (1 - dot(across, across)).clamp(min=1e-3).sqrt() * _upward(line)
    return torch.stack([unit(across + along), unit(across - along)])


def scattered(problem: Problem) -> Tensor:
    """``(starts, dims, batch)``: points all round the array, for events that the closed form may have missed."""
    corners = torch.cartesian_prod(*[problem.times.new_tensor([-1.0, 1.0])] * problem.dims)
    # Unequal sides keep the starts off the planes of symmetry that arrays tend to have.
    corners = corners * corners.new_tensor([0.55, 0.65, 0.45][: problem.dims])
    rings = torch.cat([corners * radius for radius in SCATTER_RADII])
    return rings.unsqueeze(-1).expand(-1, -1, problem.rank.shape[0])


def plane(problem: Problem) -> tuple[Tensor, Tensor, Tensor]:
    """The centre, upward unit normal and mean squared thickness of the plane (in 2D, line) nearest to the sensors."""
    used = (problem.weights > 0).to(problem.weights.dtype)
    share = used / used.sum(0)
    centre = times(problem.sensors, share)
    offsets = problem.sensors - centre.unsqueeze(1)
    scatter = gram(offsets * share, offsets)
    normal = _upward(longest_axis(inverse(scatter)))
    return centre, normal, dot(normal, times(scatter, normal))


def _upward(normal: Tensor) -> Tensor:
    """A wall's normal points to +y, or failing that to +x."""
    return normal.where(normal[-1] + 1e-5 * normal[-2] + 1e-10 * normal[0] >= 0, -normal)
