"""One training run, from its settings to its closing figures."""

from typing import Any

import torch
from jsonargparse import ArgumentParser, Namespace
from lightning import Callback, Trainer

from tdoanet.networks import ChirpNetwork, DelayNetwork, load
from tdoanet.training.chirps import ChirpDataModule
from tdoanet.training.config import run_folder
from tdoanet.training.module import Diverged, TrainingModule
from tdoanet.training.progress import Progress
from tdoanet.training.saving import LAST, AtomicCheckpoints, RunFolder


def train(parser: ArgumentParser, config: Namespace) -> None:
    """Train, test the best epoch, and print its error beside cross-correlation's, then its path."""
    torch.manual_seed(config.seed)
    built = parser.instantiate(config)
    network = _network(parser, config, built.network)
    _check_fit(network, built.data)
    module = TrainingModule(network, built.optimizer, config.compile)
    trainer, run = _trainer(parser, config, built.trainer.as_dict())
    try:
        trainer.fit(module, datamodule=built.data, ckpt_path=run.resumed and run.resumed / LAST)
    except Diverged as error:
        kept = f"Its last good checkpoint is {run.folder / LAST}." if (run.folder / LAST).exists() else ""
        raise Diverged(f"{error} {kept or 'No epoch was finished, so there is no checkpoint.'}") from error
    trainer.test(module, datamodule=built.data, ckpt_path=run.best_path, verbose=False)
    if trainer.is_global_zero:
        figures = module.figures
        print(
            f"Mean test error: {figures['error_mean']:.2f} samples; cross-correlation: {figures['xcorr_error_mean']:.2f}"
        )
        print(run.best_path)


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
