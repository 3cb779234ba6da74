"""Figures of the study of optimizers."""

from collections.abc import Mapping, Sequence
from pathlib import Path

import torch
from torch import Tensor

from tdoanet.geometry import range_differences
from tdoanet.plots import COLOURS, new_figure, save_figure

NAMES = {
    "sgd": "SGD",
    "sgd_momentum": "SGD with momentum",
    "rmsprop": "RMSProp",
    "adam": "Adam",
    "rmsprop_af": "RMSProp+AF",
}
VIEW = (-15.0, 105.0)  # metres, on both axes
DPI = 100


def plot_trajectories(
    receivers: Tensor, pairs: Tensor, places: Sequence[tuple[Tensor, Tensor]], paths: Mapping[str, Tensor], path: Path
) -> None:
    """One draw of each scenario. ``places`` holds its transmitter and range differences; ``paths`` are
    ``(iterations, scenarios, 2)``."""
    figure, ticks = new_figure(3.8 * len(places), 4.4), torch.linspace(*VIEW, 200, dtype=receivers.dtype)
    field = range_differences(torch.stack(torch.meshgrid(ticks, ticks, indexing="xy"), -1), receivers, pairs)
    for index, (axes, (transmitter, measured)) in enumerate(zip(figure.subplots(1, len(places)), places, strict=True)):
        for surface, level in zip(field.unbind(-1), measured.tolist(), strict=True):
            axes.contour(ticks, ticks, surface, [level], colors="0.75", linewidths=0.8, linestyles="solid")
        for colour, (method, points) in zip(COLOURS, paths.items(), strict=False):
            axes.plot(*points[:, index].T, color=colour, linewidth=1.2, label=NAMES[method])
            axes.plot(*points[-1, index], "o", color=colour, markersize=5)
        axes.plot(*receivers.T, "k^", label="receivers")
        axes.plot(*transmitter, "k*", markersize=13, markerfacecolor="none", label="transmitter")
        axes.set(xlim=VIEW, ylim=VIEW, aspect="equal", title=f"Scenario {index + 1}", xlabel="x (m)", ylabel="y (m)")
    figure.legend(*axes.get_legend_handles_labels(), loc="outside lower center", ncols=7, frameon=False)
    save_figure(figure, path, DPI)


def plot_convergence(errors: Mapping[str, Tensor], methods: Sequence[str], bounds: Sequence[float], path: Path) -> None:
    """``errors`` are ``(iterations, scenarios)``, by method, and by method with ``_tuned``."""
    figure = new_figure(3.1 * len(bounds), 5.8)
    grid = figure.subplots(2, len(bounds), sharex=True, sharey=True)
    for row, suffix, rates in zip(grid, ("", "_tuned"), ("Table I's settings", "Best learning rates"), strict=True):
        for index, (axes, bound) in enumerate(zip(row, bounds, strict=True)):
            for colour, method in zip(COLOURS, methods, strict=False):
                axes.plot(errors[method + suffix][:, index], color=colour, linewidth=1.3, label=NAMES[method])
            axes.axhline(bound, color="black", linestyle="--", linewidth=1, label="Cramér-Rao bound")
            axes.axhline(errors["auto"][0, index], color="0.5", linestyle=":", label='solve(method="auto")')
            axes.set(xscale="log", yscale="log", xlim=(1, len(errors["auto"])), ylim=(min(bounds) / 2, 500))
        row[0].set_ylabel(f"{rates}\nRMSE (m)")
    for index, (top, bottom) in enumerate(grid.T):
        top.set_title(f"Scenario {index + 1}")
        bottom.set_xlabel("iteration")
    figure.legend(*grid[0, 0].get_legend_handles_labels(), loc="outside lower center", ncols=7, frameon=False)
    save_figure(figure, path, DPI)


def plot_buffer_lengths(errors: Mapping[int, Tensor], least: float, path: Path) -> None:
    figure = new_figure(6.8, 3.6)
    axes = figure.subplots()
    for colour, (length, curve) in zip(COLOURS, errors.items(), strict=False):
        axes.plot(curve, color=colour, label=f"L = {length}")
    axes.axhline(least, color="0.5", linestyle=":", label="the cost's minimum")
    axes.set(yscale="log", xlabel="iteration", ylabel="median error (m)", title="RMSProp+AF in scenario 1")
    figure.legend(loc="outside right center", frameon=False)
    save_figure(figure, path, DPI)
