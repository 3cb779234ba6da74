"""One training run, from its settings to its closing figures."""

from typing import Any

import torch
from jsonargparse import ArgumentParser, Namespace
from lightning import Callback, LightningDataModule, LightningModule, Trainer

from tdoanet.evaluation.report import print_table
from tdoanet.networks import ChirpMLP, ChirpNetwork, DelayNetwork, load
from tdoanet.training.chirps import ChirpDataModule
from tdoanet.training.config import run_folder
from tdoanet.training.module import Diverged, OptimizerSettings, TrainingModule
from tdoanet.training.progress import Progress
from tdoanet.training.saving import LAST, AtomicCheckpoints, RunFolder
from tdoanet.training.sweep import SweepDataModule, SweepModule


def train(parser: ArgumentParser, config: Namespace) -> None:
    """Train, print the results, and end with the best checkpoint's path."""
    torch.manual_seed(config.seed)
    built = parser.instantiate(config)
    network = _network(parser, config, built.network)
    _check_fit(network, built.data)
    trainer, run = _trainer(parser, config, built.trainer.as_dict())
    if built.sweep is None:
        _train_one(trainer, run, TrainingModule(network, built.optimizer, config.compile), built.data)
    else:
        _check_sweep(network, built.data, built.optimizer, trainer)
        data = SweepDataModule(built.data, built.sweep.datasets)
        _train_sweep(trainer, run, SweepModule(network, built.optimizer, built.sweep), data)
    if trainer.is_global_zero:
        print(run.best_path)


def _train_one(trainer: Trainer, run: RunFolder, module: TrainingModule, data: LightningDataModule) -> None:
    _fit(trainer, run, module, data)
    trainer.test(module, datamodule=data, ckpt_path=run.best_path, verbose=False)
    if trainer.is_global_zero and module.figures:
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
        trainer.fit(module, datamodule=data, ckpt_path=run.resumed and run.resumed / LAST)
    except Diverged as error:
        raise Diverged(f"{error} {run.what_is_kept()}") from error


def _check_sweep(network: DelayNetwork, data: object, optimizer: OptimizerSettings, trainer: Trainer) -> None:
    plain = (optimizer.method, optimizer.schedule, trainer.precision) == ("sgd", "constant", "32-true")
    if not (type(network) is ChirpMLP and type(data) is ChirpDataModule and plain):
        raise ValueError(
            "A sweep trains ChirpMLP on ChirpDataModule, by SGD at constant rates and in float32. "
            "Leave those settings as they are, or set sweep to null."
        )


def _network(parser: ArgumentParser, config: Namespace, network: DelayNetwork) -> DelayNetwork:
    """The configured network with the given weights or, where only weights are given, the network that they hold."""
    if config.weights is None:
        return network
    trained = load(config.weights)
    if config.network == parser.parse_args([]).network:
        return trained
    try:
        network.load_state_dict(trained.state_dict())
    except RuntimeError as error:
        raise ValueError(
            f"The weights {config.weights!r} belong to a {type(trained).__name__} with {trained.settings}, "
            "and do not fit the configured network. Leave network out of the config, or make it match."
        ) from error
    return network


def _check_fit(network: DelayNetwork, data: object) -> None:
    if isinstance(network, ChirpNetwork) and isinstance(data, ChirpDataModule):
        for name in ("frame", "sample_rate", "max_lag"):
            if (ours := getattr(network, name)) != (theirs := getattr(data.recipe, name)):
                raise ValueError(f"network.{name} is {ours} but data.recipe.{name} is {theirs}. Make them the same.")


def _trainer(parser: ArgumentParser, config: Namespace, options: dict[str, Any]) -> tuple[Trainer, RunFolder]:
    resumed = run_folder(config.resume) if config.resume else None
    saved = config.clone()
    saved.resume = None
    run = RunFolder(config.name, parser.dump(saved), config.monitor, resumed, logs=options["logger"] is not False)
    given = options["callbacks"] or []
    callbacks: list[Callback] = [*(given if isinstance(given, list) else [given]), run]
    if options["enable_progress_bar"] is not False:
        callbacks.append(Progress())
    fixed = {"logger": False, "callbacks": callbacks, "enable_progress_bar": False, "enable_checkpointing": False}
    return Trainer(**options | fixed, plugins=[AtomicCheckpoints()]), run
