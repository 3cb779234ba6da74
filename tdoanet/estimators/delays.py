"""The result of ``estimate_delays``."""

from collections.abc import Callable
from dataclasses import dataclass, field

import torch
from torch import Tensor

from tdoanet.inputs import Array, as_tensor


@dataclass(frozen=True)
class Delays:
    """The delay ``t_i - t_j`` of each pair ``(i, j)``. Fields are ``(..., pairs)`` unless noted.

    Attributes:
        delay: Seconds; positive when the signal reaches ``i`` later. NaN where a channel is silent or not finite.
        std: The spread within the chosen peak, in seconds.
        confidence: The probability that the true delay lies in the chosen peak.
        polarity: 1, or -1 where one channel is the other's negative.
        valid: False where the peak is no more than chance would give, or one delay does not describe the pair.
            ``delay`` is then still the best guess.
        pairs: ``(pairs, 2)`` sensor indices.
        lags: ``(lags,)`` seconds, with ``response=True``.
        response: ``(..., pairs, lags)``: a normalised correlation, or a network's probability of each lag.
        evidence: ``(..., pairs, lags)``: the log-likelihood ratio of a delay at each lag against unrelated channels;
            minus infinity past the pair's limit, and 0 for a dead channel.
        frequency_offset: For IQ, the hertz by which the signal lies higher at ``i`` than at ``j``; NaN where the pair
            shares none.
    """

    delay: Tensor
    std: Tensor
    confidence: Tensor
    polarity: Tensor
    valid: Tensor
    pairs: Tensor
    lags: Tensor | None = None
    response: Tensor | None = None
    evidence: Tensor | None = None
    frequency_offset: Tensor | None = None
    _near: Callable[[Tensor], tuple[Tensor, Tensor]] | None = field(default=None, repr=False, compare=False)

    def near(self, guess: Array) -> tuple[Tensor, Tensor]:
        """The delay and std of the peak at or beside each ``guess`` in seconds, whether or not it is the highest."""
        if self._near is None:
            raise ValueError("near() needs the whole response. Call estimate_delays with response=True.")
        return self._near(as_tensor(guess, "guess").detach().to(self.delay.device, torch.float64).expand_as(self.delay))
