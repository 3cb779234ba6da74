"""Maps of sensors, positions, their ellipses and the accuracy that an array can reach."""

from collections import Counter
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np
from matplotlib.axes import Axes
from matplotlib.collections import EllipseCollection
from matplotlib.colors import LinearSegmentedColormap, LogNorm
from matplotlib.figure import Figure
from matplotlib.lines import Line2D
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
    "direction_only": (">", COLOURS[2]),
    "inconsistent": ("X", COLOURS[3]),
    "coasting": ("s", COLOURS[5]),
    "not_converged": ("P", "#332288"),
    "underdetermined": ("*", "#808080"),
}
# For labels: Okabe and Ito's colours but black, which is the sensors', and yellow; then Paul Tol's muted ones.
GROUP_COLOURS = (*COLOURS[:6], "#332288", "#882255", "#999933", "#44AA99", "#AA4499", "#117733")
NO_GROUP, OTHER_COLOUR = "(none)", "#808080"
LONGEST_NAME = 32  # letters of a label in a legend or a title
# A map takes in positions this many times farther out than the array is wide, or than its typical position lies.
STRAY_FACTOR = 3


@dataclass(frozen=True)
class Network:
    names: list[str]
    positions: np.ndarray  # (sensors, 2 or 3) metres
    axes: tuple[str, str]  # what x and y mean
    paths: tuple[np.ndarray, ...] = ()  # (rows, 2 or 3) metres, of each sensor that moves


class Marks(NamedTuple):
    """Events on a map. Each field has a row an event, with NaN where it has no value."""

    labels: np.ndarray
    statuses: np.ndarray
    positions: np.ndarray  # (events, 2 or 3)
    ellipses: np.ndarray  # (events, 3): semi-axes, and the major one's degrees anticlockwise from +x
    alternatives: np.ndarray  # (events, 2 or 3)
    azimuths: np.ndarray  # degrees
    groups: np.ndarray | None = None  # the species, tag or track to colour by

    def take(self, rows: np.ndarray) -> "Marks":
        fields: list[Any] = [None if field is None else field[rows] for field in self]
        return Marks(*fields)


class Viewport(NamedTuple):
    corners: np.ndarray  # (2, 2): the lowest x and y, then the highest
    likelihood: np.ndarray | None  # (rows, columns) from 0 to 1, on a grid from corner to corner


def extent(sensors: np.ndarray, marks: Marks) -> np.ndarray:
    """The corners of a square round the sensors and the positions, less strays and those that could be anywhere.

    Ambiguous positions and their alternatives count only near the sensors, unless there is no better position.
    """
    sensors = sensors[np.isfinite(sensors[:, 0]), :2]
    points, width = np.concatenate([marks.positions, marks.alternatives])[:, :2], np.ptp(sensors, axis=0).max()
    statuses, majors = np.tile(marks.statuses, 2), np.tile(marks.ellipses[:, 0], 2)
    distances = np.abs(points - sensors.mean(0)).max(-1)
    is_useful = np.isfinite(distances) & ~(majors > np.fmax(width, distances) / 2)
    is_ok, is_ambiguous = is_useful & (statuses == "ok"), is_useful & (statuses == "ambiguous")
    is_sure = is_ok if is_ok.any() else is_ambiguous
    reach = STRAY_FACTOR * max(width, np.median(distances[is_sure]) if is_sure.any() else 0)
    shown = np.concatenate([sensors, points[(is_sure & (distances <= reach)) | (is_ambiguous & (distances <= width))]])
    half = 0.6 * np.ptp(shown, axis=0).max() or 1.0
    return (shown.min(0) + shown.max(0)) / 2 + np.array([[-half], [half]])


def group_colours(groups: np.ndarray) -> dict[str, str]:
    """Each group's colour, the commonest first. Colours repeat after the twelfth."""
    names = [name for name, _ in Counter(groups.tolist()).most_common() if name != NO_GROUP]
    colours = {name: GROUP_COLOURS[rank % len(GROUP_COLOURS)] for rank, name in enumerate(names)}
    return colours | ({NO_GROUP: OTHER_COLOUR} if NO_GROUP in groups else {})


