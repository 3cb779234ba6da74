"""Tables of results to CSV or GeoJSON, without ever costing the user a file."""

import io
import logging
import os
import sys
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path
from typing import TextIO

import polars as pl
from filelock import FileLock, Timeout

from tdoanet.atomic import replacing
from tdoanet.io import geojson
from tdoanet.io.frames import EarthFrame, Frame
from tdoanet.io.geojson import ROWS_AT_ONCE
from tdoanet.io.opening import SUFFIXES
from tdoanet.io.results import in_own_units

log = logging.getLogger(__name__)

GEOJSON_SUFFIXES = {".geojson", ".json"}
FOREIGN_SUFFIXES = SUFFIXES | {".xlsx", ".xls", ".ods", ".kml", ".kmz", ".gpx", ".shp", ".gpkg", ".parquet"}
# What a spreadsheet would run as a formula, unless it is a plain number.
FORMULA, NUMBER = r"^[=+\-@\t\r]", r"^[+-]?(\d+[.,]?\d*|[.,]\d+)([eE][+-]?\d+)?$"

WriteRows = Callable[[pl.DataFrame], None]


@contextmanager
def open_results(
    path: Path | None, frame: Frame | None = None, *, keep_partial: bool = False, sensors: geojson.Sensors | None = None
) -> Iterator[WriteRows]:
    """A function that appends rows to ``path``, or to standard output, at once. The suffix picks the format.

    GeoJSON also holds the ``sensors``.
    """
    if path is None:
        if isinstance(sys.stdout, io.TextIOWrapper):
            sys.stdout.reconfigure(encoding="utf-8")
        yield _csv_writer(sys.stdout, ",", frame)
        return
    is_geojson = path.suffix.lower() in GEOJSON_SUFFIXES
    if is_geojson and not isinstance(frame, EarthFrame):
        raise ValueError(
            f"Cannot write {path}: GeoJSON holds positions on the globe, so it needs sensors in latitude and "
            "longitude, or their projection, as in --crs EPSG:32612 for UTM zone 12 north (32712 for south). "
            "Otherwise write a .csv."
        )
    with _output(path, keep_partial, is_geojson) as file:
        if is_geojson and isinstance(frame, EarthFrame):
            with geojson.writer(file, frame, sensors) as write:
                yield write
        else:
            yield _csv_writer(file, "\t" if path.suffix.lower() == ".tsv" else ",", frame)


@contextmanager
def _output(path: Path, keep_partial: bool, is_document: bool) -> Iterator[TextIO]:
    """The open file. With ``keep_partial``, an unfinished run's rows stay: at ``path`` if it was free, else beside it.

    Rows go straight to a free ``path``, but not a document, which is invalid until it is closed.
    """

    def keep(partial: Path) -> None:
        is_whole = not isinstance(sys.exception(), OSError)  # a full disk takes no closing bracket
        kept = partial.replace(path) if is_whole and not path.exists() else partial
        log.warning(f"The run did not finish. The rows so far are in {kept}.")

    def keep_in_place(failure: object, *_: object) -> None:
        if failure and path.exists():
            keep(path) if path.stat().st_size else path.unlink()

    with ExitStack() as stack:
        if path.is_file() or not path.exists():
            stack.enter_context(sole_writer(path))
        if keep_partial and not is_document and not path.exists():
            stack.push(keep_in_place)
            target = path
        else:
            target = stack.enter_context(replacing(path, unfinished=keep if keep_partial else None))
        yield stack.enter_context(target.open("w", encoding="utf-8", newline=""))


@contextmanager
def sole_writer(path: Path) -> Iterator[None]:
    """Refuse to go on while another run writes to ``path``. The system frees the lock of a run that is killed."""
    real = Path(os.path.realpath(path))
    path.parent.mkdir(parents=True, exist_ok=True)
    lock = FileLock(real.with_name(f".{real.name}.lock"), timeout=0)
    try:
        lock.acquire()
    except Timeout:
        raise ValueError(f"Another run is writing {path}. Wait for it, or write to another file.") from None
    try:
        yield
    finally:
        with suppress(OSError):  # Windows deletes no open file, and filelock deletes it there
            Path(lock.lock_file).unlink()
        lock.release()


def _csv_writer(file: TextIO, separator: str, frame: Frame | None) -> WriteRows:
    is_first = True

    def write(rows: pl.DataFrame) -> None:
        nonlocal is_first
        rows = in_own_units(rows, frame).with_columns(_keep_as_text(pl.col(pl.String)))
        rows.columns = pl.select(_keep_as_text(pl.lit(pl.Series(rows.columns)))).to_series().to_list()
        for start in range(0, max(len(rows), 1), ROWS_AT_ONCE):
            file.write(rows.slice(start, ROWS_AT_ONCE).write_csv(include_header=is_first, separator=separator))
            is_first = False
        file.flush()

    return write


def _keep_as_text(cells: pl.Expr) -> pl.Expr:
    """Put a spreadsheet's own mark for text before anything that it would run. The table reader takes it off."""
    is_formula = cells.str.contains(FORMULA) & ~cells.str.contains(NUMBER)
    return pl.when(is_formula).then(cells.str.replace("^", "'")).otherwise(cells)
