"""The Lightning module that trains every network."""

import math
from dataclasses import dataclass
from typing import Any, Literal

import numpy as np
import torch
from lightning import LightningModule
from lightning.pytorch.loggers import Logger, TensorBoardLogger
from lightning.pytorch.utilities.types import OptimizerLRScheduler
from matplotlib.backends.backend_agg import FigureCanvasAgg
from matplotlib.figure import Figure
from torch import Tensor
from torch.optim.lr_scheduler import OneCycleLR
from torch.utils.tensorboard import SummaryWriter

from tdoanet.dsp import cross_correlate
from tdoanet.evaluation.report import Tally, q_kl
from tdoanet.networks import Assessment, Batch, Network, PositionNetwork, checkpoint
from tdoanet.networks.base import Errors
from tdoanet.networks.contract import is_plain
from tdoanet.networks.positions import scorer, whole_arrays
from tdoanet.networks.posterior import surroundings
from tdoanet.plots.studies import plot_position_maps, plot_responses
from tdoanet.training.muon import MuonAdamW

PICTURED_EXAMPLES = 3
MAP_SIDE = 64  # points


@dataclass(frozen=True)
class OptimizerSettings:
    """How the weights are updated. The defaults are the paper's.

    Args:
        method: SGD with momentum, AdamW, or Muon for matrices with AdamW for the rest.
        learning_rate: The constant rate, or the cycle's peak.
        momentum: SGD's momentum, or AdamW's first beta.
        weight_decay: The optimizer's own decay, on every parameter.
        schedule: A constant rate, or one cycle over the whole run: up, then down to nearly zero along a cosine.
        warmup: The share of the cycle in which the rate rises.
    """

    method: Literal["sgd", "adamw", "muon"] = "sgd"
    learning_rate: float = 0.02
    momentum: float = 0.9
    weight_decay: float = 1e-7
    schedule: Literal["constant", "one_cycle"] = "constant"
    warmup: float = 0.1

    def __post_init__(self) -> None:
        if not 0 < self.learning_rate < math.inf:
            raise ValueError(f"learning_rate must be a positive number, got {self.learning_rate}.")
        for name in ("momentum", "weight_decay", "warmup"):
            if not 0 <= getattr(self, name) < 1:
                raise ValueError(f"{name} must be at least 0 and below 1, got {getattr(self, name)}.")


class MonitoredModule(LightningModule):
    """Sums validation and test figures over batches and processes, and writes them to every logger."""

    def __init__(self) -> None:
        super().__init__()
        self.tally = Tally()
        self.figures: dict[str, Tensor] = {}  # of the latest validation or test

    @property
    def board(self) -> SummaryWriter | None:
        """TensorBoard's writer, in the one process that has it."""
        boards = (logger.experiment for logger in self._writers if isinstance(logger, TensorBoardLogger))
        return next(boards, None)

    @property
    def _writers(self) -> list[Logger]:
        return self.loggers if self.trainer.is_global_zero and not self.trainer.sanity_checking else []  # type: ignore[return-value]

    @property
    def is_logging_step(self) -> bool:
        return self.global_step % self.trainer.log_every_n_steps == 0  # type: ignore[attr-defined]

    def log_scalars(self, values: dict[str, float]) -> None:
        for logger in self._writers:
            logger.log_metrics(values, self.global_step)

    def close_tally(self) -> None:
        tally, self.tally = self.tally, Tally()
        tally.sums = {name: self.trainer.strategy.reduce(total, reduce_op="sum") for name, total in tally.sums.items()}
        self.figures = tally.means()


