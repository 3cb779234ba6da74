import numpy as np
import pytest
import torch

from tdoanet import estimate_delays
from tdoanet.simulation import rooms
from tdoanet.simulation.draws import Draws
from tdoanet.simulation.pairs import random_scenes
from tdoanet.simulation.sources import KINDS, synthesize, unit_power


@pytest.mark.parametrize("make", KINDS)
def test_every_kind_of_source_is_finite_and_audible(make):
    clips = make(Draws(0), 3, 8192)
    assert clips.isfinite().all()
    assert (clips.std(-1) > 1e-6).all()


def test_a_seed_fixes_the_sounds_and_leaves_global_state_alone():
    state = torch.get_rng_state()
    first, again, other = (synthesize(Draws(seed), 4, 2048) for seed in (0, 0, 1))
    assert torch.equal(first, again)
    assert not torch.equal(first, other)
    assert torch.equal(torch.get_rng_state(), state)


def test_image_sources_match_pyroomacoustics():
    pyroomacoustics = pytest.importorskip("pyroomacoustics")
    box, source, sensor = [5.0, 4.0, 3.0], [1.0, 2.5, 1.2], [3.1, 0.7, 2.0]
    room = pyroomacoustics.ShoeBox(box, materials=pyroomacoustics.Material(0.36), max_order=8)
    room.add_source(source)
    room.add_microphone(sensor)
    room.image_source_model()
    theirs = np.linalg.norm(room.sources[0].images.T - sensor, axis=-1)
    distances, gains = rooms._images(
        torch.tensor([box]), torch.tensor([source]), torch.tensor([[sensor]]), torch.full((1, 3, 2), 0.8)
    )
    for reach in (5, 9, 14):
        near = distances < reach
        assert near.sum() == (theirs < reach).sum()
        assert gains[near].sum() == pytest.approx((room.sources[0].damping[0] / theirs)[theirs < reach].sum(), rel=1e-4)


@pytest.mark.parametrize("layout", ["compact", "scattered", "offset", "unknown"])
def test_the_labels_are_the_delays_and_polarities_in_the_signals(layout):
    white = unit_power(Draws(0).normal(4, 16_384))
    scenes = random_scenes(Draws(1), white, 24, 3, 4096, layout, strangers=False)
    assert (scenes.delays.abs() <= scenes.limits + 1e-3).all()
    found = estimate_delays(scenes.signals, 1, method="phat", max_delay=scenes.limits)
    error = (found.delay - scenes.delays).abs()
    assert (error < 0.3).float().mean() > 0.3  # echoes mislead PHAT on the rest; chance is under 0.02
    assert (found.polarity == scenes.polarities)[error < 0.3].float().mean() > 0.95
