import pytest
import torch
from torch.autograd import gradcheck

from tdoanet import cramer_rao_bound, solve


def leaf(value):
    return torch.as_tensor(value, dtype=torch.float64).clone().requires_grad_()


def check(function, *inputs):
    assert gradcheck(function, [leaf(value) for value in inputs], eps=1e-5, atol=1e-4, rtol=2e-3, fast_mode=True)


@pytest.mark.parametrize("field", ["position", "direction", "residuals", "covariance"])
@pytest.mark.parametrize("outlier", [0, 20])
def test_gradients_match_finite_differences(random_scene, field, outlier):
    scene = random_scene(2, 10, noise=0.05, region=60)
    arrivals, gap = scene.arrivals * 343 + torch.eye(10)[0] * outlier, torch.zeros(2, 10)
    gap[1, 7] = torch.nan

    def result(sensors, times, speed, std):
        fix = solve(sensors, speed=speed, arrivals=times + gap, std=std)
        return getattr(fix, field).nan_to_num() * (100 if field == "covariance" else 1)

    check(result, scene.sensors, arrivals, 1.0, torch.linspace(0.05, 0.1, 10))


@pytest.mark.parametrize("noise", [{}, {"covariance": 0.3 * torch.eye(15) + 0.1}], ids=["estimated", "covariance"])
def test_gradients_reach_pair_delays_and_a_known_height(random_scene, noise):
    scene = random_scene(2, 6, noise=0.2)
    delays = scene.delays() * 343 + 0.05 * torch.randn(2, 15)

    def position(sensors, delays, height):
        return solve(sensors, speed=1, delays=delays, height=height, **noise).position

    check(position, scene.sensors, delays, scene.sources[:, 2])


def test_a_coordinate_on_a_bound_does_not_move(heard):
    scene = heard(torch.rand(7, 3) * 100, [40, 50, 30])

    def position(arrivals):
        return solve(scene.sensors, speed=1, arrivals=arrivals, std=1, bounds=([0, 0, 31], [100] * 3)).position

    assert position(scene.arrivals * 343)[2] == 31
    check(position, scene.arrivals * 343)


def test_gradients_reach_a_direction_and_an_alternative(heard):
    far, near = heard(torch.rand(6, 3), [300, 400, 200], 0.01, 1), heard([[0, 0], [10, 0], [0, 10]], [-5, -5], speed=1)
    check(lambda times: solve(far.sensors, speed=1, arrivals=times, std=0.01).direction, far.arrivals)
    check(lambda times: solve(near.sensors, speed=1, arrivals=times).alternative, near.arrivals)


@pytest.mark.parametrize("std", [None, 1e-4])
@pytest.mark.parametrize("form", ["arrivals", "delays"])
def test_unanswered_events_leave_shared_gradients_alone(heard, form, std):
    scene = heard(torch.rand(6, 3) * 100, torch.rand(5, 3) * 100, noise=0.03)
    scene.arrivals[1], scene.arrivals[2, 2:], scene.arrivals[3, 1:] = torch.nan, torch.nan, torch.nan
    scene.arrivals[4, 4:] = torch.nan
    measured, gradients = scene.arrivals if form == "arrivals" else scene.delays(), []
    for events in (measured[:1], measured):
        sensors, speed = leaf(scene.sensors), leaf(343.0)
        fix = solve(sensors, speed=speed, std=std, **{form: events})
        loss = fix.position[0].sum() + fix.covariance[0].sum() + fix.direction[0, 0] + fix.residuals[0, 0]
        gradients.append(torch.autograd.grad(loss, [sensors, speed]))
    torch.testing.assert_close(*gradients)


def test_no_graph_is_built_unless_asked_for_and_results_are_ordinary_tensors(random_scene):
    scene = random_scene(3)
    fix = solve(scene.sensors, speed=343, arrivals=scene.arrivals)
    assert not any(field.requires_grad or field.is_inference() for field in vars(fix).values())
    with torch.no_grad():
        assert not solve(leaf(scene.sensors), speed=343, arrivals=scene.arrivals).position.requires_grad


def test_an_optimizers_result_has_the_gradient_of_the_minimum(random_scene):
    scene = random_scene(3, noise=0.05)
    arrivals = leaf(scene.arrivals)
    fixes = (solve(scene.sensors, speed=343, arrivals=arrivals, method=method) for method in ("auto", "rmsprop_af"))
    torch.testing.assert_close(
        *(torch.autograd.grad(fix.position.sum(), arrivals) for fix in fixes), rtol=1e-3, atol=0.1
    )


def test_the_bound_is_differentiable_in_the_sensors(random_scene):
    scene = random_scene(3)
    check(lambda sensors, sources: cramer_rao_bound(sensors, sources, speed=1, std=1), scene.sensors, scene.sources)
