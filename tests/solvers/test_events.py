import pytest
import torch

from tdoanet import EventTable, calibrate, solve, track


@pytest.fixture
def sparse(heard):
    """A source that crosses 12 sensors, and whose every event lists 7 of them in an order of its own."""
    times = torch.arange(60.0, dtype=torch.float64)
    path = 50 + 35 * torch.stack([(times / 9).cos(), (times / 6).sin()], 1)
    scene, ids = heard(torch.rand(12, 2) * 100, path, noise=0.02), torch.rand(60, 12).argsort(1)[:, :7]
    table = EventTable.of(scene.sensors, speed=343, arrivals=scene.arrivals.gather(1, ids), ids=ids, times=times)
    listed = torch.zeros(60, 12, dtype=torch.bool).scatter(1, ids, True)
    return scene, table, {"speed": 343, "arrivals": (scene.arrivals + times[:, None]).where(listed, torch.nan)}


def test_solve_track_and_calibrate_take_one_table_as_they_take_its_arrays(sparse):
    scene, table, arrays = sparse
    assert scene.errors(solve(table)).max() < 0.2
    for function in (solve, track):
        torch.testing.assert_close(
            function(table).position, function(scene.sensors, **arrays).position, atol=1e-3, rtol=0
        )
    found, expected = calibrate(table).deployment, calibrate(scene.sensors, **arrays).deployment
    torch.testing.assert_close(found.sensors, expected.sensors, atol=1e-2, rtol=0)


@pytest.mark.parametrize("function", [solve, track, calibrate])
def test_measurements_beside_a_table_are_refused(sparse, function):
    with pytest.raises(ValueError, match="holds its own std"):
        function(sparse[1], std=1e-4)


@pytest.mark.parametrize(
    ("wrong", "message"),
    [
        ({"ids": [[0, 1, 2, 9]]}, "from 0 to 3"),
        ({"times": [torch.nan]}, "finite"),
        ({"labels": [0.5]}, "whole numbers"),
    ],
)
def test_a_wrong_column_is_named(wrong, message):
    with pytest.raises(ValueError, match=message):
        EventTable.of(torch.rand(4, 2), speed=343, arrivals=torch.zeros(1, 4), **wrong)
