from pathlib import Path

import numpy as np
import pytest
import soundfile
import torch

import tdoanet
from tdoanet.training.recordings import RecordingDataModule
from tdoanet.training.scenes import SceneDataModule

SIZES = "--data.batch_size 4 --data.samples 8 --data.validation_samples 4 --data.test_samples 4"
SMALL = f"{SIZES} --trainer.max_epochs 1 --trainer.logger false"
DELAYS = (12, -30, 7, 21)  # samples at 16 kHz


@pytest.fixture
def labels(tmp_path):
    """Write four three-channel recordings at 32 kHz; give a function that writes their table."""
    random = np.random.default_rng(0)
    for index, delay in enumerate(DELAYS):
        source = random.normal(0, 0.1, 16_200)
        channels = np.stack([source[100 - 2 * delay :][:16_000], source[100:][:16_000], np.zeros(16_000)], 1)
        soundfile.write(tmp_path / f"{index}.wav", channels, 32_000)

    def write(*more, sign=1, separator=","):
        rows = [f"{index}.wav,1,2,{sign * delay / 16},," for index, delay in enumerate(DELAYS)]
        text = "\n".join(["File,First,Second,delay_ms,start,end", *rows, *more])
        (tmp_path / "labels.csv").write_text(text.replace(",", separator))
        return str(tmp_path / "labels.csv")

    return write


def changed(run, start="general"):
    before, after = (tdoanet.load(source).state_dict() for source in (start, run / "best.ckpt"))
    return max((before[name] - after[name]).abs().max() for name in before)


def test_the_general_configs_train_from_nothing_and_then_on_from_the_first_weights(train):
    flags = f"{SMALL} --data.clips 4 --trainer.precision 32"
    assert changed(train(f"--config general_v1 {flags}", small=False), "general_v1") > 0.1
    assert "cross-correlation" in train.lines[-2]
    run = train(f"--config general {flags}", small=False)
    assert 0 < changed(run, "general_v1") < 0.01
    assert tdoanet.load(run / "best.ckpt").settings == tdoanet.load("general").settings


def test_a_saved_config_that_names_the_first_generals_settings_takes_the_shipped_weights(train, labels):
    network = "{class_path: tdoanet.networks.general.GeneralNetwork, init_args: {channels: 32, head_channels: 32}}"
    Path("saved.yaml").write_text(f"network: {network}")
    flags = f"--config finetune_recordings --config saved.yaml --data.labels {labels()} {SMALL}"
    assert changed(train(flags, small=False)) < 0.01


def test_fine_tuning_on_recordings_starts_from_the_shipped_weights(train, labels):
    assert 0 < changed(train(f"--config finetune_recordings --data.labels {labels()} {SMALL}", small=False)) < 0.01


def test_fine_tuning_on_sounds_starts_from_the_shipped_weights(train, labels, tmp_path):
    assert 0 < changed(train(f"--config finetune_sounds --data.sounds {tmp_path} {SMALL}", small=False)) < 0.01


def test_moved_windows_keep_true_labels_and_files_stay_in_one_split(labels):
    data = RecordingDataModule(labels(separator="\t"))
    signals, delays, *_ = data.generate("train", torch.arange(24))
    assert len(delays.unique()) > 10
    assert (tdoanet.estimate_delays(signals, 1, method="phat").delay[:, 0] - delays).abs().max() < 0.1
    assert [[pair.file for pair in pairs] for pairs in data.pairs.values()] == [
        ["0.wav"],
        ["1.wav"],
        ["2.wav", "3.wav"],
    ]


@pytest.mark.parametrize("needs", [{}, {"sample_rate": 24_000, "max_lag": 50, "samples": 1500}])
def test_every_data_module_gives_labelled_pairs_that_suit_the_network(labels, tmp_path, needs):
    for data in (RecordingDataModule(labels()), SceneDataModule(sounds=str(tmp_path))):
        data.fit_to(needs)
        signals, delays, limits, *_ = data.generate("train", torch.arange(24) + 24)
        assert signals.shape == (len(delays), 2, needs.get("samples", signals.shape[-1]))
        assert (delays.abs() <= limits + 0.5).all()
        assert limits.max() <= needs.get("max_lag", 20_000) + 1e-3
        rate = needs.get("sample_rate", 16_000)
        found = tdoanet.estimate_delays(signals, rate, method="neural", max_delay=limits[:, None] / rate)
        sure = found.confidence[:, 0] > 0.9
        assert (found.delay[:, 0] * rate - delays)[sure].abs().quantile(0.75) < 0.5


def test_recordings_whose_delays_the_network_cannot_reach_are_refused(labels):
    with pytest.raises(ValueError, match="max_lag of 20"):
        RecordingDataModule(labels()).fit_to({"sample_rate": 16_000, "max_lag": 20})


def test_every_faulty_row_is_named_at_once(labels, tmp_path):
    (tmp_path / "broken.wav").write_bytes(b"RIFF")
    rows = [
        "lost.wav,1,2,0,,",
        "broken.wav,1,2,0,,",
        "0.wav,1,4,0,,",
        "0.wav,1,3,0,,",
        "0.wav,1,2,750,,",
        "0.wav,1,2,0,9,10",
    ]
    with pytest.raises(ValueError, match="line 6") as caught:
        RecordingDataModule(labels(*rows))
    causes = ["no such file", "broken.wav", "channels 1 to 3", "silent", "Check its unit", "no window"]
    for number, (line, cause) in enumerate(zip(str(caught.value).splitlines(), causes, strict=True), 6):
        assert f"line {number}" in line
        assert cause in line


def test_labels_of_the_opposite_sign_are_refused(labels):
    with pytest.raises(ValueError, match="opposite sign"):
        RecordingDataModule(labels(sign=-1))


def test_one_label_that_the_recording_contradicts_is_named(labels, caplog):
    RecordingDataModule(labels("0.wav,1,2,-1.5,,"))
    assert "line 6" in caplog.text
    assert "0.000750 s" in caplog.text


def test_unreadable_and_silent_sounds_are_named(labels, tmp_path):
    (tmp_path / "broken.wav").write_bytes(b"RIFF")
    soundfile.write(tmp_path / "silent.wav", np.zeros(100), 8000)
    with pytest.raises(ValueError, match=r"(?s)broken\.wav.*silent\.wav"):
        SceneDataModule(sounds=str(tmp_path))


@pytest.mark.parametrize(
    ("flags", "has_bfloat16", "precision"),
    [
        ("--config general", False, "32-true"),
        ("--config general_v1", False, "32-true"),
        ("--config general", True, "bf16-mixed"),
        ("--config general --trainer.precision bf16-mixed", False, "bf16-mixed"),
    ],
)
def test_the_general_configs_use_bfloat16_only_where_the_cpu_has_it(train, monkeypatch, flags, has_bfloat16, precision):
    used = []
    monkeypatch.setattr("tdoanet.training.run.HAS_BFLOAT16", has_bfloat16)
    monkeypatch.setattr("tdoanet.training.run.RunFolder.folder", Path(), raising=False)
    monkeypatch.setattr("tdoanet.training.run._train_one", lambda trainer, *_: used.append(trainer.precision))
    train(f"{flags} --trainer.accelerator cpu", small=False)
    assert used == [precision]


@pytest.mark.parametrize(("precision", "message"), [("bf16-true", "bf16-mixed"), ("half", "'half' is invalid")])
def test_a_precision_that_cannot_work_is_refused(train, precision, message):
    with pytest.raises(ValueError, match=message):
        train(f"--config general {SMALL} --data.clips 4 --trainer.precision {precision}", small=False)
