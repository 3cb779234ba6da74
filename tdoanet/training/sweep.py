"""The paper's study: a net for each learning rate on each set, of which validation data picks MLPA to MLPD."""

import itertools
import math
from dataclasses import dataclass
from operator import itemgetter
from pathlib import Path
from typing import Any

import torch
from torch import Tensor
from torch.utils.tensorboard import SummaryWriter

from tdoanet.evaluation.report import write_csv
from tdoanet.networks import Batch, ChirpMLP, checkpoint
from tdoanet.simulation.chirps import PAPER_SETS, chirp_pairs
from tdoanet.training.chirps import ChirpDataModule
from tdoanet.training.module import Diverged, MonitoredModule, OptimizerSettings, losses_by_name
from tdoanet.training.stack import MLPStack, StackedSGD

TABLE = "sweep.csv"
# Each name's validation figure, and whether it is the lowest or the highest.
PICKS = {"MLPA": ("mean", min), "MLPB": ("mean", max), "MLPC": ("std", min), "MLPD": ("std", max)}


@dataclass(frozen=True)
class SweepSettings:
    """The nets of a sweep: one for each set and learning rate.

    Args:
        datasets: The sets to train on.
        learning_rates: By default 19, spaced evenly in the logarithm from 0.001 to 0.5.
    """

    datasets: tuple[int, ...] = PAPER_SETS
    learning_rates: tuple[float, ...] = tuple(float(f"{0.001 * 500 ** (step / 18):.3g}") for step in range(19))

    def __post_init__(self) -> None:
        for name, values in vars(self).items():
            if not values or len(set(values)) < len(values):
                raise ValueError(f"sweep.{name} must be one or more different values, got {list(values)}.")
        for rate in self.learning_rates:
            OptimizerSettings(learning_rate=rate)  # refuses a rate that a single run would


class SweepDataModule(ChirpDataModule):
    """The batches that ``data`` would give for each of ``datasets``, side by side: ``(batch, sets, ...)``."""

    def __init__(self, data: ChirpDataModule, datasets: tuple[int, ...]) -> None:
        self.datasets = datasets
        train, validation, test = data.sizes.values()
        super().__init__(
            datasets[0], data.batch_size, train, validation, test, data.seed, data.num_workers, data.recipe
        )

    def generate(self, split: str, indices: Tensor) -> Batch:
        sets = [chirp_pairs(self.recipe, dataset, split, indices, self.seed) for dataset in self.datasets]
        return [torch.stack(parts).transpose(0, 1) for parts in zip(*sets, strict=True)]  # each set stays contiguous


class SweepModule(MonitoredModule):
    """Trains every net of a sweep from ``network``'s weights. Each is a run of its own in TensorBoard."""

    def __init__(self, network: ChirpMLP, optimizer: OptimizerSettings, sweep: SweepSettings) -> None:
        super().__init__()
        self.automatic_optimization = False
        self.settings, self.sweep = optimizer, sweep
        self.stack = MLPStack(network, len(sweep.datasets), len(sweep.learning_rates))
        self.names = {
            (row, column): f"set{dataset}-lr{rate}"
            for (row, dataset), (column, rate) in itertools.product(
                enumerate(sweep.datasets), enumerate(sweep.learning_rates)
            )
        }
        self._boards: dict[tuple[int, int], SummaryWriter] = {}

    def configure_optimizers(self) -> StackedSGD:
        return StackedSGD(self.stack, self.sweep.learning_rates, self.settings.momentum, self.settings.weight_decay)

    def on_train_start(self) -> None:
        if board := self.board:
            self._boards = {net: SummaryWriter(Path(board.log_dir) / name) for net, name in self.names.items()}

    def training_step(self, batch: Batch, batch_idx: int) -> None:
        if self.is_logging_step:
            self._log_losses(batch)
        self.optimizers().step(batch=batch)  # type: ignore[union-attr]

    def validation_step(self, batch: Batch, batch_idx: int) -> None:
        signals, delays = batch
        self.tally.add((self.stack(signals) - delays.T[:, None]).abs(), {})

    def on_validation_epoch_end(self) -> None:
        self.close_tally()
        finite = self.stack.finite()
        self.figures = {name: values.where(finite, math.nan).cpu() for name, values in self.figures.items()}
        for net, board in self._boards.items():
            for name, values in self.figures.items():
                board.add_scalar(f"validation/{name}", values[net], self.global_step)
        best = self.figures["error_mean"][self.best_net()].to(self.device)  # NCCL reduces no tensor on the CPU
        self.log("validation/error_mean", best, logger=False, sync_dist=True)

    def on_save_checkpoint(self, contents: dict[str, Any]) -> None:
        contents["tdoanet"] = checkpoint.describe(self.stack.member(*self.best_net()))
        contents["figures"] = self.figures

    def on_load_checkpoint(self, contents: dict[str, Any]) -> None:
        self.figures = contents["figures"]

    def teardown(self, stage: str) -> None:
        for board in self._boards.values():
            board.close()

    def best_net(self) -> tuple[int, int]:
        """The indices of MLPA on the last set: the net that the sweep's own checkpoints open as."""
        errors = self.figures["error_mean"][-1]
        if errors.isnan().all():
            raise Diverged(
                f"Every net on set {self.sweep.datasets[-1]} diverged by step {self.global_step}. "
                "Give lower sweep.learning_rates."
            )
        return len(self.sweep.datasets) - 1, int(errors.nan_to_num(math.inf).argmin())

    def export(self, folder: Path) -> list[dict[str, Any]]:
        """Save each net that has not diverged as an ordinary checkpoint, and write and return a row for every net."""
        rows = []
        for net, name in self.names.items():
            mean, std = (self.figures[figure][net].item() for figure in ("error_mean", "error_std"))
            row: dict[str, Any] = {
                "dataset": self.sweep.datasets[net[0]],
                "learning_rate": self.sweep.learning_rates[net[1]],
            }
            row |= {"epochs": self.trainer.current_epoch, "mean": None, "std": None, "picks": None, "checkpoint": None}
            if not math.isnan(mean):
                checkpoint.save(self.stack.member(*net), folder / "nets" / f"{name}.ckpt")
                row |= {"mean": mean, "std": std, "checkpoint": f"nets/{name}.ckpt"}
            rows.append(row)
        for dataset, (pick, (figure, extreme)) in itertools.product(self.sweep.datasets, PICKS.items()):
            if alive := [row for row in rows if row["dataset"] == dataset and row["checkpoint"]]:
                chosen = extreme(alive, key=itemgetter(figure))
                chosen["picks"] = f"{chosen['picks'] or ''} {pick}".strip()
        write_csv(rows, folder / TABLE)
        return rows

    @torch.no_grad()
    def _log_losses(self, batch: Batch) -> None:
        for net, board in self._boards.items():
            terms = self.stack.member(*net).loss_terms([part[:, net[0]] for part in batch])
            for name, value in losses_by_name(terms).items():
                board.add_scalar(name, value, self.global_step)
