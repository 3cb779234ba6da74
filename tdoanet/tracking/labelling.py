"""Which events of a table are one source. Each joins the track that predicts its position best, or starts one."""

import math
from itertools import product

import numpy as np

from tdoanet.solvers.noise import OUTLIER_RATE, RISK
from tdoanet.tracking.kalman import Filter, Mixture
from tdoanet.tracking.manager import ENDING_INTERVALS, Track, TrackManager

NEIGHBOURS = 16  # later events, among which each one's nearest shows how fast and how often the sources go
TOP_SPEED = 3.0  # times the speed that nine in ten of those stay below
NEW_SOURCES = 0.01  # the share of events that are a new source, or wrong
# Positions have these multiples of their covariance, this often: some rest on an unnoticed echo.
ERRORS = ((1.0, 1 - OUTLIER_RATE), (100.0, OUTLIER_RATE))
TENTATIVE_ODDS = 0.1  # These are the odds that a tentative track is real.


def associate(
    times: np.ndarray, positions: np.ndarray, covariances: np.ndarray, others: np.ndarray, size: float, most: int | None
) -> np.ndarray:
    """Each event's track, numbered from 1 in order of birth, or -1.

    ``times`` rise. ``others`` holds a second position that fits as well, or NaN; where a track prefers it, it replaces
    the first in ``positions``. ``size`` is the array's in metres, and ``most`` how many sources may sound at once.
    """
    count, dims = positions.shape
    labels, manager = np.full(count, -1), TrackManager[Track](most)
    if count < 3:
        return labels
    interval, speed = _pace(times, positions, covariances)
    extent = np.ptp(np.quantile(positions, [RISK, 1 - RISK], axis=0), axis=0) + size
    extent = extent + NEIGHBOURS * np.sqrt(np.median(covariances.diagonal(0, 1, 2), 0))  # for a source that stays put
    chance, design = math.log(NEW_SOURCES / extent.prod()), np.eye(dims, 2 * dims)
    unit = 3 * interval  # the filters count time in a few intervals, as those for sound count it in seconds
    for event, (time, covariance) in enumerate(zip(times.tolist(), covariances, strict=True)):
        manager.delete(time)
        places = [positions[event]] + ([] if math.isnan(others[event, 0]) else [others[event]])
        best: tuple[float, Track | None, Mixture | None, np.ndarray] = chance, None, None, places[0]
        for widening, share in ERRORS:
            for track, place in product(manager.alive, places):
                predicted = track.filter.predict(time / unit)
                state = predicted.updated(place - predicted.mean[:dims], design, widening * covariance)
                if (score := state.evidence + math.log(share * _odds(track, time))) > best[0]:
                    best = score, track, state, place
            if best[0] > -np.linalg.slogdet(2 * math.pi * ERRORS[-1][0] * covariance)[1] / 2 + math.log(ERRORS[-1][1]):
                break  # no wider error can do better
        _, chosen, updated, positions[event] = best
        if chosen is None or updated is None:
            start = Filter(time / unit, places[0], covariance, speed * unit, False, reach=float(extent.max()))
            manager.alive.append(chosen := Track(start, time, time, interval))
        else:
            chosen.filter.accept(time / unit, updated)
            gap = max(time - chosen.heard, interval / NEIGHBOURS)
            chosen.interval += (gap - chosen.interval) / min(chosen.score + 1, ENDING_INTERVALS)
        chosen.heard, chosen.score, chosen.entries = time, chosen.score + 1, [*chosen.entries, event]
        if (chosen := chosen if chosen.number else manager.review(chosen)) and chosen.number:
            labels[chosen.entries], chosen.entries = chosen.number, []
    return labels


def _odds(track: Track, time: float) -> float:
    """That an event at this time is the track's, wherever it is. A source is unlikely to send again at once."""
    return min(1.0, ((time - track.heard) / track.interval) ** 2 + NEW_SOURCES) * (
        1 if track.number else TENTATIVE_ODDS
    )


def _pace(times: np.ndarray, positions: np.ndarray, covariances: np.ndarray) -> tuple[float, float]:
    """The usual seconds between one source's events, and a top speed for it."""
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
    return interval, TOP_SPEED * float(np.quantile(distances / gaps.clip(interval / 2), 0.9))
