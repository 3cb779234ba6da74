import logging
import struct

import numpy as np
import pytest
import soundfile

from tdoanet.io import read_recordings

RATE = 8000


def sound(time):
    """One signal, known at every instant, so that any recorder's samples can be planted."""
    return 0.2 * sum(np.sin(2 * np.pi * frequency * time) for frequency in (101.3, 977.7, 2503.1))


def record(path, start=0.0, seconds=3.0, rate=RATE, gains=(1,), **tags):
    path.parent.mkdir(exist_ok=True)
    subtype = "PCM_24" if path.suffix == ".flac" else "FLOAT"
    with soundfile.SoundFile(path, "w", rate, len(gains), subtype) as file:
        for name, value in tags.items():
            setattr(file, name, value)
        file.write(np.outer(sound(start + np.arange(round(seconds * rate)) / rate), gains))
    return path


def add_broadcast_header(path, samples_since_midnight, created="05:30:00"):
    body = struct.pack("<320x10s8sQ256x", b"2024-05-01", created.encode(), samples_since_midnight)
    content = b"WAVEbext" + struct.pack("<I", len(body)) + body + path.read_bytes()[12:]
    path.write_bytes(b"RIFF" + struct.pack("<I", len(content)) + content)


def assert_aligned(recordings, start=2.1, end=2.4, gains=1):
    expected = sound(np.arange(round(start * RATE), round(end * RATE)) / RATE)
    signals = recordings.read(start, end)
    np.testing.assert_allclose(signals, np.broadcast_to(np.outer(gains, expected), signals.shape), atol=2e-4)


@pytest.fixture
def table(save):
    def write(*names, **columns):
        rows = zip(names, range(len(names)), *columns.values(), strict=True)
        lines = [",".join(["sensor,x", *columns, "y"]), *(",".join(map(str, [*row, 0])) for row in rows)]
        return save("\n".join(lines), "sensors.csv")

    return write


def test_files_go_to_the_sensors_whose_whole_names_they_hold(tmp_path, table, caplog):
    caplog.set_level(logging.INFO)
    names = ["Ex-10", "A3", "Ex-1", "05", "7"]
    files = ["Ex-10_0+1_20240501$053000.wav", "a3_20240501_053000.WAV", "Ex-1_0+1_20240501$053000.flac"]
    files += ["2024-05-01_05-30-00_05.wav", "mic7_20240501T053000.wav"]
    paths = [record(tmp_path / name, gains=[0.1 * (index + 1)]) for index, name in enumerate(files)]
    for given in (paths[::-1], tmp_path):
        recordings = read_recordings(given, table(*names))
        assert recordings.names == names
        assert_aligned(recordings, gains=[0.1, 0.2, 0.3, 0.4, 0.5])
    assert "Ex-1   Ex-1_0+1_20240501$053000.flac" in caplog.text


def test_recorders_may_have_a_folder_each_and_a_series_of_files(tmp_path, table):
    for name in "AB":
        for second in (0, 3, 20):
            record(tmp_path / name / f"20240501_0530{second:02}.WAV", second)
    recordings = read_recordings(tmp_path, table("A", "B"))
    assert recordings.spans == [(0, 6), (20, 23)]
    assert_aligned(recordings, 2.9, 3.1)
    assert_aligned(recordings, 21, 22)


@pytest.mark.parametrize(
    ("names", "gains"),
    [("312", [0.3, 0.1, 0.2]), ("CAB", [0.1, 0.2, 0.3]), ("012", [0.1, 0.2, 0.3]), ("31", [0.3, 0.1])],
)
def test_channels_match_sensors_by_number_or_else_in_order(tmp_path, table, names, gains):
    recordings = read_recordings(record(tmp_path / "array.wav", gains=[0.1, 0.2, 0.3]), table(*names))
    assert_aligned(recordings, gains=gains)


def test_a_multichannel_recorder_may_have_a_series_of_files(tmp_path, table):
    record(tmp_path / "take1_20240501_053000.wav", 0, 2, gains=[0.1, 0.2, 0.3])
    record(tmp_path / "take2_20240501_053002.wav", 2, 2, gains=[0.1, 0.2, 0.3])
    assert_aligned(read_recordings(tmp_path, table(*"123")), 1.9, 2.1, gains=[0.1, 0.2, 0.3])


def test_a_stereo_file_does_not_stand_in_for_an_unreadable_one(tmp_path, table, save):
    record(tmp_path / "A.wav", gains=[1, 1])
    save("RIFF", "B.wav")
    with pytest.raises(ValueError, match=r"1 sensor\(s\) found"):
        read_recordings(tmp_path, table("A", "B"))


