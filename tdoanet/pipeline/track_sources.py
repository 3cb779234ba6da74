"""``tdoanet track``: recordings, a table or live sound → paths."""

import logging
import sys
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import closing
from dataclasses import dataclass, replace
from pathlib import Path
from time import perf_counter
from typing import Any

import numpy as np
import polars as pl
import torch

from tdoanet.io import Frame, Recordings, Sensors, is_recording
from tdoanet.io.live import LiveAudio
from tdoanet.io.results import fine_column
from tdoanet.io.tables import FilePath, as_paths
from tdoanet.model import Deployment
from tdoanet.pipeline.listening import Listening, audio_of, read_band, read_method
from tdoanet.pipeline.mistakes import dead_channels, require_own_channels
from tdoanet.pipeline.output import Output, Summary, guarded
from tdoanet.pipeline.runner import Runner, progress_bar
from tdoanet.pipeline.site import SiteOptions, required
from tdoanet.pipeline.track_events import TrackTable, dated, from_calls, from_table, in_order, track_rows
from tdoanet.tracking import Tracker, Tracks
from tdoanet.tracking.follower import STEP
from tdoanet.tracking.offline import is_echolocation, located_window

log = logging.getLogger(__name__)

READ_SAMPLES = 2**21  # of a recording at once, over all channels
BEHIND = 0.5  # s by which live rows may fall behind their sound before a warning; the next comes at four times that


@guarded
def track(
    inputs: FilePath | Iterable[FilePath],
    *,
    sensors: FilePath | None = None,
    window: float | None = None,
    sources: int | None = None,
    rate: float | None = None,
    channels: int | None = None,
    method: str | Path | torch.nn.Module = "auto",
    band: Sequence[float] | None = None,
    iq: bool | None = None,
    max_offset: float | None = None,
    detect: bool = False,
    events: FilePath | Iterable[FilePath] | None = None,
    std: float | None = None,
    no_pool: bool = False,
    tick_rate: float | None = None,
    tick_bits: int | None = None,
    output: FilePath | None = None,
    plot: FilePath | None = None,
    collect: bool = True,
    workers: int | str | None = None,
    scheduler: str | None = None,
    resume: bool = False,
    **site_options: Any,
) -> pl.DataFrame:
    """The rows of every source's track, in order of time. ``site_options`` are the fields of `SiteOptions`.

    ``inputs`` are recordings, tables, or "-" for live sound on standard input, which ends with it or at Ctrl-C.
    ``workers`` and ``scheduler`` locate the sounds of ``detect``, ``events`` and IQ. All else runs in this process.
    """
    given = as_paths(inputs)
    marked = as_paths(events)
    out, options = Output.of(output, plot, collect), SiteOptions(**site_options)
    survey = options.survey(sensors)
    _refuse({"--resume": resume}, "tracks, whose rows are only final once the whole input is read")
    others = [path for path in given if not is_recording(path)]
    if 0 < len(others) < len(given):
        raise ValueError(f"{others[0]} is not a recording, as other inputs are. Track each kind on its own.")
    of_files = {
        "--detect": detect,
        "--events": marked,
        "--iq": iq,
        "--max-offset": max_offset,
        "--scheduler": scheduler,
    }
    of_tables = {"--std": std, "--tick-rate": tick_rate, "--tick-bits": tick_bits}
    if others == [Path("-")]:
        _refuse(of_files | of_tables | {"--weather": options.weather}, "live sound")
        paths = _Listener(window, sources, method, band).live(required(survey), options, rate, channels)
    elif others:
        _refuse(
            of_files | {"--band": band, "--rate": rate, "--channels": channels, "--method": method != "auto"}, "a table"
        )
        arrivals = options.arrivals(others, survey, timed=True, tick_rate=tick_rate, tick_bits=tick_bits)
        paths = from_table(arrivals, others[0], survey, options, std, not no_pool, window=window, sources=sources)
    else:
        _refuse(of_tables | {"--channels": channels}, "recordings")
        audio = options.recordings(given, survey, iq, rate)
        edges = read_band(band, audio)
        detect = detect or (window is None and not marked and is_echolocation(audio_of(audio), edges))
        steady = None if detect or marked or audio.is_iq else options.of_recordings(audio, required(survey).speed)
        clocks = audio.clock_std(audio.spans[0][0])
        step = steady and located_window(steady.with_clock_errors(clocks), window, audio.sample_rate, edges)
        if steady is None or step is not None:
            window = window if detect or marked else step or window or STEP
            listening = Listening(audio, options, marked or None, window, detect, None, method, band, max_offset)
            runner = Runner(Output.of(None), workers, scheduler, device=options.device)
            paths = from_calls(listening, runner, not no_pool, sources)
        else:
            _refuse(of_files, "sound that is followed as it goes, without --detect or --events")
            paths = _Listener(window, sources, method, band).recorded(audio, steady)
    _write(paths, out, is_live=others == [Path("-")])
    return out.table


