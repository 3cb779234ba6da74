from pathlib import Path

import numpy as np
import pytest
import soundfile

from tdoanet.io import columns, read_events, read_recordings, read_sensors
from tdoanet.io.detections import read_detections
from tdoanet.io.detector_tables import join_events, read_event_tables
from tdoanet.io.exports import DETECTION_EXPORTS, EVENT_EXPORTS

FILE = "B_20240521_063000"
MILLISECONDS = {"101": 120, "102": 7, "103": 45, "104": 250}
TEN_O_CLOCK = 1_714_730_400  # on 3 May 2024


def manual_row(export):
    roles = "; ".join(f"{role}: `{headings}`" for role, headings in export.columns.items())
    rows = f". Only rows whose `{export.rows[0]}` matches `{export.rows[1]}`" if export.rows else ""
    window = f". Rows last {export.window:g} s" if export.window else ""
    return f"| {export.name} | `{export.marks}` | {roles}{rows}{window} |"


@pytest.mark.parametrize("exports", [EVENT_EXPORTS, DETECTION_EXPORTS])
def test_the_manual_lists_the_exports_as_they_are_read(exports):
    table = "\n".join(["| --- | --- | --- |", *map(manual_row, exports), "", ""])
    assert table in (Path(__file__).parents[2] / "docs/exports.md").read_text("utf-8"), f"It should have:\n{table}"


@pytest.fixture
def recordings(tmp_path, save):
    (tmp_path / "audio").mkdir()
    for name in ("A_20240521_053000", "B_20240521_053000", "A_20240521_063000", FILE):
        soundfile.write(tmp_path / f"audio/{name}.wav", np.zeros(100_000), 10_000)
    return read_recordings(tmp_path / "audio", save("sensor,x,y\nA,0,0\nB,1,0\n", "sensors.csv"))


@pytest.mark.parametrize(
    ("name", "text", "score"),
    [
        (f"{FILE}_scores.txt", "2.00\t7.00\tCOYE;0.93\n", 0.93),
        (f"{FILE} labels.txt", "2\t7\tCOYE\n", None),
        ("scores.csv", f"recording,name,start_time,end_time,score\n{FILE},COYE,2,7,0.9\n", 0.9),
        ("p.csv", f"idx,project,filename,window_start,window_end,label,logits\n1,w,x/{FILE}.wav,2,7,COYE,-1.5\n", -1.5),
        ("p.csv", f"idx,dataset_name,source_id,offset,label,logits\n1,w,{FILE}.wav,2,COYE,2\n", 2),
        ("p.csv", f"filename, timestamp_s, label, logit\n{FILE}.wav, 2, COYE, 2\n", 2),
        ("k.csv", f"INDIR,FOLDER,IN FILE,OFFSET,DURATION,TOP1MATCH*,MANUAL ID\nD:,audio,{FILE}.wav,2,5,COYE,\n", None),
        (f"{FILE}.BirdNET.results.csv", "Start (s),End (s),Scientific name,Common name\n2,7,G. trichas,COYE\n", None),
        (f"{FILE}.csv", "TIME,VALUE,DURATION,LABEL\n2.0,0,5.0,COYE\n", None),
        (f"{FILE}.csv", "START,END,EXTENT START,EXTENT END,LABEL\n2.0,7.0,1000,4000,COYE\n", None),
    ],
)
def test_a_detectors_row_lies_in_its_own_file_with_its_label(recordings, save, name, text, score):
    events = read_events(save(text, name), recordings)
    assert (events.starts.tolist(), events.ends.tolist(), events.recorder) == ([3602], [3607], ["B"])
    assert events.columns[events.labels[0]].to_list() == ["COYE"]
    assert (events.confidence and events.confidence.item()) == score
    np.testing.assert_array_equal(events.bands[0], [1000, 4000] if "EXTENT" in text else np.nan)


def test_only_a_single_table_that_names_no_file_counts_from_time_zero(recordings, save):
    paths = [save("2\t7\tCOYE\n", f"export_{number}.txt") for number in (1, 2)]
    assert read_event_tables(paths[0], recordings)[0].starts.tolist() == [2]
    with pytest.raises(ValueError, match=r"export_1\.txt does not say which recording"):
        read_event_tables(paths, recordings)


@pytest.mark.parametrize("name", ["B_20240521_073000_scores.txt", "20240521_073000.txt"])
def test_the_table_of_a_recording_that_was_not_given_is_refused(recordings, save, name):
    with pytest.raises(ValueError, match="none of that name was given"):
        read_events(save("2\t7\tCOYE\n", name), recordings)


def test_a_folder_may_mix_detectors_and_hold_other_files(recordings, save, tmp_path, caplog):
    save("2\t7\tCOYE;0.9\n", "A_20240521_063000_scores.txt")
    save("START (S),END (S),COMMON NAME,CONFIDENCE\n2,7,Wren,0.5\n", f"{FILE}.BirdNET.results.csv")
    save("Parameter,Value\nModel,birdnet\n", "birdnet.analyze-params.csv")
    save("event,start,end,status,ellipse_major,x\n1,2,3,ok,1,1\n", "calls.csv")
    save("Cards were changed,\non Monday, in rain, late\n", "notes.txt")
    events = join_events(read_event_tables(tmp_path, recordings))
    assert (events.columns[events.labels[0]].to_list(), events.confidence.tolist()) == (["COYE", "Wren"], [0.9, 0.5])
    assert [record.message.split(". ")[0].split(": ")[1] for record in caplog.records if record.levelno > 20] == [
        "notes.txt"
    ]


