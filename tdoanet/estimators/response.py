"""What every estimator is given, and what it gives back."""

from dataclasses import dataclass, replace
from typing import NamedTuple, Protocol

from torch import Tensor

INVERTED_LOG_ODDS = -2.0  # before any evidence, about one pair in eight is taken to be wired in opposite polarity
LONE_PEAK = 0.999999  # exactly this confidence marks a sharp peak with no rival, which needs no further test


@dataclass(frozen=True)
class Job:
    """Checked input. Lags are in samples, and frequencies in cycles a sample."""

    signals: Tensor  # (batch, sensors, samples), finite
    sample_rate: float  # Hz
    pairs: Tensor  # (pairs, 2)
    limits: Tensor  # (batch, pairs), float64: the largest |lag| to consider
    max_lag: int  # no limit in the whole call is larger
    band: tuple[float, float] | None
    recorded: Tensor | None = None  # the signals before their offsets and levels were removed

    def select(self, rows: Tensor | slice) -> "Job":
        return replace(self, signals=self.signals[rows], limits=self.limits[rows], recorded=None)


class Peak(NamedTuple):
    """The chosen peak of each response, as in ``Delays`` but in samples. Each field is ``(batch, pairs)``."""

    delay: Tensor
    std: Tensor
    confidence: Tensor
    polarity: Tensor
    valid: Tensor


class Response(Protocol):
    """How well each lag fits each pair of a job."""

    @property
    def step(self) -> float:
        """Samples from one lag of ``curves`` to the next."""

    def best(self) -> Peak:
        """The likeliest peak within the limits."""

    def near(self, guess: Tensor) -> tuple[Tensor, Tensor]:
        """The delay and std of the peak at or beside each ``(batch, pairs)`` guess."""

    def curves(self) -> tuple[Tensor, Tensor]:
        """The response and the evidence of ``Delays``, each ``(batch, pairs, lags)`` with lag 0 in the middle."""


@dataclass(frozen=True)
class Capped:
    """A response whose evidence is scaled down, where need be, to peak at ``ceiling``: ``(batch, pairs)`` nats."""

    response: Response
    ceiling: Tensor

    @property
    def step(self) -> float:
        return self.response.step

    def best(self) -> Peak:
        return self.response.best()

    def near(self, guess: Tensor) -> tuple[Tensor, Tensor]:
        return self.response.near(guess)

    def curves(self) -> tuple[Tensor, Tensor]:
        response, evidence = self.response.curves()
        if self.ceiling.isinf().all():
            return response, evidence
        factor = (self.ceiling[..., None] / evidence.detach().amax(-1, keepdim=True).clamp(min=1e-6)).clamp(1e-12, 1)
        return response, evidence.minimum(evidence * factor.to(evidence.dtype))
