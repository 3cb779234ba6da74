"""Tracks from a stream of samples, a step at a time: prediction, detection, association, birth and death.

A new track is tentative, and a sequential test on its detections confirms or drops it. A confirmed track is held while
it is heard, is lost in a pause, and ends unless a new track turns out to continue it. Times are those at which sounds
reach the sensors, on average.
"""

import math
from collections import deque
from collections.abc import Iterator
from dataclasses import dataclass, field, replace
from itertools import combinations
from typing import Any, NamedTuple

import numpy as np
import torch

from tdoanet.localize.geometry import Geometry
from tdoanet.localize.measurement import Estimator
from tdoanet.model import Deployment
from tdoanet.tracking import clicks, initiator
from tdoanet.tracking.bearings import MOST_CYCLES, BearingDetector
from tdoanet.tracking.buffer import Buffer
from tdoanet.tracking.kalman import Filter
from tdoanet.tracking.measurement import Detection, MeasurementModel
from tdoanet.tracking.spectra import Frames
from tdoanet.tracking.steering import SteeredDetector

STEP = 0.1  # s between rows, and the default window
COMPACT_CYCLES, AUDIBLE = 8.0, 8000.0  # without a band, a compact array is at most so many cycles across at so many Hz
SEARCH_WINDOW, SEARCH_CROSSINGS = 0.2, 3.0  # the search of all space reads at least so many seconds, and crossings
SEARCH_REST = 0.5  # s: the most that it rests between searches that find nothing besides the tracks
BIAS_SHARE = 0.25  # of the worst error of a path: the usual one
# Log odds grow with the pairs of sensors, so the next ones are for each pair, up to as many as eight sensors have.
MOST_PAIRS = 28
FEWEST_PAIRS = 14  # that a compact array counts as, since chance gives its bins some odds however few the sensors
DETECTED = 0.4  # for a detection inside a track's gate
CHANCE, BEST_HIT = 0.5, 1.0  # a tentative track's score gains what a detection has above the first, up to the second
CONFIRMED, REJOINED = 2.5, 1.5  # the scores at which it is a new source, and at which it may continue a lost one
SURE = 0.9  # the score from which it outlasts a pause, since some sources only ever make short sounds
LINK = 2.0  # log odds against two tentative tracks being one source, since either may be false
SAME = 5.0  # log odds at which two tracks that are never heard at once are one source
MOST_TENTATIVE = 3
LOST, PAUSE = 0.55, 6.0  # s unheard: until the gate is too wide to trust one detection in it, and until the track ends
ECHO, ECHO_HITS = 3.5, 3  # standard deviations by which an echo repeats its source, in the median of so many windows
PRECURSOR = 0.85  # of a click's level: what comes before it as loud as this is no echo of an earlier click
ECHO_DELAY = 0.05  # s beyond a crossing of the array, by which an echo may follow
MEETING = 0.03  # of its range: how near to another track one may be traced back
CHECK = 10  # steps between checks of whether two tracks follow one source, and of whether a range can be seen


class Entry(NamedTuple):
    """A detection that a track accepted."""

    detection: Detection
    position: np.ndarray
    far: bool


@dataclass(eq=False)
class Track:
    filter: Filter
    heard: float  # s: the last detection, or the birth
    number: int = 0  # from 1; 0 while it is tentative
    entries: list[Entry] = field(default_factory=list)
    score: float = 0.0
    clicking: float = 0.0  # above 0 while most detections are clicks
    last_click: float = -math.inf
    precursors: deque[np.ndarray] = field(default_factory=lambda: deque(maxlen=ECHO_HITS))
    echoes: dict["Track", deque[np.ndarray]] = field(default_factory=dict)

    def take_over(self, later: "Track") -> None:
        """Go on as a ``later`` track of the same source did."""
        later.filter.resume(self.filter)
        self.filter, self.heard, self.entries = later.filter, later.heard, self.entries + later.entries
        self.clicking, self.last_click = later.clicking, later.last_click

    def is_echo(self) -> bool:
        return any(len(curves) > 1 and np.median(curves, 0).max() > ECHO for curves in self.echoes.values())


Found = dict[Track, Detection]


