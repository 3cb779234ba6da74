"""Random propagation paths at 16 kHz: rooms, open air, shallow water and woods.

Each place but a wood is a box with six reflection coefficients. Early echoes come from the image-source method (Allen
and Berkley, 1979). What scatters, and what lies beyond the computed images, arrives as plane waves from random
directions with the same energy. Open air keeps only the ground and perhaps a wall; water has a surface that inverts.
"""

import math
from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from tdoanet.simulation.draws import Draws
from tdoanet.simulation.sources import NEPERS, RATE

TAPS = 6144  # samples of response: the longest reverberation has fallen by 20 dB and the usual one by 50
SAMPLES_PER_METRE = RATE / 343.0
ORDERS = (5, 5, 7)  # images along x, y and z: about 50 ms of echoes
RAYS = 2000  # plane waves in the diffuse tail
LEAD = 64  # samples before the direct sound, which leave room for the ripple of fractional delays


class Paths(NamedTuple):
    """``spectra`` is ``(scenes, sensors, bins)``. ``arrivals`` of the direct sound and ``sensors`` are in samples."""

    spectra: Tensor
    arrivals: Tensor
    sensors: Tensor


def random_paths(draws: Draws, scenes: int, sensors: int, size: int, aperture: Tensor | None) -> Paths:
    """Transfer functions for an FFT of ``size``. Sensors lie within ``aperture`` metres of each other, or anywhere."""
    box = random_boxes(draws, scenes)
    source = box * draws.uniform(0.03, 0.97, scenes, 3)
    return room_paths(draws, box, source, random_sensors(draws, box, sensors, aperture), size)


def random_boxes(draws: Draws, scenes: int) -> Tensor:
    """The ``(scenes, 3)`` sides of rooms, in metres."""
    return torch.cat([draws.log_uniform(3, 11, scenes, 2), draws.uniform(2.3, 4, scenes, 1)], -1)


def random_sensors(draws: Draws, box: Tensor, sensors: int, aperture: Tensor | None) -> Tensor:
    """``(scenes, sensors, 3)`` metres from a corner of each room."""
    scenes = len(box)
    positions = box[:, None] * draws.uniform(0.05, 0.95, scenes, sensors, 3)
    if aperture is not None:
        # Most compact arrays are level, and some have their sensors all round a circle or a sphere.
        offsets = draws.normal(scenes, sensors, 3)
        offsets[..., 2] *= draws.chance(0.5, scenes, 1)
        offsets = F.normalize(offsets, dim=-1) * aperture.view(-1, 1, 1) / 2
        centre = box * draws.uniform(0.2, 0.8, scenes, 3)
        positions = (centre[:, None] + offsets).clamp(0.02 * box[:, None], 0.98 * box[:, None])
    return positions


def room_paths(draws: Draws, box: Tensor, source: Tensor, positions: Tensor, size: int) -> Paths:
    """From one ``(scenes, 3)`` source. Equal draws give equal walls, wherever it is. The direct sound has gain 1."""
    scenes, sensors, _ = positions.shape
    direct = (positions - source[:, None]).norm(dim=-1).clamp(min=0.05)

    volume = box.prod(-1, keepdim=True)
    bounces_per_metre = (1 / box).sum(-1, keepdim=True) / 2  # surface / (4 · volume)
    reverberation = draws.uniform(0.12, 1.0, scenes, 1)  # seconds
    absorption = (0.161 / (4 * bounces_per_metre * reverberation)).clamp(max=0.9)  # Sabine's formula
    walls, diffuse = _surfaces(draws, absorption)
    # Half of the rooms are ideal mirrors. The others scatter, and have sources that do not radiate evenly.
    rough = draws.chance(0.5, scenes, 1)
    specular = 1 - rough * draws.uniform(0, 0.4, scenes, 1)
    unevenness = rough * draws.uniform(0, 0.5, scenes, 1)

    distances, gains = _images(box, source, positions, walls * specular.sqrt()[..., None])
    gains = gains * (unevenness[..., None] * draws.normal(scenes, 1, gains.shape[-1])).exp()
    horizon = (box * box.new_tensor(ORDERS)).amin(-1, keepdim=True)
    gains = gains * (distances < horizon[..., None])

    span = (TAPS - LEAD) / SAMPLES_PER_METRE
    radius = direct.mean(-1, keepdim=True) + span * draws.uniform(0, 1, scenes, RAYS).square()
    spacing = 2 * (span * (radius - direct.mean(-1, keepdim=True))).sqrt() / RAYS  # metres from one ray to the next
    bounces = bounces_per_metre * radius
    # Paths that graze the walls bounce less than the mean, so real tails decay more slowly than Eyring's.
    energy = 4 * math.pi / volume * spacing * (1 - absorption) ** (bounces * draws.uniform(0.7, 1, scenes, 1))
    energy = diffuse * energy * (1 - specular**bounces).where(radius < horizon, 1)
    directions = F.normalize(draws.normal(scenes, 3, RAYS), dim=1)
    distances = torch.cat([distances, radius[:, None] + (positions - positions.mean(1, keepdim=True)) @ directions], -1)
    gains = torch.cat([gains, (energy.sqrt() * draws.normal(scenes, RAYS))[:, None].expand(-1, sensors, -1)], -1)

    spectra = _spectra(draws, (distances - direct[..., None]) * SAMPLES_PER_METRE, gains, rough, size)
    return Paths(spectra * direct[..., None], direct * SAMPLES_PER_METRE, positions * SAMPLES_PER_METRE)


