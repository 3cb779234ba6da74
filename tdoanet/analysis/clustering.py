"""Clusters of points that each have a covariance, with no radius and no count given.

The n points of a cluster scatter round its mean as their covariances say, times a scale s ≥ 1 for a source that
wanders. With χ² the sum of their squared Mahalanobis distances, s = max(1, χ² / 2n), and the cluster costs

    n log s + χ² / 2s.

Two clusters merge while that raises the cost by less than it takes to say which point belongs to which (the
classification likelihood of model-based clustering). So two sources stay apart once their 95% ellipses no longer
touch, however many points they have, while a cloud with no gap in it becomes one wide cluster.

Tensors have the batch last, and points three coordinates.
"""

from collections.abc import Callable
from typing import NamedTuple

import numpy as np
import polars as pl
import torch
from scipy import special, stats
from scipy.spatial import KDTree
from torch import Tensor

from tdoanet import dsp
from tdoanet.geometry import dot
from tdoanet.solvers.algebra import eliminate, inverse, lowest, take, times, trace, where_true
from tdoanet.solvers.noise import ELLIPSE_SCALE, MISFIT_LEVEL, OUTLIER_RATE, RISK

NEIGHBOURS = 8  # The nearest so many clusters are tried for each merge and each point, and give the density of strays.
SURE_MEMBER = 0.9  # A point that is less likely than this to belong to any one cluster belongs to none.
MEAN_PENALTY = 2.0  # Akaike's, for the mean that a merge saves


class Clusters(NamedTuple):
    mean: Tensor  # (3, clusters), weighted by information
    information: Tensor  # (3, 3, clusters), the sum of the points' inverse covariances
    size: Tensor  # its count of points
    misfit: Tensor  # χ²
    label: Tensor  # Clusters with different labels never merge.

    @classmethod
    def of(cls, points: Tensor, covariance: Tensor, label: Tensor) -> "Clusters":
        """One for each point."""
        return cls(points, inverse(covariance), torch.ones_like(points[0]), torch.zeros_like(points[0]), label)

    @property
    def scale(self) -> Tensor:
        return _scale(self.misfit, self.size)

    @property
    def covariance(self) -> Tensor:
        """That of a typical point. The points of one source share their errors, so their mean is no better."""
        return inverse(self.information) * self.size * self.scale

    def joined(self, owner: Tensor) -> "Clusters":
        """With those as one that have the same ``owner``, which counts from 0. An owner of -1 leaves one out."""
        parts, owner = take(self, kept := where_true(owner >= 0)), owner[kept]

        def total(values: Tensor) -> Tensor:
            size = int(owner.max()) + 1 if len(owner) else 0
            return values.new_zeros(*values.shape[:-1], size).index_add_(-1, owner, values)

        information = total(parts.information)
        mean = times(inverse(information), total(times(parts.information, parts.mean)))
        offsets = parts.mean - mean[:, owner]
        misfit = total(parts.misfit + dot(offsets, times(parts.information, offsets)))
        label = total(0 * parts.label).scatter_reduce_(0, owner, parts.label, "amax")
        return Clusters(mean, information, total(parts.size), misfit, label)


def agglomerate(points: Clusters) -> Tensor:
    """Each point's cluster, counted from 0."""
    owner = _cells(points)
    clusters = points.joined(owner)
    active = torch.arange(len(clusters.size))
    while len(active) and len(clusters.size) > 1:
        index, count = torch.arange(len(clusters.size)), clusters.size
        excess, partner = _best_merges(clusters, active)
        first, second, excess = active[excess < 1], partner[excess < 1], excess[excess < 1]
        if not len(first):
            break
        # The smaller of each pair joins the larger, unless that is joining another itself.
        is_smaller = (count[first] < count[second]) | ((count[first] == count[second]) & (first > second))
        smaller, larger = first.where(is_smaller, second), second.where(is_smaller, first)
        least, pair = lowest(excess, smaller, len(index))
        target = larger[pair].where(least.isfinite(), index)
        numbers = target.where(target[target] == target, index).unique(return_inverse=True)[1]
        clusters, owner, active = clusters.joined(numbers), numbers[owner], numbers[torch.cat([first, second])].unique()
    return owner


def assign(points: Clusters, clusters: Clusters, any_label: bool = False) -> Tensor:
    """The cluster that each point surely belongs to, or -1."""
    if not (len(clusters.size) and len(points.size)):
        return torch.full_like(points.label, -1)
    near = _nearest(clusters, points, any_label)[1]
    own, of_mean, scale = inverse(points.information), inverse(clusters.information), clusters.scale
    gate = stats.chi2.isf(special.ndtr(-MISFIT_LEVEL), 3)

    def best(rows: slice) -> Tensor:
        candidates, scores = near[rows].T, []
        for one in candidates:
            covariance = (own[..., rows] + of_mean[..., one]) * scale[one]
            distance = _mahalanobis(points.mean[:, rows] - clusters.mean[:, one], covariance)
            fits = (distance < gate) & ((points.label[rows] == clusters.label[one]) | any_label)
            score = clusters.size[one].log() - distance / 2 - scale[one].log()
            scores.append(score.where(fits, -torch.inf))
        probability, choice = torch.stack(scores).softmax(0).max(0)
        return candidates.gather(0, choice[None])[0].where(probability >= SURE_MEMBER, -1)

    return _in_parts(best, len(near))


