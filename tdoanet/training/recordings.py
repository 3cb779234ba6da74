"""Training data from a user's multichannel recordings with known delays."""

from collections.abc import Sequence
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from tdoanet.inputs import positive
from tdoanet.networks import Batch
from tdoanet.networks.base import LONGEST, RATE
from tdoanet.simulation.draws import Draws, stream_key
from tdoanet.simulation.sources import unit_power
from tdoanet.training.labels import LabelledPair, read_labels
from tdoanet.training.stream import StreamDataModule

SPLITS = ("validation", "test", *["train"] * 6)  # recordings are dealt out in this order, round and round
MOVED = 0.8  # the share of training windows whose delay is changed


def dealt(keys: Sequence[object], origin: object) -> list[str]:
    """The split of each stretch of recording. Those with the same key stay together."""
    splits = {key: SPLITS[index % len(SPLITS)] for index, key in enumerate(dict.fromkeys(keys))}
    if len(splits) < 3:
        raise ValueError(
            f"{origin} labels only {len(splits)} stretches of recording. "
            "Give at least 3, with start and end if need be: two are kept for validation and the test."
        )
    return [splits[key] for key in keys]


class RecordingDataModule(StreamDataModule):
    """Streams random windows of labelled recordings, at the network's rate or else 16 kHz.

    Few recordings have few different delays, which a network would learn by heart. So in training one channel is
    mostly read from a little earlier or later, and the label moves with it.

    Args:
        labels: A table with the columns ``file`` (relative to the table) and ``delay`` (seconds), and optionally the
            channels ``first`` and ``second`` (from 1), and ``start`` and ``end`` (seconds).
        window: Samples a window, unless the network fixes them.
        max_delay: The lag limit in seconds; by default a quarter more than the longest delay.
        batch_size: Windows a step.
        samples: Windows an epoch.
        validation_samples: Windows that judge each epoch.
        test_samples: Windows that judge the best epoch at the end.
        seed: Chooses the windows.
    """

    pairs: dict[str, list[LabelledPair]]
    limit: float  # samples

    def __init__(
        self,
        labels: str,
        window: int = 2048,
        max_delay: float | None = None,
        batch_size: int = 24,
        samples: int = 4_800,
        validation_samples: int = 960,
        test_samples: int = 960,
        seed: int = 0,
    ) -> None:
        super().__init__(batch_size, samples, validation_samples, test_samples, seed, fresh=True)
        if not 256 <= window <= LONGEST:
            raise ValueError(f"window must be from 256 to {LONGEST} samples, got {window}.")
        self.labels, self.window, self.rate = Path(labels), window, RATE
        self.max_delay = None if max_delay is None else positive(max_delay, "max_delay", "seconds")
        self._read()

    def fit_to(self, valid_input: dict[str, Any]) -> None:
        if not isinstance(max_lag := valid_input.get("max_lag"), int):
            return
        wanted = valid_input.get("samples", self.window), round(valid_input.get("sample_rate", self.rate))
        if wanted != (self.window, self.rate):
            self.window, self.rate = wanted
            self._read()
        if (longest := max(abs(pair.delay) for pairs in self.pairs.values() for pair in pairs)) > max_lag:
            raise ValueError(
                f"{self.labels} holds a delay of {longest:.1f} samples at {self.rate} Hz, past the network's max_lag "
                f"of {max_lag}. Raise that."
            )
        self.limit = min(self.limit, max_lag)

    def _read(self) -> None:
        pairs, self.limit = read_labels(self.labels, self.window, self.max_delay, self.rate)
        # Whole files are held out where there are enough of them, so that the test tells of new recordings.
        by_file = len({pair.file for pair in pairs}) >= 3
        keys = [(pair.file, 0 if by_file else pair.start) for pair in pairs]
        splits = dealt(keys, self.labels)
        self.pairs = {
            split: [pair for pair, own in zip(pairs, splits, strict=True) if own == split] for split in SPLITS
        }

    def groups(self, split: str) -> list[list[object]]:
        pairs = [self._pair(Draws(stream_key(self.seed, split, index)), split) for index in range(self.sizes[split])]
        return [[pair.file for pair in pairs], [f"{pair.file} {pair.start}" for pair in pairs]]

    def generate(self, split: str, indices: Tensor) -> Batch:
        windows, delays = zip(*(self._window(split, index) for index in indices.tolist()), strict=True)
        ones = torch.ones(len(delays))
        batch = (
            unit_power(torch.stack(windows)),
            torch.tensor(delays),
            self.limit * ones,
            0 * ones,
            torch.tensor([0, 0.5]) * ones[:, None],
        )
        return tuple(part.to(indices.device) for part in batch)

    def _pair(self, draws: Draws, split: str) -> LabelledPair:
        return self.pairs[split][int(draws.integers(len(self.pairs[split])))]

    def _window(self, split: str, index: int) -> tuple[Tensor, float]:
        draws = Draws(stream_key(self.seed, split, index))
        pair = self._pair(draws, split)
        spare, shift = pair.signals.shape[-1] - self.window, 0
        if split == "train" and draws.chance(MOVED):
            shift = max(-spare, min(spare, int(draws.uniform(-self.limit, self.limit) - pair.delay)))
        starts = max(0, shift) + draws.integers(spare - abs(shift) + 1, 4)
        first, second = pair.signals.unfold(-1, self.window, 1)
        start = int(starts[draws.pick(second[starts].square().mean(-1) + 1e-30)])  # quiet windows are seldom taken
        window, delay = torch.stack([first[start - shift], second[start]]), pair.delay + shift
        return (window.flip(0), -delay) if split == "train" and draws.chance(0.5) else (window, delay)
