"""Test sets of real sounds in rooms and woods that the training simulator did not make.

Simulated rooms come from pyroomacoustics, and measured ones from recorded impulse responses. Woods are trunks
that each scatter once. All are at 16 kHz, with white sensor noise. The SNR is that of the window itself.
"""

import logging
from collections.abc import Iterator
from dataclasses import dataclass, fields, replace
from pathlib import Path
from typing import Any

import numpy as np
from scipy.signal import fftconvolve, istft, resample_poly, stft
from tqdm import trange

from tdoanet.io import audio_files, read_audio
from tdoanet.networks.base import RATE

log = logging.getLogger(__name__)

SPEED = 343.0  # m/s, as in pyroomacoustics
WINDOWS_A_ROOM = 10
FACES = ("west", "east", "south", "north", "floor", "ceiling")
SILENCE = 1e-2  # of a clip's mean power: a window with less of the dry sound in it is dropped
MEASURED_DELAY, MEASURED_LIMIT = 200, 250  # samples
COMMON_NOISE = -10  # dB against the source
ANIMALS = ("dog_bark", "rooster")  # the kinds of other sound that join the birds outdoors
BIRD_BAND, BIRD_GATE = 1500, 12  # Hz from which, and dB over a frequency's median by which, a field recording is song
WOOD_SIDE, WOOD_TAPS = 240, 12_000  # m; samples of echoes


@dataclass(frozen=True)
class WindowSet:
    """``signals`` is ``(windows, 2, samples)``. The other arrays have one value a window; times are in seconds."""

    signals: np.ndarray
    delays: np.ndarray
    limits: np.ndarray
    reverberation: np.ndarray  # T60, or NaN where it was not set
    kinds: np.ndarray  # of sound
    snr: np.ndarray  # dB
    sample_rate: float = RATE


Sounds = list[tuple[str, np.ndarray]]


