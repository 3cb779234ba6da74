"""Levenberg-Marquardt steps for terms in which events meet only through the shared parameters.

The normal equations are [[A, B], [Bᵀ, C]] [δe; δs] = [a; c], where A has one small block an event. The events are
eliminated first, which leaves the Schur complement (C − BᵀA⁻¹B) δs = c − BᵀA⁻¹a. The cost is linear in the events.
"""

from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from tdoanet.geometry import dot
from tdoanet.solvers.algebra import pick
from tdoanet.solvers.joint.terms import Rows, State, Term

CHUNK = 256  # events eliminated at once. Events that are close in time touch few of a clock's parameters
LEAST_DAMPING = 1e-12  # of the diagonal: what float64 needs to factor a matrix that only a weak prior makes definite
FIRST_DAMPING = 1e-3  # of the diagonal, after a step that failed without any
LEAST_REDUNDANCY = 0.01  # a measurement that is checked less than this has a residual of mere rounding
TRIES, RAISE = 6, 10  # A step is tried so often, each time with this many times the damping.


class Normal(NamedTuple):
    """The normal equations of some terms at one state, with the events eliminated."""

    information: Tensor  # (parameters, parameters): C − BᵀA⁻¹B
    pull: Tensor  # (parameters,): c − BᵀA⁻¹a
    absorbed: Tensor  # BᵀA⁻¹B: what the events take up of a change in the shared parameters
    factors: Tensor  # (events, unknowns, unknowns): F, with A⁻¹ = FᵀF
    rows: list[tuple[Term, Rows, Tensor]]  # and their precisions

    def covariance(self) -> Tensor:
        """Of the shared parameters."""
        return torch.cholesky_inverse(_cholesky(self.information, LEAST_DAMPING))

    def step(self, state: State, damping: float) -> State:
        change = torch.cholesky_solve(self.pull.unsqueeze(1), _cholesky(self.information, damping)).squeeze(1)
        return State(state.events + _event_steps(self.factors, self.rows, change), state.shared + change)


class LeastSquares:
    """A solver, and the damping that it has learned. ``free`` ``(events, unknowns)`` is false for what is held."""

    def __init__(self, free: Tensor) -> None:
        self.free = free
        self.damping = LEAST_DAMPING
        self.event_damping = torch.zeros(len(free), dtype=torch.float64, device=free.device)

    def normal(self, terms: Sequence[Term], state: State, damped: bool = False) -> Normal:
        size, rows = len(state.shared), _linearise(terms, state, shared=True)
        factors = self._factors(rows, self.event_damping * damped)
        information, pull = state.shared.new_zeros(size * size), state.shared.new_zeros(size)
        alone = _event_steps(factors, rows, None)
        for term, (residuals, local, shared), precisions in rows:
            if shared is not None:
                weighted = shared.values * precisions.unsqueeze(1)
                for column, values in zip(shared.columns.T, weighted.T, strict=True):
                    places = column.unsqueeze(1) * size + shared.columns
                    information.index_add_(0, places.flatten(), (values.unsqueeze(1) * shared.values).flatten())
                left = residuals
                if local is not None and term.event is not None:
                    left = residuals - dot(local, alone.index_select(0, term.event), 1)
                pull.index_add_(0, shared.columns.flatten(), (weighted * left.unsqueeze(1)).flatten())
        absorbed = _absorbed(factors, rows, size)
        return Normal(information.view(size, size) - absorbed, pull, absorbed, factors, rows)

    def move_events(self, terms: Sequence[Term], state: State, steps: int = 1) -> State:
        """Steps for each event alone, with its own damping. None of them raises an event's cost."""
        terms = [term for term in terms if term.event is not None]
        for _ in range(steps):
            rows = _linearise(terms, state, shared=False)
            change = _event_steps(self._factors(rows, self.event_damping), rows, None)
            moved = state._replace(events=state.events + change)
            before = sum(_by_event(term, term.costs(part.residuals), len(self.free)) for term, part, _ in rows)
            better = event_costs(terms, moved) <= before * (1 + 1e-9)
            raised = (self.event_damping * RAISE).clamp(FIRST_DAMPING, 1 / FIRST_DAMPING)
            self.event_damping = torch.where(better, self.event_damping / 3, raised)
            state = state._replace(events=torch.where(better.unsqueeze(1), moved.events, state.events))
        return state

    def move_all(self, terms: Sequence[Term], state: State, normal: Normal) -> tuple[State, float]:
        """One step for everything from ``normal``, which is at ``state``, and by how much it lowered the cost."""
        before = sum(float(term.costs(part.residuals).sum()) for term, part, _ in normal.rows)
        for _ in range(TRIES):
            moved = normal.step(state, self.damping)
            # An event near the plane of a flat array overshoots in height, and must not veto the others' step.
            moved = self.move_events(terms, best_events(terms, moved, state.events))
            if (gain := before - cost(terms, moved)) >= 0:
                self.damping = max(self.damping / (3 * RAISE), LEAST_DAMPING)
                return moved, gain
            self.damping = max(self.damping * RAISE, FIRST_DAMPING / RAISE)
        return state, 0.0

    def standardised(self, terms: Sequence[Term], state: State) -> Tensor:
        """The first term's residuals over √(1 − leverage), of which a wrong measurement's is the largest (Baarda)."""
        rows = _linearise([term for term in terms if term.event is not None], state, shared=False)
        term, (residuals, local, _), precisions = rows[0]
        assert local is not None
        whitened = (self._factors(rows, self.event_damping * 0)[term.event] * local.unsqueeze(1)).sum(2)
        return residuals / (1 - precisions * whitened.square().sum(1)).clamp(min=LEAST_REDUNDANCY).sqrt()

    def _factors(self, rows: list[tuple[Term, Rows, Tensor]], damping: Tensor) -> Tensor:
        count, width = self.free.shape
        blocks = damping.new_zeros(width, width, count)
        for term, part, precisions in rows:
            if part.local is not None:
                local = part.local.T.contiguous()
                blocks += _by_event(term, (local * precisions).unsqueeze(1) * local, count)
        blocks = blocks.permute(2, 0, 1).contiguous() * (self.free.unsqueeze(1) & self.free.unsqueeze(2))
        diagonal = blocks.diagonal(dim1=1, dim2=2)
        # Every coordinate gets the same damping, or the one that is seen least would get none.
        diagonal[:, 1:] += diagonal[:, 1:].mean(1, keepdim=True) * (damping.unsqueeze(1) + LEAST_DAMPING)
        diagonal += diagonal == 0
        lower = torch.linalg.cholesky_ex(blocks).L
        return torch.linalg.solve_triangular(
            lower, torch.diag_embed(self.free.double()), upper=False
        ) * self.free.unsqueeze(2)


