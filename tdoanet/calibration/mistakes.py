"""Mistakes that a calibration must not hide in its clocks: a wrong minimum, a swap, a unit or a mirrored survey."""

import math
from dataclasses import replace
from itertools import combinations

import numpy as np
import torch
from torch import Tensor

from tdoanet.calibration.coarse import Lines
from tdoanet.calibration.fit import STEPS, Beliefs, CalibrationFit
from tdoanet.calibration.layout import ARRIVALS_A_SENSOR, EXTREMES, pair_distances
from tdoanet.calibration.report import INLIER, Calibration
from tdoanet.diagnosis.findings import Finding, speed_finding
from tdoanet.solvers import EventTable, solve

DOUBTFUL = 0.01  # of the time to cross the radius: more noise than this may be a wrong minimum
BETTER = 0.5  # of the noise, which another start must leave
TRIAL_EVENTS, TRIED_SWAPS, MOST_SWAPPED = 80, 3, 40  # that each start gets; and so many swaps, among so many sensors
OUTSIDE, SIDES = 3.0, 8  # radii from the centre, and in how many directions, for sources that all lie to one side
CONTRADICTED = 0.25  # radii between a known source and where it is heard
FAR_SPEED = 1.15  # times the first guess


class Contradiction(ValueError):
    """The data contradict the survey, so that no calibration of it would give true positions."""

    def __init__(self, finding: Finding) -> None:
        super().__init__(f"{finding.describe([''])} {finding.remedy}")
        self.finding = finding


def best_fit(table: EventTable, beliefs: Beliefs, coarse: Lines, epoch: float) -> tuple[CalibrationFit, list[Finding]]:
    """The fit from the survey, or from a start that does far better; and any sensors that it found swapped."""
    network, order = CalibrationFit(table, beliefs, coarse, epoch), torch.arange(table.sensors)
    network.run()
    if (
        table.deployment.nodes is not None
        or beliefs.source_std is not None
        or table.sensors <= table.deployment.unknowns
    ):
        return network, []
    swaps, starts = _landed_on_others(network), list[Lines]()
    swaps += [_swapped(table, pair) for pair in combinations(_rejected(network)[:TRIED_SWAPS], 2)]
    if network.fit.noise > DOUBTFUL * table.crossing and len(table) > 2 * table.sensors:
        swaps += _likely_swaps(table, beliefs, coarse)
        starts = _from_outside(table, beliefs, coarse) if beliefs.clock_std is None else []
    trials = [(one, coarse) for one in swaps] + [(order, one) for one in starts]
    if not trials:
        return network, []
    rows = table.sample(TRIAL_EVENTS, ARRIVALS_A_SENSOR * table.sensors, beliefs.known)

    def noise(trial: tuple[Tensor, Lines]) -> float:
        tried = CalibrationFit(table[rows], replace(beliefs[rows], survey=beliefs.survey[trial[0]]), trial[1], epoch)
        tried.fit.measure_noise()
        tried.refresh()
        tried.fit.run(STEPS)
        return tried.fit.noise

    swapped, lines = min(trials, key=noise)
    other = CalibrationFit(table, replace(beliefs, survey=beliefs.survey[swapped]), lines, epoch)
    other.fit.measure_noise()
    other.refresh()
    other.run()
    moves = [float((one.positions() - one.beliefs.survey).norm()) for one in (other, network)]
    is_nearer = moves[0] < BETTER * moves[1] or len(_rejected(other)) < len(_rejected(network))
    if not other.fit.noise < network.fit.noise * (1 / BETTER if is_nearer and (swapped != order).any() else BETTER):
        return network, []
    return other, [
        Finding("swapped", one, other=int(swapped[one])) for one in (swapped != order).nonzero()[:, 0].tolist()
    ]


def _swapped(table: EventTable, pair: tuple[int, ...]) -> Tensor:
    return torch.arange(table.sensors).index_put((torch.tensor(pair),), torch.tensor(pair[::-1]))


def _rejected(network: CalibrationFit) -> list[int]:
    """The sensors of which the fit leaves out most arrivals."""
    arrivals = network.fit.arrivals
    is_out = arrivals.residuals(network.fit.state).abs() > INLIER * arrivals.std
    return (network.sensor.bincount(2.0 * is_out - 1) > 0).nonzero()[:, 0].tolist()


