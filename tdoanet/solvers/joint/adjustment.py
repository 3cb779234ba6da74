"""The one fit of clocks, sensors and speed to many events. Calibration and pooling differ only in their priors.

The shared parameters are the change in slowness, the moves of the sensors and of any known sources, and the clocks.
Between the steps of least squares, the noise and the priors' widths are estimated anew.
"""

import math
from dataclasses import dataclass, replace

import torch
from torch import Tensor
from torch.nn import functional

from tdoanet.model.nodes import UNTIED_CROSSINGS
from tdoanet.solvers.events import EventTable
from tdoanet.solvers.joint.clocks import SHORTEST_SPAN, ClockParameters
from tdoanet.solvers.joint.evidence import evidence, learned_noise
from tdoanet.solvers.joint.least_squares import LeastSquares, Normal
from tdoanet.solvers.joint.terms import ArrivalTerm, EventPrior, Prior, State, Term
from tdoanet.solvers.noise import DECISIVE

SETTLED = 0.02  # the relative change in the noise and widths below which they have converged
SETTLED_GAIN = 0.003  # the same for the fall in cost, for each arrival
FAR_WIDER = 4.0  # times: a width that is nearer than this to its best gets there by steps
WIDTHS = torch.logspace(0, 6, 49, dtype=torch.float64, device="cpu")  # the ratios at which evidence is weighed
FINEST = 1e-5  # of the array's radius: the least noise, which keeps exact data from making the equations singular
SOURCE_SPREAD = 2.0  # radii, along each axis: the width of the heavy-tailed prior that keeps an event from running off


