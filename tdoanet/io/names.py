"""Which sensor a channel, a file or a column belongs to."""

import re
import unicodedata
from collections.abc import Iterable, Sequence

# A date and time as recorders put them in names: 20240501_053000, 20200617$090000, 2024-05-01T05-30-00.250+0100.
STAMP = re.compile(
    r"(?<!\d)((?:19|20)\d\d)[-_.]?(0[1-9]|1[0-2])[-_.]?([0-2]\d|3[01])[T_$ -]{0,2}"
    r"([01]\d|2[0-3])[-_:.h]?([0-5]\d)[-_:.m]?([0-5]\d)(\.\d+)?(?!\d)(Z|[+-](?:0\d|1[0-4]):?(?:00|30|45)(?!\d))?"
)


def channel_names(count: int) -> list[str]:
    return [str(number) for number in range(1, count + 1)]


def match_channels(channels: int, names: Sequence[str]) -> list[int] | None:
    """The channel, from 0, of each sensor in ``names``: by number, or else in order. None if neither fits."""
    numbers = channel_names(channels)
    if set(names) <= set(numbers):
        return [int(name) - 1 for name in names]
    return list(range(channels)) if len(names) == channels else None


def find_name(texts: Iterable[str], names: Sequence[str]) -> int | None:
    """The index of the name that stands in one of ``texts`` as a whole word: the earliest, and there the longest.

    >>> find_name(["Ex-10_0+1_20200617$090000"], ["Ex-1", "Ex-10", "1"])
    1

    Failing that, a number may follow a word directly, as in ``mic3``.
    """
    exact = list(texts)
    if whole := [names.index(text) for text in exact if text in names][:1]:
        return whole[0]
    folded = [_fold(STAMP.sub("/", text)) for text in exact]
    for boundary in (r"(?<![^\W_])", r"(?<=[^\W\d_])(?=\d)"):
        for text in folded:
            found = [
                (match.start(), -len(name), index)
                for index, name in enumerate(map(_fold, names))
                if name in text and (match := re.search(rf"{boundary}{re.escape(name)}(?![^\W_])", text))
            ]
            if found:
                return min(found)[2]
    return None


def listed(names: Sequence[str], limit: int = 8) -> str:
    """Names for a message."""
    return ", ".join(names[:limit]) + (f" and {len(names) - limit} more" if len(names) > limit else "")


def _fold(text: str) -> str:
    return unicodedata.normalize("NFC", text).casefold()
