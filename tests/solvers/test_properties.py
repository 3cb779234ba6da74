"""Changes to the input that must change the answer in just one way, or not at all."""

import pytest
import torch
from torch.testing import assert_close
from torch.utils._python_dispatch import TorchDispatchMode

from tdoanet import Status, solve
from tdoanet.solvers import candidates


@pytest.fixture(params=[None, 0.05 / 343], ids=["estimated", "given"])
def std(request):
    return request.param


@pytest.fixture
def mixed(random_scene):
    """Clean events, events with an outlier or a gap, and some that have no answer."""
    scene = random_scene(60, noise=0.05, region=200)
    scene.arrivals[:15, 2] += 0.03
    scene.arrivals[10:25, 5] = torch.nan
    scene.arrivals[25, 2:] = torch.nan
    scene.arrivals[26] = torch.rand(8)
    return scene


def assert_same(fix, expected, move=lambda points: points, turn=None, within=1e-5, alike=True):
    turn = torch.eye(3, dtype=torch.float64) if turn is None else turn
    assert torch.equal(fix.status, expected.status)
    ok = expected.ok
    assert ok.double().mean() > 0.8
    assert_close(fix.position[ok], move(expected.position[ok]), atol=within, rtol=0)
    ok = ok & alike
    assert_close(fix.covariance[ok], turn @ expected.covariance[ok] @ turn.T, atol=within**2 * 1e4, rtol=1e-3)


def test_moving_the_array_to_map_coordinates_moves_the_answer(mixed, std):
    shift = torch.tensor([371_000.0, 5_934_000, 700])
    expected = solve(mixed.sensors, speed=343, arrivals=mixed.arrivals, std=std)
    assert_same(solve(mixed.sensors + shift, speed=343, arrivals=mixed.arrivals, std=std), expected, shift.add)


@pytest.mark.parametrize("about_any_axis", [False, True])
def test_turning_the_array_turns_the_answer(mixed, std, about_any_axis):
    turn = torch.linalg.qr(torch.randn(3, 3, dtype=torch.float64)).Q
    known = {"speed": 343, "wind_std": 0}  # wind is horizontal
    if not about_any_axis:
        turn, known = torch.block_diag(torch.linalg.qr(turn[:2, :2]).Q, turn.new_ones(1, 1)), {"speed": 343}
    expected = solve(mixed.sensors, arrivals=mixed.arrivals, std=std, **known)
    fix = solve(mixed.sensors @ turn.T, arrivals=mixed.arrivals, std=std, **known)
    assert_same(fix, expected, lambda points: points @ turn.T, turn)
    assert_close(fix.direction[fix.ok], expected.direction[fix.ok] @ turn.T, atol=1e-6, rtol=0)


@pytest.mark.parametrize("scale", [1e-4, 3e3])
def test_scaling_the_array_and_the_speed_scales_the_answer(mixed, std, scale):
    def scaled(by):  # the medium's errors are stated, as the typical ones depend on the speed
        medium = {"speed": 343 * by, "speed_std": by, "wind_std": 2 * by, "path_std": 1e-4}
        return solve(mixed.sensors * by, arrivals=mixed.arrivals, std=std, **medium)

    expected, fix = scaled(1), scaled(scale)
    # A tiny array may have been surveyed by hand, so there an outlier might also be noise, and widens the ellipse.
    alike = ~expected.rejected.any(1) | (scale > 1 or std is not None)
    assert_same(fix, expected, lambda at: at * scale, scale * torch.eye(3, dtype=torch.float64), 1e-5 * scale, alike)


def test_reordering_the_sensors_reorders_only_the_measurements(mixed, std):
    order = torch.randperm(8)
    expected = solve(mixed.sensors, speed=343, arrivals=mixed.arrivals, std=std)
    fix = solve(mixed.sensors[:, order], speed=343, arrivals=mixed.arrivals[:, order], std=std)
    assert_same(fix, expected)
    assert torch.equal(fix.inliers[fix.ok], expected.inliers[fix.ok][:, order])
    assert_close(fix.residuals[fix.ok], expected.residuals[fix.ok][:, order], equal_nan=True)


def test_shifting_each_events_clock_changes_nothing(mixed, std):
    expected = solve(mixed.sensors, speed=343, arrivals=mixed.arrivals, std=std)
    assert_same(solve(mixed.sensors, speed=343, arrivals=mixed.arrivals + 1e4 * torch.randn(60, 1), std=std), expected)


def test_absent_sensors_change_nothing(mixed, std):
    expected = solve(mixed.sensors, speed=343, arrivals=mixed.arrivals, std=std)
    sensors = torch.cat([mixed.sensors, torch.full((60, 4, 3), torch.nan), torch.full((60, 4, 3), 1e6)], 1)
    arrivals = torch.cat([mixed.arrivals, torch.zeros(60, 4), torch.full((60, 4), torch.nan)], 1)
    assert_same(solve(sensors, speed=343, arrivals=arrivals, std=std), expected)


