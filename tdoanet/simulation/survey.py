"""A bird survey with known answers: recorders in a windy wood, singers that overlap, and a detector's tables."""

from pathlib import Path
from typing import NamedTuple

import numpy as np
import polars as pl
import soundfile
from scipy.ndimage import uniform_filter1d

from tdoanet import dsp
from tdoanet.geometry import speed_of_sound

TEMPERATURE = 15.0  # °C
NOISE = 0.002  # each recorder's, as a share of full scale
AUDIBLE = 50.0  # m at which a call's power has fallen to the noise's, and beyond which the detector misses it
ABSORPTION = 0.25  # dB a metre, by leaves and air
DIFFUSE = 45.0  # m at which what the trees scatter equals the direct sound
REVERBERATION = 0.5  # s in which it falls by 60 dB
CLIP = 3.0  # s that the detector judges at a time
RECALL = 0.9  # the share of audible clips in which it fires
FALSE_ALARMS = 0.01  # the share of clips in which it reports a label that is not there
SWELL, DROPS = 0.5, 3.0  # nats by which a recorder's background comes and goes, and the raindrops on it each second
TURBULENCE = 3e-6  # s by which a path of a metre wanders within a call. It grows with the root of the length
STAMP = "20240501_053000"


class Voice(NamedTuple):
    """A song of like notes, each a glide. Times are seconds, and frequencies hertz."""

    notes: int
    length: float
    pause: float
    first: float
    last: float
    variation: float  # of each note's frequencies, as a share


VOICES = {
    "whistler": Voice(4, 0.22, 0.08, 1900, 2500, 0.15),
    "triller": Voice(18, 0.05, 0.03, 6200, 4800, 0.12),
    "chiffer": Voice(5, 0.1, 0.25, 5800, 3400, 0.06),
    "piper": Voice(6, 0.12, 0.1, 3400, 3700, 0.08),
    "hooter": Voice(1, 0.7, 0.0, 750, 950, 0.04),
}


def write_survey(
    folder: str | Path,
    *,
    seed: int = 0,
    seconds: float = 60,
    grid: tuple[int, int] = (4, 3),
    spacing: float = 35,
    sample_rate: int = 32_000,
    pitch: float = 1,
    calls: float = 1.2,
    posts: int | None = None,
) -> pl.DataFrame:
    """Write ``audio/``, ``detections/`` as BirdNET would, and ``sensors.csv``. Returns each call's truth.

    ``spacing`` is in metres, ``pitch`` scales every voice, and there are ``calls`` a minute for each recorder. The
    truth's ``recorders`` is how many detected the call. With ``posts``, the singers keep to so many places.
    """
    folder, random, speed = Path(folder), np.random.default_rng(seed), speed_of_sound(TEMPERATURE)
    places = spacing * np.indices(grid).reshape(2, -1).T + random.normal(0, spacing / 20, (grid[0] * grid[1], 2))
    names = [f"R{index + 1:03}" for index in range(len(places))]
    count = round(calls * len(places) * seconds / 60)
    times, labels = np.sort(random.uniform(1, seconds - 3, count)), random.choice(list(VOICES), count).tolist()
    sources, heights = random.uniform(places.min(0), places.max(0), (count, 2)), random.uniform(0, 8, count)
    if posts is not None:
        post = random.integers(min(posts, count), size=count)
        sources, heights, labels = sources[post], heights[post], [list(VOICES)[one % len(VOICES)] for one in post]
    songs = [_song(VOICES[label], pitch, sample_rate, random) for label in labels]
    distances = np.hypot(np.linalg.norm(places[:, None] - sources, axis=-1), heights).clip(2)
    decibels = 20 * np.log10(AUDIBLE / distances) + ABSORPTION * (AUDIBLE - distances)  # over the noise

    detected, weather = np.zeros(count, int), random.spawn(1)[0]
    for part in ("audio", "detections"):
        (folder / part).mkdir(parents=True, exist_ok=True)
    for name, ranges, levels in zip(names, distances, decibels, strict=True):
        signal = _background(round(seconds * sample_rate), sample_rate, weather)
        rows: dict[tuple[float, float, str], float] = {}
        for call in np.flatnonzero(levels > -30):
            arrival, length = times[call] + ranges[call] / speed, len(songs[call]) / sample_rate
            first = int(arrival * sample_rate)
            steps = np.arange(len(songs[call]))
            wander = TURBULENCE * ranges[call] ** 0.5 * sample_rate * _wandering(len(steps), sample_rate / 3, weather)
            heard = _through_trees(
                np.interp(steps + wander, steps, songs[call]),
                arrival * sample_rate - first,
                ranges[call],
                sample_rate,
                random,
            )
            signal[first : first + len(heard)] += 10 ** (levels[call] / 20) * heard[: len(signal) - first]
            clips = {int((arrival + share * length) / CLIP) for share in (1 / 3, 2 / 3) if levels[call] > 0}
            clips = {clip for clip in sorted(clips) if random.random() < RECALL}
            confidence = round(float(1 / (1 + np.exp(1 - levels[call] / 8 + random.normal(0, 0.4)))), 3)
            rows |= {(CLIP * clip, CLIP * (clip + 1), labels[call]): confidence for clip in clips}
            detected[call] += bool(clips)
        for clip, label in np.argwhere(weather.random((int(seconds / CLIP), len(VOICES))) < FALSE_ALARMS).tolist():
            rows.setdefault((CLIP * clip, CLIP * (clip + 1), list(VOICES)[label]), round(weather.uniform(0.25, 0.5), 3))
        soundfile.write(folder / "audio" / f"{name}_{STAMP}.wav", (NOISE * signal).clip(-1, 1), sample_rate)
        table = [(*row, confidence) for row, confidence in sorted(rows.items())]
        pl.DataFrame(table, ["Start (s)", "End (s)", "Common name", "Confidence"], orient="row").write_csv(
            folder / "detections" / f"{name}_{STAMP}.BirdNET.results.csv"
        )
    sensors = pl.DataFrame({"sensor": names, "x": places[:, 0], "y": places[:, 1], "temperature": TEMPERATURE})
    sensors.write_csv(folder / "sensors.csv", float_precision=3)
    return pl.DataFrame({"time": times, "label": labels, "x": sources[:, 0], "y": sources[:, 1], "recorders": detected})


