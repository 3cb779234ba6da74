import re
import shutil
import subprocess
import sys
from pathlib import Path

import pytest
import torch
from lightning import Callback
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator
from tensorboard.plugins.hparams.metadata import SESSION_START_INFO_TAG, parse_session_start_info_plugin_data

import tdoanet


def weights(folder, name="last.ckpt"):
    return torch.nn.utils.parameters_to_vector(tdoanet.load(folder / name).parameters())


def test_a_run_learns_and_ends_with_its_error_and_its_checkpoint(train):
    task = "--network.frame 64 --network.max_lag 20 --data.recipe.frame 64 --data.recipe.max_lag 20"
    folder = train(
        f"{task} --data.recipe.max_duration 40 --data.dataset 2 --data.samples 30000 --optimizer.learning_rate 0.1"
    )
    ours, correlation = map(float, re.findall(r"\d+\.\d+", train.lines[-2]))
    assert ours < 1.5  # guessing gives 7
    assert 0 < correlation < 1.5
    assert train.lines[-1] == str(folder / "best.ckpt")


def test_tensorboard_gets_the_losses_figures_pictures_and_settings(train, tmp_path):
    train("--trainer.logger true --optimizer.learning_rate 0.03")
    events = EventAccumulator(str(tmp_path / "runs" / "chirp_mlp-1")).Reload()
    expected = {f"loss/{name}" for name in ("squared_error", "sparsity", "l2", "total")}
    expected |= {f"validation/{name}" for name in ("error_mean", "error_std", "q_kl", "hidden_activity")}
    assert expected <= set(events.Tags()["scalars"])
    assert events.Tags()["images"] == ["validation/response"]
    assert events.Tags()["histograms"] == ["validation/hidden_activities"]
    settings = parse_session_start_info_plugin_data(events.PluginTagToContent("hparams")[SESSION_START_INFO_TAG])
    assert settings.hparams["optimizer.learning_rate"].number_value == 0.03


def test_each_term_acts(train):
    plain = "--optimizer.momentum 0 --optimizer.weight_decay 0 --network.l2 0 --network.sparsity 0"
    signals, _ = next(iter(tdoanet.training.ChirpDataModule().test_dataloader()))

    def figures(flags):
        network = tdoanet.load(train(f"{plain} {flags}") / "last.ckpt")
        sizes = (network.hidden.weight.norm(), network.hidden.bias.norm(), network.output.bias.norm())
        return [float(value) for value in (*sizes, network.respond(signals)[1].mean())]

    size, bias, moved, activity = figures("")
    assert figures("--optimizer.momentum 0.9")[2] > 1.2 * moved
    assert figures("--network.sparsity 0.5")[3] < activity - 0.02
    shrinking = (1 - 0.02 * 0.9) ** 5  # five steps at the default rate
    assert figures("--network.l2 0.9")[:2] == pytest.approx((shrinking * size, bias), rel=1e-3)
    assert figures("--optimizer.weight_decay 0.9")[:2] == pytest.approx((shrinking * size, shrinking * bias), rel=1e-3)


class Interrupt(Callback):
    at = None

    def on_train_batch_end(self, trainer, *_):
        if trainer.global_step == Interrupt.at:
            raise KeyboardInterrupt


@pytest.mark.parametrize("flags", ["", "--optimizer.method adamw --optimizer.schedule one_cycle --data.num_workers 1"])
def test_an_interrupted_run_resumes_to_the_same_weights(train, tmp_path, monkeypatch, flags):
    monkeypatch.setattr("signal.signal", lambda *_: None)  # Lightning ignores further Ctrl-C after the first
    flags += f" --trainer.max_epochs 3 --trainer.callbacks {__name__}.Interrupt"
    unbroken = train(flags)
    with monkeypatch.context() as patch:
        patch.setattr(Interrupt, "at", 7)
        with pytest.raises(KeyboardInterrupt):
            train(flags)
    broken = tmp_path / "checkpoints" / "chirp_mlp-2"
    assert not torch.equal(weights(broken), weights(unbroken))
    assert train(f"--resume {broken}", small=False) == broken
    for name in ("last.ckpt", "best.ckpt"):
        assert torch.equal(weights(broken, name), weights(unbroken, name))


def test_a_run_stopped_within_an_epoch_resumes_to_the_same_weights(train):
    unbroken, stopped = train("--trainer.max_epochs 2"), train("--trainer.max_epochs 2 --trainer.max_steps 7")
    train(f"--resume {stopped} --trainer.max_steps -1", small=False)
    assert torch.equal(weights(stopped), weights(unbroken))


def test_a_diverging_run_stops_and_keeps_its_last_good_checkpoint(train, tmp_path):
    with pytest.raises(ValueError, match=r"diverged.*learning_rate.*last\.ckpt"):
        train("--optimizer.learning_rate 300 --trainer.max_epochs 50")
    assert weights(tmp_path / "checkpoints" / "chirp_mlp-1").isfinite().all()


