"""Accuracy of ``locate`` on public recordings and in simulated rooms, with default settings.

Each row's note holds the score and its target, and its time is that of one recording. The folder of public data is
named by ``TDOANET_DATA``.
"""

import itertools
import os
import time
from collections.abc import Iterator
from functools import partial
from pathlib import Path

import numpy as np
import polars as pl
import pyroomacoustics
import torch

import tdoanet
from benchmarks.arrival_tables import honesty
from benchmarks.scenes import RATE, SPEED, heard
from benchmarks.timing import Row, best_times
from tdoanet import pipeline
from tdoanet.io import read_audio, read_recordings, read_sensors
from tdoanet.localize import detect_events

ROOMS, EXCERPTS = 24, 4  # excerpts of speech in each room
T60, SNR, MISS, GRID = 0.6, 10.0, 0.3, 0.05  # s, dB, m, m


def run(device: torch.device) -> Iterator[Row]:
    if not os.environ.get("TDOANET_DATA"):
        return
    for study in (gunshots, birds, talkers, sphere, rooms):
        yield from study(Path(os.environ["TDOANET_DATA"]), device)


def gunshots(data: Path, device: torch.device) -> Iterator[Row]:
    folder = data / "gunshot_audio"
    truth = pl.read_csv(folder / "truth.csv")
    tests = [(folder / test, celsius) for test, celsius in truth.select("test", "temperature").iter_rows()]
    for name, dims in (("2D", 2), ("3D", 3)):
        start = time.perf_counter()
        found = pl.concat(
            pipeline.locate(test, sensors=test / "sensors.csv", temperature=celsius, dims=dims, device=device)
            for test, celsius in tests
        )
        east, north = (found.select("x", "y").to_numpy() - truth.select("x", "y").to_numpy()).T
        errors, ok = np.hypot(east, north), (found["status"] == "ok").to_numpy()
        bars = honesty(found.filter(ok), errors[ok], np.degrees(np.arctan2(north, east))[ok])
        note = (
            f"{(errors < 15).sum()} of {len(tests)} within 15 m (target 25), median {np.nanmedian(errors):.1f} m; "
            f"{ok.sum()} OK, of which {(ok & (errors > 50)).sum()} over 50 m off (target 0), "
            f"{bars.covered:.0%} in their ellipse and {bars.far_outside:.0%} three times outside it; "
            f"ellipses {bars.size:.1f} times the error"
        )
        yield Row(f"gunshots in {name}", (time.perf_counter() - start) / len(tests), note=note)

    start, right = time.perf_counter(), 0
    for (test, celsius), rounds in zip(tests, truth["rounds"], strict=True):
        recordings = read_recordings([test], read_sensors(test / "sensors.csv"))
        signals = torch.from_numpy(recordings.read(*recordings.spans[0])).to(device)
        speed = tdoanet.speed_of_sound(celsius)
        right += len(detect_events(signals, recordings.sample_rate, recordings.positions, speed=speed)) == rounds
    note = f"the right number of rounds in {right} of {len(tests)} (target 22)"
    yield Row("gunshots, detection", (time.perf_counter() - start) / len(tests), note=note)


def birds(data: Path, device: torch.device) -> Iterator[Row]:
    folder, start = data / "birds", time.perf_counter()
    songs = folder / "Vignette_Detections_20200617_090000.csv"
    found = pipeline.locate(
        folder, sensors=folder / "Vignette_Coordinates.csv", events=songs, temperature=15, device=device
    )
    theirs = pl.read_csv(songs.with_stem(f"{songs.stem}_Localized")).select("Easting", "Northing").to_numpy()
    errors = np.hypot(*(found.select("x", "y").to_numpy() - theirs).T)
    note = f"{(errors < 2.5).sum()} of {len(errors)} songs within 2.5 m of locaR (target 6), "
    note += f"median {np.nanmedian(errors):.1f} m"
    yield Row("birds", (time.perf_counter() - start) / len(errors), note=note)


def talkers(data: Path, device: torch.device) -> Iterator[Row]:
    folder, start = data / "compact_array", time.perf_counter()
    files = pl.read_csv(folder / "truth.csv").partition_by("file")
    errors: list[float] = []
    for truth in files:
        found = pipeline.locate(
            folder / truth["file"][0], sensors=folder / "sensors.csv", speed=SPEED, sources=len(truth), device=device
        )
        angles = np.degrees(np.arccos(np.nan_to_num(_directions(truth) @ _directions(found).T, nan=-1).clip(-1, 1)))
        errors += min(
            (angles[range(len(truth)), order].tolist() for order in itertools.permutations(range(len(truth)))), key=sum
        )
    note = f"{sum(error < 12 for error in errors)} of {len(errors)} talkers within 12° (target: all), "
    note += f"worst {max(errors):.1f}°"
    yield Row("compact array, 1 to 3 talkers", (time.perf_counter() - start) / len(files), note=note)


