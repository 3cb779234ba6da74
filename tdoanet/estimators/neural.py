"""Delays from any ``DelayNetwork``: its odds over lags, and from those a delay, its spread and its confidence."""

import math
import warnings
from dataclasses import dataclass, replace
from functools import reduce

import torch
import torch.nn.functional as F
from torch import Tensor

from tdoanet import dsp
from tdoanet.estimators import gcc
from tdoanet.estimators.response import Amended, Job, Peak, Response
from tdoanet.networks import DelayNetwork
from tdoanet.networks.base import LONGEST, like_weights
from tdoanet.networks.checkpoint import shipped
from tdoanet.networks.contract import as_delay_network, evaluating

PEAK_RADIUS = 4  # steps that always belong to a peak: 0.25 ms, or 9 cm in air, for audio
HILL_RADIUS = 24  # steps that may, for as long as the probability stays above HILL_FOOT of the summit's
HILL_FOOT = 0.1
LEAST_CURVATURE = 0.05  # nats a step²: a flatter summit has no fraction to find, and would magnify rounding
LEAST_STD = 0.05  # steps
VALID_ODDS = 2.0  # nats for a peak against unrelated channels: noises pass about once in a thousand
MAX_LAG = 2**17  # of a network's lags: 8 s of audio for the shipped one
LEAST_SAMPLES = 128  # the shipped network's shorter frame
SETTLED_CONFIDENCE = 0.9  # the confidence from which a peak needs no second opinion
CPU_LOAD, MEMORY_LOAD = 5 * 2**14, 2**20  # samples and lags in flight: a CPU's cache, and about 1 GB


