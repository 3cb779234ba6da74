import math

import numpy as np
import pytest
import torch

import tdoanet
from tdoanet import Status, locate
from tdoanet.evaluation.position_sets import heard, with_noise
from tdoanet.evaluation.room_sets import read_sounds
from tdoanet.io import read_audio, read_sensors
from tdoanet.localize import likelihood_map
from tdoanet.networks.general_layers import View

RATE, SPEED = 16_000, 343.0
SQUARE = 0.025 * torch.tensor([[1.0, 1, 0], [-1, 1, 0], [-1, -1, 0], [1, -1, 0]], dtype=torch.float64)


def errors(fix, sources):
    return (fix.position.cpu() - sources).norm(dim=-1)


def toward(azimuth, elevation):
    azimuth, elevation = math.radians(azimuth), math.radians(elevation)
    flat = math.cos(elevation)
    return torch.tensor([flat * math.cos(azimuth), flat * math.sin(azimuth), math.sin(elevation)], dtype=torch.float64)


def degrees(first, second):
    return (first * second).sum(-1).clamp(max=1).acos().rad2deg()


@pytest.mark.parametrize("method", ["auto", "phat"])
@pytest.mark.parametrize("dims", [2, 3])
def test_a_source_in_a_room_is_found_to_millimetres(planted, record, device, dims, method):
    sensors, sources = planted(4, dims=dims)
    fix = locate(record(sensors, sources).to(device), RATE, sensors, speed=SPEED, method=method)
    assert fix.position.device.type == device.type
    assert fix.ok.all()
    assert errors(fix, sources).max() < 0.005
    assert fix.inliers.all()


def test_a_source_outside_the_hull_needs_no_bounds(planted, record):
    sensors, sources = planted(6)
    sources = sources + torch.tensor([12.0, -6, 0])
    fix = locate(record(sensors, sources), RATE, sensors, speed=SPEED, method="phat")
    assert fix.ok.all()
    assert errors(fix, sources).max() < 0.1


def test_ellipsoids_cover_the_truth_and_are_not_much_too_wide(planted, record):
    sensors, sources = planted(60, 12)
    exact = {"speed": SPEED, "speed_std": 0, "wind_std": 0}
    fix = locate(record(sensors, sources, 2048, noise=1.5), RATE, sensors, method="phat", **exact)
    offsets = fix.position - sources
    squares = (offsets * torch.linalg.solve(fix.covariance, offsets)).sum(-1)
    assert fix.ok.all()
    assert (squares < 7.81).float().mean() >= 0.9
    assert squares.median() > 2.37 / 2  # the median of χ² with three degrees of freedom, for twice the right variance


def test_the_joint_search_outvotes_echoes_that_mislead_single_pairs(planted, record):
    sensors, sources = planted(6)
    sound = torch.randn(6, 1, 4 * 4096)
    signals = record(sensors, sources, sound=sound)
    signals[:, :3] += 1.3 * record(sensors, sources, sound=sound, late=0.002 + 0.004 * torch.rand(6, 8))[:, :3]
    delays = tdoanet.estimate_delays(signals, RATE, method="phat", max_delay=0.03)
    true = tdoanet.geometry.range_differences(sources, sensors, delays.pairs) / SPEED
    assert ((delays.delay - true).abs() > 1e-3).float().mean() > 0.5
    assert errors(locate(signals, RATE, sensors, speed=SPEED, method="phat"), sources).max() < 0.02


def test_a_source_too_faint_for_most_single_pairs_is_found(planted, record):
    sensors, sources = planted(4, 10)
    signals = record(sensors, sources, noise=4.1)
    assert tdoanet.estimate_delays(signals, RATE, method="scot", max_delay=0.03).valid.float().mean() < 0.5
    assert errors(locate(signals, RATE, sensors, speed=SPEED), sources).max() < 0.05


def test_a_narrow_band_keeps_its_carrier_cycle(planted, record):
    sensors, sources = planted(6)
    signals = record(sensors, sources, noise=0.01, band=(2800, 3200))
    assert errors(locate(signals, RATE, sensors, speed=SPEED, method="ml"), sources).max() < 0.02


