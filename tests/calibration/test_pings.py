import numpy as np

from tdoanet.calibration.pings import align_clocks, group_pings, ping_window


def detections(seed, intervals):
    rng = np.random.default_rng(seed)
    ping, sensor = np.nonzero(rng.random((600, 6)) < 0.7)
    times = rng.uniform(*intervals, (3, 200)).cumsum(1).ravel()
    return ping // 200, sensor, times[ping] + rng.uniform(0, 0.1, len(ping)), ping


def same_groups(found, true):
    return len(set(zip(found, true, strict=True))) == len(set(found)) == len(set(true))


def test_pings_that_follow_closely_are_kept_apart_in_a_network_wider_than_their_range():
    tag, sensor, time, ping = detections(0, (0.25, 0.3))
    assert same_groups(group_pings(tag, sensor, time, ping_window(tag, sensor, time, crossing=2)), ping)


def test_free_clocks_are_aligned_through_drift_and_a_jump_and_a_stranger_is_not():
    tag, sensor, time, ping = detections(1, (30, 90))
    readings = time * (1 + np.linspace(-40e-6, 40e-6, 6)[sensor]) + np.array([0, 200, -150, 33, 7, -90])[sensor]
    readings += 20 * ((sensor == 2) & (time > 5000))
    readings[sensor == 5] = np.random.default_rng(0).uniform(0, 12_000, (sensor == 5).sum())
    aligned, tied = align_clocks(tag, sensor, readings, 0.15, 600), sensor < 5
    assert (np.isfinite(aligned) == tied).all()
    found = group_pings(tag[tied], sensor[tied], aligned[tied], 0.15)
    assert len(set(zip(found, ping[tied], strict=True))) == len(set(found)) < 605  # none joined, and hardly any split


def test_a_fixed_interval_fits_many_offsets_and_so_ties_nothing():
    tag, sensor, time, _ = detections(2, (10, 10))
    assert np.isnan(align_clocks(tag, sensor, time + 25 * sensor, 0.15, 600)).all()
