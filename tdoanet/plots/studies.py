"""The studies' figures: chirps, responses and delay errors; accuracy in rooms; and the optimizers' paths."""

from collections.abc import Mapping, Sequence
from itertools import cycle
from pathlib import Path
from typing import Any

import numpy as np
import torch
from matplotlib.figure import Figure
from torch import Tensor

from tdoanet.geometry import range_differences
from tdoanet.plots import COLOURS, literal, new_figure, save_figure

LONGEST_LABEL = 24  # characters; of a longer name, which is a path, the end tells most
WHISKER = 1.5  # times the box's length, by Tukey's rule
PANELS = [
    *((name, "snr") for name in ("near", "wide", "measured speech")),
    ("near", "t60"),
    ("wide", "t60"),
    ("measured other", "snr"),
]
AXES = {"snr": "SNR (dB)", "t60": "T60 (s)"}
NAMES = {
    "sgd": "SGD",
    "sgd_momentum": "SGD with momentum",
    "rmsprop": "RMSProp",
    "adam": "Adam",
    "rmsprop_af": "RMSProp+AF",
}
VIEW = (-15.0, 105.0)  # metres, on both axes
DPI = 100


def plot_signals(signals: Tensor, delays: Sequence[int], titles: Sequence[str]) -> Figure:
    """A column for each pair of ``(examples, 2, samples)``, with each chirp's onset marked."""
    figure = new_figure(3.2 * len(signals), 3.4)
    grid = figure.subplots(2, len(signals), sharex=True, sharey=True, squeeze=False)
    for column, pair, delay, title in zip(grid.T, signals, delays, titles, strict=True):
        for axes, channel, onset in zip(column, pair, (delay, 0), strict=True):
            axes.plot(channel, color=COLOURS[0], lw=0.6)
            axes.axvline(onset, color=COLOURS[1], ls="--", lw=1)
        column[0].set_title(f"{title}, delay {delay}", fontsize="medium")
        column[1].set_xlabel("sample")
    grid[0, 0].set_ylabel("$x_1$, delayed")
    grid[1, 0].set_ylabel("$x_2$, reference")
    return figure


def plot_position_maps(logits: Tensor, boxes: Tensor, sensors: Tensor, sources: Tensor) -> Figure:
    """A panel for each of ``(examples, x, y)`` logits, which span ``(examples, 2, 3)`` corners."""
    figure = new_figure(3.8 * len(logits), 3.6)
    for axes, values, box, own, true in zip(
        figure.subplots(1, len(logits), squeeze=False)[0], logits, boxes, sensors, sources, strict=True
    ):
        image = axes.imshow((values - values.max()).T.numpy(), origin="lower", extent=box[:, :2].T.flatten().tolist())
        axes.scatter(*own[:, :2].T, marker="^", color="white", edgecolors="black", label="sensors")
        axes.scatter(*true[:, :2].T, s=160, facecolors="none", edgecolors=COLOURS[1], linewidths=2, label="sources")
        axes.set(xlabel="x (m)", ylabel="y (m)")
        figure.colorbar(image, label="logit, less the highest", shrink=0.8)
    figure.legend(*axes.get_legend_handles_labels(), loc="outside upper center", ncols=2)
    return figure


def plot_responses(lags: Tensor, responses: Mapping[str, Tensor], target: Tensor, titles: Sequence[str] = ()) -> Figure:
    """A row for each method and a column for each example. Responses and target are ``(examples, lags)``."""
    figure = new_figure(3.2 * len(target), 1.4 + 1.05 * len(responses))
    grid = figure.subplots(len(responses), len(target), sharex=True, squeeze=False)
    for row, (name, response) in zip(grid, responses.items(), strict=True):
        for axes, answer, wanted in zip(row, response, target, strict=True):
            # A response may be a hundred times lower than its target, so the target is drawn to the same height.
            axes.plot(lags, wanted / wanted.max() * answer.max(), color=COLOURS[1], lw=2.5, alpha=0.6)
            axes.plot(lags, answer, color=COLOURS[0], lw=0.9)
        row[0].set_ylabel(_label(name), rotation=0, ha="right", va="center")
    for axes in grid[-1]:
        axes.set_xlabel("lag (samples)")
    for axes, title in zip(grid[0], titles, strict=False):
        axes.set_title(title, fontsize="medium")
    names = ["target, scaled to the response's peak", "response"]
    figure.legend(grid[0, 0].lines, names, loc="outside upper center", ncols=2, frameon=False)
    return figure


def plot_errors(panels: Mapping[str, Mapping[str, Tensor]]) -> Figure:
    """Box plots in two columns of panels, from each method's counts of the whole errors 0, 1, 2, ..."""
    rows = -(-len(panels) // 2)
    figure = new_figure(9.6, rows * (0.9 + 0.25 * max(map(len, panels.values()))))
    for axes, (title, counts) in zip(figure.subplots(rows, 2, sharex=True).flat, panels.items(), strict=False):
        axes.bxp(
            [_box(_label(name), count.numpy()) for name, count in reversed(list(counts.items()))],
            orientation="horizontal",
            showmeans=True,
            medianprops={"color": COLOURS[0], "lw": 2},
            meanprops={"marker": "D", "markersize": 4, "markerfacecolor": COLOURS[1], "markeredgecolor": COLOURS[1]},
            flierprops={"marker": "^", "markersize": 2, "markeredgecolor": "0.6"},
        )
        axes.set_xscale("symlog", linthresh=1, linscale=0.4)
        axes.set_xticks([0, 1, 3, 10, 30, 100, 400], labels=["0", "1", "3", "10", "30", "100", "400"])
        axes.set_xlim(-0.2, 480)
        axes.set_title(title, fontsize="medium")
    figure.supxlabel("absolute error (samples); the bar is the median and the diamond the mean", fontsize="medium")
    return figure


def _box(label: str, counts: np.ndarray) -> dict[str, Any]:
    errors = np.flatnonzero(counts)
    low, median, high = np.quantile(errors, [0.25, 0.5, 0.75], weights=counts[errors], method="inverted_cdf")
    near = (errors >= low - WHISKER * (high - low)) & (errors <= high + WHISKER * (high - low))
    return {
        "label": label,
        "q1": low,
        "med": median,
        "q3": high,
        "whislo": errors[near].min(),
        "whishi": errors[near].max(),
        "mean": np.average(errors, weights=counts[errors]),
        "fliers": errors[~near],
    }


def _label(name: str) -> str:
    return literal(name if len(name) <= LONGEST_LABEL else "…" + name[1 - LONGEST_LABEL :])


def plot_accuracy(rows: Sequence[Mapping[str, Any]], methods: Sequence[str]) -> Figure:
    """The share within 10 cm against SNR and T60, from the rows of ``rooms.csv``."""
    figure = new_figure(10, 6)
    for axes, (name, slice_name) in zip(figure.subplots(2, 3, sharey=True).flat, PANELS, strict=True):
        for method, colour in zip(reversed(methods), cycle(COLOURS), strict=False):
            chosen = [row for row in rows if (row["set"], row["slice"], row["method"]) == (name, slice_name, method)]
            axes.plot(
                [float(row["value"]) for row in chosen],
                [row["within_10_cm"] for row in chosen],
                "o-",
                color=colour,
                markersize=3,
                label=literal(method),
            )
        axes.set(title=name, xlabel=AXES[slice_name], ylim=(0, 100))
        axes.grid(alpha=0.3)
    figure.supylabel("answers within 10 cm (%)", fontsize="medium")
    figure.legend(*axes.get_legend_handles_labels(), loc="outside upper center", ncols=len(methods), frameon=False)
    return figure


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