def _wandering(samples: int, step: float, random: np.random.Generator) -> np.ndarray:
    """A random curve of about unit size, which changes within ``step`` samples."""
    knots = random.standard_normal(int(samples / step) + 2)
    return np.interp(np.arange(samples), step * np.arange(len(knots)), knots).astype(np.float32)


def _background(samples: int, sample_rate: int, random: np.random.Generator) -> np.ndarray:
    """Hiss of about unit power that swells, gusts that rumble, and raindrops."""
    hiss, gusts = random.standard_normal((2, samples), np.float32)
    hiss *= np.exp(SWELL * _wandering(samples, sample_rate, random))
    width = 2 * (sample_rate // 400) + 1
    gusts = (
        width
        * uniform_filter1d(gusts, width, 0, mode="constant")
        * np.exp(_wandering(samples, 2 * sample_rate, random))
        / 4
    )
    drop = np.exp(-np.linspace(0, 5, sample_rate // 500))
    for start in random.integers(samples - len(drop), size=round(DROPS * samples / sample_rate)):
        hiss[start : start + len(drop)] += random.lognormal(1.5, 0.7) * drop * random.standard_normal(len(drop))
    return hiss + gusts


def _song(voice: Voice, pitch: float, sample_rate: int, random: np.random.Generator) -> np.ndarray:
    """Its notes have a power of about 1."""
    ends = pitch * np.array([voice.first, voice.last]) * (1 + voice.variation * random.uniform(-1, 1, (voice.notes, 2)))
    hertz = np.linspace(ends[:, 0], ends[:, 1], round(voice.length * sample_rate), axis=1)
    notes = 2 * np.sin(2 * np.pi * hertz.cumsum(1) / sample_rate) * np.sin(np.linspace(0, np.pi, hertz.shape[1]))
    return np.trim_zeros(np.pad(notes, ((0, 0), (0, round(voice.pause * sample_rate)))).ravel(), "b")


def _through_trees(
    song: np.ndarray, late: float, distance: float, sample_rate: int, random: np.random.Generator
) -> np.ndarray:
    """A song ``late`` by a fraction of a sample, and followed by what the trees scatter."""
    seconds = np.arange(round(REVERBERATION * sample_rate)) / sample_rate
    tail = random.standard_normal(len(seconds)) * 1e-3 ** (seconds / REVERBERATION) * (seconds > 0.003)
    size = dsp.fast_length(len(song) + len(tail))
    direct = np.exp(-2j * np.pi * np.fft.rfftfreq(size) * late)
    scattered = np.fft.rfft(tail, size) * min(distance / DIFFUSE, 1.2) / np.linalg.norm(tail)
    return np.fft.irfft(np.fft.rfft(song, size) * (direct + scattered))[: len(song) + len(tail)]
