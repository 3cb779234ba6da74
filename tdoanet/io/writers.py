"""Tables of results to CSV or GeoJSON, without ever costing the user a file."""

import io
import logging
import os
import sys
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import TextIO

import polars as pl

from tdoanet.io import geojson
from tdoanet.io.audio import AUDIO_SUFFIXES
from tdoanet.io.frames import EarthFrame, Frame

log = logging.getLogger(__name__)

GEOJSON_SUFFIXES = {".geojson", ".json"}
FOREIGN_SUFFIXES = AUDIO_SUFFIXES | {".xlsx", ".xls", ".ods", ".kml", ".kmz", ".gpx", ".shp", ".gpkg", ".parquet"}
ROWS_AT_ONCE = 20_000
# What a spreadsheet would run as a formula, unless it is a plain number.
_FORMULA, _NUMBER = r"^[=+\-@\t\r]", r"^[+-]?(\d+[.,]?\d*|[.,]\d+)([eE][+-]?\d+)?$"

WriteRows = Callable[[pl.DataFrame], None]


def check_outputs(outputs: Iterable[Path | None], inputs: Iterable[Path | str | None]) -> None:
    """Refuse, before any work is done, to write over an input or a folder, or two results to one file."""
    sources = [path for path in inputs if path is not None and Path(path).exists()]
    targets = [path for path in outputs if path is not None]
    for path in targets:
        if path.is_dir():
            raise ValueError(f"{path} is a folder. Give the name of a file to write.")
        if path.is_file() and any(path.samefile(source) for source in sources):
            raise ValueError(f"{path} is one of the inputs, and is never overwritten. Write to another file.")
        if path.suffix.lower() in FOREIGN_SUFFIXES:
            raise ValueError(f"Cannot write {path} in that format. Tables are written as .csv, .tsv or .geojson.")
    if len({path.resolve() for path in targets}) < len(targets):
        raise ValueError(f"{targets[0]} is given for both the table and the plot. Give each a file of its own.")


@contextmanager
def replacing(path: Path, *, keep_partial: bool = False) -> Iterator[Path]:
    """A path to write to, whose file takes the place of ``path`` only once it is complete.

    With ``keep_partial``, what an unfinished run wrote is kept: at ``path`` if nothing was there, else beside it.
    """
    if path.exists() and not path.is_file():  # a pipe or a device
        yield path
        return
    path = path.resolve() if path.is_symlink() else path
    path.parent.mkdir(parents=True, exist_ok=True)
    is_direct = keep_partial and not path.exists()
    partial = path if is_direct else path.with_name(f"{path.stem}.partial-{os.getpid()}{path.suffix}")
    try:
        yield partial
    except BaseException:
        if keep_partial and partial.exists() and partial.stat().st_size:
            log.warning(f"The run did not finish. The rows so far are in {partial}.")
        else:
            partial.unlink(missing_ok=True)
        raise
    if path.exists():
        partial.chmod(path.stat().st_mode)
    partial.replace(path)


@contextmanager
def open_results(path: Path | None, frame: Frame | None = None, *, keep_partial: bool = False) -> Iterator[WriteRows]:
    """A function that appends rows to ``path``, or to standard output, at once. The suffix picks the format."""
    if path is None:
        if isinstance(sys.stdout, io.TextIOWrapper):
            sys.stdout.reconfigure(encoding="utf-8")
        yield _csv_writer(sys.stdout, ",")
        return
    is_geojson = path.suffix.lower() in GEOJSON_SUFFIXES
    if is_geojson and not isinstance(frame, EarthFrame):
        raise ValueError(
            f"Cannot write {path}: GeoJSON holds positions on the globe, so it needs sensors in latitude and "
            "longitude, or their projection, as in --crs EPSG:32612 for UTM zone 12 north (32712 for south). "
            "Otherwise write a .csv."
        )
    with replacing(path, keep_partial=keep_partial) as partial, partial.open("w", encoding="utf-8", newline="") as file:
        if is_geojson and isinstance(frame, EarthFrame):
            with _geojson_writer(file, frame) as write:
                yield write
        else:
            yield _csv_writer(file, "\t" if path.suffix.lower() == ".tsv" else ",")


def _csv_writer(file: TextIO, separator: str) -> WriteRows:
    is_first = True

    def write(rows: pl.DataFrame) -> None:
        nonlocal is_first
        rows = rows.with_columns(_keep_as_text(pl.col(pl.String)))
        rows.columns = pl.select(_keep_as_text(pl.lit(pl.Series(rows.columns)))).to_series().to_list()
        for start in range(0, max(len(rows), 1), ROWS_AT_ONCE):
            file.write(rows.slice(start, ROWS_AT_ONCE).write_csv(include_header=is_first, separator=separator))
            is_first = False
        file.flush()

    return write


def _keep_as_text(cells: pl.Expr) -> pl.Expr:
    """Put a spreadsheet's own mark for text before anything that it would run. The table reader takes it off."""
    is_formula = cells.str.contains(_FORMULA) & ~cells.str.contains(_NUMBER)
    return pl.when(is_formula).then(cells.str.replace("^", "'")).otherwise(cells)


@contextmanager
def _geojson_writer(file: TextIO, frame: EarthFrame) -> Iterator[WriteRows]:
    opening = '{"type":"FeatureCollection","features":[\n'
    is_open = False

    def write(rows: pl.DataFrame) -> None:
        nonlocal is_open
        for part in rows.iter_slices(ROWS_AT_ONCE):
            file.write((",\n" if is_open else opening) + geojson.features(part, frame).str.join(",\n").item())
            is_open = True
        file.flush()

    try:
        yield write
        if not is_open:
            file.write(opening)
            is_open = True
    finally:
        if is_open:  # an interrupted run still leaves a whole document
            file.write("\n]}\n")
