"""Maps of sensors, positions, their ellipses and the accuracy that an array can reach."""

from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np
from matplotlib.axes import Axes
from matplotlib.collections import EllipseCollection, PathCollection
from matplotlib.colors import LinearSegmentedColormap, LogNorm
from matplotlib.figure import Figure
from matplotlib.patheffects import withStroke
from matplotlib.ticker import FuncFormatter, LogLocator, MaxNLocator

from tdoanet.plots import COLOURS, literal, new_figure

MOST_LABELS = 30
LETTER_SIZE = 0.02  # about, as a share of the axes
MOST_ELLIPSES = 300
MANY_POINTS = 200  # beyond this, marks are small and, in vector formats, drawn as an image
LIKELIHOOD_COLOURS = LinearSegmentedColormap.from_list("likelihood", ["white", "#DCEBF5", "#7DB4D8", "#08386B"])
LIKELIHOOD_LABEL = "log-likelihood, as a share of the event's peak"
# A status's marker and colour.
MARKS = {
    "ok": ("o", COLOURS[1]),
    "ambiguous": ("D", COLOURS[4]),
    "direction_only": ("o", COLOURS[2]),
    "inconsistent": ("X", COLOURS[3]),
    "not_converged": ("P", "grey"),
}


@dataclass(frozen=True)
class Network:
    names: list[str]
    positions: np.ndarray  # (sensors, 2 or 3) metres
    axes: tuple[str, str]  # what x and y mean


class Marks(NamedTuple):
    """Events on a map. Each field has a row an event, with NaN where it has no value."""

    labels: np.ndarray
    statuses: np.ndarray
    positions: np.ndarray  # (events, 2)
    ellipses: np.ndarray  # (events, 3): semi-axes, and the major one's degrees anticlockwise from +x
    alternatives: np.ndarray  # (events, 2)
    azimuths: np.ndarray  # degrees


class View(NamedTuple):
    corners: np.ndarray  # (2, 2): the lowest x and y, then the highest
    likelihood: np.ndarray | None  # (rows, columns) from 0 to 1, on a grid from corner to corner


def position_map(network: Network, marks: Marks, overview: View, close_up: tuple[View, str] | None = None) -> Figure:
    """The sensors and events from above and, beside them, a close-up with its title."""
    figure = new_figure(10.4 if close_up else 6.6, 5.2)
    panels = figure.subplots(1, 2 if close_up else 1, squeeze=False)[0]
    for axes, view in zip(panels, (overview, *(close_up or ())[:1]), strict=True):
        if view.likelihood is not None:
            half_step = np.ptp(view.corners, axis=0) / (np.array(view.likelihood.shape[::-1]) - 1) / 2
            extent = (view.corners + np.outer([-1, 1], half_step)).T.ravel()
            image = axes.imshow(
                view.likelihood,
                LIKELIHOOD_COLOURS,
                vmin=0,
                vmax=1,
                extent=extent,
                origin="lower",
                interpolation="bilinear",
            )
        _draw_network(axes, network, view.corners)
        _draw_marks(axes, network, marks, view.corners)
    if overview.likelihood is not None:
        figure.colorbar(image, ax=panels, label=LIKELIHOOD_LABEL, shrink=0.8, aspect=30, pad=0.02)
    if close_up:
        (low, high), title = close_up[0].corners, close_up[1]
        panels[1].set_title(literal(title), fontsize="medium")
        panels[0].set_title("All events", fontsize="medium")
        side = max((high - low).max(), np.ptp(overview.corners, axis=0).max() / 30)
        panels[0].indicate_inset((*((low + high - side) / 2), side, side), edgecolor="black", linewidth=0.8, alpha=1)
    legend = figure.legend(*panels[0].get_legend_handles_labels(), loc="outside lower center", ncols=4, frameon=False)
    for handle in legend.legend_handles:
        if isinstance(handle, PathCollection):
            handle.set_sizes([40])
    return figure


def bound_map(network: Network, points: np.ndarray, error: np.ndarray) -> Figure:
    """Contours of ``error`` ``(rows, columns)``, in metres, over the grid ``points`` ``(rows, columns, dims)``."""
    figure = new_figure(6.8, 5.2)
    axes = figure.subplots()
    finite = error[np.isfinite(error) & (error > 0)]
    if len(finite):
        least, most = finite.min(), np.clip(np.quantile(finite, 0.95), 2 * finite.min(), 1e3 * finite.min())
        steps = (1, 2, 5) if most > 30 * least else (1, 1.5, 2, 3, 5, 7)
        levels = LogLocator(subs=steps, numticks=99).tick_values(least / 10, most * 10)
        levels = levels[np.searchsorted(levels, least, "right") - 1 : np.searchsorted(levels, most) + 1]
        shown = np.nan_to_num(error, nan=np.inf).clip(levels[0], 10 * levels[-1])
        grid = points[..., 0], points[..., 1], shown
        filled = axes.contourf(*grid, levels, norm=LogNorm(), cmap="YlGnBu", extend="max")
        axes.contour(*grid, levels, colors="white", linewidths=0.5)
        figure.colorbar(filled, label="least possible horizontal error, RMS (m)", ticks=levels, format="%g")
    axes.set_title("Cramér-Rao bound" if len(finite) else "This array cannot fix a position", fontsize="medium")
    _draw_network(axes, network, points[[0, -1], [0, -1], :2])
    return figure


