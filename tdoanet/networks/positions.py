"""Networks that read a whole array, and say how likely a source is at each of some points."""

import math
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from tdoanet.networks.base import (
    LONGEST,
    Band,
    Batch,
    Network,
    checked_logits,
    full_precision_advised,
    like_weights,
    resample,
    windows_of,
)
from tdoanet.networks.posterior import MISS, Proposals, Scorer, find_modes, surroundings

SPEED = 343.0  # m/s at which every position network hears: other recordings are resampled to match
RESOLUTION = 0.03  # m: the default target's standard deviation
NEAR_POINTS, FAR_POINTS = 32, 384  # of the loss: round each source at each spread; in the room, and again round it
SPREADS = (1, 3, 9, 27)  # resolutions
ORIGIN_STEP = 200.0  # m. Coordinates lose whole multiples of this, so that float32 holds a map's to a millimetre
LONGEST_INPUT = 2**23  # samples a channel, once resampled


@dataclass(frozen=True)
class PositionAssessment:
    """A network's answers to one labelled batch."""

    errors: Tensor  # (batch,) metres from the best position to the nearest source
    metrics: dict[str, Tensor]


class PositionNetwork(Network):
    """A localizer that ``locate`` and ``likelihood_map`` can run.

    A subclass needs ``valid_input``, and ``forward(signals, sensors, points)``. That takes ``(batch, sensors,
    samples)``, ``(batch, sensors, 3)`` and ``(batch, points, 3)``, in metres, and gives logits ``(batch, points)``:
    the log of the source's density there, up to a constant. A point's logit must not depend on the other points.
    """

    points_at_once = 2**14  # over the batch, in one call of ``forward``

    def valid_input(self) -> dict[str, Any]:
        """``sample_rate`` in hertz is needed. ``samples`` and ``sensors`` fix the window's length and the channels.

        ``resolution`` is the metres to which it is asked to be right. With ``room`` true, ``forward`` gets a fourth
        argument: the ``(batch, 2, 3)`` corners of the reflecting box, infinite where they are not known.
        """
        raise ValueError(f"{type(self).__name__} needs a method valid_input() that gives sample_rate.")

    @property
    def resolution(self) -> float:
        return self.valid_input().get("resolution", RESOLUTION)

    @property
    def sensor_count(self) -> int | None:
        """The one number of channels that it takes, if any."""
        return count if isinstance(count := self.valid_input().get("sensors"), int) else None

    def loss_terms(self, batch: Batch) -> dict[str, Tensor]:
        """By default, the cross-entropy against a Gaussian at each source, estimated on random points.

        A batch holds signals, sensors, sources and rooms, as `tdoanet.simulation.arrays.ArrayScenes` does.
        """
        return {"cross_entropy": self._cross_entropy(batch).mean()}

    def assess(self, batch: Batch) -> PositionAssessment:
        signals, sensors, sources, room = whole_arrays(batch)
        score = scorer(self, signals, sensors, room)
        best = find_modes(score, surroundings(sensors, room), self.resolution, 1).position
        errors = (best - sources).norm(dim=-1).nan_to_num(math.inf).amin(1)
        entropy = self._cross_entropy(batch, torch.Generator().manual_seed(0))
        return PositionAssessment(errors, {"miss": (errors > MISS).float(), "cross_entropy": entropy})

    def checked(self, logits: Any, points: Tensor) -> Tensor:
        """What ``forward`` gave, if it has the promised shape."""
        return checked_logits(self, logits, tuple(points.shape[:2]), "for the points, of shape (batch, points)")

    def _cross_entropy(self, batch: Batch, generator: torch.Generator | None = None) -> Tensor:
        """Less the target's own entropy, so that a perfect answer has 0."""
        signals, sensors, sources, room = whole_arrays(batch)
        centres = sources.where(sources.isfinite(), sources[:, :1])
        # A search without bounds also tries places outside the room, so the network must learn that they are empty.
        inner, outer = surroundings(sensors, room), surroundings(sensors)
        proposals = Proposals(torch.stack([inner.minimum(outer)[:, 0], inner.maximum(outer)[:, 1]], 1), generator)
        std = torch.full_like(sensors[:, :1, :1], self.resolution)
        near = [proposals.around(centres, spread * std, NEAR_POINTS) for spread in SPREADS]
        points = torch.cat([*near, proposals.even(FAR_POINTS, inner), proposals.even(FAR_POINTS)], 1)
        log_density = proposals.log_density(points)
        bumps = -((points[:, :, None] - sources[:, None]).norm(dim=-1) / self.resolution).square() / 2
        target = (bumps.nan_to_num(-math.inf).logsumexp(-1) - log_density).log_softmax(-1)
        answer = (scorer(self, signals, sensors, room)(points) - log_density).log_softmax(-1)
        return (target.exp() * (target - answer)).sum(-1)


