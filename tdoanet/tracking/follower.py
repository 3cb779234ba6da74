"""Tracks from a stream of samples, a step at a time: condition, associate, initiate, and review the tracks."""

import math
from collections.abc import Iterator
from itertools import combinations
from typing import Any

import numpy as np
import torch

from tdoanet.geometry import some_pairs
from tdoanet.localize.conditioning import condition_channels, is_at_once
from tdoanet.localize.directions import RESOLUTION, for_directions
from tdoanet.localize.geometry import Geometry
from tdoanet.localize.measurement import Estimator
from tdoanet.model import Deployment
from tdoanet.tracking import clicks
from tdoanet.tracking.associator import Associator, Entry, Found, SoundTrack
from tdoanet.tracking.bearings import MOST_CYCLES, BearingDetector
from tdoanet.tracking.buffer import TAPS, Buffer, StepWindow
from tdoanet.tracking.initiator import BearingInitiator, SearchInitiator
from tdoanet.tracking.kalman import OVERHEAD
from tdoanet.tracking.manager import LOST_INTERVALS, PAUSE, RECENT_ENTRIES, TrackManager, continues
from tdoanet.tracking.measurement import Detection, MeasurementModel
from tdoanet.tracking.steering import SteeredDetector

STEP = 0.1  # s between rows, and the default window
COMPACT_CYCLES, AUDIBLE = 8.0, 8000.0  # Without a band, a compact array is at most so many cycles across at so many Hz.
BIAS_SHARE = 0.25  # of the worst error of a path: the usual one
DUPLICATE_ODDS = 5.0  # log odds at which two tracks that are never heard at once are one source
MOST_TENTATIVE = 3
MEETING = 0.03  # of its range: how near to another track one may be traced back


