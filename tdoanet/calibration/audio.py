"""The dating of a clock's jump from the samples of the recordings."""

import numpy as np
import torch

from tdoanet.calibration.knots import Jump
from tdoanet.estimators import estimate_delays
from tdoanet.localize.conditioning import Audio
from tdoanet.model import Clocks

MOST_SAMPLES = 2**20  # in which a jump is looked for
UPSAMPLING = 8  # after which straight lines between samples are within 2% of a sound at the highest frequency
COHERENT = 0.3  # the least correlation between two recorders, on each side of a jump, that can date it
RULED_OUT = 10.0  # the fall in log-likelihood past which the jump was not at a sample
EXACT = 8  # samples: a jump that is known so closely is taken to be at its likeliest one


def _between_samples(audio: Audio, sensor: int, readings: np.ndarray) -> np.ndarray:
    """What a sensor recorded at these seconds on its own clock."""
    places = readings * audio.sample_rate
    first, stop = int(places.min()) - UPSAMPLING**2, int(places.max()) + UPSAMPLING**2
    signal = audio.samples(first, stop, [int(sensor)])[0]
    fine = torch.fft.irfft(torch.fft.rfft(signal), UPSAMPLING * len(signal)).numpy() * UPSAMPLING
    return np.interp((places - first) * UPSAMPLING, np.arange(len(fine)), fine)


def narrow_jump(audio: Audio, limits: np.ndarray, window: float, clocks: Clocks, jump: Jump) -> Jump:
    """Where one sound runs through a jump, find the sample at which it stops matching a neighbour's at the old lag,
    and starts to at the new. ``limits`` ``(sensors, sensors)`` bounds the delays, and sounds last ``window`` seconds.
    """
    rate, sensor, start = audio.sample_rate, jump.sensor, jump.earliest - 1.5 * window
    samples, side = round((jump.latest - jump.earliest + 3 * window) * rate), round(window * rate)
    others = [other for other in np.argsort(limits[sensor]) if other != sensor and clocks.tied[other]]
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
    return jump._replace(earliest=float(times[low]) + 1.5 / rate, latest=float(times[high]) + 1.5 / rate)
