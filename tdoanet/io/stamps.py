"""Dates and times as recorders spell them in names and in metadata."""

import re
from datetime import UTC, datetime
from fractions import Fraction
from typing import NamedTuple

_MONTH_DAY = r"(?P<month>0[1-9]|1[0-2])[-_.:/]?(?P<day>[0-2]\d|3[01])"
_TIME = r"(?P<hour>[01]\d|2[0-3])[-_:.h]?(?P<minute>[0-5]\d)[-_:.m]?(?P<second>[0-5]\d)"
_DATE_TIME = rf"(?<!\d)(?P<year>(?:19|20)\d\d)[-_.:/]?{_MONTH_DAY}[T_$ -]{{0,3}}{_TIME}"
_OFFSET = r"(?:0\d|1[0-4])[:_]?(?:00|30|45)(?!\d)"
# In a name, digits after a dash or an underscore are a `tail`: perhaps a fraction, and perhaps some other number.
_NAME_ENDING = (
    rf"(?:[.,]?(?P<fraction>\d+)|(?!-{_OFFSET})[-_](?P<tail>\d{{2,6}})(?:ms|us)?(?![^\W_TZ]|_\d+_fc))?"
    rf"(?P<utc>Z|_?UTC)?\(?(?P<offset>[+-]{_OFFSET}|\+\d\d?(?!\d))?"
)
NAME_STAMPS = [
    # baseband_100000000Hz_05-30-00_01-05-2024 (SDR++).
    re.compile(rf"(?<=Hz_){_TIME}_(?P<day>\d\d)-(?P<month>\d\d)-(?P<year>20\d\d){_NAME_ENDING}"),
    # 20240501_053000 (AudioMoth, Song Meter), 20200617$090000 (synchronised Song Meter), S20250308T051000676+1000
    # (Frontier Labs), 2024-05-01T05-30-00.250+0100.
    re.compile(_DATE_TIME + _NAME_ENDING),
    # 5101.250308051000 (SoundTrap), 250308-051000.
    re.compile(rf"(?<!\d)(?P<year>[0-4]\d)(?=\d{{4}}){_MONTH_DAY}[T_ -]?(?=\d{{6}}(?!\d)){_TIME}{_NAME_ENDING}"),
]
# Metadata is ISO 8601, but for the habits of its writers: 2019-01-02 04:48:02.010-4:00.
_METADATA_STAMP = re.compile(
    rf"{_DATE_TIME}(?:[.,](?P<fraction>\d+))? ?(?P<utc>Z|UTC)?(?P<offset>[+-]\d\d?(?::?\d\d)?)?"
)


class Stamp(NamedTuple):
    written: Fraction  # seconds since 1970, as if the time were UTC
    zone: int | None  # seconds east of UTC, if it is stated
    step: Fraction  # seconds, the worth of its last digit; 0 from a recorder that starts exactly on its stamps

    @property
    def utc(self) -> Fraction:
        return self.written - (self.zone or 0)


def find_stamp(text: str) -> Stamp | None:
    """The first date and time in a piece of metadata."""
    match = _METADATA_STAMP.search(text)
    return match and read_stamp(match)


def find_in_name(name: str) -> re.Match[str] | None:
    return next((match for pattern in NAME_STAMPS if (match := pattern.search(name))), None)


def read_stamp(match: re.Match[str], fraction: str | None = None) -> Stamp | None:
    """The time that a pattern of this module found, with the digits ``fraction`` if it has none of its own."""
    year, *rest = map(int, match.group("year", "month", "day", "hour", "minute", "second"))
    try:
        moment = datetime(year + 2000 * (year < 100), *rest, tzinfo=UTC)  # type: ignore[arg-type, misc]
    except ValueError:  # digits that only look like a date
        return None
    zone = 0 if match["utc"] else None
    if offset := re.fullmatch(r"([+-])(\d\d?)[:_]?(\d\d)?", match["offset"] or ""):
        zone = int(f"{offset[1]}1") * (int(offset[2]) * 3600 + int(offset[3] or 0) * 60)
    digits = match["fraction"] or fraction or ""
    step = Fraction(1, 10 ** len(digits))
    return Stamp(int(moment.timestamp()) + int(digits or 0) * step, zone, step)
