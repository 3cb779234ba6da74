"""What a network must offer to be trained, monitored and saved."""

from abc import ABC, abstractmethod
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any

from torch import Tensor, nn

RATE = 16_000  # Hz, of the simulated sounds that networks learn from

# Signals (batch, 2, samples), true delays (batch,) in samples, then whatever else the network and its data agree on.
Batch = Sequence[Tensor]


@dataclass(frozen=True)
class Assessment:
    """A network's answers to one labelled batch. Lags and errors are in samples."""

    lags: Tensor  # (lags,), ascending
    response: Tensor  # (batch, lags)
    target: Tensor  # (batch, lags)
    errors: Tensor  # (batch,), absolute
    limits: Tensor | None = None  # (batch,), the largest |lag| searched, if that is less than all of ``lags``
    activity: Tensor | None = None  # hidden units' outputs, of any shape
    metrics: dict[str, Tensor] = field(default_factory=dict)  # further (batch,) values, whose means are logged


class DelayNetwork(nn.Module, ABC):
    """A delay estimator that ``train.py`` can train and ``tdoanet.load`` can rebuild.

    A subclass passes all its constructor's arguments on as ``settings``. They must be plain values: numbers,
    strings, ``None``, and lists or tuples of those.
    """

    def __init__(self, **settings: Any) -> None:
        super().__init__()
        self.settings = settings

    @abstractmethod
    def valid_input(self) -> dict[str, Any]:
        """The input that this network is valid for, in plain values. Its checkpoints state it."""

    @abstractmethod
    def loss_terms(self, batch: Batch) -> dict[str, Tensor]:
        """Named scalars, already weighted. Training minimises their sum and logs each."""

    @abstractmethod
    def assess(self, batch: Batch) -> Assessment:
        """Answer a validation or test batch."""
