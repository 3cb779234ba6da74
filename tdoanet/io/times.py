"""Times as tables write them: read to exact ticks, and written back in the same form."""

import re
from dataclasses import dataclass
from datetime import datetime
from fractions import Fraction
from itertools import chain, product
from typing import Literal

import numpy as np
import polars as pl

from tdoanet.io.units import DATE_ORDERS

TIME_HEADINGS = ["time", "datetime", "timestamp", "dateandtime"]
# Columns that complete a time: its date, and the part of its second.
PART_ROLES = {"date": ["date"], "fraction": ["fraction"]}
TICKS = 10**15  # in a second: times are whole femtoseconds in 128 bits, so no clock's digits are lost
NANOSECOND = TICKS // 10**9
SECONDS_A_DAY = 86_400
SERIAL_DAYS = (25_569, 73_051)  # 1970 and 2100, as spreadsheets count days
DATED_SECONDS = 10**8  # three years; a later time counts from 1970, not from the start of a deployment
FLOAT_SECONDS = 10**5  # up to here, float64 resolves 15 ps: 5 mm at the speed of light

# A date and time spelt as in a file's name: 2025-03-08_05-10-20, 20250308T051020.
_STAMP = r"^(\d{4})[-_.]?(\d\d)[-_.]?(\d\d)[T_$ -]+(\d\d)[-_.h]?(\d\d)[-_.m]?(\d\d)"
LOOKS_LIKE_CLOCK = f":|{_STAMP}"
_LOCAL_DATE = r"^(\d\d?)[./-](\d\d?)[./-](\d{4})\b,?"
_MONTHS = ("jan", "feb", "mar", "apr", "may", "jun", "jul", "aug", "sep", "oct", "nov", "dec")
_CLOCKS = ("%H:%M:%S%.f", "%I:%M:%S%.fT%p", "%H:%M", "%I:%MT%p")  # the last two only after a date


