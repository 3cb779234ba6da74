"""Figures. They are made without pyplot, so they need no display and change no global state."""

from pathlib import Path

from matplotlib.figure import Figure

from tdoanet.atomic import replacing

# Okabe and Ito's colours, which readers with any common colour blindness can tell apart.
COLOURS = ("#0072B2", "#D55E00", "#009E73", "#CC79A7", "#E69F00", "#56B4E9", "#000000", "#F0E442")


def new_figure(width: float = 6.4, height: float = 4.8) -> Figure:
    """An empty figure, in inches, that lays itself out. Add axes with ``figure.subplots(...)``."""
    return Figure(figsize=(width, height), layout="constrained")


def save_figure(figure: Figure, path: Path, dpi: int = 200) -> None:
    """Write ``figure`` whole or not at all, in the format that the path's suffix names."""
    with replacing(path) as partial:
        figure.savefig(partial, dpi=dpi, bbox_inches="tight")  # the layout crowds axes of fixed aspect


def literal(text: str) -> str:
    """A user's text, escaped so that matplotlib does not take what stands between dollar signs for mathematics."""
    return text.replace("$", r"\$")
