"""Which sensor a channel, a file or a column belongs to, by its name."""

import re
import unicodedata
from bisect import bisect_left
from collections import Counter
from collections.abc import Iterable, Sequence
from itertools import takewhile
from pathlib import Path, PureWindowsPath

from tdoanet.io.stamps import find_in_name


def channel_names(count: int) -> list[str]:
    return [str(number) for number in range(1, count + 1)]


def name_numbers(names: Sequence[str]) -> list[int] | None:
    """The numbers in names that differ by nothing else, if they do.

    >>> name_numbers(["Mic 3", "mic 01"]), name_numbers(["N1", "S2"])
    ([3, 1], None)
    """
    matches = [re.fullmatch(r"(.*?)[\W_]*(\d{1,4})(\D*)", name.casefold()) for name in names]
    numbers = [int(match[2]) for match in matches if match]
    is_alike = len({match and (match[1], match[3]) for match in matches}) == 1
    return numbers if is_alike and len(set(numbers)) == len(names) else None


def match_channels(channels: int, names: Sequence[str]) -> list[int] | None:
    """The channel, from 0, of each sensor in ``names``: by number, or else in order. None if neither fits.

    Numbers count from 1, or from 0 if one of them is 0.
    """
    if numbers := name_numbers(names):
        first = min(*numbers, 1)
        if max(numbers) - first < channels:
            return [number - first for number in numbers]
    return list(range(channels)) if len(names) == channels else None


class NameFinder:
    """Finds which of some sensors' names a file's name holds, at a cost that does not grow with their number."""

    def __init__(self, names: Sequence[str]) -> None:
        self._exact = {name: index for index, name in enumerate(names)}
        self._folded = {_fold(name): index for name, index in reversed(self._exact.items())}

    def __call__(self, texts: Sequence[str]) -> int | None:
        """The index of the name that stands in one of ``texts`` as a whole word: the earliest, and there the longest.

        >>> NameFinder(["Ex-1", "Ex-10", "1"])(["Ex-10_0+1_20200617$090000"])
        1

        Failing that, a number may follow a word directly, as in ``mic3``.
        """
        if whole := [self._exact[text] for text in texts if text in self._exact]:
            return whole[0]
        folded = [_fold(part) for text in texts for part in _without_stamp(text)]
        for boundary in (r"(?<![^\W_])", r"(?<=[^\W\d_])(?=\d)"):
            for text in folded:
                ends = [match.start() for match in re.finditer(r"(?![^\W_])", text)][::-1]
                for start in re.finditer(boundary, text):
                    for end in ends:
                        if (index := self._folded.get(text[start.start() : end])) is not None:
                            return index
        return None


def match_names(used: Sequence[str], names: Sequence[str]) -> dict[str, int]:
    """Which of ``names`` each of ``used`` means, where that is clear. Case and leading zeros may differ.

    If none is alike, one may stand in the other as a word, as a receiver's serial number does after its model.

    >>> match_names(["north", "7", "X"], ["North", "007"]), match_names(["VR2W-12", "VR2W-13"], ["13", "12"])
    ({'north': 0, '7': 1}, {'VR2W-12': 1, 'VR2W-13': 0})
    """
    folded = [_fold(name).lstrip("0") for name in names]
    counts, exact = Counter(folded), {name: row for row, name in enumerate(names)}
    loose = {name: row for row, name in enumerate(folded) if counts[name] == 1}
    found = {name: exact.get(name, loose.get(_fold(name).lstrip("0"))) for name in used}
    if all(row is None for row in found.values()):
        find, within = NameFinder(names), NameFinder(used)
        pairs = {(name, row) for name in used if (row := find(name.split("/")[::-1])) is not None}
        pairs |= {(used[one], row) for row, name in enumerate(names) if (one := within([name])) is not None}
        is_clear = len(pairs) == len(dict(pairs)) == len({row for _, row in pairs})
        found = dict(sorted(pairs)) if is_clear else {}
    return {name: row for name, row in found.items() if row is not None}


class PathFinder:
    """Finds which of some files a table's cell means, at a cost that hardly grows with their number."""

    def __init__(self, paths: Iterable[Path]) -> None:
        self._parts = [[_file_name(part) for part in reversed(path.absolute().parts)] for path in paths]
        self._names = sorted((parts[0], index) for index, parts in enumerate(self._parts))

    def __call__(self, text: str, *, beginning: bool = False) -> list[int]:
        """The indices of the files of that name, with any suffix or none, whose folders are most like the text's.

        With ``beginning``, a name that no file has may be how the names of several begin, up to the end of a word.
        """
        name, *folders = [_file_name(part) for part in reversed(PureWindowsPath(text).parts)] or [""]
        stem = re.sub(r"\.[a-z][\w-]*$", "", name)
        after = range(bisect_left(self._names, (stem,)), len(self._names))
        near = list(takewhile(lambda entry: entry[0].startswith(stem), map(self._names.__getitem__, after)))
        found = [index for own, index in near if own == name] or [
            index for own, index in near if own.rpartition(".")[0] in (name, stem)
        ]
        if beginning and not found:
            found = [index for own, index in near if own.startswith(name) and _is_word_end(own, len(name))]
        scores = [
            len(list(takewhile(lambda pair: pair[0] == pair[1], zip(folders, self._parts[index][1:], strict=False))))
            for index in found
        ]
        best = max(scores, default=0)
        return [index for index, score in zip(found, scores, strict=True) if score == best]


def listed(names: Sequence[str], limit: int = 8) -> str:
    """Names for a message."""
    return ", ".join(names[:limit]) + (f" and {len(names) - limit} more" if len(names) > limit else "")


def _without_stamp(text: str) -> list[str]:
    """A name without its date and time; and then with the digits that follow those, which may be no fraction."""
    if (match := find_in_name(text)) is None:
        return [text]
    before = text[: match.start()]
    rest = _without_stamp(text[match.end() :])[0]
    return [f"{before}/{rest}", *([f"{before}/{text[match.start('tail') :]}"] if match["tail"] else [])]


def _is_word_end(text: str, index: int) -> bool:
    pair = text[index - 1 : index + 1]
    return not (pair.isdigit() or pair.isalpha())


def _file_name(text: str) -> str:
    """An AudioMoth's synchronised copy answers to the name of its original."""
    return re.sub(r"(?<=\d{6})_sync(?=\.|$)", "", _fold(text))


def _fold(text: str) -> str:
    return unicodedata.normalize("NFC", text).casefold()
