import numpy as np
import pytest
from scipy.stats import beta

from tdoanet.evaluation.intervals import Bootstrap


@pytest.mark.parametrize("misses", [0, 12])
def test_independent_windows_get_jeffreys_interval(misses):
    low, high = Bootstrap(np.arange(100)).share(np.arange(100) < misses).interval
    assert (low, high) == pytest.approx(beta.interval(0.95, misses + 0.5, 100.5 - misses), abs=0.008)


def test_intervals_cover_when_windows_share_their_room():
    random, rooms = np.random.default_rng(0), np.arange(400) // 10
    together, apart = Bootstrap(rooms), Bootstrap(np.arange(400))
    covered = []
    for _ in range(200):
        misses = random.random(400) < random.beta(0.3, 0.7, 40)[rooms]
        covered.append([low < 0.3 < high for low, high in (one.share(misses).interval for one in (together, apart))])
    assert 0.91 < np.mean(covered, 0)[0] < 0.99
    assert np.mean(covered, 0)[1] < 0.7


def test_differences_are_paired_and_cover_the_seed():
    bootstrap, errors = Bootstrap(np.arange(200)), np.random.default_rng(0).exponential(size=200)
    assert bootstrap.median(errors + 0.01).minus(bootstrap.median(errors)).interval == pytest.approx((0.01, 0.01))
    seeds = np.stack([errors < edge for edge in (0.1, 0.7, 2.3)])
    assert np.ptp(bootstrap.share(seeds).interval) > 3 * np.ptp(bootstrap.share(seeds[1]).interval)
