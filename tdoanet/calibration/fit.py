"""The terms of a calibration, and the rounds in which they are fitted."""

import math
from dataclasses import dataclass, replace

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional

from tdoanet.calibration.coarse import Lines, ties
from tdoanet.calibration.headings import FREE_TURN, find_headings
from tdoanet.calibration.jumps import MOST_SIDE, find_steps
from tdoanet.model.medium import FRAME_SURVEY
from tdoanet.model.nodes import firsts, group_sums, leaders
from tdoanet.solvers import solve
from tdoanet.solvers.events import EventTable, repeats
from tdoanet.solvers.joint.adjustment import FINEST, Adjustment, group_medians, source_prior
from tdoanet.solvers.joint.clocks import WANDER
from tdoanet.solvers.joint.least_squares import LeastSquares, best_events, cost, event_costs
from tdoanet.solvers.joint.terms import WIDE_CAUCHY, Linear, NodeRows, Prior
from tdoanet.solvers.noise import DECISIVE

# The first guess of a survey's error: this share of the array's radius, but no more metres than a handheld GPS's.
SURVEY, WORST_SURVEY = 0.02, 3.0
FREE_CROSSINGS = 3.0  # crossings of the radius: the prior on a free clock, about its coarse offset
LEAST_HEIGHT = 0.1  # radii: the least height of the region that sources are expected in, however flat the network
ARRIVALS_A_KNOT = 6  # With fewer at the median sensor, wander cannot be told from noise.
MOST_KNOTS = 1500  # over all clocks. The time of a step grows with the cube of this
REAL_JUMP = 4.0  # standard deviations of one arrival. A smaller step is left to the wander
UNFOLLOWED = 0.1  # of the noise: the part of the wander that may be left between the knots
STEPS, WANDER_STEPS, ROUNDS = 25, 4, 6  # of least squares in a round and on the finest knots, and of rounds


@dataclass(frozen=True)
class Beliefs:
    """What is known before the events are seen. Errors are ``(sensors,)``, and None where they are unknown.

    Attributes:
        survey: ``(sensors, dims)`` metres.
        speed_std: as a share of the speed.
        sources: ``(events, dims)``, the known coordinates of each event's source, and NaN for the others.
        on_sensor: ``(events,)``, the sensor that each source sits on, or -1.
        body, clock: ``(sensors,)`` numbers from 0, the same for the sensors of one node, and for those on one clock.
        heading_std: radians, and π for a node whose heading is free.
        source_std: metres, the error of ``sources``. None takes it to be the survey's.
    """

    survey: Tensor
    position_std: Tensor | None
    clock_std: Tensor | None
    speed_std: float
    sources: Tensor
    on_sensor: Tensor
    body: Tensor
    clock: Tensor
    heading_std: Tensor
    source_std: float | None = None

    @property
    def known(self) -> Tensor:
        return self.sources[:, 0].isfinite() | (self.on_sensor >= 0)

    @property
    def clock_errors(self) -> Tensor | None:
        """``(clocks,)``."""
        return None if self.clock_std is None else self.clock_std[firsts(self.clock)]

    @property
    def arms(self) -> Tensor:
        """``(sensors,)``, the x + iy of each from the centre of its node."""
        level = torch.view_as_complex(self.survey[:, :2].contiguous())
        return level - group_sums(level, self.body) / self.body.bincount()[self.body]

    def __getitem__(self, rows: Tensor) -> "Beliefs":
        return replace(self, sources=self.sources[rows], on_sensor=self.on_sensor[rows])


