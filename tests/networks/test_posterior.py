import pytest
import torch

from tdoanet.networks.posterior import find_modes

BOX = torch.tensor([[[0.0, 0, 0], [8, 6, 3]]], dtype=torch.float64)


def mixture(*parts):
    """The log density of Gaussians, each a share, a mean and three standard deviations."""
    shares, means, stds = (torch.tensor(field, dtype=torch.float64) for field in zip(*parts, strict=True))
    normal = torch.distributions.Normal(means, stds)
    return lambda points: (normal.log_prob(points[:, :, None]).sum(-1) + shares.log()).logsumexp(-1)


@pytest.mark.parametrize("std", [(0.02, 0.02, 0.02), (0.3, 0.3, 0.3), (0.6, 0.05, 0.1)])
def test_a_gaussian_comes_back_with_its_mean_and_spread(std):
    modes = find_modes(mixture((1, (4.1, 2.7, 1.5), std)), BOX, 0.03, 1)
    std = torch.tensor(std)
    assert ((modes.position[0, 0] - torch.tensor([4.1, 2.7, 1.5])).abs() < 0.3 * std).all()
    assert ((modes.covariance[0, 0].diagonal().sqrt() / std).log().abs() < 0.25).all()
    assert modes.other_probability < 0.02


def test_a_second_mode_gets_its_share_of_the_probability_or_is_a_second_source():
    score = mixture((0.75, (2, 2, 1), (0.05,) * 3), (0.25, (6, 4, 2), (0.2,) * 3))
    one, two = find_modes(score, BOX, 0.03, 1), find_modes(score, BOX, 0.03, 2, hints=torch.ones(1, 1, 3).double())
    assert abs(one.other_probability.item() - 0.25) < 0.08
    assert (one.second_mode[0, 0] - torch.tensor([6, 4, 2])).norm() < 0.3
    assert (two.position[0] - torch.tensor([[2, 2, 1], [6, 4, 2]])).norm(dim=1).max() < 0.1
    assert two.other_probability.max() < 0.05


def test_a_box_with_no_height_is_searched_in_its_plane():
    box = BOX.clone()
    box[..., 2] = 1.5
    modes = find_modes(mixture((1, (4, 3, 1.5), (0.1,) * 3)), box, 0.03, 1)
    assert modes.covariance[0, 0].diagonal().sqrt().tolist() == pytest.approx([0.1, 0.1, 0], abs=0.015)
