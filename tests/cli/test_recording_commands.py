import json
import os
import re
import signal
from pathlib import Path

import numpy as np
import polars as pl
import pytest
import soundfile
import torch

from tdoanet.io import AudioFile
from tdoanet.localize import locator

RATE = 8000
SENSORS = np.array([[0, 0], [60, 2], [3, 55], [62, 58], [28, 31], [31, -6.0]])
NAMES = ["Ex-1", "Ex-10", "=C", "D$", "E", "F"]
LOCATE = "locate field --sensors sensors.csv --speed 343"


def listen(sounds, seconds=4, sensors=SENSORS, length=0.15):
    """What sensors hear of bursts of noise, each a (time, position, band)."""
    rng = np.random.default_rng(0)
    time, frequencies = np.arange(-RATE, (seconds + 1) * RATE) / RATE, np.fft.rfftfreq((seconds + 2) * RATE, 1 / RATE)
    signals = rng.normal(0, 0.002, (len(sensors), len(time)))
    for start, position, (low, high) in sounds:
        spectrum = np.fft.rfft(rng.normal(0, 0.15, len(time)) * (time > start) * (time < start + length))
        lags = np.linalg.norm(sensors - position, axis=-1, keepdims=True) / 343
        signals += np.fft.irfft(
            spectrum * (frequencies > low) * (frequencies < high) * np.exp(-2j * np.pi * frequencies * lags)
        )
    return signals[:, RATE:-RATE]


def save(signals, sensors=SENSORS, stamps=(0,) * 6):
    Path("field").mkdir(exist_ok=True)
    for name, channel, stamp in zip(NAMES, signals, stamps, strict=False):
        soundfile.write(f"field/{name}_20240501_0530{stamp:02}.wav", channel, RATE)
    pl.DataFrame(sensors, ["x", "y"], orient="row").with_columns(sensor=pl.Series(NAMES[: len(sensors)])).write_csv(
        "sensors.csv"
    )


def places(rows):
    return [[float(row[axis] or "nan") for axis in "xy"] for row in rows]


WIDE = (100, 3900)


def test_recorders_that_start_at_different_times_give_the_position(tdoanet, device):
    stamps = (0, 1, 2, 0, 1, 2)
    save(
        [channel[stamp * RATE :] for channel, stamp in zip(listen([(2.5, [20, 15], WIDE)]), stamps, strict=True)],
        stamps=stamps,
    )
    run = tdoanet(LOCATE, f"--device {device} --plot map.png")
    assert [(row["event"], row["start"], row["end"], row["status"]) for row in run.rows] == [("1", "0.0", "4.0", "ok")]
    np.testing.assert_allclose(places(run.rows), [[20, 15]], atol=0.05)
    assert "Ex-10  Ex-10_20240501_053001.wav, 1 to 4 s" in run.messages
    assert Path("map.png").read_bytes().startswith(b"\x89PNG")


