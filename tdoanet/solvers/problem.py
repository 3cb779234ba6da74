"""The one cost that every solver minimises.

With arrivals t in units of length, sensors s and the ranges ρᵢ = |p − sᵢ|, the cost is (t − ρ)ᵀ W (t − ρ), where W
is the arrivals' precision with the unknown emission time projected out. It equals (Δd − g)ᵀ C⁻¹ (Δd − g) for any set
of range differences Δd that joins the sensors, and no sensor is the reference.

Lengths are measured from the centre of the sensors, in units of their root-mean-square distance from it (the array's
radius), so one set of tolerances serves every array. The batch is the last axis.
"""

from collections.abc import Callable
from typing import NamedTuple

import torch
from torch import Tensor

from tdoanet.geometry import dot
from tdoanet.model.nodes import group_means, group_sums
from tdoanet.model.propagation import rays
from tdoanet.solvers.algebra import gram, identity, outer, times

FAR_RADII = 1e4  # radii: as good as infinity, and near enough for float64 to see the wavefront's curvature

ROUNDING = 1e-13  # share of a sum of products that float64 may get wrong


class Problem(NamedTuple):
    """A batch of events."""

    sensors: Tensor  # (dims, sensors, batch); a known height leaves two dimensions
    off_plane: Tensor  # (sensors or 1, batch): the squared distance to that height; never 0, so that no range is
    times: Tensor  # (sensors, batch)
    weights: Tensor  # (sensors, batch): inverse variances; 0 for a sensor that is not used
    total: Tensor  # (batch,): their sum
    rank: Tensor  # (batch,): the number of independent differences
    precision: Tensor | None  # (sensors, sensors, batch): W, where the weights and one emission time cannot describe it
    box: Tensor | None  # (2, dims, batch): the low and high corners
    # (sensors, batch), each as the first sensor of the same: where an event has several unknown origins of time, and
    # where it has nodes.
    origins: Tensor | None = None
    nodes: Tensor | None = None
    of_bearings: bool = False  # whether each node's arrivals only stand for a direction, so that one is no measurement
    of_ranges: bool = False  # whether the times are the ranges themselves, with no emission time

    def map(self, change: Callable[[Tensor], Tensor]) -> "Problem":
        return Problem(*(change(field) if isinstance(field, Tensor) else field for field in self))  # type: ignore[arg-type]

    @property
    def dims(self) -> int:
        return self.sensors.shape[0]

    @property
    def spare(self) -> Tensor:
        return self.rank - float(self.dims)

    def variance(self) -> Tensor:
        """A typical arrival's stated variance."""
        return (self.rank + 1.0 if self.precision is None else (self.weights > 0).sum(0)) / self.total

    def lacks_closed_form(self) -> Tensor:
        """The closed form is for one emission time, and weights that are the arrivals' own."""
        return (self.rank + 1 != (self.weights > 0).sum(0)) | (self.nodes is not None)

    def differences(self, used: Tensor) -> Tensor:
        """How many independent measurements the ``(sensors, batch)`` arrivals that are ``used`` make."""
        share = used.to(self.times.dtype)
        count = share.sum(0) - (1.0 - self.of_ranges if self.origins is None else _count(share, self.origins))
        return count - _count(share, self.nodes) if self.nodes is not None and self.of_bearings else count

    def limits(self) -> tuple[Tensor | float, Tensor | float]:
        return (-FAR_RADII, FAR_RADII) if self.box is None else (self.box[0], self.box[1])

    def confine(self, position: Tensor) -> Tensor:
        return position.clamp(-FAR_RADII, FAR_RADII) if self.box is None else position.clamp(self.box[0], self.box[1])

    def without(self, rejected: Tensor) -> "Problem":
        """The same events, with an unknown error on each of the ``(sensors, batch)`` rejected arrivals."""
        precision = self.precision
        if precision is not None and rejected.any():
            full, mask = precision.permute(2, 0, 1), rejected.T.unsqueeze(-1)
            rows = full * mask
            # The ridge lets a whole group of sensors on one clock be rejected.
            diagonal = torch.where(rejected, 1e-12 * self.weights, 1.0).T.diag_embed()
            errors = torch.linalg.solve_ex(rows * mask.mT + diagonal, rows).result
            precision = (full - rows.mT @ errors).permute(1, 2, 0).contiguous()
        weights = self.weights.masked_fill(rejected, 0.0)
        is_plain = self.origins is None and self.nodes is None
        rank = self.rank - rejected.sum(0) if is_plain else self.differences(weights > 0)
        return self.reweighted(weights)._replace(rank=rank, precision=precision)

    def marginalised(self, effects: Tensor) -> "Problem":
        """The same events, with unknowns of unit variance that add ``(unknowns, sensors, batch)`` to the arrivals."""
        precision = self.matrix()
        for effect in effects:
            pull = times(precision, effect)
            seen = dot(pull, effect)
            # Of an effect that the others account for, such as a shift of all arrivals, only rounding is left.
            is_seen = seen > ROUNDING * dot(self.weights, effect * effect)
            precision = precision - outer(pull) * (is_seen / (1.0 + seen.abs()))
        return self._replace(precision=precision)

    def with_origins(self, origins: Tensor) -> "Problem":
        """The same events, where each group of the ``origins`` has an emission time of its own."""
        same = (origins.unsqueeze(1) == origins).to(self.weights.dtype)
        if self.precision is None:
            share = same * self.weights / group_sums(self.weights, origins, 0).clamp(min=1e-300)
            problem = self._replace(precision=self.weights.unsqueeze(1) * (identity(len(same), same) - share))
        else:
            problem = self.marginalised(FAR_RADII * same[origins.unique()])
        problem = problem._replace(origins=origins)
        return problem._replace(rank=problem.differences(self.weights > 0).where(self.rank > 0, self.rank))

    def reweighted(self, weights: Tensor) -> "Problem":
        return self._replace(weights=weights, total=weights.sum(0))

    def centred(self, values: Tensor) -> Tensor:
        """``(..., sensors, batch)`` values less their weighted mean."""
        return values if self.of_ranges else values - (dot(values, self.weights, -2) / self.total).unsqueeze(-2)

    def within(self, values: Tensor, groups: Tensor | None) -> Tensor:
        """``(sensors, batch)`` values less the mean of each group: of its arrivals that are used, if it has any."""
        if groups is None:
            return values
        weights = self.weights.where(group_sums(self.weights, groups, 0) > 0, 1.0)
        return values - group_means(values, weights, groups, 0)

    def weighted(self, centred: Tensor) -> Tensor:
        """W times ``(..., sensors, batch)`` centred values."""
        if self.precision is None:
            return centred * self.weights
        return dot(centred.unsqueeze(-3), self.precision, -2)

    def matrix(self) -> Tensor:
        """W, written out."""
        if self.precision is not None:
            return self.precision
        return self.weights * identity(len(self.weights), self.weights) - outer(self.weights) / self.total

    def ranges(self, position: Tensor) -> Tensor:
        """``(..., dims, batch)`` positions give ``(..., sensors, batch)``."""
        return rays(position.unsqueeze(-2), self.sensors, -3, self.off_plane)[1]

    def residuals(self, position: Tensor) -> Tensor:
        return self.centred(self.times - self.ranges(position))

    def cost(self, position: Tensor) -> Tensor:
        residuals = self.residuals(position)
        return dot(residuals, self.weighted(residuals), -2)

    def linearise(self, position: Tensor) -> "Local":
        offsets, ranges = rays(position.unsqueeze(1), self.sensors, 0, self.off_plane)
        rows = torch.cat([offsets / ranges, (self.times - ranges).unsqueeze(0)])
        centred = self.centred(rows)
        weighted = self.weighted(centred)
        return Local(rows, ranges, weighted, gram(weighted, centred))


