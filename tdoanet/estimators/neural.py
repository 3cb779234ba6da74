"""Delays from any ``DelayNetwork``."""

import math
import warnings
from dataclasses import replace
from functools import cache

import torch
from torch import Tensor

from tdoanet.estimators import gcc
from tdoanet.estimators.probability import Probability
from tdoanet.estimators.response import Amended, Job, Response
from tdoanet.networks import DelayNetwork, load
from tdoanet.networks.base import LONGEST, like_weights
from tdoanet.networks.contract import as_network, evaluating, unwrap

MAX_LAG = 2**17  # of a network's lags: 8 s of audio for the shipped one
LEAST_SAMPLES = 128  # the shipped network's shorter frame
SURE = 0.9  # the confidence from which a peak needs no second opinion
CPU_LOAD, MEMORY_LOAD = 5 * 2**14, 2**20  # samples and lags in flight: a CPU's cache, and about 1 GB


def run_shipped(job: Job) -> Response:
    return _both_bands(job, _shipped(job.signals.device, job.signals.dtype.to_real()))


def run_model(job: Job, model: torch.nn.Module) -> Response:
    """Answer with a ``DelayNetwork``, compiled or not. It runs where its weights are, in evaluation mode."""
    with evaluating(as_network(model)):
        return _both_bands(job, model)  # type: ignore[arg-type]


def is_readable(job: Job) -> bool:
    """Whether the shipped network can answer ``job``."""
    is_long = job.signals.shape[-1] >= LEAST_SAMPLES
    return is_long and not job.signals.is_complex() and job.max_lag <= MAX_LAG * shipped_step(job)


def shipped_step(job: Job) -> float:
    """The job's samples from one of the shipped network's lags to the next."""
    model = _shipped(job.signals.device, job.signals.dtype.to_real())
    return model.lag_step(job.sample_rate, job.signals.shape[-1], job.band)


@cache
@torch.inference_mode(False)  # cached weights must also serve later calls that need gradients
def _shipped(device: torch.device, dtype: torch.dtype) -> DelayNetwork:
    return load("general").to(device, dtype)


def _both_bands(job: Job, model: DelayNetwork) -> Response:
    """A network for any rate reads the audible band, and then all of it where sensors in doubt share something more."""
    audible = read(job, model)
    has_more = job.band is None and audible.scale > 1 and job.max_lag <= MAX_LAG
    if not has_more or model.valid_input()["sample_rate"] != "any":
        return audible
    peak = audible.best()
    rows = (peak.confidence < SURE).any(-1).nonzero()[:, 0]
    if len(rows):
        above = replace(job.select(rows), band=(0.5 / audible.scale, 0.5))
        wanted = gcc.correlate(above, gcc.WEIGHTINGS["ml"]).best().valid & (peak.confidence[rows] < SURE)
        rows, wanted = rows[wanted.any(-1)], wanted[wanted.any(-1)]
        if len(rows):
            whole = read(replace(job.select(rows), band=(0, 0.5)), model)
            other = whole.best()
            wins = wanted & (other.confidence > peak.confidence[rows])
            return Amended(audible, peak).blended(whole, other, rows, wins)
    return audible


def read(job: Job, model: DelayNetwork) -> Probability:
    """The network's odds for each pair, a bounded part of the job at a time."""
    if job.signals.is_complex():
        raise ValueError("A network takes real signals, got complex ones. Use 'auto' or 'ncc' for IQ.")
    facts, weights, (_, sensors, samples) = model.valid_input(), like_weights(model), job.signals.shape
    step = model.lag_step(job.sample_rate, samples, job.band)
    limits, max_lag = job.limits, job.max_lag
    if max_lag > (longest := facts.get("max_lag", math.inf) * step):
        limits = limits.masked_fill(limits >= samples - 1, longest)  # no limit was given
        max_lag = math.ceil(limits.max())
        if max_lag > math.ceil(longest):
            warnings.warn(
                f"This network knows delays of up to {longest / job.sample_rate:g} s, and max_delay is longer. "
                "It finds no source beyond that. Train it with a larger max_lag.",
                stacklevel=1,
            )
    reach = math.ceil(max_lag / step)
    if reach > MAX_LAG:
        raise ValueError(
            f"A network searches at most ±{MAX_LAG * step / job.sample_rate:g} s, but "
            f"±{max_lag / job.sample_rate:g} s was asked for. Give max_delay: the sensors' spacing over the speed."
        )
    signals = job.signals
    if facts.get("level") == "recorded" and job.recorded is not None:
        signals = job.recorded.nan_to_num(0, 0, 0)

    # A network for any number of sensors does most of its work once a sensor, and any other once a pair.
    window = min(samples / step, max(LONGEST, 4 * reach))
    pair_load = window * (1 / 8 if "sensors" in facts else 2) + 4 * reach

    def load_of(pairs: Tensor) -> float:
        return min(sensors, 2 * len(pairs)) * window + len(pairs) * pair_load

    def odds_of(signals: Tensor, pairs: Tensor, limits: Tensor) -> Tensor:
        if len(pairs) > 1 and load_of(pairs) > MEMORY_LOAD:
            halves = zip(pairs.chunk(2), limits.chunk(2, 1), strict=True)
            return torch.cat([odds_of(signals, *half) for half in halves], 1)
        if 2 * len(pairs) < sensors or len(pairs) < len(job.pairs):
            used, pairs = pairs.unique(return_inverse=True)
            signals = signals[:, used] if len(used) < sensors else signals
        parts = signals.to(weights), pairs.to(weights.device), limits.to(weights) / step
        # Through its class, so that a compiled wrapper is what the method calls.
        return type(unwrap(model)).lag_odds(model, *parts, reach, step, job.band)

    budget = CPU_LOAD * torch.get_num_threads() if weights.is_cpu else 4 * MEMORY_LOAD
    rows = max(1, int(budget / load_of(job.pairs)))
    parts = zip(signals.split(rows), limits.split(rows), strict=True)
    odds = torch.cat([odds_of(part, job.pairs, part_limits) for part, part_limits in parts])
    return Probability(odds.to(job.signals.device), limits, job.max_lag, step, model.target_width)
