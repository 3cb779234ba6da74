"""``tdoanet calibrate``: recordings or a table of arrivals or detections → a better sensor table."""

import logging
from collections.abc import Callable, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import polars as pl
import torch

from tdoanet import calibration
from tdoanet.calibration.recordings import KnownSound, calibrate_audio
from tdoanet.io import Arrivals, Frame, Recordings, Sensors, is_recording
from tdoanet.io.calibrated import calibrated_rows, read_known
from tdoanet.io.names import listed
from tdoanet.io.results import FINE_PLACES, fine_column
from tdoanet.io.tables import FilePath, as_paths
from tdoanet.io.times import TICKS, TimeForm
from tdoanet.model import Deployment
from tdoanet.pipeline.listening import audio_of
from tdoanet.pipeline.output import Output, guarded
from tdoanet.pipeline.site import SiteOptions, with_recorders
from tdoanet.pipeline.solve_table import first_places

log = logging.getLogger(__name__)

SAME_PLACE = 0.01  # metres: more than coordinates lose in rounding
THERMOMETER = 3.0  # m/s: the error of a speed that comes from a temperature, which may be 5 °C off


class _Result(NamedTuple):
    found: calibration.Calibration
    names: list[str]
    frame: Frame
    write_times: Callable[[np.ndarray], list[pl.Series]]


@guarded
def calibrate(
    inputs: FilePath | Sequence[FilePath],
    *,
    sensors: FilePath | None = None,
    known: FilePath | None = None,
    reference: str | None = None,
    iq: bool | None = None,
    rate: float | None = None,
    tick_rate: float | None = None,
    tick_bits: int | None = None,
    output: FilePath | None = None,
    plot: FilePath | None = None,
    collect: bool = True,
    **site_options: Any,
) -> pl.DataFrame:
    """The calibrated sensor table. ``site_options`` are the fields of `SiteOptions`."""
    paths = as_paths(inputs)
    out = Output.of(output, plot, collect)
    out.refuse_geojson("the other commands read a calibration as a table")
    options = SiteOptions(**site_options)
    given, ticks = options.survey(sensors), {"tick_rate": tick_rate, "tick_bits": tick_bits}
    found, names, frame, write_times = result = calibration_of(paths, options, given, known, reference, iq, rate, ticks)
    survey = given and replace(given, clocks=None)
    with out.open() as write:
        write(calibrated_rows(found, names, frame, survey, write_times))
    for level, sentences in zip((logging.INFO, logging.WARNING), found.describe(names), strict=True):
        for sentence in sentences:
            log.log(level, sentence)
    if out.plot:
        _draw(out.plot, result)
    return out.table


def calibration_of(
    paths: list[Path],
    options: SiteOptions,
    given: Sensors | None,
    known: FilePath | None,
    reference: str | None,
    iq: bool | None,
    rate: float | None,
    ticks: dict[str, Any],
) -> _Result:
    """An earlier calibration's clocks are found anew, from what the sensors really read."""
    survey = None if given is None else replace(given, clocks=None)
    tables = [path for path in paths if not is_recording(path)]
    if 0 < len(tables) < len(paths):
        raise ValueError(f"{tables[0]} is not a recording, as other inputs are. Give either recordings or tables.")
    if tables:
        arrivals = options.arrivals(tables, survey, free_clocks=True, require_positions=False, **ticks)
        return _from_table(arrivals, survey, known, reference, options)
    recordings = options.recordings(paths, survey, iq, rate)
    if recordings.is_iq and (given is None or known is None):
        raise ValueError("IQ recordings need --known, a transmitter at a known place, and --sensors.")
    return _from_recordings(recordings, survey, known, reference, options)


def _from_table(
    arrivals: Arrivals, survey: Sensors | None, known: FilePath | None, reference: str | None, options: SiteOptions
) -> _Result:
    names, (frame, positions) = arrivals.names, (survey.frame, survey.positions) if survey else first_places(arrivals)
    if survey is None and arrivals.sensors.ndim == 3:
        moves = np.linalg.norm(
            frame.to_local(arrivals.frame.from_local(arrivals.sensors)) - positions[arrivals.slots], axis=2
        )
        if len(moved := np.unique(arrivals.slots[(moves > SAME_PLACE) & (arrivals.slots >= 0)])):
            raise ValueError(
                "Calibration needs sensors that stay in one place, and these move between events: "
                f"{listed([names[sensor] for sensor in moved])}. Give each place a name of its own."
            )
    if arrivals.series is not None or "bearing" in arrivals.readings:
        raise ValueError("Calibration takes arrivals or delays, and no bearings, round trips or series of one source.")
    deployment = options.timed(_deployment(options, frame, positions, arrivals.speed, survey), arrivals.axis, survey)
    sources: dict[str, Any] = {}
    if known is not None:
        table = read_known(known, names, frame, deployment.dims)
        rows = table.rows_of(arrivals)
        sources["sources"] = np.where(rows[:, None] < 0, np.nan, table.positions[rows])
        sources["on_sensor"] = np.where(rows < 0, -1, table.sensors[rows])
    times, form = arrivals.origin_seconds, arrivals.form
    if times is not None and form.period and (np.abs(np.diff(times)) > form.period / TICKS / 2).any():
        log.warning("The table's clock wraps round, so it cannot date a drift. Only steady offsets are fitted.")
        times = None
    found = calibration.calibrate(
        deployment,
        arrivals=arrivals.times,
        delays=arrivals.delays,
        pairs=arrivals.pairs,
        ids=arrivals.slots.clip(0),
        times=None if times is None else np.nan_to_num(times),
        std=arrivals.std,
        reference=_reference(reference, names),
        **sources,
    )
    form = form if form.kind in ("date", "day") else TimeForm()
    return _Result(found, names, frame, lambda seconds: [_written(form, seconds)])


