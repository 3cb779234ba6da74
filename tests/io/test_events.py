import pickle

import numpy as np
import polars as pl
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
        ("IN FILE,OFFSET,DURATION\na.wav,,3\n", "line 2: OFFSET is empty"),
        ("when,what\n1,wren\n", "no start column"),
    ],
)
def test_mistakes_are_named_by_file_line_and_value(save, recordings, text, message):
    with pytest.raises(ValueError, match=message):
        read_events(save(text), recordings)


def test_labels_keep_their_quotation_marks_and_rows_are_never_merged(save):
    labels = ['"teacher" song', '"', '"', "robin"]
    audacity = "".join(f"1\t2\t{label}\n" for label in labels)
    raven = RAVEN.split("\n")[0] + "".join(f"\n1\tSpectrogram 1\t1\t1\t2\t0\t9\t{label}" for label in labels)
    assert read_events(save(audacity)).columns["label"].to_list() == labels
    assert read_events(save(raven)).columns["Annotation"].to_list() == labels


BIRDNET = {
    "Common name": "Start (s),End (s),Scientific name,Common name,Confidence,File\n3.0,6.0,Troglodytes,Wren,0.8,{}\n",
    "common_name": "filepath,start,end,scientific_name,common_name,confidence,lat,lon\n{},3.0,6.0,T,Wren,0.8,-1,-1",
    "TOP1MATCH": "INDIR,FOLDER,IN FILE,OFFSET,DURATION,TOP1MATCH,TOP1DIST\n/data,,{},3.0,3.0,Wren,0.8\n",
    "Common Name": "Selection\tView\tChannel\tBegin Time (s)\tEnd Time (s)\tCommon Name\tSpecies Code\tBegin Path\t"
    "File Offset (s)\n1\tSpectrogram 1\t1\t0\t3\tnocall\tnocall\tA.wav\t0\n"
    "2\tSpectrogram 1\t1\t13\t16\tWren\tw\t{}\t3\n",
    "label": "3.0\t6.0\tWren\t0.8\n",
}


@pytest.mark.parametrize(("label", "text"), BIRDNET.items())
def test_every_output_of_birdnet_is_read(save, recordings, label, text):
    table = save(text.format("B_20240501_053002.wav"), "B_20240501_053002.BirdNET.results.txt")
    events = read_events(table, recordings)
    assert (events.starts.tolist(), events.ends.tolist(), events.recorder) == ([5], [8], ["B"])
    assert pickle.loads(pickle.dumps(events)).columns[label].to_list() == ["Wren"]


def test_parquet_and_tables_joined_end_to_end_are_read(tmp_path, save):
    pl.DataFrame({"Start (s)": [3.0], "End (s)": [6.0], "Common name": "Wren"}).write_parquet(tmp_path / "all.parquet")
    assert read_events(tmp_path / "all.parquet").ends.tolist() == [6]
    assert read_events(save(2 * BIRDNET["Common name"])).starts.tolist() == [3, 3]


@pytest.mark.parametrize("text", ["", "Start (s),End (s),Common name\n", BIRDNET["Common Name"].rsplit("\n", 2)[0]])
def test_a_detector_that_found_nothing_gives_no_events(save, recordings, text):
    events = read_events(save(text), recordings)
    assert (events.names, events.bands.shape, events.recorder) == ([], (0, 2), [])


def test_an_offset_is_an_end_after_an_onset_and_kaleidoscope_measures_bats_in_kilohertz(save):
    assert read_events(save("onset,offset,duration\n1,3,2\n")).ends.tolist() == [3]
    bats = read_events(save("IN FILE,OFFSET,DURATION,Fc,Fmax,Fmin\na.wav,1,3,45,70,44\n"))
    assert (bats.ends.tolist(), bats.bands.tolist()) == ([4], [[44_000, 70_000]])


def test_dates_without_a_zone_are_in_that_of_the_recordings(tmp_path, save):
    for name in "AB":
        soundfile.write(tmp_path / f"{name}_20240501_053000+0200.wav", np.zeros(80_000), 8000)
    for start in ("05:30:04", "03:30:04Z"):
        assert read_events(save(f"start,duration\n2024-05-01T{start},1\n"), read_recordings(tmp_path)).starts == [4]
