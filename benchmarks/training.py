"""Training and the delay study, beside a plain Lightning loop over the same network and a per-sample Dataset."""

import logging
import subprocess
import sys
import tempfile
import time
import warnings
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import numpy as np
import torch
from lightning import Callback, LightningDataModule, LightningModule, Trainer
from torch import Tensor
from torch.utils.data import DataLoader, Dataset

from benchmarks.commands import time_python
from benchmarks.timing import Row, on_threads
from tdoanet.networks import Batch, ChirpMLP
from tdoanet.training import ChirpDataModule, OptimizerSettings, TrainingModule
from tdoanet.training.sweep import SweepDataModule, SweepModule, SweepSettings

PEER = "a plain Lightning loop"
BATCH = 100
SPANS = 4  # each run is timed in this many spans of steps, and the quickest counts


class PlainChirps(Dataset):
    """The varying-noise set, a sample at a time. NumPy is the quicker of the two obvious ways to write it."""

    def __len__(self) -> int:
        return 400_000

    def __getitem__(self, index: int) -> tuple[np.ndarray, int]:
        rng = np.random.default_rng(index)
        duration, delay = int(rng.integers(10, 301)), int(rng.integers(401))
        chirp = np.cos(np.pi * 500 * np.arange(duration) ** 2 / (16000 * duration))
        signals = rng.standard_normal((2, 704), np.float32) * (0.5 * rng.uniform(0.2, 1)) ** 0.5
        signals[0, delay : delay + duration] += chirp
        signals[1, :duration] += chirp
        return signals, delay


class PlainModule(LightningModule):
    def __init__(self) -> None:
        super().__init__()
        self.network = ChirpMLP()

    def training_step(self, batch: Batch, batch_idx: int) -> Tensor:
        loss = torch.stack(list(self.network.loss_terms(batch).values())).sum()
        self.log("loss", loss)
        return loss

    def configure_optimizers(self) -> torch.optim.Optimizer:
        return torch.optim.SGD(self.parameters(), 0.02, momentum=0.9, weight_decay=1e-7)


class Stopwatch(Callback):
    def __init__(self, span: int) -> None:
        self.span, self.marks = span, list[float]()

    def on_train_batch_end(self, trainer: Trainer, *_: Any) -> None:
        if trainer.global_step % self.span == 0:
            if torch.cuda.is_initialized():
                torch.cuda.synchronize()
            self.marks.append(time.perf_counter())


def run(device: torch.device) -> Iterator[Row]:
    logging.getLogger("lightning.pytorch").setLevel(logging.WARNING)
    plain = _step_time(PlainModule(), DataLoader(PlainChirps(), BATCH, shuffle=True), device, 100)
    one = _step_time(TrainingModule(ChirpMLP()), ChirpDataModule(), device, 400)
    yield Row("train one MLP, a step of 100 pairs", one, PEER, plain, 3, f"{BATCH / one:,.0f} pairs a second")

    def sweep_step() -> float:
        sweep = SweepSettings()
        module = SweepModule(ChirpMLP(), OptimizerSettings(), sweep)
        seconds = _step_time(module, SweepDataModule(ChirpDataModule(), sweep.datasets), device, 10)
        return seconds / len(module.names)

    stacked = sweep_step()
    study = f"the 100-epoch study would take {stacked * 152 * 400_000 / 60:,.0f} minutes"
    yield Row("the sweep of 152 nets, a step of one net", stacked, PEER, plain, 6, study)
    yield Row("the same on two threads", on_threads(2, sweep_step), "one thread", stacked)
    with tempfile.TemporaryDirectory() as folder:
        yield from _commands(Path(folder), device)


def _commands(folder: Path, device: torch.device) -> Iterator[Row]:
    train = ("-m", "tdoanet", "train", "--trainer.default_root_dir", folder, "--trainer.accelerator", device.type)
    tenth, whole = (
        time_python(*train, "--trainer.max_epochs", 1, "--data.samples", size) for size in (40_000, 400_000)
    )
    note = f"{whole.memory} against {tenth.memory}"
    yield Row("train.py, an epoch of 400,000 pairs", whole.seconds, "a tenth of the pairs", tenth.seconds, 0.1, note)
    with subprocess.Popen([sys.executable, "-c", "while True: pass"]) as busy:
        try:
            two, one = (time_python(*train, "--trainer.max_epochs", 1, threads=threads) for threads in (2, 1))
        finally:
            busy.kill()
    yield Row("the same on two threads, with one core kept busy", two.seconds, "one thread", one.seconds, 1)
    study = time_python("-m", "tdoanet", "evaluate", "delays", "-o", folder, "--device", device)
    yield Row("evaluate.py delays", study.seconds, note=study.memory)


def _step_time(
    module: LightningModule, data: LightningDataModule | DataLoader, device: torch.device, span: int
) -> float:
    """Seconds a step, data included, after one span of warming up."""
    stopwatch = Stopwatch(span)
    trainer = Trainer(
        accelerator=device.type,
        devices=1,
        max_steps=span * (SPANS + 1),
        limit_val_batches=0,
        log_every_n_steps=200,
        callbacks=[stopwatch],
        logger=False,
        enable_checkpointing=False,
        enable_progress_bar=False,
        enable_model_summary=False,
    )
    with warnings.catch_warnings(action="ignore"):  # Lightning's advice on workers, which one thread could not use
        trainer.fit(module, data)
    return np.diff(stopwatch.marks).min() / span
