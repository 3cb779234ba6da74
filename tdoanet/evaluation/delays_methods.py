"""The estimators of the delay study, and their published errors. Each says which whole lag from 0 to 400 it is.

The absolute errors of Houégnigan et al. are in samples, for sets 1 to 8.
The paper's two tables have no captions. The first is taken as the standard deviation and the second as the mean.
"""

from collections.abc import Callable
from pathlib import Path
from typing import NamedTuple

import polars as pl
import torch
from torch import Tensor

from tdoanet.estimators import estimate_delays
from tdoanet.networks import ChirpNetwork, load
from tdoanet.simulation.chirps import ChirpRecipe, chirp_family

MEAN = {
    "MLPA": (0.98, 2.13, 4.86, 6.60, 8.55, 13.09, 18.74, 8.84),
    "MLPB": (5.56, 3.46, 6.88, 9.23, 12.12, 17.66, 23.27, 11.62),
    "MLPC": (0.98, 2.19, 4.86, 8.55, 11.15, 16.49, 18.95, 8.84),
    "MLPD": (5.56, 3.19, 6.69, 9.05, 11.43, 16.57, 19.49, 11.62),
    "scot": (0.40, 196.74, 181.46, 171.46, 161.99, 147.86, 138.76, 171.77),
    "phat": (0.16, 196.38, 181.09, 171.02, 161.57, 147.38, 138.22, 171.35),
    "unbiased": (0.0, 222.51, 271.72, 292.26, 304.85, 313.32, 312.02, 274.01),
    "aed": (43.29, 207.95, 200.99, 197.93, 195.04, 191.80, 191.41, 199.54),
}
STD = {
    "MLPA": (1.32, 8.89, 16.55, 19.43, 21.82, 26.29, 30.23, 23.35),
    "MLPB": (12.30, 11.29, 17.74, 21.67, 25.62, 27.92, 31.81, 26.95),
    "MLPC": (1.32, 8.78, 16.55, 18.22, 20.00, 25.30, 29.33, 23.31),
    "MLPD": (12.30, 11.60, 18.78, 22.33, 25.88, 30.40, 32.39, 26.95),
    "scot": (8.16, 115.97, 113.59, 110.61, 107.11, 100.01, 94.95, 110.85),
    "phat": (3.86, 115.70, 113.27, 110.21, 106.70, 99.47, 94.24, 110.48),
    "unbiased": (0.0, 119.86, 114.09, 106.84, 102.86, 102.37, 106.29, 117.78),
    "aed": (32.86, 79.63, 78.34, 78.47, 78.82, 79.08, 78.87, 79.61),
}
# The shipped MLP and the tuned network stand beside the paper's best.
ALIASES = {"chirp_mlp": "MLPA", "chirp_tuned": "MLPA"}
RECIPE = ChirpRecipe()
CLASSICAL = ("scot", "phat", "unbiased", "xcorr", "aed")
# These taper a window's edges, where the reference chirp lies. Samples of silence on each side keep it whole.
PADDING = {"scot": 32, "phat": 32}
FRAMES_AT_ONCE = 32  # a filter bank's scores for these stay in a CPU's cache
LEAST_VARIANCE = 1e-3  # stands in for no noise: the posterior is then a delta


def published(method: str, dataset: int) -> dict[str, float | None]:
    """The columns ``published_mean`` and ``published_std``, empty for a method that the paper lacks."""
    name = ALIASES.get(method, method)
    tables = {"published_mean": MEAN, "published_std": STD}
    return {column: table[name][dataset - 1] if name in table else None for column, table in tables.items()}


class Answer(NamedTuple):
    response: Tensor  # (pairs, lags)
    lag: Tensor  # (pairs,)


# From signals (pairs, 2, frame) and their noise variances (pairs,), which only the limit may look at.
Method = Callable[[Tensor, Tensor], Answer]


def classical(method: str | torch.nn.Module) -> Method:
    """One of ``estimate_delays``' methods, with its response scaled to a peak of 1."""
    padding = PADDING.get(method, 0) if isinstance(method, str) else 0

    def answer(signals: Tensor, variances: Tensor) -> Answer:
        padded = torch.nn.functional.pad(signals, (padding, padding))
        rate = RECIPE.sample_rate
        curves = estimate_delays(padded, rate, method=method, max_delay=RECIPE.max_lag / rate, response=True).response
        assert curves is not None
        zero = curves.shape[-1] // 2
        response = curves[:, 0, zero : zero + RECIPE.max_lag + 1]
        peak, lag = response.max(-1)
        return Answer(response / peak[:, None].clamp(min=1e-12), lag)

    return answer


def network(checkpoint: str | Path, device: torch.device) -> Method:
    """A trained model. A chirp network's response is its own output, unscaled."""
    model = load(checkpoint).to(device)
    if not isinstance(model, ChirpNetwork):
        return classical(model)
    for name in ("frame", "sample_rate", "max_lag"):
        if getattr(model, name) != getattr(RECIPE, name):
            raise ValueError(
                f"{checkpoint} has a {name} of {getattr(model, name)}, and the paper's sets have "
                f"{getattr(RECIPE, name)}. The last lines of its training run give its error on its own data."
            )

    def answer(signals: Tensor, variances: Tensor) -> Answer:
        response = torch.cat([model(part) for part in signals.split(_at_once(signals))])
        return Answer(response, response.argmax(-1))

    return answer


def limit(signals: Tensor, variances: Tensor) -> Answer:
    """The posterior median, given the chirp family, the noise level and that the reference starts at sample 0.

    No estimator has a lower mean absolute error on the paper's sets. A chirp ``c`` at a given onset has the
    log-likelihood ``(c · x − |c|² / 2) / σ²`` in each channel, and the duration is summed out.
    """
    family = chirp_family(RECIPE, signals.device)[:, : RECIPE.max_duration]
    energies = family.square().sum(-1)
    parts = []
    for part, variance in zip(signals.split(_at_once(signals)), variances.split(_at_once(signals)), strict=True):
        delayed = torch.nn.functional.conv1d(part[:, :1, : RECIPE.max_lag + RECIPE.max_duration], family[:, None])
        reference = part[:, 1, : RECIPE.max_duration] @ family.T - energies
        scores = delayed.add_(reference[..., None]).div_(variance.clamp(min=LEAST_VARIANCE)[:, None, None])
        parts.append(scores.flatten(1).softmax(-1).view_as(scores).sum(1))
    posterior = torch.cat(parts)
    return Answer(posterior, (posterior.cumsum(-1) < 0.5).sum(-1))


def sweep_picks(run: Path) -> dict[int, dict[str, Path]]:
    """Each set's MLPA to MLPD, from the table that a finished sweep leaves in its folder."""
    table = (run.parent if run.is_file() else run) / "sweep.csv"
    try:
        rows = pl.read_csv(table, columns=["dataset", "picks", "checkpoint"], glob=False).drop_nulls().rows()
    except (OSError, pl.exceptions.PolarsError) as error:
        raise ValueError(
            f"{run} is not the folder of a finished sweep: {table} is missing or unreadable. Give the checkpoints/RUN "
            "of `train.py --config configs/sweep.yaml`, and finish an interrupted one with --resume."
        ) from error
    picks: dict[int, dict[str, Path]] = {}
    for dataset, names, checkpoint in rows:
        picks.setdefault(dataset, {}).update(dict.fromkeys(names.split(), table.parent / checkpoint))
    return {dataset: dict(sorted(nets.items())) for dataset, nets in picks.items()}


def _at_once(signals: Tensor) -> int:
    return FRAMES_AT_ONCE if signals.is_cpu else len(signals)
