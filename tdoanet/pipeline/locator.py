"""From windows of the recordings to rows of positions."""

from dataclasses import dataclass, replace
from functools import cached_property, partial
from typing import Any

import numpy as np
import polars as pl
import torch
from torch import Tensor
from torch.nn import functional

from tdoanet.io import Recordings
from tdoanet.io.results import fix_rows
from tdoanet.localize import likelihood_map, locate
from tdoanet.localize.geometry import Geometry
from tdoanet.model import Deployment
from tdoanet.pipeline.drift import residual_columns
from tdoanet.pipeline.site import Site
from tdoanet.pipeline.stream import read_windows
from tdoanet.pipeline.windows import Window
from tdoanet.solvers import Fix

CURVATURE_SHARE = 0.1  # of a position's error: what the Earth's curve must add to a path, for a second search


@dataclass(frozen=True)
class Locator:
    """Calls the library with what the options and tables say."""

    recordings: Recordings
    site: Site
    method: str | torch.nn.Module
    sources: int | None
    max_offset: float | None = None
    arrivals: bool = False  # whether rows have a column of each sensor's arrival

    def rows(self, batches: list[list[Window]]) -> pl.DataFrame:
        """The rows of some batches of like windows, from ``source`` on, with the columns that `DriftMonitor` reads."""
        recordings, count = self.recordings, self.sources or 1
        windows = [window for batch in batches for window in batch]
        widest = max((len(window.sensors) for window in windows), default=2)
        slots = np.zeros((len(windows), widest), int)
        for slot, window in zip(slots, windows, strict=True):
            slot[: len(window.sensors)] = window.sensors
        parts = [(batch, self.deployment(batch)) for batch in batches or [[]]]
        fixes = [(self._fix(batch, deployment), batch, deployment) for batch, deployment in parts]
        first, *others = (_widened(fix, widest) for fix, _, _ in fixes)
        fix = first.map(lambda *parts: torch.cat(parts), *others)
        rows = fix_rows(fix, self.site.frame, recordings.names, slots.repeat(count, 0))
        rows = rows.with_columns(pl.col("time").round(6))
        rows.insert_column(0, pl.Series("source", np.tile(np.arange(count) + 1, len(windows))))
        if recordings.is_dated:  # an event that has no time of its own is still dated, by its start
            times = rows["time"].fill_null(pl.Series(np.repeat([float(window.start) for window in windows], count)))
            rows.insert_column(rows.get_column_index("time") + 1, recordings.on_clock(times.to_numpy()))
        if self.arrivals:
            arrivals = np.concatenate([self._arrivals(*part) for part in fixes])
            rows = rows.with_columns(pl.Series("arrivals", arrivals, pl.Array(pl.Float64, len(recordings.names))))
        return rows.hstack(pl.concat(residual_columns(fix, deployment) for fix, _, deployment in fixes))

    def _arrivals(self, fix: Fix, batch: list[Window], deployment: Deployment) -> np.ndarray:
        """``(rows, all sensors)`` seconds."""
        arrivals = np.full((fix.time.numel(), len(self.recordings.names)), np.nan)
        if batch:
            times = fix.time[..., None] + _travel_times(fix, deployment) + fix.residuals
            arrivals[:, batch[0].sensors] = times.where(fix.inliers, torch.nan).flatten(0, -2).cpu().numpy()
        return arrivals

    def _fix(self, batch: list[Window], deployment: Deployment) -> Fix:
        """Its ``time`` is on the recordings' axis."""
        rate = self.recordings.sample_rate
        signals = read_windows(batch, self.recordings) if batch else torch.zeros(0, deployment.count, rate)
        band = batch[0].band if batch else None
        search = partial(locate, signals.to(self.device), rate, band=band, sources=self.sources, **self._estimator)
        fix = self.site.fit(search, deployment, CURVATURE_SHARE)
        if batch and batch[0].onset:
            sensor, onset = batch[0].onset
            return replace(fix, time=onset - _travel_times(fix, deployment)[..., batch[0].sensors.index(sensor)])
        starts = fix.time.new_tensor([window.first / rate for window in batch])
        return replace(fix, time=fix.time + (starts if self.sources is None else starts[:, None]))

    @property
    def device(self) -> torch.device:
        return self.site.deployment.sensors.device

    def deployment(self, batch: list[Window]) -> Deployment:
        """As it is for these windows: with their sensors, and each one's own speed and clock errors."""
        deployment = self.site.deployment
        if deployment.speed.ndim:
            deployment = replace(deployment, speed=deployment.speed[[window.index for window in batch]])
        if not batch:
            return deployment.take(range(2))
        middles = np.array([(window.start + window.end) / 2 for window in batch])
        return deployment.with_clock_errors(self.recordings.clock_std(middles)).take(batch[0].sensors)

    def steady(self, seconds: float) -> Deployment:
        """As it is at about this time, with the lowest speed of any event, and for sources anywhere."""
        deployment = self.site.deployment
        deployment = replace(deployment, speed=deployment.speed.min(), low=None, high=None)
        return deployment.with_clock_errors(self.recordings.clock_std(seconds))

    def travel(self, sensors: tuple[int, ...]) -> float:
        """The seconds by which a sound may reach one of these sensors before another."""
        if sensors not in self._travel:
            self._travel[sensors] = float(Geometry(self._slowest.take(sensors).flatten(()), 1).limits.max())
        return self._travel[sensors]

    def likelihood(self, window: Window, points: np.ndarray) -> np.ndarray:
        deployment, rate = self.deployment([window]).flatten((1,)), self.recordings.sample_rate
        alone: dict[str, Any] = {name: value[0] for name, value in deployment.tensors.items()}
        deployment = replace(replace(deployment, **alone), low=None, high=None, height=None)
        signals = read_windows([window], self.recordings)[0].to(self.device)
        return likelihood_map(signals, rate, deployment, points, band=window.band, **self._estimator).cpu().numpy()

    @property
    def _estimator(self) -> dict[str, Any]:
        centre = self.recordings.centre_frequency
        return {"method": self.method, "centre_frequency": centre, "max_offset": self.max_offset}

    @cached_property
    def _slowest(self) -> Deployment:
        return self.steady(self.recordings.spans[0][0])

    @cached_property
    def _travel(self) -> dict[tuple[int, ...], float]:
        return {}


def _widened(fix: Fix, sensors: int) -> Fix:
    """With its fields for each sensor padded, so that fixes from different numbers of them can be joined."""
    more = (0, sensors - fix.rejected.shape[-1])
    return replace(
        fix, **{name: functional.pad(getattr(fix, name), more) for name in ("residuals", "inliers", "rejected")}
    )


def _travel_times(fix: Fix, deployment: Deployment) -> Tensor:
    """Seconds ``(..., sensors)`` from each source or, where there is only a direction, from the array's centre."""
    # Any axis of sources goes first, so that the windows' axis meets that of their speeds.
    position, direction = fix.position.movedim(0, -2), fix.direction.movedim(0, -2)
    plane = -(direction @ (deployment.sensors - deployment.centre).T) / deployment.speed[..., None]
    times = deployment.travel_times(position)
    return times.where(times.isfinite(), plane).movedim(-2, 0)
