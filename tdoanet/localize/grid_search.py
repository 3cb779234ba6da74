"""The coarse-to-fine grid search for the position that is likeliest over all pairs: a robust form of SRP.

All of space is folded into the unit ball, ``x = centre + SCALE size u / (1 - |u|²)``. Delays change about evenly with
``u``, from between the sensors out to infinity, so one grid serves a compact array's directions and a wide network's
positions, and needs no bounds. A cell's score is the sum over pairs of the log of the mean likelihood over all the
delays that the cell covers, so a narrow peak is never stepped over. The best cells are halved, and so on.
"""

import math
from functools import cache
from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn import functional

from tdoanet import dsp
from tdoanet.localize.geometry import Geometry
from tdoanet.localize.likelihood import BINS, Likelihoods

SCALE = 0.7  # puts the outermost sensors about half-way to the ball's edge
EDGE = 0.998  # of the ball: 175 array sizes away, where every wavefront is flat
FIRST_CELLS = {2: 16, 3: 8}  # along each axis, before the first halving; after the last, a cell covers about one bin
BEAMS = (128, 256, 256, 64, 16)  # cells halved at each level: most at first, when scores say least
WIDE_BEAMS = (*BEAMS[:3], 512)  # likewise for a list of places, each of which then follows its best half
FLANK = 5  # half sides: a cell this near to a better one is part of its peak
OUTSIDE = 1e3  # score lost by a cell beyond the bounds
POINTS = 4096  # of a map, scored at once
APART = 4.0  # tolerances between the delays of two positions that count as different answers


class Maximum(NamedTuple):
    position: Tensor  # (batch, dims)
    log_odds: Tensor  # (batch,): one source somewhere, against unrelated channels
    second_mode: Tensor  # (batch, dims): the best place that needs other peaks
    other_probability: Tensor  # (batch,): the probability of all such places


def cell_scores(likelihoods: Likelihoods, bins: Tensor, widths: Tensor) -> Tensor:
    """Scores ``(batch, cells)`` of cells that cover ``widths`` around ``(batch, pairs, ...)`` bins."""
    half, totals = widths.clamp(min=1).mul_(0.5), likelihoods.totals
    first = (bins - (half - 0.5)).clamp_(0, BINS - 1).floor_().flatten(2)
    last = (bins + (half + 0.5)).clamp_(1, BINS).floor_().flatten(2)
    return totals.gather(-1, last.long()).sub_(totals.gather(-1, first.long())).div_(last.sub_(first)).log_().sum(1)


class DelayBins:
    """Gives fractional bins ``(batch, pairs, cells)`` for points ``(batch, dims, cells)``, in sizes from the centre."""

    def __init__(self, likelihoods: Likelihoods, geometry: Geometry) -> None:
        self.geometry, self.matrix = geometry, (BINS / 2 / likelihoods.reach[..., None] * geometry.incidence).float()

    def __call__(self, points: Tensor) -> Tensor:
        points = torch.addcmul(self.geometry.centre[..., None], self.geometry.size[:, None, None], points.double())
        arrivals = self.geometry.arrivals(points.permute(2, 0, 1)).permute(1, 2, 0)
        return (self.matrix @ arrivals.float()).add_(BINS / 2)


class _Level(NamedTuple):
    """The cells of one size. Siblings lie one cell apart, so their spread is what each of them covers."""

    points: Tensor  # (batch, dims, cells)
    bins: Tensor  # (batch, pairs, children, parents)
    widths: Tensor  # (batch, pairs, 1, parents)
    scores: Tensor  # (batch, cells): minus infinity for a cell that was halved, so that all levels tile the space
    log_volume: float


