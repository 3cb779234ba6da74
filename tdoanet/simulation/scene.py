"""A small outdoor scene with known answers, for trying ``locate`` and ``calibrate`` with no download."""

import math
from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor

from tdoanet.geometry import speed_of_sound
from tdoanet.model.nodes import turned
from tdoanet.simulation.draws import Draws

SAMPLE_RATE = 16_000
TEMPERATURE = 15.0  # °C
FIELD = 60.0  # m, the side of the square that the sensors span
MASTS = (1.5, 9.0)  # m: alternate heights, so that the array is not flat and sees height
SPACING = 1.5  # s between sounds
LENGTH = 0.25  # s, of each sound
GROUND = 0.4  # the ground's reflection coefficient
NOISE = 0.003  # the sensors' noise, where a sound peaks at about 10 / distance in metres
LABELS = ("clap", "whistle", "bark", "whistle", "clap", "bark")
NODES = ((0, 0, 1.5), (FIELD, 4, 1.5), (26, FIELD, 1.5))  # m, where the small arrays stand
TETRAHEDRON = ((0, 0.1, -0.035), (0.087, -0.05, -0.035), (-0.087, -0.05, -0.035), (0, 0, 0.106))  # m right, forward, up
OFFSET, DRIFT = 0.5, 30e-6  # the most by which a free clock is off, in seconds and in seconds a second


@dataclass(frozen=True)
class Scene:
    """Recordings, and the truth behind them. Lengths are metres above flat ground, and times are seconds."""

    signals: Tensor  # (sensors, samples), float32 within ±1
    sample_rate: int
    sensors: Tensor  # (sensors, 3)
    speed: float
    temperature: float  # °C
    positions: Tensor  # (events, 3)
    times: Tensor  # (events,): when each sound left its source
    labels: tuple[str, ...]
    clocks: Tensor | None = None  # (sensors, 2): by how much each is ahead at time 0, and its drift
    nodes: Tensor | None = None  # (sensors,), numbered from 0
    headings: Tensor | None = None  # (nodes,) degrees clockwise from +y


def simulate_scene(seed: int = 0, *, rounds: int = 1, free_clocks: bool = False, nodes: bool = False) -> Scene:
    """Nine recorders on a 60 m field hear ``rounds`` times six sounds, one after another, with a ground echo and noise.

    With ``nodes`` there are three recorders instead, each with a `TETRAHEDRON` of microphones that faces any way.

    >>> scene = simulate_scene()
    >>> scene.signals.shape, scene.positions.shape
    (torch.Size([9, 160000]), torch.Size([6, 3]))
    """
    draws = Draws(seed)
    line = torch.linspace(0, FIELD, 3)
    places = torch.cartesian_prod(line, line) + draws.uniform(-5, 5, 9, 2)
    sensors = torch.column_stack([places, torch.tensor(MASTS).repeat(5)[:9]]).double().round(decimals=2)
    node, headings = torch.arange(len(sensors)), None
    if nodes:
        node, headings = torch.arange(len(NODES)).repeat_interleave(len(TETRAHEDRON)), draws.uniform(0, 360, len(NODES))
        arms = turned(np.tile(TETRAHEDRON, (len(NODES), 1)), headings[node].double().numpy())
        sensors = torch.tensor(NODES)[node] + torch.from_numpy(arms)
    labels = LABELS * rounds
    events = len(labels)
    angles = 2 * math.pi * (torch.arange(events) + draws.uniform(0, 0.6, events)) / (len(LABELS) + (rounds > 1) / 3)
    spots = FIELD * (0.5 + draws.uniform(0.15, 0.6, events, 1) * torch.column_stack([angles.cos(), angles.sin()]))
    positions = torch.column_stack([spots, draws.uniform(1.5, 6, events)]).double().round(decimals=2)
    times = 0.75 + SPACING * torch.arange(events, dtype=torch.float64)
    clocks = torch.zeros(len(sensors), 2, dtype=torch.float64)
    if free_clocks:  # sounds at an even pace would fit several offsets equally well
        times += OFFSET + draws.uniform(0, SPACING / 3, events).double().cumsum(0).round(decimals=2)
        clocks = draws.uniform(-1, 1, int(node[-1]) + 1, 2).double()[node] * clocks.new_tensor([OFFSET, DRIFT])

    speed = speed_of_sound(TEMPERATURE)
    samples = round((float(times[-1]) + SPACING + 0.25 + OFFSET * free_clocks) * SAMPLE_RATE)
    signals = NOISE * draws.normal(len(sensors), samples)
    span = round(SPACING * SAMPLE_RATE)
    frequencies = torch.fft.rfftfreq(span, 1 / SAMPLE_RATE, dtype=torch.float64)
    for label, position, time in zip(labels, positions, times, strict=True):
        images = torch.stack([position, position * torch.tensor([1, 1, -1])])
        distances = torch.cdist(images, sensors)[..., None]
        gains = torch.tensor([1, GROUND])[:, None, None] / distances
        # Within one sound, a drift adds up to a tenth of a sample, so each is only shifted.
        firsts, late = (clocks[:, :1] + clocks[:, 1:] * time) * SAMPLE_RATE, distances / speed
        paths = torch.polar(gains, -2 * math.pi * frequencies * (late + firsts % 1 / SAMPLE_RATE)).sum(0)
        heard = torch.fft.irfft(torch.fft.rfft(10 * _sound(label, draws), span) * paths, span)
        for signal, sound, first in zip(signals, heard, firsts.floor() + round(float(time) * SAMPLE_RATE), strict=True):
            signal[int(first) : int(first) + span] += sound
    signals *= 0.9 / signals.abs().max()
    truth = clocks if free_clocks else None, node if nodes else None, headings
    return Scene(signals, SAMPLE_RATE, sensors, speed, TEMPERATURE, positions, times, labels, *truth)


def _sound(label: str, draws: Draws) -> Tensor:
    time = torch.arange(round(LENGTH * SAMPLE_RATE)) / SAMPLE_RATE
    hiss = draws.normal(len(time)) / 3
    if label == "clap":
        return hiss * (-time / 0.02).exp()
    start, end, harmonics = (1500, 3500, 2) if label == "whistle" else (600, 350, 10)
    pitch = (start + (end - start) * time / LENGTH) * draws.uniform(0.9, 1.1, 1)
    orders = torch.arange(1, harmonics + 1)[:, None]
    tone = ((2 * math.pi * orders * pitch.cumsum(0) / SAMPLE_RATE).sin() / orders).sum(0) / 2
    return (tone + hiss / 4) * (time / 0.005).clamp(max=1) * (1 - time / LENGTH)