def test_every_window_has_a_row_and_only_those_with_a_sound_are_ok(tdoanet):
    save(listen([(0.3, [20, 15], WIDE), (2.3, [45, 40], WIDE)])[:, : -RATE // 2])
    rows = tdoanet(LOCATE, "--window 1 --method phat").rows
    assert [(float(row["start"]), float(row["end"]), row["status"] == "ok") for row in rows] == [
        (0, 1, True),
        (1, 2, False),
        (2, 3, True),
        (3, 3.5, False),
    ]
    np.testing.assert_allclose(places(rows[::2]), [[20, 15], [45, 40]], atol=0.05)


def test_two_threads_give_the_same_rows_in_the_same_order(tdoanet):
    save(listen([(0.3, [20, 15], WIDE), (2.3, [45, 40], WIDE)]))
    alone = tdoanet(LOCATE, "--window 0.5 --method phat").rows
    torch.set_num_threads(2)
    try:
        assert tdoanet(LOCATE, "--window 0.5 --method phat").rows == alone
        assert torch.get_num_threads() == 2
    finally:
        torch.set_num_threads(1)


def test_events_at_the_ends_of_the_files_and_marked_at_the_nearest_sensor_are_found(tdoanet):
    sounds = [(0.0, [4, 3], WIDE), (2.0, [57, 54], WIDE), (3.8, [29, 27], WIDE)]
    save(listen(sounds, length=0.03))
    Path("labels.txt").write_text("0\t0.05\t=first\n2.01\t2.05\t$2\n3.81\t4.0\t-3\n")
    rows = tdoanet(LOCATE, "--events labels.txt").rows
    np.testing.assert_allclose(places(rows), [sound[1] for sound in sounds], atol=0.05)
    assert [(row["start"], row["label"]) for row in rows] == [("0.0", "'=first"), ("2.01", "$2"), ("3.81", "-3")]


@pytest.mark.parametrize(
    ("second", "labels"), [("start,end\n2.3,2.6\n", [None, None]), ("start,end,label\n2.3,2.6,owl\n", ["", "owl"])]
)
def test_a_table_of_times_alone_is_joined_with_another(tdoanet, second, labels):
    save(listen([(0.3, [20, 15], WIDE), (2.3, [45, 40], WIDE)]))
    for name, text in (("first", "start,end\n0.3,0.6\n"), ("second", second)):
        Path(f"{name}.csv").write_text(re.sub(r"(\d\.\d)", r"2024-05-01T05:30:0\1", text))
    rows = tdoanet(LOCATE, "--events first.csv --events second.csv").rows
    np.testing.assert_allclose(places(rows), [[20, 15], [45, 40]], atol=0.05)
    assert [row.get("label") for row in rows] == labels


def test_each_event_s_band_and_stations_are_used_and_its_columns_pass_through(tdoanet):
    signals = listen([(1, [20, 15], (200, 1500)), (1, [45, 40], (2200, 3800))])
    signals[5] = np.roll(signals[5], 100)
    save(signals)
    stations = ",".join(NAMES[:5])
    Path("events.csv").write_text(
        "Station1,Station2,Station3,Station4,Station5,From,To,F_Low,F_High,Status\n"
        f"{stations},1,1.3,2200,9000,high\n{stations},1,1.3,200,1500,low\nE,,,,,1,1.3,200,1500,alone\n"
    )
    run = tdoanet(LOCATE, "--events events.csv")
    np.testing.assert_allclose(places(run.rows), [[45, 40], [20, 15], [np.nan] * 2], atol=0.05)
    assert [(row["event_Status"], row["rejected"]) for row in run.rows[:2]] == [("high", ""), ("low", "")]
    assert "events.csv, line 2: this band and any like it are cut at 4000 Hz" in run.messages


def test_only_the_events_stretches_are_read(tdoanet, monkeypatch):
    save(np.tile(listen([(1, [20, 15], WIDE)]), 15))
    Path("events.csv").write_text("start,end\n1,1.3\n9,9.3\n57,57.3\n")
    lengths, read = [], AudioFile.read
    monkeypatch.setattr(
        AudioFile, "read", lambda file, start, stop: lengths.append(stop - start) or read(file, start, stop)
    )
    np.testing.assert_allclose(
        places(tdoanet(LOCATE, "--events events.csv --method phat").rows), [[20, 15]] * 3, atol=0.05
    )
    assert sum(lengths) < 3 * len(SENSORS) * RATE


def test_sources_get_a_row_each_and_a_compact_array_gives_directions(tdoanet):
    array = 0.05 * np.array([[1, 0], [0, 1], [-1, 0], [0, -1], [0.3, 0.2]])
    save(signals := listen([(0.1, [0, 40], WIDE), (0.9, [-30, -30], WIDE)], 2, array, 0.5), array)
    soundfile.write("array.flac", signals.T, RATE)
    rows = tdoanet("locate array.flac --sensors sensors.csv --speed 343 --sources 2 --plot polar.png").rows
    assert [(row["event"], row["source"], row["status"]) for row in rows] == [
        ("1", source, "direction_only") for source in "12"
    ]
    np.testing.assert_allclose(sorted(float(row["azimuth"]) for row in rows), [90, 225], atol=3)


@pytest.mark.parametrize("step", [0.013, 1])
def test_recorders_with_unsynchronised_clocks_are_not_ok_and_the_message_says_why(tdoanet, step):
    signals = listen([(3, [20, 15], WIDE)], 7)
    save(
        [
            np.roll(channel, round(late * step * RATE))
            for channel, late in zip(signals, [0, 3, -2, 1, -1, 2], strict=True)
        ]
    )
    run = tdoanet(LOCATE)
    assert run.rows[0]["status"] != "ok"
    assert "`tdoanet calibrate`" in run.messages or "`tdoanet check`" in run.messages


def test_a_cut_off_file_is_named_and_the_others_still_give_the_position(tdoanet):
    save(listen([(2.5, [20, 15], WIDE)]))
    path = Path("field/E_20240501_053000.wav")
    path.write_bytes(path.read_bytes()[:9000])
    run = tdoanet(LOCATE)
    np.testing.assert_allclose(places(run.rows), [[20, 15]], atol=0.05)
    assert f"{path} is cut off" in run.messages


def test_detecting_nothing_gives_a_table_with_no_rows(tdoanet):
    save(listen([]))
    run = tdoanet(LOCATE, "--detect --plot map.png")
    assert run.rows == []
    assert run.output.startswith("event,start,end,source,x,y,z,std_x,std_y,std_z,status,rejected,azimuth,elevation")


@pytest.mark.parametrize(("name", "older"), [("out.csv", False), ("out.csv", True), ("out.geojson", False)])
def test_an_interrupted_run_keeps_its_finished_rows_and_any_older_result(tdoanet, monkeypatch, name, older):
    save(listen([(0.3, [20, 15], WIDE)]), SENSORS + np.array([500_000, 5_000_000]))
    if older:
        Path(name).write_text("an older result")
    calls, locate = [], locator.locate_windows

    def stop_at_the_third_call(signals, *arguments, **options):
        if len(calls) == 2:
            os.kill(os.getpid(), signal.SIGTERM)
        calls.append(len(signals))
        return locate(signals, *arguments, **options)

    monkeypatch.setattr(locator, "locate_windows", stop_at_the_third_call)
    run = tdoanet(LOCATE, "--window 0.5 --method phat --crs EPSG:32612 -o", name)
    kept = next(Path().glob("out.partial*" if older else name))
    assert (run.status, str(kept) in run.messages) == (130, True)
    if name == "out.geojson":
        events = {int(feature["properties"]["event"]) for feature in json.loads(kept.read_text())["features"]}
    else:
        events = set(pl.read_csv(kept)["event"])
    assert events == set(range(1, sum(calls) + 1))
    assert not older or Path(name).read_text() == "an older result"


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ("--band 5000 6000", "above 4000 Hz, the Nyquist frequency of field/"),
        ("--band 2000 1000", "the lower first"),
        ("--window 0.0001", "--window 0.0001 is too short"),
        ("--events late.csv", "late.csv, line 2: start '40' lies outside the recordings"),
        ("-o sensors.csv", "is one of the inputs"),
    ],
)
def test_mistakes_name_the_file_and_the_cause(tdoanet, options, message):
    save(listen([], 1))
    Path("late.csv").write_text("start,end\n40,41\n")
    assert message in tdoanet(LOCATE, options).error


