"""The stretches of the recordings that a command works through."""

import logging
import math
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import polars as pl
import torch
from torch import Tensor

from tdoanet.estimators import METHODS
from tdoanet.inputs import Band, positive
from tdoanet.io import Events, Recordings
from tdoanet.networks import SHIPPED, load

log = logging.getLogger(__name__)

MIN_SAMPLES = 32  # of a window
MAX_WHOLE = 2**25  # samples over all channels that are taken as one event without being asked: 4 minutes of 8 at 16 kHz
LONG_SECONDS = 60  # a longer recording seldom holds just one event
POINT_SECONDS = 0.25  # taken on each side of an event that is marked by one instant

# The seconds by which a sound may reach one of some sensors before another.
Travel = Callable[[tuple[int, ...]], float]


@dataclass(frozen=True)
class Window:
    index: int  # among the events
    start: float  # seconds, as reported
    end: float
    first: int  # samples, as read
    stop: int
    sensors: tuple[int, ...]
    band: Band
    isolate: Callable[[Tensor], Tensor] | None = None  # silences what belongs to other events
    onset: tuple[int, float] | None = None  # of a detected sound: a sensor, and the second at which it starts there


def plan_windows(
    recordings: Recordings, events: Events | None, window: float | None, band: Band, travel: Travel
) -> tuple[Iterable[Window], int]:
    """The windows for ``--events``, ``--window`` or the whole recording, and how many they are."""
    everyone = tuple(range(len(recordings.names)))
    if events is not None:
        windows = list(_marked(recordings, events, band, travel))
        return windows, len(windows)
    rate = recordings.sample_rate
    spans = [(round(start * rate), round(end * rate)) for start, end in recordings.spans]
    if max(stop - first for first, stop in spans) < MIN_SAMPLES:
        raise ValueError(f"{recordings.paths[0]} shares fewer than {MIN_SAMPLES} samples with the other channels.")
    if window is None:
        first, stop = spans[0][0], spans[-1][1]
        advice = "--window S, --events TABLE or locate's --detect takes them a sound at a time."
        if (stop - first) * len(everyone) > MAX_WHOLE:
            raise ValueError(f"The recordings run for {(stop - first) / rate:g} s, too long for one event. {advice}")
        if stop - first > LONG_SECONDS * rate:
            log.info(f"All {(stop - first) / rate:g} s of the recordings are taken as one event. {advice}")
        return [Window(0, first / rate, stop / rate, first, stop, everyone, band)], 1

    length = min(positive(window, "--window", "seconds") * rate, max(stop - first for first, stop in spans))
    if length < MIN_SAMPLES:
        raise ValueError(f"--window {window:g} is too short: give at least {MIN_SAMPLES / rate:.3g} seconds.")
    # Each window runs on by the travel time, so that a sound which starts in it is in it for every sensor.
    size = round(length) + math.ceil(travel(everyone) * rate)
    recordings.require_size(size, len(everyone))
    counts = [max(0, math.floor((stop - first - MIN_SAMPLES) / length) + 1) for first, stop in spans]
    starts = (
        (first + round(step * length), first + round((step + 1) * length), stop)
        for (first, stop), count in zip(spans, counts, strict=True)
        for step in range(count)
    )
    return (
        Window(index, first / rate, min(following, stop) / rate, first, min(first + size, stop), everyone, band)
        for index, (first, following, stop) in enumerate(starts)
    ), sum(counts)


def read_band(band: Sequence[float] | None, recordings: Recordings) -> Band:
    if band is None:
        return None
    (low, high), nyquist = band, recordings.sample_rate / 2
    if not (-nyquist if recordings.is_iq else 0) <= low < high:
        raise ValueError(f"--band {low:g} {high:g} must be two frequencies in hertz, the lower first.")
    if high > nyquist:
        raise ValueError(
            f"--band {low:g} {high:g} reaches above {nyquist:g} Hz, the Nyquist frequency of "
            f"{recordings.slowest.path}. Give a band below it."
        )
    return low, high


def read_method(name: str | Path | torch.nn.Module, device: torch.device) -> str | torch.nn.Module:
    """An estimator's name or a model as it is, or else the model that it names."""
    if isinstance(name, torch.nn.Module) or (isinstance(name, str) and name in METHODS):
        return name
    if name not in SHIPPED and not Path(name).suffix and not Path(name).exists():
        raise ValueError(f"Unknown --method {name!r}. Give a checkpoint's path, or one of: {', '.join(METHODS)}.")
    return load(name).to(device)


def frame_rows(batch: list[Window], rows: pl.DataFrame, events: Events | None) -> pl.DataFrame:
    """Put each window's name and times before its share of ``rows``, and its event table's other columns after."""
    owners = np.repeat(np.arange(len(batch)), len(rows) // max(len(batch), 1))
    heads = pl.DataFrame(
        [
            (events.names[one.index] if events else str(one.index + 1), round(one.start, 9), round(one.end, 9))
            for one in batch
        ],
        schema={"event": pl.String, "start": pl.Float64, "end": pl.Float64},
        orient="row",
    )
    rows = heads[owners].hstack(rows)
    indices = np.array([window.index for window in batch], int)
    return rows if events is None else with_columns(rows, events.columns, indices[owners])


def with_columns(rows: pl.DataFrame, columns: pl.DataFrame, indices: np.ndarray) -> pl.DataFrame:
    """``rows``, each followed by its own row of an event table's other columns."""
    if not columns.width:
        return rows
    others = columns[indices]
    # GIS programs do not tell Elevation from elevation, and GeoJSON output has a property called feature.
    taken = {"feature", *rows.columns}
    names = {name: f"event_{name}" for name in others.columns if name.lower() in taken}
    others = others.drop(set(names.values()), strict=False).rename(names)
    return rows.hstack(others)


def _marked(recordings: Recordings, events: Events, band: Band, travel: Travel) -> Iterator[Window]:
    rate, nyquist = recordings.sample_rate, recordings.sample_rate / 2
    if (events.bands[:, 1] > nyquist).any():
        log.warning(
            f"{events.table.place(int((events.bands[:, 1] > nyquist).argmax()))}: this band and any like it are cut "
            f"at {nyquist:g} Hz, the Nyquist frequency of {recordings.slowest.path}."
        )
    lows, highs = (
        np.fmax(events.bands[:, 0], band[0] if band else 0),
        np.fmin(events.bands[:, 1], band[1] if band else nyquist),
    )
    if (lows >= highs).any():
        raise ValueError(f"{events.table.place(int((lows >= highs).argmax()))}: the event's band lies outside --band.")
    earliest, latest = round(recordings.spans[0][0] * rate), round(recordings.spans[-1][1] * rate)
    for index, (start, end, listed) in enumerate(zip(events.starts, events.ends, events.sensors, strict=True)):
        sensors = tuple(sensor for sensor, name in enumerate(recordings.names) if not listed or name in listed)
        # An event left with one sensor still gets its row, which says that nothing was heard.
        sensors, isolate = (sensors, None) if len(sensors) > 1 else ((0, 1), torch.zeros_like)
        # The table does not say at which sensor the sound was marked, so the others may be earlier or later.
        margin = max(travel(sensors) + POINT_SECONDS * (start == end), MIN_SAMPLES / rate - (end - start))
        first = round((start - margin) * rate)
        stop = first + round((end - start + 2 * margin) * rate)
        recordings.require_size(stop - first, len(sensors))
        edges = None if (lows[index], highs[index]) == (0, nyquist) else (float(lows[index]), float(highs[index]))
        yield Window(index, start, end, max(first, earliest), min(stop, latest), sensors, edges, isolate)
