"""Delimited text, however it was saved: its cells, and whole columns of those as numbers."""

import csv
import re
import sys
import unicodedata
from collections.abc import Collection, Sequence
from pathlib import Path
from typing import NamedTuple

import charset_normalizer
import polars as pl

from tdoanet.io.exports import Export, export_of
from tdoanet.io.units import parse_heading

MAX_TABLE_BYTES = 10**9  # some 25 million arrivals
MAX_COLUMNS = 10_000
HEADING_LINES = 100  # how far down a file its heading row may stand
SEPARATORS = (",", ";", "\t", "|", " ")
# In order of preference: text that is valid UTF-8 is UTF-8, though a short table can look likelier in another.
ENCODINGS = ["utf_8", "utf_16", "cp1252", "latin_1"]
_RAVEN = "\tBegin Time (s)\t"
MISSING = ["na", "n/a", "#n/a", "nan", "null", "none", "-", "--"]

_NUMBER = r"^[+-]?(?:[1-9]\d{{0,2}}(?:[{group} ']\d{{3}})+|\d*)(?:[{mark}]\d*)?(?:[eE][+-]?\d+)?$"
_PATTERNS = {".": _NUMBER.format(group=",", mark="."), ",": _NUMBER.format(group=".", mark=",")}


def decode(raw: bytes) -> str:
    """The text of a file as editors and spreadsheets save it, without a byte-order mark."""
    readings = charset_normalizer.from_bytes(raw, cp_isolation=ENCODINGS, threshold=float("inf"))
    return str(min(readings, key=lambda reading: ENCODINGS.index(reading.encoding))).removeprefix("\ufeff")


class Grid(NamedTuple):
    headings: list[str]
    cells: pl.DataFrame  # stripped text or null; a column a heading, and one more for what overflows them
    first_line: int  # of the first row of cells, counted from 1
    separator: str
    row_word: str = "line"  # what a message calls a row
    title: str = ""  # the lines above the headings

    @classmethod
    def of(cls, columns: pl.DataFrame, row_word: str) -> "Grid":
        """From columns that did not come from delimited text."""
        cells = columns.select(pl.all().cast(pl.String).str.strip_chars().replace("", None))
        cells.columns = list(map(str, range(cells.width)))
        return cls(columns.columns, cells.with_columns(overflow=pl.lit(None, pl.String)), 1, ",", row_word)


def _sheet(workbook: bytes, path: Path, names: Collection[str]) -> str:
    """As CSV, the first of the sheets whose headings hold the most of ``names``."""
    import fastexcel

    try:
        book = fastexcel.read_excel(workbook)
        sheets = [book.load_sheet(name, header_row=None, dtypes="string").to_polars() for name in book.sheet_names]
    except fastexcel.FastExcelError as error:
        raise ValueError(f"{path} is an archive, or a workbook that cannot be read. Save the sheet as CSV.") from error

    def known(sheet: pl.DataFrame) -> int:
        return len({parse_heading(cell).name for row in sheet.head(20).rows() for cell in row if cell} & set(names))

    return max(sheets, key=known).write_csv(include_header=False)


def read_text(path: Path, names: Collection[str] = ()) -> str:
    """A file's text with plain line ends. The path ``-`` is standard input."""
    try:
        if path.is_file() and path.stat().st_size > MAX_TABLE_BYTES:
            raise ValueError(f"{path} is larger than the {MAX_TABLE_BYTES:,} bytes that a table may be. Split it.")
        raw = sys.stdin.buffer.read() if str(path) == "-" else path.read_bytes()
    except OSError as error:
        raise ValueError(f"Cannot read the table {path}: {error.strerror}.") from error
    text = _sheet(raw, path, names) if raw.startswith((b"PK\x03\x04", b"\xd0\xcf\x11\xe0")) else decode(raw)
    if not text.isascii():
        text = unicodedata.normalize("NFC", text)
        # Full-width digits, points and signs, as East Asian keyboards type them.
        text = re.sub("[\uff0d\uff0e\uff10-\uff19]", lambda match: unicodedata.normalize("NFKC", match[0]), text)
    if "\r" in text:
        text = text.replace("\r\n", "\n").replace("\r", "\n")
    return text.replace("\0", "")


