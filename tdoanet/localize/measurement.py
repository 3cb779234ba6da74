"""From windows of signals to each source's arrivals, with one estimator: estimate, search, associate."""

import math
from dataclasses import dataclass, replace
from typing import NamedTuple

import torch
from torch import Tensor

from tdoanet.estimators import Delays, estimate_delays
from tdoanet.estimators.common_mode import COMPACT
from tdoanet.inputs import Band
from tdoanet.localize.association import associate
from tdoanet.localize.geometry import Geometry
from tdoanet.localize.grid_search import APART, grid_search
from tdoanet.localize.likelihood import Likelihoods, pair_likelihoods, tempered, without

MOST_LAGS = 2**26  # over all pairs of one window: about 2 GB to search
COMPACT_ERROR = 0.1  # samples: echoes that a compact array cannot resolve shift its peaks by this much


@dataclass(frozen=True)
class Estimator:
    """How to turn signals into likelihoods."""

    sample_rate: float
    method: str | torch.nn.Module
    band: Band
    centre_frequency: float | None = None
    max_offset: float | None = None

    def using(self, method: str) -> "Estimator":
        return replace(self, method=method)

    def delays(self, signals: Tensor, limits: Tensor | float) -> Delays:
        return estimate_delays(
            signals,
            self.sample_rate,
            method=self.method,
            max_delay=limits,
            band=self.band,
            response=True,
            centre_frequency=self.centre_frequency,
            max_offset=self.max_offset,
            keep_common=True,
            strict=False,
        )

    def likelihoods(self, signals: Tensor, geometry: Geometry) -> tuple[Delays, Likelihoods]:
        delays = self.delays(signals, geometry.limits)
        assert delays.evidence is not None
        assert delays.lags is not None
        step = float(delays.lags[1] - delays.lags[0])
        return delays, pair_likelihoods(tempered(delays.evidence, geometry.limits / step), step, geometry)

    def is_compact(self, geometry: Geometry) -> Tensor:
        return geometry.crossing * self.sample_rate <= COMPACT


class Measurement(NamedTuple):
    """The fields of `Maximum` and `Association`. Each starts with the axes ``(batch, sources)``."""

    position: Tensor
    log_odds: Tensor
    second_mode: Tensor
    other_probability: Tensor
    times: Tensor
    std: Tensor
    live: Tensor
    mistimed: Tensor
    clarity: Tensor
    coherence: Tensor
    onset: Tensor  # whether onsets gave the answer


def measure(signals: Tensor, estimator: Estimator, geometry: Geometry, sources: int) -> Measurement:
    """The sources in ``(batch, sensors, samples)``, one after another, each with the peaks of those before it gone."""
    delays, likelihoods = estimator.likelihoods(signals, geometry)
    onset = torch.full((len(signals),), estimator.method == "onset", device=signals.device)
    least_std = (estimator.is_compact(geometry) & (not signals.is_complex())) * (COMPACT_ERROR / estimator.sample_rate)
    found: list[Measurement] = []
    for source in range(sources):
        taken = [earlier.times.detach() for earlier in found]
        if source == 1 and estimator.method == "auto":  # the network attends to one source
            delays, likelihoods = estimator.using("scot").likelihoods(signals, geometry)
        if taken:
            likelihoods = without(likelihoods, taken[-1], geometry)
        maximum = grid_search(likelihoods, geometry)
        arrivals = associate(delays, likelihoods, geometry, maximum.position)
        for earlier in taken:  # what is left of a source's peaks is no new source
            again = alike(arrivals.times, earlier, APART * geometry.tolerance + likelihoods.step)
            arrivals = arrivals._replace(times=arrivals.times.masked_fill(again[:, None], math.nan))
        arrivals = arrivals._replace(std=arrivals.std.hypot(least_std[:, None]))
        found.append(Measurement(*maximum, *arrivals, onset))
    return Measurement(*(torch.stack(field, 1) for field in zip(*found, strict=True)))


def alike(times: Tensor, others: Tensor, margin: Tensor) -> Tensor:
    """Whether two sets of ``(batch, sensors)`` arrivals differ by less than ``margin`` wherever both have one."""
    gaps = (times - others).detach()
    return ~((gaps - gaps.nanmean(-1, keepdim=True)).abs() > margin[:, None]).any(-1)