@dataclass
class Adjustment:
    """Arrivals, priors, and the present estimate of everything.

    Attributes:
        table: of arrivals.
        clocks, moves: the columns of the clocks' parameters, and ``(sites, axes)`` those of the moves.
        turns, sizes: ``(nodes,)``, those of the nodes' turns and apparent sizes.
        arrivals: its ``std`` is set from ``noise``, ``relative`` and ``least``.
        sources: the prior on the events' positions.
        priors: on the shared parameters, by name. Every parameter needs one.
        solver: it knows which of the events' unknowns are held.
        least: ``(rows,)`` or one number of seconds, the part of the noise that is known beforehand.
        relative: likewise, each arrival's share of the rest.
        noise: seconds, the rest. It starts as the residuals show it, unless it is given.
        node_noise: likewise for the contrasts within nodes.
        determined: how many of the shared parameters the arrivals decide.
    """

    table: EventTable
    clocks: ClockParameters
    moves: Tensor
    turns: Tensor
    sizes: Tensor
    arrivals: ArrivalTerm
    sources: EventPrior
    priors: dict[str, Prior]
    solver: LeastSquares
    state: State
    least: Tensor | float
    relative: Tensor | float = 1.0
    noise: float = 0.0
    node_noise: float = 0.0
    determined: float = 0.0

    @classmethod
    def of(
        cls,
        table: EventTable,
        positions: Tensor,
        free: Tensor,
        sources: EventPrior,
        when: Tensor,
        moves: tuple[int, int],
        drifting: bool,
        groups: tuple[Tensor, Tensor] | None = None,
    ) -> "Adjustment":
        """With no priors on the shared parameters yet, which all start at 0.

        Args:
            positions, free: ``(events, dims)``, the sources' first guesses, and which coordinates are unknown.
            when: ``(arrivals,)``, the true seconds at which the clocks were read.
            moves: how many sites may move, the sensors first, and along how many axes.
            drifting: whether the clocks may drift, if the events span long enough to show it.
            groups: ``(sensors,)`` each, the site and the clock of every sensor, if some share them.
        """
        start, end, sensor = float(when.min()), float(when.max()), table.ids[table.heard]
        site, clock = groups or [torch.arange(table.sensors)] * 2
        columns = 1 + torch.arange(math.prod(moves)).view(moves)
        nodes = (int(site.max()) + 1) * (table.deployment.nodes is not None)
        turns, sizes = 1 + columns.numel() + torch.arange(2 * nodes).view(2, nodes)
        knots = 1 + (drifting and end - start > SHORTEST_SPAN * table.crossing)
        clocks = ClockParameters(1 + columns.numel() + 2 * nodes, int(clock.max()) + 1, start, end, knots)
        moved = columns[site[sensor]] if columns.numel() else None
        arrivals = ArrivalTerm.of(table, speed=0, moves=moved, clock=clocks.at(clock[sensor], when))
        state = State(functional.pad(positions, (1, 0)), positions.new_zeros(int(clocks.offsets[-1]) + 1))
        solver = LeastSquares(functional.pad(free, (1, 0), value=True))
        return cls(table, clocks, columns, turns, sizes, arrivals, sources, {}, solver, state, FINEST * table.crossing)

    @property
    def terms(self) -> list[Term]:
        return [self.arrivals, self.sources, *self.priors.values()]

    def normal(self) -> Normal:
        return self.solver.normal(self.terms, self.state)

    def run(self, steps: int) -> None:
        """At most this many steps; fewer if everything settles."""
        self.measure_noise()
        self.state = self.solver.move_events(self.terms, self.state, 2)
        for _ in range(steps if len(self.state.shared) else 0):
            before = self._widths()
            normal = self.solver.normal(self.terms, self.state, damped=True)
            self.state, gain = self.solver.move_all(self.terms, self.state, normal)
            covariance = normal.covariance()
            self.determined = sum(float(p.determined(self.state, covariance).sum()) for p in self.priors.values())
            self.priors = {name: prior.learned(self.state, covariance) for name, prior in self.priors.items()}
            self.measure_noise()
            change = max(abs(math.log(new / old)) for new, old in zip(self._widths(), before, strict=True))
            if change < SETTLED and gain < SETTLED_GAIN * float(self._weights().sum()):
                break

    def search_widths(self) -> bool:
        """Widen each estimated prior that the evidence would have far wider, and say whether any was.

        The steps of `run` cannot do so: a prior that is much too narrow hides what it holds back.
        """
        normal, widened = self.normal(), False
        covariance = normal.covariance()
        best = self.state._replace(shared=self.state.shared + covariance @ normal.pull)
        for name, prior in self.priors.items():
            if prior.guess is not None:
                rows, residuals = prior.of.dense(len(covariance)) / prior.std, prior.residuals(best)
                posterior = torch.linalg.inv(rows @ covariance @ rows.T)
                information = posterior - torch.diag(prior.precisions(prior.residuals(self.state)) * prior.std**2)
                gains = evidence(information, posterior @ (residuals / prior.std), WIDTHS)
                if gains[WIDTHS > FAR_WIDER].max() > gains[WIDTHS <= FAR_WIDER].max() + DECISIVE:
                    self.priors[name], widened = replace(prior, std=prior.std * float(WIDTHS[gains.argmax()])), True
        return widened

    def widths_by_evidence(self, effects: dict[str, tuple[Tensor, float]]) -> dict[str, float]:
        """For each effect, given as its columns and the widest prior that it may have, the width that the events show.

        Widths are equally likely in each decade beforehand, and the posterior's median is taken. So an effect is
        shrunk as far as its evidence is weak, and left out if it has none. The strongest go first: a speed is one
        number and offsets are many, so of two that explain the same, the speed has more evidence.
        """
        normal = self.solver.normal([self.arrivals, self.sources], self.state)
        information, waiting, found = normal.information, dict(effects), dict[str, float]()
        pull = normal.pull + information @ self.state.shared

        def weighed(columns: Tensor, widest: float) -> tuple[float, float]:
            widths = widest * WIDTHS / WIDTHS[-1]
            odds = evidence(information[columns][:, columns], pull[columns], widths)
            median = int(torch.searchsorted((odds / 2).softmax(0).cumsum(0), 0.5))
            return float(odds[median]), float(widths[median])

        while waiting:
            (odds, width), name = max((weighed(*effect), name) for name, effect in waiting.items())
            columns = waiting.pop(name)[0]
            if odds > 0.5:  # with less, it would be shrunk to a few percent of its estimate
                found[name] = width
                posterior = information[columns][:, columns] + torch.eye(len(columns), dtype=torch.float64) / width**2
                gain = torch.linalg.solve(posterior, information[columns]).T
                information, pull = information - gain @ information[columns], pull - gain @ pull[columns]
        return found

    def timed(self, state: State) -> State:
        """With the emission times that suit its positions."""
        events, rows = state.events.clone(), self.arrivals.is_timed
        left = group_medians(self.arrivals.residuals(state)[rows], self.arrivals.event[rows], len(events))
        events[:, 0] += left.nan_to_num()
        return state._replace(events=events)

    def spare(self) -> float:
        """How many more independent arrivals there are than the events need."""
        event, free = self.arrivals.event, self.solver.free
        needed = (free.sum(1) / event.bincount(minlength=len(free))).clamp(max=1)
        return float((self._weights() * (1 - needed[event])).sum())

    def measure_noise(self) -> None:
        if self.arrivals.nodes is not None:
            return self._measure_node_noise()
        sizes = (self.arrivals.residuals(self.state).abs() / self.relative).numpy()
        noise = learned_noise(self.noise, sizes, self._weights().numpy(), self.spare() - self.determined)
        self.noise = max(noise, float(torch.as_tensor(self.least).min()))
        std = torch.as_tensor((self.noise * self.relative) ** 2 + self.least**2, dtype=torch.float64).sqrt()
        self.arrivals = replace(self.arrivals, std=std)

    def _measure_node_noise(self) -> None:
        """The contrasts and the means share the events' unknowns unevenly, so each residual's leverage is needed."""
        is_first, least = not self.node_noise, torch.as_tensor(self.least).expand_as(self.arrivals.time)
        residuals = (
            self.arrivals.residuals(self.state) if is_first else self.solver.standardised(self.terms, self.state)
        )
        is_timed, weights = self.arrivals.is_timed, self._weights()

        def learned(before: float, rows: Tensor) -> float:
            if not rows.any():
                return float(least.min())
            noise = learned_noise(
                before, residuals[rows].abs().numpy(), weights[rows].numpy(), float(weights[rows].sum())
            )
            return max(noise, float(least[rows].min()))

        self.noise = learned(self.noise, is_timed & (least < UNTIED_CROSSINGS * self.table.crossing))
        self.node_noise = learned(self.node_noise, ~is_timed)
        self.arrivals = replace(
            self.arrivals, std=least.hypot(least.new_tensor([self.node_noise, self.noise])[is_timed.long()])
        )

    def _weights(self) -> Tensor:
        return self.arrivals.weight * torch.ones_like(self.arrivals.time)

    def _widths(self) -> list[float]:
        return [
            self.noise,
            self.node_noise or 1.0,
            *(float(prior.std) for prior in self.priors.values() if prior.guess is not None),
        ]


def group_medians(values: Tensor, group: Tensor, count: int) -> Tensor:
    """``(count,)``: the upper median of each group, which is one of its values; NaN for an empty group."""
    sizes, order = group.bincount(minlength=count), values.argsort()
    ordered = torch.cat([values[order[group[order].argsort(stable=True)]], values.new_full((1,), math.nan)])
    return ordered[(sizes.cumsum(0) - sizes + sizes // 2).where(sizes > 0, -1)]


def source_prior(centres: Tensor, radii: Tensor, weights: Tensor | float = 1.0) -> EventPrior:
    """Sources are within a few ``radii`` of the ``centres`` of their sensors. Both are ``(events, dims)``."""
    count, dims = centres.shape
    event, axis = torch.cartesian_prod(*(torch.arange(n, device=centres.device) for n in (count, dims))).T.contiguous()
    weight = weights[event] if isinstance(weights, Tensor) else weights
    std = SOURCE_SPREAD * radii.expand_as(centres).flatten()
    return EventPrior(event=event, unknown=axis + 1, mean=centres.flatten(), std=std, weight=weight, knee=1.0)
