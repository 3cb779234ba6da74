"""The study of Houégnigan et al.: every estimator's error on the eight chirp sets, beside the published figures."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import torch
from torch import Tensor
from tqdm import tqdm

from tdoanet.evaluation.delays_methods import (
    CLASSICAL,
    RECIPE,
    Method,
    classical,
    limit,
    network,
    published,
    sweep_picks,
)
from tdoanet.evaluation.report import Rows, Tally, print_table, q_kl, write_csv
from tdoanet.networks.checkpoint import shipped_folder
from tdoanet.plots import save_figure
from tdoanet.plots.studies import plot_errors, plot_responses, plot_signals
from tdoanet.simulation.chirps import PAPER_SETS, ChirpRecipe, chirp_pairs, noise_variances

PAIRS_AT_ONCE = 1000
VARYING = 8
EXAMPLE = 1  # the test pair that is drawn; the one before it holds three very short chirps
SET_NAMES = {1: "no noise", 4: "noise 0.5", 7: "noise 1", VARYING: "varying noise"}  # the paper's four box plots
INPUT_FORMS = ("concatenation", "sum", "dct")
CONDITIONS = {
    "as trained": RECIPE,
    "reverberant": replace(RECIPE, decay_time=0.05, direct_to_reverberant=0.0),
    "onset moved": replace(RECIPE, max_shift=100),
}
LAGS = torch.arange(RECIPE.max_lag + 1)


@dataclass(frozen=True)
class Score:
    figures: dict[str, float]  # mean, std and q_kl
    counts: Tensor  # how often each absolute error from 0 to max_lag came up


def run(
    output: Path, device: torch.device, samples: int, checkpoints: Sequence[str] = (), sweep: Path | None = None
) -> None:
    """Print the tables, and write ``delays.csv``, ``delays_conditions.csv`` and three figures to ``output``."""
    models = {name: network(name, device) for name in ("chirp_mlp", "chirp_tuned")}
    models |= {_label(path): network(path, device) for path in checkpoints}
    baselines = {name: classical(name) for name in CLASSICAL}
    picks = sweep_picks(sweep) if sweep else {}
    methods = {
        dataset: {name: network(path, device) for name, path in picks.get(dataset, {}).items()} | models | baselines
        for dataset in PAPER_SETS
    }
    # Three MLPs that differ in nothing but their input form, each trained for 10 epochs.
    forms = {
        f"mlp, {form}": network(shipped_folder("checkpoints") / f"chirp_inputs_{form}.ckpt", device)
        for form in INPUT_FORMS
    }

    total = samples * (len(PAPER_SETS) + len(CONDITIONS))
    with tqdm(total=total, unit=" pairs", leave=False, disable=None) as bar:
        scores = {
            dataset: score(methods[dataset] | {"limit": limit}, RECIPE, dataset, samples, device, bar)
            for dataset in PAPER_SETS
        }
        conditions = {
            name: score(forms | methods[VARYING], recipe, VARYING, samples, device, bar)
            for name, recipe in CONDITIONS.items()
        }
    _report_sets(scores, samples, output)
    _report_conditions(conditions, output)
    _draw(methods[VARYING], scores, output, device)


def score(
    methods: Mapping[str, Method], recipe: ChirpRecipe, dataset: int, samples: int, device: torch.device, bar: tqdm
) -> dict[str, Score]:
    """Each method on the same first ``samples`` test pairs of a set, in memory that does not grow with them."""
    tallies = {name: Tally() for name in methods}
    counts = {name: torch.zeros_like(LAGS) for name in methods}
    for start in range(0, samples, PAIRS_AT_ONCE):
        indices = torch.arange(start, min(start + PAIRS_AT_ONCE, samples), device=device)
        signals, delays = chirp_pairs(recipe, dataset, "test", indices)
        variances = noise_variances(dataset, "test", indices)
        for name, method in methods.items():
            response, lag = method(signals, variances)
            errors = (lag - delays).abs()
            tallies[name].add(errors, {"q_kl": q_kl(response, _target(delays))})
            counts[name] += errors.bincount(minlength=len(LAGS)).cpu()
        bar.update(len(indices))
    return {name: Score(_figures(tally), counts[name]) for name, tally in tallies.items()}


def _figures(tally: Tally) -> dict[str, float]:
    means = tally.means()
    return {name.removeprefix("error_"): means[name].item() for name in ("error_mean", "error_std", "q_kl")}


def _target(delays: Tensor) -> Tensor:
    return torch.nn.functional.one_hot(delays, len(LAGS)).float()


def _label(checkpoint: str) -> str:
    """A path that names the same file, and that is not a method's name."""
    return f"./{checkpoint}" if checkpoint in (*CLASSICAL, "limit") else checkpoint


