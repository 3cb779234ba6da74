"""Several event tables, such as those that a detector wrote for each recorder."""

from collections.abc import Iterable
from dataclasses import replace
from functools import partial

import numpy as np
import polars as pl

from tdoanet.io.events import Events, read_events
from tdoanet.io.folders import read_each
from tdoanet.io.recordings import Recordings
from tdoanet.io.tables import FilePath
from tdoanet.localize.labels import Detections


def read_event_tables(events: FilePath | Iterable[FilePath] | None, recordings: Recordings) -> list[Events]:
    """The tables and folders that ``--events`` names."""
    tables = read_each(events, partial(read_events, recordings=recordings), recordings.sensors)
    if len(tables) > 1 and (untied := next((table for table in tables if table.from_zero), None)):
        raise ValueError(
            f"{untied.table.path} does not say which recording it is of, and it is one of several tables. Begin its "
            "name with the recording's, give it a file column (--column file=HEADING), or join the tables into one."
        )
    return tables


def join_events(tables: list[Events]) -> Events:
    """Several tables as one. A name that two of them share gets its table's name before it.

    Headings that differ only in case are one column, and so are the tables' best labels.
    """
    if len(tables) == 1:
        return tables[0]
    names = [name for table in tables for name in table.names]
    if len(set(names)) < len(names):
        names = [f"{table.table.path.name}:{name}" for table in tables for name in table.names]
    spelt = {name.casefold(): name for table in reversed(tables) for name in table.columns.columns}
    labels = list(dict.fromkeys(spelt[name.casefold()] for table in tables for name in table.labels))
    # The unnamed column gives a table that has no other columns its number of rows.
    parts = ({"": table.starts, **{spelt[one.name.casefold()]: one for one in table.columns}} for table in tables)
    columns = pl.concat(map(pl.DataFrame, parts), how="diagonal").drop("")
    scores = [table.starts * np.nan if table.confidence is None else table.confidence for table in tables]
    return replace(
        tables[0],
        names=names,
        starts=np.concatenate([table.starts for table in tables]),
        ends=np.concatenate([table.ends for table in tables]),
        bands=np.concatenate([table.bands for table in tables]),
        sensors=[listed for table in tables for listed in table.sensors],
        columns=columns.with_columns(pl.coalesce(labels)) if labels else columns,
        recorder=[name for table in tables for name in table.recorder],
        labels=labels,
        confidence=np.concatenate(scores),
    )


def are_detections(tables: list[Events]) -> bool:
    """Whether rows are what each recorder heard on its own, so that several may be one call."""
    recorders = {name for table in tables for name in table.recorder}
    if any(any(table.sensors) for table in tables) or (len(tables) == 1 and len(recorders - {None}) < 2):
        return False
    if None in recorders and len(recorders) > 1:
        table = next(table for table in tables if None in table.recorder)
        raise ValueError(
            f"{table.table.place(table.recorder.index(None))}: it is not known which recorder heard this, as it is of "
            "other rows. Name the table after its recording, or give it a File column."
        )
    return bool(recorders) and None not in recorders


def detections_of(events: Events, recordings: Recordings) -> Detections:
    index, known = {name: sensor for sensor, name in enumerate(recordings.names)}, {}
    if events.labels:
        known["label"] = events.columns[events.labels[0]].fill_null("").rank("dense").to_numpy()
    if events.confidence is not None:
        known["confidence"] = np.nan_to_num(events.confidence)
    sensor = [index[name or ""] for name in events.recorder]
    return Detections.of(sensor=sensor, start=events.starts, end=events.ends, band=events.bands, **known)
