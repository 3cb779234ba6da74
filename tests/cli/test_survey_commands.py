import shutil
from datetime import datetime, timedelta
from pathlib import Path

import numpy as np
import polars as pl
import pytest
import soundfile

from tdoanet import pipeline
from tdoanet.localize import events, naming
from tdoanet.simulation.survey import write_survey

LOCATE = "locate audio --sensors sensors.csv --method scot"
HEADINGS = "Start (s),End (s),Common name,Confidence\n"
RATE = 8000


@pytest.fixture(scope="module")
def written(tmp_path_factory):
    folder = tmp_path_factory.mktemp("survey")
    truth = write_survey(folder, seed=1, seconds=16, grid=(3, 3), spacing=30, sample_rate=16_000, calls=2.5)
    options = {"sensors": folder / "sensors.csv", "events": folder / "detections", "method": "scot"}
    return folder, truth, pipeline.locate(folder / "audio", **options).filter(status="ok")


@pytest.fixture
def survey(written, tdoanet):
    """The truth and the rows of a survey that lies in the working folder."""
    shutil.copytree(written[0], ".", dirs_exist_ok=True)
    return written[1:]


def chirps(sensors, sounds, seconds=6):
    """Write a file for each sensor. Each sound is a (time, position, lowest frequency), and fades by 40 m or so."""
    random, time = np.random.default_rng(0), np.arange(RATE // 4) / RATE
    Path("audio").mkdir()
    for index, place in enumerate(sensors):
        signal = random.normal(0, 0.002, seconds * RATE)
        for start, position, low in sounds:
            distance = np.linalg.norm(place - position)
            chirp = np.sin(2 * np.pi * (low + 1800 * time) * time) * np.hanning(len(time))
            signal[round((start + distance / 343) * RATE) :][: len(time)] += 0.2 * np.exp(-distance / 12) * chirp
        soundfile.write(f"audio/R{index}.wav", signal, RATE)
    names = [f"R{index}" for index in range(len(sensors))]
    pl.DataFrame({"sensor": names, "x": sensors[:, 0], "y": sensors[:, 1], "speed": 343}).write_csv("sensors.csv")


def grid(columns, rows):
    return 25.0 * np.indices((columns, rows)).reshape(2, -1).T


def places(rows):
    return [[float(row[axis] or "nan") for axis in "xy"] for row in rows]


def test_a_folder_of_detections_gives_each_call_once_with_its_label_recorders_and_times(written):
    folder, truth, rows = written
    assert rows["Common name"].to_list() == truth["label"].to_list()
    assert rows["event"].cast(int).is_sorted()
    np.testing.assert_allclose(rows.select("x", "y"), truth.select("x", "y"), atol=2)
    np.testing.assert_allclose(rows["time"], truth["time"], atol=0.1)
    sensors = pl.read_csv(folder / "sensors.csv")
    tables = pl.concat(pl.read_csv(path) for path in (folder / "detections").iterdir() if path.stat().st_size > 50)
    for row in rows.to_dicts():
        nearest = np.linalg.norm(sensors.select("x", "y").to_numpy() - [row["x"], row["y"]], axis=1).argmin()
        assert sensors["sensor"][int(nearest)] in row["recorders"].split(";")
        since = datetime.fromisoformat(row["clock_time"]) - datetime(2024, 5, 1, 5, 30)
        assert since / timedelta(seconds=1) == pytest.approx(row["time"], abs=1e-5)
    assert rows["Confidence"].cast(float).max() == tables["Confidence"].max()


def test_tables_given_one_by_one_or_joined_by_hand_give_the_same_rows(survey, tdoanet):
    tables = sorted(Path("detections").iterdir())
    lines = [
        f"{line},{table.name.split('.')[0]}.wav\n" for table in tables for line in table.read_text().splitlines()[1:]
    ]
    Path("joined.csv").write_text(HEADINGS.replace("\n", ",File\n") + "".join(lines))
    Path("detections/BirdNET_analysis_params.csv").write_text("File splitting duration,Segment length\n600,3\n")
    Path("detections/CONFIG.TXT").write_text("Device ID : 24F3190361DA5AA4\n")
    shutil.copy("sensors.csv", "detections")
    repeated = " ".join(f"--events {table}" for table in ["detections", *tables[:2]])
    for given in ("--events joined.csv", f"{repeated} --sensors detections/sensors.csv"):
        rows = [row for row in tdoanet(LOCATE, given).rows if row["status"] == "ok"]
        np.testing.assert_allclose(places(rows), survey[1].select("x", "y"), atol=1e-5)


def test_calls_are_found_from_nothing_and_the_joins_of_stretches_lose_and_double_none(survey, tdoanet, monkeypatch):
    monkeypatch.setattr(events, "PIECE", survey[1]["start"][3])
    rows = tdoanet(LOCATE, "--detect").rows
    np.testing.assert_allclose(places(rows), survey[0].select("x", "y"), atol=2)
    assert [row["event"] for row in rows] == [str(index + 1) for index in range(len(rows))]


def test_one_clip_s_calls_are_told_apart_and_a_detection_with_no_sound_keeps_its_row(tdoanet):
    sounds = [(0.3, [12, 14], 2400), (0.4, [40, 33], 500), (1.8, [36, 10], 2400), (2.2, [15, 40], 1400)]
    chirps(sensors := grid(3, 3), sounds)
    Path("tables").mkdir()
    for index, place in enumerate(sensors):
        distances = [np.linalg.norm(place - position) for _, position, _ in sounds]
        nearest = {"wren": min(distances[0], distances[2]), "=dog": distances[1]}  # nothing detects the last sound
        lines = [f"0,3,{label},{1 - distance / 50:.2f}\n" for label, distance in nearest.items() if distance < 32]
        Path(f"tables/R{index}.BirdNET.results.csv").write_text(
            HEADINGS + "".join(lines) + "3,6,owl,0.2\n" * (index < 2)
        )
    rows = tdoanet(LOCATE, "--events tables").rows
    assert [(row["Common name"], row["status"]) for row in rows] == [
        ("wren", "ok"),
        ("'=dog", "ok"),
        ("wren", "ok"),
        ("", "ok"),
        ("owl", "underdetermined"),
    ]
    np.testing.assert_allclose(places(rows[:4]), [position for _, position, _ in sounds], atol=0.3)
    assert float(rows[3]["label_confidence"]) < 0.9
    assert "wren" in rows[3]["other_labels"]
    assert [row["other_labels"] for row in rows[:3]] == [""] * 3
    assert rows[4]["recorders"] == "R0;R1"


def test_birds_that_share_every_clip_keep_their_names_where_the_detector_misses_one(tdoanet, monkeypatch):
    random, birds = np.random.default_rng(0), {"wren": ([14, 16], 2400), "dove": ([33, 30], 700)}
    sounds = [(3 * clip + random.uniform(0.2, 2.4), *bird) for clip in range(6) for bird in birds.values()]
    chirps(sensors := grid(3, 3), sounds, seconds=18)
    Path("tables").mkdir()
    for index, place in enumerate(sensors):
        lines = [
            f"{3 * clip},{3 * clip + 3},{name},{score:.2f}\n"
            for clip in range(6)
            for name, (position, _) in birds.items()
            if (score := 1 - np.linalg.norm(place - position) / 50 + random.normal(0, 0.1)) > 0.3
            and (clip, name) != (2, "wren")
            and random.random() > 0.15
        ]
        Path(f"tables/R{index}.BirdNET.results.csv").write_text(HEADINGS + "".join(lines))
    monkeypatch.setattr(events, "PIECE", 7.0)
    rows = tdoanet(LOCATE, "--events tables").rows
    truth = ["wren" if x < 25 else "dove" for x, _ in places(rows)]
    named = [(row["Common name"], name) for row, name in zip(rows, truth, strict=True) if row["Common name"]]
    assert len(named) == 11
    assert all(label == name for label, name in named)
    assert all((float(row["label_confidence"]) >= 0.9) == bool(row["Common name"]) for row in rows)
    monkeypatch.setattr(naming, "AT_ONCE", 4)
    in_blocks = [row["Common name"] for row in tdoanet(LOCATE, "--events tables").rows]
    assert [label for label in in_blocks if label] == [label for label, _ in named]


@pytest.mark.parametrize("option", ["--detect", "--window 2", "--events marks.csv"])
def test_a_network_of_hundreds_uses_the_recorders_near_each_sound(tdoanet, option):
    chirps(grid(20, 15), [(0.5, [310, 140], 1500)], 2)
    Path("marks.csv").write_text("start,end\n0.5,0.8\n")
    np.testing.assert_allclose(places(tdoanet(LOCATE, option).rows), [[310, 140]], atol=0.3)


def test_tables_with_no_rows_give_the_headings_and_say_so(tdoanet):
    chirps(grid(2, 2), [], 1)
    Path("tables").mkdir()
    assert "tables holds no tables" in tdoanet(LOCATE, "--events tables").error
    for index in range(4):
        Path(f"tables/R{index}.BirdNET.results.csv").write_text(HEADINGS)
    run = tdoanet(LOCATE, "--events tables")
    assert (run.rows, "Common name" in run.output, "no events in tables" in run.messages) == ([], True, True)
    assert "is one of the inputs" in tdoanet(LOCATE, "--events tables -o tables/R1.BirdNET.results.csv").error


def test_a_table_of_no_known_recorder_among_detections_is_refused(tdoanet):
    chirps(grid(2, 2), [], 1)
    for name in ("R0.csv", "notes.csv"):
        Path(name).write_text(HEADINGS + "0,1,wren,0.5\n")
    assert "notes.csv does not say which recording" in tdoanet(LOCATE, "--events R0.csv --events notes.csv").error
