import numpy as np
import pytest

from tdoanet.io import arrivals, read_arrivals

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
        ("sensor,time,temperature\nA,0,293\n", "line 2: temperature '293' is no air temperature"),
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
    monkeypatch.setattr(arrivals, "MAX_CELLS", 3)
    with pytest.raises(ValueError, match="2 events with up to 2 measurements"):
        read_arrivals(save("event,sensor,time\n1,A,0\n1,B,0\n2,A,0\n"), sensors)
