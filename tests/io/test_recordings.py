import logging
import os
import pickle
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
import soundfile

from tdoanet.io import read_recordings

RATE = 8000


def test_files_go_to_the_sensors_whose_whole_names_they_hold(tmp_path, table, caplog, record, assert_aligned):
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


def test_recorders_may_have_a_folder_each_and_a_series_of_files(tmp_path, table, record, assert_aligned):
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
def test_channels_match_sensors_by_number_or_else_in_order(tmp_path, table, names, gains, record, assert_aligned):
    recordings = read_recordings(record(tmp_path / "array.wav", gains=[0.1, 0.2, 0.3]), table(*names))
    assert_aligned(recordings, gains=gains)


def test_a_multichannel_recorder_may_have_a_series_of_files(tmp_path, table, record, assert_aligned):
    record(tmp_path / "take1_20240501_053000.wav", 0, 2, gains=[0.1, 0.2, 0.3])
    record(tmp_path / "take2_20240501_053002.wav", 2, 2, gains=[0.1, 0.2, 0.3])
    assert_aligned(read_recordings(tmp_path, table(*"123")), 1.9, 2.1, gains=[0.1, 0.2, 0.3])


def test_a_stereo_file_does_not_stand_in_for_an_unreadable_one(tmp_path, table, save, record):
    record(tmp_path / "A.wav", gains=[1, 1])
    save("RIFF", "B.wav")
    with pytest.raises(ValueError, match=r"1 sensor\(s\) found"):
        read_recordings(tmp_path, table("A", "B"))


def test_the_table_may_name_each_sensor_s_file_and_channel(tmp_path, table, record, assert_aligned):
    record(tmp_path / "left.wav", gains=[0.1, 0.2])
    record(tmp_path / "right.wav", gains=[0.3, 0.4])
    sensors = table("A", "B", "C", file=["right.wav", r"D:\site\left.wav", "right"], channel=[2, 1, 1])
    assert_aligned(read_recordings(tmp_path, sensors), gains=[0.4, 0.1, 0.3])


@pytest.mark.parametrize("starts", [["10", "11.23456"], ["2024-05-01T05:30:00Z", "2024-05-01T07:30:01.23456+02:00"]])
def test_a_start_column_aligns_to_a_fraction_of_a_sample_and_outranks_names(
    tmp_path, table, starts, record, assert_aligned
):
    record(tmp_path / "A_20240501_053000.wav")
    record(tmp_path / "B_20240501_053000.wav", 1.23456)
    assert_aligned(read_recordings(tmp_path, table("A", "B", start=starts)))


def test_rates_lengths_and_channel_counts_may_differ(tmp_path, table, record, assert_aligned):
    record(tmp_path / "A_20240501_053000.wav", 0, 4, rate=44_100)
    record(tmp_path / "B_20240501_053002.wav", 2, 1)
    record(tmp_path / "C_20240501_053001.wav", 1, 5, rate=48_000, gains=[1, 0])
    recordings = read_recordings(tmp_path, table("A", "B", "C"))
    assert (recordings.sample_rate, recordings.spans) == (RATE, [(1, 4)])
    assert_aligned(recordings)
    assert not recordings.read(1, 2)[1].any()
    pieces = np.concatenate([recordings.read(2, 2.123), recordings.read(2.123, 2.5)], 1)
    np.testing.assert_allclose(pieces, recordings.read(2, 2.5), atol=1e-6)


def test_an_unreadable_file_among_good_ones_is_named_and_left_out(tmp_path, table, save, caplog, record):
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
def test_recordings_that_do_not_fit_are_named(tmp_path, table, files, message, record):
    for name in files:
        record(tmp_path / name)
    with pytest.raises(ValueError, match=message):
        read_recordings(tmp_path, table("A", "B", "C"))


def test_a_stretch_too_long_to_hold_is_refused(tmp_path, record):
    with pytest.raises(ValueError, match=r"array\.wav as one event.*--window"):
        read_recordings(record(tmp_path / "array.wav", gains=[1, 1])).read(0, 36_000)


