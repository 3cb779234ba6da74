"""``method="auto"``: maximum likelihood where the channels plainly agree, and the network everywhere else."""

from dataclasses import dataclass

import torch
from torch import Tensor

from tdoanet.estimators import gcc, neural
from tdoanet.estimators.blend import blend, merge
from tdoanet.estimators.polish import polish
from tdoanet.estimators.response import Job, Peak, Response
from tdoanet.networks.general_layers import UNIT

# A pair is coherent if one delay explains the weighted phases this well, with this much of -K · log(1 - ρ²). Echoes
# that could move the peak far would lower the first; a few harmonics can meet it at a wrong delay, but not the second.
COHERENT_HEIGHT, COHERENT_NATS = 0.75, 25
# Weaker echoes still bend the phase of a narrow band. A coherent pair is clean of them if it has this height, or this
# share of the spectrum.
CLEAN_HEIGHT, CLEAN_SHARE = 0.97, 0.3
SHARP_STD, VAGUE_STD = (
    0.15,
    0.8,
)  # of the network's samples: it hears no echoes; it cannot tell a carrier's cycles apart
SETTLED_STD = 0.15  # samples: a wider classical std holds doubt between cycles, which polishing cannot remove
LEAST_NEURAL_SAMPLES = 128


@dataclass(frozen=True)
class Polished:
    """A response whose best peaks have been polished where ``polished`` is true."""

    response: Response
    peak: Peak
    polished: Tensor

    @property
    def step(self) -> float:
        return self.response.step

    def best(self) -> Peak:
        return self.peak

    def near(self, guess: Tensor) -> tuple[Tensor, Tensor]:
        delay, std = self.response.near(guess)
        same = self.polished & ((delay - self.peak.delay).abs() < 0.5)
        return self.peak.delay.where(same, delay), self.peak.std.where(same, std)

    def curves(self) -> tuple[Tensor, Tensor]:
        return self.response.curves()


def choose_method(job: Job) -> Response:
    classical = gcc.correlate(job, gcc.WEIGHTINGS["ml"])
    peak = classical.best()
    height, bins = classical.height_at(peak.delay), classical.shape.bins[..., 0]
    nats = -bins * (1 - height.square()).clamp(min=1e-3).log()
    coherent = (height > COHERENT_HEIGHT) & (nats > COHERENT_NATS) & (peak.confidence > 0.99)
    clean = coherent & ((height > CLEAN_HEIGHT) | (bins > CLEAN_SHARE * classical.samples / 2))
    rows = (~clean).any(-1).nonzero()[:, 0]
    if job.signals.is_complex() or not len(rows):
        return _polished(job, classical, peak, peak, peak.valid)

    unit = neural.audible_unit(job)
    if job.signals.shape[-1] >= LEAST_NEURAL_SAMPLES and neural.is_searchable(job, unit):
        second = neural.run_shipped(job.select(rows))
        other, step = second.best(), unit / UNIT
        # Echoes make the classical peak overconfident, so it stands only where the network has little to say.
        sure = peak.valid[rows] & (peak.confidence[rows] > 0.9)
        stands = (sure & ~other.valid) | (coherent[rows] & (other.std > VAGUE_STD * min(1, step)))
        sharp = other.std < SHARP_STD * min(3, step)  # a fast recording may have been read at its own rate
    else:
        second = gcc.correlate(job.select(rows), gcc.WEIGHTINGS["scot"])
        other = second.best()
        stands, sharp = peak.confidence[rows] >= other.confidence, other.valid
    both = blend(classical, peak, second, other, rows, ~(stands | clean[rows]))
    agreed = ((other.delay - peak.delay[rows]).abs() < other.std + 3 * peak.std[rows]) & (
        other.polarity == peak.polarity[rows]
    )
    return _polished(job, both, both.peak, peak, peak.valid & merge(peak.valid, sharp & agreed, rows, both.wins))


def _polished(job: Job, response: Response, best: Peak, classical: Peak, wanted: Tensor) -> Polished:
    """Where ``wanted``, put the polished ``classical`` peak in the place of ``best``."""
    wanted = wanted & (classical.std < SETTLED_STD)
    if wanted.any():
        polished = polish(job, classical.delay, classical.polarity, wanted)
        delay, std = (torch.zeros_like(best.delay).masked_scatter(wanted, values) for values in polished)
        wanted = wanted & ((delay - classical.delay).abs() < 3 * classical.std + 0.05)
        delay = delay.clamp(-job.limits, job.limits)
        best = best._replace(delay=delay.where(wanted, best.delay), std=std.where(wanted, best.std))
    return Polished(response, best, wanted)
