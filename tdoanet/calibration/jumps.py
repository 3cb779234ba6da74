"""A clock's jumps, from dropped samples or from being set: found in its residuals, and dated from the recordings."""

from collections.abc import Callable
from typing import NamedTuple

import numpy as np
import torch
from numpy.lib.stride_tricks import sliding_window_view

from tdoanet.estimators import estimate_delays
from tdoanet.localize.conditioning import Audio
from tdoanet.model import Clocks

STEP_CLARITY = 7.0  # A step exceeds so many times the scatter over √(arrivals a side): four standard errors.
LEAST_SIDE, MOST_SIDE = 3, 15  # arrivals on each side that must agree on a step
WINDOWS = 12  # within those limits, a side holds this share (1 / 12) of the sensor's arrivals
UNDONE = 0.25  # of a step: if the next one leaves less than this, the two are a passing echo and not the clock
MOST_SAMPLES = 2**20  # A jump is looked for in no more samples.
UPSAMPLING = 8  # after which straight lines between samples are within 2% of a sound at the highest frequency
COHERENT = 0.3  # the least correlation between two recorders, on each side of a jump, that can date it
RULED_OUT = 10.0  # the fall in log-likelihood past which the jump was not at a sample
EXACT = 8  # samples: a jump that is known so closely is taken to be at its likeliest one


class Step(NamedTuple):
    sensor: int
    time: float  # midway between the arrivals on either side
    size: float
    first: float  # the span of the arrivals that show it
    last: float


class Jump(NamedTuple):
    """A clock that stepped ahead by ``size`` seconds, at some true time from ``earliest`` to ``latest``."""

    sensor: int
    earliest: float
    latest: float
    size: float

    def shifted(self, seconds: float) -> "Jump":
        return self._replace(earliest=self.earliest + seconds, latest=self.latest + seconds)


# Given the clocks and one of their jumps, the same jump with its time narrowed down.
Narrow = Callable[[Clocks, Jump], Jump]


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
        series, width = (time[own], residuals[own], spot[own]), int(np.clip(len(own) // WINDOWS, LEAST_SIDE, MOST_SIDE))
        steps += _steps(int(number), *series, width, STEP_CLARITY / np.sqrt(width), least)
        # Near the ends too few arrivals lie on one side of a step, so it must be far clearer.
        for end in (slice(width + 2), slice(-width - 2, None)) if width > 2 * LEAST_SIDE else ():
            steps += _steps(
                int(number),
                time[own[end]],
                residuals[own[end]],
                spot[own[end]],
                LEAST_SIDE + 1,
                2 * STEP_CLARITY,
                least,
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


def _between_samples(audio: Audio, sensor: int, readings: np.ndarray) -> np.ndarray:
    """What a sensor recorded at these seconds on its own clock."""
    places = readings * audio.sample_rate
    first, stop = int(places.min()) - UPSAMPLING**2, int(places.max()) + UPSAMPLING**2
    signal = audio.samples(first, stop, [int(sensor)])[0]
    fine = torch.fft.irfft(torch.fft.rfft(signal), UPSAMPLING * len(signal)).numpy() * UPSAMPLING
    return np.interp((places - first) * UPSAMPLING, np.arange(len(fine)), fine)


def narrow_jump(audio: Audio, limits: np.ndarray, window: float, clocks: Clocks, jump: Jump) -> Jump:
    """Where one sound runs through a jump, find the sample at which it stops matching a neighbour's at the old lag,
    and starts to at the new. ``limits`` ``(sensors, sensors)`` bounds the delays, and is infinite between sensors on
    one clock. Sounds last ``window`` seconds.
    """
    rate, sensor, start = audio.sample_rate, jump.sensor, jump.earliest - 1.5 * window
    samples, side = round((jump.latest - jump.earliest + 3 * window) * rate), round(window * rate)
    others = [
        other for other in np.argsort(limits[sensor]) if np.isfinite(limits[sensor, other]) and clocks.tied[other]
    ]
    if samples > MOST_SAMPLES or not others:
        return jump
    offset, drift = float(clocks.offset(sensor, start)), clocks.knots[sensor].drift()[0]
    first = round((start + offset) * rate)
    own = audio.samples(first, first + samples, [sensor])[0]
    times = start + ((first + np.arange(samples)) / rate - start - offset) / (1 + drift)  # were there no jump

    def neighbour(true: np.ndarray) -> np.ndarray:
        return _between_samples(audio, others[0], true + clocks.offset(others[0], true))

    signals = np.stack([neighbour(times[:side]), own[:side].numpy()])
    delay = float(estimate_delays(signals, rate, method="phat", max_delay=limits[sensor, others[0]]).delay.nan_to_num())
    # Differences whiten the sound enough for its samples to count as independent.
    heard, old, new = map(
        np.diff, (own.double().numpy(), neighbour(times + delay), neighbour(times + delay - jump.size))
    )
    ends = [(heard[:side], old[:side]), (heard[-side:], new[-side:])]
    if any(abs(x @ y) <= COHERENT * np.linalg.norm(x) * np.linalg.norm(y) for x, y in ends):
        return jump
    x, y = np.concatenate(ends, 1)
    gain = x @ y / (y @ y)
    likelihood = ((heard - gain * new) ** 2 - (heard - gain * old) ** 2).cumsum() / (2 * np.mean((x - gain * y) ** 2))
    possible = np.flatnonzero(likelihood >= likelihood.max() - RULED_OUT)
    low, high = possible[[0, -1]] if np.ptp(possible) > EXACT else [likelihood.argmax()] * 2
    earliest, latest = (times[[low, high]] + 1.5 / rate).tolist()  # just after the last difference that matched
    return jump._replace(earliest=earliest, latest=latest)
