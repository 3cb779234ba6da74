"""Tracks from a stream of samples, a step at a time: prediction, detection, association, birth and death."""

import math
from collections import deque
from collections.abc import Iterator
from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np
import torch

from tdoanet.localize.geometry import Geometry
from tdoanet.localize.measurement import Estimator
from tdoanet.model import Deployment
from tdoanet.tracking import initiator
from tdoanet.tracking.bearings import BearingDetector
from tdoanet.tracking.buffer import Buffer
from tdoanet.tracking.initiator import Birth
from tdoanet.tracking.kalman import Filter, Mixture
from tdoanet.tracking.measurement import FAR, Detection, MeasurementModel
from tdoanet.tracking.spectra import Frames
from tdoanet.tracking.steering import CLICK_LENGTH, SteeredDetector

STEP = 0.1  # s between rows, and the default window
COMPACT_CYCLES, AUDIBLE = 8.0, 8000.0  # an array is compact if it is at most so many cycles across at so many hertz
SEARCH_WINDOW, SEARCH_CROSSINGS = 0.2, 3.0  # the search of all space reads at least so many seconds, and crossings
BRISK_TURN, BRISK_MACH = 0.5, 0.03  # a brisk source moves by this share of its range a second, but no faster than this
BIAS_SHARE = 0.25  # of the worst error of a path: the usual one
# Log odds grow with the pairs of sensors, so these are for each pair, up to as many as eight sensors have.
MOST_PAIRS = 28
DETECTED = 0.25  # for a detection inside a track's gate
CHANCE, BEST_HIT = 0.5, 1.0  # a tentative track's score gains what a detection has above the first, up to the second
CONFIRMED, REJOINED = 2.5, 1.5  # the scores at which it is a new source, and at which it may continue a lost one
LOST = 0.55  # s unheard, after which a track's gate is too wide to trust one detection in it
PAUSE = 6.0  # s unheard, after which a track ends
NEW = 0.03  # the odds that a source which appears is a new one, and not one that was lost
SURPRISE = 0.02  # the chance of each other model of motion, for a source that was lost
ECHO, ECHO_DELAY, ECHO_DRIFT = 3.5, 0.05, 0.001  # an echo: standard deviations; s beyond a crossing; s between hits
MOST_TENTATIVE = 3


@dataclass(eq=False)
class Track:
    filter: Filter
    heard: float  # s: the last detection, or the birth
    step: int  # the next one to be measured
    number: int = 0  # from 1; 0 while it is tentative
    detections: list[tuple[Detection, np.ndarray, bool]] = field(
        default_factory=list
    )  # each with its position, and far
    score: float = 0.0
    clicking: float = 0.0  # above 0 while most detections are clicks
    last_click: float = -math.inf
    echoes: dict[tuple["Track", bool], deque[np.ndarray]] = field(default_factory=dict)


