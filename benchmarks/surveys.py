"""Accuracy and cost of ``tdoanet locate`` on simulated bird surveys, from a detector's tables and from nothing."""

import json
import os
import subprocess
import tempfile
import time
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import numpy as np
import polars as pl
import torch

from benchmarks.commands import time_python
from benchmarks.timing import Row
from tdoanet import pipeline, speed_of_sound
from tdoanet.simulation.survey import CLIP, TEMPERATURE, VOICES, write_survey

SECONDS = 240
SCENES: list[dict[str, Any]] = [
    {"seed": 11},
    {"seed": 12, "pitch": 0.8, "grid": (3, 3), "spacing": 30},
    {"seed": 13, "pitch": 1.25, "grid": (4, 4), "spacing": 40},
]
RIGHT = 5.0  # m
REACH = 80.0  # m within which OpenSoundscape joins recorders: the two rings round a call
SAME_TIME = 1.0  # s between the onsets of a row and its call
HANDHELD = 1.8  # m along each axis, the error of a handheld GPS


def run(device: torch.device) -> Iterator[Row]:
    for study in (accuracy, peer, speed, size):
        with tempfile.TemporaryDirectory() as folder:
            yield from study(Path(folder), device)


def accuracy(folder: Path, device: torch.device) -> Iterator[Row]:
    truths = [write_survey(folder / str(index), seconds=SECONDS, **scene) for index, scene in enumerate(SCENES)]
    for job, target in (("detections, exact survey", 90), ("detections, handheld survey", 80), ("--detect", 75)):
        counts, seconds = [], 0.0
        for index, truth in enumerate(truths):
            scene = folder / str(index)
            options: dict[str, Any] = {"detect": True} if job == "--detect" else {"events": scene / "detections"}
            sensors = pl.read_csv(scene / "sensors.csv")
            if "handheld" in job:
                east, north = np.random.default_rng(index).normal(0, HANDHELD, (2, len(sensors)))
                sensors, options["position_std"] = sensors.with_columns(pl.col("x") + east, pl.col("y") + north), 2
            sensors.write_csv(scene / "survey.csv")
            start = time.process_time()
            rows = pipeline.locate(scene / "audio", sensors=scene / "survey.csv", device=device, **options)
            seconds += time.process_time() - start
            counts.append(score(rows, truth))
        total, bars = np.sum([count for count, _ in counts], 0), np.concatenate([bars for _, bars in counts])
        calls, owed, right, repeated, wrong, covered, written, named = total
        note = (
            f"of {owed} calls, {right / owed:.1%} right (target {target}%), {named / owed:.1%} named and "
            f"{repeated / owed:.1%} twice; of "
            f"{len(bars)} OK rows, {wrong / len(bars):.1%} wrong (target 1%) and {covered / len(bars):.1%} in their "
            f"ellipse, whose median is {np.median(bars):.2f} m; {written / calls:.2f} rows a call"
        )
        yield Row(f"{job}, a call", seconds / calls, note=note)


def score(rows: pl.DataFrame, truth: pl.DataFrame) -> tuple[list[int], np.ndarray]:
    """Calls: all, owed, right and repeated; rows: wrong, covered and written; calls named; and the ellipses.

    A call is owed if three recorders detected it. An OK row is held against the nearest call of its time, and of its
    label if it has one.
    """
    ok = rows.filter(status="ok")
    misses = ok.select("x", "y").to_numpy()[:, None] - truth.select("x", "y").to_numpy()
    possible = np.abs(ok["time"].to_numpy()[:, None] - truth["time"].to_numpy()) < SAME_TIME
    is_named = np.zeros(len(ok), bool)
    if "Common name" in ok.columns:
        is_named = ok["Common name"].is_not_null().to_numpy()
        labels = ok["Common name"].fill_null("").to_numpy()[:, None]
        possible &= (labels == truth["label"].to_numpy()) | (labels == "")
    misses = np.where(possible, misses[..., 0] + 1j * misses[..., 1], 1e9)
    calls = np.abs(misses).argmin(1)
    misses = misses[np.arange(len(ok)), calls] * np.exp(-1j * np.radians(ok["ellipse_azimuth"].to_numpy()))
    ratios = np.hypot(misses.real / ok["ellipse_major"].to_numpy(), misses.imag / ok["ellipse_minor"].to_numpy())
    hits, owed = np.bincount(calls[np.abs(misses) <= RIGHT], minlength=len(truth)), truth["recorders"].to_numpy() >= 3
    wrong = (np.abs(misses) > RIGHT) & (ratios > 2)
    counts = len(truth), owed.sum(), (hits > 0)[owed].sum(), (hits - 1).clip(0).sum(), wrong.sum(), (ratios <= 1).sum()
    named = np.bincount(calls[(np.abs(misses) <= RIGHT) & is_named], minlength=len(truth)) > 0
    return [*map(int, counts), len(rows), int(named[owed].sum())], ok["ellipse_major"].to_numpy()


