"""Figures. They are made without pyplot, so they need no display and change no global state."""

import logging
from contextlib import suppress
from functools import cache
from pathlib import Path

from anyascii import anyascii
from matplotlib import font_manager
from matplotlib.figure import Figure
from matplotlib.font_manager import FontProperties
from matplotlib.ft2font import FT2Font
from matplotlib.text import Text

from tdoanet.atomic import replacing

log = logging.getLogger(__name__)

# Okabe and Ito's colours, which readers with any common colour blindness can tell apart.
COLOURS = ("#0072B2", "#D55E00", "#009E73", "#CC79A7", "#E69F00", "#56B4E9", "#000000", "#F0E442")


def new_figure(width: float = 6.4, height: float = 4.8) -> Figure:
    """An empty figure, in inches, that lays itself out. Add axes with ``figure.subplots(...)``."""
    return Figure(figsize=(width, height), layout="constrained")


def save_figure(figure: Figure, path: Path, dpi: int = 200) -> None:
    """Write ``figure`` whole or not at all, in the format that the path's suffix names."""
    for text in figure.findobj(Text):
        text.set_fontfamily([*text.get_fontfamily(), *sorted(set(filter(None, map(_family, text.get_text()))))])
    with replacing(path) as partial:
        figure.savefig(partial, dpi=dpi, bbox_inches="tight")  # the layout crowds axes of fixed aspect


def literal(text: str) -> str:
    """A user's text, escaped so that matplotlib does not take what stands between dollar signs for mathematics.

    A letter that no font of this machine has is spelt in Latin ones.
    """
    spelt = (letter if _family(letter) is not None else anyascii(letter) for letter in text)
    return "".join(spelt).replace("$", r"\$")


@cache
def _family(letter: str) -> str | None:
    """The font that draws a letter: "" for the usual one, and None if there is none."""
    if letter.isascii() or font_manager.get_font(font_manager.findfont(FontProperties())).get_char_index(ord(letter)):
        return ""
    name, path = next(
        ((name, path) for name, path in _fonts() if FT2Font(path).get_char_index(ord(letter))), (None, "")
    )
    if name is None:
        log.warning(f"No font here has {letter!r}, so the plot spells it in Latin letters. Install the Noto fonts.")
    elif name not in font_manager.get_font_names():  # matplotlib lists the fonts only when it is first used
        font_manager.fontManager.addfont(path)
    return name


@cache
def _fonts() -> list[tuple[str, str]]:
    """The family and the file of each plain font that matplotlib can draw, those without serifs first."""
    fonts = []
    for path in font_manager.findSystemFonts():
        with suppress(OSError, RuntimeError, NotImplementedError):  # as for fonts of coloured bitmaps
            font = font_manager.ttfFontProperty(FT2Font(path))
            fonts += [(font.name, path)] * (font.style == "normal" and font.weight == 400)
    return sorted(fonts, key=lambda font: ("Sans" not in font[0], font))
