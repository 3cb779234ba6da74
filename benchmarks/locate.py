"""Speed and scaling of ``locate`` and ``detect_events``. ``recordings`` times them against SRP-PHAT in rooms."""

import math
import subprocess
import sys
from collections.abc import Iterator
from functools import partial

import torch
from torch import Tensor

import tdoanet
from benchmarks.commands import STOPWATCH
from benchmarks.timing import Row, best_times, on_threads
from tdoanet.localize import detect_events
from tdoanet.simulation.draws import Draws
from tdoanet.simulation.scene import simulate_scene

SPEED, RATE = 343.0, 48_000
SCENES = 10  # the solver takes more steps in some than in others
USUAL = {"windows": 2, "sensors": 8, "samples": 12_000}


def run(device: torch.device) -> Iterator[Row]:
    for method, target in (("phat", 50.0), ("auto", 5.0)):
        job = job_of(device, method, 16 if method == "phat" else 4, 8, RATE)
        one, two = (seconds / len(job.args[0]) for seconds in best_times(job, partial(on_threads, 2, job)))
        yield Row(f"locate, {method}, 1 s of 8 channels at 48 kHz, two threads", two, "real time", 1.0, target)
        yield Row("the same", two, "one thread", one, 1.0)

    faint = job_of(device, "auto", 4, 8, RATE, noise=2.0)
    seconds = best_times(partial(on_threads, 2, faint))[0] / 4
    yield Row("locate, auto, the same at -6 dB", seconds, "real time", 1.0, 5.0)

    tensors = [job_of(device, "phat", 1, 5, 3000, seed=seed) for seed in range(SCENES)]
    arrays = [
        partial(job.func, job.args[0].cpu().numpy(), RATE, job.args[2].numpy(), **job.keywords) for job in tensors
    ]
    for kind, jobs in (("tensors", tensors), ("NumPy", arrays)):
        seconds = sum(best_times(*jobs)) / SCENES
        yield Row(
            f"locate, phat, one window of 5 × 3,000 samples, {kind}", seconds, note=f"the mean of {SCENES} scenes"
        )

    usual, usual_memory = job_of(device, "phat", **USUAL), _peak_megabytes(USUAL)
    for name, size in USUAL.items():
        larger = USUAL | {name: 10 * size}
        work = math.comb(10 * size, 2) / math.comb(size, 2) if name == "sensors" else 10
        before, after = best_times(usual, job_of(device, "phat", **larger), seconds=0)
        note = f"{after / before:.1f} times the time for {work:.0f} times the work; "
        note += f"peak memory {usual_memory:.0f} → {_peak_megabytes(larger):.0f} MB"
        yield Row(f"locate, phat, {10 * size:,} {name} in place of {size:,}", after, note=note)

    scene = simulate_scene()
    for repeats in (3, 30):
        signals = scene.signals.repeat(1, repeats).to(device)
        length = signals.shape[-1] / scene.sample_rate
        (seconds,) = best_times(
            partial(detect_events, signals, scene.sample_rate, scene.sensors, speed=scene.speed), seconds=0
        )
        yield Row(
            f"detect_events, {length:.0f} s of 9 channels with {6 * repeats} sounds", seconds, "real time", length
        )


def job_of(
    device: torch.device, method: str, windows: int, sensors: int, samples: int, noise: float = 0.3, seed: int = 0
) -> partial[tdoanet.Fix]:
    """A call of ``locate`` on noise sources among sensors in a 5 m cube, by default at 10 dB."""
    draws = Draws(seed)
    places, sources = draws.uniform(0, 5, sensors, 3), draws.uniform(0, 5, windows, 3)
    lags = (torch.cdist(sources, places) * (RATE / SPEED)).round().long().tolist()
    signals: Tensor = noise * draws.normal(windows, sensors, samples)
    for window, row in zip(signals, lags, strict=True):
        sound = draws.normal(samples)
        for channel, lag in zip(window, row, strict=True):
            channel += sound.roll(lag)
    return partial(tdoanet.locate, signals.to(device), RATE, places, speed=SPEED, method=method)


def _peak_megabytes(sizes: dict[str, int]) -> float:
    """Of a new process that makes one call on the CPU, with its imports and its input."""
    script = f"from benchmarks.locate import job_of, torch; job_of(torch.device('cpu'), 'phat', **{sizes})()"
    command = [sys.executable, "-c", STOPWATCH, sys.executable, "-c", script]
    return float(subprocess.run(command, check=True, capture_output=True, text=True).stdout.split()[1]) / 1e6
