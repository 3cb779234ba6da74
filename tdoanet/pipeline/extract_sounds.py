"""``tdoanet extract``: recordings and rows of results → each source's own sound, with its levels."""

import logging
import re
from collections.abc import Iterable
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np
import polars as pl
import torch

from tdoanet.analysis.blocks import Heard
from tdoanet.analysis.extraction import Extractor
from tdoanet.analysis.spots import find_spots
from tdoanet.atomic import guarding
from tdoanet.geometry import toward
from tdoanet.io import Recordings, columns
from tdoanet.io.clips import ClipFolder
from tdoanet.io.exports import require_named_columns
from tdoanet.io.result_tables import Results, codes, read_results
from tdoanet.io.results import FINE_PLACES
from tdoanet.io.tables import FilePath
from tdoanet.io.times import is_dated, to_seconds
from tdoanet.io.writers import sole_writer
from tdoanet.model import Deployment
from tdoanet.pipeline.listening import audio_of
from tdoanet.pipeline.mistakes import dead_channels
from tdoanet.pipeline.output import Output
from tdoanet.pipeline.runner import progress_bar
from tdoanet.pipeline.site import SiteOptions, required
from tdoanet.spectrogram import tempo_of

log = logging.getLogger(__name__)

INDEX = "index.csv"
LONGEST_PAUSE = 10.0  # s within one file
INSTANT_SECONDS = 1.0  # that a row lasts which has a time but no length, at the tempo of audible sound
LONGEST_NAME = 40  # letters of a label or an event in a file's name
KINDS = ("spot", "track", "event")


def extract(
    recordings: FilePath | Iterable[FilePath],
    *,
    rows: FilePath,
    output: FilePath,
    sensors: FilePath | None = None,
    **site_options: Any,
) -> pl.DataFrame:
    """Write a WAV for each spot, track or call of ``rows`` to the folder ``output``, and return its index.

    ``site_options`` are the fields of `SiteOptions`.
    """
    folder = Path(output)
    with guarding(folder / INDEX if folder.is_dir() else None), columns(site_options.get("column")):
        options = SiteOptions(**site_options)
        survey = required(options.survey(sensors))
        audio, results = options.recordings(recordings, survey, None, None), read_results(rows, survey)
        if audio.is_iq:
            raise ValueError("IQ recordings hold radio, and `tdoanet extract` writes sound. Give audio files.")
        deployment = replace(options, dims=options.dims or results.dims).of_recordings(audio, survey.speed)
        sensitivity = survey.sensitivity(audio.rows)
        heard, table = _heard(results, audio, deployment.on_cpu())
        require_named_columns()
    clips = _clips(table)
    files = ClipFolder(folder, [INDEX, *clips["file"]])

    dead = dead_channels(audio_of(audio), deployment)
    dead.report(audio.names)
    usable = np.isin(np.arange(deployment.count), dead.left_out, invert=len(dead.left_out) < deployment.count)
    extractor = Extractor(audio_of(audio), deployment, heard, usable, sensitivity, options.salinity)
    levels = np.full((len(clips), 2), np.nan)
    with sole_writer(folder / INDEX), progress_bar(len(clips), "clip") as progress:
        try:
            for clip in clips.with_row_index().sort("source", "start").iter_rows(named=True):
                found, samples = list[float](), round((clip["end"] - clip["start"]) * audio.sample_rate)
                files.write_sound(
                    clip["file"], extractor.sound(np.array(clip["rows"]), found), audio.sample_rate, samples
                )
                levels[clip["index"]] = np.nan_to_num(found, nan=np.inf)
                progress.update()
        finally:  # an interrupted run lists what it finished
            index = _index(clips, levels)
            with files.writing(INDEX) as path, Output.of(path, collect=False).open() as write:
                write(index)
    unit = "dB SPL" if sensitivity.any() else "dB of full scale"
    log.info(f"Wrote {len(index):,} clip{'s' * (len(index) != 1)} and {INDEX} to {folder}. Levels are in {unit}.")
    if others := sum(path.name not in set(clips["file"]) for path in folder.glob("[0-9]*.wav")):
        log.info(f"{others:,} other file(s) there are not of this run, and were left as they are.")
    return index