def _from_recordings(
    recordings: Recordings, survey: Sensors | None, known: FilePath | None, reference: str | None, options: SiteOptions
) -> _Result:
    names = (survey or recordings).names
    frame, positions = (survey.frame, survey.positions) if survey else (Frame(), np.full((len(names), 3), np.nan))
    speed = survey.speed if survey else None
    if survey is None and len(names) == 2:  # only their clocks can be found, and those need no speed
        options = options if options.stated_speed else replace(options, temperature=20.0)
    deployment, sounds = _deployment(options, frame, positions, speed, survey), []
    if known is not None:
        table = read_known(known, names, frame, deployment.dims)
        if (steady := np.isnan(table.spans[:, 0])).any() and not recordings.is_iq:
            place = table.table.place(int(steady.argmax()))
            raise ValueError(f"{place} has no start and end, which a sound in recordings needs.")
        spans = table.spans - (float(recordings.origin or 0) if table.dated else 0)
        spans[steady] = recordings.spans[0][0], recordings.spans[-1][1]
        inside = [any(first < end + 1 and start - 1 < last for first, last in recordings.spans) for start, end in spans]
        table.table.refuse(~np.array(inside), "start", "lies outside the recordings. Correct it, or remove the row")
        sounds = [
            KnownSound(*span, *rest) for span, *rest in zip(spans.tolist(), table.positions, table.sensors, strict=True)
        ]

    audio, channels = audio_of(recordings), {row: channel for channel, row in enumerate(recordings.rows)}

    def read(first: int, stop: int, sensors: Sequence[int]) -> np.ndarray:
        """By the rows of the survey, of which some may have no recording."""
        signals = np.zeros((len(sensors), stop - first), recordings.slowest.dtype)
        present = np.isin(sensors, recordings.rows)
        signals[present] = recordings.read_samples(first, stop, [channels[one] for one in sensors if one in channels])
        return signals

    def write_times(seconds: np.ndarray) -> list[pl.Series]:
        return [_written(TimeForm(), seconds), *([recordings.on_clock(seconds)] if recordings.is_dated else [])]

    recorders = [audio.recorders[channels[row]] if row in channels else -1 for row in range(len(names))]
    files = np.array([-1 - row if own < 0 else own for row, own in enumerate(recorders)])
    deployment = options.timed(deployment, recordings.axis, survey)
    deployment = with_recorders(deployment, files) if len(set(audio.recorders)) > 1 else deployment
    found = calibrate_audio(
        replace(audio, read=read, recorders=recorders), deployment, sounds, _reference(reference, names)
    )
    return _Result(found, names, frame, write_times)


def _deployment(
    options: SiteOptions, frame: Frame, positions: np.ndarray, speed: float | np.ndarray | None, survey: Sensors | None
) -> Deployment:
    """What is known beforehand. The table's ``position_std`` serves where no flag states one.

    A node that has no heading is free to turn.
    """
    listed_std = None if survey is None or options.position_std is not None else survey.position_std
    if listed_std is not None and np.isinf(listed_std).all():
        positions, listed_std = positions * np.nan, None
    if survey is not None and options.survey_std is None:  # no second calibration can see what the first could not
        options = replace(options, survey_std=survey.survey_std)
    if options.temperature is not None and options.speed_std is None:
        options = replace(options, speed_std=THERMOMETER)
    deployment = replace(options, device="cpu").deployment(frame, positions, speed)
    if survey is not None and survey.nodes is not None:
        turns = np.nan_to_num(survey.nodes.heading_std, nan=np.inf)
        deployment = Deployment.of(deployment, nodes=survey.nodes.ids, heading_std=turns)
    return deployment if listed_std is None else replace(deployment, position_std=torch.tensor(listed_std))


def _reference(name: str | None, names: list[str]) -> int | None:
    if name is not None and str(name) not in names:
        raise ValueError(f"--reference {name} is none of the sensors, which are {listed(names)}.")
    return None if name is None else names.index(str(name))


def _written(form: TimeForm, seconds: np.ndarray) -> pl.Series:
    """To the microsecond, which is finer than any drift needs."""
    if form.kind == "number":
        return fine_column(seconds).alias("time")
    whole = np.floor(np.nan_to_num(seconds))
    origins = pl.select(pl.lit(pl.Series(whole.astype(np.int64))).cast(pl.Int128) * TICKS).to_series()
    return form.write(origins, (seconds - whole).round(FINE_PLACES))


def _draw(path: Path, result: _Result) -> None:
    from tdoanet.pipeline.pictures import draw_results, is_page
    from tdoanet.plots import save_figure
    from tdoanet.plots.calibration import calibration_figure

    found, names, frame, _ = result
    if not is_page(path):
        save_figure(calibration_figure(found, names, frame.is_map), path)
        return
    draw_results(path, None, frame, names, found.deployment.sensors.numpy(), calibration=found)
