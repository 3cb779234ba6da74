"""The paper's chirp sets as a Lightning data module."""

import logging
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor

from tdoanet.networks import Batch
from tdoanet.simulation.chirps import ChirpRecipe, chirp_pairs
from tdoanet.training.stream import StreamDataModule

log = logging.getLogger(__name__)

# Pairs generated in one call: what stays in a CPU's cache, and what hides a GPU's launches.
CPU_BLOCK, GPU_BLOCK = 200, 10_000


class ChirpDataModule(StreamDataModule):
    """Batches of ``(signals, delays)``: ``(batch, 2, frame)``, and ``(batch,)`` in samples. Nothing is on disk.

    >>> signals, delays = next(iter(ChirpDataModule(dataset=8, batch_size=100).train_dataloader()))
    >>> signals.shape, delays.shape
    (torch.Size([100, 2, 704]), torch.Size([100]))

    Args:
        dataset: The paper's set, 1 to 8.
        batch_size: Pairs a step, in each process.
        samples: Training pairs an epoch.
        validation_samples: Pairs that judge each epoch.
        test_samples: Pairs that judge the best epoch at the end.
        seed: Chooses the pairs and their order.
        num_workers: Processes that generate batches on the CPU. With 0 the training process does, on its device.
        recipe: The chirps and their channels.
    """

    def __init__(
        self,
        dataset: int = 8,
        batch_size: int = 100,
        samples: int = 400_000,
        validation_samples: int = 10_000,
        test_samples: int = 10_000,
        seed: int = 0,
        num_workers: int = 0,
        recipe: ChirpRecipe = ChirpRecipe(),  # noqa: B008 (it is frozen)
    ) -> None:
        super().__init__(batch_size, samples, validation_samples, test_samples, seed, num_workers)
        self.dataset, self.recipe = dataset, recipe
        self.generate("train", torch.arange(1))  # refuses an unknown set before training starts

    def fit_to(self, valid_input: dict[str, Any]) -> None:
        """The paper's recipe gives way to a network's frame, rate and lags. Any other recipe must suit them."""
        recipe = self.recipe
        if not isinstance(valid_input.get("max_lag"), int):
            return
        frame, rate = valid_input.get("samples", recipe.frame), valid_input.get("sample_rate", recipe.sample_rate)
        needed = {"frame": frame, "sample_rate": rate, "max_lag": min(recipe.max_lag, valid_input["max_lag"])}
        changes = {name: value for name, value in needed.items() if value != getattr(recipe, name)}
        for name, value in changes.items():
            if recipe != ChirpRecipe():
                raise ValueError(
                    f"network.{name} is {value} but data.recipe.{name} is {getattr(recipe, name)}. Make them the same."
                )
            log.info(f"data.recipe.{name} is set to the network's, {value}")
        if changes:
            longest = min(recipe.max_duration, max(recipe.min_duration, frame - needed["max_lag"]))
            self.recipe = replace(recipe, **changes, max_duration=longest)

    def generate(self, split: str, indices: Tensor) -> Batch:
        return chirp_pairs(self.recipe, self.dataset, split, indices, self.seed)

    def batches_at_once(self, device: torch.device) -> int:
        return max(1, (CPU_BLOCK if device.type == "cpu" else GPU_BLOCK) // self.batch_size)