def whole_arrays(batch: Batch) -> tuple[Tensor, Tensor, Tensor, Tensor]:
    """A batch's signals, sensors, sources and rooms. One without rooms gets open ones."""
    if len(batch) < 3 or [part.ndim for part in batch[:3]] != [3] * 3 or batch[1].shape != (*batch[0].shape[:2], 3):
        raise ValueError(
            "A position network's batch must start with signals (batch, sensors, samples), sensors (batch, sensors, 3) "
            f"and sources (batch, sources, 3), got {[tuple(part.shape) for part in batch]}. "
            "Use tdoanet.training.arrays.ArrayDataModule, or a data module like it."
        )
    return batch[0], batch[1], batch[2], batch[3] if len(batch) > 3 else open_room(batch[1])


def open_room(sensors: Tensor) -> Tensor:
    return sensors.new_tensor([-math.inf, math.inf])[:, None].expand(sensors.shape[0], 2, 3)


def near_origin(sensors: Tensor) -> Tensor:
    """What to take off ``(batch, ..., 3)`` coordinates: nothing, unless the sensors are far from the origin."""
    return (sensors.detach().mean(1, keepdim=True) / ORIGIN_STEP).round() * ORIGIN_STEP


def scorer(model: torch.nn.Module, signals: Tensor, sensors: Tensor, room: Tensor | None) -> Scorer:
    """Gives the logits of points, for signals at the network's rate. ``model`` may be compiled.

    A long signal is cut into windows, whose logits are summed and divided by the root of their number.
    """
    network: Any = getattr(model, "_orig_mod", model)
    facts, weights, origin = network.valid_input(), like_weights(network), near_origin(sensors)
    if network.sensor_count not in (None, sensors.shape[1]):
        raise ValueError(
            f"{type(network).__name__} takes {network.sensor_count} sensors, got {sensors.shape[1]}. "
            "Give it those, or train it for this array."
        )
    length = facts.get("samples") or min(signals.shape[-1], 2 * LONGEST)
    windows = [network.at_level(window).to(weights) for window in windows_of(signals, length, length // 8)]
    room = open_room(sensors) if room is None else room
    places, *known = ((part - origin).to(weights) for part in (sensors, *[room] * bool(facts.get("room"))))

    def score(points: Tensor) -> Tensor:
        logits = []
        for some in (points - origin).to(weights).split(max(1, network.points_at_once // len(points)), 1):
            with full_precision_advised(weights):
                each = [network.checked(model(one, places, some, *known), some) for one in windows]
            logits.append(torch.stack(each).sum(0))
        return torch.cat(logits, 1).to(points) / len(windows) ** 0.5

    return score


def as_heard(signals: Tensor, sample_rate: float, speed: float, wanted_rate: float, band: Band = None) -> Tensor:
    """Resampled so that a path is as many samples long as at `SPEED` and ``wanted_rate``. ``band`` is in cycles."""
    samples = round(signals.shape[-1] * wanted_rate / sample_rate * speed / SPEED)
    if not 2 <= samples <= LONGEST_INPUT:
        raise ValueError(
            f"At {speed:g} m/s this window is {samples:,} of the network's samples long, and the limit is "
            f"{LONGEST_INPUT:,}. Use a window of another length, or a delay estimator as the method."
        )
    return signals if samples == signals.shape[-1] and band is None else resample(signals, samples, band)
