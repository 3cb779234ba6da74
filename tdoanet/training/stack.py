"""Many copies of the paper's MLP, trained in one pass over each batch.

The gradient is written out, so that all learning rates share one matrix product and no ``(lags, batch)`` response is
ever formed. With ``h`` the hidden activities and a row of ones, ``V`` the output weights and biases, and ``T`` the
targets, half the squared error of ``V h`` has the gradients

    ∂/∂V = V (h hᵀ) − T hᵀ        ∂/∂h = (VᵀV) h − Vᵀ T,

and as ``T`` is one-hot, its products are a scatter and a gather.
"""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor, nn

from tdoanet.networks import Batch, ChirpMLP
from tdoanet.networks.mlp import ACTIVITY_MARGIN


class MLPStack(nn.Module):
    """Copies of ``template`` on two leading axes, ``(sets, rates)``. Signals are ``(batch, sets, 2, frame)``."""

    def __init__(self, template: ChirpMLP, sets: int, rates: int) -> None:
        super().__init__()
        self.template = template

        def copies(weights: Tensor) -> nn.Parameter:
            return nn.Parameter(weights.detach().repeat(sets, rates, 1, 1))

        self.hidden_weight = copies(template.hidden.weight)
        self.hidden_bias = copies(template.hidden.bias[:, None])
        self.output = copies(torch.cat([template.output.weight, template.output.bias[:, None]], -1))

    @property
    def weights(self) -> list[Tensor]:
        return [self.hidden_weight, self.hidden_bias, self.output]

    def finite(self) -> Tensor:
        """Which nets have not diverged: ``(sets, rates)``."""
        return torch.stack([weights.flatten(2).isfinite().all(-1) for weights in self.weights]).all(0)

    def member(self, dataset: int, rate: int) -> ChirpMLP:
        """One net as an ordinary network, by its two indices. The next call reuses that network."""
        hidden_weight, hidden_bias, output = (weights[dataset, rate] for weights in self.weights)
        self.template.load_state_dict(
            {
                "hidden.weight": hidden_weight,
                "hidden.bias": hidden_bias[:, 0],
                "output.weight": output[:, :-1],
                "output.bias": output[:, -1],
            }
        )
        return self.template

    def forward(self, signals: Tensor) -> Tensor:
        """Every net's best lag: ``(sets, rates, batch)``."""
        lags = [(self._activity(signals, sets)[1].mT @ self.output[sets].mT).argmax(-1) for sets in self.passes()]
        return torch.cat(lags)

    def passes(self) -> list[slice]:
        """The sets to work on at a time: one, which fits a CPU's cache, or all, which fills a GPU."""
        return [slice(index, index + 1) for index in range(len(self.output))] if self.output.is_cpu else [slice(None)]

    def gradients(self, signals: Tensor, delays: Tensor, sets: slice, decay: float) -> list[Tensor]:
        """The gradients of ``ChirpMLP``'s loss by ``weights[sets]``, plus ``decay`` times those weights."""
        network, (weight, bias, output) = self.template, (weights[sets] for weights in self.weights)
        features, h = self._activity(signals, sets)
        rows = delays.T[sets, None, :, None].expand(h.mT.shape)
        mean_h = h / len(signals)
        by_output = (output @ (h @ mean_h.mT)).scatter_add_(-2, rows, -mean_h.mT)
        by_output[..., :-1].add_(output[..., :-1], alpha=network.l2)

        activity = h[..., :-1, :]
        by_activity = ((output.mT @ output) @ h - output.gather(-2, rows).mT)[..., :-1, :]
        mean = activity.mean(-1, keepdim=True).clamp(ACTIVITY_MARGIN, 1 - ACTIVITY_MARGIN)
        by_activity += network.sparsity * (mean - network.sparsity_target) / (mean * (1 - mean))
        by_input = by_activity * mean_h[..., :-1, :] * (1 - activity)
        by_weight = _product(by_input.flatten(1, 2), features.mT).view_as(weight)
        return [
            by_weight.add_(weight, alpha=network.l2 + decay),
            by_input.sum(-1, keepdim=True).add_(bias, alpha=decay),
            by_output.add_(output, alpha=decay),
        ]

    def _activity(self, signals: Tensor, sets: slice) -> tuple[Tensor, Tensor]:
        """The features ``(sets, batch, features)`` and ``h``, ``(sets, rates, units + 1, batch)``."""
        features = self.template.features(signals.transpose(0, 1)[sets])
        weight, bias = self.hidden_weight[sets], self.hidden_bias[sets]
        sums = _product(features, weight.flatten(1, 2)).mT.contiguous().view(*bias.shape[:-1], -1)
        activity = sums.add_(bias).sigmoid_()
        return features, nn.functional.pad(activity, (0, 0, 0, 1), value=1.0)


class StackedSGD(torch.optim.Optimizer):
    """``torch.optim.SGD``'s rule for a stack, with a learning rate for each net. On CUDA it replays a graph."""

    def __init__(self, stack: MLPStack, learning_rates: Sequence[float], momentum: float, weight_decay: float) -> None:
        super().__init__(stack.weights, {"momentum": momentum, "weight_decay": weight_decay})
        self.stack, self.rates = stack, stack.output.new_tensor(learning_rates)[:, None, None]
        for weights in stack.weights:
            self.state[weights]["momentum_buffer"] = torch.zeros_like(weights)
        self._graph: torch.cuda.CUDAGraph | None = None
        self._graph_batch: Batch = ()

    @torch.no_grad()
    def step(self, closure: Callable[[], Any], batch: Batch) -> None:  # type: ignore[override]
        closure()
        if self.rates.is_cpu or torch.distributed.is_initialized():
            self._descend(*batch)
        elif self._graph is None:
            self._descend(*batch)  # also sets up the libraries, which must not happen during the capture
            self._graph, self._graph_batch = torch.cuda.CUDAGraph(), [part.clone() for part in batch]
            with torch.cuda.graph(self._graph):
                self._descend(*self._graph_batch)
        elif len(batch[0]) == len(self._graph_batch[0]):
            for static, part in zip(self._graph_batch, batch, strict=True):
                static.copy_(part)
            self._graph.replay()
        else:
            self._descend(*batch)

    def _descend(self, signals: Tensor, delays: Tensor) -> None:
        (settings,) = self.param_groups
        for sets in self.stack.passes():
            gradients = self.stack.gradients(signals, delays, sets, settings["weight_decay"])
            for weights, gradient in zip(self.stack.weights, gradients, strict=True):
                if torch.distributed.is_initialized():
                    torch.distributed.all_reduce(gradient.div_(torch.distributed.get_world_size()))
                velocity = self.state[weights]["momentum_buffer"][sets]
                torch.add(gradient, velocity, alpha=settings["momentum"], out=velocity)
                weights[sets].addcmul_(velocity, self.rates, value=-1)


def _product(left: Tensor, right: Tensor) -> Tensor:
    """``left @ rightᵀ`` for ``(sets, m, k)`` and ``(sets, n, k)``."""
    if left.is_cpu and torch.backends.mkldnn.is_available():
        # oneDNN uses every processor's widest instructions; the default library, MKL, runs at half speed on AMD's.
        return nn.functional.linear(left[0].to_mkldnn(), right[0].contiguous()).to_dense()[None]
    return left @ right.mT
