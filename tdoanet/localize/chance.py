"""Whether sensors could seem to share a sound by chance, judged by time slides.

Rain, surf and gusts start sounds at every sensor, and some of those line up as if from one place. So each sound's
template is also slid along the whole stretch of every other sensor, with the sounds themselves and their echoes cut
out. The share p of the slides that match as well is the chance of that sensor's match, in this weather. If the sensor
does hear the sound, p is taken to have the density a·pᵃ⁻¹, which gives its odds for a source. The sounds that fail are
weather too, so they are put back, and the others are tried again.
"""

import math
from collections.abc import Sequence
from dataclasses import replace
from functools import cache

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional

from tdoanet import dsp
from tdoanet.localize.cells import spread
from tdoanet.localize.sounds import ECHO_TIME, GAP, UNKNOWNS, Sound
from tdoanet.localize.template import FLANK, HEARD_NATS, saturated, weights
from tdoanet.spectrogram import Spectrogram

SHAPE, HEARING = 0.15, 0.5  # a, and the chance that a neighbour hears a sound at all
TAIL = (0.1, 0.02)  # shares of the slides: the best matches fall off exponentially, as they do between these two
LEAST_CHANCE = 1e-8  # A stretch of a minute cannot vouch for less.
SURE_ODDS = 12.0  # log odds for a source. A stretch of bad weather has some hundreds of onsets to try


def beyond_chance(sounds: list[Sound], onsets: np.ndarray, quantum: float, spectrogram: Spectrogram) -> list[Sound]:
    """``onsets`` are ``(sensors, frames, bands)``, in steps of ``quantum`` nats.

    So few sensors that any lags fit some place cannot give high odds. Their other sounds stay too, but are not sure.
    """
    sure = sounds
    while len(kept := _passing(sure, onsets, quantum, spectrogram)) < len(sure):
        sure = kept
    return sure + [replace(one, is_sure=False) for one in sounds if len(one.sensors) <= UNKNOWNS and one not in sure]


def _passing(sounds: list[Sound], onsets: np.ndarray, quantum: float, spectrogram: Spectrogram) -> list[Sound]:
    size, passing = dsp.fast_length(onsets.shape[1]), []

    @cache
    def background(sensor: int) -> Tensor:
        cells = _without(sounds, sensor, onsets[sensor] * np.float32(quantum), spectrogram)
        return torch.fft.rfft(torch.from_numpy(saturated(cells.T.copy())), size)

    for sound in sounds:
        odds, template = -sound.places + (len(sound.sensors) - 1) * math.log(1 - HEARING), weights(sound.onsets).T
        bands = torch.from_numpy(np.flatnonzero(template.any(1)))
        ours = torch.fft.rfft(torch.from_numpy(template)[bands], size).conj_physical_()
        for sensor, height in zip(sound.sensors[1 : sound.heard].tolist(), sound.heights[1:].tolist(), strict=False):
            slides = torch.fft.irfft(background(sensor).index_select(0, bands).mul_(ours).sum(0), size)
            odds += math.log1p(HEARING / (1 - HEARING) * SHAPE * _chance(slides, height, sound.width) ** (SHAPE - 1))
            if odds >= SURE_ODDS:
                passing.append(sound)
                break
    return passing


def _without(sounds: Sequence[Sound], sensor: int, onsets: np.ndarray, spectrogram: Spectrogram) -> np.ndarray:
    for sound in sounds:
        for lag in sound.lags[: sound.heard][sound.sensors[: sound.heard] == sensor]:
            before, after = spectrogram.frames(GAP / 2), spectrogram.frames(ECHO_TIME if sound.is_impulse else GAP)
            first, bands = sound.first + lag, spread(sound.pattern.max(0) > 0, FLANK, FLANK, 0)
            onsets[max(first - before, 0) : max(first + len(sound.pattern) + after, 0), bands] = 0
    return onsets


def _chance(slides: Tensor, height: float, width: int) -> float:
    """That the best of ``width`` slides in a row is this high."""
    width = min(width, len(slides))
    best = functional.max_pool1d(slides[None], width, max(width // 4, 1))[0].numpy()
    low, high = np.quantile(best, 1 - np.array(TAIL))
    scale = max((high - low) / math.log(TAIL[0] / TAIL[1]), HEARD_NATS / 6)
    return max(float(np.mean(best >= height)), TAIL[1] * math.exp(min((high - height) / scale, 0)), LEAST_CHANCE)
