import io
import json

import polars as pl
import pytest

from tdoanet.atomic import guarding
from tdoanet.io import read_sensors, read_table
from tdoanet.io.writers import open_results

TEXTS = ["=1+1", "+SUM(A1)", "-2+3", "@home", "-12.5", "$5 and $6", "007", 'a,"b"\nc']


def test_text_that_a_spreadsheet_would_run_is_marked_as_text_and_reads_back_as_it_was(tmp_path):
    with open_results(tmp_path / "out.csv") as write:
        write(pl.DataFrame({"name": TEXTS, "=heading": -1.5}))
    written = pl.read_csv(tmp_path / "out.csv", infer_schema=False)
    assert written.columns == ["name", "'=heading"]
    assert written["name"].to_list() == ["'" + text for text in TEXTS[:4]] + TEXTS[4:]
    assert read_table(tmp_path / "out.csv", {"name": ["name"]}).text("name").to_list() == TEXTS


def test_a_file_is_replaced_only_by_a_complete_one(tmp_path, save):
    path = save("older")
    with pytest.raises(ZeroDivisionError), open_results(path) as write:  # noqa: PT012
        write(pl.DataFrame({"a": [1]}))
        raise ZeroDivisionError
    assert [file.read_text() for file in tmp_path.iterdir()] == ["older"]
    with open_results(path) as write:
        write(pl.DataFrame({"a": [1]}))
        write(pl.DataFrame({"a": [2]}))
    assert [file.read_text() for file in tmp_path.iterdir()] == ["a\n1\n2\n"]


def test_rows_reach_the_file_as_they_are_written(tmp_path):
    with open_results(tmp_path / "out.tsv", keep_partial=True) as write:
        write(pl.DataFrame({"a": [1], "b": [2]}))
        assert (tmp_path / "out.tsv").read_text() == "a\tb\n1\t2\n"


def test_an_input_is_not_an_output_under_another_name(tmp_path, save):
    (tmp_path / "link.csv").symlink_to(path := save("data"))
    with pytest.raises(ValueError, match="one of the inputs"), guarding(tmp_path / "link.csv"):
        read_table(path, {})


def test_an_input_is_not_an_output_through_a_missing_folder_or_a_standard_stream(tmp_path, save, monkeypatch):
    path = save("data")
    with pytest.raises(ValueError, match="one of the inputs"), guarding(tmp_path / "new" / ".." / path.name):
        read_table(path, {})
    with path.open() as file:
        monkeypatch.setattr("sys.stdin", file)
        with pytest.raises(ValueError, match="one of the inputs"), guarding(path):
            read_table("-", {})
        monkeypatch.setattr("sys.stdout", file)
        with pytest.raises(ValueError, match="Standard output goes to one of the inputs"), guarding():
            read_table(path, {})


def test_a_second_run_is_refused_an_output_that_is_being_written(tmp_path):
    path = tmp_path / "out.csv"
    with open_results(path, keep_partial=True) as write:
        write(pl.DataFrame({"a": [1]}))
        with pytest.raises(ValueError, match="Another run is writing"), open_results(path):
            pass
        write(pl.DataFrame({"a": [2]}))
    assert [file.read_text() for file in tmp_path.iterdir()] == ["a\n1\n2\n"]


def test_geojson_reaches_its_name_only_as_a_whole_document(tmp_path, save):
    frame = read_sensors(save("lat,lon\n47,8\n")).frame
    with open_results(path := tmp_path / "out.geojson", frame, keep_partial=True):
        assert not path.exists()
    assert json.loads(path.read_text())["type"] == "FeatureCollection"


def test_output_redirected_on_windows_takes_any_name(monkeypatch):
    monkeypatch.setattr("sys.stdout", io.TextIOWrapper(written := io.BytesIO(), "cp1252"))
    with open_results(None) as write:
        write(pl.DataFrame({"event": ["ウグイス"]}))
    assert written.getvalue().decode().split() == ["event", "ウグイス"]
