"""Long runs of echoic speech on two cores, and the interactive map with 50,000 calls.

``python -m benchmarks.long_runs --against FOLDER`` also times another checkout's commands, with their defaults.
"""

import argparse
import contextlib
import shutil
import tempfile
import time
from collections.abc import Callable, Iterator
from pathlib import Path

import numpy as np
import polars as pl
import soundfile
import torch

from benchmarks.commands import time_python
from benchmarks.scenes import RATE, SPEED, in_rooms, scattered
from benchmarks.timing import Row
from tdoanet.io.frames import Frame
from tdoanet.pipeline.pictures import draw_results

SENSORS = 8
CALLS, SPECIES = 50_000, 20
REPEATS = 21
METHOD = "CPU time of the page's thread, in Chromium without a GPU"
OFFLINE = "--disable-gpu --disable-quic --disable-background-networking --disable-component-update --disable-sync"
PAINTED = """async () => {
    Bokeh.index.get_one(page.plot).repaint();
    await new Promise((done) => requestAnimationFrame(() => setTimeout(done)));
}"""


def run(device: torch.device, against: Path | None = None) -> Iterator[Row]:
    with tempfile.TemporaryDirectory() as name:
        yield from _commands(Path(name), against)
        yield from _page(Path(name))


def _commands(folder: Path, against: Path | None) -> Iterator[Row]:
    rng = np.random.default_rng(0)
    sensors = scattered(SENSORS)
    pl.DataFrame(sensors, ["x", "y", "z"]).with_row_index("sensor", 1).write_csv(folder / "sensors.csv")
    geometry = "--sensors", folder / "sensors.csv", "--speed", SPEED
    jobs = ("locate", 4, geometry), ("locate", 1200, geometry), ("delays", 1200, ("--max-delay", 0.025))
    for command, seconds, options in jobs:
        with soundfile.SoundFile(path := folder / "room.wav", "w", RATE, SENSORS) as file:
            for window in in_rooms(rng, sensors, seconds, RATE)[0]:
                file.write(window.T)
        line = "-m", "tdoanet", command, path, "--window", 1, *options, "-o"
        job, ours = f"tdoanet {command}, {seconds} s by --window 1", time_python(*line, folder / "auto.csv", threads=2)
        for workers in (1, 2):
            theirs = time_python(*line, folder / "other.csv", "--workers", workers, threads=2)
            is_same = (folder / "auto.csv").read_bytes() == (folder / "other.csv").read_bytes()
            note = f"{'the same' if is_same else 'DIFFERENT'} rows; {ours.memory} in the largest process"
            yield Row(job, ours.seconds, f"--workers {workers}", theirs.seconds, note=note)
        if against:
            with contextlib.chdir(against):  # python -m takes the package from the working folder
                yield Row(
                    job, ours.seconds, against.name, time_python(*line, folder / "other.csv", threads=2).seconds, 1
                )


def _page(folder: Path) -> Iterator[Row]:
    from playwright.sync_api import sync_playwright

    rng, start = np.random.default_rng(0), time.process_time()
    sensors = 35.0 * np.indices((10, 10)).reshape(2, -1).T
    rows = pl.DataFrame(rng.uniform(0, 315, (CALLS, 2)).round(6), ["x", "y"]).with_columns(
        status=pl.lit("ok"),
        time=np.sort(rng.uniform(0, 3e6, CALLS)).round(6),
        species=rng.integers(0, SPECIES, CALLS),
        ellipse_major=rng.uniform(1, 3, CALLS).round(4),
        ellipse_minor=rng.uniform(0.5, 1, CALLS).round(4),
        ellipse_azimuth=rng.uniform(0, 180, CALLS).round(3),
    )
    draw_results(path := folder / "map.html", rows, Frame(), [f"R{n}" for n in range(100)], sensors, label="species")
    job = f"a map of {CALLS:,} calls"
    yield Row(f"{job}: write", time.process_time() - start, note=f"{path.stat().st_size / 1e6:.1f} MB without sound")
    if not (chromium := shutil.which("chromium")):
        return
    with sync_playwright() as driver:
        browser = driver.chromium.launch(executable_path=chromium, args=OFFLINE.split())
        page = browser.new_page(offline=True, viewport={"width": 1440, "height": 860})
        meter = page.context.new_cdp_session(page)
        meter.send("Performance.enable", {"timeDomain": "threadTicks"})

        def busy() -> float:
            page.evaluate(PAINTED)
            return {one["name"]: one["value"] for one in meter.send("Performance.getMetrics")["metrics"]}[
                "TaskDuration"
            ]

        def cost(name: str, action: Callable[[int], object]) -> Row:
            page.wait_for_timeout(1000)
            times = [busy()]
            for step in range(REPEATS):
                action(step)
                times.append(busy())
            return Row(f"{job}: {name}", float(np.median(np.diff(times))), note=METHOD)

        page.goto(path.as_uri())
        page.wait_for_selector("body[data-ready]")
        yield Row(f"{job}: open", busy(), note=METHOD)
        yield cost("change a filter", lambda _: page.evaluate("page.filters.groups.entries[0].box.click()"))
        yield cost("choose a call", lambda step: page.evaluate(f"page.tap(99, {9 * step})"))
        page.mouse.move(600, 400)
        page.mouse.down()
        yield cost("a frame of a drag", lambda step: page.mouse.move(605 + 4 * step, 400))


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--against", type=Path, metavar="FOLDER")
    for row in run(torch.device("cpu"), parser.parse_args().against):
        print(row.markdown(), flush=True)
