"""A network, with the toolkit's peak picking round it, as an ONNX graph."""

import math
import os
from importlib.util import find_spec
from pathlib import Path

import numpy as np
import torch
from torch import Tensor
from torch._dynamo.exc import UserError

from tdoanet.atomic import replacing
from tdoanet.estimators.checks import MIN_SAMPLES
from tdoanet.estimators.neural import Probability
from tdoanet.inputs import positive
from tdoanet.networks import DelayNetwork, PositionNetwork
from tdoanet.networks.base import RATE, like_weights
from tdoanet.networks.contract import PROBE_SENSORS, as_delay_network, as_network, evaluating, probe
from tdoanet.networks.positions import open_room
from tdoanet.networks.real_graph import RealGraph

MAX_SAMPLES = 2**17  # a graph repeats the network for each second or so of its window
TOLERANCE = 0.01  # samples, between onnxruntime's delay and torch's
LOGIT_TOLERANCE = 1e-3  # of the largest logit, likewise
PROBES = 5  # inputs on which the two are compared


class PairDelay(torch.nn.Module):
    """From ``(batch, 2, samples)`` at the network's rate to each pair's delay in seconds and its confidence."""

    def __init__(self, network: DelayNetwork, samples: int, max_delay: float) -> None:
        super().__init__()
        facts = network.valid_input()
        self.network, self.rate = network, RATE if facts["sample_rate"] == "any" else facts["sample_rate"]
        self.step = network.lag_step(self.rate, samples, None)
        self.limit = min(positive(max_delay, "max_delay", "seconds") * self.rate, samples - 1)
        if round(self.limit, 6) > facts.get("max_lag", math.inf):
            raise ValueError(
                f"max_delay is {max_delay:g} s, and this network knows delays of up to "
                f"{facts['max_lag'] / self.rate:g} s. Give no more than that."
            )

    def forward(self, signals: Tensor) -> tuple[Tensor, Tensor]:
        alive = (signals.isfinite().all(-1) & (signals.amax(-1) > signals.amin(-1))).all(-1)
        limits, reach = torch.full_like(signals[:, 0, :1], self.limit), math.ceil(self.limit / self.step)
        signals = self.network.at_level(signals.where(alive[:, None, None], 0))
        odds = self.network.lag_odds(signals, torch.arange(2)[None], limits / self.step, reach, self.step, None)
        peak = Probability(odds, limits.double(), reach, self.step).best()
        delay, confidence = peak.delay[:, 0].float() / self.rate, peak.confidence[:, 0].float()
        return delay.where(alive, math.nan), confidence.where(alive, 0)


class PointLogits(torch.nn.Module):
    """A position network, with the levelling that its signals get in training."""

    def __init__(self, network: PositionNetwork) -> None:
        super().__init__()
        self.network = network

    def forward(self, signals: Tensor, sensors: Tensor, points: Tensor) -> Tensor:
        room = [open_room(sensors)] if self.network.valid_input().get("room") else []
        return self.network(self.network.at_level(signals), sensors, points, *room)


