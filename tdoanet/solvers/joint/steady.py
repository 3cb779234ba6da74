"""Calibration's simplest case: offsets, drifts, moves and the speed, each fitted only if the events show it decisively.

The sensors stay where they are. A move is fitted so that it cannot pass for something else, and is then handed on as
the offset that it makes on average.
"""

import math
from dataclasses import replace
from typing import NamedTuple

import torch
from torch import Tensor

from tdoanet.solvers.joint.adjustment import FINEST, Adjustment, evidence, source_prior
from tdoanet.solvers.joint.clocks import SHORTEST_SPAN, ClockParameters
from tdoanet.solvers.joint.least_squares import LeastSquares, Normal
from tdoanet.solvers.joint.table import Table
from tdoanet.solvers.joint.terms import WIDE_CAUCHY, Linear, Prior, State
from tdoanet.solvers.noise import DECISIVE

MOST_PARAMETERS = 2000  # past which first the moves, then the drifts and then the offsets are left at 0
LARGEST_SPEED_ERROR = 0.1  # as a share of the speed. A table that needs more has some other fault
LARGEST_MOVE = 0.1  # radii, likewise
# Offsets can stand in for much of a wrong speed. Beside them, an error of the speed above this share, which the default
# error bars would not cover, is fitted on little evidence: twice the log odds need only pass LIKELY.
GROSS_SPEED_ERROR, LIKELY = 0.015, 1.0
STEPS, ROUNDS = 30, 6  # of least squares after each choice of what to fit, and of those choices


class SteadyErrors(NamedTuple):
    """Each is None unless it was decisive."""

    offsets: Tensor | None  # (sensors,) seconds, at the epoch
    drifts: Tensor | None  # (sensors,) seconds a second
    epoch: float
    speed_factor: float | None
    speed_error: float  # as a share of the speed
    offset_error: float  # seconds: independent errors of this size move the sources as far as those of the fit do
    offset_spread: float  # seconds, of the typical offset
    determined: float  # how many numbers were fitted


class _Candidate(NamedTuple):
    columns: Tensor
    widest: float  # that its prior may be


def steady_errors(
    table: Table, positions: Tensor, noise: Tensor, weights: Tensor, needed: str | None = None
) -> SteadyErrors | None:
    """From arrivals, and for each event a first position, a noise and a weight.

    None if nothing is decisive, or if the kind of error that is ``needed`` is not once the stronger ones are fitted.
    """
    fit, clocks = _adjustment(table, positions, noise, weights, movable=needed is None)
    span, stated = clocks.end - clocks.start, table.deployment.speed_std
    widest = LARGEST_SPEED_ERROR if stated is None or stated.any() else 0.0
    candidates = {"speed": _Candidate(torch.tensor([0]), widest), "offsets": _Candidate(clocks.offsets, table.crossing)}
    if clocks.knots > 1:
        candidates["drifts"] = _Candidate(clocks.drifts, table.crossing / span)
    if fit.arrivals.moves is not None:
        columns = torch.arange(int(clocks.offsets[-1]) + 1, len(fit.state.shared))
        candidates["moves"] = _Candidate(columns, LARGEST_MOVE * table.radius)
    candidates = {name: one for name, one in candidates.items() if len(one.columns) and one.widest}

    # Real paths have small errors that change with the source's place, and so with time. Drifts and moves would fit
    # those, so they are kept only if they outgrow the noise: by their RMS over the table, and by half their size.
    effects = {"drifts": span / math.sqrt(12), "moves": table.crossing / table.radius / 2}
    chosen: dict[str, Prior] = {}
    moves = fit.arrivals.moves
    for _ in range(ROUNDS):
        if chosen.keys() == (chosen := _choose(fit, moves, candidates)).keys():
            if not (slight := [name for name in chosen if chosen[name].std * effects.get(name, math.inf) < fit.noise]):
                break
            for name in slight:
                del chosen[name], candidates[name]
        if needed is not None and needed not in chosen and fit.priors:
            return None
        held = torch.ones_like(fit.state.shared, dtype=torch.bool)
        for prior in chosen.values():
            held[prior.of.columns] = False
        hold = Prior(of=Linear.pick(held.nonzero()), std=FINEST * fit.noise / max(span, table.crossing, 1))
        fit.priors, fit.state = chosen | {"held": hold}, fit.state._replace(shared=fit.state.shared * ~held)
        fit.arrivals = replace(fit.arrivals, moves=moves if "moves" in chosen else None)  # held ones only cost time
        fit.run(STEPS)
    if not chosen or fit.spare() < 2 * fit.determined:  # too few spots to tell a sensor's fault from a path's
        return None

    normal, shared = fit.normal(), fit.state.shared
    covariance = normal.covariance()
    offsets, drifts = shared[clocks.offsets], shared[clocks.drifts]
    spreads = [float(fit.priors["offsets"].std)] if "offsets" in chosen else []
    if moves is not None and "moves" in chosen:
        sensor, late = table.ids[table.heard], -(fit.arrivals.travel(fit.state)[1] * shared[moves]).sum(1)
        counts = sensor.bincount(minlength=table.sensors).clamp(min=1)
        offsets = offsets + sensor.bincount(late, table.sensors) / counts
        spreads.append(float(fit.priors["moves"].std) * table.crossing / table.radius)
    return SteadyErrors(
        offsets - offsets.median() if spreads else None,
        drifts - drifts.median() if "drifts" in chosen else None,
        clocks.middle,
        1 / float(1 + shared[0]) if "speed" in chosen else None,
        float(covariance[0, 0].sqrt()),
        0.0 if chosen.keys() == {"speed"} else _offset_error(normal, covariance, clocks, table.deployment.unknowns),
        math.hypot(*spreads),
        fit.determined,
    )


