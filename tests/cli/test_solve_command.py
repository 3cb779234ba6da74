import io
import json
import sys
from pathlib import Path

import numpy as np
import polars as pl
import pyproj
import pytest
from matplotlib.path import Path as Outline

SENSORS = np.array([[0, 0, 0], [100, 0, 5], [0, 100, 30], [90, 80, 70], [50, -20, 45], [-10, 40, 80], [70, 60, 0.0]])
NAMES = ["=A1+1", "$x_{$", "007", "D", "E", "F", "G"]
LIGHT = 299_792_458.0
GEOD = pyproj.Geod(ellps="WGS84")


def plant(sources, sensors=SENSORS, speed=343.0, noise=0.0, own=None, axes="xyz"):
    """Write sensors.csv, with the coordinates ``own`` if given, and arrivals.csv. Return the arrivals."""
    own = sensors if own is None else own
    pl.DataFrame(own, list(axes)[: own.shape[1]], orient="row").with_columns(
        sensor=pl.Series(NAMES[: len(own)])
    ).write_csv("sensors.csv")
    times = np.linalg.norm(np.array(sources, float)[:, None] - sensors, axis=-1) / speed
    times += np.random.default_rng(0).normal(0, noise, times.shape)
    event, sensor = np.indices(times.shape).reshape(2, -1)
    arrivals = pl.DataFrame({"event": event, "sensor": pl.Series(NAMES).gather(sensor), "time": times.ravel()})
    arrivals.write_csv("arrivals.csv")
    return arrivals


def plant_on_globe(sources, noise=0.0):
    """Receivers some 200 km apart. Planted in geocentric axes, which the product's frames never use for solving."""
    own = np.array(
        [[47, 8, 400], [48.5, 8.2, 600], [47.2, 10.5, 900], [48.4, 10.2, 450], [47.8, 9.1, 700], [46.6, 9.4, 1500]]
    )
    to_space = pyproj.Transformer.from_crs("EPSG:4979", "EPSG:4978")
    in_space = [np.stack(to_space.transform(*np.array(points, float).T), -1) for points in (sources, own)]
    plant(*in_space, LIGHT, noise, own, ["lat", "lon", "alt"])


def values(rows, *columns):
    return np.array([[float(row[column] or "nan") for column in columns] for row in rows])


SOLVE = "solve arrivals.csv --sensors sensors.csv"


@pytest.mark.parametrize("method", ["auto", "rmsprop_af"])
def test_planted_sources_come_back_in_the_sensors_own_frame(tdoanet, device, method):
    shift = np.array([371_000, 5_934_000, 700])
    sources = shift + np.array([[30, 40, 20], [60, 10, 50]])
    plant(sources, SENSORS + shift, axes=["Easting", "Northing", "Elevation"])
    rows = tdoanet(SOLVE, f"--speed 343 --std 1e-4 --method {method} --device {device}").rows
    assert [(row["event"], row["status"], row["rejected"]) for row in rows] == [("0", "ok", ""), ("1", "ok", "")]
    np.testing.assert_allclose(values(rows, "x", "y", "z"), sources, atol=1e-3 if method == "auto" else 0.2, rtol=0)
    np.testing.assert_allclose(values(rows, "azimuth", "bearing").sum(1) % 360, 90, atol=0.002)


def test_an_unsolvable_event_keeps_its_row_and_a_late_sensor_is_named_as_text(tdoanet):
    arrivals = plant([[30, 40, 20]] * 3, noise=1e-5)
    late = (pl.col("event") == 2) & (pl.col("sensor") == NAMES[0])
    arrivals = arrivals.with_columns(time=pl.col("time") + 0.02 * late)
    arrivals.filter((pl.col("event") != 1) | (pl.col("sensor") == "D")).write_csv("arrivals.csv")
    rows = tdoanet(SOLVE, "--speed 343 --std 1e-5 --plot map.svg").rows
    assert [(row["status"], row["rejected"]) for row in rows] == [("ok", ""), ("underdetermined", ""), ("ok", "'=A1+1")]
    assert rows[1]["x"] == rows[1]["std_x"] == ""
    assert "95% ellipse" in Path("map.svg").read_text()  # drawn, though the name $x_{$ is no valid mathematics


