"""The one table reader: columns found by name, read as text, numbers or times, with errors that name the cell."""

import copy
import logging
import re
from collections.abc import Iterable, Mapping, Sequence
from fractions import Fraction
from functools import cached_property
from os import PathLike
from pathlib import Path

import numpy as np
import polars as pl

from tdoanet.atomic import reading
from tdoanet.io import delimited
from tdoanet.io.exports import Export, export_of, heading_names, named_columns
from tdoanet.io.times import (
    LOOKS_LIKE_CLOCK,
    TICKS,
    TimeForm,
    clock_form,
    clock_ticks,
    decimal_ticks,
    from_serial_days,
    iso_dates,
)
from tdoanet.io.units import CLOCKS, DATE_ORDERS, SECONDS, Heading, known_unit, parse_heading

log = logging.getLogger(__name__)

FilePath = str | PathLike[str]
# Each role, and the headings that mean it, best first: lower-case letters and digits, without units.
Roles = Mapping[str, Sequence[str]]
# A role's name, or a column's index.
Column = str | int

# Nothing counts this many seconds, and nanoseconds since 1970 have been in this range since 1985.
MAX_SECONDS = 10**11
UNIX_NANOSECONDS = (5 * 10**17, 5 * 10**18)
SERIAL_ROUNDING = TICKS // 2000  # by which a whole second may fall short, as days with eight places
NAMED_FAULTS = 20
# How a spreadsheet saves a whole number of twelve digits or more.
_SHORTENED = r"^\d[.,]\d{1,5}E\+1[1-9]$"


class MissingColumn(ValueError):
    """A table lacks a column that its reader needs."""


def raise_all(faults: Sequence[str]) -> None:
    """Name a table's faulty rows in one error, if there are any."""
    if faults:
        more = [f"... and {len(faults) - NAMED_FAULTS} more."] * (len(faults) > NAMED_FAULTS)
        raise ValueError("\n".join([*faults[:NAMED_FAULTS], *more]))


def as_paths(given: FilePath | Iterable[FilePath] | None) -> list[Path]:
    """One path, several or none, as a list."""
    if isinstance(given, str | PathLike):
        return [Path(given)]
    return [] if given is None else [Path(path) for path in given]


def read_table(path: FilePath, roles: Roles, *, implied: Sequence[str] = (), exports: Sequence[Export] = ()) -> "Table":
    """Read Parquet, a workbook, or delimited text whatever its separator, decimal mark, encoding and title lines.

    ``roles`` maps each thing that the caller may ask for to the headings that mean it, for example
    ``{"file": ["file", "filename"], "delay": ["delay"]}``. ``implied`` gives headings for a file that has none.
    """
    path = reading(Path(path))
    if path.suffix.lower() == ".parquet":
        try:
            return Table(path, delimited.Grid.of(pl.read_parquet(path, glob=False), "row"), roles, exports)
        except (OSError, pl.exceptions.PolarsError) as error:
            raise ValueError(f"Cannot read the table {path}: {error}. Save it as CSV.") from error
    names = {name for headings in roles.values() for name in headings}
    names |= {parse_heading(heading).name for _, heading in named_columns.get() or ()}
    return Table(path, delimited.split(delimited.read_text(path, names), path, names, implied, exports), roles, exports)


