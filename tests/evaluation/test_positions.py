from pathlib import Path

import numpy as np
import polars as pl
import pytest
import soundfile

from tdoanet.cli.main import main

SENSORS = np.array([[0, 0, 0.3], [4, 0, 2], [4, 5, 0.5], [0, 5, 2.2], [2, 2, 2.5], [1, 4, 0.2]])
PLACES = np.array([[1, 1, 1], [3, 2, 1.5], [2, 4, 0.8], [3, 4, 2]])


@pytest.fixture
def evaluate(tmp_path, monkeypatch):
    """With a.wav and b.wav, each a second from one of `PLACES`, and both.wav from the other two at once."""
    monkeypatch.chdir(tmp_path)
    sounds = np.random.default_rng(0).normal(0, 0.1, (4, 16_000))
    lags = (np.linalg.norm(PLACES[:, None] - SENSORS, axis=-1) / 343 * 16_000).round().astype(int)
    heard = [np.stack([np.roll(sound, lag) for lag in own], 1) for sound, own in zip(sounds, lags, strict=True)]
    for name, signals in (("a", heard[0]), ("b", heard[1]), ("both", heard[2] + heard[3])):
        soundfile.write(f"{name}.wav", signals, 16_000)
    pl.DataFrame(SENSORS, ["x", "y", "z"], orient="row").write_csv("sensors.csv")
    truth = pl.DataFrame(PLACES, ["x", "y", "z"], orient="row")
    truth.with_columns(file=pl.Series(["a.wav", "b.wav", "both.wav", "both.wav"])).write_csv("truth.csv")

    def run(flags, truth="--truth truth.csv --sensors sensors.csv"):
        assert main(f"evaluate positions {truth} {flags}".split()) == 0
        return pl.read_csv("results/positions.csv").to_dicts()

    return run


def test_another_tools_table_is_matched_by_file_and_source(evaluate):
    Path("tool.csv").write_text(
        "File;X;Y;Z;Status\nC:\\takes\\BOTH.wav;3;4;2,2;ok\nboth.wav;2;4;0,9;ok\na.wav;1;1,5;1;ok\nb.wav;;;;failed\n"
    )
    ours, theirs = evaluate("--method phat --predictions tool.csv")
    assert (ours["missed"], ours["all_found"], ours["windows"]) == (0, 1, 3)
    assert ours["median_error"] < 0.03
    figures = [theirs[name] for name in ("missed", "missed_change", "median_error", "all_found", "wrong_ok")]
    assert figures == pytest.approx([0.5, 0.5, 0.35, 1 / 3, 0.25])
    assert theirs["missed_low"] < 0.5 < theirs["missed_high"]
    assert evaluate("--predictions tool.csv --within 0.6")[0]["missed"] == 0.25


def test_true_directions_are_judged_in_degrees(evaluate):
    x, y, _ = (PLACES[:2] - SENSORS.mean(0)).T
    azimuth = np.degrees(np.arctan2(y, x)) + np.array([0, 30])
    pl.DataFrame({"file": ["a.wav", "b.wav"], "azimuth": azimuth}).write_csv("truth.csv")
    (row,) = evaluate("--method phat")
    assert (row["missed"], row["median_error"], row["median_angle"]) == (0.5, None, pytest.approx(15, abs=1))


@pytest.mark.parametrize("kind", ["", "--moving"])
def test_the_truth_that_simulate_writes_is_valid(evaluate, kind):
    assert main(f"simulate scene {kind}".split()) == 0
    if kind:
        pl.read_csv("scene/truth.csv").filter(pl.col("time").is_between(2, 2.3)).write_csv("scene/truth.csv")
    finder = "track scene" if kind else "locate scene --detect"
    assert main(f"{finder} --sensors scene/sensors.csv -o found.csv".split()) == 0
    truth = "--truth scene/truth.csv --sensors scene/sensors.csv"
    rows = evaluate(f"{'' if kind else '--method scot'} --predictions found.csv --within 1.5", truth)
    assert {row["missed"] for row in rows} == {0}


def test_several_seeds_are_one_row_and_simulated_rooms_repeat(evaluate):
    flags = "--windows 6 --method phat --method phat --method general,general_v1"
    first, again = evaluate(flags, ""), evaluate(flags, "")
    assert [row["trainings"] for row in first] == [1, 2]
    assert [row["median_error"] for row in first] == [row["median_error"] for row in again]


def test_real_speech_is_found_in_the_other_simulators_rooms(evaluate, data):
    pytest.importorskip("pyroomacoustics")
    (row,) = evaluate(f"--data {data} --windows 12 --method auto --knows room", "")
    assert row["missed"] < 0.2


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        ("--truth truth.csv", "Give --sensors"),
        ("--predictions truth.csv", "add --truth"),
        ("--truth truth.csv --sensors sensors.csv --sources 2", "for simulated rooms"),
        ("--truth truth.csv --sensors sensors.csv --method fat", "Unknown --method"),
        ("--truth truth.csv --sensors sensors.csv --predictions sensors.csv", "no file column"),
        ("--truth bad.csv --sensors sensors.csv", "bad.csv, line 3: its recording runs from 0 to 1 s"),
    ],
)
def test_mistakes_are_named(evaluate, capsys, flags, message):
    Path("bad.csv").write_text("file,start,x,y,z\nlost.wav,,1,1,1\na.wav,5,1,1,1\n")
    assert main(f"evaluate positions {flags}".split()) == 2
    assert message in capsys.readouterr().err
