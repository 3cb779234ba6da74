"""The coarse-to-fine grid search for the position that is likeliest over all pairs: a robust form of SRP.

All of space is folded into the unit ball, ``x = centre + SCALE size u / (1 - |u|²)``. Delays change about evenly with
``u``, from between the sensors out to infinity, so one grid serves a compact array's directions and a wide network's
positions, and needs no bounds. A cell's score is the sum over pairs of the log of the mean likelihood over all the
delays that the cell covers, so a narrow peak is never stepped over. The best cells are halved, and so on.
"""

import math
from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn import functional

from tdoanet.localize.geometry import Geometry
from tdoanet.localize.likelihood import BINS, Likelihoods
from tdoanet.model.propagation import rays

SCALE = 0.7  # puts the outermost sensors about half-way to the ball's edge
EDGE = 0.998  # of the ball: 175 array sizes away, where every wavefront is flat
FIRST_CELLS = {2: 16, 3: 8}  # along each axis, before the first halving; after the last, a cell covers about one bin
BEAMS = (128, 256, 256, 64, 16)  # cells halved at each level: most at first, when scores say least
OUTSIDE = 1e3  # score lost by a cell beyond the bounds
POINTS = 4096  # of a map, scored at once
APART = 4.0  # tolerances between the delays of two positions that count as different answers


class Maximum(NamedTuple):
    position: Tensor  # (batch, dims)
    log_odds: Tensor  # (batch,): one source somewhere, against unrelated channels
    second_mode: Tensor  # (batch, dims): the best place that needs other peaks
    other_probability: Tensor  # (batch,): the probability of all such places


def cell_scores(likelihoods: Likelihoods, bins: Tensor, widths: Tensor) -> Tensor:
    """Scores ``(batch, cells)`` of cells that cover ``widths`` around ``bins``, both ``(batch, pairs, cells)``."""
    half = widths.mul(0.5).clamp_(min=0.5)
    first = (bins - half).add_(0.5).clamp_(0, BINS - 1).floor_()
    last = (bins + half).add_(0.5).clamp_(max=BINS).floor_().clamp_(min=first + 1)
    totals = likelihoods.totals
    return totals.gather(-1, last.long()).sub_(totals.gather(-1, first.long())).div_(last.sub_(first)).log_().sum(1)


class DelayBins:
    """Gives fractional bins ``(batch, pairs, cells)`` for points ``(batch, dims, cells)``, in sizes from the centre."""

    def __init__(self, likelihoods: Likelihoods, geometry: Geometry, dtype: torch.dtype) -> None:
        self.sensors = ((geometry.sensors - geometry.centre[:, None]) / geometry.size[:, None, None])[..., None].to(
            dtype
        )
        per_second, late = BINS / 2 / likelihoods.reach, geometry.lateness
        self.matrix = ((geometry.crossing[:, None] * per_second)[..., None] * geometry.incidence).to(dtype)
        self.zero = (BINS / 2 + per_second * (0 if late is None else late @ geometry.incidence.T))[..., None].to(dtype)

    def __call__(self, points: Tensor) -> Tensor:
        return torch.baddbmm(self.zero, self.matrix, rays(points[:, None], self.sensors, 2)[1]).float()