def test_the_table_may_name_each_sensor_s_file_and_channel(tmp_path, table):
    record(tmp_path / "left.wav", gains=[0.1, 0.2])
    record(tmp_path / "right.wav", gains=[0.3, 0.4])
    sensors = table("A", "B", "C", file=["right.wav", r"D:\site\left.wav", "right"], channel=[2, 1, 1])
    assert_aligned(read_recordings(tmp_path, sensors), gains=[0.4, 0.1, 0.3])


@pytest.mark.parametrize("starts", [["10", "11.23456"], ["2024-05-01T05:30:00Z", "2024-05-01T07:30:01.23456+02:00"]])
def test_a_start_column_aligns_to_a_fraction_of_a_sample_and_outranks_names(tmp_path, table, starts):
    record(tmp_path / "A_20240501_053000.wav")
    record(tmp_path / "B_20240501_053000.wav", 1.23456)
    assert_aligned(read_recordings(tmp_path, table("A", "B", start=starts)))


def test_rates_lengths_and_channel_counts_may_differ(tmp_path, table):
    record(tmp_path / "A_20240501_053000.wav", 0, 4, rate=44_100)
    record(tmp_path / "B_20240501_053002.wav", 2, 1)
    record(tmp_path / "C_20240501_053001.wav", 1, 5, rate=48_000, gains=[1, 0])
    recordings = read_recordings(tmp_path, table("A", "B", "C"))
    assert (recordings.sample_rate, recordings.spans) == (RATE, [(1, 4)])
    assert_aligned(recordings)
    assert not recordings.read(1, 2)[1].any()
    pieces = np.concatenate([recordings.read(2, 2.123), recordings.read(2.123, 2.5)], 1)
    np.testing.assert_allclose(pieces, recordings.read(2, 2.5), atol=1e-6)


@pytest.mark.parametrize("stamp", ["", "_20240501_053000"])
def test_broadcast_wav_files_are_aligned_to_the_sample(tmp_path, table, stamp):
    for name, offset in [("A", 0), ("B", 4321)]:
        add_broadcast_header(record(tmp_path / f"{name}{stamp}.wav", offset / RATE), 19_800 * RATE + offset)
    assert_aligned(read_recordings(tmp_path, table("A", "B")))


def test_tracks_exported_one_after_another_stay_together(tmp_path, table):
    for name, created in [("A", "10:00:00"), ("B", "10:00:01")]:
        add_broadcast_header(record(tmp_path / f"{name}.wav"), 0, created)
    assert_aligned(read_recordings(tmp_path, table("A", "B")))


def test_comments_and_dates_in_the_metadata_give_start_times(tmp_path, table):
    record(tmp_path / "A.wav", comment="Recorded at 06:30:00 01/05/2024 (UTC+1) by AudioMoth 24F319055FDF2F5B")
    record(tmp_path / "B.flac", 1.5, date="2024-05-01T05:30:01.5Z")
    assert_aligned(read_recordings(tmp_path, table("A", "B")))


def test_an_unreadable_file_among_good_ones_is_named_and_left_out(tmp_path, table, save, caplog):
    record(tmp_path / "A.wav")
    record(tmp_path / "C.wav")
    save("RIFF", "B.wav")
    save("what macOS leaves on a memory card", "._A.wav")
    recordings = read_recordings(tmp_path, table("A", "B", "C"))
    assert (recordings.names, recordings.positions[:, 0].tolist()) == (["A", "C"], [0, 2])
    assert [record.getMessage().count("B.wav") for record in caplog.records if record.levelname == "WARNING"] == [1]


@pytest.mark.parametrize(
    ("files", "message"),
    [
        (["A.wav", "B.wav", "D.wav"], r"No sensor of .*sensors.csv matches .*D.wav, and no recording matches C"),
        (["A.wav", "A_copy.wav", "B.wav", "C.wav"], "A.wav and .*A_copy.wav both match the sensor 'A'"),
        (["array.wav"], r"array.wav has 1 channel\(s\), but .*sensors.csv has 3 sensors"),
        (["A_20240501_063000.wav", "B_20240501_053000.wav", "C_20240501_053001.wav"], "A_2024.* does not overlap"),
        (["A.wav", "B_20240501_053000.wav", "C_20240501_053001.wav"], "none in the name or metadata of A.wav"),
        ([], "holds no WAV"),
    ],
)
def test_recordings_that_do_not_fit_are_named(tmp_path, table, files, message):
    for name in files:
        record(tmp_path / name)
    with pytest.raises(ValueError, match=message):
        read_recordings(tmp_path, table("A", "B", "C"))


def test_a_stretch_too_long_to_hold_is_refused(tmp_path):
    with pytest.raises(ValueError, match=r"array\.wav as one event.*--window"):
        read_recordings(record(tmp_path / "array.wav", gains=[1, 1])).read(0, 36_000)


def test_start_times_are_read_from_a_field_recorder_s_header(data):
    assert float(read_recordings(data / "formats" / "A101_3.WAV").origin) % 86_400 == pytest.approx(45_660, abs=60)
