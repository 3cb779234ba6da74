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
LOST = 0.8  # the doubt from which an estimator has found no place
FINE = 0.01  # samples: an arrival's std that needs no second opinion
FINER = 4.0  # times more precise than scot: a clean sound that leaves much of the spectrum empty, and not a room's bias
CELLS = 4096  # about the most that the search scores at once

ONSET_CROSSING = 0.008  # s: an array crossed faster is too small for onsets, which are timed to about 2 ms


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
    """Under ``auto``, each estimator gets a try on the windows that those before it left in doubt."""
    if listener.method != "auto" or signals.is_complex():
        return listen(signals, listener, layout, sources)
    kinds = torch.where(listener.is_compact(layout), 0, 1 + layout.outdoors)
    groups = {kind: (kinds == kind).nonzero()[:, 0] for kind in kinds.unique().tolist()}
    plans = _compact, _indoors, _outdoors
    if len(groups) == 1:
        return plans[min(groups)](signals, listener, layout, sources)
    parts = [plans[kind](signals[rows], listener, layout[rows], sources) for kind, rows in groups.items()]
    order = torch.cat(list(groups.values())).argsort()
    return Heard(*(torch.cat(field)[order] for field in zip(*parts, strict=True)))


def _compact(signals: Tensor, listener: Listener, layout: Layout, sources: int) -> Heard:
    """There is one peak to choose from, and everything hangs on the fraction of a sample."""
    heard = listen(signals, listener.using("scot"), layout, sources)
    rows = (_typical_std(heard) * listener.sample_rate > FINE).nonzero()[:, 0]
    if not len(rows):
        return heard
    other = listen(signals[rows], listener, layout[rows], sources)
    return _replaced(heard, rows, other, FINER * _typical_std(other) < _typical_std(heard)[rows])


def _typical_std(heard: Heard) -> Tensor:
    return heard.std[:, 0].where(heard.times[:, 0].isfinite(), math.inf).median(-1).values


def _indoors(signals: Tensor, listener: Listener, layout: Layout, sources: int) -> Heard:
    """The network tells the direct sound from echoes. Below its hearing, faint correlation peaks may still add up."""
    heard = listen(signals, listener, layout, sources)
    heard = _challenged(heard, heard.doubt[:, 0] > LOST, signals, listener.using("scot"), layout)
    lost = (heard.doubt[:, 0] > LOST) & (layout.crossing > ONSET_CROSSING)
    return _challenged(heard, lost, signals, listener.using("onset"), layout)


def _outdoors(signals: Tensor, listener: Listener, layout: Layout, sources: int) -> Heard:
    """Waveforms may not cohere, and the network is slow over so many lags."""
    heard = listen(signals, listener.using("scot"), layout, sources)
    unclear = (heard.clarity[:, 0] < CLEAR) | (heard.doubt[:, 0] > DOUBT)
    heard = _challenged(heard, unclear, signals, listener.using("onset"), layout)
    return _challenged(heard, heard.doubt[:, 0] > DOUBT, signals, listener, layout)


def _challenged(heard: Heard, wanted: Tensor, signals: Tensor, listener: Listener, layout: Layout) -> Heard:
    """``heard``, but for the ``wanted`` rows on which another estimator finds the stronger evidence."""
    rows = wanted.nonzero()[:, 0]
    if not len(rows):
        return heard
    other = listen(signals[rows], listener, layout[rows], heard.times.shape[1])
    doubt, other_doubt = heard.doubt[rows, 0], other.doubt[:, 0]
    times, other_times = heard.times[rows, 0], other.times[:, 0]
    agreed = alike(times, other_times, layout.tolerance[rows] + FRAME)
    if listener.method == "onset":
        # Where both tell the same story, waveforms tell it more precisely.
        same = agreed & (times.isfinite() | other_times.isnan()).all(-1) & (doubt < other_doubt.clamp(min=DOUBT))
        wins = (other.log_odds[:, 0] > heard.log_odds[rows, 0]) & ~same
        credible = 1 - LOST  # waveforms that do not cohere always point somewhere
    else:
        # Any peaks fit a position when no sensor is spare, so those overturn only an answer that is as good as none.
        checked = other_times.isfinite().sum(-1) > layout.unknowns
        wins = (other_doubt < doubt.clamp(max=1 - LOST)) & (agreed | checked | (doubt > LOST))
        credible = LOST
    # An answer that is overturned stays on as a rival, as likely as its own estimator found it.
    rivalry = torch.zeros_like(other.doubt)
    rivalry[:, 0] = (~agreed & (doubt < credible)) * (1 - doubt) / 2
    rivalled = rivalry > other.doubt
    other = other._replace(
        doubt=rivalry.where(rivalled, other.doubt), rival=heard.position[rows].where(rivalled[..., None], other.rival)
    )
    return _replaced(heard, rows, other, wins)


def _replaced(heard: Heard, rows: Tensor, other: Heard, wins: Tensor) -> Heard:
    return Heard(*(old.index_copy(0, rows[wins], new[wins]) for old, new in zip(heard, other, strict=True)))
