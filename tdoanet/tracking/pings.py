"""Tracks from a table: tell the sources apart, and smooth each one's path."""

import math
from collections.abc import Iterator
from dataclasses import replace
from typing import Any, NamedTuple

import numpy as np
import torch
from numpy.lib.stride_tricks import sliding_window_view

from tdoanet.model.nodes import FREE_CLOCK, group_means, leaders
from tdoanet.solvers import Fix, Status, solve
from tdoanet.solvers.events import EventTable
from tdoanet.tracking.labelling import associate
from tdoanet.tracking.manager import patience
from tdoanet.tracking.measurement import DIRECTION_SIZES
from tdoanet.tracking.smoother import Nodes, smooth
from tdoanet.tracking.tracks import Tracks

AT_ONCE = 20_000  # events that are solved together
STEADYING = 5  # positions whose median is a first guess, so that a lone wrong one leaves no trace
REPEATS, MOST_MERGED = 3, 96  # events that are merged to give one position: so many for each pair, and at most
MERGED_AT_ONCE = 500
UNKNOWN_ERROR = 0.05  # An event with no error bar is given this share of the array's size, or so many radians.
HOP = 5.0  # times as far as the nearest of the next few positions
AGREEING = 0.5  # of an event's arrivals: with fewer on the path, an event without a tag is not its source's


class Places(NamedTuple):
    """Where single events put their sources, if they do."""

    time: np.ndarray  # (events,) of the emission, or else of the first arrival
    position: np.ndarray  # (events, dims); a bare direction is a far point
    covariance: np.ndarray
    other: np.ndarray  # a second position that fits as well, or NaN
    far: np.ndarray

    def take(self, rows: np.ndarray) -> "Places":
        return Places(*(field[rows] for field in self))


def locate_events(table: EventTable) -> Places:
    parts = (table[rows] for rows in torch.arange(len(table)).split(AT_ONCE))
    places = [_places(solve(part), part, 2 * table.radius) for part in parts]
    return Places(*map(np.concatenate, zip(*places, strict=True)))


def _places(fix: Fix, table: EventTable, size: float) -> Places:
    far, dims = fix.status == Status.DIRECTION_ONLY, table.deployment.dims
    placed = (fix.status == Status.OK) | (fix.status == Status.AMBIGUOUS)
    position = torch.where(
        far[:, None],
        table.centres + DIRECTION_SIZES * size * fix.direction,
        fix.position.where(placed[:, None], math.nan),
    )
    spread = size * (DIRECTION_SIZES * fix.azimuth_std.deg2rad().nan_to_num(UNKNOWN_ERROR)).where(far, UNKNOWN_ERROR)
    guessed = spread[:, None, None] ** 2 * torch.eye(dims)
    covariance = fix.covariance.where(fix.covariance.isfinite().all((1, 2), keepdim=True), guessed)
    first = 0.0 if table.pairs is not None else table.values.nan_to_num(math.inf).amin(1).nan_to_num(posinf=0.0)
    time = table.times + fix.time.where(fix.time.isfinite() & (placed | far), first)
    return Places(*(field.numpy() for field in (time, position, covariance, fix.alternative, far)))


