import pytest
import torch

from tdoanet import solve
from tdoanet.solvers import pool_noise

STD = 0.05 / 343


@pytest.fixture
def table(heard):
    return heard(torch.rand(8, 3) * 100, torch.rand(600, 3) * 100, noise=0.05)


def test_plain_gaussian_noise_is_measured_and_no_offsets_are_invented(table):
    pooled = pool_noise(table.sensors, speed=343, arrivals=table.arrivals)
    assert pooled.std == pytest.approx(STD, rel=0.05)
    assert pooled.std_dof > 20
    assert not pooled.offsets.any()
    fix = solve(table.sensors, speed=343, arrivals=table.arrivals, speed_std=0, wind_std=0, **pooled.arguments())
    assert 0.93 < table.covered(fix).double().mean() < 0.98


def test_pairs_get_a_pairs_noise(table):
    assert pool_noise(table.sensors, speed=343, delays=table.delays()).std == pytest.approx(2**0.5 * STD, rel=0.05)


def test_events_of_unequal_noise_keep_their_own_error_bars(table, heard):
    exact = heard(table.sensors, table.sources).arrivals
    arrivals = exact + (table.arrivals - exact) * torch.logspace(-1, 1, 600).unsqueeze(1)
    pooled = pool_noise(table.sensors, speed=343, arrivals=arrivals)
    fix = solve(table.sensors, speed=343, arrivals=arrivals, **pooled.arguments())
    assert pooled.std_dof < 2
    assert table.covered(fix)[-150:].double().mean() > 0.8


@pytest.mark.parametrize("form", ["arrivals", "delays"])
def test_steady_offsets_are_found_and_taken_off_whichever_column_a_sensor_is_in(table, form):
    late, ids = 3 * STD * torch.randn(8, dtype=torch.float64), torch.rand(600, 8).argsort(1)
    table = table._replace(sensors=table.sensors[ids], arrivals=(table.arrivals + late).gather(1, ids))
    arguments = {"speed": 343, form: table.arrivals if form == "arrivals" else table.delays()}
    pooled = pool_noise(table.sensors, ids=ids, **arguments)
    torch.testing.assert_close(pooled.offsets, late - late.mean(), atol=STD / 2, rtol=0)
    alone, together = solve(table.sensors, **arguments), solve(table.sensors, **arguments, **pooled.arguments(ids))
    assert table.errors(together).nanmedian() < table.errors(alone).nanmedian() / 2
    assert table.covered(together).double().mean() > 0.93


def test_offsets_that_one_spot_cannot_reveal_stay_in_the_ellipse(heard):
    covered = []
    for _ in range(20):
        scene = heard(torch.rand(10, 2) * 100, (torch.rand(2) * 60 + 20).expand(20, 2), noise=0.02)
        arguments = {"speed": 343, "arrivals": scene.arrivals + 0.2 / 343 * torch.randn(10)}
        fix = solve(scene.sensors, **arguments, **pool_noise(scene.sensors, **arguments).arguments())
        covered.append(scene.covered(fix))
    assert torch.stack(covered).double().mean() > 0.75


def test_nothing_is_pooled_from_too_few_events_or_sensors(table):
    assert pool_noise(table.sensors, speed=343, arrivals=table.arrivals[:3]) is None
    assert pool_noise(table.sensors, speed=343, arrivals=table.arrivals[:0]) is None
    assert pool_noise(table.sensors[:4], speed=343, arrivals=table.arrivals[:20, :4]) is None


def test_exact_data_stays_exact(table, heard):
    scene = heard(table.sensors, table.sources)
    pooled = pool_noise(scene.sensors, speed=343, arrivals=scene.arrivals)
    fix = solve(scene.sensors, speed=343, arrivals=scene.arrivals, **(pooled.arguments() if pooled else {}))
    assert fix.ok.all()
    assert fix.inliers.all()
    assert scene.errors(fix).max() < 1e-6


@pytest.mark.parametrize("ids", [[0.5] * 8, [-1] * 8, [0, 1, 2]])
def test_bad_ids_are_refused(table, ids):
    with pytest.raises(ValueError, match="ids must number the sensors"):
        pool_noise(table.sensors, speed=343, arrivals=table.arrivals, ids=ids)
