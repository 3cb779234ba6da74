"""The polar plot of directions, for an array too small to tell range."""

import numpy as np
from matplotlib.figure import Figure

from tdoanet.plots import new_figure
from tdoanet.plots.maps import LIKELIHOOD_COLOURS, LIKELIHOOD_LABEL, MANY_POINTS, MARKS, add_legend, label_points


def sky(lowest: float | None) -> tuple[np.ndarray, np.ndarray]:
    """A grid of azimuths and elevations in degrees, down to ``lowest``; for None, the horizon alone."""
    elevations = np.zeros(1) if lowest is None else np.arange(lowest, 91.0)
    azimuth, elevation = np.meshgrid(np.arange(361.0), elevations)
    return azimuth, elevation


def direction_plot(
    labels: list[str],
    directions: np.ndarray,
    lowest: float | None,
    likelihood: np.ndarray | None,
    is_map: bool,
    colours: tuple[np.ndarray, dict[str, str]] | None = None,
) -> Figure:
    """Events at ``directions`` ``(events, 2)``, azimuth and elevation, over a ``likelihood`` on ``sky(lowest)``.

    Straight up is the centre. In two dimensions the radius is the likelihood instead. ``colours`` are as from
    `mark_colours`.
    """
    figure = new_figure(6.4, 5.4)
    axes = figure.add_subplot(projection="polar")
    azimuth, elevation = sky(lowest)
    if lowest is None:
        radii = np.ones(len(directions))
        if likelihood is not None:
            axes.fill_between(
                np.radians(azimuth[0]), likelihood[0], color=LIKELIHOOD_COLOURS(0.6), label=LIKELIHOOD_LABEL
            )
        axes.set(ylim=(0, 1.1), yticks=[0.5, 1], yticklabels=[])
    else:
        radii = 90 - directions[:, 1]
        if likelihood is not None:
            mesh = axes.pcolormesh(
                np.radians(azimuth),
                90 - elevation,
                likelihood,
                cmap=LIKELIHOOD_COLOURS,
                vmin=0,
                vmax=1,
                shading="gouraud",
            )
            mesh.set_rasterized(True)
            figure.colorbar(mesh, label=LIKELIHOOD_LABEL, shrink=0.7, aspect=30, pad=0.06)
        rings = np.arange(60, lowest, -30)
        axes.set(
            ylim=(0, 90 - lowest), yticks=90 - rings, yticklabels=[f"{ring:g}°".replace("-", "−") for ring in rings]
        )
    points = np.column_stack([np.radians(directions[:, 0]), radii])
    is_many, colour = len(points) > MANY_POINTS, MARKS["ok"][1]
    axes.scatter(
        points[:, 0],
        radii,
        6 if is_many else 36,
        colours[0] if colours else colour,
        edgecolors="white",
        linewidths=0 if is_many else 0.6,
        label=None if colours else "direction",
        zorder=3,
        clip_on=False,
        rasterized=is_many,
    )
    label_points(axes, labels, points, colour)
    angles = np.arange(0, 360, 45)
    axes.set_xticks(np.radians(angles), [f"{(90 - angle) % 360 if is_map else angle}°" for angle in angles])
    meaning = "Bearing from north" if is_map else "Azimuth from +x"
    axes.set_title(meaning + ("" if lowest is None else ", and elevation"), fontsize="medium")
    add_legend(figure, axes, colours[1] if colours else {})
    return figure
