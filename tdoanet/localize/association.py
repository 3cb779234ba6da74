"""Data association: from a rough position to each sensor's arrival time.

The position says where each pair's peak should be. Each pair takes its best peak near there, the arrivals are the
robust fit to those peaks, and the pairs then choose again, nearer to the arrivals' differences.
Whatever bends a path or shifts a clock belongs to a sensor, so true peaks agree with one set of arrivals exactly.
"""

import math
from typing import NamedTuple

import torch
from torch import Tensor

from tdoanet.estimators import Delays
from tdoanet.localize.geometry import Geometry
from tdoanet.localize.likelihood import Likelihoods
from tdoanet.solvers.pairs import Graph, robust_arrivals

WINDOW = 6.0  # tolerances either side of the expected delay in which a pair looks for its peak
AGREEMENT = 2.0  # steps between lags: how closely the peaks of one arrival agree
FAVOUR = 30.0  # odds for the cycle of a narrow band that a pair is sure of on its own
SUPPORT = 0.25  # of the best sensor's summed log-likelihood: a sensor with less fits by chance
HEARD_ODDS = 1.7  # A sensor heard the source if its pairs' log odds, summed over √(their number), exceed this.


class Association(NamedTuple):
    """Each ``(batch, sensors)``."""

    times: Tensor  # seconds from a common origin; NaN where the sensor did not hear this source
    std: Tensor  # seconds, from the peaks alone
    live: Tensor  # neither silent nor damaged
    mistimed: Tensor  # shares a sound with the sensors that heard, but at a time that does not fit
    clarity: Tensor  # (batch,): how surely the pairs would have chosen these peaks on their own
    coherence: Tensor  # (batch,): the share of their pairs whose best peak is beyond chance


def associate(delays: Delays, likelihoods: Likelihoods, geometry: Geometry, position: Tensor) -> Association:
    incidence, step, graph = geometry.incidence, likelihoods.step, Graph(geometry.pairs, geometry.deployment.count)
    expected = geometry.arrivals(position)
    # A sensor that no pair speaks for stays where the position expects it.
    anchor, predicted = 1e-9 * incidence.new_ones(graph.sensors).diag(), expected @ incidence.T
    tolerance = (geometry.stated_variances / 2 + geometry.path_error[:, None].square()).sqrt() + step

    shifts = torch.zeros_like(expected)
    for spread in (tolerance, tolerance / 4 + step):
        peaks = _best_peaks(delays, likelihoods, predicted + shifts @ incidence.T, spread, WINDOW * tolerance)
        trust = torch.sigmoid(likelihoods.at(peaks).double()).square()
        narrowing = [(share * spread + AGREEMENT * step).square() for share in (1, 0.5, 0)]
        shifts = robust_arrivals(graph, peaks - predicted, trust, anchor, shifts, narrowing)[0]

    refined, std = delays.near(peaks)
    usable = refined.isfinite() & std.isfinite()
    refined, std = refined.double().where(usable, 0), std.detach().double().where(usable, step)
    # A pair's own std also covers its doubt between the cycles of a narrow band.
    own = (refined - delays.delay).detach().abs() < AGREEMENT * delays.std.detach() + step
    std = std.maximum(delays.std.detach().where(own, 0))
    trust, variances = trust * usable / (1 + (std / step).square()), [std.square() + (AGREEMENT * step) ** 2] * 3
    shifts, agreeing = robust_arrivals(graph, refined - predicted, trust, anchor, shifts, variances)
    times, agreeing, weights = expected + shifts, agreeing * usable, trust * agreeing
    misfit = (refined - times @ incidence.T).detach()

    ends = incidence.abs()
    # A pair's variance is the sum of its two sensors', which closes round loops, and a part of its own, which does not.
    # That part shows as misfit, and averages out over a sensor's pairs.
    stated, unclosed = (weights * torch.stack([std, misfit]).square()) @ ends / (weights @ ends).clamp_min(1e-30)
    partners = agreeing @ ends
    variance = (stated - unclosed * partners / (partners - 1).clamp(min=1)).clamp(min=stated / (partners + 1)) / 2
    variance = variance + unclosed / (partners - 1).clamp(min=2)
    fitted = times.detach() @ incidence.T
    score = likelihoods.at(fitted)
    odds = (score + likelihoods.strength) * agreeing
    # A sensor's pairs share its noise, and so its chance peaks.
    support, needed = score.double() @ ends, HEARD_ODDS * math.sqrt(2 * len(ends) / graph.sensors)
    heard = (odds @ ends > needed) & (support > SUPPORT * support.amax(-1, keepdim=True))
    shared = likelihoods.strength.clamp_min(0) @ ends > needed
    among = (heard.double() @ ends.T == 2).double()
    among = among / among.sum(-1, keepdim=True).clamp(min=1)
    clarity, coherence = (delays.confidence.detach() * own * among).sum(-1), (delays.valid * among).sum(-1)
    live = delays.delay.isfinite().double() @ ends > 0
    return Association(times.where(heard, math.nan), variance.sqrt(), live, shared & ~heard, clarity, coherence)


def _best_peaks(delays: Delays, likelihoods: Likelihoods, expected: Tensor, spread: Tensor, window: Tensor) -> Tensor:
    """Each pair's likeliest lag in seconds, under a Cauchy prior of ``spread`` about ``expected``."""
    lags, step = likelihoods.ratios.shape[-1], likelihoods.step
    reach = min(math.ceil(float(window.max()) / step), lags)
    centre = (expected / step + lags // 2)[..., None]
    candidates = (centre.round().long() + torch.arange(-reach, reach + 1, device=centre.device)).clamp_(0, lags - 1)
    offsets = ((candidates - centre) * (step / spread[..., None])).float().square_()
    prior = (offsets <= (window / spread).square()[..., None]) / (1 + offsets)
    # Tempering levels a narrow band's cycles, between which the estimator has already chosen on the full evidence.
    own = candidates == (delays.delay.detach().nan_to_num() / step + lags // 2).round().long()[..., None]
    favour = 1 + own * (FAVOUR * delays.confidence.detach().float()[..., None] ** 4)
    best = ((likelihoods.ratios.gather(-1, candidates) + 1e-9) * prior * favour).argmax(-1, keepdim=True)
    return (candidates.gather(-1, best)[..., 0] - lags // 2).double() * step