def label_points(axes: Axes, labels: list[str], points: np.ndarray, colour: str) -> None:
    """Write each label beside its point, but for those that would cover an earlier one. Set the limits first."""
    places = (axes.transData - axes.transAxes).transform(points)
    written: list[int] = []
    for index in range(len(labels) if len(labels) <= MOST_LABELS else 0):
        room = LETTER_SIZE * np.array([[max(len(labels[index]), len(labels[other])), 2] for other in written])
        if not written or (np.abs(places[written] - places[index]) > room).any(-1).all():
            written.append(index)
            fits = places[index, 0] + LETTER_SIZE * (len(labels[index]) + 1) < 1
            offset, side = ((6, 6), "left") if fits else ((-6, 6), "right")
            text = axes.annotate(literal(labels[index]), points[index], offset, textcoords="offset points", ha=side)
            halo = withStroke(linewidth=2, foreground="white")
            text.set(color=colour, size="small", path_effects=[halo], in_layout=False, zorder=6)


def _draw_network(axes: Axes, network: Network, corners: np.ndarray) -> None:
    positions = network.positions[:, :2]
    x, y = positions.T
    axes.scatter(x, y, 50, "black", marker="^", edgecolors="white", linewidths=0.6, label="sensor", zorder=4)
    axes.set(xlim=corners[:, 0], ylim=corners[:, 1], aspect="equal")
    label_points(axes, network.names, positions, "black")
    unit, scale = ("km", 1000) if np.ptp(corners, axis=0).max() > 10_000 else ("m", 1)
    for axis, meaning in zip((axes.xaxis, axes.yaxis), network.axes, strict=True):
        axis.set_label_text(f"{meaning} ({unit})")
        axis.set_major_locator(MaxNLocator(4 if np.abs(corners).max() > 1e5 * scale else 6, steps=[1, 2, 5, 10]))
        axis.set_major_formatter(
            FuncFormatter(lambda value, _: f"{round(value / scale, 9) + 0:.11g}".replace("-", "−"))
        )


def _draw_marks(axes: Axes, network: Network, marks: Marks, corners: np.ndarray) -> None:
    is_many = len(marks.labels) > MANY_POINTS
    style: dict[str, Any] = {
        "s": 6 if is_many else 30,
        "linewidths": 0 if is_many else 0.6,
        "rasterized": is_many,
        "zorder": 3,
    }
    is_placed = np.isfinite(marks.positions[:, 0])
    for status, (marker, colour) in MARKS.items():
        chosen = is_placed & (marks.statuses == status)
        if chosen.any():
            name = "position" if status == "ok" else status.replace("_", " ")
            x, y = marks.positions[chosen].T
            axes.scatter(x, y, c=colour, marker=marker, edgecolors="white", label=name, **style)
    others = marks.alternatives[np.isfinite(marks.alternatives[:, 0])]
    if len(others):
        marker, colour = MARKS["ambiguous"]
        x, y = others.T
        style["linewidths"] = 0.8
        axes.scatter(x, y, c="none", marker=marker, edgecolors=colour, label="alternative", **style)

    outlined = np.flatnonzero(is_placed & np.isfinite(marks.ellipses[:, 0]))
    if len(outlined):
        outlined = outlined[:: -(-len(outlined) // MOST_ELLIPSES)]
        major, minor, turn = marks.ellipses[outlined].T
        outlines = EllipseCollection(
            2 * major, 2 * minor, turn, units="xy", offsets=marks.positions[outlined], offset_transform=axes.transData
        )
        outlines.set(facecolor="none", edgecolor=MARKS["ok"][1], linewidth=0.4 if is_many else 1.2, zorder=2)
        axes.add_collection(outlines, autolim=False)
        axes.plot([], [], color=MARKS["ok"][1], linewidth=1.2, label="95% ellipse")

    azimuths = np.radians(np.unique(marks.azimuths[marks.statuses == "direction_only"].round()))
    if len(azimuths):
        centre, reach = network.positions[:, :2].mean(0), 2 * np.ptp(corners, axis=0).max()
        rays = centre + reach * np.stack([np.cos(azimuths), np.sin(azimuths)], -1)[:, None] * [[0], [1], [np.nan]]
        axes.plot(*rays.reshape(-1, 2).T, "--", color=MARKS["direction_only"][1], linewidth=0.8, label="direction only")

    label_points(axes, marks.labels[is_placed].tolist(), marks.positions[is_placed], MARKS["ok"][1])
