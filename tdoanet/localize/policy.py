"""Which estimators get a try on each window, and how much is searched at once."""

import math

import torch
from torch import Tensor

from tdoanet.estimators.onset import FRAME
from tdoanet.localize.geometry import Geometry
from tdoanet.localize.grid_search import DOUBT
from tdoanet.localize.measurement import CLEAR, MOST_LAGS, Estimator, Measurement, alike, measure
from tdoanet.localize.separation import separate

MOST_SENSORS = 128  # 8,128 pairs
PART_VALUES = 2**21  # pairs times lags or cells, searched at once
LOST = 0.8  # the doubt from which an estimator has found no place
FINE = 0.01  # samples: an arrival's std that needs no second opinion
FINER = 4.0  # times more precise than scot: a clean sound that leaves much of the spectrum empty, and not a room's bias
CELLS = 4096  # about the most that the search scores at once

ONSET_CROSSING = 0.008  # s: an array crossed faster is too small for onsets, which are timed to about 2 ms


def measure_sources(signals: Tensor, estimator: Estimator, geometry: Geometry, sources: int) -> Measurement:
    """The strongest sources in each of ``(batch, sensors, samples)``."""
    rows = max(1, PART_VALUES // (len(geometry.pairs) * max(CELLS, _checked_lags(signals, estimator, geometry))))
    if sources == 1:
        parts = [
            _best_estimator(signals[row : row + rows], estimator, geometry[row : row + rows], 1)
            for row in range(0, len(signals), rows)
        ]
    else:
        parts = [_several(signals[row], estimator, geometry[row : row + 1], sources) for row in range(len(signals))]
    return Measurement(*(torch.cat(field) for field in zip(*parts, strict=True)))


def _checked_lags(signals: Tensor, estimator: Estimator, geometry: Geometry) -> int:
    """The lags of the longest pair, if the search is small enough to do."""
    sensors, samples = signals.shape[-2:]
    if sensors > MOST_SENSORS:
        raise ValueError(
            f"A search over {sensors} sensors is past the limit of {MOST_SENSORS}, whatever the bounds. "
            "Pass the sensors nearest to the source."
        )
    lags = 2 * min(math.ceil(float(geometry.limits.max()) * estimator.sample_rate), samples)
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
    """Under ``auto``, each estimator gets a try on the windows that those before it left in doubt."""
    if estimator.method != "auto" or signals.is_complex():
        return measure(signals, estimator, geometry, sources)
    kinds = torch.where(estimator.is_compact(geometry), 0, 1 + geometry.outdoors)
    groups = {kind: (kinds == kind).nonzero()[:, 0] for kind in kinds.unique().tolist()}
    plans = _compact, _indoors, _outdoors
    if len(groups) == 1:
        return plans[min(groups)](signals, estimator, geometry, sources)
    parts = [plans[kind](signals[rows], estimator, geometry[rows], sources) for kind, rows in groups.items()]
    order = torch.cat(list(groups.values())).argsort()
    return Measurement(*(torch.cat(field)[order] for field in zip(*parts, strict=True)))


def _compact(signals: Tensor, estimator: Estimator, geometry: Geometry, sources: int) -> Measurement:
    """There is one peak to choose from, and everything hangs on the fraction of a sample."""
    heard = measure(signals, estimator.using("scot"), geometry, sources)
    rows = (_typical_std(heard) * estimator.sample_rate > FINE).nonzero()[:, 0]
    if not len(rows):
        return heard
    other = measure(signals[rows], estimator, geometry[rows], sources)
    return _replaced(heard, rows, other, FINER * _typical_std(other) < _typical_std(heard)[rows])


def _typical_std(heard: Measurement) -> Tensor:
    return heard.std[:, 0].where(heard.times[:, 0].isfinite(), math.inf).median(-1).values


def _indoors(signals: Tensor, estimator: Estimator, geometry: Geometry, sources: int) -> Measurement:
    """The network tells the direct sound from echoes. Below its hearing, faint correlation peaks may still add up."""
    heard = measure(signals, estimator, geometry, sources)
    heard = _challenged(heard, heard.doubt[:, 0] > LOST, signals, estimator.using("scot"), geometry)
    lost = (heard.doubt[:, 0] > LOST) & (geometry.crossing > ONSET_CROSSING)
    return _challenged(heard, lost, signals, estimator.using("onset"), geometry)


def _outdoors(signals: Tensor, estimator: Estimator, geometry: Geometry, sources: int) -> Measurement:
    """Waveforms may not cohere, and the network is slow over so many lags."""
    heard = measure(signals, estimator.using("scot"), geometry, sources)
    unclear = (heard.clarity[:, 0] < CLEAR) | (heard.doubt[:, 0] > DOUBT)
    heard = _challenged(heard, unclear, signals, estimator.using("onset"), geometry)
    return _challenged(heard, heard.doubt[:, 0] > DOUBT, signals, estimator, geometry)


def _challenged(
    heard: Measurement, wanted: Tensor, signals: Tensor, estimator: Estimator, geometry: Geometry
) -> Measurement:
    """``heard``, but for the ``wanted`` rows on which another estimator finds the stronger evidence."""
    rows = wanted.nonzero()[:, 0]
    if not len(rows):
        return heard
    other = measure(signals[rows], estimator, geometry[rows], heard.times.shape[1])
    doubt, other_doubt = heard.doubt[rows, 0], other.doubt[:, 0]
    times, other_times = heard.times[rows, 0], other.times[:, 0]
    agreed = alike(times, other_times, geometry.tolerance[rows] + FRAME)
    if estimator.method == "onset":
        # Where both tell the same story, waveforms tell it more precisely.
        same = agreed & (times.isfinite() | other_times.isnan()).all(-1) & (doubt < other_doubt.clamp(min=DOUBT))
        wins = (other.log_odds[:, 0] > heard.log_odds[rows, 0]) & ~same
        credible = 1 - LOST  # waveforms that do not cohere always point somewhere
    else:
        # Any peaks fit a position when no sensor is spare, so those overturn only an answer that is as good as none.
        checked = other_times.isfinite().sum(-1) > geometry.unknowns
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


def _replaced(heard: Measurement, rows: Tensor, other: Measurement, wins: Tensor) -> Measurement:
    return Measurement(*(old.index_copy(0, rows[wins], new[wins]) for old, new in zip(heard, other, strict=True)))
