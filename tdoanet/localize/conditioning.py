"""What every command does to its channels before it listens to them.

A channel whose clock is not tied to the others, or that is a copy of another, is silenced. What reached several
channels by wire is cancelled. Since some of that may be left, arrivals that are all at one sample are then set aside.
"""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace
from functools import partial

import numpy as np
import torch
from torch import Tensor

from tdoanet.estimators.checks import as_signals
from tdoanet.estimators.common_mode import remove_common_mode
from tdoanet.inputs import Array, as_tensor, positive
from tdoanet.localize.geometry import Geometry
from tdoanet.model import Deployment

READ_SAMPLES = 2**25  # over the channels that are read at once: 128 MB


def condition_channels(signals: Tensor, sample_rate: float, geometry: Geometry) -> tuple[Tensor, Tensor, Tensor | None]:
    """``(windows, sensors, samples)`` as they should be heard, and the same with any wired signal left in.

    Also returns which windows held one, or None if none did.
    """
    if (clock_std := geometry.deployment.clock_std) is not None and clock_std.isinf().any():
        signals = signals * clock_std.isfinite()[..., None]
    seconds = geometry.spacings / geometry.speed[:, None, None]
    cleaned = remove_common_mode(signals, sample_rate, seconds, geometry.broadside)
    return cleaned, signals, None if cleaned is signals else (cleaned != signals).flatten(1).any(1)


def is_at_once(arrivals: Tensor, sample_rate: float) -> Tensor:
    """Whether ``(..., sensors)`` seconds are all one sample, as they are for a signal that came by wire."""
    gaps = (arrivals - arrivals.nanmean(-1, keepdim=True)).abs()
    return ~(gaps > 0.5 / sample_rate).any(-1) & arrivals.isfinite().any(-1)


@dataclass(frozen=True)
class Audio:
    """Recordings of any length, on one time axis. It pickles if its functions do.

    Attributes:
        read: from the first sample, the stop and some sensors to ``(sensors, samples)``; 0 where one did not record.
        spans: the ``(start, end)`` seconds in which two or more sensors record.
        recorders: for each sensor, a number that those share which were recorded together.
        clock_std: from ``(...)`` seconds to the ``(..., sensors)`` errors of the clocks then, if they have any.
    """

    read: Callable[[int, int, Sequence[int]], Array]
    sample_rate: float
    spans: Sequence[tuple[float, float]]
    recorders: Sequence[int]
    is_iq: bool = False
    centre_frequency: float | None = None
    clock_std: Callable[[float | np.ndarray], np.ndarray | None] | None = None

    @classmethod
    def of(cls, signals: Array, sample_rate: float, deployment: Deployment) -> "Audio":
        """One ``(sensors, samples)`` recording, checked against its deployment."""
        whole, rate = as_signals(signals).detach(), positive(sample_rate, "sample_rate", "hertz")
        if whole.ndim != 2 or deployment.batch or len(whole) != deployment.count:
            raise ValueError(
                f"Give one recording of shape ({deployment.count}, samples) for {deployment.count} sensors, got "
                f"{tuple(whole.shape)} and a batch of {deployment.batch} deployments. Loop over any batch."
            )
        return cls(partial(_stretch, whole), rate, [(0, whole.shape[1] / rate)], [0] * len(whole), whole.is_complex())

    def samples(self, first: int, stop: int, sensors: Sequence[int]) -> Tensor:
        """As they were recorded."""
        return as_tensor(self.read(first, stop, sensors), "signals")

    def limits(self) -> list[tuple[int, int]]:
        """The ``spans`` in samples."""
        return [(round(start * self.sample_rate), round(end * self.sample_rate)) for start, end in self.spans]

    def deployment_at(self, deployment: Deployment, seconds: float | np.ndarray, strict: bool = True) -> Deployment:
        """With the clocks' errors, the paths and the weather at ``(...)`` seconds.

        If it is ``strict``, every sensor is left out at a time that any log does not reach.
        """
        deployment = deployment.with_clock_errors(self.clock_std and self.clock_std(seconds))
        if not deployment.changes:
            return deployment
        times = np.asarray(seconds, np.float64)[..., None]
        covered = deployment.covers(times, np.arange(deployment.count)).all(-1, keepdims=True) | (not strict)
        then = replace(deployment.at(times), clock_std=deployment.clock_std)
        return then.with_clock_errors(None if covered.all() else np.where(covered, np.zeros(then.count), np.inf))

    def channels(
        self, deployment: Deployment, sensors: Sequence[int], firsts: np.ndarray | int, samples: int
    ) -> Iterator[tuple[int, Tensor]]:
        """Each of ``sensors`` with its conditioned, finite ``samples``, from its own first, a recorder at a time."""
        starts = dict(zip(sensors, np.broadcast_to(firsts, len(sensors)).tolist(), strict=True))
        groups: dict[tuple[int, int], list[int]] = {}
        for sensor, start in starts.items():  # channels that are read far apart share no clock, and so no wire
            groups.setdefault((self.recorders[sensor], round((start - starts[sensors[0]]) / samples)), []).append(
                sensor
            )
        step = max(1, READ_SAMPLES // samples)
        for group in (some[index : index + step] for some in groups.values() for index in range(0, len(some), step)):
            first, last = min(map(starts.__getitem__, group)), max(map(starts.__getitem__, group))
            signals = self.samples(first, last + samples, group)
            signals = signals if signals.sum().isfinite() else signals.nan_to_num(0, 0, 0)
            if len(group) > 2:  # two channels cannot tell a wire from a source between them
                geometry = Geometry(deployment.take(group).flatten((), signals.device), 1)
                signals = condition_channels(signals[None], self.sample_rate, geometry)[0][0]
            for sensor, signal in zip(group, signals, strict=True):
                yield sensor, signal[starts[sensor] - first :][:samples]


def _stretch(whole: Tensor, first: int, stop: int, sensors: Sequence[int]) -> Tensor:
    inside = whole[:, max(first, 0) : max(stop, 0)][list(sensors)]
    before = min(max(-first, 0), stop - first)
    return torch.nn.functional.pad(inside, (before, stop - first - before - inside.shape[1]))
