"""Column headings: the name and the unit that each holds."""

import math
import re
import unicodedata
from typing import NamedTuple

# Each table gives the SI value of one unit. A heading with no unit is in SI.
METRES = {"m": 1.0, "cm": 0.01, "mm": 0.001, "km": 1000.0, "ft": 0.3048, "masl": 1.0}
SECONDS = {"s": 1.0, "ms": 1e-3, "us": 1e-6, "ns": 1e-9, "ps": 1e-12}
HERTZ = {"hz": 1.0, "khz": 1e3, "mhz": 1e6}
DEGREES = {"deg": 1.0, "dd": 1.0, "degn": 1.0, "dege": 1.0, "wgs84": 1.0}
ANGLES = {"deg": 1.0, "rad": math.degrees(1)}  # in degrees
METRES_A_SECOND = {"m/s": 1.0, "km/s": 1000.0, "ft/s": 0.3048, "km/h": 1 / 3.6, "mph": 0.44704, "kn": 1852 / 3600}
# °C = (value - zero) * size
TEMPERATURES = {"c": (0.0, 1.0), "f": (32.0, 5 / 9), "k": (273.15, 1.0)}
# Headings such as "time (UTC)" say how a time is written, and leave the unit as it is.
DATE_ORDERS = {"dmy": "$3-$2-$1", "mdy": "$3-$1-$2"}  # of a local date's three numbers, as ISO 8601 has them
CLOCKS = ("utc", "gmt", "iso", "iso8601", "local", "unix", *DATE_ORDERS)

_SPELLINGS = {
    "m": "meter meters metre metres",
    "ft": "foot feet",
    "s": "sec secs second seconds",
    "ms": "msec millis millisecond milliseconds",
    "us": "μs usec micros microsecond microseconds",
    "ns": "nsec nanos nanosecond nanoseconds",
    "deg": "degree degrees",
    "m/s": "mps m/sec ms-1 ms^-1",
    "km/h": "kph kmh km/hr",
    "kn": "kt kts knot knots",
    "c": "degc celsius",
    "f": "degf fahrenheit",
    "k": "kelvin",
}
_OTHERS = ("samples", "ticks", "min", "rad")
_UNITS = {
    unit: unit
    for units in (METRES, SECONDS, HERTZ, DEGREES, METRES_A_SECOND, TEMPERATURES, CLOCKS, _OTHERS)
    for unit in units
} | {spelling: unit for unit, spellings in _SPELLINGS.items() for spelling in spellings.split()}


class Heading(NamedTuple):
    text: str  # as the file has it
    name: str  # lower-case letters and digits, without the unit
    unit: str  # "" if it names none


def known_unit(text: str) -> str | None:
    """The short name of the unit that ``text`` spells, if it is one."""
    return _UNITS.get(_fold(text).replace("°", "deg").replace(" ", "").strip("()[]"))


def parse_heading(text: str) -> Heading:
    """Split a heading into its name and its unit.

    >>> [parse_heading(text)[1:] for text in ("Begin Time (s)", "time_ns", "F_Low")]
    [('begintime', 's'), ('time', 'ns'), ('flow', '')]
    """
    name, unit = _fold(text), ""
    if bracketed := re.fullmatch(r"(.+?)[(\[](.*)[)\]]", name):
        name, unit = bracketed[1], known_unit(bracketed[2]) or bracketed[2]
    else:
        for gap in re.finditer(r"(?<=\w)([ _/.,]+|(?=°))", name):
            if suffix := known_unit(name[gap.end() :].replace("_", "/")):
                name, unit = name[: gap.start()], suffix
                break
    return Heading(text, re.sub(r"[\W_]", "", name), unit)


def _fold(text: str) -> str:
    return unicodedata.normalize("NFKC", text).casefold().strip()
