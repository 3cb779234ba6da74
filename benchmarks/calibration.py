"""`tdoanet calibrate` on public tables and on planted faults: its errors and its times.

``python -m benchmarks.calibration`` prints them. ``TDOANET_DATA`` names the folder of public data.
"""

import os
import tempfile
import time
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

import numpy as np
import polars as pl
import soundfile
import torch
from scipy.linalg import orthogonal_procrustes
from scipy.signal import resample_poly

from benchmarks.commands import time_python
from benchmarks.timing import Row
from tdoanet import pipeline
from tdoanet.io import read_sensors

FISH_TAG, FISH_REFERENCE = "15266", "128367"  # the towed tag, and the clock that the GPS is compared on
ROUGH = 0.3  # metres, RMS, by which the indoor survey is spoilt


def run(device: torch.device) -> Iterator[Row]:
    """Calibration runs on the CPU, whatever the device."""
    with tempfile.TemporaryDirectory() as scratch:
        if data := os.environ.get("TDOANET_DATA"):
            yield fish_tags(Path(data) / "fish_tags", Path(scratch))
            yield from indoor_chirps(Path(data) / "indoor_chirps", Path(scratch))
        yield field(Path(scratch))
        yield two_recordings(Path(scratch))
        yield from large_tables(Path(scratch))


def fish_tags(folder: Path, scratch: Path) -> Row:
    table, calibrated, start = folder / "detections.csv", scratch / "fish.csv", time.perf_counter()
    survey, known = folder / "sensors.csv", folder / "beacons.csv"
    pipeline.calibrate(table, sensors=survey, known=known, speed=1540, reference=FISH_REFERENCE, output=calibrated)
    rows = pipeline.solve(table, sensors=calibrated).filter(tag=FISH_TAG, status="ok")
    seconds, truth = time.perf_counter() - start, pl.read_csv(folder / "truth.csv")
    pings, fixes = (one["time"].str.to_datetime(time_zone="UTC").dt.epoch("ms").to_numpy() for one in (rows, truth))
    east, north = (np.interp(pings, fixes, truth[axis], np.nan, np.nan) for axis in ("easting", "northing"))
    errors = np.hypot(east - rows["x"].to_numpy(), north - rows["y"].to_numpy())
    errors = errors[np.isfinite(errors)]
    note = f"{len(errors)} pings; median {np.median(errors):.2f} m, RMS {_rms(errors):.2f} m; target 15 s"
    return Row("calibrate and solve, fish_tags", seconds, note=note)


def indoor_chirps(folder: Path, scratch: Path) -> Iterator[Row]:
    for name in ("set1", "set4"):
        survey = read_sensors(folder / name / "sensors.csv")
        spoilt = survey.positions + np.random.default_rng(0).normal(0, ROUGH / 3**0.5, survey.positions.shape)
        pl.DataFrame(spoilt, ["x", "y", "z"]).with_columns(sensor=pl.Series(survey.names)).write_csv(
            scratch / "rough.csv"
        )
        for label, sensors in (("survey 30 cm off", scratch / "rough.csv"), ("no survey", None)):
            options: dict[str, Any] = {"sensors": sensors, "speed": 343.27, "clock_std": 0, "speed_std": 0}
            rows, seconds = _timed(pipeline.calibrate, folder / name / "arrivals.csv", **options)
            found = rows.select("x", "y", "z").to_numpy()[[rows["sensor"].index_of(name) for name in survey.names]]
            note = f"{100 * _shape_error(found, survey.positions):.1f} cm RMS after a rigid motion; target 10 s"
            yield Row(f"calibrate, indoor_chirps/{name}, {label}", seconds, note=note)


def field(scratch: Path) -> Row:
    folder = scratch / "field"
    truth = pipeline.simulate(folder, free_clocks=True, rough_survey=True)
    _, seconds = _timed(pipeline.calibrate, folder, sensors=folder / "sensors.csv", output=folder / "calibrated.csv")
    notes = [f"{soundfile.info(next(folder.glob('*.wav'))).duration / seconds:.0f} times real time"]
    for table in ("sensors", "calibrated"):
        rows = pipeline.locate(folder, sensors=folder / f"{table}.csv", detect=True).filter(status="ok")
        nearest = np.abs(rows["time"].to_numpy()[:, None] - truth["time"].to_numpy()).argmin(1)
        errors = np.linalg.norm(rows.select("x", "y").to_numpy() - truth.select("x", "y").to_numpy()[nearest], axis=1)
        median = f", median error {np.median(errors):.2f} m" if len(rows) else ""
        notes.append(f"with {table}.csv {len(rows)} of {len(truth)} ok{median}")
    return Row("calibrate, simulated recordings", seconds, note="; ".join(notes))


