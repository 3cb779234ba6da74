import math

import pytest
import torch

RATE, SPEED = 16_000, 343.0


@pytest.fixture
def planted():
    """Random sensors and sources in a cube. Seeds torch for the rest of the test."""
    torch.manual_seed(0)

    def plant(batch, sensors=8, dims=3, size=5.0):
        places = size * torch.rand(batch, sensors, dims, dtype=torch.float64)
        return places, size * (0.15 + 0.7 * torch.rand(batch, dims, dtype=torch.float64))

    return plant


@pytest.fixture
def record():
    """Play white noise, or ``sound``, from each source to its sensors in a free field."""

    def play(sensors, sources, samples=4096, noise=0.1, late=0.0, sound=None, band=(0, math.inf)):
        times = (sensors - sources[..., None, :]).norm(dim=-1) / SPEED
        times = times - times.amin(-1, keepdim=True) + late
        size = 4 * samples
        frequencies = torch.fft.rfftfreq(size, 1 / RATE, dtype=torch.float64)
        spectrum = torch.fft.rfft(torch.randn(*times.shape[:-1], 1, size) if sound is None else sound, size)
        spectrum = spectrum * ((frequencies >= band[0]) & (frequencies <= band[1]))
        signals = torch.fft.irfft(spectrum * (-2j * math.pi * frequencies * times[..., None]).exp())[..., :samples]
        return (signals + noise * torch.randn(signals.shape)).float()

    return play


@pytest.fixture
def bangs():
    """Bursts that start on time, but share no waveform, each with an echo: ``(sensors, samples)`` at 8 kHz."""

    def fire(sensors, shots, seconds=4.0):
        time = torch.arange(round(seconds * 8000)) / 8000
        signals = 0.01 * torch.randn(len(sensors), len(time))
        lag = 0.1 + 0.3 * torch.rand(len(sensors), 1)
        for moment, source in shots:
            since = time - moment - (sensors - source).norm(dim=-1, keepdim=True).float() / SPEED
            for gain, age in ((1.0, since), (0.2, since - lag)):
                signals += gain * torch.randn(signals.shape) * (age >= 0) * (-age.abs() / 0.02).exp()
        return signals

    return fire


@pytest.fixture
def city():
    """Six sensors on roofs, hundreds of metres apart."""
    torch.manual_seed(0)
    places = [[0, 0, 12], [380, 40, 25], [420, 350, 8], [30, 400, 18], [210, -90, 30], [-120, 190, 5]]
    return torch.tensor(places, dtype=torch.float64)
