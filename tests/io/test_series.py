import pytest

from tdoanet.io import read_recordings


@pytest.mark.parametrize("rounded", [int, round])
def test_a_gapless_recording_is_joined_although_its_names_are_rounded(tmp_path, table, rounded, record, assert_aligned):
    record(tmp_path / "A_20240501_053000.wav", 0, 12)
    for start, seconds in [(0.0, 2.7), (2.7, 3.1), (5.8, 2.4), (8.2, 3)]:
        record(tmp_path / f"B_20240501_0530{rounded(start):02}.wav", start, seconds, rate=10_000)
    recordings = read_recordings(tmp_path, table("A", "B"))
    assert recordings.spans == [pytest.approx((0, 11.2))]
    assert_aligned(recordings, 0.1, 11.1)


def test_pauses_that_add_up_are_kept(tmp_path, table, record, assert_aligned):
    record(tmp_path / "A_20240501_053000.wav", 0, 12)
    for start in (0, 3, 6, 9):
        record(tmp_path / f"B_20240501_0530{start:02}.wav", start, 2.5)
    recordings = read_recordings(tmp_path, table("A", "B"))
    assert recordings.spans == [(0, 2.5), (3, 5.5), (6, 8.5), (9, 11.5)]
    assert_aligned(recordings, 9, 11.5)


def test_an_audiomoth_starts_each_file_on_its_stamp(tmp_path, table, record, assert_aligned):
    record(tmp_path / "A_20240501_053000.wav", 0, 6)
    for start in (0, 3):
        comment = f"Recorded at 05:30:0{start} 01/05/2024 (UTC) by AudioMoth 24F319055FDF2F5B"
        record(tmp_path / f"B/20240501_05300{start}.WAV", start, 2.9, comment=comment)
    assert_aligned(read_recordings(tmp_path, table("A", "B")), 3, 5.9)
