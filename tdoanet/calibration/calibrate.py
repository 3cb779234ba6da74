"""`calibrate`: check, choose the events, start the clocks and the layout, fit, and report."""

import math
from dataclasses import replace
from typing import Any, Unpack

import numpy as np
import torch
from torch import Tensor

from tdoanet.calibration.coarse import Lines, coarse_clocks, ties
from tdoanet.calibration.fit import FREE_CROSSINGS, Beliefs
from tdoanet.calibration.jumps import Narrow
from tdoanet.calibration.layout import find_layout
from tdoanet.calibration.mistakes import best_fit, contradictions
from tdoanet.calibration.report import Calibration, report
from tdoanet.inputs import Array, as_real, as_tensor
from tdoanet.model import Deployment, Knowledge
from tdoanet.model.medium import RADIO, SPEED_GUESS
from tdoanet.model.nodes import FREE_CLOCK, numbered
from tdoanet.solvers import solve
from tdoanet.solvers.events import EventTable

MOST_SENSORS = 300  # the time of a step grows with the cube of their number
MOST_EVENTS, MOST_ARRIVALS = 4000, 50_000  # by then the calibration's errors are far below one arrival's noise
FEWEST_EVENTS = 5  # unless some are known
HOPELESS = 0.3  # crossings of the radius: unrelated times leave about this much noise after a fit


@torch.no_grad()
def calibrate(
    sensors: Array | Deployment | EventTable,
    *,
    arrivals: Array | None = None,
    delays: Any = None,
    pairs: Array | None = None,
    ids: Array | None = None,
    times: Array | None = None,
    std: Array | None = None,
    sources: Array | None = None,
    on_sensor: Array | None = None,
    reference: int | None = None,
    narrow: Narrow | None = None,
    **known: Unpack[Knowledge],
) -> Calibration:
    """Find the clocks, the sensors' positions and the speed from many events. It runs on the CPU.

    Args:
        sensors: ``(sensors, 2 or 3)`` metres, or a `Deployment`. If all are NaN, the positions are found from nothing.
            An `EventTable` also holds the next six arguments.
        arrivals: ``(events, sensors)`` seconds, each on its sensor's own clock; NaN where it heard nothing.
        delays, pairs: instead of arrivals, as for `solve`.
        ids: ``(events, columns)``, the sensor of each column of ``arrivals``, where that differs between events.
        times: ``(events,)`` seconds that each event's arrivals count from. For delays, when each event happened.
        std: ``(events, columns)`` seconds, the part of each arrival's noise that is known. The rest is estimated.
        sources: ``(events, dims)`` metres, where a source's position is known, and NaN elsewhere.
        on_sensor: ``(events,)``, the sensor that each source sits on, or -1.
        reference: the sensor whose clock is taken to be right. By default it is the clocks' median.
        narrow: a function that dates a clock's jump more closely than the arrivals do, as recordings can.
        known: the ``speed``, which is only a first guess unless ``speed_std=0``, and anything else of a `Deployment`.
            Without ``clock_std`` the clocks are free, and with 0 they are one. Without ``position_std`` the survey's
            error is estimated too, and without ``heading_std`` the nodes' headings are free. Any ``clocks`` are
            ignored, and found anew. A speed that the ``weather`` logs is held.

    >>> sensors, sources = torch.rand(8, 2).double() * 100, torch.rand(200, 1, 2).double() * 100
    >>> arrivals = 10 * torch.arange(200.0).unsqueeze(1) + (sources - sensors).norm(dim=-1) / 343
    >>> arrivals[:, 3] += 60 + 20e-6 * arrivals[:, 3]
    >>> found = calibrate(sensors, speed=340, arrivals=arrivals, reference=0)
    >>> round(float(found.deployment.speed), 1), round(found.clocks.offset(3, 1000).item(), 4)
    (343.0, 60.02)
    """
    measured = {"arrivals": arrivals, "delays": delays, "pairs": pairs, "std": std, "ids": ids, "times": times}
    shared = None
    if isinstance(sensors, EventTable):
        if sensors.network is None:
            raise ValueError("Calibration needs times at sensors that are the same in every event: see EventTable.of.")
        measured = sensors.arguments(**measured) | {"ids": sensors.ids, "times": sensors.times}
        shared, sensors = sensors.deployment.node_std, sensors.network
    given = replace(Deployment.of(sensors, **known), clocks=None)
    table, beliefs = _checked(given.on_cpu(), sources, on_sensor, **measured)
    table = table if shared is None else replace(table, deployment=replace(table.deployment, node_std=shared))
    if reference is not None and not 0 <= reference < given.count:
        raise ValueError(f"reference must be a sensor's number, from 0 to {given.count - 1}, got {reference!r}.")
    surveyed = bool(given.sensors.isfinite().any())
    table, beliefs, alone = _usable(table, beliefs)
    table, epoch = _from_middles(table)

    clocks = int(beliefs.clock.max()) + 1
    coarse, stated = Lines(*np.zeros((2, clocks))), beliefs.clock_std
    if stated is None or (stated.any() and (not surveyed or stated.max() > FREE_CROSSINGS * table.crossing)):
        readings = table.heard.nonzero()[:, 0], beliefs.clock[table.ids[table.heard]], table.values[table.heard]
        event, clock, late = (values[ties(table)].numpy() for values in readings)
        coarse = coarse_clocks(event, clock, late, table.times.numpy(), clocks)
        table = _without_untied(table, beliefs, torch.from_numpy(coarse.offset).isfinite()[beliefs.clock])
        rows = (table.heard.sum(1) > 1).nonzero()[:, 0]
        table, beliefs = table[rows], beliefs[rows]
    _require_enough(table, beliefs, surveyed)
    if not surveyed and not alone:
        # The events fix only the ratio of the array's size to the speed, so the speed is held.
        beliefs = replace(beliefs, speed_std=0.0)
        survey = find_layout(table, beliefs, coarse)
        beliefs = replace(beliefs, survey=survey, position_std=survey.norm(dim=1) + survey.std(), source_std=0.0)

    network, swaps = best_fit(table, beliefs, coarse, epoch)
    noise = max(network.fit.noise, network.fit.node_noise * table.radius / table.span)
    if not alone and noise > HOPELESS * network.table.crossing:
        raise ValueError(
            f"No clocks and positions explain these arrivals: {noise:.2g} s of each is left over. Check "
            "that the rows of an event are one signal, the speed, and the unit of the positions."
        )
    found = report(network, given.on_cpu(), reference, narrow)
    if not surveyed:
        return _without_layout(found) if alone else found
    if alone:
        found = replace(found, undetermined={"spot": list(range(given.count))})
    found = replace(found, findings=(*swaps, *contradictions(found, network, float(table.deployment.speed.mean()))))
    residuals = solve(table.deployment, arrivals=table.values).residuals
    errors = found.deployment.position_std if not alone or given.position_std is None else given.position_std.cpu()
    return replace(found, before=residuals[table.heard], deployment=replace(found.deployment, position_std=errors))


