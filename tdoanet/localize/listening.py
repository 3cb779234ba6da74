"""From windows of signals to each source's arrivals: estimate, vote, search, match."""

import math
from collections.abc import Iterator
from dataclasses import dataclass, replace
from typing import NamedTuple

import torch
from torch import Tensor

from tdoanet.estimators import Delays, estimate_delays
from tdoanet.estimators.onset import FRAME
from tdoanet.localize.layout import Band, Layout
from tdoanet.localize.matching import match_arrivals, with_heard
from tdoanet.localize.search import APART, search
from tdoanet.localize.separation import COMPACT, separate
from tdoanet.localize.votes import Votes, cast_votes, tempered, without

MOST_LAGS = 2**26  # over all pairs of one window: about 2 GB to search
MOST_SENSORS = 128  # 8,128 pairs
PART_VALUES = 2**21  # pairs times lags or cells, searched at once
CELLS = 4096  # about the most that the search scores at once

DOUBT = 0.05  # the probability of other places from which a position is ambiguous
ONSET_CROSSING = 0.008  # s: an array crossed faster is too small for onsets, which are timed to about 2 ms
OUTDOOR_CROSSING = 0.05  # s: from here on waveforms may share their echoes better than their first arrival
CLEAR = 0.9  # the pairs' mean confidence in the chosen peaks, from which the paths count as direct

PATH_SHARE = 0.8  # of the tolerance: the error of an onset, and of a waveform when no spare sensor can check it
CHECKED = 0.25  # what is left of that share with each spare sensor, whose residual shows the real error.
# Clear peaks count as two such sensors.
COMPACT_ERROR = 0.1  # samples: echoes that a compact array cannot resolve shift its peaks by this much


@dataclass(frozen=True)
class Listener:
    """How to turn signals into evidence."""

    sample_rate: float
    method: str | torch.nn.Module
    band: Band

    def delays(self, signals: Tensor, layout: Layout) -> Delays:
        return estimate_delays(
            signals, self.sample_rate, method=self.method, max_delay=layout.limits, band=self.band, response=True
        )


class Heard(NamedTuple):
    """What one search made of each window. Every field starts with the batch axis; see `Found` and `Arrivals`."""

    position: Tensor
    log_odds: Tensor
    rival: Tensor
    doubt: Tensor
    times: Tensor
    std: Tensor  # with the errors that the peaks cannot show
    live: Tensor
    elsewhere: Tensor
    clarity: Tensor
    onset: Tensor  # whether onsets gave the answer


