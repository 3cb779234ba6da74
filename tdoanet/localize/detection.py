"""Finding the sounds in a stretch of recording, and matching them across sensors.

Around the strongest onset that is still unexplained, the joint search runs on the sensors' onset envelopes. That gives
each sensor's delay. With the envelopes so aligned, every instant at which several rise together is a sound from that
place. Those onsets and their echoes are then taken away, and the next strongest has its turn.
"""

import math
from collections.abc import Iterator
from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn import functional

from tdoanet.estimators.onset import BANDS, band_powers, onset_strength, relative_powers
from tdoanet.inputs import Band
from tdoanet.localize.association import associate
from tdoanet.localize.geometry import Geometry
from tdoanet.localize.grid_search import grid_search
from tdoanet.localize.measurement import Estimator

THRESHOLD = 1.2  # the strength of an onset that one sensor at least must hear; steady noise reaches 0.5
FAINT = 0.7  # of an onset that can confirm others
WITNESSES = 3  # sensors that must hear a sound; small arrays may do with one fewer than they have
TOGETHER = 0.06  # s: an array crossed faster hears every onset at once, and needs no matching
CONTEXT = 1.5  # s either side of an onset in which repeats of the sound help to match it
SLACK = 1.5  # tolerances by which an onset may miss its matched time
REPEAT = 0.6  # of the first sound's witnesses: a repeat from the same place has at least as many
WEAKEST_REPEAT = 0.25  # of the first sound's mean strength
GAP = 0.2  # s: onsets closer than this are notes or syllables of one sound,
NOTE = 0.5  # if they have this share of its strength
ECHO_TIME = 1.5  # s for which a sound's echoes are expected
ECHO_POWER, ECHO_STRENGTH = 0.3, 0.7  # of a sound's own: an onset below both is its echo
RENEWED = 2.0  # times the least power since an onset: until it rises this far again, the same sound goes on
FADED = 0.01  # of a sound's peak power: where it ends,
QUIET = 2.5  # unless it sinks to this many noise floors first
LONGEST = 5.0  # s: a longer sound is cut here
MARGIN = 0.15  # s kept before and after a sound: its onset is judged against what came before


class Envelopes(NamedTuple):
    """``(sensors, frames)`` curves."""

    strength: Tensor  # of the onsets not yet explained
    level: Tensor  # power over the noise floor, at its highest in the frames nearby
    rate: float  # frames a second