class Follower:
    """``keep`` holds every confirmed track, with its detections, in ``tracks`` until the stream ends."""

    def __init__(self, deployment: Deployment, estimator: Estimator, window: float | None, sources: int | None) -> None:
        self.estimator, self.sources, self.keep, self.rate = (
            estimator,
            sources or math.inf,
            False,
            estimator.sample_rate,
        )
        self.device = deployment.sensors.device
        self.geometry = Geometry(deployment.flatten(()), 1)
        model = MeasurementModel(
            replace(deployment, **{name: value.detach().cpu() for name, value in deployment.tensors.items()})
        )
        crossing, top = model.size / model.speed, estimator.band[1] if estimator.band else min(self.rate / 2, AUDIBLE)
        self.compact = crossing * top <= COMPACT_CYCLES
        self.model = model = _for_bearings(model) if self.compact else model
        self.frames = Frames(self.rate, window or STEP, estimator.band)
        self.period = min(self.frames.window, STEP)
        self.biases = model.speed * np.hypot(
            self.geometry.stated_errors[0].cpu().numpy(), BIAS_SHARE * self.geometry.path_error.item()
        )
        # The samples of a step reach this far past its time: half a window, and the latest that a sensor may hear.
        spread = float(np.linalg.norm(model.sensors, axis=1).max() + np.abs(model.late).max() + 3 * self.biases.max())
        self.ahead = math.ceil(self.frames.offsets[-1] + 1.1 * spread / model.speed * self.rate) + 8
        self.span = max(SEARCH_WINDOW, self.frames.window, SEARCH_CROSSINGS * crossing)
        self.longest_echo = crossing + ECHO_DELAY
        self.buffer = Buffer(
            model.count,
            round((self.span + self.longest_echo + 3 * self.frames.window + STEP) * self.rate) + 3 * self.ahead,
        )
        self.detector: Any = (BearingDetector if self.compact else SteeredDetector)(model, self.buffer, self.frames)
        self.step, self.next_search, self.numbered = 0, 0.0, 0
        self.alive: list[Track] = []
        self.pairs = MOST_PAIRS if self.compact else min(math.comb(model.count, 2), MOST_PAIRS)

    def push(self, block: np.ndarray) -> Iterator[tuple[float, dict[Track, Detection]]]:
        """Each step that ``(sensors, samples)`` completes: its time, and what was detected in it."""
        for first in range(0, block.shape[1], size := math.ceil(self.period * self.rate)):
            self.buffer.append(block[:, first : first + size])
            while self.time(self.step) * self.rate + self.ahead <= self.buffer.stop:
                yield self._advance()

    def finish(self) -> Iterator[tuple[float, dict[Track, Detection]]]:
        while self.time(self.step) * self.rate < self.buffer.stop:
            yield self._advance()

    def time(self, step: int) -> float:
        return (step + 0.5) * self.period

    def _advance(self) -> tuple[float, dict[Track, Detection]]:
        time = self.time(self.step)
        found = self._associate(time, [track for track in self.alive if self._is_held(track, time)], [])
        if sum(not track.number for track in self.alive) < MOST_TENTATIVE:
            self._initiate(time, found)
        for track in [track for track in self.alive if not track.number]:
            if (continued := self._confirm(track)) and track in found:
                found[continued] = found.pop(track)
        self.alive = [
            track for track in self.alive if self._is_held(track, time) or (track.number and time - track.heard < PAUSE)
        ]
        self.step += 1
        return time, found

    def _is_held(self, track: Track, time: float) -> bool:
        """Whether a single detection may update it. Clicks come seldom, but no noise looks like one."""
        if track.clicking > 0:
            return time - track.heard < PAUSE
        return time - track.heard < LOST + (0 if track.detections else self.span)

    def _associate(self, time: float, tracks: list[Track], taken: list[Detection]) -> dict[Track, Detection]:
        """Greedy assignment: the surest detection first, and the others again without it. Confirmed tracks go first."""
        found: dict[Track, Detection] = {}
        for confirmed in (True, False):
            looks = {
                track: self.detector.look(time, track.filter.predict(time))
                for track in tracks
                if bool(track.number) == confirmed
            }
            while looks:
                others = [*taken, *found.values()]
                offers = {
                    track: offer
                    for track, look in looks.items()
                    if (offer := self.detector.detect(look, others, DETECTED * self.pairs))
                }
                if not offers:
                    break
                track = max(offers, key=lambda track: offers[track].log_odds)
                found[track], looks = offers[track], {other: looks[other] for other in offers if other is not track}
        for track, detection in found.items():
            if not track.number and not self.compact and detection.log_odds > CHANCE * self.pairs:
                self._compare(track, detection, time)
            found[track] = self._update(track, detection)
        return found

    def _update(self, track: Track, detection: Detection) -> Detection:
        clicks = detection.clicks[detection.clicks > track.last_click + CLICK_LENGTH]
        if track.detections and (
            detection.time - track.heard < self.period / 4
            or (len(detection.clicks) and not len(clicks) and track.clicking > 0)
        ):
            return detection._replace(clicks=clicks[:0])  # two windows heard the same sound
        state = self.model.update(track.filter.predict(detection.time), detection, track.filter.far)
        track.filter.accept(detection.time, state)
        track.heard, track.last_click = detection.time, clicks.max(initial=track.last_click)
        track.score += min(detection.log_odds / self.pairs - CHANCE, BEST_HIT)
        track.clicking = 0.9 * track.clicking + (1 if len(clicks) else -1)
        if track.number and not self.keep:
            track.detections.clear()
        track.detections.append((detection._replace(clicks=clicks), state.mean[: self.model.dims], track.filter.far))
        return track.detections[-1][0]

    def _initiate(self, time: float, found: dict[Track, Detection]) -> None:
        if self.compact:
            look = self.detector.look(time, None)
            if detection := self.detector.detect(look, list(found.values()), CHANCE * self.pairs):
                apart = np.nansum(np.square(self.detector.leads + self.model.late - detection.arrivals), 1)
                position = FAR * self.model.size * self.detector.directions[apart.argmin()]
                track = Track(self._filter(Birth(detection, position, True), 0.0), detection.time, 0)
                track.detections.append((detection, track.filter.state.mean[: self.model.dims], True))
                track.score = min(detection.log_odds / self.pairs - CHANCE, BEST_HIT)
                self.alive.append(track)
            return
        if time < self.next_search:
            return
        stop = min(round(time * self.rate) + self.ahead, self.buffer.stop)
        first = max(stop - round(self.span * self.rate), 0)
        if stop - first < self.span * self.rate / 2:
            return
        self.next_search, middle = (
            time + max(self.span - self.longest_echo, SEARCH_WINDOW) - self.period / 2,
            (first + stop) / 2 / self.rate,
        )
        known = [
            self.model.expect(track.filter.predict(middle))[0] for track in self.alive if self._is_held(track, time)
        ]
        signals = torch.from_numpy(self.buffer.read(first, stop)).to(self.device)
        with torch.inference_mode():
            birth = initiator.search(signals, middle, self.estimator, self.model, self.geometry, known)
        if birth is not None:
            track = Track(self._filter(birth, min(self.span, SEARCH_WINDOW) / 4), middle, 0)
            self.alive.append(track)
            for step in range(math.ceil(first / self.rate / self.period - 0.5), self.step + 1):
                taken = [
                    one
                    for other in self.alive
                    if other is not track
                    for one, _, _ in other.detections[-3:]
                    if abs(one.time - self.time(step)) < self.period
                ]
                found |= (
                    self._associate(self.time(step), [track], taken)
                    if step == self.step
                    else self._associate(self.time(step), [track], taken) and {}
                )
            if track.score <= 0:
                self.alive.remove(track)

    def _filter(self, birth: Birth, vagueness: float) -> Filter:
        """``vagueness`` is the error of the birth's time, in seconds."""
        model, (detection, position, far) = self.model, birth
        reach = max(float(np.linalg.norm(position)), model.size)
        brisk = BRISK_TURN * reach if far else min(BRISK_TURN * reach, BRISK_MACH * model.speed)
        born = Filter(detection.time, position, (reach / 2) ** 2 * np.eye(model.dims), brisk, far, self.biases, reach)
        state = model.update(born.state, detection, far)
        state.covariances[:, : model.dims, : model.dims] += (
            state.covariances[:, model.dims : 2 * model.dims, model.dims : 2 * model.dims] * vagueness**2
        )
        born.state = Mixture(state.weights, state.means, state.covariances)
        return born

    def _compare(self, track: Track, detection: Detection, time: float) -> None:
        """Gather the evidence that a tentative track is the echo of another, or that the other is its echo."""
        state = track.filter.predict(time)
        for other in self.alive:
            if other is track or not other.detections or not self._is_held(other, time):
                continue
            theirs = other.filter.predict(time)
            curve = self.detector.repeats(time, state, detection, theirs, self.longest_echo)
            block = max(1, round(ECHO_DRIFT * self.rate))
            curve = curve[: len(curve) // block * block].reshape(-1, block).max(1)
            track.echoes.setdefault((other, True), deque(maxlen=3)).append(np.maximum(curve[1:], curve[:-1]))

    def _confirm(self, track: Track) -> Track | None:
        """The track that goes on with a tentative one's detections, if they suffice: itself, or one that was lost."""
        if track.score < 0 or any(
            len(curves) > 1 and np.median(curves, 0).max() > ECHO for curves in track.echoes.values()
        ):
            self.alive.remove(track)
            return None
        if track.score < REJOINED:
            return None
        first = track.detections[0][0].time
        lost = {
            other: _continues(track.filter, other.filter)
            for other in self.alive
            if other.number and other.heard < first
        }
        is_full = sum(bool(other.number) for other in self.alive) >= self.sources
        if lost and (max(lost.values()) > 0 or (is_full and track.score >= CONFIRMED)):
            old = max(lost, key=lost.__getitem__)
            self.alive.remove(track)
            if lost[old] > 0:
                old.filter, old.heard, old.clicking, old.last_click = (
                    track.filter,
                    track.heard,
                    track.clicking,
                    track.last_click,
                )
                old.detections += track.detections
                return old
            self.alive[self.alive.index(old)], is_full = track, False  # the silent source gives up its place
        if track.score < CONFIRMED:
            return None
        if is_full:
            self.alive.remove(track)
            return None
        self.numbered = track.number = self.numbered + 1
        track.echoes.clear()
        return track


def _continues(new: Filter, old: Filter) -> float:
    """The log odds that a new track is a source that was lost, going by its position and velocity."""
    size, predicted = 2 * new.dims, old.predict(new.time)
    if new.far != old.far:
        return -math.inf
    unknown = Mixture(predicted.weights + SURPRISE, predicted.means, predicted.covariances)
    unknown.weights /= unknown.weights.sum()
    unknown = Mixture(unknown.weights, unknown.means, unknown.covariances)
    design = np.eye(size, len(unknown.mean))
    evidence = unknown.updated(
        (new.state.mean - unknown.mean)[:size], design, new.state.covariance[:size, :size]
    ).evidence
    return evidence - math.log(NEW) + new.dims * math.log(4 * new.renewal * new.brisk)


def _for_bearings(model: MeasurementModel) -> MeasurementModel:
    """A compact array knows nothing of ranges, and a flat one also hears sources above its plane."""
    sensors = model.deployment.sensors
    if sensors.shape[1] == 2 and np.linalg.matrix_rank(model.sensors, 0.02 * model.size) == 2:
        sensors = torch.nn.functional.pad(sensors, (0, 1))
    return MeasurementModel(replace(model.deployment, sensors=sensors, height=None, low=None, high=None))
