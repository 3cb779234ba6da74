"""Nodes, paths and weather, from files."""

from pathlib import Path

import numpy as np
import polars as pl
import pytest
import soundfile

from tdoanet import speed_of_sound
from tdoanet.pipeline import simulate

RATE = 8000
FIELD = np.array([[0, 0], [120, 5], [110, 130], [-5, 115], [60, -30], [55, 160.0]])


@pytest.fixture(scope="module")
def scene(tmp_path_factory):
    folder = tmp_path_factory.mktemp("nodes")
    return folder, simulate(folder, nodes=True, seed=3)


def errors(rows, truth):
    """Of the rows that are ok, from the sound that is nearest in time, and their ellipses' longer axes."""
    time, x, y, bar = np.array(
        [[row[name] for name in ("time", "x", "y", "ellipse_major")] for row in rows if row["status"] == "ok"], float
    ).T
    own = truth[np.abs(time[:, None] - truth["time"].to_numpy()).argmin(1)]
    return np.hypot(x - own["x"].to_numpy(), y - own["y"].to_numpy()), bar


def write(name, **columns):
    pl.DataFrame(columns, strict=False).write_csv(name)


def test_a_dead_first_microphone_does_not_untie_its_node(tdoanet, scene):
    folder, truth = scene
    for path in folder.glob("*.wav"):
        sound, rate = soundfile.read(path, frames=12 * 16_000)
        soundfile.write(path.name, sound * [path.name[1] != "2", 1, 1, 1], rate)
    rows = tdoanet("locate . --sensors", folder / "sensors.csv", "--detect --clock-std 0.5").rows
    found, bars = errors(rows, truth)
    assert len(found) >= 5
    assert (found < bars).all()


@pytest.mark.parametrize(
    ("column", "value", "words"),
    [
        ("heading", 1.0, ("line 3", "disagrees", "separate nodes")),
        ("x", 9.0, ("line 3", "position of the node itself")),
        ("heading", None, ("no heading", "tdoanet calibrate")),
    ],
)
def test_a_node_that_makes_no_sense_gets_one_message(tdoanet, scene, column, value, words):
    table = pl.read_csv(scene[0] / "sensors.csv")
    table[1, column] = value
    (table.drop(column) if value is None else table).write_csv("sensors.csv")
    message = tdoanet("plan --sensors sensors.csv --std 1e-5").error
    assert all(word in message for word in words), message


def test_plan_knows_that_free_nodes_have_only_bearings(tdoanet, scene):
    def best(flags):
        rows = tdoanet("plan --sensors", scene[0] / "sensors.csv", "--std 5e-6 --height 3", flags).rows
        return np.median([float(row["error"]) for row in rows if row["error"]])

    assert best("--clock-std 1") > 5 * best("--clock-std 0")


def test_bearings_on_a_map_count_from_north_and_plain_axes_need_a_heading(tdoanet):
    write("bearings.csv", event=[1, 1, 1], sensor=["a", "b", "c"], bearing=[45, 315, 180], bearing_std=[1] * 3)
    write("map.csv", sensor=["a", "b", "c"], easting=[0, 100, 50], northing=[0, 0, 200])
    (row,) = tdoanet("solve bearings.csv --sensors map.csv").rows
    assert (row["status"], float(row["x"]), float(row["y"])) == (
        "ok",
        pytest.approx(50, abs=0.1),
        pytest.approx(50, abs=0.1),
    )
    write("plain.csv", sensor=["a", "b", "c"], x=[0, 100, 50], y=[0, 0, 200])
    assert "north" in tdoanet("solve bearings.csv --sensors plain.csv").error
    assert "no bearings" in tdoanet("calibrate bearings.csv --sensors map.csv --speed 343").error


def claps(places, speeds, winds, sources, times):
    """Write a recording of short noises. ``places`` are the sensors' at each."""
    random, signals = np.random.default_rng(0), np.zeros((places.shape[1], round((times[-1] + 2) * RATE)))
    for sensors, speed, wind, source, time in zip(places, speeds, winds, sources, times, strict=True):
        spectrum = np.fft.rfft(random.standard_normal(400) * np.exp(-np.arange(400) / 80), RATE)
        ranges = np.linalg.norm(sensors - source, axis=1)
        late = (ranges / (speed + (sensors - source) @ wind / ranges))[:, None] * np.fft.rfftfreq(RATE, 1 / RATE)
        signals[:, round(time * RATE) :][:, :RATE] += np.fft.irfft(spectrum * np.exp(-2j * np.pi * late))
    soundfile.write("field_20240501_053000.wav", (signals + 0.003 * random.standard_normal(signals.shape)).T / 5, RATE)
    return pl.DataFrame({"time": times, "x": sources[:, 0], "y": sources[:, 1]})


