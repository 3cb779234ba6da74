"""Delays from a network."""

import math
from dataclasses import replace
from functools import cache

import torch
from torch import Tensor

from tdoanet.estimators import gcc
from tdoanet.estimators.blend import blend
from tdoanet.estimators.chirp import chirp_log_probability
from tdoanet.estimators.probability import VALID_ODDS, Probability
from tdoanet.estimators.response import Job, Response
from tdoanet.networks import ChirpNetwork, load
from tdoanet.networks.general import IMPOSSIBLE, RATE, TARGET_WIDTH, GeneralNetwork
from tdoanet.networks.general_layers import LONGEST, UNIT

MAX_LAG = 2**17  # of the model's samples: 8 s of audio
AUDIO_RATES = (4_000, 400_000)  # Hz: other recordings are no audio, and are read as if they were at the model's rate
RELATED_LOG_ODDS = (
    3.0  # of a training pair sharing a source. Without this prior the model's odds are a likelihood ratio
)
LEAST_BAND = 0.125  # cycles a model's sample: training had no band that ends lower
CPU_LOAD, MEMORY_LOAD = 5 * 2**14, 2**20  # samples and lags in flight: a CPU's cache, and about 1 GB


def run_shipped(job: Job) -> Response:
    return run_general(job, _shipped(job.signals.device, job.signals.dtype.to_real()))


def run_model(job: Job, model: torch.nn.Module) -> Response:
    """Answer with a model from ``tdoanet.load``. It runs where its weights are."""
    if isinstance(model, GeneralNetwork):
        return run_general(job, model)
    if not isinstance(model, ChirpNetwork):
        raise ValueError(f"method must be a name or a model from tdoanet.load, got a {type(model).__name__}.")
    if job.band is not None:
        raise ValueError("A chirp model reads whole frames and takes no band. Leave band out.")
    assert job.recorded is not None
    odds, valid = chirp_log_probability(model, job.recorded.nan_to_num(0, 0, 0), job.sample_rate, job.pairs)
    lags = torch.arange(odds.shape[-1], device=odds.device) - odds.shape[-1] // 2
    odds = (odds + VALID_ODDS * (8 * valid[..., None] - 1)).clamp(min=IMPOSSIBLE)
    return Probability(
        odds.masked_fill(lags.abs() > job.limits[..., None] + 1, IMPOSSIBLE)[..., None], job.limits, job.max_lag
    )


def run_general(job: Job, model: GeneralNetwork) -> Response:
    """Read the audible band, and then all of a faster recording's band if its sensors share something above that."""
    if job.signals.is_complex():
        raise ValueError("The neural estimator takes real signals, got complex ones. Use 'auto' or 'ncc' for IQ.")
    unit = audible_unit(job)
    if not is_searchable(job, unit):
        raise ValueError(
            f"The neural estimator searches at most ±{MAX_LAG * unit / UNIT / job.sample_rate:g} s, but "
            f"±{job.max_lag / job.sample_rate:g} s was asked for. Give max_delay: the sensors' spacing over the speed."
        )
    audible = _run(job, model, unit)
    if job.band is not None or unit <= 1.05 * UNIT or not is_searchable(job, UNIT):
        return audible
    peak = audible.best()
    doubtful = (peak.confidence < 0.9).any(-1).nonzero()[:, 0]
    if not len(doubtful):
        return audible
    above = replace(job.select(doubtful), band=(UNIT / unit / 2, 0.5))
    shared = gcc.correlate(above, gcc.WEIGHTINGS["ml"]).best().valid & (peak.confidence[doubtful] < 0.9)
    rows, shared = doubtful[shared.any(-1)], shared[shared.any(-1)]
    if not len(rows):
        return audible
    whole = _run(job.select(rows), model, UNIT)
    other = whole.best()
    return blend(
        audible, peak, whole, other, rows, shared & (~peak.valid[rows] | (other.confidence > peak.confidence[rows]))
    )


def audible_unit(job: Job) -> int:
    """How many of the job's samples the model reads as ``UNIT`` of its own."""
    unit = UNIT * (job.sample_rate / RATE if AUDIO_RATES[0] <= job.sample_rate <= AUDIO_RATES[1] else 1)
    if job.band is not None:
        high = job.band[1]
        unit = min(max(unit, UNIT * LEAST_BAND / high), max(UNIT, UNIT / 2 / high))
    return round(min(unit, max(UNIT, job.signals.shape[-1] / 4)))


def is_searchable(job: Job, unit: int) -> bool:
    return job.max_lag * UNIT / unit <= MAX_LAG


@cache
@torch.inference_mode(False)  # cached weights must also serve later calls that need gradients
def _shipped(device: torch.device, dtype: torch.dtype) -> GeneralNetwork:
    model = load("general").to(device, dtype)
    assert isinstance(model, GeneralNetwork)
    return model


def _run(job: Job, model: GeneralNetwork, unit: int) -> Probability:
    scale, weights = unit / UNIT, next(model.parameters())
    max_lag = math.ceil(job.max_lag / scale)
    band = weights.new_tensor([job.band or (0, 0.5)]) * scale
    samples = min(job.signals.shape[-1] / scale, max(LONGEST, 4 * max_lag))

    def load_of(pairs: Tensor, sensors: int) -> float:
        return sensors * samples + len(pairs) * (samples / 8 + 4 * max_lag)

    def odds_of(signals: Tensor, pairs: Tensor, limits: Tensor) -> Tensor:
        if len(pairs) > 1 and load_of(pairs, min(signals.shape[1], 2 * len(pairs))) > MEMORY_LOAD:
            return torch.cat(
                [odds_of(signals, *half) for half in zip(pairs.chunk(2), limits.chunk(2, 1), strict=True)], 1
            )
        if 2 * len(pairs) < signals.shape[1] or len(pairs) < len(job.pairs):
            used, pairs = pairs.unique(return_inverse=True)
            signals = signals[:, used] if len(used) < signals.shape[1] else signals
        return model(signals.to(weights), pairs.to(weights.device), limits.to(weights) / scale, band, max_lag, unit)

    budget = CPU_LOAD * torch.get_num_threads() if weights.is_cpu else 4 * MEMORY_LOAD
    rows = max(1, int(budget / load_of(job.pairs, job.signals.shape[1])))
    odds = torch.cat(
        [
            odds_of(signals, job.pairs, limits)
            for signals, limits in zip(job.signals.split(rows), job.limits.split(rows), strict=True)
        ]
    )
    return Probability(odds.to(job.signals.device) - RELATED_LOG_ODDS, job.limits, job.max_lag, scale, TARGET_WIDTH)
