import pickle

import numpy as np
import pytest

from tdoanet.io import read_arrivals, read_sensors, slots

SENSORS = "sensor,x,y\nA,0,0\nB,10,0\nRidge_N,0,10\n"


@pytest.fixture
def sensors(save):
    return save(SENSORS, "sensors.csv")


@pytest.mark.parametrize(
    "text",
    [
        "event,sensor,time\n01,A,5\n02,Ridge_N,9\n01,Ridge_N,5.002\n01,B,5.001\n02,A,9.004\n",
        "Sensor;Time_ms;Event\nA;5000;01\nB;5001,0;01\nRidge_N;5002;01\nRidge_N;9000;02\nA;9004;02\nB;;02\nA;9004;02\n",
        "event,A,B,Ridge_N\n01,5,5.001,5.002\n02,9.004,,9\n",
        "Field notes\nevent,Ridge_N (ms),time_B_ms,A_ms,snr_A,who\n01,5002,5001,5000,31,me\n02,9000,NA,9004,28,me\n",
        "event,A,B,Ridge_N\n01,23:00:05,23:00:05.001,23:00:05.002\n02,23:00:09.004,,23:00:09\n",
    ],
)
def test_every_layout_gives_the_same_arrivals(save, sensors, text):
    table = read_arrivals(save(text), sensors)
    times = table.times[:, np.argsort(table.slots[0])]
    assert table.events.to_list() == ["01", "02"]
    np.testing.assert_allclose(times - times[:, :1], [[0, 0.001, 0.002], [0, np.nan, -0.004]], atol=1e-15)
    assert table.sensors[np.argsort(table.slots[0])].tolist() == [[0, 0], [10, 0], [0, 10]]


@pytest.mark.parametrize("form", ["1700000000{:09}", "1700000000.{:09}", "2023-11-14T22:13:20.{:09}Z"])
def test_nanoseconds_survive_a_clock_that_counts_from_1970(save, sensors, form):
    rows = "".join(f"{name},{form.format(time)}\n" for name, time in [("A", 1), ("B", 34), ("Ridge_N", 999_999_998)])
    times = read_arrivals(save("sensor,time\n" + rows), sensors).times
    np.testing.assert_allclose(times, [[0, 33e-9, 0.999999997]], rtol=1e-15)


def test_positions_and_temperature_may_stand_in_the_rows_and_differ_between_events(save):
    table = read_arrivals(
        save("event,sensor,time,x,y,temperature\n1,A,0,0,0,0\n1,B,1,5,0,\n2,A,0,1,1,19\n2,C,2,7,7,21\n")
    )
    assert table.sensors.tolist() == [[[0, 0], [5, 0]], [[1, 1], [7, 7]]]
    assert [[table.names[slot] for slot in event] for event in table.slots] == [["A", "B"], ["A", "C"]]
    np.testing.assert_allclose(table.speed, [331.3, 343.2], atol=0.02)


def test_an_event_is_only_as_wide_as_the_sensors_that_heard_it(save):
    network = save("sensor,x,y\n" + "".join(f"S{index},{index},0\n" for index in range(500)), "network.csv")
    rows = "".join(f"{event},S{event + step},{step}\n" for event in range(400) for step in range(4))
    table = read_arrivals(save("event,sensor,time\n" + rows), network)
    assert table.times.shape == (400, 4)
    assert table.sensors[399, :, 0].tolist() == [399, 400, 401, 402]


@pytest.mark.parametrize(
    "names", [("A", "B", "Ridge_N"), ("1", "2", "3"), ("A_20240501_053000", "B_20240501_053000", "Ridge_N_take2")]
)
def test_pairs_keep_their_order_and_drop_invalid_delays(save, sensors, names):
    text = "event,first,second,delay_ms,std,valid\n1,{1},{0},2,0.5,true\n1,{0},{2},3,0.25,TRUE\n1,{1},{2},9,1,false\n"
    table = read_arrivals(save(text.format(*names)), sensors)
    assert table.pairs.tolist() == [[0, 2], [1, 0], [1, 2]]
    np.testing.assert_allclose(table.delays, [[0.003, 0.002, np.nan]])
    np.testing.assert_allclose(table.std, [[0.25, 0.5, np.nan]])


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("event,sensor,time\n1,A,0\n1,Z,1\n", r"table.csv, line 3: sensor 'Z' is not in .*sensors.csv"),
        ("event,sensor,time\n1,A,0\n1,B,soon\n", "line 3: time 'soon' is not a number"),
        ("event,sensor,time\n1,A,0\n1,A,1\n", "line 3: sensor 'A' has another time for this event on line 2"),
        ("event,A,B,Z\n1,5.0,5.2,5.1\n", "line 2: Z '5.1' looks like an arrival, but .* has no such sensor"),
        ("event,A,B\n1,0,1\n1,2,3\n", "line 3: event '1' has an earlier row"),
        ("first,second,delay\nA,Z,1\n", "line 2: second 'Z' is not in"),
        ("first,second,delay\nA,A,1\n", "line 2: second 'A' is the first sensor too"),
        ("first,second,delay\nA,B,1\nA,B,2\n", "line 3.*another delay.*column headed event"),
        ("sensor,time,temperature\nA,0,293\n", "line 2: temperature '293' is no temperature"),
        ("event,sensor,time,speed\n1,A,0,343\n2,A,0,\n", "line 3: speed is empty, but its event needs one"),
        ("who,when\nme,1\n", "no arrivals.*'who, when'"),
    ],
)
def test_mistakes_are_named_by_file_line_and_value(save, sensors, text, message):
    with pytest.raises(ValueError, match=message):
        read_arrivals(save(text), sensors)


