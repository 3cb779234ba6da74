"""Event tables, as detectors and annotation programs write them."""

import re
from dataclasses import dataclass, field

import numpy as np
import polars as pl

from tdoanet.io import delimited, marks, speeds
from tdoanet.io.exports import EVENT_EXPORTS
from tdoanet.io.names import channel_names, listed
from tdoanet.io.recordings import Recordings
from tdoanet.io.tables import FilePath, Table, read_table
from tdoanet.io.times import TICKS, is_dated, to_seconds
from tdoanet.io.units import HERTZ

_NAMES = ("commonname", "species", "label", "scientificname", "speciescode")
ROLES = {
    "event": ["event", "eventid", "selection"],
    "start": ["start", "starttime", "from", "begin", "onset", "tmin"],
    "end": ["endtime", "end", "to", "stop", "stoptime", "offset", "tmax"],
    "duration": ["duration", "deltatime"],
    "low": ["lowfreq", "lowfrequency", "flow", "fmin", "minfreq", "freqlow", "low"],
    "high": ["highfreq", "highfrequency", "fhigh", "fmax", "maxfreq", "freqhigh", "high"],
    "view": ["view"],
    "file": ["file", "filename", "filepath", "beginpath", "beginfile", "infile"],
    "folder": ["folder"],
    "channel": ["channel"],
    "file offset": ["fileoffset"],
    "label": [*_NAMES, "annotation", "class", "autoid", "manualid"],
    "confidence": ["confidence", "score", "probability", "logits", "logit"],
    **speeds.ROLES,
}
_PASSED_ON = ("file", "folder", "channel", "low", "high")  # read, and yet kept among the other columns
AUDACITY_HEADINGS = ("start", "end", "label", "confidence")  # the last is BirdNET's own
_SCORED = r"^(.+);\s*([01](?:[.,]\d+)?)$"  # a label as HawkEars writes it: COYE;0.93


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
    recorder: list[str | None] = field(default_factory=list)  # the sensor on whose file each was marked, if known
    labels: list[str] = field(default_factory=list)  # the headings of the columns that name what was heard, best first
    confidence: np.ndarray | None = None  # (events,), in whatever scale the detector has; NaN where it gives none
    from_zero: bool = False  # whether the times count from time zero, as nothing ties them to a file or a date


def read_events(path: FilePath, recordings: Recordings | None = None) -> Events:
    """Read one of the known exports, Audacity's labels, or any table with ``start,end``. It may be empty.

    Given ``recordings``, the events are checked against them and put on their time axis. Times count from the start
    of the file that a row or the table's own name names, and otherwise from the start of the earliest recording.
    """
    table = read_table(path, ROLES, implied=AUDACITY_HEADINGS, exports=EVENT_EXPORTS)
    if "start" not in table and "duration" in table and "end" in table and table.heading("end").name == "offset":
        table.assign("start", [table.index("end")])  # an offset is where a sound ends only if there is an onset
    table.index("start")
    audacity_bands = _take_audacity_bands(table)
    # locaR tables have rows that hold only a comment. A row with a station or a frequency is more than that.
    stations = [index for index, heading in enumerate(table.headings) if re.fullmatch(r"station\d+", heading.name)]
    telling = [*(role for role in ("start", "end", "duration", "low", "high") if role in table), *stations]
    is_event = ~np.all([delimited.is_missing(table.text(column, required=False)).to_numpy() for column in telling], 0)
    for index in table.matches("label"):  # BirdNET writes this row for a recording in which it found nothing
        is_event &= table.text(index, required=False).ne_missing("nocall").to_numpy()
    table.keep(is_event)
    if "view" in table and "event" in table:
        table.keep(_one_row_a_selection(table))

    starts, ends, recorder, from_zero = _times(table, recordings)
    bands = audacity_bands[is_event] if audacity_bands is not None else _bands(table)
    listings = [_listed_sensors(table, index, recordings) for index in stations]
    sensors = [list(dict.fromkeys(filter(None, row))) for row in zip(*listings, strict=True)] or [[]] * len(table)
    names = table.text("event").to_list() if "event" in table else channel_names(len(table))

    _split_scores(table)
    headings: dict[int, str] = {}
    for index in sorted({*table.unread(), *(table.index(role) for role in _PASSED_ON if role in table)}):
        heading = table.headings[index].text or "column"
        headings[index] = heading if heading not in headings.values() else f"{heading}_{index + 1}"
    columns = pl.DataFrame({heading: table.text(index, required=False) for index, heading in headings.items()})
    labels, scores = (
        [headings[index] for index in table.matches(role) if columns[headings[index]].count()]
        for role in ("label", "confidence")
    )
    score = columns[scores[0]].str.replace(",", ".").cast(pl.Float64, strict=False).to_numpy() if scores else None
    events = Events(names, starts, ends, bands, sensors, columns, table, recorder, labels, score, from_zero)
    if recordings is not None:
        _require_inside(events, recordings)
    return events


