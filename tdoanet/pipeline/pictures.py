"""``--plot``: decide what a run's results should show, and draw it."""

import re
from collections.abc import Callable, Iterable, Mapping
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np
import polars as pl
from matplotlib.figure import Figure

from tdoanet.geometry import toward
from tdoanet.io import Sensors
from tdoanet.io.frames import EarthFrame, Frame
from tdoanet.io.result_tables import Results
from tdoanet.io.times import clock_ticks, to_seconds
from tdoanet.pipeline.output import PAGE_SUFFIXES
from tdoanet.pipeline.track_events import TrackTable
from tdoanet.plots import save_figure
from tdoanet.plots.directions import direction_plot, sky
from tdoanet.plots.maps import NO_GROUP, Marks, Network, Viewport, bound_map, extent, mark_colours, position_map
from tdoanet.plots.spots import Members, spot_figure
from tdoanet.plots.tracks import Course, track_figure

GRID_POINTS = 241  # along each side of a likelihood map
CLOSE_UP_SHARE = 0.02  # an ellipse smaller than this share of the map cannot be seen on it
CLOSE_UP_REACH = 6  # semi-major axes on each side
FINEST_SHARE = 0.001  # the likelihood allows for bent paths, so it is flat over a smaller share of the map than this
TIME_UNITS = ((86_400, "days"), (3600, "hours"), (60, "minutes"))

# An event's log-likelihood at points (..., dims).
Likelihood = Callable[[np.ndarray], np.ndarray]


def is_page(path: Path) -> bool:
    return path.suffix.lower() in PAGE_SUFFIXES


def draw_results(
    path: Path,
    rows: pl.DataFrame | None,
    frame: Frame,
    names: list[str],
    sensors: np.ndarray,
    likelihoods: Mapping[str, Likelihood] | None = None,
    *,
    label: str | None = None,
    paths: Iterable[np.ndarray] = (),
    **for_page: Any,
) -> None:
    """Draw ``rows`` among ``sensors`` ``(sensors, dims)``, in local metres, coloured by the column ``label``.

    A static plot is a map or, if most rows have only a direction, polar, over the ``likelihoods`` of some events, and
    with the ``paths`` of sensors that move. The interactive map also takes the keywords of `write_page`.
    """
    rows = pl.DataFrame(schema={"status": pl.String}) if rows is None else rows
    label = next((name for name in (label, "track", "tag") if name in rows.columns), None)
    network = replace(network_of(frame, names, sensors), paths=tuple(paths))
    if is_page(path):
        from tdoanet.pipeline.map_page import write_page

        write_page(path, rows, _marks(rows, frame, sensors.shape[1], label), frame, network, label, **for_page)
        return
    rows, likelihoods = rows.filter(pl.col("status") != "underdetermined"), likelihoods or {}
    marks = _marks(rows, frame, sensors.shape[1], label)
    if 2 * (rows["status"] == "direction_only").sum() > len(rows):
        save_figure(_directions(rows, marks, frame, sensors, likelihoods.values()), path)
    else:
        save_figure(_positions(_column(rows, "event", pl.String), marks, network, likelihoods), path)


def draw_plan(
    path: Path, frame: Frame, names: list[str], sensors: np.ndarray, points: np.ndarray, error: np.ndarray
) -> None:
    if is_page(path):
        raise ValueError(f"Cannot draw {path}: a plan has no interactive map. End the name with .png, .pdf or .svg.")
    save_figure(bound_map(network_of(frame, names, sensors), points, error), path)


def draw_spots(
    path: Path, spots: pl.DataFrame, members: pl.DataFrame, results: Results, survey: Sensors | None
) -> None:
    """``members`` has the ``row``, ``spot``, ``when``, ``start`` and ``end`` of the ``results`` that are at a spot."""
    frame, label = results.frame, "label" if spots["label"].count() else None
    network = network_of(frame, survey.names if survey else [], survey.positions if survey else np.zeros((0, 2)))
    marks = _marks(spots.rename({"spot": "event"}), frame, 2 + spots[frame.axes[2]].is_not_null().any(), label)
    spans = members.select(pl.coalesce("start", "when"), pl.coalesce("end", "start", "when")).to_numpy()
    meaning = "time (s)" if members["end"].count() else "time"
    dates = results.text("clock_time").fill_null(results.text("time")).gather(members["row"]).drop_nulls()
    if len(dates) and ":" in dates[0]:
        spans = spans - np.nanmin(spans)
        unit, name = next((one for one in TIME_UNITS if np.nanmax(spans) > 3 * one[0]), (1, "seconds"))
        spans, meaning = spans / unit, f"{name} after " + re.sub(r"[.,]\d+", "", dates[0]).replace("T", " ")
    shown = Members(members["spot"].to_numpy() - 1, results.sightings.position[members["row"]], spans, meaning)
    calls, std = spots["calls"].to_numpy(), spots["azimuth_std"].to_numpy()
    save_figure(spot_figure(network, marks, calls, std, shown, frame.is_map), path)


def _marks(rows: pl.DataFrame, frame: Frame, dims: int, label: str | None) -> Marks:
    def numbers(headings: Iterable[str]) -> np.ndarray:
        return np.column_stack([_column(rows, heading, pl.Float64) for heading in headings])

    labels = _column(rows, "event", pl.String, "")
    if "source" in rows.columns and (rows["source"] > 1).any():
        stem = "source " if len(set(labels)) == 1 else labels + "."
        labels = stem + _column(rows, "source", pl.String)
    positions, alternatives = (
        frame.to_local(numbers(prefix + axis for axis in frame.axes[:dims])) for prefix in ("", "alternative_")
    )
    ellipses = numbers(["ellipse_major", "ellipse_minor", "ellipse_azimuth"])
    groups = None if label is None else _column(rows, label, pl.String, NO_GROUP)
    statuses = _column(rows, "status", pl.String, "ok")
    return Marks(labels, statuses, positions, ellipses, alternatives, numbers(["azimuth"])[:, 0], groups)


