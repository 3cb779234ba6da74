"""The command line, file to file, each run in a new process as a user would start it.

``python -m benchmarks.commands --full`` runs the whole hour of recordings and the peer's whole table. By default both
are timed at two shorter lengths, and the line through those is followed out to the full length.
"""

import argparse
import os
import subprocess
import sys
import tempfile
from collections.abc import Iterator
from pathlib import Path
from typing import NamedTuple

import numpy as np
import polars as pl
import soundfile
import torch

from benchmarks.scenes import RATE, SPEED, in_rooms, scattered
from benchmarks.timing import Row

SENSORS = 8
HOUR = 3600
EVENTS = 100_000

# A child's peak memory starts at its parent's, so a small process stands between this one and the command.
STOPWATCH = """
import resource, subprocess, sys, time
start = time.perf_counter()
subprocess.run(sys.argv[1:], check=True, stdout=subprocess.DEVNULL)
peak = resource.getrusage(resource.RUSAGE_CHILDREN).ru_maxrss * (1 if sys.platform == "darwin" else 1024)
print(time.perf_counter() - start, peak)
"""
# The plain least-squares fit: no outlier test, no covariance and no status.
SOLVE_SCRIPT = """
import sys
import numpy as np, pandas as pd
from scipy.optimize import least_squares
arrivals, sensors, speed, output = sys.argv[1:]
table = pd.read_csv(arrivals).merge(pd.read_csv(sensors), on="sensor")
values, rows = table[["x", "y", "z", "time"]].to_numpy(), []
for event, index in table.groupby("event").indices.items():
    places, ranges = values[index, :3], (values[index, 3] - values[index[0], 3]) * float(speed)
    def misfit(position):
        distances = np.linalg.norm(places - position, axis=1)
        return distances[1:] - distances[0] - ranges[1:]
    def jacobian(position):
        bearings = (position - places) / np.linalg.norm(places - position, axis=1, keepdims=True)
        return bearings[1:] - bearings[0]
    rows.append((event, *least_squares(misfit, places.mean(0), jacobian, method="lm").x))
pd.DataFrame(rows, columns=["event", "x", "y", "z"]).to_csv(output, index=False)
"""
DELAYS_SCRIPT = """
import itertools, sys
import soundfile
from pyroomacoustics.experimental.localization import tdoa
rate = soundfile.info(sys.argv[1]).samplerate
for event, block in enumerate(soundfile.blocks(sys.argv[1], rate)):
    for first, second in itertools.combinations(range(block.shape[1]), 2):
        print(event, first, second, tdoa(block[:, first], block[:, second], phat=True, fs=rate), sep=",")
"""


class Cost(NamedTuple):
    seconds: float
    peak: float  # bytes

    @property
    def memory(self) -> str:
        return f"{self.peak / 1e9:.2f} GB"


def run(device: torch.device, full: bool = False) -> Iterator[Row]:
    yield Row(
        "tdoanet --help",
        time_python("-m", "tdoanet", "--help").seconds,
        "import torch",
        time_python("-c", "import torch").seconds,
    )
    with tempfile.TemporaryDirectory() as name:
        yield from _tables(Path(name), device, full)
        yield from _recordings(Path(name), device, full)


