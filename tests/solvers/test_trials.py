"""Accuracy and honesty over many random geometries."""

import numpy as np
import pytest
import torch
from scipy.optimize import least_squares

from tdoanet import Status, cramer_rao_bound, solve

NOISE = 0.05  # metres
STD = NOISE / 343


def share(mask):
    return mask.double().mean().item()


def test_exact_data_is_recovered_inside_and_outside_five_sensors(random_scene):
    scene = random_scene(10_000, sensors=5, region=400)
    fix = solve(scene.sensors, speed=343, arrivals=scene.arrivals)
    assert share(fix.ok & (scene.errors(fix) < 1e-3)) >= 0.999


@pytest.mark.parametrize("region", [100, 400])
@pytest.mark.parametrize(("std", "excess", "least"), [(STD, 1.05, 0.93), (None, 1.15, 0.90)])
def test_gaussian_noise_gives_the_bound_and_ellipses_that_cover(random_scene, std, excess, least, region):
    scene = random_scene(10_000, noise=NOISE, region=region)
    still = {"speed_std": 0, "wind_std": 0} if std is None else {}
    fix = solve(scene.sensors, speed=343, arrivals=scene.arrivals, std=std, **still)
    bound = cramer_rao_bound(scene.sensors, scene.sources, speed=343, std=STD).diagonal(0, 1, 2).sum(1)
    assert share(fix.ok) > 0.998
    assert 0.95 < (scene.errors(fix).square().nanmean() / bound.mean()).sqrt() < excess
    assert least < share(scene.covered(fix)) < 0.97


@pytest.mark.parametrize("std", [STD, None])
def test_one_late_sensor_of_eight_leaves_the_position_near(random_scene, std):
    scene = random_scene(3000, noise=NOISE)
    scene.arrivals[:, 3] += STD * (40 + 560 * torch.rand(3000))
    fix = solve(scene.sensors, speed=343, arrivals=scene.arrivals, std=std)
    assert share(scene.errors(fix) < 20 * NOISE) >= 0.98
    assert share(fix.rejected[:, 3]) >= 0.98