def mark_colours(marks: Marks) -> tuple[np.ndarray, dict[str, str]]:
    """Each mark's colour, by its group or else its status, and the groups' for a legend. Rare groups share grey."""
    if marks.groups is None:
        return np.array([MARKS[status][1] for status in marks.statuses], str), {}
    everyone = group_colours(marks.groups)
    keys = dict(list(everyone.items())[: len(GROUP_COLOURS)])
    others = {f"{len(everyone) - len(keys)} more": OTHER_COLOUR} if len(everyone) > len(keys) else {}
    return np.array([keys.get(group, OTHER_COLOUR) for group in marks.groups], str), keys | others


def add_legend(figure: Figure, axes: Axes, groups: dict[str, str]) -> None:
    """Below the figure: what ``axes`` has labelled, then the groups' colours."""
    handles, names = axes.get_legend_handles_labels()
    handles += [Line2D([], [], color=colour, marker="s", linestyle="") for colour in groups.values()]
    names += [literal(short(name)) for name in groups]
    if handles:
        figure.legend(handles, names, loc="outside lower center", ncols=4, frameon=False, fontsize="small")


def position_map(
    network: Network, marks: Marks, overview: Viewport, close_up: tuple[Viewport, str] | None = None
) -> Figure:
    """The sensors and events from above and, beside them, a close-up with its title."""
    colours, groups = mark_colours(marks)
    figure = new_figure(10.4 if close_up else 6.6, 5.2 + 0.05 * len(groups))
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
        draw_network(axes, network, view.corners)
        _draw_marks(axes, network, marks, colours, view.corners)
    if overview.likelihood is not None:
        figure.colorbar(image, ax=panels, label=LIKELIHOOD_LABEL, shrink=0.8, aspect=30, pad=0.02)
    if close_up:
        (low, high), title = close_up[0].corners, close_up[1]
        panels[1].set_title(literal(short(title)), fontsize="medium")
        side = max((high - low).max(), np.ptp(overview.corners, axis=0).max() / 30)
        panels[0].indicate_inset((*((low + high - side) / 2), side, side), edgecolor="black", linewidth=0.8, alpha=1)
    low, high = overview.corners
    outside = ((marks.positions[:, :2] < low) | (marks.positions[:, :2] > high)).any(-1).sum()
    panels[0].set_title("All events" + f"; {outside:,} beyond the edge" * bool(outside), fontsize="medium")
    add_legend(figure, panels[0], groups)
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
    draw_network(axes, network, points[[0, -1], [0, -1], :2])
    return figure


def label_points(axes: Axes, labels: list[str], points: np.ndarray, colour: str) -> None:
    """Write each label at a corner of its point where it covers no earlier one, if any. Set the limits first."""
    places = (axes.transData - axes.transAxes).transform(points)
    boxes = np.zeros((0, 2, 2))  # the middle and the size of each label, as shares of the axes
    for label, point, place in zip(labels if len(labels) <= MOST_LABELS else [], points, places, strict=False):
        size = LETTER_SIZE * np.array([len(label), 2])
        for corner in np.array([[1, 1], [-1, 1], [1, -1], [-1, -1]]):
            middle = place + corner * (size + LETTER_SIZE) / 2
            is_clear = (2 * np.abs(boxes[:, 0] - middle) > boxes[:, 1] + size).any(-1).all()
            if is_clear and (corner[0] < 0 or middle[0] + size[0] / 2 < 1):
                boxes = np.append(boxes, [[middle, size]], 0)
                text = axes.annotate(literal(label), point, 5 * corner, textcoords="offset points")
                text.set(ha="left" if corner[0] > 0 else "right", va="bottom" if corner[1] > 0 else "top")
                halo = withStroke(linewidth=2, foreground="white")
                text.set(color=colour, size="small", path_effects=[halo], in_layout=False, zorder=2.5)
                break


def add_ellipses(axes: Axes, centres: np.ndarray, ellipses: np.ndarray, **properties: Any) -> None:
    """Draw ``ellipses``, given as in `Marks`, without widening the view for them."""
    major, minor, turn = ellipses.T
    shapes = EllipseCollection(2 * major, 2 * minor, turn, units="xy", offsets=centres, offset_transform=axes.transData)
    shapes.set(**properties)
    axes.add_collection(shapes, autolim=False)


