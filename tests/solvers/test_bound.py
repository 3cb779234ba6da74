import numpy as np
import pytest
import torch

from tdoanet import cramer_rao_bound
from tdoanet.geometry import all_pairs

RECEIVERS = [[0, 0], [10, 60], [70, 70], [60, 10]]


@pytest.mark.parametrize("known_height", [False, True])
def test_the_bound_is_the_inverse_fisher_information_with_an_unknown_emission_time(known_height, device):
    rng = np.random.default_rng(0)
    sensors, grid, std = rng.uniform(0, 100, (6, 3)), rng.uniform(-50, 150, (4, 5, 3)), rng.uniform(1e-4, 3e-4, 6)
    free = 2 if known_height else 3
    offsets = grid[..., None, :] - sensors
    slopes = (offsets / np.linalg.norm(offsets, axis=-1, keepdims=True))[..., :free] / 343
    jacobian = np.concatenate([slopes, np.ones((4, 5, 6, 1))], -1) / std[:, None]
    expected = np.zeros((4, 5, 3, 3))
    expected[..., :free, :free] = np.linalg.inv(jacobian.mT @ jacobian)[..., :free, :free]
    bound = cramer_rao_bound(torch.tensor(sensors, device=device), grid, speed=343, std=std, known_height=known_height)
    np.testing.assert_allclose(bound.cpu(), expected, rtol=1e-6)


def test_the_papers_scenarios_have_their_known_bounds():
    covariance = 0.3 * np.eye(6) + 0.1
    bound = cramer_rao_bound(RECEIVERS, [[40, 80], [75, 65]], speed=1, pairs=all_pairs(4), covariance=covariance)
    np.testing.assert_allclose(bound.diagonal(0, 1, 2).sum(1).sqrt(), [0.63, 0.83], atol=0.006)


def test_the_bound_is_infinite_where_the_array_is_blind_and_finite_at_a_sensor():
    line = [[0, 0], [10, 0], [30, 0]]
    assert cramer_rao_bound(line, [[50, 0], [5, 0]], speed=343, std=1e-3).isinf().all()
    assert cramer_rao_bound(line[:2], [5, 5], speed=343, std=1e-3).isinf().all()
    assert cramer_rao_bound(RECEIVERS, RECEIVERS, speed=343, std=1e-3).isfinite().all()


def test_the_bound_needs_the_noise_and_matching_positions():
    with pytest.raises(ValueError, match="Give std"):
        cramer_rao_bound(RECEIVERS, [1, 2], speed=343)
    with pytest.raises(ValueError, match=r"positions .* \(\.\.\., 2\), got \(3,\)"):
        cramer_rao_bound(RECEIVERS, [1, 2, 3], speed=343, std=1e-3)