def test_delays_have_the_planted_sign_and_size_and_a_dead_channel_is_not_valid(tdoanet, device):
    noise = np.random.default_rng(0).normal(0, 0.1, 2 * RATE + 15)
    soundfile.write("three.wav", np.stack([noise[:-15], noise[15:], np.zeros(2 * RATE)], -1), RATE)
    rows = tdoanet(f"delays three.wav --window 1 --max-delay 0.01 --device {device}").rows
    assert [(row["event"], row["start"], row["first"], row["second"], row["valid"]) for row in rows[3:]] == [
        ("2", "1.0", "1", "2", "true"),
        ("2", "1.0", "1", "3", "false"),
        ("2", "1.0", "2", "3", "false"),
    ]
    assert (float(rows[0]["delay"]) * RATE, rows[0]["polarity"], rows[1]["delay"]) == (
        pytest.approx(15, abs=0.02),
        "1",
        "",
    )


@pytest.mark.parametrize("recordings", ["field", "field --sensors sensors.csv", "all.wav"])
def test_the_output_of_delays_feeds_solve(tdoanet, recordings):
    save(signals := listen([(0.3, [20, 15], WIDE), (2.3, [45, 40], WIDE)]))
    soundfile.write("all.wav", signals.T, RATE)
    assert tdoanet("delays", recordings, "--window 1 --max-delay 0.3 --method phat -o delays.csv").status == 0
    rows = tdoanet("solve delays.csv --sensors sensors.csv --speed 343").rows
    np.testing.assert_allclose(places(rows), [[20, 15], [np.nan] * 2, [45, 40], [np.nan] * 2], atol=0.05)


def test_the_simulated_scene_is_located_and_never_overwrites_other_files(tdoanet):
    assert tdoanet("simulate scene").status == tdoanet("simulate scene").status == 0
    rows = tdoanet("locate scene --sensors scene/sensors.csv --detect").rows
    np.testing.assert_allclose(places(rows), pl.read_csv("scene/truth.csv").select("x", "y"), atol=0.2)
    assert "sensors.csv exists and is not this scene's" in tdoanet("simulate scene --seed 1").error


def test_field_recordings_are_located_with_their_own_tables(tdoanet, data):
    birds = data / "birds"
    table = birds / "Vignette_Detections_20200617_090000.csv"
    run = tdoanet(
        "locate", birds, "--sensors", birds / "Vignette_Coordinates.csv", "--events", table, "--temperature 15"
    )
    answers = pl.read_csv(table.with_stem(table.stem + "_Localized")).select("Easting", "Northing").to_numpy()
    assert (np.linalg.norm(places(run.rows) - answers, axis=-1) < 2.5).sum() >= 6
    assert "error" not in run.messages  # the MP3 decoder's own complaints about seeking


def test_files_from_field_recorders_and_editors_give_delays(tdoanet, data):
    for path in (data / "formats").iterdir():
        channels = soundfile.info(path).channels
        run = tdoanet("delays", path, "--method phat")
        if channels > 1:
            assert len(run.rows) == channels * (channels - 1) // 2
        else:
            assert "1 sensor(s) found" in run.error
