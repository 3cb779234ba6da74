"""One source's path with hindsight, fitted to the arrivals themselves.

The unknowns are the position and velocity at each node, and each event's time of emission. The cost has calibration's
`ArrivalTerm`, and the term of `motion` between neighbouring nodes, so its normal equations are block tridiagonal. Both
terms have heavy tails: an echo is left out, and a sharp turn is followed. Between Gauss-Newton steps, the noise and
the density q are estimated anew, as a calibration's noise and priors are.
"""

import math
from collections.abc import Iterator
from dataclasses import replace
from typing import NamedTuple

import numpy as np
import torch

from tdoanet.model import Deployment
from tdoanet.model.medium import PathErrors, worst_error
from tdoanet.model.nodes import UNTIED_CROSSINGS
from tdoanet.solvers.covariance import SHARED_PATH
from tdoanet.solvers.estimates import Estimates
from tdoanet.solvers.events import EventTable
from tdoanet.solvers.joint.adjustment import FINEST
from tdoanet.solvers.joint.evidence import learned_noise, learned_width
from tdoanet.solvers.joint.terms import ArrivalTerm, State, turn_effects
from tdoanet.solvers.normalisation import WIDTH
from tdoanet.tracking.kalman import on_axes, process_noise, transition
from tdoanet.tracking.measurement import OUTLIER, RANGE_HELD, TOP_TURN
from tdoanet.tracking.tracks import Tracks, report
from tdoanet.tracking.tridiagonal import Tridiagonal

PIECE, OVERLAP = 4096, 128  # nodes that are fitted at once, and that are added on each side so that pieces join
MOST_STEPS, HALVINGS = 40, 6
SETTLED = 0.05  # the relative change in the noise and in q, and the RMS step in standard deviations, that end the fit
TURNS = 4.0  # degrees of freedom of Student's distribution for the changes of velocity
STIFFEST = 1e-4  # of one event's error: the least that a path may stray between nodes, which float64 can still solve
LARGEST_NOISE = 0.15  # radii: unrelated times fit some path about this well, and real arrays far better
# So many sensors stand for all that hear a piece. In a larger network, far ones share their steady errors.
MOST_SENSORS = 32


class Nodes(NamedTuple):
    """The instants at which a path is wanted."""

    times: np.ndarray  # (nodes,) seconds, rising
    start: np.ndarray  # (nodes, dims): a first guess
    node: np.ndarray  # (events,) in rising order: the nearest to each event
    lead: np.ndarray  # (events,) seconds by which each event follows its node


def smooth(table: EventTable, nodes: Nodes, far: bool, gridded: bool) -> Iterator[Tracks]:
    """A row for each node, a piece at a time. With ``far``, the range stays as in the first guess.

    Nodes that are ``gridded`` keep their times, and their status where they have no event. Otherwise each node is one
    event, and its time is that of the emission, counted as the event's arrivals are.
    """
    count = len(nodes.times)
    for own in np.array_split(np.arange(count), math.ceil(count / PIECE)):
        # The overlap counts events too, so that a piece with a long pause is still held at both ends.
        first, stop = np.searchsorted(nodes.node, [own[0] - OVERLAP, own[-1] + OVERLAP])
        events = np.arange(max(first - 1, 0), min(stop + 1, len(nodes.node)))
        low = max(min(own[0] - OVERLAP, nodes.node[events[0]]), 0)
        high = max(own[-1] + OVERLAP, nodes.node[events[-1]]) + 1
        piece = Nodes(nodes.times[low:high], nodes.start[low:high], nodes.node[events] - low, nodes.lead[events])
        fit = _Fit(table[torch.from_numpy(events)], piece, far)
        fit.run()
        rows = fit.rows(gridded)[own[0] - low : own[-1] + 1 - low]
        yield rows if gridded else replace(rows, event=table.index[own[0] : own[-1] + 1])


class _Linear(NamedTuple):
    """The problem at one estimate, with the emission times eliminated."""

    residuals: np.ndarray  # (arrivals,) seconds
    weights: np.ndarray  # (arrivals,) 1 / seconds²
    gradient: np.ndarray  # (arrivals, dims), less its weighted mean in each event
    totals: np.ndarray  # (events,) of the weights
    means: np.ndarray  # (events, dims) of the gradient
    system: Tridiagonal
    pull: np.ndarray  # (nodes, 2 dims, 1)


