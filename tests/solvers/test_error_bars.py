"""Errors that look like a move of the source, planted and left unstated or stated."""

import pytest
import torch

from tdoanet import Reason, Status, cramer_rao_bound, solve

STILL = {"speed_std": 0, "wind_std": 0}


def outdoors(random_scene, events=2000, sensors=9):
    """Each event has a wind of 2 m/s an axis and a temperature that is 2 °C off, and 1 ms of noise."""
    scene = random_scene(events, sensors, array=(800, 800), region=500)
    wind, speed = 2 * torch.randn(events, 1, 2), 343 + 1.2 * torch.randn(events, 1)
    paths = scene.sensors - scene.sources[:, None]
    along, room = (paths * wind).sum(-1), speed**2 - wind.square().sum(-1)
    times = ((along**2 + room * paths.square().sum(-1)).sqrt() - along) / room  # the exact solution
    return scene._replace(arrivals=times + 1e-3 * torch.randn_like(times)), wind[:, 0], speed[:, 0]


def share(mask):
    return mask.double().mean().item()


def test_default_ellipses_hold_in_a_wind_that_was_not_stated(random_scene, assert_honest):
    scene, _, _ = outdoors(random_scene)
    fix, still = (solve(scene.sensors, speed=343, arrivals=scene.arrivals, **known) for known in ({}, STILL))
    assert share(scene.covered(still)[still.ok]) < 0.7
    assert share(fix.ok) > 0.98
    assert_honest(*scene.misses(fix, fix.ok))
    major = 2.45 * torch.linalg.eigvalsh(fix.covariance[fix.ok])[:, 1].sqrt()
    assert major.median() < 4 * scene.errors(fix)[fix.ok].median()


def test_a_stated_wind_is_taken_off(random_scene):
    scene, wind, speed = outdoors(random_scene)
    fix = solve(scene.sensors, speed=speed, wind=wind, arrivals=scene.arrivals, std=1e-3)
    assert 0.93 < share(scene.covered(fix)) < 0.97


def test_stated_errors_of_the_medium_join_stated_noise(random_scene):
    scene, _, _ = outdoors(random_scene)
    known = {"speed": 343, "std": 1e-3, "speed_std": 1.2, "wind_std": 2}
    fix = solve(scene.sensors, arrivals=scene.arrivals, **known)
    assert share(fix.ok) > 0.98
    assert 0.93 < share(scene.covered(fix)[fix.ok]) < 0.97
    bound = cramer_rao_bound(scene.sensors, scene.sources, **known).diagonal(0, 1, 2).sum(1)
    assert float(scene.errors(fix).square().nanmean() / bound.mean()) == pytest.approx(1, abs=0.15)


def test_clean_residuals_show_that_there_was_little_wind(random_scene):
    scene = random_scene(300, 12, noise=0.002, array=(800, 800), region=500)
    fix = solve(scene.sensors, speed=343, arrivals=scene.arrivals)
    assert fix.covariance[:, 0, 0].sqrt().median() < 0.02  # a typical wind would move it by 2 m


def test_a_survey_that_is_shifted_as_a_whole_is_covered_once_stated(random_scene):
    scene = random_scene(2000, noise=0.05)
    fix = solve(
        scene.sensors + torch.randn(2000, 1, 3), speed=343, arrivals=scene.arrivals, std=0.05 / 343, survey_std=1
    )
    assert 0.93 < share(scene.covered(fix)) < 0.97


@pytest.mark.parametrize(("distance", "status"), [(1.5, Status.OK), (5000, Status.DIRECTION_ONLY)])
def test_the_errors_of_a_direction_match_its_scatter(random_scene, heard, distance, status):
    sensors, direction = random_scene(1, 7, array=(2, 2, 2)).sensors[0], torch.tensor([0.48, -0.64, 0.6])
    scene = heard(sensors, (sensors.mean(0) + distance * direction).expand(1500, 3), noise=0.003)
    fix = solve(sensors, speed=343, arrivals=scene.arrivals, std=0.003 / 343)
    chosen = fix.status == status
    assert share(chosen) > 0.95
    x, y, z = fix.direction[chosen].T
    for angle, std in ((y.atan2(x), fix.azimuth_std), (z.asin(), fix.elevation_std)):
        assert float(angle.rad2deg().std() / std[chosen].median()) == pytest.approx(1, abs=0.1)


def test_each_status_has_its_reason(heard):
    square = [[0, 0], [10, 0], [0, 10], [10, 10], [4, -3]]
    cases = {
        Reason.NONE: (square, [3, 4], 0),
        Reason.NOISE_UNKNOWN: (square[:3], [3, 4], 0),
        Reason.SECOND_POSITION: (square[:3], [-5, -5], 0),
        Reason.FAR_SOURCE: (square, [3e4, 4e4], 0.01),
        Reason.MISFIT: (square, [3, 4], 9),
        Reason.TOO_FEW_SENSORS: (square[:2], [3, 4], 0),
    }
    for reason, case in cases.items():
        scene = heard(*case)
        fix = solve(scene.sensors, speed=343, arrivals=scene.arrivals)
        assert fix.reason == reason
        assert fix.covariance.isfinite().all() or reason != Reason.NONE
