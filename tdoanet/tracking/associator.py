"""Which track each sound of a window belongs to. Times are those at which sounds reach the sensors, on average."""

import math
from collections import deque
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple, Protocol, Self

import numpy as np

from tdoanet.tracking import clicks
from tdoanet.tracking.kalman import Mixture
from tdoanet.tracking.manager import PAUSE, RECENT_ENTRIES, Track
from tdoanet.tracking.measurement import Detection, MeasurementModel

# A detector's log odds grow with its pairs of sensors. For each pair, a detection inside a track's gate needs the first
# of these, and a tentative track's score gains what a detection has above the second, which chance can give.
DETECTION_ODDS, CHANCE_ODDS = 0.4, 0.5


class Entry(NamedTuple):
    """A detection that a track accepted."""

    detection: Detection
    position: np.ndarray
    far: bool


@dataclass(eq=False)
class SoundTrack(Track):
    entries: list[Entry] = field(default_factory=list)
    clicking: float = 0.0  # above 0 while most detections are clicks
    last_click: float = -math.inf
    echoes: dict["SoundTrack", deque[np.ndarray]] = field(default_factory=dict)

    def is_held(self, time: float) -> bool:
        """Clicks come seldom, but no noise looks like one."""
        return abs(time - self.heard) < PAUSE if self.clicking > 0 else super().is_held(time)

    def take_over(self, later: Self) -> None:
        super().take_over(later)
        self.clicking, self.last_click = later.clicking, later.last_click


Found = dict[SoundTrack, Detection]


class GatedDetector(Protocol):
    """Finds a source within a track's gate. ``pairs`` is how many pairs of sensors its log odds count as."""

    pairs: float

    def gated(self, time: float, state: Mixture) -> Any:
        """The window at ``time``, prepared for a track with this predicted state."""

    def candidate(self, gated: Any, others: Sequence[Detection]) -> Any:
        """The likeliest source in it besides the ``others``, with its ``log_odds``; or None."""

    def detect(self, gated: Any, candidate: Any) -> Detection | None:
        """That source's arrival at each sensor."""


class Associator:
    """``is_wired`` says of a detection whether it may be what is left of a signal that came by wire."""

    def __init__(
        self, model: MeasurementModel, detector: GatedDetector, is_wired: Callable[[Detection], bool], memory: int
    ) -> None:
        self.model, self.detector, self.is_wired, self.memory = model, detector, is_wired, memory
        self.assigned: dict[float, list[Detection]] = {}  # at recent times, the arrivals that no other track may take

    def assign(self, time: float, tracks: Sequence[SoundTrack]) -> Found:
        """Greedily, among what is not assigned yet: the surest detection first, and then the others without it."""
        found: Found = {}
        gates = {track: self.detector.gated(time, track.filter.predict(time)) for track in tracks}
        while gates:
            others, least = [*self.assigned.get(time, []), *found.values()], DETECTION_ODDS * self.detector.pairs
            candidates = {track: self.detector.candidate(gate, others) for track, gate in gates.items()}
            candidates = {track: one for track, one in candidates.items() if one and one.log_odds > least}
            if not candidates:
                break
            track = max(candidates, key=lambda track: candidates[track].log_odds)
            detection = self.detector.detect(gates[track], candidates.pop(track))
            if detection and not self.is_wired(detection):
                found[track] = detection
            gates = {other: gates[other] for other in candidates}
        return found

    def reserve(self, time: float, detections: list[Detection]) -> None:
        self.assigned.setdefault(time, []).extend(detections)
        if len(self.assigned) > self.memory:
            del self.assigned[next(iter(self.assigned))]

    def gain(self, detection: Detection) -> float:
        """What a detection adds to a tentative track's score. It is above 0 for one that chance would not give."""
        return min(detection.log_odds / self.detector.pairs - CHANCE_ODDS, 1)

    def update(self, found: Found, live: int) -> Found:
        """Those that pass their tracks' gates, without clicks that an earlier window had. ``live`` channels work."""
        return {track: kept for track, one in found.items() if (kept := self._update(track, one, live))}

    def _update(self, track: SoundTrack, detection: Detection, live: int) -> Detection | None:
        model, new = self.model, detection.clicks[detection.clicks > track.last_click + clicks.LENGTH]
        is_old_click = track.clicking > 0 and len(detection.clicks) > 0 and not len(new)
        if track.entries and (is_old_click or detection.time - track.heard < track.interval / 4):
            return detection._replace(clicks=new[:0])
        detection, predicted = detection._replace(clicks=new), track.filter.predict(detection.time)
        if track.entries:
            state, fits = model.update(predicted, detection, track.filter.far)
            if not fits:
                return None
            track.filter.accept(detection.time, state)
        else:  # the search's arrivals only led here, and are too blurred by the motion to be kept
            position, velocity = np.split(predicted.mean[: 2 * model.dims], 2)
            track.filter, track.born = model.start(detection, position, velocity, track.filter.far), detection.time
        track.heard, track.last_click = detection.time, new.max(initial=track.last_click)
        if not track.number:  # arrivals with none to spare fit some place whatever they are, and count against it
            track.score += (
                self.gain(detection) if np.isfinite(detection.arrivals).sum() >= min(live, model.dims + 2) else -1
            )
        track.clicking = (1 - 1 / RECENT_ENTRIES) * track.clicking + (1 if len(new) else -1)
        track.entries.append(Entry(detection, track.filter.state.mean[: model.dims].copy(), track.filter.far))
        return detection