def are_significant(clusters: Clusters, dims: int) -> Tensor:
    """Which hold more points than strays would put there, with a false discovery rate of `RISK`.

    Each neighbouring cluster counts as one stray, or as the usual share of its points. They spread in ``dims``.
    """
    if len(clusters.size) < 2:
        return clusters.size > 1
    distances, near = (values[:, 1:] for values in _nearest(clusters, clusters, False))
    is_alike = clusters.label[near] == clusters.label[:, None]
    strays = ((OUTLIER_RATE * clusters.size[near]).clamp(min=1) * is_alike).sum(1)
    radius = ELLIPSE_SCALE * torch.linalg.eigvalsh(clusters.covariance.permute(2, 0, 1))[:, :2].prod(1) ** (1 / 4)
    reach = (distances * is_alike).amax(1).maximum(radius * is_alike.all(1).logical_not()).clamp(min=1e-12)
    chance = special.gammainc((clusters.size - 1).clamp(min=1).numpy(), (strays * (radius / reach) ** dims).numpy())
    is_crowd, significant = clusters.size > 1, torch.zeros_like(clusters.size, dtype=torch.bool)
    # A pair is as likely at any lone point as at this one, so lone points count among the trials.
    trials = stats.false_discovery_control(np.where(is_crowd.numpy(), chance, 1))
    significant[is_crowd] = torch.from_numpy(trials)[is_crowd] < RISK
    return significant


def _scale(misfit: Tensor, count: Tensor) -> Tensor:
    return (misfit / (2 * count)).clamp(min=1)


def _cost(misfit: Tensor, count: Tensor) -> Tensor:
    scale = _scale(misfit, count)
    return count * scale.log() + misfit / (2 * scale)


def _best_merges(clusters: Clusters, active: Tensor) -> tuple[Tensor, Tensor]:
    """For each ``active`` cluster, the least that a merge costs, as a share of what it saves, and the partner."""
    near = _nearest(clusters, take(clusters, active), False)[1]
    of_mean, cost = inverse(clusters.information), _cost(clusters.misfit, clusters.size)

    def excess(rows: slice) -> Tensor:
        first, second = active[rows].repeat_interleave(near.shape[1]), near[rows].flatten()
        gap = _mahalanobis(
            clusters.mean[:, first] - clusters.mean[:, second], of_mean[..., first] + of_mean[..., second]
        )
        counts = torch.stack([clusters.size[first], clusters.size[second]])
        rise = _cost(clusters.misfit[first] + clusters.misfit[second] + gap, counts.sum(0)) - cost[first] - cost[second]
        saved = MEAN_PENALTY - 2 * (counts * (counts / counts.sum(0)).log()).sum(0)
        may_merge = (first != second) & (clusters.label[first] == clusters.label[second])
        return (rise / saved).where(may_merge, torch.inf).view(-1, near.shape[1])

    least, choice = _in_parts(excess, len(active)).min(1)
    return least, near.gather(1, choice[:, None])[:, 0]


def _cells(points: Clusters) -> Tensor:
    """A number that points share if they have one label and like errors, and lie within those of each other."""
    size = 2 ** (-trace(points.information).log2() / 2).ceil()
    keys = pl.DataFrame(torch.cat([(points.mean / size).floor(), size[None], points.label[None]]).T.numpy() + 0.0)
    return numbered(keys)


def numbered(keys: pl.DataFrame) -> Tensor:
    """Integers from 0, the same for rows that are the same."""
    firsts = keys.with_row_index("row").select(pl.first("row").over(keys.columns)).to_series()
    return firsts.cast(pl.Int64).to_torch().unique(return_inverse=True)[1]


def _nearest(clusters: Clusters, points: Clusters, any_label: bool) -> tuple[Tensor, Tensor]:
    """``(points, neighbours)`` distances and clusters. Those of another label come after all of the same."""
    apart = 0 if any_label else 4 * float(torch.cat([clusters.mean, points.mean], 1).abs().max()) + 1
    known, asked = (torch.cat([one.mean, apart * one.label[None].double()]).T.numpy() for one in (clusters, points))
    found = KDTree(known, balanced_tree=False).query(asked, range(1, min(NEIGHBOURS + 1, len(known)) + 1))
    return torch.from_numpy(found[0]), torch.from_numpy(found[1])


def _mahalanobis(offsets: Tensor, covariance: Tensor) -> Tensor:
    """Squared."""
    return dot(offsets, eliminate(torch.cat([covariance, offsets[:, None]], 1), 3)[:, 0])


def _in_parts(work: Callable[[slice], Tensor], count: int) -> Tensor:
    step = dsp.CACHE_VALUES // NEIGHBOURS**2
    return torch.cat([work(slice(first, first + step)) for first in range(0, count, step)])
