"""The tables that other programs export: how each is recognised, and what its columns mean."""

from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from contextvars import ContextVar
from typing import NamedTuple

from tdoanet.io.units import parse_heading


class Export(NamedTuple):
    """Headings are as the program writes them. Columns that are not named here keep their usual meaning."""

    name: str
    marks: str  # the headings that identify it, between commas
    # Each role, with its unit if the heading hides that, and its headings, best first. One that heads no column may
    # stand above the table, as in "Serial Number: 17111".
    columns: Mapping[str, str]
    ignored: str = ""  # headings that mean something else here
    rows: tuple[str, str] | None = None  # a heading, and a pattern that its cell has in the rows that hold data
    window: float | None = None  # seconds that each row lasts, where no column says


_BEGIN = {"start": "Begin Time (s)", "event": "Selection", "file": "Begin Path, Begin File", "duration": "Delta Time"}
_CLIP = {"start": "OFFSET", "file": "IN FILE", "label": "AUTO ID, TOP1MATCH, MANUAL ID"}
_JSATS = {"sensor": "Serial Number", "time (mdy)": "DateTime", "tag": "TagCode"}
_FATHOM = {"sensor": "Serial Number, Station Name", "time": "Device Time (UTC)", "tag": "Full ID"}
_GLATOS = {"sensor": "station, receiver_sn", "time": "detection_timestamp_utc", "tag": "transmitter_id"}
_THELMA = {"sensor": "TBR Serial Number", "tag": "Id", "fraction (ms)": "Millisecond"}

# The first row whose marks are all among a table's headings is its export.
EVENT_EXPORTS = [
    Export("Raven", "Begin Time (s)", _BEGIN),
    Export("Kaleidoscope, bats", "IN FILE, OFFSET, Fc", _CLIP | {"low (kHz)": "Fmin", "high (kHz)": "Fmax"}),
    Export("Kaleidoscope", "IN FILE, OFFSET, DURATION", _CLIP),
    Export("BirdNET", "Start (s), End (s), Common name", {"label": "Common name"}),
    Export("HawkEars", "recording, name, start_time", {"file": "recording", "label": "name"}),
    Export("Perch", "window_start, window_end", {"start": "window_start", "end": "window_end"}),
    Export("Perch, 2025", "source_id, offset, logits", {"start": "offset", "file": "source_id"}, window=5.0),
    Export("Perch, earlier", "filename, timestamp_s, logit", {"start": "timestamp_s"}, window=5.0),
    Export("Sonic Visualiser, regions", "TIME, VALUE, DURATION", {"start": "TIME"}),
    Export("Sonic Visualiser, boxes", "EXTENT START, EXTENT END", {"low": "EXTENT START", "high": "EXTENT END"}),
]
DETECTION_EXPORTS = [
    Export("Innovasea VUE", "Date and Time (UTC), Receiver, Transmitter", {"sensor": "Station Name, Receiver"}),
    Export("Innovasea Fathom", "Detection Type, Full ID", _FATHOM, "ID", ("DET_DESC", "^DET(_SENS)?$")),
    Export("GLATOS", "detection_timestamp_utc, receiver_sn", _GLATOS),
    Export("Ocean Tracking Network", "dateCollectedUTC, tagName", {"time": "dateCollectedUTC", "tag": "tagName"}),
    Export("Thelma Biotel", "Receiver, Protocol, ID", {"tag": "ID"}),
    Export("Thelma Biotel, earlier", "TBR Serial Number, CodeType, Id", _THELMA),
    Export("JSATS, ATS", "SiteName, DateTime, TagCode", _JSATS, "Temp", ("TagCode", "^G72")),
    Export("JSATS, Teknologic", "Serial Number, Date Time, TagCode", _JSATS, "Detection, Temp", ("valid", "^1$")),
]


def heading_names(headings: str) -> list[str]:
    return [parse_heading(text).name for text in headings.split(",") if text]


def export_of(names: set[str], exports: Sequence[Export]) -> Export | None:
    return next((export for export in exports if names.issuperset(heading_names(export.marks))), None)


# Each role and heading that the user has named, and whether a table has had it.
named_columns: ContextVar[dict[tuple[str, str], bool] | None] = ContextVar("named_columns", default=None)


@contextmanager
def columns(named: Mapping[str, str] | Sequence[str] | None) -> Iterator[None]:
    """Within it, every reader takes these headings for these roles: ``{"time": "Zeit"}``, or ``["time=Zeit"]``.

    A role may carry a unit, as in ``time_ms``.
    """
    given = [named] if isinstance(named, str) else named or []
    pairs = list(given.items()) if isinstance(given, Mapping) else [text.partition("=")[::2] for text in given]
    for role, heading in pairs:
        if not (role.strip() and heading.strip()):
            raise ValueError(f"--column {role or heading} needs a role and a heading, as in --column time=Zeit.")
    token = named_columns.set(dict.fromkeys(pairs, False) or named_columns.get())
    try:
        yield
    finally:
        named_columns.reset(token)


def require_named_columns() -> None:
    """Refuse a name that no table has had, since its role may have been filled by another column."""
    for (role, heading), is_used in (named_columns.get() or {}).items():
        if not is_used:
            raise ValueError(
                f"--column {role}={heading}: no input table has both the heading {heading!r} and a role called "
                f"{role!r}. Check their spelling, or leave the option out."
            )