@dataclass(frozen=True)
class TimeForm:
    """How a column writes its times: as numbers, as a hardware counter's, as dates, or as times of day."""

    kind: Literal["number", "count", "date", "day"] = "number"
    unit: Fraction = Fraction(1)  # seconds, of a number or a count
    zone: str = ""  # of dates: "Z", "+01:00", or nothing
    period: int | None = None  # ticks after which the clock starts again from zero

    @property
    def east(self) -> int | None:
        """The zone in seconds east of UTC, if there is one."""
        return int(datetime.strptime(self.zone, "%z").utcoffset().total_seconds()) if self.zone else None  # type: ignore[union-attr]

    def seconds(self, ticks: pl.Series) -> np.ndarray:
        """Differences between times as float64 seconds, the shorter way round if the clock wraps. Null is NaN."""
        if self.period:
            half = self.period // 2
            ticks = pl.select((pl.lit(ticks) + _exact(half)) % _exact(self.period) - _exact(half)).to_series()
        return to_seconds(ticks)

    def write(self, origins: pl.Series, seconds: np.ndarray) -> pl.Series:
        """The times ``seconds`` after the ticks ``origins``, in this form. NaN is null.

        Dates and times of day are text. Numbers are floats, or decimals where a float would lose digits.

        >>> TimeForm("date", zone="+01:00").write(to_ticks([86_400]), np.array([0.25])).item()
        '1970-01-02T01:00:00.250000000+01:00'
        """
        ticks = pl.lit(origins) + pl.lit(to_ticks(seconds))
        if self.period:
            ticks = ticks % _exact(self.period)
        if self.kind in ("date", "day"):
            nanoseconds = (ticks + NANOSECOND // 2) // NANOSECOND + (self.east or 0) * 10**9
            pattern = f"{'%Y-%m-%dT' if self.kind == 'date' else ''}%H:%M:%S%.9f{self.zone}"
            column = nanoseconds.cast(pl.Int64, strict=False).cast(pl.Datetime("ns")).dt.to_string(pattern)
        elif self.kind == "count":
            column = ((ticks + round(self.unit * TICKS / 2)) * self.unit.denominator) // (TICKS * self.unit.numerator)
        elif (np.abs(to_seconds(origins)) > FLOAT_SECONDS).any():
            picoseconds = (ticks // 1000).cast(pl.String).cast(pl.Decimal(38, 0))
            places = len(str(round(self.unit * 10**12))) - 1
            column = picoseconds.cast(pl.Decimal(38, places)) / 10**places
        else:
            column = (ticks // 1000).cast(pl.Float64) / float(self.unit * 10**12)
        return pl.select(time=column).to_series()


def to_seconds(ticks: pl.Series) -> np.ndarray:
    return ticks.cast(pl.Float64).to_numpy() / TICKS


def to_ticks(seconds: np.ndarray | list[float]) -> pl.Series:
    return pl.Series(np.rint(np.asarray(seconds, np.float64) * TICKS)).cast(pl.Int128, strict=False)


def from_serial_days(ticks: pl.Series) -> pl.Series | None:
    """Since 1970, for a spreadsheet's dates that were read as seconds. None if they cannot be those."""
    days = to_seconds(ticks.drop_nulls())
    if not (len(days) and SERIAL_DAYS[0] < days.min() and days.max() < SERIAL_DAYS[1]):
        return None
    return pl.select((pl.lit(ticks) - _exact(SERIAL_DAYS[0] * TICKS)) * SECONDS_A_DAY).to_series()


def decimal_ticks(numbers: pl.Series, unit: float) -> pl.Series:
    """Decimal text, counting ``unit`` seconds, as ticks."""
    places = len(str(round(unit * TICKS))) - 1
    return numbers.cast(pl.Decimal(38, places), strict=False).to_physical()


def iso_dates(cells: pl.Series, order: str) -> pl.Series | None:
    """With dates like 21/05/2024 put year first. None if neither they nor ``order`` tell the day from the month.

    Where full stops separate the numbers, the day comes first.

    >>> iso_dates(pl.Series(["5/1/24 10:00", "5/21/24 9:00"]), "").to_list()
    ['2024-5-1 10:00', '2024-5-21 9:00']
    """
    if not cells.drop_nulls().head(100).str.contains(r"^\d\d?([./-]\d\d?[./-]|[ -][A-Za-z]{3})").any():
        return cells
    for number, month in enumerate(_MONTHS, 1):
        cells = cells.str.replace(rf"(?i)^(\d+)[ -]{month}[a-z]*[ -]", f"${{1}}.{number}.")
    cells = cells.str.replace(r"^(\d\d?[./]\d\d?[./])(\d\d)\b", "${1}20$2")
    first, second = (cells.str.extract(_LOCAL_DATE, group).cast(pl.Int8) for group in (1, 2))
    if (first > 12).any() or (second > 12).any():
        order = "dmy" if (first > 12).sum() > (second > 12).sum() else "mdy"
    elif order not in DATE_ORDERS and ((first == second).all() or cells.str.contains(r"^\d\d?\.").any()):
        order = "dmy"
    return cells.str.replace(_LOCAL_DATE, DATE_ORDERS[order]) if order in DATE_ORDERS else None


def clock_ticks(cells: pl.Series) -> tuple[pl.Series, pl.Series]:
    """Dates with times as ticks since 1970, or ``hh:mm:ss`` as ticks since midnight; and the form of each.

    The forms are 0 with a time zone, 1 without one, and 2 with no date. Times of different forms cannot be compared.
    """
    if not cells.str.contains(r"\d:\d\d:").all():
        cells = cells.str.replace(_STAMP, "$1-$2-${3}T$4:$5:$6").str.replace(r"(:\d\d)_", "$1.")
    text = cells.str.replace_many(
        [" UTC", " +", " -", "/", ",", " ", "t", "z"], ["Z", "+", "-", "-", ".", "T", "T", "Z"], leftmost=True
    )
    nanoseconds = pl.repeat(None, len(text), dtype=pl.Int64, eager=True)
    forms = nanoseconds.clone()
    kinds = list(enumerate([("", "%#z"), ("", ""), ("1970-01-01T", "")]))
    for clock, (form, (prefix, zone)) in chain(product(_CLOCKS[:2], kinds), product(_CLOCKS[2:], kinds[:2])):
        if nanoseconds.null_count() == text.null_count():
            break
        dated = prefix + text
        parsed = dated.str.to_datetime(f"%Y-%m-%dT{clock}{zone}", time_unit="ns", strict=False, cache=False)
        # Nanoseconds in 64 bits wrap round outside these centuries.
        fresh = parsed.is_not_null() & nanoseconds.is_null() & dated.str.contains(r"^(19|20|21)\d\d-")
        nanoseconds = parsed.to_physical().zip_with(fresh, nanoseconds)
        forms = forms.set(fresh.fill_null(False), form)
    return pl.select(pl.lit(nanoseconds).cast(pl.Int128) * NANOSECOND).to_series(), forms


def clock_form(cell: str, form: int) -> TimeForm:
    """The form of a cell that `clock_ticks` has read."""
    if form == 2:
        return TimeForm("day", period=SECONDS_A_DAY * TICKS)
    offset = re.search(r"([+-]\d\d):?(\d\d)?$", cell)
    return TimeForm("date", zone="" if form else f"{offset[1]}:{offset[2] or '00'}" if offset else "Z")


def counter_form(rate: float | None, bits: int | None) -> TimeForm | None:
    """The form of a counter that ticks ``rate`` times a second and wraps at ``bits`` bits, if there is one."""
    if rate is None:
        if bits is not None:
            raise ValueError("--tick-bits needs --tick-rate, the counter's ticks a second.")
        return None
    if not (1 <= rate <= 1e13 and (bits is None or bits in range(8, 65))):
        raise ValueError(f"--tick-rate {rate:g} must be from 1 to 1e13 hertz, and --tick-bits from 8 to 64.")
    unit = 1 / Fraction(rate).limit_denominator(1000)
    return TimeForm("count", unit, period=None if bits is None else round(2 ** int(bits) * unit * TICKS))


def is_dated(ticks: pl.Series) -> bool:
    """Whether times count from 1970."""
    return bool((to_seconds(ticks.drop_nulls().head(1)) > DATED_SECONDS).any())


def _exact(number: int) -> pl.Expr:
    return pl.lit(number, pl.Int128)
