"""``method="auto"``: maximum likelihood where the channels plainly agree, and the network everywhere else."""

from dataclasses import dataclass

import torch
from torch import Tensor

from tdoanet.estimators import gcc, neural
from tdoanet.estimators.blend import blend
from tdoanet.estimators.polish import polish
from tdoanet.estimators.response import Job, Peak, Response

# A pair is clean if one delay explains the weighted phases this well, with this much of -K · log(1 - ρ²). Echoes that
# could mislead would lower the first; a few harmonics can meet it at a wrong delay, but not the second.
CLEAN_HEIGHT, CLEAN_NATS = 0.75, 25
POLISH_HEIGHT = 0.25  # below this, the network's own fraction of a sample is as good
# A wider std, in samples, may hold doubt between a carrier's cycles, which polishing cannot remove. The network's
# doubt is overruled only by a peak of this height.
SETTLED_STD, SETTLED_HEIGHT = 0.3, 0.5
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
    height = classical.height_at(peak.delay)
    nats = -classical.shape.bins[..., 0] * (1 - height.square()).clamp(min=1e-3).log()
    clean = (height > CLEAN_HEIGHT) & (nats > CLEAN_NATS) & (peak.confidence > 0.99)
    rows = (~clean).any(-1).nonzero()[:, 0]
    response: Response = classical
    if len(rows) and not job.signals.is_complex():
        rest = job.select(rows)
        learned = job.signals.shape[-1] >= LEAST_NEURAL_SAMPLES and neural.is_searchable(job, neural.audible_unit(job))
        second = neural.run_shipped(rest) if learned else gcc.correlate(rest, gcc.WEIGHTINGS["scot"])
        other = second.best()
        # Echoes make the classical peak overconfident, so it stands against the network only where that finds nothing.
        sure = peak.valid[rows] & (peak.confidence[rows] > 0.9)
        better = other.valid | ~sure if learned else other.confidence > peak.confidence[rows]
        response = blend(classical, peak, second, other, rows, better & ~clean[rows])
    final = response.best() if response is not classical else peak

    agreed = peak.valid & ((final.delay - peak.delay).abs() < 0.5 + final.std) & (final.polarity == peak.polarity)
    wanted = agreed & (height > POLISH_HEIGHT)
    if wanted.any():
        delay, std = polish(job, peak.delay, peak.polarity, wanted)
        delay, std = (torch.zeros_like(height).masked_scatter(wanted, values) for values in (delay, std))
        wanted = wanted & ((delay - peak.delay).abs() < 3 * peak.std + 0.05)
        settled = (peak.std < SETTLED_STD) & ((final.std < SETTLED_STD) | (height > SETTLED_HEIGHT))
        std = std.where(settled, final.std.maximum(peak.std))
        final = final._replace(
            delay=delay.clamp(-job.limits, job.limits).where(wanted, final.delay), std=std.where(wanted, final.std)
        )
    return Polished(response, final, wanted)
