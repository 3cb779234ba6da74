"""From windows of signals to each source's arrivals, with one estimator: estimate, vote, search, match."""

import math
from dataclasses import dataclass, replace
from typing import NamedTuple

import torch
from torch import Tensor

from tdoanet.estimators import Delays, estimate_delays
from tdoanet.inputs import Band
from tdoanet.localize.association import Association, associate, with_heard
from tdoanet.localize.geometry import Geometry
from tdoanet.localize.grid_search import APART, grid_search
from tdoanet.localize.likelihood import Likelihoods, pair_likelihoods, tempered, without
from tdoanet.localize.separation import COMPACT

MOST_LAGS = 2**26  # over all pairs of one window: about 2 GB to search
CLEAR = 0.9  # the pairs' mean confidence in the chosen peaks, from which the paths count as direct
PATH_SHARE = 0.8  # of the path error: that of an onset, and of a waveform when nothing can check it
CHECKED = 0.25  # what is left of that share with each spare sensor, whose residual shows the real error
CLEAR_CHECKS = 2  # spare sensors that clear peaks are worth
COMPACT_ERROR = 0.1  # samples: echoes that a compact array cannot resolve shift its peaks by this much
FEW_SPARE = 4  # with fewer spare sensors than this, one that heard nothing casts doubt on the others


@dataclass(frozen=True)
class Estimator:
    """How to turn signals into evidence."""

    sample_rate: float
    method: str | torch.nn.Module
    band: Band

    def using(self, method: str) -> "Estimator":
        return replace(self, method=method)

    def delays(self, signals: Tensor, limits: Tensor | float, response: bool = True) -> Delays:
        return estimate_delays(
            signals, self.sample_rate, method=self.method, max_delay=limits, band=self.band, response=response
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
    """`Maximum` and `Association` together. Every field starts with the axes ``(batch, sources)``."""

    position: Tensor
    log_odds: Tensor
    rival: Tensor
    doubt: Tensor
    times: Tensor
    std: Tensor
    live: Tensor  # neither silent nor known to hold only noise
    elsewhere: Tensor
    clarity: Tensor
    path: Tensor  # seconds: an arrival's std from what the peaks cannot show
    onset: Tensor  # whether onsets gave the answer


def measure(signals: Tensor, estimator: Estimator, geometry: Geometry, sources: int) -> Measurement:
    """The sources in ``(batch, sensors, samples)``, one after another, each with the peaks of those before it gone."""
    delays, likelihoods = estimator.likelihoods(signals, geometry)
    onset, auto = estimator.method == "onset", estimator.method == "auto"
    compact = estimator.is_compact(geometry) & (not signals.is_complex())
    heard: list[Measurement] = []
    for source in range(sources):
        taken = [earlier.times.detach() for earlier in heard]
        if source == 1 and auto:  # the network attends to one source
            delays, likelihoods = estimator.using("scot").likelihoods(signals, geometry)
        if taken:
            likelihoods = without(likelihoods, taken[-1], geometry)
        found = grid_search(likelihoods, geometry)
        arrivals = associate(delays, likelihoods, geometry, found.position)
        for earlier in taken:  # what is left of a source's peaks is no new source
            again = alike(arrivals.times, earlier, APART * geometry.tolerance + likelihoods.step)
            arrivals = arrivals._replace(times=arrivals.times.masked_fill(again[:, None], math.nan))

        spare = (arrivals.times.isfinite().sum(-1) - geometry.unknowns).clamp(min=0)
        clear = (arrivals.clarity > CLEAR) & (not onset)
        checks = spare.double() * (not onset) + CLEAR_CHECKS * clear
        checks = checks.where(
            clear | ~geometry.outdoors, checks / 2
        )  # an echo that is taken for the sound may fit well
        path = PATH_SHARE * CHECKED**checks * geometry.path_error + compact * (COMPACT_ERROR / estimator.sample_rate)
        noisy = _only_noise(signals, estimator, geometry, arrivals, clear & (spare < FEW_SPARE))
        arrivals = arrivals._replace(live=arrivals.live & ~noisy)
        heard.append(Measurement(*found, *arrivals, path, torch.full_like(clear, onset)))
    return Measurement(*(torch.stack(field, 1) for field in zip(*heard, strict=True)))


def alike(times: Tensor, others: Tensor, margin: Tensor) -> Tensor:
    """Whether two sets of ``(batch, sensors)`` arrivals differ by less than ``margin`` wherever both have one."""
    gaps = (times - others).detach()
    return ~((gaps - gaps.nanmean(-1, keepdim=True)).abs() > margin[:, None]).any(-1)


def _only_noise(
    signals: Tensor, estimator: Estimator, geometry: Geometry, arrivals: Association, wanted: Tensor
) -> Tensor:
    """In the ``wanted`` rows, the sensors that share nothing with those that heard, however wrong their clocks."""
    heard = arrivals.times.isfinite()
    deaf = arrivals.live & ~arrivals.elsewhere & ~heard & wanted[:, None]
    rows = deaf.any(-1).nonzero()[:, 0]
    if len(rows):
        longest = min(signals.shape[-1], MOST_LAGS // (2 * len(geometry.pairs))) / estimator.sample_rate
        shared = estimator.using("phat").delays(signals[rows].detach(), longest, response=False).valid
        partners = with_heard(heard[rows], geometry)
        deaf[rows] &= (shared[..., None] * partners).sum(1) < partners.sum(1) / 2
    return deaf
