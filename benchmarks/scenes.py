"""The sound that speeds are measured on: public speech, played in pyroomacoustics' rooms, with white noise."""

import os
from dataclasses import replace
from functools import cache
from pathlib import Path

import numpy as np
import torch
from scipy.signal import fftconvolve

from tdoanet.evaluation.room_sets import read_sounds, shoebox_responses
from tdoanet.simulation.draws import Draws
from tdoanet.simulation.examples import with_echoes
from tdoanet.simulation.scene import Scene

RATE, SPEED = 16_000, 343.0
T60, SNR = 0.5, 20.0  # s, dB
ROOMS = 8
RING = 0.1 * np.column_stack([np.cos(np.arange(8) * np.pi / 4), np.sin(np.arange(8) * np.pi / 4), np.zeros(8)])


def public_data() -> Path:
    if not os.environ.get("TDOANET_DATA"):
        raise SystemExit("This suite is timed on real speech. Set TDOANET_DATA to the folder of public data.")
    return Path(os.environ["TDOANET_DATA"])


@cache
def speech() -> np.ndarray:
    return np.concatenate([clip for _, clip in read_sounds(public_data(), "speech")])


def heard(random: np.random.Generator, response: np.ndarray, samples: int, snr: float = SNR) -> np.ndarray:
    """An excerpt that is not a pause, with the echoes of what came before it."""
    length = samples + response.shape[-1] - 1
    while True:
        excerpt = speech()[(start := random.integers(len(speech()) - length)) : start + length]
        if excerpt[-samples:].std() > max(0.5 * excerpt.std(), 0.01):
            break
    signals = fftconvolve(excerpt[None], response, axes=1)[:, length - samples : length]
    return (signals + random.normal(size=signals.shape) * signals.std() * 10 ** (-snr / 20)).astype(np.float32)


def in_rooms(
    random: np.random.Generator, array: np.ndarray, windows: int, samples: int
) -> tuple[np.ndarray, np.ndarray]:
    """``(windows, sensors, samples)`` of a talker 1 to 2 m from an array, and that talker's offsets from it."""
    rooms = [_room(number, tuple(map(tuple, array))) for number in range(min(ROOMS, windows))]
    chosen = [rooms[window % len(rooms)] for window in range(windows)]
    return np.stack([heard(random, response, samples) for response, _ in chosen]), np.stack([one for _, one in chosen])


def scattered(sensors: int) -> np.ndarray:
    """An array for `in_rooms` that fills most of each."""
    return np.random.default_rng(sensors).uniform([-2.2, -2.2, -0.6], [2.2, 2.2, 1.5], (sensors, 3))


def echoic(scene: Scene) -> Scene:
    """A simulated scene with a tail of echoes, 3 dB under its direct sound."""
    signals = with_echoes(scene.signals, scene.sample_rate, T60, 0.7, 10 ** (-SNR / 20), Draws(0))
    return replace(scene, signals=torch.from_numpy(signals).float())


@cache
def _room(number: int, array: tuple[tuple[float, ...], ...]) -> tuple[np.ndarray, np.ndarray]:
    random = np.random.default_rng(number)
    box = random.uniform([5.5, 5.5, 2.6], [8, 8, 3.4])
    centre, turn = np.append(random.uniform(2.4, box[:2] - 2.4), 0.9), random.uniform(0, 2 * np.pi)
    offset = np.append(random.uniform(1, 2) * np.array([np.cos(turn), np.sin(turn)]), random.uniform(0.2, 0.7))
    return shoebox_responses(box, centre + np.array(array), (centre + offset)[None], T60)[0], offset
