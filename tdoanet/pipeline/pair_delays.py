"""``tdoanet delays``: recordings → a row for each pair of sensors in each event."""

import logging
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import polars as pl
import torch

from tdoanet.estimators import Delays, estimate_delays
from tdoanet.io import Events, Recordings, read_events, read_recordings
from tdoanet.io.results import with_columns
from tdoanet.io.tables import FilePath
from tdoanet.localize.windows import Window, batches, read_windows
from tdoanet.pipeline.listening import audio_of, event_columns, plan_windows, read_band, read_method
from tdoanet.pipeline.output import Output, guarded
from tdoanet.pipeline.runner import Runner
from tdoanet.pipeline.site import read_device

log = logging.getLogger(__name__)

LEAST_STD = 1e-15  # seconds; `tdoanet solve` takes no zero


@guarded
def delays(
    recordings: FilePath | Iterable[FilePath],
    *,
    sensors: FilePath | None = None,
    events: FilePath | None = None,
    window: float | None = None,
    method: str | Path | torch.nn.Module = "auto",
    max_delay: float | None = None,
    band: Sequence[float] | None = None,
    iq: bool | None = None,
    rate: float | None = None,
    format: str | None = None,
    column: Mapping[str, str] | Sequence[str] | None = None,
    device: str | torch.device = "cpu",
    workers: int | str | None = None,
    scheduler: str | None = None,
    resume: bool = False,
    output: FilePath | None = None,
    collect: bool = True,
) -> pl.DataFrame:
    """The delay between each pair of sensors, in each event of the recordings."""
    if events is not None and window is not None:
        raise ValueError("Give --events or --window, not both.")
    out, device = Output.of(output, collect=collect), read_device(device)
    out.refuse_geojson("delays have no place on a map")
    runner = Runner(out, workers, scheduler, resume, device)
    estimator = read_method(method, device)
    audio = read_recordings(recordings, sensors, iq=iq, rate=rate, format=format)
    inputs = [*audio.paths, sensors, events, method]
    marked = read_events(events, audio) if events else None
    if not (marked or window):  # a short clip may lie anywhere in a long recording, as far as the lag limit allows
        reach = max_delay or (0 if audio.origin else np.inf)
        audio.spans = [
            (max(audio.spans[0][0] - reach, audio.starts.min()), min(audio.spans[-1][1] + reach, audio.ends.max()))
        ]
    # With no geometry, only max_delay tells how far apart in time the channels can be.
    travel = (max_delay or 0) if marked else 0
    windows, count = plan_windows(audio, [marked] if marked else [], window, read_band(band, audio), lambda _: travel)

    total = valid = 0
    work = _PairDelays(audio, marked, estimator, max_delay, device)
    options = {"window": window, "method": method, "max_delay": max_delay, "band": band, "iq": iq, "rate": rate}
    options |= {"format": format, "column": str(column)}
    run = runner.run(work, batches(windows), total=count, unit="event", inputs=inputs, options=options)
    with run as results, out.open(keep_partial=True) as write:
        for _, rows in results:
            write(rows)
            total, valid = total + len(rows), valid + int(rows["valid"].sum())
        if not total:  # the table still has its headings
            write(work([]))
    log.info(f"{valid:,} of {total:,} delays are valid.")
    return out.table


@dataclass(frozen=True)
class _PairDelays:
    recordings: Recordings
    events: Events | None
    method: str | torch.nn.Module
    max_delay: float | None
    device: torch.device

    def __call__(self, batch: list[Window]) -> pl.DataFrame:
        names, band, table = pl.Series(self.recordings.names), None, self.recordings.sensors
        rate = self.recordings.sample_rate
        if batch:
            names, band = names.gather(list(batch[0].sensors)), batch[0].band
            signals = read_windows(batch, audio_of(self.recordings)).to(self.device)
        else:
            signals = torch.from_numpy(np.zeros((0, len(names), 64), self.recordings.slowest.dtype))
        centre = self.recordings.centre_frequency
        found = estimate_delays(
            signals, rate, method=self.method, max_delay=self.max_delay, band=band, centre_frequency=centre
        )
        rows = _rows(found, names)
        if table is not None and table.clocks is not None:  # so that `solve` does not take the offsets off again
            rows = rows.with_columns(clock_corrected=True)
        own = [window for window in batch for _ in found.pairs]
        index, spans = np.array([one.index for one in own], int), np.array([(one.start, one.end) for one in own])
        rows = event_columns(index, spans, self.events).hstack(rows)
        return with_columns(rows, self.events.columns[index]) if self.events and self.events.columns.width else rows


def _rows(delays: Delays, names: pl.Series) -> pl.DataFrame:
    first, second = np.tile(delays.pairs.cpu().numpy().T, len(delays.delay))
    fields = ("delay", "std", "confidence", "polarity", "valid")
    rows = pl.DataFrame({field: getattr(delays, field).flatten().cpu().numpy() for field in fields})
    is_measured = pl.col("delay").is_finite()
    rows = rows.select(
        first=names.gather(first),
        second=names.gather(second),
        delay=pl.when(is_measured).then(pl.col("delay").cast(pl.Float64).round_sig_figs(10)),
        std=pl.when(is_measured & pl.col("std").is_finite()).then(
            pl.col("std").cast(pl.Float64).clip(LEAST_STD).round_sig_figs(4)
        ),
        confidence=pl.col("confidence").cast(pl.Float64).round(4),
        polarity="polarity",
        valid="valid",
    )
    if delays.frequency_offset is None:
        return rows
    offsets = pl.Series(delays.frequency_offset.flatten().double().cpu().numpy(), nan_to_null=True)
    return rows.with_columns(frequency_offset=offsets.round(3))
