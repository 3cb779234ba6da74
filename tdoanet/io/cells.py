"""Whole columns of text to numbers. A cell that cannot be read becomes null."""

import polars as pl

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


def _plain_characters(cells: pl.Series) -> pl.Series:
    return cells.str.normalize("NFKC").str.replace_many(["−", "–", "’"], ["-", "-", "'"])
