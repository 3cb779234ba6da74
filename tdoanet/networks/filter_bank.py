"""A learned bank of matched filters that measures the delay between two chirps, wherever they start.

Filter ``k`` scores each onset ``o`` of each channel as a Gaussian log-likelihood ratio would,
``s[k, o] = (w_k · x[o:] − |w_k|² / 2) / σ² + b_k``, with ``σ²`` read off the signal. Both channels hold the same
chirp, so the filter and the first onset are summed out:

    P(τ) ∝ Σ_k Σ_o exp(s2[k, o] + s1[k, o + τ]).

The filters start as noise. The cross-entropy of that distribution alone lets the first few take over and starves the
rest, so a second term clusters the reference channels into equal shares and draws each filter toward its own.
"""

import math

import torch
from torch import Tensor, nn

from tdoanet.networks.base import Batch
from tdoanet.networks.chirp import ChirpNetwork, is_known_level, join_orders, noise_variance

SCORE_RANGE = 40.0  # scores further below the best are raised to this, so that products of two stay normal floats
LEAD_IN = 8  # taps before a filter's chirp, with which it can learn to sharpen the onset
EARLY = 8  # samples before the frame at which an onset is still tried, since a filter may fit best a little early
BALANCING_ROUNDS = 3  # of Sinkhorn's iteration, which evens out the filters' shares of a batch
DETECTION = 4.5  # standard deviations; noise alone takes some filter past this in under 1% of frames


class ChirpFilterBank(ChirpNetwork):
    """Responds with the probability of each lag.

    Args:
        filters: How many filters there are.
        taps: Each filter's length, in samples.
        max_onset: The latest start of the earlier chirp, in samples.
        clustering: The weight of the clustering term. It needs reference chirps that start with the frame.
        delay_share: The share of each batch that the cross-entropy, which costs far more, is taken over.
        frame: Samples a channel.
        sample_rate: Hertz.
        max_lag: The largest delay, in samples.
    """

    def __init__(
        self,
        filters: int = 128,
        taps: int = 312,
        max_onset: int = 119,
        clustering: float = 5.0,
        delay_share: float = 0.0625,
        frame: int = 704,
        sample_rate: float = 16000.0,
        max_lag: int = 400,
    ) -> None:
        super().__init__(frame=frame, sample_rate=sample_rate, max_lag=max_lag)
        if not (filters >= 1 and 1 <= taps <= frame and max_onset >= 0 and clustering >= 0 and 0 < delay_share <= 1):
            raise ValueError(
                f"filters must be at least 1, taps from 1 to {frame}, max_onset and clustering at least 0, and "
                f"delay_share above 0 and at most 1, got {filters}, {taps}, {max_onset}, {clustering}, {delay_share}."
            )
        self.onsets, self.clustering, self.delay_share = EARLY + max_onset + 1, clustering, delay_share
        self.filters = nn.Parameter(0.01 * torch.randn(filters, taps))
        self.biases = nn.Parameter(torch.zeros(filters, 1))
        self.log_variance = nn.Parameter(torch.tensor([0.0, -2.0]))  # σ² is linear in the measured noise

    def respond(self, signals: Tensor) -> tuple[Tensor, Tensor]:
        log_weights, shares = self._log_weights(signals)
        return log_weights.softmax(-1), shares

    def loss_terms(self, batch: Batch) -> dict[str, Tensor]:
        signals, delays = batch
        starts = nn.functional.pad(signals[:, 1], (LEAD_IN, 0))[:, : self.filters.shape[-1]]
        misfits = (starts.square().sum(-1, keepdim=True) + self.filters.square().sum(-1)) / 2 - starts @ self.filters.T
        shares = (-misfits.detach()).log_softmax(1)
        for _ in range(BALANCING_ROUNDS):
            shares = shares.log_softmax(0).log_softmax(1)
        some = math.ceil(self.delay_share * len(delays))
        return {
            "cross_entropy": nn.functional.cross_entropy(self._log_weights(signals[:some])[0], delays[:some]),
            "clustering": self.clustering * (shares.exp() * misfits).sum(1).mean(),
        }

    def signed_log_probability(self, signals: Tensor) -> tuple[Tensor, Tensor]:
        given, swapped = (self._log_weights(order)[0] for order in (signals, signals.flip(-2)))
        norms = self.filters.norm(dim=-1)
        outputs = self._filter(signals.flatten(0, 1), self.onsets + self.max_lag).amax(-1) / norms
        matches, best = outputs.unflatten(0, (-1, 2)).max(-1)
        heard = (matches > DETECTION * noise_variance(signals).sqrt()).all(-1)
        return join_orders(given, swapped), heard & is_known_level((matches / norms[best]).amax(-1))

    def _log_weights(self, signals: Tensor) -> tuple[Tensor, Tensor]:
        """``log P(τ)`` before it is normalised, and each filter's share of the best scores."""
        slope, floor = self.log_variance.exp()
        gain = 1 / (slope * noise_variance(signals).mean(-1) + floor)[:, None, None]
        offsets = 2 * self.biases - gain * self.filters.square().sum(-1, keepdim=True)
        reference = gain * self._filter(signals[:, 1], self.onsets)
        delayed = gain * self._filter(signals[:, 0], self.onsets + self.max_lag)
        # Each factor's largest value is taken out before exp and put back after log.
        reference_top, delayed_top = (part.detach().amax(-1, keepdim=True) for part in (reference, delayed))
        tops = reference_top + delayed_top + offsets
        top = tops.detach().amax(-2, keepdim=True)
        first = (reference - reference_top + (tops - top)).clamp(min=-SCORE_RANGE).exp()
        joint = first.mT @ (delayed - delayed_top).clamp(min=-SCORE_RANGE).exp()  # (batch, o, o + τ)
        # With rows one longer, each diagonal becomes a column.
        sheared = nn.functional.pad(joint.flatten(1), (0, self.onsets)).unflatten(1, (self.onsets, -1))
        return sheared.sum(1)[:, : self.max_lag + 1].log() + top[:, 0], tops.detach()[..., 0].softmax(-1)

    def _filter(self, channel: Tensor, onsets: int) -> Tensor:
        """``(batch, filters, onsets)`` from ``(batch, frame)``, which counts as silent outside the frame."""
        taps, before = self.filters.shape[-1], EARLY + LEAD_IN
        padded = nn.functional.pad(channel, (before, onsets + taps - 1 - before - self.frame))
        return nn.functional.conv1d(padded[:, None], self.filters[:, None])
