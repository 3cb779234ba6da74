"""Tracks from sound: as it comes, or with hindsight."""

import math
from collections.abc import Iterable, Iterator
from dataclasses import replace
from itertools import groupby
from numbers import Integral
from typing import Unpack

import numpy as np
import torch

from tdoanet.inputs import Array, Band, as_real, positive
from tdoanet.localize.measurement import Estimator
from tdoanet.model import Deployment, Knowledge
from tdoanet.solvers.joint.table import Table
from tdoanet.tracking.follower import Follower, Found, Track
from tdoanet.tracking.measurement import Detection
from tdoanet.tracking.smoother import Nodes, Noise, smooth
from tdoanet.tracking.tracks import Estimates, Tracks, report

SHORTEST_WINDOW = 64  # samples
LONGEST_WINDOW = 5.0  # s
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
        rate, deployment = positive(sample_rate, "sample_rate", "hertz"), Deployment.of(sensors, **known).at(None)
        if deployment.batch or deployment.count < 2 or not deployment.sensors.isfinite().all():
            raise ValueError(
                "Sound is tracked with one set of two or more sensors, all at known positions, "
                f"got the shape {(*deployment.batch, deployment.count, deployment.dims)}."
            )
        if window is not None and positive(window, "window", "seconds") * rate < SHORTEST_WINDOW:
            raise ValueError(f"window {window:g} is too short: give at least {SHORTEST_WINDOW / rate:.3g} seconds.")
        if window is not None and window > LONGEST_WINDOW:
            raise ValueError(
                f"window {window:g} is too long for a source that moves: give at most {LONGEST_WINDOW:g} seconds."
            )
        check_sources(sources)
        # The network attends to one source, and a birth is about the others.
        estimator = Estimator(rate, "scot" if method == "auto" else method, band)
        estimator.delays(torch.zeros(2, SHORTEST_WINDOW), 0.0)  # which checks the method and the band
        self.deployment, self._follower = deployment, Follower(deployment, estimator, window, sources)
        self.window = self._follower.frames.window
        self._reasons: dict[int, int] = {}
        self._none = Tracks.unanswered(0, deployment.dims, deployment.count)

    def push(self, block: Array) -> Tracks:
        """The rows that these ``(sensors, samples)`` complete. Their times count from the first block's start."""
        return self._rows(self._follower.push(self._checked(block)))

    def close(self) -> Tracks:
        """The rows that were still waiting for samples."""
        return self._rows(self._follower.finish())

    def smooth(self, blocks: Iterable[Array]) -> Iterator[Tracks]:
        """In place of `push`: each track of the whole stream once it has ended, fitted with hindsight."""
        follower, waiting = self._follower, list[Track]()
        follower.keep = True

        def ended(steps: Iterable[object]) -> Iterator[Track]:
            for _ in steps:
                waiting.extend(track for track in follower.alive if track.number and track not in waiting)
                for track in [track for track in waiting if track not in follower.alive]:
                    waiting.remove(track)
                    yield track

        for block in blocks:
            yield from map(self._smoothed, ended(follower.push(self._checked(block))))
        yield from map(self._smoothed, [*ended(follower.finish()), *waiting])
        yield self._none

    def _checked(self, block: Array) -> np.ndarray:
        samples, count = as_real(block, "signals"), self.deployment.count
        if samples.ndim != 2 or len(samples) != count:
            remedy = "Transpose them." if samples.shape[-1:] == (count,) else "Give one channel for each sensor."
            raise ValueError(
                f"signals must have shape ({count}, samples) for {count} sensors, got {tuple(samples.shape)}. {remedy}"
            )
        samples = samples.detach().to("cpu", torch.float32).nan_to_num(0, 0, 0)
        return (
            samples if (std := self.deployment.clock_std) is None else samples * std.isfinite().cpu().reshape(-1, 1)
        ).numpy()

    def _rows(self, steps: Iterable[tuple[float, Found]]) -> Tracks:
        follower, model, rows = self._follower, self._follower.model, list[tuple[int, Estimates]]()
        for time, found in steps:
            for track in (track for track in follower.alive if track.number):
                detection = found.get(track)
                for moment in [time] if track.clicking <= 0 else [] if detection is None else detection.clicks:
                    rows.append((track.number, self._state(track, moment, detection)))
        if not rows:
            return self._none
        numbers, order = (
            np.array([number for number, _ in rows]),
            np.argsort([number for number, _ in rows], kind="stable"),
        )
        states = Estimates(*(np.array(field)[order] for field in zip(*(state for _, state in rows), strict=True)))
        numbers = numbers[order]
        paused, first = states.spare == 0, np.diff(numbers, prepend=0) > 0
        states.reason[first & paused] = [self._reasons.get(number, -1) for number in numbers[first & paused]]
        tracks = report(states, model.sensors + model.centre, *self._bounds, paused & ~first)
        reasons = self._reasons | dict(zip(numbers.tolist(), tracks.reason.tolist(), strict=True))
        self._reasons = {track.number: reasons.get(track.number, -1) for track in follower.alive}
        return self._emitted(replace(tracks, track=torch.from_numpy(numbers))[torch.from_numpy(np.argsort(order))])

    def _state(self, track: Track, time: float, detection: Detection | None) -> Estimates:
        model, state = self._follower.model, track.filter.predict(time)
        dims, pad = model.dims, model.deployment.dims - model.dims
        residuals, covariance = np.full(model.count, np.nan), np.zeros((dims + pad, dims + pad))
        covariance[:dims, :dims] = state.covariance[:dims, :dims]
        if self.deployment.survey_std is not None and not track.filter.far:
            covariance[:dims, :dims] += self.deployment.survey_std.item() ** 2 * np.eye(dims)
        if detection is not None:
            residuals = detection.arrivals - model.ranges(track.filter.state.mean[:dims])
            residuals = (residuals - np.nanmean(residuals)) / model.speed
        heard = np.isfinite(residuals)
        return Estimates(
            time,  # type: ignore[arg-type]
            model.to_site(state.mean[:dims]),
            np.append(state.mean[dims : 2 * dims], np.zeros(pad)),
            covariance,
            track.filter.far,  # type: ignore[arg-type]
            self._follower.biases.mean(),
            model.centre,
            residuals,
            heard,
            np.maximum(heard.sum() - 1, 0),
            -1,  # type: ignore[arg-type]
        )

    @property
    def _bounds(self) -> tuple[np.ndarray, np.ndarray]:
        low, high, dims = self.deployment.low, self.deployment.high, self._follower.model.deployment.dims
        corners = np.tile([[-math.inf], [math.inf]], dims)
        if low is not None and high is not None:
            corners[:, : len(low)] = torch.stack([low, high]).cpu().numpy()
        return corners[0], corners[1]

    def _smoothed(self, track: Track) -> Tracks:
        follower, model, parts = self._follower, self._follower.model, list[Tracks]()
        runs = [list(run) for _, run in groupby(track.entries, lambda entry: entry.far)]
        clicking = 2 * sum(len(entry.detection.clicks) > 0 for entry in track.entries) > len(track.entries)
        low, high = (torch.from_numpy(corner) for corner in self._bounds)
        deployment = replace(model.deployment, low=low, high=high)
        for run, following in zip(runs, [*runs[1:], None], strict=True):
            detections, positions, far = zip(*run, strict=True)
            heard = np.array([detection.time for detection in detections])
            if clicking:
                times = np.sort(np.concatenate([detection.clicks for detection in detections]))
            else:
                end = (
                    min(heard[-1] + AFTER_LAST, follower.time(follower.step - 1))
                    if following is None
                    else following[0][0].time - follower.period
                )
                times = follower.time(
                    np.arange(max(heard[0], 0) // follower.period, max(end, heard[0]) // follower.period + 1)
                )
            if not len(times):
                continue
            node = np.searchsorted((times[1:] + times[:-1]) / 2, heard)
            measured = {
                name: np.array([getattr(one, name) for one in detections]) / model.speed for name in ("arrivals", "std")
            }
            start = model.to_site(np.column_stack([np.interp(times, heard, axis) for axis in np.array(positions).T]))
            table = Table.of(deployment, None, heard, delays=None, pairs=None, **measured)
            parts += smooth(
                table, Nodes(times, start, node, heard - times[node]), Noise(least=1.0), far[0], gridded=True
            )
        if not parts:
            return self._none
        tracks = self._emitted(Tracks.join(parts))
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
        if dims == tracks.position.shape[1]:
            return tracks
        flat = {name: getattr(tracks, name)[:, :dims] for name in ("position", "velocity", "alternative")}
        direction = torch.nn.functional.normalize(tracks.direction[:, :dims])
        return replace(
            tracks,
            **flat,
            direction=direction,
            covariance=tracks.covariance[:, :dims, :dims],
            elevation_std=tracks.elevation_std * math.nan,
        )


def check_sources(sources: int | None) -> None:
    if sources is not None and not (isinstance(sources, Integral) and sources >= 1):
        raise ValueError(f"sources must be a whole number above 0, or None, got {sources!r}.")
