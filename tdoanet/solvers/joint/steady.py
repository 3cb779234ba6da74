"""Pooling's preset of the `Adjustment`: offsets, drifts, moves and the speed, each shrunk by its evidence.

The sensors stay where they are. A move is fitted so that it cannot pass for something else, and is then handed on as
the offset that it makes on average.
"""

import math
from dataclasses import replace
from typing import NamedTuple

import torch
from torch import Tensor

from tdoanet.solvers.events import EventTable
from tdoanet.solvers.joint.adjustment import FINEST, Adjustment, source_prior
from tdoanet.solvers.joint.clocks import ClockParameters
from tdoanet.solvers.joint.least_squares import Normal
from tdoanet.solvers.joint.terms import WIDE_CAUCHY, Linear, Prior

MOST_PARAMETERS = 2000  # Past this, first the moves, then the drifts, and then all effects are left at 0.
# The speed may be off by this share, and a sensor by this share of the radius. More shows some other fault.
LARGEST_ERROR = 0.1
STEPS, ROUNDS = 30, 4  # of least squares after each weighing of the evidence, and of those weighings


class SteadyErrors(NamedTuple):
    """Each is None where the events show nothing of it."""

    offsets: Tensor | None  # (sensors,) seconds, at the epoch
    drifts: Tensor | None  # (sensors,) seconds a second
    epoch: float
    speed_factor: float | None
    speed_error: float  # as a share of the speed
    offset_error: float  # seconds: independent errors of this size move the sources as far as those of the fit do
    offset_spread: float  # seconds, of the typical offset
    determined: float  # how many numbers were fitted


def steady_errors(
    table: EventTable, positions: Tensor, noise: Tensor, weights: Tensor, movable: bool = True
) -> SteadyErrors | None:
    """From arrivals, and for each event a first position, a noise and a weight. None if they show no such error."""
    sensors, dims, event = table.sensors, table.deployment.dims, table.heard.nonzero()[:, 0]
    if sensors > MOST_PARAMETERS:
        return None
    reach = (positions - table.centres).norm(dim=1, keepdim=True).nan_to_num().clamp(min=table.radius)
    fit = Adjustment.of(
        table,
        positions,
        (torch.arange(dims) < table.deployment.unknowns - 1).expand_as(positions),
        source_prior(positions, reach, weights),
        table.times[event],
        (sensors, dims * (movable and 2 * sensors * (dims + 2) <= MOST_PARAMETERS)),
        drifting=2 * sensors <= MOST_PARAMETERS,
    )
    fit.arrivals, fit.relative = replace(fit.arrivals, weight=weights[event]), (noise / noise.median())[event]
    fit.state = fit.timed(fit.state)
    fit.measure_noise()
    if not (fitted := _fit_effects(fit)):
        return None

    normal, shared, clocks = fit.normal(), fit.state.shared, fit.clocks
    covariance = normal.covariance()
    offsets, drifts = shared[clocks.offsets], shared[clocks.drifts]
    spreads = [float(fit.priors["offsets"].std)] if "offsets" in fitted else []
    if "moves" in fitted:
        sensor = table.ids[table.heard]
        late = -(fit.arrivals.travel(fit.state)[1] * shared[fit.moves[sensor]]).sum(1)
        offsets = offsets + sensor.bincount(late, sensors) / sensor.bincount(minlength=sensors).clamp(min=1)
        spreads.append(float(fit.priors["moves"].std) * table.crossing / table.radius)
    return SteadyErrors(
        offsets - offsets.median() if spreads else None,
        drifts - drifts.median() if "drifts" in fitted else None,
        clocks.middle,
        1 / float(1 + shared[0]) if "speed" in fitted else None,
        float(covariance[0, 0].sqrt()),
        0.0 if fitted == {"speed"} else _offset_error(normal, covariance, clocks, table.deployment.unknowns),
        math.hypot(*spreads),
        fit.determined,
    )


def _fit_effects(fit: Adjustment) -> set[str]:
    """Weigh the evidence and fit, in turn, until the same effects show. Returns their names."""
    table, clocks, moves, stated = fit.table, fit.clocks, fit.arrivals.moves, fit.table.deployment.speed_std
    span = max(clocks.end - clocks.start, table.crossing)
    effects = {
        "speed": (torch.tensor([0]), LARGEST_ERROR * (stated is None or bool(stated.any()))),
        "offsets": (clocks.offsets, table.crossing),
        "drifts": (clocks.drifts, table.crossing / span),
        "moves": (fit.moves.flatten(), LARGEST_ERROR * table.radius),
    }
    effects = {name: (columns, widest) for name, (columns, widest) in effects.items() if len(columns) and widest}
    # Real paths have small errors that change with the source's place, and so with time. Drifts and moves would fit
    # those, so they are kept only if they outgrow the noise: by their RMS over the table, and by half their size.
    seconds = {"drifts": span / math.sqrt(12), "moves": table.crossing / table.radius / 2}
    fitted: set[str] = set()
    for turn in range(ROUNDS):
        fit.arrivals = replace(fit.arrivals, moves=moves if "moves" in effects else None)
        widths = fit.widths_by_evidence(effects)
        slight = [name for name in widths if turn and widths[name] * seconds.get(name, math.inf) < fit.noise]
        if slight:
            effects = {name: effect for name, effect in effects.items() if name not in slight}
            widths = fit.widths_by_evidence(effects)
        if widths.keys() == fitted:
            break
        fitted, held = set(widths), torch.ones_like(fit.state.shared, dtype=torch.bool)
        fit.priors = {}
        for name, width in widths.items():
            columns = effects[name][0]
            guess, held[columns] = width if len(columns) > 1 else None, False
            fit.priors[name] = Prior(of=Linear.pick(columns), std=width, guess=guess, knee=WIDE_CAUCHY)
        fit.priors["held"] = Prior(of=Linear.pick(held.nonzero()), std=FINEST * fit.noise / max(span, 1))
        fit.state = fit.state._replace(shared=fit.state.shared * ~held)
        fit.arrivals = replace(fit.arrivals, moves=moves if "moves" in fitted else None)  # held ones only cost time
        fit.run(STEPS)
    return fitted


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