def _tables(folder: Path, device: torch.device, full: bool) -> Iterator[Row]:
    rng = np.random.default_rng(0)
    sensors = rng.uniform(0, 100, (SENSORS, 3))
    sensor_table = _write_sensors(folder, sensors)

    def table(events: int) -> Path:
        sources = rng.uniform(0, 100, (events, 1, 3))
        times = np.linalg.norm(sources - sensors, axis=-1) / SPEED + rng.normal(0, 1e-4, (events, SENSORS))
        event, sensor = np.indices(times.shape).reshape(2, -1)
        rows = pl.DataFrame({"event": event, "sensor": sensor + 1, "time": times.ravel() + event})
        rows.write_csv(path := folder / f"{events}.csv", float_precision=9)
        return path

    def ours(path: Path, threads: int = 1) -> Cost:
        options = ["--sensors", sensor_table, "--speed", SPEED, "--device", device, "-o", folder / "ours.csv"]
        return min(time_python("-m", "tdoanet", "solve", path, *options, threads=threads) for _ in range(2))

    def theirs(path: Path) -> float:
        return time_python("-c", SOLVE_SCRIPT, path, sensor_table, SPEED, folder / "theirs.csv").seconds

    one, tenth, whole = table(1), table(EVENTS // 10), table(EVENTS)
    peer, least = "pandas and SciPy with a Jacobian", theirs(one)
    yield Row("tdoanet solve, 1 event", ours(one).seconds, peer, least, note="both are imports and little else")
    large, small = ours(whole), ours(tenth)
    script = theirs(whole) if full else least + 10 * (theirs(tenth) - least)
    note = f"{large.memory}{'' if full else '; the script is extrapolated from a tenth of the table'}"
    yield Row(f"tdoanet solve, {EVENTS:,} events", large.seconds, peer, script, 20, note)
    yield Row(f"tdoanet solve, {EVENTS:,} events, two threads", ours(whole, 2).seconds, "one thread", large.seconds, 1)
    note = f"{large.memory} against {small.memory}"
    yield Row("tdoanet solve, ten times the events", large.seconds, "ten runs on a tenth", 10 * small.seconds, 1, note)


def _recordings(folder: Path, device: torch.device, full: bool) -> Iterator[Row]:
    sensor_table = _write_sensors(folder, sensors := scattered(SENSORS))
    minute = in_rooms(np.random.default_rng(1), sensors, 60, RATE)[0]

    def recording(seconds: int) -> Path:
        """Each second has a talker in another room. They repeat after a minute."""
        path = folder / f"{seconds}.wav"
        if not path.exists():
            with soundfile.SoundFile(path, "w", RATE, SENSORS, "PCM_16", format="RF64") as file:
                for second in range(seconds):
                    file.write(minute[second % 60].T / abs(minute[second % 60]).max())
        return path

    def ours(command: str, seconds: int, method: str, threads: int, *options: object) -> Cost:
        shared = ["--window", 1, "--method", method, "--device", device, "-o", folder / "ours.csv"]
        return time_python("-m", "tdoanet", command, recording(seconds), *shared, *options, threads=threads)

    for seconds in (2, 40):
        yield Row(
            f"tdoanet delays, phat, {seconds} s of {SENSORS} channels by --window 1",
            ours("delays", seconds, "phat", 1, "--max-delay", 0.025).seconds,
            "a soundfile and pyroomacoustics script",
            time_python("-c", DELAYS_SCRIPT, recording(seconds)).seconds,
        )

    geometry = ("--sensors", sensor_table, "--speed", SPEED)
    for method, target, short in (("phat", 50, 20), ("auto", 5, 20)):
        short = HOUR // 10 if full else short
        tenth, whole = (ours("locate", seconds, method, 2, *geometry) for seconds in (short, 10 * short))
        hour = whole.seconds + (whole.seconds - tenth.seconds) / (9 * short) * (HOUR - 10 * short)
        note = f"{whole.memory} for {10 * short} s, {tenth.memory} for {short} s{'' if full else '; extrapolated'}"
        job = f"tdoanet locate, {method}, an hour of {SENSORS} channels by --window 1, two threads"
        yield Row(job, hour, "real time", HOUR, target, note)
        if method == "phat":
            single = ours("locate", 10 * short, method, 1, *geometry).seconds
            yield Row(f"tdoanet locate, phat, {10 * short} s, two threads", whole.seconds, "one thread", single, 1)


def _write_sensors(folder: Path, sensors: np.ndarray) -> Path:
    pl.DataFrame(sensors, ["x", "y", "z"]).with_row_index("sensor", 1).write_csv(folder / "sensors.csv")
    return folder / "sensors.csv"


def time_python(*arguments: object, threads: int = 1) -> Cost:
    """The time and peak memory of ``python ARGUMENTS`` in a new process."""
    limits = ("OMP_NUM_THREADS", "MKL_NUM_THREADS", "OPENBLAS_NUM_THREADS", "POLARS_MAX_THREADS")
    command = [sys.executable, "-c", STOPWATCH, sys.executable, *map(str, arguments)]
    done = subprocess.run(command, env=os.environ | dict.fromkeys(limits, str(threads)), capture_output=True, text=True)
    if done.returncode:
        raise RuntimeError(done.stderr)
    return Cost(*map(float, done.stdout.split()))


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--full", action="store_true", help="extrapolate nothing; needs 1 GB of disk")
    parser.add_argument("--device", type=torch.device, default="cpu")
    settings = parser.parse_args()
    for row in run(settings.device, settings.full):
        print(f"{row.job}: {row.ours:.3g} s; {row.peer}: {row.theirs:.3g} s. {row.note}", flush=True)
