import json

import numpy as np
import polars as pl
import pytest

from tdoanet.io.frames import WGS84, EarthFrame
from tdoanet.io.writers import open_results

EMPTY = (
    "height alternative_latitude alternative_longitude alternative_height ellipse_major ellipse_minor ellipse_azimuth"
)


def test_sensors_and_a_line_for_each_track_follow_the_rows(tmp_path):
    places = np.array([[-17.0, 179.99], [-17.01, -179.99]])
    frame = EarthFrame.around(places, WGS84)
    rows = pl.DataFrame(
        {
            "track": ["a", "b", "a", "a", "a"],
            "latitude": [-17.0, -17.1, None, -17.2, -17.3],
            "longitude": [179.9, 179.0, None, 179.95, -179.9],
            "clock_time": [f"2024-05-01T05:30:0{second}" for second in range(5)],
        }
    ).with_columns(pl.lit(None, pl.Float64).alias(name) for name in EMPTY.split())
    with open_results(tmp_path / "out.geojson", frame, sensors=(["007", '"B"'], frame.to_local(places))) as write:
        write(rows[:3])
        write(rows[3:])
    *points, line, first, second = json.loads((tmp_path / "out.geojson").read_text(), parse_constant=pytest.fail)[
        "features"
    ]
    assert [point["properties"]["clock_time"] for point in points] == rows["clock_time"].to_list()
    crossing = pytest.approx(-17.2 - 0.1 / 3)
    parts = [[[179.9, -17], [179.95, -17.2], [180, crossing]], [[-180, crossing], [-179.9, -17.3]]]
    assert line["geometry"] == {"type": "MultiLineString", "coordinates": parts}
    assert line["properties"] == {
        "feature": "track",
        "track": "a",
        "positions": 3,
        "first_clock_time": "2024-05-01T05:30:00",
        "last_clock_time": "2024-05-01T05:30:04",
    }
    assert [(one["properties"]["feature"], one["properties"]["sensor"]) for one in (first, second)] == [
        ("sensor", "007"),
        ("sensor", '"B"'),
    ]
    np.testing.assert_allclose([one["geometry"]["coordinates"] for one in (first, second)], places[:, ::-1], atol=1e-8)


@pytest.mark.parametrize("longitude", [179.995, -179.995, 180.0, 170.0])
def test_an_ellipse_is_cut_at_the_180th_meridian_and_keeps_its_area(tmp_path, longitude):
    shapely = pytest.importorskip("shapely")
    rows = pl.DataFrame({"latitude": [0.0], "longitude": [longitude]}).with_columns(
        pl.lit({"major": 2000.0, "minor": 1000.0, "azimuth": 30.0}.get(name.split("_")[-1]), pl.Float64).alias(name)
        for name in EMPTY.split()
    )
    with open_results(tmp_path / "out.geojson", EarthFrame.around(rows.to_numpy()[:, :2], WGS84)) as write:
        write(rows)
    outline = shapely.geometry.shape(json.loads((tmp_path / "out.geojson").read_text())["features"][1]["geometry"])
    assert outline.is_valid
    assert [part.exterior.is_ccw for part in shapely.get_parts(outline)] == [True] * (1 + (longitude != 170))
    assert max(map(abs, outline.bounds)) <= 180
    assert outline.area * 111_319 * 110_574 == pytest.approx(np.pi * 2000 * 1000, rel=0.005)
