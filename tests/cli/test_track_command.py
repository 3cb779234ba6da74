import io
import json
import os
import signal
import subprocess
import sys
from datetime import UTC, datetime, timedelta
from pathlib import Path

import numpy as np
import polars as pl
import pytest
import soundfile

from tdoanet import pipeline
from tdoanet.io import writers
from tdoanet.simulation.moving import simulate_flight, simulate_moving

SENSORS = np.array([[0, 0], [200, 0], [0, 200], [200, 200], [100, -40.0]])
TIMES = np.arange(0, 60, 2.0)
LIVE = "track - --sensors sensors.csv"


def places(times, tag=0):
    return np.column_stack([40 + 2 * times, 60 + 70 * tag + times / 2])


def arrivals(tag=0):
    times = (
        TIMES[:, None] + 0.7 * tag + np.linalg.norm(places(TIMES + 0.7 * tag, tag)[:, None] - SENSORS, axis=2) / 1500
    )
    times += np.random.default_rng(tag).normal(0, 1e-5, times.shape)
    return pl.DataFrame({"event": np.arange(30).repeat(5) + 1, "sensor": list("ABCDE") * 30, "time": times.ravel()})


def numbers(rows, *headings):
    return np.array([[float(row[heading]) for heading in headings] for row in rows])


@pytest.fixture
def lake(tdoanet):
    pl.DataFrame({"sensor": list("ABCDE"), "x": SENSORS[:, 0], "y": SENSORS[:, 1], "speed": 1500}).write_csv(
        "sensors.csv"
    )
    arrivals().write_csv("pings.csv")


@pytest.fixture(scope="module")
def scene():
    return simulate_moving(0, 1.5)


@pytest.fixture
def yard(tdoanet, scene):
    pl.DataFrame(scene.sensors.numpy(), list("xyz")).with_columns(speed=scene.speed).write_csv("sensors.csv")
    soundfile.write("yard.wav", scene.signals.T, scene.sample_rate, "PCM_16")
    return soundfile.read("yard.wav", dtype="int16")[0]


@pytest.fixture
def pipe(monkeypatch):
    return lambda data: monkeypatch.setattr(sys, "stdin", io.TextIOWrapper(io.BytesIO(data)))


def wav(samples, subtype="PCM_16", kind="WAV"):
    soundfile.write(file := io.BytesIO(), samples, 16000, subtype, format=kind)
    return file.getvalue()


def test_an_arrival_table_gives_a_row_a_ping(tdoanet, lake):
    rows = tdoanet("track pings.csv --sensors sensors.csv --plot tracks.png").rows
    assert list(rows[0])[:5] == ["track", "time", "velocity_x", "velocity_y", "velocity_z"]
    assert set(tdoanet("solve pings.csv --sensors sensors.csv").rows[0]) < set(rows[0])
    assert [(row["track"], row["event"], row["status"]) for row in rows] == [("1", str(n + 1), "ok") for n in range(30)]
    assert np.allclose(numbers(rows, "x", "y"), places(TIMES), atol=0.05)
    assert np.allclose(numbers(rows, "velocity_x", "velocity_y"), [2, 0.5], atol=0.01)
    assert np.allclose(numbers(rows, "time")[:, 0], TIMES, atol=1e-4)
    assert Path("tracks.png").stat().st_size > 10_000


def test_detections_are_tracked_by_tag_on_their_own_clock(tdoanet, lake):
    start = datetime(2024, 5, 1, tzinfo=UTC)
    table = pl.concat([arrivals(tag).with_columns(tag=pl.lit(name)) for tag, name in enumerate(["007", "=pike$"])])
    dates = [(start + timedelta(seconds=time)).isoformat() for time in table["time"]]
    table.select(time=pl.Series(dates), receiver="sensor", tag="tag").sort("receiver").write_csv("detections.csv")
    rows = pipeline.track("detections.csv", sensors="sensors.csv", plot="tags.svg")
    assert rows["track"].to_list() == ["007", "=pike$"] * 30
    assert abs(datetime.fromisoformat(rows["time"][2]) - start - timedelta(seconds=2)) < timedelta(milliseconds=1)
    assert np.allclose(rows[1::2, ["x", "y"]], places(TIMES + 0.7, 1), atol=0.05)


def test_geojson_has_a_line_for_each_track_and_the_page_is_written(tdoanet, lake):
    pl.read_csv("sensors.csv").with_columns(pl.col("x") + 5e5, pl.col("y") + 4e6).write_csv("utm.csv")
    assert tdoanet("track pings.csv --sensors utm.csv --crs EPSG:32612 -o t.geojson --plot t.html").status == 0
    shapes = [feature["geometry"] for feature in json.loads(Path("t.geojson").read_text())["features"]]
    assert [len(shape["coordinates"]) for shape in shapes if shape["type"] == "LineString"] == [30]
    assert Path("t.html").stat().st_size > 5000


