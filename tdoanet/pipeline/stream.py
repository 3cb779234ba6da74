"""Batches of windows that fit in memory, their signals, and the progress bar of a long run."""

import sys
from collections.abc import Iterable, Iterator
from itertools import groupby, islice, pairwise

import torch
from torch import Tensor
from tqdm import tqdm

from tdoanet.io import Recordings
from tdoanet.pipeline.windows import Window

BATCH_SAMPLES = 2**23  # over all windows and channels: 32 MB
BATCH_WINDOWS = 64


def read_windows(batch: list[Window], recordings: Recordings) -> Tensor:
    sensors, samples = batch[0].sensors, batch[0].stop - batch[0].first
    first, stop = min(window.first for window in batch), max(window.stop for window in batch)
    if stop - first <= (len(batch) + 1) * samples:  # close together, so one read serves them all
        stretch = torch.from_numpy(recordings.read_samples(first, stop, sensors))
        steps = {after.first - before.first for before, after in pairwise(batch)}
        if len(steps) == 1 and min(steps) > 0 and not any(window.isolate for window in batch):
            return stretch.unfold(1, samples, min(steps)).transpose(0, 1)  # evenly spaced, so they need no copy
        parts = [stretch[:, window.first - first : window.stop - first] for window in batch]
    else:
        parts = [torch.from_numpy(recordings.read_samples(window.first, window.stop, sensors)) for window in batch]
    parts = [window.isolate(part) if window.isolate else part for window, part in zip(batch, parts, strict=True)]
    return parts[0][None] if len(parts) == 1 else torch.stack(parts)


def progress_bar(total: float | None, unit: str) -> tqdm:
    """A bar on standard error for runs of over two seconds. In a log file it is redrawn every five seconds."""
    interval = 0.2 if sys.stderr.isatty() else 5
    return tqdm(total=total, unit=unit, delay=2, mininterval=interval, leave=False, disable=total is None)


def batches(windows: Iterable[Window]) -> Iterator[list[Window]]:
    """Runs of like windows. The first are short, so that the first rows, or a mistake, show at once."""
    size = 1
    for (samples, sensors, _), run in groupby(windows, lambda one: (one.stop - one.first, one.sensors, one.band)):
        while batch := list(islice(run, max(1, min(size, BATCH_SAMPLES // (samples * len(sensors)))))):
            yield batch
            size = min(2 * size, BATCH_WINDOWS)