@pytest.mark.parametrize("how", ["locate --detect", "locate --window 2", "track"])
def test_the_weather_and_a_moving_sensor_apply_to_each_sound_at_its_time(tdoanet, how):
    times, share = 0.6 + 2.0 * np.arange(10), (0.6 + 2.0 * np.arange(10)) / 20
    places = np.tile(FIELD, (10, 1, 1))
    places[:, 4, 0] += 4 * share
    sources = np.array([20, 30]) + np.outer(share, [70, 50])
    truth = claps(places, speed_of_sound(30 - 25 * share), np.outer(8 * share, [1, 0]), sources, times)
    dates = ["2024-05-01 05:30:00", "2024-05-01 05:30:16"]
    write("weather.csv", time=dates, temperature=[30, 10], wind_speed=[0, 6.4], wind_direction=[270, 270])
    x, y = np.vstack([FIELD, FIELD[4] + [8, 0]]).T
    write("sensors.csv", sensor=[*"abcdefe"], time=[None] * 4 + [0, None, 40], x=x, y=y)
    run = tdoanet(how, ". --sensors sensors.csv --weather weather.csv")
    found, bars = errors(run.rows, truth)
    assert (found < 0.1).sum() >= 8
    assert (found < bars).all()
    assert all(row["status"] != "ok" for row in run.rows if float(row["start"]) > 16)
    assert run.messages.count("lie outside the times of") == 1
    assert (
        "stands in for --temperature"
        in tdoanet(how, ". --sensors sensors.csv --weather weather.csv --temperature 9").error
    )


def test_each_events_temperature_works_with_heights_on_a_map(tdoanet):
    sources, celsius = np.array([[30.0, 40], [80, 90]]), [-5.0, 30.0]
    truth = claps(
        np.tile(FIELD, (2, 1, 1)), speed_of_sound(np.array(celsius)), np.zeros((2, 2)), sources, np.array([1.0, 3])
    )
    write("sensors.csv", easting=FIELD[:, 0], northing=FIELD[:, 1], elevation=[0.0, 0.1, 0, 0.1, 0, 0.1])
    write("events.csv", start=[1.1, 3.1], end=[1.3, 3.3], temperature=celsius)
    rows = tdoanet("locate . --sensors sensors.csv --events events.csv").rows
    found = np.array([[row["x"], row["y"]] for row in rows], float)
    assert np.abs(found - truth.select("x", "y").to_numpy()).max() < 0.1


def test_a_calibrated_table_keeps_a_sensors_path(tdoanet):
    random, sent = np.random.default_rng(0), 10.0 * np.arange(60)
    sources, late = random.uniform(0, 120, (60, 2)), np.array([0.1, -0.2, 0.3, 0.05, 0, -0.1])
    places = FIELD + (np.arange(6) == 4)[:, None] * np.outer(sent, [0.1, 0])[:, None]
    times = (
        sent[:, None]
        + np.linalg.norm(places - sources[:, None], axis=2) / 1500
        + late
        + random.normal(0, 1e-5, (60, 6))
    )
    write("arrivals.csv", event=np.arange(60).repeat(6), sensor=[*"abcdef"] * 60, time=times.ravel())
    x, y = np.vstack([FIELD, FIELD[4] + [70, 0]]).T
    write("sensors.csv", sensor=[*"abcdefe"], time=[None] * 4 + [0, None, 700], x=x, y=y)
    assert tdoanet("calibrate arrivals.csv --sensors sensors.csv --speed 1500 --reference e -o done.csv").status == 0
    rows = tdoanet("solve arrivals.csv --sensors done.csv").rows
    assert np.median(np.abs(np.array([[row["x"], row["y"]] for row in rows], float) - sources)) < 0.1


def test_a_ships_round_trips_place_an_instrument(tdoanet):
    seconds = np.arange(0.0, 3000, 10)
    ship = (200 + seconds / 3)[:, None] * np.stack([np.cos(seconds / 200), np.sin(seconds / 200)], 1)
    write("ship.csv", sensor=["ship"] * 300, time=seconds, x=ship[:, 0], y=ship[:, 1], depth=[0] * 300)
    trips = 2 * np.hypot(np.linalg.norm(ship - [50, -80], axis=1), 1000)[1:-1] / 1470
    write("pings.csv", event=["obs"] * 298, sensor=["ship"] * 298, time=seconds[1:-1] - trips / 2, round_trip=trips)
    (row,) = tdoanet("solve pings.csv --sensors ship.csv --speed 1500").rows
    assert [float(row[axis]) for axis in "xyz"] == pytest.approx([50, -80, -1000], abs=0.3)
    Path("ship.csv").write_text("".join(Path("ship.csv").read_text().splitlines(True)[:200]))
    assert "lie outside the times of ship.csv" in tdoanet("solve pings.csv --sensors ship.csv --speed 1500").messages
