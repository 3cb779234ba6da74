"""95% intervals for figures over windows that share rooms or files, by the Bayesian bootstrap (Rubin, 1981).

Windows of one room fail together, so each draw weighs whole groups. Every method gets the same weights, which makes
their differences paired. Several trainings of one method are weighed likewise, so that the interval covers the seed.
"""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

DRAWS = 2000
LEVELS = (0.025, 0.975)
FEWEST_GROUPS = 8  # With fewer, their spread says too little, and the next smaller kind of group is used.


class Figure(NamedTuple):
    """A value, and what it is in each draw."""

    value: float
    draws: np.ndarray

    def minus(self, other: "Figure") -> "Figure":
        with np.errstate(invalid="ignore"):  # medians may both be infinite
            return Figure(self.value - other.value, self.draws - other.draws)

    @property
    def interval(self) -> tuple[float, float]:
        low, high = np.quantile(self.draws, LEVELS, method="nearest")
        return float(np.minimum(low, self.value)), float(np.maximum(high, self.value))

    def columns(self, name: str) -> dict[str, float]:
        return dict(zip((name, f"{name}_low", f"{name}_high"), (self.value, *self.interval), strict=True))


class Bootstrap:
    """For items in these ``groups``. Values are ``(items,)``, or ``(trainings, items)``."""

    def __init__(self, groups: Sequence[object] | np.ndarray) -> None:
        _, self.groups, self.sizes = np.unique(np.asarray(groups), return_inverse=True, return_counts=True)
        random = np.random.default_rng(0)
        self.weights = random.standard_exponential((DRAWS, len(self.sizes)), np.float32)
        # Jeffreys's prior is half a group of each outcome. Without it, a share of 0 would have no error.
        self.prior = random.standard_gamma(0.5, (2, DRAWS)) * self.sizes.mean()

    def share(self, values: np.ndarray) -> Figure:
        values = np.atleast_2d(values).astype(float)
        sums = np.stack([np.bincount(self.groups, one) for one in values], 1)
        hits = (self.weights @ sums * self._trainings(len(values))).sum(1)
        return Figure(float(values.mean()), (hits + self.prior[0]) / (self.weights @ self.sizes + self.prior.sum(0)))

    def median(self, values: np.ndarray) -> Figure:
        values = np.atleast_2d(values)
        training, item = np.divmod(order := values.argsort(None), values.shape[1])
        ranked, groups, draws = values.ravel()[order], self.groups[item], []
        for weights, trainings in zip(self.weights, self._trainings(len(values)), strict=True):
            totals = (weights[groups] * trainings[training]).cumsum()
            draws.append(ranked[totals.searchsorted(totals[-1] / 2)])
        return Figure(float(np.median(values)), np.array(draws))

    @staticmethod
    def _trainings(count: int) -> np.ndarray:
        return np.random.default_rng(count).dirichlet(np.ones(count), DRAWS)


def widest_groups(*kinds: Sequence[object] | np.ndarray) -> np.ndarray:
    """The first of these groupings that has enough groups, or else the last."""
    return np.asarray(next((kind for kind in kinds if len(np.unique(np.asarray(kind))) >= FEWEST_GROUPS), kinds[-1]))
