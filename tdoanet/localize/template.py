"""Finding one sensor's onsets at the others: a matched filter over spectrograms, then a search for one place.

The filter gives each sensor a few lags at which it may have heard the template. Echoes, a song's repeats and other
callers all give such peaks, but only the direct sound's lags are all those of one place.
"""

import math
from functools import cache
from typing import NamedTuple

import numpy as np
import torch
from torch.nn import functional

from tdoanet import dsp
from tdoanet.localize.cells import moving_sum, spread
from tdoanet.localize.neighbours import Neighbours
from tdoanet.model import Deployment
from tdoanet.spectrogram import Spectrogram

SATURATION = 4.0  # nats: a stronger onset is hardly surer, so a loud sound that half fits does not beat a faint copy
HEARD_NATS = 0.5  # nats out of the matched filter: about six standard deviations of Gaussian noise
WITNESS_NATS = 1.5  # nats out of it, for a witness: outdoor noise is far from Gaussian
VOTERS = 4  # sensors that confirm a template's notes; further ones miss the fainter
# Of the best match at nearby lags, what a note must have at its own. An impulse is smeared by the walls on its way.
NOTE_PEAK, IMPULSE_PEAK = 0.96, 0.9
FLANK = 5  # bands on each side of a note
PEAKS = 8  # of each sensor's filter, among which the search chooses
# Each step of the search tries this many points, keeps the best, and scatters the next ones a third as far round them.
POINTS, KEPT, SCATTERS = 1024, 32, (0.45, 0.15, 0.05, 0.017)  # the last in units of the array's size


class Match(NamedTuple):
    """Where a template was found. Arrays start with the sensors."""

    place: np.ndarray  # (3,) metres
    lags: np.ndarray  # frames; for a sensor that did not hear it, those of the place
    heights: np.ndarray  # nats out of the matched filter, and 0 for such a sensor
    blur: int  # frames by which the lags may be off
    aligned: np.ndarray  # (sensors, frames, bands): the cells that those lags put under the template


