import numpy as np
import pytest

from tdoanet import Deployment
from tdoanet.calibration.recordings import KnownSound, calibrate_audio
from tdoanet.localize.conditioning import Audio

RATE, SAMPLES, LIGHT = 1e6, 300_000, 299_792_458.0
RECEIVERS, BEACON = np.array([[0, 0], [3000, 200], [500, 2600.0]]), np.array([4000, 3000.0])


@pytest.mark.parametrize("lost", [0, 40])
def test_receivers_that_start_apart_are_timed_at_one_instant_and_lost_samples_are_no_drift(lost):
    rng, ahead, gains = np.random.default_rng(0), np.array([0, 0.012, -0.007]), np.array([0, 3e-6, -2e-6])
    spectrum = np.zeros(16 * 2 * SAMPLES, complex)
    spectrum[np.r_[-SAMPLES // 2 : SAMPLES // 2]] = rng.normal(size=(SAMPLES, 2)) @ [1, 1j]
    sent, readings = np.fft.ifft(spectrum), np.arange(SAMPLES) / RATE + np.zeros((3, 1))
    readings[1, SAMPLES // 2 :] += lost / RATE
    emitted = (readings - ahead[:, None]) / (1 + gains[:, None]) - np.hypot(*(RECEIVERS - BEACON).T)[:, None] / LIGHT
    signals = np.interp((emitted + 0.1) * RATE * 16, np.arange(len(sent)), sent / sent.std())
    signals += 0.1 * rng.normal(size=(*signals.shape, 2)) @ [1, 1j]

    deployment = Deployment.of(RECEIVERS, speed=LIGHT)
    known = [KnownSound(0.02, 0.12, BEACON), KnownSound(0.18, 0.28, BEACON)]
    clocks = calibrate_audio(Audio.of(signals, RATE, deployment), deployment, known, reference=0).clocks
    for time, shift in (0.07, 0), (0.23, lost / RATE), (0.11, 0):
        true = ahead + gains * time - [0, shift, 0]
        np.testing.assert_allclose(clocks.offset(np.arange(3), time), true, atol=3e-8)
