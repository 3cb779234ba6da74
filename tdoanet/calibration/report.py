"""From the fitted parameters to a better `Deployment`, and what a user should know about it."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, replace

import numpy as np
import torch
from torch import Tensor

from tdoanet.calibration.fit import CalibrationFit
from tdoanet.calibration.headings import FREE_TURN
from tdoanet.calibration.jumps import Jump, Narrow
from tdoanet.calibration.knots import fitted_clocks
from tdoanet.diagnosis.findings import Finding
from tdoanet.model import Clocks, Deployment, Paths
from tdoanet.model.clocks import Knots
from tdoanet.model.nodes import FREE_CLOCK, group_means, turned
from tdoanet.solvers.events import SPOT
from tdoanet.solvers.noise import widening

INLIER = 4.0  # standard deviations
LEAST_INLIERS = 0.4  # of a sensor's arrivals: with fewer, no clock or position explains what it heard
FEWEST_MOVES = 3.0  # The first guess of a survey's error is worth so many that were measured.
DETERMINED = 0.5  # the share of its prior variance that the events must take away for a thing to count as measured


@dataclass(frozen=True)
class Calibration:
    """A better deployment, and how it was reached.

    Attributes:
        deployment: for `solve`, `locate` and `track`. It holds the positions, clocks and speed, each with its error.
        survey: ``(sensors, dims)``, the positions that were given, or None.
        survey_error: metres, their error along each axis, as stated or as estimated.
        noise: seconds, of one arrival after calibration.
        events: how many were used.
        jumps: of the clocks.
        undetermined: for ``"clock"``, ``"position"``, ``"height"``, ``"heading"`` and ``"speed"``, the sensors
            of which the events tell too little. Those things stay near what was known before, with errors to match.
        sensor, time: ``(arrivals,)``, who heard each arrival that was used, and when.
        before, after: ``(arrivals,)`` seconds, its residual without the calibration and with it. ``before`` is NaN
            where no position could be fitted.
        sources: ``(events, dims)``, where those events were found to be.
        turns: ``(sensors,)`` degrees clockwise by which each one's node was turned from its survey.
        findings: the mistakes that it has mended: sensors that were swapped, or a speed that was far off.
    """

    deployment: Deployment
    survey: Tensor | None
    survey_error: float
    noise: float
    events: int
    jumps: tuple[Jump, ...]
    undetermined: dict[str, list[int]]
    sensor: Tensor
    time: Tensor
    before: Tensor
    after: Tensor
    sources: Tensor
    turns: Tensor
    findings: tuple[Finding, ...] = ()

    @property
    def clocks(self) -> Clocks:
        assert self.deployment.clocks is not None
        return self.deployment.clocks

    @property
    def untied(self) -> list[int]:
        """The sensors that no events tie to the rest. Their clocks' errors are infinite, which keeps them out."""
        return np.flatnonzero(~self.clocks.tied).tolist()

    def describe(self, names: Sequence[str]) -> tuple[list[str], list[str]]:
        """What was found, and what was not, in sentences. ``names`` are the sensors'."""
        deployment, tied = self.deployment, np.flatnonzero(self.clocks.tied)
        assert deployment.position_std is not None
        found = [
            f"Calibrated {len(tied)} sensors from {self.events:,} events. An arrival's noise is {self.noise:.2g} s."
        ]
        knots = [self.clocks.knots[sensor] for sensor in tied]
        if any(own.offset.any() for own in knots):
            offsets, drifts = [own.offset[0] for own in knots], [1e6 * own.drift()[0] for own in knots]
            error = np.median([np.median(own.std) for own in knots if own.std.any()] or 0)
            found.append(
                f"The clocks start up to {np.ptp(offsets):.3g} s apart and drift apart by up to {np.ptp(drifts):.3g} "
                f"ppm. They are now known to about {error:.2g} s."
            )
        found += [
            f"{names[jump.sensor]}'s clock jumps by {jump.size:+.6g} s, {_span(jump, knots[0].time[0])} after the "
            "first event."
            for jump in self.jumps
        ]
        error = float(deployment.position_std[tied].median())
        if self.survey is None and error < math.inf:
            found.append(f"The positions are found from the events, to about {error:.2g} m.")
        elif self.survey is not None and error > 0:
            moves = (deployment.sensors - self.survey).norm(dim=1)
            found.append(
                f"The survey's error is about {self.survey_error:.2g} m, and is now {error:.2g} m. "
                f"{names[int(moves.argmax())]} moves most: {moves.max():.2g} m."
            )
        if deployment.heading_std is not None and self.turns.any():
            most = int(self.turns.abs().argmax())
            found.append(
                f"The node of {names[most]} turns most: by {self.turns[most]:+.3g}° clockwise. Its heading is now "
                f"known to about {deployment.heading_std[most]:.2g}°."
            )
        if deployment.speed_std is not None and deployment.speed_std > 0 and "speed" not in self.undetermined:
            found.append(f"The speed is {deployment.speed:.6g} ± {deployment.speed_std:.2g} m/s.")

        def listed(sensors: list[int]) -> str:
            return "every sensor" if len(sensors) == len(tied) > 1 else ", ".join(names[sensor] for sensor in sensors)

        missed = [_UNDETERMINED[what].format(listed(sensors)) for what, sensors in self.undetermined.items()]
        mended = [one for one in self.findings if one.sensor <= one.other]
        missed += [f"{one.describe(names)} The calibrated table has it right." for one in mended]
        if self.untied:
            missed.append(
                f"No events tie {', '.join(names[sensor] for sensor in self.untied)} to the other sensors, so "
                "clock_std is inf there, and every command leaves that out. Add events that it shares with them."
            )
        return found, missed