def match(
    template: np.ndarray, cells: np.ndarray, near: Neighbours, witnesses: int, spectrogram: Spectrogram
) -> Match | None:
    """Find the first sensor's ``(frames, bands)`` in the others' ``cells``, which run on by their reach at each end."""
    scores = matched_filter(template, cells)
    reach = scores.shape[1] // 2
    blur = round(float((scores[0] > 0.8 * scores[0, reach]).sum()) / 2)
    if reach > 4 * blur:  # what most lags have in common is other sounds
        scores -= np.partition(scores, reach // 2, axis=1)[:, reach // 2, None]
    scores *= (np.abs(np.arange(-reach, reach + 1)) <= near.reach[:, None]) & (scores > HEARD_NATS)
    if (scores[1:].max(1) > WITNESS_NATS).sum() + 1 < witnesses:
        return None
    place, lags, heights = best_lags(scores, near.deployment, math.hypot(near.tolerance, blur / 2), spectrogram.rate)
    lags, heights[0] = np.r_[0, lags[1:].clip(-reach, reach)], max(scores[0, reach], 2 * WITNESS_NATS)
    aligned = np.stack([own[reach + lag :][: len(template)] for own, lag in zip(cells, lags, strict=True)])
    return Match(place, lags, heights, blur, aligned)


def confirmed(template: np.ndarray, found: Match, witnesses: int, note: int, is_impulse: bool) -> np.ndarray:
    """The template's notes that the other sensors have too, and have better at these lags than at some a little off.

    The best few sensors vote, each by how well it heard. ``note`` is the frames over which cells are compared.
    """
    own, (band, frame) = np.zeros_like(template, bool), template.T.nonzero()
    order = 1 + np.argsort(-found.heights[1:], kind="stable")[: min(VOTERS, np.count_nonzero(found.heights[1:]))]
    if len(order) + 1 < witnesses:
        return own
    votes = np.minimum(found.heights[order], found.heights[order[witnesses - 2]])  # so that too few cannot win
    off, peak = max(found.blur, note // 2), IMPULSE_PEAK if is_impulse else NOTE_PEAK
    frames, ours = (frame + off * np.array([[0], [1], [-1], [2], [-2]])) % len(template), template[frame, band]
    shared = ours * saturated(found.aligned[order[:, None, None], frames, band])  # (voters, shifts, cells)
    # Sums over each cell's surroundings, which are taken in blocks of frames to save time.
    block = frame // max(2 * max(note, 2 * found.blur) // 3, 1)
    values, cell = torch.from_numpy(np.vstack([ours, *shared]).T.copy()), torch.from_numpy(block * own.shape[1] + band)
    sums = values.new_zeros((block.max() + 1) * own.shape[1], values.shape[1]).index_add_(0, cell, values).numpy()
    sums = moving_sum(moving_sum(sums.reshape(-1, own.shape[1], values.shape[1]), 1, 0), 2, 1)[block, band].T
    weight, local, there = sums[0], sums[1:].reshape(shared.shape), shared[:, 0]
    usual = (there * there).sum(1) / (there @ ours).clip(1e-9)
    agreed = (local[:, 0] > usual[:, None] / 4 * weight) & (local[:, 0] > peak * local.max(1))
    # An unbroken run of cells in one band is one note, which a third of it may confirm.
    notes = np.cumsum(np.diff(band * 2 * len(template) + frame, prepend=-1) != 1)
    own[frame, band] = (np.bincount(notes, ours * (3 * (votes @ agreed > 0.501 * votes.sum()) - 1)) > 0)[notes]
    return own


def rematch(part: np.ndarray, found: Match, start: int, drift: int) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """Match a part of the template, from the frame ``start``, within ``drift`` frames of the lags that were found.

    Returns each sensor's shift, the height of the filter there, and the nats under the part.
    """
    cells = np.pad(
        found.aligned[:, max(0, start - drift) : start + len(part) + drift],
        ((0, 0), (max(0, drift - start), drift), (0, 0)),
    )
    shifted = np.stack([cells[:, step : step + len(part)] for step in range(2 * drift + 1)], 1)
    heights = np.tensordot(saturated(shifted), weights(part), 2)
    best = np.r_[drift, heights[1:].argmax(1)]
    chosen = np.arange(len(best)), best
    return best - drift, heights[chosen], shifted[chosen].sum((1, 2), where=part > 0)


def saturated(cells: np.ndarray) -> np.ndarray:
    divisor = cells * (1 / SATURATION)
    divisor += 1
    return np.divide(cells, divisor, out=divisor)


def weights(template: np.ndarray) -> np.ndarray:
    """A template at unit norm, with negative flanks in frequency so that a broader sound does not match it."""
    flanks = moving_sum(template, FLANK, -1) / FLANK * (spread(template, 1, 1, -1) == 0)
    return (template - flanks) / np.linalg.norm(template)


def matched_filter(template: np.ndarray, onsets: np.ndarray) -> np.ndarray:
    """``(sensors, lags)`` nats: a ``(frames, bands)`` template, at unit norm, slid along longer ``onsets``."""
    lags, (first, last) = onsets.shape[1] - len(template) + 1, np.flatnonzero(template.any(1))[[0, -1]]
    template, onsets = weights(template[first : last + 1]), onsets[:, first : last + lags]
    bands, size = template.any(0), dsp.fast_length(onsets.shape[1])
    ours, theirs = (
        torch.fft.rfft(torch.from_numpy(cells), size) for cells in (template.T[bands], saturated(onsets.mT[:, bands]))
    )
    return torch.fft.irfft(theirs.mul_(ours.conj_physical_()).sum(1), size)[:, :lags].numpy()


def best_lags(
    scores: np.ndarray, deployment: Deployment, tolerance: float, rate: float
) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """The place whose lags behind the first sensor meet the highest peaks of ``(sensors, lags)``, which centre on 0.

    Returns the place and, for each sensor, its lag in frames and the height of its peak, which is 0 if none is within
    three times its ``tolerance`` in frames.
    """
    curves = torch.from_numpy(scores)
    tops = curves * (curves == functional.max_pool1d(curves, 5, 1, 2))
    heights, lags = (x.numpy() for x in tops.topk(min(PEAKS, scores.shape[1])))
    lags = (lags - scores.shape[1] // 2).astype(np.float32)

    sensors = deployment.sensors.numpy()
    size = float(np.linalg.norm(sensors - sensors[0], axis=1).max())
    places = sensors[:1]
    for scatter in SCATTERS:
        points = (places[:, None] + scatter * size * _cloud().reshape(len(places), -1, 3)).reshape(-1, 3)
        expected = lags_from(points, deployment, rate).astype(np.float32)
        width = math.hypot(tolerance, scatter / 3 * size * rate / float(deployment.speed))
        misses = (expected.T[:, None] - lags[..., None]) / width  # (sensors, peaks, points)
        fits = heights[..., None] / (1 + misses * misses)
        # The first sensor heard it loudest, so of places that fit alike, the nearer is the likelier.
        nearness = 1 / (1 + np.linalg.norm(points - sensors[0], axis=1) / (size + 1e-9))
        best = np.argsort(-fits[1:].max(1).sum(0) * (3 + nearness), kind="stable")[:KEPT]
        places = points[best]
    chosen = np.arange(len(lags)), fits[..., best[0]].argmax(1)
    met = (np.abs(misses[..., best[0]][chosen]) < 3) & (heights[chosen] > 0)
    return places[0], np.where(met, lags[chosen], expected[best[0]]).round().astype(int), heights[chosen] * met


def lags_from(points: np.ndarray, deployment: Deployment, rate: float) -> np.ndarray:
    """The frames ``(..., sensors)`` by which each sensor's clock shows a sound from ``points`` after the first's."""
    times = deployment.arrivals(torch.from_numpy(np.asfortranarray(points)))  # quicker with each coordinate contiguous
    return (times - times[..., :1]).numpy() * rate


@cache
def _cloud() -> np.ndarray:
    """Points round the origin, with Student's heavy tails so that some lie far outside the array."""
    random = np.random.default_rng(0)
    return random.standard_normal((POINTS, 3)) / np.sqrt(random.chisquare(3, (POINTS, 1)) / 3)
