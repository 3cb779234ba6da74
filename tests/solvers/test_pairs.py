import csv

import pytest
import soundfile
import torch

from tdoanet import Status, estimate_delays, solve, speed_of_sound
from tdoanet.geometry import all_pairs

STD = 0.05 / 343


@pytest.mark.parametrize("std", [2**0.5 * STD, None])
@pytest.mark.parametrize(("sensors", "wrong"), [(5, 1), (8, 5)])
def test_wrong_pairs_are_named_and_their_sensors_kept(random_scene, sensors, wrong, std):
    scene = random_scene(300, sensors, 0.05, array=(100, 100))
    delays = scene.delays() + STD / 3 * torch.randn_like(scene.delays())
    spoilt = torch.rand_like(delays).argsort(1) < wrong
    delays += spoilt * (5 + 40 * torch.rand_like(delays)) * torch.randn_like(delays).sign() / 343
    fix = solve(scene.sensors, speed=343, delays=delays, std=std)
    assert not fix.inliers[spoilt].any()
    assert fix.inliers[~spoilt].double().mean() > 0.97
    assert (scene.errors(fix) < 2).double().mean() > 0.97


def test_three_pairs_that_do_not_add_up_are_inconsistent(heard):
    scene = heard([[0, 0], [100, 0], [0, 100]], [30, 40])
    fix = solve(scene.sensors, speed=343, delays=scene.delays() + torch.tensor([0.1, 0, 0]))
    assert fix.status == Status.INCONSISTENT


def test_pairs_that_share_no_sensor_or_clock_are_enough(random_scene, assert_honest):
    scene, pairs = random_scene(100, 10, 0.05, region=150), torch.arange(10).view(5, 2)
    fix = solve(scene.sensors, speed=343, delays=scene.delays(pairs), pairs=pairs, std=2**0.5 * STD)
    assert fix.ok.double().mean() > 0.95
    assert (fix.spare == 2).all()
    assert_honest(*scene.misses(fix, fix.ok))


def test_a_wrong_pair_is_rejected_among_pairs_that_share_no_sensor(random_scene):
    scene, pairs = random_scene(20, 16, 0.05), torch.arange(16).view(8, 2)
    delays = scene.delays(pairs) + torch.eye(8)[2] * 10 / 343
    fix = solve(scene.sensors, speed=343, delays=delays, pairs=pairs, std=2**0.5 * STD)
    assert torch.equal(fix.inliers, (torch.arange(8) != 2).expand(20, 8))
    assert fix.ok.all()
    assert (scene.errors(fix) < 3).all()


def test_missing_repeated_and_reversed_pairs_change_nothing_on_exact_data(random_scene):
    scene, pairs = random_scene(50), torch.cat([all_pairs(8), all_pairs(8).flip(1)])
    delays = scene.delays(pairs).masked_fill(torch.rand(50, 56) < 0.5, torch.nan)
    fix = solve(scene.sensors, speed=343, delays=delays, pairs=pairs)
    assert (scene.errors(fix) < 1e-6).all()
    assert torch.equal(fix.inliers, delays.isfinite())
    assert torch.equal(fix.residuals.isnan(), delays.isnan())


def test_a_delays_object_gives_a_position_though_one_channel_is_dead_and_one_unrelated(heard):
    sensors = torch.rand(8, 2) * 6
    scene = heard(sensors, [2.0, 3.5])
    shifts = torch.exp(-2j * torch.pi * torch.fft.rfftfreq(4096, 1 / 16000) * scene.arrivals.unsqueeze(1))
    signals = torch.fft.irfft(torch.fft.rfft(torch.randn(4096)) * shifts) + 0.1 * torch.randn(8, 4096)
    signals[0], signals[5] = 0, torch.randn(4096)
    delays = estimate_delays(signals, 16000, method="phat", max_delay=0.03)
    fix = solve(sensors, speed=343, delays=delays)
    assert fix.ok
    assert scene.errors(fix) < 0.005
    assert not fix.inliers[~delays.valid].any()


@pytest.mark.parametrize("method", ["rmsprop_af", "auto"])
def test_a_real_bird_song_lands_near_the_published_position(data, method):
    folder = data / "birds"
    with (folder / "Vignette_Coordinates.csv").open() as file:
        stations = {row["Station"]: row for row in csv.DictReader(file)}
    with (folder / "Vignette_Detections_20200617_090000_Localized.csv").open() as file:
        song = next(csv.DictReader(file))
    names, signals = [song[f"Station{number}"] for number in range(1, 6)], []
    for name in names:
        samples, rate = soundfile.read(next(folder.glob(f"{name}_*.mp3")), always_2d=True)
        signals.append(samples[round((float(song["From"]) - 0.2) * rate) : round((float(song["To"]) + 0.2) * rate), 0])
    sensors = [[float(stations[name][axis]) for axis in ("Easting", "Northing", "Elevation")] for name in names]

    delays = estimate_delays(signals, rate, band=(float(song["F_Low"]), float(song["F_High"])))
    fix = solve(sensors, speed=speed_of_sound(15.0), delays=delays, method=method)

    published = torch.tensor([float(song["Easting"]), float(song["Northing"])], dtype=torch.float64)
    assert fix.status in (Status.OK, Status.AMBIGUOUS)
    assert (fix.position[:2] - published).norm() < 3
