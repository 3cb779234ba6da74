"""From windows of signals to each source's arrivals, with one estimator: estimate, vote, search, match."""

import math
from dataclasses import dataclass, replace
from typing import NamedTuple

import torch
from torch import Tensor

from tdoanet.estimators import Delays, estimate_delays
from tdoanet.localize.layout import Band, Layout
from tdoanet.localize.matching import Arrivals, match_arrivals, with_heard
from tdoanet.localize.search import APART, search
from tdoanet.localize.separation import COMPACT
from tdoanet.localize.votes import Votes, cast_votes, tempered, without

MOST_LAGS = 2**26  # over all pairs of one window: about 2 GB to search
CLEAR = 0.9  # the pairs' mean confidence in the chosen peaks, from which the paths count as direct
PATH_SHARE = 0.8  # of the path error: that of an onset, and of a waveform when nothing can check it
CHECKED = 0.25  # what is left of that share with each spare sensor, whose residual shows the real error
CLEAR_CHECKS = 2  # spare sensors that clear peaks are worth
COMPACT_ERROR = 0.1  # samples: echoes that a compact array cannot resolve shift its peaks by this much
FEW_SPARE = 4  # with fewer spare sensors than this, one that heard nothing casts doubt on the others


@dataclass(frozen=True)
class Listener:
    """How to turn signals into evidence."""

    sample_rate: float
    method: str | torch.nn.Module
    band: Band

    def using(self, method: str) -> "Listener":
        return replace(self, method=method)

    def delays(self, signals: Tensor, limits: Tensor | float, response: bool = True) -> Delays:
        return estimate_delays(
            signals, self.sample_rate, method=self.method, max_delay=limits, band=self.band, response=response
        )

    def votes(self, signals: Tensor, layout: Layout) -> tuple[Delays, Votes]:
        delays = self.delays(signals, layout.limits)
        assert delays.evidence is not None
        assert delays.lags is not None
        step = float(delays.lags[1] - delays.lags[0])
        return delays, cast_votes(tempered(delays.evidence, layout.limits / step), step, layout)

    def is_compact(self, layout: Layout) -> Tensor:
        return layout.crossing * self.sample_rate <= COMPACT


class Heard(NamedTuple):
    """`Found` and `Arrivals` together. Every field starts with the axes ``(batch, sources)``."""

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


def listen(signals: Tensor, listener: Listener, layout: Layout, sources: int) -> Heard:
    """The sources in ``(batch, sensors, samples)``, one after another, each with the peaks of those before it gone."""
    delays, votes = listener.votes(signals, layout)
    onset, auto = listener.method == "onset", listener.method == "auto"
    compact = listener.is_compact(layout) & (not signals.is_complex())
    heard: list[Heard] = []
    for source in range(sources):
        taken = [earlier.times.detach() for earlier in heard]
        if source == 1 and auto:  # the network attends to one source
            delays, votes = listener.using("scot").votes(signals, layout)
        if taken:
            votes = without(votes, taken[-1], layout)
        found = search(votes, layout)
        arrivals = match_arrivals(delays, votes, layout, found.position)
        for earlier in taken:  # what is left of a source's peaks is no new source
            again = alike(arrivals.times, earlier, APART * layout.tolerance + votes.step)
            arrivals = arrivals._replace(times=arrivals.times.masked_fill(again[:, None], math.nan))

        spare = (arrivals.times.isfinite().sum(-1) - layout.unknowns).clamp(min=0)
        clear = (arrivals.clarity > CLEAR) & (not onset)
        checks = spare.double() * (not onset) + CLEAR_CHECKS * clear
        checks = checks.where(clear | ~layout.outdoors, checks / 2)  # an echo that is taken for the sound may fit well
        path = PATH_SHARE * CHECKED**checks * layout.path_error + compact * (COMPACT_ERROR / listener.sample_rate)
        noisy = _only_noise(signals, listener, layout, arrivals, clear & (spare < FEW_SPARE))
        arrivals = arrivals._replace(live=arrivals.live & ~noisy)
        heard.append(Heard(*found, *arrivals, path, torch.full_like(clear, onset)))
    return Heard(*(torch.stack(field, 1) for field in zip(*heard, strict=True)))


def alike(times: Tensor, others: Tensor, margin: Tensor) -> Tensor:
    """Whether two sets of ``(batch, sensors)`` arrivals differ by less than ``margin`` wherever both have one."""
    gaps = (times - others).detach()
    return ~((gaps - gaps.nanmean(-1, keepdim=True)).abs() > margin[:, None]).any(-1)


def _only_noise(signals: Tensor, listener: Listener, layout: Layout, arrivals: Arrivals, wanted: Tensor) -> Tensor:
    """In the ``wanted`` rows, the sensors that share nothing with those that heard, however wrong their clocks."""
    heard = arrivals.times.isfinite()
    deaf = arrivals.live & ~arrivals.elsewhere & ~heard & wanted[:, None]
    rows = deaf.any(-1).nonzero()[:, 0]
    if len(rows):
        longest = min(signals.shape[-1], MOST_LAGS // (2 * len(layout.pairs))) / listener.sample_rate
        shared = listener.using("phat").delays(signals[rows].detach(), longest, response=False).valid
        partners = with_heard(heard[rows], layout)
        deaf[rows] &= (shared[..., None] * partners).sum(1) < partners.sum(1) / 2
    return deaf
