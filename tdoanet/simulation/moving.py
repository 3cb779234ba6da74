"""Sources that move, with known paths, for trying ``track`` with no download."""

import math
from typing import NamedTuple

import torch
from torch import Tensor

from tdoanet.geometry import SPEED_OF_LIGHT, speed_of_sound
from tdoanet.simulation.draws import Draws
from tdoanet.simulation.scene import SAMPLE_RATE, TEMPERATURE, Scene

YARD = 12.0  # m, the side of the square that the sensors span
POSTS = (0.6, 3.5)  # m: alternate heights, so that the array is not flat
GROUND = 0.4  # the ground's reflection coefficient
NOISE = 0.01  # the sensors' noise, where a source's RMS is 1 / distance in metres
OVERSAMPLING = 8  # At this rate, a straight line between samples is as good as the sound itself.
TRUTH_RATE = 10  # positions a second
RUN_IN = 1.0  # s for which the sources have already sounded when the recording starts
HALL = (7.0, 8.0, 3.5)  # m
CALL, PAUSE = (0.8, 2.0), (0.2, 0.9)  # s for which the walker calls, and is silent


def simulate_moving(seed: int = 0, seconds: float = 10.0, sensors: Tensor | None = None) -> Scene:
    """Eight microphones round a yard hear a walker who calls now and then, and a small drone that crosses overhead.

    The scene's ``times``, ``positions`` and ``labels`` have a row for each source, ten times a second. ``sensors``
    ``(sensors, 3)`` replaces the microphones, in metres from the yard's corner.

    >>> scene = simulate_moving(seconds=1)
    >>> scene.signals.shape, scene.labels[:3]
    (torch.Size([8, 16000]), ('walker', 'drone', 'walker'))
    """
    draws, speed = Draws(seed), speed_of_sound(TEMPERATURE)
    side = torch.tensor([[0, 0], [1, 0], [2, 0], [2, 1], [2, 2], [1, 2], [0, 2], [0, 1]]) * YARD / 2
    posts = torch.column_stack([side + draws.uniform(-0.5, 0.5, 8, 2), torch.tensor(POSTS).repeat(4)])
    sensors = posts.double().round(decimals=1) if sensors is None else sensors.double()
    time = torch.arange(-round(RUN_IN * SAMPLE_RATE), round(seconds * SAMPLE_RATE), dtype=torch.float64) / SAMPLE_RATE
    first, second = (2 * math.pi * draws.uniform(0, 1, 2)).tolist()
    walk, flight = first + 0.3 * time, second - 0.45 * time
    paths = {
        "walker": torch.column_stack([YARD / 2 + 4 * walk.cos(), YARD / 2 + 3 * walk.sin(), 0 * time + 1.6]),
        "drone": torch.column_stack([YARD / 2 + 5 * flight.cos(), YARD / 2 + 2 * (2 * flight).sin(), 5 + flight.sin()]),
    }
    sounds = voice(time, 140, draws) * _calls(time, draws), 0.7 * voice(time, 210, draws)
    signals = NOISE * draws.normal(len(sensors), int((time >= 0).sum()))
    for path, sound in zip(paths.values(), sounds, strict=True):
        signals += heard_along(sound, path, time, sensors, speed) + GROUND * heard_along(
            sound, path, time, sensors * torch.tensor([1, 1, -1]), speed
        )
    shown = (time >= 0).nonzero()[:: SAMPLE_RATE // TRUTH_RATE, 0]
    positions = torch.stack([path[shown] for path in paths.values()], 1).flatten(0, 1).round(decimals=3)
    times, labels = time[shown].repeat_interleave(len(paths)), tuple(paths) * len(shown)
    return Scene(
        (0.9 * signals / signals.abs().max()).float(),
        SAMPLE_RATE,
        sensors,
        speed,
        TEMPERATURE,
        positions,
        times,
        labels,
    )


class Flight(NamedTuple):
    """Single delays, each measured at a time of its own, and the truth behind them."""

    sensors: Tensor  # (8, 3) metres
    speed: float
    times: Tensor  # (delays,) seconds
    pairs: Tensor  # (delays, 2)
    delays: Tensor  # (delays,) seconds
    positions: Tensor  # (delays, 3)


def simulate_flight(seed: int = 0, seconds: float = 60.0, rate: float = 400.0, obstacles: float = 0.0) -> Flight:
    """A drone flies at about 1.5 m/s among radio anchors in the corners of a hall, and times neighbouring ones in turn.

    The delays have 10 cm of noise, one in twenty is off by a metre or so, and each anchor has an offset of about 5 cm.
    ``obstacles`` is the share of the time for which each path is longer by 40 cm or so, for three seconds on end.

    >>> simulate_flight(seconds=1).delays.shape
    torch.Size([400])
    """
    draws, count = Draws(seed), round(seconds * rate)
    sensors = (
        torch.cartesian_prod(*[torch.tensor([0.0, 1])] * 3) * torch.tensor(HALL) + draws.uniform(-0.3, 0.3, 8, 3)
    ).double()
    times = (torch.arange(count, dtype=torch.float64) + draws.uniform(0, 1, count)) / rate
    waves = (times[:, None, None] * draws.uniform(0.3, 1.6, 3, 3) + draws.uniform(0, 2 * math.pi, 3, 3)).sin()
    positions = torch.tensor(HALL) * (0.5 + 0.13 * waves.sum(2))
    pairs = (torch.arange(count)[:, None] + torch.arange(2)) % len(sensors)
    ranges = (positions[:, None] - sensors[pairs]).norm(dim=2) + 0.05 * draws.normal(len(sensors))[pairs]
    errors = draws.normal(count) * torch.where(draws.uniform(0, 1, count) < 0.05, 1.5, 0.1)
    spells = len(sensors), math.ceil(seconds / 3) + 2
    detours = 0.8 * draws.uniform(0, 1, *spells) * (draws.uniform(0, 1, *spells) < obstacles)
    ranges = ranges + detours[pairs, (times[:, None] / 3 + pairs / len(sensors)).long()]
    return Flight(
        sensors, SPEED_OF_LIGHT, times, pairs, (ranges[:, 0] - ranges[:, 1] + errors) / SPEED_OF_LIGHT, positions
    )


def heard_along(sound: Tensor, path: Tensor, time: Tensor, sensors: Tensor, speed: float) -> Tensor:
    """What ``(sensors, 3)`` hear from time 0 of a ``sound`` that moves along ``path``, with its Doppler shift."""
    fine = torch.fft.irfft(torch.fft.rfft(sound), OVERSAMPLING * len(sound)) * OVERSAMPLING
    now, signals = time[time >= 0], []
    for distance in torch.cdist(sensors, path, compute_mode="donot_use_mm_for_euclid_dist"):
        arrival = time + distance / speed
        after = torch.searchsorted(arrival, now).clamp(1, len(time) - 1)
        place = (after - (arrival[after] - now) / (arrival[after] - arrival[after - 1])).clamp(min=0) * OVERSAMPLING
        signals.append(torch.lerp(fine[place.long()], fine[place.long() + 1], place.frac().to(fine)) / distance[after])
    return torch.stack(signals).to(sound)


def voice(time: Tensor, pitch: float, draws: Draws) -> Tensor:
    """A wavering harmonic tone with hiss, of about unit RMS."""
    phase = 2 * math.pi * pitch * (time + 0.005 * (5 * time + float(draws.uniform(0, 6, 1))).sin())
    hiss = draws.normal(len(time) + 2)
    return (
        sum((order * phase).sin().to(hiss) / order for order in range(1, 13)) + (hiss[2:] + hiss[1:-1] + hiss[:-2]) / 4
    )


def _calls(time: Tensor, draws: Draws) -> Tensor:
    """1 during each call, and 0 between them."""
    count = math.ceil(float(time[-1] - time[0]))
    ends = torch.column_stack([draws.uniform(*CALL, count), draws.uniform(*PAUSE, count)]).flatten().cumsum(0)
    return (torch.searchsorted(ends.double(), time) % 2 == 0).float()
