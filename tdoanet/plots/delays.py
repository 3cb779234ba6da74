"""Pictures of chirps, of responses over lags, and of delay errors."""

from collections.abc import Mapping

from matplotlib.figure import Figure
from torch import Tensor

from tdoanet.plots import COLOURS, literal, new_figure


def plot_responses(lags: Tensor, responses: Mapping[str, Tensor], target: Tensor) -> Figure:
    """A row for each method and a column for each example. Responses and target are ``(examples, lags)``."""
    figure = new_figure(3.2 * len(target), 0.8 + 1.5 * len(responses))
    grid = figure.subplots(len(responses), len(target), sharex=True, squeeze=False)
    for row, (name, response) in zip(grid, responses.items(), strict=True):
        for axes, answer, wanted in zip(row, response, target, strict=True):
            # A response may be a hundred times lower than its target, so the target is drawn to the same height.
            axes.plot(lags, wanted / wanted.max() * answer.max(), color=COLOURS[1], lw=2.5, alpha=0.6)
            axes.plot(lags, answer, color=COLOURS[0], lw=0.9)
        row[0].set_ylabel(literal(name))
    for axes in grid[-1]:
        axes.set_xlabel("lag (samples)")
    figure.legend(
        grid[0, 0].lines,
        ["target, scaled to the response's peak", "response"],
        loc="outside upper center",
        ncols=2,
        frameon=False,
    )
    return figure