@pytest.mark.parametrize(("suffix", "rate"), [("wav", 8000), ("flac", 8000), ("mp3", 16_000), ("mp3", 44_100)])
def test_threads_and_pickled_copies_read_the_same_samples_in_silence(tmp_path, capfd, suffix, rate):
    rng = np.random.default_rng(0)
    for name in "AB":
        loudness = np.sin(np.arange(1_200_000) / 3000) ** 8  # so that an MP3's frames borrow bits from each other
        soundfile.write(tmp_path / f"{name}.{suffix}", rng.normal(0, 0.1, len(loudness)) * loudness, rate)
    whole = np.stack([soundfile.read(tmp_path / f"{name}.{suffix}", dtype="float32")[0] for name in "AB"])
    recordings, firsts = read_recordings(tmp_path), rng.integers(0, 1_190_000, 24).tolist()
    with ThreadPoolExecutor(4) as pool:
        parts = list(pool.map(lambda first: recordings.read_samples(first, first + 9000), firsts))
    parts.append(pickle.loads(pickle.dumps(recordings)).read_samples(524_000, 533_000))
    np.testing.assert_allclose(parts, [whole[:, first : first + 9000] for first in [*firsts, 524_000]], atol=1e-5)
    os.write(2, b"still open")
    assert capfd.readouterr().err == "still open"


def calibrated(save, *rows, heading="time"):
    return save("\n".join([f"sensor,x,y,{heading},clock_offset,clock_std", "A,0,0,,0,0", *rows]), "calibrated.csv")


@pytest.mark.parametrize("rate", [RATE, 11_025, 8001])
@pytest.mark.parametrize("seed", range(3))
def test_a_clock_s_offset_drift_and_jump_are_taken_off_as_it_is_read(
    tmp_path, save, rate, seed, record, sound, assert_aligned
):
    rng = np.random.default_rng(seed)
    offset, drift, jump = rng.uniform(-0.5, 0.5), rng.uniform(-5e-5, 5e-5), rng.uniform(-0.2, 0.2)
    record(tmp_path / "A.wav", seconds=8)
    reading = np.arange(8 * rate) / rate
    true = (reading - offset - jump * (reading > 4 + offset)) / (1 + drift)
    soundfile.write(tmp_path / "B.wav", sound(true), rate, "FLOAT")
    knots = [
        (1, offset + drift),
        (4, offset + 4 * drift),
        (4, offset + 4 * drift + jump),
        (6, offset + 6 * drift + jump),
    ]
    recordings = read_recordings(tmp_path, calibrated(save, *(f"B,1,0,{at},{ahead},1e-5" for at, ahead in knots)))
    for start, end in [(0.6, 3.7), (4.3, 7.2)]:
        assert_aligned(recordings, start, end, atol=1e-2)  # 0.02 samples, with 8001 Hz as 125 ppm more of drift
    assert recordings.spans == [pytest.approx((max(true[0], 0), min(true[-1], 8)), abs=1e-3)]
    pieces = np.concatenate([recordings.read(3, 3.987), recordings.read(3.987, 5)], 1)
    np.testing.assert_allclose(pieces, recordings.read(3, 5), atol=5e-4)
    np.testing.assert_allclose(recordings.clock_std(2.0), [0, 1e-5])


@pytest.mark.parametrize("times", [("04:30:00Z", "04:31:40Z"), ("05:30:00", "05:31:40")])
def test_dated_clocks_are_looked_up_at_the_files_own_time(tmp_path, save, times, record, assert_aligned):
    record(tmp_path / "A_20240501_053050+0100.wav")
    record(tmp_path / "B_20240501_053050+0100.wav", -0.25)
    rows = (f"B,1,0,2024-05-01T{at},{ahead},0" for at, ahead in zip(times, (0.2499999, 0.2500001), strict=True))
    recordings = read_recordings(tmp_path, calibrated(save, *rows, heading="clock_time"))
    assert_aligned(recordings, atol=1e-3)
    np.testing.assert_allclose(recordings.clocks.knots[1].time, [-50, 50])
    assert recordings.on_clock(np.array([1.5])).item() == "2024-05-01T05:30:51.500000000+01:00"


def test_each_channel_may_have_a_clock_and_an_untied_one_is_silent(tmp_path, save, sound, assert_aligned):
    time = np.arange(3 * RATE) / RATE
    soundfile.write(tmp_path / "array.wav", np.c_[sound(time), sound(time - 3.1e-4), sound(time)], RATE, "FLOAT")
    rows = "B,1,0,,3.1e-4,0", "C,2,0,0,0,0", "C,2,0,1,0,0", "C,2,0,2,0,inf"
    recordings = read_recordings(tmp_path / "array.wav", calibrated(save, *rows))
    assert_aligned(recordings, 0.5, 1)
    assert_aligned(recordings, gains=[1, 1, 0])
