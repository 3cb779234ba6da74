"""The terms of the cost. Each is a set of residuals, measured minus modelled, with their noise and a loss."""

import math
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

import torch
from torch import Tensor

from tdoanet.geometry import dot
from tdoanet.model import Deployment
from tdoanet.solvers.events import EventTable
from tdoanet.solvers.joint.evidence import learned_width

CAUCHY = 2.385  # standard deviations: the scale at which a Cauchy loss is 95% efficient on normal noise
WIDE_CAUCHY = 4.0  # the same for a prior that is nearly normal, but lets one member be far off alone


class State(NamedTuple):
    """The unknowns."""

    events: Tensor  # (events, 1 + dims or more): the emission time, the position, then any that other terms add
    shared: Tensor  # (parameters,): what the events have in common


class Linear(NamedTuple):
    """A sparse matrix over the shared parameters, with equally many entries in each row."""

    columns: Tensor  # (rows, entries)
    values: Tensor

    def __call__(self, shared: Tensor) -> Tensor:
        return dot(shared.take(self.columns), self.values, 1)

    @classmethod
    def pick(cls, columns: Tensor) -> "Linear":
        """Rows that each read one parameter."""
        columns = columns.reshape(-1, 1)
        return cls(columns, torch.ones_like(columns, dtype=torch.float64))

    @classmethod
    def beside(cls, parts: list["Linear"]) -> "Linear":
        """The sum of matrices that have the same rows."""
        return cls(torch.cat([part.columns for part in parts], 1), torch.cat([part.values for part in parts], 1))

    def dense(self, parameters: int) -> Tensor:
        return self.values.new_zeros(len(self.values), parameters).scatter_add_(1, self.columns, self.values)

    def variance(self, covariance: Tensor) -> Tensor:
        """Of each row's value, given the parameters' covariance."""
        blocks = covariance[self.columns.unsqueeze(2), self.columns.unsqueeze(1)]
        return torch.einsum("ri,rij,rj->r", self.values, blocks, self.values)


class Rows(NamedTuple):
    """Residuals, and the derivatives of the model. None stands for zeros."""

    residuals: Tensor  # (rows,)
    local: Tensor | None  # (rows, unknowns of an event): in the unknowns of each row's own event
    shared: Linear | None


@dataclass(frozen=True, kw_only=True)
class Term:
    """Its cost is Σ weight · k² log(1 + (residual / (k · std))²), a Cauchy loss; for k = inf, the sum of squares.

    Attributes:
        std: a number or ``(rows,)``, in the residuals' unit.
        event: ``(rows,)`` in rising order, the event that each row depends on. None if only on shared parameters.
        weight: a number or ``(rows,)``: below 1 where rows repeat each other's errors.
        knee: k.
    """

    std: Tensor | float
    event: Tensor | None = None
    weight: Tensor | float = 1.0
    knee: float = math.inf

    def residuals(self, state: State) -> Tensor:
        return self.linearise(state).residuals

    def linearise(self, state: State, shared: bool = True) -> Rows:
        """With ``shared`` false, the derivatives in the shared parameters may be left out."""
        raise NotImplementedError

    def costs(self, residuals: Tensor) -> Tensor:
        squares = (residuals / self.std).square()
        return self.weight * (squares if self.knee == math.inf else self.knee**2 * (squares / self.knee**2).log1p())

    def precisions(self, residuals: Tensor) -> Tensor:
        """The weights of iteratively reweighted least squares."""
        return self.weight / (self.std**2 + (residuals / self.knee).square())


