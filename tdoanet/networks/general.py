"""The general delay estimator: a learned cross-correlation whose response is a probability over lags.

Two views mask each channel's spectrogram. Long frames resolve harmonics, where a moving pitch parts the direct sound
from its echoes; short frames resolve onsets. That work grows with the sensors. Each pair then costs only the
correlations of the masked channels, and a small head along the lags.
"""

import math
from collections.abc import Iterator, Sequence
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from tdoanet import dsp
from tdoanet.geometry import all_pairs
from tdoanet.networks.base import (
    HALF_PRECISION,
    IMPOSSIBLE,
    LONGEST,
    NEAR,
    PRECISION_REMEDY,
    RATE,
    TARGET_WIDTH,
    Assessment,
    Band,
    Batch,
    DelayNetwork,
    within_limits,
)
from tdoanet.networks.general_layers import UNIT, CrossSpectra, Head, View

EDGE = 32  # samples over which a window fades in and out
AUDIO_RATES = (4_000, 400_000)  # Hz: other recordings are no audio, and are read as if they were at the model's rate
LEAST_BAND = 0.125  # cycles a model's sample: training had no band that ends lower
ROUNDING = 1e-4  # of a correlation's peak: more than single precision leaves in the odd part of an even one
HEAD_LAGS = 3000  # rows times lags either side of 0 that the head reads at once on a CPU: about its cache
RELATED_LOG_ODDS = 3.0  # of a training pair sharing a source. Without this prior the odds are a likelihood ratio


class GeneralNetwork(DelayNetwork):
    """Takes real signals of any length, level and number of sensors.

    Args:
        channels: Of the views' feature maps.
        head_channels: Of the head's.
        odd_part: Whether the head also reads the correlations' odd part, which holds no common electrical noise.
    """

    target_width = TARGET_WIDTH

    def __init__(self, channels: int = 32, head_channels: int = 32, odd_part: bool = False) -> None:
        super().__init__()
        self.long = long_view(channels)
        self.short = View(2 * UNIT, UNIT, channels, [(1, 1), (1, 2), (2, 5)], weigh_bins=False)
        self.head = Head(self.long.outputs + self.short.outputs, head_channels, odd_part)

    def valid_input(self) -> dict[str, Any]:
        return {"signals": "real", "sample_rate": "any", "samples": "any", "sensors": "2 or more"}

    def lag_step(self, sample_rate: float, samples: int, band: Band) -> float:
        """Frames keep their length in seconds, unless a band must be moved into the range that the model hears."""
        unit = UNIT * (sample_rate / RATE if AUDIO_RATES[0] <= sample_rate <= AUDIO_RATES[1] else 1)
        if band is not None:
            unit = min(max(unit, UNIT * LEAST_BAND / band[1]), max(UNIT, UNIT / 2 / band[1]))
        return round(min(unit, max(UNIT, samples / 4))) / UNIT

    def lag_odds(self, signals: Tensor, pairs: Tensor, limits: Tensor, reach: int, step: float, band: Band) -> Tensor:
        bands = signals.new_tensor([band or (0, 0.5)]) * step
        return self(signals, pairs, limits, bands, reach, round(step * UNIT)) - RELATED_LOG_ODDS

    def forward(
        self, signals: Tensor, pairs: Tensor, limits: Tensor, bands: Tensor, max_lag: int, unit: int = UNIT
    ) -> Tensor:
        """The log odds of each lag from ``-max_lag - 1`` to ``max_lag + 1``, against unrelated channels.

        Args:
            signals: ``(batch, sensors, samples)``, of which ``unit`` samples last as long as ``UNIT`` of the model's.
            pairs: ``(pairs, 2)``.
            limits: ``(batch, pairs)``: each pair's largest lag, in the model's samples.
            bands: ``(batch, 2)``: the frequencies to use, in cycles a model's sample.
            max_lag: A whole number that no limit exceeds.
            unit: See ``signals``.

        Returns:
            ``(batch, pairs, lags, 2)``: for like and for opposite polarity, each with its prior.
        """
        reach, stretch = max_lag + Head.MARGIN, unit / UNIT
        views = self.long, self.short
        sums = summed_spectra(views, signals, pairs, bands, unit, reach)
        samples, rows = signals.shape[-1] / stretch, limits.flatten().to(sums[0].energy.dtype)
        if self.training or not signals.is_cpu or torch.compiler.is_compiling():  # these may not look at the limits
            odds = self._odds(sums, rows, reach, samples)
        else:
            odds = rows.new_zeros(len(rows), 2 * reach + 1, 2)
            for some, needed in _by_reach(rows + Head.MARGIN, reach):
                parts = [view.select(part, some, needed) for view, part in zip(views, sums, strict=True)]
                odds[some, reach - needed : reach + needed + 1] = self._odds(parts, rows[some], needed, samples)
        return within_limits(odds, rows, max_lag).unflatten(0, limits.shape)

    def _odds(self, sums: list[CrossSpectra], limits: Tensor, reach: int, samples: float) -> Tensor:
        excess = max(1, samples / LONGEST)
        views = zip((self.long, self.short), sums, strict=True)
        correlations = torch.cat([view.correlations(part, reach, excess) for view, part in views], 1)
        if self.training:
            return self.head(correlations, limits, samples / excess)
        # The head reads a pair in the order that its signals choose, so that swapping them mirrors the answer.
        order = _order(correlations.detach()[:, 0], limits)[:, None, None]
        odds = self.head(correlations.where(order >= 0, correlations.flip(-1)), limits, samples / excess)
        return odds.lerp(odds.flip(1), (1 - order) / 2)

    def loss_terms(self, batch: Batch) -> dict[str, Tensor]:
        _, odds, target = self._answer(batch)
        return {"cross_entropy": _cross_entropy(odds, target, batch[3].flatten()).mean()}

    def assess(self, batch: Batch) -> Assessment:
        lags, odds, target = self._answer(batch)
        response = odds.logsumexp(-1).softmax(-1)
        errors = (lags[response.argmax(-1)] - batch[1].flatten()).abs()
        metrics = {
            "miss": (errors > NEAR * RATE).float(),
            "cross_entropy": _cross_entropy(odds, target, batch[3].flatten()),
        }
        return Assessment(lags, response, target, errors, batch[2].flatten(), metrics=metrics)

    def _answer(self, batch: Batch) -> tuple[Tensor, Tensor, Tensor]:
        """Lags, log odds ``(rows, lags, 2)`` and targets ``(rows, lags)`` for ``simulation.pairs.Scenes``."""
        signals, delays, limits, _, bands = batch
        max_lag = _few_shapes(limits.max().item() + 1)
        odds = self(
            signals, all_pairs(signals.shape[1], signals.device), limits.view(len(signals), -1), bands, max_lag
        ).flatten(0, 1)
        lags = torch.arange(-max_lag - 1, max_lag + 2, dtype=signals.dtype, device=signals.device)
        bump = -((lags - delays.view(-1, 1)) / TARGET_WIDTH).square() / 2
        return lags, odds, bump.masked_fill(odds[..., 0] == IMPOSSIBLE, -math.inf).softmax(-1).nan_to_num()