def _checked(
    given: Deployment,
    sources: Array | None,
    on_sensor: Array | None,
    **measured: Any,
) -> tuple[EventTable, Beliefs]:
    count, dims = given.count, given.dims
    if given.sensors.ndim != 2 or not 2 <= count <= MOST_SENSORS:
        raise ValueError(
            f"Calibration takes one position for each of 2 to {MOST_SENSORS} sensors, got the shape "
            f"{tuple(given.sensors.shape)}. Calibrate a larger network part by part."
        )
    survey = given.sensors
    if survey.isnan().all():  # a ring serves until the layout is found: from its centre, a sound reaches all at once
        angles = 2 * math.pi / count * torch.arange(count, dtype=torch.float64)
        survey = torch.stack([angles.cos(), angles.sin(), 0 * angles], 1)[:, :dims]
    elif not survey.isfinite().all():
        raise ValueError("Give every sensor a position, however rough, or give none: all NaN.")
    plain = replace(given, sensors=survey, position_std=None, clock_std=None)
    table = EventTable.of(plain, **measured)

    places = torch.full((len(table), dims), math.nan) if sources is None else as_real(sources, "sources").cpu()
    sitting = torch.full((len(table),), -1) if on_sensor is None else as_tensor(on_sensor, "on_sensor").cpu()
    if places.shape != (len(table), dims):
        raise ValueError(
            f"sources must have shape {(len(table), dims)}, with NaN where unknown, got {tuple(places.shape)}."
        )
    if sitting.shape != (len(table),) or sitting.is_floating_point() or (sitting >= count).any():
        raise ValueError(
            f"on_sensor must hold a sensor's number or -1 for each of {len(table)} events, got {on_sensor!r:.80}."
        )
    position_std, clock_std = (None if x is None else x.expand(count) for x in (given.position_std, given.clock_std))
    turns = torch.tensor(math.inf).double() if given.heading_std is None else given.heading_std
    groups = (
        numbered(given.nodes, count),
        numbered(given.clock_ids, count),
        turns.deg2rad().clamp(max=math.pi).expand(count),
    )
    speed = float(given.speed.mean())
    # The speed of radio is known, and is held unless its error is stated.
    speed_std = SPEED_GUESS * (speed < RADIO) if given.speed_std is None else float(given.speed_std.mean()) / speed
    speed_std *= given.weather is None or given.weather.speed is None
    return table, Beliefs(survey, position_std, clock_std, speed_std, places.double(), sitting.long(), *groups)


