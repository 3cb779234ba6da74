"""Where the events of a table lie on the recordings' time axis, given the files on which they were marked."""

import re
from pathlib import Path
from weakref import WeakKeyDictionary

import numpy as np
import polars as pl

from tdoanet.io.names import NameFinder, PathFinder
from tdoanet.io.opening import SPLIT_SECONDS
from tdoanet.io.recordings import Recordings
from tdoanet.io.stamps import find_in_name
from tdoanet.io.tables import Table

ROUNDING = 1e-3  # seconds, by which a table's times may miss the edge of a file


class FileIndex:
    """The files of some recordings, each recorder's in order of time. Each array is ``(files,)``."""

    def __init__(self, recordings: Recordings) -> None:
        owners: dict[object, list[int]] = {}
        for sensor, series, _ in recordings.tracks:
            owners.setdefault(series, []).append(sensor)
        own = sorted({track.series: 0 for track in recordings.tracks}, key=lambda one: (owners[one][0], one.start))
        self.paths = [file.path for series in own for file in series.files]
        self.find = PathFinder(self.paths)
        self.starts = np.concatenate([series.starts for series in own])  # on the recorder's clock
        self.lengths = np.array([float(file.duration) for series in own for file in series.files])
        self.played = np.cumsum(self.lengths) - self.lengths  # seconds in all the files before
        counts = [len(series.files) for series in own]
        self.sensors = np.repeat([owners[series][0] for series in own], counts)
        self.is_shared = np.repeat([len(owners[series]) > 1 for series in own], counts)  # between several sensors

    def called(self, text: str, table: Path) -> list[int]:
        """The files that a cell means. Of several of one name, those in folders named like the table's own."""
        found = self.find(text)
        if len(found) > 1:
            beside = self.find(str(table.absolute().with_name(self.paths[found[0]].name)))
            return sorted(set(found) & set(beside)) or found
        return found


_indices: WeakKeyDictionary[Recordings, FileIndex] = WeakKeyDictionary()  # one serves a whole folder of tables


def _index(recordings: Recordings) -> FileIndex:
    return _indices.get(recordings) or _indices.setdefault(recordings, FileIndex(recordings))


def own_files(table: Table, recordings: Recordings) -> list[int]:
    """The files with whose name the table's begins, as A3_20240501_053000_scores.txt or A3.Table.1.selections.txt."""
    name, files = table.path.name, _index(recordings)
    stems = (name[: gap.start()] + ".wav" for gap in reversed(list(re.finditer(r"[\W_]", name))))
    own = next((found for stem in stems if (found := files.called(stem, table.path))), [])
    stamp = None if own or table.has_values("file") or not recordings.is_dated else find_in_name(name)
    if stamp and (stamp.start() == 0 or NameFinder(recordings.names)([table.path.stem]) is not None):
        raise ValueError(
            f"{table.path} is named like a recording, and none of that name was given. Add it, or leave the table out."
        )
    return own


def place(
    table: Table, seconds: np.ndarray, recordings: Recordings, own: list[int]
) -> tuple[np.ndarray, list[str | None]]:
    """Each event's start on the recordings' time axis, and the sensor on whose file it was marked, if that is known.

    ``seconds`` count from the start of a file; but Raven's run on through the files that were opened together.
    """
    files, runs_on = _index(recordings), table.export is not None and table.export.name == "Raven"
    has_files = table.has_values("file")
    if has_files:
        named = _named_files(table, files)
        if named is None:
            return seconds, [None] * len(table)
        file, is_sure = named
        if "file offset" in table:
            seconds = table.numbers("file offset", {"s": 1.0})
        elif runs_on:
            seconds = _within_files(table, files, file, seconds, own)
    elif own or runs_on:
        first = own[0] if own else int(files.starts.argmin())
        last = int(files.sensors.searchsorted(files.sensors[first], "right")) - 1 if runs_on else first
        if not own and first == last:
            return seconds, [None] * len(table)
        file = (files.played.searchsorted(files.played[first] + seconds, "right") - 1).clip(first, last)
        seconds, is_sure = seconds - (files.played[file] - files.played[first]), np.full(len(table), len(own) == 1)
    else:
        return seconds, [None] * len(table)

    outside = (seconds < -ROUNDING) | (seconds > files.lengths[file] + ROUNDING)
    if outside.any() and (has_files or own):
        row = int(outside.argmax())
        raise ValueError(
            f"{table.place(row)}: the event starts {seconds[row]:.10g} s into {files.paths[file[row]].name}, which is "
            f"{files.lengths[file[row]]:.10g} s long. Check that the table belongs to these recordings."
        )
    sensors = files.sensors[file]
    is_sure = is_sure & ~files.is_shared[file]
    recorders = [recordings.names[sensor] if sure else None for sensor, sure in zip(sensors, is_sure, strict=True)]
    return recordings.true_times(sensors, files.starts[file] + seconds), recorders


def _named_files(table: Table, files: FileIndex) -> tuple[np.ndarray, np.ndarray] | None:
    """Each row's file, and whether no other has that name. None for a mixdown of files that all start together."""
    texts = table.text("file")
    if "folder" in table:
        paths = pl.concat_str(table.text("folder", required=False), texts, separator="/", ignore_nulls=True)
        texts = pl.select(paths).to_series()
    found = {text: files.called(text, table.path) for text in texts.unique()}
    if len(found) == 1 and not files.starts.any() and not any(found.values()):
        return None
    for problem, is_wrong in (
        ("is not one of the recordings. Add it, or remove its rows", lambda same: not same),
        ("names several recordings. Add its folder", lambda same: np.ptp(files.starts[same]) > SPLIT_SECONDS),
    ):
        table.refuse(texts.is_in([text for text, same in found.items() if is_wrong(same)]), "file", problem)
    rows = [found[text] for text in texts]
    return np.array([same[0] for same in rows]), np.array([len(same) == 1 for same in rows])


def _within_files(table: Table, files: FileIndex, file: np.ndarray, seconds: np.ndarray, own: list[int]) -> np.ndarray:
    """Raven's times from the start of each row's own file, where the table has no ``File Offset``.

    The files that were opened together began with one of the recorder's, or each was opened alone. Only one of these
    may put every row into the file that it names.
    """
    within = seconds.copy()
    for sensor in np.unique(files.sensors[file]):
        rows = files.sensors[file] == sensor
        origins, lengths = files.played[file[rows]] - seconds[rows], files.lengths[file[rows]]
        firsts = np.arange(files.sensors.searchsorted(sensor), file[rows].min() + 1)
        played = files.played[firsts]
        firsts = firsts[(played > origins.max() - ROUNDING) & (played < (origins + lengths).min())]
        if named := np.intersect1d(firsts, own).tolist():
            within[rows] = files.played[named[0]] - origins
            continue
        readings = [files.played[first] - origins for first in firsts] + [seconds[rows]] * all(seconds[rows] < lengths)
        if not readings or np.ptp(readings, axis=0).max() > ROUNDING:
            raise ValueError(
                f"{table.path}: its times do not tell where in {files.paths[file[rows][-1]].name} the events lie. "
                "Add Raven's File Offset measurement to the table, or give all the files that were opened together."
            )
        within[rows] = readings[0]
    return within