def _column(rows: pl.DataFrame, heading: str, kind: type[pl.DataType], empty: str | None = None) -> np.ndarray:
    """A column that a table may lack, with ``empty`` in its empty cells."""
    cells = rows.get_column(heading, default=pl.Series([None] * len(rows))).cast(kind)
    return (cells if empty is None else cells.fill_null(empty)).to_numpy()


def _positions(events: np.ndarray, marks: Marks, network: Network, likelihoods: Mapping[str, Likelihood]) -> Figure:
    dims, positions, ellipses = network.positions.shape[1], marks.positions, marks.ellipses

    def view(corners: np.ndarray, shown: Iterable[str]) -> Viewport:
        grid = np.stack(np.meshgrid(*np.linspace(corners[0], corners[1], GRID_POINTS).T), -1)
        slices = []
        for event in shown:
            # Each event's likelihood is cut at the height where it was found.
            height = np.append(positions[events == event, -1], network.positions[:, -1].mean())
            level = np.full_like(grid[..., :1], height[np.isfinite(height)][0])
            slices.append(likelihoods[event](np.concatenate([grid, level], -1)[..., :dims]))
        return Viewport(corners, _overlay(slices))

    is_sure = np.isin(marks.statuses, ["ok", "ambiguous"])
    corners = extent(network.positions, marks)
    # The close-up is of an event with a likelihood map whose ellipse is of middling size among them.
    candidates = np.flatnonzero(is_sure & np.isin(events, list(likelihoods)) & (ellipses[:, 0] > 0))
    chosen = candidates[np.argsort(ellipses[candidates, 0])][len(candidates) // 2 :][:1]
    if not (len(chosen) and ellipses[chosen[0], 0] < CLOSE_UP_SHARE * np.ptp(corners[:, 0])):
        return position_map(network, marks, view(corners, likelihoods))
    row = chosen[0]
    reach = CLOSE_UP_REACH * ellipses[row, 0]
    is_resolved = reach > FINEST_SHARE * np.ptp(corners[:, 0])
    close_up = view(positions[row, :2] + [[-reach], [reach]], [events[row]] if is_resolved else [])
    return position_map(network, marks, view(corners, likelihoods), (close_up, f"Event {marks.labels[row]}"))


def _directions(
    rows: pl.DataFrame, marks: Marks, frame: Frame, sensors: np.ndarray, likelihoods: Iterable[Likelihood]
) -> Figure:
    directions, dims = rows.select("azimuth", "elevation").to_numpy(), sensors.shape[1]
    lowest = None if dims == 2 else float(np.floor(np.fmin.reduce(directions[:, 1], initial=0) / 30) * 30)
    points = toward(sensors, *sky(lowest))
    likelihood = _overlay([likelihood(points) for likelihood in likelihoods])
    colours = None if marks.groups is None else mark_colours(marks)
    return direction_plot(marks.labels.tolist(), directions, lowest, likelihood, frame.is_map, colours)


def _overlay(maps: list[np.ndarray]) -> np.ndarray | None:
    """The greatest of several log-likelihood maps, each scaled to run from 0 at its lower quartile to 1 at its peak."""
    scaled = []
    for values in maps:
        finite = values[np.isfinite(values)]
        if len(finite) and finite.max() > (floor := np.quantile(finite, 0.25)):
            scaled.append(np.nan_to_num((values - floor) / (finite.max() - floor)).clip(0, 1))
    return np.max(scaled, 0) if scaled else None


def network_of(frame: Frame, names: list[str], sensors: np.ndarray) -> Network:
    if not isinstance(frame, EarthFrame):
        return Network(names, sensors, ("easting", "northing") if frame.is_map else ("x", "y"))
    longitude, latitude, _ = frame.origin
    east, north = f"{abs(longitude):.5f}°{'EW'[int(longitude < 0)]}", f"{abs(latitude):.5f}°{'NS'[int(latitude < 0)]}"
    return Network(names, sensors, (f"east of {east}", f"north of {north}"))


def draw_tracks(path: Path, rows: pl.DataFrame, paths: TrackTable) -> None:
    """Positions or, if most rows have only a direction, angles."""
    frame, dims = paths.frame, paths.sensors.shape[1]
    if is_page(path):
        page = {name: getattr(paths, name) for name in ("sound", "time_unit", "measurements")}
        draw_results(path, rows, frame, paths.names, paths.sensors, **page)
        return
    rows = rows.drop_nulls(["track", "time"]).filter(pl.col("status") != "underdetermined")
    times, label = _seconds(rows["time"], paths.time_unit)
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
    save_figure(track_figure(courses, quantities, label, network), path)


def _seconds(times: pl.Series, unit: float) -> tuple[np.ndarray, str]:
    """The times as seconds, and what they mean. A number counts in ``unit``."""
    if times.dtype != pl.String:
        return unit * times.cast(pl.Float64).to_numpy(), "time (s)"
    ticks = clock_ticks(times)[0]
    return (to_seconds(ticks - ticks[:1]), f"seconds after {times[0]}") if len(times) else (np.zeros(0), "time")
