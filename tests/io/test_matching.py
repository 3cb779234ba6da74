import pytest

from tdoanet.io import read_recordings


def track_list(*names):
    tracks = "".join(
        f"<TRACK><INTERLEAVE_INDEX>{index}</INTERLEAVE_INDEX><NAME>{name}</NAME></TRACK>"
        for index, name in enumerate(names, 1)
    )
    return {"iXML": f'<?xml version="1.0"?><BWFXML><TRACK_LIST>{tracks}</TRACK_LIST></BWFXML>\0'.encode()}


@pytest.mark.parametrize(
    ("names", "channels"),
    [
        (["Mic 3", "Mic 1", "mic2"], [3, 1, 2]),
        (["ch03", "ch01"], [3, 1]),
        (["H2", "H0", "H1"], [3, 1, 2]),
        (["Array 7 mic 2", "Array 7 mic 3"], [2, 3]),
        (["H9", "H5", "H7"], [1, 2, 3]),
        (["N3", "S1", "W2"], [1, 2, 3]),
    ],
)
def test_names_that_carry_a_channel_s_number_match_that_channel(
    tmp_path, table, names, channels, record, assert_aligned
):
    recordings = read_recordings(record(tmp_path / "array.wav", gains=[0.1, 0.2, 0.3]), table(*names))
    assert_aligned(recordings, gains=[0.1 * channel for channel in channels])


@pytest.mark.parametrize(
    ("tracks", "names", "channels"),
    [
        (["MixL", "MixR", "Tr1", "Tr2", "Tr3"], None, [3, 4, 5]),
        (["MixL", "MixR", "Tr1", "Tr2", "Tr3"], "312", [5, 3, 4]),
        (["MixL", "MixR", "Tr1", "Tr2", "Tr3"], "345", [3, 4, 5]),
        (["TrL", "TrR", "Tr1", "Tr3", "Tr4"], "431", [5, 4, 3]),
        (["Oak", "Ash", "Mixed wood", "Mix L", "Mix R"], "ABC", [1, 2, 3]),
        (["Mix L", "Mix R", "Oak", "Ash", "Elm"], ["elm", "oak"], [5, 3]),
    ],
)
def test_a_track_list_names_the_channels_and_its_mix_is_left_out(
    tmp_path, table, tracks, names, channels, record, assert_aligned
):
    path = record(tmp_path / "take.wav", gains=[0.1, 0.2, 0.3, 0.4, 0.5], chunks=track_list(*tracks))
    assert_aligned(read_recordings(path, names and table(*names)), gains=[0.1 * channel for channel in channels])


def test_a_file_column_may_hold_how_the_names_begin(tmp_path, table, record, assert_aligned):
    for channel in (1, 10):
        for second in (0, 3):
            record(tmp_path / f"REC9.{channel}.20240501T05300{second}Z.wav", second, gains=[channel / 10])
    for ending in ("", "."):
        sensors = table("near", "far", file=[f"REC9.10{ending}", f"rec9.1{ending}"])
        assert_aligned(read_recordings(tmp_path, sensors), 2, 4, gains=[1, 0.1])


def test_a_file_for_each_channel_matches_the_name_with_its_number(tmp_path, table, record, assert_aligned):
    for channel in (1, 2, 3):
        record(tmp_path / f"ZOOM0007_Tr{channel}.WAV", gains=[channel / 10])
    assert_aligned(read_recordings(tmp_path, table("Mic 3", "Mic 1", "Mic 2")), gains=[0.3, 0.1, 0.2])
