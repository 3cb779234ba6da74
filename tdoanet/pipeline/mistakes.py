"""Where the commands ask for a diagnosis, and say what it found."""

import logging
from collections.abc import Sequence
from dataclasses import replace
from functools import partial

import numpy as np
import torch
from torch import Tensor

from tdoanet.calibration.recordings import MOST_OFFSET, spread_stretches
from tdoanet.diagnosis import Diagnosis
from tdoanet.diagnosis.channels import channel_findings, diagnose_audio
from tdoanet.io import Recordings
from tdoanet.io.names import listed
from tdoanet.localize import Calls
from tdoanet.localize.conditioning import Audio
from tdoanet.localize.events import require_near_clocks
from tdoanet.localize.neighbours import is_large
from tdoanet.model import Deployment
from tdoanet.solvers import Status

log = logging.getLogger(__name__)

STRETCH, BRIEF = 60.0, 5.0  # seconds that are read at once: for a diagnosis, and for the channels' levels alone


def diagnosed(audio: Audio, deployment: Deployment, stretches: int = 1) -> Diagnosis:
    """From so many minutes, spread over the recordings."""
    search = MOST_OFFSET * (len(set(audio.recorders)) > 1)
    spans = spread_stretches(audio.spans, STRETCH, stretches)
    deployment = deployment.on_cpu().with_clock_errors(audio.clock_std and audio.clock_std(spans[0][1]))
    return diagnose_audio(audio, deployment, spans, search)


def screened_audio(audio: Audio, deployment: Deployment) -> tuple[Audio, Diagnosis | None]:
    """With silence from the sensors that its diagnosis blames. There is none if too few sounds could test them."""
    require_near_clocks(deployment)
    if is_large(deployment) or deployment.count <= deployment.unknowns or deployment.nodes is not None:
        return audio, None
    found = diagnosed(audio, deployment).without("clipped", "interference", "heights", "misfit")
    if 2 * found.checked.sum() <= deployment.count and not found.is_void:
        return audio, None
    muted = found.without("silent", "copy", "unheard").left_out
    return replace(audio, read=partial(_muted, audio, muted)) if muted else audio, found.without("unheard")


def _muted(audio: Audio, muted: list[int], first: int, stop: int, sensors: Sequence[int]) -> Tensor:
    return audio.samples(first, stop, sensors) * torch.from_numpy(np.isin(sensors, muted, invert=True))[:, None]


def dead_channels(audio: Audio, deployment: Deployment) -> Diagnosis:
    found = channel_findings(audio, deployment, spread_stretches(audio.spans, BRIEF, 3))
    return replace(Diagnosis.none(deployment.count), findings=tuple(found)).without("clipped", "interference")


def require_own_channels(recordings: Recordings, audio: Audio, deployment: Deployment) -> None:
    """Where a file has more channels than the table has sensors, a sensor that hears nothing shows a wrong guess."""
    if not recordings.has_spare_channels:
        return
    found = [one for one in diagnosed(audio, deployment).findings if one.kind in ("silent", "unheard", "copy")]
    if found:
        raise ValueError(
            f"{recordings.slowest.path} has more channels than there are sensors, and the first were taken. But "
            f"{listed([recordings.names[one.sensor] for one in found])} then share(s) no sound with the rest, so "
            "that seems wrong. Say which channel each sensor has, in a channel column of the sensor table."
        )


class Suspicion:
    """Counts what the calls of a run say of each sensor, and has the recordings diagnosed if that is bad."""

    def __init__(self, count: int) -> None:
        self.tried, self.kept, self.statuses = *np.zeros((2, count), int), np.zeros(len(Status), int)

    def add(self, calls: Calls) -> None:
        self.statuses += np.bincount(calls.status, minlength=len(Status))
        tried = (calls.ids >= 0) & (calls.status != Status.UNDERDETERMINED)[:, None]
        self.tried += np.bincount(calls.ids[tried], minlength=len(self.tried))
        self.kept += np.bincount(calls.ids[tried & calls.inliers], minlength=len(self.tried))

    def diagnosis(self, audio: Audio, deployment: Deployment) -> Diagnosis:
        answered = self.statuses.sum() - self.statuses[Status.UNDERDETERMINED]
        if answered and (2 * self.kept > self.tried).all() and 4 * self.statuses[Status.INCONSISTENT] <= answered:
            return Diagnosis.none(deployment.count)
        dead = dead_channels(audio, deployment)
        is_doubted = (2 * self.kept <= self.tried) & ((self.tried > 0) | (answered > len(self.tried)))
        is_doubted[dead.left_out] = False
        is_bad = is_doubted.any() or 4 * self.statuses[Status.INCONSISTENT] >= answered
        return diagnosed(audio, deployment) if is_bad and not is_large(deployment) else dead
