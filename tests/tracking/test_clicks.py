import numpy as np

from tdoanet.tracking.clicks import find_clicks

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
