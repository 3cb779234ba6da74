"""The figure of spots: where each is, and when it sounded."""

from dataclasses import replace
from typing import NamedTuple

import numpy as np
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.ticker import MaxNLocator

from tdoanet.plots import COLOURS, literal, new_figure
from tdoanet.plots.maps import (
    MANY_POINTS,
    MOST_LABELS,
    NO_GROUP,
    Marks,
    Network,
    add_ellipses,
    add_legend,
    draw_network,
    extent,
    label_points,
    mark_colours,
    short,
)

MOST_CALLS = 20_000  # that are drawn, evenly spread
AREAS = (25, 160)  # points², of the marks of the rarest and the busiest spot


class Members(NamedTuple):
    """The rows that are at a spot."""

    spot: np.ndarray  # counted from 0
    positions: np.ndarray  # (rows, 2 or 3)
    spans: np.ndarray  # (rows, 2), on the timeline
    time_label: str


def spot_figure(
    network: Network, spots: Marks, calls: np.ndarray, azimuth_std: np.ndarray, members: Members, is_map: bool
) -> Figure:
    """A map or, if most spots are only directions, a compass. Beside it is a line of times for each spot."""
    colours, groups = mark_colours(spots)
    if spots.groups is None:
        colours = np.resize(COLOURS[:6], len(calls))
    shown, is_bare = slice(None, None, len(members.spot) // MOST_CALLS + 1), spots.statuses == "direction_only"
    members = Members(members.spot[shown], members.positions[shown], members.spans[shown], members.time_label)
    has_times = np.isfinite(members.spans).any()
    figure = new_figure(11 if has_times else 6.4, 5.6 + 0.05 * len(groups))
    is_compass = 2 * is_bare.sum() > len(calls)
    axes = figure.add_subplot(1, 1 + has_times, 1, projection="polar" if is_compass else None)
    if is_compass:
        _compass(axes, spots, calls, azimuth_std, colours, is_map)
    else:
        _map(axes, network, spots, calls, members, colours)
    title = f"{len(calls):,} spot{'s' * (len(calls) != 1)}, from {calls.sum():,} rows"
    axes.set_title(title + f"; {is_bare.sum():,} only a direction" * bool(is_bare.any() > is_compass), size="medium")
    if has_times:
        _timeline(figure.add_subplot(1, 2, 2), spots, members, colours)
    add_legend(figure, axes, groups)
    return figure


def _map(axes: Axes, network: Network, spots: Marks, calls: np.ndarray, members: Members, colours: np.ndarray) -> None:
    is_placed = np.isfinite(spots.positions[:, 0])
    points, is_many = spots.positions[is_placed, :2], is_placed.sum() > MANY_POINTS
    reach = np.nan_to_num(spots.ellipses[is_placed, :1])
    anchors = np.concatenate([network.positions[:, :2], points - reach, points + reach])
    draw_network(axes, replace(network, names=[]), extent(anchors if len(anchors) else np.zeros((1, 2)), spots))
    names = [*spots.labels[is_placed], *network.names * (len(points) + len(network.names) <= MOST_LABELS)]
    label_points(axes, names[:MOST_LABELS], np.concatenate([points, network.positions[:, :2]]), "black")
    if not len(points):
        return
    x, y = members.positions[:, :2].T
    axes.scatter(x, y, 3, "#555555", linewidths=0, alpha=0.6, rasterized=True, zorder=3.5, label="call")
    areas = np.interp(calls[is_placed], [0, calls.max()], AREAS) / (1 + 15 * is_many)
    axes.scatter(points[:, 0], points[:, 1], areas, colours[is_placed], alpha=0.75, lw=0, rasterized=is_many, zorder=3)
    axes.plot([], [], "o", color="#555555", label=f"spot, larger for more calls (up to {calls.max():,})")
    outline = {"facecolor": "none", "edgecolor": colours[is_placed], "linewidth": 0.8, "rasterized": is_many}
    add_ellipses(axes, points, spots.ellipses[is_placed], zorder=2, **outline)
    axes.plot([], [], color="#555555", linewidth=0.8, label="95% ellipse")


def _compass(axes: Axes, spots: Marks, calls: np.ndarray, std: np.ndarray, colours: np.ndarray, is_map: bool) -> None:
    angles, widths = np.radians(spots.azimuths), np.radians(np.nan_to_num(2 * 1.96 * std).clip(max=360))
    axes.bar(angles, calls, widths, color=colours, alpha=0.35)
    axes.vlines(angles, 0, calls, colours.tolist())
    axes.plot([], [], color="#555555", label="direction, with its 95% interval; the radius counts its rows")
    turns = np.arange(0, 360, 45)
    axes.set_xticks(np.radians(turns), [f"{(90 - turn) % 360 if is_map else turn}°" for turn in turns])
    axes.set(ylim=(0, 1.15 * calls.max()), xlabel="bearing from north" if is_map else "azimuth from +x")
    axes.yaxis.set_major_locator(MaxNLocator(3, integer=True))
    axes.tick_params("y", colors="#777777", labelsize="small")
    for name, angle, count in zip(spots.labels[:MOST_LABELS], angles, calls, strict=False):
        axes.annotate(name, (angle, count + 0.07 * calls.max()), ha="center", va="center")


def _timeline(axes: Axes, spots: Marks, members: Members, colours: np.ndarray) -> None:
    count, is_shown = min(len(colours), MOST_LABELS), members.spot < MOST_LABELS
    spot, (starts, ends) = members.spot[is_shown], members.spans[is_shown].T
    thickness, is_many = min(12, 170 / count), len(spot) > 10 * MANY_POINTS
    axes.hlines(spot, starts, ends, colours[spot].tolist(), linewidth=thickness, rasterized=is_many)
    axes.scatter(starts, spot, thickness**2, colours[spot], marker="|", linewidths=0.8, rasterized=is_many)
    labels = [""] * count if spots.groups is None else np.where(spots.groups == NO_GROUP, "", spots.groups)[:count]
    names = [literal(short(f"{name}  {label}")) for name, label in zip(spots.labels, labels, strict=False)]
    axes.set_yticks(range(count), names, size="small")
    axes.set(ylim=(count - 0.3, -0.7), xlabel=members.time_label, ylabel="spot")
    axes.set_title("When each sounded" + f", for the busiest {count}" * (count < len(colours)), size="medium")
    axes.grid(axis="y", color="#E6E6E6")
    axes.set_axisbelow(True)
