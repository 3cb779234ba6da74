"""Tracking: accuracy on public tags and on simulated flights and sounds, live speed, and long inputs."""

import os
import tempfile
import time
from collections.abc import Iterator
from functools import partial
from pathlib import Path

import numpy as np
import polars as pl
import torch

import tdoanet
from benchmarks.commands import Cost, time_python
from benchmarks.scenes import echoic
from benchmarks.timing import Row, best_times
from tdoanet.io.results import ELLIPSE_SCALE
from tdoanet.simulation.draws import Draws
from tdoanet.simulation.moving import simulate_flight, simulate_moving
from tdoanet.simulation.scene import Scene

SEEDS = range(100, 105)
LONG_SECONDS, LONG_PINGS = (60, 600), ((100_000, 20), (100_000, 200), (1_000_000, 20))


def run(device: torch.device) -> Iterator[Row]:
    if data := os.environ.get("TDOANET_DATA"):
        yield towed_tag(Path(data) / "towed_tag")
        yield fish_tags(Path(data) / "fish_tags")
    yield flights()
    angles = torch.arange(8) * torch.pi / 4
    ring = torch.column_stack([6 + 0.1 * angles.cos(), 6 + 0.1 * angles.sin(), torch.ones(8)])
    yield from sounds("eight microphones round a yard", None)
    yield from sounds("a ring of 20 cm", ring)
    yield channels()
    yield from long_inputs()


def towed_tag(folder: Path) -> Row:
    with tempfile.TemporaryDirectory() as scratch:
        output = Path(scratch) / "tracks.csv"
        seconds, _ = _command(output, folder / "arrivals.csv", "--sensors", folder / "sensors.csv", "--speed", "1465")
        rows, truth = pl.read_csv(output).filter(pl.col("status") == "ok"), pl.read_csv(folder / "truth.csv")
    east, north = (rows[axis].to_numpy() - np.interp(rows["time"], truth["time"], truth[axis]) for axis in "xy")
    along = (east + 1j * north) * np.exp(-1j * np.radians(rows["ellipse_azimuth"].to_numpy()))
    covered = (
        np.hypot(along.real / rows["ellipse_major"].to_numpy(), along.imag / rows["ellipse_minor"].to_numpy()) <= 1
    )
    note = f"{len(rows):,} pings in {rows['track'].n_unique()} track(s); {_errors(np.hypot(east, north))}"
    note += f"; {covered.mean():.0%} covered"
    return Row("towed tag, the whole command", seconds, note=note)


def fish_tags(folder: Path) -> Row:
    with tempfile.TemporaryDirectory() as scratch:
        detections, calibrated = folder / "detections.csv", Path(scratch) / "calibrated.csv"
        tdoanet.pipeline.calibrate(
            detections, sensors=folder / "sensors.csv", known=folder / "beacons.csv", speed=1540, output=calibrated
        )
        output = Path(scratch) / "tracks.csv"
        seconds, _ = _command(output, detections, "--sensors", calibrated)
        rows = pl.read_csv(output, try_parse_dates=True, infer_schema_length=None).filter(pl.col("track") == 15266)
    truth = pl.read_csv(folder / "truth.csv", try_parse_dates=True)
    now, then = (table["time"].dt.epoch("ms").to_numpy() for table in (rows, truth))
    errors = np.hypot(
        *(
            rows[own].to_numpy() - np.interp(now, then, truth[true])
            for own, true in (("x", "easting"), ("y", "northing"))
        )
    )
    note = (
        f"{(rows['status'] == 'ok').sum()} of {len(rows)} pings; {_errors(errors[(now > then[0]) & (now < then[-1])])}"
    )
    return Row("fish tags, calibrated, the whole command", seconds, note=note)


def flights() -> Row:
    errors, covered, began = [], [], time.perf_counter()
    for seed in SEEDS:
        flight = simulate_flight(seed)
        tracks = tdoanet.track(
            flight.sensors, delays=flight.delays, pairs=flight.pairs, times=flight.times, speed=flight.speed
        )
        apart = tracks.position - torch.from_numpy(
            np.column_stack([np.interp(tracks.time, flight.times, axis) for axis in flight.positions.T])
        )
        errors.append(apart.norm(dim=1))
        covered.append(_is_covered(apart, tracks.covariance))
    note = f"{_errors(torch.cat(errors).numpy())}; {torch.cat(covered).double().mean():.0%} covered"
    return Row("a minute of single pairs, 400 a second", (time.perf_counter() - began) / len(SEEDS), note=note)