class _Halving:
    """Scores the halves of cells."""

    def __init__(self, likelihoods: Likelihoods, geometry: Geometry) -> None:
        self.likelihoods, self.geometry, self.free = likelihoods, geometry, geometry.unknowns - 1
        first, self.corners = _first_cells(self.free, likelihoods.density.device)
        self.first = first.expand(likelihoods.density.shape[0], -1, -1)
        self.box, self.delay_bins, ground = _box(geometry), DelayBins(likelihoods, geometry), geometry.deployment.ground
        self.ground = ground if ground is not None and ground.scale.isfinite().any() else None
        # N sensors have only N - 1 free delays, so their N (N - 1) / 2 likelihoods overstate the case.
        self.overcount = max(1.0, len(geometry.pairs) / (geometry.sensors.shape[1] - 1))

    def half(self, depth: int) -> float:
        """Half the side of a cell of this level."""
        return 0.5 ** (depth + 1) / FIRST_CELLS[self.free]

    def __call__(self, parents: Tensor, depth: int) -> tuple[Tensor, _Level]:
        """The ``(batch, free, cells)`` children of such ``parents``, in the ball, and their level."""
        half, geometry = self.half(depth), self.geometry
        cells = torch.add(parents.unsqueeze(2), self.corners, alpha=half)  # (batch, free, children, parents)
        points, excluded = _unfold(cells, half, self.box)
        bins = self.delay_bins(points).unflatten(-1, cells.shape[2:])
        widths = _spread(bins)
        scores = cell_scores(self.likelihoods, bins, widths).sub_(excluded, alpha=OUTSIDE)
        if self.ground is not None:
            heights = geometry.centre[:, 2:] + geometry.size[:, None] * points[:, 2]
            scores += self.overcount * self.ground.log_prior(heights, half * geometry.size).float()
        return cells.flatten(2), _Level(points, bins, widths, scores, self.free * math.log(half))

    def metres(self, points: Tensor) -> Tensor:
        """``(batch, some, dims)`` from a level's points."""
        return (self.geometry.centre[..., None] + self.geometry.size[:, None, None] * points).mT


def best_places(likelihoods: Likelihoods, geometry: Geometry, count: int) -> tuple[Tensor, Tensor]:
    """The ``(batch, count, dims)`` highest local maxima, and their scores. Where there are fewer, some repeat."""
    halve = _Halving(likelihoods, geometry)
    parents = halve.first
    for depth, beam in enumerate(WIDE_BEAMS):
        cells, level = halve(parents, depth)
        scores, best = level.scores.topk(beam)
        parents = _at(cells, best)
    is_flank = (torch.cdist(parents.mT, parents.mT) < FLANK * halve.half(depth)).tril_(-1).any(-1)
    parents = _at(parents, (scores - OUTSIDE * is_flank).topk(count).indices)
    for depth in range(len(WIDE_BEAMS), len(BEAMS) + 1):
        cells, level = halve(parents, depth)
        scores, child = level.scores.unflatten(1, (-1, count)).max(1)
        parents = _at(cells, best := child * count + torch.arange(count, device=child.device))
    return halve.metres(_at(level.points, best)), scores


