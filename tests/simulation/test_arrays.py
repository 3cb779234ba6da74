import pytest
import torch

import tdoanet
from tdoanet.simulation.arrays import random_arrays
from tdoanet.simulation.draws import Draws


def scenes(count=16, sensors=6, device="cpu", **options):
    draws = Draws(0, device)
    return random_arrays(draws, draws.normal(4, 32_768), count, 8000, sensors, **options)


def located(signals, sensors, **options):
    return tdoanet.locate(signals, 16_000, sensors, speed=343, **options).position.float().nan_to_num()


def test_the_sound_comes_from_its_label_inside_the_room(device):
    signals, sensors, sources, room = scenes(device=device)
    assert (located(signals, sensors) - sources[:, 0]).norm(dim=1).median() < 0.02
    assert ((sources > room[:, :1]) & (sources < room[:, 1:])).all()


def test_rooms_are_laid_round_a_given_array():
    array = torch.tensor([[20.0, 0, 1], [32, 0, 1], [20, 4, 2], [32, 4, 0], [25, 2, 3]])
    signals, sensors, sources, room = scenes(sensors=array)
    assert torch.allclose(sensors, array, atol=1e-4)
    assert ((sensors > room[:, :1]) & (sensors < room[:, 1:])).all()
    assert ((located(signals, array) - sources[:, 0]).norm(dim=1) < 0.05).sum() >= 6


def test_each_of_several_sources_sounds_and_an_absent_one_is_nan():
    signals, sensors, sources, _ = scenes(24, 8, sources=(1, 2))
    both = sources[:, 1, 0].isfinite()
    assert 4 < both.sum() < 20
    errors = torch.cdist(sources[both], located(signals[both], sensors[both], sources=2)).amin(-1)
    assert ((errors < 0.1).sum(0) >= 4).all()


def test_a_moving_source_passes_its_label_in_mid_window():
    signals, sensors, sources, _ = scenes(24, 8, pace=1.5)
    first, last = (located(part, sensors) for part in (signals[..., :1500], signals[..., -1500:]))
    assert ((first + last) / 2 - sources[:, 0]).norm(dim=1).nanmedian() < 0.05
    assert (last - first).norm(dim=1).nanmedian() == pytest.approx(0.75 * 6500 / 16_000, abs=0.12)
