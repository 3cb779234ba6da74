import zipfile
from contextlib import nullcontext

import numpy as np
import pyproj
import pytest

from tdoanet.io import read_sensors

GEOD = pyproj.Geod(ellps="WGS84")


@pytest.mark.parametrize(
    "text",
    [
        "sensor,x,y,z\n007,1,2,3\nNA,4,5,6\n",
        "Z,notes,Y,X,Name\n3,by the oak,2,1,007\n6,,5,4,NA\n",
        "Station,Zone,Easting,Northing,Elevation\n007,12,1,2,3\nNA,12,4,5,6\n",
        "hydrophone,x,y,depth\n007,1,2,-3\nNA,4,5,-6\n",
        "Unit,x_m,y_m,z_m\n007,1,2,3\nNA,4,5,6\n",
        "sensor,x,y,z\n007,1,2,3\n007,1,2,3\nNA,4,5,6\n",
    ],
)
def test_positions_in_metres_are_kept_and_names_stay_text(save, text):
    sensors = read_sensors(save(text))
    assert sensors.names == ["007", "NA"]
    assert sensors.positions.tolist() == [[1, 2, 3], [4, 5, 6]]


def test_sensors_without_names_are_numbered_and_without_heights_are_flat(save):
    sensors = read_sensors(save("x,y\n1,2\n3,4\n"))
    assert (sensors.names, sensors.positions.shape) == (["1", "2"], (2, 2))


@pytest.mark.parametrize(("latitude", "longitude"), [(47.0, 8.0), (-33.0, 179.999), (89.9, -70.0)])
@pytest.mark.parametrize("dims", [2, 3])
def test_degrees_become_metres_east_and_north_and_come_back(save, latitude, longitude, dims):
    east, north, _ = GEOD.fwd([longitude] * 4, [latitude] * 4, [0, 90, 180, 270], [500] * 4)
    own = np.stack([north, east, np.zeros(4)], -1)[:, :dims]
    rows = "".join(",".join(map(str, row)) + "\n" for row in own)
    sensors = read_sensors(save(",".join(["Lat", "LON", "alt"][:dims]) + "\n" + rows))
    np.testing.assert_allclose(sensors.positions[:, :2], [[0, 500], [500, 0], [0, -500], [-500, 0]], atol=1e-3)
    np.testing.assert_allclose(sensors.frame.from_local(sensors.positions), own, atol=1e-7)


@pytest.mark.parametrize(("zone", "crs"), [("12U", None), ("12", "EPSG:32612")])
def test_a_known_projection_gives_true_distances_and_returns_eastings(save, zone, crs):
    own = [[500_000, 5_934_638, 0], [501_000, 5_934_638, 0]]
    rows = "".join(f"{zone},{x},{y},{z}\n" for x, y, z in own)
    sensors = read_sensors(save("zone,easting,northing,elevation\n" + rows), crs=crs)
    assert np.linalg.norm(np.diff(sensors.positions, axis=0)) == pytest.approx(1000 / 0.9996, abs=1e-3)
    np.testing.assert_allclose(sensors.frame.from_local(sensors.positions), own, atol=1e-5)


def test_a_height_follows_the_curve_of_the_earth(save):
    frame = read_sensors(save("lat,lon,alt\n47,8,0\n47.1,8,0\n")).frame
    point = np.array([[200e3, 0.0]])
    lifted = np.append(point, frame.level(point, 9000.0)[:, None], 1)
    assert lifted[0, 2] == pytest.approx(9000 - 200e3**2 / 2 / 6.39e6, abs=10)
    assert frame.from_local(lifted)[0, 2] == pytest.approx(9000, abs=1e-3)


def test_covariance_is_turned_to_the_up_of_its_own_place(save):
    frame = read_sensors(save("lat,lon,alt\n47,8,0\n47.1,8,0\n")).frame
    low, high = frame.to_local(np.array([[50.0, 12, 0], [50, 12, 100]]))
    turned = frame.upright(low[None], np.outer(high - low, high - low)[None])
    np.testing.assert_allclose(turned[0], np.diag([0, 0, 1e4]), atol=1e-4)


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("sensor,x,y\nA,1,2\nB,3,4\nA,1,2.5\n", "table.csv, line 4: sensor 'A' has another position on line 2"),
        ("sensor,x,y\nA,1,two\n", "line 2: y 'two' is not a number"),
        ("lat,lon\n-114,53\n", "line 2: lat '-114' is not a latitude"),
        ("zone,easting,northing\n12,1,2\n13,3,4\n", "line 3: zone '13' is another UTM zone"),
        ("epsg,x,y\n2263,1,2\n", "not a map in metres"),
        ("1,2,3\n4,5,6\n", "no positions. Head their columns x,y,z"),
        ("sensor,x,y\n", "no rows"),
    ],
)
def test_mistakes_are_named(save, text, message):
    with pytest.raises(ValueError, match=message):
        read_sensors(save(text))


