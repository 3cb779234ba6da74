import datetime
import json

import numpy as np
import pytest

from tdoanet.io import read_sensors, read_table

PLACES = [(-33.5, -70.25), (-33.5125, -70.251)]


def degrees(sensors):
    return sensors.frame.from_local(sensors.positions)


@pytest.mark.parametrize(
    "cells",
    [
        ("33°30'00\"S", "70°15'00\"W", "33°30'45\"S", "70°15'03.6\"W"),
        ("S 33° 30.000′", "W 070° 15.000′", "S 33° 30,750′", "W 070° 15.060′"),
        ("-33 30 0", "-70:15:00", "-33 30 45", "-70:15:03.6"),
        ("33.5 s", "70.25°W", "-33.5125", "70.251W"),
    ],
)
def test_degrees_may_have_minutes_seconds_and_a_hemisphere(save, cells):
    sensors = read_sensors(save("sensor\tlat\tlon\nA\t{}\t{}\nB\t{}\t{}\n".format(*cells)))
    np.testing.assert_allclose(degrees(sensors), PLACES, atol=1e-9, rtol=0)


@pytest.mark.parametrize("cell", ["70°15'W", "33°75'S", "-33°30'S", "north"])
def test_an_angle_that_is_no_latitude_is_refused(save, cell):
    with pytest.raises(ValueError, match=r"line 3: lat .* is not an angle"):
        read_sensors(save(f"sensor,lat,lon\nA,33°S,70\nB,{cell},70\n"))


def test_geojson_gives_its_points_and_not_the_coordinates_among_their_properties(save):
    pytest.importorskip("pyogrio")
    shapes = [{"type": "Point", "coordinates": place[::-1]} for place in PLACES]
    shapes += [{"type": "LineString", "coordinates": PLACES}, None]
    features = [
        {"type": "Feature", "geometry": shape, "properties": {"name": name, "x": 1, "y": 2, "channel": number}}
        for number, (name, shape) in enumerate(zip(["007", "B", "path", "none"], shapes, strict=True), 1)
    ]
    sensors = read_sensors(save(json.dumps({"type": "FeatureCollection", "features": features}), "site.geojson"))
    assert (sensors.names, sensors.table.numbers("channel").tolist()) == (["007", "B"], [1, 2])
    np.testing.assert_allclose(degrees(sensors), PLACES, atol=1e-9, rtol=0)


@pytest.mark.parametrize("suffix", ["gpkg", "shp"])
@pytest.mark.parametrize("crs", ["EPSG:32612", "EPSG:2180"])
def test_a_gis_layer_brings_its_own_projection(tmp_path, suffix, crs):
    pyogrio, shapely = pytest.importorskip("pyogrio"), pytest.importorskip("shapely")
    points, path = [(500_000, 450_000, 12), (500_030, 450_040, 15)], tmp_path / f"site.{suffix}"
    names = [np.array(["A", "B"], object)]
    pyogrio.raw.write(
        path, shapely.to_wkb(shapely.points(points)), names, ["Station"], geometry_type="Point Z", crs=crs
    )
    sensors = read_sensors(path)
    assert (sensors.names, sensors.frame.crs) == (["A", "B"], crs)
    np.testing.assert_allclose(degrees(sensors), points, atol=1e-4, rtol=0)


def test_an_array_s_xml_gives_its_microphones(save):
    text = (
        '<MicArray name="m">\n<pos Name="Point 1" x="0.4" y="\t-0.1" z="0"/><pos Name="Point 2" x="0" y="1e-1" z="0"/>'
    )
    sensors = read_sensors(save(text + "</MicArray>", "array.xml"))
    assert (sensors.names, sensors.positions.tolist()) == (["Point 1", "Point 2"], [[0.4, -0.1, 0], [0, 0.1, 0]])


