"""The flags and the sensor table, through the Python calls."""

import io

import numpy as np
import polars as pl
import pyproj
import pytest
from polars.testing import assert_frame_equal

from tdoanet import pipeline
from tdoanet.cli.main import main


@pytest.fixture(autouse=True)
def empty_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def write(sensors, times):
    names = [f"S{number}" for number in range(np.shape(times)[-1])]
    pl.DataFrame(sensors).with_columns(sensor=pl.Series(names)).write_csv("sensors.csv")
    pl.DataFrame(np.atleast_2d(times), names, orient="row").write_csv("arrivals.csv")


@pytest.mark.parametrize(
    ("command", "given", "flags"),
    [
        ("locate", "scene", {"sensors": "scene/sensors.csv", "window": 3, "method": "phat", "position_std": 0.1}),
        ("delays", "scene", {"window": 5, "max_delay": 0.25, "method": "phat"}),
        ("solve", "arrivals.csv", {"sensors": "sensors.csv", "temperature": 10, "speed_std": 2}),
        ("plan", "sensors.csv", {"std": 1e-3, "speed": 343}),
    ],
)
def test_a_call_gives_its_command_s_table(capfd, command, given, flags):
    pipeline.simulate("scene")
    write({"x": [0, 90, 0, 80], "y": [0, 0, 70, 75]}, [0.1, 0.2, 0.15, 0.229])
    table = getattr(pipeline, command)(given, **flags)
    assert capfd.readouterr().out == ""
    words = [f"--{name.replace('_', '-')}={value}" for name, value in flags.items()]
    assert main([command, *["--sensors"] * (command == "plan"), given, *words]) == 0
    assert len(table)
    assert_frame_equal(pl.read_csv(io.StringIO(capfd.readouterr().out), schema=table.schema), table, rel_tol=1e-4)


def test_between_far_sensors_with_no_heights_the_wave_follows_the_ground():
    sensors = {"lat": [46.5, 51.5, 51.4, 44.0, 55.0], "lon": [8.8, 12.0, 3.6, 1.0, 8.0]}
    lengths = pyproj.Geod(ellps="WGS84").inv([14.0] * 5, [47.0] * 5, sensors["lon"], sensors["lat"])[2]
    write(sensors, np.array(lengths) / 299_792_458)
    row = pipeline.solve("arrivals.csv", sensors="sensors.csv", speed="light").row(0, named=True)
    assert row["status"] == "ok"
    assert pyproj.Geod(ellps="WGS84").inv(14, 47, row["longitude"], row["latitude"])[2] < 20  # a plane is 2 km off


def test_a_table_of_depths_puts_no_source_above_the_surface():
    sensors = np.array([[0, 0, 20], [400, 0, 20], [0, 400, 20], [380, 420, 20], [200, -90, 20.0]])
    write(
        dict(zip(["x", "y", "depth"], sensors.T, strict=True)), np.linalg.norm(sensors - [90, 150, 280], axis=1) / 1500
    )
    row = pipeline.solve("arrivals.csv", sensors="sensors.csv", speed=1500, std=1e-5).row(0, named=True)
    assert (row["status"], row["alternative_z"], row["z"]) == ("ok", None, pytest.approx(-280))


def test_the_wind_flag_is_the_way_that_it_blows():
    sensors = np.array([[0, 0], [400, 0], [0, 400], [380, 420.0]])
    paths = sensors - [90, 150]
    write(dict(zip("xy", sensors.T, strict=True)), 5 + np.linalg.norm(paths, axis=1) / 340 - paths[:, 0] * 5 / 340**2)
    row = pipeline.solve("arrivals.csv", sensors="sensors.csv", speed=340, wind=(5, 0)).row(0, named=True)
    assert (row["x"], row["y"], row["time"], row["spare"]) == pytest.approx((90, 150, 5, 1), abs=1e-4)
