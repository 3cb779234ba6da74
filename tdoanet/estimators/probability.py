"""From a network's odds over lags to a delay, its spread and its confidence."""

import math
from dataclasses import dataclass
from functools import reduce

import torch
import torch.nn.functional as F
from torch import Tensor

from tdoanet import dsp
from tdoanet.estimators.response import Peak

PEAK_RADIUS = 4  # steps that always belong to a peak: 0.25 ms, or 9 cm in air, for audio
HILL_RADIUS = 24  # steps that may, for as long as the probability stays above HILL_FOOT of the summit's
HILL_FOOT = 0.1
LEAST_CURVATURE = 0.05  # nats a step²: a flatter summit has no fraction to find, and would magnify rounding
LEAST_STD = 0.05  # steps
VALID_ODDS = 2.0  # nats for a peak against unrelated channels: noises pass about once in a thousand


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
