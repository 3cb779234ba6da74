"""``tdoanet locate``: recordings → positions, a task at a time."""

import logging
from collections.abc import Iterable, Sequence
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any

import polars as pl
import torch

from tdoanet.io.names import listed
from tdoanet.io.results import fine_column, fix_rows, with_residuals
from tdoanet.io.tables import FilePath
from tdoanet.localize import Calls
from tdoanet.pipeline.listening import Listening
from tdoanet.pipeline.output import Output, Summary, guarded
from tdoanet.pipeline.runner import Runner
from tdoanet.pipeline.site import SiteOptions, required
from tdoanet.solvers import Status

log = logging.getLogger(__name__)

MAPPED_EVENTS = 12  # A plot shows the likelihood of so many events.


@guarded
def locate(
    recordings: FilePath | Iterable[FilePath],
    *,
    sensors: FilePath | None = None,
    events: FilePath | Iterable[FilePath] | None = None,
    window: float | None = None,
    detect: bool = False,
    sources: int | None = None,
    method: str | Path | torch.nn.Module = "auto",
    band: Sequence[float] | None = None,
    iq: bool | None = None,
    rate: float | None = None,
    max_offset: float | None = None,
    output: FilePath | None = None,
    plot: FilePath | None = None,
    collect: bool = True,
    workers: int | str | None = None,
    scheduler: str | None = None,
    resume: bool = False,
    **site_options: Any,
) -> pl.DataFrame:
    """A position for each event of the recordings. ``site_options`` are the fields of `SiteOptions`."""
    out, options = Output.of(output, plot, collect), SiteOptions(**site_options)
    runner = Runner(out, workers, scheduler, resume, options.device)
    audio = options.recordings(recordings, options.survey(sensors), iq, rate)
    listening = Listening(audio, options, events, window, detect, sources, method, band, max_offset)
    frame, places = required(audio.sensors).frame, listening.deployment.sensors.cpu().numpy()

    summary, drawn = Summary(), [Calls.none(listening.deployment.dims)]
    with listening.run(runner) as results:
        with out.open(frame, keep_partial=True, sensors=(audio.names, places)) as write:
            for calls in results:
                write(rows := _rows(listening, calls, summary.statuses.total()))
                summary.add(rows)
                drawn += [calls] if out.plot else []
            if not summary.statuses:
                write(_rows(listening, drawn[0], 0))
        if listening.marked is not None and not listening.marked.names:
            log.warning(f"There are no events in {listed([str(path) for path in listening.paths], 3)}.")
        else:
            summary.report(from_recordings=True)
        if out.plot:
            _draw(out.plot, listening, Calls.join(drawn))
    return out.table


def _rows(listening: Listening, calls: Calls, before: int) -> pl.DataFrame:
    audio, times = listening.recordings, fine_column(calls.time.numpy())
    rows = fix_rows(calls, required(audio.sensors).frame, audio.names, calls.ids.numpy()).with_columns(time=times)
    if audio.is_dated:  # an event that has no time of its own is still dated, by its start
        dated = audio.on_clock(times.fill_null(pl.Series(calls.span[:, 0].numpy())).to_numpy())
        rows.insert_column(rows.get_column_index("time") + 1, dated)
    rows = listening.events(calls, before).with_columns(source=calls.source.numpy()).hstack(rows)
    return listening.with_facts(rows, calls)


def _draw(path: Path, listening: Listening, calls: Calls) -> None:
    from tdoanet.pipeline.pictures import draw_results

    audio, locator = listening.recordings, listening.locator
    rows = with_residuals(_rows(listening, calls, 0), calls, calls.ids.numpy())
    shown = ((calls.source == 1) & (calls.status != Status.UNDERDETERMINED)).nonzero()[:MAPPED_EVENTS]
    likelihoods = {rows["event"][int(row)]: partial(locator.likelihood, calls[row]) for row in shown}
    deployment = replace(locator.anywhere(audio.spans[0][0]).on_cpu(), speed=calls.speed)
    frame = required(audio.sensors).frame
    label = next(iter(listening.marked.labels), None) if listening.marked else None
    draw_results(
        path, rows, frame, audio.names, deployment.sensors.numpy(), likelihoods, label=label, sound=(audio, deployment)
    )
