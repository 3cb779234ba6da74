"""Each command only reads, schedules and writes: it gives what its function on arrays gives."""

import numpy as np
import polars as pl
import pytest
import soundfile

import tdoanet
from tdoanet import Detections, Status, pipeline
from tdoanet.simulation.moving import simulate_moving
from tdoanet.simulation.scene import simulate_scene


def written(folder, scene):
    """The flags that read the scene, which is a file a sensor."""
    (folder / "audio").mkdir()
    names = [f"R{number}" for number in range(len(scene.sensors))]
    for name, signal in zip(names, scene.signals.numpy(), strict=True):
        soundfile.write(folder / "audio" / f"{name}.wav", signal, scene.sample_rate, "FLOAT")
    sensors = pl.DataFrame({"sensor": names, **dict(zip("xyz", scene.sensors.numpy().T, strict=True))})
    sensors.write_csv(folder / "sensors.csv")
    return {"sensors": folder / "sensors.csv", "speed": scene.speed}


def assert_same(rows, fixes):
    assert rows["status"].to_list() == [Status(status).name.lower() for status in fixes.status.tolist()]
    assert fixes.ok.sum() > len(rows) / 4
    np.testing.assert_allclose(rows.select("x", "y", "z").to_numpy(), fixes.position, atol=1e-4)
    np.testing.assert_allclose(rows["std_x"].to_numpy(), fixes.covariance[:, 0, 0].sqrt(), rtol=1e-3)


@pytest.fixture(scope="module")
def scene():
    return simulate_scene()


@pytest.fixture
def table(tmp_path):
    """Arrivals with steady offsets, from a source that circles; and the flags that read them."""
    random, times = np.random.default_rng(0), 2 * np.arange(80.0)
    sensors = random.uniform(0, [100, 100, 40], (8, 3))
    places = np.column_stack([50 + 35 * np.cos(times / 20), 50 + 35 * np.sin(times / 14), 20 + 9 * np.sin(times / 9)])
    arrivals = times[:, None] + np.linalg.norm(places[:, None] - sensors, axis=2) / 343
    arrivals += random.normal(0, 5e-4, 8) + random.normal(0, 1e-4, arrivals.shape)
    names = list("ABCDEFGH")
    pl.DataFrame(arrivals, names, orient="row").write_csv(tmp_path / "arrivals.csv")
    pl.DataFrame({"sensor": names, **dict(zip("xyz", sensors.T, strict=True))}).write_csv(tmp_path / "sensors.csv")
    return sensors, arrivals, {"sensors": tmp_path / "sensors.csv", "speed": 343}


@pytest.mark.parametrize("choice", ["detect", "window", "spans", "detections"])
def test_locate(tmp_path, scene, choice):
    starts, flags = scene.times.numpy() - 0.05, {"events": tmp_path / "events.csv"}
    if choice == "spans":
        arguments = {"spans": np.column_stack([starts, starts + 0.5])}
        pl.DataFrame({"start": starts, "end": starts + 0.5}).write_csv(flags["events"])
    elif choice == "detections":
        sensor, start = np.tile(np.arange(4), 3), starts[:3].repeat(4)
        arguments = {"detections": Detections.of(sensor=sensor, start=start, end=start + 1, confidence=0.9)}
        clips = {
            "file": [f"R{number}.wav" for number in sensor],
            "start": start,
            "end": start + 1,
            "label": "clap",
            "confidence": 0.9,
        }
        pl.DataFrame(clips).write_csv(flags["events"])
    else:
        flags, arguments = ({"detect": True}, {}) if choice == "detect" else ({"window": 2.0},) * 2
    rows = pipeline.locate(tmp_path / "audio", method="phat", **written(tmp_path, scene), **flags)
    sound = scene.signals, scene.sample_rate, scene.sensors
    assert_same(rows, calls := tdoanet.locate_calls(*sound, speed=scene.speed, method="phat", **arguments))
    np.testing.assert_allclose(rows["time"].to_numpy(), calls.time, atol=1e-5)


def test_delays(tmp_path, scene):
    written(tmp_path, scene)
    rows = pipeline.delays(tmp_path / "audio", method="phat", max_delay=0.3)
    delays = tdoanet.estimate_delays(scene.signals, scene.sample_rate, method="phat", max_delay=0.3)
    np.testing.assert_allclose(rows["delay"].to_numpy(), delays.delay, atol=1e-9)
    assert rows["valid"].to_list() == delays.valid.tolist()


def test_solve(tmp_path, table):
    sensors, arrivals, flags = table
    given = {"speed": 343, "arrivals": arrivals}
    pooled = tdoanet.solvers.pool_noise(sensors, **given, times=arrivals[:, 0])
    assert pooled.offsets.any()
    fixes = tdoanet.solve(sensors, **given, **pooled.arguments(times=arrivals[:, 0]))
    assert_same(pipeline.solve(tmp_path / "arrivals.csv", **flags), fixes)


def test_calibrate(tmp_path, table):
    sensors, arrivals, flags = table
    rows = pipeline.calibrate(tmp_path / "arrivals.csv", **flags).unique("sensor", keep="first", maintain_order=True)
    found = tdoanet.calibrate(sensors, arrivals=arrivals, speed=343)
    np.testing.assert_allclose(rows.select("x", "y", "z").to_numpy(), found.deployment.sensors, atol=1e-3)
    offsets = found.clocks.offset(np.arange(8), rows["time"].to_numpy())
    np.testing.assert_allclose(rows["clock_offset"].to_numpy(), offsets, atol=1e-6)


def test_track_from_a_table(tmp_path, table):
    sensors, arrivals, flags = table
    tracks = tdoanet.track(sensors, arrivals=arrivals, speed=343)
    assert_same(pipeline.track(tmp_path / "arrivals.csv", **flags), tracks)


@pytest.mark.parametrize("detect", [False, True])
def test_track_from_sound(tmp_path, detect):
    scene = simulate_moving(seconds=3)
    if detect:  # the drone and the walker are heard in bursts
        scene.signals[:, np.arange(48_000) % 4800 > 500] *= 0.003
    rows = pipeline.track(tmp_path / "audio", detect=detect, **written(tmp_path, scene))
    if detect:
        calls = tdoanet.locate_calls(scene.signals, scene.sample_rate, scene.sensors, speed=scene.speed)
        tracks = tdoanet.track(calls.events(tdoanet.Deployment.of(scene.sensors, speed=scene.speed)))
    else:
        tracks = tdoanet.track(scene.sensors, signals=scene.signals, sample_rate=scene.sample_rate, speed=scene.speed)
    assert_same(rows, tracks)
    assert rows["track"].fill_null(-1).to_list() == tracks.track.tolist()


def test_plan(table):
    sensors, _, flags = table
    rows = pipeline.plan(flags["sensors"], speed=343, std=1e-3)[::97]
    bound = tdoanet.cramer_rao_bound(sensors, rows.select("x", "y", "z").to_numpy(), speed=343, std=1e-3)
    np.testing.assert_allclose(rows["std_x"].to_numpy(), bound[:, 0, 0].sqrt(), rtol=1e-3)