def _refuse(flags: Mapping[str, object], kind: str) -> None:
    if used := [flag for flag, value in flags.items() if value]:
        raise ValueError(f"{used[0]} does not apply to {kind}. Leave it out.")


def _write(paths: TrackTable, out: Output, is_live: bool) -> None:
    """Ctrl-C is the usual end of live sound, and leaves a finished table."""
    summary, drawn, numbers = Summary(), [], set[object]()
    with out.open(paths.frame, keep_partial=True, sensors=(paths.names, paths.sensors)) as write:
        try:
            for rows in paths.rows:
                summary.add(rows)
                numbers.update(rows["track"].drop_nulls().unique())
                drawn += [rows] if out.plot else []
                write(rows)  # last, since whoever reads the rows may interrupt at once
        except KeyboardInterrupt:
            if not (is_live and out.parts):
                raise
    log.info(f"{len(numbers):,} track{'s' * (len(numbers) != 1)}.")
    if summary.statuses:
        summary.report(from_recordings=False)
    if not numbers:
        log.warning(f"No source was heard often enough to start a track. {paths.advice}")
    if out.plot:
        from tdoanet.pipeline.pictures import draw_tracks

        draw_tracks(out.plot, pl.concat(drawn), paths)


@dataclass(frozen=True)
class _Listener:
    """The flags for following sound."""

    window: float | None
    sources: int | None
    method: str | Path | torch.nn.Module
    band: Sequence[float] | None

    def recorded(self, audio: Recordings, steady: Deployment) -> TrackTable:
        survey, rate, size, parts = required(audio.sensors), audio.sample_rate, READ_SAMPLES // len(audio.names), []
        method, band, born = read_method(self.method, steady.sensors.device), read_band(self.band, audio), 0
        require_own_channels(audio, audio_of(audio), steady)
        findings = dict.fromkeys(dead_channels(audio_of(audio), steady).findings)
        with progress_bar(round(sum(end - start for start, end in audio.spans)), "s") as progress:

            def blocks(first: int, stop: int) -> Iterator[np.ndarray]:
                before = progress.n
                for start in range(first, stop, size):
                    yield audio.read_samples(start, min(start + size, stop))
                    progress.update(before + (min(start + size, stop) - first) // rate - progress.n)

            for start, end in audio.spans:
                deployment = steady.with_clock_errors(audio.clock_std((start + end) / 2))
                tracker = Tracker(deployment, rate, window=self.window, sources=self.sources, method=method, band=band)
                first, before = round(start * rate), born
                for tracks in tracker.smooth(blocks(first, round(end * rate))):
                    tracks = replace(tracks, track=tracks.track + before, time=tracks.time + first / rate)
                    born = max([born, *tracks.track[:1].tolist()])
                    rows, seconds = _sound_rows(tracks, survey.frame, audio.names, tracker), tracks.time.numpy()
                    parts.append((seconds, dated(rows, audio, seconds)))
                findings |= dict.fromkeys(tracker.diagnosis.without("silent", "copy", "clipped").findings)
        replace(tracker.diagnosis, findings=tuple(findings)).report(audio.names)
        advice = "For separate sounds that differ from sensor to sensor, such as shots or far calls, add --detect."
        return TrackTable(
            _numbered(in_order(parts)), survey.frame, audio.names, steady.sensors.cpu().numpy(), advice, (audio, steady)
        )

    def live(self, survey: Sensors, options: SiteOptions, rate: float | None, channels: int | None) -> TrackTable:
        deployment = options.deployment(survey.frame, survey.positions, survey.speed, survey)
        method, clocks = read_method(self.method, deployment.sensors.device), survey.clocks
        if clocks is not None and not clocks.steady:
            raise ValueError(
                f"The clocks of {survey.path} drift, but one stream has one clock. Give a table without them."
            )
        if survey.paths:
            raise ValueError(
                f"The sensors of {survey.path} move, and live sound has no times to find them by. Record it."
            )
        if sys.stdin.isatty():
            raise ValueError(
                "Standard input is a terminal. Pipe a recorder into it, as in: arecord -c 8 | tdoanet track - ..."
            )

        def rows() -> Iterator[pl.DataFrame]:
            with closing(LiveAudio(sys.stdin.buffer, survey, rate, channels, options.format)) as audio:
                band = None if self.band is None else (self.band[0], self.band[1])
                flags: dict[str, Any] = {"window": self.window, "sources": self.sources, "method": method, "band": band}
                tracker = Tracker(deployment, audio.rate, clocks=clocks, **flags)
                log.info(f"Listening to {len(survey.names)} channels at {audio.rate:g} Hz.")
                yield _sound_rows(tracker.push(np.zeros((len(survey.names), 0))), survey.frame, survey.names, tracker)
                behind, allowed, said = 0.0, BEHIND, tuple[object, ...]()
                for block in audio.blocks():
                    began = perf_counter()
                    if len(tracks := tracker.push(block)):
                        yield _sound_rows(tracks, survey.frame, survey.names, tracker)
                    if (found := tracker.diagnosis.without("clipped")).findings and found.findings[0][:2] not in said:
                        said = tuple(one[:2] for one in found.findings)
                        found.report(survey.names)
                    behind = max(behind + perf_counter() - began - block.shape[1] / audio.rate, 0)
                    if behind > allowed:
                        allowed = 4 * behind
                        log.warning(
                            f"Cannot keep up: the rows are {behind:.1f} s behind the sound. Nothing is skipped here, "
                            "but a recorder that is kept waiting may lose samples. Use fewer channels or a lower rate."
                        )
                yield _sound_rows(tracker.close(), survey.frame, survey.names, tracker)

        return TrackTable(_numbered(rows()), survey.frame, survey.names, deployment.sensors.cpu().numpy(), "")


def _sound_rows(tracks: Tracks, frame: Frame, names: list[str], tracker: Tracker) -> pl.DataFrame:
    """``start`` and ``end`` are those of the window, as the sensors hear it."""
    heard = tracks.time + tracker.deployment.on_cpu().travel_times(tracks.position).mean(1).nan_to_num()
    start, end = (fine_column((heard.numpy() + side * tracker.window / 2).clip(0)) for side in (-1, 1))
    return track_rows(tracks, frame, names, time=fine_column(tracks.time.numpy()), start=start, end=end)


def _numbered(parts: Iterable[pl.DataFrame]) -> Iterator[pl.DataFrame]:
    """Each row is an event of its own."""
    done = 0
    for rows in parts:
        yield rows.with_columns(event=pl.int_range(done + 1, done + 1 + len(rows)).cast(pl.String))
        done += len(rows)