def grid_search(likelihoods: Likelihoods, geometry: Geometry) -> Maximum:
    batch, device = len(likelihoods.density), likelihoods.density.device
    free = geometry.unknowns - 1
    signs = torch.tensor([-1, 1], dtype=torch.float32, device=device)
    corners = torch.cartesian_prod(*[signs] * free).T[..., None]
    children = corners.shape[1]
    half = 1 / FIRST_CELLS[free]
    axis = torch.arange(half - 1, 1, 2 * half, dtype=torch.float32, device=device)
    parents = torch.cartesian_prod(*[axis] * free)
    parents = parents[parents.norm(dim=-1) < 1 + half].T.expand(batch, -1, -1)
    box, delay_bins = _box(geometry), DelayBins(likelihoods, geometry, torch.float32)
    ground = geometry.deployment.ground
    ground = ground if ground is not None and ground.scale.isfinite().any() else None
    # N sensors have only N - 1 free delays, so their N (N - 1) / 2 likelihoods overstate the case.
    overcount = max(1.0, geometry.sensors.shape[1] / 2)

    leaves = []  # every cell that was not halved: together they tile the space
    for beam in (*BEAMS, 1):
        half /= 2
        cells = (parents[:, :, None] + half * corners).flatten(2)  # (batch, free, children × parents)
        points, excluded = _unfold(cells, half, children, box)
        bins = delay_bins(points)
        # Siblings lie one cell apart, so their spread is what each of them covers.
        siblings = bins.unflatten(-1, (children, -1))
        widths = (siblings.amax(2) - siblings.amin(2)).repeat(1, 1, children)
        scores = cell_scores(likelihoods, bins, widths) - OUTSIDE * excluded
        if ground is not None:
            heights = geometry.centre[:, 2:] + geometry.size[:, None] * points[:, 2]
            scores += overcount * ground.log_prior(heights, half * geometry.size).float()
        finest = beam == 1
        best = scores.topk(beam).indices
        leaves.append((points, bins, widths, scores if finest else scores.scatter(1, best, -math.inf), half**free))
        parents = cells.gather(2, best[:, None].expand(-1, free, -1))

    rows = torch.arange(batch, device=device)
    position, chosen = points[rows, :, best[:, 0]], bins[rows, :, best[:, 0]]
    margin = APART * (geometry.tolerance[:, None] + likelihoods.step) / likelihoods.reach * (BINS / 2)
    margin = margin.float()[..., None]
    # A narrow band's peak is wide, and its flanks are no other place. It ends at the first dip below a blind guess.
    density = likelihoods.density
    offsets = torch.arange(1, BINS).to(chosen) - chosen[..., None]
    low, slope = density[..., 1:] <= 1, density.diff()
    below, above = (
        (sign * offsets).where(low & (sign * offsets > 0) & (sign * slope >= 0), math.inf).amin(-1, True).fmax(margin)
        for sign in (-1, 1)
    )
    places, masses, marginal, apart = [], [], [], []
    for points, bins, widths, scores, volume in leaves:
        places.append(points)
        marginal.append(scores + math.log(volume))
        masses.append(scores / math.sqrt(overcount) + math.log(volume))
        moves = bins - chosen[..., None]
        apart.append(torch.maximum(moves - above, -moves - below).sub_(widths).amax(1) > 0)
    shares = torch.cat(masses, 1).softmax(1) * torch.cat(apart, 1)
    second_mode = torch.cat(places, 2)[rows, :, shares.argmax(1)]
    log_odds = torch.cat(marginal, 1).logsumexp(1) + likelihoods.strength.sum(1)
    position, second_mode = (geometry.centre + geometry.size[:, None] * point for point in (position, second_mode))
    return Maximum(position, log_odds, second_mode, shares.sum(1))


def _box(geometry: Geometry) -> Tensor | None:
    """The corners that the bounds and the height allow, ``(2, batch, dims, 1)`` in array sizes from the centre."""
    low, high, height = geometry.deployment.low, geometry.deployment.high, geometry.deployment.height
    if low is None and height is None:
        return None
    corners = torch.stack([geometry.centre - math.inf, geometry.centre + math.inf])
    if low is not None and high is not None:
        corners[0], corners[1] = low.detach(), high.detach()
    if height is not None:
        corners[..., 2] = height.detach()
    return ((corners - geometry.centre) / geometry.size[:, None]).float()[..., None]


def _unfold(cells: Tensor, half: float, children: int, box: Tensor | None) -> tuple[Tensor, Tensor]:
    """Cells' centres in space, moved into the box, and whether each lies wholly outside the ball or the box."""
    radius = cells.square().sum(1, keepdim=True).sqrt()
    inside = radius.clamp(max=EDGE)
    points = cells * (SCALE * inside / (radius * (1 - inside.square())))
    excluded = radius[:, 0] > 1 + half
    if box is None:
        return points, excluded
    free = cells.shape[1]
    siblings = points.unflatten(-1, (children, -1))
    extent = (siblings.amax(2) - siblings.amin(2)).repeat(1, 1, children)
    allowed = functional.pad(points, (0, 0, 0, box.shape[2] - free)).clamp(box[0], box[1])
    return allowed, excluded | ((allowed[:, :free] - points).abs() > extent).any(1)


def score_points(points: Tensor, likelihoods: Likelihoods, geometry: Geometry) -> Tensor:
    """One window's scores ``(...)`` for a grid ``(..., dims)``, each point covering the step to its neighbours."""
    points = (points - geometry.centre[0]) / geometry.size
    steps = [torch.gradient(points, dim=axis)[0] for axis in range(points.ndim - 1) if points.shape[axis] > 1]
    scores, delay_bins = [], DelayBins(likelihoods, geometry, points.dtype)
    for centres, *sides in zip(
        *(grid.flatten(0, -2).T[None].split(POINTS, -1) for grid in (points, *steps)), strict=True
    ):
        bins = delay_bins(centres)
        widths = sum(((delay_bins(centres + side) - bins).abs() for side in sides), torch.zeros_like(bins))
        scores.append(cell_scores(likelihoods, bins, widths))
    return torch.cat(scores, 1).view(points.shape[:-1])