class CalibrationFit:
    """An `Adjustment` with a calibration's priors, which also looks for the clocks' wander and jumps.

    Sources always have three coordinates. Over a survey without heights theirs is held at 0 until `try_heights`.
    """

    def __init__(self, table: EventTable, beliefs: Beliefs, coarse: Lines, epoch: float = 0.0) -> None:
        self.epoch = epoch  # the time from which the table's own count
        self.beliefs, self.flat, self.dims = beliefs, table.at_places(beliefs.survey), beliefs.survey.shape[1]
        self.table = table = replace(table, deployment=self.flat.deployment.in_three_dimensions())
        self.event, self.sensor = table.heard.nonzero()[:, 0], table.ids[table.heard]
        self.clock, self.bodies = beliefs.clock[self.sensor], int(beliefs.body.max()) + 1

        on_sensor, count = beliefs.on_sensor >= 0, self.bodies
        places = functional.pad(beliefs.sources, (0, 3 - self.dims), value=math.nan)
        places[on_sensor] = self._carriers(on_sensor)
        self.site, apart = beliefs.body[beliefs.on_sensor].where(on_sensor, -1), beliefs.known & ~on_sensor
        if apart.any():
            self.site[apart] = count + places[apart].nan_to_num().unique(dim=0, return_inverse=True)[1]
        reading = table.times[self.event] + table.values[table.heard]
        ahead = torch.from_numpy(coarse(self.clock.numpy(), reading.numpy())).nan_to_num()
        self.when = self._of_nodes(reading - ahead, NodeRows.of(table))
        self.tried: list[tuple[int, float]] = []  # the clock and time of each jump that was ever added

        self.radii, free = self._source_radii(), places.isnan()
        guess = table.deployment.at_height(table.centres + torch.tensor([0, 0, 0.5]) * self.radii * (self.dims == 3))
        free[:, 2] &= self.flat.deployment.unknowns == 4
        self.fit = fit = Adjustment.of(
            table,
            guess.where(places.isnan(), places),
            free,
            source_prior(table.centres, self.radii),
            self.when,
            (max(count, int(self.site.max()) + 1), self.dims),
            drifting=beliefs.clock_std is None or bool(beliefs.clock_std.any()),
            groups=(beliefs.body, beliefs.clock),
        )
        self.expected = torch.from_numpy(
            coarse(np.arange(fit.clocks.sensors), np.array(fit.clocks.middle))
        ).nan_to_num()
        fit.state.shared[fit.clocks.offsets] = self.expected
        fit.state.shared[fit.clocks.drifts] = torch.from_numpy(coarse.drift).nan_to_num()[: len(fit.clocks.drifts)]
        if beliefs.known.any():
            site = self.site[self.event]
            fit.arrivals = replace(fit.arrivals, source_moves=fit.moves[site].where((site >= 0).unsqueeze(1), -1))
        if table.std is not None:
            fit.least = fit.least + table.std[table.heard]
        self.ties = ties(table)  # the rows that tell of the clocks
        if fit.arrivals.nodes is not None:
            self._add_nodes(fit.arrivals.nodes)
        fit.priors = self._priors()
        self._set_clock_terms()
        fit.state = fit.timed(fit.state)

    def run(self) -> None:
        """The clocks come first, with the geometry kept near its survey: it would bend to suit any fault of theirs."""
        fit, learnable = self.fit, {name: self.fit.priors[name] for name in ("survey", "speed")}
        fit.priors |= {name: replace(prior, guess=None, knee=math.inf) for name, prior in learnable.items()}
        if len(fit.turns) and (self.beliefs.heading_std > FREE_TURN).any():
            find_headings(fit, self.beliefs.heading_std[firsts(self.beliefs.body)], self.beliefs.known)
        fit.run(STEPS)
        self._settle()
        if fit.noise > SURVEY * self.table.crossing:
            self._follow_wander()
        fit.priors |= learnable
        fit.run(STEPS)
        self._settle(search=True)
        if self.dims == 2 and self.try_heights():
            fit.run(STEPS)
        self._follow_wander()
        self._settle(prune=True)

    def _settle(self, search: bool = False, prune: bool = False) -> None:
        """Look for what small steps cannot reach, and fit again while anything is found."""
        for _ in range(ROUNDS):
            self.refresh()
            changed = (
                self._move_jumps()
                or (prune and self._drop_jumps())
                or self._add_jumps()
                or (search and self.fit.search_widths())
            )
            self.fit.run(STEPS)
            if not changed:
                break
        if prune and self._drop_jumps():
            self.fit.run(STEPS)

    def try_heights(self) -> bool:
        """Let sources stand above a survey that has no heights, if that fits better than chance would."""
        fit, lifted = self.fit, self.fit.solver.free.clone()
        lifted[:, 3] = lifted[:, 1]
        solver, events = LeastSquares(lifted), fit.state.events.clone()
        events[:, 3] = LEAST_HEIGHT * self.table.radius * lifted[:, 3]
        state = solver.move_events(fit.terms, fit.state._replace(events=events), 10)
        count = float(fit.sources.weight[::3] @ lifted[:, 3].double())  # type: ignore[index]
        if cost(fit.terms, fit.state) - cost(fit.terms, state) < count + DECISIVE:
            return False
        fit.solver, fit.state = solver, state
        return True

    def positions(self) -> Tensor:
        """``(sensors, dims)``, as fitted."""
        places, arms = self.beliefs.survey + self.fit.state.shared[self.fit.moves[self.beliefs.body]], self.beliefs.arms
        places[:, :2] += torch.view_as_real(arms * (-1j * self.turns()).exp() - arms)
        return places

    def turns(self) -> Tensor:
        """``(sensors,)`` radians clockwise by which each one's node is turned from its survey."""
        body, fit = self.beliefs.body, self.fit
        return fit.state.shared[fit.turns[body]] if len(fit.turns) else fit.state.shared.new_zeros(len(body))

    def _carriers(self, events: Tensor) -> Tensor:
        """``(events, 3)``: where the sensors that these events' sources sit on are then."""
        assert self.flat.network is not None
        network, ids = self.flat.network.in_three_dimensions(), self.beliefs.on_sensor[events, None]
        return network.at(self.table.times[events, None] + self.epoch, ids).sensors[:, 0]

    @staticmethod
    def _of_nodes(values: Tensor, nodes: NodeRows | None) -> Tensor:
        """A node reads its clock once in an event."""
        return values if nodes is None else values[nodes.first]

    def _add_nodes(self, nodes: NodeRows) -> None:
        fit, table, speed = self.fit, self.table, float(self.table.deployment.speed.mean())
        placed = fit.arrivals.paths.sensors[:, 0, :2] - self.beliefs.survey[self.sensor, :2]
        arms = self.beliefs.arms[self.sensor] + torch.view_as_complex((placed - nodes.means(placed)).contiguous())
        body = self.beliefs.body[self.sensor]
        fit.arrivals = replace(fit.arrivals, turns=fit.turns[body], sizes=fit.sizes[body], arms=arms)
        # Few nodes have no time to spare that would show how their paths bend.
        bends = table.each(table.deployment.path_errors(torch.tensor(table.radius)).path.reshape(-1)) * table.crossing
        own = table.each(table.std) + FINEST * table.span / speed
        fit.least = own.hypot(bends.hypot(table.each(table.deployment.node_std)) * nodes.is_mean)

    def _source_radii(self) -> Tensor:
        heights = self.table.deployment.sensors[..., 2].expand_as(self.table.heard)[self.table.heard]
        radius = self.table.radius
        return torch.tensor(
            [radius, radius, min(max(float(heights.std()) * 2, LEAST_HEIGHT * radius), radius)]
        ).double()

    def _priors(self) -> dict[str, Prior]:
        beliefs, count, radius, first = self.beliefs, self.bodies, self.table.radius, firsts(self.beliefs.body)
        held = FINEST**2
        priors = {"speed": Prior(of=Linear.pick(torch.tensor([0])), std=beliefs.speed_std + held, knee=WIDE_CAUCHY)}
        surveyed = self.fit.moves if beliefs.source_std is None else self.fit.moves[:count]
        guess = min(SURVEY * radius, WORST_SURVEY)
        survey = Prior(of=Linear.pick(surveyed), std=guess, guess=guess, knee=WIDE_CAUCHY)
        if (stated := beliefs.position_std) is not None:
            stated = torch.cat([stated[first], stated.median().expand(len(surveyed) - count)]).clamp(
                held * radius, radius
            )
            survey = replace(survey, std=stated.repeat_interleave(self.dims), guess=None)
        if beliefs.source_std is not None:
            priors["sources"] = Prior(of=Linear.pick(self.fit.moves[count:]), std=beliefs.source_std + held * radius)
        if self.dims == 3 and stated is None:
            # Errors would scatter the surveyed heights, so they are no larger than that scatter.
            priors["heights"] = Prior(
                of=Linear.pick(self.fit.moves[:count, 2]), std=float(beliefs.survey[:, 2].std()) + held * radius
            )
            if len(self.fit.turns):  # nodes see their heights well, which says nothing of a survey's errors on the map
                upward = Linear.pick(surveyed[:, 2])
                survey, priors["upward"] = replace(survey, of=Linear.pick(surveyed[:, :2])), replace(survey, of=upward)
        if self.fit.clocks.knots > 1:
            priors["drift"] = self.fit.clocks.drift_prior(
                None if beliefs.clock_errors is None else beliefs.clock_errors + held * self.table.crossing
            )
        if len(self.fit.turns):
            turns = beliefs.heading_std[first] + held
            priors["turns"] = Prior(of=Linear.pick(self.fit.turns), std=turns, knee=WIDE_CAUCHY)
            priors["sizes"] = Prior(of=Linear.pick(self.fit.sizes), std=FRAME_SURVEY, knee=WIDE_CAUCHY)
        return priors | {"survey": survey}

    def _set_clock_terms(self) -> None:
        clocks, stated, crossing = self.fit.clocks, self.beliefs.clock_errors, self.table.crossing
        self.fit.arrivals = replace(self.fit.arrivals, clock=clocks.at(self.clock, self.when))
        # With one unknown spot nothing else parts its place from the offsets, so this prior must not do so.
        free = FREE_CROSSINGS * crossing * (100 if self.beliefs.source_std else 1)
        prior = Prior(of=Linear.pick(clocks.offsets), std=free, mean=self.expected, knee=WIDE_CAUCHY)
        if stated is not None:
            # Of the stated error and the coarse offsets' own, the narrower says where a clock is.
            std = stated[clocks.owners] + FINEST**2 * crossing
            narrow = stated[clocks.owners] < FREE_CROSSINGS * crossing
            prior = replace(prior, std=std.clamp(max=FREE_CROSSINGS * crossing), mean=self.expected * ~narrow)
        self.fit.priors["offsets"] = prior

    def refresh(self) -> None:
        """Solve each event anew, as it may lie in a wrong minimum. Then weigh it by its company, and date it."""
        fit, table, clocks = self.fit, self.table, self.fit.clocks
        assert fit.arrivals.clock is not None
        corrected = table.values.masked_scatter(table.heard, fit.arrivals.time - fit.arrivals.clock(fit.state.shared))
        deployment, factor = self.flat.at_places(self.positions()).deployment, 1 / (1 + float(fit.state.shared[0]))
        if deployment.nodes is not None:
            shared = (deployment.node_std if deployment.node_std is not None else torch.zeros(1, 1)) + fit.noise
            deployment = replace(deployment, node_std=shared.double().expand_as(table.values), heading_std=None)
        noise = fit.node_noise or fit.noise
        found = solve(deployment, arrivals=corrected, speed_factor=factor, std=noise, std_dof=4).position
        others = fit.state.events.clone()
        place = others[:, 1 : 1 + self.dims]
        place.copy_(found.where(found.isfinite() & fit.solver.free[:, 1 : 1 + self.dims], place))
        others = fit.solver.move_events(fit.terms, self.fit.timed(fit.state._replace(events=others)), 2).events
        fit.state = best_events(fit.terms, fit.state, others)

        events, known = fit.state.events, self.beliefs.known
        heard = (table.times + events[:, 0])[self.event] + fit.arrivals.travel(fit.state)[0]
        self.when = self._of_nodes(heard, fit.arrivals.nodes)
        self.spots = table.spots(events[:, 1:], self.site + 1)
        # Repeats from one spot tell nothing new of the geometry, but each stretch of time tells of its own clocks.
        span = (table.times + events[:, 0] - clocks.start) / max(clocks.end - clocks.start, 1e-300)
        stretch = (span * clocks.knots).long().clamp(0, clocks.knots - 1)
        weights = (1 / repeats(self.spots * clocks.knots + stretch)).where(~known, 1.0)
        fit.arrivals = replace(fit.arrivals, weight=weights[self.event])
        fit.sources = source_prior(table.centres, self.radii, ~known / repeats(self.spots))
        self._set_clock_terms()

    def _follow_wander(self) -> None:
        """Measure the wander on the finest knots that the arrivals allow, then keep no more knots than it needs."""
        count, fit, span = self.fit.clocks.sensors, self.fit, self.fit.clocks.end - self.fit.clocks.start
        most = min(
            int(self.clock[self.ties].bincount(minlength=count).median()) // ARRIVALS_A_KNOT, MOST_KNOTS // count
        )

        def needed(wander: float) -> int:
            # A straight line between knots h apart misses a random walk in frequency by wander · √(h³ / 60), RMS.
            return 1 + math.ceil(span / (60 * (UNFOLLOWED * fit.noise / wander) ** 2) ** (1 / 3))

        if most <= 2 or self.fit.clocks.knots == 1:
            return
        wander = float(fit.priors["wander"].std) if "wander" in fit.priors else WANDER
        self._set_knots(most, wander)
        if fit.search_widths() or needed(wander) > 2:
            fit.run(WANDER_STEPS)
        wander = float(fit.priors["wander"].std)
        self._set_knots(min(needed(wander), most), wander)
        fit.run(STEPS)

    def _set_knots(self, knots: int, wander: float) -> None:
        self.fit.clocks, shared = self.fit.clocks.with_knots(knots, self.fit.state.shared)
        self.fit.state = self.fit.state._replace(shared=shared)
        self.fit.priors.pop("wander", None)
        if knots > 2:
            self.fit.priors["wander"] = self.fit.clocks.wander_prior(wander)
        self._set_clock_terms()

    def _add_jumps(self) -> bool:
        if self.fit.clocks.knots == 1:
            return False
        residuals, rows = self.fit.solver.standardised(self.fit.terms, self.fit.state), self._readings()
        series = (values[rows].numpy() for values in (self.clock, self.when, residuals, self.spots[0][self.event]))
        steps = find_steps(*series, FINEST * self.table.crossing)  # type: ignore[call-arg, arg-type]
        steps = [
            step
            for step in steps
            if not any(step.sensor == sensor and step.first <= time <= step.last for sensor, time in self.tried)
        ]
        self.tried += [(step.sensor, step.time) for step in steps]
        jumps = {sensor: times.tolist() for sensor, times in self.fit.clocks.jumps.items()}
        for step in steps:
            jumps.setdefault(step.sensor, []).append(step.time)
        if steps:
            self._set_jumps(jumps)
        return bool(steps)

    def _readings(self) -> Tensor:
        """One row for each clock in each event that it is tied in."""
        rows = self.ties.nonzero()[:, 0]
        return rows[leaders(self.event[rows] * self.fit.clocks.sensors + self.clock[rows]).unique()]

    def _move_jumps(self) -> bool:
        """Put each jump between the two arrivals that suit it best, by fitting those near it to its other side too."""
        fit, clocks = self.fit, self.fit.clocks
        change, nearby, readings = torch.zeros_like(self.when), [], self._readings()
        for sensor, times in clocks.jumps.items():
            own = readings[self.clock[readings] == sensor]
            own = own[self.when[own].argsort()]
            cuts = [0, *torch.searchsorted(self.when[own], times).tolist(), len(own)]
            for number, size in enumerate(fit.state.shared[clocks.offsets[clocks.owners == sensor]].diff()):
                last, cut, following = cuts[number : number + 3]
                first, stop = cut - min(MOST_SIDE, (cut - last) // 2), cut + min(MOST_SIDE, (following - cut) // 2)
                change[own[first:cut]], change[own[cut:stop]] = -size, size
                nearby.append((sensor, number, own[max(first - 1, 0) : stop + 1], cut - max(first - 1, 0)))
        if not nearby:
            return False
        same = leaders(self.event * clocks.sensors + self.clock)
        terms = [replace(fit.arrivals, time=fit.arrivals.time + group_sums(change, same)), fit.sources]
        other = LeastSquares(fit.solver.free).move_events(terms, fit.state, 8)
        extra = (event_costs(terms, other) - event_costs(fit.terms, fit.state))[self.event]
        jumps, moved = {sensor: times.tolist() for sensor, times in clocks.jumps.items()}, False
        for sensor, number, rows, cut in nearby:
            costs = (extra[rows] * torch.where(torch.arange(len(rows)) < cut, -1, 1)).cumsum(0)[:-1]
            if 0 < cut < len(rows) and costs.min() < costs[cut - 1] - 1:
                jumps[sensor][number], moved = float(self.when[rows[int(costs.argmin()) :][:2]].mean()), True
        if moved:
            self._set_jumps(jumps)
        return moved

    def _drop_jumps(self) -> bool:
        """Take out the jumps that the fit has shrunk to the noise, or that wander across a gap could explain."""
        clocks = self.fit.clocks
        if not clocks.jumps:
            return False
        after = (clocks.owners.diff() == 0).nonzero()[:, 0] + 1
        steps = Linear(
            clocks.offsets[after, None] - torch.arange(2), torch.tensor([1.0, -1]).double().expand(len(after), 2)
        )
        errors = (steps.variance(self.fit.normal().covariance()).clamp(min=0) + self.fit.noise**2).sqrt()
        real = steps(self.fit.state.shared).abs() > REAL_JUMP * errors
        if not real.all():
            self._set_jumps(
                {sensor: times[real[clocks.owners[after] == sensor]].tolist() for sensor, times in clocks.jumps.items()}
            )
        return not real.all()

    def _set_jumps(self, jumps: dict[int, list[float]]) -> None:
        fit, old = self.fit, self.fit.clocks
        clock, when = self.clock[self.ties], self.when[self.ties]
        levels = fit.state.shared[old.offsets[old.segments(clock, when)]] + fit.arrivals.residuals(fit.state)[self.ties]
        ordered = {
            sensor: torch.tensor(times, dtype=torch.float64).unique() for sensor, times in jumps.items() if times
        }
        self.fit.clocks = new = replace(old, jumps=ordered)
        self.expected = group_medians(levels, new.segments(clock, when), len(new.owners)).nan_to_num()
        fit.state = fit.state._replace(shared=torch.cat([fit.state.shared[: int(old.offsets[0])], self.expected]))
        self._set_clock_terms()
