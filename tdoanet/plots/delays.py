"""Pictures of chirps, of responses over lags, and of delay errors."""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
from matplotlib.figure import Figure
from torch import Tensor

from tdoanet.plots import COLOURS, literal, new_figure

LONGEST_LABEL = 24  # characters; of a longer name, which is a path, the end tells most
WHISKER = 1.5  # times the box's length, by Tukey's rule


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
