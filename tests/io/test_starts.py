import struct
from datetime import UTC, datetime

import numpy as np
import pytest
import soundfile

from tdoanet.io import read_recordings

RATE = 8000
ORIGIN = datetime(2024, 5, 1, 5, 30, tzinfo=UTC).timestamp()


def bext(samples_since_midnight, date="2024-05-01", created="05:30:00"):
    return {"bext": struct.pack("<320x10s8sQ256x", date.encode(), created.encode(), samples_since_midnight)}


def audiomoth(time, zone=""):
    return {"comment": f"Recorded at {time} 01/05/2024 {zone}by AudioMoth 24F319055FDF2F5B at gain setting 2"}


def guano(stamp):
    return {"chunks": {"guan": f"GUANO|Version:1.0\nOriginal Timestamp: 1\nTimestamp:{stamp}\nTE:1".encode()}}


def wamd(stamp):
    fields = [(0, b"\1\0"), (1, b"SM4"), (5, stamp.encode()), (0x14, b"WGS84,1.0,N,2.0,E")]
    return {"chunks": {"wamd": b"".join(struct.pack("<HI", key, len(value)) + value for key, value in fields)}}


@pytest.mark.parametrize(
    ("name", "metadata", "late"),
    [
        ("B_20240501_053001.250", {}, 1.25),
        ("B_20240501_053001,25", {}, 1.25),
        ("B_20240501_053001_250", {}, 1.25),
        ("B_2024-05-01-05-30-01-250", {}, 1.25),
        ("B_20240501_053001_250125", {}, 1.250125),
        ("20240501053001250_B", {}, 1.25),
        ("B_0+1_20240501$053001", {}, 1),
        ("B_2024-05-01T07-30-01.25+0200", {}, 1.25),
        ("B_20240501T020001-0330_dawn [+44.72053-062.80072]", {}, 1),
        ("B/S20240501T153001250125+1000_E20240501T153004250125+1000_-10.0000+020.0000", {}, 1.250125),
        ("B/67416073.240501053001", {}, 1),
        ("B_240501-053001", {}, 1),
        ("B_20240501_013001(-0400)", {}, 1),
        ("B/6631D359", {}, 1),
        ("B", audiomoth("05:30:01"), 1),
        ("B", audiomoth("05:30:01", "(UTC) "), 1),
        ("B/20240501_063001", audiomoth("06:30:01", "(UTC+1) "), 1),
        ("B/020001", audiomoth("02:00:01", "(UTC-3:30) "), 1),
        ("B/20240501_063001_250", audiomoth("06:30:01", "(UTC+1) "), 1.25),
        ("B_20240501_053001", guano("2024-05-01T05:30:01.250125Z"), 1.250125),
        ("B_20240501_013001", guano(" 2024-05-01 01:30:01.25-4:00"), 1.25),
        ("B_20240501_153001", wamd("2024-05-01 15:30:01.250+10:00"), 1.25),
        ("B", {"comment": 'opso_metadata{"recording_start_time": "2024-05-01T05:30:01.250000+00:00"}'}, 1.25),
        ("B", {"chunks": bext(19_801 * RATE + 4321, "2024:05:01")}, 1 + 4321 / RATE),
        ("B_20240501_053001", {"chunks": bext(19_801 * RATE + 4321)}, 1 + 4321 / RATE),
        ("B", {"date": "2024-05-01T05:30:01.5Z"}, 1.5),
    ],
)
def test_each_recorder_s_start_is_read(tmp_path, table, name, metadata, late, record, assert_aligned):
    record(tmp_path / "A_20240501_053000Z.wav")
    record(tmp_path / f"{name}.WAV", late, **metadata)
    recordings = read_recordings(tmp_path, table("A", "B"))
    assert recordings.origin == ORIGIN
    assert_aligned(recordings)


def test_frontier_labs_keeps_the_start_among_a_flac_file_s_comments(tmp_path, table, record, assert_aligned):
    record(tmp_path / "A_20240501_053000Z.wav")
    field = "RecordingStart=2024-05-01T15:30:01+1000"
    path = record(tmp_path / "B.flac", 1, title=field[len("title=") :])
    path.write_bytes(path.read_bytes().replace(f"title={field[6:]}".encode(), field.encode()))
    assert_aligned(read_recordings(tmp_path, table("A", "B")))


def test_frontier_labs_end_stamp_gives_the_true_sample_rate(tmp_path, table, record, sound, assert_aligned):
    record(tmp_path / "A_20240501_053000Z.wav")
    path = tmp_path / "B_S20240501T053000.000000+0000_E20240501T053003.000120+0000.wav"
    soundfile.write(path, sound(np.arange(3 * RATE) / RATE * 3.00012 / 3), RATE, "FLOAT")
    assert_aligned(read_recordings(tmp_path, table("A", "B")), atol=5e-3)


