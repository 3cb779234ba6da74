"""`solve` beside SciPy's Levenberg-Marquardt, which gives no outlier test, second minimum, covariance or status."""

import subprocess
import sys
from collections.abc import Iterator
from functools import partial
from typing import Any

import numpy as np
import torch
from scipy.optimize import least_squares

from benchmarks.timing import Row, best_times, duration, on_threads
from tdoanet.geometry import all_pairs
from tdoanet.model import Deployment
from tdoanet.solvers import solve

PEER = "SciPy with a Jacobian"
SPEED = 343.0  # m/s
NOISE = 0.05  # metres
EVENTS = 100_000
PEER_EVENTS = 100  # SciPy's time for a fix does not depend on how many there are

# Peak memory belongs to a process, and a child starts with its parent's, so the job runs in a grandchild.
MEMORY = """
import resource, sys, torch
from benchmarks.solve import SPEED, scene, solve
torch.set_num_threads(1)
before = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss
sensors, arrivals = scene(int(sys.argv[1]), late=0.1)
solve(sensors, speed=SPEED, arrivals=arrivals)
print((resource.getrusage(resource.RUSAGE_SELF).ru_maxrss - before) * (1 if sys.platform == "darwin" else 1024))
"""


def scene(
    events: int, sensors: int = 8, late: float = 0.0, region: float = 100.0, relief: float = 100.0
) -> tuple[np.ndarray, np.ndarray]:
    """Each event has its own sensors, 100 m by 100 m by ``relief``. A share ``late`` has one 2 to 30 m late."""
    rng = np.random.default_rng(0)
    places = rng.uniform(-0.5, 0.5, (events, sensors, 3)) * (100, 100, relief)
    ranges = np.linalg.norm(places - rng.uniform(-region / 2, region / 2, (events, 1, 3)), axis=-1)
    ranges[:, 0] += (rng.random(events) < late) * rng.uniform(2, 30, events)
    return places, (ranges + rng.normal(0, NOISE, ranges.shape)) / SPEED


def with_scipy(sensors: np.ndarray, arrivals: np.ndarray, robust: bool = False) -> None:
    """A ``robust`` fit goes on under a soft L1 loss, which is faster than starting with it, and gives a covariance."""
    for places, lengths in zip(sensors, arrivals * SPEED, strict=True):
        start = np.append(places.mean(0), 0)
        start[3] -= residuals(start, places, lengths).mean()
        fit = least_squares(residuals, start, jacobian, method="lm", args=(places, lengths))
        if robust:
            fit = least_squares(residuals, fit.x, jacobian, loss="soft_l1", f_scale=3 * NOISE, args=(places, lengths))
            np.linalg.inv(fit.jac.T @ fit.jac * (len(places) - len(start)) / (2 * fit.cost))


def jacobian(unknowns: np.ndarray, sensors: np.ndarray, lengths: np.ndarray) -> np.ndarray:
    matrix, rays = np.ones((len(sensors), len(unknowns))), unknowns[:-1] - sensors
    matrix[:, :-1] = rays / np.linalg.norm(rays, axis=1, keepdims=True)
    return matrix


def residuals(unknowns: np.ndarray, sensors: np.ndarray, lengths: np.ndarray) -> np.ndarray:
    return np.linalg.norm(unknowns[:-1] - sensors, axis=1) + unknowns[-1] - lengths


def run(device: torch.device) -> Iterator[Row]:
    def ours(sensors: Any, arrivals: Any, **options: Any) -> partial:
        sensors, arrivals = (torch.as_tensor(values, device=device) for values in (sensors, arrivals))
        return partial(solve, sensors, speed=SPEED, **({"arrivals": arrivals} | options))

    def batch(job: str, data: tuple[np.ndarray, np.ndarray], target: float | None, call: partial | None = None) -> Row:
        peer = partial(with_scipy, data[0][:PEER_EVENTS], data[1][:PEER_EVENTS])
        mine, theirs = best_times(call or ours(*data), peer)
        return Row(f"solve, a fix of {len(data[1]):,}, {job}", mine / len(data[1]), PEER, theirs / PEER_EVENTS, target)

    clean, tenth = scene(EVENTS), scene(EVENTS, late=0.1)
    yield batch("NumPy", clean, 100, partial(solve, clean[0], speed=SPEED, arrivals=clean[1]))
    yield batch("tensors", clean, 100)
    yield batch("noise given", clean, 100, ours(*clean, std=NOISE / SPEED))
    yield batch("sources outside the array", scene(EVENTS, region=400), 100)
    yield batch("an outlier in a tenth of them", tenth, 100)
    yield batch("an outlier in every one", scene(EVENTS // 5, late=1), None)
    yield batch("nearly flat arrays", scene(EVENTS // 5, relief=1), None)
    yield batch("23 sensors", scene(EVENTS // 5, sensors=23), None)
    some, pairs = scene(EVENTS // 5), all_pairs(8).numpy()
    delays = torch.as_tensor(some[1][:, pairs[:, 0]] - some[1][:, pairs[:, 1]], device=device)
    yield batch("all pairs", some, None, partial(solve, some[0], speed=SPEED, delays=delays))
    yield batch("rmsprop_af", scene(1000), None, ours(*scene(1000), method="rmsprop_af"))

    few = scene(PEER_EVENTS)
    known = [
        (Deployment.of(torch.tensor(s, device=device), speed=SPEED), torch.tensor(a)) for s, a in zip(*few, strict=True)
    ]
    compiled = torch.compile(solve)
    kinds: list[tuple[str, list[partial], float]] = [
        ("NumPy", [partial(solve, s, speed=SPEED, arrivals=a) for s, a in zip(*few, strict=True)], 1 / 1.6),
        ("a Deployment and a tensor", [partial(solve, s, arrivals=a) for s, a in known], 1 / 1.6),
        ("the same under torch.compile", [partial(compiled, s, arrivals=a) for s, a in known], 1),
    ]
    for kind, calls, target in kinds:
        peers = partial(with_scipy, *few, robust=True), partial(with_scipy, *few)
        mine, robust, plain = np.array(best_times(partial(_call_each, calls), *peers)) / PEER_EVENTS
        note = f"its plain fit takes {duration(plain)}"
        yield Row(f"solve, a single fix, {kind}", mine, "SciPy, robust, with a covariance", robust, target, note)

    whole, part = best_times(ours(*tenth), ours(*scene(EVENTS // 10, late=0.1)))
    note = f"{_memory(EVENTS):.2f} GB beyond the imports, against {_memory(EVENTS // 10):.2f} GB"
    yield Row(f"solve, {EVENTS:,} fixes", whole, "ten calls on a tenth", 10 * part, 1, note)
    wide, narrow = best_times(ours(*scene(1000, 300, late=0.1)), ours(*scene(1000, 30, late=0.1)))
    yield Row("solve, 1,000 fixes of 300 sensors", wide, "ten times 30 sensors", 10 * narrow)
    if device.type == "cpu":
        two, one = best_times(*(partial(on_threads, threads, ours(*tenth)) for threads in (2, 1)))
        yield Row(f"solve, {EVENTS:,} fixes, two threads", two, "one thread", one, 1)


def _call_each(calls: list[partial]) -> None:
    for call in calls:
        call()


def _memory(events: int) -> float:
    relay = "import subprocess, sys; subprocess.run(sys.argv[1:], check=True)"
    command = [sys.executable, "-c", relay, sys.executable, "-c", MEMORY, str(events)]
    return float(subprocess.run(command, check=True, capture_output=True).stdout) / 1e9