@pytest.mark.parametrize("band", [(0, 8000), (0, 1200)])
def test_a_compact_array_gives_a_direction(record, band):
    torch.manual_seed(0)
    directions = torch.stack([toward(30, 25), toward(200, 60), toward(-90, 10)])
    fix = locate(record(SQUARE, 5 * directions, noise=0.01, band=band), RATE, SQUARE, speed=SPEED)
    assert (fix.status == Status.DIRECTION_ONLY).all()
    assert fix.position.isnan().all()
    assert degrees(fix.direction, directions).max() < 2


def test_a_raised_talker_is_a_direction_for_a_compact_array_in_2d(record):
    torch.manual_seed(0)
    fix = locate(record(SQUARE, 2 * toward(120, 50)), RATE, SQUARE[:, :2], speed=SPEED)
    assert fix.status == Status.DIRECTION_ONLY
    assert degrees(fix.direction, toward(120, 0)[:2]) < 2


def test_a_compact_array_tells_talkers_apart_and_invents_none(record):
    torch.manual_seed(0)
    directions = torch.stack([toward(100, 20), toward(145, 40)])
    speaking = (torch.rand(2, 1, 64) < torch.tensor([0.8, 0.4])[:, None, None]).repeat_interleave(1024, -1)
    signals = record(SQUARE, 3 * directions, 16384, 0.02, sound=speaking * torch.randn(2, 1, 65536)).sum(0)
    fix = locate(signals, RATE, SQUARE, speed=SPEED, sources=2)
    assert degrees(fix.direction, directions).max() < 5
    empty = locate(torch.randn(4, 16384), RATE, SQUARE, speed=SPEED, sources=2)
    assert (empty.status == Status.UNDERDETERMINED).all()


@pytest.mark.parametrize("method", ["auto", "phat"])
def test_several_sources_come_strongest_first_and_a_surplus_one_is_not_ok(planted, record, method):
    (sensors, loud), (_, quiet) = planted(3), planted(3)
    signals = record(sensors, loud) + 0.7 * record(sensors, quiet)
    fix = locate(signals, RATE, sensors, speed=SPEED, sources=3, method=method)
    assert fix.ok.tolist() == [[True, True, False]] * 3
    assert (fix.position[:, :2] - torch.stack([loud, quiet], 1)).norm(dim=-1).max() < 0.02


@pytest.mark.parametrize("dims", [2, 3])
@pytest.mark.parametrize("source", [(150.0, 220, 2), (560.0, 150, 2)])
def test_auto_turns_to_onsets_where_waveforms_do_not_cohere(city, bangs, dims, source):
    source = torch.tensor(source, dtype=torch.float64)
    signals = bangs(city, [(0.5, source), (1.0, source), (1.5, source)])
    fix = locate(signals, 8000, city[:, :dims], speed=SPEED)
    assert fix.status <= Status.AMBIGUOUS
    assert (fix.position[:2] - source[:2]).norm() < 5


def test_three_sensors_of_a_level_network_give_the_place_on_the_ground_as_ambiguous(city, bangs):
    source = torch.tensor([250.0, 120, 10], dtype=torch.float64)
    fix = locate(bangs(city[:3], [(0.5, source)]), 8000, city[:3], speed=SPEED, method="onset")
    assert fix.status == Status.AMBIGUOUS
    assert (fix.position[:2] - source[:2]).norm() < 5


def test_a_source_high_above_a_level_network_is_not_pulled_down(city, bangs):
    source = torch.tensor([200.0, 150, 250], dtype=torch.float64)
    fix = locate(bangs(city, [(0.5, source)]), 8000, city, speed=SPEED, method="onset")
    assert (fix.position - source).norm() < 10


@pytest.mark.parametrize("fault", ["zeros", "nan", "noise", "late"])
def test_a_faulty_sensor_is_left_out_and_named(planted, record, fault):
    sensors, sources = planted(3)
    signals = record(sensors, sources)
    faults = {"zeros": 0.0, "nan": math.nan, "noise": 100 * torch.randn(3, 4096), "late": signals[:, 2].roll(60, -1)}
    signals[:, 2] = faults[fault]
    fix = locate(signals, RATE, sensors, speed=SPEED)
    assert fix.ok.all()
    assert errors(fix, sources).max() < 0.005
    assert fix.rejected.nonzero()[:, 1].tolist() == [2, 2, 2]


