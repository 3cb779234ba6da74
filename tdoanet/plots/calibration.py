"""What a calibration found: each clock against time, each sensor's move, and the residuals before and after."""

from collections.abc import Sequence
from typing import Any

import numpy as np
from matplotlib.axes import Axes
from matplotlib.figure import Figure

from tdoanet.calibration import Calibration
from tdoanet.plots import COLOURS, literal, new_figure

MOST_NAMED = 24  # sensors: more names would hide the lines and points
STYLES = ("-", "--", ":")  # one for each round of the colours
MOVE_SHARE = 0.05  # of the map: moves are enlarged until the longest is about this long


def calibration_figure(found: Calibration, names: Sequence[str], is_map: bool = False) -> Figure:
    """``is_map`` says that x and y are east and north."""
    figure, labels = new_figure(12, 8), [literal(name) for name in names]
    axes = figure.subplot_mosaic([["clocks", "moves"], ["wander", "residuals"]])
    _clocks(axes["clocks"], axes["wander"], found, labels)
    _moves(axes["moves"], found, labels, is_map)
    _residuals(axes["residuals"], found)
    if len(names) <= MOST_NAMED:
        figure.legend(*axes["clocks"].get_legend_handles_labels(), loc="outside left center", frameon=False)
    return figure


def _clocks(whole: Axes, rest: Axes, found: Calibration, names: list[str]) -> None:
    """Offsets of minutes hide a drift, and a drift hides the wander, so each is drawn without the one before."""
    start, end = float(found.time.min()), float(found.time.max())
    unit, word = (3600, "hours") if end - start > 7200 else (60, "minutes") if end - start > 300 else (1, "seconds")
    for sensor in np.flatnonzero(found.clocks.tied):
        knots = found.clocks.knots[sensor]
        time, offset, std = knots if len(knots.time) > 1 else (np.array([start, end]), *np.repeat(knots[1:], 2, 1))
        style: dict[str, Any] = {
            "color": COLOURS[sensor % len(COLOURS)],
            "linestyle": STYLES[sensor // len(COLOURS) % len(STYLES)],
        }
        elapsed, gained = (time - start) / unit, 1e3 * (offset - offset[0])
        whole.plot(elapsed, gained, label=f"{names[sensor]}: {offset[0]:+.4g} s", **style)
        left = gained - 1e3 * knots.drift()[0] * (time - time[0])
        rest.plot(elapsed, left, **style)
        rest.fill_between(elapsed, left - 1e3 * std, left + 1e3 * std, color=style["color"], alpha=0.08, linewidth=0)
    whole.set(title="Each clock, from its first offset", ylabel="gained (ms)")
    rest.set(title="Without the steady drift, ± one std", ylabel="wander and jumps (ms)")
    for axes in (whole, rest):
        axes.set_xlabel(f"{word} since the first event")


def _moves(axes: Axes, found: Calibration, names: list[str], is_map: bool) -> None:
    places, tied = found.deployment.sensors.numpy()[:, :2], found.clocks.tied
    axes.scatter(*places[tied].T, marker="^", color=COLOURS[0], zorder=3, label="calibrated")
    if not tied.all():
        axes.scatter(*places[~tied].T, marker="x", color=COLOURS[1], zorder=3, label="not tied")
    size, title = float(np.ptp(places, axis=0).max()), "Positions, found from the events"
    sources = found.sources.numpy()[:, :2]
    near = (np.abs(sources - places.mean(0)) < size).all(1)
    axes.scatter(sources[near, 0], sources[near, 1], s=4, color="0.7", linewidths=0, label="sources")
    if found.survey is not None:
        moves = places - found.survey.numpy()[:, :2]
        longest = float(np.linalg.norm(moves, axis=1).max())
        factor = max(float(f"{MOVE_SHARE * size / longest:.0e}"), 1) if longest else 1
        axes.quiver(*places.T, *(factor * moves).T, pivot="tip", angles="xy", scale_units="xy", scale=1, width=0.004)
        title = f"Moves from the survey: up to {longest:.2g} m" + f", drawn × {factor:g}" * (factor > 1)
    for name, place in zip(names if len(names) <= MOST_NAMED else [], places, strict=False):
        axes.annotate(name, place, xytext=(5, 4), textcoords="offset points", fontsize="x-small")
    axes.set(title=title, xlabel="east (m)" if is_map else "x (m)", ylabel="north (m)" if is_map else "y (m)")
    axes.set_aspect("equal", adjustable="datalim")
    axes.legend(fontsize="small")


def _residuals(axes: Axes, found: Calibration) -> None:
    for label, residuals, colour in (("before", found.before, COLOURS[1]), ("after", found.after, COLOURS[0])):
        sizes = residuals[residuals.isfinite()].abs().clamp(min=found.noise / 100).numpy()
        if len(sizes):
            axes.ecdf(sizes, color=colour, label=f"{label}: median {np.median(sizes):.2g} s")
    axes.set(title="Residuals", xscale="log", xlabel="size (s)", ylabel="share of the arrivals that are smaller")
    axes.legend(fontsize="small")
