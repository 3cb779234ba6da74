"""Steps in a sensor's residuals against time: dropped samples, or a clock that was set."""

from typing import NamedTuple

import numpy as np
from numpy.lib.stride_tricks import sliding_window_view

CLEAR = 7.0  # times the scatter over the root of the arrivals on each side: about four standard errors of the step
NARROWEST, WIDEST = 3, 15  # arrivals on each side that must agree on a step
WINDOWS = 12  # within those limits, a side holds this share (1 / 12) of the sensor's arrivals
UNDONE = 0.25  # of a step: if the next one leaves less than this, the two are a passing echo and not the clock


class Step(NamedTuple):
    sensor: int
    time: float  # midway between the arrivals on either side
    size: float
    first: float  # the span of the arrivals that show it
    last: float


def find_steps(
    sensor: np.ndarray, time: np.ndarray, residuals: np.ndarray, spot: np.ndarray, least: float
) -> list[Step]:
    """From ``(arrivals,)`` arrays. ``spot`` labels the sources' places, and ``least`` is a floor under the noise.

    The events take up part of one sensor's step and pass it to the others, so of steps at one time only the largest is
    returned. Between two sensors it is a tie, which goes to the one that fell behind: recorders drop samples.
    """
    steps = []
    for number in np.unique(sensor):
        own = np.flatnonzero(sensor == number)
        own = own[np.argsort(time[own])]
        series, width = (time[own], residuals[own], spot[own]), int(np.clip(len(own) // WINDOWS, NARROWEST, WIDEST))
        steps += _steps(int(number), *series, width, CLEAR / np.sqrt(width), least)
        # Near the ends too few arrivals lie on one side of a step, so it must be far clearer.
        for end in (slice(width + 2), slice(-width - 2, None)) if width > 2 * NARROWEST else ():
            steps += _steps(
                int(number), time[own[end]], residuals[own[end]], spot[own[end]], NARROWEST + 1, 2 * CLEAR, least
            )
    chosen: list[Step] = []
    for step in sorted(steps, key=lambda step: 0.1 * step.size - abs(step.size)):
        if not any(other.first <= step.time <= other.last for other in chosen):
            chosen.append(step)
    return chosen


def _steps(
    sensor: int, time: np.ndarray, residuals: np.ndarray, spot: np.ndarray, width: int, clear: float, least: float
) -> list[Step]:
    if len(time) < 2 * width + 1:
        return []
    # The residuals also change when the source moves to another spot, often by more than their noise.
    changes, moved = np.abs(np.diff(residuals)), spot[1:] != spot[:-1]
    noise = max(np.median(changes), np.median(changes[moved]) if moved.any() else 0, least)
    windows = sliding_window_view(residuals, width)
    levels = np.median(windows, 1)
    scatter = np.quantile(np.abs(windows - levels[:, None]), 0.7, 1)
    sizes = levels[width:] - levels[:-width]
    clarity = np.abs(sizes) / np.maximum(np.maximum(scatter[width:], scatter[:-width]), noise)

    steps = []
    while clarity.max() > clear:
        start = int(clarity.argmax())
        near = residuals[start : start + 2 * width]
        misfit = (np.abs(near - levels[start]) - np.abs(near - levels[start + width])).cumsum()[:-1]
        last = start + int(misfit.argmin())
        middle = float(time[last] + time[last + 1]) / 2
        steps.append(Step(sensor, middle, float(sizes[start]), time[start], time[start + 2 * width - 1]))
        clarity[max(last + 1 - 2 * width, 0) : last + 2] = 0
    lasting: list[Step] = []
    for step in sorted(steps):
        if lasting and abs(lasting[-1].size + step.size) < UNDONE * abs(step.size):
            lasting.pop()
        else:
            lasting.append(step)
    return lasting
