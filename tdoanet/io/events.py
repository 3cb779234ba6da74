"""Event tables, as Raven, BirdNET, Audacity and locaR write them."""

import re
from dataclasses import dataclass, field
from fractions import Fraction

import numpy as np
import polars as pl

from tdoanet.io import cells, speeds
from tdoanet.io.matching import files_called
from tdoanet.io.names import channel_names, listed
from tdoanet.io.recordings import Recordings
from tdoanet.io.tables import FilePath, Table, read_table
from tdoanet.io.times import TICKS
from tdoanet.io.units import HERTZ

ROLES = {
    "event": ["event", "eventid", "selection"],
    "start": ["begintime", "start", "starttime", "from", "begin", "onset", "tmin"],
    "end": ["endtime", "end", "to", "stop", "stoptime", "offset", "tmax"],
    "duration": ["duration", "deltatime"],
    "low": ["lowfreq", "lowfrequency", "flow", "fmin", "minfreq", "freqlow", "low"],
    "high": ["highfreq", "highfrequency", "fhigh", "fmax", "maxfreq", "freqhigh", "high"],
    "view": ["view"],
    "file": ["beginpath", "beginfile", "file", "filename", "filepath"],
    "file offset": ["fileoffset"],
    **speeds.ROLES,
}
AUDACITY_HEADINGS = ("start", "end", "label")
SECONDS_A_DAY = 86_400


@dataclass(frozen=True)
class Events:
    """Stretches of the recordings that each hold a sound, in the table's order."""

    names: list[str]
    starts: np.ndarray  # (events,), seconds
    ends: np.ndarray
    bands: np.ndarray  # (events, 2), hertz; NaN for an edge that the table does not give
    sensors: list[list[str]]  # those that the table lists for each event; empty means all
    columns: pl.DataFrame  # the table's other columns, as text
    table: Table = field(repr=False)  # a row an event, to name a line in messages


def read_events(path: FilePath, recordings: Recordings | None = None) -> Events:
    """Read a Raven selection table, a BirdNET table, Audacity labels, a locaR table, or any with ``start,end``.

    Given ``recordings``, the events are checked against them and put on their time axis. Times count from the start
    of the file that a row or the table's own name names, and otherwise from the start of the earliest recording.
    """
    table = read_table(path, ROLES, implied=AUDACITY_HEADINGS)
    table.index("start")
    audacity_bands = _take_audacity_bands(table)
    # locaR tables have rows that hold only a comment. A row with a station or a frequency is more than that.
    stations = [index for index, heading in enumerate(table.headings) if re.fullmatch(r"station\d+", heading.name)]
    telling = [*(role for role in ("start", "end", "low", "high") if role in table), *stations]
    is_event = ~np.all([cells.is_missing(table.text(column, required=False)).to_numpy() for column in telling], 0)
    table.keep(is_event)
    if "view" in table and "event" in table:
        table.keep(_one_row_a_selection(table))
    table.require_rows()

    starts, ends = _times(table, recordings)
    bands = audacity_bands[is_event] if audacity_bands is not None else _bands(table)
    listings = [_listed_sensors(table, index, recordings) for index in stations]
    sensors = [list(dict.fromkeys(filter(None, row))) for row in zip(*listings, strict=True)] or [[]] * len(table)
    names = table.text("event").to_list() if "event" in table else channel_names(len(table))

    columns: dict[str, pl.Series] = {}
    for index in sorted({*table.unread(), *(table.index(role) for role in ("file", "low", "high") if role in table)}):
        heading = table.headings[index].text or "column"
        columns[heading if heading not in columns else f"{heading}_{index + 1}"] = table.text(index, required=False)
    events = Events(names, starts, ends, bands, sensors, pl.DataFrame(columns), table)
    if recordings is not None:
        _require_inside(events, recordings)
    return events


def _take_audacity_bands(table: Table) -> np.ndarray | None:
    """Audacity puts a label's band on a line of its own: a backslash, then the two frequencies, or -1 for none."""
    is_band = (table.text("start", required=False) == "\\").fill_null(False).to_numpy()
    if not is_band.any() or len(table.headings) < 3:
        return None
    edges = table.subset(is_band)
    bands = np.full((len(table), 2), np.nan)
    bands[np.flatnonzero(is_band) - 1] = np.stack([edges.numbers(1), edges.numbers(2)], -1)
    table.keep(~is_band)
    return np.where(bands < 0, np.nan, bands)[~is_band]


