"""Geometries and faults that other tools get wrong, each at several sizes and speeds."""

import math

import pytest
import torch
from torch.testing import assert_close

from tdoanet import Status, solve
from tdoanet.geometry import SPEED_OF_LIGHT, all_pairs

CORNER = [[0, 0, 0], [100, 0, 0], [0, 100, 0], [0, 0, 100]]
FLAT = [[0, 0, 0], [100, 0, 0], [0, 100, 0], [90, 110, 0], [40, -20, 0]]
EIGHT = [[0, 0, 0], [100, 5, 10], [8, 95, 0], [90, 100, 20], [5, 10, 90], [95, 0, 80], [0, 90, 100], [85, 95, 95]]


def points(values):
    return torch.tensor(values, dtype=torch.float64)


@pytest.fixture(params=[(1, 1500), (0.01, 1500), (10_000, 1500), (1, SPEED_OF_LIGHT)], ids=str)
def run(request, heard, device):
    """Solve a case with its lengths scaled, and give the answer back at the case's own size."""
    scale, speed = request.param

    def run_case(sensors, source, noise=0.0, late=0.0, std=None, as_pairs=False, height=None, bounds=None):
        scene = heard(points(sensors) * scale, points(source) * scale, noise * scale, speed)
        scene = scene._replace(arrivals=scene.arrivals + points(late) * scale / speed)
        fix = solve(
            scene.sensors.to(device),
            speed=speed,
            **({"delays": scene.delays()} if as_pairs else {"arrivals": scene.arrivals}),
            std=None if std is None else std * scale / speed,
            height=None if height is None else height * scale,
            bounds=None if bounds is None else points(bounds) * scale,
        )
        assert fix.position.device.type == device.type
        powers = {"position": 1, "alternative": 1, "covariance": 2}
        return type(fix)(
            **{k: v.cpu() / scale ** powers[k] if k in powers else v.cpu() for k, v in fix.tensors.items()}
        )

    return run_case


def assert_at(position, expected, within=1e-3):
    assert_close(position, points(expected), atol=within, rtol=0)


def test_four_sensors_find_a_source_to_a_millimetre(run):
    fix = run(CORNER, [30, 40, 20])
    assert fix.status == Status.OK
    assert_at(fix.position, [30, 40, 20])
    assert fix.alternative.isnan().all()
    assert fix.covariance.isinf().all()  # nothing to spare, and no noise given


def test_two_roots_are_both_reported_and_bounds_choose_between_them(run):
    sensors = [[0, 0], [10, 0], [0, 10]]
    fix = run(sensors, [-5, -5])
    assert fix.status == Status.AMBIGUOUS
    assert_at(torch.stack([fix.position, fix.alternative]).sort(0).values, [[-5, -5], [0.53, 0.53]], 0.01)
    for bounds, expected in (([[-20, -20], [-1, -1]], [-5, -5]), ([[0, 0], [10, 10]], [0.53, 0.53])):
        fix = run(sensors, [-5, -5], bounds=bounds)
        assert fix.status == Status.OK
        assert_at(fix.position, expected, 0.01)


@pytest.mark.parametrize("count", [4, 5])
def test_a_flat_array_gives_the_mirror_image_unless_height_or_bounds_rule_it_out(run, count):
    fix = run(FLAT[:count], [30, 40, -25])
    assert fix.status == Status.AMBIGUOUS
    assert_at(fix.position, [30, 40, 25])
    assert_at(fix.alternative, [30, 40, -25])
    assert fix.direction[2] > 0
    for known in ({"height": -25}, {"bounds": [[-math.inf] * 3, [math.inf, math.inf, 0]]}):
        fix = run(FLAT[:count], [30, 40, -25], **known)
        assert fix.status == Status.OK
        assert_at(fix.position, [30, 40, -25])


@pytest.mark.parametrize("std", [None, 0.01])
def test_a_source_in_the_plane_of_a_flat_array_has_one_position(run, std):
    fix = run(FLAT, [30, 40, 0], std=std)
    assert fix.status == Status.OK
    assert_at(fix.position, [30, 40, 0], 0.01)


@pytest.mark.parametrize("count", [3, 4])
def test_a_line_in_two_dimensions_gives_the_mirror_image(run, count):
    fix = run([[0, 0], [10, 0], [25, 0], [40, 0]][:count], [12, -9])
    assert fix.status == Status.AMBIGUOUS
    assert_at(torch.stack([fix.position, fix.alternative]), [[12, 9], [12, -9]])


@pytest.mark.parametrize("std", [None, 0.01])
@pytest.mark.parametrize(
    ("sensors", "source", "allowed"),
    [
        ([[-1, -1, 0], [1, -1, 0], [1, 1, 0], [-1, 1, 0]], [0, 0, 5], [Status.UNDERDETERMINED, Status.DIRECTION_ONLY]),
        ([[0, 0], [10, 0]], [3, 4], [Status.UNDERDETERMINED]),
        ([[5, 5, 5]] * 6, [3, 4, 0], [Status.UNDERDETERMINED]),
        ([[0.1, 0.2, 0.3]] * 3 + [[9, 0, 0]] * 3, [3, 4, 0], [Status.UNDERDETERMINED]),
        ([[0, 0, 0], [10, 0, 0], [0, 10, 0]] * 2, [3, 4, 6], [Status.UNDERDETERMINED, Status.DIRECTION_ONLY]),
        ([[step, 2 * step, -step] for step in (0, 1, 3, 4, 7, 9)], [3, 4, 6], [Status.UNDERDETERMINED]),
    ],
    ids=["on the axis of a square", "two sensors", "one spot", "two spots", "three spots", "a line in space"],
)
def test_a_geometry_that_cannot_tell_gives_no_position(run, sensors, source, allowed, std):
    fix = run(sensors, source, std=std)
    assert fix.status in allowed
    assert fix.position.isnan().all()


