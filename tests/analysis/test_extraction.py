"""`extract` on planted sounds."""

import numpy as np
import polars as pl
import pytest
import soundfile
from scipy import signal

from tdoanet import pipeline
from tdoanet.analysis.levels import absorption

RATE, SPEED = 16_000, 343.0
RING = 0.1 * np.column_stack([np.cos(np.arange(8) * np.pi / 4), np.sin(np.arange(8) * np.pi / 4)])
FIELD = np.array([[0.0, 0], [40, 0], [0, 40], [40, 40], [20, -15]])


def sound(rng, seconds, start, end, band=(300, 3000)):
    """Noise in syllables, whose root mean square is 1 while it lasts."""
    time = np.arange(seconds * RATE) / RATE
    noise = signal.sosfiltfilt(signal.butter(4, band, "band", fs=RATE, output="sos"), rng.standard_normal(len(time)))
    noise *= (is_on := (start <= time) & (time < end)) * (1.5 + np.sin(2 * np.pi * rng.uniform(3, 6) * time))
    return noise / noise[is_on].std()


def heard(emitted, place, sensors):
    ranges, hertz = np.linalg.norm(sensors - place, axis=1, keepdims=True), np.fft.rfftfreq(len(emitted), 1 / RATE)
    return np.fft.irfft(np.fft.rfft(emitted) * np.exp(-2j * np.pi * hertz * ranges / SPEED)) / ranges


@pytest.fixture
def extract(tmp_path):
    """The index, and each clip on the recording's time axis."""

    def run(signals, sensors, rows, device="cpu", **columns):
        soundfile.write(tmp_path / "sound.wav", signals.T, RATE, "FLOAT")
        pl.DataFrame({"x": sensors[:, 0], "y": sensors[:, 1], **columns}).write_csv(tmp_path / "sensors.csv")
        pl.DataFrame(rows).write_csv(tmp_path / "rows.csv")
        flags = {"sensors": tmp_path / "sensors.csv", "rows": tmp_path / "rows.csv", "speed": SPEED, "device": device}
        index = pipeline.extract(tmp_path / "sound.wav", output=tmp_path / "clips", **flags)
        clips = np.zeros((len(index), signals.shape[1]))
        for clip, (name, start) in zip(clips, index.select("file", "start").rows(), strict=True):
            samples, rate = soundfile.read(tmp_path / "clips" / name)
            assert (rate, samples.ndim) == (RATE, 1)
            clip[round(start * RATE) :][: len(samples)] = samples
        return index, clips

    return run


def decibels(wanted, rest):
    return 10 * np.log10(np.sum(wanted**2) / np.sum(rest**2))


def test_overlapping_talkers_are_parted(extract, device):
    rng, azimuths = np.random.default_rng(0), np.array([30.0, 140])
    places = 2 * np.column_stack([np.cos(np.radians(azimuths)), np.sin(np.radians(azimuths))])
    voices = [
        heard(sound(rng, 5, *span), place, RING) for span, place in zip([(0.5, 3.5), (1.5, 4.5)], places, strict=True)
    ]
    rows = {
        "track": [1, 2],
        "start": [0.5, 1.5],
        "end": [3.5, 4.5],
        "azimuth": azimuths + 2,
        "status": "direction_only",
    }
    index, clips = extract(sum(voices) + rng.normal(0, 0.005, (8, 5 * RATE)), RING, rows, str(device))
    both = slice(int(1.6 * RATE), int(3.4 * RATE))
    for clip, voice, place in zip(clips, voices, places, strict=True):
        own = voice[np.linalg.norm(RING - place, axis=1).argmin(), both]
        assert decibels(own, clip[both] - own) > 12
    assert index["source_level"].is_null().all()  # a direction has no range
    assert index["received_level"].to_list() == pytest.approx([-5.6, -5.6], abs=1.5)


def test_levels_come_back_and_a_call_is_cleaner_than_at_the_best_recorder(extract, device):
    rng, place = np.random.default_rng(0), np.array([12.0, 9])
    call, other = heard(0.1 * sound(rng, 4, 1, 2, (800, 1600)), place, FIELD), sound(rng, 4, 1.5, 3, (2500, 4000))
    signals = call + heard(0.05 * other, [-5, -5], FIELD) + rng.normal(0, 1e-3, call.shape)
    rows = {
        "start": [1.0],
        "end": 2.15,
        "x": place[0] + 0.4,
        "y": place[1],
        "status": "ok",
        "low_freq": 800,
        "high_freq": 1600,
    }
    index, (clip,) = extract(signals, FIELD, rows, str(device), sensitivity=120)
    assert index.select("received_level", "source_level").row(0) == pytest.approx((100 - 20 * np.log10(15), 100), abs=1)
    span = slice(RATE, int(2.15 * RATE))
    best = max(decibels(own[span], (whole - own)[span]) for own, whole in zip(call, signals, strict=True))
    assert decibels(call[0, span], (clip - call[0])[span]) > best + 3


def test_only_a_long_pause_starts_a_new_file(extract):
    rng, starts = np.random.default_rng(0), np.array([1.0, 9, 22])
    signals = heard(sum(sound(rng, 24, start, start + 1) for start in starts), [12, 9], FIELD[:3])
    rows = {"spot": 7, "species": "../A b", "start": starts, "end": starts + 1.2, "x": 12, "y": 9, "status": "ok"}
    index, clips = extract(signals + rng.normal(0, 1e-4, signals.shape), FIELD[:3], rows)
    assert index.select("file", "start", "calls").rows() == [
        ("0001_spot_7_A-b.wav", 1, 2),
        ("0002_spot_7_A-b.wav", 22, 1),
    ]
    assert decibels(signals[0], clips.sum(0) - signals[0]) > 20


def test_a_file_that_it_did_not_write_is_never_replaced(extract, tmp_path):
    rng = np.random.default_rng(0)
    job = (
        heard(sound(rng, 2, 0.5, 1), [12, 9], FIELD),
        FIELD,
        {"start": [0.5], "end": 1.2, "x": 12, "y": 9, "status": "ok"},
    )
    clip = tmp_path / "clips" / extract(*job)[0]["file"][0]
    extract(*job)  # its own are
    clip.write_bytes(b"edited")
    with pytest.raises(ValueError, match=f"{clip.name}.*never overwritten"):
        extract(*job)
    assert clip.read_bytes() == b"edited"
    with pytest.raises(ValueError, match="no time within the recordings"):
        extract(job[0], FIELD, job[2] | {"start": [500.0], "end": 501})


def test_absorption_is_that_of_the_standard():
    # ISO 9613-2's table, at 20 °C and 70% humidity, has 5.0, 9.0 and 22.9 dB/km. The model's air is a little drier.
    assert [1000 * absorption(hertz, 343.2, None) for hertz in (1000, 2000, 4000)] == pytest.approx(
        [5, 9, 22.9], rel=0.15
    )
