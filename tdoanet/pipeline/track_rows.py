"""`Tracks` as rows of a table."""

from collections.abc import Iterable, Iterator
from typing import NamedTuple

import numpy as np
import polars as pl

from tdoanet.io import Frame, Recordings
from tdoanet.io.results import fix_rows
from tdoanet.model import Deployment
from tdoanet.tracking import Tracks

ROWS_AT_ONCE = 50_000


class Paths(NamedTuple):
    """What one kind of input gives the command."""

    rows: Iterable[pl.DataFrame]  # in order of time; at least one part, if only for its headings
    frame: Frame
    names: list[str]
    sensors: np.ndarray
    advice: str  # for a run that finds no track
    sound: tuple[Recordings, Deployment] | None = None


def track_rows(
    tracks: Tracks, frame: Frame, names: list[str], slots: np.ndarray | None = None, **columns: pl.Series
) -> pl.DataFrame:
    """``columns`` hold ``time`` and perhaps ``track``, ``event``, ``start`` and ``end``."""
    number = pl.Series(np.where(tracks.track.numpy() < 0, np.nan, tracks.track.numpy()), nan_to_null=True).cast(
        pl.Int64
    )
    velocity = np.pad(
        tracks.velocity.numpy().round(6), ((0, 0), (0, 3 - tracks.velocity.shape[1])), constant_values=np.nan
    )
    none = number.clear(len(number))
    head = {
        "track": number,
        "time": none,
        **{
            f"velocity_{axis}": pl.Series(values, nan_to_null=True)
            for axis, values in zip("xyz", velocity.T, strict=True)
        },
        "event": none.cast(pl.String),
        **dict.fromkeys(("start", "end"), none.cast(pl.Float64)),
        "source": number,
    }
    return pl.DataFrame(head | columns).hstack(fix_rows(tracks, frame, names, slots).drop("time"))


def in_order(parts: list[tuple[np.ndarray, pl.DataFrame]]) -> Iterator[pl.DataFrame]:
    """The rows of all ``parts``, by the seconds that come with each. A slice at a time, so as not to copy them all."""
    seconds, rows = np.concatenate([part[0] for part in parts]), pl.concat([part[1] for part in parts], rechunk=False)
    order = np.argsort(seconds, kind="stable")
    for first in range(0, max(len(order), 1), ROWS_AT_ONCE):
        yield rows[order[first : first + ROWS_AT_ONCE]]