def test_a_sensor_of_inverted_polarity_is_used(planted, record):
    sensors, sources = planted(3)
    signals = record(sensors, sources)
    signals[:, :2] *= -1
    fix = locate(signals, RATE, sensors, speed=SPEED)
    assert fix.inliers.all()
    assert errors(fix, sources).max() < 0.005


@pytest.mark.parametrize(("sensors", "dims", "size"), [(3, 2, 60.0), (4, 3, 0.1), (6, 3, 5.0)])
@pytest.mark.parametrize("method", ["auto", "phat", "onset"])
def test_a_window_with_no_source_is_underdetermined(planted, sensors, dims, size, method):
    places, _ = planted(8, sensors, dims, size)
    signals = torch.randn(8, sensors, 6000)
    signals[0] = 0
    fix = locate(signals, RATE, places, speed=SPEED, method=method)
    assert (fix.status == Status.UNDERDETERMINED).all()
    assert fix.position.isnan().all()


@pytest.mark.parametrize("error", [0.005, 0.05])
def test_unsynchronised_clocks_are_never_ok(planted, record, error):
    sensors, sources = planted(30, 7)
    signals = record(sensors, sources, late=error * torch.randn(30, 7))
    assert not locate(signals, RATE, sensors, speed=SPEED, method="phat").ok.any()


def test_a_steady_tone_is_never_ok_in_the_wrong_place(planted, record):
    sensors, sources = planted(8)
    tone = torch.sin(torch.arange(4 * 4096) * (0.3 + torch.rand(8, 1, 1)))
    fix = locate(record(sensors, sources, sound=tone, late=-0.1), RATE, sensors, speed=SPEED)
    assert not (fix.ok & (errors(fix, sources) > 0.3)).any()


@pytest.mark.parametrize("stated", [{"clock_std": 3e-4}, {"position_std": 0.1}, {}])
def test_errors_of_clocks_widen_the_covariance_whether_stated_or_seen(planted, record, stated, assert_honest):
    sensors, sources = planted(80, 10, dims=2)
    signals = record(sensors, sources, 2048, late=3e-4 * torch.randn(80, 10))
    fix = locate(signals, RATE, sensors, speed=SPEED, method="phat", **stated)
    assert fix.ok.sum() >= 72
    assert_honest((fix.position - sources)[fix.ok], fix.covariance[fix.ok], least=0.92 if stated else 0.88)


def test_stated_errors_widen_the_search(planted, record):
    sensors, sources = planted(10, 10, dims=2)
    signals = record(sensors, sources, 2048, late=1.5e-3 * torch.randn(10, 10))
    assert locate(signals, RATE, sensors, speed=SPEED, method="phat", clock_std=1.5e-3).inliers.all(-1).sum() >= 8
    assert locate(signals, RATE, sensors, speed=SPEED, method="phat").inliers.all(-1).sum() <= 3


def test_a_flat_array_spans_both_heights_until_height_or_bounds_decide(planted, record):
    sensors, sources = planted(3)
    sensors[..., 2] = 0
    signals = record(sensors, sources)
    fix = locate(signals, RATE, sensors, speed=SPEED, method="phat")
    assert fix.ok.all()
    assert torch.allclose(fix.alternative[:, 2], -fix.position[:, 2], atol=0.01)
    assert (2 * fix.covariance[:, 2, 2].sqrt() > 2 * sources[:, 2]).all()
    assert fix.covariance[:, :2, :2].max() < 0.05**2
    for known in ({"height": sources[:, 2]}, {"bounds": ([-math.inf, -math.inf, 0], [math.inf] * 3)}):
        fix = locate(signals, RATE, sensors, speed=SPEED, method="phat", **known)
        assert fix.ok.all()
        assert errors(fix, sources).max() < 0.01


