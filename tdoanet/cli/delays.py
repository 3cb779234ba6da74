"""``tdoanet delays``: recordings → a row for each pair of sensors in each event."""

import logging
from argparse import Namespace

import numpy as np
import polars as pl
from torch import Tensor

from tdoanet.cli.setting import read_device
from tdoanet.cli.stream import work_through
from tdoanet.cli.windows import Window, frame_rows, plan_windows, read_method
from tdoanet.estimators import Delays, estimate_delays
from tdoanet.io import read_events, read_recordings
from tdoanet.io.writers import GEOJSON_SUFFIXES, check_outputs, open_results

log = logging.getLogger(__name__)

LEAST_STD = 1e-15  # seconds; `tdoanet solve` takes no zero


def run(options: Namespace) -> None:
    if options.output and options.output.suffix.lower() in GEOJSON_SUFFIXES:
        raise ValueError(f"Cannot write {options.output}: delays have no place on a map. Write a .csv.")
    device = read_device(options.device)
    method = read_method(options.method, device)
    recordings = read_recordings(options.recordings, options.sensors)
    check_outputs([options.output], [*recordings.paths, options.sensors, options.events, options.method])
    events = read_events(options.events, recordings) if options.events else None
    # With no geometry, only --max-delay tells how far apart in time the channels can be.
    windows, count = plan_windows(options, recordings, events, lambda _: (options.max_delay or 0) if events else 0)

    def work(batch: list[Window], signals: Tensor) -> pl.DataFrame:
        rate, names = recordings.sample_rate, pl.Series(recordings.names).gather(list(batch[0].sensors))
        delays = estimate_delays(signals, rate, method=method, max_delay=options.max_delay, band=batch[0].band)
        return frame_rows(batch, _rows(delays, names), events)

    total = valid = 0
    with open_results(options.output, keep_partial=True) as write:
        for _, rows in work_through(windows, count, recordings, device, work):
            write(rows)
            total, valid = total + len(rows), valid + int(rows["valid"].sum())
    log.info(f"{valid:,} of {total:,} delays are valid.")


def _rows(delays: Delays, names: pl.Series) -> pl.DataFrame:
    first, second = np.tile(delays.pairs.cpu().numpy().T, len(delays.delay))
    fields = ("delay", "std", "confidence", "polarity", "valid")
    rows = pl.DataFrame({field: getattr(delays, field).flatten().cpu().numpy() for field in fields})
    is_measured = pl.col("delay").is_finite()
    return rows.select(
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