def _heard(results: Results, audio: Recordings, deployment: Deployment) -> tuple[Heard, pl.DataFrame]:
    """The answered rows that the recordings reach, on their time axis, and what the index says of each."""
    rows, sensors, dims = results.sightings, deployment.sensors.numpy(), deployment.dims
    is_placed = np.isfinite(rows.position[:, 0])
    angles = np.nan_to_num(rows.angles).T
    point = np.where(is_placed[:, None], rows.position[:, :dims], toward(sensors, *angles))
    span, shift = _spans(results, audio, deployment, point, is_placed)
    starts, ends = np.array(audio.spans).T
    following = ends.searchsorted(span[:, 0], "right").clip(max=len(ends) - 1)
    is_reached = (span[:, 0] < ends[following]) & (span[:, 1] > starts[following])
    if missed := int((rows.is_answered & ~is_reached).sum()):
        outside = f"{missed:,} answered row(s) of {results.table.path} have no time within the recordings"
        if missed == rows.is_answered.sum():
            raise ValueError(
                f"{outside}, which run from {starts[0]:.10g} to {ends[-1]:.10g} s. Give the recordings that the rows "
                "were made from. If their times are not seconds, name the unit, as in --column time_ms=time."
            )
        log.warning(f"{outside}, and are left out.")
    span = span.clip(starts[0], ends[-1])

    # Rows at one spot are one voice, whichever files they go to.
    names = {kind: results.text(kind) for kind in KINDS}
    names["event"] = names["event"].fill_null(pl.int_range(1, len(span) + 1, eager=True).cast(pl.String))
    spots, count = find_spots(rows), len(span)
    spot, track = codes(names["spot"]), rows.track
    unit = np.where(spot > 0, spot, np.where(track > 0, count + track, 2 * count + 1 + np.arange(count)))
    source = np.where(spots.of_row >= 0, -1 - spots.of_row, unit)
    (east, north, up), places = spots.fix.direction.numpy().T, spots.fix.position.numpy()[:, :dims]
    places = np.where(np.isnan(places), toward(sensors, *np.degrees([np.arctan2(north, east), np.arcsin(up)])), places)
    still = {-1 - int(one): places[one] for one in np.flatnonzero(spots.is_still)}

    kept = np.flatnonzero(rows.is_answered & is_reached)
    kept = kept[np.argsort(span[kept, 0], kind="stable")]
    heard = Heard(span[kept], point[kept], is_placed[kept], results.bands[kept], source[kept], still)
    start, end = (span - shift).T
    facts = {"unit": unit, "source": source, "start": start, "end": end, "turn": np.radians(rows.angles[:, 0])}
    table = pl.DataFrame(names | facts | {"label": results.labels}, nan_to_null=True)[kept]
    dates = [audio.on_clock(span[kept, 0])] * audio.is_dated
    return heard, table.with_columns(dates).with_row_index("rows")


def _spans(
    results: Results, audio: Recordings, deployment: Deployment, point: np.ndarray, is_placed: np.ndarray
) -> tuple[np.ndarray, float]:
    """``(rows, 2)`` seconds on the recordings' axis, and by how much that is ahead of the rows' own."""
    table = results.table

    def seconds(role: str) -> np.ndarray:
        if not table.has_values(role):
            return np.full(len(table), np.nan)
        ticks, form = table.times_and_form(role, required=False)
        if not is_dated(ticks):
            return to_seconds(ticks)
        if not audio.is_dated:
            return np.full(len(table), np.nan)
        zone = audio.local_zone(table.path) if form.kind == "date" and not form.zone else 0
        return to_seconds(ticks) - float(audio.origin or 0) - zone

    start, end, time = map(seconds, ("start", "end", "time"))
    # The rows' seconds count from their earliest recording, which need not be among these. Their dates tell.
    shifts = (seconds("clock_time") - time)[results.text("clock_time").str.contains(r"[.,]\d{6}").fill_null(False)]
    shift = round(float(np.nanmedian(shifts)), FINE_PLACES - 1) if np.isfinite(shifts).any() else 0.0
    parts = torch.from_numpy(point).split(max(1, 2**20 // deployment.count))
    travel = torch.cat([deployment.travel_times(part).amin(-1) for part in parts]).numpy()
    onset = time + np.where(is_placed, travel, 0)
    start = np.where(np.isnan(end), np.fmin(start, onset), start)
    end = np.where(end > start, end, start + INSTANT_SECONDS * tempo_of(audio.sample_rate))
    return np.column_stack([start, end]) + shift, shift


def _clips(table: pl.DataFrame) -> pl.DataFrame:
    """A row for each file, with the ``rows`` that it holds. An id that they do not all share is left out."""
    is_new = pl.col("start") > pl.col("end").cum_max().shift() + LONGEST_PAUSE
    shared = (pl.when(pl.col(kind).n_unique() == 1).then(pl.first(kind)) for kind in KINDS)
    clips = (
        table.with_columns(part=is_new.fill_null(True).cum_sum().over("unit"))
        .group_by("unit", "part", maintain_order=True)
        .agg(
            *shared,
            pl.col("label").drop_nulls().first(),
            pl.min("start"),
            pl.max("end"),
            pl.col("^clock_time$").first(),
            "rows",
            pl.col("source").mode().min(),
            azimuth=pl.arctan2(pl.col("turn").sin().mean(), pl.col("turn").cos().mean()).degrees().round(3) % 360,
        )
    )

    def name(number: int, clip: dict[str, Any]) -> str:
        kind = next(kind for kind in KINDS if clip[kind] is not None)
        words = (re.sub(r"[\W_]+", "-", text or "")[:LONGEST_NAME].strip("-") for text in (clip[kind], clip["label"]))
        return "_".join(filter(None, [f"{number:04}", kind, *dict.fromkeys(words)])) + ".wav"

    names = [name(*one) for one in enumerate(clips.select(*KINDS, "label").iter_rows(named=True), 1)]
    return clips.insert_column(0, pl.Series("file", names, pl.String))


def _index(clips: pl.DataFrame, levels: np.ndarray) -> pl.DataFrame:
    """Of the clips that have ``levels``, of which an infinite one is unknown."""
    received, emitted = (pl.Series(one).replace(np.inf, None).round(2) for one in levels.T)
    index = clips.with_columns(pl.col("start", "end").round(FINE_PLACES), pl.col("azimuth").round(3))
    index = index.with_columns(calls=pl.col("rows").list.len(), received_level=received, source_level=emitted)
    return index.filter(~np.isnan(levels[:, 0])).drop("unit", "part", "rows", "source")
