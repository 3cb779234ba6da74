"""From a correlation to a delay, its spread and its confidence.

A weighted cross-spectrum with magnitudes ``w`` and phases ``φ`` has the normalised correlation

    ρ(τ) = Σ w · cos(φ + ωτ) / Σ w.

With ``K = (Σ w)² / Σ w²`` independent bins, unrelated channels give ``ρ`` a variance of ``1 / 2K``. The
log-likelihood ratio of a delay at ``τ`` is therefore ``Kρ²`` while ``ρ`` is small, and it grows as
``-K/2 · log(1 - ρ²)`` as the phases come to agree. The peak's position has the variance

    E[sin² φ] · Σ w²ω² / (ρ · Σ wω²)².
"""

import math
from dataclasses import dataclass
from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from tdoanet.dsp import cosine_peak, largest
from tdoanet.estimators.response import INVERTED_LOG_ODDS, Peak

OVERSAMPLING = 2  # values a sample: enough that no peak hides between two of them
MARGIN = 2  # samples past the largest lag, for interpolating a peak that lies on the limit
FEW_PEAKS, MANY_PEAKS = 4, 24  # So many compete. A narrow band has many near the top of its envelope.
FALSE_ALARM = 1e-3  # the share of unrelated pairs that may come back valid
# Echoes are as far from chance as the direct sound is. Once well clear of chance, one peak's lead over another
# therefore counts by this many times the log of their nats' ratio, and no longer by the difference.
ECHO_NATS = 4.0
CLEAR_NATS = 4.0  # above the usual highest peak of chance: here a source is as likely as none
LOBE = 2.5  # radians over the bandwidth: how far a peak's envelope reaches
LEAST_MISFIT = 1e-6  # of 1 - ρ²: the rounding of single precision
FIT_ERROR = 0.003  # samples: the three-point fit's own error
BASELINES = (0.5, 1, 2, 4, 8, 16)  # steps either side of a peak at which its fall is read
CLEAR_FALL = 5.0  # standard deviations of the correlation's noise
BLUNT = 2.5  # times less curvature than the weights imply; a sharp peak reads as up to 1.7 at the longer baselines
WIDEST = 0.2  # of the baseline at which a peak has clearly fallen: the std by which noise then moves its top
ALONE = 0.3  # of a peak's height: above a flat band's first side lobe of 0.22, and far too low to be a rival
ALONE_NATS = 80.0  # of Kρ²: with the most lags that are ever searched, chance is then below one in ten thousand
_TINY = 1e-60  # below any value of single precision, so that adding it never leaves 0
_FLANKS = torch.tensor(
    [-2, 4], device="cpu"
)  # the values just outside a flat band's main lobe, from the one before its top


class WeightStatistics(NamedTuple):
    """Statistics of the weights ``w`` over frequency. Each broadcasts to ``(batch, pairs, 1)``."""

    scale: Tensor  # from ``Transform.correlation`` to ρ
    bins: Tensor  # K
    crossings: Tensor  # zero crossings of a correlation of noise, for each step of a limit
    lobe: Tensor  # the square of the envelope's half width, in steps²
    jitter: Tensor  # Σ w²ω² / (Σ wω²)², in steps²


def weight_statistics(sums: Tensor, redundancy: float, real: bool) -> WeightStatistics:
    """From ``Transform.sums``, where ``redundancy`` bins make one independent one."""
    total, first, second, squares, squares_first, squares_second = (sums.double() + 1e-30)[..., None].unbind(-2)
    # The variance of ω under w², which weak bins hardly widen.
    bandwidth = (squares_second / squares - (squares_first / squares).square()).clamp(min=1e-12)
    mean_square = second / total
    if not real:  # the carrier's phase is unknown, so only the envelope places the peak
        mean = first / total
        mean_square = (mean_square - mean.square()).clamp(min=1e-12)
        squares_second = (squares_second - 2 * mean * squares_first + mean.square() * squares).abs()
    return WeightStatistics(
        scale=((0.5 if real else 1) / total).to(sums.dtype),
        bins=total.square() / (squares * redundancy),
        crossings=mean_square.sqrt() * (2 / math.pi),
        lobe=LOBE**2 / bandwidth,
        jitter=squares_second * redundancy / (mean_square * total).square(),
    )