def woodland_paths(draws: Draws, scenes: int, sensors: int, size: int) -> Paths:
    """Sensors up to 60 m apart. Each hears the ground's echo, and trunks whose share grows with the distance."""
    radius = draws.uniform(4, 30, 1, 1, 1)
    around = F.normalize(draws.normal(scenes, sensors, 2), dim=-1) * radius
    positions = torch.cat([around, draws.uniform(0.5, 2.5, scenes, sensors, 1)], -1)
    source = torch.cat([radius * draws.uniform(-1.6, 1.6, scenes, 1, 2), draws.log_uniform(0.3, 15, scenes, 1, 1)], -1)
    direct = (positions - source).norm(dim=-1, keepdim=True).clamp(min=1)
    ground = (direct.square() + 4 * source[..., 2:] * positions[..., 2:]).sqrt()

    time = torch.arange(TAPS, device=draws.device) - draws.uniform(1, 60, scenes, sensors, 1)
    decay = math.log(1000) / (RATE * draws.uniform(0.15, 1.2, scenes, 1, 1))
    struck = draws.uniform(0, 1, scenes, sensors, TAPS) < draws.log_uniform(0.01, 0.5, scenes, 1, 1)
    trunks = F.normalize(draws.normal(scenes, sensors, TAPS) * struck * (time > 0) * (-decay * time).exp(), dim=-1)
    strength = (direct / draws.log_uniform(20, 150, scenes, 1, 1)) ** draws.uniform(0.5, 1, scenes, 1, 1)

    frequencies = torch.fft.rfftfreq(size, device=draws.device)
    softness = draws.log_uniform(0.05, 4, scenes, 1, 1)  # cycles a sample, above which the ground absorbs
    echo = draws.uniform(-0.5, 0.9, scenes, 1, 1) * direct / ground / (1 + 1j * frequencies / softness)
    spectra = 1 + echo * (-2j * math.pi * frequencies * (ground - direct) * SAMPLES_PER_METRE).exp()
    spectra = spectra + torch.fft.rfft(trunks * strength.clamp(max=2), size)
    air = (-NEPERS * direct * draws.uniform(0, 0.8, scenes, 1, 1) * frequencies.square()).exp()  # to 0.2 dB/m at 8 kHz
    return Paths(spectra * air, direct[..., 0] * SAMPLES_PER_METRE, positions * SAMPLES_PER_METRE)


def _surfaces(draws: Draws, absorption: Tensor) -> tuple[Tensor, Tensor]:
    """Reflection coefficients ``(scenes, axis, near or far wall)``, and the share of a room's diffuse field."""
    scenes = len(absorption)
    unlike = draws.chance(0.5, scenes, 1, 1) * draws.uniform(-0.8, 0.8, scenes, 3, 2)
    room = (1 - absorption[..., None]) ** ((1 + unlike) / 2)
    air = draws.uniform(0.2, 0.9, scenes, 3, 2) * draws.chance(0.15, scenes, 3, 2)
    air[:, 2, 0], air[:, 2, 1] = draws.uniform(0, 0.95, scenes), 0
    water = torch.zeros_like(room)
    water[:, 2, 0], water[:, 2, 1] = draws.uniform(0.2, 0.9, scenes), draws.uniform(-1, -0.6, scenes)
    place = draws.pick(torch.tensor([0.85, 0.06, 0.05, 0.04]), scenes)
    walls = torch.stack([room, air, water, torch.zeros_like(room)])[place, torch.arange(scenes)]
    diffuse = draws.log_uniform(1e-3, 0.5, scenes).where(place > 0, 1) * (place < 3)
    return walls, diffuse[:, None]


def _images(box: Tensor, source: Tensor, positions: Tensor, walls: Tensor) -> tuple[Tensor, Tensor]:
    """Each image source's distance and gain at each sensor: ``(scenes, sensors, images)``."""
    squares, gains = positions.new_zeros(*positions.shape[:2], 1), positions.new_ones(len(box), 1)
    for axis, order in enumerate(ORDERS):
        cell = torch.arange(-order, order + 1, device=box.device)
        side, along = box[:, axis, None], source[:, axis, None]
        image = cell * side + along.where(cell % 2 == 0, side - along)
        near, far = (cell // 2).abs(), ((cell + 1) // 2).abs()  # bounces off the two walls
        gain = walls[:, axis, :1] ** near * walls[:, axis, 1:] ** far
        squares = (squares[..., None] + (image[:, None] - positions[..., axis, None]).square()[:, :, None]).flatten(-2)
        gains = (gains[..., None] * gain[:, None]).flatten(-2)
    distances = squares.sqrt().clamp(min=0.05)
    return distances, gains[:, None] / distances


def _spectra(draws: Draws, lags: Tensor, gains: Tensor, rough: Tensor, size: int) -> Tensor:
    """Sum echoes that come ``lags`` samples after the direct sound. In rough rooms later echoes are duller."""
    scenes, sensors, _ = lags.shape
    gains = gains * ((lags > -0.5) & (lags < TAPS - LEAD - 1))
    taps = gains.new_zeros(scenes, sensors, TAPS).scatter_add_(
        -1, (lags + LEAD).round().long().clamp(0, TAPS - 1), gains
    )
    time = (torch.arange(TAPS, device=lags.device) - LEAD).clamp(min=0)
    dulled = (rough * (1 - (-time / draws.log_uniform(100, 4000, scenes, 1)).clamp(min=-30).exp()))[:, None] * taps
    frequencies = torch.fft.rfftfreq(size, 1 / RATE, device=lags.device)
    low_pass = 1 / (1 + 1j * frequencies / draws.log_uniform(1000, 8000, scenes, 1, 1))
    return torch.fft.rfft(taps - dulled, size) + torch.fft.rfft(dulled, size) * low_pass