def test_small_bounds_pick_the_weaker_source_inside_them(planted, record):
    sensors, loud = planted(3)
    quiet = loud + torch.tensor([4.0, 1, 0])
    signals = record(sensors, loud) + 0.7 * record(sensors, quiet)
    fix = locate(signals, RATE, sensors, speed=SPEED, method="phat", bounds=(quiet - 0.2, quiet + 0.1))
    assert errors(fix, quiet).max() < 0.02


def test_radio_iq_with_unknown_gains_is_located(planted):
    sensors, sources = planted(2, 6, dims=2, size=20_000.0)
    turns = torch.fft.fftfreq(4096, 1 / 2e6) * (sensors - sources[:, None]).norm(dim=-1, keepdim=True) / 3e8
    signals = torch.fft.ifft(torch.randn(2, 1, 4096, dtype=torch.complex128) * (-2j * math.pi * turns).exp())
    fix = locate(signals * torch.randn(2, 6, 1, dtype=torch.complex128), 2e6, sensors, speed=3e8)
    assert fix.ok.all()
    assert errors(fix, sources).max() < 5


def test_gradients_match_finite_differences(planted, record):
    sensors, sources = planted(1)
    signals = record(sensors, sources, 1024).double().requires_grad_()
    sensors.requires_grad_()

    def east(signals, sensors):
        return locate(signals, RATE, sensors, speed=SPEED, method="scot").position[0, 0]

    slopes = torch.autograd.grad(east(signals, sensors), (signals, sensors))
    with torch.no_grad():
        push, shift = 0.02 * slopes[0] / slopes[0].std(), 1e-4 * slopes[1]
        assert float(east(signals + push, sensors) - east(signals - push, sensors)) == pytest.approx(
            2 * float((slopes[0] * push).sum()), rel=0.2
        )
        assert float(east(signals, sensors + shift) - east(signals, sensors - shift)) == pytest.approx(
            2 * float((slopes[1] * shift).sum()), rel=0.05
        )


def test_gradients_reach_a_model_s_weights(planted, record):
    sensors, sources = planted(1)
    model = tdoanet.load("general").requires_grad_()
    fix = locate(record(sensors, sources, 2048, noise=0.5), RATE, sensors, speed=SPEED, method=model)
    (fix.position - sources).square().sum().backward()
    gradients = torch.cat([weights.grad.flatten() for weights in model.parameters() if weights.grad is not None])
    assert gradients.isfinite().all()
    assert (gradients != 0).float().mean() > 0.5


def test_an_empty_window_does_not_spoil_its_batch_s_gradients(planted, record):
    sensors, sources = planted(2)
    signals = record(sensors, sources, 1024)
    signals[1] = 0
    signals.requires_grad_()
    locate(signals, RATE, sensors, speed=SPEED).position[0].sum().backward()
    assert signals.grad.isfinite().all()
    assert signals.grad[0].any()


def test_the_likelihood_map_peaks_at_the_source_on_a_coarse_grid(planted, record):
    sensors, sources = planted(1, dims=2, size=20.0)
    grid = torch.cartesian_prod(torch.arange(21.0), torch.arange(21.0)).view(21, 21, 2)
    scores = likelihood_map(record(sensors, sources)[0], RATE, sensors[0], grid, speed=SPEED)
    assert scores.shape == (21, 21)
    assert (grid.view(-1, 2)[scores.argmax()] - sources[0]).norm() < 1


def test_an_empty_batch_gives_an_empty_fix(planted):
    fix = locate(torch.zeros(0, 8, 512), RATE, planted(1)[0][0], speed=SPEED, sources=2)
    assert fix.position.shape == (0, 2, 3)
    assert fix.inliers.shape == (0, 2, 8)


