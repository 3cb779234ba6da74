import re

import pytest
import torch

from tdoanet import solve
from tdoanet.solvers import pool_noise

STD = 0.05 / 343
STILL = {"speed_std": 0, "wind_std": 0}  # or the ellipses would also hold errors that these scenes lack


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


def test_events_of_unequal_noise_keep_their_own_error_bars(table, heard, assert_honest):
    exact = heard(table.sensors, table.sources).arrivals
    arrivals = exact + (table.arrivals - exact) * torch.logspace(-1, 1, 600).unsqueeze(1)
    pooled = pool_noise(table.sensors, speed=343, arrivals=arrivals)
    fix = solve(table.sensors, speed=343, arrivals=arrivals, **STILL, **pooled.arguments())
    assert pooled.std_dof < 2
    assert_honest(*table.misses(fix, slice(-150, None)), least=0.87)  # of the noisiest quarter alone


@pytest.mark.parametrize("form", ["arrivals", "delays"])
def test_steady_offsets_are_found_and_taken_off_whichever_column_a_sensor_is_in(table, form, assert_honest):
    late, ids = 3 * STD * torch.randn(8, dtype=torch.float64), torch.rand(600, 8).argsort(1)
    table = table._replace(sensors=table.sensors[ids], arrivals=(table.arrivals + late).gather(1, ids))
    arguments = {"speed": 343, **STILL, form: table.arrivals if form == "arrivals" else table.delays()}
    pooled = pool_noise(table.sensors, ids=ids, **arguments)
    torch.testing.assert_close(pooled.offsets, late - late.mean(), atol=STD / 2, rtol=0)
    alone, together = solve(table.sensors, **arguments), solve(table.sensors, **arguments, **pooled.arguments(ids))
    assert table.errors(together).nanmedian() < table.errors(alone).nanmedian() / 2
    assert_honest(*table.misses(together))


def test_offsets_that_one_spot_cannot_reveal_stay_in_the_ellipse(heard, assert_honest):
    misses = []
    for _ in range(40):
        scene = heard(torch.rand(10, 2) * 100, (torch.rand(2) * 60 + 20).expand(20, 2), noise=0.02)
        arguments = {"speed": 343, **STILL, "arrivals": scene.arrivals + 0.2 / 343 * torch.randn(10)}
        fix = solve(scene.sensors, **arguments, **pool_noise(scene.sensors, **arguments).arguments())
        misses.append(scene.misses(fix))
    assert_honest(*map(torch.cat, zip(*misses, strict=True)))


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


def both(scene, arrivals, times=None, speed=343):
    """What pooling found, and the fixes with it and without."""
    pooled, given = (
        pool_noise(scene.sensors, speed=speed, arrivals=arrivals, times=times),
        {"speed": speed, "arrivals": arrivals},
    )
    return pooled, solve(scene.sensors, **given, **pooled.arguments(times=times)), solve(scene.sensors, **given)


def test_a_speed_that_the_table_shows_is_taken_unless_it_is_held(table):
    pooled, together, alone = both(table, table.arrivals, speed=353)
    assert abs(pooled.speed - 343) < 4 * pooled.speed_std < 0.5
    assert f"a speed of {pooled.speed:.6g}" in pooled.describe("ABCDEFGH")
    assert table.errors(together).nanmedian() < table.errors(alone).nanmedian() / 4
    assert pool_noise(table.sensors, speed=353, speed_std=0, arrivals=table.arrivals).speed_factor == 1
    assert pool_noise(table.sensors, speed=343, arrivals=table.arrivals).speed_std is None


def test_clocks_that_drift_apart_are_corrected_and_named(table):
    times, drifts = torch.linspace(0, 600, 600).double(), torch.linspace(-30e-6, 30e-6, 8)
    pooled, together, _ = both(table, table.arrivals + times[:, None] * drifts, times)
    assert re.search(r"H gains (59|60)\S* ppm on A", pooled.describe("ABCDEFGH"))
    assert table.errors(together).nanmedian() < 0.25
    with pytest.raises(ValueError, match="need a time"):
        pooled.arguments()


