import torch

from tdoanet.networks import ChirpFilterBank
from tdoanet.networks.filter_bank import EARLY, LEAD_IN
from tdoanet.simulation.chirps import ChirpRecipe, chirp_family, chirp_pairs


def test_the_response_is_the_sum_over_filters_and_onsets():
    torch.manual_seed(0)
    network = ChirpFilterBank(filters=3, taps=12, max_onset=4, frame=40, max_lag=9).double().requires_grad_(False)
    network.filters.normal_(std=0.3)
    network.biases.normal_()
    signals = torch.randn(2, 40, dtype=torch.float64)
    slope, floor = network.log_variance.exp()
    variance = slope * signals.diff().square().mean() / 2 + floor
    windows = torch.nn.functional.pad(signals, (EARLY + LEAD_IN, 20)).unfold(-1, 12, 1)
    scores = (windows @ network.filters.T - network.filters.square().sum(-1) / 2) / variance + network.biases.T
    onsets = network.onsets
    expected = torch.stack([(scores[1, :onsets] + scores[0, lag : lag + onsets]).exp().sum() for lag in range(10)])
    torch.testing.assert_close(network(signals), expected / expected.sum())


def test_the_filters_learn_the_chirps_from_noise():
    torch.manual_seed(0)
    recipe = ChirpRecipe(frame=128, max_duration=60, max_lag=40)
    network = ChirpFilterBank(filters=8, taps=72, max_onset=0, frame=128, max_lag=40)
    optimizer = torch.optim.Adam(network.parameters(), 0.05)
    for indices in torch.arange(6400).split(64):
        optimizer.zero_grad()
        sum(network.loss_terms(chirp_pairs(recipe, 8, "train", indices)).values()).backward()
        optimizer.step()
    chirps = torch.nn.functional.pad(chirp_family(recipe), (LEAD_IN, 0))[:, :72]
    likeness = torch.nn.functional.cosine_similarity(chirps[:, None], network.filters, -1)
    assert likeness.amax(-1).min() > 0.8
    assert network.assess(chirp_pairs(recipe, 2, "test", torch.arange(200))).errors.float().mean() < 1
