"""When a file's samples were taken, from what a GPS recorder logs beside it or puts in its name."""

import logging
import math
import re
from collections.abc import Sequence
from functools import lru_cache
from pathlib import Path
from statistics import median_low

import numpy as np
import polars as pl

from tdoanet.io.exports import heading_names
from tdoanet.io.folders import first_line
from tdoanet.io.series import MAX_DRIFT, SampleFile
from tdoanet.io.stamps import Stamp, find_in_name, read_stamp
from tdoanet.io.tables import read_table
from tdoanet.io.times import clock_ticks, to_seconds

log = logging.getLogger(__name__)

PULSE_ROLES = {
    name: heading_names(name) for name in ("TOTAL_SAMPLES", "TIMER_COUNT", "BUFFERS_FILLED", "BUFFERS_WRITTEN")
}
MAX_PULSE_ERROR = 1e-3  # seconds a second, by which a pulse may miss a whole second of an AudioMoth's samples
# From AudioMoth's firmware: its buffers, the hertz of its timer, the rate up to which it oversamples, and the ticks
# that each of those conversions takes.
BUFFERS, TIMER_RATE, OVERSAMPLED_RATE, CONVERSION_TICKS = 8, 48e6, 384_000, 112
DRIFT_CHANGE = 1e-5  # seconds a second, by which a crystal's rate differs between files, with the temperature


def follow_logs(files: Sequence[SampleFile]) -> None:
    """Set the timing of one recorder's files, where anything tells it."""
    for file in files:
        _follow_pulses(file)
    _follow_ends(files)


def _follow_pulses(file: SampleFile) -> None:
    """Time an AudioMoth's file by the log of GPS pulses that has its name, if there is one."""
    path = next((one for suffix in (".CSV", ".csv") if (one := file.path.with_suffix(suffix)).is_file()), None)
    if path is None or b"PPS_NUMBER" not in first_line(path):
        return
    table, rate = read_table(path, PULSE_ROLES), file.sample_rate
    counts, ticks, filled, written = (table.optional_numbers(role) for role in PULSE_ROLES)
    # A sample is counted at the end of its conversions, and stands for their middle.
    converting = CONVERSION_TICKS * 2 ** math.floor(math.log2(OVERSAMPLED_RATE / rate))
    frames = counts - np.nan_to_num((converting - ticks) * rate / TIMER_RATE % 1 - converting * rate / TIMER_RATE / 2)
    is_lost = np.maximum.accumulate(filled - written >= BUFFERS)
    knots = [(frames[0] - counts[0], 0)] if len(table) else []
    for frame in frames[np.isfinite(frames) & ~is_lost].tolist():
        seconds = (frame - knots[-1][0]) / rate
        if abs(seconds - round(seconds)) < MAX_PULSE_ERROR * round(seconds):  # others are sparks, not the receiver's
            knots.append((frame, knots[-1][1] + round(seconds)))
    if len(knots) < 2:
        log.warning(f"{path} holds no two good GPS pulses, so {file.path.name} keeps its own rate.")
        return
    frames, times = np.array(knots).T
    if is_lost.any():
        log.warning(f"{file.path} lost samples after {times[-1]:.0f} s, by its log. The rest of it is left out.")
        file.frames = min(file.frames, int(frames[-1]))
    end = times[-1] + (file.frames - frames[-1]) * times[-1] / (frames[-1] - frames[0])
    file.timing = np.append(frames[frames < file.frames], file.frames), np.append(times[frames < file.frames], end)


def _follow_ends(files: Sequence[SampleFile]) -> None:
    """Time one recorder's files by their ends, where Frontier Labs' GPS firmware has put those in the names.

    A file is shorter than its name says by its crystal's error, which the others share, and by any lost buffers.
    """
    spans = {file: span for file in files if (span := _named_span(file))}
    for file, (start, seconds) in spans.items():
        if seconds - file.duration > DRIFT_CHANGE * seconds:
            _restore_buffers(file, start, seconds)
    rates = {file: seconds / float(file.duration) - 1 for file, (_, seconds) in spans.items()}
    usual = median_low([rate for rate in rates.values() if abs(rate) < 2 * MAX_DRIFT] or [0.0])
    for file, (start, seconds) in spans.items():
        lost = (rates[file] - usual) * float(file.duration)
        if abs(lost) > DRIFT_CHANGE * seconds + 2 * start.step:
            log.warning(
                f"{file.path} is {lost:.3f} s shorter than its name says. It runs early from wherever samples were "
                "lost. Put its loclog.txt beside it, or let `tdoanet calibrate` find the place."
            )
            seconds -= lost
        if abs(seconds - file.duration) > 2 * start.step:
            file.timing = np.array([0, file.frames]), np.array([0, seconds])


def _named_span(file: SampleFile) -> tuple[Stamp, float] | None:
    halves = (find_in_name(half) for half in re.split(r"_E(?=\d)", file.path.stem))
    stamps = [stamp for match in halves if match and (stamp := read_stamp(match))]
    return (stamps[0], float(stamps[1].utc - stamps[0].utc)) if len(stamps) == 2 else None


def _restore_buffers(file: SampleFile, start: Stamp, seconds: float) -> None:
    """``loclog.txt`` has the time of each buffer that was written, so a longer step between two is a loss."""
    path = next((one for folder in file.path.parents[:2] if (one := folder / "loclog.txt").is_file()), None)
    if path is None:
        return
    times = _write_times(path) - float(start.utc)
    steps = np.diff(times[(times >= 0) & (times <= seconds)]) * file.sample_rate
    size = round(np.median(steps)) if len(steps) else 0
    lost = np.rint(steps / size - 1).astype(int).clip(0) * size if size else np.zeros(0, int)
    if lost.any() and abs((file.frames + lost.sum()) / file.sample_rate - seconds) < 2 * MAX_DRIFT * seconds:
        stored = np.append(0, (np.flatnonzero(lost) + 1) * size)
        file.leave_gaps(stored, np.append(stored[1:], file.frames), np.append(0, np.cumsum(lost[lost > 0])))


@lru_cache(1)
def _write_times(path: Path) -> np.ndarray:
    return to_seconds(clock_ticks(pl.Series(re.findall(r"(\S+) ->", path.read_text("latin_1")), dtype=pl.String))[0])
