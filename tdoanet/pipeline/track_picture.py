"""``tdoanet track --plot``."""

from pathlib import Path

import numpy as np
import polars as pl

from tdoanet.atomic import replacing
from tdoanet.io.times import clock_ticks, to_seconds
from tdoanet.pipeline.pictures import draw_results, is_page, network_of
from tdoanet.pipeline.track_events import Paths
from tdoanet.plots import save_figure
from tdoanet.plots.tracks import Course, track_figure


def draw_tracks(path: Path, rows: pl.DataFrame, paths: Paths) -> None:
    """Positions or, if most rows have only a direction, angles."""
    frame, dims = paths.frame, paths.sensors.shape[1]
    if is_page(path):
        draw_results(path, rows, frame, paths.names, paths.sensors, sound=paths.sound)
        return
    rows = rows.drop_nulls(["track", "time"]).filter(pl.col("status") != "underdetermined")
    times, label = _seconds(rows["time"])
    network = (
        None
        if 2 * (rows["status"] == "direction_only").sum() > len(rows)
        else network_of(frame, paths.names, paths.sensors)
    )

    def numbers(*headings: str) -> np.ndarray:
        return rows.select(headings).to_numpy().astype(float)

    if network is None:
        angles = ("azimuth", "elevation")[: dims - 1]
        values, std = numbers(*angles), numbers(*(f"{angle}_std" for angle in angles))
        quantities = [f"{angle} (°)" for angle in angles]
    else:
        values, std = frame.to_local(numbers(*frame.axes[:dims])), numbers(*(f"std_{axis}" for axis in "xyz"[:dims]))
        values[:, 2:] = numbers(*frame.axes[:dims])[:, 2:]  # the local frame's height has another zero
        quantities = [f"{axis.split()[0]} (m)" for axis in (*network.axes, frame.axes[2])[:dims]]
    fields = (
        times,
        values,
        std,
        numbers("ellipse_major", "ellipse_minor", "ellipse_azimuth"),
        rows["spare"].to_numpy() > 0,
    )
    groups = rows.with_row_index().group_by("track", maintain_order=True).agg("index").iter_rows()
    courses = [Course(str(name), *(field[own] for field in fields)) for name, own in groups]
    with replacing(path) as partial:
        save_figure(track_figure(courses, quantities, label, network), partial, dpi=200)


def _seconds(times: pl.Series) -> tuple[np.ndarray, str]:
    """The times as numbers, and what they mean."""
    if times.dtype != pl.String:
        return times.cast(pl.Float64).to_numpy(), "time"
    ticks = clock_ticks(times)[0]
    return (to_seconds(ticks - ticks[:1]), f"seconds after {times[0]}") if len(times) else (np.zeros(0), "time")
