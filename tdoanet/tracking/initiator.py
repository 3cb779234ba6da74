"""Where new tracks start: in a sound that no track accounts for, unless that is an echo."""

import math
from collections import deque

import numpy as np
import torch

from tdoanet.estimators.common_mode import ECHO_TIME
from tdoanet.localize.association import associate
from tdoanet.localize.geometry import Geometry
from tdoanet.localize.grid_search import grid_search
from tdoanet.localize.likelihood import without
from tdoanet.localize.measurement import Estimator
from tdoanet.tracking.associator import CHANCE_ODDS, Associator, Found, SoundTrack
from tdoanet.tracking.bearings import BearingDetector
from tdoanet.tracking.manager import CONFIRMING_SCORE, TrackManager
from tdoanet.tracking.measurement import Detection
from tdoanet.tracking.steering import SteeredDetector

SEARCH_SECONDS, SEARCH_CROSSINGS = 0.2, 3.0  # The search of all space reads at least so many seconds, and crossings.
SEARCH_REST = 0.5  # s: the most that it rests between searches that find nothing besides the tracks
SEARCH_ODDS = 2.0  # log odds at which a place is worth a closer look. Confirmation is the real test
SURE_ODDS = 3.0  # for each pair: a sound so clear, with no other beside it, needs no more to be a source
ECHO_WINDOWS = 3  # A track that repeats another's sound in so many windows is its echo.
ECHO_HEIGHT = 3.5  # standard deviations by which an echo repeats its source, in the median window


class BearingInitiator:
    """For a compact array, which tries every direction at every step."""

    span = 0.0  # seconds before the present that it reads

    def __init__(self, detector: BearingDetector, associator: Associator, manager: TrackManager, period: float) -> None:
        self.detector, self.associator, self.manager, self.period = detector, associator, manager, period

    def probe(self, time: float, tentative: list[SoundTrack]) -> Found:
        """Update the tentative tracks with what the confirmed ones left."""
        found = self.associator.assign(time, tentative)
        self.associator.reserve(time, list(found.values()))
        return self.associator.update(found, self.detector.buffer.live)

    def initiate(self, time: float) -> Found:
        if time < self.detector.window.seconds:  # the start of a recording is an onset at every sensor
            return {}
        gated = self.detector.gated(time, None)
        best = self.detector.candidate(gated, self.associator.assigned[time])
        if best is None or best.log_odds < CHANCE_ODDS * self.detector.pairs:
            return {}
        detection, direction = self.detector.detect(gated, best), self.detector.scorer.directions[best.number]
        if self.associator.is_wired(detection):
            return {}
        track = SoundTrack(self.associator.model.start(detection, direction, far=True), time, time, self.period)
        if best.log_odds > SURE_ODDS * self.detector.pairs and not any(
            one.log_odds for one in self.associator.assigned[time]
        ):
            track.score = CONFIRMING_SCORE
        self.manager.alive.append(track)
        return self.associator.update({track: detection}, self.detector.buffer.live)


