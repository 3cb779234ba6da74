"""One training run, from its settings to its closing figures."""

import logging
import sys
from contextlib import redirect_stdout
from copy import deepcopy
from pathlib import Path
from typing import Any

import torch
from jsonargparse import ArgumentParser, Namespace
from lightning import Callback, LightningDataModule, LightningModule, Trainer
from lightning.pytorch.callbacks import TQDMProgressBar

from tdoanet.evaluation.report import print_table
from tdoanet.networks import SHIPPED, ChirpMLP, DelayNetwork, Network, load
from tdoanet.networks.contract import check_forward, check_saving
from tdoanet.networks.general_layers import HAS_BFLOAT16
from tdoanet.networks.posterior import MISS
from tdoanet.training.chirps import ChirpDataModule
from tdoanet.training.config import run_folder
from tdoanet.training.module import Diverged, OptimizerSettings, TrainingModule
from tdoanet.training.saving import BEST, LAST, AtomicCheckpoints, RunFolder
from tdoanet.training.stream import StreamDataModule
from tdoanet.training.sweep import SweepDataModule, SweepModule
from tdoanet.training.verdict import verdict

log = logging.getLogger(__name__)

SMALL_STEP = 10**7  # weights times pairs. Below it a second thread gains the MLP nothing, and a busy core stalls both


def train(parser: ArgumentParser, config: Namespace) -> None:
    """Train, print the results, and end with the best checkpoint's path."""
    torch.manual_seed(config.seed)
    built = parser.instantiate(config)
    network, resumed = built.network, run_folder(config.resume) if config.resume else None
    if config.weights and not resumed:
        _adopt(network, config.weights)
    start = _starting_network(network, config.weights, bool(resumed))
    _check_network(network)
    if isinstance(built.data, StreamDataModule):
        built.data.fit_to(network.valid_input())
    saved = parser.dump(config.clone().update(None, "resume"))
    run = RunFolder(config.name, saved, config.monitor, resumed, logs=built.trainer.logger)
    trainer = _trainer(built.trainer.as_dict(), run)
    if built.sweep is None:
        threads = torch.get_num_threads()
        work = sum(map(torch.numel, network.parameters())) * getattr(built.data, "batch_size", SMALL_STEP)
        torch.set_num_threads(1 if type(network) is ChirpMLP and work < SMALL_STEP else threads)
        try:
            _train_one(trainer, run, TrainingModule(network, built.optimizer, config.compile), built.data, start)
        finally:
            torch.set_num_threads(threads)
    else:
        _check_sweep(network, built.data, built.optimizer, trainer)
        data = SweepDataModule(built.data, built.sweep.datasets)
        _train_sweep(trainer, run, SweepModule(network, built.optimizer, built.sweep), data)
    if trainer.is_global_zero:
        print(run.folder / BEST)


def _train_one(
    trainer: Trainer, run: RunFolder, module: TrainingModule, data: LightningDataModule, start: Network | None
) -> None:
    _fit(trainer, run, module, data)
    with redirect_stdout(sys.stderr):
        trainer.test(module, datamodule=data, ckpt_path=run.folder / BEST, verbose=False)
    if trainer.is_global_zero and start is not None and (said := verdict(start, module.network, data)):
        print(said)
    if trainer.is_global_zero and module.unit == "m" and module.figures:
        missed = f"; over {MISS:g} m: {module.figures['miss']:.1%}" if "miss" in module.figures else ""
        print(f"Mean test error: {module.figures['error_mean']:.2f} m{missed}")
    elif trainer.is_global_zero and module.figures:
        ours, theirs = module.figures["error_mean"], module.figures["xcorr_error_mean"]
        print(f"Mean test error: {ours:.2f} samples; cross-correlation: {theirs:.2f} samples")


def _train_sweep(trainer: Trainer, run: RunFolder, module: SweepModule, data: SweepDataModule) -> None:
    _fit(trainer, run, module, data)
    if trainer.is_global_zero:
        rows = module.export(run.folder)
        diverged = sum(row["checkpoint"] is None for row in rows)
        picked = [row | {"learning_rate": str(row["learning_rate"])} for row in rows if row["picks"]]
        print_table(picked, f"Validation errors in samples. {diverged} of {len(rows)} nets diverged.")


