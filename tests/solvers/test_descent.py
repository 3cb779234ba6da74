import numpy as np
import pytest
import torch
from torch.testing import assert_close

from tdoanet import Status, solve
from tdoanet.geometry import all_pairs
from tdoanet.solvers import OPTIMIZERS
from tdoanet.solvers.descent import tdoa_cost

SENSORS = [[0, 0, 0], [100, 0, 10], [0, 100, 20], [90, 90, 0], [20, 30, 80], [70, 10, 60]]


def test_the_cost_has_the_gradient_of_the_papers_equation_8_with_the_precision():
    rng = np.random.default_rng(0)
    sensors, position, measured, pairs = rng.normal(size=(4, 2)), rng.normal(size=2), rng.normal(size=6), all_pairs(4)
    precision = np.linalg.inv(0.3 * np.eye(6) + 0.1)
    ranges = np.linalg.norm(position - sensors, axis=1)
    bearings, (first, second) = (position - sensors) / ranges[:, None], pairs.T.numpy()
    expected = -2 * (measured - ranges[first] + ranges[second]) @ precision @ (bearings[first] - bearings[second])
    point = torch.tensor(position, requires_grad=True)
    tdoa_cost(point, torch.tensor(sensors), pairs, torch.tensor(measured), torch.tensor(precision)).backward()
    np.testing.assert_allclose(point.grad, expected)


@pytest.mark.parametrize("dims", [2, 3])
@pytest.mark.parametrize("size", [0.05, 100, 300e3])
def test_rmsprop_af_converges_at_any_size_inside_and_outside_the_array(random_scene, size, dims, device):
    scene = random_scene(100, 6, array=(size,) * dims, region=3 * size)
    fix = solve(scene.sensors.to(device), speed=343, arrivals=scene.arrivals, method="rmsprop_af")
    assert fix.ok.all()
    assert scene.errors(fix).max() < 1e-3 * size


@pytest.mark.parametrize(
    "method",
    [
        *OPTIMIZERS,
        lambda parameters: torch.optim.AdamW(parameters, lr=0.05),
        lambda parameters: torch.optim.LBFGS(parameters, max_iter=3, line_search_fn="strong_wolfe"),
    ],
)
def test_every_optimizer_returns_the_same_full_fix_as_the_default(random_scene, method):
    scene = random_scene(10, noise=0.05)
    scene.arrivals[:, 0] += 0.02
    expected = solve(scene.sensors, speed=343, arrivals=scene.arrivals, std=0.05 / 343)
    fix = solve(scene.sensors, speed=343, arrivals=scene.arrivals, std=0.05 / 343, method=method)
    assert torch.equal(fix.status, expected.status)
    assert torch.equal(fix.inliers, expected.inliers)
    assert_close(fix.position, expected.position, atol=0.01, rtol=0)
    assert_close(fix.covariance, expected.covariance, atol=1e-4, rtol=0.01)


def test_too_few_iterations_give_the_last_iterate_and_say_so(heard):
    scene, errors = heard(SENSORS, [150, 40, 20]), []
    for iterations in (0, 2, 30):
        fix = solve(
            SENSORS, speed=343, arrivals=scene.arrivals, method="sgd", start=[50, 50, 50], iterations=iterations
        )
        assert fix.status == Status.NOT_CONVERGED
        errors.append(scene.errors(fix).item())
    assert errors[0] == pytest.approx(np.linalg.norm([100, 10, 30]))
    assert errors[0] > errors[1] > errors[2]


@pytest.mark.parametrize("rate", [0.0, 1e6])
def test_an_optimizer_that_stalls_or_diverges_is_not_ok(heard, rate):
    arrivals = heard(SENSORS, [30, 40, 20]).arrivals
    fix = solve(SENSORS, speed=343, arrivals=arrivals, method=lambda p: torch.optim.SGD(p, lr=rate), iterations=100)
    assert fix.status == Status.NOT_CONVERGED
    assert fix.position.isfinite().all()


def test_the_start_chooses_between_two_roots_and_the_other_is_reported(heard):
    scene = heard([[0, 0], [10, 0], [0, 10]], [-5, -5])
    fix = solve(scene.sensors, speed=343, arrivals=scene.arrivals, method="rmsprop_af", start=[[-8, -7], [2, 3]])
    assert (fix.status == Status.AMBIGUOUS).all()
    assert_close(fix.position[:, 0].tolist(), [-5.0, 0.53], atol=0.01, rtol=0)
    assert_close(fix.alternative, fix.position.flip(0), atol=0.01, rtol=0)


def test_a_poor_local_minimum_is_never_ok(random_scene):
    scene = random_scene(300, 4, array=(100, 100), region=300)
    fix = solve(
        scene.sensors, speed=343, arrivals=scene.arrivals, method="rmsprop_af", start=[-300, 200], iterations=500
    )
    assert (scene.errors(fix)[fix.ok] < 0.1).all()
    assert fix.ok.any()
    assert (fix.status == Status.NOT_CONVERGED).any()


@pytest.mark.parametrize("known", [{"height": -25}, {"bounds": ([-200] * 3, [200, 200, 0])}])
@pytest.mark.parametrize("mode", [torch.no_grad, torch.inference_mode])
def test_optimizers_keep_to_a_height_or_bounds_and_work_with_gradients_off(heard, known, mode):
    scene = heard(torch.tensor(SENSORS) * torch.tensor([1, 1, 0]), [[30, 40, -25]] * 2)
    scene.arrivals[1, 2:] = torch.nan
    with mode():
        fix = solve(scene.sensors, speed=343, arrivals=scene.arrivals, method="rmsprop_af", **known)
    assert fix.status.tolist() == [Status.OK, Status.UNDERDETERMINED]
    assert scene.errors(fix)[0] < 0.01