class Local(NamedTuple):
    """The cost near a position. J holds the unit vectors from the sensors, and r is t − ρ."""

    rows: Tensor  # (dims + 1, sensors, batch): [J r]
    ranges: Tensor  # (sensors, batch)
    weighted: Tensor  # W [J r]
    gram: Tensor  # (dims + 1, dims + 1, batch): [J r]ᵀ W [J r], whose last element is the cost

    @property
    def information(self) -> Tensor:
        """JᵀWJ."""
        return self.gram[:-1, :-1]

    @property
    def downhill(self) -> Tensor:
        """JᵀWr: half the cost's gradient, negated."""
        return self.gram[-1][:-1]

    @property
    def cost(self) -> Tensor:
        return self.gram[-1][-1]

    def hessian(self) -> Tensor:
        """Half the cost's second derivative: JᵀWJ − Σ (Wr)ᵢ (I − uᵢuᵢᵀ) / ρᵢ."""
        bearings, pull = self.rows[:-1], self.weighted[-1] / self.ranges
        hessian = self.information + gram(bearings * pull, bearings)
        return hessian.addcmul_(pull.sum(0), identity(bearings.shape[0], pull), value=-1)


def _count(share: Tensor, groups: Tensor) -> Tensor:
    """How many groups have a member whose ``share`` is 1."""
    return (share / group_sums(share, groups, 0).clamp(min=1.0)).sum(0).round()
