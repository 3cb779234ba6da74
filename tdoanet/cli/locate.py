"""``tdoanet locate``: recordings → positions, a batch of events at a time."""

from argparse import Namespace
from collections.abc import Iterator
from functools import cache, partial
from typing import Any

import numpy as np
import polars as pl
import torch
from torch import Tensor

from tdoanet.cli.setting import check_plot, column_speed, on_device, read_device, read_setting, stated_speed
from tdoanet.cli.stream import progress_bar, read_windows, work_through
from tdoanet.cli.summary import Summary
from tdoanet.cli.windows import Window, frame_rows, plan_windows, read_band, read_method
from tdoanet.io import Events, Recordings, Sensors, read_events, read_recordings, read_sensors
from tdoanet.io.results import fix_rows
from tdoanet.io.speeds import read_speeds
from tdoanet.io.writers import check_outputs, open_results
from tdoanet.localize import likelihood_map, locate, scan_events

MAPPED_EVENTS = 12  # whose likelihood a plot shows
CLOCK_REACH = 3  # standard deviations of the clocks' error by which a window is widened


def run(options: Namespace) -> None:
    check_plot(options.plot)
    sensors = read_sensors(options.sensors, crs=options.crs)
    recordings = read_recordings(options.recordings, sensors)
    inputs = [*recordings.paths, options.sensors, options.events, options.method]
    check_outputs([options.output, options.plot], inputs)
    events = read_events(options.events, recordings) if options.events else None
    locator = _Locator(options, sensors, recordings, events)
    windows, count = (
        (locator.detect(), None) if options.detect else plan_windows(options, recordings, events, cache(locator.travel))
    )

    summary = Summary()
    drawn: list[pl.DataFrame] = []
    mapped: list[Window] = []
    with open_results(options.output, sensors.frame, keep_partial=True) as write:
        for batch, rows in work_through(windows, count, recordings, locator.device, locator.rows):
            write(rows)
            summary.add(rows)
            if options.plot:
                is_found = (rows["status"] != "underdetermined").to_numpy()
                drawn.append(rows.filter(is_found))
                mapped += [batch[row] for row in np.flatnonzero(is_found[:: options.sources or 1])]
                del mapped[MAPPED_EVENTS:]
        if not summary.statuses:  # nothing was detected, and the table still has its headings
            write(rows := locator.rows([], torch.zeros(0, len(recordings.names), recordings.sample_rate)))
            drawn.append(rows)
    summary.report(from_recordings=True)
    if options.plot:
        from tdoanet.cli.pictures import draw_results

        likelihoods = {
            events.names[window.index] if events else str(window.index + 1): partial(locator.likelihood, window)
            for window in mapped
        }
        draw_results(options.plot, pl.concat(drawn), sensors.frame, recordings.names, locator.sensors, likelihoods)


class _Locator:
    """Calls the library with what the options and tables say."""

    def __init__(self, options: Namespace, sensors: Sensors, recordings: Recordings, events: Events | None) -> None:
        self.options, self.recordings, self.events = options, recordings, events
        self.device = read_device(options.device)
        self.method = read_method(options.method, self.device)
        self.speeds = np.asarray(stated_speed(options) or column_speed(_table_speeds(sensors, events)))
        self.setting = read_setting(options, sensors.frame, recordings.positions).above_ground(self.speeds.max())
        self.sensors = self.setting.sensors

    def travel(self, sensors: tuple[int, ...]) -> float:
        positions = self.sensors[list(sensors)]
        widest = np.linalg.norm(positions[:, None] - positions, axis=-1).max()
        return float(widest / self.speeds.min()) + CLOCK_REACH * 2**0.5 * self.options.clock_std

    def detect(self) -> Iterator[Window]:
        rate, everyone = self.recordings.sample_rate, tuple(range(len(self.sensors)))
        band, index = read_band(self.options, self.recordings), 0
        with progress_bar(round(sum(end - start for start, end in self.recordings.spans)), "s") as progress:

            def read(offset: int, done: int, first: int, stop: int) -> Tensor:
                progress.update(done + first // rate - progress.n)
                return torch.from_numpy(self.recordings.read_samples(offset + first, offset + stop)).to(self.device)

            for start, end in self.recordings.spans:
                offset, samples = round(start * rate), round((end - start) * rate)
                for event in scan_events(
                    partial(read, offset, progress.n),
                    samples,
                    rate,
                    on_device(self.sensors, self.device),
                    speed=float(self.speeds),
                    band=band,
                    clock_std=self.options.clock_std,
                    position_std=self.options.position_std,
                    **self._region(),
                ):
                    first, stop = (offset + round(time * rate) for time in (event.start, event.end))
                    isolate = partial(event.isolate, sample_rate=rate)
                    yield Window(index, first / rate, stop / rate, first, stop, everyone, band, isolate)
                    index += 1

    def rows(self, batch: list[Window], signals: Tensor) -> pl.DataFrame:
        sensors = list(batch[0].sensors if batch else range(len(self.sensors)))
        fix = locate(
            signals,
            self.recordings.sample_rate,
            on_device(self.sensors[sensors], self.device),
            speed=on_device(self._speed([window.index for window in batch]), self.device),
            band=batch[0].band if batch else None,
            sources=self.options.sources,
            **self._region(),
            **self._model(),
        )
        rows = fix_rows(fix, self.setting.frame, [self.recordings.names[sensor] for sensor in sensors])
        sources = np.tile(np.arange(self.options.sources or 1) + 1, len(batch))
        return frame_rows(batch, rows.insert_column(0, pl.Series("source", sources)), self.events)

    def likelihood(self, window: Window, points: np.ndarray) -> np.ndarray:
        values = likelihood_map(
            read_windows([window], self.recordings)[0].to(self.device),
            self.recordings.sample_rate,
            on_device(self.sensors[list(window.sensors)], self.device),
            on_device(points, self.device),
            speed=float(self._speed(window.index)),
            band=window.band,
            **self._model(),
        )
        return values.cpu().numpy()

    def _speed(self, events: int | list[int]) -> np.ndarray:
        return self.speeds[events] if self.speeds.ndim else self.speeds

    def _region(self) -> dict[str, Any]:
        height = self.setting.level()
        return {"height": None if height is None else float(height), "bounds": self.setting.box(self.device)}

    def _model(self) -> dict[str, Any]:
        return {"method": self.method, "clock_std": self.options.clock_std, "position_std": self.options.position_std}


def _table_speeds(sensors: Sensors, events: Events | None) -> float | np.ndarray | None:
    """Each event's own speed where the event table has a column for it, and else the sensor table's."""
    speeds = read_speeds(events.table) if events else None
    if events is None or speeds is None:
        return sensors.speed
    speeds = np.where(np.isnan(speeds), sensors.speed or np.nan, speeds)
    role = "speed" if "speed" in events.table else "temperature"
    events.table.refuse(np.isnan(speeds), role, "the event needs one. Fill it in, or give --speed or --temperature")
    return speeds
