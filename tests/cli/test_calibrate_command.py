from datetime import UTC, datetime
from pathlib import Path

import numpy as np
import polars as pl
import pytest
import soundfile
from scipy.signal import resample_poly

from tdoanet import pipeline
from tdoanet.io import read_recordings, read_sensors

START = datetime(2024, 5, 1, tzinfo=UTC).timestamp()
CORNER = np.array([526_000, 2_771_000])
LAKE = "calibrate detections.csv --sensors receivers.csv --speed 1480"


@pytest.fixture
def lake(tdoanet):
    """Eight receivers with free clocks, a sync tag on R0 and one on a buoy, and a fish. Gives the fish's places."""
    rng = np.random.default_rng(0)
    receivers, fish = rng.uniform(0, 200, (8, 2)), rng.uniform(40, 160, (60, 2))
    offsets, drifts, rows = np.append(0, rng.uniform(-90, 90, 7)), np.append(0, rng.uniform(-2e-5, 2e-5, 7)), []
    for tag, places in (("007", [receivers[0]] * 60), ("buoy", [[150, 30]] * 60), ("fish", fish)):
        for time, place in zip(rng.uniform(40, 80, 60).cumsum(), places, strict=True):
            heard = time + np.linalg.norm(receivers - place, axis=1) / 1500 + rng.normal(0, 1e-4, 8)
            for number, reading in enumerate(heard * (1 + drifts) + offsets):
                for echo in (0, 0.05)[: 1 + (rng.random() < 0.1)]:
                    rows.append((datetime.fromtimestamp(START + reading + echo, UTC).isoformat(), f"R{number}", tag))
    pl.DataFrame(rows, ["time", "receiver", "tag"], orient="row").sort("time").write_csv("detections.csv")
    lines = [f"R{number},{east},{north},32617,bay" for number, (east, north) in enumerate(CORNER + receivers)]
    Path("receivers.csv").write_text("\n".join(["receiver,easting,northing,epsg,note", *lines]))
    Path("sync.csv").write_text(f"tag,receiver,easting,northing\n007,R0,,\nbuoy,,{CORNER[0] + 150},{CORNER[1] + 30}\n")
    return CORNER + fish


def test_raw_detections_are_calibrated_and_then_solved_ping_by_ping(tdoanet, lake):
    assert "tdoanet calibrate" in tdoanet("solve detections.csv --sensors receivers.csv --speed 1500").messages
    assert not tdoanet(LAKE, "--known sync.csv --reference R0 -o out.csv --plot out.png").status
    table = pl.read_csv("out.csv")
    assert table.columns[:8] == [
        "sensor",
        "easting",
        "northing",
        "position_std",
        "speed",
        "time",
        "clock_offset",
        "clock_std",
    ]
    assert table["note"].unique().to_list() == ["bay"]
    assert table["speed"][0] == pytest.approx(1500, abs=2)
    assert Path("out.png").stat().st_size > 20_000

    rows = tdoanet("solve detections.csv --sensors out.csv").rows
    assert [row["tag"] for row in rows].count("007") == 60
    found = np.array([[float(row["x"]), float(row["y"])] for row in rows if row["tag"] == "fish"])
    assert np.linalg.norm(found - lake, axis=1).max() < 1.5
    table.with_columns(survey_std=10).write_csv("shifted.csv")
    assert float(tdoanet("solve detections.csv --sensors shifted.csv").rows[0]["std_x"]) == pytest.approx(10, abs=0.1)


@pytest.mark.parametrize(
    ("known", "flags", "message"),
    [
        ("tag,receiver\n7,R0", "", "line 2: tag '7' matches no event"),
        ("tag,receiver\n007,R9", "", "is none of the sensors"),
        ("tag,depth\n007,3", "", "does not say where"),
        ("tag,receiver\n007,R0", "--clock-std 0.5", "say how far with --clock-std"),
        ("tag,receiver\n007,R0", "--reference R9", "--reference R9 is none"),
        ("tag,receiver\n007,R0", "-o receivers.csv", "never overwritten"),
    ],
)
def test_a_mistake_gets_one_message(tdoanet, lake, known, flags, message):
    Path("known.csv").write_text(known)
    assert message in tdoanet(LAKE, "--known known.csv", flags).error


def write_pair(offset, seconds=12, rate=8000):
    """One noise. The second recorder is `offset` ahead, gains 50 ppm, and loses 256 samples after 7 s."""
    rng, samples = np.random.default_rng(0), np.arange(seconds * rate)
    sound = resample_poly(rng.normal(0, 0.1, 30 * rate), 32, 1)
    for name, at in (("a", samples), ("b", (samples + 256 * (samples >= 7 * rate) - offset * rate) / (1 + 50e-6))):
        signal = np.interp(16 * (at + 20 * rate), np.arange(len(sound)), sound) + rng.normal(0, 0.003, len(at))
        soundfile.write(f"{name}.wav", signal, rate)


