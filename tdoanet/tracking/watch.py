"""The diagnosis of a stream, from its first seconds of sound."""

import numpy as np
import torch

from tdoanet.diagnosis import Diagnosis
from tdoanet.diagnosis.channels import diagnose_audio
from tdoanet.geometry import LARGE_ARRAY
from tdoanet.localize.conditioning import READ_SAMPLES, Audio
from tdoanet.model import Deployment

# Seconds: to the first look, the most that one reads, and the most between two.
FIRST, EXCERPT, RAREST = 2.0, 16.0, 60.0
NATIVE = ("silent", "copy", "unheard")  # The tracker leaves such channels out by itself, for as long as they are so.


class Watch:
    """It looks at the latest sound, ever more seldom, until that has been enough for a verdict."""

    def __init__(self, deployment: Deployment, sample_rate: float) -> None:
        self.deployment, self.rate, self.diagnosis = deployment.on_cpu(), sample_rate, Diagnosis.none(deployment.count)
        self.heard, self.due, self.is_settled = 0, round(FIRST * sample_rate), False
        self._excerpt = min(round(EXCERPT * sample_rate), READ_SAMPLES // deployment.count)
        self._latest = [np.zeros((deployment.count, 0), np.float32)]

    @property
    def muted(self) -> list[int]:
        return self.diagnosis.without(*NATIVE).left_out

    def hear(self, block: np.ndarray) -> None:
        """``(sensors, samples)`` that end no later than the sample ``due``."""
        self.heard += block.shape[1]
        if self.due - self.heard < self._excerpt and not self.is_settled:
            self._latest.append(block)
        if self.heard >= self.due:
            self.look()

    def look(self) -> None:
        self.due += min(self.due, round(RAREST * self.rate))
        latest = np.concatenate(self._latest, 1)[:, -self._excerpt :]
        if not self.is_settled and latest.shape[1] >= min(FIRST * self.rate / 2, self._excerpt):
            audio = Audio.of(torch.from_numpy(latest), self.rate, self.deployment)
            self.diagnosis = diagnose_audio(audio, self.deployment, audio.spans, 0.0)
            has_spare = self.deployment.count > self.deployment.unknowns
            self.is_settled = bool(
                2 * self.diagnosis.checked.sum() > min(self.deployment.count, LARGE_ARRAY) or not has_spare
            )
        self._latest = [latest]
