"""The ordinary mistakes, each as a hypothesis about a table of events.

While the events fit badly as a whole, other speeds, units, orders of the channels and swaps are tried. Then the sensors
that disagree with the rest are left out one by one, the others place the events, and each suspect's lateness is
explained by the simplest model that fits it: another sensor's place, an offset, a drift, a move or a jump.
"""

import math
from dataclasses import replace
from itertools import combinations
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from tdoanet.diagnosis.findings import UNITS, Diagnosis, Finding, speed_finding
from tdoanet.dsp import evenly
from tdoanet.model.medium import RADIO, worst_error
from tdoanet.solvers import EventTable, solve
from tdoanet.solvers.joint.pooling import DIRECTION_RADII
from tdoanet.solvers.joint.steady import LARGEST_ERROR
from tdoanet.solvers.normalisation import WIDTH

MOST_EVENTS, TRIAL_EVENTS, MOST_ARRIVALS = 240, 16, 4000  # that are read, and that each hypothesis of the whole gets
FEWEST_EVENTS, FEWEST_SPOTS = 6, 3  # for a verdict on a sensor, and for one that an echo at one spot could mimic
GROSS = 5.0  # times the noise: an arrival that is further off is wrong
CLEARER = 3.0  # times less misfit, which a hypothesis of the whole must leave
EXPLAINED = 0.6  # the share of a suspect's arrivals that its model must bring within the limit
SPEEDS = 1.04 ** np.r_[-12:-1, 2:13]  # factors on the speed that are tried, besides those of the units
WATER_AND_AIR = 1480 / 343
MOST_SWAPPED = 10  # the sensors that fit worst, among which swaps are tried
COARSE = 0.1  # of the time to cross the array's radius: a rounding of the times that spoils every position
PARAMETER_COST = 6.0  # twice the log odds against each number that a model needs


class _Fit(NamedTuple):
    residuals: Tensor  # (events, sensors) seconds; NaN where not heard, or where the event has no sensor to spare
    positions: Tensor  # (events, dims). A bare direction is a far point
    noise: float  # seconds, of the arrivals that were kept, in the median event


@torch.no_grad()
def diagnose(table: EventTable) -> Diagnosis:
    """What the events say is wrong with their deployment. Nodes and sensors that move are not judged.

    >>> sensors, sources = torch.rand(8, 2).double() * 100, torch.rand(40, 1, 2).double() * 100
    >>> arrivals = (sources - sensors[[1, 0, 2, 3, 4, 5, 6, 7]]).norm(dim=-1) / 343
    >>> diagnose(EventTable.of(sensors, speed=343, arrivals=arrivals)).findings[0][:2]
    ('swapped', 0)
    """
    count, unknowns = table.sensors, table.deployment.unknowns
    rows = (table.heard.sum(1) > unknowns).nonzero()[:, 0]
    step = table.rounding > COARSE * table.crossing if len(rows) else False
    nothing = replace(Diagnosis.none(count), findings=(Finding("resolution", size=table.rounding),) * step)
    if len(rows) < FEWEST_EVENTS or table.deployment.nodes is not None or step:
        return nothing
    table = table[rows[table[rows].sample(MOST_EVENTS, MOST_ARRIVALS)]].as_arrivals()
    events = _Events(replace(table, device=torch.device("cpu")))
    if not events.is_still:
        return nothing
    findings, out = events.whole_mistakes(fit := events.fit(torch.zeros(count, dtype=torch.bool)))
    fit = events.fit(out) if out.any() else fit
    if not findings or out.any():
        fit, out = events.without_suspects(fit, out)
        explained = [events.explain(fit, sensor, out) for sensor in out.nonzero()[:, 0].tolist()]
        found = {one.sensor: one for one in explained if one}
        found |= {
            one.other: Finding("swapped", one.other, other=one.sensor) for one in found.values() if one.other >= 0
        }
        findings = sorted(found.values(), key=lambda one: one.sensor)
        if fit.noise > 2 * events.tolerance:
            findings = [Finding("misfit", size=fit.noise)]
    checked = fit.residuals.isfinite().sum(0) >= FEWEST_EVENTS
    return Diagnosis(tuple(findings), fit.residuals.numpy(), table.times.numpy(), checked.numpy())