def test_two_recordings_give_their_drift_and_their_dropped_samples(tdoanet):
    write_pair(1.5)
    assert not tdoanet("calibrate a.wav b.wav --reference a -o out.csv").status
    knots = read_sensors("out.csv").clocks.knots[1]
    jump = np.diff(knots.offset).argmin()
    assert knots.drift()[0] == pytest.approx(50e-6, abs=1.5e-6)  # delays scatter by 0.05 sample: 0.5 ppm
    assert 8000 * np.diff(knots.offset)[jump] == pytest.approx(-256, abs=0.1)
    assert 8000 * (knots.time + knots.offset)[jump] == pytest.approx(56_000, abs=1.5)
    for start in (1, 8):
        assert np.corrcoef(read_recordings(["a.wav", "b.wav"], "out.csv").read(start, start + 1))[0, 1] > 0.99


def test_recordings_further_apart_than_the_search_are_refused(tdoanet):
    write_pair(15)
    assert "--clock-std" in tdoanet("calibrate a.wav b.wav").error


def test_the_simulated_field_is_calibrated_from_its_sounds_and_a_known_one(tmp_path):
    truth = pipeline.simulate(tmp_path, seed=5, free_clocks=True, rough_survey=True)
    known = truth[2].select("x", "y", "z", start="time", end=pl.col("time") + 0.3)
    known.write_csv(tmp_path / "known.csv")
    pipeline.calibrate(
        tmp_path, sensors=tmp_path / "sensors.csv", known=tmp_path / "known.csv", output=tmp_path / "out.csv"
    )
    found, true, rough = (read_sensors(tmp_path / f"{name}.csv") for name in ("out", "true_sensors", "sensors"))
    errors = [np.linalg.norm(one.positions - true.positions, axis=1).mean() for one in (found, rough)]
    assert errors[0] < 0.6 * errors[1]
    origin = datetime(2024, 5, 1, 5, 30, tzinfo=UTC).timestamp()
    assert np.std(found.clocks.offset(range(9), origin + 30) - true.clocks.offset(range(9), 30)) < 2e-3


@pytest.mark.slow
def test_the_towed_fish_tag_follows_its_gps(data, tmp_path):
    folder, truth = data / "fish_tags", pl.read_csv(data / "fish_tags/truth.csv")
    tables = {"sensors": folder / "sensors.csv", "known": folder / "beacons.csv", "output": tmp_path / "out.csv"}
    pipeline.calibrate(folder / "detections.csv", speed=1540, reference="128367", **tables)
    rows = pipeline.solve(folder / "detections.csv", sensors=tmp_path / "out.csv").filter(tag="15266", status="ok")
    pings, fixes = (one["time"].str.to_datetime(time_zone="UTC").dt.epoch("ms") for one in (rows, truth))
    gps = np.stack([np.interp(pings, fixes, truth[axis], np.nan, np.nan) for axis in ("easting", "northing")], 1)
    errors = np.linalg.norm(gps - rows.select("x", "y").to_numpy(), axis=1)
    assert np.isfinite(errors).sum() >= 110
    assert np.sqrt(np.nanmean(errors**2)) < 4.4


def test_two_stereo_recorders_are_tied_by_one_sweep_and_place_the_next(tdoanet):
    rate, sensors, random = 16_000, np.array([[0, 0], [0, 0.5], [0.8, 0.5], [0.8, 0]]), np.random.default_rng(0)
    now, channels = np.arange(8 * rate) / rate, random.normal(0, 0.003, (4, 8 * rate))
    for start, place, low in ((1, [0.4, 0.25], 4000), (4.5, [0.6, 0.1], 1000)):
        for channel, sensor, late in zip(channels, sensors, (0, 0, 0.31, 0.31), strict=True):
            for gain, detour in ((0.3, 0), (0.15, random.uniform(0.3, 2))):
                time = now - start - late - (np.linalg.norm(sensor - place) + detour) / 343
                channel += gain * np.sin(2 * np.pi * (low + 600 * time) * time) * (np.abs(time - 1.25) < 1.25)
    soundfile.write("one.wav", channels[:2].T, rate), soundfile.write("two.wav", channels[2:].T, rate)
    files = {"file": ["one.wav"] * 2 + ["two.wav"] * 2, "channel": [1, 2] * 2}
    pl.DataFrame({"sensor": list("ABCD"), "x": sensors[:, 0], "y": sensors[:, 1], **files}).write_csv("sensors.csv")
    Path("known.csv").write_text("start,end,x,y\n1,4,0.4,0.25\n"), Path("events.csv").write_text("start,end\n4.3,7.5\n")
    held = "--speed 343 --speed-std 0 --position-std 0"
    assert not tdoanet("calibrate one.wav two.wav --sensors sensors.csv --known known.csv -o out.csv", held).status
    (row,) = tdoanet("locate one.wav two.wav --sensors out.csv --events events.csv").rows
    assert row["status"] == "ok"
    assert [float(row["x"]), float(row["y"])] == pytest.approx([0.6, 0.1], abs=0.02)