def split(text: str, path: Path, names: Collection[str], implied: Sequence[str], exports: Sequence[Export]) -> Grid:
    """Cut ``text`` into cells, below the headings of one of the ``exports``, or the line with most of ``names``.

    A file that starts with a number and a tab has as many of the ``implied`` headings instead as it needs.
    """
    if not implied and not text.strip():
        raise ValueError(f"{path} is empty.")
    lines = re.match(rf"(?:.*\n){{0,{HEADING_LINES - 1}}}.*", text)[0].split("\n")  # type: ignore[index]
    if implied and re.match(r"\s*(-?[\d.,]+([eE][+-]?\d+)?\t|$)", text):
        skipped, separator = 0, "\t"
        headings = list(implied[: max(3, *(line.rstrip().count("\t") + 1 for line in lines))])
    else:
        skipped, separator, headings = _find_headings(lines, names, exports)
    if len(headings) > MAX_COLUMNS:
        raise ValueError(f"{path} has more than the {MAX_COLUMNS:,} columns that a table may have.")

    body = text[sum(len(line) + 1 for line in lines[:skipped]) :]
    del text  # a large table is held as few times at once as can be
    # Raven and Audacity quote nothing, so a quotation mark in their labels is part of the label.
    is_quoted = '"' in body and not (implied and separator == "\t" and (not skipped or _RAVEN in lines[skipped - 1]))
    if "# " in body:
        body = re.sub(r"(?m)^ *# .*", lambda line: line[0] if _is_data(line[0], separator, headings) else "", body)
    if separator == " ":
        body = re.sub(r"(?m)^ +| +(?= )", "", body)
    elif is_quoted and " " in body:
        body = re.sub(rf'(?<=[{separator}\n]) +(?=")|(?<=") +(?=[{separator}\n])', "", body)
    # Two spare columns catch the rows that are too long, even after a trailing separator.
    width = len(headings)
    quote = '"' if is_quoted and (body.startswith('"') or '\n"' in body or f'{separator}"' in body) else None
    is_padded = not body.isascii() or any(mark in body for mark in ' \t"' if mark != separator)
    content = separator.join(map(str, range(width + 2))).encode() + b"\n" + body.encode()
    del body
    rows = pl.scan_csv(content, separator=separator, quote_char=quote, infer_schema=False, truncate_ragged_lines=True)
    if is_padded:
        rows = rows.select(pl.all().str.strip_chars()).select(pl.when(pl.all() != "").then(pl.all()))
    overflow = pl.coalesce(pl.nth(width, width + 1)).cast(pl.Categorical)  # a quarter of the size of text
    try:
        cells = rows.select(pl.nth(range(width)), overflow).collect(engine="streaming")
    except pl.exceptions.ComputeError as error:
        odd = (number for number, line in enumerate(content.split(b"\n"), skipped) if line.count(b'"') % 2)
        line_number = next(odd, None)
        raise ValueError(
            f"{path}{f', line {line_number}' if line_number else ''}: a quotation mark is out of place. "
            'Put the whole cell in quotes, and double each " inside it.'
        ) from error
    return Grid(headings, cells, skipped + 1, separator, title="\n".join(lines[:skipped]))


def _find_headings(lines: list[str], names: Collection[str], exports: Sequence[Export]) -> tuple[int, str, list[str]]:
    """The heading row's line number, separator and cells. If no line holds a name, the first will do."""
    separator = max(SEPARATORS[:-1], key=lines[0].count)
    most, best = 0, (1, separator, _fields(lines[0], separator))
    for number, line in enumerate(lines, 1):
        for separator in SEPARATORS:
            fields = _fields(line, separator)
            if most > 1 and separator == best[1] and number > best[0] and any(field[:1].isdigit() for field in fields):
                return best  # the data have begun
            own = {parse_heading(field).name for field in fields}
            if separator != " " and len(own) > 1 and export_of(own, exports):
                return number, separator, fields
            found = len(own.intersection(names))
            # Splitting at spaces is for plain columns of numbers: it must not cut up "Begin Time (s)" or a title.
            if found > most and (separator != " " or (2 * found > len(fields) and not re.search("[,;\t|]", line))):
                most, best = found, (number, separator, fields)
    return best


def _is_data(line: str, separator: str, headings: list[str]) -> bool:
    """Whether a line that starts like a remark has the table's shape, as the row of an event called "# 1" has."""
    fields = _fields(line, separator)
    numbers = sum(bool(re.match(r"[+-]?\.?\d", field)) for field in fields)
    return separator != " " and (numbers > 0 if len(fields) == len(headings) else numbers == len(fields) > 2)


def _fields(line: str, separator: str) -> list[str]:
    line = line.removeprefix("# ")[: csv.field_size_limit()]  # NumPy writes its heading row as a comment
    return [field.strip() for field in next(csv.reader([line], delimiter=separator, skipinitialspace=True), [])]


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