def test_pooled_noise_gives_ellipses_that_cover_the_truth(tdoanet):
    sources = np.random.default_rng(1).uniform(0, 90, (600, 3))
    plant(sources, noise=2e-4)
    run = tdoanet(SOLVE, "--speed 343 --speed-std 0 --wind-std 0")
    x, y, major, minor, turn = values(run.rows, "x", "y", "ellipse_major", "ellipse_minor", "ellipse_azimuth").T
    miss = (sources[:, 0] - x + 1j * (sources[:, 1] - y)) * np.exp(-1j * np.radians(turn))
    assert 0.92 < np.mean(np.hypot(miss.real / major, miss.imag / minor) < 1) < 0.985
    assert "pooled over the events" in run.messages
    assert "pooled" not in tdoanet(SOLVE, "--speed 343 --no-pool").messages


def test_an_unknown_error_bar_is_an_empty_cell_with_one_message(tdoanet):
    plant([[30, 30], [20, 35]], SENSORS[:3, :2])
    run = tdoanet(SOLVE, "--speed 343")
    assert [(row["status"], row["std_x"], row["z"]) for row in run.rows] == [("ok", "", "")] * 2
    assert run.messages.count("--std") == 1


def test_an_ambiguous_event_gives_both_positions_until_bounds_rule_one_out(tdoanet):
    plant([[-5, -5]], np.array([[0.0, 0], [10, 0], [0, 10]]))
    rows = tdoanet(SOLVE, "--speed 343 --std 1e-6").rows
    assert rows[0]["status"] == "ambiguous"
    np.testing.assert_allclose(np.sort(values(rows, "x", "alternative_x")[0]), [-5, 0.53], atol=0.01)
    rows = tdoanet(SOLVE, "--speed 343 --std 1e-6 --bounds -20 -20 -1 -1").rows
    assert (rows[0]["status"], float(rows[0]["x"])) == ("ok", pytest.approx(-5))


@pytest.mark.parametrize(("option", "z"), [("--dims 2", np.nan), ("--height 0", 0)])
def test_a_flat_array_is_solved_in_its_plane(tdoanet, option, z):
    plant([[30, 40, 0]], SENSORS * [1, 1, 0])
    np.testing.assert_allclose(values(tdoanet(SOLVE, "--speed 343", option).rows, *"xyz"), [[30, 40, z]], atol=1e-4)


@pytest.mark.parametrize("option", ["", "--height 9000", "--bounds 46 7 50 12", "--bounds 46 7 2000 50 12 20000"])
def test_aircraft_come_back_in_degrees_and_above_the_ground(tdoanet, option):
    sources = [[47.6, 9.0, 9000], [49.2, 11.0, 9000]]
    plant_on_globe(sources)
    rows = tdoanet(SOLVE, "--speed light --std 1e-9", option).rows
    assert [row["status"] for row in rows] == ["ok", "ok"]
    np.testing.assert_allclose(values(rows, "latitude", "longitude"), np.array(sources)[:, :2], atol=1e-7, rtol=0)
    np.testing.assert_allclose(values(rows, "height"), 9000, atol=0.05)


def test_a_network_across_a_continent_is_level_at_each_event(tdoanet):
    plant_on_globe([[47.6, 9.0, 9000]])
    sensors, arrivals = (
        pl.read_csv(name, schema_overrides={"sensor": pl.String}) for name in ("sensors.csv", "arrivals.csv")
    )
    renamed = pl.col("sensor") + " east"
    pl.concat([sensors, sensors.with_columns(renamed, lon=pl.col("lon") + 60)]).write_csv("sensors.csv")
    pl.concat([arrivals, arrivals.with_columns(renamed, event=pl.col("event") + 1)]).write_csv("arrivals.csv")
    rows = tdoanet(SOLVE, "--speed light --std 1e-8 --bounds 40 0 55 75 --plot map.png").rows
    west, east = values(rows, "longitude", "latitude", "height", "std_x", "std_y", "std_z", "bearing")
    np.testing.assert_allclose(west[:3], [9, 47.6, 9000], rtol=1e-6)
    np.testing.assert_allclose(east - [60, 0, 0, 0, 0, 0, 0], west, rtol=1e-4)


