import pickle

import numpy as np
import pytest

from tdoanet.model.clocks import Clocks


@pytest.mark.parametrize("origin", [0.0, 1.7e9])
def test_reading_and_true_time_are_inverses_to_a_tenth_of_a_nanosecond(origin):
    rng = np.random.default_rng(0)
    sensor, time = np.repeat(np.arange(3), 6), rng.uniform(0, 1000, 18)
    offset = rng.uniform(-100, 100, 3)[sensor] + 40e-6 * time + 1e-5 * rng.normal(size=18)
    clocks = pickle.loads(pickle.dumps(Clocks.of(sensor=sensor, time=origin + time, offset=offset)))
    np.testing.assert_allclose(clocks.offset(sensor, origin + time), offset, atol=1e-10, rtol=0)
    at = origin + rng.uniform(-500, 1500, (200, 1))
    ahead = clocks.offset(np.arange(3), at)
    np.testing.assert_allclose(clocks.offset_at_reading(np.arange(3), at + ahead), ahead, atol=1e-10, rtol=0)


@pytest.mark.parametrize("resumes", [10.0, 10.5])
def test_dropped_samples_leave_a_gap_in_true_time(resumes):
    clocks = Clocks.of(sensor=0, time=[0, 10, resumes, 20], offset=[1, 1, 0.5, 0.5])
    readings = np.array([10.9, 11.1, 30])
    assert readings - clocks.offset_at_reading(0, readings) == pytest.approx([9.9, 10.6, 29.5])


def test_beyond_the_ends_the_drift_goes_on_without_the_jumps_and_the_std_grows():
    clocks = Clocks.of(sensor=0, time=[0, 100, 100, 200], offset=[0, 0.001, 5.001, 5.002], std=1e-5)
    assert clocks.offset(0, [-100, 300]) == pytest.approx([-0.001, 5.003])
    inside, near, far = clocks.std(0, [50, 300, 3000])
    assert inside == pytest.approx(1e-5)
    assert 2 * inside < near < far / 10


def test_an_untied_clock_has_an_infinite_std_and_an_unlisted_one_is_true():
    clocks = Clocks.of(sensor=[0, 1], offset=[0.0, 2.0], time=np.nan, std=[np.inf, 0.1], count=3)
    assert clocks.tied.tolist() == [False, True, True]
    assert clocks.std([0, 1, 2], 1e9).tolist() == [np.inf, 0.1, 0]
    assert clocks.take([2, 1]).offset([0, 1], 1e9).tolist() == [0, 2]


def test_several_offsets_without_times_are_refused():
    with pytest.raises(ValueError, match="each needs a time"):
        Clocks.of(sensor=0, offset=[1, 2], time=np.nan)
