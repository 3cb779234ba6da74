"""A run's folders and checkpoints."""

import logging
import math
from contextlib import suppress
from pathlib import Path
from typing import Any

from lightning import Callback, LightningModule, Trainer
from lightning.pytorch.loggers import TensorBoardLogger
from lightning.pytorch.plugins.io import CheckpointIO

from tdoanet.networks import checkpoint

CONFIG, LAST, BEST = "config.yaml", "last.ckpt", "best.ckpt"

log = logging.getLogger(__name__)


class AtomicCheckpoints(CheckpointIO):
    """Has Lightning save in one step and load with ``weights_only=True``."""

    def save_checkpoint(self, contents: dict[str, Any], path: Any, storage_options: Any = None) -> None:
        checkpoint.write(contents, Path(path))

    def load_checkpoint(self, path: Any, map_location: Any = None, weights_only: bool | None = None) -> dict[str, Any]:
        return checkpoint.read(Path(path))

    def remove_checkpoint(self, path: Any) -> None:
        Path(path).unlink()


class RunFolder(Callback):
    """Claims ``checkpoints/NAME-N`` and ``runs/NAME-N``, or goes on in ``resumed``, and saves after every epoch.

    Saving only between epochs is what lets a resumed run repeat an unbroken one exactly.
    """

    folder: Path

    def __init__(self, name: str, config: str, monitor: str | None, resumed: Path | None, logs: bool) -> None:
        self.name, self.config, self.monitor, self.resumed, self.logs = name, config, monitor, resumed, logs
        self.best = math.inf

    def setup(self, trainer: Trainer, module: LightningModule, stage: str) -> None:
        if stage != "fit":
            return
        root = Path(trainer.default_root_dir)
        # Only now can the processes of a distributed run agree on a folder.
        claimed = self.resumed or (self._claim(root) if trainer.is_global_zero else None)
        self.folder = trainer.strategy.broadcast(claimed)  # type: ignore[assignment]
        if self.logs:
            trainer.logger = TensorBoardLogger(root / "runs", "", self.folder.name, default_hp_metric=False)

    def on_train_start(self, trainer: Trainer, module: LightningModule) -> None:
        if trainer.is_global_zero:
            log.info(f"Training on {trainer.strategy.root_device}, saving to {self.folder}")
            with checkpoint.replacing(self.folder / CONFIG) as file:
                file.write(self.config.encode())

    def on_train_epoch_end(self, trainer: Trainer, module: LightningModule) -> None:
        score = self._score(trainer)
        if score is not None and score < self.best:
            self.best = score
            trainer.save_checkpoint(self.folder / BEST, weights_only=False)
        trainer.save_checkpoint(self.folder / LAST, weights_only=False)

    def state_dict(self) -> dict[str, Any]:
        return {"best": self.best}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self.best = state["best"]

    @property
    def best_path(self) -> Path:
        """The epoch that validation chose or, with no validation, the last."""
        return self.folder / (BEST if self.best < math.inf else LAST)

    def what_is_kept(self) -> str:
        """A sentence for a run that has stopped early."""
        last = self.folder / LAST
        return f"Its last good checkpoint is {last}." if last.exists() else "It finished no epoch, so saved nothing."

    def _score(self, trainer: Trainer) -> float | None:
        figures = {
            name.removeprefix("validation/"): float(value)
            for name, value in trainer.callback_metrics.items()
            if name.startswith("validation/")
        }
        if self.monitor is None or not figures:
            return None
        if self.monitor not in figures:
            raise ValueError(f"Unknown monitor {self.monitor!r}. Choose one of: {', '.join(figures)}.")
        return figures[self.monitor]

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