def test_two_positions_for_a_sensor_in_one_event_are_refused(save):
    with pytest.raises(ValueError, match="line 3: sensor 'A' has another position on line 2"):
        read_arrivals(save("event,sensor,time,x,y\n1,A,0,0,0\n1,A,0,0,1\n"))


def test_a_table_too_wide_for_its_length_is_refused(save, sensors, monkeypatch):
    monkeypatch.setattr(slots, "MAX_CELLS", 3)
    with pytest.raises(ValueError, match="2 events with up to 2 measurements"):
        read_arrivals(save("event,sensor,time\n1,A,0\n1,B,0\n2,A,0\n"), sensors)


@pytest.mark.parametrize(
    "headings", ["tA,tB,tC", "time_A,time_B,time_C", "sensor_A,sensor_B,sensor_C", "A_toa,toa_b,T_C (s)"]
)
def test_a_column_may_name_its_sensor_beside_a_word_for_time(save, headings):
    table = read_arrivals(save(f"{headings}\n1,2,4\n"), save("name,x,y\nA,0,0\nB,1,0\nC,0,1\n", "sensors.csv"))
    assert table.times.tolist() == [[0, 1, 3]]


def test_no_row_is_taken_for_a_remark_or_for_units(save, sensors):
    text = "event,A,B\nm,NA,NA\n# checked on 1 May\n# 1,0,1\n#2,0,2\n# a note,,\n#3,,\n# 4,,7\n# seen, twice\n"
    assert read_arrivals(save(text), sensors).events.to_list() == ["m", "# 1", "#2", "#3", "# 4"]
    assert read_arrivals(save("event,sensor,time,x,y\nshot,C,,0,0\nshot,F,1,1,1\n")).names == ["C", "F"]
    kelvin = save("name,x,y\nK,0,0\nA,1,0\n", "kelvin.csv")
    assert read_arrivals(save("event,sensor,time\nlost,K,\nshot,A,1\n"), kelvin).events.to_list() == ["lost", "shot"]


@pytest.mark.parametrize(
    ("text", "names"),
    [("x,y,time\n5,0,1\n0,5,3\n", ["1", "2"]), ("id,x,y,time\nP,5,0,1\nQ,0,5,3\n", ["P", "Q"])],
)
def test_rows_with_a_place_and_a_time_need_no_sensor_column(save, text, names):
    table = read_arrivals(save(text))
    assert (table.names, table.times.tolist(), table.sensors.tolist()) == (names, [[0, 2]], [[[5, 0], [0, 5]]])


@pytest.mark.parametrize(
    ("heading", "first", "second", "emitted"),
    [
        ("time", "5.1", "5.35", "4.6"),
        ("time_ms", "5100", "5350", "4600.0"),
        ("time", "1700000000.000000001", "1700000000.250000001", "1699999999.500000001000"),
        ("time", "1700000000000000001", "1700000000250000001", "1699999999500000001.000"),
        ("time", "2024-05-01T00:00:00.1Z", "2024-05-01T00:00:00.35Z", "2024-04-30T23:59:59.600000000Z"),
        ("time", "2024-05-01 05:30:01-0330", "2024-05-01T09:00:01.25Z", "2024-05-01T05:30:00.500000000-03:30"),
        ("time", "2024-05-01_05-30-01.5", "20240501T053001_750", "2024-05-01T05:30:01.000000000"),
        ("time", "23:59:59.9", "00:00:00.15", "23:59:59.400000000"),
        ("time", "00:00:00.1", "00:00:00.35", "23:59:59.600000000"),
    ],
)
@pytest.mark.parametrize("layout", ["sensor,{}\nA,{}\nB,{}\n", "A_{0},B_{0}\n{1},{2}\n"])
def test_a_time_is_written_back_on_the_table_s_clock(save, sensors, layout, heading, first, second, emitted):
    table = read_arrivals(save(layout.format(heading, first, second)), sensors)
    assert table.times.tolist() == [[0, 0.25]]
    assert table.on_clock(np.array([-0.5])).to_frame().write_csv() == f"time\n{emitted}\n"
    assert table.on_clock(np.array([np.nan])).item() is None