def window_sets(data: Path, windows: int, seed: int = 0) -> Iterator[tuple[str, WindowSet]]:
    """Each set by name, with about ``windows`` windows."""
    random = np.random.default_rng(seed)
    speech, other, responses = read_sounds(data, "speech"), read_sounds(data, "other"), read_responses(data)
    rooms = -(-windows // WINDOWS_A_ROOM)
    for name, sounds in (("measured speech", speech), ("measured other", other)):
        measured = measured_set(random, sounds, responses, rooms)
        yield name, measured
        signs = np.where(random.random((len(measured.delays), 2, 1)) < 0.25, -1, 1).astype(np.float32)
        yield f"{name}, inverted", replace(measured, signals=measured.signals * signs)
    near = _join([_near(random, speech) for _ in trange(rooms, desc="near rooms", leave=False, disable=None)])
    yield "near", _with_noise(random, near, 6.0 * random.integers(6, size=len(near.delays)))
    wide = _join([_wide(random, speech) for _ in trange(rooms, desc="wide rooms", leave=False, disable=None)])
    yield "wide", _with_noise(random, wide)
    for rate in (8_000, 44_100, 96_000):
        resampled = replace(near, signals=resample_poly(near.signals, rate, RATE, axis=-1), sample_rate=rate)
        yield f"near, {rate / 1000:g} kHz", _with_noise(random, resampled)
    yield "near, common noise", _with_noise(random, _with_hiss(random, near))
    animals = [read_birds(data), [sound for sound in other if sound[0] in ANIMALS]]
    if not (animals := [sounds for sounds in animals if sounds]):
        log.warning(f"The outdoor set is left out: {data} has neither birds nor sounds of {' or '.join(ANIMALS)}.")
        return
    yield "outdoor", outdoor_set(random, animals, rooms)


def outdoor_set(random: np.random.Generator, animals: list[Sounds], woods: int) -> WindowSet:
    """Each wood has one group of ``animals``. Half of the windows hold a second animal, 3 to 12 dB weaker."""
    everyone = [sound for sounds in animals for sound in sounds]
    clean = _join([_wood(random, animals[index % len(animals)], everyone) for index in range(woods)])
    return _with_noise(random, clean)


def measured_set(
    random: np.random.Generator, sounds: Sounds, responses: list[np.ndarray], rooms: int, samples: int = 2048
) -> WindowSet:
    """``WINDOWS_A_ROOM`` windows for each of ``rooms`` random pairs of measured responses, at 0 to 30 dB."""
    return _with_noise(random, _join([_measured(random, sounds, responses, samples) for _ in range(rooms)]))


def read_sounds(data: Path, name: str) -> Sounds:
    """Clips with their kind: "speech", or else the file's name up to its last underscore."""
    paths = _files(data / "sounds" / name)
    return [(name if name == "speech" else path.stem.rsplit("_", 1)[0], read_audio(path, RATE)[0][0]) for path in paths]


def read_birds(data: Path) -> Sounds:
    """The songs in field recordings. Their background is cut out, or it would be a broadband source of its own."""
    sounds = []
    for path in audio_files(data / "birds") if (data / "birds").is_dir() else []:
        frequencies, _, spectra = stft(read_audio(path, RATE)[0][0], RATE, noverlap=192)
        is_song = np.abs(spectra) > 10 ** (BIRD_GATE / 20) * np.median(np.abs(spectra), -1, keepdims=True)
        song = istft(spectra * (is_song & (frequencies[:, None] > BIRD_BAND)), RATE, noverlap=192)[1]
        sounds.append(("birds", song.astype(np.float32)))
    return sounds


def read_responses(data: Path) -> list[np.ndarray]:
    """The response from each direction at the last microphone, which is at the array's centre."""
    return [read_audio(path, RATE)[0][-1] for path in _files(data / "room_responses" / "sphere")]


def _files(folder: Path) -> list[Path]:
    if not (paths := audio_files(folder)):
        raise ValueError(
            f"{folder} holds no audio. --data needs sounds/speech, sounds/other and room_responses/sphere."
        )
    return paths


def _near(random: np.random.Generator, sounds: Sounds) -> WindowSet:
    """The protocol of Berg, O'Connor, Åström and Oskarsson (2022)."""
    box = np.array([6, 4, 2.5])
    sensors = box / 2 + np.array([[0, -0.25, 0], [0, 0.25, 0]])
    return _simulated(random, sounds, box, sensors, random.choice([0.2, 0.4, 0.6]), 2048)


def _wide(random: np.random.Generator, sounds: Sounds) -> WindowSet:
    box = random.uniform([4, 4, 2.5], [9, 9, 3.5])
    while np.linalg.norm(np.subtract(*(sensors := random.uniform(0.3, box - 0.3, (2, 3))))) > 5.4:
        pass
    return _simulated(random, sounds, box, sensors, random.uniform(0.25, 0.8), 8192)


def _simulated(
    random: np.random.Generator,
    sounds: Sounds,
    box: np.ndarray,
    sensors: np.ndarray,
    reverberation: float,
    samples: int,
) -> WindowSet:
    source = random.uniform(0.1, box - 0.1)
    ranges = np.linalg.norm(sensors - source, axis=-1)
    delay, limit = (ranges[0] - ranges[1]) / SPEED, np.linalg.norm(sensors[0] - sensors[1]) / SPEED
    (responses,) = shoebox_responses(box, sensors, source[None], reverberation)
    return _windows(random, sounds, list(responses), samples, delay, limit, reverberation)


def shoebox_responses(
    box: np.ndarray, sensors: np.ndarray, sources: np.ndarray, reverberation: float, uneven: np.ndarray | None = None
) -> list[np.ndarray]:
    """Each source's ``(sensors, taps)``, by pyroomacoustics. ``uneven`` multiplies each face's absorption."""
    try:
        import pyroomacoustics
    except ImportError:
        raise ValueError("This study simulates with pyroomacoustics. Run: pip install pyroomacoustics") from None
    absorption, order = pyroomacoustics.inverse_sabine(reverberation, box)
    shares = (absorption * (np.ones(len(FACES)) if uneven is None else uneven)).clip(max=1).tolist()
    materials = pyroomacoustics.make_materials(**dict(zip(FACES, shares, strict=True)))
    room = pyroomacoustics.ShoeBox(box, fs=RATE, materials=materials, max_order=order).add_microphone_array(sensors.T)
    for source in sources:
        room.add_source(source)
    room.compute_rir()
    taps = max(len(response) for own in room.rir for response in own)
    return [np.stack([np.pad(one, (0, taps - len(one))) for one in own]) for own in zip(*room.rir, strict=True)]


def _measured(random: np.random.Generator, sounds: Sounds, responses: list[np.ndarray], samples: int) -> WindowSet:
    """Two responses from different directions, aligned on their direct sound and then delayed."""
    shifts = random.integers(MEASURED_DELAY + 1, size=2)
    chosen = [responses[index] for index in random.choice(len(responses), 2, replace=False)]
    arrivals = [np.argmax(np.abs(response)) + shift for response, shift in zip(chosen, shifts, strict=True)]
    delayed = [np.pad(response, (shift, 0)) for response, shift in zip(chosen, shifts, strict=True)]
    return _windows(random, sounds, delayed, samples, (arrivals[0] - arrivals[1]) / RATE, MEASURED_LIMIT / RATE, np.nan)


def _wood(random: np.random.Generator, sounds: Sounds, others: Sounds) -> WindowSet:
    """Two sensors 10 to 60 m apart among 200 to 800 trunks a hectare, each 10 to 40 cm thick."""
    spacing, density, radius = random.uniform([10, 0.02, 0.05], [60, 0.08, 0.2])
    sensors = np.array([[-spacing / 2, 0, 1.5], [spacing / 2, 0, 1.5]])
    trunks = random.uniform(-WOOD_SIDE / 2, WOOD_SIDE / 2, (round(density * WOOD_SIDE**2), 2))
    signs = random.choice([-1, 1], len(trunks))

    def heard(sounds: Sounds) -> WindowSet:
        source, responses, arrivals = random.uniform([-45, -35, 0.5], [45, 35, 12]), [], []
        for sensor in sensors:
            direct, ground = np.linalg.norm(sensor - source * [[1, 1, 1], [1, 1, -1]], axis=-1)
            there, back = (np.linalg.norm(trunks - end[:2], axis=-1).clip(1) for end in (source, sensor))
            paths = np.hypot(there + back, source[2] - sensor[2])
            # A cylinder's echo, less what other trunks shade on the longer way.
            echoes = signs * np.sqrt(radius / (2 * there * back * paths)) * np.exp(density * radius * (direct - paths))
            lags = np.round(np.r_[direct, ground, paths] / SPEED * RATE).astype(int)
            responses.append(np.bincount(lags, np.r_[1 / direct, 0.4 / ground, echoes])[:WOOD_TAPS])
            arrivals.append(lags[0] / RATE)
        return _windows(random, sounds, responses, 16_384, arrivals[0] - arrivals[1], spacing / SPEED, np.nan)

    wanted, second = heard(sounds), heard(others).signals
    gains = (random.random(WINDOWS_A_ROOM) < 0.5) * 10 ** (-random.uniform(3, 12, WINDOWS_A_ROOM) / 20)
    levels = wanted.signals.std(-1, keepdims=True) / (second.std(-1, keepdims=True) + 1e-20)
    return replace(wanted, signals=wanted.signals + gains[:, None, None] * levels * second)


def _windows(
    random: np.random.Generator,
    sounds: Sounds,
    responses: list[np.ndarray],
    samples: int,
    delay: float,
    limit: float,
    reverberation: float,
) -> WindowSet:
    """Windows of random clips, heard through two responses."""
    lead = int(np.argmax(np.abs(responses[0])))
    taps = max(map(len, responses))
    filters = np.stack([np.pad(response, (0, taps - len(response))) for response in responses]).astype(np.float32)
    signals, kinds = [], []
    for index in random.integers(len(sounds), size=WINDOWS_A_ROOM):
        kind, clip = sounds[index]
        powers = np.lib.stride_tricks.sliding_window_view(clip**2, samples)[::128].mean(-1)
        start = 128 * random.choice(np.flatnonzero(powers >= SILENCE * powers.mean())) + lead
        stretch = np.pad(clip, (taps - 1, lead))[start : start + samples + taps - 1]
        signals.append(fftconvolve(stretch[None], filters, mode="full", axes=-1)[:, taps - 1 :][:, :samples])
        kinds.append(kind)
    same = np.ones(WINDOWS_A_ROOM)
    return WindowSet(
        np.stack(signals), delay * same, limit * same, reverberation * same, np.array(kinds), np.inf * same
    )


def _join(sets: list[WindowSet]) -> WindowSet:
    columns: dict[str, Any] = {
        field.name: np.concatenate([getattr(part, field.name) for part in sets])
        for field in fields(WindowSet)
        if field.name != "sample_rate"
    }
    return WindowSet(**columns)


def _with_hiss(random: np.random.Generator, clean: WindowSet) -> WindowSet:
    """Add the same white noise to both channels, as a recorder's own electronics do."""
    level = clean.signals.std((1, 2), keepdims=True) * 10 ** (COMMON_NOISE / 20)
    return replace(clean, signals=clean.signals + level * random.standard_normal(clean.signals[:, :1].shape))


def _with_noise(random: np.random.Generator, clean: WindowSet, snr: np.ndarray | None = None) -> WindowSet:
    """Add each sensor's own white noise, at ``snr`` or else at 0 to 30 dB."""
    snr = random.uniform(0, 30, len(clean.delays)) if snr is None else snr
    level = clean.signals.std(-1, keepdims=True) * 10 ** (-snr[:, None, None] / 20)
    noisy = clean.signals + level * random.standard_normal(clean.signals.shape, np.float32)
    return replace(clean, signals=noisy.astype(np.float32), snr=snr)
