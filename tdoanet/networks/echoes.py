"""The shipped position model: it ranks candidate places, and counts a room's first echoes as evidence for each.

A pair's highest peak is often a true echo, which one pair cannot tell from the direct sound. But a source at p also has
an image in each face of the room, at the range R = √(r² + 4 d_p d_m) from a sensor, where r is the direct range and
d_p and d_m are the distances of the source and the sensor from that face. So a pair (i, j) has further peaks at
R_i − r_j, r_i − R_j and R_i − R_j. A wrong place predicts them at lags that hold nothing.

No face need be known. Each is level or square to the x or y axis, and its evidence is summed over every distance that
it could have, and over its not reflecting at all. A stated room is one more hypothesis, in which each face probably
lies where it was said to. So a wrong room costs little.
"""

from typing import Any, Self

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from tdoanet.geometry import all_pairs
from tdoanet.networks.base import IMPOSSIBLE, LONGEST, RATE, Band, Batch
from tdoanet.networks.general import long_view, summed_spectra
from tdoanet.networks.general_layers import UNIT
from tdoanet.networks.positions import SPEED, PositionAssessment, PositionNetwork, open_room, whole_arrays
from tdoanet.networks.posterior import MISS

LAG = SPEED / RATE  # m of path
REACH = 720  # lags either side of 0: 15 m
FACE_STEP, FACE_STEPS = 0.04, 64  # m between the distances that are tried for a face, from the outermost sensor on
FACE_ERROR = 0.04  # m: the standard deviation of a face that is stated rightly
MERGED_LAGS = 8  # An echo that follows sooner is partly the direct sound's own peak.
CANDIDATES = 24
RARE = -100.0  # log odds that stand for never, and leave a sum's gradient finite
# In training, the share of rooms that are stated rightly and wrongly, and each kind's error in metres.
STATED_ROOMS = ((0.3, 0.03), (0.2, 0.4))


