"""The general network's training data: sounds played through random scenes."""

import math
from pathlib import Path
from typing import Any

import torch
from torch import Tensor
from tqdm import tqdm

from tdoanet.io import audio_files, read_audio
from tdoanet.networks import Batch
from tdoanet.networks.base import LONGEST, resample
from tdoanet.simulation.draws import Draws, stream_key
from tdoanet.simulation.pairs import random_scenes
from tdoanet.simulation.sources import CLIP, RATE, synthesize, unit_power
from tdoanet.training.stream import StreamDataModule

MAX_CLIPS = 16_384  # of a user's sounds: nine hours, in 2 GB
# What a batch may be: its share of the batches, the arrays' layout, their sensors, and the window's samples.
BATCHES = (
    (0.02, "compact", 4, 512),
    (0.02, "compact", 4, 1024),
    (0.23, "compact", 4, 2048),
    (0.02, "compact", 4, 4096),
    (0.01, "compact", 3, 8192),
    (0.01, "offset", 3, 1024),
    (0.21, "offset", 3, 2048),
    (0.02, "offset", 3, 8192),
    (0.05, "scattered", 4, 2048),
    (0.08, "scattered", 4, 4096),
    (0.14, "scattered", 4, 8192),
    (0.02, "scattered", 3, 16384),
    (0.02, "unknown", 2, 2048),
    (0.01, "unknown", 2, 4096),
    (0.09, "woodland", 3, 8192),
    (0.05, "woodland", 3, 16384),
)


class SceneDataModule(StreamDataModule):
    """Streams new scenes in every epoch, from synthetic sounds or from a folder of the user's.

    A batch is ``(signals, delays, limits, polarities, bands)``, as in ``simulation.pairs.Scenes`` but for one pair a
    scene. Only a network that states that it takes more ``sensors`` trains on whole arrays.

    Args:
        sounds: A folder of clean recordings of the sounds to locate. Without it they are synthesized.
        batch_size: Scenes a step. Batches of windows longer than 2,048 samples hold fewer, so all cost about the same.
        samples: Scenes an epoch, counting each batch as full.
        validation_samples: Pairs that judge each epoch, counted likewise.
        test_samples: Pairs that judge the best epoch at the end.
        clips: Two-second sounds synthesized for each epoch.
        seed: Chooses the sounds and the scenes.
        num_workers: Processes that generate batches on the CPU.
    """

    def __init__(
        self,
        sounds: str | None = None,
        batch_size: int = 12,
        samples: int = 12_000,
        validation_samples: int = 2_400,
        test_samples: int = 2_400,
        clips: int = 768,
        seed: int = 0,
        num_workers: int = 0,
    ) -> None:
        super().__init__(batch_size, samples, validation_samples, test_samples, seed, num_workers, fresh=True)
        self.bank = SoundBank(sounds, clips, seed, outdoors=True)
        self.fit_to({})

    def fit_to(self, valid_input: dict[str, Any]) -> None:
        rate, window, max_lag = (valid_input.get(name) for name in ("sample_rate", "samples", "max_lag"))
        self._arrays = "sensors" in valid_input
        self._ratio = rate / RATE if isinstance(rate, int | float) else 1.0
        self._window = window if isinstance(window, int) else None
        self._max_lag = max_lag if isinstance(max_lag, int) else math.inf
        if self._window and self._window > LONGEST * self._ratio:
            raise ValueError(
                f"Scenes last at most {LONGEST / RATE:g} s, and the network takes {window} samples at {rate} Hz. "
                "Give it a shorter window."
            )

    def generate(self, split: str, indices: Tensor) -> Batch:
        first, arrays = int(indices[0]), self._arrays and split == "train"
        draws = Draws(stream_key(self.seed, split, first), indices.device)
        _, layout, sensors, samples = BATCHES[int(draws.pick(torch.tensor([row[0] for row in BATCHES])))]
        if self._window:
            samples, count = round(self._window / self._ratio), len(indices)
        else:
            while samples < min(LONGEST, 2 * self._max_lag / self._ratio) and self._max_lag < math.inf:
                samples *= 2
            count = max(1, min(len(indices), round(len(indices) * (2048 / samples) ** 0.85)))
        length = self._window or round(samples * self._ratio)
        clips = self.bank.clips(split, first // self.sizes[split], indices.device, layout == "woodland")
        max_lag = self._max_lag * samples / length
        scenes = random_scenes(draws, clips, count, sensors if arrays else 2, samples, layout, arrays, max_lag)
        signals, delays, limits, polarities, bands = scenes
        if length != samples:
            ratio = length / samples
            signals, delays, limits, bands = resample(signals, length), delays * ratio, limits * ratio, bands / ratio
        return scenes if arrays else (signals, delays[:, 0], limits[:, 0], polarities[:, 0], bands)


class SoundBank:
    """The clips that scenes play: a folder's, or else ``count`` synthetic ones for each epoch."""

    def __init__(self, sounds: str | None, count: int, seed: int, outdoors: bool = False) -> None:
        if count < 4:
            raise ValueError(f"clips must be at least 4, got {count}.")
        self.count, self.seed, self.outdoors = count, seed, outdoors
        self.recorded = None if sounds is None else _read_sounds(Path(sounds))
        self._banks: dict[str, tuple[int, list[Tensor]]] = {}

    def clips(self, split: str, epoch: int, device: torch.device, outdoors: bool = False) -> Tensor:
        """``(clips, CLIP)`` at 16 kHz."""
        if split not in self._banks or self._banks[split][0] != epoch:
            if self.recorded is None:
                draws = Draws(stream_key(self.seed, f"{split} sounds", epoch), device)
                count = self.count if split == "train" else self.count // 4
                kinds = [synthesize(draws, count, CLIP)]
                kinds += [synthesize(draws, -(-count // 4), CLIP, True)] if self.outdoors else []
            else:
                kinds = [self.recorded[split != "train"].to(device)] * 2
            self._banks[split] = epoch, kinds
        return self._banks[split][1][outdoors].to(device)


def _read_sounds(folder: Path) -> tuple[Tensor, Tensor]:
    """Clips for training, and clips of every fifth file for judging it. All faulty files are named at once."""
    files, faults, count = [], [], 0
    for path in tqdm(audio_files(folder), "reading sounds", leave=False, disable=None):
        try:
            files.append(_clips(path))
            count += len(files[-1])
        except ValueError as error:
            faults.append(str(error))
        if count > MAX_CLIPS:
            raise ValueError(
                f"{folder} holds more than {MAX_CLIPS * CLIP / RATE / 3600:.0f} hours of sound. Use a part of it."
            )
    if faults:
        raise ValueError("\n".join([f"Repair or remove these files in {folder}:", *faults]))
    if len(files) < 2:
        raise ValueError(f"{folder} holds {len(files)} sound files. Give at least 2: some must be kept for validation.")
    return torch.cat([clips for index, clips in enumerate(files) if index % 5]), torch.cat(files[::5])


def _clips(path: Path) -> Tensor:
    """The first channel in pieces of ``CLIP`` samples. A short sound is repeated, and silent pieces are left out."""
    sound = torch.from_numpy(read_audio(path, RATE)[0][0])
    if not (sound.isfinite().all() and sound.any()):
        raise ValueError(f"{path} is silent or holds values that are not finite.")
    count = -(-len(sound) // CLIP)
    clips = sound.repeat(-(-count * CLIP // len(sound)))[: count * CLIP].view(count, CLIP)
    levels = clips.square().mean(-1)
    return unit_power(clips[levels >= 1e-3 * levels.max()])
