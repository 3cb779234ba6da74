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
from tdoanet.estimators.decimation import decimated
from tdoanet.estimators.neural import LEAST_SAMPLES
from tdoanet.estimators.onset import onset_envelopes
from tdoanet.inputs import Band
from tdoanet.localize.association import Association
from tdoanet.localize.directions import separate
from tdoanet.localize.echoes import Echoes, hears_echoes
from tdoanet.localize.geometry import Geometry
from tdoanet.localize.grid_search import APART, grid_search
from tdoanet.localize.likelihood import Likelihoods, pair_likelihoods, tempered
from tdoanet.localize.parts import Part, hear_parts, joined_arrivals, joined_likelihoods
from tdoanet.networks.checkpoint import shipped
from tdoanet.networks.contract import evaluating, reads_positions
from tdoanet.networks.echoes import EchoNetwork
from tdoanet.solvers.noise import RISK
from tdoanet.spectrogram import ONSET_FRAME, SLOW_ONSET

PRESENT = 5.0  # log odds of a source against unrelated channels, below which a window is empty
IMPRECISE = 0.1  # of the array's size or the range: a standard deviation at which two far-apart places fit
MOST_LAGS = 2**26  # over all pairs of one window: about 2 GB to search
COMPACT_ERROR = 0.1  # samples: echoes that a compact array cannot resolve shift its peaks by this much
# The least noise of a peak that may not be the direct path's is this share of the worst path error: a typical one.
ECHO_ERROR = 1 / 3
MOST_SENSORS = 128  # 8,128 pairs
PART_VALUES = 2**21  # pairs times lags or cells, searched at once
CELLS = 4096  # about the most that the search scores at once
SETTLED_DOUBT = 0.01  # the probability of other places below which the network mends no miss, at a T60 of 0.3 to 0.6 s
NETWORK_CROSSING = 1.0  # s across the widest array for the network: over longer paths waveforms cohere too little
ONSET_LAGS = 128  # samples across the smallest array whose onsets tell a place
DIRECT_CONFIDENCE = 0.9  # the pairs' mean confidence in the chosen peaks, from which the paths count as direct


@dataclass(frozen=True)
class Estimator:
    """How to turn signals into likelihoods."""

    sample_rate: float
    method: str | torch.nn.Module
    band: Band
    centre_frequency: float | None = None
    max_offset: float | None = None
    differentiable: bool = False  # whether likelihoods keep their gradients

    @property
    def ranks_echoes(self) -> bool:
        return self.method == "echoes" or isinstance(getattr(self.method, "_orig_mod", self.method), EchoNetwork)

    @property
    def is_learned(self) -> bool:
        """Whether the method is a position network that needs the search of `tdoanet.localize.learned`."""
        return reads_positions(self.method) and not self.ranks_echoes

    @property
    def model(self) -> torch.nn.Module:
        assert isinstance(self.method, torch.nn.Module)
        return self.method

    def using(self, method: str) -> "Estimator":
        return replace(self, method=method)

    def delays(self, signals: Tensor, limits: Tensor | float, pairs: Tensor | None = None) -> Delays:
        rate = self.sample_rate
        if self.method == "scot":
            signals, rate = decimated(signals, rate, self.band, float(torch.as_tensor(limits).max()))
        return estimate_delays(
            signals,
            rate,
            method="neural" if self.ranks_echoes else "scot" if self.is_learned else self.method,
            max_delay=limits,
            band=self.band,
            pairs=pairs,
            response=True,
            centre_frequency=self.centre_frequency,
            max_offset=self.max_offset,
            keep_common=True,
            strict=False,
        )

    def likelihoods(self, signals: Tensor, geometry: Geometry) -> tuple[Delays, Likelihoods]:
        delays = self.delays(signals, geometry.limits, geometry.links)
        assert delays.evidence is not None
        assert delays.lags is not None
        step = float(delays.lags[1] - delays.lags[0])
        evidence = delays.evidence if self.differentiable else delays.evidence.detach()
        return delays, pair_likelihoods(tempered(evidence, geometry.limits / step), step, geometry)

    def parts(self, signals: Tensor, geometry: Geometry) -> list[Part]:
        """Onsets are too coarse for a node, and the network is too slow for the lags between nodes."""

        def hear(own: Tensor, part: Geometry, is_node: bool) -> tuple[Delays, Likelihoods]:
            unsuited = None if geometry.groups is None else "onset" if is_node else "auto"
            return (self.using("scot") if self.method == unsuited else self).likelihoods(own, part)

        return hear_parts(signals, geometry, hear)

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
    echo_std: Tensor  # (..., sensors) seconds: the error of each arrival if its peak is not the direct path's
    node_std: Tensor  # likewise, what the arrivals of a group have in common
    ranked: Tensor  # the echo network's probability of ``position``, or NaN if it was not asked


