"""A low band in a fast recording is correlated at a lower rate, which spares most of the lags."""

import math

from torch import Tensor
from torch.nn import functional

from tdoanet import dsp
from tdoanet.estimators.checks import condition
from tdoanet.estimators.transform import FEW_LAGS, edge_taper
from tdoanet.inputs import Band
from tdoanet.networks.base import resample

TOP = 0.4  # cycles a sample, at which the band then ends
LEAST_GAIN = 1.4  # times fewer samples, which pay for the resampling


def decimated(signals: Tensor, sample_rate: float, band: Band, max_delay: float) -> tuple[Tensor, float]:
    """``(..., samples)`` and their rate: as they are, or with a few lags left at least and the same ``band``."""
    samples, top = signals.shape[-1], band[1] if band and band[1] > 0 and not signals.is_complex() else math.inf
    gain = min(TOP * sample_rate / top, min(max_delay * sample_rate, samples) / FEW_LAGS)
    if gain < LEAST_GAIN:
        return signals, sample_rate
    signals, alive = condition(signals)
    signals = signals * edge_taper(samples, signals)
    size = dsp.fast_length(samples)
    fewer = dsp.fast_length(math.ceil(size / gain))
    signals = resample(functional.pad(signals, (0, size - samples)), fewer)[..., : math.ceil(samples * fewer / size)]
    return signals if alive is None else signals * alive[..., None], sample_rate * fewer / size
