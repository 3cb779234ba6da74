"""A first guess of free clocks, good to about the time that a signal takes to cross the network.

It ignores geometry: an event reaches all sensors at about one time, so what differs between its readings is the clocks.
"""

from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from tdoanet.model.nodes import UNTIED_CROSSINGS
from tdoanet.solvers import EventTable
from tdoanet.solvers.joint.adjustment import group_medians
from tdoanet.solvers.joint.clocks import DRIFT
from tdoanet.solvers.joint.terms import NodeRows

POLISHES = 3  # passes in which each clock is fitted again to the median of all
BASELINE = 8  # a slope is taken over this share (1 / 8) of the points, so that one jump spoils few of the slopes


class Lines(NamedTuple):
    """offset(t) = offset + drift · t, for each sensor. Both are NaN for one that no event ties to the others."""

    offset: np.ndarray
    drift: np.ndarray

    def __call__(self, sensor: np.ndarray, time: np.ndarray) -> np.ndarray:
        return self.offset[sensor] + self.drift[sensor] * time


def ties(table: EventTable) -> Tensor:
    """Which arrivals compare one clock's time with another's: a node's first, if the event ties it to any other."""
    if (nodes := NodeRows.of(table)) is None:
        return table.heard[table.heard]
    event = table.heard.nonzero()[:, 0]
    is_tied = nodes.is_mean & (table.each(table.deployment.node_std) < UNTIED_CROSSINGS * table.crossing)
    return is_tied & (event.bincount(is_tied.double())[event] > 1)


def coarse_clocks(event: np.ndarray, sensor: np.ndarray, late: np.ndarray, times: np.ndarray, sensors: int) -> Lines:
    """From ``(arrivals,)`` readings, each ``late`` seconds after the origin ``times[event]`` of its event.

    Sensors are tied one by one, each to the events of those before it. The result is relative to the median clock.
    """
    lines = Lines(*np.full((2, sensors), np.nan))
    if not len(event):
        return lines
    shift = np.full(len(times), np.nan)  # from an event's origin to its true time
    rows = [np.flatnonzero(sensor == number) for number in range(sensors)]

    def fit(number: int) -> None:
        own = rows[number][np.isfinite(shift[event[rows[number]]])]
        time = (times + shift)[event[own]]
        lines.offset[number], lines.drift[number] = robust_line(time, late[own] - shift[event[own]])

    def shifts(own: np.ndarray) -> np.ndarray:
        ahead = lines(sensor[own], times[event[own]] + late[own])
        return late[own] - ahead / (1 + lines.drift[sensor[own]])

    first = rows[int(np.bincount(sensor).argmax())]
    shift[event[first]] = late[first]
    while (shared := np.bincount(sensor, np.isfinite(shift[event]), sensors) * np.isnan(lines.offset)).any():
        fit(number := int(shared.argmax()))
        new = rows[number][np.isnan(shift[event[rows[number]]])]
        shift[event[new]] = shifts(new)

    tied = np.flatnonzero(np.isfinite(lines.offset)).tolist()
    used = np.flatnonzero(np.isin(sensor, tied))
    for _ in range(POLISHES):
        lines.offset[:] -= np.median(lines.offset[tied])
        lines.drift[:] -= np.median(lines.drift[tied])
        shift = group_medians(torch.from_numpy(shifts(used)), torch.from_numpy(event[used]), len(times)).numpy()
        for number in tied:
            fit(number)
    return lines


def robust_line(time: np.ndarray, values: np.ndarray) -> tuple[float, float]:
    """A clock's offset at time 0 and its drift. A drift that the scatter leaves in doubt is drawn toward 0."""
    order, lag = np.argsort(time), max(len(time) // BASELINE, 1)
    span, rise = (column[order][lag:] - column[order][:-lag] for column in (time, values))
    slopes, drift = rise[span > 0] / span[span > 0], 0.0
    if len(slopes) > 2:
        variance = 4 * np.median(np.abs(slopes - np.median(slopes))) ** 2 / len(slopes)
        drift = float(np.median(slopes) * DRIFT**2 / (DRIFT**2 + variance))
    elif len(slopes) and np.abs(slopes).max() < 2 * DRIFT:
        drift = float(slopes.mean())
    return float(np.quantile(values - drift * time, 0.5, method="higher")), drift
