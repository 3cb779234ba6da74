"""Every public function and command, on a small input and on a large one.

``python -m benchmarks.sizes [WORD ...]`` times those whose names hold one of the words. Functions run in this process,
and commands in a new one, start-up included. All are on one thread, with default settings. Sounds have
echoes and noise.
"""

import argparse
import tempfile
from collections.abc import Callable, Iterator
from contextlib import chdir
from functools import cache, partial
from pathlib import Path
from typing import Any, NamedTuple

import polars as pl
import soundfile
import torch
from torch import Tensor

import tdoanet
from benchmarks.commands import time_python
from benchmarks.scenes import echoic
from benchmarks.timing import best_times, duration
from tdoanet import io
from tdoanet.estimators import METHODS
from tdoanet.localize import detect_events, likelihood_map
from tdoanet.networks import save
from tdoanet.simulation.draws import Draws
from tdoanet.simulation.moving import simulate_flight, simulate_moving
from tdoanet.simulation.scene import Scene, simulate_scene
from tdoanet.solvers import pool_noise

SEED = 2027
SPEED, NOISE = 343.0, 1e-4  # m/s, s
SENSORS = Draws(SEED).uniform(0, 100, 8, 3).double()
ROUND = 10  # seconds in which the simulated scene plays its six sounds


class Job(NamedTuple):
    name: str
    unit: str
    sizes: tuple[int, int]
    make: Callable[[int], Callable[[], object]]  # prepares the input of a size, and returns the call to time