def _one_row_a_selection(table: Table) -> pl.Series:
    """Raven repeats a selection for every view and channel. A spectrogram's row is the one with the true band."""
    is_spectrogram = table.text("view", required=False).str.contains("(?i)spectrogram").fill_null(False)
    rows = pl.DataFrame({"selection": table.text("event"), "start": table.text("start"), "best": is_spectrogram})
    is_best = pl.int_range(pl.len()) == pl.col("best").cast(pl.Int8).arg_max()
    return rows.select(is_best.over("selection", "start")).to_series()


def _times(table: Table, recordings: Recordings | None) -> tuple[np.ndarray, np.ndarray]:
    starts = table.times("start")
    is_duration = "end" not in table and "duration" in table
    lengths = table.times("duration") if is_duration else table.times("end") - starts
    table.refuse(lengths < 0, "duration" if is_duration else "end", "makes the event end before it starts")
    offsets = np.zeros(len(table))
    if recordings is not None and starts.cast(pl.Float64).min() > 365 * SECONDS_A_DAY * TICKS:  # type: ignore[operator]
        if recordings.origin is None:
            raise table.error(0, "start", "is a date, but the recordings have no start time. Give seconds instead")
        starts = starts - pl.Series([round(recordings.origin * TICKS)], dtype=pl.Int128)
    elif recordings is not None:
        offsets = _file_starts(table, recordings)
        if "file" in table and "file offset" in table:  # Raven's own times run on through a series of files
            starts = table.times("file offset")
    seconds = starts.cast(pl.Float64).to_numpy() / TICKS + offsets
    return seconds, seconds + lengths.cast(pl.Float64).to_numpy() / TICKS


def _file_starts(table: Table, recordings: Recordings) -> np.ndarray:
    """When the file began on which each event was marked."""
    starts = {clip.file: clip.start for clip in recordings.clips}
    if "file" not in table or not table.text("file", required=False).count():
        # Raven and BirdNET name a table after its recording: A3_20240501_053000.Table.1.selections.txt.
        own = [start for file, start in starts.items() if table.path.name.startswith(f"{file.path.stem}.")]
        return np.full(len(table), float(own[0] if len(set(own)) == 1 else 0))
    texts = table.text("file")
    found = {text: {starts[file] for file in files_called(text, starts)} for text in texts.unique()}
    if len(found) == 1 and not any(starts.values()):  # such as a mixdown, on the clock that all the files share
        return np.zeros(len(table))
    seconds = {text: float(next(iter(times), Fraction(0))) for text, times in found.items() if len(times) == 1}
    table.refuse(~texts.is_in(list(seconds)), "file", "is not one of the recordings. Add it, or remove its rows")
    return texts.replace_strict(seconds).to_numpy()


def _bands(table: Table) -> np.ndarray:
    low, high = (
        table.numbers(role, HERTZ, required=False) if role in table else np.full(len(table), np.nan)
        for role in ("low", "high")
    )
    table.refuse(low < 0, "low", "is a negative frequency")
    table.refuse(high < low, "high", "is below the low frequency")
    return np.where((low == high)[:, None], np.nan, np.stack([low, high], -1))  # Raven's way to select no band


def _listed_sensors(table: Table, index: int, recordings: Recordings | None) -> list[str | None]:
    names = table.text(index, required=False)
    known = recordings.sensors.names if recordings and recordings.sensors else []
    names = names.set(cells.is_missing(names) & ~names.is_in(known).fill_null(False), None)
    if recordings and recordings.sensors:
        problem = f"is not in {recordings.sensors.path}, which names {listed(known)}"
        table.refuse(~names.is_in(known).fill_null(True), index, problem)
    return names.to_list()


def _require_inside(events: Events, recordings: Recordings) -> None:
    table = events.table
    starts, ends = np.array(recordings.spans).T
    following = np.minimum(np.searchsorted(ends, events.starts, "right"), len(ends) - 1)
    outside = (events.starts >= ends[following]) | (events.ends < starts[following])
    table.refuse(outside, "start", f"lies outside the recordings, which run from {starts[0]:.10g} to {ends[-1]:.10g} s")
    nyquist = recordings.sample_rate / 2
    too_high = np.flatnonzero(events.bands[:, 0] >= nyquist)
    if len(too_high):
        raise ValueError(
            f"{table.place(too_high[0])}: the band from {events.bands[too_high[0], 0]:g} Hz lies above {nyquist:g} Hz, "
            f"the Nyquist frequency of {recordings.slowest.path}. Remove the row, or that recording."
        )
