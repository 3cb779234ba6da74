"""A study's rows as a printed table and as a CSV file."""

from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import polars as pl

Rows = Sequence[Mapping[str, Any]]


def print_table(rows: Rows, title: str = "", decimals: int = 2) -> None:
    """Print ``rows`` as a Markdown table, with a column for each key: text to the left and numbers to the right."""
    columns = []
    for name in dict.fromkeys(name for row in rows for name in row):
        values = [row.get(name) for row in rows]
        cells = [
            "" if value is None else f"{value:.{decimals}f}" if isinstance(value, float) else str(value)
            for value in values
        ]
        width = max(3, len(name), *map(len, cells))
        is_text = any(isinstance(value, str) for value in values)
        rule = "-" * width if is_text else "-" * (width - 1) + ":"
        columns.append([cell.ljust(width) if is_text else cell.rjust(width) for cell in (name, rule, *cells)])
    if title:
        print(f"\n{title}\n")
    for line in zip(*columns, strict=True):
        print(f"| {' | '.join(line)} |", flush=True)


def write_csv(rows: Rows, path: Path) -> None:
    """Write ``rows`` at full precision, with a column for each key."""
    path.parent.mkdir(parents=True, exist_ok=True)
    pl.DataFrame([dict(row) for row in rows], infer_schema_length=None).write_csv(path)
