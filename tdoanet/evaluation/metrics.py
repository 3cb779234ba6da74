"""How a delay estimator's answers are judged."""

from collections.abc import Mapping

import torch
from torch import Tensor


def q_kl(response: Tensor, target: Tensor) -> Tensor:
    """Equations 6 and 7 of Houégnigan et al., over the last axis: ``|Σ p · log(p + 1) − p · log(r + 1)|``.

    Negative values of the response ``p`` count as zero. The measure is small for any response near zero, right or
    wrong, so rank estimators by their error.

    >>> target = torch.tensor([0.0, 1.0, 0.0])
    >>> q_kl(target, target), q_kl(torch.tensor([1.0, 0.0, 0.0]), target)
    (tensor(0.), tensor(0.6931))
    """
    response = response.clamp(min=0)
    return (response * (response.log1p() - target.log1p())).sum(-1).abs()


class Tally:
    """Running means of named values, and the spread of ``"error"``, over batches on the values' last axis."""

    def __init__(self) -> None:
        self.sums: dict[str, Tensor] = {}

    def add(self, error: Tensor, others: Mapping[str, Tensor]) -> None:
        error = error.double()
        values = {"count": torch.ones_like(error), "error_mean": error, "square": error**2, **others}
        for name, value in values.items():
            self.sums[name] = self.sums.get(name, 0) + value.double().sum(-1)

    def means(self) -> dict[str, Tensor]:
        """``error_mean``, ``error_std``, and the mean of each other value."""
        means = {name: total / self.sums["count"] for name, total in self.sums.items() if name != "count"}
        means["error_std"] = (means.pop("square") - means["error_mean"] ** 2).clamp(min=0).sqrt()
        return means
