"""Whole columns of text to numbers and exact times. A cell that cannot be read becomes null."""

import polars as pl

TICKS = 10**15  # in a second: times are whole femtoseconds in 128 bits, so no clock's digits are lost
MISSING = ["na", "n/a", "#n/a", "nan", "null", "none", "-", "--"]

_NUMBER = r"^[+-]?(?:[1-9]\d{{0,2}}(?:[{group} ']\d{{3}})+|\d*)(?:[{mark}]\d*)?(?:[eE][+-]?\d+)?$"
_PATTERNS = {".": _NUMBER.format(group=",", mark="."), ",": _NUMBER.format(group=".", mark=",")}


def is_missing(cells: pl.Series) -> pl.Series:
    return cells.str.to_lowercase().is_in(MISSING).fill_null(True)


def decimal_mark(cells: pl.Series) -> str | None:
    """The decimal mark that most of ``cells`` need, or None if they are like ``12`` and ``1,234``, which fit both."""
    cells = _plain_characters(cells)
    point, comma = (cells.str.contains(pattern).sum() for pattern in _PATTERNS.values())
    return None if point == comma else "." if point > comma else ","


def plain_numbers(cells: pl.Series, mark: str) -> pl.Series:
    """Rewrite numbers such as ``-1.234,5`` with a decimal point and no grouping, as text."""
    cells = _plain_characters(cells)
    plain = cells.str.replace_all(rf"[^\deE+\-{mark}]", "").str.replace(",", ".", literal=True)
    return pl.select(pl.when(cells.str.contains(_PATTERNS[mark])).then(plain)).to_series()


def decimal_ticks(numbers: pl.Series, unit: float) -> pl.Series:
    """Decimal text, counting ``unit`` seconds, as ticks."""
    places = len(str(round(unit * TICKS))) - 1
    return numbers.cast(pl.Decimal(38, places), strict=False).to_physical()


def clock_ticks(cells: pl.Series) -> tuple[pl.Series, pl.Series]:
    """ISO 8601 times as ticks since 1970, or ``hh:mm:ss`` as ticks since midnight; and the form of each.

    The forms are 0 with a time zone, 1 without one, and 2 with no date. Times of different forms cannot be compared.
    """
    text = cells.str.replace_many(
        [" UTC", " +", " -", "/", ",", " ", "t", "z"], ["Z", "+", "-", "-", ".", "T", "T", "Z"], leftmost=True
    )
    nanoseconds = pl.repeat(None, len(text), dtype=pl.Int64, eager=True)
    forms = nanoseconds.clone()
    for form, (prefix, zone) in enumerate([("", "%#z"), ("", ""), ("1970-01-01T", "")]):
        if not nanoseconds.has_nulls():
            break
        dated = prefix + text
        parsed = dated.str.to_datetime(f"%Y-%m-%dT%H:%M:%S%.f{zone}", time_unit="ns", strict=False, cache=False)
        # Nanoseconds in 64 bits wrap round outside these centuries.
        fresh = parsed.is_not_null() & nanoseconds.is_null() & dated.str.contains(r"^(19|20|21)\d\d-")
        nanoseconds = parsed.to_physical().zip_with(fresh, nanoseconds)
        forms = forms.set(fresh.fill_null(False), form)
    return pl.select(pl.lit(nanoseconds).cast(pl.Int128) * (TICKS // 10**9)).to_series(), forms


def _plain_characters(cells: pl.Series) -> pl.Series:
    return cells.str.normalize("NFKC").str.replace_many(["−", "–", "’"], ["-", "-", "'"])