def test_timed_pairs_are_tracked_and_refused_out_of_order(tdoanet):
    flight = simulate_flight(0, 3)
    pl.DataFrame(flight.sensors.numpy(), list("xyz")).write_csv("anchors.csv")
    first, second = (flight.pairs + 1).T.numpy()
    table = pl.DataFrame(
        {"time": flight.times.numpy() + 100, "first": first, "second": second, "delay": flight.delays.numpy()}
    )
    table.write_csv("pairs.csv")
    rows = tdoanet("track pairs.csv --sensors anchors.csv --speed light --no-pool").rows
    true = np.column_stack(
        [np.interp(numbers(rows, "time")[:, 0] - 100, flight.times, axis) for axis in flight.positions.T]
    )
    assert len(rows) == 31
    assert np.abs(numbers(rows, "x", "y", "z") - true).max() < 0.3
    pl.concat([table[600:], table[:600]]).write_csv("pairs.csv")
    assert "line 602" in tdoanet("track pairs.csv --sensors anchors.csv --speed light").error
    table.drop("time").with_row_index("event").write_csv("pairs.csv")
    assert "column headed time" in tdoanet("track pairs.csv --sensors anchors.csv --speed light").error


def test_events_out_of_order_are_named_once_and_sorted(tdoanet, lake):
    pl.concat([arrivals()[75:], arrivals()[:75]]).write_csv("late.csv")
    run = tdoanet("track late.csv --sensors sensors.csv")
    assert run.messages.count("out of order") == 1
    assert np.allclose(numbers(run.rows, "x", "y"), places(TIMES), atol=0.05)


def test_large_times_keep_their_digits_in_every_track(tdoanet, lake):
    pl.concat([arrivals(), arrivals().with_columns(pl.col("event") + 30, pl.col("time") + 1e6)]).write_csv("long.csv")
    rows = tdoanet("track long.csv --sensors sensors.csv").rows
    assert np.allclose(numbers(rows, "time")[:, 0], np.append(TIMES, TIMES + 1e6), atol=1e-4, rtol=0)


def test_times_that_each_start_at_zero_are_refused(tdoanet, lake):
    arrivals().with_columns(pl.col("time") - pl.col("time").min().over("event")).write_csv("zero.csv")
    assert "one running clock" in tdoanet("track zero.csv --sensors sensors.csv").error


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        ("--band 1 2", "--band does not apply"),
        ("take.wav", "not a recording, as other inputs are"),
        ("-o pings.csv", "never overwritten"),
    ],
)
def test_flags_that_do_not_fit_a_table_are_refused(tdoanet, lake, flags, message):
    assert message in tdoanet(f"track pings.csv {flags} --sensors sensors.csv").error


def test_a_recording_has_the_columns_of_locate(tdoanet, yard):
    rows = tdoanet("track yard.wav --sensors sensors.csv --plot yard.png").rows
    assert set(tdoanet("locate yard.wav --sensors sensors.csv --method phat").rows[0]) < set(rows[0])
    assert [row["track"] for row in rows].count("2") == 15
    assert (np.diff(numbers(rows, "time")[:, 0]) >= 0).all()


def test_detected_sounds_are_joined_into_a_track(tdoanet):
    random, sensors, sent = np.random.default_rng(0), SENSORS / 4, 0.5 + np.arange(6.0)
    signals, path = 1e-3 * random.normal(size=(5, 56_000)), places(sent * 4) / 4
    for time, place in zip(sent, path, strict=True):
        bang = random.normal(size=400) * np.exp(-np.arange(400) / 80) / 5
        for channel, distance in zip(signals, np.linalg.norm(place - sensors, axis=1), strict=True):
            channel[round((time + distance / 343) * 8000) :][:400] += bang
    soundfile.write("bangs.wav", signals.T, 8000)
    pl.DataFrame(sensors, list("xy")).write_csv("sensors.csv")
    rows = tdoanet("track bangs.wav --sensors sensors.csv --speed 343 --detect --workers 1").rows
    assert [row["track"] for row in rows] == ["1"] * 6
    assert np.allclose(numbers(rows, "x", "y"), path, atol=0.25)