def test_a_workbook_gives_the_sheet_that_has_the_columns(tmp_path):
    with pytest.importorskip("xlsxwriter").Workbook(path := tmp_path / "site.xlsx") as book:
        book.add_worksheet("Notes").write(0, 0, "Set out in May")
        sheet = book.add_worksheet("Survey")
        sheet.write(0, 0, "Spring survey")
        sheet.write_row(2, 1, ["Station", "Lat", "Lon", "Start"])
        for row, (name, place) in enumerate(zip([101, "007"], PLACES, strict=True), 3):
            sheet.write_row(row, 1, [name, *place])
            when = datetime.datetime(2024, 5, 3, 10, 0, row, 250_000)
            sheet.write_datetime(row, 4, when, book.add_format({"num_format": "d/m/yy h:mm"}))
    sensors = read_sensors(path)
    assert sensors.names == ["101", "007"]
    np.testing.assert_allclose(degrees(sensors), PLACES, atol=1e-9, rtol=0)
    assert (sensors.table.times("start") // 10**12).to_list() == [1_714_730_403_250, 1_714_730_404_250]


@pytest.mark.parametrize(
    ("cells", "hours"),
    [
        (["21/05/2024 10:00:00", "01/06/2024 00:00:00"], [10, 264]),
        (["5/21/2024 10:00", "6/1/2024 12:00 AM"], [10, 264]),
        (["01.06.24 13:00:00,0"], [277]),
        (["01-Jun-2024 00:00:00", "2 June 2024 00:00"], [264, 288]),
        (["06-06-2024 1:00:00 PM"], [397]),
    ],
)
def test_local_dates_are_read_where_the_table_settles_their_order(save, cells, hours):
    ticks = read_table(save("\n".join(["time;x", *(f"{cell};1" for cell in cells)])), {"time": ["time"]}).times("time")
    assert (ticks // 10**15).to_list() == [1_716_249_600 + 3600 * hour for hour in hours]


@pytest.mark.parametrize(
    ("heading", "values", "speed"),
    [
        ("sensor,x,y,temperature", "20", 343.2),
        ("hydrophone,x,y,temperature", "20", None),
        ("sensor,x,y,depth,temperature", "5,20", None),
        ("sensor,x,y,depth,temperature,salinity", "5,20,0", 1482.3),  # from the tables for pure water
        ("sensor,x,y,temperature,salinity", "10,35", 1489.8),
    ],
)
def test_under_water_a_temperature_is_the_waters(save, heading, values, speed):
    assert read_sensors(save(f"{heading}\nA,0,0,{values}\nB,9,0,{values}\n")).speed == pytest.approx(speed, abs=0.3)


@pytest.mark.parametrize(
    ("heading", "times", "std"),
    [
        ("time,clock_time", ["30.5,5/21/2024 10:00", "3600,5/21/2024 11:00"], 0),
        ("time,clock_time", ["30.5,45433.41701968", "3600,45433.45833333"], 0),
        ("time", ["45433.41701968", "45433.45833333"], 0),
        ("time", ["21.05.2024 10:00:30,5", "21.05.2024 11:00:00"], 0),
        ("time", ["5/21/2024 10:00", "5/21/2024 11:00"], 1.7e-3),
    ],
)
def test_a_calibrated_clock_survives_a_spreadsheet(save, heading, times, std):
    """It gains 50 ppm from 10:00."""
    first, last = (text.replace(",", ";", heading.count(",")) for text in times)
    rows = f"North;0;0;0.001525;{first}\nNORTH;0;0;0.18;{last}\nnorth;9;0;0;{';' * heading.count(',')}\n"
    sensors = read_sensors(save(f"sensor;x;y;clock_offset;{heading.replace(',', ';')}\n{rows}"))
    assert (sensors.names, sensors.clocks.dated) == (["North", "north"], True)
    assert sensors.clocks.offset(0, 1_716_285_600 + 1800) == pytest.approx(0.09, abs=max(std, 1e-6))
    assert sensors.clocks.std(0, 1_716_285_600 + 1800) == pytest.approx(std, abs=1e-4)
