"""Windows of whole arrays with known sources: simulated rooms, or the user's recordings."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
import torch
from scipy.signal import fftconvolve
from tqdm import trange

from tdoanet.evaluation.intervals import widest_groups
from tdoanet.evaluation.room_sets import read_sounds, shoebox_responses
from tdoanet.io import Recordings, Sensors
from tdoanet.io.truth import Places, angles_of, only_warnings, read_takes
from tdoanet.model import Deployment
from tdoanet.networks.base import RATE
from tdoanet.networks.positions import SPEED
from tdoanet.simulation.arrays import random_arrays
from tdoanet.simulation.draws import Draws, stream_key
from tdoanet.simulation.sources import CLIP, synthesize

SAMPLES, SENSORS = RATE // 2, 6
WINDOWS_A_ROOM = 4
BOXES = ((4, 4, 2.5), (9, 9, 3.5))  # m: the smallest and the largest room
REVERBERATION = (0.4, 0.7)  # s
UNEVEN = (0.4, 1.6)  # of the mean absorption, which each face has
SENSOR_GAP, SOURCE_GAP, TALKER_GAP = 0.3, 0.5, 1.0  # m from the faces, and between two talkers
SNR = (10.0, 20.0)  # dB for one talker, and for several
ROOM_ERROR, WRONG_ROOM = 0.03, 0.5  # m: each face's standard deviation, and by how much each side is too long or short
# What a method is told of a simulated room, from its (2, 3) corners.
KNOWLEDGE: dict[str, Callable[[np.ndarray, np.random.Generator], dict[str, Any]]] = {
    "nothing": lambda box, random: {},
    "bounds": lambda box, random: {"bounds": box},
    "room": lambda box, random: {"room": box + random.normal(0, ROOM_ERROR, box.shape)},
    "wrong-room": lambda box, random: {
        "room": box + WRONG_ROOM * random.choice([-1, 1], 3) * (np.arange(2)[:, None] == random.integers(2, size=3))
    },
}


@dataclass(frozen=True)
class Case:
    """One window. ``points`` ``(sources, 3)`` and ``angles`` ``(sources, 2)`` are as in `tdoanet.io.truth.Places`."""

    read: Callable[[], np.ndarray]  # gives (sensors, samples)
    sample_rate: float
    deployment: Deployment
    points: np.ndarray
    angles: np.ndarray
    group: str  # shared by windows that are likely to fail together
    file: str = ""
    span: tuple[float, float] = (0.0, 0.0)


def recorded_cases(
    truth: Places, sensors: Sensors, deployment_of: Callable[[Recordings], Deployment], speed: float
) -> list[Case]:
    """Grouped by their files or, where those are few, by their sources' places."""
    takes = read_takes(truth, sensors, speed)
    files = [truth.files[take.rows[0]] if truth.files else "" for take in takes]
    places = [
        f"{name} {truth.points[take.rows].round(1)} {truth.angles[take.rows].round()}"
        for name, take in zip(files, takes, strict=True)
    ]
    groups = widest_groups(files, places, np.arange(len(takes)))
    with only_warnings():
        deployments = {one: deployment_of(one) for one in dict.fromkeys(take.recordings for take in takes)}
    return [
        Case(
            take.read,
            take.recordings.sample_rate,
            deployments[take.recordings].at((take.start + take.end) / 2),
            truth.points[take.rows],
            truth.angles[take.rows],
            str(group),
            name,
            (take.start, take.end),
        )
        for take, name, group in zip(takes, files, groups, strict=True)
    ]


def simulated_cases(
    windows: int, sources: int, knows: str, data: Path | None, array: Sensors | None, seed: int
) -> list[Case]:
    """The speech of ``data`` in pyroomacoustics' rooms, or else new scenes from the training's simulator."""
    if data is not None and array is not None:
        raise ValueError("--data places its own six microphones. Leave out --sensors, or --data.")
    random, cases = np.random.default_rng([seed, 1]), []
    scenes = _synthetic(windows, sources, array, seed) if data is None else _spoken(windows, sources, data, seed)
    for signals, sensors, points, box, room in scenes:
        deployment = Deployment.of(sensors, speed=SPEED, **KNOWLEDGE[knows](box, random))
        angles = angles_of(points - sensors.mean(0))
        cases.append(Case(signals.copy, RATE, deployment, points, angles, str(room)))
    return cases


Scenes = Iterator[tuple[np.ndarray, np.ndarray, np.ndarray, np.ndarray, int]]  # as `ArrayScenes`, and the room's number


def _synthetic(windows: int, sources: int, array: Sensors | None, seed: int) -> Scenes:
    draws = Draws(stream_key(seed, "positions study"))
    clips = synthesize(draws, min(windows * sources, 256), CLIP)
    sensors: int | torch.Tensor = SENSORS
    if array is not None:
        sensors = Deployment.of(array.positions - array.positions.mean(0), speed=SPEED).in_three_dimensions().sensors
    for room in trange(windows, desc="rooms", leave=False, disable=None):
        signals, own, points, box = random_arrays(draws, clips, 1, SAMPLES, sensors, None, (sources, sources))
        yield signals[0].numpy(), own[0].double().numpy(), points[0].double().numpy(), box[0].double().numpy(), room


def _spoken(windows: int, sources: int, data: Path, seed: int) -> Scenes:
    random, speech = np.random.default_rng(seed), [clip for _, clip in read_sounds(data, "speech")]
    for first in trange(0, windows, WINDOWS_A_ROOM, desc="rooms", leave=False, disable=None):
        box = random.uniform(*BOXES)
        sensors, points = random.uniform(SENSOR_GAP, box - SENSOR_GAP, (SENSORS, 3)), np.zeros((0, 3))
        while len(points) < sources:
            point = random.uniform(SOURCE_GAP, box - SOURCE_GAP)
            points = (
                np.vstack([points, point]) if (np.linalg.norm(points - point, axis=1) > TALKER_GAP).all() else points
            )
        responses = shoebox_responses(box, sensors, points, random.uniform(*REVERBERATION), random.uniform(*UNEVEN, 6))
        for _ in range(min(WINDOWS_A_ROOM, windows - first)):
            talkers = random.choice(len(speech), sources, replace=len(speech) < sources)
            mixture = sum(heard(random, speech[one], own, SAMPLES) for one, own in zip(talkers, responses, strict=True))
            yield with_noise(random, mixture, SNR[sources > 1]), sensors, points, np.stack([0 * box, box]), first  # type: ignore[arg-type]


def heard(random: np.random.Generator, sound: np.ndarray, response: np.ndarray, samples: int) -> np.ndarray:
    """A loud excerpt through a ``(sensors, taps)`` response, with the echoes of what came before, at unit power."""
    powers = np.lib.stride_tricks.sliding_window_view(np.pad(sound, (0, samples)) ** 2, samples)[::128].mean(-1)
    start, taps = 128 * random.choice(np.flatnonzero(powers >= powers.mean() / 4)), response.shape[-1]
    excerpt = np.pad(sound, (taps - 1, samples))[start : start + taps - 1 + samples]
    signals = fftconvolve(excerpt[None], response, axes=1)[:, taps - 1 :][:, :samples]
    return signals / signals.std()


def with_noise(random: np.random.Generator, signals: np.ndarray, snr: float) -> np.ndarray:
    return (signals + random.normal(size=signals.shape) * signals.std() * 10 ** (-snr / 20)).astype(np.float32)
