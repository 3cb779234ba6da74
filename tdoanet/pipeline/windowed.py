"""``tdoanet locate`` where each window is one event: the whole recording, ``--window``, or a table's rows."""

from collections.abc import Iterable
from dataclasses import dataclass, replace
from itertools import islice
from typing import Any, ClassVar

import numpy as np
import polars as pl
import torch

from tdoanet.inputs import Band
from tdoanet.io import Events
from tdoanet.localize.neighbours import is_large, nearest_sensors
from tdoanet.localize.spectrogram import Analysis
from tdoanet.pipeline.locator import Locator
from tdoanet.pipeline.stream import batches, read_windows
from tdoanet.pipeline.windows import Window, frame_rows, plan_windows


@dataclass(frozen=True)
class Windowed:
    """Turns each batch of windows into its rows."""

    UNIT: ClassVar = "event"

    locator: Locator
    band: Band
    tables: list[Events]
    events: Events | None  # the tables as one
    window: float | None
    nearest: np.ndarray | None  # (sensors, a few): in a large network, those that serve a sound beside each

    @classmethod
    def plan(
        cls, locator: Locator, band: Band, tables: list[Events], events: Events | None, window: float | None
    ) -> tuple["Windowed", Iterable[list[Window]], int]:
        """The job, its tasks, and how many windows they hold."""
        deployment = locator.steady(0)
        nearest = nearest_sensors(deployment) if is_large(deployment) else None
        job = cls(locator, band, tables, events, window, nearest)
        windows, count = job.windows()
        return job, batches(windows), count

    def windows(self) -> tuple[Iterable[Window], int]:
        recordings = self.locator.recordings
        if not self.tables:
            return plan_windows(recordings, None, self.window, self.band, self._travel)
        each = (
            one for table in self.tables for one in plan_windows(recordings, table, None, self.band, self._travel)[0]
        )
        windows = [replace(window, index=index) for index, window in enumerate(each)]
        return windows, len(windows)

    def __call__(self, batch: list[Window]) -> pl.DataFrame:
        if self._is_everyone(batch[0].sensors):
            rows = self.locator.rows([[self._near_loudest(window)] for window in batch])
        else:
            rows = self.locator.rows([batch])
        return frame_rows(batch, rows, self.events)

    @staticmethod
    def size(batch: list[Window]) -> int:
        return len(batch)

    def headings(self) -> pl.DataFrame:
        return frame_rows([], self.locator.rows([]), self.events)

    def number(self, rows: pl.DataFrame, before: int) -> pl.DataFrame:
        return rows

    def likelihood(self, row: dict[str, Any], points: np.ndarray) -> np.ndarray:
        window = next(islice(self.windows()[0], row["index"], None))
        return self.locator.likelihood(
            self._near_loudest(window) if self._is_everyone(window.sensors) else window, points
        )

    def _is_everyone(self, sensors: tuple[int, ...]) -> bool:
        """Whether these are all of a large network, of which only some will be used."""
        return self.nearest is not None and len(sensors) == len(self.nearest)

    def _travel(self, sensors: tuple[int, ...]) -> float:
        if self.nearest is None or not self._is_everyone(sensors):
            return self.locator.travel(sensors)
        return max(self.locator.travel(tuple(near)) for near in self.nearest.tolist())

    def _near_loudest(self, window: Window) -> Window:
        """The window with only the sensors round the one on which it was marked, or else where it is loudest."""
        assert self.nearest is not None
        recordings = self.locator.recordings
        if self.events is not None and (name := self.events.recorder[window.index]):
            loudest = recordings.names.index(name)
        else:
            analysis = Analysis(recordings.sample_rate, window.band, recordings.is_iq)
            channels = read_windows([window], recordings)[0]
            loudest = int(torch.stack([analysis.powers(channel).sum() for channel in channels]).nan_to_num().argmax())
        return replace(window, sensors=tuple(sorted(self.nearest[loudest].tolist())))
