"""Folders of tables, among which other files lie."""

import logging
import re
from collections.abc import Callable, Iterable
from pathlib import Path
from typing import TypeVar

from tdoanet.io.audio import audio_files
from tdoanet.io.names import listed
from tdoanet.io.sensors import Sensors
from tdoanet.io.tables import FilePath, MissingColumn, as_paths

log = logging.getLogger(__name__)

TABLE_SUFFIXES = (".csv", ".tsv", ".txt", ".sum", ".xlsx", ".parquet")
# What lies beside a detector's tables: BirdNET's settings, an AudioMoth's, and other recorders' logs.
NO_TABLES = re.compile(r"(?i)BirdNET.*params\.csv|(CONFIG|loclog)\.TXT|.*_Summary\.txt")
COMBINED = re.compile(r"(?i)(BirdNET_(CombinedTable|SelectionTable|AudacityLabels|Kaleidoscope)|scores)\.\w+")
# In the first line of what the commands write, and of an AudioMoth's log of GPS pulses.
_NO_INPUT = re.compile(rb"\W(ellipse_major|polarity)\W|PPS_NUMBER")
Read = TypeVar("Read")


def read_each(
    given: FilePath | Iterable[FilePath] | None, read: Callable[[Path], Read], sensors: Sensors | None
) -> list[Read]:
    """Each table, with those of each folder and its subfolders in order of name, but for that of the ``sensors``.

    Of a folder's files, those are left out that lack a column which ``read`` needs.
    """
    tables: dict[Path, Read] = {}
    for path in as_paths(given):
        found, failures = _tables_in(path, sensors.path if sensors else None) if path.is_dir() else [path], {}
        for one in found:
            try:
                tables[one.resolve()] = read(one)
            except MissingColumn as error:
                failures[one.name] = error
        if failures and not any(one.resolve() in tables for one in found):
            raise next(iter(failures.values()))
        if failures:
            log.warning(f"Left out of {path}: {listed(list(failures))}. {next(iter(failures.values()))}")
    return list(tables.values())


def _tables_in(folder: Path, but: Path | None) -> list[Path]:
    """A table that combines the others is left out, and so are the results of earlier runs."""
    found = [one for one in audio_files(folder, TABLE_SUFFIXES) if but is None or one.resolve() != but.resolve()]
    found = [one for one in found if not (NO_TABLES.fullmatch(one.name) or _NO_INPUT.search(first_line(one)))]
    if not found:
        raise ValueError(f"{folder} holds no tables to read. Their names must end in {', '.join(TABLE_SUFFIXES)}.")
    return [one for one in found if not COMBINED.fullmatch(one.name)] or found


def first_line(path: Path) -> bytes:
    with path.open("rb") as file:
        return file.readline(2**12)
