"""What every estimator is given, and what it gives back."""

from dataclasses import dataclass, replace
from typing import NamedTuple, Protocol

from torch import Tensor

INVERTED_LOG_ODDS = -2.0  # before any evidence, about one pair in eight is taken to be wired in opposite polarity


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
    settled: Tensor  # sharp and with no rival, so that it needs no further test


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
class Amended:
    """A response with the best peaks that later steps gave it, and what else those changed.

    Attributes:
        second: another method's response to some rows of the batch, those rows, and ``(rows, pairs)`` where it wins.
        polished: ``(batch, pairs)``, where ``peak`` is more precise than the response itself can tell.
        ceiling: ``(batch, pairs)`` nats, to which the evidence is scaled down where it is higher.
    """

    first: Response
    peak: Peak
    second: tuple[Response, Tensor, Tensor] | None = None
    polished: Tensor | None = None
    ceiling: Tensor | None = None

    def blended(self, second: Response, other: Peak, rows: Tensor, wins: Tensor) -> "Amended":
        """With a ``second`` response, whose best peaks are ``other``."""
        peak = Peak(*(merge(*both, rows, wins) for both in zip(self.peak, other, strict=True)))
        return replace(self, peak=peak, second=(second, rows, wins))

    @property
    def step(self) -> float:
        return self.first.step

    def best(self) -> Peak:
        return self.peak

    def near(self, guess: Tensor) -> tuple[Tensor, Tensor]:
        delay, std = self.first.near(guess)
        if self.second is not None:
            second, rows, wins = self.second
            delay, std = (merge(*both, rows, wins) for both in zip((delay, std), second.near(guess[rows]), strict=True))
        if self.polished is None:
            return delay, std
        same = self.polished & ((delay - self.peak.delay).abs() < 0.5)
        return self.peak.delay.where(same, delay), self.peak.std.where(same, std)

    def curves(self) -> tuple[Tensor, Tensor]:
        response, evidence = curves = self.first.curves()
        if self.second is not None:
            second, rows, wins = self.second
            both = zip(curves, second.curves(), strict=True)
            response, evidence = (merge(ours, theirs, rows, wins[..., None]) for ours, theirs in both)
        if self.ceiling is None or self.ceiling.isinf().all():
            return response, evidence
        factor = (self.ceiling[..., None] / evidence.detach().amax(-1, keepdim=True).clamp(min=1e-9)).clamp(1e-12, 1)
        return response, evidence.minimum(evidence * factor.to(evidence.dtype))


def merge(whole: Tensor, some: Tensor, rows: Tensor, wins: Tensor) -> Tensor:
    """``whole``, with ``some`` in those of its ``rows`` and columns where that ``wins``."""
    return whole.index_copy(0, rows, some.to(whole.dtype).where(wins, whole[rows]))
