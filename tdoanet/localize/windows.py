"""The stretches of a recording that each stand for one event, and batches of them that fit in memory."""

import logging
import math
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass, field
from itertools import groupby, islice, pairwise
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from tdoanet.inputs import Band, positive
from tdoanet.localize.conditioning import READ_SAMPLES, Audio

log = logging.getLogger(__name__)

FEWEST_SAMPLES = 32  # of a window
LONG_SECONDS = 60  # a longer recording seldom holds just one event
POINT_SECONDS = 0.25  # taken on each side of an event that is marked by one instant
BATCH_WINDOWS = 64

# The seconds by which a sound may reach one of some sensors before another.
Travel = Callable[[tuple[int, ...]], float]


class Heard(NamedTuple):
    """What is known of a sound that was detected: see `Calls`."""

    onsets: Sequence[float] = (math.nan,)
    levels: Sequence[float] = (math.nan,)
    duration: float = 0.0
    spectrum: Sequence[float] = (0.0,)


@dataclass(frozen=True)
class Window:
    index: int  # among the events that were given; -1 for a sound that was only found
    start: float  # seconds, as reported
    end: float
    first: int  # samples, as read
    stop: int
    sensors: tuple[int, ...]
    band: Band
    isolate: Callable[[Tensor], Tensor] | None = None  # silences what belongs to other events
    heard: Heard = field(default_factory=Heard)
    heard_by: tuple[int, ...] = ()  # the sensors that are known to have heard it, the loudest first
    speed: float | None = None  # where it has one of its own
    is_one_sound: bool = True  # or else just a stretch of time


def steady_windows(audio: Audio, window: float | None, band: Band, travel: Travel) -> tuple[Iterable[Window], int]:
    """One every ``window`` seconds, or else one for the whole recording; and how many they are."""
    everyone, rate, spans = tuple(range(len(audio.recorders))), audio.sample_rate, audio.limits()
    if (longest := max(stop - first for first, stop in spans)) < FEWEST_SAMPLES:
        raise ValueError(f"The channels share fewer than {FEWEST_SAMPLES} samples. Give longer recordings.")
    if window is None:
        first, stop = spans[0][0], spans[-1][1]
        advice = "--window S, --events TABLE or locate's --detect takes them a sound at a time."
        if (stop - first) * len(everyone) > READ_SAMPLES:
            raise ValueError(f"The recordings run for {(stop - first) / rate:g} s, too long for one event. {advice}")
        if stop - first > LONG_SECONDS * rate:
            log.info(f"All {(stop - first) / rate:g} s of the recordings are taken as one event. {advice}")
        return [Window(0, first / rate, stop / rate, first, stop, everyone, band)], 1

    if (length := min(positive(window, "--window", "seconds") * rate, longest)) < FEWEST_SAMPLES:
        raise ValueError(f"--window {window:g} is too short: give at least {FEWEST_SAMPLES / rate:.3g} seconds.")
    # Each window runs on by the travel time, so that a sound which starts in it is in it for every sensor.
    size = round(length) + math.ceil(travel(everyone) * rate)
    counts = [max(0, math.floor((stop - first - FEWEST_SAMPLES) / length) + 1) for first, stop in spans]
    starts = (
        (first + round(step * length), first + round((step + 1) * length), stop)
        for (first, stop), count in zip(spans, counts, strict=True)
        for step in range(count)
    )
    return (
        Window(
            index,
            first / rate,
            min(following, stop) / rate,
            first,
            min(first + size, stop),
            everyone,
            band,
            is_one_sound=False,
        )
        for index, (first, following, stop) in enumerate(starts)
    ), sum(counts)


def marked_window(
    audio: Audio, index: int, start: float, end: float, sensors: Sequence[int], band: Band, travel: Travel
) -> Window:
    """For a sound that was marked at one of ``sensors``. The others may have it earlier or later."""
    rate, (earliest, latest) = audio.sample_rate, np.array([audio.spans[0][0], audio.spans[-1][1]]) * audio.sample_rate
    # An event left with one sensor still gets its row, which says that nothing was heard.
    sensors, isolate = (tuple(sensors), None) if len(sensors) > 1 else ((0, 1), torch.zeros_like)
    margin = max(travel(sensors) + POINT_SECONDS * (start == end), FEWEST_SAMPLES / rate - (end - start))
    first = round((start - margin) * rate)
    stop = first + round((end - start + 2 * margin) * rate)
    return Window(index, start, end, max(first, round(earliest)), min(stop, round(latest)), sensors, band, isolate)


def batches(windows: Iterable[Window]) -> Iterator[list[Window]]:
    """Runs of like windows. The first are short, so that the first rows, or a mistake, show at once."""
    size = 1
    for (samples, sensors, _), run in groupby(windows, lambda one: (one.stop - one.first, one.sensors, one.band)):
        while batch := list(islice(run, max(1, min(size, READ_SAMPLES // 4 // (samples * len(sensors)))))):
            yield batch
            size = min(2 * size, BATCH_WINDOWS)


def read_windows(batch: list[Window], audio: Audio) -> Tensor:
    sensors, samples = batch[0].sensors, batch[0].stop - batch[0].first
    first, stop = min(window.first for window in batch), max(window.stop for window in batch)
    if stop - first <= (len(batch) + 1) * samples:  # close together, so one read serves them all
        stretch = audio.samples(first, stop, sensors)
        steps = {after.first - before.first for before, after in pairwise(batch)}
        if len(steps) == 1 and min(steps) > 0 and not any(window.isolate for window in batch):
            return stretch.unfold(1, samples, min(steps)).transpose(0, 1)  # evenly spaced, so they need no copy
        parts = [stretch[:, window.first - first : window.stop - first] for window in batch]
    else:
        parts = [audio.samples(window.first, window.stop, sensors) for window in batch]
    parts = [window.isolate(part) if window.isolate else part for window, part in zip(batch, parts, strict=True)]
    return parts[0][None] if len(parts) == 1 else torch.stack(parts)
