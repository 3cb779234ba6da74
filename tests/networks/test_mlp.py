import numpy as np
import pytest
import torch
from scipy.fft import dct
from scipy.special import expit, rel_entr

from tdoanet.networks import ChirpMLP
from tdoanet.simulation.chirps import ChirpRecipe, chirp_pairs

BATCH = chirp_pairs(ChirpRecipe(), 8, "train", torch.arange(20))


def test_the_loss_terms_are_the_papers():
    torch.manual_seed(0)
    network = ChirpMLP(l2=0.01, sparsity=0.2, sparsity_target=0.1)
    torch.nn.init.normal_(network.output.weight, std=0.1)
    torch.nn.init.normal_(network.output.bias, std=0.1)
    first, first_bias, second, second_bias = (weights.detach().double().numpy() for weights in network.parameters())
    assert (first.shape, second.shape) == ((30, 1408), (401, 30))
    hidden = expit(BATCH[0].flatten(1).numpy() @ first.T + first_bias)
    misfit = hidden @ second.T + second_bias - np.eye(401)[BATCH[1]]
    expected = {
        "squared_error": 0.5 * (misfit**2).sum(1).mean(),
        "sparsity": 0.2 * (rel_entr(0.1, hidden.mean(0)) + rel_entr(0.9, 1 - hidden.mean(0))).sum(),
        "l2": 0.01 * 0.5 * ((first**2).sum() + (second**2).sum()),
    }
    assert {name: term.item() for name, term in network.loss_terms(BATCH).items()} == pytest.approx(expected, rel=1e-4)


def test_the_other_input_forms_are_the_sum_and_its_dct():
    total = BATCH[0].sum(1)
    assert torch.equal(ChirpMLP(inputs="sum").features(BATCH[0]), total)
    expected = dct(total.numpy(), norm="ortho")[:, :176]
    np.testing.assert_allclose(ChirpMLP(inputs="dct").features(BATCH[0]), expected, atol=1e-4)


def test_leading_axes_are_a_batch_and_other_frames_are_refused():
    assert ChirpMLP()(torch.zeros(3, 4, 2, 704)).shape == (3, 4, 401)
    with pytest.raises(ValueError, match=r"\(\.\.\., 2, 704\), got \(2, 700\)"):
        ChirpMLP()(torch.zeros(2, 700))


@pytest.mark.parametrize("setting", [{"hidden_units": 0}, {"inputs": "fft"}, {"l2": -1}, {"sample_rate": 0}])
def test_impossible_settings_are_refused_by_name(setting):
    with pytest.raises(ValueError, match=next(iter(setting))):
        ChirpMLP(**setting)
