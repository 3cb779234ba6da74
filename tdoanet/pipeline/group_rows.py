"""``tdoanet group``: rows of results → the spots that sources keep to, and their turns."""

import logging
from collections.abc import Mapping, Sequence
from pathlib import Path

import numpy as np
import polars as pl

from tdoanet.analysis.spots import Spots, find_spots
from tdoanet.atomic import guarding
from tdoanet.io import read_sensors
from tdoanet.io.result_tables import Results, read_results
from tdoanet.io.results import FINE_PLACES, fix_rows
from tdoanet.io.tables import FilePath
from tdoanet.io.times import FLOAT_SECONDS
from tdoanet.localize.naming import SURE_LABEL
from tdoanet.pipeline.output import PAGE_SUFFIXES, Output, guarded

log = logging.getLogger(__name__)

TURN_PAUSE = 1.0  # s: a talker's pauses for breath are shorter, and so are those within a song


@guarded
def group(
    result: FilePath,
    *,
    sensors: FilePath | None = None,
    crs: str | None = None,
    rows: FilePath | None = None,
    turns: FilePath | None = None,
    output: FilePath | None = None,
    plot: FilePath | None = None,
    column: Mapping[str, str] | Sequence[str] | None = None,
    collect: bool = True,
) -> pl.DataFrame:
    """A row for each place or direction that the rows of ``result`` keep to, the busiest first.

    ``rows`` gets ``result`` again with each row's spot, and ``turns`` each stretch in which a spot sounded. ``sensors``
    are drawn, and they or ``crs`` put eastings and northings on the globe.
    """
    out, others = Output.of(output, plot, collect), [Output.of(path, collect=False) for path in (rows, turns)]
    if out.plot and out.plot.suffix.lower() in PAGE_SUFFIXES:
        raise ValueError(f"Cannot draw {plot}: spots have no interactive map. End the name with .png, .pdf or .svg.")
    for other in others:
        other.refuse_geojson("only the spots are written as GeoJSON")
    with guarding(out.file, out.plot, *(other.file for other in others)):
        survey = read_sensors(sensors, crs=crs) if sensors else None
        results = read_results(result, survey, crs)
    if turns is not None and not (results.table.has_values("start") and results.table.has_values("end")):
        raise ValueError(f"{result} has no start and end times, so it has no turns. Leave out --turns.")
    spots = find_spots(results.sightings)
    _report(results, spots)
    members = _members(results, spots)
    stretches = _turns(members)
    table = _spot_rows(results, spots, members, stretches)
    with out.open(results.frame, sensors=(survey.names, survey.positions) if survey else None) as write:
        write(table)
    if rows is not None:
        with others[0].open() as write:
            earlier = [results.table.headings[index].text for index in results.table.matches("spot")]
            write(results.cells.drop(earlier).with_columns(spot=pl.Series(spots.of_row + 1).replace(0, None)))
    if turns is not None:
        with others[1].open() as write:
            write(stretches.insert_column(1, table["label"].gather(stretches["spot"] - 1)))
    if out.plot:
        from tdoanet.pipeline.pictures import draw_spots

        draw_spots(out.plot, table, members, results, survey)
    return out.table


def _members(results: Results, spots: Spots) -> pl.DataFrame:
    """The rows that are at a spot, in order of time."""
    times = {"when": results.sightings.time, "start": results.times("start"), "end": results.times("end")}
    members = pl.DataFrame({"spot": spots.of_row + 1, **times, "label": results.labels}, nan_to_null=True)
    members = members.with_columns(pl.when(results.text("end").is_not_null()).then("start"))
    return members.with_row_index("row").filter(pl.col("spot") > 0).sort("when", nulls_last=True, maintain_order=True)


def _turns(members: pl.DataFrame) -> pl.DataFrame:
    is_new = pl.col("start") > pl.col("end").cum_max().shift() + TURN_PAUSE
    return (
        members.drop_nulls(["start", "end"])
        .sort("start", maintain_order=True)
        .with_columns(turn=is_new.fill_null(True).cum_sum().over("spot"))
        .group_by("spot", "turn", maintain_order=True)
        .agg(pl.min("start"), pl.max("end"), calls=pl.len())
        .drop("turn")
    )


def _spot_rows(results: Results, spots: Spots, members: pl.DataFrame, turns: pl.DataFrame) -> pl.DataFrame:
    """Times keep the form that they have in the rows."""
    seconds, times = results.sightings.time, {"time": results.text("time").fill_null(results.text("start"))}
    is_number = not times["time"].str.contains(":").any()
    if is_number and not (abs(seconds) > FLOAT_SECONDS**2).any():
        times["time"] = pl.Series(seconds, nan_to_null=True)
    if results.table.has_values("clock_time"):
        times["clock_time"] = results.text("clock_time")
    members = members.with_columns(values.gather(members["row"]).alias(name) for name, values in times.items())
    ends = (
        getattr(pl.col(name).drop_nulls(), end)().alias(f"{end}_{name}") for name in times for end in ("first", "last")
    )
    facts = members.group_by("spot").agg(pl.col("label").drop_nulls().first(), pl.len().alias("calls"), *ends)
    facts = facts.join(_likely_labels(results, spots), "spot", "left").with_columns(pl.coalesce("label", "likely"))
    sounded = (pl.col("end") - pl.col("start")).sum().round(FINE_PLACES)
    facts = facts.join(turns.group_by("spot").agg(turns=pl.len(), duration=sounded), "spot", "left").sort("spot")
    fix = spots.fix if results.dims == 3 else spots.fix.in_the_plane()
    places = fix_rows(fix, results.frame, []).drop("rejected", "time", "spare")
    return facts.drop("likely").hstack(places)


def _likely_labels(results: Results, spots: Spots) -> pl.DataFrame:
    """For a spot whose calls are each in doubt, the one label that some call there surely has, if there is one."""
    likeliest = results.text("other_labels").str.extract("^([^;]*)")
    doubt = pl.Series(1 - results.table.optional_numbers("label_confidence"), nan_to_null=True)
    calls = pl.DataFrame({"spot": spots.of_row + 1, "likely": likeliest, "doubt": doubt}).drop_nulls()
    labels = calls.group_by("spot", "likely").agg(pl.col("doubt").product()).filter(pl.col("doubt") < 1 - SURE_LABEL)
    return labels.filter(pl.col("spot").is_unique()).drop("doubt")


def _report(results: Results, spots: Spots) -> None:
    rows, count = results.sightings, len(spots.label)
    has_error = np.isfinite(np.where(np.isnan(rows.position[:, 0]), rows.angle_std[:, 0], rows.covariance[:, 0, 0]))
    bare = rows.is_answered & ~has_error
    if bare.any() and not (rows.is_answered & has_error).any():
        raise ValueError(
            f"The rows of {Path(results.table.path)} have no error bars, by which they are grouped. "
            "Keep the ellipse and std columns, or give `tdoanet solve` the times' error with --std."
        )
    wrong = results.reviews == "wrong"
    left_out = {
        "alone or passing by": rows.is_answered & has_error & (spots.of_row < 0),
        "with no error bar": bare,
        "unanswered": ~rows.is_answered & ~wrong,
        "marked wrong": wrong,
    }
    listing = ", ".join(f"{mask.sum():,} {why}" for why, mask in left_out.items() if mask.any())
    held = f"{count:,} spot{'s' * (count != 1)}, with {(spots.of_row >= 0).sum():,} of {len(wrong):,} rows."
    log.info(held + f" Left out: {listing}." * bool(listing))
