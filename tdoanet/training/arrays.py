"""Training data of whole arrays with known sources, which serves position networks and delay networks alike."""

import math
from abc import abstractmethod
from typing import Any

import torch
from torch import Tensor

from tdoanet.geometry import all_pairs
from tdoanet.io import read_sensors
from tdoanet.localize.geometry import Geometry
from tdoanet.localize.grid_search import best_places
from tdoanet.localize.measurement import Estimator
from tdoanet.model import Deployment
from tdoanet.networks import Batch
from tdoanet.networks.base import LONGEST, NEAR, RATE, resample
from tdoanet.networks.positions import SPEED, near_origin
from tdoanet.simulation.arrays import ArrayScenes, random_arrays
from tdoanet.simulation.draws import Draws, stream_key
from tdoanet.simulation.sources import unit_power
from tdoanet.training.scenes import SoundBank
from tdoanet.training.stream import StreamDataModule

WINDOW = 0.5  # s
CLIPS = 384  # synthetic sounds, where the user gives none
TRAINED_SENSORS = 4  # of an array, that a delay network learns from at once: more pairs teach little more


class WholeArrayData(StreamDataModule):
    """Turns the `ArrayScenes` of a subclass into what the network in training takes.

    A position network gets them as they are, and after them any ``candidates`` that it asks for, with their scores. A
    delay network gets the first source's delays, as in ``simulation.pairs.Scenes``: of every pair if it takes any
    number of ``sensors``, and else of one.
    """

    window: float  # s
    # Few takes have few delays, which a delay network would learn by heart unless their channels were moved in time.
    moves_channels = False
    facts: dict[str, Any] = {"sample_rate": RATE}  # noqa: RUF012 (fit_to replaces it)

    @abstractmethod
    def scenes(self, split: str, indices: Tensor) -> ArrayScenes:
        """With `samples` at `rate`, as heard at 343 m/s."""

    def fit_to(self, valid_input: dict[str, Any]) -> None:
        self.facts = valid_input

    @property
    def rate(self) -> float:
        return rate if isinstance(rate := self.facts.get("sample_rate"), int | float) else RATE

    @property
    def samples(self) -> int:
        return samples if isinstance(samples := self.facts.get("samples"), int) else round(self.window * self.rate)

    def generate(self, split: str, indices: Tensor) -> Batch:
        signals, *places = self.scenes(split, indices)
        origin = near_origin(places[0])
        scenes = ArrayScenes(signals, *((part - origin).float() for part in places))
        if "max_lag" in self.facts or self.facts.get("sample_rate") == "any":
            return self._pairs(scenes, split, int(indices[0]))
        if "candidates" not in self.facts:
            return scenes
        with torch.no_grad():
            deployment = Deployment.of(scenes.sensors, speed=SPEED, bounds=scenes.room.unbind(1))
            geometry = Geometry.of(deployment, signals)[0]
            likelihoods = Estimator(self.rate, "neural", None).likelihoods(signals, geometry)[1]
            points, scores = best_places(likelihoods, geometry, self.facts["candidates"])
        return (*scenes, points.float(), scores)

    def _pairs(self, scenes: ArrayScenes, split: str, first_index: int) -> Batch:
        signals, sensors, source = unit_power(scenes.signals), scenes.sensors, scenes.sources[:, :1]
        takes_arrays = "sensors" in self.facts and split == "train"
        draws = Draws(stream_key(self.seed, "pairs", split, first_index), signals.device)
        if not takes_arrays or signals.shape[1] > TRAINED_SENSORS:
            chosen = draws.uniform(0, 1, *signals.shape[:2]).topk(TRAINED_SENSORS if takes_arrays else 2).indices
            signals, sensors = (part.take_along_dim(chosen[..., None], 1) for part in (signals, sensors))
        first, second = all_pairs(signals.shape[1], signals.device).T
        arrivals = (sensors - source).norm(dim=-1) * (self.rate / SPEED)
        limits = ((sensors[:, first] - sensors[:, second]).norm(dim=-1) / SPEED + NEAR) * self.rate
        if self.moves_channels and split == "train":
            most = limits.amax(1, keepdim=True) / 2 * draws.chance(0.5, len(signals), 1)
            moves = (most * draws.uniform(0, 1, *arrivals.shape)).long()
            index = torch.arange(self.samples, device=signals.device) - moves[..., None]
            signals, arrivals, limits = signals.gather(-1, index % self.samples), arrivals + moves, limits + most
        delays = arrivals[:, first] - arrivals[:, second]
        limits = limits.clamp(max=min(self.samples - 1, self.facts.get("max_lag", math.inf)))
        labels = delays, limits, torch.zeros_like(delays)
        bands = signals.new_tensor([0, 0.5]).expand(len(signals), 2)
        return (signals, *(labels if takes_arrays else (part[:, 0] for part in labels)), bands)


