import io
import struct
from pathlib import Path

import numpy as np
import pytest
import soundfile

from tdoanet.io import read_audio, read_sensors
from tdoanet.io.live import LiveAudio

PLACES = np.array([(0, 0), (100, 0), (100, 100), (0, 100), (50, 120)])


def write_ping(speed, sensors="sensor,x,y", arrivals="event,sensor,time", rest=""):
    Path("sensors.csv").write_text("\n".join([sensors, *(f"H{k},{x},{y}{rest}" for k, (x, y) in enumerate(PLACES))]))
    times = np.linalg.norm(PLACES - (20, 70), axis=1) / speed
    Path("ping.csv").write_text("\n".join([arrivals, *(f"1,h{k},{time}" for k, time in enumerate(times))]))


def place(run):
    (row,) = run.rows
    return pytest.approx((float(row["x"]), float(row["y"])), abs=0.02)


def test_column_names_the_columns_of_every_table_and_a_misspelt_one_is_refused(tdoanet):
    write_ping(343, "Nr,Rechts,y", "event,Gerät,Zeit")
    command = "solve ping.csv --sensors sensors.csv --speed 343 --column x=Rechts --column sensor=Gerät"
    assert "--column" in tdoanet(command).error
    assert place(tdoanet(command, "--column time=Zeit")) == (20, 70)
    assert "'sdt'" in tdoanet(command, "--column time=Zeit --column sdt=Zeit").error
    assert "a role and a heading" in tdoanet(command, "--column Zeit").error


@pytest.mark.parametrize(
    ("columns", "flags"), [(",temperature", ""), ("", "--temperature 20"), ("", "--weather log.csv")]
)
def test_a_temperature_under_water_needs_a_salinity(tdoanet, columns, flags):
    write_ping(1482.3, f"hydrophone,x,y{columns}", rest=",20" * bool(columns))
    Path("log.csv").write_text("time,temperature\n-10,20\n10,20\n")
    assert "--salinity" in tdoanet("solve ping.csv --sensors sensors.csv", flags).error
    assert place(tdoanet("solve ping.csv --sensors sensors.csv --salinity 0", flags)) == (20, 70)
    if columns:
        assert place(tdoanet("solve ping.csv --sensors sensors.csv --speed 1482.3")) == (20, 70)


@pytest.mark.parametrize("flags", ["", "--max-delay 30"])
def test_a_short_clip_is_found_within_a_long_recording(tdoanet, flags):
    sound = 0.1 * np.random.default_rng(0).standard_normal(30 * 8000)
    soundfile.write("long.wav", sound, 8000)
    soundfile.write("clip.wav", sound[25 * 8000 : 27 * 8000], 8000)
    (row,) = tdoanet("delays long.wav clip.wav", flags).rows
    assert (float(row["delay"]), row["valid"]) == (pytest.approx(25, abs=1e-5), "true")


@pytest.fixture
def sensors(tmp_path):
    (tmp_path / "sensors.csv").write_text("sensor,x,y\nmic 3,0,0\nmic 1,1,0\n")
    return read_sensors(tmp_path / "sensors.csv")


@pytest.fixture
def signals():
    return np.sin(np.outer(np.arange(4000), [0.01, 0.02, 0.03, 0.04])) / 2


@pytest.mark.parametrize(
    ("format", "subtype"), [("s16", "PCM_16"), ("s24", "PCM_24"), ("s32", "PCM_32"), ("f32", "FLOAT")]
)
def test_a_raw_stream_may_have_any_format_and_spare_channels(sensors, signals, format, subtype):
    soundfile.write(stream := io.BytesIO(), signals, 8000, subtype, format="RAW")
    audio = LiveAudio(io.BytesIO(stream.getvalue()), sensors, 8000, 4, format)
    np.testing.assert_allclose(np.hstack(list(audio.blocks())), signals.T[[2, 0]], atol=1e-4)


def test_24_bits_in_four_bytes_are_read_from_a_pipe_as_from_a_file(tmp_path, sensors, signals):
    data, layout = (signals * 2**23).astype("<i4").tobytes(), struct.pack("<IHHIIHH", 16, 1, 4, 8000, 128_000, 16, 24)
    content = b"WAVEfmt " + layout + b"data" + struct.pack("<I", len(data)) + data
    (tmp_path / "take.wav").write_bytes(content := b"RIFF" + struct.pack("<I", len(content)) + content)
    piped = np.hstack(list(LiveAudio(io.BytesIO(content), sensors).blocks()))
    np.testing.assert_array_equal(piped, read_audio(tmp_path / "take.wav")[0][[2, 0]])
    np.testing.assert_allclose(piped / piped.max(), 2 * signals.T[[2, 0]], atol=1e-4)
