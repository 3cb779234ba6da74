import math

import pytest
import torch

import tdoanet
from tdoanet import Reason
from tdoanet.evaluation.position_sets import simulated_cases
from tdoanet.networks.base import resample
from tdoanet.networks.echoes import LAG, REACH
from tdoanet.simulation.arrays import random_arrays
from tdoanet.simulation.draws import Draws
from tdoanet.simulation.sources import CLIP, voice

RATE, SPEED = 16_000, 343.0


def rooms(count, sources=1):
    draws = Draws(5)
    return random_arrays(draws, voice(draws, 16, CLIP), count, 8000, 6, None, (sources, sources))


def found(scenes, method="auto", rate=RATE, **known):
    fix = tdoanet.locate(
        scenes.signals, rate, scenes.sensors, speed=SPEED, method=method, sources=scenes.sources.shape[1], **known
    )
    return (torch.cdist(scenes.sources.double(), fix.position.cpu().nan_to_num(math.inf)) < 0.3).any(-1), fix


def test_images_in_the_faces_decide_between_places_with_equal_direct_peaks():
    """The correlations are planted from image sources, which the network's own formula never computes."""
    torch.manual_seed(0)
    box, network = torch.tensor([6.0, 5, 3]), tdoanet.load("echoes")
    sensors, points = box * (0.1 + 0.8 * torch.rand(1, 6, 3)), box * (0.2 + 0.6 * torch.rand(1, 2, 3))
    images = [points[0, 0] + 2 * (side - points[0, 0]) * axis for side in (0 * box, box) for axis in torch.eye(3)]
    direct, echoes = (torch.cdist(sensors[0], places) / LAG for places in (points[0], torch.stack(images)))
    correlations = torch.randn(1, 15, 1, 2 * REACH + 1).repeat(1, 1, 4, 1)
    for pair, (i, j) in enumerate(torch.combinations(torch.arange(6))):
        for lags, height in ((direct[i] - direct[j], 5), (echoes[i] - direct[j, 0], 2), (direct[i, 0] - echoes[j], 2)):
            correlations[0, pair, :, lags.round().long() + REACH] += height
    room = torch.stack([0 * box, box])[None]
    known, unknown, wrong = (
        -network.rank(correlations, sensors, points, one).diff() for one in (room, None, room + 0.5)
    )
    assert known - 2 > unknown > 1
    assert wrong > unknown - 1.5


@pytest.mark.slow
def test_auto_misses_fewer_than_the_pairs_alone_and_is_seldom_wrongly_ok():
    scenes = rooms(120)
    (ranked, fix), pairs = found(scenes, room=scenes.room.unbind(1)), found(scenes, "neural")[0]
    assert (~ranked).sum() < 0.75 * (~pairs).sum()
    assert (fix.ok & ~ranked).sum() <= 3
    assert ((fix.position >= scenes.room[:, :1] - 1e-5) | fix.position.isnan()).all()


@pytest.mark.slow
def test_a_second_talker_is_found_more_often_than_by_the_pairs_alone(data):
    pytest.importorskip("pyroomacoustics")
    both = dict.fromkeys(["auto", "neural"], 0)
    for case in simulated_cases(60, 2, "room", data, None, seed=7):
        for method in both:
            fix = tdoanet.locate(case.read(), RATE, case.deployment, method=method, sources=2)
            both[method] += (torch.cdist(torch.from_numpy(case.points), fix.position) < 0.3).any(1).all()
    assert both["auto"] >= both["neural"] + 5


def test_the_rate_the_origin_and_a_dead_microphone_change_little(device):
    scenes = rooms(8)
    assert (usual := found(scenes, "echoes")[0]).sum() >= 6
    signals, shift = resample(scenes.signals, 22_050).to(device), torch.tensor([4e5, 5e6, 0]).double()
    moved = scenes._replace(signals=signals, sensors=scenes.sensors + shift, sources=scenes.sources + shift)
    assert found(moved, "echoes", 44_100)[0].sum() >= usual.sum() - 1
    scenes.signals[:, 2] = 0
    hits, fix = found(scenes, "echoes")
    assert hits.sum() >= usual.sum() - 2
    assert not fix.inliers[..., 2].any()


@pytest.mark.parametrize("sources", [1, 2])
def test_unrelated_noise_is_no_source(sources):
    scenes = rooms(12, sources)
    fix = found(scenes._replace(signals=Draws(0).normal(12, 6, 8000)), room=scenes.room.unbind(1))[1]
    assert (fix.reason == Reason.NO_SIGNAL).all()
    assert fix.position.isnan().all()


def test_a_surplus_source_is_not_ok():
    scenes = rooms(24)
    fix = tdoanet.locate(scenes.signals, RATE, scenes.sensors, speed=SPEED, sources=2, room=scenes.room.unbind(1))
    assert fix.ok[:, 0].sum() > 15
    assert fix.ok.all(1).sum() <= 1


def test_a_room_cuts_the_bounds_and_is_checked():
    sensors = torch.rand(5, 3)
    deployment = tdoanet.Deployment.of(
        sensors, speed=SPEED, room=([0, 0, 0], [5, 4, 3]), bounds=([1, -9, 0], [9, 2, 9])
    )
    assert (deployment.low.tolist(), deployment.high.tolist()) == ([1, 0, 0], [5, 2, 3])
    for room, message in (([5, 4, 3], "room must be"), (([0, 0, 4], [5, 4, 3]), "first corner of room")):
        with pytest.raises(ValueError, match=message):
            tdoanet.Deployment.of(sensors, speed=SPEED, room=room)


@pytest.mark.parametrize("noise", [0.05, 3.0])
def test_two_sources_above_the_networks_band_are_still_found(planted, record, noise):
    sensors, sources = planted(2, 6, size=18.0)
    signals = record(sensors[0], sources, samples=32_768, noise=noise / 3, band=(3000, 7000)).sum(0)
    fix = tdoanet.locate(signals, 6 * RATE, sensors[0] / 6, speed=SPEED, sources=2)
    assert torch.cdist(sources / 6, fix.position).amin(1).max() < 0.01