def test_a_drift_that_one_spot_shows_is_reported(heard, assert_honest):
    scene, times = heard(torch.rand(8, 2) * 100, torch.full((100, 2), 50.0), noise=0.05), torch.linspace(0, 600, 100)
    pooled, together, _ = both(scene, scene.arrivals + times[:, None] * 20e-6 * torch.randn(8), times)
    assert "drift apart" in pooled.describe("ABCDEFGH")
    assert_honest(*scene.misses(together, together.ok), widest=3.5)  # with the usual wind, of which it has none


@pytest.mark.parametrize("spots", [1, 2, 3, 6])
def test_echoes_that_belong_to_one_spot_do_not_spoil_the_others(heard, spots):
    spot = torch.arange(90) % spots
    scene = heard(torch.rand(8, 2) * 100, (torch.rand(spots, 2) * 60 + 20)[spot], noise=0.05)
    _, together, alone = both(scene, scene.arrivals + (spot == 0)[:, None] * torch.eye(8)[0] * 8 / 343)
    assert scene.errors(together).nanquantile(0.9) < 1.2 * scene.errors(alone).nanquantile(0.9)
    assert together.covariance[:, 0, 0].nanmedian() < 2 * alone.covariance[:, 0, 0].nanmedian()


def test_the_one_late_sensor_is_blamed_alone_where_single_events_cannot_tell(heard):
    scene = heard(torch.rand(6, 3) * 100, torch.rand(150, 3) * 100, noise=0.05)
    pooled, together, _ = both(scene, scene.arrivals + torch.eye(6)[2] * 3 / 343)
    assert (343 * pooled.offsets).tolist() == pytest.approx([0, 0, 3, 0, 0, 0], abs=0.1)
    assert pooled.offset_std < 3 * STD
    assert scene.errors(together).nanmedian() < 0.3


def test_a_fixed_source_is_placed_alike_whichever_sensors_hear_it_and_echoes_do_not_widen_its_ellipse(heard):
    scene = heard(torch.rand(9, 2) * 100, torch.full((200, 2), 45.0), noise=0.05)
    late = (0.3 * torch.randn(9) + torch.tensor([0, 18.0, 12, 0, 0, 0, 0, 0, 0])) / 343
    arrivals = (scene.arrivals + late).masked_fill(torch.rand(200, 9) < 0.1, torch.nan)
    pooled, together, alone = both(scene, arrivals)
    assert pooled.extra_std.nonzero().flatten().tolist() == [1, 2]
    assert together.position[together.ok].std(0).max() < alone.position[alone.ok].std(0).max() / 2
    assert (6 * together.covariance[:, 0, 0]).sqrt().nanmedian() < 4
    assert scene.covered(together)[together.ok].all()


def test_spots_that_are_each_heard_by_their_own_sensors_are_not_taken_for_one(heard):
    spot, towns = torch.arange(24) % 3, torch.tensor([[0.0, 0], [4000, 500], [1500, 6000]])
    sensors = (towns[:, None] + torch.rand(3, 8, 2) * 600).flatten(0, 1)
    scene = heard(sensors, (towns + 300)[spot], noise=0.2)
    arrivals = (scene.arrivals + 2 / 343 * torch.randn(24)).where(torch.arange(24) // 8 == spot[:, None], torch.nan)
    _, together, _ = both(scene, arrivals)
    assert together.ok.all()
    assert scene.errors(together).max() < 8


def test_events_at_one_spot_agree_whichever_sensors_hear_them(heard):
    scene = heard(torch.rand(9, 2) * 100, torch.full((60, 2), 45.0), noise=0.01)
    arrivals = (scene.arrivals + 0.2 / 343 * torch.randn(9)).masked_fill(torch.rand(60, 9) < 0.25, torch.nan)
    _, together, alone = both(scene, arrivals)
    assert together.position[together.ok].std(0).max() < alone.position[alone.ok].std(0).max() / 3
