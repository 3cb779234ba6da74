"""When each recording began."""

import logging
import re
from collections.abc import Collection, Sequence
from datetime import UTC, datetime
from fractions import Fraction
from typing import NamedTuple

from tdoanet.io.audio import AudioFile
from tdoanet.io.names import STAMP, listed

log = logging.getLogger(__name__)

# Names hold whole seconds, so metadata that agrees with them this closely is the same clock with more digits.
SAME_CLOCK_SECONDS = 2
_AUDIOMOTH = re.compile(r"Recorded at ([\d:.]+) (\d\d)/(\d\d)/(\d{4}) \(UTC(?:([+-])(\d+)(?::(\d\d))?)?\)")


class _BroadcastTimes(NamedTuple):
    """What a Broadcast WAV's header says (EBU Tech 3285), in seconds since 1970."""

    midnight: Fraction
    first_sample: Fraction
    created: Fraction


def start_times(files: Sequence[AudioFile], sensors: Collection[str]) -> tuple[list[Fraction], str | None]:
    """Each file's start in seconds since 1970, and where that was found; zeros and None if no file tells."""
    named = [_stamp(file.path.stem) for file in files]
    tagged = _tagged(files) if len(files) > 1 or named[0] is None else [None]
    by_name, by_tag = ([start for start in starts if start is not None] for starts in (named, tagged))
    if len(by_tag) == len(files):
        if len(by_name) < len(files):
            return by_tag, "their metadata"
        gaps = [tag - name for tag, name in zip(by_tag, by_name, strict=True)]
        if 0 < max(gaps) - min(gaps) < SAME_CLOCK_SECONDS:
            return [tag - round(min(gaps) / 900) * 900 for tag in by_tag], "their metadata"  # in the names' time zone
    if len(by_name) == len(files):
        _warn_of_milliseconds(files, sensors)
        return by_name, "their names"

    either = [tag if name is None else name for name, tag in zip(named, tagged, strict=True)]
    known = [start for start in either if start is not None]
    if len(known) == len(files):
        return known, "their names or metadata"
    unknown = listed([file.path.name for file, start in zip(files, either, strict=True) if start is None])
    if len(set(known)) > 1:
        raise ValueError(
            f"The recordings start at different times, but there is none in the name or metadata of {unknown}. "
            "Put it in the name, like A3_20240501_053000.wav, or give the sensor table a start column."
        )
    if known:
        log.warning(f"No start time was found for {unknown}: taken to be that of the other recordings.")
        return known[:1] * len(files), "their names or metadata"
    return [Fraction(0)] * len(files), None


def _warn_of_milliseconds(files: Sequence[AudioFile], sensors: Collection[str]) -> None:
    """In ``053000_250``, some recorders mean milliseconds and others a serial number."""
    endings = [re.search(rf"{STAMP.pattern}_(?P<digits>\d{{3}})(?!\d)", file.path.stem) for file in files]
    digits = {ending["digits"] for ending in endings if ending}
    if all(endings) and len(digits) > 1 and not digits & set(sensors):
        log.warning(
            f"The three digits after the time in names like {files[0].path.name} are not taken as milliseconds. "
            "If they are, put a point before them, or give the sensor table a start column."
        )


def _stamp(text: str) -> Fraction | None:
    """The first date and time in ``text``. One with no time zone counts as UTC, as all must then."""
    match = STAMP.search(text)
    if match is None:
        return None
    try:
        moment = datetime.fromisoformat("{}-{}-{}T{}:{}:{}".format(*match.groups()) + (match[8] or "Z"))
    except ValueError:  # digits that only look like a date
        return None
    return int(moment.astimezone(UTC).timestamp()) + Fraction(match[7] or 0)


def _tagged(files: Sequence[AudioFile]) -> list[Fraction | None]:
    broadcast = [_broadcast(file) for file in files]
    # With no time reference, a Broadcast WAV has only its time of creation. That is a recorder's start, but tracks
    # exported from an editor, which all have one length, were created in turn and belong together.
    has_references = any(times and times.first_sample != times.midnight for times in broadcast)
    by_creation = not has_references and len({file.frames for file in files}) > 1
    return [
        _commented(file) if times is None else times.created if by_creation else times.first_sample
        for file, times in zip(files, broadcast, strict=True)
    ]


def _broadcast(file: AudioFile) -> _BroadcastTimes | None:
    if not file.has_broadcast_header:
        return None
    from wavinfo import WavInfoReader

    try:
        header = WavInfoReader(file.path, bext_encoding="latin_1").bext
    except Exception:  # wavinfo has no error type of its own for metadata that it cannot parse
        return None
    midnight = _stamp(f"{header.originator_date} 00:00:00") or Fraction(0)
    created = _stamp(f"{header.originator_date} {header.originator_time}") or midnight
    return _BroadcastTimes(midnight, midnight + Fraction(header.time_reference, file.sample_rate), created)


def _commented(file: AudioFile) -> Fraction | None:
    if match := _AUDIOMOTH.search(file.tags.get("comment", "")):
        time, day, month, year, sign, hours, minutes = match.groups()
        return _stamp(f"{year}-{month}-{day} {time}{sign or '+'}{hours or 0:0>2}{minutes or '00'}")
    return _stamp(file.tags.get("date", ""))
