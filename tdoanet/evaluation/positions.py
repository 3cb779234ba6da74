"""The positions study: methods, checkpoints and other tools' tables, side by side on the same windows."""

import glob
import logging
import time
from collections.abc import Sequence
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import torch
from scipy.optimize import linear_sum_assignment
from tqdm import tqdm

from tdoanet.estimators import METHODS
from tdoanet.evaluation.intervals import FEWEST_GROUPS, Bootstrap, Figure
from tdoanet.evaluation.position_sets import Case
from tdoanet.evaluation.report import print_table, write_csv
from tdoanet.io.truth import Places, angles_of, unit_vectors
from tdoanet.localize import locate
from tdoanet.networks import SHIPPED, load

log = logging.getLogger(__name__)

USUAL_METHODS = ("auto", "neural", "phat")
LATE = 0.5  # s by which another tool's time may lie outside a window
UNMATCHED = 1e12  # stands for an infinite error while sources are matched


class Answer(NamedTuple):
    """What a method made of one window, with a row for each source that it reports, as in `Places`."""

    points: np.ndarray
    angles: np.ndarray
    ok: np.ndarray


class Errors(NamedTuple):
    """A value for each true source. An error is infinite where nothing was reported, and NaN where it has no truth."""

    metres: np.ndarray
    degrees: np.ndarray
    ok: np.ndarray


def run(
    cases: Sequence[Case],
    output: Path,
    device: torch.device,
    methods: Sequence[str],
    predictions: Sequence[Places],
    within: float,
    within_degrees: float,
) -> None:
    """Print each method's figures, and their change from the first method's; write ``positions.csv``."""
    models = {name: _trainings(name, device) for name in methods or (() if predictions else USUAL_METHODS)}
    tables = {str(places.table.path): [_listed(places, cases)] for places in predictions}
    answers, seconds = {}, {}
    for name, trainings in models.items():
        start = time.perf_counter()
        answers[name] = [[_located(case, one, device) for case in _shown(cases, name)] for one in trainings]
        seconds[name] = (time.perf_counter() - start) / (len(cases) * len(trainings))

    counts = [len(case.points) for case in cases]
    by_window, by_source = (Bootstrap(np.repeat([case.group for case in cases], each)) for each in (1, counts))
    if len(by_window.sizes) < FEWEST_GROUPS:
        log.warning(f"There are only {len(cases)} windows, so the intervals are rough. Give at least {FEWEST_GROUPS}.")
    rows, first = [], dict[str, Figure]()
    for name, runs in (answers | tables).items():
        metres, degrees, ok = np.stack([np.hstack(list(map(_matched, cases, each))) for each in runs], 1)
        missed = np.where(np.isnan(metres), degrees > within_degrees, metres > within)
        figures = {
            "missed": by_source.share(missed),
            "median_error": _median(by_source, metres),
            "median_angle": _median(by_source, degrees),
            "recall": by_source.share(~missed),
            "all_found": by_window.share(np.add.reduceat(missed, np.cumsum(counts) - counts, 1) == 0),
            "wrong_ok": by_source.share(missed & (ok > 0)),
        }
        first = first or figures
        figures |= {f"{one}_change": figures[one].minus(first[one]) for one in ("missed", "median_error", "all_found")}
        columns = {key: value for one, figure in figures.items() for key, value in figure.columns(one).items()}
        facts = {"ok": ok.mean(), "trainings": len(runs), "windows": len(cases), "seconds": seconds.get(name)}
        rows.append({"method": name, **columns, **facts})
    write_csv(
        [{key: None if value != value else value for key, value in row.items()} for row in rows],
        output / "positions.csv",
    )
    limit = f"{within_degrees:g}°" if np.isnan(metres).all() else f"{within:g} m"
    title = f"{sum(counts)} sources in {len(cases)} windows. A miss is beyond {limit}; in brackets, 95% intervals"
    print_table([_printed(row, row is rows[0], max(counts) > 1) for row in rows], title)


def _shown(cases: Sequence[Case], name: str) -> Sequence[Case]:
    return tqdm(cases, name, leave=False, disable=None)


def _trainings(name: str, device: torch.device) -> list[str | torch.nn.Module]:
    """An estimator or a model, or the checkpoints that commas or a pattern name."""
    if name in METHODS:
        return [name]
    parts = [name] if Path(name).exists() else name.split(",")
    paths = [path for part in parts for path in (not Path(part).exists() and sorted(glob.glob(part))) or [part]]  # noqa: PTH207
    if any(path not in SHIPPED and not Path(path).suffix and not Path(path).exists() for path in paths):
        raise ValueError(f"Unknown --method {name!r}. Give a checkpoint's path, or one of: {', '.join(METHODS)}.")
    return [load(path).to(device) for path in paths]