class TrainingModule(MonitoredModule):
    """Minimises the sum of a network's loss terms, and logs what the network says of validation batches.

    Args:
        network: Any delay or position network.
        optimizer: The optimizer and its schedule.
        compile: Run the loss through ``torch.compile``, which on CUDA replays it as a graph.
    """

    def __init__(self, network: Network, optimizer: OptimizerSettings | None = None, compile: bool = False) -> None:
        super().__init__()
        self.network, self.settings = network.train().requires_grad_(), optimizer or OptimizerSettings()
        self.loss_terms = torch.compile(network.loss_terms, mode="reduce-overhead") if compile else network.loss_terms
        self.unit = "m" if isinstance(network, PositionNetwork) else "samples"
        self._random_state: Tensor | None = None

    def configure_optimizers(self) -> OptimizerLRScheduler:
        settings = self.settings
        shared: dict[str, Any] = {"lr": settings.learning_rate, "weight_decay": settings.weight_decay}
        # Under mixed precision, Lightning refuses to clip the gradients of a fused optimizer.
        shared["fused"] = not self.trainer.gradient_clip_val
        optimizer: torch.optim.Optimizer
        if settings.method == "sgd":
            optimizer = torch.optim.SGD(self.parameters(), momentum=settings.momentum, **shared)
        else:
            adaptive = torch.optim.AdamW if settings.method == "adamw" else MuonAdamW
            optimizer = adaptive(self.parameters(), betas=(settings.momentum, 0.999), **shared)
        if settings.schedule == "constant":
            return optimizer
        steps = self.trainer.estimated_stepping_batches
        if not 0 < steps < math.inf:
            raise ValueError("A one_cycle schedule needs the run's length. Set trainer.max_epochs or max_steps.")
        steps = int(steps) + 3  # OneCycleLR divides by zero unless it rises and falls for over a step each
        rise = min(max(settings.warmup, 1.5 / steps), 1 - 1 / steps)
        schedule = OneCycleLR(optimizer, settings.learning_rate, steps, pct_start=rise, cycle_momentum=False)
        rates = {name: optimizer.param_groups[0][name] for name in ("initial_lr", "max_lr", "min_lr")}
        optimizer.register_load_state_dict_pre_hook(lambda _, saved: saved["param_groups"][0].update(rates))
        return {"optimizer": optimizer, "lr_scheduler": {"scheduler": schedule, "interval": "step"}}

    def training_step(self, batch: Batch, batch_idx: int) -> Tensor:
        terms = self.loss_terms(at_level(self.network, batch))
        first, *others = terms.values()
        loss = sum(others, first)
        if self.is_logging_step:
            self._stop_if_diverged()
            rate = self.trainer.optimizers[0].param_groups[0]["lr"]
            self.log_scalars(losses_by_name(terms) | {"optimizer/learning_rate": rate})
        return loss

    def validation_step(self, batch: Batch, batch_idx: int) -> None:
        assessment = self.network.assess(at_level(self.network, batch))
        self._count(assessment)
        if batch_idx or not (board := self.board):
            return
        if not isinstance(assessment, Assessment):
            board.add_image("validation/maps", _pixels(_maps(self.network, batch)), self.global_step, dataformats="HWC")
            return
        board.add_image("validation/response", _pixels(_responses(assessment)), self.global_step, dataformats="HWC")
        if assessment.activity is not None and assessment.activity.isfinite().all():
            board.add_histogram("validation/hidden_activities", assessment.activity.float(), self.global_step)

    def test_step(self, batch: Batch, batch_idx: int) -> None:
        assessment = self.network.assess(at_level(self.network, batch))
        if isinstance(assessment, Assessment):
            self._count(assessment, xcorr_error_mean=_correlation_errors(batch, assessment))
        else:
            self._count(assessment)

    def on_validation_epoch_end(self) -> None:
        self._log_figures("validation")

    def on_test_epoch_end(self) -> None:
        self._log_figures("test")

    def on_save_checkpoint(self, contents: dict[str, Any]) -> None:
        self._stop_if_diverged()
        contents["tdoanet"] = checkpoint.describe(self.network)
        contents["random_state"] = torch.get_rng_state()

    def on_load_checkpoint(self, contents: dict[str, Any]) -> None:
        self._random_state = contents["random_state"]
        # Only the place in the cycle is restored. Its length and rates follow the settings, which a resume may change.
        contents["lr_schedulers"] = [{"last_epoch": state["last_epoch"]} for state in contents["lr_schedulers"]]

    def on_train_start(self) -> None:
        if self._random_state is not None:
            torch.set_rng_state(self._random_state)

    def _count(self, assessment: Errors, **others: Tensor) -> None:
        if isinstance(assessment, Assessment):
            others["q_kl"] = q_kl(assessment.response, assessment.target)
            if assessment.activity is not None:
                others["hidden_activity"] = assessment.activity.float().mean().expand(len(assessment.errors))
        self.tally.add(assessment.errors, others | assessment.metrics)

    def _log_figures(self, split: str) -> None:
        self.close_tally()
        for name, value in self.figures.items():
            # For callbacks and the progress bar. The figures already cover every process.
            self.log(f"{split}/{name}", value, logger=False, prog_bar=name == "error_mean", sync_dist=True)
        self.log_scalars({f"{split}/{name}": value.item() for name, value in self.figures.items()})

    def _stop_if_diverged(self) -> None:
        # The weights, unlike the loss, are the same in every process, so all of them stop together.
        if not checkpoint.is_finite(self.network):
            raise Diverged(
                f"Training diverged by step {self.global_step}: the weights are no longer finite. "
                f"Lower optimizer.learning_rate from {self.settings.learning_rate:g}."
            )