class ArrayDataModule(WholeArrayData):
    """Streams new scenes in every epoch: arrays in simulated rooms, with synthetic sounds or the user's.

    Args:
        sensors: How many; the fewest and the most; or a sensor table, round whose array the rooms are laid. By
            default the network's own number, or else 6.
        aperture: The least and the greatest width of an array, in metres. Without it the sensors lie all over the room.
        sources: How many sound at once, or the fewest and the most.
        pace: A source's greatest speed, in metres a second. Its label is where it is in the middle of the window.
        position_std: The greatest error of the sensors' stated coordinates, in metres.
        window: Seconds, unless the network fixes its samples.
        sounds: A folder of clean recordings of the sounds to locate. Without it they are synthesized.
        batch_size: Scenes a step.
        samples: Scenes an epoch.
        validation_samples: Scenes that judge each epoch.
        test_samples: Scenes that judge the best epoch at the end.
        clips: Two-second sounds synthesized for each epoch, at most.
        seed: Chooses the sounds and the scenes.
        num_workers: Processes that generate batches on the CPU.
    """

    def __init__(
        self,
        sensors: int | tuple[int, int] | str | None = None,
        aperture: tuple[float, float] | None = None,
        sources: int | tuple[int, int] = 1,
        pace: float = 0.0,
        position_std: float = 0.0,
        window: float = WINDOW,
        sounds: str | None = None,
        batch_size: int = 8,
        samples: int = 4_000,
        validation_samples: int = 96,
        test_samples: int = 96,
        clips: int = CLIPS,
        seed: int = 0,
        num_workers: int = 0,
    ) -> None:
        super().__init__(batch_size, samples, validation_samples, test_samples, seed, num_workers, fresh=True)
        self.sensors = _layout(sensors) if isinstance(sensors, str) else sensors and _span(sensors, "sensors", 2)
        self.aperture, self.sources = aperture and _span(aperture, "aperture", 1e-3), _span(sources, "sources", 1)
        self.pace, self.position_std = _span(pace, "pace", 0)[0], _span(position_std, "position_std", 0)[0]
        self.window, self.bank = _span(window, "window", 0.01)[0], SoundBank(sounds, min(clips, max(samples, 4)), seed)
        if self.pace * self.window > 2:
            raise ValueError(f"At a pace of {pace:g} a source moves over 2 m in a window. Lower one of them.")

    def scenes(self, split: str, indices: Tensor) -> ArrayScenes:
        first, count, samples = int(indices[0]), len(indices), round(self.samples * RATE / self.rate)
        if samples > LONGEST:
            raise ValueError(f"Scenes last at most {LONGEST / RATE:g} s. Shorten the window, or the network's samples.")
        draws = Draws(stream_key(self.seed, split, first), indices.device)
        own = self.facts.get("sensors")
        sensors: Any = self.sensors
        if not isinstance(sensors, Tensor):
            fewest, most = sensors or _span(own if isinstance(own, int) else 6, "sensors", 2)
            sensors = fewest + int(draws.integers(most - fewest + 1))
        aperture = draws.log_uniform(*self.aperture, count) if self.aperture else None
        clips = self.bank.clips(split, first // self.sizes[split], indices.device)
        scenes = random_arrays(draws, clips, count, samples, sensors, aperture, self.sources, self.pace)
        errors = draws.uniform(0, self.position_std, count, 1, 1) * draws.normal(*scenes.sensors.shape)
        signals = scenes.signals if samples == self.samples else resample(scenes.signals, self.samples)
        return scenes._replace(signals=signals, sensors=scenes.sensors + errors)


def _span(value: Any, name: str, least: float) -> tuple[Any, Any]:
    """The lowest and the highest of one number or two."""
    low, high = (value, value) if isinstance(value, int | float) else value
    if not least <= low <= high < math.inf:
        raise ValueError(f"{name} must be at least {least:g}, with the lower of two numbers first, got {value}.")
    return low, high


def _layout(table: str) -> Tensor:
    places = Deployment.of(read_sensors(table).positions, speed=SPEED).in_three_dimensions().sensors
    return places - near_origin(places[None])[0]
