"""The coarse-to-fine search for the position that all pairs vote for.

All of space is folded into the unit ball, ``x = centre + SCALE size u / (1 - |u|²)``. Delays change about evenly with
``u``, from between the sensors out to infinity, so one grid serves a compact array's directions and a wide network's
positions, and needs no bounds. A cell's score is the sum over pairs of the log of the mean vote over all the delays
that the cell covers, so a narrow peak is never stepped over. The best cells are halved along every axis, and so on.
"""

import itertools
import math
from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn import functional

from tdoanet.localize.layout import LEVEL_MARGIN, Layout
from tdoanet.localize.votes import BINS, Votes

SCALE = 0.7  # puts the outermost sensors about half-way to the ball's edge
EDGE = 0.998  # of the ball: 175 array sizes away, where every wavefront is flat
FIRST_CELLS = {2: 16, 3: 8}  # along each axis, before the first halving; after the last, a cell covers about one bin
BEAMS = (128, 256, 256, 64, 16)  # cells halved at each level: most at first, when scores say least
OUTSIDE = 1e3  # score lost by a cell beyond the bounds
DOUBT = 0.05  # the probability of other places from which a position is ambiguous
POINTS = 4096  # of a map, scored at once
APART = 4.0  # tolerances between the delays of two positions that count as different answers


class Found(NamedTuple):
    position: Tensor  # (batch, dims)
    log_odds: Tensor  # (batch,): one source somewhere, against unrelated channels
    rival: Tensor  # (batch, dims): the best place that needs other peaks
    doubt: Tensor  # (batch,): the probability of all such places


def cell_scores(votes: Votes, bins: Tensor, widths: Tensor) -> Tensor:
    """Scores ``(batch, cells)`` of cells that cover ``widths`` around ``bins``, both ``(batch, pairs, cells)``."""
    half = widths.mul(0.5).clamp_(min=0.5)
    first = (bins - half).add_(0.5).clamp_(0, BINS - 1).floor_()
    last = (bins + half).add_(0.5).clamp_(max=BINS).floor_().clamp_(min=first + 1)
    totals = functional.pad(votes.density.cumsum(-1), (1, 0))
    return totals.gather(-1, last.long()).sub_(totals.gather(-1, first.long())).div_(last.sub_(first)).log_().sum(1)


def vote_bins(points: Tensor, votes: Votes, layout: Layout) -> Tensor:
    """Fractional bins ``(batch, pairs, cells)`` for points ``(batch, dims, cells)``, in sizes from the centre."""
    sensors = ((layout.sensors.detach() - layout.centre[:, None]) / layout.size[:, None, None]).to(points)
    ranges = (points[:, None] - sensors[..., None]).square_().sum(2).sqrt_()
    per_size = (layout.crossing[:, None] / votes.reach * (BINS / 2))[..., None]
    return ((per_size * layout.incidence).to(points) @ ranges).add_(BINS / 2).float()


def search(votes: Votes, layout: Layout) -> Found:
    batch, device = len(votes.density), votes.density.device
    free = layout.unknowns - 1
    corners = torch.tensor(list(itertools.product((-1.0, 1.0), repeat=free)), device=device).T[..., None]
    children = corners.shape[1]
    half = 1 / FIRST_CELLS[free]
    axis = torch.arange(half - 1, 1, 2 * half, device=device)
    parents = torch.cartesian_prod(*[axis] * free)
    parents = parents[parents.norm(dim=-1) < 1 + half].T.expand(batch, -1, -1)
    box = _box(layout)
    ground = ((layout.ground - layout.centre[:, -1:]) / layout.size[:, None]).float()
    # N sensors have only N - 1 free delays, so their N (N - 1) / 2 votes overstate the case.
    overcount = max(1.0, layout.sensors.shape[1] / 2)

    leaves = []  # every cell that was not halved: together they tile the space
    for beam in (*BEAMS, 1):
        half /= 2
        cells = (parents[:, :, None] + half * corners).flatten(2)  # (batch, free, children × parents)
        points, excluded = _unfold(cells, half, children, box)
        bins = vote_bins(points, votes, layout)
        # Siblings lie one cell apart, so their spread is what each of them covers.
        siblings = bins.unflatten(-1, (children, -1))
        widths = (siblings.amax(2) - siblings.amin(2)).repeat(1, 1, children)
        scores = cell_scores(votes, bins, widths) - OUTSIDE * excluded
        if ground.isfinite().any():
            scores += overcount * _height_prior(points, half, ground)
        finest = beam == 1
        best = scores.topk(beam).indices
        leaves.append((points, bins, widths, scores if finest else scores.scatter(1, best, -math.inf), half**free))
        parents = cells.gather(2, best[:, None].expand(-1, free, -1))

    rows = torch.arange(batch, device=device)
    position, chosen = points[rows, :, best[:, 0]], bins[rows, :, best[:, 0]]
    margin = APART * (layout.tolerance[:, None] + votes.step) / votes.reach * (BINS / 2)
    places, masses, marginal, apart = [], [], [], []
    for points, bins, widths, scores, volume in leaves:
        places.append(points)
        marginal.append(scores + math.log(volume))
        masses.append(scores / math.sqrt(overcount) + math.log(volume))
        apart.append(((bins - chosen[..., None]).abs_().sub_(widths).sub_(margin.float()[..., None])).amax(1) > 0)
    shares = torch.cat(masses, 1).softmax(1) * torch.cat(apart, 1)
    rival = torch.cat(places, 2)[rows, :, shares.argmax(1)]
    log_odds = torch.cat(marginal, 1).logsumexp(1) + votes.strength.sum(1)
    position, rival = (layout.centre + layout.size[:, None] * point for point in (position, rival))
    return Found(position, log_odds, rival, shares.sum(1))


def _height_prior(points: Tensor, half: float, ground: Tensor) -> Tensor:
    """The log of a Cauchy prior on how far cells lie above or below the ground."""
    beyond = (points[:, 2] - points[:, 2].clamp(ground[:, :1], ground[:, 1:])) / (LEVEL_MARGIN + half)
    return -beyond.square().log1p()


def _box(layout: Layout) -> Tensor | None:
    """The corners that the bounds and the height allow, ``(2, batch, dims, 1)`` in array sizes from the centre."""
    if layout.bounds is None and layout.height is None:
        return None
    corners = layout.box
    if layout.height is not None:
        corners[..., 2] = layout.height.detach()
    return ((corners - layout.centre) / layout.size[:, None]).float()[..., None]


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


def score_points(points: Tensor, votes: Votes, layout: Layout) -> Tensor:
    """One window's scores ``(...)`` for a grid ``(..., dims)``, each point covering the step to its neighbours."""
    points = (points - layout.centre[0]) / layout.size
    steps = [torch.gradient(points, dim=axis)[0] for axis in range(points.ndim - 1) if points.shape[axis] > 1]
    scores = []
    for centres, *sides in zip(
        *(grid.flatten(0, -2).T[None].split(POINTS, -1) for grid in (points, *steps)), strict=True
    ):
        bins = vote_bins(centres, votes, layout)
        widths = sum(
            ((vote_bins(centres + side, votes, layout) - bins).abs() for side in sides), torch.zeros_like(bins)
        )
        scores.append(cell_scores(votes, bins, widths))
    return torch.cat(scores, 1).view(points.shape[:-1])