@torch.no_grad()
def _located(case: Case, method: str | torch.nn.Module, device: torch.device) -> Answer:
    signals = torch.from_numpy(case.read()).to(device)
    fix = locate(signals, case.sample_rate, case.deployment, method=method, sources=len(case.points))
    position, direction = (field.reshape(len(case.points), -1).cpu().numpy() for field in (fix.position, fix.direction))
    points = np.pad(position, ((0, 0), (0, 3 - position.shape[1])), constant_values=np.nan)
    return Answer(points, angles_of(direction), fix.ok.cpu().numpy().ravel())


def _listed(places: Places, cases: Sequence[Case]) -> list[Answer]:
    """For each window, as many of the table's rows as it has sources: those of its file that are nearest in time."""
    table, counts = places.table, [len(case.points) for case in cases]
    times = np.where(np.isnan(places.times), places.spans.mean(1), places.times)
    ok = (
        table.text("status", required=False).str.to_lowercase().eq_missing("ok").to_numpy()
        if "status" in table
        else None
    )
    ok = np.isfinite(places.angles[:, 0]) if ok is None else ok
    files = [_plain_name(case.file) for case in cases]
    named = np.array([_plain_name(name) for name in places.files]) if places.files and any(files) else None
    if named is not None and not set(named) & set(files):
        raise table.error(0, "file", "is none of the truth's files, and nor is any other. Name the same recordings")
    if named is None and (len(set(files)) > 1 or np.isnan(times).all()):
        if len(table) != sum(counts):
            raise table.lacks(
                f"no file column, nor a row for each of the truth's {sum(counts)} in turn. Add one", "file"
            )
        chosen = np.split(np.arange(len(table)), np.cumsum(counts)[:-1])
    else:
        chosen = []
        for case, name, count in zip(cases, files, counts, strict=True):
            distances = np.nan_to_num(np.abs(times - np.mean(case.span)))
            is_near = (distances <= np.ptp(case.span) / 2 + LATE) & (named is None or named == name)
            rows = np.flatnonzero(is_near & np.isfinite(places.angles[:, 0]))
            chosen.append(rows[distances[rows].argsort(kind="stable")[:count]])
    return [Answer(places.points[rows], places.angles[rows], ok[rows]) for rows in chosen]


def _plain_name(file: str) -> str:
    return Path(file.replace("\\", "/")).stem.casefold()


def _matched(case: Case, answer: Answer) -> Errors:
    """Each true source against its own answer, by the assignment with the least total error."""
    spare = len(case.points) - len(answer.ok)
    points, angles = (np.pad(part, ((0, spare), (0, 0)), constant_values=np.nan) for part in answer[:2])
    # A height or an elevation counts only where both sides give one.
    offsets = case.points[:, None] - points
    metres = np.hypot(np.linalg.norm(offsets[..., :2], axis=-1), np.nan_to_num(offsets[..., 2]))
    level = 0 * (case.angles[:, None] + angles)
    cosines = (unit_vectors(case.angles[:, None] + level) * unit_vectors(angles + level)).sum(-1)
    degrees = np.nan_to_num(np.degrees(np.arccos(cosines.clip(-1, 1))), nan=np.inf)
    metres = np.where(np.isnan(case.points[:, :1]), np.nan, np.nan_to_num(metres, nan=np.inf))
    # The root keeps one wild answer from pulling the others off their sources.
    matches = linear_sum_assignment(
        np.sqrt(np.where(np.isinf(metres).all() | np.isnan(metres), degrees, metres).clip(max=UNMATCHED))
    )
    return Errors(metres[matches], degrees[matches], np.pad(answer.ok, (0, spare))[matches[1]])


def _median(bootstrap: Bootstrap, errors: np.ndarray) -> Figure:
    """Of the sources that have such a truth."""
    if (known := ~np.isnan(errors[0])).all():
        return bootstrap.median(errors)
    if known.any():
        return Bootstrap(bootstrap.groups[known]).median(errors[:, known])
    return Figure(np.nan, np.full(len(bootstrap.weights), np.nan))


def _printed(row: dict[str, Any], is_first: bool, has_several: bool) -> dict[str, str]:
    def cell(name: str, scale: float, form: str) -> str:
        value, low, high = (scale * row[name + end] for end in ("", "_low", "_high"))
        return "" if np.isnan(value) else f"{value:{form}} ({low:{form}} to {high:{form}})"

    return {
        "method": row["method"],
        "missed, %": cell("missed", 100, ".1f"),
        "change from the first": "" if is_first else cell("missed_change", 100, "+.1f"),
        **({"all found, %": cell("all_found", 100, ".1f")} if has_several else {}),
        "median error, m": cell("median_error", 1, ".3f"),
        "median angle, °": cell("median_angle", 1, ".1f"),
        "ok, %": f"{100 * row['ok']:.1f}",
        "ok and missed, %": f"{100 * row['wrong_ok']:.1f}",
    }