@dataclass(frozen=True, kw_only=True)
class ArrivalTerm(Term):
    """time = emission + travel time · (1 + s) + clock offset. Fields are ``(rows, ...)``.

    Attributes:
        time: seconds from an origin of each event's own, less the sensor's known offset.
        paths: the deployment with each row's one sensor, at its surveyed position. It gives the travel times.
        clock: the offsets, if they are unknown.
        speed: the column of s, if the speed is unknown.
        moves: ``(rows, axes)``, the columns of the sensor's move from its surveyed position along the first axes.
        source_moves: likewise for a source at a surveyed place, or -1. The event's own position should be held.
    """

    event: Tensor
    time: Tensor
    paths: Deployment
    clock: Linear | None = None
    speed: int | None = None
    moves: Tensor | None = None
    source_moves: Tensor | None = None
    knee: float = CAUCHY

    @classmethod
    def of(cls, table: EventTable, **fields: Any) -> "ArrivalTerm":
        """The arrivals that were heard, in the order of ``table.heard.nonzero()``."""
        event, given = table.heard.nonzero()[:, 0].contiguous(), table.deployment
        sensors = given.sensors.expand(len(table), -1, -1)[table.heard].unsqueeze(1)
        paths = replace(given, sensors=sensors[:1], position_std=None, clock_std=None, low=None, high=None)[event]
        return cls(
            event=event, time=table.values[table.heard], paths=replace(paths, sensors=sensors), std=1.0, **fields
        )

    def travel(self, state: State) -> tuple[Tensor, Tensor]:
        """Each row's travel time, and its gradient ``(rows, dims)`` in the source's position."""
        paths, source, slowing = self._paths(state)
        times, gradient = paths.travel(source)
        return times[:, 0] * slowing, gradient[:, 0] * slowing

    def residuals(self, state: State) -> Tensor:
        paths, source, slowing = self._paths(state)
        return self._residuals(state, paths.travel_times(source)[:, 0] * slowing)

    def linearise(self, state: State, shared: bool = True) -> Rows:
        travel, gradient = self.travel(state)
        local = travel.new_zeros(len(travel), state.events.shape[1])
        local[:, 0], local[:, 1 : 1 + gradient.shape[1]] = 1, gradient
        parts = [self.clock] if shared and self.clock is not None else []
        if shared and self.speed is not None:
            slope = travel / (1 + state.shared[self.speed])
            parts.append(Linear(torch.full_like(self.event, self.speed).unsqueeze(1), slope.unsqueeze(1)))
        if shared and self.moves is not None:
            parts.append(Linear(self.moves, -gradient[:, : self.moves.shape[1]]))
        if shared and (columns := self.source_moves) is not None:
            parts.append(Linear(columns.clamp(min=0), gradient[:, : columns.shape[1]] * (columns >= 0)))
        return Rows(self._residuals(state, travel), local, Linear.beside(parts) if parts else None)

    def _paths(self, state: State) -> tuple[Deployment, Tensor, Tensor | float]:
        """The paths to the sensors as this state has them, each row's source, and 1 + s."""
        paths = self.paths
        source = state.events[:, 1 : 1 + paths.dims].contiguous().index_select(0, self.event)
        if self.moves is not None:
            paths = replace(paths, sensors=paths.sensors.clone())
            paths.sensors[:, 0, : self.moves.shape[1]] += state.shared.take(self.moves)
        if self.source_moves is not None:
            source[:, : self.source_moves.shape[1]] += state.shared.take(self.source_moves) * (self.source_moves >= 0)
        return paths, source, 1.0 if self.speed is None else 1 + state.shared[self.speed]

    def _residuals(self, state: State, travel: Tensor) -> Tensor:
        time = self.time if self.clock is None else self.time - self.clock(state.shared)
        return time - state.events[:, 0].index_select(0, self.event) - travel


@dataclass(frozen=True, kw_only=True)
class EventPrior(Term):
    """Each row says that the unknown numbered ``unknown`` of its event is near ``mean``. Both are ``(rows,)``."""

    event: Tensor
    unknown: Tensor
    mean: Tensor

    def residuals(self, state: State) -> Tensor:
        return self.mean - state.events.take(self.event * state.events.shape[1] + self.unknown)

    def linearise(self, state: State, shared: bool = True) -> Rows:
        local = torch.eye(state.events.shape[1]).to(state.events).index_select(0, self.unknown)
        return Rows(self.residuals(state), local, None)


@dataclass(frozen=True, kw_only=True)
class Prior(Term):
    """Each row says that a linear function of the shared parameters is near ``mean``.

    Attributes:
        guess: given, ``std`` is one number that is itself estimated, and this is what was expected of it.
    """

    of: Linear
    mean: Tensor | float = 0.0
    guess: float | None = None

    def linearise(self, state: State, shared: bool = True) -> Rows:
        return Rows(self.mean - self.of(state.shared), None, self.of)

    def determined(self, state: State, covariance: Tensor) -> Tensor:
        """For each row, the share of its variance that the other terms took away: MacKay's γ."""
        return (1 - self.precisions(self.residuals(state)) * self.of.variance(covariance)).clamp(0, 1)

    def learned(self, state: State, covariance: Tensor) -> "Prior":
        """With the width that its residuals show, if that is estimated."""
        if self.guess is None:
            return self
        residuals = self.residuals(state)
        misfit, before = float((self.precisions(residuals) * residuals.square()).sum()), float(self.std)
        determined = float(self.determined(state, covariance).sum())
        width = learned_width(misfit * before**2, determined, self.guess)
        # Below what the data can see, the guess alone would widen it again, and the next step would undo that.
        return replace(self, std=width if misfit > max(determined, 1) else min(width, before))
