"""Reads a table of known delays, with the stretches of recording that it names."""

import logging
from collections.abc import Iterator
from dataclasses import dataclass
from functools import lru_cache
from pathlib import Path

import numpy as np
import torch
from torch import Tensor
from tqdm import trange

from tdoanet.estimators import estimate_delays
from tdoanet.io import Table, read_audio, read_table
from tdoanet.io.tables import NAMED_FAULTS, raise_all
from tdoanet.io.units import SECONDS
from tdoanet.networks.base import NEAR

log = logging.getLogger(__name__)

ROLES = {
    "file": ["file", "filename", "path", "recording"],
    "delay": ["delay", "tdoa"],
    "first": ["first"],
    "second": ["second"],
    "start": ["start", "begin", "from"],
    "end": ["end", "stop", "to"],
}
MAX_SAMPLES = 4 * 3600 * 16_000  # of labelled pairs, which are held in 2 GB
CHECKED_SECONDS = 2  # of each row, compared with the shipped estimator


@dataclass(frozen=True)
class LabelledPair:
    """``signals`` is ``(2, samples)`` at the model's rate, and ``delay`` is in those samples."""

    signals: Tensor
    delay: float
    file: str
    start: float


def read_labels(path: Path, window: int, max_delay: float | None, rate: int) -> tuple[list[LabelledPair], float]:
    """The table's pairs, and the lag limit in samples. Every faulty row is named at once."""
    table = read_table(path, ROLES)
    if "file" not in table or "delay" not in table or ("first" in table) != ("second" in table):
        raise table.lacks("the columns file and delay, and both or neither of first and second")
    table.require_rows()
    delays = table.numbers("delay", SECONDS) * rate
    limit = 1.25 * np.abs(delays).max() + NEAR * rate if max_delay is None else max_delay * rate
    pairs, faults, samples = [], [], 0
    for outcome in _rows(table, delays, min(limit, window / 2), window, rate):
        if isinstance(outcome, ValueError):
            faults.append(str(outcome))
            continue
        pairs.append(outcome)
        if (samples := samples + outcome.signals.shape[-1]) > MAX_SAMPLES:
            hours = MAX_SAMPLES / rate / 3600
            raise ValueError(f"{path} labels more than {hours:.2g} hours of pairs. Use fewer rows, or start and end.")
    raise_all(faults)
    _compare_with_estimates(table, pairs, limit, rate)
    return pairs, float(limit)


def _rows(
    table: Table, delays: np.ndarray, longest: float, window: int, rate: int
) -> Iterator[LabelledPair | ValueError]:
    has_channels = "first" in table
    channels = [table.numbers("first"), table.numbers("second")] if has_channels else np.tile([[1], [2]], len(table))
    starts = np.nan_to_num(table.optional_numbers("start", SECONDS))
    ends = np.nan_to_num(table.optional_numbers("end", SECONDS), nan=np.inf)
    files, read = table.text("file"), lru_cache(maxsize=1)(lambda name: read_audio(table.path.parent / name, rate)[0])

    def pair(row: int) -> LabelledPair:
        if abs(delays[row]) > longest:
            remedy = "Check its unit (seconds, or a heading such as delay_ms), or raise max_delay or window"
            raise table.error(row, "delay", f"is past the limit of {longest / rate:g} s. {remedy}")
        try:
            recording = read(files[row])
        except ValueError as error:
            raise ValueError(f"{table.place(row)}: {error}") from error
        numbers = [values[row] for values in channels]
        if numbers[0] == numbers[1] or not set(numbers) <= set(range(1, len(recording) + 1)):
            raise table.error(
                row, "file", f"has the channels 1 to {len(recording)}, so no pair ({numbers[0]:g}, {numbers[1]:g})"
            )
        duration = recording.shape[-1] / rate
        start, end = starts[row], min(ends[row], duration)
        if start < 0 or (end - start) * rate < window:
            raise table.error(
                row, "file", f"lasts {duration:g} s, and has no window of {window / rate:g} s between start and end"
            )
        signals = torch.from_numpy(
            recording[[int(number) - 1 for number in numbers], round(start * rate) : round(end * rate)]
        )
        if not (signals.isfinite().all() and (signals.amax(-1) > signals.amin(-1)).all()):
            raise table.error(row, "file", "is silent or not finite in one of these channels")
        return LabelledPair(signals, float(delays[row]), files[row], float(start))

    for row in trange(len(table), desc="reading recordings", leave=False, disable=None):
        try:
            yield pair(row)
        except ValueError as error:
            yield error


def _compare_with_estimates(table: Table, pairs: list[LabelledPair], limit: float, rate: int) -> None:
    """Refuse labels of the opposite sign. Name single doubtful ones, but keep them: the estimate may be wrong."""
    checked, near = CHECKED_SECONDS * rate, NEAR * rate
    estimates = [estimate_delays(pair.signals[:, :checked], rate, max_delay=limit / rate) for pair in pairs]
    found = np.array([estimate.delay.item() * rate for estimate in estimates])
    is_sure = np.array([estimate.confidence.item() > 0.99 for estimate in estimates])
    given = np.array([pair.delay for pair in pairs])
    differs, mirrored = is_sure & (np.abs(found - given) > near), np.abs(found + given) <= near
    if (differs & mirrored).sum() > max(2, (is_sure & ~differs & ~mirrored).sum()):
        raise table.error(
            int(np.argmax(differs & mirrored)),
            "delay",
            "and most others have the opposite sign to what the recordings show. A delay is positive when the sound "
            "reaches the first channel later",
        )
    for row in np.flatnonzero(differs)[:NAMED_FAULTS]:
        log.warning(str(table.error(row, "delay", f"is doubtful: the recording shows {found[row] / rate:.6f} s")))
