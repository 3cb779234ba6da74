"""From windows of the recordings to rows of positions."""

from collections.abc import Iterator
from dataclasses import dataclass, replace
from functools import partial

import numpy as np
import polars as pl
import torch
from torch import Tensor

from tdoanet.inputs import Band
from tdoanet.io import Events, Recordings
from tdoanet.io.results import fix_rows
from tdoanet.localize import likelihood_map, locate, scan_events
from tdoanet.localize.geometry import Geometry
from tdoanet.model import Deployment
from tdoanet.pipeline.site import Site
from tdoanet.pipeline.stream import progress_bar, read_windows
from tdoanet.pipeline.windows import Window, frame_rows

CURVATURE_SHARE = 0.1  # of a position's error: what the Earth's curve must add to a path, for a second search


@dataclass(frozen=True)
class Locator:
    """Calls the library with what the options and tables say."""

    recordings: Recordings
    site: Site
    events: Events | None
    method: str | torch.nn.Module
    sources: int | None

    def __call__(self, batch: list[Window], signals: Tensor) -> pl.DataFrame:
        """The rows of like windows, whose signals are ``(windows, sensors, samples)``."""
        rate, band, count = self.recordings.sample_rate, batch[0].band if batch else None, self.sources or 1
        search = partial(locate, signals, rate, method=self.method, band=band, sources=self.sources)
        fix = self.site.fit(search, self.deployment(batch), CURVATURE_SHARE)
        names = [self.recordings.names[sensor] for sensor in batch[0].sensors] if batch else self.recordings.names
        starts = pl.Series(np.repeat([window.first / rate for window in batch], count), dtype=pl.Float64)
        rows = fix_rows(fix, self.site.frame, names).with_columns((pl.col("time") + starts).round(6))
        rows.insert_column(0, pl.Series("source", np.tile(np.arange(count) + 1, len(batch))))
        return frame_rows(batch, rows, self.events)

    def deployment(self, batch: list[Window]) -> Deployment:
        """As it is for these windows: with their sensors, and each one's own speed."""
        deployment = self.site.deployment
        if deployment.speed.ndim:
            deployment = replace(deployment, speed=deployment.speed[[window.index for window in batch]])
        return deployment.take(batch[0].sensors) if batch else deployment

    def travel(self, sensors: tuple[int, ...]) -> float:
        """The seconds by which a sound may reach one of these sensors before another."""
        deployment = replace(self.site.deployment.take(sensors), low=None, high=None)
        return float(Geometry(replace(deployment, speed=deployment.speed.min()).flatten(()), 1).limits.max())

    def detect(self, band: Band) -> Iterator[Window]:
        recordings, deployment = self.recordings, self.site.deployment
        rate, everyone, index = recordings.sample_rate, tuple(range(deployment.count)), 0
        with progress_bar(round(sum(end - start for start, end in recordings.spans)), "s") as progress:

            def read(offset: int, done: int, first: int, stop: int) -> Tensor:
                progress.update(done + first // rate - progress.n)
                signals = recordings.read_samples(offset + first, offset + stop)
                return torch.from_numpy(signals).to(deployment.sensors.device)

            for start, end in recordings.spans:
                offset, samples = round(start * rate), round((end - start) * rate)
                for event in scan_events(partial(read, offset, progress.n), samples, rate, deployment, band=band):
                    first, stop = (offset + round(time * rate) for time in (event.start, event.end))
                    isolate = partial(event.isolate, sample_rate=rate)
                    yield Window(index, first / rate, stop / rate, first, stop, everyone, band, isolate)
                    index += 1

    def likelihood(self, window: Window, points: np.ndarray) -> np.ndarray:
        deployment, rate = self.deployment([window]), self.recordings.sample_rate
        deployment = replace(deployment, speed=deployment.speed.squeeze(), low=None, high=None, height=None)
        signals = read_windows([window], self.recordings)[0].to(deployment.sensors.device)
        return likelihood_map(signals, rate, deployment, points, method=self.method, band=window.band).cpu().numpy()