def measure(
    signals: Tensor,
    estimator: Estimator,
    geometry: Geometry,
    sources: int,
    echoes: Echoes | None = None,
    parts: list[Part] | None = None,
) -> Measurement:
    """The sources in ``(batch, sensors, samples)``, one after another, each with the peaks of those before it gone.

    ``parts`` stand in for the estimator's. ``echoes`` choose among places in doubt, and propose their own beside the
    estimator's.
    """
    others = [echoes.part().likelihoods] if echoes and not parts else []
    parts, found = parts or estimator.parts(signals, geometry), list[Measurement]()
    onset = torch.full((len(signals),), estimator.method == "onset", device=signals.device)
    for source in range(sources):
        taken = [earlier.times.detach() for earlier in found]
        if source == 1 and estimator.method == "auto":  # the network attends to one source
            parts = estimator.using("scot").parts(signals, geometry)
        if taken:
            parts = [part.without(taken[-1]) for part in parts]
        maximum = grid_search(*joined_likelihoods(parts, geometry), bool(estimator.is_compact(geometry).all()))
        ranked = torch.full_like(maximum.other_probability, math.nan)
        if echoes:
            maximum, ranked = echoes.chosen(maximum, [parts[0].likelihoods, *others], sources > 1 or bool(others))
        each = [_associated(part, maximum.position, estimator, signals.is_complex()) for part in parts]
        arrivals, shared = joined_arrivals(parts, each, geometry, maximum.position)
        # An echo has as sharp an onset as the direct sound.
        between = (ECHO_ERROR * (1 - each[-1].clarity * ~onset) * parts[-1].geometry.path_error)[:, None]
        echo_std = between.expand_as(shared)
        for part, own in zip(parts[:-1], each, strict=False):
            size = ECHO_ERROR * (1 - own.clarity) * part.geometry.path_error
            echo_std = echo_std.scatter(1, part.sensors, size[:, None].expand_as(own.std))
        # A sensor that clearly hears a lone source at another time shows a fault, which no echo outweighs.
        ranked = ranked.masked_fill(arrivals.mistimed.any(-1) & (sources == 1), 0)
        for earlier in taken:  # what is left of a source's peaks is no new source
            again = torch.stack([_is_same(part, arrivals.times, earlier) for part in parts]).all(0)
            arrivals = arrivals._replace(times=arrivals.times.masked_fill(again[:, None], math.nan))
            ranked = ranked * ~again
        found.append(Measurement(*maximum, *arrivals, onset, echo_std, shared.hypot(between * (shared > 0)), ranked))
    return Measurement(*(torch.stack(field, 1) for field in zip(*found, strict=True)))


def _measure_with(signals: Tensor, estimator: Estimator, geometry: Geometry, sources: int) -> Measurement:
    """`measure`, with the echo network if that is the method. The general one then hears what it leaves in doubt."""
    if not (estimator.ranks_echoes and hears_echoes(signals, estimator.sample_rate, estimator.band, geometry).all()):
        return measure(signals, estimator, geometry, sources)
    network = shipped("echoes", signals.device, torch.float32) if estimator.method == "echoes" else estimator.method
    with evaluating(network):  # type: ignore[arg-type]
        echoes = Echoes.of(network, signals, estimator.sample_rate, estimator.band, geometry)  # type: ignore[arg-type]
    first = measure(signals, estimator, geometry, sources, echoes, [echoes.part()])
    is_settled = (_deaf(first) <= 1) & ~(first.ranked[:, 0] < 1 - SETTLED_DOUBT) & (first.log_odds[:, 0] > PRESENT)
    if sources > 1 or not len(rows := (~is_settled).nonzero()[:, 0]):  # the general network attends to one source
        return first
    return _with_rows(first, rows, measure(signals[rows], estimator, geometry[rows], 1, echoes[rows]))


