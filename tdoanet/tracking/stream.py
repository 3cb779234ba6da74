"""Tracks from sound: as it comes, or with hindsight."""

import math
from collections.abc import Iterable, Iterator
from dataclasses import replace
from itertools import groupby
from typing import Unpack

import numpy as np
import torch

from tdoanet.diagnosis import Diagnosis
from tdoanet.inputs import Array, Band, as_real, positive
from tdoanet.localize.locate import checked_sources
from tdoanet.localize.measurement import Estimator
from tdoanet.model import Deployment, Knowledge
from tdoanet.networks.contract import as_delay_network
from tdoanet.solvers import EventTable
from tdoanet.solvers.estimates import Estimates
from tdoanet.tracking.associator import Found, SoundTrack
from tdoanet.tracking.follower import STEP, Follower
from tdoanet.tracking.measurement import Detection
from tdoanet.tracking.smoother import Nodes, smooth
from tdoanet.tracking.tracks import Tracks, report
from tdoanet.tracking.watch import Watch

SHORTEST_WINDOW = 64  # samples
LONGEST_WINDOW = 5.0  # s
HELD_BACK = 16.0  # s of a recording that may wait for its diagnosis
AFTER_LAST = 0.5  # s for which a track's rows go on, where hindsight shows that it was never heard again


