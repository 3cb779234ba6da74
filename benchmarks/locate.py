"""Speed and scaling of ``locate``. ``recordings`` times it against SRP-PHAT in rooms."""

import math
import subprocess
import sys
from collections.abc import Iterator
from functools import partial

import numpy as np
import torch

import tdoanet
from benchmarks.commands import STOPWATCH
from benchmarks.scenes import RATE, SPEED, in_rooms, scattered
from benchmarks.timing import Row, best_times, on_threads

USUAL = {"windows": 2, "sensors": 5, "samples": 7000}


def run(device: torch.device) -> Iterator[Row]:
    for method, target in (("phat", 50.0), ("auto", 5.0)):
        job = job_of(device, method, 16, 8, RATE)
        one, two = (seconds / len(job.args[0]) for seconds in best_times(job, partial(on_threads, 2, job)))
        yield Row(f"locate, {method}, 1 s of 8 channels, two threads", two, "real time", 1.0, target)
        yield Row("the same", two, "one thread", one, 1.0)

    usual, usual_memory = job_of(device, "phat", **USUAL), _peak_megabytes(USUAL)
    for name, size in USUAL.items():
        larger = USUAL | {name: 10 * size}
        work = math.comb(10 * size, 2) / math.comb(size, 2) if name == "sensors" else 10
        before, after = best_times(usual, job_of(device, "phat", **larger), seconds=0)
        note = f"{after / before:.1f} times the time for {work:.0f} times the work; "
        note += f"peak memory {usual_memory:.0f} → {_peak_megabytes(larger):.0f} MB"
        yield Row(f"locate, phat, {10 * size:,} {name} in place of {size:,}", after, note=note)


def job_of(device: torch.device, method: str, windows: int, sensors: int, samples: int) -> partial[tdoanet.Fix]:
    """A call of ``locate`` on speech among microphones that are scattered through a room."""
    signals = in_rooms(np.random.default_rng(0), scattered(sensors), windows, samples)[0]
    return partial(
        tdoanet.locate, torch.from_numpy(signals).to(device), RATE, scattered(sensors), speed=SPEED, method=method
    )


def _peak_megabytes(sizes: dict[str, int]) -> float:
    """Of a new process that makes one call on the CPU, with its imports and its input."""
    script = f"from benchmarks.locate import job_of, torch; job_of(torch.device('cpu'), 'phat', **{sizes})()"
    command = [sys.executable, "-c", STOPWATCH, sys.executable, "-c", script]
    return float(subprocess.run(command, check=True, capture_output=True, text=True).stdout.split()[1]) / 1e6
