"""Labelled recordings of whole arrays in rooms, for training and judging position networks."""

import math
from typing import NamedTuple

import torch
from torch import Tensor

from tdoanet.dsp import real_inverse_fft
from tdoanet.simulation.draws import Draws
from tdoanet.simulation.pairs import MAX_OFFSET, excerpts, sensor_noise
from tdoanet.simulation.rooms import SAMPLES_PER_METRE, TAPS, random_boxes, random_sensors, room_paths
from tdoanet.simulation.sources import NEPERS, RATE, unit_power

WALL_GAP = 0.1  # m between a source, or an array of fixed shape, and the nearest face
LEVEL_SPREAD = 3.0  # dB either side of their mean at which several sources are heard
WARP_OVERSAMPLING = 8  # straight lines between samples this dense are within 2% of a full band's waveform


class ArrayScenes(NamedTuple):
    """One batch of whole arrays. Lengths are in metres.

    Attributes:
        signals: ``(scenes, sensors, samples)``.
        sensors: ``(scenes, sensors, 3)``.
        sources: ``(scenes, sources, 3)``, in the middle of the window. NaN fills up a scene that has fewer.
        room: ``(scenes, 2, 3)``, the lowest and the highest corner of what holds the sources. Sides may be infinite.
    """

    signals: Tensor
    sensors: Tensor
    sources: Tensor
    room: Tensor


def random_arrays(
    draws: Draws,
    clips: Tensor,
    scenes: int,
    samples: int,
    sensors: int | Tensor,
    aperture: Tensor | None = None,
    sources: tuple[int, int] = (1, 1),
    pace: float = 0.0,
) -> ArrayScenes:
    """Play ``(clips, length)`` sounds in random rooms, at 16 kHz and 343 m/s.

    Args:
        sensors: how many to place, within ``(scenes,)`` metres of ``aperture`` or anywhere; or the ``(sensors, 3)``
            coordinates of one array, round which each room is then laid.
        sources: the fewest and the most that sound at once.
        pace: the greatest speed of a source over the floor, in metres a second. Its echoes move with its direct sound.
    """
    box, corner = random_boxes(draws, scenes), torch.zeros(scenes, 3, device=draws.device)
    if isinstance(sensors, int):
        places = random_sensors(draws, box, sensors, aperture)
    else:
        low, high = sensors.to(box).aminmax(dim=0)
        box = box.maximum(high - low + 2 * WALL_GAP)
        corner = low - WALL_GAP - (box - (high - low) - 2 * WALL_GAP) * draws.uniform(0, 1, scenes, 3)
        places = sensors.to(box) - corner[:, None]
    spots = WALL_GAP + (box[:, None] - 2 * WALL_GAP) * draws.uniform(0, 1, scenes, sources[1], 3)
    count = sources[0] + draws.integers(sources[1] - sources[0] + 1, scenes, 1)
    sounding = torch.arange(sources[1], device=draws.device) < count

    size, walls, mixture = samples + TAPS + 2 * MAX_OFFSET, int(draws.integers(2**62)), torch.zeros(())
    for spot, is_on in zip(spots.unbind(1), sounding.T, strict=True):
        paths = room_paths(Draws(walls, draws.device), box, spot, places, size)
        lags = paths.arrivals - paths.arrivals.amin(-1, keepdim=True)
        angle = -2 * math.pi * torch.fft.rfftfreq(size, device=draws.device) * lags[..., None]
        spectra = paths.spectra * torch.polar(paths.arrivals.reciprocal()[..., None].expand_as(angle), angle)
        spectra = spectra * torch.fft.rfft(excerpts(draws, clips, scenes, size, samples))[:, None]
        heard = real_inverse_fft(spectra, size)
        heard = _moving(draws, heard, spot[:, None] - places, pace, samples) if pace else heard[..., -samples:]
        gain = is_on * (NEPERS * draws.uniform(-LEVEL_SPREAD, LEVEL_SPREAD, scenes)).exp()
        mixture = mixture + unit_power(heard.flatten(1)).view_as(heard) * gain[:, None, None]
    signals = unit_power(mixture.flatten(1)).view_as(mixture) + sensor_noise(draws, *mixture.shape)
    truth = (spots + corner[:, None]).masked_fill(~sounding[..., None], math.nan)
    return ArrayScenes(signals, places + corner[:, None], truth, torch.stack([corner, corner + box], 1))


def _moving(draws: Draws, heard: Tensor, offsets: Tensor, pace: float, samples: int) -> Tensor:
    """A window of ``heard``, as if its source passed ``(scenes, sensors, 3)`` from the sensors in mid-window."""
    scenes, _, size = heard.shape
    heading = draws.uniform(0, 2 * math.pi, scenes, 1)
    velocity = draws.uniform(0, pace, scenes, 1) * torch.cat([heading.cos(), heading.sin(), 0 * heading], -1)
    steps = torch.arange(samples, device=draws.device)
    ranges = (offsets[..., None] + velocity[:, None, :, None] * ((steps - samples / 2) / RATE)).norm(dim=2)
    late = (ranges - offsets.norm(dim=-1, keepdim=True)) * SAMPLES_PER_METRE
    fine = real_inverse_fft(torch.fft.rfft(heard), WARP_OVERSAMPLING * size) * WARP_OVERSAMPLING
    place = (steps + (size - samples) - late - (-late).amax((1, 2), keepdim=True).ceil() - 1) * WARP_OVERSAMPLING
    below = place.long().clamp(min=0)
    return fine.gather(-1, below).lerp(fine.gather(-1, below + 1), place.frac())
