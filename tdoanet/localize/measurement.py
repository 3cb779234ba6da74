"""From windows of signals to each source's arrivals: estimate, search and associate, with the estimators that suit.

Under ``auto`` there is one rule. The estimators run from the cheapest to the dearest, each on the windows that those
before it left unsettled, and the better answer is kept.
"""

import math
from dataclasses import dataclass, replace
from typing import NamedTuple

import torch
from torch import Tensor

from tdoanet.estimators import Delays, estimate_delays
from tdoanet.estimators.common_mode import COMPACT
from tdoanet.inputs import Band
from tdoanet.localize.association import associate
from tdoanet.localize.directions import separate
from tdoanet.localize.geometry import Geometry
from tdoanet.localize.grid_search import APART, grid_search
from tdoanet.localize.likelihood import Likelihoods, pair_likelihoods, tempered, without
from tdoanet.solvers.noise import RISK
from tdoanet.spectrogram import ONSET_FRAME

PRESENT = 5.0  # log odds of a source against unrelated channels, below which a window is empty
MOST_LAGS = 2**26  # over all pairs of one window: about 2 GB to search
COMPACT_ERROR = 0.1  # samples: echoes that a compact array cannot resolve shift its peaks by this much
MOST_SENSORS = 128  # 8,128 pairs
PART_VALUES = 2**21  # pairs times lags or cells, searched at once
CELLS = 4096  # about the most that the search scores at once
SETTLED_DOUBT = 0.01  # the probability of other places below which the network mends no miss, at a T60 of 0.3 to 0.6 s
DIRECT_CONFIDENCE = 0.9  # the pairs' mean confidence in the chosen peaks, from which the paths count as direct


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


def measure_sources(signals: Tensor, estimator: Estimator, geometry: Geometry, sources: int) -> Measurement:
    """The strongest sources in each of ``(batch, sensors, samples)``."""
    rows = max(
        1, PART_VALUES // (len(geometry.pairs) * max(CELLS, checked_lags(signals, estimator.sample_rate, geometry)))
    )
    if sources == 1:
        parts = [
            _best_estimator(signals[row : row + rows], estimator, geometry[row : row + rows], 1)
            for row in range(0, len(signals), rows)
        ]
    else:
        parts = [_several(signals[row], estimator, geometry[row : row + 1], sources) for row in range(len(signals))]
    return Measurement(*(torch.cat(field) for field in zip(*parts, strict=True)))


def checked_lags(signals: Tensor, sample_rate: float, geometry: Geometry) -> int:
    """The lags of the longest pair, if the search is small enough to do."""
    sensors, samples = signals.shape[-2:]
    if sensors > MOST_SENSORS:
        raise ValueError(
            f"A search over {sensors} sensors is past the limit of {MOST_SENSORS}, whatever the bounds. "
            "Pass the sensors nearest to the source."
        )
    lags = 2 * min(math.ceil(float(geometry.limits.max()) * sample_rate), samples)
    if lags * len(geometry.pairs) > MOST_LAGS:
        raise ValueError(
            f"A search over {len(geometry.pairs):,} pairs of {lags:,} lags is past the limit of {MOST_LAGS:,} in all: "
            f"the sensors span {float(geometry.size.max()):,.0f} m. Check their units and the speed; or give bounds "
            "that hold the source, fewer sensors or a lower sample rate."
        )
    return lags


def _several(signals: Tensor, estimator: Estimator, geometry: Geometry, sources: int) -> Measurement:
    if not estimator.is_compact(geometry):
        return _best_estimator(signals[None], estimator, geometry, sources)
    parts = separate(signals, estimator.sample_rate, geometry, estimator.band, sources)
    each = _best_estimator(parts, estimator, geometry[geometry.pairs.new_zeros(sources)], 1)
    return Measurement(*(field.transpose(0, 1) for field in each))


def _best_estimator(signals: Tensor, estimator: Estimator, geometry: Geometry, sources: int) -> Measurement:
    if estimator.method != "auto" or signals.is_complex():
        return measure(signals, estimator, geometry, sources)
    best = measure(signals, estimator.using("scot"), geometry, sources)
    # Among echoes few pairs are sure of their peaks alone, but all of them together may still leave only one place.
    unanimous = (best.other_probability[:, 0] < SETTLED_DOUBT) & (best.times[:, 0].isfinite() == best.live[:, 0]).all(
        -1
    )
    clear = (best.clarity[:, 0] > DIRECT_CONFIDENCE) | (
        unanimous & ~geometry.outdoors & ~estimator.is_compact(geometry)
    )
    trusted = clear & (_typical_std(best) < geometry.path_error)
    # Outdoors the waveforms may not cohere, and the network is slow over so many lags, so onsets come first,
    # and the network runs only where there is a source.
    for method in ("onset", "auto"):
        suited = geometry.outdoors if method == "onset" else ~geometry.outdoors | (best.log_odds[:, 0] > PRESENT)
        rows = (suited & ~(trusted & (best.other_probability[:, 0] < RISK))).nonzero()[:, 0]
        if len(rows):
            other = measure(signals[rows], estimator.using(method), geometry[rows], sources)
            margin = geometry.tolerance[rows] + ONSET_FRAME * (method == "onset")
            both = _better(Measurement(*(field[rows] for field in best)), other, margin)
            best = Measurement(*(old.index_copy(0, rows, new) for old, new in zip(best, both, strict=True)))
            trusted = trusted.index_fill(0, rows, True)
    return best


def _better(first: Measurement, second: Measurement, margin: Tensor) -> Measurement:
    """The answer with the stronger evidence or, of two sure ones that agree, the more precise."""
    agreed = alike(first.times[:, 0], second.times[:, 0], margin)
    doubts = first.other_probability[:, 0], second.other_probability[:, 0]
    counts = first.times[:, 0].isfinite().sum(-1), second.times[:, 0].isfinite().sum(-1)
    # Waveforms that do not cohere still point somewhere, so against onsets it is the odds of a source that count.
    surer = doubts[1] < doubts[0].clamp(min=RISK)
    stronger = (second.log_odds[:, 0] > first.log_odds[:, 0]).where(second.onset[:, 0], surer)
    same = agreed & (torch.maximum(*doubts) < RISK) & (counts[0] == counts[1])
    wins = (_typical_std(second) < _typical_std(first)).where(same, stronger)
    winner = Measurement(*(b.where(wins.view(-1, *[1] * (a.ndim - 1)), a) for a, b in zip(first, second, strict=True)))
    loser_doubt, loser = doubts[0].where(wins, doubts[1]), first.position.where(wins[:, None, None], second.position)
    # An answer that lost, though it was sure of itself, stays on as a second mode.
    contested = ~agreed & (loser_doubt < RISK)
    doubt = winner.other_probability[:, 0].maximum(contested * 0.5)
    return winner._replace(
        other_probability=torch.cat([doubt[:, None], winner.other_probability[:, 1:]], 1),
        second_mode=loser.where(contested[:, None, None], winner.second_mode),
    )


def _typical_std(measured: Measurement) -> Tensor:
    return measured.std[:, 0].where(measured.times[:, 0].isfinite(), math.inf).median(-1).values