class Diverged(ValueError):
    """The weights have become NaN or infinite."""


def _correlation_errors(batch: Batch, assessment: Assessment) -> Tensor:
    """The errors of plain cross-correlation's highest peak, among the lags that the network searched."""
    signals, delays = batch[:2]
    lags = assessment.lags.round().long()
    reach = int(lags.abs().max())
    correlation = cross_correlate(signals.float(), lags.new_tensor([[0, 1]]), reach)[:, 0, lags + reach]
    if assessment.limits is not None:
        correlation = correlation.masked_fill(lags.abs() > assessment.limits[:, None], -math.inf)
    return (lags[correlation.argmax(-1)] - delays).abs()


def at_level(network: Network, batch: Batch) -> Batch:
    """A delay network with a loss of its own must also learn on the level that ``estimate_delays`` will give it."""
    sets_level = is_plain(network) and {"sample_rate", "max_lag"} <= network.valid_input().keys()
    return (network.at_level(batch[0]), *batch[1:]) if sets_level else batch


def losses_by_name(terms: dict[str, Tensor]) -> dict[str, float]:
    values = {f"loss/{name}": value.item() for name, value in terms.items()}
    return values | {"loss/total": sum(values.values())}


def _responses(assessment: Assessment) -> Figure:
    response, target = (part[:PICTURED_EXAMPLES].float().cpu() for part in (assessment.response, assessment.target))
    return plot_responses(assessment.lags.cpu(), {"response": response}, target)


def _maps(network: Network, batch: Batch) -> Figure:
    """The logits on the level plane through each of some scenes' first source."""
    signals, sensors, sources, room = (part[:PICTURED_EXAMPLES] for part in whole_arrays(batch))
    box, side = surroundings(sensors, room).clone(), torch.linspace(0, 1, MAP_SIDE).to(sensors)
    box[..., 2] = sources[:, :1, 2]
    grid = box[:, :1] + (box[:, 1:] - box[:, :1]) * torch.cartesian_prod(side, side, side[:1])
    logits = scorer(network, signals, sensors, room)(grid).unflatten(1, (MAP_SIDE, MAP_SIDE))
    return plot_position_maps(*(part.float().cpu() for part in (logits, box, sensors, sources)))


def _pixels(figure: Figure) -> np.ndarray:
    canvas = FigureCanvasAgg(figure)
    canvas.draw()
    return np.asarray(canvas.buffer_rgba())[..., :3]