class Follower:
    """With ``hindsight``, it waits for more sound at a time, and tracks keep all their entries."""

    def __init__(self, deployment: Deployment, estimator: Estimator, window: float | None, sources: int | None) -> None:
        links = some_pairs(deployment.count, deployment.sensors.device)
        self.rate, self.geometry = estimator.sample_rate, Geometry(deployment.flatten(()), 1, links)
        rate, geometry, crossing = self.rate, self.geometry, self.geometry.crossing.item()
        self.compact = crossing * min(rate / 2, AUDIBLE) <= COMPACT_CYCLES
        if estimator.band:
            self.compact = crossing * estimator.band[1] <= MOST_CYCLES
        errors = np.hypot(geometry.stated_errors[0].cpu().numpy(), BIAS_SHARE * geometry.path_error.item())
        heard = for_directions(deployment) if self.compact else deployment.on_cpu()
        self.model = model = MeasurementModel(heard, geometry.speed.item() * errors)
        self.window = StepWindow.of(window or STEP, rate, estimator.band)
        self.period, self.hindsight = min(self.window.seconds, STEP), False
        # A step needs samples this far past its time: half a window, and the latest that a sensor may hear.
        spacings = np.linalg.norm(model.sensors[:, None] - model.sensors, axis=2)
        latest = spacings.mean(1) + np.abs(model.late) + 3 * model.biases
        self.ahead = math.ceil(self.window.offsets[-1] + latest.max() / model.speed * rate) + TAPS
        keep = round((PAUSE + 4 * (crossing + max(self.window.seconds, STEP))) * rate) + 3 * self.ahead
        self.buffer, self.manager = Buffer(model.count, keep), TrackManager[SoundTrack](sources, self._apart)
        memory = math.ceil(keep / rate / self.period)
        self.initiator: BearingInitiator | SearchInitiator
        if self.compact:
            self.associator = Associator(
                model, bearings := BearingDetector(model, self.buffer, self.window), self._is_wired, memory
            )
            self.initiator = BearingInitiator(bearings, self.associator, self.manager, self.period)
        else:
            self.associator = Associator(
                model, steered := SteeredDetector(model, self.buffer, self.window), self._is_wired, memory
            )
            self.initiator = SearchInitiator(steered, self.associator, self.manager, self.period, estimator, geometry)
        self.step, self.wired_until = 0, -math.inf
        self.duplicates: set[tuple[SoundTrack, SoundTrack]] = set()
        self._raw, self._conditioned = np.zeros((model.count, 0), np.float32), np.zeros((model.count, 0), np.float32)
        self._raw_first = 0

    @torch.inference_mode()
    def push(self, block: np.ndarray | None) -> Iterator[tuple[float, Found]]:
        """Each step that ``(sensors, samples)`` completes: its time, and what was detected in it. None ends them."""
        self._raw = self._raw if block is None else np.concatenate([self._raw, block], 1)
        received = self._raw_first + self._raw.shape[1]
        while True:
            needed = self._stop(self.step) - self.buffer.stop
            if self._conditioned.shape[1] < needed:
                stop = self._stop(self.step + (RECENT_ENTRIES - 1) * self.hindsight)
                if received < stop and block is not None:
                    return
                self._condition(min(stop, received))
            if self.time(self.step) * self.rate >= received:
                return
            self.buffer.append(self._conditioned[:, :needed])
            self._conditioned = self._conditioned[:, needed:]
            yield self._advance()

    def time(self, step: Any) -> Any:
        return (step + 0.5) * self.period

    def _stop(self, step: int) -> int:
        """The samples that a step needs."""
        return math.ceil(self.time(step) * self.rate) + self.ahead

    def _condition(self, stop: int) -> None:
        """The samples up to ``stop``, each judged together with at least the two steps before it."""
        done, raw = self.buffer.stop + self._conditioned.shape[1], self._raw[:, : stop - self._raw_first]
        if stop <= done:
            return
        signals = torch.from_numpy(raw)[None].to(self.geometry.sensors.device)
        signals, _, wired = condition_channels(signals, self.rate, self.geometry)
        self._conditioned = np.concatenate([self._conditioned, signals[0, :, done - stop :].cpu().numpy()], 1)
        self.wired_until = self.wired_until if wired is None else stop / self.rate + PAUSE
        dropped = max(raw.shape[1] - round(2 * STEP * self.rate), 0)
        self._raw, self._raw_first = self._raw[:, dropped:], self._raw_first + dropped

    def _is_wired(self, detection: Detection) -> bool:
        """A compact array cannot tell a wire from a source straight overhead, and a wire is the likelier."""
        if (
            self.compact
            and len(self.model.widths) > 1
            and np.nanstd(detection.arrivals) < OVERHEAD * self.model.sensors.std()
        ):
            return True
        seconds = torch.from_numpy(detection.arrivals / self.model.speed)
        return detection.time < self.wired_until and bool(is_at_once(seconds, self.rate))

    def _apart(self, new: SoundTrack, old: SoundTrack) -> float:
        """The gap between their latest arrivals, over that of two places which the array can just tell apart."""
        recent = (np.array([entry.position for entry in one.entries[-RECENT_ENTRIES:]]) for one in (new, old))
        gaps = np.subtract(*(np.median(self.model.ranges(places), 0) for places in recent))
        return float(np.linalg.norm(gaps - gaps.mean()) / (RESOLUTION / 2 * self.model.widths[0]))

    def _advance(self) -> tuple[float, Found]:
        time, manager = self.time(self.step), self.manager
        found = self._associate(time)
        found |= self.initiator.probe(time, [one for one in manager.alive if not one.number and one.is_held(time)])
        if sum(not track.number and track.is_held(time) for track in manager.alive) < MOST_TENTATIVE:
            found |= self.initiator.initiate(time)
        for track in [
            one for one in manager.alive if not one.number and time - one.heard < self.initiator.span + 2 * self.period
        ]:
            if track in manager.alive and (continued := manager.review(track)):
                found |= {continued: found.pop(track)} if track in found else {}
                if continued is track and track.number:
                    continued.echoes.clear()
                    self._trace_back(continued)
        if self.step % RECENT_ENTRIES == 0:
            self._merge_duplicates(time)
            for track in () if self.compact else manager.alive:
                self._check_range(track)
            for track in () if self.hindsight else manager.confirmed:
                del track.entries[:-RECENT_ENTRIES]
        manager.delete(time)
        self.step += 1
        return time, found

    def _associate(self, time: float) -> Found:
        """For the confirmed tracks. On a compact array, even a lost one keeps others from what it predicts better."""
        held = [track for track in self.manager.confirmed if track.is_held(time)]
        rivals, detector = self.manager.confirmed if self.compact else held, self.associator.detector
        found = {track: one for track, one in self.associator.assign(time, rivals).items() if track in held}
        expected = {
            track: self.model.expect(track.filter.predict(time))[0]
            for track in rivals
            if len(rivals) > 1 or track not in found
        }
        if isinstance(detector, BearingDetector):
            for track, detection in found.items():
                found[track] = detector.blurred(detection, [expected[other] for other in rivals if other is not track])
        unheard = [
            Detection(time, expected[one], self.model.biases, 0.0, np.zeros(0)) for one in held if one not in found
        ]
        self.associator.reserve(time, [*found.values(), *unheard])
        return self.associator.update(found, self.model.count)

    def _trace_back(self, track: SoundTrack) -> None:
        """With hindsight: follow a new track backwards, through the sound in which the search had not found it."""
        if not self.hindsight:
            return
        (first, position, far), dims, lost = track.entries[0], self.model.dims, LOST_INTERVALS * self.period
        start = self.model.start(first, position, track.filter.state.mean[dims : 2 * dims], far)
        past = SoundTrack(start, first.time, first.time, self.period, clicking=track.clicking)
        dropped = self.buffer.stop - self.buffer.keep
        earliest = (dropped + 2 * self.ahead) / self.rate + self.window.seconds if dropped > 0 else 0
        others = [
            entry for one in self.manager.alive if one is not track for entry in one.entries[-self.associator.memory :]
        ]
        for step in range(round(first.time / self.period - 0.5) - 1, math.floor(earliest / self.period) - 1, -1):
            time = self.time(step)
            position = past.filter.predict(time).mean[:dims]
            apart = [
                np.linalg.norm(entry.position - position) for entry in others if abs(entry.detection.time - time) < lost
            ]
            if not past.is_held(time + lost) or min(apart, default=math.inf) < MEETING * past.filter.reach:
                break
            detection = self.associator.assign(time, [past]).get(past)
            if detection and past.heard - detection.time > self.period / 4 and self.associator.gain(detection) > 0:
                state, fits = self.model.update(past.filter.predict(detection.time), detection, past.filter.far)
                if fits:
                    past.filter.accept(detection.time, state)
                    earlier = detection.clicks[detection.clicks < past.heard - clicks.LENGTH]
                    past.heard = detection.time
                    track.entries.insert(
                        0, Entry(detection._replace(clicks=earlier), state.mean[:dims], past.filter.far)
                    )

    def _merge_duplicates(self, time: float) -> None:
        """End the younger of two tracks that have shared one source's sounds between them at two checks in a row."""
        held = sorted((one for one in self.manager.confirmed if one.is_held(time)), key=lambda track: track.number)
        before, self.duplicates, since = self.duplicates, set(), time - RECENT_ENTRIES * self.period
        for older, younger in combinations(held, 2):
            recent = (
                np.array([entry.detection.time for entry in one.entries[-RECENT_ENTRIES:]]) for one in (older, younger)
            )
            theirs, own = (times[times > since] for times in recent)
            if (np.abs(theirs - own[:, None]) < self.period / 4).any() or younger not in self.manager.alive:
                continue
            if continues(younger.filter, older.filter) >= DUPLICATE_ODDS:
                self.duplicates.add((older, younger))
                if (older, younger) in before:
                    self.manager.alive.remove(younger)
                    del younger.entries[max(len(younger.entries) - len(own), 1) :]

    def _check_range(self, track: SoundTrack) -> None:
        """Follow the position of a source that has come near, and only the direction of one that has gone far."""
        model, old, dims = self.model, track.filter, self.model.dims
        if (
            not track.entries
            or track.heard < self.time(self.step - RECENT_ENTRIES)
            or not (old.far or model.lacks_range(old))
        ):
            return
        detection, position, _ = track.entries[-1]
        place = model.place(detection) if old.far else position
        if place is not None and (new := model.start(detection, place, far=not old.far)).far != old.far:
            scale = np.linalg.norm(new.state.mean[:dims]) / np.linalg.norm(old.state.mean[:dims])
            track.filter = new.moving(scale * old.state.mean[dims : 2 * dims])
