"""`track`: check the call, and pass it to the tracker for its kind of input."""

import math
from collections.abc import Iterator
from dataclasses import replace
from typing import Any, Unpack

import numpy as np
import torch

from tdoanet.diagnosis import screened
from tdoanet.inputs import Array, Band, as_pairs, as_real, positive
from tdoanet.localize import locate_calls
from tdoanet.localize.conditioning import Audio
from tdoanet.localize.geometry import Geometry
from tdoanet.localize.locate import checked_sources
from tdoanet.model import Deployment, Knowledge
from tdoanet.solvers import EventTable, PooledNoise
from tdoanet.solvers.joint.pooling import pool_events
from tdoanet.spectrogram import SLOW_ONSET, Spectrogram, tempo_of
from tdoanet.tracking import pings
from tdoanet.tracking.follower import STEP
from tdoanet.tracking.stream import LONGEST_WINDOW, Tracker
from tdoanet.tracking.tracks import Tracks

EXCERPTS = 30  # of a second each
WINDOW_CYCLES = 64  # of the highest frequency: the least that a window holds, unless it is given


@torch.no_grad()
def track(
    sensors: Array | Deployment | EventTable,
    *,
    signals: Array | None = None,
    sample_rate: float | None = None,
    arrivals: Array | None = None,
    delays: Array | None = None,
    pairs: Array | None = None,
    times: Array | None = None,
    tags: Array | None = None,
    std: Array | None = None,
    pool: bool = True,
    window: float | None = None,
    sources: int | None = None,
    method: str | torch.nn.Module = "auto",
    band: Band = None,
    **known: Unpack[Knowledge],
) -> Tracks:
    """Follow moving sources, with hindsight. Give ``signals``, ``arrivals`` or ``delays``. `Tracker` does it live.

    Args:
        sensors: ``(sensors, 2 or 3)`` metres, in any Cartesian frame with ``z`` up, or a `Deployment`. An
            `EventTable` also holds the events.
        signals: ``(sensors, samples)`` at ``sample_rate`` hertz.
        arrivals: ``(events, sensors)`` seconds, on one clock or from each event's ``times``; NaN where not heard.
        delays: ``(events, pairs)`` seconds; or ``(events,)``, if each is a single pair measured at a time of its own.
        pairs: the sensors ``(i, j)`` of each column of ``delays``, or of each single pair. Its delay is ``t_i - t_j``.
        times: ``(events,)`` seconds, in any order. ``delays`` need them.
        tags: ``(events,)`` whole numbers from 0 that say which source each event is. Without them it is worked out.
        std: the noise of each arrival or delay in seconds. Without it, it is estimated.
        pool: whether to take off the offsets and the error of the speed that the events show, as `pool_noise` does.
        window: the seconds of ``signals`` in each measurement, 0.1 by default. A shorter one also gives more rows.
        sources: the most that are followed at once.
        method, band: as in `locate`. The method only finds new sources.
        known: the ``speed`` in metres a second, and anything else of a `Deployment`.

    Returns:
        `Tracks` on the CPU, in order of time: a row for each event or click, and else ten a second for each track.

    >>> sensors = torch.tensor([[0.0, 0], [100, 0], [0, 100], [100, 100], [50, -20]], dtype=torch.float64)
    >>> sent = torch.arange(30.0, dtype=torch.float64)[:, None]
    >>> arrivals = sent + torch.cdist(20 + sent * torch.tensor([2.0, 1]), sensors) / 1500
    >>> arrivals[10, 2:] = torch.nan  # two sensors alone could not place this ping
    >>> tracks = track(sensors, arrivals=arrivals, speed=1500)
    >>> tracks.position[10].round(decimals=2).tolist(), tracks.velocity[10].round(decimals=2).tolist()
    ([40.0, 30.0], [2.0, 1.0])
    """
    measured = {"arrivals": arrivals, "delays": delays, "pairs": pairs, "times": times, "std": std}
    if signals is not None and not isinstance(sensors, EventTable):
        if any(given is not None for given in (*measured.values(), tags)):
            raise ValueError(
                "Give one of signals, arrivals and delays. pairs, times, tags and std go with the last two."
            )
        deployment, rate = Deployment.of(sensors, **known), positive(sample_rate, "sample_rate", "hertz")
        pulses = (
            window is None
            and tempo_of(rate, band) < 1
            and is_echolocation(Audio.of(signals, rate, deployment.at(None)), band)
        )
        if pulses or (step := located_window(deployment, window, rate, band)) is not None:
            calls = locate_calls(signals, rate, deployment, window=None if pulses else step, method=method, band=band)
            return track(calls.events(deployment.at(None)), pool=pool, sources=sources)
        tracker = Tracker(deployment, rate, window=window, sources=sources, method=method, band=band)
        tracks = Tracks.join(list(tracker.smooth([signals])))
        tracker.diagnosis.report(numbered_names(deployment.count))
        return tracks[tracks.time.argsort(stable=True)]
    if isinstance(sensors, EventTable):
        sensors.arguments(**measured, **known, tags=tags, signals=signals)
        table, single = sensors, False
    else:
        table, single = _table(Deployment.of(sensors, **known), tags, **measured)
    require_times(table, "arrivals" if times is None else "times")
    table, diagnosis = screened(table, pool)
    diagnosis.report(numbered_names(table.sensors))
    table = pooled(table, single)[0] if pool else table
    tracks = diagnosis.judged(Tracks.join(list(table_tracks(table, single, window, sources))))
    tracks = tracks if single else replace(tracks, time=tracks.time + table.times[tracks.event])
    return tracks[tracks.time.argsort(stable=True)]


