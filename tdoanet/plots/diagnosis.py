"""What a diagnosis found: the sensors on a map, and how late each one heard the events."""

from collections.abc import Sequence

import numpy as np
from matplotlib.figure import Figure

from tdoanet.diagnosis import Diagnosis, Finding
from tdoanet.plots import COLOURS, literal, new_figure

MOST_NAMED = 40  # sensors: more names would hide the points


def diagnosis_figure(
    found: Diagnosis, heard: list[str], places: np.ndarray, names: list[str], findings: Sequence[Finding]
) -> Figure:
    """``heard`` names the columns of the residuals. ``places`` and ``findings`` go with ``names``."""
    figure = new_figure(12, 5.5)
    left, right = figure.subplots(1, 2)
    kinds = [", ".join(one.kind for one in findings if one.sensor == sensor) for sensor in range(len(names))]
    is_faulty = np.array([bool(kind) for kind in kinds])
    for chosen, marker, colour, label in ((~is_faulty, "^", COLOURS[0], "ok"), (is_faulty, "X", COLOURS[1], "finding")):
        left.scatter(*places[chosen, :2].T, marker=marker, color=colour, s=60, label=label)
    for name, kind, place in zip(names, kinds, places[:, :2], strict=True):
        if kind or len(names) <= MOST_NAMED:
            left.annotate(f"{literal(name)}\n{kind}".strip(), place, xytext=(6, 5), textcoords="offset points", size=8)
    whole = ", ".join(one.kind for one in findings if one.sensor < 0)
    left.set(title=f"The whole deployment: {whole}" if whole else "The sensors", xlabel="x (m)", ylabel="y (m)")
    left.set_aspect("equal", adjustable="datalim")
    left.margins(0.12)
    figure.legend(loc="outside lower left", ncols=2, frameon=False)

    milliseconds, order = (
        1e3 * found.residuals,
        np.linspace(-0.3, 0.3, len(found.times))[found.times.argsort().argsort()],
    )
    for column, name in enumerate(heard):
        right.scatter(column + order, milliseconds[:, column], s=6, color=COLOURS[int(is_faulty[names.index(name)])])
    sizes = np.abs(milliseconds[np.isfinite(milliseconds)])
    right.set_yscale("symlog", linthresh=10 ** np.ceil(np.log10(3 * np.median(sizes) + 1e-9)) if len(sizes) else 1)
    right.set(title="Each event's arrival, from the first event to the last", ylabel="later than the others imply (ms)")
    if len(heard) <= MOST_NAMED:
        right.set_xticks(range(len(heard)), map(literal, heard), rotation=90)
    return figure