class _Fit:
    def __init__(self, table: EventTable, nodes: Nodes, far: bool) -> None:
        # Arrivals that are fitted to pairs do not keep their errors, and pooled noise is measured better along a path.
        is_floor = table.std is not None and table.pairs is None and not table.std_dof
        self.is_noise_known = is_floor and table.is_noise_known
        self.given, self.table, self.nodes, self.far = table.deployment, table.as_arrivals(), nodes, far
        table, deployment = self.table, self.given
        self.term, self.dims, self.heard = ArrivalTerm.of(table), deployment.unknowns - 1, table.heard.numpy()
        self.event, self.count, self.speed = self.term.event.numpy(), len(nodes.times), float(deployment.speed.mean())
        self.sensors = self.term.paths.sensors[:, 0].numpy()
        self.centre, self.radius = self.sensors.mean(0), max(math.sqrt(self.sensors.var(0).sum()), 1e-3)
        self.low, self.high = (
            np.full(deployment.dims, side) if corner is None else corner[0].numpy()
            for corner, side in ((deployment.low, -math.inf), (deployment.high, math.inf))
        )
        self.relative = np.ones(len(self.event)) if table.std is None else table.std.numpy()[self.heard]
        self.stated = self._each(deployment.clock_std) ** 2 + (self._each(deployment.position_std) / self.speed) ** 2
        self.is_timed, self.span = self.term.is_timed.numpy(), self.radius
        self.errors = PathErrors(
            *(table.each(x.reshape(-1)) for x in deployment.path_errors(torch.tensor(self.radius)))
        )
        if self.term.nodes is not None:  # what a node's sensors share does not reach their contrasts
            bends = self.errors.path.numpy() * self.radius / self.speed
            self.stated = (self.stated + self._each(table.deployment.node_std) ** 2 + bends**2) * self.is_timed
            self.span = table.span
        self.is_tied = self.stated < (UNTIED_CROSSINGS * self.radius / self.speed) ** 2
        self.is_usual = ~self.is_timed if not self.is_timed.all() else self.is_timed  # the rows that show the noise

        self.elapsed = np.diff(nodes.times)
        self.interval = float(np.median(self.elapsed[self.elapsed > 0])) if self.elapsed.any() else 1.0
        self.steps = on_axes(transition(self.elapsed), np.ones(self.dims))
        position = (nodes.start if far else nodes.start.clip(self.low, self.high))[:, : self.dims]
        self.state = np.hstack([position, np.zeros_like(position)])
        self.reach = np.linalg.norm(position - self.centre[: self.dims], axis=1)
        self.emission = np.zeros(len(table))
        left = np.full(self.heard.shape, np.nan)
        left[self.heard] = np.where(self.is_timed, self._residuals(self.state, self.emission), np.nan)
        self.emission = np.nan_to_num(torch.from_numpy(left).nanquantile(0.5, 1).numpy())
        # The loss starts wide enough for nearly every arrival, and the path free enough to follow them.
        self.least_scale = 1.0 if is_floor else FINEST * self.span / self.speed / float(np.median(self.relative))
        first = np.quantile(np.abs(self._residuals(self.state, self.emission) / self.relative)[self.is_usual], 0.9)
        self.lever = (self.radius + float(np.median(self.reach))) / self.span
        self._set_scale(max(float(first), self.least_scale))
        bends = np.quantile(np.abs(np.diff(position, 2, 0)), 0.9) if self.count > 2 else 0.0
        self.guess = max(bends, self._blur) ** 2 / self.interval**3
        self.density, self.turns = np.full(self.dims, self.guess), np.ones(self.count - 1)
        self.haste, self.falls = np.ones((2, self.dims))
        self.unit_noise = process_noise(self.elapsed + 1e-3 * self.interval)

    def run(self) -> None:
        for _ in range(MOST_STEPS):
            self.linear = linear = self._linearise()
            self.covariances, across = linear.system.covariances()
            moved = self._step(linear)
            changes = self._learn_noise(linear), self._learn_motion(across)
            if max(moved, *changes) < SETTLED:
                break

    def rows(self, gridded: bool) -> Tracks:
        node, dims, self.linear = self.nodes.node, self.dims, self._linearise()
        kept = np.abs(self.linear.residuals) < OUTLIER * self._std
        covariance = self.linear.system.covariances()[0][:, :dims, :dims] + self._steady()
        # An event's first time only dates it, and so does that of each node that is not tied to the others.
        times, contrasts = (
            np.bincount(self.event, kept & rows, len(node)) for rows in (self.is_timed & self.is_tied, ~self.is_timed)
        )
        spare = np.bincount(node, (times - 1).clip(0) + contrasts, self.count).astype(np.int64)
        residuals, inliers = (np.full((self.count, self.heard.shape[1]), empty) for empty in (np.nan, False))
        cells = node[self.event], self.heard.nonzero()[1]
        residuals[cells], inliers[cells] = self._by_sensor(kept)

        plain = self._bearing_out()
        position = self.state[:, :dims] if self.far else self.state[:, :dims].clip(self.low[:dims], self.high[:dims])
        is_noisy = not self.far and self.speed * self._noise > LARGEST_NOISE * self.span
        is_misfit = kept[self.is_usual].mean() < 0.5 or is_noisy
        far, misfit, earlier = (torch.full((self.count,), value) for value in (self.far, bool(is_misfit), -1))
        places, paused = plain.at_height(torch.from_numpy(position)), torch.from_numpy((spare == 0) & gridded)
        noise = torch.tensor(self._noise)
        times = self.nodes.times if gridded else self.emission + self.far * self.reach / self.speed
        measured = map(torch.from_numpy, (times, self.state[:, dims:], residuals, inliers, spare))
        estimates = Estimates(places, torch.from_numpy(covariance), noise, far, misfit, paused, earlier)
        heard = np.r_[-np.inf, np.flatnonzero(spare), np.inf]
        after, rows = heard.searchsorted(np.arange(self.count)), np.arange(self.count)
        usual = np.median(np.diff(heard[1:-1])) if len(heard) > 3 else 1.0
        unheard = np.minimum(heard[after] - rows, rows - heard[after - 1]) / usual
        return report(plain, estimates, *measured).coasting(torch.from_numpy(unheard))

    def _set_scale(self, scale: float) -> None:
        """``_blur`` is about the error of one event's position, in metres."""
        self.scale, self._std = scale, np.sqrt((scale * self.relative) ** 2 + self.stated)
        self._noise = float(np.median(self._std[self.is_usual]))
        self._blur = self.speed * self._noise * self.lever

    def _bearing_out(self) -> Deployment:
        """For each instant, the sensors that hear this piece."""
        given, table = self.given, self.table
        events = torch.from_numpy(np.searchsorted(self.nodes.node, np.arange(self.count)).clip(max=len(table) - 1))
        if given.of_bearings:
            return replace(given.with_sensors(given.sensors), nodes=given.nodes, node_std=given.node_std)[events]
        _, first, sensor = np.unique(table.ids.numpy()[self.heard], return_index=True, return_inverse=True)
        body = (
            sensor[first] if given.nodes is None else np.unique(self._each(given.nodes)[first], return_inverse=True)[1]
        )
        some = np.flatnonzero(body % math.ceil((body.max() + 1) / MOST_SENSORS) == 0)
        # Each is where it was last heard, since it may move.
        latest, own = np.tile(first := first[some], (len(table), 1)), np.flatnonzero(np.isin(sensor, some))
        latest[self.event[own], np.searchsorted(some, sensor[own])] = own
        rows = np.maximum.accumulate(latest)[events.numpy()]
        plain = given[events].with_sensors(torch.from_numpy(self.sensors[rows]))
        if self.term.nodes is None:
            return plain
        shared = torch.from_numpy(np.sqrt(self.stated))[self.term.nodes.first]
        return replace(plain, nodes=table.each(given.nodes)[first][None], node_std=shared[torch.from_numpy(rows)])

    def _by_sensor(self, kept: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """Each arrival's own residual, and whether it was kept. A node is kept or left out whole."""
        if (nodes := self.term.nodes) is None:
            return self.linear.residuals, kept
        own = replace(self.term, nodes=None).residuals(self._events(self.state, self.emission))
        is_kept, is_tied = torch.from_numpy(kept), torch.from_numpy(self.is_tied)[nodes.first]
        return (own - nodes.means(own) * ~is_tied).numpy(), (nodes.means(is_kept.double()) > 0.99).numpy()

    def _each(self, values: torch.Tensor | None) -> np.ndarray:
        return self.table.each(values).numpy()

    def _events(self, state: np.ndarray, emission: np.ndarray) -> State:
        at = state[self.nodes.node]
        position = torch.from_numpy(at[:, : self.dims] + at[:, self.dims :] * self.nodes.lead[:, None])
        return State(torch.column_stack([torch.from_numpy(emission), self.given.at_height(position)]), torch.zeros(0))

    def _residuals(self, state: np.ndarray, emission: np.ndarray) -> np.ndarray:
        return self.term.residuals(self._events(state, emission)).numpy()

    def _strays(self, state: np.ndarray) -> np.ndarray:
        """``(nodes − 1, 2 dims, 1)``: how each state differs from what the one before it predicts."""
        return state[1:, :, None] - self.steps @ state[:-1, :, None]

    def _limits(self, state: np.ndarray) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
        """What is known of each position besides the arrivals, as ``(nodes, k)`` residuals with their precisions and
        ``(nodes, k, dims)`` derivatives."""
        position, dims = state[:, : self.dims], self.dims
        outward = position - self.centre[:dims]
        if self.far:
            distance = np.linalg.norm(outward, axis=1, keepdims=True)
            return (
                self.reach[:, None] - distance,
                (RANGE_HELD * self.reach[:, None]) ** -2.0,
                (outward / distance)[:, None],
            )
        beyond = position.clip(self.low[:dims], self.high[:dims]) - position
        return beyond, (beyond != 0) / self._blur**2, np.broadcast_to(np.eye(dims), (self.count, dims, dims))

    def _cost(self, state: np.ndarray, residuals: np.ndarray) -> float:
        strays, (beyond, precisions, _) = self._strays(state), self._limits(state)
        return float(
            self.term.costs(torch.from_numpy(residuals)).sum()
            + (strays * (self.stiffness @ strays)).sum()
            + (precisions * beyond**2).sum()
        )

    def _linearise(self) -> _Linear:
        dims, node = self.dims, self.nodes.node
        self.term = replace(self.term, std=torch.from_numpy(self._std))
        rows = self.term.linearise(self._events(self.state, self.emission))
        assert rows.local is not None
        residuals = rows.residuals.numpy()
        weights = self.term.precisions(rows.residuals).numpy()
        gradient = rows.local[:, 1 : 1 + dims].numpy()
        totals = np.bincount(self.event, timed := weights * self.is_timed, len(node)) + 1e-300
        means = _sums(self.event, gradient * timed[:, None], len(node)) / totals[:, None]
        gradient = gradient - means[self.event] * self.is_timed[:, None]
        weighted, lever = gradient * weights[:, None], np.column_stack([np.ones(len(node)), self.nodes.lead])
        blocks = _sums(self.event, weighted[:, :, None] * gradient[:, None], len(node))
        blocks = (lever[:, :, None] * lever[:, None])[:, :, None, :, None] * blocks[:, None, :, None]
        diagonal = _sums(node, blocks.reshape(-1, 2 * dims, 2 * dims), self.count)
        pull = self._to_nodes(weighted * residuals[:, None])

        beyond, precisions, design = self._limits(self.state)
        diagonal[:, :dims, :dims] += design.mT @ (design * precisions[..., None])
        pull[:, :dims] += design.mT @ (beyond * precisions)[..., None]
        # Where nothing holds the path at all, it stays within about its own range, and moves no faster than sound.
        fastest = np.full(self.count, min(self.speed, 1e3 * self.radius / self.interval))
        fastest = np.minimum(fastest, TOP_TURN * self.reach) if self.far else fastest
        widths = np.column_stack([self.reach + self.radius, fastest]).repeat(dims, 1)
        diagonal += np.eye(2 * dims) / (widths**2 * self.count)[:, None]

        self.stiffness = self._stiffness()
        above, forces = -self.steps.mT @ self.stiffness, self.stiffness @ self._strays(self.state)
        diagonal[:-1] -= above @ self.steps
        diagonal[1:] += self.stiffness
        pull[:-1] += self.steps.mT @ forces
        pull[1:] -= forces
        return _Linear(residuals, weights, gradient, totals, means, Tridiagonal(diagonal, above), pull)

    def _stiffness(self) -> np.ndarray:
        """The inverse of each step's process noise, which is 2 × 2 along each axis."""
        (place, both), (_, pace) = self.unit_noise.transpose(1, 2, 0)[..., None] * self.density / self.turns[:, None]
        place = place + (STIFFEST * self._blur) ** 2
        inverse, axis = np.zeros((self.count - 1, 2, self.dims, 2, self.dims)), np.arange(self.dims)
        adjugate = np.array([[pace, -both], [-both, place]]) / (place * pace - both**2)
        inverse[:, :, axis, :, axis] = adjugate.transpose(3, 2, 0, 1)
        return inverse.reshape(-1, 2 * self.dims, 2 * self.dims)

    def _to_nodes(self, forces: np.ndarray) -> np.ndarray:
        """``(nodes, 2 dims, 1)`` sums of the arrivals' ``(arrivals, dims)`` pulls on the position."""
        forces = _sums(self.event, forces, len(self.nodes.node))
        return _sums(self.nodes.node, np.hstack([forces, forces * self.nodes.lead[:, None]]), self.count)[..., None]

    def _step(self, linear: _Linear) -> float:
        """Lower the cost, and return the step's RMS size in standard deviations."""
        change, self.residuals = linear.system.solve(linear.pull)[..., 0], linear.residuals
        before = self._cost(self.state, linear.residuals)
        for _ in range(HALVINGS):
            state = self.state + change
            # The emission times follow exactly, since a range that changes to second order moves all arrivals alike.
            left = self._residuals(state, self.emission)
            shifts = np.bincount(self.event, linear.weights * left * self.is_timed, len(self.emission)) / linear.totals
            if self._cost(state, left := left - shifts[self.event] * self.is_timed) <= before:
                self.state, self.emission, self.residuals = state, self.emission + shifts, left
                return math.sqrt(np.mean(change**2 / np.diagonal(self.covariances, axis1=1, axis2=2)))
            change = change / 3
        return 0.0

    def _learn_noise(self, linear: _Linear) -> float:
        """Returns the relative change."""
        covariances = self.covariances[:, : self.dims, : self.dims].take(self.nodes.node[self.event], 0)
        of_position = np.einsum("ri,rij,rj->r", linear.gradient, covariances, linear.gradient)
        before, rows = self._noise, self.is_usual
        sizes = self.scale * np.abs(self.residuals) / self._std * (not self.is_noise_known)
        spare = (1 - linear.weights * (of_position + self.is_timed / linear.totals[self.event]))[rows].sum()
        self._set_scale(max(learned_noise(self.scale, sizes[rows], np.ones(rows.sum()), spare), self.least_scale))
        return abs(math.log(self._noise / before))

    def _learn_motion(self, across: np.ndarray) -> float:
        """Likewise for q, from the strays and the share of each that the arrivals decide. Height has its own."""
        if self.count < 2:
            return 0.0
        before, after, strays = self.covariances[:-1], self.covariances[1:], self._strays(self.state)
        shared = self.steps @ across
        spread = after - shared - shared.mT + self.steps @ before @ self.steps.mT
        decided = (1 - (self.stiffness * spread).sum(2)).reshape(-1, 2, self.dims).sum(1).clip(0)
        squares = (strays * (self.stiffness @ strays)).reshape(-1, 2, self.dims).sum(1)
        self.turns = (TURNS + decided.sum(1)) / (TURNS + squares.sum(1) / self.turns)
        groups = np.arange(self.dims) // 2
        total, count = (np.bincount(groups, values.sum(0))[groups] for values in (squares, decided))
        learned = np.vectorize(learned_width)(total * self.density, count, math.sqrt(self.guess)) ** 2
        limits = np.array([STIFFEST * self._blur, self.radius + self.reach.max()]) ** 2 / self.interval**3
        # Along a steady course q falls without end, so each fall that does not slow down is taken twice as far.
        # A rise that follows a fall, or the reverse, has overshot, and is taken half as far.
        falls, density = learned / self.density, self.density
        share = np.where((falls - 1) * (self.falls - 1) < 0, 0.5, np.where(falls < 1 / 3, self.haste, 1))
        self.density, self.haste = (density * falls**share).clip(*limits), np.where(falls < 1 / 4, 2 * self.haste, 1)
        self.falls = falls
        # Where little is decided, q is vague, and a change of it matters that much less.
        return float((np.abs(np.log(self.density / density)) * np.sqrt(count / (count + 50))).max())

    def _steady(self) -> np.ndarray:
        """The covariance ``(nodes, dims, dims)`` from errors that last, and that no smoothing therefore averages away.

        They are consider parameters: the speed, the wind, and for each sensor its clock, its survey, the bending of
        its path, and as much of its noise as repeats from one event to the next.
        """
        linear, given, ids, errors = self.linear, self.given, self.table.ids.numpy()[self.heard], self.errors
        travel, gradient = self.term.travel(self._events(self.state, self.emission))
        order, count = np.argsort(ids, kind="stable"), len(np.unique(ids))
        sizes, follows = (linear.residuals / self._std)[order].clip(-OUTLIER, OUTLIER), np.diff(ids[order]) == 0
        # The times of emission and the path take up most of an error that lasts, and the residuals show only the rest.
        shown = (1 - len(self.table) / len(ids)) ** 2 * max(1 - self.dims / max(count - 1, 1), 1 / count)
        repeated = max(float((sizes[1:] * sizes[:-1])[follows].sum()) / max(shown * follows.sum(), 1), 0)
        of_nodes = self._each(given.path_errors(torch.tensor(self.span)).path.reshape(-1))
        share, radius = np.where(self.is_timed, errors.path, of_nodes), np.where(self.is_timed, self.radius, self.span)
        bends = share * travel.numpy().clip(max=SHARED_PATH * radius / self.speed)
        own = (self.stated * self.is_tied + self._each(given.offset_std) ** 2) * self.is_timed + bends**2
        if count <= self.dims + (not self.far) and self.term.nodes is None:  # no residual shows them
            width = WIDTH * self.radius
            own = own + (float(worst_error(torch.tensor(width))) * width / self.speed) ** 2
        own = np.sqrt(own + repeated * (self.scale * self.relative) ** 2)
        shared = self.term.mixed(errors.shared_effects(travel, torch.from_numpy(self.sensors.T / self.speed)).T).T
        effects = [*shared.numpy(), *_apart(own, ids)]
        if (nodes := self.term.nodes) is not None:  # a node's shift and its turn change its bearings
            places, table = torch.from_numpy(self.sensors), self.table
            arms = torch.view_as_complex((places - nodes.means(places))[:, :2].contiguous())
            turns = table.each(given.heading_std).deg2rad().clamp(max=math.pi) * turn_effects(arms, gradient)
            for effect in (turns, *(table.each(given.position_std) * gradient.T)):
                effects += _apart(nodes(effect).numpy() * ~self.is_timed, self._each(given.nodes))
        weighted = linear.gradient * linear.weights[:, None]
        moves = linear.system.solve(
            np.concatenate([self._to_nodes(weighted * effect[:, None]) for effect in effects], 2)
        )[:, : self.dims]
        return moves @ moves.mT


def _apart(effect: np.ndarray, ids: np.ndarray) -> list[np.ndarray]:
    """An effect of its own for each sensor or node."""
    groups = np.unique(ids, return_inverse=True)[1] % MOST_SENSORS
    return [effect * (groups == group) for group in range(groups.max() + 1)]


def _sums(index: np.ndarray, values: np.ndarray, count: int) -> np.ndarray:
    """Of the rows of ``values`` that share each ``index``, which rises."""
    if len(index) == count and (index == np.arange(count)).all():
        return values
    sums = torch.zeros(count, *values.shape[1:], dtype=torch.float64)
    return sums.index_add_(0, torch.from_numpy(index), torch.from_numpy(values)).numpy()
