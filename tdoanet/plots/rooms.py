"""The rooms study's figure."""

from collections.abc import Mapping, Sequence
from itertools import cycle
from typing import Any

from matplotlib.figure import Figure

from tdoanet.plots import COLOURS, literal, new_figure

PANELS = [
    *((name, "snr") for name in ("near", "wide", "measured speech")),
    ("near", "t60"),
    ("wide", "t60"),
    ("measured other", "snr"),
]
AXES = {"snr": "SNR (dB)", "t60": "T60 (s)"}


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