FATHOM = (
    "VEMCO DATA LOG,2.0.0,x\nRECORD TYPE,FIELD,FIELD\nTEMP_DESC,Device Time (UTC),Time,Model,Serial Number,Ambient\n"
    "DET_DESC,Device Time (UTC),Time,Model,Serial Number,Channel,Detection Type,Full ID,ID,Station Name\n"
    "TEMP,2024-05-03 09:00:00,2024-05-03 05:00:00,VR2Tx,{own},19.4\nCFG,1,2,3,4,5,6,7,8,9,10,11,12\n"
    "DET,2024-05-03 10:00:00.{ms:03},2024-05-03 06:00:00.{ms:03},VR2Tx,{own},1,PPM,A69-77,77,\n"
)
ATS = (
    "Site Name: Dam,1,2\nSerial Number: {own}\n\n   , SiteName,,, DateTime, TagCode, Tilt, Temp\n\n"
    "0 0B,Dam,1,2, 05/03/2024 09:56:19  , Old Clock, 87, 27.4, \nFile End: 05/03/2024 09:56:26\n"
    "C 00,Dam,1,2, 05/03/2024 10:00:00.{ms:03}000, G72000077, 41, 26.0, \n"
)
TEKNOLOGIC = (
    "Serial Number:{own}\nDetection,Serial Number,Date Time,TagCode,Temp,valid\n"
    " -,15-{own},05/03/2024 09:00:00.122393,G72ffffff, 23.9, -99\n"
    "28{ms},15-{own},05/03/2024 10:00:00.{ms:03}000,G72000077, 23.9, 1\n"
)
VUE = (
    "Date and Time (UTC),Receiver,Transmitter,Station Name,Latitude,Longitude\n2024-05-03 10:00:00.{ms:03},VR2W-{own},"
)


@pytest.mark.parametrize(
    "text",
    [
        FATHOM,
        ATS,
        TEKNOLOGIC,
        VUE + "A69-77,,+0,+0\n",
        VUE + "A69-77,Pier {ms},+0,+0\n",
        VUE.replace("VR2W-{own}", "VR2W-9{ms}") + "A69-77,{own},+0,+0\n",
        "Date and Time (UTC),Unix Timestamp (UTC),ID,Protocol,Receiver\n2024-05-03T10:00:00.{ms:03}Z,0,77,R64K,{own}\n",
        "Date and Time (UTC),TBR Serial Number,Millisecond,CodeType,Id\n2024-05-03 10:00:00,{own},{ms},R64K,77\n",
        "Date and Time (UTC),TBR Serial Number,Millisecond,CodeType,Id\n45415.416666666,{own},{ms},R64K,77\n",
        "detection_timestamp_utc,transmitter_id,receiver_sn,station\n2024-05-03 10:00:00.{ms:03},77,{own},TTB-{ms}\n",
        "station,receiver,tagName,dateCollectedUTC\nHFX{ms},{own},A69-77,2024-05-03 10:00:00.{ms:03}\n",
        "time;tag\n03.05.2024 10:00:00,{ms:03};77\n",
        "Date (mdy),Time,tag\n5/3/24,10:00:00.{ms:03} AM,77\n",
    ],
)
def test_a_folder_of_receivers_logs_gives_their_ping(tmp_path, save, text):
    for own, ms in MILLISECONDS.items():
        save(text.format(own=own, ms=ms), f"log {own} 2024-05-22 090000.csv")
    sensors = read_sensors(save("sensor,x,y\n101,0,0\n102,500,0\n103,0,500\n104,500,500\n", "sensors.csv"))
    arrivals = read_detections(tmp_path, sensors, speed=1480)
    assert arrivals.tags.item().endswith("77")
    seconds = arrivals.times + arrivals.origin_seconds[:, None] - TEN_O_CLOCK
    np.testing.assert_allclose(seconds, [[ms / 1000 for ms in MILLISECONDS.values()]], atol=1e-6)


def test_a_bad_cell_among_several_logs_is_named_by_its_own_file(save):
    paths = [save(f"time,receiver,tag\n1.5,A,7\n\n{time},B,7\n", f"{time}.csv") for time in ("2.5", "soon")]
    with pytest.raises(ValueError, match=r"soon\.csv, line 4: time 'soon'"):
        read_detections(paths, read_sensors(save("sensor,x,y\nA,0,0\nB,1,0\n")), speed=1480)


def test_named_columns_outrank_the_usual_headings_and_may_carry_a_unit(save):
    path = save("Funde\nName;Gerät;x;Rechts;Hoch (ft)\nalt;A;9;100;10\nneu;B;9;300;20\n")
    with pytest.raises(ValueError, match="--column ROLE=HEADING"):
        read_sensors(path)
    with columns(["sensor=gerät", "x_cm=Rechts", "y=Hoch"]):
        sensors = read_sensors(path)
    assert sensors.names == ["A", "B"]
    np.testing.assert_allclose(sensors.positions, [[1, 3.048], [3, 6.096]])
