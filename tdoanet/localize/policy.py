"""Which estimators `locate` runs on each window, and how much it searches at once.

Under ``auto`` there is one rule. The estimators run from the cheapest to the dearest, each on the windows that those
before it left unsettled, and the better answer is kept.
"""

import math

import torch
from torch import Tensor

from tdoanet.localize.directions import separate
from tdoanet.localize.fit import PRESENT, RISK
from tdoanet.localize.geometry import Geometry
from tdoanet.localize.measurement import MOST_LAGS, Estimator, Measurement, alike, measure
from tdoanet.spectrogram import ONSET_FRAME

MOST_SENSORS = 128  # 8,128 pairs
PART_VALUES = 2**21  # pairs times lags or cells, searched at once
CELLS = 4096  # about the most that the search scores at once
SURE = 0.01  # the probability of other places below which the network mends no miss, at a T60 of 0.3 to 0.6 s
CLEAR = 0.9  # the pairs' mean confidence in the chosen peaks, from which the paths count as direct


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
    unanimous = (best.other_probability[:, 0] < SURE) & (best.times[:, 0].isfinite() == best.live[:, 0]).all(-1)
    clear = (best.clarity[:, 0] > CLEAR) | (unanimous & ~geometry.outdoors & ~estimator.is_compact(geometry))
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