def _without_untied(table: EventTable, beliefs: Beliefs, tied: Tensor) -> EventTable:
    """A sensor whose clock no event ties to the others tells nothing, but a node of them still has its bearings."""
    in_node = beliefs.body.bincount()[beliefs.body] > 1
    table = replace(table, values=table.values.where((tied | in_node)[table.ids], math.nan))
    if table.deployment.nodes is None:
        return table
    shared = torch.zeros_like(table.values) + (0 if table.deployment.node_std is None else table.deployment.node_std)
    shared = shared.where(tied[table.ids], FREE_CLOCK + table.crossing)
    return replace(table, deployment=replace(table.deployment, node_std=shared))


def _usable(table: EventTable, beliefs: Beliefs) -> tuple[EventTable, Beliefs, bool]:
    """A sample of the events that have an arrival to spare, and whether the sensors are too few for any to have one.

    In that case all sounds are taken to come from one unknown spot, which still shows how the clocks drift and jump.
    """
    counts, unknowns = table.heard.sum(1), table.deployment.unknowns
    if alone := table.sensors <= unknowns and not beliefs.known.any():
        survey, held = beliefs.survey, beliefs.survey.new_zeros(table.sensors)
        spot = survey.mean(0).expand_as(beliefs.sources)
        beliefs = replace(beliefs, position_std=held, speed_std=0.0, sources=spot, source_std=table.radius)
    rows = (counts > torch.where(beliefs.known, 1, unknowns)).nonzero()[:, 0]
    if not len(rows):
        raise ValueError(
            f"No event was heard by more than {unknowns} sensors, so none has an arrival to spare. Add sources at "
            "known places with --known, or state --height or --dims 2 if the sources' height is known."
        )
    rows = rows[table[rows].sample(MOST_EVENTS, MOST_ARRIVALS, beliefs.known[rows])]
    return table[rows].as_arrivals(), beliefs[rows], alone


def _from_middles(table: EventTable) -> tuple[EventTable, float]:
    """With each event's arrivals counted from their median, and the events from the time returned."""
    middles = table.values.nanmedian(1).values
    epoch = math.floor(float((table.times + middles).min()))
    return replace(table, values=table.values - middles.unsqueeze(1), times=table.times - epoch + middles), epoch


def _require_enough(table: EventTable, beliefs: Beliefs, surveyed: bool) -> None:
    known, sensors = beliefs.known & surveyed, len(table.ids[table.heard].unique())
    spare = int((table.heard.sum(1) - torch.where(known, 1, table.deployment.unknowns)).sum())
    clocks = len(beliefs.clock[table.ids[table.heard]].unique())
    unknown = (clocks - 1) * (beliefs.clock_std is None) + sensors * beliefs.survey.shape[1] * (not surveyed)
    if (known.any() and spare >= unknown) or (beliefs.source_std is not None and len(table) > 1):
        return
    if len(table) < FEWEST_EVENTS or spare < 2 * unknown:
        wanted = max(FEWEST_EVENTS, math.ceil(2 * unknown * len(table) / max(spare, 1)))
        raise ValueError(
            f"{len(table)} usable event(s) are too few to calibrate {sensors} sensors: it takes about {wanted} like "
            "them, from different places. Add events, or state more: --known, --sensors or --clock-std."
        )


def _without_layout(found: Calibration) -> Calibration:
    """Too few sensors to find their positions: they get zeros, with an infinite error."""
    sensors: Tensor = torch.zeros_like(found.deployment.sensors)
    deployment = replace(found.deployment, sensors=sensors, position_std=sensors[:, 0] + math.inf)
    return replace(found, deployment=deployment, undetermined={"layout": list(range(len(sensors)))})
