"""``--plot``: decide what a run's results should show, and draw it."""

from collections.abc import Callable, Iterable, Mapping
from pathlib import Path

import numpy as np
import polars as pl
from matplotlib.figure import Figure

from tdoanet.atomic import replacing
from tdoanet.io.frames import EarthFrame, Frame
from tdoanet.plots import save_figure
from tdoanet.plots.directions import direction_plot, sky
from tdoanet.plots.maps import Marks, Network, View, bound_map, position_map

GRID_POINTS = 241  # along each side of a likelihood map
FAR = 1000  # array widths: where a point stands for a direction
CLOSE_UP_SHARE = 0.02  # an ellipse smaller than this share of the map cannot be seen on it
CLOSE_UP_REACH = 6  # semi-major axes on each side
FINEST_SHARE = 0.001  # the likelihood allows for bent paths, so it is flat over a smaller share of the map than this

# An event's log-likelihood at points (..., dims).
Likelihood = Callable[[np.ndarray], np.ndarray]


def draw_results(
    path: Path,
    rows: pl.DataFrame,
    frame: Frame,
    names: list[str],
    sensors: np.ndarray,
    likelihoods: Mapping[str, Likelihood] | None = None,
) -> None:
    """Draw ``rows`` as a map or, if most have only a direction, as a polar plot. ``likelihoods`` are by event."""
    rows, likelihoods = rows.filter(pl.col("status") != "underdetermined"), likelihoods or {}
    label = pl.col("event")
    if "source" in rows.columns and (rows["source"] > 1).any():
        label = (
            pl.format("source {}", "source") if rows["event"].n_unique() == 1 else pl.format("{}.{}", label, "source")
        )
    labels = rows.select(label).to_series().to_numpy()
    if 2 * (rows["status"] == "direction_only").sum() > len(rows):
        _save(_directions(rows, labels, frame, sensors, likelihoods.values()), path)
    else:
        _save(_positions(rows, labels, frame, _network(frame, names, sensors), likelihoods), path)


def draw_plan(
    path: Path, frame: Frame, names: list[str], sensors: np.ndarray, points: np.ndarray, error: np.ndarray
) -> None:
    _save(bound_map(_network(frame, names, sensors), points, error), path)


def _positions(
    rows: pl.DataFrame, labels: np.ndarray, frame: Frame, network: Network, likelihoods: Mapping[str, Likelihood]
) -> Figure:
    dims = network.positions.shape[1]
    positions, alternatives = (
        frame.to_local(rows.select(prefix + axis for axis in frame.axes[:dims]).to_numpy())
        for prefix in ("", "alternative_")
    )
    statuses, events = rows["status"].cast(pl.String).to_numpy(), rows["event"].to_numpy()
    ellipses = rows.select("ellipse_major", "ellipse_minor", "ellipse_azimuth").to_numpy()
    marks = Marks(labels, statuses, positions[:, :2], ellipses, alternatives[:, :2], rows["azimuth"].to_numpy())

    def view(corners: np.ndarray, shown: Iterable[str]) -> View:
        grid = np.stack(np.meshgrid(*np.linspace(corners[0], corners[1], GRID_POINTS).T), -1)
        slices = []
        for event in shown:
            # Each event's likelihood is cut at the height where it was found.
            height = np.append(positions[events == event, -1], network.positions[:, -1].mean())
            level = np.full_like(grid[..., :1], height[np.isfinite(height)][0])
            slices.append(likelihoods[event](np.concatenate([grid, level], -1)[..., :dims]))
        return View(corners, _overlay(slices))

    is_sure = (statuses == "ok") | (statuses == "ambiguous")
    corners = _extent(network.positions[:, :2], np.concatenate([positions[is_sure], alternatives])[:, :2])
    # The close-up is of an event with a likelihood map whose ellipse is of middling size among them.
    candidates = np.flatnonzero(is_sure & np.isin(events, list(likelihoods)) & (ellipses[:, 0] > 0))
    chosen = candidates[np.argsort(ellipses[candidates, 0])][len(candidates) // 2 :][:1]
    if not (len(chosen) and ellipses[chosen[0], 0] < CLOSE_UP_SHARE * np.ptp(corners[:, 0])):
        return position_map(network, marks, view(corners, likelihoods))
    row = chosen[0]
    reach = CLOSE_UP_REACH * ellipses[row, 0]
    is_resolved = reach > FINEST_SHARE * np.ptp(corners[:, 0])
    close_up = view(positions[row, :2] + [[-reach], [reach]], [events[row]] if is_resolved else [])
    return position_map(network, marks, view(corners, likelihoods), (close_up, f"Event {labels[row]}"))


def _directions(
    rows: pl.DataFrame, labels: np.ndarray, frame: Frame, sensors: np.ndarray, likelihoods: Iterable[Likelihood]
) -> Figure:
    directions, dims = rows.select("azimuth", "elevation").to_numpy(), sensors.shape[1]
    lowest = None if dims == 2 else float(np.floor(np.fmin.reduce(directions[:, 1], initial=0) / 30) * 30)
    azimuth, elevation = np.radians(sky(lowest))
    units = np.stack([np.cos(azimuth) * np.cos(elevation), np.sin(azimuth) * np.cos(elevation), np.sin(elevation)], -1)
    points = sensors.mean(0) + FAR * np.ptp(sensors, axis=0).max() * units[..., :dims]
    likelihood = _overlay([likelihood(points) for likelihood in likelihoods])
    return direction_plot(labels.tolist(), directions, lowest, likelihood, frame.is_map)


def _overlay(maps: list[np.ndarray]) -> np.ndarray | None:
    """The greatest of several log-likelihood maps, each scaled to run from 0 at its lower quartile to 1 at its peak."""
    scaled = []
    for values in maps:
        finite = values[np.isfinite(values)]
        if len(finite) and finite.max() > (floor := np.quantile(finite, 0.25)):
            scaled.append(np.nan_to_num((values - floor) / (finite.max() - floor)).clip(0, 1))
    return np.max(scaled, 0) if scaled else None


def _extent(sensors: np.ndarray, points: np.ndarray) -> np.ndarray:
    """The corners of a square round the sensors and the points, less any strays far beyond the rest."""
    points = points[np.isfinite(points).all(-1)]
    distances = np.abs(points - sensors.mean(0)).max(-1)
    if len(points):
        points = points[distances <= 3 * max(np.ptp(sensors, axis=0).max(), np.median(distances))]
    shown = np.concatenate([sensors, points])
    reach = 0.6 * np.ptp(shown, axis=0).max() or 1.0
    return (shown.min(0) + shown.max(0)) / 2 + np.array([[-reach], [reach]])


def _network(frame: Frame, names: list[str], sensors: np.ndarray) -> Network:
    if not isinstance(frame, EarthFrame):
        return Network(names, sensors, ("easting", "northing") if frame.is_map else ("x", "y"))
    longitude, latitude, _ = frame.origin
    east, north = f"{abs(longitude):.5f}°{'EW'[int(longitude < 0)]}", f"{abs(latitude):.5f}°{'NS'[int(latitude < 0)]}"
    return Network(names, sensors, (f"east of {east}", f"north of {north}"))


def _save(figure: Figure, path: Path) -> None:
    with replacing(path) as partial:
        save_figure(figure, partial, dpi=200)
