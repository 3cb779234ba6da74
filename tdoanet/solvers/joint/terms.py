"""The terms of the cost. Each is a set of residuals, measured minus modelled, with their noise and a loss."""

import math
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

import torch
from torch import Tensor

from tdoanet.geometry import dot
from tdoanet.model import Deployment
from tdoanet.model.nodes import leaders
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


class NodeRows(NamedTuple):
    """Parts the rows that each node has in an event into their mean, and contrasts that tell only of the bearing.

    A node's arrivals share an error that is far larger than their own noise, or unknown. Its first row becomes their
    mean, and the others are a Householder reflection's orthonormal contrasts. Each then has a noise of its own.
    """

    first: Tensor  # (rows,), the first row of the same node and event
    size: Tensor  # (rows,), how many rows that node has there

    @classmethod
    def of(cls, table: EventTable) -> "NodeRows | None":
        if table.deployment.nodes is None:
            return None
        event, slot = table.heard.nonzero().unbind(1)
        first = leaders(event * table.ids.shape[1] + leaders(table.deployment.nodes).expand_as(table.ids)[event, slot])
        return cls(first, first.bincount()[first].double())

    @property
    def is_mean(self) -> Tensor:
        return self.first == torch.arange(len(self.first))

    def means(self, values: Tensor) -> Tensor:
        """For each of ``(rows, ...)`` values, the mean over its node."""
        sums = torch.zeros_like(values).index_add_(0, self.first, values)[self.first]
        return (sums.movedim(0, -1) / self.size).movedim(-1, 0)

    def __call__(self, values: Tensor) -> Tensor:
        own, first, means = (x.movedim(0, -1) for x in (values, values[self.first], self.means(values)))
        return means.where(self.is_mean, own - means - (first - means) / (1 + self.size.sqrt())).movedim(-1, 0)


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
        turns, arms: the column of its node's turn in radians clockwise, and its x + iy from that node's centre.
        sizes: the column of the share by which its node seems larger. Echoes and the mount change that by more than
            the speed does, so a node's own delays must not be taken to show the speed.
        nodes: how the rows are mixed. The rows of a node must then have the same columns.
    """

    event: Tensor
    time: Tensor
    paths: Deployment
    clock: Linear | None = None
    speed: int | None = None
    moves: Tensor | None = None
    source_moves: Tensor | None = None
    turns: Tensor | None = None
    arms: Tensor | None = None
    sizes: Tensor | None = None
    nodes: NodeRows | None = None
    knee: float = CAUCHY

    @classmethod
    def of(cls, table: EventTable, **fields: Any) -> "ArrivalTerm":
        """The arrivals that were heard, in the order of ``table.heard.nonzero()``."""
        event, given = table.heard.nonzero()[:, 0].contiguous(), table.deployment
        sensors = given.sensors.expand(len(table), -1, -1)[table.heard].unsqueeze(1)
        paths = replace(given.with_sensors(sensors[:1])[event], sensors=sensors, low=None, high=None)
        return cls(
            event=event, time=table.values[table.heard], paths=paths, std=1.0, nodes=NodeRows.of(table), **fields
        )

    @property
    def is_timed(self) -> Tensor:
        """``(rows,)``: false for a node's contrasts, which no clock changes."""
        return torch.ones_like(self.event, dtype=torch.bool) if self.nodes is None else self.nodes.is_mean

    def mixed(self, values: Tensor) -> Tensor:
        return values if self.nodes is None else self.nodes(values)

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
        if shared and self.turns is not None:
            parts.append(Linear(self.turns.unsqueeze(1), turn_effects(self._arms(state), gradient).unsqueeze(1)))
        if shared and self.sizes is not None:
            parts.append(Linear(self.sizes.unsqueeze(1), self._within(travel).unsqueeze(1)))
        of_shared = Linear.beside(parts) if parts else None
        of_shared = of_shared and of_shared._replace(values=self.mixed(of_shared.values))
        return Rows(self._residuals(state, travel), self.mixed(local), of_shared)

    def _within(self, values: Tensor) -> Tensor:
        assert self.nodes is not None
        return values - self.nodes.means(values)

    def _arms(self, state: State) -> Tensor:
        assert self.arms is not None
        assert self.turns is not None
        return self.arms * (-1j * state.shared.take(self.turns)).exp()

    def _paths(self, state: State) -> tuple[Deployment, Tensor, Tensor | float]:
        """The paths to the sensors as this state has them, each row's source, and 1 + s."""
        paths = self.paths
        source = state.events[:, 1 : 1 + paths.dims].contiguous().index_select(0, self.event)
        if self.moves is not None:
            paths = replace(paths, sensors=paths.sensors.clone())
            paths.sensors[:, 0, : self.moves.shape[1]] += state.shared.take(self.moves)
            if self.arms is not None:
                paths.sensors[:, 0, :2] += torch.view_as_real(self._arms(state) - self.arms)
        if self.source_moves is not None:
            source[:, : self.source_moves.shape[1]] += state.shared.take(self.source_moves) * (self.source_moves >= 0)
        return paths, source, 1.0 if self.speed is None else 1 + state.shared[self.speed]

    def _residuals(self, state: State, travel: Tensor) -> Tensor:
        time = self.time if self.clock is None else self.time - self.clock(state.shared)
        travel = travel if self.sizes is None else travel + state.shared.take(self.sizes) * self._within(travel)
        return self.mixed(time - state.events[:, 0].index_select(0, self.event) - travel)


def turn_effects(arms: Tensor, gradient: Tensor) -> Tensor:
    """The seconds that a radian's turn clockwise adds at sensors x + iy from their node's centre."""
    return gradient[:, 1] * arms.real - gradient[:, 0] * arms.imag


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