@pytest.mark.parametrize("form", ["arrivals", "delays"])
def test_a_batch_equals_its_members_and_its_chunks(mixed, std, form, monkeypatch):
    measured = mixed.arrivals if form == "arrivals" else mixed.delays()
    whole = solve(mixed.sensors, speed=343, std=std, **{form: measured})
    monkeypatch.setattr(candidates, "CACHE_VALUES", 96)
    chunked = solve(mixed.sensors, speed=343, std=std, **{form: measured})
    events = [event for event in range(0, 60, 3) if event != 26] + [25]
    members = [solve(mixed.sensors[event], speed=343, std=std, **{form: measured[event]}) for event in events]
    for name, field in vars(whole).items():
        assert_close(getattr(chunked, name)[events], field[events], equal_nan=True, atol=1e-6, rtol=1e-6)
        alone = torch.stack([getattr(member, name) for member in members])
        assert_close(alone, field[events], equal_nan=True, atol=1e-6, rtol=1e-6)


@pytest.mark.parametrize("form", ["arrivals", "delays"])
@pytest.mark.parametrize(("sensors", "dims"), [(1, 2), (3, 2), (4, 3), (6, 2), (9, 3)])
def test_no_finite_input_is_ok_without_a_finite_position(sensors, dims, form, std):
    torch.manual_seed(sensors)
    size = sensors if form == "arrivals" else sensors * (sensors - 1) // 2

    def wild(*shape):
        """Whole numbers, which coincide and line up, at sizes from tiny to enormous."""
        powers = torch.tensor([-300, -30, -3, 0, 0, 0, 0, 0, 3, 30, 300.0], dtype=torch.float64)
        return torch.randint(-2, 3, shape) * 10 ** powers[torch.randint(11, (shape[0],) + (1,) * (len(shape) - 1))]

    measured = wild(200, size) / 343 * (torch.rand(200, 1) < 0.8)
    fix = solve(wild(200, sensors, dims), speed=343, std=std, **{form: measured})
    placed = (fix.status != Status.DIRECTION_ONLY) & (fix.status != Status.UNDERDETERMINED)
    assert torch.equal(fix.position.isfinite().all(1), placed)
    assert not fix.covariance[fix.ok].isnan().any()
    assert fix.direction[fix.status == Status.DIRECTION_ONLY].isfinite().all()


class Recorder(TorchDispatchMode):
    """Counts array operations, the numbers that they produce, and those that would make a GPU's host wait."""

    operations = numbers = waits = 0

    def __torch_dispatch__(self, function, types, args=(), kwargs=None):
        result = function(*args, **(kwargs or {}))
        self.operations += 1
        self.numbers += result.numel() if isinstance(result, torch.Tensor) else 0
        self.waits += any(name in str(function) for name in ("nonzero", "_local_scalar_dense", "item", "unique"))
        return result


def recorded(scene, **arguments):
    with Recorder() as recorder:
        solve(scene.sensors, speed=343, arrivals=scene.arrivals, **arguments)
    return recorder


@pytest.mark.parametrize("counts", [(2, 30), (2500, 7500)])  # long batches loop over the sensors, to stay in the cache
def test_ordinary_events_take_a_fixed_number_of_operations_and_few_waits(heard, counts):
    sensors = 100.0 * torch.cartesian_prod(*[torch.tensor([0, 1])] * 3) + 10 * torch.rand(8, 3)
    _, few, many = (recorded(heard(sensors, 30 + 40 * torch.rand(count, 3))) for count in (1, *counts))
    assert few.operations == many.operations
    assert 0 < many.waits <= 5


@pytest.mark.parametrize("wrong", [0, 0.2])
def test_work_grows_in_proportion_to_the_sensors(random_scene, wrong):
    scenes = [random_scene(10, sensors, 0.05) for sensors in (1000, 10_000)]
    for scene in scenes:
        scene.arrivals.add_((torch.rand_like(scene.arrivals) < wrong) * (0.01 + 0.1 * torch.rand_like(scene.arrivals)))
    small, large = (recorded(scene).numbers for scene in scenes)
    assert large < 30 * small  # its square would be 100


@pytest.mark.filterwarnings("ignore:Dynamo")
@pytest.mark.slow
def test_torch_compile_gives_the_same_fixes(mixed):
    compiled = torch.compile(solve, backend="eager")
    for event in (40, 0):  # a plain one, and one with an outlier
        given = {"sensors": mixed.sensors[event], "arrivals": mixed.arrivals[event], "speed": 343}
        assert_same(compiled(**given), solve(**given))
