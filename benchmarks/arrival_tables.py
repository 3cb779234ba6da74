"""`tdoanet solve` on real arrival tables, given only the tables and the speed, beside SciPy.

``python -m benchmarks.arrival_tables`` prints the errors. ``TDOANET_DATA`` names the folder of public data.
"""

import os
import time
from collections.abc import Iterator
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import polars as pl
import pyproj
import torch
from scipy.optimize import least_squares
from scipy.spatial import KDTree

from benchmarks.solve import jacobian, residuals
from benchmarks.timing import Row
from tdoanet import pipeline
from tdoanet.evaluation.report import print_table
from tdoanet.geometry import SPEED_OF_LIGHT
from tdoanet.io import read_arrivals

AIRCRAFT_START = 10_000.0  # metres above the receivers
AIRCRAFT_TRUTH = 100.0  # metres added in quadrature to both semi-axes: the aircraft's own reports lag and err
CAUCHY_SCALE = 0.02  # metres, chosen for the indoor data
TURNS = 3  # of timing, of which the best counts
TABLES = {  # and the speed, where the table has no temperature
    "aircraft": SPEED_OF_LIGHT,
    "gunshot_arrivals": None,
    "towed_tag": 1465.0,
    "indoor_chirps/set1": 343.27,
    "indoor_chirps/set4": 343.27,
}


class Honesty(NamedTuple):
    covered: float  # the share of `ok` rows inside their 95% ellipse
    far_outside: float  # more than three times outside it
    size: float  # the median semi-major axis over the median error


class Result(NamedTuple):
    errors: np.ndarray  # metres; infinite for an event with no position
    seconds: float
    ok: float | None = None  # shares of the events
    honesty: Honesty | None = None


def run(device: torch.device) -> Iterator[Row]:
    if not os.environ.get("TDOANET_DATA"):
        return
    for name, speed in TABLES.items():
        folder = Path(os.environ["TDOANET_DATA"]) / name
        methods = (
            partial(with_tdoanet, folder, speed, device=device),
            partial(with_tdoanet, folder, speed, device=device, no_pool=True),
            partial(with_scipy, folder, speed),
        )
        turns = [[method() for method in methods] for _ in range(TURNS)]
        *results, theirs = (min(runs, key=lambda result: result.seconds) for runs in zip(*turns, strict=True))
        for flag, ours in zip(("", " --no-pool"), results, strict=True):
            note = f"median error {np.median(ours.errors):.3g} m against {np.median(theirs.errors):.3g} m"
            job = f"tdoanet solve{flag}, {name}, after imports"
            yield Row(job, ours.seconds, "SciPy with a Jacobian", theirs.seconds, note=note)


def with_tdoanet(folder: Path, speed: float | None, **options: Any) -> Result:
    start, sensors = time.perf_counter(), None if speed is None else folder / "sensors.csv"
    rows = pipeline.solve(folder / "arrivals.csv", sensors=sensors, speed=speed, **options)
    seconds, ok = time.perf_counter() - start, (rows["status"] == "ok").to_numpy()
    errors, azimuths = _errors(folder, rows)
    if azimuths is None:
        return Result(errors, seconds, float(ok.mean()))
    allowance = AIRCRAFT_TRUTH if speed == SPEED_OF_LIGHT else 0.0
    return Result(errors, seconds, float(ok.mean()), honesty(rows.filter(ok), errors[ok], azimuths[ok], allowance))


def honesty(rows: pl.DataFrame, errors: np.ndarray, azimuths: np.ndarray, allowance: float = 0.0) -> Honesty:
    """How well the ellipses of ``rows`` hold horizontal ``errors``, with an ``allowance`` for the truth's own error."""
    turn = np.radians(azimuths - rows["ellipse_azimuth"].to_numpy())
    major, minor = (np.hypot(rows[axis].to_numpy(), allowance) for axis in ("ellipse_major", "ellipse_minor"))
    outside = errors * np.hypot(np.cos(turn) / major, np.sin(turn) / minor)
    size = np.nanmedian(rows["ellipse_major"].to_numpy()) / np.median(errors)
    return Honesty(float(np.mean(outside <= 1)), float(np.mean(outside > 3)), float(size))