class Tracker:
    """Follows sources through sound that comes a block at a time, in constant memory.

    The arguments are those of `track`. A block may have any length. A row comes as soon as its sound has reached every
    sensor and its window is over, and it is never revised.

    >>> from tdoanet.simulation.moving import simulate_moving
    >>> scene = simulate_moving(seconds=4)
    >>> tracker = Tracker(scene.sensors, scene.sample_rate, speed=scene.speed)
    >>> for block in scene.signals.split(1600, 1):
    ...     rows = tracker.push(block)
    >>> rows.track.tolist(), rows.ok.tolist()
    ([1, 2], [True, True])
    """

    def __init__(
        self,
        sensors: Array | Deployment,
        sample_rate: float,
        *,
        window: float | None = None,
        sources: int | None = None,
        method: str | torch.nn.Module = "auto",
        band: Band = None,
        **known: Unpack[Knowledge],
    ) -> None:
        rate, deployment = positive(sample_rate, "sample_rate", "hertz"), Deployment.of(sensors, **known).frozen()
        if deployment.batch or deployment.count < 2 or not deployment.sensors.isfinite().all():
            raise ValueError(
                "Sound is tracked with one set of two or more sensors, all at known positions, "
                f"got the shape {(*deployment.batch, deployment.count, deployment.dims)}."
            )
        if (seconds := STEP if window is None else positive(window, "window", "seconds")) * rate < SHORTEST_WINDOW:
            raise ValueError(f"window {seconds:g} is too short: give at least {SHORTEST_WINDOW / rate:.3g} seconds.")
        if seconds > LONGEST_WINDOW:
            raise ValueError(
                f"window {seconds:g} is too long for live sound: give at most {LONGEST_WINDOW:g} seconds, or record it."
            )
        # The network attends to one source, and a birth is about the others.
        estimator = Estimator(rate, "scot" if method == "auto" else method, band)
        if estimator.is_learned:
            as_delay_network(estimator.model)  # which refuses it
        estimator.delays(torch.zeros(2, SHORTEST_WINDOW), 0.0)  # which checks the method and the band
        self.deployment = deployment
        self._follower = Follower(deployment, estimator, window, checked_sources(sources, math.inf))
        self.window, heard = self._follower.window.seconds, self._follower.model.deployment
        # The bounds still say on which side of a compact array its sources are.
        bounds = deployment.on_cpu() if heard.dims == deployment.dims else heard
        self._heard = replace(heard, low=bounds.low, high=bounds.high)
        self._flat = self._heard.flatten(())
        self._watch = Watch(heard, rate)
        self._reasons: dict[int, int] = {}
        self._none = Tracks.unanswered(0, deployment.dims, deployment.count)

    @property
    def diagnosis(self) -> Diagnosis:
        """What the first seconds of sound showed to be wrong. The sensors that it blames are not used."""
        return self._watch.diagnosis

    def push(self, block: Array) -> Tracks:
        """The rows that these ``(sensors, samples)`` complete. Their times count from the first block's start."""
        parts, rest, watch = [self._none], self._checked(block), self._watch
        while rest.shape[1]:
            part, rest = np.split(rest, [watch.due - watch.heard], 1)
            parts.append(self.diagnosis.judged(self._rows(self._followed(part))))
            muted = watch.muted
            watch.hear(part)
            if watch.muted != muted:  # what was followed so far rests on those sensors
                self._follower.manager.alive.clear()
        return parts[-1] if len(parts) < 3 else Tracks.join(parts)

    def _followed(self, samples: np.ndarray) -> Iterator[tuple[float, Found]]:
        is_used = np.isin(np.arange(len(samples)), muted, invert=True) if (muted := self._watch.muted) else None
        return self._follower.push(samples if is_used is None else samples * is_used[:, None])

    def _watched(self, blocks: Iterable[Array]) -> Iterator[np.ndarray]:
        """The same samples, of which the first are held back until the deployment has been judged."""
        watch, held = self._watch, list[np.ndarray]()
        for rest in map(self._checked, blocks):
            while rest.shape[1]:
                part, rest = np.split(rest, [watch.due - watch.heard], 1)
                watch.hear(part)
                held.append(part)
                if watch.is_settled or watch.heard > HELD_BACK * watch.rate:
                    yield from held
                    held.clear()
        watch.look()
        yield from held

    def close(self) -> Tracks:
        """The rows that were still waiting for samples."""
        return self.diagnosis.judged(self._rows(self._follower.push(None)))

    def smooth(self, blocks: Iterable[Array]) -> Iterator[Tracks]:
        """In place of `push`: each track of the whole stream once it has ended, fitted with hindsight."""
        follower, waiting = self._follower, list[SoundTrack]()
        follower.hindsight = True

        def ended(steps: Iterable[object]) -> Iterator[SoundTrack]:
            for _ in steps:
                waiting.extend(track for track in follower.manager.confirmed if track not in waiting)
                for track in [track for track in waiting if track not in follower.manager.alive]:
                    waiting.remove(track)
                    yield track

        for block in self._watched(blocks):
            yield from map(self._smoothed, ended(self._followed(block)))
        yield from map(self._smoothed, [*ended(follower.push(None)), *waiting])
        yield self._none

    def _checked(self, block: Array) -> np.ndarray:
        samples, count = as_real(block, "signals"), self.deployment.count
        if samples.ndim != 2 or len(samples) != count:
            remedy = "Transpose them." if samples.shape[-1:] == (count,) else "Give one channel for each sensor."
            raise ValueError(
                f"signals must have shape ({count}, samples) for {count} sensors, got {tuple(samples.shape)}. {remedy}"
            )
        return samples.detach().to("cpu", torch.float32).nan_to_num(0, 0, 0).numpy()

    def _rows(self, steps: Iterable[tuple[float, Found]]) -> Tracks:
        model, manager, rows = self._follower.model, self._follower.manager, []
        for time, found in steps:
            for track in manager.confirmed:
                detection = found.get(track)
                for moment in [time] if track.clicking <= 0 else [] if detection is None else detection.clicks:
                    unheard, state = (moment - track.heard) / track.interval, self._state(track, moment, detection)
                    rows.append((track.number, moment, unheard, track.filter.far, *state))
        if not rows:
            return self._none
        order = torch.tensor([row[0] for row in rows]).argsort(stable=True)
        columns = (torch.from_numpy(np.array(column))[order] for column in zip(*rows, strict=True))
        numbers, times, unheard, far, position, velocity, covariance, noise, residuals = columns
        spare = (residuals.isfinite().sum(1) - 1).clamp(min=0)
        follows_on = (spare == 0) & (numbers.diff(prepend=numbers[:1] * 0) > 0)
        earlier = torch.tensor([self._reasons.get(number, -1) for number in numbers.tolist()]).where(follows_on, -1)
        paused, position = (spare == 0) & ~follows_on, model.to_site(position.numpy())
        estimates = Estimates(position, covariance, noise, far, torch.zeros_like(far), paused, earlier)
        tracks = report(self._flat, estimates, times, velocity, residuals, residuals.isfinite(), spare)
        reasons = self._reasons | dict(zip(numbers.tolist(), tracks.reason.tolist(), strict=True))
        self._reasons = {track.number: reasons.get(track.number, -1) for track in manager.confirmed}
        return self._emitted(replace(tracks, track=numbers).coasting(unheard)[order.argsort()])

    def _state(self, track: SoundTrack, time: float, detection: Detection | None) -> tuple[np.ndarray, ...]:
        """The position, the velocity, the position's covariance, and in seconds the noise and the residuals."""
        model, state, dims = self._follower.model, track.filter.predict(time), self._follower.model.dims
        residuals = np.full(model.count, np.nan)
        if detection is not None:
            residuals = detection.arrivals - model.ranges(track.filter.state.mean[:dims])
            residuals = (residuals - np.nanmean(residuals)) / model.speed
        noise = np.nanmean(track.entries[-1].detection.std) / model.speed
        return state.mean[:dims], state.mean[dims : 2 * dims], state.covariance[:dims, :dims], noise, residuals

    def _smoothed(self, track: SoundTrack) -> Tracks:
        follower, model, parts = self._follower, self._follower.model, list[Tracks]()
        runs = [list(run) for _, run in groupby(track.entries, lambda entry: entry.far)]
        clicking = 2 * sum(len(entry.detection.clicks) > 0 for entry in track.entries) > len(track.entries)
        for run, following in zip(runs, [*runs[1:], None], strict=True):
            detections, positions, far = zip(*run, strict=True)
            heard = np.array([detection.time for detection in detections])
            if clicking:
                times = np.sort(np.concatenate([detection.clicks for detection in detections]))
            else:
                end = min(heard[-1] + AFTER_LAST, follower.time(follower.step - 1))
                end = end if following is None else following[0].detection.time - follower.period
                first, last = max(heard[0], 0) // follower.period, max(end, heard[0]) // follower.period
                times = follower.time(np.arange(first, last + 1))
            if not len(times):
                continue
            node = np.searchsorted((times[1:] + times[:-1]) / 2, heard)
            arrivals, std = np.array([(one.arrivals, one.std) for one in detections]).swapaxes(0, 1) / model.speed
            start = model.to_site(np.column_stack([np.interp(times, heard, axis) for axis in np.array(positions).T]))
            table = EventTable.of(self._heard, arrivals=arrivals, std=std, std_dof=0, times=heard)
            parts += smooth(table, Nodes(times, start.numpy(), node, heard - times[node]), far[0], gridded=True)
        if not parts:
            return self._none
        tracks = self.diagnosis.judged(self._emitted(Tracks.join(parts)))
        return replace(tracks, track=torch.full_like(tracks.track, track.number))

    def _emitted(self, tracks: Tracks) -> Tracks:
        """From the clock on which sounds reach the sensors to that on which they leave, and in the caller's axes."""
        model, dims = self._follower.model, self.deployment.dims
        travel, later = (
            model.deployment.travel_times(tracks.position + seconds * tracks.velocity).mean(1).nan_to_num()
            for seconds in (0, self._follower.period)
        )
        doppler = 1 - (later - travel) / self._follower.period
        tracks = replace(tracks, time=tracks.time - travel, velocity=tracks.velocity / doppler[:, None])
        return tracks if dims == model.deployment.dims else tracks.in_the_plane()