def summed_spectra(
    views: Sequence[View], signals: Tensor, pairs: Tensor, bands: Tensor, unit: int, reach: int
) -> list[CrossSpectra]:
    """Each view's cross-spectra, summed over stretches of the length that it was trained on."""
    if signals.dtype in HALF_PRECISION:
        raise ValueError(f"This network's FFTs cannot run in {signals.dtype}. {PRECISION_REMEDY}")
    sums: list[CrossSpectra] = []
    stretch = unit / UNIT
    for segment in dsp.segments(signals, round(max(LONGEST, 4 * reach) * stretch), round(reach * stretch)).unbind(-2):
        length = segment.shape[-1]
        taper = dsp.taper(length, min(EDGE * stretch, length / 8), segment)
        tapered = (segment - segment.mean(-1, keepdim=True)) * taper
        more = [view(tapered, pairs, bands, unit, reach) for view in views]
        sums = [CrossSpectra(*map(torch.add, *both)) for both in zip(sums, more, strict=True)] if sums else more
    return sums


def long_view(channels: int) -> View:
    return View(12 * UNIT, 3 * UNIT, channels, [(1, 1), (2, 1), (4, 3)], weigh_bins=True)


def _order(correlations: Tensor, limits: Tensor) -> Tensor:
    """1 or -1 for each row, by the sign of its odd part where that is largest; 0 for two channels that are the same."""
    reach = correlations.shape[-1] // 2
    inside = torch.arange(reach + 1, device=limits.device) <= limits[:, None] + 1
    after, before = correlations[:, reach:] * inside, correlations[:, : reach + 1].flip(-1) * inside
    odd = after - before
    largest = odd.gather(-1, odd.abs().argmax(-1, keepdim=True))[:, 0]
    return (largest / (ROUNDING * after.abs().amax(-1) + 1e-30)).clamp(-1, 1)


def _by_reach(needs: Tensor, reach: int) -> Iterator[tuple[Tensor, int]]:
    """Groups of rows that need about as many lags either side of 0, each with a number of lags that serves it."""
    needs, order = needs.sort(descending=True)
    start = 0
    while start < len(order):
        needed = min(reach, _few_shapes(needs[start].item()))
        stop = start + max(1, HEAD_LAGS * torch.get_num_threads() // needed)
        yield order[start:stop], needed
        start = stop


def _few_shapes(lags: float) -> int:
    """``lags``, rounded up to one of five numbers an octave, since a CPU compiles each convolution once a shape."""
    return math.ceil(2 ** (math.ceil(5 * math.log2(lags)) / 5))


def _cross_entropy(odds: Tensor, target: Tensor, polarities: Tensor) -> Tensor:
    """Over every lag and polarity, and the outcome "unrelated", whose log odds are 0 and whose target has no mass."""
    like, opposite = odds.unbind(-1)
    polarities = polarities[:, None]
    known = like.where(polarities > 0, opposite).where(polarities != 0, torch.logaddexp(like, opposite))
    return F.softplus(odds.flatten(1).logsumexp(-1)) - (target * known).sum(-1)