def test_every_kind_of_stream_gives_the_same_rows(tdoanet, yard, pipe):
    plain, yard = wav(yard[:12_000]), yard[:12_000]
    pipe(plain)
    expected = tdoanet(LIVE)
    assert len(expected.rows) > 4
    streams = [wav(yard, "PCM_24", "WAVEX"), plain + b"LIST\4\0\0\0INFO", wav(yard[:5000]) + wav(yard[5000:])]
    for stream in streams + [plain[:40] + size + plain[44:] for size in (bytes(4), b"\xff" * 4, b"\0\1\0\0")]:
        pipe(stream)
        assert tdoanet(LIVE).output == expected.output
    pipe(yard.tobytes())
    assert tdoanet(LIVE, "--rate 16000").output == expected.output


def test_a_stream_that_does_not_fit_gets_one_message(tdoanet, yard, pipe):
    low = np.random.default_rng(0).normal(0, 300, (20_000, 6)).cumsum(0) * 0.1
    for data, flags, message in [
        (wav(yard[:, :6]), "", "6 channel(s), but sensors.csv has 8 sensors"),
        (yard.tobytes(), "", "give their --rate"),
        (wav(yard), "--rate 8000", "Leave --rate and --channels out"),
        (b"", "", "holds no sound"),
        (wav(yard, "ULAW"), "", "plain samples"),
    ]:
        pipe(data)
        assert message in tdoanet(LIVE, flags).error
    pipe(low.astype("<i2").tobytes())
    run = tdoanet(LIVE, "--rate 16000")
    assert run.status == 2
    assert "seem to have 6 channels" in run.messages


def test_a_tracker_that_falls_behind_says_so_and_skips_nothing(tdoanet, yard, pipe, monkeypatch):
    pipe(wav(yard))
    expected, clock = tdoanet(LIVE).output, iter(range(0, 10**6, 5))
    pipe(wav(yard))
    monkeypatch.setattr("tdoanet.pipeline.track_sources.perf_counter", lambda: next(clock))
    slow = tdoanet(LIVE)
    assert "Cannot keep up" in slow.messages
    assert slow.output == expected


def test_an_interrupt_just_as_the_first_rows_go_out_ends_live_sound_cleanly(tdoanet, yard, pipe, monkeypatch):
    def interrupted_writer(*arguments):
        def write(rows):
            writer(*arguments)(rows)
            raise KeyboardInterrupt

        return write

    writer = writers._csv_writer
    monkeypatch.setattr(writers, "_csv_writer", interrupted_writer)
    pipe(wav(yard))
    run = tdoanet(LIVE, "--plot tracks.png")
    assert run.status == 0
    assert run.output.startswith("track")
    assert Path("tracks.png").stat().st_size


@pytest.mark.skipif(os.name != "posix", reason="needs signals")
def test_rows_come_while_the_pipe_is_open_and_an_interrupt_ends_it_cleanly(yard):
    root = {"PYTHONPATH": str(Path(pipeline.__file__).parents[2])}
    pipes = dict.fromkeys(("stdin", "stdout", "stderr"), subprocess.PIPE)
    pipes["preexec_fn"] = lambda: signal.signal(signal.SIGINT, signal.SIG_DFL)  # a shell's background job ignores it
    with subprocess.Popen(
        [sys.executable, "-m", "tdoanet", *LIVE.split(), "--rate", "16000"], env=os.environ | root, **pipes
    ) as process:
        process.stdin.write(yard.tobytes())
        process.stdin.flush()
        lines = [process.stdout.readline() for _ in range(10)]
        process.send_signal(signal.SIGINT)
        assert process.wait(60) == 0
        assert b"Traceback" not in process.stderr.read()
    assert lines[-1].count(b",ok,") == 1


def test_the_towed_tag_is_followed_to_decimetres(data):
    folder = data / "towed_tag"
    rows = pipeline.track(folder / "arrivals.csv", sensors=folder / "sensors.csv", speed=1465).filter(status="ok")
    truth = pl.read_csv(folder / "truth.csv")
    errors = np.hypot(*(rows[axis] - np.interp(rows["time"], truth["time"], truth[axis]) for axis in "xy")).to_numpy()
    assert len(rows) >= 1550
    assert rows["track"].n_unique() == 1
    assert np.median(errors) < 0.17
    assert np.sqrt(np.mean(errors**2)) < 1.3


def test_real_talkers_round_a_small_array_each_get_a_track(data):
    folder = data / "compact_array"
    rows = pipeline.track(folder / "3_sources_150cm.flac", sensors=folder / "sensors.csv", speed=343)
    found = rows.filter("measured").group_by("track").agg(pl.median("azimuth", "azimuth_std")).sort("azimuth")
    errors = np.abs(found["azimuth"].to_numpy() - [180, 225, 270])
    assert (errors < np.minimum(8, 2 * found["azimuth_std"].to_numpy())).all()