@pytest.mark.parametrize("std", [STD, None])
@pytest.mark.parametrize(("sensors", "wrong"), [(12, 3), (30, 9), (300, 90)])
def test_several_wrong_sensors_are_all_named(random_scene, sensors, wrong, std):
    scene = random_scene(3000 // sensors, sensors, NOISE)
    scene.arrivals[:, :wrong] += (3 + 100 * torch.rand(3000 // sensors, wrong)) / 343
    fix = solve(scene.sensors, speed=343, arrivals=scene.arrivals, std=std)
    assert share(fix.ok & (scene.errors(fix) < 20 * NOISE) & fix.rejected[:, :wrong].all(1)) >= 0.98
    assert share(fix.rejected[:, wrong:]) < 0.01


@pytest.mark.parametrize("std", [STD, None])
@pytest.mark.parametrize("sensors", [5, 8, 12])
def test_unsynchronised_clocks_are_never_ok(random_scene, sensors, std):
    scene = random_scene(100, sensors)
    fix = solve(scene.sensors, speed=343, arrivals=scene.arrivals + torch.rand(100, sensors), std=std)
    assert not fix.ok.any()
    assert share(fix.status == Status.INCONSISTENT) > 0.95


@pytest.mark.parametrize("dims", [2, 3])
def test_with_the_fewest_sensors_the_truth_is_the_position_or_its_alternative(random_scene, dims):
    scene = random_scene(2000, dims + 1, array=(100,) * dims, region=300)
    fix = solve(scene.sensors, speed=343, arrivals=scene.arrivals, std=1e-9)
    found = scene.errors(fix) < 1e-2
    assert (found | scene.covered(fix))[fix.ok].all()  # two roots that nearly meet share one ellipse
    assert share(found | ((fix.alternative - scene.sources).norm(dim=1) < 1e-2)) > 0.995
    assert 0.2 < share(fix.status == Status.AMBIGUOUS) < 0.7


@pytest.mark.parametrize("std", [0.3 / 343, None])
@pytest.mark.parametrize("relief", [0, 0.5, 5])
def test_a_nearly_flat_network_keeps_a_good_horizontal_position_and_a_useful_status(
    random_scene, relief, std, assert_honest
):
    scene = random_scene(1000, 7, 0.3, array=(400, 400, relief), region=(300, 300, 10))
    still = {"speed_std": 0, "wind_std": 0} if std is None else {}
    fix = solve(scene.sensors, speed=343, arrivals=scene.arrivals, std=std, **still)
    assert share(fix.ok) > 0.9
    assert (fix.position - scene.sources)[:, :2].norm(dim=1).nanmedian() < 0.6
    assert_honest(*scene.misses(fix, fix.ok), widest=1.3 if std else 2.2)  # Student's factor is 1.8 here
    height_error = (fix.position - scene.sources)[:, 2].abs() / fix.covariance[:, 2, 2].sqrt()
    assert share(height_error[fix.ok] < 3) > 0.94
    assert fix.covariance[fix.ok, 2, 2].sqrt().median() < 30


def test_a_small_array_never_takes_a_far_source_for_a_near_one(random_scene, heard):
    sensors, directions = random_scene(500, 5, array=(0.05,) * 3).sensors, torch.randn(500, 3)
    scene = heard(sensors, 20 * directions / directions.norm(dim=1, keepdim=True), noise=3.43e-4)
    fix = solve(scene.sensors, speed=343, arrivals=scene.arrivals, std=1e-6)
    assert not fix.ok.any()
    assert share(fix.status == Status.DIRECTION_ONLY) > 0.99


def test_bounds_keep_a_position_where_noise_alone_would_leave_only_a_direction(random_scene, assert_honest):
    scene = random_scene(300, 6, noise=3.4, array=(50, 50), region=50)
    fix = solve(scene.sensors, speed=343, arrivals=scene.arrivals, std=0.01, bounds=([-30, -30], [30, 30]))
    assert share(fix.ok) > 0.9
    assert_honest(*scene.misses(fix, fix.ok), least=0.87)  # the noise is a fifth of the array's radius


def test_the_position_minimises_the_papers_cost_with_the_covariance_as_given(random_scene):
    scene, pairs = random_scene(10, 6, NOISE), np.array([[0, 1], [0, 2], [3, 1], [4, 3], [5, 2], [5, 4], [1, 2]])
    mixing = np.random.default_rng(0).normal(size=(7, 7)) * STD
    covariance = mixing @ mixing.T + np.eye(7) * STD**2
    delays = scene.delays(pairs).numpy() + STD * np.random.default_rng(1).normal(size=(10, 7))
    fix = solve(scene.sensors, speed=343, delays=delays, pairs=pairs, covariance=covariance)
    whiten = np.linalg.inv(np.linalg.cholesky(covariance))

    def residuals(position, event):
        ranges = np.linalg.norm(position - scene.sensors[event].numpy(), axis=1)
        return whiten @ (delays[event] - (ranges[pairs[:, 0]] - ranges[pairs[:, 1]]) / 343)

    for event in range(10):
        reference = least_squares(residuals, scene.sources[event], args=(event,), xtol=1e-14, ftol=1e-14, jac="3-point")
        np.testing.assert_allclose(fix.position[event], reference.x, atol=1e-5)
        np.testing.assert_allclose(whiten @ fix.residuals[event].numpy(), reference.fun, atol=1e-4)
        expected = np.linalg.inv(reference.jac.T @ reference.jac)
        np.testing.assert_allclose(fix.covariance[event].diagonal(), expected.diagonal(), rtol=0.03)


def test_a_position_on_a_bound_is_the_constrained_minimum(random_scene):
    scene, box = random_scene(20), ([-60, -60, 0], [60, 60, 60])
    scene = scene._replace(
        arrivals=(scene.sensors - scene.sources[:, None] * torch.tensor([1, 1, 0]) + torch.tensor([0, 0, 0.3])).norm(
            dim=-1
        )
    )
    fix = solve(scene.sensors, speed=1, arrivals=scene.arrivals, std=0.5, bounds=box)
    assert ((fix.position[:, 2] >= 0) & (fix.position[:, 2] < 1e-12)).all()
    for sensors, arrivals, position in zip(scene.sensors.numpy(), scene.arrivals.numpy(), fix.position, strict=True):

        def residuals(x, sensors=sensors, arrivals=arrivals):
            return np.linalg.norm(np.append(x[:2], 0) - sensors, axis=1) + x[2] - arrivals

        np.testing.assert_allclose(position[:2], least_squares(residuals, [*position[:2] + 1, 0]).x[:2], atol=1e-3)


@pytest.mark.parametrize("source", ["position_std", "clock_std"])
def test_survey_and_clock_errors_widen_the_ellipse_by_as_much_as_they_move_the_position(random_scene, source):
    scene = random_scene(2000, noise=NOISE)
    sensors, arrivals = scene.sensors.clone(), scene.arrivals.clone()
    if source == "position_std":
        sensors += 0.2 * torch.randn_like(sensors)
    else:
        arrivals += 0.2 / 343 * torch.randn_like(arrivals)
    fix = solve(
        sensors, speed=343, arrivals=arrivals, std=STD, **{source: 0.2 if source == "position_std" else 0.2 / 343}
    )
    assert 0.93 < share(scene.covered(fix)) < 0.97