@pytest.mark.parametrize(
    ("mistake", "message"),
    [
        ({"signals": torch.zeros(512, 4)}, "transpose"),
        ({"signals": torch.zeros(5, 512)}, "one channel for each sensor"),
        ({"signals": torch.zeros(3, 4, 512), "speed": [340, 341]}, "broadcast"),
        ({"sensors": torch.zeros(4, 4)}, "2 or 3"),
        ({"sensors": SQUARE * math.nan}, "NaN"),
        ({"speed": -1}, "speed must be a positive"),
        ({"sample_rate": 0}, "sample_rate"),
        ({"method": "music"}, "Unknown method"),
        ({"band": (9000, 10000)}, "Nyquist"),
        ({"band": (9000, 10000), "sources": 2}, "Nyquist"),
        ({"band": 5, "sources": 2}, "band must be"),
        ({"sources": 0}, "sources"),
        ({"clock_std": -1}, "clock_std"),
        ({"sensors": SQUARE[:, :2], "height": 1}, "height"),
        ({"bounds": ([1, 1, 1], [0, 0, 0])}, "bounds"),
        ({"signals": torch.zeros(1).expand(64, 10**7), "sensors": torch.arange(128.0).view(64, 2) * 100}, "bounds"),
    ],
)
def test_a_mistake_gets_a_message_that_names_it(mistake, message):
    call = {"signals": torch.zeros(4, 512), "sample_rate": RATE, "sensors": SQUARE, "speed": SPEED}
    with pytest.raises(ValueError, match=message):
        locate(**call | mistake)


@pytest.mark.parametrize(("deaf", "asked"), [(False, False), (True, True)])
def test_among_echoes_the_network_runs_unless_every_sensor_agrees(planted, record, monkeypatch, deaf, asked):
    sensors, sources = planted(1)
    sound, read, calls = torch.randn(1, 1, 16_384), View.forward, []
    echoes = sum(record(sensors, sources, late=0.002 + 0.004 * torch.rand(1, 8), sound=sound) for _ in range(6))
    signals = record(sensors, sources, sound=sound) + 0.85 * echoes
    if deaf:
        signals[0, 3] = torch.randn(signals.shape[-1])
    monkeypatch.setattr(View, "forward", lambda *arguments: calls.append(1) or read(*arguments))
    fix = locate(signals, RATE, sensors, speed=SPEED)
    assert bool(calls) == asked
    assert errors(fix, sources) < 0.02


def test_a_fix_made_without_gradients_can_take_part_in_autograd(planted, record):
    sensors, sources = planted(2)
    fix, weight = locate(record(sensors, sources), RATE, sensors, speed=SPEED), torch.ones(3, requires_grad=True)
    (fix.position * weight).sum().backward()
    torch.testing.assert_close(weight.grad, sources.sum(0).float(), atol=0.01, rtol=0)


def test_first_arrivals_place_a_clap_in_a_room_where_no_waveforms_cohere(bangs):
    torch.manual_seed(0)
    corners, source = torch.tensor([[0.0, 0], [8, 0], [8, 10], [0, 10], [4, -1]]), torch.tensor([2.5, 6])
    fix = locate(bangs(corners, [(0.3, source)], 1.0), 8000, corners, speed=SPEED)
    assert fix.ok
    assert (fix.position - source).norm() < 0.3


def test_speech_at_a_small_array_in_a_measured_room_always_has_a_direction(data):
    folder, random = data / "room_responses" / "sphere", np.random.default_rng(1)
    response, speech = read_audio(folder / "azimuth_000.flac")[0], read_sounds(data, "speech")[:10]
    signals = np.stack([with_noise(random, heard(random, clip, response, 2 * RATE), 10) for _, clip in speech])
    fix = locate(signals, RATE, read_sensors(folder / "sensors.csv").positions, speed=SPEED)
    assert (fix.direction[:, 1].atan2(fix.direction[:, 0]).rad2deg().abs() < 10).all()


def test_an_echo_at_one_sensor_does_not_loosen_two_recorders_clocks_into_a_plane_wave(record):
    torch.manual_seed(0)
    sensors, source = torch.tensor([[0, 0], [0, 0.5], [0.8, 0.5], [0.8, 0]]).double(), torch.tensor([0.25, 0.25])
    signals = record(sensors, source, late=torch.tensor([0, 0, 0, 0.1 / SPEED]), noise=0.01)
    fix = locate(signals, RATE, sensors, speed=SPEED, recorders=[0, 0, 1, 1], clock_std=1.3e-4)
    assert fix.status == Status.OK
    assert errors(fix, source) < 0.06
