"""A run's folders and checkpoints."""

import logging
import math
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path
from typing import Any

import yaml
from lightning import Callback, LightningModule, Trainer
from lightning.pytorch.loggers import Logger, TensorBoardLogger
from lightning.pytorch.plugins.io import TorchCheckpointIO
from torch.utils.tensorboard.summary import hparams

from tdoanet.atomic import replacing
from tdoanet.inputs import choose
from tdoanet.networks import checkpoint

CONFIG, LAST, BEST = "config.yaml", "last.ckpt", "best.ckpt"

log = logging.getLogger(__name__)


class AtomicCheckpoints(TorchCheckpointIO):
    """Saves in one step, and checks what it loads. Lightning's own save is a plain copy if /tmp is another disk."""

    def save_checkpoint(self, contents: dict[str, Any], path: Any, storage_options: Any = None) -> None:
        checkpoint.write(contents, Path(path))

    def load_checkpoint(self, path: Any, map_location: Any = None, weights_only: bool | None = None) -> dict[str, Any]:
        return checkpoint.read(Path(path))


class RunFolder(Callback):
    """Claims ``checkpoints/NAME-N`` and ``runs/NAME-N``, or goes on in ``resumed``, and saves after every epoch.

    ``last.ckpt`` only ever holds a whole epoch, which is what lets a resumed run repeat an unbroken one exactly.
    ``best.ckpt`` holds the lowest ``monitor`` or, with no validation, the latest weights.
    """

    folder: Path

    def __init__(
        self, name: str, config: str, monitor: str, resumed: Path | None, logs: bool | Logger | list[Logger]
    ) -> None:
        self.name, self.config, self.monitor, self.resumed, self.logs = name, config, monitor, resumed, logs
        self.best = math.inf
        self._batches_done = 0

    def setup(self, trainer: Trainer, module: LightningModule, stage: str) -> None:
        if stage != "fit":
            return
        root = Path(trainer.default_root_dir)
        # Only now can the processes of a distributed run agree on a folder.
        claimed = self.resumed or (self._claim(root) if trainer.is_global_zero else Path())
        self.folder = trainer.strategy.broadcast(claimed)
        if self.logs:
            others = self.logs if isinstance(self.logs, list) else [self.logs] if isinstance(self.logs, Logger) else []
            trainer.loggers = [TensorBoardLogger(root / "runs", "", self.folder.name, default_hp_metric=False), *others]

    def on_train_start(self, trainer: Trainer, module: LightningModule) -> None:
        if not trainer.is_global_zero:
            return
        log.info(f"Training on {trainer.strategy.root_device}, saving to {self.folder}")
        with replacing(self.folder / CONFIG) as partial:
            partial.write_text(self.config, encoding="utf-8")
        settings = dict(_flatten(yaml.safe_load(self.config)))
        if isinstance(trainer.logger, TensorBoardLogger):
            # With a run's start alone, TensorBoard takes its columns from all the runs, not just from the first.
            trainer.logger.experiment.file_writer.add_summary(hparams(settings, {})[1])
        for logger in trainer.loggers[1:]:
            logger.log_hyperparams(settings)

    def on_train_batch_end(
        self, trainer: Trainer, module: LightningModule, outputs: Any, batch: Any, batch_idx: int
    ) -> None:
        self._batches_done = batch_idx + 1
        if trainer.global_step == trainer.max_steps:
            trainer.should_stop = True  # Lightning then validates the final weights, even in the middle of an epoch

    def on_train_epoch_end(self, trainer: Trainer, module: LightningModule) -> None:
        if trainer.is_global_zero:
            error = trainer.callback_metrics.get("validation/error_mean")
            validation = (
                "" if error is None else f": mean validation error {error:.2f} {getattr(module, 'unit', 'samples')}"
            )
            log.info(f"Epoch {trainer.current_epoch + 1}, step {trainer.global_step}{validation}")
        score = self._score(trainer)
        if score < self.best or self.best == math.inf:
            self.best = min(self.best, score)
            trainer.save_checkpoint(self.folder / BEST, weights_only=False)
        if not self._batches_done < trainer.num_training_batches < math.inf:
            trainer.save_checkpoint(self.folder / LAST, weights_only=False)

    def state_dict(self) -> dict[str, Any]:
        return {"best": self.best}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self.best = state["best"]

    def _score(self, trainer: Trainer) -> float:
        figures = {
            name.removeprefix("validation/"): float(value)
            for name, value in trainer.callback_metrics.items()
            if name.startswith("validation/")
        }
        return choose(figures, self.monitor, "monitor") if figures else math.inf

    def _claim(self, root: Path) -> Path:
        (root / "checkpoints").mkdir(parents=True, exist_ok=True)
        number = 0
        while True:
            number += 1
            folder = root / "checkpoints" / f"{self.name}-{number}"
            if not (root / "runs" / folder.name).exists():
                with suppress(FileExistsError):
                    folder.mkdir()  # of two runs that start together, this succeeds for one
                    return folder


def _flatten(settings: dict[str, Any], prefix: str = "") -> Iterator[tuple[str, Any]]:
    """Nested settings under the names of their flags."""
    for name, value in settings.items():
        if isinstance(value, dict):
            yield from _flatten(value, prefix if name == "init_args" else f"{prefix}{name}.")
        else:
            yield prefix + name, value if type(value) in (int, float) else str(value)
