import numpy as np
import pytest

from tdoanet.io import delimited, read_table
from tdoanet.io.times import TICKS
from tdoanet.io.units import METRES

ROLES = {"name": ["name"], "x": ["x"], "y": ["y"], "time": ["time"]}
CLEAN = "name,x,y\n007,1234.5,-2\nSüd,0.25,1.125\n"


@pytest.mark.parametrize(
    "text",
    [
        CLEAN,
        "\ufeff" + CLEAN,
        CLEAN.replace("\n", "\r\n"),
        CLEAN.replace("\n", "\r"),
        CLEAN.rstrip(),
        CLEAN.replace(",", "\t"),
        CLEAN.replace(",", " , "),
        CLEAN.replace(",", "   "),
        "# " + CLEAN.replace(",", " "),
        CLEAN.replace(",", ";").replace(".", ","),
        CLEAN.replace(",", "\t").replace(".", ","),
        CLEAN.replace("\n", ",\n"),
        CLEAN.replace("ü", "u\u0308"),
        CLEAN.replace("-", "−"),
        "sep=,\n" + CLEAN,
        "Survey of x and y, May\n\nSite:,north,\n" + CLEAN + ",,\n\n",
        "```csv\n" + CLEAN + "# checked, twice\n```\n",
        CLEAN + "Total,1234.75,-0.875\n",
        "Y, NAME ,note,X\n-2,007,,1234.5\n\n  \n1.125,Süd,a,2.5e-1\n",
        '"name", "x", "y"\n"007", "1,234.5" , "-2"\n"Süd", "0.25", "1.125"\n',
        'name,x,y\n007,"1234,5",-2\nSüd,"0,25","1,125"\n',
        "name;x;y\n007;1.234,5;-2\nSüd;0,25;1,125\n",
        "name;x;y\n007;1\u00a0234,5;-2\nSüd;0,25;1,125\n",
        "name,x (km),y_mm\n007,1.2345,-2000\nSüd,0.00025,1125\n",
        "name,x,y\n-,cm,[m]\n007,123450,-2\nSüd,25,1.125\n",
    ],
)
def test_a_table_saved_another_way_reads_as_the_clean_one(save, text):
    table = read_table(save(text), ROLES)
    assert table.text("name").to_list() == ["007", "Süd"]
    np.testing.assert_allclose([table.numbers(axis, METRES) for axis in "xy"], [[1234.5, 0.25], [-2, 1.125]])


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16", "cp1252"])
def test_text_keeps_its_letters_in_the_encodings_that_spreadsheets_write(save, encoding):
    assert read_table(save("name,x\nForêt µ°,1\n", encoding=encoding), ROLES).text("name")[0] == "Forêt µ°"


def test_short_utf8_tables_are_never_taken_for_another_encoding(save):
    rng = np.random.default_rng(0)
    for _ in range(50):
        name = "".join(rng.choice(list("Aéüµ°–Л而ゲ씔✅№"), 3))
        assert read_table(save(f"name,x\n{name},1\n"), ROLES).text("name")[0] == name


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ('Title\n\nname,x\n"two\nlines",1\n\nB,1.2.3\n', r"table.csv, line 7: x '1.2.3' is not a number"),
        ("name,x\nA,inf\n", "line 2: x 'inf' is not a number"),
        ("name,x\nA,1\nB,\n", "line 3: x is empty"),
        ("name,x\nA,1,5\n", "line 2: '5' stands beyond"),
        ("name\tx\nA\t1,234\n", "line 2: x '1,234' could have a decimal comma or a thousands comma"),
        ("name;x\nA;1,5\nB;2,5\nC;3.5\n", "line 4: x '3.5' is not a number"),
        ('name,x\nA,1\n"mic,2\n', "line 3: a quotation mark"),
        ("name,x (furlongs)\nA,1\n", r"unit of 'x \(furlongs\)' must be one of: m, cm"),
        ("x,X\n1,2\n", "two columns headed 'x'"),
        ("a,b\n1,2\n", "no x column.*'a, b'"),
        (" \n", "is empty"),
        ("PK\x03\x04", "Save the sheet as CSV"),
    ],
)
def test_a_mistake_is_named_by_file_line_and_value(save, text, message):
    with pytest.raises(ValueError, match=message):
        read_table(save(text), ROLES).numbers("x", METRES)


def test_a_comma_in_a_remark_does_not_make_points_group_thousands(save):
    assert read_table(save('x,birds\n1.234,"1,2"\n'), ROLES).numbers("x").tolist() == [1.234]


def test_optional_cells_may_be_empty_or_marked_missing(save):
    values = read_table(save("name,x\nA,NA\nB,\nC,#N/A\nD,2\n"), ROLES).numbers("x", required=False)
    np.testing.assert_equal(values, [np.nan, np.nan, np.nan, 2])


@pytest.mark.parametrize(
    ("heading", "cell"),
    [
        ("time", "1545180568.543210123"),
        ("time", "1545180568543210123"),
        ("time_ns", "1545180568543210123"),
        ("Time (ms)", "1545180568543.210123"),
        ("time [µs]", "1545180568543210,123"),
        ("time", "2018-12-19T00:49:28.543210123Z"),
        ("time (UTC)", "2018-12-19 00:49:28.543210123"),
        ("time", "2018-12-19 06:19:28,543210123 +05:30"),
        ("time", "2018/12/18T19:49:28.543210123-0500"),
    ],
)
def test_times_lose_no_digit(save, heading, cell):
    ticks = read_table(save(f"name;{heading}\nA;{cell}\n"), ROLES).times("time")
    assert ticks[0] == 1545180568543210123 * TICKS // 10**9


@pytest.mark.parametrize(
    ("cells", "message"),
    [
        ("01/02/2024 05:30:00", "may have the day or the month first"),
        ("9999-01-01T00:00:00Z", "is not a time like"),
        ("49:28.5", "is not a time like"),
        ("2024-05-01T05:30:00Z\n2024-05-01T05:30:01", "line 3.*time zone"),
        ("1545180568543", "Put the unit in the heading"),
        ("1.54518E+18", "lost its last digits"),
    ],
)
def test_times_that_could_be_misread_are_refused(save, cells, message):
    with pytest.raises(ValueError, match=message):
        read_table(save(f"time\n{cells}\n"), ROLES).times("time")


def test_a_table_past_the_size_limit_is_refused_unread(tmp_path):
    with (tmp_path / "huge.csv").open("wb") as file:
        file.truncate(delimited.MAX_TABLE_BYTES + 1)
    with pytest.raises(ValueError, match=r"huge\.csv is larger than"):
        read_table(tmp_path / "huge.csv", ROLES)
