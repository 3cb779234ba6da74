"""Tracks: the paths from above, and each coordinate against time with its 95% band."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
from matplotlib.axes import Axes
from matplotlib.figure import Figure

from tdoanet.plots import literal, new_figure
from tdoanet.plots.maps import GROUP_COLOURS, MOST_LABELS, Network, add_ellipses, add_legend

BAND = 1.96  # standard deviations
MOST_POINTS = 4000  # of one track; a longer one is thinned
ELLIPSES = 40  # along each path
MOST_TRACKS = 200
GAP = 30  # usual intervals between rows, across which no line is drawn


class Course(NamedTuple):
    """One track. Every array has a row for each of its rows, with NaN where it has no value."""

    name: str
    times: np.ndarray
    values: np.ndarray  # (rows, 2 or 3): the position in metres, or (rows, 1 or 2) azimuth and elevation in degrees
    std: np.ndarray
    ellipses: np.ndarray  # (rows, 3): semi-axes, and the major one's degrees anticlockwise from +x
    measured: np.ndarray  # false in a pause


def track_figure(
    courses: Sequence[Course], quantities: Sequence[str], time_label: str, network: Network | None
) -> Figure:
    """``quantities`` name the columns of the values. Without a ``network`` they are angles, and there is no map."""
    figure = new_figure(12 if network else 8, 5.6)
    grid = figure.add_gridspec(len(quantities), 2 if network else 1)
    panels = [figure.add_subplot(grid[0, -1])]
    panels += [figure.add_subplot(grid[row, -1], sharex=panels[0]) for row in range(1, len(quantities))]
    above = figure.add_subplot(grid[:, 0], aspect="equal", adjustable="datalim") if network else None
    courses = sorted(courses, key=lambda course: -len(course.times))[:MOST_TRACKS]
    colours = {course.name: GROUP_COLOURS[rank % len(GROUP_COLOURS)] for rank, course in enumerate(courses)}
    for course in courses:
        colour, course = colours[course.name], _drawable(course, wraps=network is None)
        for panel, values, std in zip(panels, course.values.T, course.std.T, strict=True):
            _line(panel, course.times, values, course.measured, colour)
            panel.fill_between(
                course.times, values - BAND * std, values + BAND * std, color=colour, alpha=0.25, linewidth=0
            )
        if above:
            _path(above, course, colour)
    for index, (panel, quantity) in enumerate(zip(panels, quantities, strict=True)):
        _fit(panel, [course.values[:, index] for course in courses], [course.std[:, index] for course in courses])
        panel.set_ylabel(quantity)
        panel.grid(alpha=0.3)
        panel.tick_params(labelbottom=panel is panels[-1])
        panel.ticklabel_format(axis="y", useOffset=False, style="plain")
    panels[0].set_title("95% bands; dotted where nothing was measured", fontsize="medium")
    panels[-1].set_xlabel(time_label)
    if above and network:
        _sensors(above, network)
    add_legend(
        figure,
        above or panels[0],
        {f"track {name}": colour for name, colour in sorted(list(colours.items())[: len(GROUP_COLOURS)])},
    )
    return figure


def _drawable(course: Course, wraps: bool) -> Course:
    """Thinned, and with a row of NaN wherever its line must break."""
    times, *others = (field[:: -(-len(course.times) // MOST_POINTS)] for field in course[1:])
    steps = np.diff(times)
    breaks = steps > GAP * np.median(steps) if len(steps) else np.zeros(0, bool)
    if wraps:
        breaks |= np.abs(np.diff(others[0][:, 0])) > 180
    return Course(
        course.name,
        *(np.insert(field.astype(float), np.flatnonzero(breaks) + 1, np.nan, 0) for field in (times, *others)),
    )


def _line(axes: Axes, x: np.ndarray, y: np.ndarray, measured: np.ndarray, colour: str) -> None:
    axes.plot(x, y, ":", color=colour, linewidth=1)
    axes.plot(x, np.where(measured > 0, y, np.nan), color=colour, linewidth=1.2, marker=".", markersize=2)


def _path(axes: Axes, course: Course, colour: str) -> None:
    placed = np.flatnonzero(np.isfinite(course.values[:, 0]))
    if not len(placed):
        return
    _line(axes, course.values[:, 0], course.values[:, 1], course.measured, colour)
    axes.plot(
        *course.values[placed[0], :2],
        "o",
        color=colour,
        markerfacecolor="white",
        label=None if axes.collections else "start",
    )
    some = placed[:: -(-len(placed) // ELLIPSES)]
    add_ellipses(axes, course.values[some, :2], course.ellipses[some], facecolor=colour, alpha=0.2)


def _fit(axes: Axes, values: list[np.ndarray], stds: list[np.ndarray]) -> None:
    """Limits that hold every value and most of the bands, since one long pause can widen those without end."""
    value, std = (np.concatenate([np.zeros(0), *parts]) for parts in (values, stds))
    if (known := np.isfinite(value + std)).any():
        margin = 0.05 * np.ptp(value[known]) + 2 * BAND * np.median(std[known]) + 1e-9
        axes.set_ylim(value[known].min() - margin, value[known].max() + margin)


def _sensors(axes: Axes, network: Network) -> None:
    axes.plot(*network.positions[:, :2].T, "^", color="black", label="sensor")
    for name, place in zip(network.names, network.positions, strict=True) if len(network.names) <= MOST_LABELS else ():
        axes.annotate(literal(name), place[:2], xytext=(4, 4), textcoords="offset points", fontsize="x-small")
    axes.set(xlabel=f"{network.axes[0]} (m)", ylabel=f"{network.axes[1]} (m)")
    axes.set_title("From above, with 95% ellipses", fontsize="medium")
    axes.ticklabel_format(useOffset=False, style="plain")