def draw_network(axes: Axes, network: Network, corners: np.ndarray) -> None:
    positions = network.positions[:, :2]
    x, y = positions.T
    axes.scatter(
        x, y, 50, "black", marker="^", edgecolors="white", linewidths=0.6, label="sensor" * bool(len(x)), zorder=4
    )
    for number, path in enumerate(network.paths):
        axes.plot(*path[:, :2].T, color="0.5", linewidth=1, label="sensors' path" * (number == 0), zorder=3)
    axes.set(xlim=corners[:, 0], ylim=corners[:, 1], aspect="equal")
    label_points(axes, network.names, positions, "black")
    unit, scale = ("km", 1000) if np.ptp(corners, axis=0).max() > 10_000 else ("m", 1)
    for axis, meaning in zip((axes.xaxis, axes.yaxis), network.axes, strict=True):
        axis.set_label_text(f"{meaning} ({unit})")
        axis.set_major_locator(MaxNLocator(4 if np.abs(corners).max() > 1e5 * scale else 6, steps=[1, 2, 5, 10]))
        axis.set_major_formatter(
            FuncFormatter(lambda value, _: f"{round(value / scale, 9) + 0:.11g}".replace("-", "−"))
        )


def _draw_marks(axes: Axes, network: Network, marks: Marks, colours: np.ndarray, corners: np.ndarray) -> None:
    is_many = len(marks.labels) > MANY_POINTS
    style: dict[str, Any] = {"s": 6 if is_many else 30, "rasterized": is_many, "zorder": 3}
    positions, is_placed = marks.positions[:, :2], np.isfinite(marks.positions[:, 0])

    def key(name: str, status: str, **properties: Any) -> None:
        axes.plot([], [], color=MARKS[status][1] if marks.groups is None else "#555555", label=name, **properties)

    for status, (marker, _) in MARKS.items():
        if (chosen := is_placed & (marks.statuses == status)).any():
            rim = 0 if is_many else 0.6
            axes.scatter(
                positions[chosen, 0],
                positions[chosen, 1],
                c=colours[chosen],
                marker=marker,
                ec="white",
                lw=rim,
                **style,
            )
            key("position" if status == "ok" else status.replace("_", " "), status, marker=marker, linestyle="")
    if (chosen := np.isfinite(marks.alternatives[:, 0])).any():
        (x, y), marker = marks.alternatives[chosen, :2].T, MARKS["ambiguous"][0]
        axes.scatter(x, y, c="none", marker=marker, ec=colours[chosen], lw=0.8, **style)
        key("alternative", "ambiguous", marker=marker, linestyle="", fillstyle="none")

    # An ellipse that is wider than the map would only be a line across it.
    outlined = np.flatnonzero(is_placed & (2 * marks.ellipses[:, 0] < np.ptp(corners, axis=0).max()))
    if len(outlined):
        outlined = outlined[:: -(-len(outlined) // MOST_ELLIPSES)]
        properties = {"facecolor": "none", "edgecolor": colours[outlined], "linewidth": 0.4 if is_many else 1.0}
        add_ellipses(axes, positions[outlined], marks.ellipses[outlined], zorder=2, **properties)
        key("95% ellipse", "ok", linewidth=1.0)

    azimuths = np.radians(np.unique(marks.azimuths[marks.statuses == "direction_only"].round()))
    if len(azimuths):
        centre, reach = network.positions[:, :2].mean(0), 2 * np.ptp(corners, axis=0).max()
        rays = centre + reach * np.stack([np.cos(azimuths), np.sin(azimuths)], -1)[:, None] * [[0], [1], [np.nan]]
        axes.plot(*rays.reshape(-1, 2).T, "--", color=MARKS["direction_only"][1], linewidth=0.8, label="direction only")

    if marks.groups is None:
        label_points(axes, marks.labels[is_placed].tolist(), positions[is_placed], "#555555")


def short(text: str) -> str:
    text = " ".join(text.split())
    return text if len(text) <= LONGEST_NAME else f"{text[: LONGEST_NAME - 1]}…"
