"""The posterior over positions that a network's logits define, by adaptive importance sampling.

A network can be asked about any points, and about nothing else. So the region is sampled evenly, and chains then climb
from the best points in ever smaller Gaussian steps. Every point that was tried counts, with the weight exp(logit) / q,
where q is the density of all the proposals together. The weights give each mode's mass, mean and covariance.
"""

import math
from collections.abc import Callable
from typing import NamedTuple

import torch
from torch import Tensor

MISS = 0.3  # m: a larger error is a miss, and two places that are nearer count as one
EVEN_POINTS = 4096  # a third of a metre apart in a large room
CHAINS, STEP_POINTS, STEPS = 24, 24, 6
NARROWEST = 0.25  # of the resolution: the last step's standard deviation
BASIN = 4.0  # standard deviations from a mode's mean within which points belong to it
BASIN_ROUNDS = 8  # in each a basin can grow about twofold along a ridge
LEAST_REACH = 3.0  # m beyond the sensors in which sources are sought, unless the array is wider than that

Scorer = Callable[[Tensor], Tensor]  # from (batch, points, 3) to logits (batch, points)


class Modes(NamedTuple):
    """Each starts with the axes ``(batch, sources)``."""

    position: Tensor  # (..., 3)
    covariance: Tensor  # (..., 3, 3)
    second_mode: Tensor  # (..., 3): the highest summit that belongs to no source
    other_probability: Tensor  # that of all such points, against this mode's


def surroundings(sensors: Tensor, bounds: Tensor | None = None) -> Tensor:
    """The ``(batch, 2, 3)`` corners of where sources are sought: the ``bounds``, and near the sensors on open sides."""
    low, high = sensors.aminmax(dim=1)
    reach = (high - low).amax(-1, keepdim=True).clamp(min=LEAST_REACH)
    if bounds is None:
        return torch.stack([low - reach, high + reach], 1)
    around = torch.stack([low.minimum(bounds[:, 1]) - reach, high.maximum(bounds[:, 0]) + reach], 1)
    return bounds.where(bounds.isfinite(), around)


class Proposals:
    """Draws points, evenly from a box and round centres, and keeps their density. A box may have no height."""

    def __init__(self, box: Tensor, generator: torch.Generator | None = None) -> None:
        self.low, self.high, self.generator = box[:, :1], box[:, 1:], generator
        self.free = self.high > self.low
        self._boxes: list[tuple[Tensor, Tensor, int]] = []
        self._kernels: list[tuple[Tensor, Tensor, int]] = []

    def even(self, count: int, box: Tensor | None = None) -> Tensor:
        low, high = (self.low, self.high) if box is None else (box[:, :1], box[:, 1:])
        self._boxes.append((low, high, count))
        return low + (high - low) * self._random(torch.rand, count)

    def around(self, centres: Tensor, std: Tensor, count: int) -> Tensor:
        """``(batch, centres · count, 3)``, with ``(batch, 1, 1)`` metres of ``std``. Some may lie outside the box."""
        self._kernels.append((centres, std, count))
        steps = self._random(torch.randn, centres.shape[1] * count)
        return centres.repeat_interleave(count, 1) + steps * std * self.free

    def log_density(self, points: Tensor) -> Tensor:
        """``(batch, points)``, in points drawn for each unit of volume."""
        density = torch.zeros_like(points[..., 0])
        for low, high, count in self._boxes:
            density += ((points >= low) & (points <= high)).all(-1) * count / (high - low).where(self.free, 1).prod(-1)
        for centres, std, count in self._kernels:
            heights = (torch.cdist(points - self.low, centres - self.low) / std).square_().clamp_(max=100).mul_(-0.5)
            volume = (math.sqrt(2 * math.pi) * std).where(self.free, 1).prod(-1)
            density += heights.exp_().sum(-1) * count / volume
        return density.log()

    def _random(self, draw: Callable[..., Tensor], count: int) -> Tensor:
        """With a generator the windows share their draws, so that no answer depends on its batch."""
        if self.generator is None:
            return draw(len(self.low), count, 3, dtype=self.low.dtype, device=self.low.device)
        return draw(count, 3, generator=self.generator, device="cpu").to(self.low)


