"""A network, with the toolkit's peak picking round it, as an ONNX graph."""

import math
import os
from importlib.util import find_spec
from pathlib import Path

import torch
from torch import Tensor
from torch._dynamo.exc import UserError

from tdoanet.atomic import replacing
from tdoanet.estimators.checks import MIN_SAMPLES
from tdoanet.estimators.neural import Probability
from tdoanet.inputs import positive
from tdoanet.networks import DelayNetwork
from tdoanet.networks.base import RATE
from tdoanet.networks.contract import as_network, evaluating
from tdoanet.networks.real_graph import RealGraph

MAX_SAMPLES = 2**17  # a graph repeats the network for each second or so of its window
TOLERANCE = 0.01  # samples, between onnxruntime's delay and torch's
PROBES = 5  # pairs on which the two are compared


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


def export_onnx(model: torch.nn.Module, path: str | os.PathLike[str], *, samples: int, max_delay: float) -> None:
    """Write a network on the CPU as ONNX, once onnxruntime has been seen to give the same delays as torch.

    The graph takes ``signals``, float32 ``(batch, 2, samples)`` at the rate in its metadata, ``sample_rate``. It gives
    ``delay`` in seconds and ``confidence``, both ``(batch,)``.
    """
    if not all(map(find_spec, ("onnxscript", "onnxruntime"))):
        raise ValueError('Export needs the onnx extra. Run: pip install "tdoanet[onnx]"')
    import onnxruntime

    if not MIN_SAMPLES <= samples <= MAX_SAMPLES:
        raise ValueError(f"samples must be from {MIN_SAMPLES} to {MAX_SAMPLES:,}, got {samples}.")
    graph = PairDelay(as_network(model), samples, max_delay)
    sound = torch.randn(PROBES, samples + 1, generator=torch.Generator().manual_seed(0), dtype=torch.float32)
    probes, shapes = torch.stack([sound[:, :-1], sound[:, 1:]], 1), ({0: torch.export.Dim.DYNAMIC},)
    try:
        with evaluating(graph):
            expected = graph(probes)[0].detach().numpy()
            # Traced on fewer pairs than it is tried on, so that a graph that is bound to its batch size shows.
            example = probes[:3].clone()
            try:
                traced = torch.export.export(graph, (example,), dynamic_shapes=shapes)
            except UserError:  # len(signals) fixes the batch size, unless the bytecode is traced
                traced = torch.export.export(graph, (example,), dynamic_shapes=shapes, strict=True)
        program = torch.onnx.export(
            RealGraph(traced),
            (example,),
            input_names=["signals"],
            output_names=["delay", "confidence"],
            dynamic_shapes=(({0: "batch"},),),
            opset_version=20,
            verbose=False,
        )
        assert program is not None
        program.model.metadata_props["sample_rate"] = f"{graph.rate:g}"
        contents = program.model_proto.SerializeToString()
        session = onnxruntime.InferenceSession(contents, providers=["CPUExecutionProvider"])
        found = session.run(["delay"], {"signals": probes.numpy()})[0]
    except Exception as error:  # tracing a user's code fails in many ways
        cause: BaseException = error
        while cause.__cause__:
            cause = cause.__cause__
        raise ValueError(
            f"{type(graph.network).__name__} cannot be exported: {str(cause).splitlines()[0]:.400}\n"
            "forward must be traceable: it must not branch on values, leave torch, or loop over the batch."
        ) from error
    # Where two peaks tie, rounding may pick either, so most of the probes decide.
    if (abs(found - expected) * graph.rate <= TOLERANCE).sum() <= PROBES // 2:
        raise ValueError(
            f"onnxruntime gives other delays than {type(graph.network).__name__} does, so nothing was written. "
            "Check that forward draws no random numbers, and divides by nothing near zero."
        )
    with replacing(Path(path)) as partial:
        partial.write_bytes(contents)
