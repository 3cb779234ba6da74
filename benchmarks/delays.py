"""``estimate_delays`` on echoic speech, beside pyroomacoustics' GCC-PHAT, and AED beside a NumPy loop."""

from collections.abc import Iterator
from functools import partial

import numpy as np
import torch
from pyroomacoustics.experimental.localization import tdoa

from benchmarks.commands import time_python
from benchmarks.scenes import RATE, in_rooms
from benchmarks.timing import Row, best_times, on_threads
from tdoanet import estimate_delays
from tdoanet.estimators import aed

LIMIT = 0.003  # s: a metre of air
PEER = "pyroomacoustics"
LONG_RECORDING = """
import sys, torch, tdoanet
signals = torch.randn(8, int(sys.argv[1]) * 16_000, device=sys.argv[2])
tdoanet.estimate_delays(signals, 16_000, method="neural", max_delay=0.02).delay.cpu()
"""


def run(device: torch.device) -> Iterator[Row]:
    random = np.random.default_rng(0)

    def scene(batch: int, sensors: int, samples: int) -> np.ndarray:
        """Microphones on a circle that is a metre across."""
        turns = 2 * np.pi * np.arange(sensors) / sensors
        return in_rooms(random, np.column_stack([np.cos(turns), np.sin(turns), 0 * turns]) / 2, batch, samples)[0]

    def against_peer(
        job: str,
        method: str,
        signals: np.ndarray,
        target: float | None,
        tensor: bool = True,
        alone: bool = False,
        limit: float | None = LIMIT,
    ) -> Row:
        given = torch.from_numpy(signals).to(device) if tensor else signals
        some = signals[: max(1, 2**16 // signals.shape[-1])]
        ours, theirs = best_times(
            lambda: [
                estimate_delays(one, RATE, method=method, max_delay=limit) for one in (given if alone else [given])
            ],
            lambda: [tdoa(*item[:2], phat=True) for item in some],
        )
        batch, sensors, _ = signals.shape
        return Row(job, ours / (batch * sensors * (sensors - 1) / 2), PEER, theirs / len(some), target)

    for samples in (512, 2000, 2048, 3001, 8192, 16_000, 48_000):
        pairs = scene(2**20 // samples, 2, samples)
        yield against_peer(f"phat, batched pairs of {samples:,} samples", "phat", pairs, 3)
        yield against_peer("the same over every lag", "phat", pairs, 1.5, limit=None)
    for samples in (2048, 8000):
        yield against_peer(
            f"phat, all pairs of 8 sensors, {samples:,} samples", "phat", scene(2**18 // samples, 8, samples), 3
        )
    for samples in (512, 2048, 3000, 16_000):
        job = f"phat, one pair of {samples:,} a call, NumPy"
        yield against_peer(job, "phat", scene(32, 2, samples), 1 / 4, tensor=False, alone=True)
    pairs = scene(512, 2, 2048)
    yield against_peer("neural, batched pairs of 2,048", "neural", pairs[:32], None)
    yield against_peer("neural, all pairs of 8 sensors, 2,048", "neural", scene(8, 8, 2048), None)
    yield against_peer("neural, one pair of 2,048 a call", "neural", pairs[:8], None, alone=True)
    yield against_peer("auto, batched pairs of 2,048", "auto", pairs[:32], None)

    def timer(signals: np.ndarray, method: str = "phat") -> partial:
        return partial(estimate_delays, torch.from_numpy(signals).to(device), RATE, method=method, max_delay=LIMIT)

    for method in ("scot", "roth", "ml", "ncc"):
        ours, theirs = best_times(timer(pairs, method), timer(pairs))
        yield Row(f"{method}, batched pairs of 2,048", ours / len(pairs), "our phat", theirs / len(pairs), 1 / 2)
    ours, theirs = best_times(
        timer(pairs[:128], "aed"), partial(_aed_loop, pairs[0], round(LIMIT * RATE) + aed.SPARE_TAPS)
    )
    yield Row("aed, batched pairs of 2,048", ours / 128, "a NumPy loop", theirs, 20)

    for name, small, large, more in (
        ("samples", (1, 4, 100_000), (1, 4, 1_000_000), 10),
        ("batch", (300, 2, 2048), (3000, 2, 2048), 10),
        ("sensors", (4, 3, 2048), (4, 30, 2048), 435 / 3),
    ):
        ours, theirs = best_times(timer(scene(*large)), timer(scene(*small)))
        yield Row(f"phat, ten times the {name}", ours, "the small job, scaled", more * theirs, 0.8)
    for method, signals in (("phat", scene(256, 8, 8192)), ("neural", scene(16, 4, 8192))):
        two, one = best_times(partial(on_threads, 2, timer(signals, method)), timer(signals, method))
        yield Row(f"{method}, two threads", two, "one thread", one, 1)
    yield from _radio(random, device)
    short, long = (time_python("-c", LONG_RECORDING, seconds, device) for seconds in (60, 600))
    note = f"{long.memory} against {short.memory}; target 2 GB"
    yield Row("neural, 10 minutes of 8 channels", long.seconds, "ten runs on 1 minute", 10 * short.seconds, 1, note)


def _radio(random: np.random.Generator, device: torch.device) -> Iterator[Row]:
    """Four receivers of wide FM at 15 dB, each up to 5 kHz off tune; and the same with the transmitter off."""
    rate, seconds = 2_400_000, 0.1
    time = np.arange(round(rate * seconds)) / rate
    phase = np.cumsum(np.convolve(random.standard_normal(len(time) + 200), np.hanning(200), "same")) / 130
    phases = np.stack([phase[late : late + len(time)] for late in (0, 31, 77, 52)])
    heard = np.exp(1j * (phases + 2 * np.pi * random.uniform(-5000, 5000, (4, 1)) * time))
    noise = 10 ** (-18 / 20) * random.standard_normal((*heard.shape, 2)) @ [1, 1j]
    for job, signals in (("mistuned", heard + noise), ("no signal", noise)):
        given = torch.from_numpy(signals).to(device, torch.complex64)
        (ours,) = best_times(partial(estimate_delays, given, rate, max_delay=50e-6))
        yield Row(f"auto, 0.1 s of 4 receivers at 2.4 MHz, {job}", ours, "real time", seconds, 1)


def _aed_loop(signals: np.ndarray, reach: int) -> np.ndarray:
    taps = 2 * reach + 1
    interleaved = np.pad(signals / (taps**0.5 * signals.std(-1, keepdims=True)), ((0, 0), (reach, reach))).T.ravel()
    filters = np.zeros(2 * taps, signals.dtype)
    filters[2 * reach] = 1
    for start in range(0, 2 * signals.shape[-1], 2):
        stacked = interleaved[start : start + 2 * taps]
        filters -= aed.STEP / (stacked @ stacked + 2) * (stacked @ filters) * stacked
        filters /= np.linalg.norm(filters)
    return filters
