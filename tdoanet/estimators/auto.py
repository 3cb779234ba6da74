"""``method="auto"``: maximum likelihood where the channels plainly agree, and the network everywhere else.

1. Correlate with the maximum-likelihood weighting. A pair that is free of echoes keeps that answer.
2. The network answers the others. Echoes make the classical peak overconfident, so it stands only where the network
   hears nothing, or cannot tell apart the cycles of a coherent carrier. A peak that may be common electrical noise
   stands only where the network confirms it.
3. Where the classical peak stands, or the network hears no echoes and agrees, it is polished to the Cramér-Rao bound.
"""

from dataclasses import replace

import torch
from torch import Tensor

from tdoanet.estimators import gcc, neural
from tdoanet.estimators.polish import polish
from tdoanet.estimators.response import Amended, Job, Peak, Response, merge

# A pair is coherent if one delay explains the weighted phases this well, with this much of -K · log(1 - ρ²). Echoes
# that could move the peak far would lower the first; a few harmonics can meet it at a wrong delay, but not the second.
COHERENT_HEIGHT, COHERENT_NATS = 0.75, 25
# Weaker echoes still bend the phase of a narrow band. A coherent pair is clean of them if it has this height, or this
# share of the spectrum.
CLEAN_HEIGHT, CLEAN_SHARE = 0.97, 0.3
COMMON_SHARE = 0.3  # of the power: stronger hiss at lag 0 is taken for a source, as the network learnt it
SHARP_STD = 0.15  # samples: a wider peak holds echoes, or doubt between a carrier's cycles
VAGUE_STD = 0.8  # samples: a peak this wide spans several cycles of a carrier


def choose_method(job: Job) -> Response:
    classical = gcc.correlate(job, gcc.WEIGHTINGS["ml"])
    answer = Amended(classical, peak := classical.best())
    height, bins = classical.height_at(peak.delay), classical.statistics.bins[..., 0]
    nats = -bins * (1 - height.square()).clamp(min=1e-3).log()
    sure = peak.valid & (peak.confidence > neural.SETTLED_CONFIDENCE)
    coherent = sure & (height > COHERENT_HEIGHT) & (nats > COHERENT_NATS)
    clean = coherent & ((height > CLEAN_HEIGHT) | (bins > CLEAN_SHARE * classical.samples / 2))
    at_zero = _may_be_common_noise(job, peak)
    rows = (at_zero | ~clean).any(-1).nonzero()[:, 0]
    if not len(rows) or not neural.is_readable(job):
        return _polished(job, answer, peak, peak.valid)

    network = neural.run_shipped(job.select(rows))
    other = network.best()
    gap = (other.delay - peak.delay[rows]).abs() - 3 * peak.std[rows]
    stands = clean[rows] | (sure[rows] & ~other.valid) | (coherent[rows] & (other.std > VAGUE_STD))
    agrees = (gap < other.std) & (other.polarity == peak.polarity[rows])
    wins, sharp = ~stands | (at_zero[rows] & ~(other.valid & agrees)), other.std < SHARP_STD * neural.shipped_step(job)
    wanted = peak.valid & merge(peak.valid, sharp & agrees, rows, wins)
    return _polished(job, answer.blended(network, other, rows, wins), peak, wanted)


def _may_be_common_noise(job: Job, peak: Peak) -> Tensor:
    """Electrical noise that channels share makes a clean peak at lag 0, but holds little of their power."""
    at_zero = peak.delay.round() == 0
    if job.signals.is_complex() or not at_zero.any():
        return torch.zeros_like(at_zero)
    signals = torch.nn.functional.normalize(job.signals.detach(), dim=-1)
    # A low sound at a small delay also correlates at lag 0, but adds little to the product of the differences.
    shared, hiss = ((each @ each.mT)[:, *job.pairs.T].abs() for each in (signals, signals.diff() / 2**0.5))
    return at_zero & (shared < COHERENT_HEIGHT) & (hiss < COMMON_SHARE)


def _polished(job: Job, answer: Amended, classical: Peak, wanted: Tensor) -> Amended:
    """Where ``wanted``, put the polished ``classical`` peak in the place of the best."""
    best, wanted = answer.peak, wanted & (classical.std < SHARP_STD)
    if wanted.any():
        polished = polish(job, classical.delay, classical.polarity, wanted)
        delay, std = (torch.zeros_like(best.delay).masked_scatter(wanted, values) for values in polished)
        wanted = wanted & ((delay - classical.delay).abs() < 3 * classical.std + 0.05)
        delay = delay.clamp(-job.limits, job.limits)
        best = best._replace(delay=delay.where(wanted, best.delay), std=std.where(wanted, best.std))
    return replace(answer, peak=best, polished=wanted)
