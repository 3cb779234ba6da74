"""Muon (Jordan et al., 2024) for weight matrices, with AdamW for every other parameter, as one optimizer."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.optim.optimizer import ParamsT

NEWTON_SCHULZ = (3.4445, -4.7750, 2.0315)  # an odd quintic that drives singular values from (0, 1] to near 1
ADAM_RMS = 0.2  # the usual size of Adam's updates: matching it lets one learning rate serve both
LEAST_RANK = 8  # a thinner matrix is no hidden layer, and is left to AdamW


class MuonAdamW(torch.optim.AdamW):
    """Steps each matrix along the nearest orthogonal matrix to its momentum. It takes AdamW's arguments."""

    def __init__(self, params: ParamsT, **settings: Any) -> None:
        # A fused optimizer must undo mixed precision's scaling of gradients itself, and Muon's half does not.
        super().__init__(params, **{**settings, "fused": False})

    def step(self, closure: Callable[[], Any] | None = None) -> Any:
        with torch.enable_grad():
            loss = closure() if closure else None
        taken = []
        with torch.no_grad():
            for group in self.param_groups:
                for weights in group["params"]:
                    if weights.grad is not None and weights.ndim == 2 and min(weights.shape) >= LEAST_RANK:
                        self._step_matrix(weights, weights.grad, group)
                        taken.append((weights, weights.grad))
                        weights.grad = None  # AdamW passes over it
        super().step()
        for weights, gradient in taken:
            weights.grad = gradient
        return loss

    def _step_matrix(self, weights: Tensor, gradient: Tensor, group: dict[str, Any]) -> None:
        state, beta = self.state[weights], group["betas"][0]
        if not state:  # AdamW's load_state_dict expects a step in every state
            state.update(step=torch.zeros(()), momentum=torch.zeros_like(weights))
        direction = gradient.lerp(state["momentum"].lerp_(gradient, 1 - beta), beta)
        weights.mul_(1 - group["lr"] * group["weight_decay"])
        weights.sub_(orthogonalize(direction), alpha=group["lr"] * ADAM_RMS * max(weights.shape) ** 0.5)


def orthogonalize(matrix: Tensor) -> Tensor:
    """Keep the singular vectors of ``matrix``, and bring its singular values near 1."""
    if matrix.shape[0] > matrix.shape[1]:
        return orthogonalize(matrix.T).T
    linear, cubic, quintic = NEWTON_SCHULZ
    matrix = matrix / (matrix.norm() + 1e-12)
    for _ in range(5):
        gram = matrix @ matrix.T
        matrix = torch.addmm(matrix, torch.addmm(gram, gram, gram, beta=cubic, alpha=quintic), matrix, beta=linear)
    return matrix
