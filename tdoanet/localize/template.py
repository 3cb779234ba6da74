"""Finding one sensor's onsets at the others: a matched filter over spectrograms, then a search for one place.

The filter gives each sensor a few lags at which it may have heard the template. Echoes, a song's repeats and other
callers all give such peaks, but only the direct sound's lags are all those of one place.
"""

from functools import cache

import numpy as np
import torch
from torch.nn import functional

from tdoanet import dsp
from tdoanet.localize.spectrogram import moving_sum, spread
from tdoanet.model import Deployment

SATURATION = 4.0  # nats: a stronger onset is hardly surer, so a loud sound that half fits does not beat a faint copy
FLANK = 5  # bands on each side of a note
PEAKS = 8  # of each sensor's filter, among which the search chooses
# Each step of the search tries this many points, keeps the best, and scatters the next ones a third as far round them.
POINTS, KEPT, SCATTER = 1024, 32, (0.45, 0.15, 0.05, 0.017)  # the last in units of the array's size


def saturated(onsets: np.ndarray) -> np.ndarray:
    return onsets / (1 + onsets / SATURATION)


def weights(template: np.ndarray) -> np.ndarray:
    """A template at unit norm, with negative flanks in frequency so that a broader sound does not match it."""
    flanks = moving_sum(template, FLANK, -1) / FLANK * (spread(template, 1, 1, -1) == 0)
    return (template - flanks) / np.linalg.norm(template)


def matched_filter(template: np.ndarray, onsets: np.ndarray) -> np.ndarray:
    """``(sensors, lags)`` nats: a ``(frames, bands)`` template, at unit norm, slid along longer ``onsets``."""
    template = weights(template)
    bands, size = template.any(0), dsp.fast_length(onsets.shape[1])
    ours, theirs = (
        torch.fft.rfft(torch.from_numpy(np.ascontiguousarray(x.swapaxes(-1, -2)[..., bands, :])), size)
        for x in (template, saturated(onsets))
    )
    return torch.fft.irfft((theirs * ours.conj()).sum(1), size)[:, : onsets.shape[1] - len(template) + 1].numpy()


def best_lags(
    scores: np.ndarray, deployment: Deployment, tolerance: np.ndarray, rate: float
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
    for scatter in SCATTER:
        points = (places[:, None] + scatter * size * _cloud().reshape(len(places), -1, 3)).reshape(-1, 3)
        expected = lags_from(points, deployment, rate).astype(np.float32)
        width = np.hypot(tolerance, scatter / 3 * size * rate / float(deployment.speed)).astype(np.float32)
        misses = (expected.T[:, None] - lags[..., None]) / width[:, None, None]  # (sensors, peaks, points)
        fits = heights[..., None] / (1 + misses * misses)
        best = np.argsort(-fits[1:].max(1).sum(0), kind="stable")[:KEPT]
        places = points[best]
    chosen = np.arange(len(lags)), fits[..., best[0]].argmax(1)
    met = (np.abs(misses[..., best[0]][chosen]) < 3) & (heights[chosen] > 0)
    return places[0], np.where(met, lags[chosen], expected[best[0]]).round().astype(int), heights[chosen] * met


def lags_from(points: np.ndarray, deployment: Deployment, rate: float) -> np.ndarray:
    """The frames ``(..., sensors)`` by which each sensor's clock shows a sound from ``points`` after the first's."""
    times = deployment.travel_times(torch.from_numpy(points))
    times = (times if deployment.offsets is None else times + deployment.offsets).numpy()
    return (times - times[..., :1]) * rate


@cache
def _cloud() -> np.ndarray:
    """Points round the origin, with Student's heavy tails so that some lie far outside the array."""
    random = np.random.default_rng(0)
    return random.standard_normal((POINTS, 3)) / np.sqrt(random.chisquare(3, (POINTS, 1)) / 3)
