"""Folders of event tables, and those that a detector wrote for each recorder."""

import re
from collections.abc import Iterable, Sequence
from dataclasses import replace
from pathlib import Path

import numpy as np
import polars as pl

from tdoanet.io.events import Events
from tdoanet.io.recordings import Recordings
from tdoanet.io.tables import FilePath, as_paths
from tdoanet.localize.labels import Detections

TABLE_SUFFIXES = (".csv", ".tsv", ".txt")
# What lies beside a detector's tables: BirdNET's settings, an AudioMoth's, and a Song Meter's log.
NO_TABLES = re.compile(r"(?i)BirdNET_analysis_params\.csv|CONFIG\.TXT|.*_Summary\.txt")
COMBINED = re.compile(r"(?i)BirdNET_(CombinedTable|SelectionTable|AudacityLabels|Kaleidoscope)\.\w+")  # of the others
_NAMES = ("commonname", "species", "label", "scientificname", "speciescode")
LABELS = (*_NAMES, "annotation", "class", "autoid", "manualid")
CONFIDENCES = ("confidence", "score", "probability")


def event_tables(events: FilePath | Iterable[FilePath] | None, sensors: FilePath | None) -> list[Path]:
    """The tables that ``--events`` names, with those of each folder and its subfolders in order of name."""
    tables: dict[Path, Path] = {}
    survey = None if sensors is None else Path(sensors).resolve()
    for path in as_paths(events):
        found = [path]
        if path.is_dir():
            found = [one for one in sorted(path.rglob("*")) if one.suffix.lower() in TABLE_SUFFIXES and one.is_file()]
            found = [one for one in found if not any(part.startswith(".") for part in one.relative_to(path).parts)]
            found = [one for one in found if not NO_TABLES.fullmatch(one.name) and one.resolve() != survey]
            found = [one for one in found if not COMBINED.fullmatch(one.name)] or found
        if not found:
            raise ValueError(f"{path} holds no event tables: no name in it ends in {', '.join(TABLE_SUFFIXES)}.")
        tables |= {one.resolve(): one for one in found}
    return list(tables.values())


def join_events(tables: list[Events]) -> Events:
    """Several tables as one. A name that two of them share gets its table's name before it."""
    if len(tables) == 1:
        return tables[0]
    names = [name for table in tables for name in table.names]
    if len(set(names)) < len(names):
        names = [f"{table.table.path.name}:{name}" for table in tables for name in table.names]
    # The unnamed column gives a table that has no other columns its number of rows.
    columns = [pl.DataFrame({"": table.starts, **table.columns.to_dict()}) for table in tables]
    return replace(
        tables[0],
        names=names,
        starts=np.concatenate([table.starts for table in tables]),
        ends=np.concatenate([table.ends for table in tables]),
        bands=np.concatenate([table.bands for table in tables]),
        sensors=[listed for table in tables for listed in table.sensors],
        columns=pl.concat(columns, how="diagonal").drop(""),
        recorder=[name for table in tables for name in table.recorder],
    )


def are_detections(tables: list[Events]) -> bool:
    """Whether rows are what each recorder heard on its own, so that several may be one call."""
    recorders = {name for table in tables for name in table.recorder}
    if any(any(table.sensors) for table in tables) or (len(tables) == 1 and len(recorders - {None}) < 2):
        return False
    if None in recorders and len(recorders) > 1:
        table = next(table for table in tables if None in table.recorder)
        raise ValueError(
            f"{table.table.place(table.recorder.index(None))}: it is not known which recorder heard this, as it is of "
            "other rows. Name the table after its recording, or give it a File column."
        )
    return bool(recorders) and None not in recorders


def detections_of(events: Events, recordings: Recordings) -> Detections:
    index, columns, known = {name: sensor for sensor, name in enumerate(recordings.names)}, events.columns, {}
    if heading := label_heading(columns):
        known["label"] = columns[heading].fill_null("").rank("dense").to_numpy()
    if heading := _heading(columns, CONFIDENCES):
        known["confidence"] = (
            columns[heading].str.replace(",", ".").cast(pl.Float64, strict=False).fill_null(0).to_numpy()
        )
    sensor = [index[name or ""] for name in events.recorder]
    return Detections.of(sensor=sensor, start=events.starts, end=events.ends, band=events.bands, **known)


def label_heading(columns: pl.DataFrame) -> str | None:
    return _heading(columns, LABELS)


def without_labels(columns: pl.DataFrame, doubted: np.ndarray) -> pl.DataFrame:
    """With every column that names a label emptied in the ``doubted`` rows."""
    headings = [heading for heading in columns.columns if _plain(heading) in LABELS]
    return columns.with_columns(
        pl.when(pl.Series(~doubted)).then(pl.selectors.by_name(heading)).alias(heading) for heading in headings
    )


def _plain(heading: str) -> str:
    return re.sub(r"\W|_", "", heading.lower())


def _heading(columns: pl.DataFrame, names: Sequence[str]) -> str | None:
    headings = {_plain(heading): heading for heading in reversed(columns.columns)}
    return next((headings[name] for name in names if name in headings and columns[headings[name]].count()), None)