def _split_scores(table: Table) -> None:
    for index in table.matches("label")[:1] if "confidence" not in table and len(table) else ():
        if (text := table.text(index, required=False)).count() and text.str.contains(_SCORED).all():
            table.put("confidence", text.str.extract(_SCORED, 2))
            table.rewrite(index, text.str.extract(_SCORED, 1))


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
    """Raven repeats a selection for every view and channel. A spectrogram's row is the one with the true band.

    In tables that were joined, a selection's number comes again in the same view, and is then another event.
    """
    roles = [role for role in ("event", "start", "view", "channel") if role in table]
    rows = pl.DataFrame({role: table.text(role, required=False) for role in roles})
    rows = rows.with_columns(again=pl.int_range(pl.len()).over(roles))
    is_spectrogram = pl.col("view").str.contains("(?i)spectrogram").fill_null(False)
    is_best = pl.int_range(pl.len()) == is_spectrogram.cast(pl.Int8).arg_max()
    return rows.select(is_best.over("event", "start", "again")).to_series()


def _times(table: Table, recordings: Recordings | None) -> tuple[np.ndarray, np.ndarray, list[str | None], bool]:
    """The starts, the ends, the sensors on whose files they were marked, and whether they count from time zero."""
    ticks, form = table.times_and_form("start")
    end = "duration" if "end" not in table and "duration" in table else "end"
    if end not in table and table.export and table.export.window:
        lengths = np.full(len(table), table.export.window)
    else:
        lengths = to_seconds(table.times(end)) if end == "duration" else form.seconds(table.times(end) - ticks)
        table.refuse(lengths < 0, end, "makes the event end before it starts")
    starts = to_seconds(ticks)
    if recordings is None or not len(table):
        return starts, starts + lengths, [None] * len(table), False
    if not is_dated(ticks):
        own = marks.own_files(table, recordings)
        starts, marked_on = marks.place(table, starts, recordings, own)
        return starts, starts + lengths, marked_on, not (own or table.has_values("file"))
    if recordings.origin is None:
        raise table.error(0, "start", "is a date, but the recordings have no start time. Give seconds instead")
    origin = recordings.origin + (recordings.local_zone(table.path) if form.kind == "date" and not form.zone else 0)
    starts = to_seconds(ticks - pl.Series([round(origin * TICKS)], dtype=pl.Int128))
    return starts, starts + lengths, [None] * len(table), False


def _bands(table: Table) -> np.ndarray:
    low, high = table.optional_numbers("low", HERTZ), table.optional_numbers("high", HERTZ)
    table.refuse(low < 0, "low", "is a negative frequency")
    table.refuse(high < low, "high", "is below the low frequency")
    return np.where((low == high)[:, None], np.nan, np.stack([low, high], -1))  # Raven's way to select no band


def _listed_sensors(table: Table, index: int, recordings: Recordings | None) -> list[str | None]:
    names = table.text(index, required=False)
    known = recordings.sensors.names if recordings and recordings.sensors else []
    names = names.set(delimited.is_missing(names) & ~names.is_in(known).fill_null(False), None)
    if recordings and recordings.sensors:
        problem = f"is not in {recordings.sensors.path}, which names {listed(known)}"
        table.refuse(~names.is_in(known).fill_null(True), index, problem)
    return names.to_list()


def _require_inside(events: Events, recordings: Recordings) -> None:
    table = events.table
    starts, ends = np.array(recordings.spans).T
    following = np.minimum(np.searchsorted(ends, events.starts, "right"), len(ends) - 1)
    outside = (events.starts >= ends[following]) | (events.ends < starts[following])
    problem = f"lies outside the recordings, which run from {starts[0]:.10g} to {ends[-1]:.10g} s"
    table.refuse(outside, "start", problem)
    nyquist = np.inf if recordings.is_iq else recordings.sample_rate / 2
    too_high = np.flatnonzero(events.bands[:, 0] >= nyquist)
    if len(too_high):
        raise ValueError(
            f"{table.place(too_high[0])}: the band from {events.bands[too_high[0], 0]:g} Hz lies above {nyquist:g} Hz, "
            f"the Nyquist frequency of {recordings.slowest.path}. Remove the row, or that recording."
        )
