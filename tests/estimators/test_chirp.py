import pytest
import torch

import tdoanet
from tdoanet.evaluation.delays_methods import MEAN
from tdoanet.networks.checkpoint import shipped_folder
from tdoanet.simulation.chirps import ChirpRecipe, chirp_pairs

FRESH = 20_240  # a seed that no shipped model has met
both_models = pytest.mark.parametrize("name", ["chirp_mlp", "chirp_tuned"])


def fresh(dataset, count, **recipe):
    return chirp_pairs(ChirpRecipe(**recipe), dataset, "test", torch.arange(count), FRESH)


def answers(name, signals):
    delays = tdoanet.estimate_delays(signals, 16000, method=tdoanet.load(name).to(signals.device))
    return (delays.delay[:, 0].cpu() * 16000).round(), delays.valid[:, 0].cpu()


def mean_error(name, signals, delays):
    return (answers(name, signals)[0] - delays).abs().float().mean()


def test_the_mlp_errs_by_under_five_samples_on_the_varying_set(device):
    signals, delays = fresh(8, 10_000)
    assert mean_error("chirp_mlp", signals.to(device), delays) < 5


@pytest.mark.parametrize("dataset", range(1, 9))
def test_the_tuned_model_has_an_eighth_of_the_papers_error(dataset):
    model, batch = tdoanet.load("chirp_tuned"), fresh(dataset, 1000)
    errors = torch.cat([model.assess(part).errors for part in zip(*(each.split(25) for each in batch), strict=True)])
    assert errors.float().mean() < MEAN["MLPA"][dataset - 1] / 8


def test_the_tuned_model_measures_a_delay_and_the_mlp_knows_that_it_cannot(device):
    signals, delays = fresh(8, 500, max_shift=100)
    assert mean_error("chirp_tuned", signals.to(device), delays) < 2
    assert answers("chirp_mlp", signals)[1].float().mean() < 0.15


@both_models
def test_swapped_channels_mirror_the_answer(name):
    signals, _ = fresh(8, 100)
    delays = tdoanet.estimate_delays(signals, 16000, method=tdoanet.load(name), pairs=[(0, 1), (1, 0)], response=True)
    torch.testing.assert_close(delays.response[:, 0], delays.response[:, 1].flip(-1), atol=1e-4, rtol=0)
    assert torch.equal(*delays.valid.T)
    assert delays.valid.float().mean() > 0.95


def test_a_network_that_sees_only_the_sum_still_gets_the_sign():
    signals, delays = fresh(2, 200)
    path = shipped_folder("checkpoints") / "chirp_inputs_sum.ckpt"
    assert mean_error(path, signals, delays) < 15
    assert mean_error(path, signals.flip(1), -delays) < 15


@both_models
def test_noise_alone_is_not_valid(name):
    assert answers(name, fresh(8, 200, attenuation=(0, 0))[0])[1].float().mean() < 0.02


@both_models
@pytest.mark.parametrize("gain", [1e-3, 0.25, 1e4])
def test_a_level_that_the_model_does_not_know_is_not_valid(name, gain):
    delays = tdoanet.estimate_delays(gain * fresh(8, 30)[0], 16000, method=tdoanet.load(name))
    assert not delays.valid.any()


@pytest.mark.parametrize(("samples", "sample_rate"), [(1024, 16000), (704, 48000)])
def test_other_frames_and_rates_are_refused(samples, sample_rate):
    with pytest.raises(ValueError, match=f"704 samples at 16000 Hz, but got {samples} real samples at {sample_rate}"):
        tdoanet.estimate_delays(torch.ones(2, samples), sample_rate, method=tdoanet.load("chirp_mlp"))
