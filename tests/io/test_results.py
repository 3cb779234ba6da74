import polars as pl
import pytest

from tdoanet.io import read_sensors
from tdoanet.io.results import in_own_units


@pytest.mark.parametrize(
    ("headings", "expected"),
    [
        ("x,y,z", {"x": 30.48, "z": 3.048, "std_x": 0.3048, "std_z": 0.3048, "ellipse_major": 0.6096}),
        ("x_ft,y_ft", {"x (ft)": 100, "z (ft)": 10, "std_x (ft)": 1, "std_z (ft)": 1, "ellipse_major (ft)": 2}),
        (
            "x,y,depth (cm)",
            {"x": 30.48, "z (cm)": 304.8, "std_x": 0.3048, "std_z (cm)": 30.48, "ellipse_major": 0.6096},
        ),
    ],
)
def test_lengths_leave_in_the_sensor_table_s_units(save, headings, expected):
    frame = read_sensors(save(f"{headings}\n{','.join('1' * len(headings.split(',')))}\n")).frame
    rows = pl.DataFrame({"x": 30.48, "z": 3.048, "std_x": 0.3048, "std_z": 0.3048, "ellipse_major": 0.6096})
    assert in_own_units(rows, frame).row(0, named=True) == expected


def test_degrees_stay_degrees_beside_heights_in_feet(save):
    frame = read_sensors(save("lat,lon,alt (ft)\n47,8,1000\n")).frame
    rows = pl.DataFrame({"latitude": 47.0, "height": 304.8, "std_x": 5.0})
    assert in_own_units(rows, frame).row(0, named=True) == {"latitude": 47, "height (ft)": 1000, "std_x": 5}