def _deaf(measured: Measurement) -> Tensor:
    """How many working sensors did not hear the first source."""
    return (measured.times[:, 0].isfinite() != measured.live[:, 0]).sum(-1)


def _with_rows(measured: Measurement, rows: Tensor, others: Measurement) -> Measurement:
    return Measurement(*(old.index_copy(0, rows, new) for old, new in zip(measured, others, strict=True)))


def _associated(part: Part, position: Tensor, estimator: Estimator, is_iq: bool) -> Association:
    found = part.associate(position)
    least = (estimator.is_compact(part.geometry) & (not is_iq)) * (COMPACT_ERROR / estimator.sample_rate)
    return found._replace(std=found.std.hypot(least[:, None]))


def _is_same(part: Part, times: Tensor, others: Tensor) -> Tensor:
    return alike(part.pick(times), part.pick(others), APART * part.geometry.tolerance + part.likelihoods.step)


def alike(times: Tensor, others: Tensor, margin: Tensor) -> Tensor:
    """Whether two sets of ``(batch, sensors)`` arrivals differ by less than ``margin`` wherever both have one."""
    gaps = (times - others).detach()
    return ~((gaps - gaps.nanmean(-1, keepdim=True)).abs() > margin[:, None]).any(-1)


def measure_sources(signals: Tensor, estimator: Estimator, geometry: Geometry, sources: int) -> Measurement:
    """The strongest sources in each of ``(batch, sensors, samples)``."""
    rows = max(1, PART_VALUES // checked_size(signals, estimator.sample_rate, geometry))
    if sources == 1:
        parts = [
            _best_estimator(signals[row : row + rows], estimator, geometry[row : row + rows], 1)
            for row in range(0, len(signals), rows)
        ]
    else:
        parts = [_several(signals[row], estimator, geometry[row : row + 1], sources) for row in range(len(signals))]
    return Measurement(*(torch.cat(field) for field in zip(*parts, strict=True)))


def checked_size(signals: Tensor, sample_rate: float, geometry: Geometry) -> int:
    """The values that one window's search needs at once, if it is small enough to do."""
    if (groups := geometry.groups) is not None:
        parts = [*(group for group in groups if len(group) > 1), [group[0] for group in groups]]
        return sum(checked_size(signals, sample_rate, geometry.take(part)) for part in parts)
    sensors, samples = geometry.deployment.count, signals.shape[-1]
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
    return len(geometry.pairs) * max(CELLS, lags)


def _several(signals: Tensor, estimator: Estimator, geometry: Geometry, sources: int) -> Measurement:
    if not estimator.is_compact(geometry):
        return _best_estimator(signals[None], estimator, geometry, sources)
    parts = separate(signals, estimator.sample_rate, geometry, estimator.band, sources)
    each = _best_estimator(parts, estimator, geometry[geometry.pairs.new_zeros(sources)], 1)
    return Measurement(*(field.transpose(0, 1) for field in each))


def _best_estimator(signals: Tensor, estimator: Estimator, geometry: Geometry, sources: int) -> Measurement:
    if estimator.method != "auto" or signals.is_complex():
        return _measure_with(signals, estimator, geometry, sources)
    is_room = hears_echoes(signals, estimator.sample_rate, estimator.band, geometry)
    if sources > 1 and is_room.all():  # no cheaper estimator finds a second source among echoes
        ranked = _measure_with(signals, estimator.using("echoes"), geometry, sources)
        if (ranked.log_odds[:, 0] > PRESENT).all():
            return ranked
        is_room = ~is_room  # the sound, if any, lies above what that network hears
    best = measure(signals, estimator.using("scot"), geometry, sources)
    # Among echoes few pairs are sure of their peaks alone, but all of them together may still leave only one place.
    unanimous = (best.other_probability[:, 0] < SETTLED_DOUBT) & (_deaf(best) == 0)
    clear = (best.clarity[:, 0] > DIRECT_CONFIDENCE) | (unanimous & ~geometry.outdoors)
    unresolved = estimator.is_compact(geometry) * (COMPACT_ERROR / estimator.sample_rate)
    trusted = clear & (_typical_std(best) < geometry.path_error + unresolved)
    # Outdoors the waveforms may not cohere, and the network is slow over so many lags, so onsets come first, and the
    # network runs only where there is a source. Indoors, onsets are for what the waveforms could not place.
    is_narrow = geometry.crossing < NETWORK_CROSSING
    for turn, method in enumerate(("onset", "echoes", "auto", "onset")):
        is_present = best.log_odds[:, 0] > PRESENT
        suited = is_room if method == "echoes" else geometry.outdoors
        if method == "auto":
            suited = ~is_room & (~geometry.outdoors | (is_present & is_narrow))
        elif method == "onset" and turn:
            is_placed = is_present & (best.times[:, 0].isfinite().sum(1) >= min(geometry.unknowns, signals.shape[1]))
            trusted, suited = trusted & is_placed, _has_first_arrivals(signals, estimator, geometry, ~is_placed)
        rows = (suited & ~(trusted & (best.other_probability[:, 0] < RISK))).nonzero()[:, 0]
        if len(rows):
            other = _measure_with(signals[rows], estimator.using(method), geometry[rows], sources)
            other = _unmixed(other, signals[rows], estimator, geometry[rows]) if method == "auto" else other
            margin = geometry.tolerance[rows] + ONSET_FRAME * (method == "onset")
            both = _better(Measurement(*(field[rows] for field in best)), other, margin, method == "echoes")
            best = _with_rows(best, rows, both)
            trusted = trusted.index_fill(0, rows, True)
    return best


def _unmixed(mixed: Measurement, signals: Tensor, estimator: Estimator, geometry: Geometry) -> Measurement:
    """By the network alone, where a compact array's pairs disagree too much to give a direction.

    Echoes pull its plain peaks towards lag 0 and yet leave them coherent, so ``auto`` keeps some among the network's.
    """
    is_vague = estimator.is_compact(geometry) & (mixed.log_odds[:, 0] > PRESENT)
    rows = (is_vague & (_typical_std(mixed) > IMPRECISE * geometry.crossing)).nonzero()[:, 0]
    if not len(rows) or signals.shape[-1] < LEAST_SAMPLES:
        return mixed
    alone = measure(signals[rows], estimator.using("neural"), geometry[rows], mixed.times.shape[1])
    wins = _typical_std(alone) < _typical_std(mixed)[rows]
    return _with_rows(mixed, rows[wins], Measurement(*(field[wins] for field in alone)))


def _has_first_arrivals(signals: Tensor, estimator: Estimator, geometry: Geometry, chosen: Tensor) -> Tensor:
    """Which ``chosen`` indoor windows start a sound sharply at most sensors. Noise's few onsets line up by chance."""
    chosen = chosen & ~geometry.outdoors & (geometry.crossing * estimator.sample_rate > ONSET_LAGS)
    if not chosen.any():
        return chosen
    envelopes = onset_envelopes(signals.detach()[chosen].nan_to_num(0, 0, 0), estimator.sample_rate, estimator.band)[0]
    return chosen.masked_scatter(chosen, envelopes.amax(-1).median(-1).values > SLOW_ONSET)


def _better(first: Measurement, second: Measurement, margin: Tensor, is_wiser: bool) -> Measurement:
    """The answer with the stronger evidence or, of two sure ones that agree, the more precise.

    A ``second`` that ``is_wiser`` also wins where both are in doubt.
    """
    agreed = alike(first.times[:, 0], second.times[:, 0], margin)
    doubts = first.other_probability[:, 0], second.other_probability[:, 0]
    counts = first.times[:, 0].isfinite().sum(-1), second.times[:, 0].isfinite().sum(-1)
    # Waveforms that do not cohere still point somewhere, so against onsets it is the odds of a source that count.
    surer = (doubts[1] < doubts[0].clamp(min=RISK)) | (is_wiser & (doubts[0] > RISK))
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
    return (
        measured.std[:, 0]
        .hypot(measured.node_std[:, 0])
        .where(measured.times[:, 0].isfinite(), math.inf)
        .median(-1)
        .values
    )