def peer(folder: Path, device: torch.device) -> Iterator[Row]:
    """``OPENSOUNDSCAPE_PYTHON`` names a Python that has it. It is told each label's band, and imports are not timed."""
    if not (python := os.environ.get("OPENSOUNDSCAPE_PYTHON")):
        return
    truth = write_survey(folder, seconds=SECONDS, **SCENES[0])
    start = time.process_time()
    rows = pipeline.locate(
        folder / "audio", sensors=folder / "sensors.csv", events=folder / "detections", device=device
    )
    ours, (_, owed, right, _, wrong, *_) = time.process_time() - start, score(rows, truth)[0]
    bands = {name: (0.8 * min(one.first, one.last), 1.2 * max(one.first, one.last)) for name, one in VOICES.items()}
    given = folder, speed_of_sound(TEMPERATURE), REACH, json.dumps(bands), folder / "peer.csv"
    command = [python, str(Path(__file__).with_name("opensoundscape_peer.py")), *map(str, given)]
    theirs = float(subprocess.run(command, check=True, capture_output=True, text=True).stdout.split()[-1])
    found = pl.read_csv(folder / "peer.csv").filter(pl.col("residual") < RIGHT)
    is_right = np.linalg.norm(found["x", "y"].to_numpy()[:, None] - truth["x", "y"].to_numpy(), axis=-1) <= RIGHT
    is_right &= abs(found["start"].to_numpy()[:, None] - truth["time"].to_numpy()) < 2 * CLIP
    note = (
        f"of {owed} calls, {right} placed and {wrong} rows wrong; it places "
        f"{is_right.any(0)[truth['recorders'] >= 3].sum()}, and {(~is_right.any(1)).sum()} of its {len(found)} rows "
        f"with residuals under {RIGHT:g} m are wrong"
    )
    yield Row(f"detections to positions, {SECONDS} s of 12 recorders", ours, "OpenSoundscape", theirs, 2, note)


def speed(folder: Path, device: torch.device) -> Iterator[Row]:
    """The whole command on one core, start-up included."""
    for name, calls in (("calls", 1.2), ("no calls", 0)):
        count = len(write_survey(folder / name, seconds=600, calls=calls))
        command = ["-m", "tdoanet", "locate", folder / name / "audio", "--sensors", folder / name / "sensors.csv"]
        for mode in (["--detect"], ["--events", folder / name / "detections"])[: 1 + bool(calls)]:
            taken = time_python(*command, *mode, "--device", device, "--workers", 1)
            job = f"{mode[0]}, 10 minutes of 12 recorders at 32 kHz with {count} calls"
            yield Row(job, taken.seconds, "real time", 600, 30, f"{taken.peak / 1e9:.2f} GB (target 1)")


def size(folder: Path, device: torch.device) -> Iterator[Row]:
    """With as many calls for each recorder."""
    seconds = []
    for grid, length in (((4, 3), 480), ((20, 20), 40)):
        scene = folder / str(length)
        count = len(write_survey(scene, seconds=length, grid=grid))
        start = time.process_time()
        pipeline.locate(scene / "audio", sensors=scene / "sensors.csv", events=scene / "detections", device=device)
        seconds.append((time.process_time() - start) / count)
    yield Row("a call among 400 recorders", seconds[1], "among 12", seconds[0], 0.5)
