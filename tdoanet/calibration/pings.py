"""Raw detections of tags → pings: which rows are one transmission, heard at several receivers."""

import math
from collections.abc import Iterator

import numpy as np

from tdoanet.solvers.joint.clocks import DRIFT

MOST_OFFSET = 600.0  # seconds by which free clocks may differ: a year at 20 ppm
TRAVEL_MARGIN = 1.5  # times the longest travel time: room for a wrong speed, a rough survey and late paths
BLOCK, MOST_BLOCKS = 24, 48  # a receiver's offset is found from so many detections in a row, at so many times
LEAST_VOTES = 4  # detections of a block that must agree on an offset
VOTE_RATIO = 2  # An offset needs this many times the votes of any other.
FALSE_ALARM_RATE = 1e-5  # A wrong offset may get as many votes no more often than this.
MOST_GAPS = 10_000  # detections of each tag, from which the interval between pings is taken
MOST_CANDIDATES = 2000  # pings on either side of a detection that are tried


def group_pings(tag: np.ndarray, sensor: np.ndarray, time: np.ndarray, window: float) -> np.ndarray:
    """Each detection's ping, numbered from 0 in order of time; -1 for a receiver's later detections of one ping.

    A ping holds the detections of one tag within ``window`` seconds of its first. The times must share a clock.

    >>> group_pings(np.array([7, 7, 9, 7, 7]), np.array([0, 1, 0, 1, 0]), np.array([0, 0.1, 0.05, 0.12, 30]), 0.2)
    array([ 0,  0,  1, -1,  2])
    """
    numbers, firsts, count = np.full(len(time), -1), [], 0
    for own in _by_tag(tag, time):
        starts = _ping_starts(time[own], window)
        ping = starts.cumsum() - 1
        first = np.unique(ping * (sensor[own].max() + 1) + sensor[own], return_index=True)[1]
        numbers[own[first]], count = count + ping[first], count + ping[-1] + 1
        firsts.append(time[own[starts]])
    return np.append(np.argsort(np.argsort(np.concatenate(firsts), kind="stable")), -1)[numbers]


def _by_tag(tag: np.ndarray, time: np.ndarray) -> Iterator[np.ndarray]:
    """Each tag's rows in order of time. One tag at a time needs far less memory than all at once."""
    for own in np.split(np.argsort(tag, kind="stable"), np.bincount(tag).cumsum()[:-1]):
        if len(own):
            yield own[np.argsort(time[own], kind="stable")]


def _ping_starts(time: np.ndarray, window: float) -> np.ndarray:
    starts, rows = np.append(True, np.diff(time) > window), np.arange(len(time))
    while len(rows):  # where detections run on without such a gap, each pass splits off one more ping
        beyond = time[rows] - time[rows][starts[rows]][starts[rows].cumsum() - 1] > window
        starts[rows[beyond & ~np.append(False, beyond[:-1])]], rows = True, rows[beyond]
    return starts


def ping_window(tag: np.ndarray, sensor: np.ndarray, time: np.ndarray, crossing: float) -> float:
    """The longest that one ping's detections may last: ``crossing`` seconds and some slack, but well short of the time
    between pings, for a network that is wider than a tag's range."""
    by_receiver = (own[:MOST_GAPS][np.argsort(sensor[own[:MOST_GAPS]], kind="stable")] for own in _by_tag(tag, time))
    gaps = np.concatenate([np.diff(time[own])[np.diff(sensor[own]) == 0] for own in by_receiver])
    gaps = gaps[gaps > 0]
    if len(gaps) <= LEAST_VOTES:
        return TRAVEL_MARGIN * crossing
    # Echoes make gaps far shorter than the interval, and missed pings make multiples of it.
    interval = np.quantile(gaps[gaps > np.quantile(gaps, 0.75) / 10], 0.25)
    return float(min(TRAVEL_MARGIN * crossing, interval / 2))