def _fit(trainer: Trainer, run: RunFolder, module: LightningModule, data: LightningDataModule) -> None:
    try:
        with redirect_stdout(sys.stderr):  # Lightning draws its bar on standard output, which is for the results
            trainer.fit(module, datamodule=data, ckpt_path=run.resumed and run.resumed / LAST)
    except Diverged as error:
        last = run.folder / LAST
        kept = f"Its last good checkpoint is {last}, and its best is {BEST} beside it."
        raise Diverged(f"{error} {kept if last.exists() else 'It finished no epoch, so saved nothing.'}") from error
    except SystemExit as error:  # how Lightning answers Ctrl-C, and a scheduler's SIGTERM with status 0
        if trainer.is_global_zero and hasattr(run, "folder") and (run.folder / LAST).exists():
            log.info(f"Go on from the last whole epoch with --resume {run.folder}")
        raise KeyboardInterrupt from error


def _check_sweep(network: Network, data: object, optimizer: OptimizerSettings, trainer: Trainer) -> None:
    plain = (optimizer.method, optimizer.schedule, trainer.precision) == ("sgd", "constant", "32-true")
    validates = trainer.limit_val_batches and trainer.check_val_every_n_epoch == 1
    if not (type(network) is ChirpMLP and type(data) is ChirpDataModule and plain and validates):
        raise ValueError(
            "A sweep trains ChirpMLP on ChirpDataModule, by SGD at constant rates and in float32, and validates "
            "every epoch. Leave those settings as they are, or set sweep to null."
        )


def _check_network(network: Network) -> None:
    """Say how a network breaks its contract. One with its own loss and assessment can be trained all the same."""
    check_saving(network)
    if not any(weights.is_floating_point() for weights in network.parameters()):
        raise ValueError(f"{type(network).__name__} has no weights to train. Give it layers or an nn.Parameter.")
    try:
        check_forward(network)
    except ValueError as error:
        is_own = (
            type(network).loss_terms is not DelayNetwork.loss_terms and type(network).assess is not DelayNetwork.assess
        )
        if not (is_own and isinstance(network, DelayNetwork)):
            raise
        log.warning(f"{error} It will train, but estimate_delays will refuse it.")


def _adopt(network: Network, weights: str) -> None:
    trained = load(weights)
    given, own = trained.state_dict(), network.state_dict()
    if isinstance(trained, DelayNetwork) != isinstance(network, DelayNetwork):  # the two kinds can share a front end
        given = {name: values for name, values in given.items() if name in own} or given
    if any(name not in own or own[name].shape != values.shape for name, values in given.items()):
        raise ValueError(
            f"The weights {weights!r} belong to a {type(trained).__name__} with {trained.settings}, "
            "and do not fit the configured network. Leave network out of the config, or make it match."
        )
    if added := network.load_state_dict(given, strict=False).missing_keys:
        log.info(f"{weights} lacks these weights, which start afresh: {', '.join(added)}")


def _starting_network(network: Network, weights: str | None, resumed: bool) -> Network | None:
    """What a run that goes on from ``weights`` is compared with, unless those are gone."""
    if not weights or (resumed and weights not in SHIPPED and not Path(weights).is_file()):
        return None
    start = deepcopy(network)
    if resumed:
        _adopt(start, weights)
    return start


def _trainer(options: dict[str, Any], run: RunFolder) -> Trainer:
    given = options["callbacks"] or []
    callbacks: list[Callback] = [*(given if isinstance(given, list) else [given]), run]
    if bar := options["enable_progress_bar"] is not False and sys.stderr.isatty():
        callbacks.append(TQDMProgressBar(refresh_rate=20))  # drawing it costs as much as a step of the MLP
    options |= {"logger": False, "callbacks": callbacks, "enable_progress_bar": bar, "enable_checkpointing": False}
    if options["accelerator"] == "auto":  # Lightning would also take Apple's MPS, which has no float64
        options["accelerator"] = "cuda" if torch.cuda.is_available() else "cpu"
    if options["precision"] == "auto":  # emulated, bfloat16 is several times slower than float32
        on_gpu = options["accelerator"] != "cpu" and torch.cuda.is_available()
        is_native = torch.cuda.is_bf16_supported(including_emulation=False) if on_gpu else HAS_BFLOAT16
        options["precision"] = "bf16-mixed" if is_native else "32-true"
    if options["max_epochs"] == 0 or options["max_steps"] == 0 or options["log_every_n_steps"] < 1:
        raise ValueError("trainer.max_epochs, max_steps and log_every_n_steps must each be at least 1.")
    return Trainer(**options, plugins=[AtomicCheckpoints()])