@dataclass(frozen=True)
class Correlation:
    """``ρ`` at ``OVERSAMPLING`` values a step."""

    values: Tensor  # (batch, pairs, lags), reaching MARGIN steps past the largest limit
    limits: Tensor  # (batch, pairs, 1), in steps
    statistics: WeightStatistics
    samples: float = math.inf  # of the signals: long lags overlap less, so they are less noisy
    candidates: int = MANY_PEAKS
    step: float = 1.0
    invertible: bool = True  # whether a negative peak can be the answer
    emphasis: Tensor | None = None  # (lags,): a factor on the values when the peak is chosen

    def best(self) -> Peak:
        """Most often one peak stands alone, and the others need not be weighed against it."""
        heights = self._heights().detach()
        inside = heights * (self._inside() if self.emphasis is None else self._inside() * self.emphasis)
        middle = inside[..., 1:-1]
        summits = torch.maximum(inside[..., :-2], inside[..., 2:]).le_(middle).mul_(middle)
        tops, index = largest(summits, min(self.candidates, summits.shape[-1]))
        if self.emphasis is not None or not self.values.is_cpu:  # asking would make a GPU wait
            return self._likeliest(tops, index)
        top, place = tops.max(-1, keepdim=True)
        alone = (tops >= ALONE * top).sum(-1, keepdim=True) == 1
        if not alone.any():
            return self._likeliest(tops, index)
        before = index.gather(-1, place)
        delay, height, sign = self._interpolate(before)
        flanks = heights.gather(-1, (before + _FLANKS).clamp_(0, heights.shape[-1] - 1)).amax(-1, keepdim=True)
        square = height * height
        alone &= (flanks < ALONE * top) & (square * self.statistics.bins > ALONE_NATS) & (delay.abs() < self.limits)
        std = self._variance(square).sqrt()
        sign, alone = sign.squeeze(-1), alone.squeeze(-1)
        peak = Peak(
            self.step * delay.squeeze(-1), self.step * std.squeeze(-1), torch.ones_like(sign), sign, alone, alone
        )
        if alone.all():
            return peak
        return Peak(*(own.where(alone, other) for own, other in zip(peak, self._likeliest(tops, index), strict=True)))

    def _likeliest(self, tops: Tensor, index: Tensor) -> Peak:
        """Of the summits that have these heights, and that follow these indices."""
        delay, height, sign = self._interpolate(index)
        nats = self._nats(height)
        prior = ((sign - 1) * (-INVERTED_LOG_ODDS / 2)).masked_fill_(tops == 0, -1e30)  # too few summits leave gaps
        score = nats if self.emphasis is None else self.statistics.bins * (height * self.emphasis[index + 1]).square()
        chosen = (score + prior).argmax(-1, keepdim=True)
        nats = nats / self._overlap(delay)
        best_delay, best_height, best_nats, polarity = (
            field.gather(-1, chosen) for field in (delay, height, nats, sign)
        )

        # Cycles of a carrier under one envelope count as one peak: doubt between them widens the std.
        distance = (delay - best_delay).square()
        same_peak = distance < self.statistics.lobe
        # By Rice's formula, chance crosses a level of λ nats about `exp(log_trials - λ)` times within the limits.
        log_trials = (self.limits * self.statistics.crossings).log1p()
        gap = (nats - best_nats) * same_peak
        if self.candidates > FEW_PEAKS:
            # A cycle that trails by less than the weights' bandwidth implies shows a source narrower than the
            # weights. The rest of their band then adds noise to the gap, and it counts for that much less.
            implied = self._nats(best_height * (distance * (-(LOBE**2) / 2) / self.statistics.lobe).exp())
            gap = gap * (gap.abs() / (self._nats(best_height) - implied + 1e-30)).clamp(max=1)
        excess = best_nats.where(same_peak, nats) - (log_trials + CLEAR_NATS)
        odds = excess.minimum(ECHO_NATS * (excess.relu() / ECHO_NATS).log1p()) + gap + prior
        shares = F.pad(odds, (0, 1)).softmax(-1)[..., :-1] * same_peak
        confidence = shares.sum(-1, keepdim=True)
        variance = self._widened(self._bounded_variance(best_height), best_delay, best_height, polarity)
        variance = variance + (shares * distance).sum(-1, keepdim=True) / (confidence + 1e-300)
        fields = torch.cat(
            [best_delay * self.step, variance.sqrt() * self.step, confidence, polarity, best_nats - log_trials],
            -1,
        )
        delay, std, confidence, polarity, lead = fields.unbind(-1)
        return Peak(delay, std, confidence, polarity, lead > -math.log(FALSE_ALARM), torch.zeros_like(lead).bool())

    def _widened(self, variance: Tensor, delay: Tensor, height: Tensor, sign: Tensor) -> Tensor:
        """``variance``, raised where the peak is blunter than the weights imply: the source fills part of their band.

        Noise ripples the top of such a peak, so its curvature is measured where it has clearly fallen.
        """
        lags = self.values.shape[-1]
        steps = delay.new_tensor(BASELINES)
        middle = (delay.detach() * OVERSAMPLING).round() + lags // 2
        index = torch.cat([middle, middle - steps * OVERSAMPLING, middle + steps * OVERSAMPLING], -1)
        values = self.values.detach().gather(-1, index.long().clamp(0, lags - 1))
        values = (values.abs() if values.is_complex() else values) * sign
        top, before, after = values.split([1, len(steps), len(steps)], -1)
        fall = top - (before + after) / 2
        clear = fall > (CLEAR_FALL * (2 * self.statistics.bins).rsqrt()).minimum(top / 2)
        first = F.pad(clear[..., :-1], (0, 1), value=True).to(torch.uint8).argmax(-1, keepdim=True)
        curvature = 2 * fall.gather(-1, first).clamp(min=1e-9) / (top.clamp(min=1e-9) * steps[first].square())
        blunter = (self.statistics.crossings * (math.pi / 2)).square() / curvature
        widest = (WIDEST * steps[first]).square().maximum(variance)
        return (variance * blunter.square()).minimum(widest).where(blunter > BLUNT, variance)

    def near(self, guess: Tensor) -> tuple[Tensor, Tensor]:
        lags = self.values.shape[-1]
        around = torch.arange(-OVERSAMPLING, OVERSAMPLING + 1, device=guess.device)
        index = ((guess * (OVERSAMPLING / self.step)).round().long()[..., None] + lags // 2 + around).clamp(1, lags - 2)
        # The side lobes of a peak have the other sign: the prior on polarity keeps a guess from sliding on to them.
        values = self.values.detach().gather(-1, index)
        heights = values.abs() if values.is_complex() else values.maximum(-0.7 * self.invertible * values)
        delay, height, _ = self._interpolate(index.gather(-1, heights.argmax(-1, keepdim=True)) - 1)
        return delay[..., 0] * self.step, self._bounded_variance(height)[..., 0].sqrt() * self.step

    def height_at(self, delay: Tensor) -> Tensor:
        """``|ρ|`` of the peaks at ``(batch, pairs)`` delays."""
        index = (delay.detach() * (OVERSAMPLING / self.step)).round().long() + self.values.shape[-1] // 2
        return self._interpolate(index[..., None] - 1)[1][..., 0].detach()

    def curves(self) -> tuple[Tensor, Tensor]:
        values, reach, edge = self.values, self.values.shape[-1] // 2, MARGIN * OVERSAMPLING
        lags = torch.arange(-reach, reach + 1, dtype=values.dtype.to_real(), device=values.device) / OVERSAMPLING
        nats = self._nats(self._heights()).div_(self._overlap(lags))
        if self.invertible and not values.is_complex():
            nats.add_(values.detach().sign().clamp_(max=0), alpha=-INVERTED_LOG_ODDS)
        nats = nats.minimum(self._inside().sub_(0.5).mul_(math.inf))[..., edge - 1 : 1 - edge]
        values = (values if self.emphasis is None else values * self.emphasis)[..., edge:-edge:OVERSAMPLING]
        return values.abs() if values.is_complex() else values, F.max_pool1d(nats, 3, OVERSAMPLING)

    def _heights(self) -> Tensor:
        return self.values.abs() if self.invertible else self.values.clamp(min=0)

    def _inside(self) -> Tensor:
        """1 within each pair's limit and 0 beyond: as numbers, which multiply far faster than booleans."""
        reach, dtype = self.values.shape[-1] // 2, self.values.dtype.to_real()
        lags = torch.arange(-reach, reach + 1, dtype=dtype, device=self.values.device)
        limits = self.limits if any(self.limits.stride()[:2]) else self.limits[:1, :1]  # one that all pairs share
        return ((limits * OVERSAMPLING + 0.5).to(dtype) - lags.abs()).ge_(0)

    def _interpolate(self, before: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        """The lag, height and sign of the peaks that follow the indices ``before``."""
        three = self.values.gather(-1, (before[..., None] + torch.arange(3, device=before.device)).flatten(-2))
        delay, height, sign = (
            field[..., 0] for field in self._fit(three.unflatten(-1, (-1, 3)), before[..., None] + 1)
        )
        return delay.clamp(-self.limits, self.limits), height.abs(), sign

    def _fit(self, three: Tensor, middle: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        """The same with a signed height, each ``(..., 1)``, from the ``(..., 3)`` values round the index ``middle``."""
        first, centre, last = (three.abs() if three.is_complex() else three).double().chunk(3, -1)
        centre = centre + _TINY if self.invertible else centre.clamp(min=_TINY)
        offset, height = cosine_peak(first, centre, last)
        delay = (offset + (middle - self.values.shape[-1] // 2)) * (1 / OVERSAMPLING)
        return delay, height, centre.detach().sign()

    def _nats(self, height: Tensor) -> Tensor:
        square = height.square().clamp(max=1 - LEAST_MISFIT)
        return (square - (-square).log1p()) * (self.statistics.bins / 2.0).to(square.dtype)

    def _overlap(self, lags: Tensor) -> Tensor:
        # Whitening spreads some of the noise over all lags, hence the floor.
        return (1 - lags.abs() / self.samples).clamp(min=0.4)

    def _variance(self, square: Tensor) -> Tensor:
        """In steps², from ``ρ²``. ``E[sin² φ]`` runs from ``1 - ρ²`` for a clean peak to 1/2 for none."""
        square = square.clamp(1e-12, 1 - LEAST_MISFIT)
        return ((square - 1.0) * self.statistics.jitter / ((square - 2.0) * square)).add_(FIT_ERROR**2)

    def _bounded_variance(self, height: Tensor) -> Tensor:
        """A faint peak still lies within the limits."""
        return self._variance(height.square()).minimum(self.limits.square() + 1.0)
