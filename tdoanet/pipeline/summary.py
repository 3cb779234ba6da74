"""The closing message: how many events have each status, and what would help those without an answer."""

import logging
from collections import Counter

import polars as pl

log = logging.getLogger(__name__)

SYNCHRONISATION = (
    "Check the sensors' synchronisation (in air, a clock 1 s off is 343 m), their positions, the speed and the units. "
    "`tdoanet calibrate` finds them from the data, and --clock-std and --position-std allow for known errors."
)


class Summary:
    def __init__(self) -> None:
        self.statuses: Counter[str] = Counter()
        self.rejected: Counter[str] = Counter()
        self.without_std = self.second_positions = 0

    def add(self, rows: pl.DataFrame) -> None:
        self.statuses.update(dict(rows["status"].value_counts().rows()))
        answered = rows.filter(pl.col("status") != "underdetermined")
        self.rejected.update(dict(answered["rejected"].drop_nulls().str.split(";").explode().value_counts().rows()))
        self.second_positions += int((rows["reason"] == "second_position").sum())
        placed = pl.col("ellipse_major").is_null() & pl.col("status").is_in(["ok", "ambiguous"])
        self.without_std += rows.select(placed.sum()).item()

    def report(self, *, from_recordings: bool) -> None:
        counts, total = self.statuses, self.statuses.total()
        listing = ", ".join(f"{count:,} {status}" for status, count in counts.most_common())
        log.info(f"{total:,} row{'s' * (total != 1)}{': ' * bool(total)}{listing}.")
        answered = total - counts["underdetermined"]
        if self.without_std:
            remedy = "More sensors would give one" if from_recordings else "Give --std, the times' error in seconds"
            log.warning(f"{self.without_std:,} position(s) have no error bar, as no sensor was spare. {remedy}.")
        if 2 * self.second_positions > answered:
            log.info("Where two positions fit, --height or --bounds can rule one out.")
        if 4 * counts["inconsistent"] > answered:
            log.warning(f"No position explains {counts['inconsistent']:,} event(s). {SYNCHRONISATION}")
        elif from_recordings and not answered:
            log.warning(f"No sound was found that enough sensors share. {SYNCHRONISATION}")
        elif faulty := sorted(name for name, count in self.rejected.items() if 2 * count > answered):
            log.warning(
                f"Rejected in most events: {', '.join(faulty)}. Check the signal, position and synchronisation of each."
            )