def _landed_on_others(network: CalibrationFit) -> list[Tensor]:
    """The order in which each sensor takes the surveyed place that it ended nearest to, if that only swaps some."""
    nearest, order = (
        torch.cdist(network.positions(), network.beliefs.survey).argmin(1),
        torch.arange(network.table.sensors),
    )
    nearest = nearest.where(nearest[nearest] == order, order)
    return [nearest] if (nearest != order).any() else []


def _likely_swaps(table: EventTable, beliefs: Beliefs, coarse: Lines) -> list[Tensor]:
    """Those after which the survey's distances are most like the ranges of the pairs' delays."""
    if table.sensors > MOST_SWAPPED:
        return []
    heard, surveyed = (
        pair_distances(table, coarse, beliefs.clock, EXTREMES[0]),
        torch.cdist(beliefs.survey, beliefs.survey),
    )
    orders = [_swapped(table, pair) for pair in combinations(range(table.sensors), 2)]
    return sorted(orders, key=lambda order: -float((surveyed[order][:, order] * heard).sum()))[:TRIED_SWAPS]


def _from_outside(table: EventTable, beliefs: Beliefs, coarse: Lines) -> list[Lines]:
    """The coarse clocks take the sources to be central. These take them to lie to one side."""
    angles = torch.arange(SIDES) * (2 * math.pi / SIDES)
    sides = OUTSIDE * table.radius * torch.stack([angles.cos(), angles.sin()], 1)
    seconds = (
        torch.cdist(sides.double(), beliefs.survey[:, :2] - beliefs.survey[:, :2].mean(0))
        / table.deployment.speed.mean()
    )
    clock, late = beliefs.clock.numpy(), (seconds - seconds.mean(1, keepdim=True)).numpy()
    return [coarse._replace(offset=coarse.offset - np.bincount(clock, own) / np.bincount(clock)) for own in late]


def contradictions(found: Calibration, network: CalibrationFit, guess: float) -> list[Finding]:
    """A speed that is far from its ``guess``. A unit or known sources that contradict the survey are refused."""
    speed, table, sources = float(found.deployment.speed), network.table, network.beliefs.sources[:, :2]
    findings = [speed_finding(speed / guess, guess)] if max(speed / guess, guess / speed) > FAR_SPEED else []
    if findings and findings[0].kind == "unit":
        raise Contradiction(findings[0])
    rows = (sources.isfinite().all(1) & (table.heard.sum(1) > table.deployment.unknowns + 1)).nonzero()[:, 0]
    if network.beliefs.source_std is not None or not len(rows) or found.deployment.changes:
        return findings
    some = {"arrivals": table.values[rows], "ids": table.ids[rows], "times": table.times[rows] + network.epoch}
    fix = solve(EventTable.of(found.deployment, **some))  # type: ignore[arg-type]
    heard, wanted = fix.position[fix.ok, :2], sources[rows][fix.ok]
    errors = fix.covariance[fix.ok, :2, :2].diagonal(0, 1, 2).sum(1).sqrt()
    apart = (heard - wanted).norm(dim=1)
    if len(heard) > 2 and _misfit(heard, wanted) > max(3 * _misfit(heard.flip(1), wanted), float(errors.median())):
        raise Contradiction(Finding("mirrored"))
    if (apart > (3 * errors).clamp(min=CONTRADICTED * table.radius)).double().mean() > 0.5:
        raise Contradiction(Finding("known", size=float(apart.median())))
    return findings


def _misfit(points: Tensor, others: Tensor) -> float:
    """The median distance that is left between two sets on a plane after the best shift and turn."""
    first, second = (torch.view_as_complex(one - one.mean(0)) for one in (points, others))
    return float((first * torch.vdot(first, second).sgn() - second).abs().median())


def clock_findings(found: Calibration) -> list[Finding]:
    """Each clock that is off, drifts or jumps by far more than the noise."""
    findings, span = [*found.findings], float(found.time.max() - found.time.min())
    for sensor in np.flatnonzero(found.clocks.tied).tolist():
        knots = found.clocks.knots[sensor]
        offset, drift, least = (
            float(np.median(knots.offset)),
            knots.drift()[0],
            5 * math.hypot(found.noise, knots.std.min()),
        )
        findings += [Finding("clock_offset", sensor, offset)] * (abs(offset) > least)
        findings += [Finding("clock_drift", sensor, 1e6 * drift)] * bool(abs(drift) * span > least)
    jumps = [Finding("clock_jump", jump.sensor, jump.size) for jump in found.jumps]
    return findings + jumps + [Finding("unheard", sensor) for sensor in found.untied]