def test_x_and_y_that_look_like_degrees_get_a_warning(save, caplog):
    read_sensors(save("x,y\n-114.201,53.501\n-114.202,53.501\n-114.201,53.502\n"))
    assert "head them lon and lat" in caplog.text


@pytest.mark.parametrize("column", ["temperature\n20", "Temp (°F)\n68", "temperature_K\n293.15", "speed (m/s)\n343.21"])
def test_speed_comes_from_a_column_of_speed_or_temperature(save, column):
    heading, cell = column.split("\n")
    assert read_sensors(save(f"x,y,{heading}\n0,0,{cell}\n1,1,\n")).speed == pytest.approx(343.21, abs=0.01)


GPX = """<?xml version="1.0" encoding="UTF-8" standalone="no" ?><gpx xmlns="http://www.topografix.com/GPX/1/1">
<metadata><name>Plot 7</name></metadata>
<wpt lat="47.0" lon="8.0"><ele>412.5</ele><time>2024-05-01T05:30:00Z</time><name>007</name><sym>Flag</sym></wpt>
<wpt lat="47.001" lon="8.002"><ele>415</ele><name>Süd</name></wpt>
<trk><name>walk</name><trkseg><trkpt lat="46" lon="7"/></trkseg></trk></gpx>"""
KML = """<kml xmlns="http://www.opengis.net/kml/2.2"><Document><name>Plot 7</name><Folder>
<Placemark><name>007</name><Point><coordinates>8.0,47.0,412.5</coordinates></Point></Placemark>
<Placemark><name>fence</name><LineString><coordinates>7,46,0 7,47,0</coordinates></LineString></Placemark>
<Placemark><name><![CDATA[Süd]]></name><Point><coordinates>
  8.002, 47.001, 415
</coordinates></Point></Placemark></Folder></Document></kml>"""


@pytest.mark.parametrize(
    ("name", "text", "dims"),
    [
        ("Waypoints.GPX", GPX, 3),
        ("one height missing.gpx", GPX.replace("<ele>415</ele>", ""), 2),
        ("places.kml", KML, 3),
        ("on the ground.kml", KML.replace("412.5", "0").replace("415", "0.0"), 2),
        ("places.kmz", KML, 3),
    ],
)
def test_waypoints_are_sensors(save, name, text, dims):
    path = save(text, name)
    if name.endswith("kmz"):
        with zipfile.ZipFile(path, "w") as archive:
            archive.writestr("doc.kml", text)
    sensors = read_sensors(path)
    assert sensors.names == ["007", "Süd"]
    own = np.array([[47, 8, 412.5], [47.001, 8.002, 415]])[:, :dims]
    np.testing.assert_allclose(sensors.frame.from_local(sensors.positions), own, atol=1e-7)


@pytest.mark.parametrize(
    ("text", "message"),
    [(GPX[:200], "Cannot read the waypoints"), ("<gpx/>", "no waypoints"), (GPX.replace("47.001", "N"), "point 2")],
)
def test_mistakes_among_waypoints_are_named(save, text, message):
    with pytest.raises(ValueError, match=message):
        read_sensors(save(text, "points.gpx"))


@pytest.mark.parametrize(
    ("crs", "x", "y", "is_refused"),
    [
        ("EPSG:2180", 486_800, 637_200, True),  # X points north
        ("EPSG:3006", 6_580_000, 674_000, True),  # northing comes first, and only so is the point in Sweden
        ("EPSG:3006", 674_000, 6_580_000, False),
        ("EPSG:3035", 4_321_000, 3_210_000, False),  # northing comes first, but is called Y
        ("EPSG:3031", 0, 1_000_000, False),  # at the pole, both axes point north
    ],
)
def test_plain_x_and_y_are_refused_where_x_may_point_north(save, crs, x, y, is_refused):
    rows = f"\n{x},{y}\n{x + 100},{y}\n"
    with pytest.raises(ValueError, match="easting and northing") if is_refused else nullcontext():
        assert read_sensors(save("x,y" + rows), crs=crs).frame.crs == crs
    read_sensors(save("easting,northing" + rows), crs=crs)


def test_a_projection_with_a_height_datum_is_a_map(save):
    rows = "easting,northing,elevation\n500000,5934638,10\n501000,5934638,12\n"
    plain, compound = (read_sensors(save(rows), crs=crs) for crs in ("EPSG:32612", "EPSG:32612+5773"))
    np.testing.assert_allclose(compound.positions, plain.positions, atol=1e-3)
