"""The columns of a sensor table that make its sensors into nodes."""

from typing import NamedTuple

import numpy as np
import polars as pl

from tdoanet.io.tables import Table
from tdoanet.io.units import ANGLES, METRES
from tdoanet.model.nodes import HEADING_STD

ROLES = {
    "node": ["node", "nodeid", "nodename"],
    "right": ["right"],
    "forward": ["forward"],
    "up": ["upoffset"],
    "heading": ["heading"],
    "heading_std": ["headingstd"],
}
OFFSETS = ("right", "forward", "up")


class Nodes(NamedTuple):
    """Each field has a row for each sensor, or for each row of the table."""

    names: np.ndarray  # of its node; None for a sensor that is in none
    ids: np.ndarray  # the same for the sensors of one node
    offsets: np.ndarray | None  # (rows, 3) metres right, forward and up, if the table has such columns
    heading: np.ndarray  # degrees; NaN where none is given
    heading_std: np.ndarray  # likewise

    def take(self, rows: np.ndarray) -> "Nodes":
        return Nodes(*(None if field is None else field[rows] for field in self))  # type: ignore[arg-type]

    @property
    def lacks_heading(self) -> np.ndarray:
        """Which sensors have offsets, and nothing to say which way those point."""
        return np.isnan(self.heading) & (self.offsets is not None and self.offsets[:, :2].any(1))


def mark_offsets(table: Table) -> bool:
    """Whether the table has offsets. Beside those or another height, a column headed ``up`` is no height."""
    is_level_offset = "right" in table or "forward" in table
    for index, heading in enumerate(table.headings):
        if heading.name == "up":
            table.headings[index] = heading._replace(name=ROLES["up"][0])
            if not (is_level_offset or ("node" in table and ("height" in table or "depth" in table))):
                table.headings[index] = heading
    return any(role in table for role in OFFSETS)


def read_nodes(table: Table, places: np.ndarray, sensor: np.ndarray, times: np.ndarray | None) -> Nodes | None:
    """From rows that are each of a ``sensor``, at ``(rows, dims)`` places, and at ``times`` if any sensor moves."""
    offsets = None
    if any(role in table for role in OFFSETS):
        offsets = np.nan_to_num(np.stack([table.optional_numbers(role, METRES) for role in OFFSETS], 1))
    elif not table.has_values("node"):
        return None
    first = np.unique(sensor, return_index=True)[1][sensor]
    names = table.text("node", required=False) if "node" in table else pl.Series([None] * len(table), dtype=pl.String)
    rows = pl.DataFrame({"name": names, "sensor": sensor, "time": sensor * 0.0 if times is None else times})
    _require_agreement(table, rows.select("sensor"), "node", names, "this sensor")
    names = rows.select(pl.col("name").drop_nulls().first().over("sensor")).to_series()
    # Without names, the sensors whose offsets count from one place are a node.
    unnamed = sensor if offsets is None else np.unique(places[first], axis=0, return_inverse=True)[1]
    ids = np.where(names.is_null(), unnamed + len(table), names.rank("dense").fill_null(0).to_numpy())
    if offsets is None and len(np.unique(ids)) == sensor.max() + 1:
        return None
    keys = rows.select("time", node=pl.Series(ids))
    heading, error = (table.optional_numbers(role, ANGLES) for role in ("heading", "heading_std"))
    if "heading_std" in table:
        table.refuse(error < 0, "heading_std", "is negative")
    shared = {"heading": heading % 360, "heading_std": error, "position_std": None}
    for role, values in shared.items():
        if role in table:
            cells = table.text(role, required=False) if values is None else pl.Series(values, nan_to_null=True)
            _require_agreement(table, keys, role, cells, "its node")
    if offsets is not None:
        place = pl.Series(np.unique(places, axis=0, return_inverse=True)[1])
        remedy = "With offsets, each row holds the position of the node itself"
        _require_agreement(table, keys, "node" if "node" in table else 0, place, "its node", "position", remedy)
    filled = keys.with_columns(heading=pl.Series(heading, nan_to_null=True), error=pl.Series(error, nan_to_null=True))
    heading, error = (
        filled.select(
            pl.col("heading").fill_null(pl.col("heading").max().over("node", "time")).forward_fill().over("node"),
            pl.col("error").max().over("node"),
        )
        .to_numpy()
        .T
    )
    return Nodes(names.to_numpy(), ids, offsets, heading, np.where(np.isnan(error), HEADING_STD + 0 * heading, error))


def _require_agreement(
    table: Table,
    keys: pl.DataFrame,
    column: str | int,
    values: pl.Series,
    whose: str,
    what: str = "value",
    remedy: str = "Give all of them the same, or put them in separate nodes",
) -> None:
    """Refuse a row whose value differs from an earlier one's that has the same ``keys``. Empty cells agree."""
    rows = keys.with_columns(value=values).with_row_index("row")
    earlier = rows.select(pl.col("row").filter(pl.col("value").is_not_null()).first().over(keys.columns)).to_series()
    if (differs := (values != values.gather(earlier)).fill_null(False)).any():
        row = differs.arg_true()[0]
        raise table.error(
            row, column, f"disagrees with the {what} of {whose} on line {table.line(earlier[row])}. {remedy}"
        )