@pytest.mark.parametrize("written", ["2024-05-01T05:30:01", "5/1/2024 5:30:01 AM"])
def test_a_soundtrap_s_log_gives_the_microseconds(tmp_path, table, save, written, record, assert_aligned):
    record(tmp_path / "5101.240501053000.wav")
    record(tmp_path / "5102.240501053001.wav", 1.025125)
    facts = [(3, f'SamplingStartTimeUTC="{written}"'), (3, 'SamplingStartTimeSubS="25125 us"')]
    events = "".join(
        f'<PROC_EVENT ID="{stream}"><WavFileHandler {fact}/></PROC_EVENT>'
        for stream, fact in [*facts, (7, 'SamplingStartTimeSubS="9 us"')]
    )
    save(f'<ST><CFG ID="3" FTYPE="wav"><SUFFIX> wav </SUFFIX></CFG>{events}</ST>', "5102.240501053001.log.xml")
    assert_aligned(read_recordings(tmp_path, table("5101", "5102")))


def test_a_name_without_a_zone_is_in_that_of_the_other_files(tmp_path, table, record, assert_aligned):
    record(tmp_path / "A/20240501_063000.WAV", **audiomoth("06:30:00", "(UTC+1) "))
    record(tmp_path / "B_20240501_063001.wav", 1)
    recordings = read_recordings(tmp_path, table("A", "B"))
    assert recordings.origin == ORIGIN
    assert_aligned(recordings)
    record(tmp_path / "C_20240501_053000Z.wav")
    with pytest.raises(ValueError, match=r"several time zones, and B_20240501_063001\.wav"):
        read_recordings(tmp_path, table("A", "B", "C"))


def test_metadata_that_a_splitter_copied_to_every_part_is_no_start(tmp_path, table, record):
    for name in "AB":
        for minute in (30, 45):
            record(tmp_path / f"{name}_20240501_05{minute}00.wav", **audiomoth("05:30:00", "(UTC) "))
    assert read_recordings(tmp_path, table("A", "B")).spans == [(0, 3), (900, 903)]


def test_timecode_outranks_names_from_which_it_keeps_one_distance(tmp_path, table, record, assert_aligned):
    for name, offset in [("A", 0), ("B", 4321)]:
        record(tmp_path / f"{name}_20240501_053000.wav", offset / RATE, chunks=bext(19_853 * RATE + offset))
    assert_aligned(read_recordings(tmp_path, table("A", "B")))


def test_tracks_exported_one_after_another_stay_together(tmp_path, table, record, assert_aligned):
    for name, created in [("A", "10:00:00"), ("B", "10:00:01")]:
        record(tmp_path / f"{name}.wav", chunks=bext(0, created=created))
    assert_aligned(read_recordings(tmp_path, table("A", "B")))


@pytest.mark.parametrize(
    ("files", "names"),
    [
        (["20240501_053000_101", "20240501_053000_250"], ["101", "250"]),
        (["A_20240501_053000_01", "B_20240501_053000_02"], "AB"),
        (["A_S4A012345", "B_S4A053001"], "AB"),
        (["120000_take", "130000_take"], ["120000", "130000"]),
        (["A_08-03-2025_05-10-00", "B_08-03-2025_05-10-00"], "AB"),
    ],
)
def test_other_numbers_in_names_are_no_times(tmp_path, table, files, names, record, assert_aligned):
    assert_aligned(read_recordings([record(tmp_path / f"{name}.wav") for name in files], table(*names)))


def test_numbers_that_count_a_recorder_s_files_are_no_fractions(tmp_path, table, record, assert_aligned):
    for name, first in [("A", 1), ("B", 117)]:
        for index in range(2):
            record(tmp_path / f"{name}_20240501_0530{index}0_{first + index:03}.wav", 10 * index)
    assert_aligned(read_recordings(tmp_path, table("A", "B")), 11, 12)


@pytest.mark.parametrize(
    "endings",
    [
        ("08-03-2025_05-10-00", "08-03-2025_05-10-01"),
        ("051000", "051001"),
        ("1741410600", "1741410601"),
        ("1741410600.25", "1741410600.75"),
        ("5h10m00s", "5h10m01s"),
        ("Mar8 5.10.00", "Mar8 5.10.01"),
        ("20250308_0510", "20250308_0511"),
        ("20250308_051000_25", "20250308_051000_70"),
        ("20250308_051000_001", "20250308_051000_002"),
    ],
)
def test_names_that_differ_in_a_time_that_is_not_understood_are_refused(
    tmp_path, table, endings, record, assert_aligned
):
    paths = [record(tmp_path / f"{name}_{ending}.wav") for name, ending in zip("AB", endings, strict=True)]
    for sensors in (table("A", "B"), None):
        with pytest.raises(ValueError, match="start column"):
            read_recordings(paths, sensors)
    assert_aligned(read_recordings(paths, table("A", "B", start=[0, 0])))


def test_start_times_are_read_from_a_field_recorder_s_header(data):
    assert float(read_recordings(data / "formats" / "A101_3.WAV").origin) % 86_400 == pytest.approx(45_660, abs=60)