def numbered_names(count: int) -> list[str]:
    return [f"sensor {number}" for number in range(count)]


def located_window(deployment: Deployment, window: float | None, sample_rate: float, band: Band) -> float | None:
    """The seconds of the windows that are located one by one, or None if a `Tracker` can steer along each path.

    It cannot where sensors move, the weather changes, or small nodes stand far apart. Nor is there any need
    to for infrasound and seismic waves, whose windows last many seconds.
    """
    geometry = Geometry(deployment.flatten(deployment.batch), math.prod(deployment.batch))
    least = WINDOW_CYCLES / (band[1] if band else sample_rate / 2)
    is_slow = (
        (window or 0) > LONGEST_WINDOW or (window is None and least > 4 * STEP) or sample_rate * STEP < WINDOW_CYCLES
    )
    if deployment.batch or not (deployment.changes or geometry.groups or is_slow):
        return None
    return window or max(STEP, least, float(geometry.limits.max()))


def is_echolocation(audio: Audio, band: Band) -> bool:
    """Whether what starts in some excerpts is mostly ultrasound. Its calls are found and located one by one."""
    spectrogram, (first, stop) = Spectrogram.for_onsets(audio.sample_rate, band), audio.limits()[0]
    if spectrogram.tempo >= 1 or audio.is_iq:
        return False
    length = min(round(audio.sample_rate), stop - first)
    starts = np.unique(np.linspace(first, stop - length, min(EXCERPTS, (stop - first) // length)).astype(int)).tolist()
    excerpts = (audio.samples(start, start + length, [0, 1]).nan_to_num(0, 0, 0) for start in starts)
    onsets = torch.cat([(spectrogram.cells(one).onset - SLOW_ONSET).clamp(min=0).sum(1).cpu() for one in excerpts]).sum(
        0
    )
    return bool(onsets @ torch.from_numpy(spectrogram.within(np.array([2e4, np.nan])) - 0.5).to(onsets) > 0)


def pooled(table: EventTable, single: bool) -> tuple[EventTable, PooledNoise | None]:
    """`pool_events`. ``single`` pairs have nothing to spare, so runs of the busiest tag's are merged to show it."""
    if not single or not table.heard.any():
        return pool_events(table)
    rows = table.times.argsort(stable=True)
    rows = rows if table.labels is None else rows[(table.labels == table.labels.mode().values)[rows]]
    return pool_events(table, next(pings.merge(table[rows], pings.MERGED_AT_ONCE), table))


def table_tracks(table: EventTable, single: bool, window: float | None, sources: int | None) -> Iterator[Tracks]:
    """A track at a time. ``single`` pairs come as two arrivals each. Other rows' times count as their arrivals do."""
    table, sources = replace(table, device=torch.device("cpu")), checked_sources(sources, math.inf)
    period = STEP if window is None else min(positive(window, "window", "seconds"), 2 * STEP)
    dims = table.deployment.dims
    if single:
        yield from pings.pair_tracks(table, period)
        yield Tracks.unanswered(0, dims, 0)
    elif table.heard.any():
        yield from pings.ping_tracks(table, sources)
    else:
        yield replace(Tracks.unanswered(len(table), dims, table.ids.shape[1]), event=torch.arange(len(table)))


def _table(deployment: Deployment, tags: Array | None, **given: Any) -> tuple[EventTable, bool]:
    """The events, and whether they are single pairs."""
    if (given["arrivals"] is None) == (given["delays"] is None):
        raise ValueError("Give one of signals, arrivals and delays.")
    kind = "arrivals" if given["delays"] is None else "delays"
    values = as_real(given[kind], kind).cpu()
    if values.ndim != 2 and (values.ndim, kind) != (1, "delays"):
        raise ValueError(f"Give a row for each event, got the shape {tuple(values.shape)}.")
    if kind == "delays" and given["times"] is None:
        raise ValueError("Delays do not tell when they were measured. Give times, in seconds.")
    times = torch.zeros(len(values)) if given["times"] is None else as_real(given["times"], "times").cpu()
    if times.shape != values.shape[:1]:
        raise ValueError(f"times must have shape ({len(values)},), one for each event, got {tuple(times.shape)}.")
    if kind == "arrivals":
        first = values.double().nan_to_num(torch.inf, torch.inf, torch.inf).amin(1).nan_to_num(posinf=0.0)
        given |= {"arrivals": values - first[:, None], "times": times + first}
    if values.ndim == 2:
        return EventTable.of(deployment, **given, labels=tags), False
    ids = as_pairs([] if given["pairs"] is None else given["pairs"], deployment.count, values.device)
    if len(ids) != len(values):
        raise ValueError(f"pairs must have shape ({len(values)}, 2), one for each delay, got {tuple(ids.shape)}.")
    std = None if given["std"] is None else as_real(given["std"], "std")[..., None]
    table = EventTable.of(deployment, delays=values[:, None], std=std, ids=ids, times=times, labels=tags)
    return table.as_single_pairs(), True


def require_times(table: EventTable, name: str) -> None:
    """Refuse events that all start at about one instant, as they do when each is timed from its own first arrival."""
    if len(table) > 2 and table.heard.any():
        spread = float(table.times.max() - table.times.min())
        if not spread > (0.0 if table.ids.shape[1] == 2 else min(4, len(table) / 4) * table.crossing):
            raise ValueError(
                f"{name}: all {len(table):,} events fall within {spread:.3g} s, so their times do not tell when each "
                "one was. Give times on one running clock, not from each event's own start."
            )
