"""A study's rows as a printed table and as a CSV file."""

from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import polars as pl
from tabulate import tabulate

from tdoanet.io.writers import open_results

Rows = Sequence[Mapping[str, Any]]


def print_table(rows: Rows, title: str = "", decimals: int = 2) -> None:
    """Print ``rows`` as a Markdown table, with a column for each key: text to the left and numbers to the right."""
    names = dict.fromkeys(name for row in rows for name in row)
    texts = [index for index, name in enumerate(names) if any(isinstance(row.get(name), str) for row in rows)]
    table = tabulate(rows, "keys", "pipe", f".{decimals}f", disable_numparse=texts, preserve_whitespace=True)
    print(f"\n{title}\n\n{table}" if title else table, flush=True)


def write_csv(rows: Rows, path: Path) -> None:
    """Write ``rows`` at full precision, with a column for each key."""
    with open_results(path) as write:
        write(pl.DataFrame([dict(row) for row in rows], infer_schema_length=None))
