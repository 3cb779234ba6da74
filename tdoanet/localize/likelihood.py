"""Each pair's likelihood over its delays, made robust enough to be multiplied with the others'.

An estimator's likelihood ratio ``L`` trusts its own model: one path, exact geometry. Three steps take that trust back.
Large ratios are tempered, so that an echo or a second source keeps its peak. ``L`` is blurred by a heavy-tailed kernel
``K``, since real arrivals are a little off. And with ``mean L`` taken over the pair's possible lags, its likelihood is

    (1 - MISLED) (K * L + 1) / (mean L + 1) + MISLED,

the density of its delay relative to a blind guess, if it is as likely as not to hear the source. So a dead or noisy
pair gives 1 everywhere, and no single pair can force or veto a position.
"""

import math
from dataclasses import dataclass
from functools import cached_property

import torch
from torch import Tensor
from torch.nn import functional

from tdoanet.localize.geometry import Geometry

BINS = 256  # across each pair's possible delays: finer than the worst path error
MISLED = 0.05  # the chance that a pair's peaks all miss the source
CERTAIN = 18.0  # nats: a peak six standard deviations high is real, and only echoes or other sounds can rival it
CHANCE_RATIO = 2.0  # Unrelated channels have this mean tempered ratio, as fitted evidence is seldom below 0.
PROBES = 33  # lags whose median stands for all
KERNEL = ((0.25, 0.7), (2.5, 0.3))  # a narrow and a wide box: half-width in worst path errors, and weight
GREATEST_EVIDENCE = 1e7  # so that tempered ratios and their sums fit float32
PEAK_GAP = 2  # lags: a dip shorter than twice this is only a carrier's zero crossing
PEAK_FOOT = 1e-4  # of a peak's tempered ratio
WIDEST_PEAK = 0.02  # of all lags, either side


@dataclass(frozen=True)
class Likelihoods:
    ratios: Tensor  # (batch, pairs, lags): tempered likelihood ratios
    step: float  # seconds between lags; lag 0 is in the middle
    reach: Tensor  # (batch, pairs) seconds: the bins span -reach to reach
    tolerance: Tensor  # (batch, pairs) seconds: the geometry's, and one step
    density: Tensor  # (batch, pairs, BINS)
    strength: Tensor  # (batch, pairs): log odds that the pair shares a signal at some lag

    @cached_property
    def totals(self) -> Tensor:
        """The running sum of ``density``, from 0."""
        return functional.pad(self.density.cumsum(-1), (1, 0))

    def __getitem__(self, rows: Tensor) -> "Likelihoods":
        fields = self.reach, self.tolerance, self.density, self.strength
        return Likelihoods(self.ratios[rows], self.step, *(values[rows] for values in fields))

    def at(self, delays: Tensor) -> Tensor:
        """The log-likelihood of ``(batch, pairs)`` delays."""
        bins = ((delays / self.reach + 1) * (BINS / 2)).long().clamp(0, BINS - 1)
        return self.density.gather(-1, bins[..., None])[..., 0].log()


def tempered(evidence: Tensor, limits: Tensor) -> Tensor:
    """Likelihood ratios from ``(batch, pairs, lags)`` log ratios, which are finite within ``limits`` steps of 0.

    What all lags have in common says only that the channels are related, so peaks are measured from their median.
    """
    evidence, reach = evidence.float(), evidence.shape[-1] // 2
    probes = (limits.clamp(max=reach)[..., None] * torch.linspace(-1, 1, PROBES).to(limits)).long() + reach
    common = evidence.gather(-1, probes).median(-1, keepdim=True).values.clamp(min=0)
    return _softened(evidence - common) * (_softened(common) / CHANCE_RATIO)


def _softened(evidence: Tensor) -> Tensor:
    """``exp``, but growing as a fourth power at most, and only in proportion once a peak is beyond doubt."""
    root = evidence.clamp(0, GREATEST_EVIDENCE).div_(4).add_(1)
    below = evidence.clamp(max=0).mul_(1 / math.log(2)).exp2_()  # exp is up to 100 times slower where it underflows
    return below * root.clamp(max=1 + CERTAIN / 4).pow_(3).mul_(root)


def pair_likelihoods(likelihood: Tensor, step: float, geometry: Geometry) -> Likelihoods:
    """Likelihoods from tempered likelihood ratios ``(batch, pairs, lags)``, which are 0 past each pair's limit."""
    batch, pairs, lags = likelihood.shape
    reach = geometry.limits + step / 2
    totals = functional.pad(likelihood, (1, 0)).double().cumsum_(-1)
    mean = totals[..., -1] / (2 * reach / step).clamp(max=lags)

    shapes = reach.new_tensor(KERNEL)
    least = 3 * geometry.stated_variances + (step / 2) ** 2  # a box of half-width w has variance w² / 3
    widths = ((shapes[:, 0] * geometry.path_error[:, None, None]).square() + least[..., None]).sqrt()
    widths = torch.maximum(widths, reach[..., None] / BINS)[..., None]  # (batch, pairs, boxes, 1)
    centres = reach[..., None, None] * torch.linspace(1 / BINS - 1, 1 - 1 / BINS, BINS).to(reach)
    edges = torch.cat([centres + widths, centres - widths], -1) / step + lags / 2
    edges = edges.clamp_(0, lags - 1e-6).flatten(2)
    below = edges.long()
    sums = torch.lerp(totals.gather(-1, below), totals[..., 1:].gather(-1, below), edges - below)
    upper, lower = sums.view(batch, pairs, len(KERNEL), 2, BINS).unbind(-2)
    blurred = ((upper - lower) * (shapes[:, 1:] * step / 2 / widths)).sum(-2)

    density = (blurred + 1) * ((1 - MISLED) / (mean[..., None] + 1)) + MISLED
    tolerance = (geometry.tolerance[:, None] + step).expand_as(reach)
    return Likelihoods(likelihood, step, reach, tolerance, density.float(), mean.log1p() - math.log(2))


def without(likelihoods: Likelihoods, arrivals: Tensor, geometry: Geometry) -> Likelihoods:
    """The likelihoods that are left when a source with these ``(batch, sensors)`` arrivals has taken its peaks."""
    lags = likelihoods.ratios.shape[-1]
    delays = arrivals[:, geometry.pairs[:, 0]] - arrivals[:, geometry.pairs[:, 1]]
    offsets = (torch.arange(lags, device=delays.device) - lags // 2 - delays[..., None] / likelihoods.step).abs()
    # A peak is as wide as its sound's band is narrow: it ends where it has stayed low for a few lags.
    envelope = functional.max_pool1d(likelihoods.ratios, 2 * PEAK_GAP + 1, 1, PEAK_GAP)
    top = envelope.gather(-1, offsets.nan_to_num().argmin(-1, keepdim=True))
    low = envelope < (PEAK_FOOT * top).clamp(min=2 * CHANCE_RATIO)
    width = offsets.where(low, math.inf).amin(-1, keepdim=True).clamp(max=WIDEST_PEAK * lags + PEAK_GAP)
    # The next source may have the same delay at a pair or two, so they stay neutral and do not veto it.
    left = likelihoods.ratios.where(~(offsets <= width), likelihoods.ratios.clamp(max=1))
    return pair_likelihoods(left, likelihoods.step, geometry)
