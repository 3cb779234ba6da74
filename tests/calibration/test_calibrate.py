import pickle

import numpy as np
import pytest
import torch

from tdoanet import Deployment, calibrate, solve

FREE = {"offset": 100.0, "drift": 30e-6}


def run(planted, survey=None, **known):
    survey = planted.survey if survey is None else survey
    return calibrate(survey, arrivals=planted.arrivals, times=planted.times, **{"speed": planted.speed} | known)


def rms(values):
    return float(np.sqrt(np.mean(np.square(values))))


@pytest.mark.parametrize(("seed", "dims"), [(11, 2), (12, 3)])
def test_clocks_survey_and_speed_are_found_within_their_stated_errors(plant, seed, dims, assert_honest):
    planted = plant(seed, dims=dims, survey=2, outliers=0.05, missing=0.1, **FREE)
    found = pickle.loads(pickle.dumps(run(planted, speed=350)))
    (errors, std), deployment = planted.clock_errors(found), found.deployment
    assert rms(errors) < 1.5 * planted.std
    assert 0.2 < rms(errors / std) < 2
    assert rms((deployment.sensors.numpy() - planted.sensors) / deployment.position_std[:, None].numpy()) < 2
    assert abs(deployment.speed - 343) < 3 * deployment.speed_std < 20
    assert (found.jumps, found.untied) == ((), [])

    fix = solve(deployment, arrivals=planted.arrivals + planted.times[:, None])
    assert fix.ok.double().mean() > 0.85
    assert_honest((fix.position - torch.from_numpy(planted.sources))[fix.ok], fix.covariance[fix.ok], widest=1.8)


def test_a_good_survey_stays_where_it_is_and_a_wrong_speed_is_mended(plant):
    planted = plant(1, **FREE)
    found = run(planted, speed=333)
    assert rms(found.deployment.sensors.numpy() - planted.sensors) < 0.01
    assert found.deployment.speed == pytest.approx(343, abs=0.2)


@pytest.mark.parametrize("seed", range(4))
def test_exact_arrivals_give_the_exact_speed(plant, seed):
    planted = plant(seed, sensors=8, noise=0.0, **FREE)
    deployment = run(planted, speed=340).deployment
    assert deployment.speed == pytest.approx(343, abs=0.01)
    assert deployment.speed_std < 0.05


def test_what_is_stated_as_exact_is_held(plant):
    planted = plant(2, survey=0.1, offset=1e-3)
    deployment = run(planted, clock_std=0, position_std=0, speed_std=0).deployment
    assert (deployment.sensors.numpy() == planted.survey).all()
    assert deployment.speed == 343
    assert not deployment.clocks.offset(np.arange(10), 0).any()


@pytest.mark.parametrize("seed", [0, 2])
def test_steady_clocks_get_no_drift_that_would_make_a_tight_cluster_creep(plant, seed):
    planted, rng = plant(seed, sensors=6, events=50), np.random.default_rng(seed)
    sources = rng.normal(50, 0.1, (50, 2))
    ranges = np.linalg.norm(sources[:, None] - planted.sensors, axis=2) + rng.normal(0, 0.003, (50, 6))
    planted.arrivals = ranges / planted.speed + rng.normal(0, 1e-3, 6)
    found = run(planted, sources=np.where(np.arange(50)[:, None] == 0, sources, np.nan))
    fix = solve(found.deployment, arrivals=planted.arrivals + planted.times[:, None])
    assert np.median(np.linalg.norm(fix.position.numpy() - sources, axis=1)) < 0.02


@pytest.mark.parametrize("drift", [1e-7, 40e-6])
def test_one_drifting_clock_is_followed_among_steady_ones(plant, drift):
    planted = plant(1, events=100)
    planted.offsets[:, 3] += drift * planted.times
    planted.arrivals[:, 3] += drift * planted.times
    assert rms(planted.clock_errors(run(planted))[0]) < 0.3 * planted.std


def test_wander_far_above_the_noise_is_followed(plant):
    planted = plant(3, wander=3e-3, **FREE)
    assert rms(planted.clock_errors(run(planted))[0]) < 1.5 * planted.std


@pytest.mark.parametrize("reference", [None, 2])
def test_jumps_are_found_on_the_right_clocks(plant, reference):
    jumps = [(2, 0.5, -1.0), (4, 0.3, 0.005), (4, 0.7, -0.02), (7, 0.96, 60.0)]
    planted = plant(4, jumps=jumps, outliers=0.03, **FREE)
    found = run(planted, reference=reference)
    assert [(jump.sensor, jump.size) for jump in found.jumps] == [
        (s, pytest.approx(size, abs=2e-4)) for s, _, size in jumps
    ]
    assert np.quantile(np.abs(planted.clock_errors(found)[0]), 0.995) < 2 * planted.std


