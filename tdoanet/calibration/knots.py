"""From the clocks' fitted parameters to the knots of a `Clocks`, against the reference clock or else the median one."""

import math
from dataclasses import replace

import numpy as np
import torch
from torch import Tensor

from tdoanet.calibration.fit import CalibrationFit
from tdoanet.calibration.jumps import Jump, Narrow
from tdoanet.model import Clocks
from tdoanet.model.nodes import firsts


def fitted_clocks(
    network: CalibrationFit, covariance: Tensor, untied: Tensor, reference: int | None, narrow: Narrow | None = None
) -> tuple[Clocks, list[Jump]]:
    """Of the sensors, where ``untied`` is ``(clocks,)``. A jump is that of its clock's first sensor.

    A jump has two knots at one time. If that time is in doubt, the std rises there to the jump's size.
    """
    stated, clock, first = (
        network.beliefs.clock_std,
        network.beliefs.clock.tolist(),
        firsts(network.beliefs.clock).tolist(),
    )
    if stated is not None and not stated.any():
        return Clocks.of(sensor=np.arange(len(clock)), offset=0.0, std=np.where(untied[clock].numpy(), np.inf, 0)), []
    jumps = [jump for jump in _jumps(network) if not untied[jump.sensor]]

    def placed(reference: int | None) -> tuple[Clocks, list[Jump], list[float]]:
        clocks, shifts = _knots(network, covariance, untied, jumps, reference)
        own = [
            jump.shifted(shift)._replace(sensor=first[jump.sensor]) for jump, shift in zip(jumps, shifts, strict=True)
        ]
        return clocks.take(clock), own, shifts

    if narrow is not None and jumps:
        clocks, rough, shifts = placed(None)
        narrowed = (narrow(clocks, jump).shifted(-shift) for jump, shift in zip(rough, shifts, strict=True))
        jumps = [jump._replace(sensor=clock[jump.sensor]) for jump in narrowed]
    return placed(None if reference is None else clock[reference])[:2]


def _jumps(network: CalibrationFit) -> list[Jump]:
    """Each lies between two arrivals. A recorder that dropped samples did so in time to resume before the second."""
    parameters, jumps = network.fit.clocks, []
    for sensor, times in sorted(parameters.jumps.items()):
        sizes = network.fit.state.shared[parameters.offsets[parameters.owners == sensor]].diff().tolist()
        heard = network.when[network.ties & (network.clock == sensor)].sort().values
        for after, size in zip(torch.searchsorted(heard, times).clamp(1, len(heard) - 1), sizes, strict=True):
            earliest, latest = heard[after - 1 : after + 1].tolist()
            jumps.append(Jump(sensor, earliest, latest + size if earliest - latest < size < 0 else latest, size))
    return jumps


def _knots(
    network: CalibrationFit, covariance: Tensor, untied: Tensor, jumps: list[Jump], reference: int | None
) -> tuple[Clocks, list[float]]:
    """The clocks, and what must be added to each jump's times to put them on the reference clock."""
    shared, middles = network.fit.state.shared, [(jump.earliest + jump.latest) / 2 for jump in jumps]
    moved = {
        sensor: shared.new_tensor(
            [middle for jump, middle in zip(jumps, middles, strict=True) if jump.sensor == sensor]
        )
        for sensor in {jump.sensor for jump in jumps}
    }
    parameters = replace(network.fit.clocks, jumps=network.fit.clocks.jumps | moved)
    times = np.linspace(parameters.start, parameters.end, parameters.knots).tolist()
    owners = [-1] * len(times)
    for jump, middle in zip(jumps, middles, strict=True):
        ends = [jump.earliest, jump.latest] if jump.earliest < jump.latest else []
        times += [middle, math.nextafter(middle, math.inf), *ends]
        owners += [jump.sensor] * (2 + len(ends))
    order = np.argsort(times, kind="stable")
    time, owner, tied = shared.new_tensor(times)[order], np.array(owners)[order], (~untied).nonzero()[:, 0]

    if not len(tied):
        return Clocks.of(sensor=np.arange(len(untied)), offset=0.0, std=math.inf), []

    def matrix(sensor: int) -> Tensor:
        return parameters.at(torch.full(time.shape, sensor), time).dense(len(shared))

    if reference is None:
        # An error that all clocks share moves no source. Those that heard most say best what that error is.
        weights = network.clock.bincount(minlength=len(untied))[tied].double()
        common = sum(
            matrix(sensor) * share for sensor, share in zip(tied.tolist(), weights / weights.sum(), strict=True)
        )
        first = parameters.at(tied, time.new_full(tied.shape, parameters.start))(shared).quantile(0.5)
        drift = shared[parameters.drifts[tied]].quantile(0.5) if parameters.knots > 1 else 0.0
        base = (first + drift * (time - parameters.start)).numpy()
    else:
        common = matrix(reference)
        base = (common @ shared).numpy()

    rows = []
    for sensor in range(len(untied)):
        if untied[sensor] or sensor == reference:
            rows.append([[sensor], [0], [0], [math.inf if untied[sensor] else 0]])
            continue
        kept = np.isin(owner, [-1, sensor, sensor if reference is None else reference])
        own, at = matrix(sensor)[torch.from_numpy(kept)], time.numpy()[kept]
        apart = own - common[kept]  # type: ignore[index]
        std = ((apart @ covariance) * apart).sum(1).clamp(min=0).sqrt().numpy()
        for jump, middle in zip(jumps, middles, strict=True):
            if jump.sensor in (sensor, reference) and jump.earliest < jump.latest:
                std += np.interp(at, [jump.earliest, middle, jump.latest], [0, abs(jump.size), 0])
        true = np.maximum.accumulate(at + base[kept]) + network.epoch
        rows.append([np.full(len(at), sensor), true, (own @ shared).numpy() - base[kept], std])
    sensors, true, offset, std = np.concatenate(rows, 1)  # type: ignore[arg-type]
    shifts = [network.epoch + float(base[np.searchsorted(time.numpy(), jump.earliest)]) for jump in jumps]
    return Clocks.of(sensor=sensors, time=true, offset=offset, std=std, count=len(untied)), shifts
