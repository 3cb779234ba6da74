from dataclasses import replace

import numpy as np
import pytest
import torch

from tdoanet.simulation.chirps import ChirpRecipe, chirp_pairs, noise_variances

RECIPE = ChirpRecipe()
INDICES = torch.arange(400)


def test_a_clean_pair_is_the_papers_chirp_and_its_delayed_copy(device):
    signals, delays = chirp_pairs(RECIPE, 1, "train", INDICES[:20].to(device))
    for (delayed, reference), delay in zip(signals.cpu().numpy(), delays.tolist(), strict=True):
        duration = np.flatnonzero(reference)[-1] + 1
        chirp = np.cos(np.pi * 500 * np.arange(duration) ** 2 / (16000 * duration))
        np.testing.assert_allclose(reference, np.pad(chirp, (0, 704 - duration)), atol=1e-6)
        np.testing.assert_array_equal(delayed, np.roll(reference, delay))


def test_durations_and_delays_cover_their_whole_ranges():
    signals, delays = chirp_pairs(RECIPE, 1, "train", torch.arange(5000))
    assert set(delays.tolist()) == set(range(401))
    assert set(signals[:, 1].count_nonzero(-1).tolist()) == set(range(10, 301))


@pytest.mark.parametrize(("dataset", "ratio"), list(enumerate([0, 0.2, 0.4, 0.5, 0.6, 0.8, 1], 1)))
def test_each_set_has_its_noise_ratio(dataset, ratio):
    signals, _ = chirp_pairs(RECIPE, dataset, "train", INDICES)
    assert signals[:, 1, 300:].var().item() == pytest.approx(0.5 * ratio, rel=0.02)


def test_the_varying_set_draws_a_level_for_each_pair():
    signals, _ = chirp_pairs(RECIPE, 8, "train", INDICES)
    stated = noise_variances(8, "train", INDICES)
    assert (stated.min().item(), stated.max().item()) == pytest.approx((0.1, 0.5), abs=0.01)
    assert (signals[:, 1, 300:].var(-1) / stated - 1).abs().max() < 0.3


def test_a_pair_depends_on_its_index_alone(device):
    recipe = replace(RECIPE, decay_time=0.05, max_shift=50, noise_correlation=0.3)
    together, _ = chirp_pairs(recipe, 8, "train", INDICES[:10].to(device))
    alone, _ = chirp_pairs(recipe, 8, "train", torch.tensor([7]))
    torch.testing.assert_close(together[7].cpu(), alone[0], atol=1e-4, rtol=0)


def test_splits_sets_and_seeds_share_no_pair():
    streams = [(8, "train", 0), (8, "validation", 0), (8, "test", 0), (7, "train", 0), (8, "train", 1)]
    tails = torch.cat(
        [chirp_pairs(RECIPE, dataset, split, INDICES[:50], seed)[0][:, 1, 300:] for dataset, split, seed in streams]
    )
    assert (torch.corrcoef(tails) - torch.eye(len(tails))).abs().max() < 0.3


def test_attenuation_scales_each_channel():
    plain, _ = chirp_pairs(RECIPE, 1, "train", INDICES)
    scaled, _ = chirp_pairs(replace(RECIPE, attenuation=[0.25, 2.0]), 1, "train", INDICES)
    assert torch.equal(scaled, plain * torch.tensor([[0.25], [2.0]]))


def test_the_noises_have_the_set_correlation():
    signals, _ = chirp_pairs(replace(RECIPE, max_lag=1, noise_correlation=0.6), 7, "train", INDICES)
    noises = signals[..., 310:].transpose(0, 1).flatten(1)
    assert torch.corrcoef(noises)[0, 1].item() == pytest.approx(0.6, abs=0.01)
    assert noises.var(-1).tolist() == pytest.approx([0.5, 0.5], rel=0.02)


def test_echoes_have_the_set_decay_and_energy_and_differ_between_channels():
    clicks = replace(RECIPE, min_duration=1, max_duration=1, decay_time=0.04, direct_to_reverberant=3.0)
    signals, delays = chirp_pairs(clicks, 1, "train", INDICES)
    responses = signals[:, 1]
    assert responses[:, 0].tolist() == pytest.approx([1] * len(INDICES), abs=1e-5)
    power = responses[:, 1:].square().mean(0)
    assert power.sum().item() == pytest.approx(10**-0.3, rel=0.05)
    assert 10 * (power[:50].sum() / power[320:370].sum()).log10().item() == pytest.approx(30, abs=0.5)
    delayed = signals[0, 0, delays[0] :]
    assert delayed[0].item() == pytest.approx(1, abs=1e-5)
    assert not torch.allclose(delayed[:100], responses[0, :100], atol=0.01)


def test_a_shift_moves_both_chirps_together():
    plain, delays = chirp_pairs(RECIPE, 1, "train", INDICES)
    moved, same_delays = chirp_pairs(replace(RECIPE, max_shift=100), 1, "train", INDICES)
    shifts = (moved[:, 1] != 0).int().argmax(-1)
    assert torch.equal(delays, same_delays)
    assert (shifts.min(), shifts.max()) == (0, 100)
    for before, after, shift in zip(plain, moved, shifts, strict=True):
        assert torch.equal(after[:, shift:], before[:, : 704 - shift])


@pytest.mark.parametrize("setting", [{"sample_rate": 0}, {"max_lag": 704}, {"min_duration": 301}, {"decay_time": -1}])
def test_an_impossible_recipe_is_refused_by_name(setting):
    with pytest.raises(ValueError, match=next(iter(setting))):
        ChirpRecipe(**setting)