def test_the_reference_clock_has_no_offset_and_otherwise_the_median_has_none(plant):
    planted, sensors = plant(5, sensors=9, events=60, **FREE), np.arange(9)
    found = run(planted, reference=3)
    at = planted.times[30] + planted.offsets[30, 3]
    assert found.clocks.offset(sensors, at) == pytest.approx(planted.offsets[30] - planted.offsets[30, 3], abs=2e-4)
    clocks = run(planted).clocks
    assert np.median([knots.offset[0] for knots in clocks.knots]) == pytest.approx(0, abs=1e-6)


@pytest.mark.parametrize("clocks", [{}, FREE], ids=["shared", "free"])
def test_an_array_is_found_from_nothing(plant, clocks):
    planted = plant(6, sensors=12, dims=3, outliers=0.05, **clocks)
    found = run(planted, planted.survey * np.nan, clock_std=None if clocks else 0)
    assert planted.shape_error(found) < 0.05


def test_known_sources_give_an_array_from_nothing_its_frame(plant):
    planted = plant(7, events=80)
    sources = np.where(np.arange(80)[:, None] < 4, planted.sources, np.nan)
    found = run(planted, planted.survey * np.nan, clock_std=0, sources=sources)
    assert rms(found.deployment.sensors.numpy() - planted.sensors) < 0.1


def test_one_unknown_spot_cannot_tell_the_offsets_and_one_known_spot_can(plant):
    planted = plant(8, spots=1, events=60, **FREE)
    found = run(planted)
    errors, std = planted.clock_errors(found)
    assert len(found.undetermined["clock"]) == 10
    assert rms(errors / std) < 2.5
    known = run(planted, sources=planted.sources, position_std=0, speed_std=0)
    assert "clock" not in known.undetermined
    assert rms(planted.clock_errors(known)[0]) < planted.std


def test_sensors_that_hear_nothing_or_nonsense_are_named_and_kept_out(plant):
    planted = plant(9, **FREE)
    planted.arrivals[:, 1] = np.nan
    planted.arrivals[:, 6] += np.random.default_rng(0).uniform(-1, 1, 200)
    found = run(planted)
    assert found.untied == [1, 6]
    assert "No events tie B, G" in found.describe("ABCDEFGHIJ")[1][-1]
    assert not solve(found.deployment, arrivals=planted.arrivals + planted.times[:, None]).inliers[:, 6].any()


def test_delays_and_radio_speeds_work_as_arrivals_do(plant):
    planted = plant(10, speed=3e8, size=1e5, noise=10, span=100, events=100, offset=1e-3, drift=1e-7)
    first, second = np.triu_indices(10, 1)
    delays = planted.arrivals[:, first] - planted.arrivals[:, second]
    delays[::3, 0] += 1e-4
    found = calibrate(Deployment.of(planted.survey, speed=3e8), delays=delays, times=planted.times)
    assert found.deployment.speed == 3e8
    assert rms(planted.clock_errors(found)[0]) < planted.std


@pytest.mark.parametrize(
    ("options", "known", "message"),
    [
        ({"events": 2}, {}, "too few to calibrate"),
        ({"missing": 0.97, "events": 20}, {}, "none has an arrival to spare"),
        ({}, {"reference": 10}, "reference must be"),
        ({}, {"sources": np.zeros((3, 2))}, "sources must have shape"),
        ({}, {"ids": np.full((200, 10), 10)}, "ids must number"),
    ],
)
def test_what_cannot_be_calibrated_is_refused(plant, options, known, message):
    with pytest.raises(ValueError, match=message):
        run(plant(**options), **known)


def test_the_shift_that_a_whole_survey_shares_reaches_later_ellipses(plant, assert_honest):
    misses = []
    for seed in range(20, 28):
        planted = plant(seed, sensors=16, events=40, survey=2)
        deployment = run(planted, clock_std=0, position_std=2).deployment
        assert 0.5 < deployment.survey_std < 0.8  # 2 m over the root of 16, and a little for a turn and a stretch
        fix = solve(deployment, arrivals=planted.arrivals, std=planted.std)
        misses.append((fix.position - torch.from_numpy(planted.sources), fix.covariance))
    assert_honest(*map(torch.cat, zip(*misses, strict=True)))
