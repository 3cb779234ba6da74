"""Which events of a table are one source: gating, birth and death, on the positions of the events that have one."""

import math
from dataclasses import dataclass, field
from itertools import product

import numpy as np

from tdoanet.tracking.kalman import Filter, Mixture

HITS = 3  # events that confirm a track
PAUSE, MISSED, FIRST_MISSED = (
    6.0,
    30,
    5,
)  # a track ends after so many seconds and intervals unheard; a tentative one sooner
NEIGHBOURS = 16  # later events, among which each one's nearest shows how fast and how often the sources go
BRISK = 3.0  # times the speed that nine in ten of those stay below
NEW = 0.01  # the share of events that are a new source, or wrong
ERRORS = ((1.0, 0.95), (100.0, 0.05))  # times a position's covariance, and how often: some rest on an unnoticed echo
TENTATIVE = 0.1  # the odds that a tentative track is real


@dataclass(eq=False)
class _Track:
    filter: Filter
    heard: float
    interval: float
    events: list[int] = field(default_factory=list)  # the last few
    label: int = -1  # while it is tentative

    def odds(self, time: float) -> float:
        """That an event at this time is its own, wherever it is. A source is unlikely to send again at once."""
        return min(1.0, ((time - self.heard) / self.interval) ** 2 + NEW) * (1 if self.label >= 0 else TENTATIVE)

    def has_ended(self, time: float) -> bool:
        return time - self.heard > max(PAUSE, (MISSED if self.label >= 0 else FIRST_MISSED) * self.interval)


def associate(
    times: np.ndarray, positions: np.ndarray, covariances: np.ndarray, others: np.ndarray, size: float, most: float
) -> np.ndarray:
    """Each event's track, numbered from 0 in order of birth, or -1. Each joins the track that predicts it best.

    ``times`` rise. ``others`` holds a second position that fits as well, or NaN; where a track prefers it, it replaces
    the first in ``positions``. ``size`` is the array's in metres, and ``most`` how many sources may sound at once.
    """
    count, dims = positions.shape
    labels = np.full(count, -1)
    if count < HITS:
        return labels
    interval, brisk = _pace(times, positions, covariances)
    extent = np.ptp(np.quantile(positions, [0.05, 0.95], axis=0), axis=0) + size
    chance, design = math.log(NEW / extent.prod()), np.eye(dims, 2 * dims)
    # The filters count time in a few intervals, as those for sound count it in seconds.
    unit, tracks, born = 3 * interval, list[_Track](), 0
    for event, (time, covariance) in enumerate(zip(times.tolist(), covariances, strict=True)):
        tracks = [track for track in tracks if not track.has_ended(time)]
        places = [positions[event]] + ([] if math.isnan(others[event, 0]) else [others[event]])
        best: tuple[float, _Track | None, Mixture | None, np.ndarray] = chance, None, None, places[0]
        for widening, share in ERRORS:
            for track, place in product(tracks, places):
                predicted = track.filter.predict(time / unit)
                state = predicted.updated(place - predicted.mean[:dims], design, widening * covariance)
                if (score := state.evidence + math.log(share * track.odds(time))) > best[0]:
                    best = score, track, state, place
            if best[0] > -np.linalg.slogdet(2 * math.pi * ERRORS[-1][0] * covariance)[1] / 2 + math.log(ERRORS[-1][1]):
                break  # no wider error can do better
        _, chosen, updated, positions[event] = best
        if chosen is None or updated is None:
            tracks.append(
                _Track(Filter(time / unit, places[0], covariance, brisk * unit, False), time, interval, [event])
            )
            continue
        chosen.filter.accept(time / unit, updated)
        gap = max(time - chosen.heard, interval / NEIGHBOURS)
        chosen.interval += (gap - chosen.interval) / min(len(chosen.events) + 1, MISSED)
        chosen.heard, chosen.events = time, [*chosen.events[1 - HITS :], event]
        if chosen.label < 0 and len(chosen.events) == HITS:
            first, rivals = chosen.events[0], [track for track in tracks if track.label >= 0]
            silent = [track for track in rivals if track.heard < times[first]]
            # A source that falls silent just as another starts within its reach is that one: it turned, or was misled.
            reach = {
                track: (
                    np.linalg.norm(positions[track.events] - positions[first], axis=1)
                    / (times[first] - times[track.events])
                ).min()
                for track in silent
            }
            if reach and min(reach.values()) < brisk:
                tracks.remove(old := min(reach, key=reach.__getitem__))
                chosen.label = old.label
            elif len(rivals) - len(silent) < most:
                chosen.label, born = born, born + 1
            else:
                tracks.remove(chosen)
        labels[chosen.events] = chosen.label
    return labels


def _pace(times: np.ndarray, positions: np.ndarray, covariances: np.ndarray) -> tuple[float, float]:
    """The usual seconds between one source's events, and a brisk speed for it."""
    first = np.unique(np.linspace(0, len(times) - 2, 2000).astype(int))
    later = (first[:, None] + np.arange(1, NEIGHBOURS + 1)).clip(max=len(times) - 1)
    errors = np.trace(covariances, axis1=1, axis2=2)
    distances = np.sqrt(np.square(positions[later] - positions[first, None]).sum(2) + errors[first, None])
    # Of those that are about as near as the nearest, the first is taken to be the same source's next.
    next_ = (distances <= 2 * distances.min(1, keepdims=True)).argmax(1)[:, None]
    gaps, distances = (
        np.take_along_axis(values, next_, 1)[:, 0] for values in (times[later] - times[first, None], distances)
    )
    interval = float(np.median(gaps[gaps > 0])) if gaps.any() else 1.0
    return interval, BRISK * float(np.quantile(distances / gaps.clip(interval / 2), 0.9))