def _adjustment(
    table: Table, positions: Tensor, noise: Tensor, weights: Tensor, movable: bool
) -> tuple[Adjustment, ClockParameters]:
    """The fit, with nothing shared yet. The first shared parameter is the change in slowness."""
    start, end, sensors = float(table.times.min()), float(table.times.max()), table.sensors
    drift = end - start > SHORTEST_SPAN * table.crossing and 2 * sensors <= MOST_PARAMETERS
    clocks = ClockParameters(1, sensors if sensors <= MOST_PARAMETERS else 0, start, end, 1 + drift)
    event = table.heard.nonzero()[:, 0]
    clock = clocks.at(table.ids[table.heard], table.times[event]) if clocks.sensors else None
    size, dims, moves = 1 + clocks.sensors * clocks.knots, table.deployment.dims, None
    if movable and size + sensors * dims <= MOST_PARAMETERS // 2:
        size, moves = size + sensors * dims, size + table.ids[table.heard].unsqueeze(1) * dims + torch.arange(dims)
    arrivals = table.term(clock=clock, speed=0, moves=moves, weight=weights[event])

    state = State(torch.nn.functional.pad(positions, (1, 0)), positions.new_zeros(size))
    free = torch.ones_like(state.events, dtype=torch.bool)
    free[:, table.deployment.unknowns :] = False
    reach = (positions - table.centres).norm(dim=1, keepdim=True).nan_to_num().clamp(min=table.radius)
    sources, relative = source_prior(positions, reach, weights), (noise / noise.median())[event]
    fit = Adjustment(arrivals, sources, {}, LeastSquares(free), state, FINEST * table.crossing, relative)
    fit.state = fit.timed(state)
    fit.measure_noise()
    return fit, clocks


def _choose(fit: Adjustment, moves: Tensor | None, candidates: dict[str, _Candidate]) -> dict[str, Prior]:
    """The kinds of error whose evidence, in the linearised problem, is decisive beside that of the stronger ones.

    Each is drawn from a normal distribution, of the width that makes the arrivals likeliest. A speed is one number and
    offsets are many, so of two that explain the same, the speed has more evidence.
    """
    normal = fit.solver.normal([replace(fit.arrivals, moves=moves), fit.sources], fit.state)
    information, waiting, chosen = normal.information, dict(candidates), dict[str, Prior]()
    pull = normal.pull + information @ fit.state.shared

    def best(candidate: _Candidate) -> tuple[float, float]:
        widths, columns = candidate.widest * torch.logspace(-6, 0, 49, dtype=torch.float64), candidate.columns
        odds, index = evidence(information[columns][:, columns], pull[columns], widths).max(0)
        return float(odds), float(widths[index])

    while waiting:
        (odds, width), name = max((best(candidate), name) for name, candidate in waiting.items())
        columns = waiting.pop(name).columns
        if not odds > (LIKELY if chosen and name == "speed" and width > GROSS_SPEED_ERROR else DECISIVE):
            continue
        guess = width if len(columns) > 1 else None
        chosen[name] = Prior(of=Linear.pick(columns), std=width, guess=guess, knee=WIDE_CAUCHY)
        posterior = information[columns][:, columns] + torch.eye(len(columns), dtype=torch.float64) / width**2
        gain = torch.linalg.solve(posterior, information[columns]).T
        information, pull = information - gain @ information[columns], pull - gain @ pull[columns]
    return chosen


def _offset_error(normal: Normal, covariance: Tensor, clocks: ClockParameters, unknowns: int) -> float:
    """From tr(covariance · absorbed), the part of the clocks' errors that the events take up. An error that all clocks
    share is left out, since it only moves the emission times."""
    moved = 0.0
    for columns in (clocks.offsets, clocks.drifts):
        own, absorbed = covariance[columns][:, columns], normal.absorbed[columns][:, columns]
        share = absorbed.diagonal() / absorbed.trace()
        moved += float(((own - own @ share - (own @ share).unsqueeze(1) + share @ own @ share) * absorbed).sum())
    unit = float(normal.absorbed.diagonal()[clocks.offsets].sum()) * (unknowns - 1) / unknowns
    return math.sqrt(max(moved, 0) / unit)
