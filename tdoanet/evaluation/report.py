"""How a study's answers are judged, and its rows as a printed table and as a CSV file."""

from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import polars as pl
import torch
from tabulate import tabulate
from torch import Tensor

from tdoanet.io.writers import open_results

Rows = Sequence[Mapping[str, Any]]


def q_kl(response: Tensor, target: Tensor) -> Tensor:
    """Equations 6 and 7 of Houégnigan et al., over the last axis: ``|Σ p · log(p + 1) − p · log(r + 1)|``.

    Negative values of the response ``p`` count as zero. The measure is small for any response near zero, right or
    wrong, so rank estimators by their error.

    >>> target = torch.tensor([0.0, 1.0, 0.0])
    >>> q_kl(target, target), q_kl(torch.tensor([1.0, 0.0, 0.0]), target)
    (tensor(0.), tensor(0.6931))
    """
    response = response.clamp(min=0)
    return (response * (response.log1p() - target.log1p())).sum(-1).abs()


class Tally:
    """Running means of named values, and the spread of ``"error"``, over batches on the values' last axis."""

    def __init__(self) -> None:
        self.sums: dict[str, Tensor] = {}

    def add(self, error: Tensor, others: Mapping[str, Tensor]) -> None:
        error = error.double()
        values = {"count": torch.ones_like(error), "error_mean": error, "square": error**2, **others}
        for name, value in values.items():
            self.sums[name] = self.sums.get(name, 0) + value.double().sum(-1)

    def means(self) -> dict[str, Tensor]:
        """``error_mean``, ``error_std``, and the mean of each other value."""
        means = {name: total / self.sums["count"] for name, total in self.sums.items() if name != "count"}
        means["error_std"] = (means.pop("square") - means["error_mean"] ** 2).clamp(min=0).sqrt()
        return means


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