def with_scipy(folder: Path, speed: float | None, cauchy: bool = False) -> Result:
    """Least squares for the position and the emission time, with the exact Jacobian, from the sensors' centroid."""
    start = time.perf_counter()
    table = read_arrivals(folder / "arrivals.csv", None if speed is None else folder / "sensors.csv")
    assert table.times is not None
    frame, sensors = table.frame, np.broadcast_to(table.sensors, (*table.times.shape, table.sensors.shape[-1]))
    lengths = table.times * np.reshape(table.speed if speed is None else speed, (-1, 1))  # type: ignore[arg-type]
    lift = AIRCRAFT_START if speed == SPEED_OF_LIGHT else 0.0
    positions = np.array([_fit(*event, lift, cauchy) for event in zip(sensors, lengths, strict=True)])
    rows = pl.DataFrame(frame.from_local(positions), schema=list(frame.axes[: positions.shape[1]])).with_columns(
        event=table.events
    )
    rows = rows.with_columns(table.on_clock(np.zeros(len(rows))))
    seconds = time.perf_counter() - start
    return Result(_errors(folder, rows)[0], seconds)


def _fit(sensors: np.ndarray, lengths: np.ndarray, lift: float, cauchy: bool) -> np.ndarray:
    sensors, lengths = sensors[np.isfinite(lengths)], lengths[np.isfinite(lengths)]
    start = np.append(sensors.mean(0), 0)
    start[-2] += lift
    start[-1] -= residuals(start, sensors, lengths).mean()
    minimise = partial(least_squares, residuals, jac=jacobian, args=(sensors, lengths))
    fit = minimise(start, method="lm" if len(sensors) >= len(start) else "trf", x_scale=1).x
    return (minimise(fit, loss="cauchy", f_scale=CAUCHY_SCALE).x if cauchy else fit)[:-1]


def _errors(folder: Path, rows: pl.DataFrame) -> tuple[np.ndarray, np.ndarray | None]:
    """Horizontal distances to the truth, and their azimuths. Indoors, distances to the nearest point of the track."""
    if (folder / "track.csv").exists():
        positions = rows.select("x", "y", "z").to_numpy()
        errors = KDTree(_read(folder / "track.csv").to_numpy()).query(np.nan_to_num(positions))[0]
        return np.where(np.isfinite(positions[:, 0]), errors, np.inf), None
    truth = _read(folder / "truth.csv")
    if "event" in truth.columns:
        truth = rows.select("event").join(truth, on="event", how="left", maintain_order="left")
    else:  # a path, on the arrivals' clock
        truth = pl.DataFrame({axis: np.interp(rows["time"].to_numpy(), truth["time"], truth[axis]) for axis in "xy"})
    if "latitude" in rows.columns:
        ends: list[Any] = [table[column].to_numpy() for table in (rows, truth) for column in ("longitude", "latitude")]
        bearings, _, errors = pyproj.Geod(ellps="WGS84").inv(*ends)
        return np.nan_to_num(errors, nan=np.inf), 90 - bearings
    east, north = (truth.select("x", "y").to_numpy() - rows.select("x", "y").to_numpy()).T
    return np.nan_to_num(np.hypot(east, north), nan=np.inf), np.degrees(np.arctan2(north, east))


def _read(path: Path) -> pl.DataFrame:
    return pl.read_csv(path, schema_overrides={"event": pl.String}, infer_schema_length=None)


def main() -> None:
    if not os.environ.get("TDOANET_DATA"):
        raise SystemExit("Set TDOANET_DATA to the folder of public data.")
    rows: list[dict[str, Any]] = []
    for name, speed in TABLES.items():
        folder = Path(os.environ["TDOANET_DATA"]) / name
        results = {"tdoanet solve": with_tdoanet(folder, speed), "--no-pool": with_tdoanet(folder, speed, no_pool=True)}
        results["SciPy"] = with_scipy(folder, speed)
        if name.startswith("indoor"):
            results["SciPy, Cauchy"] = with_scipy(folder, speed, cauchy=True)
        for method, (errors, _, ok, bars) in results.items():
            errors = errors[np.isfinite(errors)]
            levels = dict(zip(("median", "90%", "worst"), np.quantile(errors, [0.5, 0.9, 1]).tolist(), strict=True))
            shares = {"placed": len(errors), "ok": ok} | (bars._asdict() if bars else dict.fromkeys(Honesty._fields))
            rows.append({"table": name, "method": method} | levels | shares)
    print_table(rows, "Errors in metres, and shares of the events", decimals=3)


if __name__ == "__main__":
    main()