@pytest.mark.parametrize(
    ("fault", "message"), [(OSError(28, "No space"), "best.ckpt.*No space"), (KeyboardInterrupt, None)]
)
def test_a_full_disk_or_ctrl_c_during_a_checkpoint_spoils_nothing(train, monkeypatch, fault, message):
    def fail(path, contents):
        path.write_text("half")
        raise fault

    folder = train()
    before = {path: path.read_bytes() for path in folder.glob("*.ckpt")}
    monkeypatch.setattr("signal.signal", lambda *_: None)
    monkeypatch.setattr(Path, "write_bytes", fail)
    with pytest.raises(OSError if message else KeyboardInterrupt, match=message):
        train(f"--resume {folder} --trainer.max_epochs 3", small=False)
    assert {path: path.read_bytes() for path in folder.glob("*.ckpt")} == before


def test_fine_tuning_starts_from_the_checkpoints_network(train):
    first = train("--network.hidden_units 3 --seed 1")
    second = train(f"--weights {first / 'best.ckpt'} --optimizer.learning_rate 1e-5")
    assert first != second
    assert 0 < (weights(second) - weights(first)).abs().max() < 1e-4
    with pytest.raises(ValueError, match="do not fit"):
        train(f"--weights {first / 'best.ckpt'} --network.hidden_units 4")


@pytest.mark.slow
def test_two_processes_equal_one_with_twice_the_batch(train, tmp_path):
    # A sample seen twice, or by neither process, would change the weights. Sparsity is a mean over one process's batch.
    flags = "--network.sparsity 0 --trainer.accelerator cpu --trainer.max_epochs 2 --data.samples 400"
    flags += " --data.validation_samples 100 --data.test_samples 100"
    alone = train(flags)
    command = [sys.executable, "-m", "tdoanet", "train", *flags.split(), "--data.batch_size=50", "--trainer.devices=2"]
    lines = subprocess.run(command, capture_output=True, text=True, check=True, timeout=300).stdout.splitlines()
    together = tmp_path / "checkpoints" / "chirp_mlp-2"
    assert lines[-2:] == [train.lines[-2], str(together / "best.ckpt")]
    torch.testing.assert_close(weights(together), weights(alone), atol=1e-6, rtol=0)


def test_one_cycle_rises_to_the_peak_falls_to_nothing_and_stretches_over_added_epochs(train, tmp_path):
    def rates():
        events = EventAccumulator(str(tmp_path / "runs" / "chirp_mlp-1")).Reload()
        # The files of one second and process are read in alphabetical order, which puts the tenth before the ninth.
        return [event.value for event in sorted(events.Scalars("optimizer/learning_rate"), key=lambda one: one.step)]

    flags = "--optimizer.schedule one_cycle --optimizer.warmup 0.2 --trainer.logger true --trainer.log_every_n_steps 1"
    folder, first = train(f"{flags} --data.batch_size 10"), rates()
    assert first[:10] == sorted(first[:10])
    assert first[10:] == sorted(first[10:], reverse=True)
    assert max(first) == pytest.approx(0.02, rel=0.01)
    assert 0 < first[-1] < 4e-4
    train(f"--resume {folder} --trainer.max_epochs 2", small=False)
    assert rates()[51] > 0.01 > 1e-4 > rates()[-1]


@pytest.mark.parametrize("warmup", [0, 0.2, 0.99])
def test_a_cycle_of_few_steps_runs(train, warmup):
    assert weights(train(f"--optimizer.schedule one_cycle --optimizer.warmup {warmup} --data.samples 200")).any()


def test_an_unfinished_run_of_the_first_release_resumes_to_nearly_its_own_end(train, tmp_path):
    # Written by train.py 0.1.0 with Muon and one cycle, stopped after 1 of 2 epochs. Never write it again.
    folder = shutil.copytree(Path(__file__).with_name("format1_run"), tmp_path / "run")
    start, end = weights(folder), weights(folder, "unbroken.ckpt")
    train(f"--resume {folder}", small=False)
    assert (weights(folder) - end).norm() < 0.15 * (start - end).norm()


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        ("--trainer.max_epoch 3", "max_epoch"),
        ("--optimizer.learning_rate 0", "learning_rate must be a positive"),
        ("--data.recipe.frame 800", "network.frame is 704 but data.recipe.frame is 800"),
        ("--name ../elsewhere", "names a folder"),
        ("--resume nowhere", "no run to resume"),
        ("--config nowhere.yaml", "no config at nowhere.yaml.*paper"),
        ("--config sweep --optimizer.method adamw", "A sweep trains"),
    ],
)
def test_a_wrong_setting_is_named_before_anything_is_written(train, tmp_path, flags, message):
    with pytest.raises(ValueError, match=message):
        train(flags)
    assert not list(tmp_path.iterdir())