def export_onnx(
    model: torch.nn.Module,
    path: str | os.PathLike[str],
    *,
    samples: int,
    max_delay: float | None = None,
    sensors: int | None = None,
) -> None:
    """Write a network on the CPU as ONNX, once onnxruntime has been seen to give the same answers as torch.

    A delay network needs ``max_delay``. Its graph takes ``signals``, float32 ``(batch, 2, samples)`` at the rate in its
    metadata, ``sample_rate``, and gives ``delay`` in seconds and ``confidence``, both ``(batch,)``.

    A position network's graph takes ``signals``, ``sensors`` and ``points`` as its ``forward`` does, for so many
    ``sensors``, and gives ``logits``.
    """
    if not all(map(find_spec, ("onnxscript", "onnxruntime"))):
        raise ValueError('Export needs the onnx extra. Run: pip install "tdoanet[onnx]"')
    if not MIN_SAMPLES <= samples <= MAX_SAMPLES:
        raise ValueError(f"samples must be from {MIN_SAMPLES} to {MAX_SAMPLES:,}, got {samples}.")
    network = as_network(model)
    if like_weights(network).dtype != torch.float32:
        raise ValueError(f"Export is in float32, got {like_weights(network).dtype}. Convert it with model.float().")
    if isinstance(network, PositionNetwork):
        facts = network.valid_input()
        sensors = sensors or network.sensor_count or PROBE_SENSORS
        if (facts.get("samples", samples), network.sensor_count or sensors) != (samples, sensors) or sensors < 2:
            raise ValueError(f"{type(network).__name__} takes {facts}, got {samples} samples of {sensors} sensors.")
        inputs = dict(zip(("signals", "sensors", "points"), probe(network, PROBES, samples, sensors), strict=True))
        contents, found, expected = _converted(PointLogits(network), inputs, ["logits"], facts["sample_rate"])
        agrees = np.median(abs(found - expected), 1) <= LOGIT_TOLERANCE * (1 + abs(expected).max(1))
    else:
        if max_delay is None or sensors is not None:
            raise ValueError("A delay network's graph reads one pair. Give --max-delay, and no --sensors.")
        graph = PairDelay(as_delay_network(model), samples, max_delay)
        sound = torch.randn(PROBES, samples + 1, generator=torch.Generator().manual_seed(0), dtype=torch.float32)
        inputs = {"signals": torch.stack([sound[:, :-1], sound[:, 1:]], 1)}
        contents, found, expected = _converted(graph, inputs, ["delay", "confidence"], graph.rate)
        agrees = abs(found - expected) * graph.rate <= TOLERANCE
    # Where two peaks tie, rounding may pick either, so most of the probes decide.
    if agrees.sum() <= PROBES // 2:
        raise ValueError(
            f"onnxruntime gives other {'delays' if max_delay else 'logits'} than {type(network).__name__} does, so "
            "nothing was written. Check that forward draws no random numbers, and divides by nothing near zero."
        )
    with replacing(Path(path)) as partial:
        partial.write_bytes(contents)


def _converted(
    graph: PairDelay | PointLogits, probes: dict[str, Tensor], outputs: list[str], rate: float
) -> tuple[bytes, np.ndarray, np.ndarray]:
    """The ONNX file's contents, and the first output for the ``probes`` from onnxruntime and from torch."""
    import onnxruntime

    axes = tuple({0: "batch"} | ({1: "points"} if name == "points" else {}) for name in probes)
    shapes = tuple(dict.fromkeys(own, torch.export.Dim.DYNAMIC) for own in axes)
    # Traced on less than it is tried on, so that a graph that is bound to its sizes shows.
    example = tuple((one[:3, :-1] if name == "points" else one[:3]).clone() for name, one in probes.items())
    try:
        with evaluating(graph):
            expected = graph(*probes.values())
            try:
                traced = torch.export.export(graph, example, dynamic_shapes=shapes)
            except UserError:  # len(signals) fixes the batch size, unless the bytecode is traced
                traced = torch.export.export(graph, example, dynamic_shapes=shapes, strict=True)
        program = torch.onnx.export(
            RealGraph(traced),
            example,
            input_names=list(probes),
            output_names=outputs,
            dynamic_shapes=(axes,),
            opset_version=20,
            verbose=False,
        )
        assert program is not None
        program.model.metadata_props["sample_rate"] = f"{rate:g}"
        contents = program.model_proto.SerializeToString()
        session = onnxruntime.InferenceSession(contents, providers=["CPUExecutionProvider"])
        found = session.run(outputs[:1], {name: one.numpy() for name, one in probes.items()})[0]
    except Exception as error:  # tracing a user's code fails in many ways
        cause: BaseException = error
        while cause.__cause__:
            cause = cause.__cause__
        raise ValueError(
            f"{type(graph.network).__name__} cannot be exported: {str(cause).splitlines()[0]:.400}\n"
            "forward must be traceable: it must not branch on values, leave torch, or loop over the batch."
        ) from error
    return contents, found, (expected if isinstance(expected, Tensor) else expected[0]).detach().numpy()