def cost(terms: Sequence[Term], state: State) -> float:
    return sum(float(term.costs(term.residuals(state)).sum()) for term in terms)


def event_costs(terms: Sequence[Term], state: State) -> Tensor:
    """``(events,)``, of the terms that depend on events."""
    parts = (term for term in terms if term.event is not None)
    return torch.stack([_by_event(term, term.costs(term.residuals(state)), len(state.events)) for term in parts]).sum(0)


def best_events(terms: Sequence[Term], state: State, others: Tensor) -> State:
    """With each event's unknowns replaced by those in ``others``, where they cost less."""
    better = event_costs(terms, state._replace(events=others)) < event_costs(terms, state).nan_to_num(torch.inf)
    return state._replace(events=torch.where(better.unsqueeze(1), others, state.events))


def _linearise(terms: Sequence[Term], state: State, shared: bool) -> list[tuple[Term, Rows, Tensor]]:
    parts = [term.linearise(state, shared) for term in terms]
    return [(term, part, term.precisions(part.residuals)) for term, part in zip(terms, parts, strict=True)]


def _by_event(term: Term, values: Tensor, count: int) -> Tensor:
    """``(..., events)`` sums of ``(..., rows)``. With the long axis last, operations run along contiguous memory."""
    assert term.event is not None
    return values.new_zeros(*values.shape[:-1], count).scatter_add_(-1, term.event.expand_as(values), values)


def _event_steps(factors: Tensor, rows: list[tuple[Term, Rows, Tensor]], change: Tensor | None) -> Tensor:
    """A⁻¹(a − B δs), for the ``change`` δs of the shared parameters."""
    pull = factors.new_zeros(factors.shape[:2])
    for term, (residuals, local, shared), precisions in rows:
        if local is not None:
            left = residuals if shared is None or change is None else residuals - shared(change)
            pull += _by_event(term, local.T * (precisions * left), len(pull)).T
    return dot(factors, dot(factors, pull.unsqueeze(1), 2).unsqueeze(2), 1)


def _absorbed(factors: Tensor, rows: list[tuple[Term, Rows, Tensor]], size: int) -> Tensor:
    """BᵀA⁻¹B = (FB)ᵀ(FB), summed over chunks of events, in each of which FB is dense over the columns in use."""
    (count, width, _), total = factors.shape, factors.new_zeros(size, size)
    coupled, columns = [], factors.permute(2, 1, 0).contiguous()
    for term, (_, local, shared), precisions in rows:
        if term.event is not None and local is not None and shared is not None:
            weighted = (local.T.contiguous() * precisions).unsqueeze(1)
            coupled.append((term.event, dot(pick(columns, term.event), weighted), shared))
    edges = torch.arange(0, count + CHUNK, CHUNK, device=factors.device)
    bounds = [torch.searchsorted(event, edges).tolist() for event, _, _ in coupled]
    for chunk, first in enumerate(range(0, count if coupled else 0, CHUNK)):
        spans = [slice(*ends[chunk : chunk + 2]) for ends in bounds]
        in_use = torch.zeros(size, dtype=torch.bool, device=factors.device)
        for own, (_, _, shared) in zip(spans, coupled, strict=True):
            in_use.index_fill_(0, shared.columns[own].flatten(), True)
        used, ranks = in_use.nonzero().squeeze(1), in_use.cumsum(0) - 1
        events = min(CHUNK, count - first)
        dense = factors.new_zeros(width, events * len(used))
        for own, (event, whitened, shared) in zip(spans, coupled, strict=True):
            places = ranks.take(shared.columns[own].T).add_((event[own] - first) * len(used))
            products = whitened[:, None, own] * shared.values[own].T.contiguous()
            dense.scatter_add_(1, places.reshape(1, -1).expand(width, -1), products.reshape(width, -1))
        dense = dense.view(width * events, len(used))
        total.view(-1).index_add_(0, (used.unsqueeze(1) * size + used).flatten(), (dense.T @ dense).flatten())
    return total


def _cholesky(matrix: Tensor, damping: float) -> Tensor:
    """Rounding in the Schur complement can leave it indefinite, so the damping grows until it factors."""
    while True:
        lower, failed = torch.linalg.cholesky_ex(matrix + torch.diag(matrix.diagonal().abs() * damping))
        if not failed or damping > 1:
            return lower
        damping *= RAISE**2