@torch.no_grad()
def find_spans(signals: Tensor, sample_rate: float, geometry: Geometry, band: Band) -> list[Tensor]:
    """For each sound in ``(sensors, samples)``, the ``(sensors, 2)`` seconds between which the sensors hear it."""
    signals = signals.to(torch.promote_types(signals.dtype, torch.float32)).nan_to_num(0, 0, 0)
    powers, rate = band_powers(signals[None], sample_rate, band)
    relative = relative_powers(powers)
    recorded, strength = ~relative[0, :, 0].isnan(), onset_strength(relative)[0]
    strength = strength * (powers.shape[-2] / BANDS) ** (1 / 3)  # noise reaches further in fewer bands
    envelopes = Envelopes(strength, _widened(relative[0].nan_to_num().mean(-2), round(GAP / 10 * rate)), rate)
    live = int(recorded.any(-1).sum())
    witnesses = torch.full_like(recorded[0], max(2, min(WITNESSES, live - 1)), dtype=torch.int64)

    travel = float(geometry.limits.max())
    reach, context = math.ceil(rate * travel), round(rate * (2 * travel + CONTEXT))
    slack = 2 + (reach if travel < TOGETHER else round(rate * SLACK * float(geometry.tolerance)))
    # An onset is worth a search only if enough sensors have one within the time that sound takes to cross.
    untried = (_widened(strength, reach + 2) > FAINT).sum(0) >= witnesses
    spans: list[Tensor] = []
    while (candidates := strength.amax(0) * untried).max() > THRESHOLD:
        anchor = int(candidates.argmax())
        window = slice(max(0, anchor - context), min(anchor + context, len(untried)))
        shifts = geometry.pairs.new_zeros(len(strength))
        if travel >= TOGETHER:
            shifts = _shifts(strength[:, window], rate, geometry)
        found = list(_take_sounds(envelopes, window, shifts, slack, int(witnesses[anchor])))
        for span, heard in found:
            spans.append(span)
            # Among a loud sound's echoes, a few onsets fit some place or other by chance.
            shadow = witnesses[
                max(0, round(rate * float(span.min())) - context // 2) : round(rate * float(span.max())) + context
            ]
            shadow.clamp_(min=min(live, max(geometry.unknowns + 1, math.ceil(REPEAT * heard))))
        if not found:
            untried[max(0, anchor - reach - slack) : anchor + reach + slack] = False
    return spans


def _widened(curves: Tensor, frames: int) -> Tensor:
    """The greatest value within ``frames`` either side, by doubling, since that may be thousands."""
    done = 0
    while done < frames:
        step = min(done + 1, frames - done)
        padded = functional.pad(curves, (step, step))
        curves = curves.maximum(padded[..., : -2 * step]).maximum(padded[..., 2 * step :])
        done += step
    return curves


def _shifts(strength: Tensor, rate: float, geometry: Geometry) -> Tensor:
    """The frames by which each sensor hears the best-fitting source after the first sensor does."""
    delays, likelihoods = Estimator(rate, "xcorr", None).likelihoods(
        functional.pad(strength, (0, len(strength)))[None], geometry
    )
    position = grid_search(likelihoods, geometry).position
    times = associate(delays, likelihoods, geometry, position).times[0]
    expected = geometry.arrivals(position)[0]
    times = expected + (times - expected - (times - expected).nanmean()).nan_to_num()
    return ((times - times.min()) * rate).round().long()


def _take_sounds(
    envelopes: Envelopes, window: slice, shifts: Tensor, slack: int, witnesses: int
) -> Iterator[tuple[Tensor, int]]:
    """Each sound in ``window`` that arrives with these shifts: its spans, and how many sensors heard it.

    Its onsets and their echoes leave ``envelopes``.
    """
    strength, level, rate = envelopes
    gap, longest = round(GAP * rate), round(LONGEST * rate)
    moments = torch.arange(window.start - int(shifts.max()), window.stop + longest, device=shifts.device)
    frames = moments + shifts[:, None]
    inside = (frames >= 0) & (frames < strength.shape[-1])
    frames = frames.clamp(0, strength.shape[-1] - 1)
    levels = level.gather(1, frames) * inside
    weakest = 0.0
    while True:
        exact = strength.gather(1, frames) * inside
        aligned = _widened(exact, slack)
        eligible = ((aligned > FAINT).sum(0) >= witnesses) & (aligned.amax(0) > THRESHOLD)
        eligible &= (aligned.mean(0) > weakest) & (moments < window.stop)
        if not eligible.any():
            return
        peak = int((((aligned / FAINT).log1p() + 1e-3 * exact).sum(0) * eligible).argmax())
        own = aligned[:, peak]
        heard = own > FAINT
        notes = eligible & (aligned[heard].mean(0) > NOTE * own[heard].mean())
        chain = (_widened(notes.float(), gap // 2) == 0).cumsum(0)
        first, last = (int(index) for index in (notes & (chain == chain[peak])).nonzero().aminmax())
        # A long sound from another place also overlaps here, but some sensors heard it begin too early.
        early = (exact[:, max(0, first - gap) : max(0, first - slack)] > own[:, None].clamp(min=FAINT)).any(-1)
        if weakest and early.sum() > (1 - REPEAT) / 2 * heard.sum():
            return
        witnesses = max(witnesses, math.ceil(REPEAT * int(heard.sum())))
        weakest = max(weakest, WEAKEST_REPEAT * float(own.mean()))

        loudness = levels[heard].clamp(min=1).log().mean(0).exp()
        faded = loudness[last:] < max(QUIET, FADED * float(loudness[first : last + 1].max()))
        end = min(last + int((faded.cumsum(0) == 0).sum()), first + longest)
        explained = _echoes(exact / own[:, None], levels, first, last, rate)
        explained[:, max(0, first - slack) : last + gap // 2 + slack] = True
        sensor, moment = (explained & inside).nonzero().T
        strength[sensor, frames[sensor, moment]] = 0
        span = (moments[0] + shifts[:, None] + shifts.new_tensor([first, end])).double() / rate
        yield span + span.new_tensor([-MARGIN, MARGIN]), int(heard.sum())


def _echoes(shares: Tensor, levels: Tensor, first: int, last: int, rate: float) -> Tensor:
    """Which onsets belong to a sound whose notes run from ``first`` to ``last``, given as ``shares`` of its own."""
    tail = slice(last, last + round(ECHO_TIME * rate))
    power = levels[:, first : last + round(GAP * rate)].amax(-1, keepdim=True)
    echoes = torch.zeros_like(shares, dtype=torch.bool)
    echoes[:, tail] = (levels[:, tail] < ECHO_POWER * power) & (shares[:, tail] < ECHO_STRENGTH)
    echoes[:, tail] |= levels[:, tail] < RENEWED * levels[:, tail].cummin(-1).values
    return echoes