def sphere(data: Path, device: torch.device) -> Iterator[Row]:
    folder, random = data / "room_responses" / "sphere", np.random.default_rng(0)
    truth = pl.read_csv(folder / "truth.csv")
    responses = [read_audio(folder / name)[0] for name in truth["file"]]
    signals = np.stack([heard(random, response, RATE, 20.0) for response in responses for _ in range(EXCERPTS)])
    start = time.perf_counter()
    fix = tdoanet.locate(
        torch.from_numpy(signals).to(device), RATE, read_sensors(folder / "sensors.csv").positions, speed=SPEED
    )
    east, north, _ = fix.direction.cpu().numpy().T
    turns = np.degrees(np.arctan2(north, east)) - truth["azimuth"].to_numpy().repeat(EXCERPTS)
    errors = np.nan_to_num(np.abs((turns + 180) % 360 - 180), nan=180)
    note = f"median azimuth error {np.median(errors):.1f}° (target 2°), 90th percentile {np.quantile(errors, 0.9):.1f}°"
    yield Row("sphere, 1 s of speech at 20 dB", (time.perf_counter() - start) / len(signals), note=note)


def rooms(data: Path, device: torch.device) -> Iterator[Row]:
    """Both methods are told the room's box, which the grid cannot do without; ``locate`` also runs without it."""
    random, scenes = np.random.default_rng(1), []
    for _ in range(ROOMS):
        box = random.uniform([4, 4, 2.5], [9, 9, 3.5])
        microphones, source = random.uniform(0.3, box - 0.3, (6, 3)), random.uniform(0.5, box - 0.5)
        absorption, order = pyroomacoustics.inverse_sabine(T60, box)
        room = pyroomacoustics.ShoeBox(box, fs=RATE, materials=pyroomacoustics.Material(absorption), max_order=order)
        room.add_microphone_array(microphones.T).add_source(source).compute_rir()
        response = np.stack([paths[0][: round(T60 * RATE)] for paths in room.rir])
        scenes += [(heard(random, response, RATE // 2, SNR), microphones, box, source) for _ in range(EXCERPTS)]
    signals, sensors, boxes, sources = (np.stack(column) for column in zip(*scenes, strict=True))
    tensors = torch.from_numpy(signals).to(device)

    def peer() -> np.ndarray:
        return np.stack([srp_phat(*scene[:3]) for scene in scenes])

    def ours(method: str, bounded: bool) -> tdoanet.Fix:
        bounds = (0 * boxes, boxes) if bounded else None
        return tdoanet.locate(tensors, RATE, sensors, speed=SPEED, method=method, bounds=bounds)

    theirs = (np.linalg.norm(peer() - sources, axis=-1) > MISS).sum()
    for method, bounded in (("auto", True), ("auto", False), ("phat", True)):
        fix = ours(method, bounded)
        missed = ~(np.linalg.norm(fix.position.cpu().numpy() - sources, axis=-1) < MISS)
        ok = fix.ok.cpu().numpy()
        seconds = np.array(best_times(partial(ours, method, bounded), peer, seconds=0)) / len(scenes)
        note = (
            f"{missed.sum()} of {len(scenes)} miss by over 30 cm, against {theirs}"
            f"{' (target: half)' * (method == 'auto')}; "
            f"{ok.sum()} OK, of which {(ok & missed).sum()} miss"
        )
        job = f"rooms, {method}, {'with' if bounded else 'without'} bounds"
        yield Row(job, seconds[0], "SRP-PHAT in NumPy, 5 cm grid", seconds[1], 2.0, note)


def srp_phat(signals: np.ndarray, sensors: np.ndarray, box: np.ndarray) -> np.ndarray:
    """Steered response power with the phase transform, as fast as NumPy makes it: one look-up a pair and cell."""
    spectra = np.fft.rfft(signals, 2 * signals.shape[-1])
    spectra /= np.abs(spectra) + 1e-12
    axes = [np.arange(GRID / 2, side, GRID, dtype=np.float32) for side in box]
    x, y, z = np.ix_(*axes)
    lags = [np.sqrt((x - a) ** 2 + (y - b) ** 2 + (z - c) ** 2) * (RATE / SPEED) for a, b, c in sensors.tolist()]
    power = np.zeros_like(lags[0])
    for i, j in itertools.combinations(range(len(sensors)), 2):
        power += np.fft.irfft(spectra[i] * spectra[j].conj())[np.rint(lags[i] - lags[j]).astype(np.intp)]
    return np.array(
        [axis[index] for axis, index in zip(axes, np.unravel_index(power.argmax(), power.shape), strict=True)]
    )


def _directions(table: pl.DataFrame) -> np.ndarray:
    azimuth, elevation = np.radians(table.select(pl.col("azimuth", "elevation").cast(pl.Float64)).to_numpy().T)
    return np.column_stack(
        [np.cos(azimuth) * np.cos(elevation), np.sin(azimuth) * np.cos(elevation), np.sin(elevation)]
    )