class EchoNetwork(PositionNetwork):
    """Scores places among scattered microphones. ``locate`` gives it the places that its search leaves in doubt.

    Its masks are those of the general network's long view, and stay as they are.

    Args:
        channels: Of the convolution that turns correlations into evidence.
    """

    points_at_once = 2**10

    def __init__(self, channels: int = 12) -> None:
        super().__init__()
        self.long = long_view(32)
        inputs = self.long.outputs + 1
        # Its three outputs are for a lag between two direct paths, a direct path and an echo, and two echoes.
        self.reader = nn.Sequential(
            nn.Conv1d(inputs, channels, 7, padding="same"), nn.ReLU(), nn.Conv1d(channels, 3, 3, padding="same")
        )
        self.slopes = nn.Parameter(torch.full((3, 1), 1.0))
        # For upright and for level faces: the log priors of the stated distance, of each other one, and of no echo.
        self.face_priors = nn.Parameter(torch.tensor([[-1.0, -4, 0]] * 2))
        self.room_priors = nn.Parameter(torch.tensor([-1.0, 1]))  # that one face is elsewhere; that the room is right
        self.echo_cost = nn.Parameter(torch.tensor(0.2))  # what a strong echo must show before it counts
        self.search_weight = nn.Parameter(torch.tensor(0.3))

    def valid_input(self) -> dict[str, Any]:
        return {"sample_rate": RATE, "room": True, "candidates": CANDIDATES}

    def requires_grad_(self, requires_grad: bool = True) -> Self:
        super().requires_grad_(requires_grad)
        self.long.requires_grad_(False)
        return self

    def forward(self, signals: Tensor, sensors: Tensor, points: Tensor, room: Tensor | None = None) -> Tensor:
        return self.rank(self.correlations(signals), sensors, points, room)

    def correlations(self, signals: Tensor, band: Band = None) -> Tensor:
        """``(batch, pairs, outputs, lags)``, in which echoes and weaker sources keep their peaks."""
        pairs, bands = all_pairs(signals.shape[1], signals.device), signals.new_tensor([band or (0, 0.5)])
        with torch.set_grad_enabled(torch.is_grad_enabled() and not self.training):
            (sums,) = summed_spectra([self.long], signals, pairs, bands, UNIT, REACH)
            values = self.long.correlations(sums, REACH, max(1, signals.shape[-1] / LONGEST))
        return values.unflatten(0, (-1, len(pairs)))

    def rank(self, correlations: Tensor, sensors: Tensor, points: Tensor, room: Tensor | None = None) -> Tensor:
        """``forward``, from its `correlations`."""
        first, second = all_pairs(sensors.shape[1], sensors.device).T
        direct, single, double = self._evidence(correlations)
        # Axes: batch, sensors or pairs, points, faces, distances. Each face's own coordinate rises outwards.
        ranges = ((sensors[:, :, None] - points[:, None]).square().sum(-1) / LAG**2 + 1e-6).sqrt()[..., None, None]
        at_sensors, at_points = (torch.cat([-places, places], -1)[..., None] for places in (sensors, points))
        steps = torch.arange(0.5, FACE_STEPS, dtype=sensors.dtype, device=sensors.device) * FACE_STEP
        faces = at_sensors.amax(1, keepdim=True) + steps
        gaps = (faces - at_points).relu()[:, None] * (faces - at_sensors)[:, :, None]
        images = (ranges.square() + gaps * (4 / LAG**2)).sqrt()
        gains = ranges / images * ((images - ranges) / MERGED_LAGS).clamp(max=1)

        (near, other_near), (far, other_far), (gain, other_gain) = (
            (values[:, first], values[:, second]) for values in (ranges, images, gains)
        )
        echoes = _at(single, far - other_near) * gain + _at(single, near - other_far) * other_gain
        echoes = (echoes + _at(double, far - other_far) * gain * other_gain).sum(1)
        echoes = echoes - self.echo_cost * gains.square().sum(1) * (sensors.shape[1] - 1) / 5
        room = open_room(sensors) if room is None else room
        stated = torch.cat([-room[:, 0], room[:, 1]], -1)[:, None, :, None]
        total = self._over_faces(echoes.masked_fill(faces < at_points, RARE), faces, stated)
        return _at(direct, near - other_near).sum(1)[..., 0, 0] + total

    def _evidence(self, correlations: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        """Each ``(batch, pairs, lags)``. A lag also takes its neighbours' evidence, since no path is known exactly."""
        rows = correlations.flatten(0, 1)
        level = (rows.square().mean(-1, keepdim=True) + 1e-6).sqrt()
        inputs = torch.cat([rows / level, level[:, :1].log().expand(-1, -1, rows.shape[-1])], 1)
        evidence = F.max_pool1d(self.reader(inputs / 2) + self.slopes * contrast(rows)[:, None], 3, 1, 1) / 3
        direct, *echoes = evidence.unflatten(0, (-1, correlations.shape[1])).unbind(2)
        single, double = (each - each[..., REACH // 2 : -REACH // 2].mean(-1, keepdim=True) for each in echoes)
        return direct, single, double

    def _over_faces(self, echoes: Tensor, faces: Tensor, stated: Tensor) -> Tensor:
        """Sums ``(batch, points, faces, distances)`` log ratios over where each face may be."""
        at_stated, at_each, absent = self.face_priors[[0, 0, 1, 0, 0, 1]].unbind(-1)
        anywhere = torch.logaddexp(echoes.logsumexp(-1) + at_each, absent)
        misfit = (-((faces - stated) / FACE_ERROR).square() / 2).clamp(min=RARE)
        known = torch.logaddexp((echoes + misfit).logsumexp(-1) + at_stated, anywhere + self.room_priors[0])
        prior = self.room_priors[1] + RARE * stated.isinf().all(2)[..., 0]
        return torch.logaddexp(anywhere.sum(-1), known.sum(-1) + prior)

    def loss_terms(self, batch: Batch) -> dict[str, Tensor]:
        """The cross-entropy of each source's candidates against the false ones, in rooms that are often misstated."""
        room, draw = batch[3], torch.rand_like(batch[3][:, :1, :1])
        stated = open_room(room)
        for share, error in STATED_ROOMS:
            stated = (room + error * torch.randn_like(room)).where((draw >= 0) & (draw < share), stated)
            draw = draw - share
        return {"cross_entropy": self._ranked(batch, stated)[1].mean()}

    def assess(self, batch: Batch) -> PositionAssessment:
        errors, entropy = self._ranked(batch, batch[3])
        return PositionAssessment(errors, {"miss": (errors > MISS).float(), "cross_entropy": entropy})

    def _ranked(self, batch: Batch, room: Tensor) -> tuple[Tensor, Tensor]:
        """The best candidate's error, and the cross-entropy. A source that no candidate found adds nothing to that."""
        (signals, sensors, sources, _), (points, scores) = whole_arrays(batch), batch[4:]
        logits = self(signals, sensors, points, room) + self.search_weight * scores
        errors = (points[:, :, None] - sources[:, None]).norm(dim=-1).nan_to_num(torch.inf)
        is_right = errors < MISS
        right = logits[..., None].masked_fill(~is_right, IMPOSSIBLE).logsumexp(1)
        wrong = logits.masked_fill(is_right.any(-1), IMPOSSIBLE).logsumexp(1, keepdim=True)
        entropy = (F.softplus(wrong - right) * is_right.any(1)).sum(1)
        return errors.amin(-1).gather(1, logits.argmax(1, keepdim=True))[:, 0], entropy


def contrast(correlations: Tensor) -> Tensor:
    """The view's weighted correlations as one, ``(..., lags)``, in standard deviations of its own lags."""
    weighted = correlations[..., -2:, :].mean(-2)
    return weighted * (weighted.square().mean(-1, keepdim=True) + 1e-6).rsqrt()


def _at(curves: Tensor, lags: Tensor) -> Tensor:
    index = (lags + (REACH + 0.5)).long().clamp(0, 2 * REACH)
    return curves.gather(-1, index.flatten(2)).view_as(lags)