def two_recordings(scratch: Path, rate: int = 16_000, drift: float = 50e-6, dropped: int = 256) -> Row:
    """A minute of one noise, 10 dB above each recorder's own. The second loses samples after 40 s."""
    rng, samples = np.random.default_rng(0), np.arange(60 * rate)
    sound = resample_poly(rng.normal(0, 0.1, 31 * rate), 32, 1)  # up to a quarter of the rate, sampled 16 times finer
    for name, times in (("a", samples), ("b", (samples + dropped * (samples >= 40 * rate)) / (1 + drift))):
        signal = np.interp(16 * times, np.arange(len(sound)), sound) + rng.normal(0, 0.03, len(samples))
        soundfile.write(scratch / f"{name}.wav", signal, rate)
    rows, seconds = _timed(pipeline.calibrate, [scratch / "a.wav", scratch / "b.wav"], reference="a")
    at, offset = rows.filter(sensor="b").select("time", "clock_offset").to_numpy().T
    jump = int(np.diff(offset).argmin())
    size, place = (offset[jump + 1] - offset[jump]) * rate, (at[jump] + offset[jump]) * rate
    found = (offset[-1] - offset[0] - size / rate) / (at[-1] - at[0])
    note = (
        f"drift off by {1e6 * abs(found - drift):.3f} ppm; the jump's size by {abs(size + dropped):.3f} samples, "
        f"and its place by {abs(place - 40 * rate):.1f}"
    )
    return Row("calibrate, two recordings", seconds, note=note)


def large_tables(scratch: Path, sensors: int = 100, hearing: int = 10) -> Iterator[Row]:
    """A day on a 1 km grid, with free clocks, a survey 2 m off, and noise of 10 cm. The whole command is timed."""
    rng = np.random.default_rng(0)
    places = 100.0 * np.stack(np.divmod(np.arange(sensors), 10), 1) + rng.normal(0, 10, (sensors, 2))
    pl.DataFrame(places + rng.normal(0, 2, places.shape), ["x", "y"]).write_csv(scratch / "grid.csv")
    offsets, drifts = rng.uniform(-60, 60, sensors), rng.uniform(-30e-6, 30e-6, sensors)
    for events in (10_000, 100_000):
        distances = np.linalg.norm(rng.uniform(0, 900, (events, 1, 2)) - places, axis=2)
        near = distances.argsort(1)[:, :hearing]
        lengths = np.take_along_axis(distances, near, 1) + rng.normal(0, 0.1, near.shape)
        readings = (np.sort(rng.uniform(0, 86_400, events))[:, None] + lengths / 343) * (1 + drifts[near]) + offsets[
            near
        ]
        columns = {"event": np.arange(events).repeat(hearing), "sensor": near.ravel() + 1, "time": readings.ravel()}
        pl.DataFrame(columns).write_csv(scratch / "large.csv", float_precision=7)
        files = [scratch / "large.csv", "--sensors", scratch / "grid.csv", "-o", scratch / "out.csv"]
        taken = time_python("-m", "tdoanet", "calibrate", *files, "--speed", 340)
        error = _shape_error(read_sensors(scratch / "out.csv").positions, places)
        note = f"{taken.memory}; positions {error:.2f} m RMS after a rigid motion"
        yield Row(f"tdoanet calibrate, {sensors} sensors, {events * hearing:,} arrivals", taken.seconds, note=note)


def _timed(call: Callable[..., Any], *arguments: Any, **options: Any) -> tuple[Any, float]:
    start = time.perf_counter()
    return call(*arguments, **options), time.perf_counter() - start


def _shape_error(found: np.ndarray, true: np.ndarray) -> float:
    found, true = found - found.mean(0), true - true.mean(0)
    return _rms(np.linalg.norm(found @ orthogonal_procrustes(found, true)[0] - true, axis=1))


def _rms(values: np.ndarray) -> float:
    return float(np.sqrt(np.mean(values**2)))


if __name__ == "__main__":
    for row in run(torch.device("cpu")):
        print(row.markdown(), flush=True)