_UNDETERMINED = {
    "clock": "The events cannot tell the clock's offset from the sources' positions at {}, and clock_std is large to "
    "match. Add sources that are spread out, or one at a known place (--known).",
    "position": "The events tell little of the position of {}. It stays near its survey, with the survey's error.",
    "height": "The events tell little of the height of {}. It stays near its survey.",
    "heading": "The events tell little of the heading at {}, and heading_std is large to match. Add sources at known "
    "places (--known), or a third node.",
    "bearings": "No events tie the clock at {} to another node's, so each such node gives only its bearings.",
    "layout": "The sensors are too few to find their positions, which are written as zeros. Each clock's offset "
    "includes the sound's unknown travel time; its drift and jumps hold if the source stood still.",
    "spot": "The sensors are too few to check any event, so the survey and the speed are not fitted. Each clock's "
    "offset includes the sound's unknown delay; its drift and jumps hold if the source stood still.",
    "speed": "The events tell little of the speed. It stays near its first guess.",
}


def _span(jump: Jump, start: float) -> str:
    return " to ".join(dict.fromkeys(f"{time - start:.1f}" for time in (jump.earliest, jump.latest))) + " s"


def report(network: CalibrationFit, given: Deployment, reference: int | None, narrow: Narrow | None) -> Calibration:
    surveyed = bool(given.sensors.isfinite().any())
    fit, beliefs, count = network.fit, network.beliefs, network.table.sensors
    covariance, after = fit.normal().covariance(), fit.arrivals.residuals(fit.state)
    inliers = after.abs() < INLIER * fit.arrivals.std
    clock, is_heard = network.clock[network.ties], network.sensor.bincount(minlength=count) > 0
    heard, agreed = (clock.bincount(weights, fit.clocks.sensors) for weights in (None, inliers[network.ties].double()))
    loose = (agreed < LEAST_INLIERS * heard) | ((heard == 0) & (beliefs.clock_std is None or not surveyed))
    loose &= fit.clocks.sensors > 1
    if reference is not None and loose[beliefs.clock[reference]]:
        raise ValueError("No events tie the reference clock to the others. Name another with --reference, or none.")
    clocks, jumps = fitted_clocks(network, covariance, loose, reference, narrow)
    in_node = beliefs.body.bincount()[beliefs.body] > 1
    untied, has_bearings = (loose[beliefs.clock] & part for part in (~in_node, in_node))
    free = Knots(np.zeros(1), np.zeros(1), np.full(1, FREE_CLOCK + network.table.crossing))
    clocks = Clocks(tuple(free if is_free else own for own, is_free in zip(clocks.knots, has_bearings, strict=True)))
    position_std = _position_std(network, covariance, inliers, rigid=not surveyed)

    survey = fit.priors["survey"]
    position_std = position_std.where(~untied, torch.as_tensor(survey.std).max() * (position_std > 0))
    parts = (fit.priors[name].determined(fit.state, covariance) for name in ("survey", "upward") if name in fit.priors)
    sites = len(fit.moves) if beliefs.source_std is None else network.bodies
    measured = torch.cat([part.view(sites, -1) for part in parts], 1)[: network.bodies]
    if "heights" in fit.priors:  # each of the two priors takes the other for evidence
        measured[:, 2] += fit.priors["heights"].determined(fit.state, covariance) - 1
    measured, heading_std = measured[beliefs.body], None
    if len(fit.turns):
        heading_std = (covariance.diagonal()[fit.turns].sqrt().rad2deg()[beliefs.body] * in_node).round(decimals=6)
    movable = (position_std > 0) & (position_std > 0.1 * fit.noise * given.speed.mean())
    limit = SPOT * network.table.crossing
    doubts = {
        "clock": torch.tensor([np.median(knots.std) > limit for knots in clocks.knots]) & ~has_bearings,
        "bearings": has_bearings & is_heard,
        "heading": in_node & (heading_std is not None and heading_std > math.degrees(FREE_TURN)),
        "position": movable & (measured[:, :2].mean(1) < DETERMINED),
        "height": movable & (measured[:, 2:] < DETERMINED).any(1),
        "speed": (fit.priors["speed"].determined(fit.state, covariance) < DETERMINED) & (beliefs.speed_std > 0),
    }
    survey_std = given.survey_std
    if surveyed and position_std.any():
        # The survey's error may itself be estimated from only a few moves.
        known = survey.determined(fit.state, covariance).sum().clamp(min=FEWEST_MOVES)
        whole = _shared_std(network, covariance, ~untied) * (1 if survey.guess is None else widening(known).sqrt())
        survey_std = whole if survey_std is None else whole.hypot(survey_std)
    factor = 1 / (1 + float(fit.state.shared[0])) if beliefs.speed_std else 1.0
    speed = (given if given.weather is None else network.table.deployment).speed.mean() * factor
    sensors = network.positions().where((((position_std > 0) | in_node) & ~untied).unsqueeze(1), beliefs.survey)
    deployment = replace(
        given,
        sensors=sensors,
        paths=given.paths and _moved_paths(given.paths, network, sensors),
        heading_std=heading_std,
        position_std=position_std,
        survey_std=survey_std,
        clocks=clocks,
        clock_std=None,
        speed=speed,
        speed_std=speed * factor * covariance[0, 0].sqrt() if beliefs.speed_std else given.speed_std,
    )
    return Calibration(
        deployment=deployment,
        survey=beliefs.survey if surveyed else None,
        survey_error=float(torch.as_tensor(survey.std).median()),
        noise=fit.noise if network.ties.any() else fit.node_noise,
        events=len(network.table),
        jumps=tuple(jumps),
        undetermined={what: at for what, mask in doubts.items() if (at := (mask & ~untied).nonzero()[:, 0].tolist())},
        sensor=network.sensor,
        time=network.when + network.epoch,
        before=torch.full_like(after, math.nan),
        after=after,
        sources=fit.state.events[:, 1 : 1 + network.dims],
        turns=(network.turns().rad2deg() + 180) % 360 - 180,
    )