def _report_sets(scores: Mapping[int, Mapping[str, Score]], samples: int, output: Path) -> None:
    rows = [
        {"dataset": dataset, "method": name, **result.figures, **published(name, dataset), "samples": samples}
        for dataset, results in scores.items()
        for name, result in results.items()
    ]
    write_csv(rows, output / "delays.csv")
    sets = f"{samples:,} test pairs a set"
    print_table(_by_set(rows, "mean"), f"Mean absolute error in samples, {sets}")
    print_table(_by_set(rows, "std"), "Standard deviation of the absolute error")
    print_table(_by_set(rows, "q_kl"), "Q_KL. It is small for any low response, right or wrong", decimals=3)


def _by_set(rows: Rows, figure: str) -> Rows:
    """A line for each method and a column for each set, with the paper's line below each that it has."""
    lines: dict[str, dict[str, Any]] = {}
    for row in rows:
        name, column = row["method"], f"set {row['dataset']}"
        lines.setdefault(name, {"method": name})[column] = row[figure]
        if (theirs := row.get(f"published_{figure}")) is not None and name != "chirp_tuned":
            label = "published MLPA" if name == "chirp_mlp" else "published"
            lines.setdefault(f"{name} published", {"method": f"  {label}"})[column] = theirs
    return list(lines.values())


def _report_conditions(conditions: Mapping[str, Mapping[str, Score]], output: Path) -> None:
    rows = [
        {"condition": condition, "method": name, **result.figures}
        for condition, results in conditions.items()
        for name, result in results.items()
    ]
    write_csv(rows, output / "delays_conditions.csv")
    lines = [
        {"method": name} | {condition: results[name].figures["mean"] for condition, results in conditions.items()}
        for name in conditions["as trained"]
    ]
    print_table(
        lines, "Mean error on the varying set: three input forms, echoes, and both chirps up to 100 samples later"
    )


def _draw(
    methods: Mapping[str, Method], scores: Mapping[int, Mapping[str, Score]], output: Path, device: torch.device
) -> None:
    index = torch.tensor([EXAMPLE], device=device)
    shown = (1, VARYING, 7)
    signals, delays = (
        torch.cat(parts)
        for parts in zip(*(chirp_pairs(RECIPE, dataset, "test", index) for dataset in shown), strict=True)
    )
    variances = torch.cat([noise_variances(dataset, "test", index) for dataset in shown])
    titles = [f"set {dataset}: {SET_NAMES[dataset]}" for dataset in shown]
    save_figure(plot_signals(signals.cpu(), delays.tolist(), titles), output / "delays_signals.png")
    responses = {name: method(signals, variances).response.cpu() for name, method in methods.items()}
    save_figure(plot_responses(LAGS, responses, _target(delays).cpu(), titles), output / "delays_responses.png")
    counts = {
        f"set {dataset}: {name}": {method: result.counts for method, result in scores[dataset].items()}
        for dataset, name in SET_NAMES.items()
    }
    save_figure(plot_errors(counts), output / "delays_errors.png")
