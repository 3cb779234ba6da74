"""The birth and death of tracks, whether they are followed through sound or through a table of events.

A new track is tentative, and a sequential test on its detections confirms or drops it. A confirmed track is held while
it is heard, is lost in a pause, and ends unless a new track turns out to continue it.
"""

import math
from collections import deque
from collections.abc import Callable, Iterable
from dataclasses import dataclass, field, replace
from typing import Any, Generic, Self, TypeVar

import numpy as np

from tdoanet.tracking.kalman import Filter, Mixture

# A clear detection adds 1 to a tentative track's score. From these scores on it outlasts a pause, as some sources only
# ever make short sounds; it may continue a lost track; and it is a new source.
LASTING_SCORE, REJOINING_SCORE, CONFIRMING_SCORE = 0.9, 1.5, 2.5
# A track that goes unheard for so many of its usual intervals is lost, as its gate is too wide to trust; and is ended.
LOST_INTERVALS, ENDING_INTERVALS = 5.5, 30
PAUSE = 6.0  # Seconds that any track with a lasting score may go unheard.
REMEMBERED = 32  # ended tracks, whose numbers wait for their sources to speak again
RECENT_ENTRIES = 10  # A live track keeps so many, and takes about as many to tell whether its source clicks.
TENTATIVE_LINK = 2.0  # log odds against two tentative tracks being one source, since either may be false
MODEL_CHANGE = 0.1  # the odds that a lost source has moved one model more or less freely than before, and so on


@dataclass(eq=False)
class Track:
    filter: Filter
    born: float  # seconds, of the first detection
    heard: float  # of the last
    interval: float  # the usual seconds between them
    number: int = 0  # from 1; 0 while it is tentative
    score: float = 0.0
    entries: list[Any] = field(default_factory=list)  # what it accepted, in order

    def is_held(self, time: float) -> bool:
        """Whether even a faint detection may update it."""
        return abs(time - self.heard) < LOST_INTERVALS * self.interval

    def has_ended(self, time: float) -> bool:
        if self.number:
            return time - self.heard >= patience(self.interval)
        return not self.is_held(max(time, self.heard)) and (self.score < LASTING_SCORE or time - self.heard >= PAUSE)

    def take_over(self, later: Self) -> None:
        """Go on as a ``later`` track of the same source did."""
        later.filter.resume(self.filter)
        self.filter, self.heard, self.entries = later.filter, later.heard, self.entries + later.entries


Kind = TypeVar("Kind", bound=Track)


class TrackManager(Generic[Kind]):
    """Keeps the tracks that are alive, of which at most so many ``sources`` are confirmed.

    ``apart`` says how far a new track is from where an old one was last heard. Within 1, it is that source again.
    """

    def __init__(self, sources: int | None, apart: Callable[[Kind, Kind], float] = lambda *_: math.inf) -> None:
        self.sources, self.numbered, self.apart = sources or math.inf, 0, apart
        self.ended: deque[Kind] = deque(maxlen=REMEMBERED)
        self.alive: list[Kind] = []

    @property
    def confirmed(self) -> list[Kind]:
        return [track for track in self.alive if track.number]

    def delete(self, time: float) -> None:
        """End the tracks that have gone unheard for too long."""
        for track in [track for track in self.alive if track.has_ended(time)]:
            self.alive.remove(track)
            self.ended += [replace(track, entries=track.entries[-RECENT_ENTRIES:])] if track.number else []

    def review(self, track: Kind) -> Kind | None:
        """Confirm, link or drop a tentative track that was just heard. Returns the one that has its entries."""
        if track.score < 0:
            self.alive.remove(track)
            return None
        if track.score < LASTING_SCORE:
            return track
        if old := self._predecessor(track):
            self.alive.remove(track)
            old.take_over(track)
            old.score, track = old.score + track.score, old
        if track.number or track.score < CONFIRMING_SCORE:
            return track
        if len(self.confirmed) >= self.sources:  # only a source that has fallen silent gives up its place
            oldest = min(self.confirmed, key=lambda other: other.heard)
            self.alive.remove(track if oldest.is_held(track.heard) else oldest)
            if track not in self.alive:
                return None
        if old := self._last_heard_there(track, self.ended):
            self.ended.remove(old)
        track.number = old.number if old else self.numbered + 1
        self.numbered = max(self.numbered, track.number)
        return track

    def _last_heard_there(self, track: Kind, others: Iterable[Kind]) -> Kind | None:
        apart = {old: self.apart(track, old) for old in others if old.heard < track.born}
        return min(apart, key=apart.__getitem__) if apart and min(apart.values()) < 1 else None

    def _predecessor(self, track: Kind) -> Kind | None:
        old = self._last_heard_there(track, [*self.confirmed, *self.ended])
        if old and (old in self.ended or track.score >= REJOINING_SCORE):
            return None if old in self.ended else old
        odds = {
            old: continues(track.filter, old.filter) - (0 if old.number else TENTATIVE_LINK)
            for old in self.alive
            if old.heard < track.born
            and old.score >= LASTING_SCORE
            and (track.score >= REJOINING_SCORE if old.number else not old.is_held(track.heard))
        }
        return max(odds, key=odds.__getitem__) if odds and max(odds.values()) > 0 else None


def patience(interval: float) -> float:
    """The seconds unheard after which a confirmed track ends, if it is usually heard at this ``interval``."""
    return max(PAUSE, ENDING_INTERVALS * interval)


def continues(new: Filter, old: Filter) -> float:
    """The log odds, from its position and velocity, that a track is the ``old`` source and not a new one."""
    if new.far != old.far:
        return -math.inf
    dims, size, predicted = new.dims, 2 * new.dims, old.predict(new.time)
    models = np.arange(len(predicted.weights))
    weights = MODEL_CHANGE ** np.abs(models - models[:, None]) @ predicted.weights
    predicted = Mixture(weights / weights.sum(), predicted.means, predicted.covariances)
    # A new source could be anywhere in its range, or in any direction, with any velocity that a filter starts from.
    # The old one may also have turned, or been misled by echoes, and so be anywhere within its reach.
    spreads = (old, old.top_speed * (new.time - old.time)), (new, new.reach / (1 if new.far else 3))
    turned, anyone = (
        Filter(new.time, one.state.mean[:dims], spread**2 * np.eye(dims), new.top_speed, new.far).state
        for one, spread in spreads
    )
    mean, covariance = new.state.mean[:size], new.state.covariance[:size, :size]
    same, after_turn, other = (
        state.updated(mean - state.mean[:size], np.eye(size, len(state.mean)), covariance).evidence
        for state in (predicted, turned, anyone)
    )
    return float(np.logaddexp(same, after_turn + math.log(MODEL_CHANGE))) - other
