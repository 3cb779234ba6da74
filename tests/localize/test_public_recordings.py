import polars as pl
import pytest
import torch

from tdoanet import Status, locate, speed_of_sound
from tdoanet.io import read_audio, read_recordings, read_sensors
from tdoanet.localize import detect_events


def test_gunshots_are_counted_and_located_and_not_ok_once_the_clocks_slip(data):
    torch.manual_seed(0)
    counted, errors = 0, []
    for test, x, y, _, celsius, rounds in pl.read_csv(data / "gunshot_audio/truth.csv")[::4].iter_rows():
        folder = data / "gunshot_audio" / test
        recordings = read_recordings([folder], read_sensors(folder / "sensors.csv"))
        signals = torch.from_numpy(recordings.read(0, 7))
        setting = recordings.sample_rate, recordings.positions
        speed = speed_of_sound(celsius)
        counted += len(detect_events(signals, *setting, speed=speed)) == rounds
        fix = locate(signals, *setting, speed=speed)
        errors.append(float((fix.position[:2] - torch.tensor([x, y])).norm()))
        slipped = torch.stack([channel.roll(int(6000 * torch.randn(()))) for channel in signals])
        assert not locate(slipped, setting[0], setting[1][:, :2], speed=speed, method="onset").ok
    assert counted >= 6
    assert sum(error < 15 for error in errors) >= 6


def test_three_talkers_at_a_compact_array_are_told_apart(data):
    signals, rate = read_audio(data / "compact_array/3_sources_150cm.flac")
    fix = locate(signals, rate, read_sensors(data / "compact_array/sensors.csv").positions, speed=343, sources=3)
    east, north, up = fix.direction.T
    azimuths, order = (torch.atan2(north, east).rad2deg() % 360).sort()
    assert (fix.status == Status.DIRECTION_ONLY).all()
    assert azimuths.tolist() == pytest.approx([180, 225, 270], abs=6)
    assert up[order].asin().rad2deg().tolist() == pytest.approx([20, 35, 50], abs=6)
