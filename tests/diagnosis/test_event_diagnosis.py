import numpy as np
import pytest

from tdoanet import EventTable, Reason, calibrate, solve, track
from tdoanet.calibration.mistakes import Contradiction
from tdoanet.diagnosis import diagnose, screened


def yard(seed=0, events=90, away=0.0):
    """Nine sensors over 80 m, a source that wanders, the times at which it calls, and their arrivals."""
    rng = np.random.default_rng(seed)
    sensors = np.mgrid[:3, :3].reshape(2, -1).T * 40 + rng.normal(0, 4, (9, 2))
    times = np.arange(events) * 5.0
    sources = 40 + 32 * np.sin(np.c_[times / 31, times / 47] + rng.uniform(0, 6, 2)) + [away, 0]
    travel = np.linalg.norm(sources[:, None] - sensors, axis=2) / 343
    return sensors, sources, times, travel + rng.normal(0, 1e-4, travel.shape)


def findings(sensors, arrivals, times, speed=343):
    return diagnose(EventTable.of(sensors, speed=speed, arrivals=arrivals, times=times)).findings


@pytest.mark.parametrize("seed", range(4))
def test_a_healthy_table_with_echoes_has_no_finding(seed):
    sensors, _, times, arrivals = yard(seed)
    rng = np.random.default_rng(seed)
    arrivals += (rng.random(arrivals.shape) < 0.1) * rng.uniform(0.005, 0.05, arrivals.shape)
    assert findings(sensors + rng.normal(0, 0.1, sensors.shape), arrivals, times, speed=340) == ()


@pytest.mark.parametrize(
    ("kind", "size", "late"),
    [
        ("clock_offset", -1.0, lambda times: -1.0),
        ("clock_offset", 0.015, lambda times: 0.015),
        ("clock_drift", 200, lambda times: 2e-4 * times),
        ("clock_jump", 0.04, lambda times: 0.04 * (times > 200)),
    ],
)
def test_a_wrong_clock_is_named_with_its_size(kind, size, late):
    sensors, _, times, arrivals = yard()
    arrivals[:, 5] += late(times)
    assert [one[:3] for one in findings(sensors, arrivals, times)] == [(kind, 5, pytest.approx(size, rel=0.05))]


def test_a_wrong_survey_is_named():
    sensors, _, times, arrivals = yard()
    moved = sensors + np.outer(np.arange(9) == 2, [12, -9])
    assert [one[:3] for one in findings(moved, arrivals, times)] == [("misplaced", 2, pytest.approx(15, rel=0.05))]
    swapped = findings(sensors[[0, 7, 2, 3, 4, 5, 6, 1, 8]], arrivals, times)
    assert [(one.kind, one.sensor, one.other) for one in swapped] == [("swapped", 1, 7), ("swapped", 7, 1)]
    assert "in feet" in findings(sensors / 0.3048, arrivals, times)[0].describe([""])
    assert [one[::2] for one in findings(sensors, arrivals, times, 300)] == [("speed", pytest.approx(343, rel=0.02))]


def test_the_other_sensors_still_decide():
    sensors, sources, _, arrivals = yard()
    table, found = screened(EventTable.of(sensors[[4, 1, 2, 3, 0, 5, 6, 7, 8]], speed=343, arrivals=arrivals), False)
    fix = solve(table)
    assert found.left_out == [0, 4]
    assert fix.ok.double().mean() > 0.95
    np.testing.assert_allclose(fix.position[fix.ok], sources[fix.ok], atol=0.3)


def test_no_row_of_a_track_is_ok_in_the_wrong_unit(caplog):
    sensors, _, times, arrivals = yard()
    rows = track(sensors / 0.3048, speed=343, arrivals=arrivals + times[:, None])
    assert not rows.ok.any()
    assert (rows.reason == Reason.DEPLOYMENT).any()
    assert "feet" in caplog.text


def test_rounded_times_widen_the_error_bars():
    sensors, sources, times, arrivals = yard()
    fix = solve(EventTable.of(sensors, speed=343, arrivals=(arrivals + times[:, None]).round(2)).with_rounding())
    errors = fix.position.numpy() - sources
    squares = np.einsum("ni,nij,nj->n", errors, np.linalg.inv(fix.covariance), errors)
    assert (squares[fix.ok] < 5.99).mean() > 0.9


def with_free_clocks(**scene):
    sensors, sources, times, arrivals = yard(events=200, **scene)
    return sensors, sources, arrivals + times[:, None] + np.random.default_rng(1).normal(0, 20, 9)


def test_calibration_mends_a_swap_and_says_so():
    sensors, _, arrivals = with_free_clocks()
    found = calibrate(sensors[[0, 1, 6, 3, 4, 5, 2, 7, 8]], speed=343, arrivals=arrivals)
    assert [(one.kind, one.sensor) for one in found.findings] == [("swapped", 2), ("swapped", 6)]
    np.testing.assert_allclose(found.deployment.sensors, sensors, atol=1)


def test_calibration_finds_sources_that_all_lie_to_one_side():
    sensors, sources, arrivals = with_free_clocks(away=200)
    found = calibrate(sensors, speed=343, arrivals=arrivals)
    assert np.median(np.linalg.norm(found.sources.numpy() - sources, axis=1)) < 15


@pytest.mark.parametrize(
    ("mistake", "word"),
    [(np.fliplr, "mirror"), (lambda places: places / 0.3048, "feet"), (lambda places: places + 50, "known sources")],
)
def test_calibration_refuses_a_survey_that_the_data_contradict(mistake, word):
    sensors, sources, arrivals = with_free_clocks()
    sources[(np.arange(200) % 37 > 0) | (word == "feet")] = np.nan
    with pytest.raises(Contradiction, match=word):
        calibrate(mistake(sensors).copy(), speed=343, arrivals=arrivals, sources=sources)


def test_clock_errors_that_drown_the_array_suggest_no_other_unit():
    sensors, _, times, arrivals = yard(events=15)
    table = EventTable.of(sensors, speed=343, arrivals=arrivals, times=times, clock_std=0.15)
    assert diagnose(table).findings == ()
