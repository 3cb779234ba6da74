"""Progress on standard error, which leaves standard output to the results."""

import logging
from typing import Any

from lightning import Callback, LightningModule, Trainer
from tqdm import tqdm

log = logging.getLogger(__name__)


class Progress(Callback):
    """One bar over the whole run on a terminal, and a line an epoch everywhere."""

    bar: tqdm

    def on_train_start(self, trainer: Trainer, module: LightningModule) -> None:
        steps = trainer.estimated_stepping_batches
        hidden = None if trainer.is_global_zero else True  # tqdm takes None for "unless it is a terminal"
        self.bar = tqdm(total=max(steps, 0), initial=trainer.global_step, unit=" steps", leave=False, disable=hidden)

    def on_train_batch_end(self, trainer: Trainer, *_: Any) -> None:
        self.bar.update(trainer.global_step - self.bar.n)

    def on_train_epoch_end(self, trainer: Trainer, module: LightningModule) -> None:
        if trainer.is_global_zero:
            error = trainer.callback_metrics.get("validation/error_mean")
            validation = "" if error is None else f": mean validation error {error:.2f} samples"
            log.info(f"Epoch {trainer.current_epoch + 1}, step {trainer.global_step}{validation}")

    def on_train_end(self, trainer: Trainer, module: LightningModule) -> None:
        self.bar.close()

    def on_exception(self, trainer: Trainer, module: LightningModule, exception: BaseException) -> None:
        if hasattr(self, "bar"):
            self.bar.close()
