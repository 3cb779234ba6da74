"""The rooms study: every estimator on real sounds in simulated and measured rooms, and in woods."""

from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import torch
from tqdm import tqdm

from tdoanet.dsp import central_lags
from tdoanet.estimators import METHODS, estimate_delays
from tdoanet.evaluation.intervals import Bootstrap
from tdoanet.evaluation.report import print_table, write_csv
from tdoanet.evaluation.room_sets import WINDOWS_A_ROOM, WindowSet, window_sets
from tdoanet.networks import load
from tdoanet.networks.base import NEAR
from tdoanet.networks.contract import as_delay_network
from tdoanet.plots import save_figure
from tdoanet.plots.studies import plot_accuracy

WINDOWS = 1000  # a set: a share is then good to about 1.5 points, a little more since ten windows share a room
CONFIDENT = 0.9
BASELINE = "plain phat"
# Each slice of a set: the windows' values, or the middles of their ranges.
SLICES: dict[str, Callable[[WindowSet], np.ndarray]] = {
    "snr": lambda windows: 6 * np.round(windows.snr / 6),
    "t60": lambda windows: np.round(windows.reverberation * 5) / 5,
    "kind": lambda windows: windows.kinds,
}


class Answers(NamedTuple):
    error: np.ndarray  # s, absolute
    std: np.ndarray
    confidence: np.ndarray

    @property
    def hits(self) -> np.ndarray:
        return self.error <= NEAR


def run(
    data: Path, output: Path, device: torch.device, checkpoints: Sequence[str] = (), windows: int | None = None
) -> None:
    """Print the share of answers within 10 cm and their calibration; write ``rooms.csv`` and ``rooms.png``."""
    methods: dict[str, Any] = {name: name for name in METHODS}
    methods |= {
        f"./{path}" if path in METHODS else path: as_delay_network(load(path)).to(device) for path in checkpoints
    }
    rows, calibration = [], []
    for name, window_set in tqdm(window_sets(data, windows or WINDOWS), "sets", leave=False, disable=None):
        answers = {BASELINE: plain_phat(window_set)} | {
            label: answer(window_set, method, device) for label, method in methods.items()
        }
        rows += [{"set": name, **row} for row in _shares(window_set, answers)]
        calibration += [{"set": name, "method": label, **_calibration(answers[label])} for label in methods]
    write_csv(rows, output / "rooms.csv")
    write_csv(calibration, output / "rooms_calibration.csv")
    plotted = [BASELINE, "phat", "ml", "aed", "neural", *(label for label in methods if label not in METHODS)]
    save_figure(plot_accuracy(rows, plotted), output / "rooms.png")

    table: dict[str, dict[str, Any]] = {}
    for row in rows:
        if row["slice"] == "all":
            table.setdefault(row["set"], {"set": row["set"]})[row["method"]] = row["within_10_cm"]
    print_table(list(table.values()), "Answers within 10 cm, in per cent", 1)
    print_table(
        [row for row in calibration if row["method"] not in METHODS.keys() - {"auto"}], "Calibration, in per cent", 1
    )
    worst = min((row for row in rows if row["method"] == "auto"), key=lambda row: row["lead"])
    print(
        f"\nThe least lead of auto over {BASELINE} in any slice is "
        f"{worst['lead']:+.1f} ± {worst['lead_error']:.1f} points: "
        f"{worst['set']}, {worst['slice']} {worst['value']}."
    )


def answer(windows: WindowSet, method: Any, device: torch.device | str = "cpu") -> Answers:
    signals = torch.from_numpy(windows.signals).to(device)
    delays = estimate_delays(signals, windows.sample_rate, method=method, max_delay=windows.limits[:, None])
    delay, std, confidence = (field[:, 0].cpu().numpy() for field in (delays.delay, delays.std, delays.confidence))
    return Answers(np.abs(delay - windows.delays), std, confidence)


def plain_phat(windows: WindowSet) -> Answers:
    """GCC-PHAT as others publish it: no taper, and the highest positive value within the limit."""
    size, limits = 2 * windows.signals.shape[-1], windows.limits[:, None] * windows.sample_rate
    first, second = torch.fft.rfft(torch.from_numpy(windows.signals), size).unbind(1)
    reach = int(limits.max()) + 1
    lags = np.arange(-reach, reach + 1)
    correlation = central_lags((first * second.conj()).sgn(), size, reach, real=True).numpy()
    best = lags[np.where(np.abs(lags) <= limits + 0.5, correlation, -np.inf).argmax(-1)]
    return Answers(np.abs(best / windows.sample_rate - windows.delays), np.nan * best, np.nan * best)


def _shares(windows: WindowSet, answers: dict[str, Answers]) -> Iterator[dict[str, Any]]:
    groups = [("all", "", np.ones(len(windows.delays), bool))]
    for name, values_of in SLICES.items():
        values = values_of(windows)
        if len(distinct := np.unique(values)) > 1:
            groups += [(name, str(value), values == value) for value in distinct]
    for name, value, chosen in groups:
        bootstrap = Bootstrap(np.flatnonzero(chosen) // WINDOWS_A_ROOM)
        for method, found in answers.items():
            share = bootstrap.share(found.hits[chosen])
            lead = share.minus(bootstrap.share(answers[BASELINE].hits[chosen]))
            yield {
                "slice": name,
                "value": value,
                "method": method,
                "windows": int(chosen.sum()),
                "within_10_cm": 100 * share.value,
                "lead": 100 * lead.value,
                "lead_error": 100 * lead.draws.std(),
            }


def _calibration(found: Answers) -> dict[str, float | None]:
    sure = found.confidence > CONFIDENT
    return {
        "within 10 cm": 100 * found.hits.mean(),
        "mean confidence": 100 * found.confidence.mean(),
        f"confidence over {CONFIDENT}": 100 * sure.mean(),
        "of those, within 10 cm": 100 * found.hits[sure].mean() if sure.any() else None,
        "of the hits, within 2 std": 100 * (found.error <= 2 * found.std)[found.hits].mean()
        if found.hits.any()
        else None,
    }