def screened(table: EventTable, is_pooled: bool) -> tuple[EventTable, Diagnosis]:
    """Without the sensors that its diagnosis blames. What pooling mends, or `solve` shows, is no finding."""
    found = diagnose(table).without("misfit", "heights")
    speed = float(table.deployment.speed.mean()) if found.findings else 1.0

    def is_mended(one: Finding) -> bool:
        shares = {"clock_offset": table.crossing / LARGEST_ERROR, "misplaced": table.radius, "clock_drift": math.inf}
        share = one.size / speed - 1 if one.kind == "speed" else one.size / shares.get(one.kind, math.nan)
        return is_pooled and not table.is_noise_known and abs(share) < LARGEST_ERROR

    found = replace(found, findings=tuple(one for one in found.findings if not is_mended(one)))
    if found.left_out:
        errors = torch.zeros(table.sensors).index_fill(0, torch.tensor(found.left_out), math.inf)[table.ids]
        table = replace(table, deployment=table.deployment.with_clock_errors(errors))
    return table, found


class _Events:
    """``tolerance`` is the seconds by which the medium, and the errors that were stated, may put an arrival off."""

    def __init__(self, table: EventTable) -> None:
        self.table, deployment, heard = table, table.deployment, table.heard
        placed, self.speed = deployment.sensors.expand(len(table), -1, -1)[heard], float(deployment.speed.mean())
        self.places = placed.new_full((table.sensors, deployment.dims), math.nan).index_copy(
            0, table.ids[heard], placed
        )
        self.is_still = bool((placed - self.places[table.ids[heard]]).norm(dim=1).max() < 1e-3 * table.radius)
        stated = table.each(deployment.clock_std).hypot(table.each(deployment.position_std) / self.speed)
        stated = stated.hypot(table.each(table.std))
        worst = float(worst_error(torch.tensor(WIDTH * table.radius))) * WIDTH * table.crossing
        self.tolerance, self.least = (math.hypot(error, 3 * float(stated.median())) for error in (worst, worst / 3))

    def fit(self, out: Tensor) -> _Fit:
        """With the sensors that are ``out`` taking no part, though they get their residuals."""
        residuals, positions, noise = self._residuals(self.table, self.places, out)
        table, spread = self.table, residuals.new_full((len(self.table), self.table.sensors + 1), math.nan)
        spread.scatter_(1, table.ids.where(table.heard, table.sensors), residuals)
        return _Fit(spread[:, :-1], positions, float(noise.nanmedian()))

    def _residuals(self, table: EventTable, places: Tensor, out: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        """``places`` are ``(sensors, dims)`` and ``out`` is ``(sensors,)``. Each event may have its own."""
        sensors = places.expand(len(table), -1, -1).take_along_dim(table.ids[..., None], 1)
        used = table.heard & ~out.expand(len(table), -1).gather(1, table.ids)
        deployment = replace(table.deployment, sensors=sensors)
        fix = solve(deployment, arrivals=table.values.where(used, math.nan))
        far = table.centres + DIRECTION_RADII**2 * self.table.radius * fix.direction
        positions = fix.position.where(fix.position.isfinite(), far).where((fix.spare > 0)[:, None], math.nan)
        left = table.values - deployment.travel_times(positions)
        return left - left.where(fix.inliers, math.nan).nanmean(1, keepdim=True), positions, fix.noise

    def whole_mistakes(self, first: _Fit) -> tuple[list[Finding], Tensor]:
        """Those that spoil every event of the ``first`` fit, or else the sensors that do."""
        count = self.table.sensors
        out, order = torch.zeros(count, dtype=torch.bool), torch.arange(count)
        left = first.residuals.abs()
        if not (usual := left.nanquantile(0.75, 1).nanmedian()) > self.least / CLEARER:
            return [], out
        worst = left.nanmedian(0).values.nan_to_num().argsort(descending=True)[:MOST_SWAPPED].tolist()
        orders = [order.index_put((torch.tensor(pair),), torch.tensor(pair[::-1])) for pair in combinations(worst, 2)]
        turned = [one.roll(step) for one in (order, order.flip(0)) for step in (0, 1, -1, 2, -2)][1:]
        is_sound = self.speed < RADIO
        factors = [*SPEEDS, WATER_AND_AIR, 1 / WATER_AND_AIR] * is_sound + [1 / one for one in UNITS.values()]
        hypotheses = [(one, 1.0) for one in (order, *orders, *turned)] + [(order, one) for one in factors]
        # A few events pick out the hypotheses that are worth more.
        rough, ranks = self._misfits(hypotheses[1:], TRIAL_EVENTS // 4).sort()
        tried = [0, *(1 + ranks[rough < usual / math.sqrt(CLEARER)][:MOST_SWAPPED]).tolist()]
        misfits = torch.full((len(hypotheses),), math.inf, dtype=torch.float64)
        misfits[tried] = self._misfits([hypotheses[number] for number in tried])
        best = int(misfits.argmin())
        if self.places.shape[1] == 2 and count > 5:  # a source above the plane looks like a higher speed
            raised = _Events(replace(self.table, deployment=self.table.deployment.in_three_dimensions()))
            as_given, others = float(misfits[0]), CLEARER * float(misfits[best])
            if as_given > self.least and raised._misfits(hypotheses[:1]) < min(as_given / CLEARER, others):
                return [Finding("heights")], out
        is_one_spot = len(self.table.spots(first.positions.nan_to_num())[0].unique()) < FEWEST_SPOTS
        is_doubtful = is_one_spot and 1 != hypotheses[best][1] < SPEEDS[-1]
        # Under large stated errors, an array that is small enough fits anything.
        most = min(float(misfits[0]) / CLEARER, self.least, COARSE * self.table.crossing / hypotheses[best][1])
        if is_doubtful or not misfits[best] < most:
            return [], self._one_sensor(out, worst)
        order, factor = hypotheses[best]
        if 0 < best <= len(orders):
            return [], order != torch.arange(count)
        if factor == 1:
            return [Finding("order", 0, other=int(order[0]))], out
        finer = factor * 1.04 ** np.linspace(-1, 1, 9)
        factor = float(finer[self._misfits([(order, one) for one in finer]).argmin()])
        return [speed_finding(factor, self.speed)], out

    def _misfits(self, hypotheses: list[tuple[Tensor, float]], events: int = TRIAL_EVENTS) -> Tensor:
        """The median event's upper quartile of the residuals, for each order of the sensors and factor on the speed."""
        some = self._best_heard(events)
        table = self.table[some.repeat(len(hypotheses))]
        places = torch.stack([self.places[order] for order, _ in hypotheses]).repeat_interleave(len(some), 0)
        factors = torch.tensor([factor for _, factor in hypotheses]).double().repeat_interleave(len(some))[:, None]
        table = replace(table, values=table.values * factors)
        left = self._residuals(table, places, torch.zeros(table.sensors, dtype=torch.bool))[0] / factors
        left = left.abs().nan_to_num(math.inf).where(table.heard, math.nan).clamp(max=1e3 * self.tolerance)
        return left.nanquantile(0.75, 1).view(len(hypotheses), -1).nanquantile(0.5, 1)

    def _best_heard(self, events: int) -> Tensor:
        order = self.table.heard.sum(1) + evenly(len(self.table))
        return order.argsort(descending=True)[: min(events, MOST_ARRIVALS // int(order.max()) + 1)]

    def _one_sensor(self, out: Tensor, suspects: list[int]) -> Tensor:
        """With few to spare, the solver cannot name a wrong sensor, so each is left out in turn."""
        if self.table.heard.sum(1).median() >= 2 * self.table.deployment.unknowns:
            return out
        masks = torch.stack([out.index_fill(0, torch.tensor(sensor), True) for sensor in suspects])
        some = self._best_heard(2 * TRIAL_EVENTS)
        noises = self._residuals(
            self.table[some.repeat(len(masks))], self.places, masks.repeat_interleave(len(some), 0)
        )[2]
        noises = noises.view(len(masks), -1).nanmedian(1).values.nan_to_num(math.inf)
        return masks[int(noises.argmin())] if CLEARER * noises.min() < noises.median() < math.inf else out

    def without_suspects(self, fit: _Fit, out: Tensor) -> tuple[_Fit, Tensor]:
        """Leave out the sensor that is wrong most often, over the whole run or a third of it, and so on."""
        for _ in range(min(self.table.sensors // 3, MOST_SWAPPED) + 1):
            shares = self._wrong_shares(fit).masked_fill(out, 0)
            if not shares.max() > EXPLAINED:
                break
            trial = self.fit(more := out.index_fill(0, shares.argmax(), True))
            if trial.positions.isfinite().all(1).sum() < FEWEST_EVENTS:
                break
            fit, out = trial, more
        return fit, out & (self._wrong_shares(fit) > EXPLAINED)

    def _limit(self, fit: _Fit) -> float:
        return max(GROSS * fit.noise, self.least)

    def _wrong_shares(self, fit: _Fit) -> Tensor:
        sizes = fit.residuals[self.table.times.argsort(stable=True)].abs()
        heard, rank = sizes.isfinite(), sizes.isfinite().cumsum(0)
        ends = (heard.sum(0) / 3).clamp(min=FEWEST_EVENTS)
        parts = torch.stack([heard, heard & (rank <= ends), heard & (rank > heard.sum(0) - ends)])
        shares = (parts & (sizes > self._limit(fit))).sum(1) / parts.sum(1).clamp(min=1)
        return shares.amax(0) * (heard.sum(0) >= FEWEST_EVENTS)

    def explain(self, fit: _Fit, sensor: int, out: Tensor) -> Finding | None:
        """The model of its lateness that costs least, if that explains most of it, and is no echo of one spot."""
        rows = fit.residuals[:, sensor].isfinite().nonzero()[:, 0]
        rows = rows[self.table.times[rows].argsort(stable=True)]
        late, time, sources = fit.residuals[rows, sensor], self.table.times[rows], fit.positions[rows]
        scale, own = self._limit(fit) / 2, self.places[sensor]

        def costs(models: Tensor) -> Tensor:
            return 2 * ((late - models) / scale).square().log1p().clamp(max=GROSS)

        def at(places: Tensor) -> Tensor:
            return ((sources - places[:, None]).norm(dim=2) - (sources - own).norm(dim=1)) / self.speed

        offset = late[costs(late[:, None]).sum(1).argmin()]
        models = [(Finding("clock_offset", sensor, float(offset)), 1, offset.expand_as(late))]
        for other in out.nonzero()[:, 0].tolist():
            models += [(Finding("swapped", sensor, other=other), 0, at(self.places[other, None])[0])] * (
                other != sensor
            )

        first, second = torch.combinations(torch.linspace(0, len(late) - 1, min(len(late), 24)).long()).T
        slopes = ((late[second] - late[first]) / (time[second] - time[first])).nan_to_num(0, 0, 0)
        lines = late[first, None] + slopes[:, None] * (time - time[first, None])
        best = costs(lines).sum(1).argmin()
        models.append((Finding("clock_drift", sensor, 1e6 * float(slopes[best])), 2, lines[best]))

        before, after = costs(late[:, None]).cumsum(1), costs(late[:, None]).flip(1).cumsum(1).flip(1)
        cut = int((before[:, :-1].amin(0) + after[:, 1:].amin(0)).argmin())
        levels = late[before[:, cut].argmin()], late[after[:, cut + 1].argmin()]
        if min(cut + 1, len(late) - cut - 1) >= FEWEST_SPOTS:
            steps = torch.where(torch.arange(len(late)) <= cut, *levels)
            models.append((Finding("clock_jump", sensor, float(levels[1] - levels[0])), 3, steps))

        place, grid = own, torch.cartesian_prod(*[torch.linspace(-1, 1, 81).double()] * 2)
        for reach in WIDTH * self.table.radius * torch.tensor([1, 1 / 8, 1 / 64]):
            tried = place + torch.nn.functional.pad(grid * reach, (0, len(own) - 2))
            blurred = ((late - at(tried)) / max(scale, reach / 40 / self.speed)).square().log1p().clamp(max=GROSS)
            place = tried[blurred.sum(1).argmin()]
        move, apart = float((place - own).norm()), (self.places - place).norm(dim=1).where(out, math.inf).min(0)
        is_swap = apart.values < move / GROSS
        moved = Finding("swapped", sensor, other=int(apart.indices)) if is_swap else Finding("misplaced", sensor, move)
        models.append((moved, 2, at(place[None])[0]))

        finding, _, model = min(models, key=lambda one: float(costs(one[2]).sum()) + PARAMETER_COST * one[1])
        fits = (late - model).abs() < 2 * scale
        mended = fits & (late.abs() > 2 * scale)
        spots = len(self.table.spots(fit.positions.nan_to_num())[0, rows[mended]].unique())
        is_echo = spots < FEWEST_SPOTS and 0 < late[mended].median() < WIDTH * self.table.crossing
        return None if fits.double().mean() < EXPLAINED or 2 * mended.sum() < FEWEST_EVENTS or is_echo else finding
