import copy

import numpy as np
import pytest
import torch

from tdoanet.optim import RMSPropAF


def algorithm_1(gradient, position, steps, rate=0.01, threshold=0.99, smoothing=1e-6, length=20):
    """The paper's listing, line by line."""
    buffers, accumulated, path = np.zeros((length + 1, len(position))), np.zeros(len(position)), []
    for k in range(1, steps + 1):
        slope = gradient(position)
        buffers[k - length * ((k - 1) // length)] = slope * slope
        largest, smallest = buffers[1:].max(0), buffers[1:].min(0)
        decay = np.maximum(threshold, (largest - smallest) / (largest + smallest + 1))
        accumulated = decay * accumulated + (1 - decay) * slope * slope
        position = position - rate / (smoothing + np.sqrt(accumulated)) * slope
        path.append(position)
    return np.array(path)


def walk(optimizer, parameters, steps):
    for _ in range(steps):
        optimizer.zero_grad()
        sum((parameter.abs() ** 4).sum() for parameter in parameters).backward()
        optimizer.step()


@pytest.mark.parametrize(
    ("ours", "theirs"),
    [
        ({}, {}),
        ({"window": 1}, {"length": 1}),
        (
            {"lr": 0.02, "rho": 0.5, "eps": 0.01, "window": 4},
            {"rate": 0.02, "threshold": 0.5, "smoothing": 0.01, "length": 4},
        ),
    ],
)
def test_every_step_matches_algorithm_1(ours, theirs, device):
    start = np.array([2.5, -1.0, 0.2])
    point = torch.tensor(start, device=device, requires_grad=True)
    optimizer = RMSPropAF([point], **ours)
    for expected in algorithm_1(lambda position: 4 * position**3, start, 70, **theirs):
        walk(optimizer, [point], 1)
        np.testing.assert_allclose(point.detach().cpu(), expected, rtol=1e-7, atol=1e-9)


@pytest.mark.parametrize("shape", [(), (0,), (2, 3, 4)])
def test_elements_of_any_shape_move_independently(shape):
    block, single = torch.full(shape, 2.0, requires_grad=True), torch.tensor([2.0], requires_grad=True)
    walk(RMSPropAF([block, single]), [block, single], 30)
    torch.testing.assert_close(block, single[0].expand(shape))


def test_a_complex_parameter_moves_as_two_real_ones():
    number, parts = torch.tensor([1 + 2j], requires_grad=True), torch.tensor([[1.0, 2.0]], requires_grad=True)
    optimizer = RMSPropAF([number, parts])
    (number.abs().square().sum() + parts.square().sum()).backward()
    optimizer.step()
    torch.testing.assert_close(torch.view_as_real(number), parts)


def test_groups_keep_their_own_settings_and_unused_parameters_stay():
    first, second, alone, unused = (torch.tensor([2.0], requires_grad=True) for _ in range(4))
    groups = [{"params": [first, unused]}, {"params": [second], "lr": 0.002, "window": 3}]
    walk(RMSPropAF(groups), [first, second], 10)
    walk(RMSPropAF([alone], lr=0.002, window=3), [alone], 10)
    assert second == alone != first
    assert unused == 2


def test_a_closure_is_called_with_gradients_on_and_its_loss_returned():
    point = torch.tensor([2.0], requires_grad=True)

    def closure():
        loss = point.square().sum()
        loss.backward()
        return loss

    with torch.no_grad():
        assert RMSPropAF([point]).step(closure) == 4
    assert point < 2


def test_a_saved_state_resumes_exactly(tmp_path):
    point = torch.tensor([5.0, -1.0], requires_grad=True)
    optimizer = RMSPropAF([point], window=7, rho=0.9)
    walk(optimizer, [point], 10)
    torch.save(optimizer.state_dict(), tmp_path / "state.pt")
    twin = copy.deepcopy(point)
    resumed = RMSPropAF([twin])
    resumed.load_state_dict(torch.load(tmp_path / "state.pt", weights_only=True))
    walk(optimizer, [point], 10)
    walk(resumed, [twin], 10)
    assert torch.equal(point, twin)


def test_a_scheduler_sets_the_rate():
    point = torch.tensor([2.0], requires_grad=True)
    optimizer = RMSPropAF([point])
    scheduler = torch.optim.lr_scheduler.StepLR(optimizer, 1, gamma=0.0)
    walk(optimizer, [point], 1)
    moved = point.item()
    scheduler.step()
    walk(optimizer, [point], 3)
    assert point.item() == moved < 2


def test_large_gradients_in_float32_take_the_same_step_as_in_float64():
    points = [torch.tensor([30.0], dtype=dtype, requires_grad=True) for dtype in (torch.float32, torch.float64)]
    walk(RMSPropAF(points), points, 1)
    assert points[0].item() == pytest.approx(points[1].item(), rel=1e-5)


@pytest.mark.parametrize("setting", [{"lr": -1}, {"rho": 1.0}, {"eps": float("nan")}, {"window": 0}, {"window": 2.5}])
def test_bad_settings_are_refused_in_any_group(setting):
    point = torch.zeros(1, requires_grad=True)
    with pytest.raises(ValueError, match=next(iter(setting))):
        RMSPropAF([point], **setting)
    with pytest.raises(ValueError, match=next(iter(setting))):
        RMSPropAF([{"params": [point], **setting}])
