"""The detector's small operations on ``(..., frames, bands)``. They are many, so they use NumPy."""

import math

import numpy as np

from tdoanet.spectrogram import window_sums


def spectrum_of(levels: np.ndarray) -> np.ndarray:
    """Each band's share of the amplitude above the noise in ``(frames, bands)``, leaving out the cells at the noise."""
    amplitudes = (np.exp(levels / 2) - math.e).clip(0).sum(0)
    return amplitudes / (amplitudes.sum() or 1)


def spread(values: np.ndarray, before: int, after: int, axis: int = -2) -> np.ndarray:
    """Each value also reaches ``before`` and ``after`` steps along an axis, and the greatest wins."""
    # Two buffers that have the axis first keep every step in contiguous memory that does not overlap.
    values, spare = np.array(values.swapaxes(0, axis), order="C"), np.empty_like(values.swapaxes(0, axis), order="C")
    for order, reach in ((1, after), (-1, before)):
        done = 0
        while done < min(reach, len(values) - 1):
            step, old, new = min(done + 1, reach - done), values[::order], spare[::order]
            new[:step] = old[:step]
            np.maximum(old[step:], old[:-step], out=new[step:])
            values, spare, done = spare, values, done + step
    return values.swapaxes(0, axis)


def moving_sum(values: np.ndarray, reach: int, axis: int = -2) -> np.ndarray:
    """The sum over ``reach`` steps on each side."""
    count = values.shape[axis]
    reach, along = min(reach, count), values.swapaxes(0, axis)
    padded = np.zeros_like(along, shape=(count + 2 * reach, *along.shape[1:]))
    padded[reach : reach + count] = along
    return window_sums(padded, 2 * reach + 1, 0).swapaxes(0, axis)


def runs(active: np.ndarray, gap: int) -> list[tuple[int, int]]:
    """The first index and the stop of each run of ``active``, across steps of up to ``gap``."""
    steps = np.flatnonzero(active)
    parts = np.split(steps, np.flatnonzero(np.diff(steps) > gap) + 1)
    return [(int(part[0]), int(part[-1]) + 1) for part in parts if len(part)]