def sounds(name: str, sensors: torch.Tensor | None) -> Iterator[Row]:
    scenes = [simulate_moving(seed, 20, sensors) for seed in SEEDS]
    rate = scenes[0].sample_rate

    def live(scene: Scene) -> tdoanet.Tracks:
        tracker = tdoanet.Tracker(scene.sensors, rate, speed=scene.speed)
        return tdoanet.Tracks.join([tracker.push(block) for block in scene.signals.split(rate // 10, 1)])

    def recorded(scene: Scene) -> tdoanet.Tracks:
        return tdoanet.track(scene.sensors, signals=scene.signals, sample_rate=rate, speed=scene.speed)

    for mode, follow in (("live", live), ("with hindsight", recorded)):
        began, results = time.perf_counter(), [follow(scene) for scene in scenes]
        seconds = (time.perf_counter() - began) / len(scenes) / 20
        yield Row(f"a second of two sources, {mode}: {name}", seconds, "real time", 1.0, note=_scores(scenes, results))


def channels() -> Row:
    calls = []
    for count in (80, 8):
        scene = echoic(simulate_moving(0, 10, Draws(0).uniform(0, 1, count, 3) * torch.tensor([12, 12, 4])))
        given = {"signals": scene.signals, "sample_rate": scene.sample_rate, "speed": scene.speed}
        calls.append(partial(tdoanet.track, scene.sensors, **given))  # type: ignore[arg-type]
    many, few = best_times(*calls, rounds=1)
    return Row("10 s of 80 channels, with echoes", many, "ten times 8 channels", 10 * few, 1)


def long_inputs() -> Iterator[Row]:
    import soundfile

    scene, generator = echoic(simulate_moving(0, 60)), np.random.default_rng(0)
    with tempfile.TemporaryDirectory() as scratch:
        sensors, audio, table = (Path(scratch) / name for name in ("sensors.csv", "long.wav", "pings.csv"))
        pl.DataFrame(scene.sensors.numpy(), ["x", "y", "z"]).with_columns(speed=scene.speed).write_csv(sensors)
        for length in LONG_SECONDS:
            with soundfile.SoundFile(audio, "w", scene.sample_rate, len(scene.sensors)) as file:
                for _ in range(length // 60):
                    file.write(scene.signals.T.numpy())
            taken = _command(Path(scratch) / "tracks.csv", audio, "--sensors", sensors)
            yield Row(f"{length // 60} minutes of 8 channels", taken.seconds, note=taken.memory)
        for count, tags in LONG_PINGS:
            sent, tag = np.arange(count) * 10 / tags, np.arange(count) % tags
            places = 6 + 4 * np.column_stack(
                [np.sin(sent / 300 + tag), np.cos(sent / 410 + 2 * tag), 0.3 * np.sin(tag) - 1]
            )
            times = sent[:, None] + np.linalg.norm(places[:, None] - scene.sensors.numpy(), axis=2) / scene.speed
            times = times + generator.normal(0, 1e-4, times.shape)
            pl.DataFrame(times.round(6), [str(number + 1) for number in range(8)]).with_columns(tag=tag).write_csv(
                table
            )
            taken = _command(Path(scratch) / "tracks.csv", table, "--sensors", sensors)
            yield Row(f"{count:,} pings of {tags} tags", taken.seconds, note=taken.memory)


def _command(output: Path, *arguments: object) -> Cost:
    return time_python("-m", "tdoanet", "track", *arguments, "-o", output)


def _scores(scenes: list[Scene], results: list[tdoanet.Tracks]) -> str:
    """Held: the share of each source's half seconds that have a row within 30 cm or, for directions, 10° of azimuth."""
    held, errors, covered, coasting, swaps = [], [], [], [], 0
    for scene, tracks in zip(scenes, results, strict=True):
        paths, times = scene.positions.view(-1, 2, 3).numpy(), scene.times[::2]
        true = torch.tensor(
            np.array([[np.interp(tracks.time, times, axis) for axis in path.T] for path in paths.swapaxes(0, 1)])
        ).mT
        if is_compact := not tracks.ok.any():
            turns = torch.view_as_complex((true - scene.sensors.mean(0))[..., :2].contiguous()) / torch.view_as_complex(
                tracks.direction[:, :2].contiguous()
            )
            misses, limit = turns.angle().rad2deg().abs(), 10.0
        else:
            misses, limit = (true - tracks.position).norm(dim=2), 0.3
        error, source = misses.min(0)
        right, sure = error <= limit, (misses <= limit).sum(0) == 1
        held.append(
            len(
                {
                    (one, int(2 * when))
                    for one, when in zip(source[right].tolist(), tracks.time[right].clamp(min=0).tolist(), strict=True)
                }
            )
            / (4 * 20)
        )
        swaps += len(set(zip(source[sure].tolist(), tracks.track[sure].tolist(), strict=True))) - 2
        errors.append(error)
        coasting.append(tracks.status == tdoanet.Status.COASTING)
        apart = tracks.position - true[source, torch.arange(len(source))]
        covered.append(error <= 1.96 * tracks.azimuth_std if is_compact else _is_covered(apart, tracks.covariance))
    error = torch.cat(errors)
    return (
        f"held {np.mean(held):.1%}; median {error.median():.2g}{'°' if is_compact else ' m'}; "
        f"{(error > limit).double().mean():.1%} wrong, "
        f"and {(error > limit)[~torch.cat(coasting)].double().mean():.1%} of those that do not coast; "
        f"{torch.cat(covered).double().mean():.0%} covered; {swaps} swap(s) in {len(scenes)} scenes"
    )


def _is_covered(errors: torch.Tensor, covariance: torch.Tensor) -> torch.Tensor:
    """By the horizontal 95% ellipse."""
    return (errors[:, :2] * torch.linalg.solve(covariance[:, :2, :2], errors[:, :2])).sum(1) <= ELLIPSE_SCALE**2


def _errors(errors: np.ndarray) -> str:
    return f"median {np.median(errors):.2g} m, RMS {np.sqrt(np.mean(errors**2)):.2g} m"
