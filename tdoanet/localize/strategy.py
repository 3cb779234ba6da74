"""Which estimators get a try on each window, and how much is searched at once."""

import math

import torch
from torch import Tensor

from tdoanet.estimators.onset import FRAME
from tdoanet.localize.layout import Layout
from tdoanet.localize.listening import CLEAR, MOST_LAGS, Heard, Listener, alike, listen
from tdoanet.localize.search import DOUBT
from tdoanet.localize.separation import separate

MOST_SENSORS = 128  # 8,128 pairs
PART_VALUES = 2**21  # pairs times lags or cells, searched at once
LOST = 0.8  # the doubt from which even a small array turns to onsets
CELLS = 4096  # about the most that the search scores at once

# Seconds that a signal takes to cross the array.
ONSET_CROSSING = 0.008  # less is too small for onsets, which are timed to about 2 ms
OUTDOOR_CROSSING = 0.05  # from here on, waveforms may share their echoes better than their first arrival
DISTANT_CROSSING = 0.5  # from here on they seldom cohere, and the network's search over so many lags is slow


def hear(signals: Tensor, listener: Listener, layout: Layout, sources: int) -> Heard:
    """The strongest sources in each of ``(batch, sensors, samples)``."""
    rows = max(1, PART_VALUES // (len(layout.pairs) * max(CELLS, _checked_lags(signals, listener, layout))))
    if sources == 1:
        parts = [
            _best_estimator(signals[row : row + rows], listener, layout[row : row + rows], 1)
            for row in range(0, len(signals), rows)
        ]
    else:
        parts = [_several(signals[row], listener, layout[row : row + 1], sources) for row in range(len(signals))]
    return Heard(*(torch.cat(field) for field in zip(*parts, strict=True)))


def _checked_lags(signals: Tensor, listener: Listener, layout: Layout) -> int:
    """The lags of the longest pair, if the search is small enough to do."""
    sensors, samples = signals.shape[-2:]
    if sensors > MOST_SENSORS:
        raise ValueError(
            f"A search over {sensors} sensors is past the limit of {MOST_SENSORS}, whatever the bounds. "
            "Pass the sensors nearest to the source."
        )
    lags = 2 * min(math.ceil(float(layout.limits.max()) * listener.sample_rate), samples)
    if lags * len(layout.pairs) > MOST_LAGS:
        raise ValueError(
            f"A search over {len(layout.pairs):,} pairs of {lags:,} lags is past the limit of {MOST_LAGS:,} in all: "
            f"the sensors span {float(layout.size.max()):,.0f} m. Check their units and the speed; or give bounds "
            "that hold the source, fewer sensors or a lower sample rate."
        )
    return lags


def _several(signals: Tensor, listener: Listener, layout: Layout, sources: int) -> Heard:
    if not listener.is_compact(layout):
        return _best_estimator(signals[None], listener, layout, sources)
    parts = separate(signals, listener.sample_rate, layout, listener.band, sources)
    each = _best_estimator(parts, listener, layout[layout.pairs.new_zeros(sources)], 1)
    return Heard(*(field.transpose(0, 1) for field in each))


def _best_estimator(signals: Tensor, listener: Listener, layout: Layout, sources: int) -> Heard:
    """Under ``auto``, onsets get a try where the waveforms leave doubt. Wide networks try the cheap methods first."""
    if listener.method != "auto" or signals.is_complex():
        return listen(signals, listener, layout, sources)
    distant = layout.crossing > DISTANT_CROSSING
    if distant.any() and not distant.all():
        rows = [distant.nonzero()[:, 0], (~distant).nonzero()[:, 0]]
        parts = [_best_estimator(signals[some], listener, layout[some], sources) for some in rows]
        return Heard(*(torch.cat(field)[torch.cat(rows).argsort()] for field in zip(*parts, strict=True)))

    heard = listen(signals, listener.using("scot" if distant.any() else "auto"), layout, sources)
    unclear = (layout.crossing > OUTDOOR_CROSSING) & ((heard.clarity[:, 0] < CLEAR) | (heard.doubt[:, 0] > DOUBT))
    wanted = unclear | ((layout.crossing > ONSET_CROSSING) & (heard.doubt[:, 0] > LOST))
    heard = _challenged(heard, wanted, signals, listener.using("onset"), layout)
    return _challenged(heard, distant & (heard.doubt[:, 0] > DOUBT), signals, listener, layout)


def _challenged(heard: Heard, wanted: Tensor, signals: Tensor, listener: Listener, layout: Layout) -> Heard:
    """``heard``, but for the ``wanted`` rows on which another estimator finds the stronger evidence."""
    rows = wanted.nonzero()[:, 0]
    if not len(rows):
        return heard
    other = listen(signals[rows], listener, layout[rows], heard.times.shape[1])
    doubt, other_doubt = heard.doubt[rows, 0], other.doubt[:, 0]
    if listener.method == "onset":
        # Where both tell the same story, waveforms tell it more precisely.
        times, onsets = heard.times[rows, 0], other.times[:, 0]
        same = alike(times, onsets, layout.tolerance[rows] + FRAME) & (times.isfinite() | onsets.isnan()).all(-1)
        wins = (other.log_odds[:, 0] > heard.log_odds[rows, 0]) & ~(same & (doubt < other_doubt.clamp(min=DOUBT)))
    else:
        wins = other_doubt < doubt
    return Heard(*(old.index_copy(0, rows[wins], new[wins]) for old, new in zip(heard, other, strict=True)))
