"""A response in which some pairs take a second method's answer."""

from dataclasses import dataclass

from torch import Tensor

from tdoanet.estimators.response import Peak, Response


@dataclass(frozen=True)
class Blend:
    """``second`` answers only ``rows`` of the batch, and prevails where ``wins``, ``(rows, pairs)``, is true."""

    first: Response
    second: Response
    rows: Tensor
    wins: Tensor
    peak: Peak

    @property
    def step(self) -> float:
        return self.first.step

    def best(self) -> Peak:
        return self.peak

    def near(self, guess: Tensor) -> tuple[Tensor, Tensor]:
        (delay, std), (other_delay, other_std) = self.first.near(guess), self.second.near(guess[self.rows])
        return merge(delay, other_delay, self.rows, self.wins), merge(std, other_std, self.rows, self.wins)

    def curves(self) -> tuple[Tensor, Tensor]:
        (response, evidence), (other_response, other_evidence) = self.first.curves(), self.second.curves()
        wins = self.wins[..., None]
        return merge(response, other_response, self.rows, wins), merge(evidence, other_evidence, self.rows, wins)


def blend(first: Response, peak: Peak, second: Response, other: Peak, rows: Tensor, wins: Tensor) -> Blend:
    """Join two responses whose best peaks are already known."""
    return Blend(first, second, rows, wins, Peak(*(merge(*both, rows, wins) for both in zip(peak, other, strict=True))))


def merge(whole: Tensor, some: Tensor, rows: Tensor, wins: Tensor) -> Tensor:
    return whole.index_copy(0, rows, some.to(whole.dtype).where(wins, whole[rows]))
