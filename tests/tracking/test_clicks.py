import numpy as np

from tdoanet.tracking.clicks import DRIFT, find_clicks, precursors

RATE = 48_000


def channels(*pulses):
    """Each pulse is its seconds, and its level at each of four sensors."""
    samples = 1e-3 * np.random.default_rng(0).normal(size=(4, RATE // 2))
    for seconds, levels in pulses:
        samples[:, round(seconds * RATE)] += levels
    return samples


def test_a_click_is_what_most_sensors_hear_alone():
    voice = [(0.3 + 0.008 * pulse, 1) for pulse in range(12)]
    samples = channels((0.1, 1), (0.104, 0.3), (0.2, [5, 0, 0, 0]), *voice)
    assert np.allclose(find_clicks(samples, RATE), [0.1], atol=1e-4)


def test_the_direct_sound_before_an_echo_is_a_precursor_and_the_click_before_is_not():
    shares = precursors(channels((0.5 - DRIFT, 1), (0.4 - DRIFT, [0, 0, -2, 0]), (0.25, 1)), RATE)
    assert (shares.max(1) > 0.1).tolist() == [False, False, True, False]
    assert abs(shares[2, 100] - 2) < 0.05
