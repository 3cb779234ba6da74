import numpy as np
import pytest
import soundfile

from tdoanet.io import read_events, read_recordings

RAVEN = "Selection\tView\tChannel\tBegin Time (s)\tEnd Time (s)"


@pytest.fixture
def recordings(tmp_path, save):
    """Two recorders, named only by their folders, that each take 10 s of every minute. B's clock is 0.5 s ahead."""
    for name in "AB":
        (tmp_path / "audio" / name).mkdir(parents=True)
        for minute in (30, 31, 32):
            soundfile.write(tmp_path / f"audio/{name}/20240501_05{minute}00.WAV", np.zeros(10_000), 1000)
    return read_recordings(tmp_path / "audio", save("sensor,x,y,clock_offset\nA,0,0,0\nB,1,0,0.5\n", "sensors.csv"))


def raven(rows, *headings):
    lines = [f"{index}\tSpectrogram 1\t1\t{start}\t{start + 1}" for index, (start, *_) in enumerate(rows, 1)]
    rest = ["".join(f"\t{cell}" for cell in row[1:]) for row in rows]
    return "\n".join([RAVEN + "".join(f"\t{heading}" for heading in headings), *map(str.__add__, lines, rest)])


def path(minute, name="A"):
    return rf"D:\audio\{name}\20240501_05{minute}00.WAV"


@pytest.mark.parametrize(
    ("text", "starts"),
    [
        (raven([(2, path(30), 2), (24, path(32), 4)], "Begin Path", "File Offset (s)"), [2, 124]),
        (raven([(2, path(30)), (24, path(32))], "Begin Path"), [2, 124]),
        (raven([(2, path(31)), (14, path(32))], "Begin Path"), [62, 124]),
        (raven([(2, path(30)), (4, path(32))], "Begin Path"), [2, 124]),
        (raven([(13, path(31)), (24, path(32, "B"))], "Begin Path"), [63, 123.5]),
        (raven([(2,), (24,)]), [2, 124]),
        ("INDIR,FOLDER,IN FILE*,OFFSET,DURATION\nD:,B,20240501_053100.WAV,2,1\n", [61.5]),
        (f"filepath,start,end\n{path(31).replace('WAV', 'flac')},2,3\n", [62]),
    ],
)
def test_times_count_through_the_files_and_skip_the_pauses_between_them(save, recordings, text, starts):
    events = read_events(save(text, "table.txt"), recordings)
    assert (events.starts.tolist(), (events.ends - events.starts).tolist()) == (starts, [1] * len(starts))


def test_an_event_knows_the_recorder_on_whose_file_it_was_marked(tmp_path, save, recordings):
    text = f"start,end,file\n2,3,{path(31, 'B')}\n2,3,{path(31)}\n2,3,20240501_053100.WAV\n"
    assert read_events(save(text), recordings).recorder == ["B", "A", None]
    assert read_events(save("start,end\n2,3\n"), recordings).recorder == [None]
    (tmp_path / "B").mkdir()
    events = read_events(save(raven([(2,), (14,)]), "B/20240501_053100.Table.1.selections.txt"), recordings)
    assert (events.recorder, events.starts.tolist()) == (["B", "B"], [61.5, 123.5])


@pytest.mark.parametrize(
    ("name", "text", "message"),
    [
        (
            "table.csv",
            f"start,end,file\n62,63,{path(30)}\n",
            r"line 2: .* 62 s into 20240501_053000.WAV, which is 10 s",
        ),
        ("20240501_053000.BirdNET.results.txt", "61\t64\twren\t0.9\n", "line 1: .* 61 s into"),
        ("table.txt", raven([(2, path(30)), (14, path(32))], "Begin Path"), "File Offset"),
    ],
)
def test_an_event_must_lie_in_the_file_that_it_names(save, recordings, name, text, message):
    with pytest.raises(ValueError, match=message):
        read_events(save(text, name), recordings)
