"""``group`` on a million rows, and ``extract`` on real speech in a room beside pyroomacoustics' beamformers."""

import os
import tempfile
import time
from collections.abc import Iterator
from pathlib import Path

import numpy as np
import polars as pl
import pyroomacoustics
import soundfile
import torch
from scipy import signal

from benchmarks.commands import time_python
from benchmarks.scenes import RATE, RING, SPEED
from benchmarks.timing import Row
from tdoanet import pipeline
from tdoanet.evaluation.room_sets import read_sounds, shoebox_responses
from tdoanet.solvers.noise import ELLIPSE_SCALE

SECONDS = 30
BOX, CENTRE, T60 = np.array([6.0, 5, 2.8]), np.array([2.8, 2.3, 0.8]), 0.5
ROWS, POSTS, SEEDS = 1_000_000, 5000, range(3)


def run(device: torch.device) -> Iterator[Row]:
    with tempfile.TemporaryDirectory() as folder:
        yield posts(Path(folder))
        if data := os.environ.get("TDOANET_DATA"):
            yield from talkers(Path(folder), Path(data), device)


def posts(folder: Path) -> Row:
    """A tenth of the rows are strays."""
    random = np.random.default_rng(0)
    places, post, std = (
        random.uniform(0, 3000, (POSTS, 2)),
        random.integers(POSTS, size=ROWS),
        random.uniform(0.3, 2, ROWS),
    )
    points = places[post] + std[:, None] * random.standard_normal((ROWS, 2))
    points[: ROWS // 10] = random.uniform(0, 3000, (ROWS // 10, 2))
    errors = dict.fromkeys(("ellipse_major", "ellipse_minor"), ELLIPSE_SCALE * std) | {"ellipse_azimuth": 0 * std}
    rows = {"time": np.arange(ROWS), "x": points[:, 0], "y": points[:, 1], "species": post % 40, **errors}
    pl.DataFrame(rows).write_csv(folder / "calls.csv", float_precision=3)
    taken = time_python("-m", "tdoanet", "group", folder / "calls.csv", "-o", folder / "spots.csv")
    spots = pl.read_csv(folder / "spots.csv")
    apart = abs((spots["x", "y"].to_numpy() @ [1, 1j])[:, None] - places @ [1, 1j])
    is_near = (apart < 1) & (spots["label"].to_numpy()[:, None] == np.arange(POSTS) % 40)
    note = (
        f"{is_near.any(0).mean():.1%} of {POSTS:,} posts within 1 m; {1 - is_near.any(1).mean():.1%} of spots are none"
    )
    return Row(
        f"group, {ROWS:,} rows, the whole command", taken.seconds, "the target", 60, 1, f"{note}; {taken.memory}"
    )


def talkers(folder: Path, data: Path, device: torch.device) -> Iterator[Row]:
    """We steer at our own tracks, and the peer at the true places. Gains are over the first microphone."""
    gains, seconds = dict[str, list[float]](), dict[str, float]()
    pl.DataFrame(RING, ["x", "y", "z"]).with_columns(speed=SPEED).write_csv(sensors := folder / "sensors.csv")
    for seed in SEEDS:
        dry, places, heard = meeting(np.random.default_rng(seed), data)
        soundfile.write(sound := folder / "room.wav", heard.T, RATE, "FLOAT")
        pipeline.track(sound, sensors=sensors, output=folder / "tracks.csv")
        spots = pipeline.group(folder / "tracks.csv", rows=folder / "rows.csv")
        start = time.perf_counter()
        index = pipeline.extract(
            sound, sensors=sensors, rows=folder / "rows.csv", output=folder / "clips", device=device
        )
        seconds["ours"] = seconds.get("ours", 0) + time.perf_counter() - start
        for talker, place in enumerate(places):
            turns = np.exp(1j * np.radians(spots["azimuth"].to_numpy())) / ((place - CENTRE)[:2] @ [1, 1j])
            voices = {"ours": np.zeros(SECONDS * RATE)}
            for name, first in index.filter(pl.col("spot") == str(abs(np.angle(turns)).argmin() + 1))[
                "file", "start"
            ].rows():
                clip = soundfile.read(folder / "clips" / name)[0]
                voices["ours"][round(first * RATE) :][: len(clip)] = clip
            for kind in ("delay and sum", "MVDR"):
                start = time.perf_counter()
                voices[kind] = beamformed(heard, places, talker, kind)
                seconds[kind] = seconds.get(kind, 0) + time.perf_counter() - start
            for kind, voice in voices.items():
                gains.setdefault(kind, []).append(contrast(voice, dry, talker) - contrast(heard[0], dry, talker))
    ours, *peers = (f"{np.median(each):.1f} dB (least {min(each):.1f})" for each in gains.values())
    for kind, theirs in zip(list(gains)[1:], peers, strict=True):
        times = seconds["ours"] / len(SEEDS), f"pyroomacoustics' {kind}", seconds[kind] / len(SEEDS)
        yield Row(
            f"extract, three talkers in {SECONDS} s", *times, note=f"gain over the others {ours}, against {theirs}"
        )


def meeting(random: np.random.Generator, data: Path) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """Three talkers round a ring of microphones, in turns that overlap: their sounds and places, and the recording."""
    clips, dry = read_sounds(data, "speech"), np.zeros((3, SECONDS * RATE))
    angles = np.radians(random.uniform(-15, 15, 3) + np.array([20, 140, 250]))
    places = CENTRE + np.column_stack([1.5 * np.cos(angles), 1.5 * np.sin(angles), np.full(3, 0.4)])
    voices = [clips[number][1] for number in random.choice(len(clips), 3, replace=False)]
    for turn, start in enumerate(range(0, (SECONDS - 4) * RATE, 5 * RATE // 2)):
        speech = np.resize(np.roll(voices[turn % 3], random.integers(RATE * 10)), 4 * RATE)
        dry[turn % 3, start : start + len(speech)] = speech / speech.std() / 30
    responses = shoebox_responses(BOX, CENTRE + RING, places, T60)
    heard = sum(signal.fftconvolve(one[None], own, axes=1) for one, own in zip(dry, responses, strict=True))
    heard = np.asarray(heard)[:, : SECONDS * RATE]
    return dry, places, heard + 0.02 * heard.std() * random.standard_normal(heard.shape)


def beamformed(heard: np.ndarray, places: np.ndarray, talker: int, kind: str) -> np.ndarray:
    beam = pyroomacoustics.Beamformer((CENTRE + RING).T, RATE, N=512, Lg=256 if kind == "MVDR" else 512)
    own = pyroomacoustics.SoundSource(places[talker])
    others = pyroomacoustics.SoundSource(places[talker - 1])
    others.images, others.damping = np.delete(places, talker, 0).T, np.ones((1, len(places) - 1))
    if kind == "MVDR":
        beam.rake_mvdr_filters(own, others, 1e-5 * np.eye(beam.Lg * beam.M), delay=0.008)
    else:
        beam.rake_delay_and_sum_weights(own)
    beam.record(heard, RATE)
    return beam.process()[: heard.shape[1]]


def contrast(voice: np.ndarray, dry: np.ndarray, talker: int) -> float:
    """Decibels of a talker over the others where they overlap, each fitted to ``voice`` by a filter of 0.5 s."""
    spectra = signal.stft(np.vstack([voice, dry]), nperseg=1024, noverlap=512)[2]
    is_on = abs(spectra[1:]).sum(1) > 0
    lagged = np.stack([np.roll(spectra[1:], lag, -1) for lag in range(-1, 15)], -1).transpose(1, 2, 0, 3)
    frames = is_on[talker] & (is_on.sum(0) > 1)
    columns = lagged[:, is_on[talker]].reshape(len(lagged), is_on[talker].sum(), -1)
    taps = np.linalg.pinv(columns, 1e-6) @ spectra[0][:, is_on[talker], None]
    parts = (lagged[:, frames] * taps.reshape(len(lagged), 1, len(dry), -1)).sum(-1)
    powers = (abs(parts) ** 2).sum((0, 1))
    return float(10 * np.log10(powers[talker] / (powers.sum() - powers[talker])))