@pytest.mark.parametrize("std", [None, 3.43e-4])
@pytest.mark.parametrize("flat", [False, True])
def test_a_small_array_gives_the_direction_of_a_far_source(run, flat, std):
    ring = [[math.cos(turn * math.pi / 4), math.sin(turn * math.pi / 4), 0] for turn in range(8)]
    sensors = points(ring) * 0.025 if flat else points(EIGHT) * 0.0005
    direction = points([0.48, -0.64, 0.6])
    fix = run(sensors.tolist(), [(20 * direction).tolist()] * 30, noise=3.43e-4, std=std)
    assert (fix.status == Status.DIRECTION_ONLY).all()
    assert fix.position.isnan().all()
    assert (fix.direction @ direction).min() > math.cos(math.radians(3))


@pytest.mark.parametrize("std", [None, 0.05])
def test_a_late_sensor_is_rejected_whichever_it_is(run, std):
    fix = run(EIGHT, [[30, 40, 20]] * 8, noise=0.05, late=(4 * torch.eye(8)).tolist(), std=std)
    assert fix.ok.all()
    assert torch.equal(fix.inliers, ~torch.eye(8, dtype=torch.bool))
    assert torch.equal(fix.rejected, ~fix.inliers)
    assert_at(fix.position, [[30, 40, 20]] * 8, 0.3)


@pytest.mark.parametrize("as_pairs", [False, True])
@pytest.mark.parametrize("count", [4, 5, 6, 8])
@pytest.mark.parametrize("late", [200, 1e7])
def test_a_delay_longer_than_the_spacing_is_rejected_or_inconsistent(run, count, late, as_pairs):
    fix = run(EIGHT[:count], [30, 40, 20], late=[0, late] + [0] * (count - 2), as_pairs=as_pairs)
    if count >= 6 or fix.status != Status.INCONSISTENT:
        assert fix.ok
        assert fix.rejected.nonzero().tolist() == [[1]]
        assert_at(fix.position, [30, 40, 20])


@pytest.mark.parametrize("form", ["no noise", "std", "std of each", "covariance"])
@pytest.mark.parametrize("pairs", [all_pairs(8), [[k, 0] for k in range(1, 8)], [[k, k + 1] for k in range(7)]])
def test_pairs_give_the_same_position_and_covariance_as_their_arrivals(heard, pairs, form):
    scene, pairs = heard(EIGHT, [30, 40, 20], noise=0.03), torch.as_tensor(pairs)
    if form == "std of each" and len(pairs) < 28:
        pairs = torch.cat([pairs, torch.tensor([[0, 2], [1, 2]])])  # it takes a triangle to tell each sensor's share
    std = torch.linspace(1e-4, 3e-4, 8, dtype=torch.float64)
    incidence = torch.eye(8, dtype=torch.float64)[pairs[:, 0]] - torch.eye(8, dtype=torch.float64)[pairs[:, 1]]
    covariance = incidence * std**2 @ incidence.T
    of_arrivals, of_pairs = {
        "no noise": ({}, {}),
        "std": ({"std": 1e-4}, {"std": math.sqrt(2) * 1e-4}),
        "std of each": ({"std": std}, {"std": covariance.diagonal().sqrt()}),
        "covariance": ({"covariance": (std**2).diag()}, {"covariance": covariance}),
    }[form]
    expected = solve(scene.sensors, speed=343, arrivals=scene.arrivals, **of_arrivals)
    fix = solve(scene.sensors, speed=343, delays=scene.delays(pairs), pairs=pairs, **of_pairs)
    assert fix.ok
    assert fix.inliers.all()
    assert_close(fix.position, expected.position, atol=1e-6, rtol=0)
    assert_close(fix.covariance, expected.covariance, atol=0, rtol=1e-4)


@pytest.mark.parametrize("std", [None, 1e-9])
def test_rounding_of_large_times_counts_as_noise(random_scene, heard, std, assert_honest):
    scene = heard(*random_scene(300, array=(1e5, 1e5, 1e5), region=1e5)[:2], speed=SPEED_OF_LIGHT)
    fix = solve(scene.sensors, speed=SPEED_OF_LIGHT, arrivals=scene.arrivals + 1.7e9, std=std)
    assert fix.ok.all()
    assert scene.errors(fix).median() > 10
    assert_honest(*scene.misses(fix), widest=2)  # a type's spacing is known to a factor of two
    assert fix.covariance[:, 0, 0].median().sqrt() < 100


def test_rounding_of_float32_map_coordinates_counts_as_noise(random_scene, assert_honest):
    scene, origin = random_scene(300), points([371_000, 5_934_000, 700])
    fix = solve((scene.sensors + origin).float(), speed=343, arrivals=scene.arrivals, std=1e-6)
    assert fix.ok.double().mean() > 0.98
    assert_honest(*scene._replace(sources=scene.sources + origin).misses(fix), widest=2.5)