@pytest.mark.parametrize("bits", [32, 40, 64])
def test_ticks_are_compared_the_short_way_round_their_counter(save, sensors, bits):
    rate, text = 63.8976e9, f"event,sensor,ticks\n1,A,{2**bits - 100}\n1,B,380\n2,A,7\n2,B,{2**bits - 1}\n"
    table = read_arrivals(save(text), sensors, tick_rate=rate, tick_bits=bits)
    np.testing.assert_allclose(table.times * rate, [[0, 480], [0, -8]], atol=1e-3)
    assert table.on_clock(np.array([150, -10]) / rate).to_list() == [50, 2**bits - 3]
    with pytest.raises(ValueError, match="--tick-rate"):
        read_arrivals(save(text), sensors)
    with pytest.raises(ValueError, match=r"line 2.*more than --tick-bits"):
        read_arrivals(save(text), sensors, tick_rate=rate, tick_bits=bits - 1)


CALIBRATED = """sensor,x,y,position_std,speed,speed_std,time,clock_offset,clock_std
A,0,0,0.5,340,2,,0,0
B,10,0,0.25,340,2,2024-05-01T00:00:00Z,100,0.001
B,10,0,0.25,340,2,2024-05-01T01:00:00Z,100.36,0.001
B,,,,,,2024-05-01T01:00:00Z,130,0.003
B,,,,,,2024-05-01T02:00:00Z,130,0.003
C,0,10,,340,2,,0,inf
"""


def test_a_calibrated_table_s_clocks_are_taken_off_the_arrivals(save, caplog):
    sensors = read_sensors(save(CALIBRATED, "calibrated.csv"))
    assert (sensors.position_std.tolist(), sensors.speed, sensors.speed_std) == ([0.5, 0.25, 0.5], 340, 2)
    rows = ["1,B,00:31:40.20000200", "1,A,00:30:00", "1,C,00:30:00", "2,A,01:30:00", "2,B,01:32:10.01"]
    text = "event,sensor,time\n" + "".join(f"{row[:4]}2024-05-01T{row[4:]}Z\n" for row in rows)
    table = pickle.loads(pickle.dumps(read_arrivals(save(text), pickle.loads(pickle.dumps(sensors)))))
    np.testing.assert_allclose(table.times, [[0, 0.02, np.nan], [0, 0.01, np.nan]], atol=1e-9)
    np.testing.assert_allclose(table.clock_std[:, :2], [[0, 0.001], [0, 0.003]])
    assert table.on_clock(np.zeros(2)).to_list() == [f"2024-05-01T0{hour}:30:00.000000000Z" for hour in "01"]
    assert "does not tie their clocks to the others: C" in caplog.text
    with pytest.raises(ValueError, match="time column of dates"):
        read_arrivals(save("sensor,time\nA,1\nB,2\n"), sensors)


@pytest.mark.parametrize(("heading", "cell", "delay"), [("", "", 0.02), (",clock_corrected", ",true", 100.2)])
def test_delays_are_corrected_once(save, heading, cell, delay):
    text = f"first,second,delay,time{heading}\nB,A,100.2,2024-05-01T00:30:00Z{cell}\n"
    assert read_arrivals(save(text), save(CALIBRATED, "calibrated.csv")).delays.item() == pytest.approx(delay)


@pytest.mark.parametrize("text", ["event,sensor,time\n1,P,1\n1,Q,3\n", "event,P,Q\n1,1,3\n"])
def test_sensors_may_be_left_unplaced_for_a_calibration(save, text):
    table = read_arrivals(save(text), require_positions=False)
    assert (table.names, table.times.tolist(), np.isnan(table.sensors).all()) == (["P", "Q"], [[0, 2]], True)


def test_a_sensor_that_heard_nothing_need_not_be_listed(save, sensors):
    table = read_arrivals(save("event,sensor,time\n1,C,NA\n1,A,1\n1,B,3\n2,C,\n"), sensors)
    np.testing.assert_equal(table.times, [[0, 2], [np.nan, np.nan]])


def test_detections_are_grouped_by_the_caller_and_keep_their_tags(save):
    text = "id,time,receiver,tag,x,y\n1,5,A,eel,0,0\n2,5.5,B,eel,9,0\n3,5.7,B,eel,9,0\n4,,A,eel,0,0\n5,6,A,cod,0,0\n"
    table = read_arrivals(save(text), group=lambda tag, sensor, seconds, _: np.where(seconds == 5.7, -1, tag))
    assert (table.tags.to_list(), table.origin_seconds.tolist()) == (["eel", "cod"], [5, 6])
    np.testing.assert_equal(table.times, [[0, 0.5], [0, np.nan]])


def test_pairs_with_times_of_their_own_are_an_event_each(save, sensors):
    text = "time,first,second,delay\n1,A,B,0.1\n0.5,Ridge_N,A,0.2\n2,A,B,0.3\n"
    table = read_arrivals(save(text), sensors, timed=True)
    assert (table.single_pairs, table.origin_seconds.tolist()) == (True, [1, 0.5, 2])
    assert np.nanmax(table.delays, 1).tolist() == [0.1, 0.2, 0.3]
    with pytest.raises(ValueError, match=r"line 5: time '1\.5' is earlier"):
        read_arrivals(save(text + "1.5,A,B,0.4\n"), sensors, timed=True)
