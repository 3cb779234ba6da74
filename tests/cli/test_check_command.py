from pathlib import Path

import numpy as np
import polars as pl
import pytest
import soundfile

RATE = 8000
SENSORS = np.array([[0, 0], [21, -2], [40, 1], [-1, 18], [19, 22], [42, 19], [2, 41], [38, 39.0]])
CHECK = "check yard.wav --sensors sensors.csv --speed 343"


def write_sensors(places):
    names = pl.Series([f"M{number + 1}" for number in range(len(places))])
    pl.DataFrame(places, ["x", "y"], orient="row").with_columns(sensor=names).write_csv("sensors.csv")


def record(sensors, sources, seed=0):
    """A burst of noise each second, from each source in turn, in a faint background."""
    rng, hertz = np.random.default_rng(seed), np.fft.rfftfreq(RATE, 1 / RATE)
    bursts = np.fft.rfft(rng.normal(0, 0.1, (len(sources), 1, RATE)) * (abs(np.arange(RATE) - 2000) < 600))
    travel = np.linalg.norm(sources[:, None] - sensors, axis=2)[..., None] / 343
    signals = np.concatenate(np.fft.irfft(bursts * np.exp(-2j * np.pi * hertz * travel)), 1)
    return signals + rng.normal(0, 0.003, signals.shape)


@pytest.fixture
def signals(tdoanet):
    write_sensors(SENSORS)
    return record(SENSORS, np.random.default_rng(0).uniform(3, 37, (16, 2)))


def verdicts(run):
    return [(row["sensor"], row["finding"], row["other"]) for row in run.rows if row["finding"] != "ok"]


def test_a_healthy_array_has_an_ok_row_for_each_sensor_and_no_warning(tdoanet, signals):
    soundfile.write("yard.wav", signals.T, RATE)
    run = tdoanet(CHECK, "--plot check.png")
    assert [(row["sensor"], row["finding"]) for row in run.rows] == [(f"M{one + 1}", "ok") for one in range(8)]
    assert list(run.rows[0]) == ["sensor", "finding", "size", "other", "remedy"]
    assert Path("check.png").stat().st_size > 10_000
    assert "warning" not in run.messages + tdoanet(CHECK.replace("check", "locate"), "--detect").messages


@pytest.mark.parametrize(
    ("mistake", "expected"),
    [
        (lambda own, other: own * 0, [("M3", "silent", "")]),
        (lambda own, other: own.clip(-0.05, 0.05), [("M3", "clipped", "")]),
        (lambda own, other: -own, [("M3", "inverted", "")]),
        (lambda own, other: other, [("M3", "copy", "M7"), ("M7", "copy", "M3")]),
        (lambda own, other: np.random.default_rng(1).normal(0, 0.05, len(own)), [("M3", "unheard", "")]),
        (lambda own, other: np.roll(own, 160), [("M3", "clock_offset", "")]),
    ],
)
def test_a_faulty_channel_is_named_and_no_other(tdoanet, signals, mistake, expected):
    signals[2] = mistake(signals[2], signals[6])
    soundfile.write("yard.wav", signals.T, RATE)
    assert verdicts(tdoanet(CHECK)) == expected


@pytest.mark.parametrize("command", ["check", "locate --detect", "track"])
def test_swapped_channels_are_named_once_with_the_remedy(tdoanet, signals, command):
    soundfile.write("yard.wav", signals[[0, 5, 2, 3, 4, 1, 6, 7]].T, RATE)
    messages = tdoanet(CHECK.replace("check", command)).messages
    assert messages.count("M2 and M6 are swapped. Exchange their positions") == 1


def test_a_plan_uses_only_the_sensors_in_range(tdoanet):
    write_sensors(SENSORS)
    everyone, near = (tdoanet("plan --sensors sensors.csv --speed 343 --std 1e-3", flag) for flag in ("", "--range 30"))
    assert "--range" in everyone.messages
    for all_hear, some_hear in zip(everyone.rows, near.rows, strict=True):
        hearing = (np.hypot(*(SENSORS - [float(all_hear["x"]), float(all_hear["y"])]).T) <= 30).sum()
        error = float(some_hear["std_x"] or "inf")
        assert error >= 0.999 * float(all_hear["std_x"])
        assert hearing >= 3 or error == np.inf
        assert hearing < 5 or error < 10


MISTAKES = {
    "none": lambda places, late, rng: (places, late, 343),
    "swap": lambda places, late, rng: (places[np.r_[1, 0, 2 : len(places)]], late, 343),
    "moved": lambda places, late, rng: (places + np.outer(np.eye(len(places))[0], rng.normal(0, 12, 2)), late, 343),
    "clock": lambda places, late, rng: (places, late + np.eye(len(places))[0] * 10 ** rng.uniform(-2, -0.5), 343),
    "feet": lambda places, late, rng: (places / 0.3048, late, 343),
    "speed": lambda places, late, rng: (places, late, rng.choice([300, 400, 1480])),
}


@pytest.mark.slow
def test_few_rows_are_ok_and_wrong_whatever_the_command_the_deployment_and_the_mistake(tdoanet):
    """A row is wrong if it is over three ellipses and a metre from the truth."""
    rng, ok, wrong = np.random.default_rng(7), 0, 0
    for _ in range(24):
        command = rng.choice(["solve arrivals.csv", "track arrivals.csv", "locate yard.wav --detect"])
        angles = rng.uniform(0, 6) + np.linspace(0, 2 * np.pi, count := rng.integers(5, 11), endpoint=False)
        sensors = rng.permutation(np.c_[np.cos(angles), np.sin(angles)] * rng.uniform(12, 30, (count, 1)))
        sources = 12 * np.sin(np.arange(20)[:, None] / [7, 11] + rng.uniform(0, 6, 2))
        survey, late, speed = MISTAKES[rng.choice(list(MISTAKES))](sensors, np.zeros(count), rng)
        write_sensors(survey)
        signals = [np.roll(one, round(by * RATE)) for one, by in zip(record(sensors, sources), late, strict=True)]
        soundfile.write("yard.wav", np.transpose(signals), RATE)
        times = np.arange(20)[:, None] + 0.25 + np.linalg.norm(sources[:, None] - sensors, axis=2) / 343 + late
        times += rng.normal(0, 1e-4, times.shape)
        rows = [(event, f"M{sensor + 1}", time) for (event, sensor), time in np.ndenumerate(times)]
        pl.DataFrame(rows, ["event", "sensor", "time"], orient="row").write_csv("arrivals.csv")
        for row in tdoanet(str(command), f"--sensors sensors.csv --speed {speed}").rows:
            if row["status"] == "ok":
                error = np.linalg.norm(sources - [float(row["x"]), float(row["y"])], axis=1)
                event = int(row["event"]) if "solve" in command else int(np.clip(float(row["time"]) + 0.25, 0, 19))
                ok, wrong = ok + 1, wrong + (error[event] > max(1, 3 * float(row["ellipse_major"])))
    assert ok > 150
    assert wrong <= 0.02 * ok