def _moved_paths(paths: Paths, network: CalibrationFit, sensors: Tensor) -> Paths:
    """With each sensor starting from its fitted place, and each node turned about its centre at every time."""
    body, survey, logs = network.beliefs.body.numpy(), network.beliefs.survey.numpy(), []
    for sensor, (log, turn) in enumerate(zip(paths.logs, network.turns().rad2deg().numpy(), strict=True)):
        if log:
            moves = paths.moves(np.arange(len(body))[body == body[sensor], None], log.time)[..., : survey.shape[1]]
            own, centre = paths.moves(sensor, log.time)[:, : survey.shape[1]], moves.mean(0)
            log = log._replace(values=sensors[sensor].numpy() + centre + turned(own - centre, turn))
        logs.append(log)
    return replace(paths, logs=tuple(logs))


def _whole_motions(network: CalibrationFit) -> Tensor:
    """The projection of the sensors' moves onto shifts, turns and stretches of the whole array."""
    points = torch.nn.functional.pad(network.positions(), (0, 3 - network.dims))
    axes = torch.eye(3).double().unsqueeze(1)
    turns = torch.linalg.cross(axes, (points - points.mean(0)).unsqueeze(0))
    motions = torch.cat([axes.expand_as(turns), turns, (points - points.mean(0)).unsqueeze(0)])[
        ..., : network.dims
    ].flatten(1)
    return torch.linalg.pinv(motions) @ motions


def _shared_std(network: CalibrationFit, covariance: Tensor, tied: Tensor) -> Tensor:
    """The horizontal error of the array as a whole. It moves every source with it, however many sensors hear one."""
    columns, whole = network.fit.moves[network.beliefs.body].flatten(), _whole_motions(network)
    variances = ((whole @ covariance[columns][:, columns]) * whole).sum(1).view(len(tied), -1)
    return variances[tied, :2].mean().clamp(min=0).sqrt()


def _position_std(network: CalibrationFit, covariance: Tensor, inliers: Tensor, rigid: bool) -> Tensor:
    """Each sensor's error along the lines to its sources, which is the part of it that reaches a fix.

    With ``rigid``, a motion of the whole array is no error, since nothing fixes the frame.
    """
    count, dims, fit = network.table.sensors, network.dims, network.fit
    columns = network.fit.moves[network.beliefs.body].flatten()
    own = covariance[columns][:, columns]
    if rigid:
        rest = torch.eye(len(columns)) - _whole_motions(network)
        own = rest @ own @ rest
    blocks = own.view(count, dims, count, dims).diagonal(dim1=0, dim2=2).permute(2, 0, 1)
    lines = torch.nn.functional.normalize(fit.arrivals.travel(fit.state)[1][inliers, :dims], eps=1e-300)
    sensor = network.sensor[inliers]
    along = sensor.bincount(torch.einsum("ri,rij,rj->r", lines, blocks[sensor], lines), count)
    std = ((along + blocks[:, 0, 0]) / (sensor.bincount(minlength=count) + 1)).clamp(min=0).sqrt()
    std, stated = group_means(std, torch.ones(()), network.beliefs.body), network.beliefs.position_std
    return std if stated is None else std * (stated > 0)