def merge(table: EventTable, most: int | None = None) -> Iterator[EventTable]:
    """Runs of events as single ones, which hold the median of each pair's delays. It yields a few hundred at a time,
    or with ``most`` only so many, evenly spread. It is for events that are each heard by too few sensors."""
    if table.deployment.of_bearings:  # each has sensors of its own
        return
    table = table.as_arrivals()
    event, slot = table.heard.nonzero().numpy().T
    is_tied = table.each(table.deployment.node_std).numpy() < FREE_CLOCK
    nodes = table.each(table.deployment.nodes).numpy()
    follows = np.flatnonzero((np.diff(event) == 0) & ((is_tied[1:] & is_tied[:-1]) | (np.diff(nodes) == 0)))
    ids, values = table.ids.numpy()[event, slot], table.values.numpy()[event, slot]
    ends = np.sort([ids[follows], ids[follows + 1]], 0)
    delays = np.diff(values)[follows] * np.sign(ids[follows] - ids[follows + 1])
    if not len(delays):
        return
    codes, event = ends[0] * table.sensors + ends[1], event[follows]
    places = table.deployment.sensors.expand(len(table), -1, -1)[table.heard].numpy()
    groups = {}
    for name in ("nodes", "recorders", "heading_std", "clock_std") if table.deployment.is_grouped else ():
        if (field := getattr(table.deployment, name)) is not None:
            groups[name] = np.zeros(table.sensors)
            groups[name][ids] = table.each(field).numpy()
    run = np.arange(len(codes)) // min(REPEATS * len(np.unique(codes[:MOST_MERGED])), MOST_MERGED)
    runs = np.unique(np.linspace(0, run[-1], most or run[-1] + 1).round().astype(int))
    for some in np.array_split(runs, 1 if most else math.ceil(len(runs) / MERGED_AT_ONCE)):
        first, stop = np.searchsorted(run, [some[0], some[-1] + 1])
        rows = first + np.flatnonzero(np.isin(run[first:stop], some))
        kinds, kind = np.unique(codes[rows], return_inverse=True)
        cell = np.searchsorted(some, run[rows]) * len(kinds) + kind
        cells, counts = np.unique(cell, return_counts=True)
        ranked, starts = delays[rows][np.lexsort((delays[rows], cell))], counts.cumsum() - counts
        medians = np.full((len(some), len(kinds)), np.nan)
        medians.flat[cells] = (ranked[starts + counts // 2] + ranked[starts + (counts - 1) // 2]) / 2
        used, pairs = np.unique(np.column_stack(np.divmod(kinds, table.sensors)), return_inverse=True)
        middles = torch.from_numpy(event[(np.searchsorted(run, some) + np.searchsorted(run, some + 1)) // 2])
        # A sensor that moves is taken where it was last heard in the run.
        ends, placed = follows[rows] + [[0], [1]], np.full((len(some), len(used), places.shape[1]), np.nan)
        placed[np.searchsorted(some, run[rows]), np.searchsorted(used, ids[ends])] = places[ends]
        own: dict[str, Any] = {name: torch.from_numpy(field[used])[None] for name, field in groups.items()}
        deployment = replace(table.deployment[middles].with_sensors(torch.from_numpy(placed)), **own)
        merged = EventTable.in_slots(
            deployment, used, table.times[middles], None, arrivals=None, delays=medians, pairs=pairs
        )
        yield replace(merged, sensors=table.sensors)


def label(table: EventTable, places: Places, sources: int | None) -> tuple[Places, np.ndarray]:
    """The places that tracks kept, and each event's track from 1, or -1.

    Events without a position of their own join the track that they fit best.
    """
    placed = np.flatnonzero(np.isfinite(places.position[:, 0]))
    placed = placed[np.argsort(places.time[placed], kind="stable")]
    own, dims, labels = places.take(placed), table.deployment.unknowns - 1, np.full(len(table), -1)
    position, covariance, other = own.position[:, :dims], own.covariance[:, :dims, :dims], own.other[:, :dims]
    found = associate(own.time, position, covariance, other, table.radius, sources)
    labels[placed], places.position[placed] = found, own.position
    places.position[labels < 0] = np.nan
    if labels.max(initial=-1) < 0:  # too few positions to tell sources apart by
        return places, np.where(table.heard.any(1).numpy() & (2 * len(placed) < len(table)), 1, -1)

    loose = np.flatnonzero((labels < 0) & table.heard.any(1).numpy())
    loose = loose[np.argsort(places.time[loose], kind="stable")]
    times, misfits = places.time[loose], np.full(len(loose), math.inf)
    for number, rows in _groups(labels, places.time):
        heard = places.time[rows]
        pause = patience(float(np.median(np.diff(heard))))
        some = slice(*np.searchsorted(times, [heard[0] - pause, heard[-1] + pause]))
        if some.start < some.stop:
            part = table[torch.from_numpy(loose[some])].as_arrivals()
            left = part.values - part.deployment.travel_times(torch.from_numpy(_guess(times[some], places.take(rows))))
            if (nodes := part.deployment.nodes) is not None:
                left = left - group_means(left.nan_to_num(), part.heard, leaders(nodes))
            misfit = (left - left.nanquantile(0.5, 1, keepdim=True)).abs().nanquantile(0.5, 1).numpy()
            # One sensor cannot tell tracks apart, so what it alone heard goes to the track that it falls within.
            misfit = misfit + 1e-6 * table.crossing * (
                np.maximum(heard[0] - times[some], times[some] - heard[-1]) / pause
            ).clip(0)
            better = misfit < misfits[some]
            labels[loose[some][better]], misfits[some] = number, np.minimum(misfit, misfits[some])
    return places, labels


def ping_tracks(table: EventTable, sources: int | None) -> Iterator[Tracks]:
    """A row for each event, a track at a time, timed as its arrivals are."""
    places = locate_events(table)
    places, labels = label(table, places, sources) if table.labels is None else (places, table.labels.numpy())
    loose, tagged = np.ones(len(table), bool), table.labels is not None
    for number, rows, own in _sources(table, places, labels):
        part = table[torch.from_numpy(rows)]
        guide = (
            own if np.isfinite(own.position[:, 0]).sum() >= min(STEADYING, len(rows) / 2) else _merged_places(part, own)
        )
        if not np.isfinite(guide.position[:, 0]).any():
            continue
        far = _is_far(guide)
        start = _guess(own.time, guide)
        # An event without a position of its own was sent before its first arrival, by the time that the guess needs.
        travel = part.deployment.travel_times(torch.from_numpy(start)).where(part.heard, math.inf).amin(1).numpy()
        early = (travel * np.isnan(own.position[:, 0]) * ~own.far) if part.pairs is None and not far else 0.0
        order = np.argsort(times := own.time - early, kind="stable")
        nodes = Nodes(times[order], start[order], np.arange(len(rows)), np.zeros(len(rows)))
        for found in smooth(part[torch.from_numpy(order)], nodes, far, gridded=False):
            heard = found.residuals.isfinite().sum(1)
            agrees = (found.inliers.sum(1) > AGREEING * heard) | (heard < table.deployment.unknowns) | tagged
            loose[found.event[agrees].numpy()] = False
            yield replace(found, track=found.track * number, time=found.time * (table.pairs is None))[agrees]
    rest = torch.from_numpy(np.flatnonzero(loose))
    none = Tracks.unanswered(int(loose.sum()), table.deployment.dims, table.ids.shape[1])
    time = table.times[rest] * 0 if tagged else torch.from_numpy(places.time)[rest] - table.times[rest]
    yield replace(none, event=rest, time=time, track=torch.from_numpy(labels)[rest] if tagged else none.track)


def _sources(table: EventTable, places: Places, labels: np.ndarray) -> Iterator[tuple[int, np.ndarray, Places]]:
    """Each label with its rows and their places. Pings that hop between paths are several tags with one code."""
    for number, rows in _groups(np.where(table.heard.any(1).numpy(), labels, -1), table.times.numpy()):
        own = places.take(rows)
        if table.labels is not None and _hops(own):
            own, parted = label(table[torch.from_numpy(rows)], own, None)
            yield from ((number, rows[some], own.take(some)) for _, some in _groups(parted, own.time))
        else:
            yield number, rows, own


def _hops(places: Places) -> bool:
    """Whether a position is often far from the next, and near to one soon after that."""
    placed = np.isfinite(places.position[:, 0]) & ~places.far & np.isnan(places.other[:, 0])
    if placed.sum() < 4 * STEADYING:
        return False
    path, errors = places.position[placed, :2], np.sqrt(np.trace(places.covariance[placed, :2, :2], axis1=1, axis2=2))
    steps = np.linalg.norm(sliding_window_view(path, STEADYING, 0)[..., 1:] - path[: 1 - STEADYING, :, None], axis=1)
    return bool(np.mean(steps[:, 0] > HOP * (steps.min(1) + errors[: len(steps)])) > 1 / 3)


def pair_tracks(table: EventTable, period: float) -> Iterator[Tracks]:
    """A row each ``period`` seconds, from events that are single pairs. A track ends in a long pause."""
    times, born, tagged = table.times.numpy(), 0, table.labels is not None
    labels = 1 if table.labels is None else table.labels.numpy()
    for number, rows in _groups(np.where(table.heard.all(1).numpy(), labels, -1), times):
        gaps = np.diff(times[rows])
        pause = patience(float(np.median(gaps[gaps > 0])) if gaps.any() else 0)
        for run in np.split(rows, np.flatnonzero(gaps > pause) + 1):
            part = table[torch.from_numpy(run)]
            guide = _merged_places(part, None)
            if np.isfinite(guide.position[:, 0]).any():
                node = ((times[run] - times[run[0]]) / period).round().astype(np.int64)
                grid = times[run[0]] + period * np.arange(node[-1] + 1)
                nodes, born = Nodes(grid, _guess(grid, guide), node, times[run] - grid[node]), born + 1
                for found in smooth(part, nodes, _is_far(guide), gridded=True):
                    none = {name: getattr(found, name)[:, :0] for name in ("residuals", "inliers", "rejected")}
                    yield replace(found, track=found.track * (number if tagged else born), **none)


def _groups(labels: np.ndarray, times: np.ndarray) -> Iterator[tuple[int, np.ndarray]]:
    """Each label but -1, with its rows in order of time."""
    order = np.lexsort((times, labels))
    for rows in np.split(order, np.flatnonzero(np.diff(labels[order])) + 1):
        if len(rows) and labels[rows[0]] >= 0:
            yield int(labels[rows[0]]), rows


def _merged_places(table: EventTable, own: Places | None) -> Places:
    parts = [locate_events(merged) for merged in merge(table)]
    dims = table.deployment.dims
    none = Places(np.zeros(0), np.zeros((0, dims)), np.zeros((0, dims, dims)), np.zeros((0, dims)), np.zeros(0, bool))
    places = Places(*map(np.concatenate, zip(*parts, own or none, strict=True)))
    return places.take(np.argsort(places.time, kind="stable"))


def _is_far(places: Places) -> bool:
    """Whether hardly any event shows its range."""
    return bool(places.far.sum() > 4 * (np.isfinite(places.position[:, 0]) & ~places.far).sum())


def _guess(times: np.ndarray, places: Places) -> np.ndarray:
    """A path through the places that need no choice between two positions, if there are enough of those."""
    known = np.isfinite(places.position[:, 0]) & (places.far == _is_far(places))
    sure = known & np.isnan(places.other[:, 0])
    places = places.take(np.flatnonzero(sure if 2 * sure.sum() >= known.sum() else known))
    places = places.take(np.argsort(places.time, kind="stable"))
    path = places.position
    if len(path) >= STEADYING:
        path = np.median(sliding_window_view(np.pad(path, ((STEADYING // 2,) * 2, (0, 0)), "reflect"), STEADYING, 0), 2)
    return np.column_stack([np.interp(times, places.time, axis) for axis in path.T])