def test_geojson_has_points_and_ellipses_that_cover_the_truth(tdoanet):
    sources = np.random.default_rng(2).uniform([46.5, 7.5, 6000], [49, 11, 11_000], (200, 3))
    plant_on_globe(sources, noise=3e-8)
    with Path("arrivals.csv").open("a") as file:
        file.write("lost,D,0\n")
    assert tdoanet(SOLVE, "--speed light --std 3e-8 -o out.geojson").output == ""
    features = json.loads(Path("out.geojson").read_text(), parse_constant=pytest.fail)["features"]
    points = [feature for feature in features if feature["properties"]["feature"] == "position"]
    assert (len(points), points[-1]["geometry"]) == (201, None)
    np.testing.assert_allclose(points[0]["geometry"]["coordinates"][:2], sources[0, 1::-1], atol=0.01)
    covered = []
    for feature in (feature for feature in features if feature["properties"]["feature"] == "ellipse"):
        (ring,) = feature["geometry"]["coordinates"]
        assert ring[0] == ring[-1]
        assert GEOD.polygon_area_perimeter(*np.transpose(ring))[0] > 0  # anticlockwise
        covered.append(Outline(ring).contains_point(sources[int(feature["properties"]["event"]), 1::-1]))
    assert len(covered) == 200
    assert 0.9 < np.mean(covered) < 0.995


def test_the_table_may_come_on_standard_input(tdoanet, monkeypatch):
    plant([[30, 40, 20]])
    monkeypatch.setattr(sys, "stdin", io.TextIOWrapper(io.BytesIO(Path("arrivals.csv").read_bytes())))
    assert values(tdoanet("solve - --sensors sensors.csv --speed 343").rows, "x") == pytest.approx(30)


def test_clocks_a_second_apart_are_never_ok_and_the_check_is_named(tdoanet):
    arrivals = plant(np.random.default_rng(3).uniform(0, 90, (20, 3)), noise=1e-4)
    arrivals.with_columns(time=pl.col("time") + np.tile([0, 1, 2, -1, 3, -2, 4], 20)).write_csv("arrivals.csv")
    run = tdoanet(SOLVE, "--speed 343")
    assert "ok" not in {row["status"] for row in run.rows}
    assert "`tdoanet check`" in run.messages


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ("", "The speed of the signal is needed"),
        ("--speed 343 -o ./arrivals.csv", "is one of the inputs"),
        ("--speed 343 -o out.geojson", "--crs EPSG:32612"),
        ("--speed 343 --bounds 0 100 0 100", "--bounds has x from 0 to 0"),
        ("--speed 343 --bounds 0 100", "--bounds got 2 numbers"),
        ("--speed 343 --height 2 --dims 2", "--height needs three dimensions"),
        ("--speed 343 --crs Mars", "Unknown coordinate system 'Mars'"),
    ],
)
def test_a_refusal_leaves_the_folder_as_it_was(tdoanet, options, message):
    plant([[30, 40, 20]])
    before = {path: path.read_bytes() for path in Path().iterdir()}
    assert message in tdoanet(SOLVE, options).error
    assert {path: path.read_bytes() for path in Path().iterdir()} == before


def test_the_plan_of_a_square_array_has_the_textbook_bound_at_its_centre(tdoanet):
    Path("square.csv").write_text("x,y\n-50,-50\n50,-50\n50,50\n-50,50\n")
    rows = tdoanet("plan --sensors square.csv --std 0.001 --speed 343").rows
    x, y, error = values(rows, "x", "y", "error").T
    assert error[(x == 0) & (y == 0)] == pytest.approx(2 * 0.343 / 4**0.5)
    assert tdoanet("plan --sensors square.csv --std 0.001 --speed 343 -o plan.png").output == ""
    assert Path("plan.png").read_bytes().startswith(b"\x89PNG")


def test_the_plan_of_an_array_that_cannot_fix_a_position_has_no_bound(tdoanet):
    Path("two.csv").write_text("lat,lon,alt\n47,8,400\n47.001,8,400\n")
    assert tdoanet("plan --sensors two.csv --std 0.001 --speed 343 -o plan.csv --plot plan.png").status == 0
    assert pl.read_csv("plan.csv")["error"].count() == 0