def listen(signals: Tensor, listener: Listener, layout: Layout, sources: int) -> Heard:
    """The strongest sources in each of ``(batch, sensors, samples)``, with fields ``(batch, sources, ...)``."""
    rows = max(1, PART_VALUES // (len(layout.pairs) * max(CELLS, checked_lags(signals, listener, layout))))
    if sources == 1:
        parts = [
            _best_estimator(signals[row : row + rows], listener, layout[row : row + rows], 1)
            for row in range(0, len(signals), rows)
        ]
    else:
        parts = [_several(signals[row], listener, layout[row : row + 1], sources) for row in range(len(signals))]
    return Heard(*(torch.cat(field) for field in zip(*parts, strict=True)))


def checked_lags(signals: Tensor, listener: Listener, layout: Layout) -> int:
    """The lags of the longest pair, if the search is small enough to do."""
    sensors, samples = signals.shape[-2:]
    lags = 2 * min(math.ceil(float(layout.limits.max()) * listener.sample_rate), samples)
    if sensors > MOST_SENSORS:
        raise ValueError(
            f"A search over {sensors} sensors is past the limit of {MOST_SENSORS}, whatever the bounds. "
            "Pass the sensors nearest to the source."
        )
    if lags * len(layout.pairs) > MOST_LAGS:
        raise ValueError(
            f"A search over {len(layout.pairs):,} pairs of {lags:,} lags is past the limit of {MOST_LAGS:,} in all: the "
            f"sensors span {float(layout.size.max()):,.0f} m. Check their units and the speed; or give bounds that hold "
            "the source, fewer sensors or a lower sample rate."
        )
    return lags


def first_votes(delays: Delays, layout: Layout) -> Votes:
    assert delays.evidence is not None
    assert delays.lags is not None
    step = float(delays.lags[1] - delays.lags[0])
    return cast_votes(tempered(delays.evidence, layout.limits / step), step, layout)


def _several(signals: Tensor, listener: Listener, layout: Layout, sources: int) -> Heard:
    if float(layout.crossing) * listener.sample_rate > COMPACT:
        return _best_estimator(signals[None], listener, layout, sources)
    parts = separate(signals, listener.sample_rate, layout, listener.band, sources)
    each = _best_estimator(parts, listener, layout[signals.new_zeros(sources, dtype=torch.int64)], 1)
    return Heard(*(field.transpose(0, 1) for field in each))


def _best_estimator(signals: Tensor, listener: Listener, layout: Layout, sources: int) -> Heard:
    """Under ``auto``, onsets get a try where the waveforms leave doubt, and win if they are the stronger evidence."""
    heard = _stacked(_sources(signals, listener, layout, sources))
    if listener.method != "auto" or signals.is_complex():
        return heard
    unclear = (layout.crossing > OUTDOOR_CROSSING) & (heard.clarity[:, 0] < CLEAR)
    rows = ((layout.crossing > ONSET_CROSSING) & (unclear | (heard.doubt[:, 0] > DOUBT))).nonzero()[:, 0]
    if not len(rows):
        return heard
    onsets = _stacked(_sources(signals[rows], replace(listener, method="onset"), layout[rows], sources))
    # Where both tell the same story, waveforms tell it more precisely.
    first, second = heard.times[rows, 0], onsets.times[:, 0]
    same = _alike(first, second, layout.tolerance[rows] + FRAME) & (first.isfinite() | second.isnan()).all(-1)
    same &= heard.doubt[rows, 0] <= onsets.doubt[:, 0].clamp(min=DOUBT)
    wins = ~same & (onsets.log_odds[:, 0] > heard.log_odds[rows, 0])
    return Heard(*(old.index_copy(0, rows[wins], new[wins]) for old, new in zip(heard, onsets, strict=True)))


def _alike(times: Tensor, others: Tensor, margin: Tensor) -> Tensor:
    """Whether two sets of ``(batch, sensors)`` arrivals differ by less than ``margin`` at every sensor that has both."""
    gaps = (times - others).detach()
    return ~((gaps - gaps.nanmean(-1, keepdim=True)).abs() > margin[:, None]).any(-1)


def _stacked(sources: Iterator[Heard]) -> Heard:
    return Heard(*(torch.stack(field, 1) for field in zip(*sources, strict=True)))


def _sources(signals: Tensor, listener: Listener, layout: Layout, sources: int) -> Iterator[Heard]:
    """One source after another, each with the peaks of those before it taken away."""
    delays = listener.delays(signals, layout)
    votes = first_votes(delays, layout)
    onset = torch.full_like(layout.size, listener.method == "onset", dtype=torch.bool)
    taken: list[Tensor] = []
    for left in reversed(range(sources)):
        found = search(votes, layout)
        times, std, live, elsewhere, clarity = match_arrivals(delays, votes, layout, found.position)
        for earlier in taken:  # what is left of a source's peaks is no new source
            times = times.masked_fill(_alike(times, earlier, layout.tolerance * APART + votes.step)[:, None], math.nan)
        taken.append(times)
        spare = (times.isfinite().sum(-1) - layout.unknowns).clamp(min=0)
        path = PATH_SHARE * CHECKED ** ((spare + 2 * (clarity > CLEAR)) * ~onset) * layout.path_error
        if not signals.is_complex():
            path = path + COMPACT_ERROR / listener.sample_rate * (layout.crossing * listener.sample_rate <= COMPACT)
        live = live & ~_only_noise(
            signals, listener, layout, times, live & ~elsewhere, (clarity > CLEAR) & (spare < 4) & ~onset
        )
        yield Heard(*found, times, torch.hypot(std, path[:, None]), live, elsewhere, clarity, onset)
        if left:
            votes = without(votes, times.detach(), layout)


def _only_noise(
    signals: Tensor, listener: Listener, layout: Layout, times: Tensor, live: Tensor, wanted: Tensor
) -> Tensor:
    """In the ``wanted`` rows, the live sensors that share nothing with those that heard, however late their clocks."""
    heard = times.isfinite()
    deaf = live & ~heard & wanted[:, None]
    rows = deaf.any(-1).nonzero()[:, 0]
    if len(rows):
        longest = min(signals.shape[-1], MOST_LAGS // (2 * len(layout.pairs))) / listener.sample_rate
        anywhere = estimate_delays(
            signals[rows].detach(), listener.sample_rate, method="phat", max_delay=longest, band=listener.band
        )
        partners = with_heard(heard[rows], layout)
        deaf[rows] &= (anywhere.valid[..., None] * partners).sum(1) < partners.sum(1) / 2
    return deaf