@dataclass(frozen=True)
class Probability:
    """Log odds against unrelated channels, ``(batch, pairs, lags, polarities)``, with lag 0 in the middle."""

    odds: Tensor
    limits: Tensor  # (batch, pairs), in samples
    max_lag: int  # samples
    scale: float = 1.0  # samples from one of the network's lags to the next
    blur: float = 0.0  # the width, in its lags, of the target that it learnt: spread that is no doubt

    @property
    def step(self) -> float:
        return 1.0

    @property
    def probability(self) -> Tensor:
        """Of each lag, in either polarity, given that the channels are related."""
        return reduce(torch.add, self.odds.flatten(-2).softmax(-1).view_as(self.odds).unbind(-1))

    def best(self) -> Peak:
        total, probability = dsp.log_sum_exp(self.odds.flatten(-2)), self.probability
        # The peak with the most mass wins, which need not be the highest.
        mass = F.avg_pool1d(probability.detach().float(), 2 * PEAK_RADIUS + 1, 1, PEAK_RADIUS)
        centre = (mass + probability.detach() / 50).argmax(-1, keepdim=True)
        delay, std, share, summit = self._describe(probability, centre, PEAK_RADIUS - 1)
        likelier = self._at(summit)[..., 0, :].argmax(-1)
        return Peak(
            delay,
            std,
            share * (total - VALID_ODDS).sigmoid(),
            1.0 - 2 * likelier.double(),
            total + share.log() > VALID_ODDS,
            torch.zeros_like(total, dtype=torch.bool),
        )

    def near(self, guess: Tensor) -> tuple[Tensor, Tensor]:
        lags = self.odds.shape[-2]
        centre = ((guess.clamp(-self.limits, self.limits) / self.scale).round().long()[..., None] + lags // 2).clamp(
            0, lags - 1
        )
        return self._describe(self.probability, centre, 1)[:2]

    def curves(self) -> tuple[Tensor, Tensor]:
        odds = reduce(torch.logaddexp, self.odds.movedim(-1, 0).contiguous())
        lags = torch.arange(-self.max_lag, self.max_lag + 1, dtype=torch.float64, device=odds.device)
        reach = self.limits[..., None] / self.scale
        # The network's own lags end between one and two steps past a limit; none beyond may leak inwards.
        place = ((lags / self.scale).clamp(-reach, reach) + odds.shape[-1] // 2).clamp(0, odds.shape[-1] - 1)
        below, above = odds.gather(-1, place.floor().long()), odds.gather(-1, place.ceil().long())
        odds = below.lerp(above, place.frac().to(odds.dtype)).masked_fill(
            lags.abs() > self.limits[..., None] + 0.5, -math.inf
        )
        return odds.softmax(-1), odds + (2 * reach + 3).log().to(odds.dtype)

    def _at(self, index: Tensor) -> Tensor:
        return self.odds.gather(-2, index[..., None].expand(-1, -1, -1, self.odds.shape[-1]))

    def _describe(self, probability: Tensor, centre: Tensor, radius: int) -> tuple[Tensor, Tensor, Tensor, Tensor]:
        """The delay, std, mass and index of the highest summit within ``radius`` of each ``centre``."""
        padded = F.pad(probability, (HILL_RADIUS, HILL_RADIUS))
        offsets = torch.arange(-HILL_RADIUS, HILL_RADIUS + 1, device=probability.device)
        close = padded.detach().gather(
            -1, centre + HILL_RADIUS + offsets[HILL_RADIUS - radius : HILL_RADIUS + radius + 1]
        )
        summit = (centre + close.argmax(-1, keepdim=True) - radius).clamp(0, probability.shape[-1] - 1)
        hill = padded.gather(-1, summit + HILL_RADIUS + offsets).double() + 1e-300
        low = (hill < HILL_FOOT * hill[..., HILL_RADIUS, None]) & (offsets.abs() > PEAK_RADIUS)
        valleys = low.long().cumsum(-1)  # the hill lies between the last low lag before the summit and the first after
        hill = hill * ((valleys == valleys[..., HILL_RADIUS, None]) & ~low)
        # A parabola through three log odds finds the centre of a Gaussian, however narrow.
        three = (summit + offsets[HILL_RADIUS - 1 : HILL_RADIUS + 2]).clamp(0, probability.shape[-1] - 1)
        before, top, after = self._at(three).double().logsumexp(-1).unbind(-1)
        offset = ((after - before) / (2 * (2 * top - before - after).clamp(min=LEAST_CURVATURE))).clamp(-0.5, 0.5)
        mass = hill.sum(-1)
        variance = (hill * (offsets - offset[..., None]).square()).sum(-1) / mass - self.blur**2
        delay = (summit[..., 0] - probability.shape[-1] // 2 + offset) * self.scale
        return (
            delay.clamp(-self.limits, self.limits),
            variance.clamp(min=LEAST_STD**2).sqrt() * self.scale,
            mass.clamp(max=1),
            summit,
        )


def run_shipped(job: Job) -> Response:
    return _both_bands(job, shipped("general", job.signals.device, job.signals.dtype.to_real()))


def run_model(job: Job, model: torch.nn.Module) -> Response:
    """Answer with a ``DelayNetwork``, compiled or not. It runs where its weights are, in evaluation mode."""
    with evaluating(as_delay_network(model)):
        return _both_bands(job, model)  # type: ignore[arg-type]


def is_readable(job: Job) -> bool:
    """Whether the shipped network can answer ``job``."""
    is_long = job.signals.shape[-1] >= LEAST_SAMPLES
    return is_long and not job.signals.is_complex() and job.max_lag <= MAX_LAG * shipped_step(job)


def shipped_step(job: Job) -> float:
    """The job's samples from one of the shipped network's lags to the next."""
    model = shipped("general", job.signals.device, job.signals.dtype.to_real())
    return model.lag_step(job.sample_rate, job.signals.shape[-1], job.band)


def _both_bands(job: Job, model: DelayNetwork) -> Response:
    """A network for any rate reads the audible band, and then all of it where sensors in doubt share something more."""
    audible = read(job, model)
    has_more = job.band is None and audible.scale > 1 and job.max_lag <= MAX_LAG
    if not has_more or model.valid_input()["sample_rate"] != "any":
        return audible
    peak = audible.best()
    rows = (peak.confidence < SETTLED_CONFIDENCE).any(-1).nonzero()[:, 0]
    if len(rows):
        above = replace(job.select(rows), band=(0.5 / audible.scale, 0.5))
        wanted = gcc.correlate(above, gcc.WEIGHTINGS["ml"]).best().valid & (peak.confidence[rows] < SETTLED_CONFIDENCE)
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
        limits = (limits / step).to(weights.device, torch.promote_types(weights.dtype, torch.float32))
        parts = signals.to(weights), pairs.to(weights.device), limits
        # Through its class, so that a compiled wrapper is what the method calls.
        return type(as_delay_network(model)).lag_odds(model, *parts, reach, step, job.band)

    budget = CPU_LOAD * torch.get_num_threads() if weights.is_cpu else 4 * MEMORY_LOAD
    rows = max(1, int(budget / load_of(job.pairs)))
    parts = zip(signals.split(rows), limits.split(rows), strict=True)
    odds = torch.cat([odds_of(part, job.pairs, part_limits) for part, part_limits in parts])
    return Probability(odds.to(job.signals.device), limits, job.max_lag, step, model.target_width)