def grid_search(likelihoods: Likelihoods, geometry: Geometry, is_compact: bool = False) -> Maximum:
    """The pairs of an array that ``is_compact`` have few lags and so few peaks, and fewer cells are followed."""
    halve, levels = _Halving(likelihoods, geometry), []
    parents = halve.first
    for depth, beam in enumerate((*(beam // (4 if is_compact else 1) for beam in BEAMS), 1)):
        cells, level = halve(parents, depth)
        best = level.scores.topk(beam, sorted=False).indices
        if beam > 1:
            level.scores.scatter_(1, best, -math.inf)
            parents = _at(cells, best)
        levels.append(level)

    points, bins = level[:2]
    middle, reach = _peaks(likelihoods, _at(bins.flatten(2), best))
    apart = torch.cat([(level.bins - middle).abs_().sub_(level.widths + reach).amax(1) for level in levels], -1)
    scores = torch.cat([level.scores.view_as(level.bins[:, 0]) for level in levels], -1).flatten(1)
    volumes = torch.cat([torch.full_like(level.bins[:1, 0], level.log_volume) for level in levels], -1).flatten(1)
    shares = torch.add(volumes, scores, alpha=halve.overcount**-0.5).softmax(1) * apart.flatten(1).gt_(0)
    places = torch.cat([level.points.unflatten(-1, (halve.corners.shape[1], -1)) for level in levels], -1).flatten(2)
    found = torch.cat([_at(points, best), _at(places, shares.argmax(1, keepdim=True))], -1)
    position, second_mode = halve.metres(found).unbind(1)
    log_odds = dsp.log_sum_exp(scores + volumes) + likelihoods.strength.sum(1)
    return Maximum(position, log_odds, second_mode, shares.sum(1))


@cache
@torch.inference_mode(False)  # cached tensors must also serve later calls that need gradients
def _first_cells(free: int, device: torch.device) -> tuple[Tensor, Tensor]:
    """The ``(free, cells)`` centres that cover the ball, and the ``(free, children, 1)`` directions to their halves."""
    half = 1 / FIRST_CELLS[free]
    axis = torch.arange(half - 1, 1, 2 * half, dtype=torch.float32, device=device)
    centres, corners = (torch.cartesian_prod(*[values] * free) for values in (axis, axis.new_tensor([-1, 1])))
    return centres[centres.norm(dim=-1) < 1 + half].T.contiguous(), corners.T[..., None].contiguous()


def _at(values: Tensor, cells: Tensor) -> Tensor:
    """The ``(batch, some)`` cells of ``(batch, rows, cells)``."""
    return values.gather(2, cells.unsqueeze(1).expand(-1, values.shape[1], -1))


def _spread(siblings: Tensor) -> Tensor:
    return siblings.amax(2, keepdim=True).sub_(siblings.amin(2, keepdim=True))


def _peaks(likelihoods: Likelihoods, chosen: Tensor) -> tuple[Tensor, Tensor]:
    """The middle and half the width, each ``(batch, pairs, 1, 1)`` bins, of the peaks at the ``chosen`` bins.

    A narrow band's peak is wide, and its flanks are no other place. It ends at the first dip below a blind guess.
    """
    margin = likelihoods.tolerance * (APART * BINS / 2) / likelihoods.reach
    density, margin = likelihoods.density, margin.float()[..., None]
    offsets = torch.arange(1, BINS, dtype=chosen.dtype, device=chosen.device) - chosen
    dips = (density[..., 1:] <= 1) & (offsets * density.diff() >= 0)
    below, above = (
        side.where(dips & (side > 0), 2 * BINS).amin(-1, keepdim=True).fmax(margin) for side in (-offsets, offsets)
    )
    return (chosen + (above - below) / 2)[..., None], ((above + below) / 2)[..., None]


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


def _unfold(cells: Tensor, half: float, box: Tensor | None) -> tuple[Tensor, Tensor]:
    """Cells' centres in space, moved into the box, and 1 for each that lies wholly outside the ball or the box."""
    radius = (cells * cells).sum(1, keepdim=True).sqrt_()
    inside = radius.clamp(max=EDGE)
    points = cells * (inside * -SCALE).div_(inside.square().sub_(1).mul_(radius))
    excess = radius.sub_(1 + half)
    if box is not None:
        free, box = cells.shape[1], box.unsqueeze(-1)
        allowed = functional.pad(points, (0, 0, 0, 0, 0, box.shape[2] - free)).clamp_(*box.unbind())
        beyond = (allowed[:, :free] - points).abs_().sub_(_spread(points))
        points, excess = allowed, excess.maximum(beyond.amax(1, keepdim=True))
    return points.flatten(2), excess.gt_(0).flatten(1)


def score_points(points: Tensor, likelihoods: Likelihoods, geometry: Geometry) -> Tensor:
    """One window's scores ``(...)`` for a grid ``(..., dims)``, each point covering the step to its neighbours.

    It is `cell_scores` with a cell's edges anywhere between two bins, so that it has a gradient in them.
    """
    steps = [torch.gradient(points.detach(), dim=axis)[0] for axis in range(points.ndim - 1) if points.shape[axis] > 1]
    matrix, totals, scores = BINS / 2 / likelihoods.reach.T * geometry.incidence, likelihoods.totals[0], []

    def bins_of(some: Tensor) -> Tensor:
        return (matrix @ geometry.deployment.arrivals(some).T).float().add_(BINS / 2)

    def total(edges: Tensor) -> Tensor:
        below = edges.detach().long().clamp_(max=BINS - 1)
        return totals.gather(-1, below).lerp(totals[:, 1:].gather(-1, below), edges - below)

    # With each coordinate contiguous in memory, the arithmetic runs along the points and not across their three axes.
    grids = (grid.flatten(0, -2).T.contiguous().T.split(POINTS) for grid in (points, *steps))
    for centres, *sides in zip(*grids, strict=True):
        bins = bins_of(centres)
        widths = sum(((bins_of(centres + side) - bins).abs() for side in sides), torch.zeros_like(bins))
        half = widths.detach().clamp(min=1) / 2
        first, last = (bins - half).clamp(0, BINS - 1), (bins + half).clamp(1, BINS)
        scores.append(((total(last) - total(first)) / (last - first)).log().sum(0))
    return torch.cat(scores).view(points.shape[:-1])
