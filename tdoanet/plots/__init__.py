"""Figures. They are made without pyplot, so they need no display and change no global state."""

from pathlib import Path

from matplotlib.figure import Figure

# Okabe and Ito's colours, which readers with any common colour blindness can tell apart.
COLOURS = ("#0072B2", "#D55E00", "#009E73", "#CC79A7", "#E69F00", "#56B4E9", "#000000", "#F0E442")


def new_figure(width: float = 6.4, height: float = 4.8) -> Figure:
    """An empty figure, in inches, that lays itself out. Add axes with ``figure.subplots(...)``."""
    return Figure(figsize=(width, height), layout="constrained")


def save_figure(figure: Figure, path: Path, dpi: int = 150) -> None:
    """Write ``figure`` in the format that the path's suffix names, making its folder if need be."""
    path.parent.mkdir(parents=True, exist_ok=True)
    figure.savefig(path, dpi=dpi, bbox_inches="tight")  # the layout leaves too little room round axes of fixed aspect


def literal(text: str) -> str:
    """A user's text, escaped so that matplotlib does not take what stands between dollar signs for mathematics."""
    return text.replace("$", r"\$")
