import numpy as np
import pytest
import torch

from tdoanet import Status, solve

SENSORS = np.array([[0.0, 0, 0], [100, 0, 0], [0, 100, 0], [0, 0, 100], [80, 90, 70]])
ARRIVALS = np.linalg.norm(SENSORS - [30, 40, 20], axis=1) / 343
PAIRS = {"arrivals": None, "delays": np.zeros(10)}


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"sensors": SENSORS.T}, r"got \(3, 5\).*transpose"),
        ({"sensors": [[0, 0], [1]]}, "sensors must be a rectangular array"),
        ({"sensors": np.zeros((10_001, 3))}, "10,001 sensors are more than 10,000"),
        ({"speed": 0}, "speed must be a positive number of metres a second, got 0"),
        ({"speed": [343, -1]}, "speed .* got -1"),
        ({"speed": float("nan")}, "speed .* got nan"),
        ({"speed": None}, "speed .* got None"),
        ({"speed": "light"}, "speed .* got 'light'"),
        ({"arrivals": None}, "either arrivals or delays, got neither"),
        ({"delays": np.zeros(10)}, "either arrivals or delays, got both"),
        ({"arrivals": ARRIVALS[:4]}, r"arrivals must have shape \(\.\.\., 5\) for 5 sensors, got \(4,\)"),
        ({"arrivals": ARRIVALS * 1j}, "arrivals must hold real numbers"),
        ({"arrivals": np.zeros((3, 5)), "speed": [1, 2]}, "arrivals has shape .* do not broadcast"),
        ({"pairs": [[0, 1]]}, "pairs go with delays"),
        (PAIRS | {"delays": np.zeros(4)}, r"delays must have shape \(\.\.\., 10\)"),
        (PAIRS | {"delays": [0.0], "pairs": [[0, 5]]}, r"Pair \(0, 5\)"),
        (PAIRS | {"sensors": np.zeros((1001, 3))}, "at most 1,000 sensors"),
        (PAIRS | {"sensors": np.zeros((64, 3)), "delays": np.zeros(2016), "covariance": 1}, "at most 2,000 delays"),
        ({"std": 0}, "std must be a positive number of seconds, got 0"),
        ({"std": [1, 1, -1, 1, 1]}, "std .* got -1"),
        ({"std": [1, 2]}, "std must be one number or have shape"),
        ({"std": 1, "covariance": np.eye(5)}, "std or covariance, not both"),
        ({"covariance": np.eye(4)}, r"covariance must have shape \(\.\.\., 5, 5\)"),
        ({"covariance": -np.eye(5)}, "positive semi-definite"),
        ({"covariance": np.eye(5) + np.eye(5, k=1) / 2}, "symmetric"),
        ({"std_dof": 3}, "no std was given"),
        ({"std": 1, "std_dof": -1}, "std_dof .* got -1"),
        ({"clock_std": -1}, "clock_std .* got -1"),
        ({"position_std": float("inf")}, "position_std .* got inf"),
        ({"height": float("nan")}, "height must be finite"),
        ({"sensors": SENSORS[:, :2], "height": 3}, "height needs sensors with three coordinates"),
        ({"bounds": 5}, r"bounds must be \(low_corner, high_corner\)"),
        ({"bounds": ([0, 0], [1, 1])}, "corner of bounds must have 3 coordinates"),
        ({"bounds": ([0, 9, 0], [1, 1, 1])}, "below the second on every axis, got 9"),
        ({"bounds": ([0, 0, 0], [1, 1, 1]), "height": 2}, "height must be in bounds"),
        ({"start": [0, 0]}, "start must have 3 coordinates"),
        ({"method": "newton"}, "Unknown method 'newton'. Choose one of: auto, sgd"),
        ({"method": lambda parameters: None}, "must return a torch.optim.Optimizer"),
        ({"iterations": -1}, "iterations .* got -1"),
        ({"iterations": 2.5}, "iterations .* got 2.5"),
    ],
)
def test_a_mistake_in_the_call_is_named(change, message):
    with pytest.raises(ValueError, match=message):
        solve(**({"sensors": SENSORS, "speed": 343, "arrivals": ARRIVALS} | change))


def test_every_argument_broadcasts_over_the_batch(heard):
    sources, speed = torch.rand(2, 3, 3, dtype=torch.float64) * 100, torch.tensor([[343.0], [1500.0]])
    scene = heard(SENSORS, sources, speed=speed.unsqueeze(-1))
    std, bounds = torch.full((3, 1), 1e-6), (sources - 20, [200, 200, 200])
    fix = solve(SENSORS, speed=speed, arrivals=scene.arrivals, height=sources[..., 2], std=std, bounds=bounds)
    assert scene.errors(fix).max() < 1e-6
    assert fix.covariance.shape == (2, 3, 3, 3)
    assert not fix.covariance[..., 2, :].any()
    assert fix.residuals.shape == fix.inliers.shape == fix.rejected.shape == (2, 3, 5)
    assert fix.ok.shape == fix.noise.shape == fix.spare.shape == (2, 3)


def test_bounds_of_no_thickness_act_as_a_known_height():
    fix = solve(SENSORS, speed=343, arrivals=ARRIVALS, std=1e-4, bounds=([-500, -500, 20], [500, 500, 20]))
    expected = solve(SENSORS, speed=343, arrivals=ARRIVALS, std=1e-4, height=20)
    assert fix.ok
    torch.testing.assert_close(fix.position, expected.position)
    torch.testing.assert_close(fix.covariance, expected.covariance, atol=1e-7, rtol=1e-3)


def test_an_empty_batch_gives_an_empty_result():
    fix = solve(SENSORS, speed=343, arrivals=np.zeros((0, 2, 5)))
    assert fix.position.shape == (0, 2, 3)
    assert fix.status.shape == (0, 2)


def test_a_measurement_without_a_usable_time_or_std_is_left_out():
    arrivals, std = np.tile(ARRIVALS, (3, 1)), np.full((3, 5), 1e-5)
    arrivals[0, 4], std[1, 4], arrivals[2] = np.inf, np.nan, np.nan
    fix = solve(SENSORS, speed=343, arrivals=arrivals, std=std)
    assert fix.status.tolist() == [Status.OK, Status.OK, Status.UNDERDETERMINED]
    assert fix.inliers.sum(1).tolist() == [4, 4, 0]
    assert not fix.rejected.any()


def test_inputs_and_the_random_state_are_left_alone():
    sensors, arrivals = torch.rand(12, 3, dtype=torch.float64), torch.rand(4, 12, dtype=torch.float64)
    before = sensors.clone(), arrivals.clone(), torch.get_rng_state()
    solve(sensors, speed=343, arrivals=arrivals)
    assert all(map(torch.equal, before, (sensors, arrivals, torch.get_rng_state())))