@cache
def scene(seconds: int, free_clocks: bool = False) -> Scene:
    return echoic(simulate_scene(SEED, rounds=seconds // ROUND, free_clocks=free_clocks))


@cache
def walk(seconds: int) -> Scene:
    return echoic(simulate_moving(SEED, seconds))


def arrivals(events: int, moving: bool = False) -> Tensor:
    """An event a second, anywhere among the sensors or along a slow curve."""
    draws, time = Draws(SEED + 1), torch.arange(events, dtype=torch.float64)[:, None]
    sources = 50 + 40 * (time / torch.tensor([50, 70, 110])).sin() if moving else draws.uniform(0, 100, events, 3)
    return time + torch.cdist(sources.double(), SENSORS) / SPEED + NOISE * draws.normal(events, len(SENSORS))


def table(events: int, moving: bool = False) -> list[str]:
    """Write `arrivals`, and return the arguments that name them."""
    _write_sensors(Path("sensors.csv"), SENSORS, SPEED)
    event, sensor = torch.cartesian_prod(torch.arange(events), torch.arange(len(SENSORS))).T.numpy()
    rows = pl.DataFrame({"event": event, "sensor": sensor, "time": arrivals(events, moving).flatten().numpy()})
    rows.with_columns(sensor=pl.format("R{}", "sensor")).write_csv("arrivals.csv", float_precision=7)
    return ["arrivals.csv", "--sensors", "sensors.csv"]


def recordings(made: Scene) -> list[str]:
    """Write a scene, and return the arguments that name it."""
    folder = Path(tempfile.mkdtemp(dir="."))
    _write_sensors(folder / "sensors.csv", made.sensors, made.speed)
    for number, signal in enumerate(made.signals.numpy()):
        soundfile.write(folder / f"R{number}.wav", signal, made.sample_rate, "PCM_16")
    return [str(folder), "--sensors", str(folder / "sensors.csv")]


def _write_sensors(path: Path, sensors: Tensor, speed: float) -> None:
    rows = pl.DataFrame(sensors.numpy(), ["x", "y", "z"], orient="row").with_row_index("sensor")
    rows.with_columns(sensor=pl.format("R{}", "sensor"), speed=speed).write_csv(path)


def functions() -> Iterator[Job]:
    def on_windows(function: Callable[..., object], *more: Any, **options: Any) -> Callable[[int], partial]:
        def make(count: int) -> partial:
            made = scene(6 * ROUND)
            starts = (made.times[:count] * made.sample_rate).long().tolist()
            windows = torch.stack([made.signals[:, start : start + made.sample_rate] for start in starts])
            return partial(function, windows, made.sample_rate, *more, **options)

        return make

    def on_arrivals(function: Callable[..., object], moving: bool = False, **options: Any) -> Callable[[int], partial]:
        return lambda events: partial(function, SENSORS, speed=SPEED, arrivals=arrivals(events, moving), **options)

    def mapped(points: int) -> partial:
        made, side = scene(ROUND), torch.linspace(-10, 70, round(points**0.5))
        grid = torch.cartesian_prod(side, side, torch.tensor([3.0])).view(len(side), -1, 3)
        return partial(likelihood_map, made.signals[:, 8000:24000], made.sample_rate, made.sensors, grid, speed=SPEED)

    def detected(seconds: int) -> partial:
        made = scene(seconds)
        return partial(detect_events, made.signals, made.sample_rate, made.sensors, speed=made.speed)

    def flown(count: int) -> partial:
        made = simulate_flight(SEED, count / 400)
        known = {"delays": made.delays, "pairs": made.pairs, "times": made.times, "speed": made.speed}
        return partial(tdoanet.track, made.sensors, **known)  # type: ignore[arg-type]

    def tracked(seconds: int) -> partial:
        made = walk(seconds)
        return partial(
            tdoanet.track, made.sensors, signals=made.signals, sample_rate=made.sample_rate, speed=made.speed
        )

    def pushed(seconds: int) -> Callable[[], object]:
        def call() -> object:
            tracker = tdoanet.Tracker(made.sensors, made.sample_rate, speed=made.speed)
            return [*map(tracker.push, made.signals.split(made.sample_rate // 10, 1)), tracker.close()]

        made = walk(seconds)
        return call

    def bounded(points: int) -> partial:
        positions = Draws(SEED).uniform(0, 100, points, 3)
        return partial(tdoanet.cramer_rao_bound, SENSORS, positions, speed=SPEED, std=NOISE)

    def opened(seconds: int) -> Callable[[], object]:
        folder, _, sensors = recordings(scene(seconds))
        return lambda: io.read_recordings(folder, sensors).read(0, seconds)

    def audio(seconds: int) -> partial:
        return partial(io.read_audio, Path(recordings(scene(seconds))[0]) / "R0.wav")

    def sensors(count: int) -> partial:
        _write_sensors(Path("many.csv"), Draws(SEED).uniform(0, 1000, count, 3), SPEED)
        return partial(io.read_sensors, "many.csv")

    def events(count: int) -> partial:
        folder, _, sensors = recordings(scene(ROUND))
        starts = torch.linspace(0, ROUND - 1, count).numpy()
        pl.DataFrame({"start": starts, "end": starts + 0.5}).write_csv("events.csv")
        return partial(io.read_events, "events.csv", io.read_recordings(folder, sensors))

    def stored(count: int) -> Callable[[], object]:
        def call() -> None:
            for _ in range(count):
                save(network, "saved.ckpt")
                tdoanet.load("saved.ckpt")

        network = tdoanet.load("general")
        return call

    window, place = "windows of 1 s, 9 sensors", scene(6 * ROUND)
    for method in METHODS:
        if method != "aed":  # its filters are as long as the lags, so it is for compact arrays
            call = on_windows(tdoanet.estimate_delays, method=method, max_delay=0.25)
            yield Job(f"`estimate_delays`, `{method}`", window, (1, 10), call)
    yield Job("`locate`", window, (1, 30), on_windows(tdoanet.locate, place.sensors, speed=place.speed))
    call = on_windows(tdoanet.locate, place.sensors, speed=place.speed, sources=2)
    yield Job("`locate`, two sources", window, (1, 10), call)
    yield Job("`likelihood_map`", "points", (100, 1_000_000), mapped)
    yield Job("`detect_events`", "seconds, 9 sensors", (10, 120), detected)
    yield Job("`solve`", "events", (1, 100_000), on_arrivals(tdoanet.solve))
    yield Job("`solve`, `rmsprop_af`", "events", (1, 10_000), on_arrivals(tdoanet.solve, method="rmsprop_af"))
    yield Job("`cramer_rao_bound`", "points", (1, 100_000), bounded)
    yield Job("`pool_noise`", "events", (20, 100_000), on_arrivals(pool_noise))
    yield Job("`calibrate`", "events", (100, 100_000), on_arrivals(tdoanet.calibrate))
    yield Job("`track`, pings", "events", (100, 10_000), on_arrivals(tdoanet.track, moving=True))
    yield Job("`track`, single pairs", "delays", (800, 80_000), flown)
    yield Job("`track`, sound", "seconds, 8 sensors", (2, 60), tracked)
    yield Job("`Tracker`", "seconds, 8 sensors", (2, 60), pushed)
    yield Job("`save` and `load`", "times", (1, 10), stored)
    yield Job("`read_arrivals`", "events", (1, 100_000), lambda count: partial(io.read_arrivals, *table(count)[::2]))
    yield Job("`read_sensors`", "sensors", (8, 10_000), sensors)
    yield Job("`read_events`", "rows", (1, 100_000), events)
    yield Job("`read_recordings` and `read`", "seconds, 9 sensors", (10, 120), opened)
    yield Job("`read_audio`", "seconds", (10, 120), audio)


def commands() -> Iterator[Job]:
    def job(name: str, unit: str, sizes: tuple[int, int], inputs: Callable[[int], list[Any]], rest: str = "") -> Job:
        command, *options = f"{name} {rest}".split()
        if command in ("locate", "delays", "track"):
            options += ["--workers", "1"]
        line = "-m", "tdoanet", command
        return Job(f"`{name}`", unit, sizes, lambda size: partial(time_python, *line, *options, *inputs(size)))

    def sound(seconds: int) -> list[str]:
        return recordings(scene(seconds))

    def planned(count: int) -> list[str]:
        _write_sensors(Path("many.csv"), Draws(SEED).uniform(0, 1000, count, 3) / torch.tensor([1, 1, 100]), SPEED)
        return ["--sensors", "many.csv"]

    def solved(count: int) -> list[str]:
        events, _, sensors = table(count)
        tdoanet.pipeline.solve(events, sensors=sensors, output="rows.csv")
        return ["rows.csv"]

    def located(seconds: int) -> list[str]:
        folder, _, sensors = given = sound(seconds)
        tdoanet.pipeline.locate(folder, sensors=sensors, detect=True, output="rows.csv")
        return [*given, "--rows", "rows.csv"]

    seconds = "seconds, 9 sensors"
    yield job("locate --detect", seconds, (10, 120), sound)
    yield job("locate --window 1", seconds, (10, 120), sound)
    yield job("locate --detect --plot map.html", seconds, (10, 120), sound)
    yield job("locate --detect --plot map.png", seconds, (10, 120), sound)
    yield job("delays --window 1", seconds, (10, 60), sound, "--max-delay 0.25")
    yield job("solve", "events", (1, 100_000), table)
    yield job("solve -o fixes.geojson", "events", (1, 100_000), lambda count: [*table(count), "--crs", "EPSG:32612"])
    yield job("solve --plot map.png", "events", (1, 100_000), table)
    yield job("solve --plot map.html", "events", (1, 100_000), table)
    yield job("calibrate", "events", (100, 100_000), table)
    yield job("calibrate", seconds, (60, 120), lambda size: recordings(scene(size, free_clocks=True)))
    yield job("track", "events", (100, 10_000), partial(table, moving=True))
    yield job("track", "seconds, 8 sensors", (2, 60), lambda size: recordings(walk(size)))
    yield job("check", seconds, (10, 120), sound)
    yield job("group", "rows", (10, 100_000), solved)
    yield job("extract -o clips", seconds, (10, 120), located)
    yield job("plan --plot plan.png", "sensors", (8, 400), planned, "--std 0.001")
    yield job("simulate", seconds, (10, 60), lambda size: [f"{size}s", *["--free-clocks"] * (size > ROUND)])
    yield job("export general", "samples", (2048, 32_768), lambda n: ["--samples", n], "--max-delay 0.01 -o n.onnx")
    training = "--config paper --trainer.max_epochs 1 --data.test_samples 200"
    yield job("train", "pairs, one epoch", (4000, 400_000), lambda count: ["--data.samples", count], training)
    yield job("evaluate delays", "pairs a set", (20, 1000), lambda count: ["--samples", count])


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.sizes", description=__doc__)
    parser.add_argument("words", nargs="*", metavar="WORD")
    words = parser.parse_args().words or [""]
    torch.set_num_threads(1)
    with tempfile.TemporaryDirectory() as folder, chdir(folder):
        for kind, jobs in (("function", functions), ("command", commands)):
            print(f"\n| {kind} | input | small | its time | large | its time |\n| --- | --- |{' ---: |' * 4}")
            for job in jobs():
                if any(word in f"{kind} {job.name}" for word in words):
                    rounds = 2 if kind == "function" else 1
                    times = (best_times(job.make(size), seconds=0.3, rounds=rounds)[0] for size in job.sizes)
                    cells = (f"{size:,} | {duration(time)}" for size, time in zip(job.sizes, times, strict=True))
                    print(f"| {job.name} | {job.unit} | {' | '.join(cells)} |", flush=True)


if __name__ == "__main__":
    main()
