"""Recorders that start together and then drift apart."""

from dataclasses import replace

import numpy as np
import polars as pl
import pytest
import soundfile
import torch

from tdoanet import Calls, Deployment, Reason, Status, pipeline, solve
from tdoanet.localize.fit import Located
from tdoanet.localize.history import History
from tdoanet.localize.windows import Window

RATE, EVENTS = 4000, 48
SENSORS = np.array([[0, 0], [60, 3], [4, 55], [63, 58], [35, -20.0]])


def located(folder, drift, count, seed=0):
    """A burst each second. By the last, the clocks differ by as much as 30 ppm gives in five minutes."""
    rng, sensors = np.random.default_rng(seed), SENSORS[:count]
    sources, rates = rng.uniform(5, 55, (EVENTS, 2)), drift * 0.009 / EVENTS * rng.normal(size=count)
    arrivals = 0.1 + np.linalg.norm(sources[:, None] - sensors, axis=-1) / 343 + np.arange(EVENTS)[:, None] * rates
    bursts = np.fft.rfft(rng.normal(size=(EVENTS, 1, RATE // 10)), RATE)
    signals = np.fft.irfft(bursts * np.exp(-2j * np.pi * np.arange(RATE // 2 + 1) * arrivals[..., None]))
    signals = signals.transpose(0, 2, 1).reshape(-1, count)
    soundfile.write(folder / "array.wav", 0.1 * signals + rng.normal(0, 0.003, signals.shape), RATE)
    pl.DataFrame(sensors, ["x", "y"], orient="row").write_csv(folder / "sensors.csv")
    rows = pipeline.locate(folder / "array.wav", sensors=folder / "sensors.csv", speed=343, window=1, method="phat")
    ok = (rows["status"] == "ok").to_numpy()
    x, y, major, minor, turn = rows.select("x", "y", "ellipse_major", "ellipse_minor", "ellipse_azimuth").to_numpy().T
    miss = (sources[:, 0] - x + 1j * (sources[:, 1] - y)) * np.exp(-1j * np.radians(turn))
    return np.hypot(miss.real / major, miss.imag / minor)[ok], major[ok]


@pytest.mark.parametrize("count", [4, 5])
def test_drifting_clocks_are_named_and_the_ellipses_grow_with_them(tmp_path, caplog, count):
    outside = np.concatenate([located(tmp_path, 1, count, seed)[0] for seed in range(3)])
    assert "clocks drift apart" in caplog.text
    assert count < 5 or "ppm on" in caplog.text  # with one sensor to spare, the drifts cannot be fitted
    assert np.mean(outside <= 1) > 0.9
    assert np.mean(outside > 3) < 0.03


def test_steady_clocks_get_no_warning_and_keep_small_ellipses(tmp_path, caplog):
    outside, major = located(tmp_path, 0, 5)
    assert (len(outside), caplog.text) == (EVENTS, "")
    assert np.median(major) < 0.5


def test_a_weak_ok_among_events_that_fit_nowhere_is_withheld_and_a_strong_one_is_not():
    def judged(reasons, noise):
        deployment = Deployment.of(SENSORS, speed=343)
        fix = solve(deployment, arrivals=deployment.travel_times(torch.full((len(reasons), 2), 30.0)))
        fix = replace(fix, reason=torch.tensor(reasons), noise=torch.full_like(fix.noise, noise))
        windows = [Window(index, index, index + 1, 0, 1, tuple(range(5)), None) for index in range(len(reasons))]
        calls = Calls.of(
            Located(**fix.tensors, arrivals=fix.residuals, std=fix.residuals, node_std=fix.residuals),
            windows,
            [343.0] * len(windows),
            1,
        )
        judged = History(deployment)(calls)
        return judged.status[-1], judged.reason[-1]

    failures = [Reason.MISFIT, Reason.NO_SIGNAL, Reason.MISFIT, Reason.NONE]
    assert judged([Reason.NONE, Reason.MISFIT, Reason.NONE, Reason.NONE], 3e-3) == (Status.OK, Reason.NONE)
    assert judged(failures, 3e-3) == (Status.INCONSISTENT, Reason.CHANCE_FIT)
    assert judged(failures, 1e-5) == (Status.OK, Reason.NONE)