class Follower:
    """With ``keep`` set, tracks keep all their entries, and else only the last few."""

    def __init__(self, deployment: Deployment, estimator: Estimator, window: float | None, sources: int | None) -> None:
        self.estimator, self.rate = estimator, estimator.sample_rate
        self.sources, self.keep = sources or math.inf, False
        self.geometry, rate = Geometry(deployment.flatten(()), 1), estimator.sample_rate
        model = MeasurementModel(deployment.on_cpu())
        crossing = model.size / model.speed
        band = estimator.band
        self.compact = (
            crossing * band[1] <= MOST_CYCLES if band else crossing * min(rate / 2, AUDIBLE) <= COMPACT_CYCLES
        )
        self.model = model = _for_bearings(model) if self.compact else model
        self.frames = Frames(rate, window or STEP, estimator.band)
        self.period = min(self.frames.window, STEP)
        self.pairs = min(max(math.comb(model.count, 2), FEWEST_PAIRS * self.compact), MOST_PAIRS)
        errors = self.geometry.stated_errors[0].cpu().numpy(), BIAS_SHARE * self.geometry.path_error.item()
        self.biases = model.speed * np.hypot(*errors)
        # A step needs samples this far past its time: half a window, and the latest that a sensor may hear.
        spacings = np.linalg.norm(model.sensors[:, None] - model.sensors, axis=2)
        latest = spacings.mean(1) + np.abs(model.late) + 3 * self.biases
        self.ahead = math.ceil(self.frames.offsets[-1] + latest.max() / model.speed * rate) + 8
        self.span = max(SEARCH_WINDOW, self.frames.window, SEARCH_CROSSINGS * crossing)
        self.longest_echo = crossing + ECHO_DELAY
        kept = PAUSE + self.span + self.longest_echo + 4 * self.frames.window
        self.buffer = Buffer(model.count, round(kept * rate) + 3 * self.ahead)
        self.memory = math.ceil(self.buffer.keep / rate / self.period)  # steps
        self.detector: Any = (BearingDetector if self.compact else SteeredDetector)(model, self.buffer, self.frames)
        self.step, self.numbered, self.searched, self.failures = 0, 0, -math.inf, 0
        self.alive: list[Track] = []
        self.twins: set[tuple[Track, Track]] = set()
        self.claims: dict[float, list[Detection]] = {}  # at recent times, the arrivals that no other track may take

    def push(self, block: np.ndarray) -> Iterator[tuple[float, Found]]:
        """Each step that ``(sensors, samples)`` completes: its time, and what was detected in it."""
        for first in range(0, block.shape[1], size := math.ceil(self.period * self.rate)):
            self.buffer.append(block[:, first : first + size])
            while self.time(self.step) * self.rate + self.ahead <= self.buffer.stop:
                yield self._advance()

    def finish(self) -> Iterator[tuple[float, Found]]:
        while self.time(self.step) * self.rate < self.buffer.stop:
            yield self._advance()

    def time(self, step: Any) -> Any:
        return (step + 0.5) * self.period

    def _advance(self) -> tuple[float, Found]:
        time = self.time(self.step)
        found = self._associate(time)
        if sum(not track.number and self._is_held(track, time) for track in self.alive) < MOST_TENTATIVE:
            for initiate in [self._initiate_bearing] if self.compact else [self._reacquire, self._initiate]:
                initiate(time, found)
        for track in [track for track in self.alive if not track.number and self._is_recent(track, time)]:
            if track in self.alive and (continued := self._confirm(track)) and track in found:
                found[continued] = found.pop(track)
        if self.step % CHECK == 0:
            self._merge(time)
            for track in () if self.compact else self.alive:
                self._check_range(track)
        self.alive = [
            track
            for track in self.alive
            if time - track.heard < (PAUSE if track.score >= SURE or track.clicking > 0 else LOST)
        ]
        self.step += 1
        return time, found

    def _is_held(self, track: Track, time: float) -> bool:
        """Whether even a faint detection may update it. Clicks come seldom, but no noise looks like one."""
        return abs(time - track.heard) < (PAUSE if track.clicking > 0 else LOST)

    def _is_recent(self, track: Track, time: float) -> bool:
        return time - track.heard < self.span + self.period

    def _associate(self, time: float) -> Found:
        """Confirmed tracks go first. On a compact array, even a lost one keeps others from what it predicts better."""
        held = [track for track in self.alive if self._is_held(track, time)]
        rivals = [track for track in (self.alive if self.compact else held) if track.number]
        found = {track: detection for track, detection in self._assign(time, rivals, []).items() if track in held}
        if self.compact and len(rivals) > 1:
            expected = {track: self.model.expect(track.filter.predict(time))[0] for track in rivals}
            for track, detection in found.items():
                found[track] = self.detector.blurred(
                    detection, [expected[other] for other in rivals if other is not track]
                )
        self.claims[time] = [found.get(track) or self._expected(track, time) for track in held if track.number]
        if len(self.claims) > self.memory:
            del self.claims[next(iter(self.claims))]
        found = {track: kept for track, detection in found.items() if (kept := self._update(track, detection))}
        return found | self._try(time, [track for track in held if not track.number])

    def _expected(self, track: Track, time: float) -> Detection:
        arrivals = self.model.expect(track.filter.predict(time))[0]
        return Detection(time, arrivals, self.biases, 0.0, np.zeros(0))

    def _reacquire(self, time: float, found: Found) -> None:
        """A clear sound in a lost track's gate starts a tentative track. Only its velocity will tell whose it is."""
        lost = [track for track in self.alive if track.number and not self._is_held(track, time)]
        for old, detection in self._assign(time, lost, self.claims[time]).items():
            if detection.log_odds > CHANCE * self.pairs:
                position, velocity = np.split(old.filter.predict(time).mean[: 2 * self.model.dims], 2)
                track = Track(
                    initiator.start(self.model, detection, position, self.biases, old.filter.far).moving(velocity), time
                )
                if (latest := self._try(time, [track])) and track.score > 0:
                    self.alive.append(track)
                    found |= latest

    def _try(self, time: float, tentative: list[Track]) -> Found:
        found = self._assign(time, tentative, self.claims[time])
        self.claims[time] += found.values()
        for track, detection in found.items():
            if not self.compact and detection.log_odds > CHANCE * self.pairs:
                for other, curve in self._echoes(track, detection, time).items():
                    track.echoes.setdefault(other, deque(maxlen=ECHO_HITS)).append(curve)
        found = {track: kept for track, detection in found.items() if (kept := self._update(track, detection))}
        for track, detection in found.items():
            if len(detection.clicks) and not self.compact:
                self._seek_direct(track, detection)
        return found

    def _seek_direct(self, track: Track, detection: Detection) -> None:
        """Start a track again if, at some sensors, each of its clicks follows one as loud at a steady delay.

        Echoes fit some place as well as the direct sound does, and where few sensors are spare, so may a mixture.
        """
        track.precursors.append(
            self.detector.precursors(track.filter.predict(detection.clicks[0]), detection, self.longest_echo)
        )
        steady = np.min(track.precursors, 0)
        if len(track.precursors) < ECHO_HITS or not (is_echo := steady.max(1) > PRECURSOR).any():
            return
        early = (
            self.model.speed * clicks.BLOCK * np.median(track.precursors, 0).clip(max=2 * steady).argmax(1) * is_echo
        )
        direct = detection._replace(
            arrivals=detection.arrivals - early, std=np.full_like(early, self.model.speed * clicks.DRIFT)
        )
        position = initiator.place(self.model, direct, self.biases)
        track.entries, track.score = [], -1 if position is None else CHANCE
        track.precursors.clear()
        track.echoes.clear()
        if position is not None:
            track.filter = initiator.start(self.model, direct, position, self.biases)

    def _assign(self, time: float, tracks: list[Track], taken: list[Detection]) -> Found:
        """Greedily: the surest detection first, and then the others again without it."""
        found: Found = {}
        looks = {track: self.detector.look(time, track.filter.predict(time)) for track in tracks}
        while looks:
            others, least = [*taken, *found.values()], DETECTED * self.pairs
            offers = {
                track: offer for track, look in looks.items() if (offer := self.detector.offer(look, others, least))
            }
            if not offers:
                break
            track = max(offers, key=lambda track: offers[track].log_odds)
            if detection := self.detector.detect(looks[track], offers.pop(track)):
                found[track] = detection
            looks = {other: looks[other] for other in offers}
        return found

    def _update(self, track: Track, detection: Detection) -> Detection | None:
        """Returns the detection, without the clicks that an earlier window had, unless it fails the gate."""
        new = detection.clicks[detection.clicks > track.last_click + clicks.LENGTH]
        is_old_click = track.clicking > 0 and len(detection.clicks) > 0 and not len(new)
        if track.entries and (is_old_click or detection.time - track.heard < self.period / 4):
            return detection._replace(clicks=new[:0])
        detection, predicted = detection._replace(clicks=new), track.filter.predict(detection.time)
        if track.entries:
            state, fits = self.model.update(predicted, detection, track.filter.far)
            if not fits:
                return None
            track.filter.accept(detection.time, state)
        else:  # the search's arrivals only led here, and are too blurred by the motion to be kept
            position, velocity = np.split(predicted.mean[: 2 * self.model.dims], 2)
            track.filter = initiator.start(self.model, detection, position, self.biases, track.filter.far).moving(
                velocity
            )
        track.heard, track.last_click = detection.time, new.max(initial=track.last_click)
        if not track.number:  # arrivals with none to spare fit some place whatever they are, and count against it
            is_checked = np.isfinite(detection.arrivals).sum() >= min(self.buffer.live, self.model.dims + 2)
            track.score += min(detection.log_odds / self.pairs - CHANCE, BEST_HIT if is_checked else -BEST_HIT)
        track.clicking = 0.9 * track.clicking + (1 if len(new) else -1)
        track.entries.append(Entry(detection, track.filter.state.mean[: self.model.dims].copy(), track.filter.far))
        if track.number and not self.keep:
            del track.entries[:-CHECK]
        return detection

    def _initiate_bearing(self, time: float, found: Found) -> None:
        look = self.detector.look(time, None)
        if offer := self.detector.offer(look, self.claims[time], CHANCE * self.pairs):
            detection = self.detector.detect(look, offer)
            track = Track(
                initiator.start(self.model, detection, self.detector.directions[offer.best], self.biases, True), time
            )
            self.alive.append(track)
            self._update(track, detection)
            found[track] = detection

    def _initiate(self, time: float, found: Found) -> None:
        """Search the latest sound, and follow what it shows from where that sound begins."""
        stop = min(round(time * self.rate) + self.ahead, self.buffer.stop)
        first = max(stop - round(self.span * self.rate), 0)
        held = [track for track in self.alive if self._is_held(track, time)]
        wait = max(self.span - self.longest_echo, SEARCH_WINDOW) + min(STEP * self.failures, SEARCH_REST) * bool(held)
        if time - self.searched < wait - self.period / 2 or stop - first < self.span * self.rate / 2:
            return
        self.searched, self.failures, middle = time, self.failures + 1, (first + stop) / 2 / self.rate
        known = [self.model.expect(track.filter.predict(middle))[0] for track in held]
        signals = torch.from_numpy(self.buffer.read(first, stop)).to(self.geometry.sensors.device)
        with torch.inference_mode():
            birth = initiator.search(signals, middle, self.estimator, self.model, self.geometry, known)
        if birth is None:
            return
        track = Track(initiator.start(self.model, *birth, self.biases), middle)
        for step in range(math.ceil(first / self.rate / self.period - 0.5), self.step + 1):
            latest = self._try(self.time(step), [track])
            if track.score < -CHANCE:
                return
        if track.score > 0:
            self.alive.append(track)
            self.failures = 0
            found |= latest

    def _echoes(self, track: Track, detection: Detection, time: float) -> dict[Track, np.ndarray]:
        """How far a detection repeats the sound of each other track, at each delay."""
        state = track.filter.predict(time)
        return {
            other: self.detector.repeats(time, state, detection, other.filter.predict(time), self.longest_echo)
            for other in self.alive
            if other is not track and self._is_held(other, time)
        }

    def _trace_back(self, track: Track) -> None:
        """With hindsight: follow a new track backwards, through the sound in which the search had not found it."""
        first, position, far = track.entries[0]
        velocity = track.filter.state.mean[self.model.dims : 2 * self.model.dims]
        past = Track(
            initiator.start(self.model, first, position, self.biases, far).moving(velocity),
            first.time,
            clicking=track.clicking,
        )
        dropped = self.buffer.stop - self.buffer.keep
        earliest = (dropped + 2 * self.ahead) / self.rate + self.frames.window if dropped > 0 else 0
        for step in range(round(first.time / self.period - 0.5) - 1, math.floor(earliest / self.period) - 1, -1):
            time = self.time(step)
            others = [
                entry
                for other in self.alive
                if other is not track
                for entry in other.entries[-self.memory :]
                if abs(entry.detection.time - time) < LOST
            ]
            position = past.filter.predict(time).mean[: self.model.dims]
            if not self._is_held(past, time + LOST) or any(
                np.linalg.norm(entry.position - position) < MEETING * past.filter.renewal for entry in others
            ):
                break
            detection = self._assign(time, [past], self.claims.get(time, [])).get(past)
            if detection and past.heard - detection.time > self.period / 4 and detection.log_odds > CHANCE * self.pairs:
                state, fits = self.model.update(past.filter.predict(detection.time), detection, past.filter.far)
                if fits:
                    past.filter.accept(detection.time, state)
                    detection = detection._replace(
                        clicks=detection.clicks[detection.clicks < past.heard - clicks.LENGTH]
                    )
                    past.heard = detection.time
                    track.entries.insert(0, Entry(detection, state.mean[: self.model.dims].copy(), past.filter.far))

    def _confirm(self, track: Track) -> Track | None:
        """The track that goes on with a tentative one's detections, if they suffice: itself, or one that was lost."""
        if track.score < 0 or track.is_echo():
            self.alive.remove(track)
            return None
        if track.score < SURE:
            return None
        confirmed, first = [other for other in self.alive if other.number], track.entries[0].detection.time
        lost = {
            other: initiator.continues(track.filter, other.filter) - (0 if other.number else LINK)
            for other in self.alive
            if other.heard < first
            and other.score >= SURE
            and (track.score >= REJOINED if other.number else not self._is_held(other, track.heard))
        }
        if lost and max(lost.values()) > 0:
            old = max(lost, key=lost.__getitem__)
            self.alive.remove(track)
            old.take_over(track)
            if old.number:
                return old
            old.score += track.score
            track = old
        if track.score < CONFIRMED:
            return track
        if len(confirmed) >= self.sources:  # only a source that has fallen silent gives up its place
            oldest = min(confirmed, key=lambda other: other.heard)
            self.alive.remove(track if self._is_held(oldest, track.heard) else oldest)
            if track not in self.alive:
                return None
        self.numbered = track.number = self.numbered + 1
        track.echoes.clear()
        if self.keep:
            self._trace_back(track)
        return track

    def _merge(self, time: float) -> None:
        """End the younger of two tracks that have shared one source's sounds between them at two checks in a row."""
        held = [track for track in self.alive if track.number and self._is_held(track, time)]
        before, self.twins = self.twins, set()
        for older, younger in combinations(sorted(held, key=lambda track: track.number), 2):
            since = time - CHECK * self.period
            times = [
                np.array([entry.detection.time for entry in track.entries[-CHECK:] if entry.detection.time > since])
                for track in (older, younger)
            ]
            if (np.abs(times[0] - times[1][:, None]) < self.period / 4).any() or younger not in self.alive:
                continue
            if initiator.continues(younger.filter, older.filter) < SAME:
                continue
            self.twins.add((older, younger))
            if (older, younger) in before:
                self.alive.remove(younger)
                del younger.entries[max(len(younger.entries) - len(times[1]), 1) :]

    def _check_range(self, track: Track) -> None:
        """Follow the position of a source that has come near, and only the direction of one that has gone far."""
        model, old = self.model, track.filter
        if (
            not track.entries
            or track.heard < self.time(self.step - CHECK)
            or not (old.far or initiator.lacks_range(old, model))
        ):
            return
        detection = track.entries[-1].detection
        position = initiator.place(model, detection, self.biases) if old.far else track.entries[-1].position
        if (
            position is not None
            and (new := initiator.start(model, detection, position, self.biases, not old.far)).far != old.far
        ):
            scale = np.linalg.norm(new.state.mean[: model.dims]) / np.linalg.norm(old.state.mean[: model.dims])
            track.filter = new.moving(scale * old.state.mean[model.dims : 2 * model.dims])


def _for_bearings(model: MeasurementModel) -> MeasurementModel:
    """A compact array knows nothing of ranges, and a flat one also hears sources above its plane."""
    sensors = model.deployment.sensors
    if sensors.shape[1] == 2 and model.seen == 2:
        sensors = torch.nn.functional.pad(sensors, (0, 1))
    return MeasurementModel(replace(model.deployment, sensors=sensors, height=None, low=None, high=None))
