"""`track`: check the call, and pass it to the tracker for its kind of input."""

from collections.abc import Iterator, Sequence
from dataclasses import replace
from typing import Any, Unpack

import numpy as np
import torch

from tdoanet.inputs import Array, Band, as_pairs, as_real, as_tensor, positive
from tdoanet.model import Deployment, Knowledge
from tdoanet.solvers.joint.table import Table
from tdoanet.tracking import pings
from tdoanet.tracking.follower import STEP
from tdoanet.tracking.smoother import Noise
from tdoanet.tracking.stream import Tracker, check_sources
from tdoanet.tracking.tracks import Tracks


@torch.no_grad()
def track(
    sensors: Array | Deployment,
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
        sensors: ``(sensors, 2 or 3)`` metres, in any Cartesian frame with ``z`` up, or a `Deployment`.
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
    if sum(given is not None for given in (signals, arrivals, delays)) != 1:
        raise ValueError("Give one of signals, arrivals and delays.")
    deployment = Deployment.of(sensors, **known)
    if signals is not None:
        if any(given is not None for given in (pairs, times, tags, std)):
            raise ValueError("pairs, times, tags and std go with arrivals or delays, not with signals.")
        tracker = Tracker(deployment, sample_rate, window=window, sources=sources, method=method, band=band)  # type: ignore[arg-type]
        tracks = Tracks.join(list(tracker.smooth([signals])))
    else:
        table, single = _table(deployment, arrivals, delays, pairs, times, std)
        tracks = Tracks.join(
            list(table_tracks(table, _tags(tags, len(table)), single, pool=pool, window=window, sources=sources))
        )
        if not single:
            tracks = replace(tracks, time=tracks.time + table.times[tracks.event])
    return tracks[tracks.time.argsort(stable=True)]


def table_tracks(
    table: Table,
    tags: np.ndarray | None,
    single: bool,
    *,
    pool: bool = True,
    window: float | None = None,
    sources: int | None = None,
    names: Sequence[str] | None = None,
    least_std: bool = False,
) -> Iterator[Tracks]:
    """A track at a time. ``single`` pairs come as two arrivals each. Other rows' times count as their arrivals do.

    With ``least_std``, the table's ``std`` is only the least that the noise can be.
    """
    check_sources(sources)
    period = STEP if window is None else min(positive(window, "window", "seconds"), 2 * STEP)
    if not table.heard.any():
        none = Tracks.unanswered(
            0 if single else len(table), table.deployment.dims, 0 if single else table.ids.shape[1]
        )
        yield replace(none, event=torch.arange(len(none)))
        return
    known, noise = dict[str, Any](), Noise(least=1.0) if least_std else Noise(None if table.std is None else 1.0)
    if table.pairs is not None and table.std is not None:  # arrivals that are fitted to pairs do not keep their errors
        noise = Noise(least=float(table.std.nanmedian()) / table.ids.shape[1] ** 0.5)
    if pool and (table.std is None or least_std):
        sample = next(pings.merge(table[_longest(table, tags)], pings.MERGED_AT_ONCE), table) if single else table
        table, known = pings.pooled(table, sample, names or [str(number) for number in range(table.sensors)])
        if isinstance(known.get("std"), torch.Tensor):  # some sensors are noisier than the rest
            std = known.pop("std")
            table = table if table.std is not None else replace(table, std=std.expand_as(table.values))
    if single:
        labels = np.ones(len(table), np.int64) if tags is None else tags
        yield from pings.pair_tracks(table, labels, noise, period, tags is not None)
        yield Tracks.unanswered(0, table.deployment.dims, 0)
        return
    yield from pings.ping_tracks(table, tags, known | {"std_dof": 0} if least_std else known, noise, sources)


def _longest(table: Table, tags: np.ndarray | None) -> torch.Tensor:
    """The events of the tag that has most, in order of time."""
    order = table.times.argsort(stable=True)
    if tags is None:
        return order
    kinds, counts = np.unique(tags, return_counts=True)
    return order[torch.from_numpy(tags == kinds[counts.argmax()])[order]]


def as_single_pairs(table: Table) -> Table:
    """Events of two sensors and one delay each, as two arrivals that share the delay's error."""
    assert table.pairs is not None
    column = table.values.isfinite().long().argmax(1, keepdim=True)
    halves = table.values.gather(1, column) * (0.5 - table.pairs[column, 0])
    std = None if table.std is None else (table.std.gather(1, column) / 2**0.5).expand(-1, 2)
    return replace(table, values=torch.cat([halves, -halves], 1), pairs=None, std=std)


def _table(
    deployment: Deployment,
    arrivals: Array | None,
    delays: Array | None,
    pairs: Array | None,
    times: Array | None,
    std: Array | None,
) -> tuple[Table, bool]:
    values = as_real(arrivals if delays is None else delays, "arrivals" if delays is None else "delays")  # type: ignore[arg-type]
    single = delays is not None and values.ndim == 1
    if values.ndim != 2 and not single:
        raise ValueError(f"Give a row for each event, got the shape {tuple(values.shape)}.")
    if delays is not None and times is None:
        raise ValueError("Delays do not tell when they were measured. Give times, in seconds.")
    seconds = torch.zeros(len(values)) if times is None else as_real(times, "times").cpu()
    if seconds.shape != values.shape[:1]:
        raise ValueError(f"times must have shape ({len(values)},), one for each event, got {tuple(seconds.shape)}.")
    seconds = seconds.double()
    if delays is None:
        deployment = deployment.at(seconds[:, None] + values.cpu())
        first = values.double().nan_to_num(torch.inf, torch.inf, torch.inf).amin(1).nan_to_num(posinf=0.0)
        table = Table.of(
            deployment, None, seconds + first.cpu(), arrivals=values - first[:, None], delays=None, pairs=None, std=std
        )
    elif not single:
        table = Table.of(
            deployment.at(seconds[:, None]), None, seconds, arrivals=None, delays=values, pairs=pairs, std=std
        )
    else:
        ids = as_pairs([] if pairs is None else pairs, deployment.count, deployment.sensors.device)
        if len(ids) != len(values):
            raise ValueError(f"pairs must have shape ({len(values)}, 2), one for each delay, got {tuple(ids.shape)}.")
        deployment, rows = deployment.at(seconds[:, None]), torch.arange(len(ids))[:, None]
        own = {name: getattr(deployment, name) for name in ("position_std", "offsets", "clock_std")}
        own = {
            name: value.expand(len(ids), deployment.count)[rows, ids]
            for name, value in own.items()
            if value is not None
        }
        deployment = replace(deployment, sensors=deployment.sensors.expand(len(ids), -1, -1)[rows, ids], **own)
        errors = None if std is None else as_real(std, "std")[..., None]
        table = as_single_pairs(
            Table.of(deployment, ids, seconds, arrivals=None, delays=values[:, None], pairs=[(0, 1)], std=errors)
        )
    require_times(table, "arrivals" if times is None else "times")
    return table, single


def require_times(table: Table, name: str) -> None:
    """Refuse events that all start at about one instant, as they do when each is timed from its own first arrival."""
    if len(table) > 2 and table.heard.any():
        spread = float(table.times.max() - table.times.min())
        if not spread > (0.0 if table.ids.shape[1] == 2 else min(4, len(table) / 4) * table.crossing):
            raise ValueError(
                f"{name}: all {len(table):,} events fall within {spread:.3g} s, so their times do not tell when each "
                "one was. Give times on one running clock, not from each event's own start."
            )


def _tags(tags: Array | None, events: int) -> np.ndarray | None:
    if tags is None:
        return None
    numbers = as_tensor(tags, "tags").cpu()
    if numbers.shape != (events,) or numbers.is_floating_point() or (numbers < 0).any():
        raise ValueError(f"tags must be ({events},) whole numbers from 0, one for each event, got {tags!r:.80}.")
    return numbers.long().numpy()
