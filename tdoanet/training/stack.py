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

VECTOR = 8  # h and V are padded with zeros to a multiple of this: products 32 wide take half the time of 31


class MLPStack(nn.Module):
    """Copies of ``template`` on two leading axes, ``(sets, rates)``. Signals are ``(batch, sets, 2, frame)``."""

    def __init__(self, template: ChirpMLP, sets: int, rates: int) -> None:
        super().__init__()
        self.template, self.units = template, template.hidden.out_features

        def copies(weights: Tensor) -> nn.Parameter:
            return nn.Parameter(weights.detach().repeat(sets, rates, 1, 1))

        self.hidden_weight = copies(template.hidden.weight)
        self.hidden_bias = copies(template.hidden.bias[:, None])
        output = torch.cat([template.output.weight, template.output.bias[:, None]], -1)
        self.output = copies(nn.functional.pad(output, (0, -output.shape[-1] % VECTOR)))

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
                "output.weight": output[:, : self.units],
                "output.bias": output[:, self.units],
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
        (lags, width), units = output.shape[-2:], slice(self.units)
        # The row of each net's V that each target picks.
        firsts = torch.arange(0, output.numel() // width, lags, device=output.device).view(len(output), -1, 1)
        rows = (firsts + delays.T[sets, None]).flatten()
        mean_h = h / len(signals)
        moments = h @ mean_h.mT
        moments.diagonal(0, -2, -1).add_(decay)[..., units].add_(network.l2)
        by_output = output @ moments
        by_output.view(-1, width).index_add_(0, rows, -mean_h.mT.reshape(-1, width))

        activity = h[..., units, :]
        picked = output.view(-1, width).index_select(0, rows).view(h.mT.shape)
        by_activity = ((output.mT @ output) @ h - picked.mT)[..., units, :]
        mean = activity.mean(-1, keepdim=True).clamp(ACTIVITY_MARGIN, 1 - ACTIVITY_MARGIN)
        by_activity += network.sparsity * (mean - network.sparsity_target) / (mean * (1 - mean))
        by_input = by_activity * mean_h[..., units, :] * (1 - activity)
        by_weight = _product(by_input.flatten(1, 2), features.mT).view_as(weight)
        return [
            by_weight.add_(weight, alpha=network.l2 + decay),
            by_input.sum(-1, keepdim=True).add_(bias, alpha=decay),
            by_output,
        ]

    def _activity(self, signals: Tensor, sets: slice) -> tuple[Tensor, Tensor]:
        """The features ``(sets, batch, features)`` and ``h``, ``(sets, rates, width, batch)``."""
        features = self.template.features(signals.transpose(0, 1)[sets])
        weight, bias = self.hidden_weight[sets], self.hidden_bias[sets]
        sums = _product(features, weight.flatten(1, 2)).mT.contiguous().view(*bias.shape[:-1], -1)
        h = nn.functional.pad(sums.add_(bias).sigmoid_(), (0, 0, 0, self.output.shape[-1] - self.units))
        h[..., self.units, :].fill_(1)
        return features, h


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
