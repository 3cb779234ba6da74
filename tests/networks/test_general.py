import math

import pytest
import torch

import tdoanet
from tdoanet.geometry import all_pairs
from tdoanet.networks.general import GeneralNetwork
from tdoanet.simulation.draws import Draws
from tdoanet.simulation.pairs import random_scenes
from tdoanet.simulation.sources import synthesize

PAIR, WHOLE_BAND = torch.tensor([[0, 1]]), torch.tensor([[0, 0.5]])


@pytest.fixture(scope="module")
def clips():
    return synthesize(Draws(99), 24, 16_384)


def untrained():
    with torch.random.fork_rng():
        torch.manual_seed(0)
        return GeneralNetwork().eval().requires_grad_(False)


def test_any_weights_mirror_their_answer_when_the_channels_swap():
    signals, network = torch.randn(2, 2, 1500, generator=torch.Generator().manual_seed(0)), untrained()
    odds, swapped = (
        network(order, PAIR, torch.full((2, 1), 200.0), WHOLE_BAND, 200) for order in (signals, signals.flip(1))
    )
    torch.testing.assert_close(odds, swapped.flip(-2), atol=1e-4, rtol=0)


def test_a_pair_is_blind_to_the_other_limits_in_its_batch():
    signals, network = torch.randn(1, 2, 1500, generator=torch.Generator().manual_seed(0)), untrained()
    alone, among = (network(signals, PAIR, torch.tensor([[20.0]]), WHOLE_BAND, lag) for lag in (20, 300))
    torch.testing.assert_close(alone, among[:, :, 280:-280], atol=1e-4, rtol=0)


def test_channels_that_are_the_same_get_an_answer_that_is_its_own_mirror():
    signals = torch.randn(3, 1, 1500, generator=torch.Generator().manual_seed(0)).expand(-1, 2, -1)
    odds = untrained()(signals, PAIR, torch.full((3, 1), 200.0), WHOLE_BAND, 200)
    torch.testing.assert_close(odds, odds.flip(-2), atol=1e-2, rtol=0)


def test_pairs_get_the_same_odds_whether_the_head_reads_them_together_or_in_groups(monkeypatch):
    signals, network = torch.randn(2, 4, 1500, generator=torch.Generator().manual_seed(0)), untrained()
    given = signals, all_pairs(4), torch.linspace(3, 500, 12).view(2, 6), WHOLE_BAND, 500
    monkeypatch.setattr("tdoanet.networks.general.HEAD_LAGS", 10**9)
    together = network(*given)
    monkeypatch.setattr("tdoanet.networks.general.HEAD_LAGS", 600)
    torch.testing.assert_close(network(*given), together, atol=1e-4, rtol=0)


@pytest.mark.parametrize("delay", [-250, -96, 0, 31, 192])
def test_masks_of_one_give_a_correlation_that_peaks_at_the_delay(delay):
    source, network = torch.randn(5000, generator=torch.Generator().manual_seed(0)), untrained()
    signals = torch.stack([source[300 - delay :][:4096], source[300:][:4096]])[None]
    for view in (network.long, network.short):
        view.masks.weight.zero_()
        assert view.correlations(view(signals, PAIR, WHOLE_BAND, 64, 256), 256, 1)[0, 0].argmax() - 256 == delay


def test_the_loss_is_least_for_the_true_labels(clips):
    scenes = random_scenes(Draws(0), clips, 12, 3, 2048, "compact", strangers=False)

    def loss(**labels):
        return tdoanet.load("general").loss_terms(scenes._replace(**labels))["cross_entropy"]

    assert loss(polarities=0 * scenes.polarities) < loss() < loss(polarities=-scenes.polarities) - 2
    assert loss() < loss(delays=-scenes.delays) - 2
    assert loss() < loss(delays=math.nan * scenes.delays) - 2


def test_the_shipped_model_beats_phat_in_fresh_rooms_and_knows_when_it_is_right(clips, device):
    scenes = random_scenes(Draws(1), clips, 60, 3, 4096, "scattered", strangers=False)
    delays = {
        name: tdoanet.estimate_delays(scenes.signals.to(device), 16_000, method=name, max_delay=scenes.limits / 16_000)
        for name in ("auto", "phat")
    }
    hits = {name: (found.delay.cpu() * 16_000 - scenes.delays).abs() < 4.7 for name, found in delays.items()}
    assert hits["auto"].float().mean() > hits["phat"].float().mean() + 0.12
    sure = delays["auto"].confidence.cpu() > 0.9
    assert sure.float().mean() > 0.25
    assert hits["auto"][sure].float().mean() > 0.9


@pytest.mark.parametrize("method", ["auto", "neural"])
def test_common_electrical_noise_is_not_taken_for_the_source(clips, method):
    draws = Draws(2)
    scenes = random_scenes(draws, clips, 60, 2, 2048, "compact", strangers=False)
    signals = scenes.signals / scenes.signals.std(-1, keepdim=True) + 10 ** (-10 / 20) * draws.normal(60, 1, 2048)
    found = tdoanet.estimate_delays(signals, 16_000, method=method, max_delay=scenes.limits / 16_000)
    hits, sure = (found.delay * 16_000 - scenes.delays).abs() < 4.7, found.confidence > 0.9
    assert hits.float().mean() > 0.7
    assert hits[sure].float().mean() > 0.9


@pytest.mark.parametrize("noise", [0, 1])
def test_auto_still_hears_a_source_with_no_delay(noise):
    draws = Draws(3)
    found = tdoanet.estimate_delays(
        draws.normal(8, 1, 2048) + noise * draws.normal(8, 2, 2048), 16_000, max_delay=0.002
    )
    assert found.valid.all()
    assert found.delay.abs().max() * 16_000 < 0.1


def test_the_first_general_still_opens_and_answers():
    sound = torch.randn(2063, generator=torch.Generator().manual_seed(0))
    found = tdoanet.estimate_delays([sound[:-15], sound[15:]], 16_000, method=tdoanet.load("general_v1"))
    assert found.delay.item() * 16_000 == pytest.approx(15, abs=0.05)