class SearchInitiator:
    """For sensors that are spread out, which search all of space as `locate` does, now and then."""

    def __init__(
        self,
        detector: SteeredDetector,
        associator: Associator,
        manager: TrackManager,
        period: float,
        estimator: Estimator,
        geometry: Geometry,
    ) -> None:
        self.detector, self.associator, self.manager, self.period = detector, associator, manager, period
        self.model, self.estimator, self.geometry = associator.model, estimator, geometry
        crossing = self.model.size / self.model.speed
        self.span = max(SEARCH_SECONDS, detector.window.seconds, SEARCH_CROSSINGS * crossing)
        self.longest_echo, self.searched, self.failures = crossing + ECHO_TIME, -math.inf, 0

    def probe(self, time: float, tentative: list[SoundTrack]) -> Found:
        """Update the tentative tracks with what the confirmed ones left, and see whether they follow echoes."""
        found = self.associator.assign(time, tentative)
        self.associator.reserve(time, list(found.values()))
        for track, detection in found.items():
            if self.associator.gain(detection) > 0:
                self._compare_with_others(track, detection, time)
        found = self.associator.update(found, self.detector.buffer.live)
        for track in found:
            if any(len(curves) > 1 and np.median(curves, 0).max() > ECHO_HEIGHT for curves in track.echoes.values()):
                track.score = -math.inf
        return found

    def initiate(self, time: float) -> Found:
        return self._reacquire(time) | self._search(time)

    def _reacquire(self, time: float) -> Found:
        """A clear sound in a lost track's gate starts a tentative track. Only its velocity will tell whose it is."""
        found: Found = {}
        lost = [track for track in self.manager.confirmed if not track.is_held(time)]
        for old, detection in self.associator.assign(time, lost).items():
            if self.associator.gain(detection) > 0:
                position, velocity = np.split(old.filter.predict(time).mean[: 2 * self.model.dims], 2)
                start = self.model.start(detection, position, velocity, old.filter.far)
                if (
                    latest := self.probe(time, [track := SoundTrack(start, time, time, self.period)])
                ) and track.score > 0:
                    self.manager.alive.append(track)
                    found |= latest
        return found

    def _search(self, time: float) -> Found:
        """Search the latest sound, and follow what it shows from where that sound begins."""
        rate, stop = self.estimator.sample_rate, self.detector.buffer.stop
        first, held = max(stop - round(self.span * rate), 0), [one for one in self.manager.alive if one.is_held(time)]
        rest = min(self.period * self.failures, SEARCH_REST) * bool(held)
        wait = max(self.span - self.longest_echo, SEARCH_SECONDS) + rest
        if time - self.searched < wait - self.period / 2 or stop - first < self.span * rate / 2:
            return {}
        self.searched, self.failures, middle = time, self.failures + 1, (first + stop) / 2 / rate
        known = [self.model.expect(track.filter.predict(middle))[0] for track in held]
        if (birth := self._likeliest_place(self.detector.buffer.read(first, stop), middle, known)) is None:
            return {}
        track, latest = SoundTrack(self.model.start(*birth), middle, middle, self.period), {}
        for earlier in [one for one in self.associator.assigned if one >= first / rate]:
            latest = self.probe(earlier, [track])
            if track.score < -CHANCE_ODDS:
                return {}
        if track.score <= 0:
            return {}
        self.manager.alive.append(track)
        self.failures = 0
        return latest

    def _likeliest_place(
        self, samples: np.ndarray, time: float, known: list[np.ndarray]
    ) -> tuple[Detection, np.ndarray] | None:
        """In ``(sensors, samples)``, without the peaks of the ``known`` arrivals."""
        model, geometry, device = self.model, self.geometry, self.geometry.sensors.device
        delays, likelihoods = self.estimator.likelihoods(torch.from_numpy(samples)[None].to(device), geometry)
        for arrivals in known:
            likelihoods = without(likelihoods, torch.from_numpy(arrivals / model.speed)[None].to(device), geometry)
        found = grid_search(likelihoods, geometry)
        if not (log_odds := found.log_odds.item()) > SEARCH_ODDS:
            return None
        heard = associate(delays, likelihoods, geometry, found.position)
        arrivals, std = (model.speed * values[0].cpu().numpy() for values in (heard.times, heard.std))
        position = model.from_site(found.position[0].cpu().numpy())
        if np.isfinite(arrivals).sum() <= model.dims:  # the peaks are smeared, so the place is all there is to go by
            arrivals, std = model.ranges(position), model.biases
        std = std.clip(model.speed / self.estimator.sample_rate)
        return Detection(time, arrivals, std, log_odds, np.zeros(0)), position

    def _compare_with_others(self, track: SoundTrack, detection: Detection, time: float) -> None:
        """Note how far a detection repeats the sound of each other track, at each delay."""
        for other in self.manager.alive:
            if other is not track and other.is_held(time):
                ours, theirs = track.filter.predict(time), other.filter.predict(time)
                curve = self.detector.repeats(time, ours, detection, theirs, self.longest_echo)
                track.echoes.setdefault(other, deque(maxlen=ECHO_WINDOWS)).append(curve)
