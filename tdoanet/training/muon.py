"""Muon (Jordan et al., 2024) for weight matrices, with AdamW for every other parameter, as one optimizer."""

from collections.abc import Callable
from typing import Any

import torch
from torch.optim.optimizer import ParamsT

LEAST_RANK = 8  # a thinner matrix is no hidden layer, and is left to AdamW


class MuonAdamW(torch.optim.AdamW):
    """Hands the matrices to ``torch.optim.Muon``, since Lightning steps one optimizer. It takes AdamW's arguments."""

    def __init__(self, params: ParamsT, **settings: Any) -> None:
        # A fused optimizer must undo mixed precision's scaling of gradients itself, and Muon does not.
        super().__init__(params, **{**settings, "fused": False})

    def step(self, closure: Callable[[], Any] | None = None) -> Any:
        with torch.enable_grad():
            loss = closure() if closure else None
        (group,) = self.param_groups
        taken = {each: each.grad for each in group["params"] if each.ndim == 2 and min(each.shape) >= LEAST_RANK}
        if taken:
            muon = torch.optim.Muon(
                list(taken), group["lr"], group["weight_decay"], group["betas"][0], adjust_lr_fn="match_rms_adamw"
            )
            for weights in taken:
                # Muon's state is saved with AdamW's, which must have a step.
                state = self.state[weights] or {"step": torch.zeros(()), "momentum": torch.zeros_like(weights)}
                self.state[weights], muon.state[weights] = state, {"momentum_buffer": state["momentum"]}
            muon.step()
            muon.zero_grad()  # AdamW then passes over the matrices
        super().step()
        for weights, gradient in taken.items():
            weights.grad = gradient
        return loss
