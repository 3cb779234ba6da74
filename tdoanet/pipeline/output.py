"""Where a command's table and plot go."""

import logging
from collections import Counter
from collections.abc import Callable, Iterator
from contextlib import contextmanager, nullcontext
from dataclasses import dataclass, field
from functools import wraps
from pathlib import Path
from typing import ParamSpec

import polars as pl

from tdoanet.atomic import guarding
from tdoanet.io import Frame, geojson
from tdoanet.io.exports import columns, require_named_columns
from tdoanet.io.results import in_own_units
from tdoanet.io.tables import FilePath
from tdoanet.io.writers import FOREIGN_SUFFIXES, GEOJSON_SUFFIXES, WriteRows, open_results

log = logging.getLogger(__name__)

PICTURE_SUFFIXES = (".png", ".pdf", ".svg", ".jpg", ".jpeg", ".tif", ".tiff")
PAGE_SUFFIXES = (".html", ".htm")


Arguments = ParamSpec("Arguments")


def guarded(command: Callable[Arguments, pl.DataFrame]) -> Callable[Arguments, pl.DataFrame]:
    """A command that refuses to write its ``output`` or its ``plot`` over any file that it reads.

    Its ``column`` holds for every table that it reads.
    """

    @wraps(command)
    def run(*inputs: Arguments.args, **flags: Arguments.kwargs) -> pl.DataFrame:
        outputs = (Path(str(flags[name])) for name in ("output", "plot") if flags.get(name) not in (None, "-"))
        with guarding(*outputs), columns(flags.get("column")):  # type: ignore[arg-type]
            return command(*inputs, **flags)

    return run


@dataclass
class Output:
    """Checked before any work is done. ``path`` is None for no file, and "-" for standard output."""

    path: Path | None
    plot: Path | None
    collect: bool
    parts: list[pl.DataFrame] = field(default_factory=list)

    @classmethod
    def of(cls, output: FilePath | None, plot: FilePath | None = None, collect: bool = True) -> "Output":
        path, picture = (None if name is None else Path(name) for name in (output, plot))
        if picture is not None and picture.suffix.lower() not in PICTURE_SUFFIXES + PAGE_SUFFIXES:
            raise ValueError(f"Cannot draw {plot} in that format. End the name with .html, .png, .pdf, .svg or .jpg.")
        if path is not None and path.suffix.lower() in FOREIGN_SUFFIXES:
            raise ValueError(f"Cannot write {path} in that format. Tables are written as .csv, .tsv or .geojson.")
        return cls(path, picture, collect)

    @property
    def file(self) -> Path | None:
        return None if self.path == Path("-") else self.path

    @property
    def table(self) -> pl.DataFrame:
        """What was written. Without ``collect`` it has the columns, and no rows."""
        return pl.concat(self.parts)

    def refuse_geojson(self, why: str) -> None:
        if self.path and self.path.suffix.lower() in GEOJSON_SUFFIXES:
            raise ValueError(f"Cannot write {self.path}: {why}. Write a .csv.")

    @contextmanager
    def open(
        self, frame: Frame | None = None, *, keep_partial: bool = False, sensors: geojson.Sensors | None = None
    ) -> Iterator[WriteRows]:
        """A function that adds rows, in metres, to the table. GeoJSON also holds the ``sensors``."""
        require_named_columns()
        with (
            open_results(self.file, frame, keep_partial=keep_partial, sensors=sensors)
            if self.path
            else nullcontext() as write
        ):

            def add(rows: pl.DataFrame) -> None:
                if self.collect or not self.parts:
                    self.parts.append(in_own_units(rows if self.collect else rows.clear(), frame))
                if write:
                    write(rows)

            yield add


class Summary:
    """The closing message: how many events have each status, and what would help those without an answer."""

    def __init__(self) -> None:
        self.statuses: Counter[str] = Counter()
        self.without_std = self.second_positions = 0

    def add(self, rows: pl.DataFrame) -> None:
        self.statuses.update(dict(rows["status"].value_counts().sort("status").rows()))
        self.second_positions += int((rows["reason"] == "second_position").sum())
        placed = pl.col("ellipse_major").is_null() & pl.col("status").is_in(["ok", "ambiguous"])
        self.without_std += rows.select(placed.sum()).item()

    def report(self, *, from_recordings: bool) -> None:
        counts, total = self.statuses, self.statuses.total()
        listing = ", ".join(f"{count:,} {status}" for status, count in counts.most_common())
        log.info(f"{total:,} row{'s' * (total != 1)}{': ' * bool(total)}{listing}.")
        answered = total - counts["underdetermined"]
        if self.without_std:
            remedy = "More sensors would give one" if from_recordings else "Give --std, the times' error in seconds"
            log.warning(f"{self.without_std:,} position(s) have no error bar, as no sensor was spare. {remedy}.")
        if 2 * self.second_positions > answered:
            log.info("Where two positions fit, --height or --bounds can rule one out.")
        if 4 * counts["inconsistent"] > answered:
            log.warning(
                f"No position explains {counts['inconsistent']:,} event(s). `tdoanet check` looks for the cause."
            )
        elif from_recordings and not answered:
            log.warning("No sound was found that enough sensors share. `tdoanet check` looks for the cause.")