class Table:
    """The rows of a table that hold data. ``role in table`` tells whether it has a column for a role."""

    def __init__(self, path: Path, grid: delimited.Grid, roles: Roles, exports: Sequence[Export] = ()) -> None:
        self.path = path
        self.headings = [parse_heading(text) for text in grid.headings]
        self.export = export_of({heading.name for heading in self.headings}, exports)
        self._grid, self._roles = grid, roles
        self._found: dict[str, int] = {}
        self._cells = grid.cells.hstack([pl.int_range(len(grid.cells), dtype=pl.UInt32, eager=True).alias("record")])

        first, others = pl.nth(0), pl.nth(range(1, grid.cells.width))
        # A spreadsheet pads a remark with empty cells. An event called #3 that nobody heard has them too.
        is_remark = first.str.contains(r"^(#|```)").fill_null(True) & ~first.str.contains(r"^# ?\d+$").fill_null(False)
        # Tables that were joined end to end repeat their headings.
        is_repeat = pl.all_horizontal(pl.nth(index).eq_missing(text) for index, text in enumerate(grid.headings[:3]))
        is_skipped = is_repeat | (pl.all_horizontal(others.is_null()) & is_remark)
        self.keep(grid.cells.lazy().select(~is_skipped).collect(engine="streaming").to_series())
        self._take_units_row()
        if len(self) and {"total", "totals", "sum"} & {str(cell).lower() for cell in self._cells.row(-1)[:1]}:
            log.info(f"{self.place(len(self) - 1)} is skipped as a row of totals.")
            self._cells = self._cells.head(-1)
        is_picked = self._take_export(self.export) if self.export else False
        self._take_named_columns()
        overflow = self._cells.to_series(len(self.headings))
        if overflow.count() and not is_picked and any(role in self for role in roles):
            row = overflow.is_not_null().arg_true()[0]
            raise ValueError(
                f"{self.place(row)}: {overflow[row]!r} stands beyond the table's {len(self.headings)} headings. "
                f"Put quotes round cells that hold {grid.separator!r}."
            )

    def __len__(self) -> int:
        return self._cells.height

    def __contains__(self, role: str) -> bool:
        return bool(self.matches(role))

    def has_values(self, role: str) -> bool:
        """Whether a role has a column, and that is not empty."""
        return role in self and self.text(role, required=False).count() > 0

    def keep(self, rows: pl.Series | np.ndarray) -> None:
        """Drop the rows where the mask ``rows`` is false."""
        if not rows.all():
            self._cells = self._cells.filter(rows)

    def subset(self, rows: pl.Series | np.ndarray) -> "Table":
        """A table of the rows where the mask ``rows`` is true."""
        part = copy.copy(self)
        part.keep(rows)
        return part

    def require_rows(self) -> None:
        if not len(self):
            raise ValueError(f"{self.path} has headings but no rows.")

    def put(self, role: str, cells: pl.Series | str) -> None:
        """Add a column that fills a role."""
        index, value = len(self.headings), pl.lit(cells, pl.String)
        self._cells = self._cells.clone().insert_column(index, value.alias(f"column {index}"))
        self.headings.append(Heading(role, "", ""))
        self.assign(role, [index])

    def rewrite(self, column: Column, cells: pl.Series) -> None:
        self._cells = self._cells.with_columns(cells.alias(self._cells.columns[self.index(column)]))

    def assign(self, role: str, columns: Sequence[int], unit: str = "") -> None:
        """Let these ``columns``, best first, fill a role, in place of any that are headed like it."""
        for index in self.matches(role):
            self.headings[index] = self.headings[index]._replace(name="")
        for index, name in zip(columns, self._roles[role], strict=False):
            self.headings[index] = Heading(self.headings[index].text, name, unit or self.headings[index].unit)
        self._found.pop(role, None)

    def matches(self, role: str) -> list[int]:
        """The columns that could fill a role, best first."""
        return self._named(self._roles.get(role, ()))

    def index(self, column: Column) -> int:
        """Where a role's column stands. Of several that could fill the role, the best named is used."""
        if isinstance(column, int):
            return column
        if column not in self._found:
            matches = self.matches(column)
            if not matches:
                names = ", ".join(self._roles[column][:6])
                raise self.lacks(f"no {column} column. Head one with any of: {names}", column)
            best, *rest = (self.headings[index] for index in matches)
            if any(other[1:] == best[1:] for other in rest):
                raise ValueError(f"{self.path} has two columns headed {best.text!r}. Rename one of them.")
            if rest:
                log.info(f"{self.path}: the {column} is taken from {best.text!r}, not from {rest[0].text!r}.")
            self._found[column] = matches[0]
        return self._found[column]

    def heading(self, column: Column) -> Heading:
        return self.headings[self.index(column)]

    def unread(self) -> list[int]:
        """The columns that no role has been read from, but for empty ones with no heading."""
        columns = (index for index in range(len(self.headings)) if index not in self._found.values())
        return [index for index in columns if self.headings[index].text or self._cells.to_series(index).count()]

    def text(self, column: Column, *, required: bool = True) -> pl.Series:
        """A column as text; empty cells are null, or an error if ``required``."""
        text = self._cells.to_series(self.index(column))
        if required and text.has_nulls():
            self.refuse(text.is_null(), column, "is needed in every row")
        if text.str.starts_with("'").any():  # the mark with which spreadsheets, and our writer, keep text as text
            text = text.str.replace(r"^'([=+\-@])", "$1")
        return text

    def numbers(self, column: Column, units: Mapping[str, float] | None = None, *, required: bool = True) -> np.ndarray:
        """A column as float64, scaled by its heading's unit in ``units``; empty cells are NaN unless ``required``."""
        scale = 1.0 if units is None else self.scale(column, units)
        values = self.text(column, required=required).cast(pl.Float64, strict=False)
        if values.null_count() > self._blanks(column) or self._may_group_digits:
            values = self._plain_numbers(column).cast(pl.Float64, strict=False)
        self._check_read(values.is_finite().fill_null(False), column, "is not a number", required)
        return values.to_numpy() * scale

    def optional_numbers(self, role: str, units: Mapping[str, float] | None = None) -> np.ndarray:
        """As `numbers`, with NaN for empty cells, and in every row if there is no such column."""
        return self.numbers(role, units, required=False) if role in self else np.full(len(self), np.nan)

    def times(self, column: Column, *, required: bool = True) -> pl.Series:
        """A column of numbers or ISO 8601 times as exact 128-bit ``times.TICKS``; empty cells are null."""
        return self.times_and_form(column, required=required)[0]

    def times_and_form(self, column: Column, *, required: bool = True) -> tuple[pl.Series, TimeForm]:
        """As `times`, with the form in which to write such times back."""
        text = self.text(column, required=required)
        unit = self.scale(column, SECONDS | dict.fromkeys(CLOCKS, 1.0))
        sample = text.drop_nulls().head(100)
        if 2 * sample.str.contains(LOOKS_LIKE_CLOCK).sum() > (~delimited.is_missing(sample)).sum():
            ticks, forms = clock_ticks(text := self._dated(text, column))
            self._check_read(ticks.is_not_null(), column, "is not a time like 2024-05-01T05:30:00.123Z", required)
            self.refuse(forms != forms.min(), column, "lacks the date or time zone that other rows have. Add it")
            row = forms.arg_min() or 0
            return self._with_fraction(ticks, column), clock_form(text[row], forms[row])

        ticks = self.exact_numbers(column, unit, required=required)
        is_date = re.search("(?i)date|clock.?time", self.heading(column).text) or (self.export and column == "time")
        if is_date and (dates := from_serial_days(ticks)) is not None:
            return self._with_fraction(dates, column), TimeForm("date")
        if self.heading(column).unit not in SECONDS and ticks.count():
            earliest, latest = (int(extreme) // TICKS for extreme in (ticks.min(), ticks.max()))  # type: ignore[arg-type]
            if UNIX_NANOSECONDS[0] < earliest and latest < UNIX_NANOSECONDS[1]:
                log.info(f"{self.path}: {self.heading(column).text!r} is taken as nanoseconds since 1970.")
                ticks, unit = pl.select(pl.lit(ticks) // 10**9).to_series(), SECONDS["ns"]
            elif latest > MAX_SECONDS:
                raise self.error(
                    ticks.arg_max() or 0, column, "is too large for seconds. Put the unit in the heading: time_ms"
                )
        return self._with_fraction(ticks, column), TimeForm(unit=Fraction(round(unit * TICKS), TICKS))

    def exact_numbers(self, column: Column, unit: float = 1.0, *, required: bool = True) -> pl.Series:
        """A column of numbers, each multiplied by ``unit * times.TICKS``, as 128-bit integers."""
        text = self.text(column, required=required)
        ticks = decimal_ticks(text, unit)
        if ticks.null_count() > text.null_count() or self._may_group_digits:
            ticks = decimal_ticks(self._plain_numbers(column), unit)
        self._check_read(ticks.is_not_null(), column, "is not a number", required)
        if text.head(100).str.contains(_SHORTENED).any():
            problem = "has lost its last digits in a spreadsheet. Use the file as it was first written"
            self.refuse(text.str.contains(_SHORTENED), column, problem)
        return ticks

    def scale(self, column: Column, units: Mapping[str, float]) -> float:
        """The SI value of the unit in a column's heading."""
        heading = self.heading(column)
        if heading.unit and heading.unit not in units:
            raise ValueError(f"{self.path}: the unit of {heading.text!r} must be one of: {', '.join(units)}.")
        return units.get(heading.unit, 1.0)

    def refuse(self, wrong: pl.Series | np.ndarray, column: Column, problem: str) -> None:
        """Raise an error about the first row where the mask ``wrong`` is true, if there is one."""
        if wrong.any():
            raise self.error(pl.Series(wrong).arg_true()[0], column, problem)

    def error(self, row: int, column: Column, problem: str) -> ValueError:
        """An error that names a cell by its file, line, heading and value, and goes on with ``problem``."""
        value = self._cells.item(int(row), self.index(column))
        shown = "is empty, but" if value is None else f"{value!r:.80}"
        return ValueError(f"{self.place(row)}: {self.heading(column).text} {shown} {problem}.")

    def lacks(self, what: str, role: str = "ROLE") -> MissingColumn:
        found = ", ".join(heading.text for heading in self.headings)
        return MissingColumn(
            f"{self.path} has {what}. Its headings are {found!r:.200}. --column {role}=HEADING says which is which."
        )

    def line(self, row: int) -> int:
        """The line of the file on which a row starts."""
        record = self._cells["record"][int(row)]
        breaks = self._grid.cells.head(record).select(pl.col(pl.String).str.count_matches("\n", literal=True).sum())
        return self._grid.first_line + record + sum(breaks.row(0))

    def place(self, row: int) -> str:
        return f"{self.path}, {self._grid.row_word} {self.line(row)}"

    def _named(self, names: Iterable[str]) -> list[int]:
        return [index for name in names for index, heading in enumerate(self.headings) if name and heading.name == name]

    def _take_export(self, export: Export) -> bool:
        """Whether the export's rule picked the rows, among which there are then several kinds of record."""
        picking = self._named(heading_names(export.rows[0])) if export.rows else []
        if export.rows and picking:
            self.keep(self._cells.to_series(picking[0]).str.contains(f"(?i){export.rows[1]}").fill_null(False))
        for index in self._named(heading_names(export.ignored)):
            self.headings[index] = self.headings[index]._replace(name="")
        for text, headings in export.columns.items():
            _, role, unit = parse_heading(text)
            if columns := self._named(heading_names(headings)):
                self.assign(role, list(dict.fromkeys(columns + self.matches(role))), unit)
            elif above := re.search(rf"(?im)^\W*{re.escape(headings)}: *([\w-]+)", self._grid.title):
                self.put(role, above[1])
        return bool(picking)

    def _take_named_columns(self) -> None:
        named = named_columns.get() or {}
        for text, heading in named:
            _, name, unit = parse_heading(text)
            roles = [role for role in self._roles if parse_heading(role).name == name]
            roles += [role for role, names in self._roles.items() if name in names]
            own, wanted = [parse_heading(one.text) for one in self.headings], parse_heading(heading)
            columns = [index for index, one in enumerate(own) if one[1:] == wanted[1:]]
            columns += [index for index, one in enumerate(own) if one.name == wanted.name and not wanted.unit]
            if roles and columns:
                self.assign(roles[0], columns[:1], unit)
                named[text, heading] = True

    def _dated(self, text: pl.Series, column: Column) -> pl.Series:
        """With the year first, and after the ``date`` where the ``time`` is only that of the day."""
        if column == "time" and self.has_values("date") and text.str.contains(r"^\d\d?:").all():
            dates = self.text("date", required=False).forward_fill()
            is_usable = dates.n_unique() > 1 or iso_dates(dates, self.heading("date").unit) is not None
            if is_usable and dates.str.contains(r"^\d+[./-]\d+[./-]\d+$").all():
                text, column = dates + " " + text, "date"
        if (dated := iso_dates(text, self.heading(column).unit)) is None:
            problem = "may have the day or the month first. Add (dmy) or (mdy) to the heading, or put the year first"
            raise self.error(text.is_not_null().arg_max() or 0, column, problem)
        return dated

    def _with_fraction(self, ticks: pl.Series, column: Column) -> pl.Series:
        if column != "time" or not self.has_values("fraction"):
            return ticks
        part = pl.lit(self.exact_numbers("fraction", self.scale("fraction", SECONDS), required=False))
        return pl.select(
            ((pl.lit(ticks) + SERIAL_ROUNDING) // TICKS * TICKS + part).fill_null(pl.lit(ticks))
        ).to_series()

    def _blanks(self, column: Column) -> int:
        return self._cells.to_series(self.index(column)).null_count()

    def _take_units_row(self) -> None:
        """Loggers put units in a row of their own, below the headings. A sensor called C with no time is not one."""
        if not len(self):
            return
        row = [(cell or "").strip("-") for cell in self._cells.row(0)[: len(self.headings)]]
        has_numbers = self._cells.head(100).select(pl.col(pl.String).str.contains(r"^[+-]?[.,]?\d").any()).row(0)
        is_data = any(cell.lstrip("+.")[:1].isdigit() or cell.lower() in delimited.MISSING for cell in row)
        names_a_unit = any(known_unit(cell) and numbers for cell, numbers in zip(row, has_numbers, strict=False))
        if not any(row) or (names_a_unit and not is_data):
            self.headings = [
                heading._replace(unit=heading.unit or known_unit(cell) or cell)
                for heading, cell in zip(self.headings, row, strict=True)
            ]
            self._cells = self._cells.slice(1)

    def _check_read(self, read: pl.Series, column: Column, problem: str, required: bool) -> None:
        unread = ~read
        if not required and unread.sum() > self._blanks(column):
            unread &= ~delimited.is_missing(self.text(column, required=False))
        elif not required:
            return
        self.refuse(unread, column, problem)

    @cached_property
    def _table_mark(self) -> str | None:
        # Only known columns have a say: a remark such as "1,2" is no decimal comma.
        sample = [self._cells.to_series(index).head(1000) for role in self._roles for index in self.matches(role)]
        return delimited.decimal_mark(pl.concat(sample)) if sample else None

    @cached_property
    def _may_group_digits(self) -> bool:
        """Whether ``1.234`` could mean 1234, as it does among decimal commas."""
        return self._table_mark == ","

    def _plain_numbers(self, column: Column) -> pl.Series:
        text = self.text(column, required=False)
        # Spreadsheets separate with semicolons in just the countries where the decimal mark is a comma.
        semicolons = self._grid.separator == ";" and text.str.contains(",", literal=True).any()
        mark = delimited.decimal_mark(text) or self._table_mark or ("," if semicolons else None)
        if mark is None:
            self.refuse(
                text.str.contains(r"^[+-]?\d{1,3},\d{3}$"),
                column,
                "could have a decimal comma or a thousands comma. Write numbers like 1234.5",
            )
        return delimited.plain_numbers(text, mark or ".")


class JoinedTable(Table):
    """The columns that have a role, from several tables end to end. Messages name each row's own file."""

    def __init__(self, path: Path, parts: Sequence[Table], roles: Roles) -> None:
        self._parts, self._firsts = parts, np.cumsum([0, *map(len, parts)])
        frames = [{role: part.text(role, required=False) for role in roles if role in part} for part in parts]
        cells = pl.concat(map(pl.DataFrame, frames), how="diagonal")
        super().__init__(path, delimited.Grid.of(cells, "row"), roles)
        for index, role in enumerate(cells.columns):
            units = {part.heading(role).unit: part for part in parts if role in part}
            if len({"s" if unit in ("", *CLOCKS) else unit for unit in units}) > 1:
                files = " and ".join(str(part.path) for part in units.values())
                raise ValueError(f"{files} give the {role} in different units. Export all the tables alike.")
            unit = min(units, key=lambda unit: unit not in DATE_ORDERS)
            self.headings[index] = Heading(units[unit].heading(role).text, roles[role][0], unit)
        self.export = parts[0].export

    def line(self, row: int) -> int:
        part, own = self._source(row)
        return part.line(own)

    def place(self, row: int) -> str:
        part, own = self._source(row)
        return part.place(own)

    def _source(self, row: int) -> tuple[Table, int]:
        record = self._cells["record"][int(row)]
        index = int(self._firsts.searchsorted(record, "right")) - 1
        return self._parts[index], record - int(self._firsts[index])