def align_clocks(tag: np.ndarray, sensor: np.ndarray, time: np.ndarray, window: float, search: float) -> np.ndarray:
    """Each detection's time on one common clock, to about ``window`` seconds; NaN at a receiver that cannot be tied.

    Tags ping at irregular intervals, so only the right offset makes many of a receiver's detections fall on pings that
    others heard. Receivers are tied one by one, each to the pings of all before it.
    """
    # One sorted axis holds every tag's pings, each tag far from the next.
    time = time - time.min()
    lane = tag * (time.max() + 4 * search + 4 * window)
    rows = {
        int(number): own[np.argsort(time[own])]
        for number in np.unique(sensor)
        for own in [np.flatnonzero(sensor == number)]
    }
    waiting, best = sorted(rows, key=lambda number: -len(rows[number])), np.full(len(time), np.nan)
    # The busiest receiver may be the odd one out, so others are tried as the first until most are tied.
    while len(waiting) > 1 and np.isfinite(best).sum() < sum(len(rows[number]) for number in waiting):
        aligned, first = np.full(len(time), np.nan), rows[waiting.pop(0)]
        aligned[first], count = time[first], None
        pings = np.sort(lane[first] + time[first])
        while count != (count := len(waiting)):
            for number in list(waiting):
                own = rows[number]
                if (offsets := _offsets(lane[own], time[own], pings, window, search)) is not None:
                    aligned[own] = time[own] - offsets
                    keys = lane[own] + aligned[own]
                    pings = np.sort(np.append(pings, keys[np.abs(_from_nearest(keys, pings)) > window]), kind="stable")
                    waiting.remove(number)
        if np.isfinite(aligned).sum() > max(np.isfinite(best).sum(), len(first)):
            best = aligned
    return best


def _offsets(lane: np.ndarray, time: np.ndarray, pings: np.ndarray, window: float, search: float) -> np.ndarray | None:
    """For each detection of one receiver, by how much its clock is ahead of that of the ``pings``."""
    keys, anchors = lane + time, []
    blocks = np.array_split(np.arange(len(time)), max(len(time) // BLOCK, 1))
    for index in np.unique(np.linspace(0, len(blocks) - 1, MOST_BLOCKS).round().astype(int)):
        block = blocks[index]
        width = window + DRIFT * float(np.ptp(time[block]))
        if (offset := _vote(keys[block], pings, width, search)) is not None:
            anchors.append((np.median(time[block]), offset))
    if not anchors:
        return None
    at, offset = np.array(anchors).T
    drift = float(np.median(np.diff(offset) / np.diff(at).clip(window))) if len(at) > 2 else 0.0
    # Between two anchors the clock may have jumped, so each one's offset is tried beside the line between them.
    after = np.searchsorted(at, time)
    sides = [offset[side] + drift * (time - at[side]) for side in ((after - 1).clip(0), after.clip(max=len(at) - 1))]
    tried = np.stack([np.interp(time, at, offset - drift * at) + drift * time, *sides])
    misses = _from_nearest(keys - tried, pings)
    choice = np.where(np.abs(misses[0]) < window, 0, np.abs(misses).argmin(0))
    offsets, miss = (values[choice, np.arange(len(time))] for values in (tried, misses))
    # A detection that falls on a ping is put exactly there, so that what is left of the offset cannot split the ping.
    return offsets + np.where(np.abs(miss) < 2 * window, miss, 0)


def _vote(keys: np.ndarray, pings: np.ndarray, width: float, search: float) -> float | None:
    """The offset on which far more of these detections agree, to within ``width``, than on any other."""
    middle = np.searchsorted(pings, keys)
    low = np.maximum(np.searchsorted(pings, keys - search), middle - MOST_CANDIDATES)
    high = np.minimum(np.searchsorted(pings, keys + search), middle + MOST_CANDIDATES)
    offsets = np.sort(
        np.concatenate([key - pings[first:stop] for key, first, stop in zip(keys, low, high, strict=True)])
    )
    votes = np.searchsorted(offsets, offsets + width) - np.arange(len(offsets))
    if not len(votes) or votes.max() < LEAST_VOTES:
        return None
    best = int(votes.argmax())
    spacing = np.median(pings[(middle + 4).clip(max=len(pings) - 1)] - pings[(middle - 4).clip(0)]) / 8
    expected = len(keys) * width / max(spacing, width)  # votes for a wrong offset, which are Poisson
    if votes[best] * math.log(expected) - math.lgamma(votes[best] + 1) > math.log(FALSE_ALARM_RATE * width / search):
        return None
    others = votes[np.abs(offsets - offsets[best]) > 2 * width]
    return float(offsets[best + votes[best] // 2]) if votes[best] >= VOTE_RATIO * others.max(initial=0) else None


def _from_nearest(keys: np.ndarray, pings: np.ndarray) -> np.ndarray:
    after = np.searchsorted(pings, keys)
    early, late = keys - pings[after.clip(max=len(pings) - 1)], keys - pings[(after - 1).clip(0)]
    return np.where(np.abs(early) < np.abs(late), early, late)
