"""What a fit's residuals say of its own noise and priors: the updates of calibration, pooling and smoothing.

A prior's width follows MacKay's (1992) evidence maximisation, width² = Σ residual² / Σ γ, where γ is the share of a
row's variance that the other terms took away. The noise follows the residuals down, so a Cauchy loss starts as wide as
least squares and narrows by itself.
"""

import math

import numpy as np
import torch
from torch import Tensor

MEDIAN_DEVIATE = 0.6745  # the median of the size of a standard normal variable
FASTEST_SHRINKING = 0.5  # of the noise in one step, so that good arrivals are not left behind as outliers
GUESS_SPREAD = 2.0  # the standard deviation of the logarithm of a width's first guess


def learned_noise(before: float, sizes: np.ndarray, weights: np.ndarray, spare: float) -> float:
    """From the weighted median of the residuals' ``sizes``, leaving out as many as the fit could have made zero.

    ``spare`` is the weight of the others.
    """
    order = sizes.argsort()
    ranks = weights[order].cumsum()
    middle = min(ranks.searchsorted(ranks[-1] - max(spare, 0) / 2), len(sizes) - 1)
    return max(float(sizes[order[middle]]) / MEDIAN_DEVIATE, FASTEST_SHRINKING * before)


def learned_width(squares: float, determined: float, guess: float) -> float:
    """From the sums of a prior's squared residuals and of their γ. It is drawn toward the ``guess``."""
    low, high = -20.0, 20.0
    while high - low > 1e-3:  # the slope of the log evidence in log(width / guess) falls steadily
        middle = (low + high) / 2
        rising = squares / guess**2 * math.exp(-2 * middle) > determined + middle / GUESS_SPREAD**2
        low, high = (middle, high) if rising else (low, middle)
    return guess * math.exp(low)


def evidence(information: Tensor, pull: Tensor, widths: Tensor) -> Tensor:
    """Twice the log of the Bayes factor against zeros, for parameters drawn from a normal prior of each of ``widths``.

    Without that prior, their normal equations are information · x = pull.
    """
    strength, axes = torch.linalg.eigh(information)
    strength, variances = strength.clamp(min=0), widths.unsqueeze(1) ** 2
    return ((pull @ axes) ** 2 / (strength + 1 / variances) - (strength * variances).log1p()).sum(1)
