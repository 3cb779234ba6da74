"""Clicks: sounds so short that a track gets a row for each, in place of rows at a steady rate."""

import numpy as np

BLOCK = 0.001  # s over which power is summed
LENGTH = 0.01  # s either side of its peak in which a click is over, with any pulses that follow it
GAP = 0.025  # s either side in which it stands alone. A voice's pulses are closer together
RISE = 8.0  # times the power on either side


def find_clicks(samples: np.ndarray, rate: float) -> np.ndarray:
    """The seconds from the start of aligned ``(sensors, samples)`` at which most sensors hear a click."""
    block, slopes = max(1, round(BLOCK * rate)), np.diff(samples)  # the difference keeps rumble out
    power = np.square(slopes[:, : slopes.shape[1] // block * block]).reshape(len(slopes), -1, block).sum(2)
    power = power[:, 1:] + power[:, :-1]
    level = np.sort(power / (power.mean(1, keepdims=True) + 1e-30), 0)[(len(power) - 1) // 2]
    length, gap, found = round(LENGTH * rate / block), round(GAP * rate / block), []
    for peak in np.flatnonzero(level[: -length - 1] > RISE * np.median(level)) if len(level) else ():
        first = max(peak - length, 0)
        around = np.concatenate([level[max(peak - gap, 0) : first], level[peak + length : peak + gap]])
        if peak == first + level[first : peak + length].argmax() and level[peak] > RISE * around.max(initial=0):
            found.append(peak * block + np.abs(slopes[:, peak * block : (peak + 2) * block]).sum(0).argmax())
    return np.array(found) / rate