def find_modes(score: Scorer, box: Tensor, resolution: float, sources: int, hints: Tensor | None = None) -> Modes:
    """The highest modes within ``(batch, 2, 3)`` corners. Chains also start from ``(batch, some, 3)`` ``hints``."""
    proposals = Proposals(box, torch.Generator().manual_seed(0))
    low, high, free = proposals.low, proposals.high, proposals.free

    def inside(points: Tensor) -> Tensor:
        return score(points.clamp(low, high)).masked_fill(((points < low) | (points > high)).any(-1), -math.inf)

    tried = [proposals.even(EVEN_POINTS)]
    logits = [inside(tried[0])]
    heights, best = logits[0].detach().topk(CHAINS)
    heads = tried[0].take_along_dim(best[..., None], 1)
    if hints is not None:
        hints = hints.clamp(low, high)
        heads, heights = torch.cat([heads, hints], 1), torch.cat([heights, score(hints).detach()], 1)
    volume = (high - low).where(free, 1).prod(-1, keepdim=True)
    widest = ((volume / EVEN_POINTS) ** (1 / free.sum(-1, keepdim=True).clamp(min=1))).clamp(min=resolution)
    for step in range(STEPS):
        std = widest * (NARROWEST * resolution / widest) ** (step / (STEPS - 1))
        tried.append(proposals.around(heads, std, STEP_POINTS))
        logits.append(inside(tried[-1]))
        tops, best = logits[-1].detach().unflatten(1, (-1, STEP_POINTS)).max(-1)
        moved = tried[-1].unflatten(1, (-1, STEP_POINTS)).take_along_dim(best[..., None, None], 2)[:, :, 0]
        heads, heights = moved.where((tops > heights)[..., None], heads), tops.maximum(heights)
    points, scores = torch.cat(tried, 1), torch.cat(logits, 1)
    return _modes(points, scores - proposals.log_density(points), heads, heights, resolution, sources)


def _modes(
    points: Tensor, log_weights: Tensor, heads: Tensor, heights: Tensor, resolution: float, sources: int
) -> Modes:
    """Each source starts from the highest of the chains' ``heads`` that lies clear of those before it."""
    taken, found = torch.zeros_like(log_weights, dtype=torch.bool), []
    identity = torch.eye(3, dtype=points.dtype, device=points.device)

    def highest() -> Tensor:
        return heads.take_along_dim(heights.argmax(1)[:, None, None], 1)

    def is_within(some: Tensor, mean: Tensor, covariance: Tensor) -> Tensor:
        offsets, extent = some - mean.detach(), covariance.detach() + (resolution / 2) ** 2 * identity
        return (offsets @ extent.inverse() * offsets).sum(-1) < BASIN**2

    def left_out(mask: Tensor) -> Tensor:
        return log_weights.masked_fill(mask, -math.inf).clamp(min=torch.finfo(points.dtype).min)

    for _ in range(sources):
        mean, covariance = highest(), (NARROWEST * resolution) ** 2 * identity
        for _ in range(BASIN_ROUNDS):
            basin = is_within(points, mean, covariance) & ~taken
            weights = left_out(~basin).softmax(1)[..., None]
            mean = (weights * points).sum(1, keepdim=True)
            covariance = (weights * (points - mean)).mT @ (points - mean)
        found.append((mean[:, 0], covariance, left_out(~basin).logsumexp(1)))
        # A sharp mode has ridges, on which some pairs still agree. Near it they are neither a source nor a rival.
        taken = taken | basin | ((points - mean).norm(dim=-1) < MISS)
        heights = heights.masked_fill(
            is_within(heads, mean, covariance) | ((heads - mean).norm(dim=-1) < MISS), -math.inf
        )
    position, covariance, mass = (torch.stack(field, 1) for field in zip(*found, strict=True))
    doubt = (left_out(taken).logsumexp(1, keepdim=True) - mass).detach().sigmoid()
    return Modes(
        position,
        covariance,
        highest().expand_as(position),
        doubt,
    )
