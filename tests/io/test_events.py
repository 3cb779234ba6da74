import numpy as np
import pytest
import soundfile

from tdoanet.io import read_events, read_recordings

RAVEN = (
    "Selection\tView\tChannel\tBegin Time (s)\tEnd Time (s)\tLow Freq (Hz)\tHigh Freq (Hz)\tAnnotation\n"
    "4\tWaveform 1\t1\t1.25\t2.5\t0\t4000\twren\n"
    "4\tSpectrogram 1\t1\t1.25\t2.5\t1500\t3000\twren\n"
    "4\tSpectrogram 1\t2\t1.25\t2.5\t1500\t3000\twren\n"
    "7\tWaveform 1\t1\t3\t4\t0\t0\tthrush\n"
)
AUDACITY = "1.250000\t2.500000\twren\n\\\t1500.000000\t3000.000000\n3.000000\t4.000000\tthrush\n"
LOCAR = (
    "Station1,Station2,Station3,From,To,F_Low,F_High,Species\n"
    "B,A,NA,1.25,2.5,1500,3000,wren\n,,,,,,,Ignoring a faint one\n,,,3,4,,,thrush\n"
)


@pytest.fixture
def recordings(tmp_path, save):
    for name in ("A_20240501_053000", "B_20240501_053002"):
        soundfile.write(tmp_path / f"{name}.wav", np.zeros(80_000), 8000)
    return read_recordings(tmp_path, save("sensor,x,y\nA,0,0\nB,1,0\n", "sensors.csv"))


@pytest.mark.parametrize(
    ("text", "label"),
    [(RAVEN, "Annotation"), (AUDACITY, "label"), (AUDACITY.replace(".", ","), "label"), (LOCAR, "Species")],
)
def test_each_tool_s_table_gives_times_bands_and_its_other_columns(save, text, label):
    events = read_events(save(text))
    assert (events.starts.tolist(), events.ends.tolist()) == ([1.25, 3], [2.5, 4])
    np.testing.assert_equal(events.bands, [[1500, 3000], [np.nan, np.nan]])
    assert events.columns[label].to_list() == ["wren", "thrush"]


def test_raven_selections_keep_their_numbers(save):
    assert read_events(save(RAVEN)).names == ["4", "7"]


def test_a_locar_row_lists_its_stations(save, recordings):
    assert read_events(save(LOCAR), recordings).sensors == [["B", "A"], []]


def test_an_audacity_label_may_be_any_text_or_nothing(save):
    events = read_events(save('1\t2\tstart\n3\t3\t\n4\t5\t5" bird, far\n'))
    assert (events.ends.tolist(), events.columns["label"].to_list()) == ([2, 3, 5], ["start", None, '5" bird, far'])


def test_birdnet_times_count_from_the_file_that_each_row_names(save, recordings):
    text = "Start (s),End (s),Common name,Confidence,File\n3.0,6.0,Wren,0.80,/data/A_20240501_053000.wav\n"
    events = read_events(save(text + "3.0,6.0,Wren,0.75,C:\\data\\B_20240501_053002.wav\n"), recordings)
    assert events.starts.tolist() == [3, 5]
    assert events.columns["Confidence"].to_list() == ["0.80", "0.75"]


def test_a_table_named_after_a_recording_counts_from_its_start(save, recordings):
    assert read_events(save(RAVEN, "B_20240501_053002.Table.1.selections.txt"), recordings).starts[0] == 3.25


def test_events_may_be_dated(save, recordings):
    events = read_events(save("start,duration\n2024-05-01 05:30:04.5,0.25\n"), recordings)
    assert (events.starts[0], events.ends[0]) == (4.5, 4.75)


@pytest.mark.parametrize(
    ("text", "message"),
    [
        (
            "start,end\n3,4\n60,61\n",
            "table.csv, line 3: start '60' lies outside the recordings, which run from 2 to 10",
        ),
        ("start,end\n4,3\n", "line 2: end '3' makes the event end before it starts"),
        ("start,end,low,high\n3,4,5000,9000\n", r"line 2: the band from 5000 Hz lies above 4000 Hz.*053000\.wav"),
        ("Station1,From,To\nZ,3,4\n", "line 2: Station1 'Z' is not in"),
        ("Station1,From,To\nA,,\n", "line 2: From is empty"),
        ("start,end,file\n3,4,other.wav\n", "line 2: file 'other.wav' is not one of the recordings"),
        ("when,what\n1,wren\n", "no start column"),
    ],
)
def test_mistakes_are_named_by_file_line_and_value(save, recordings, text, message):
    with pytest.raises(ValueError, match=message):
        read_events(save(text), recordings)
