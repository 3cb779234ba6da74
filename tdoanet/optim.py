"""RMSProp with an adaptive decaying factor."""

import math
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.optim.optimizer import Optimizer, ParamsT


class RMSPropAF(Optimizer):
    """Algorithm 1 of Abanto-Leon, Koppelaar and Heemstra de Groot, "TDOA-based Localization via Stochastic Gradient
    Descent Variants".

    Each element keeps its last ``window`` squared gradients g², in a buffer that starts as zeros::

        ρ ← max(rho, (max g² − min g²) / (max g² + min g² + 1))
        r ← ρ r + (1 − ρ) g²
        p ← p − lr g / (eps + √r)

    While gradients are large and changing, ρ is near 1, r stays small and the steps are long. The 1 in the
    denominator makes that depend on the units of the cost. A complex element counts as two real ones.

    >>> point = torch.tensor([3.0, -2.0], requires_grad=True)
    >>> optimizer = RMSPropAF([point], lr=0.05)
    >>> for _ in range(300):
    ...     optimizer.zero_grad()
    ...     point.square().sum().backward()
    ...     optimizer.step()
    >>> bool(point.norm() < 0.05)
    True
    """

    def __init__(
        self, params: ParamsT, lr: float = 0.01, rho: float = 0.99, eps: float = 1e-6, window: int = 20
    ) -> None:
        super().__init__(params, {"lr": lr, "rho": rho, "eps": eps, "window": window})

    def add_param_group(self, param_group: dict[str, Any]) -> None:
        settings = self.defaults | param_group
        if not 0 <= settings["lr"] < math.inf:
            raise ValueError(f"lr must be a finite number, zero or above, got {settings['lr']!r}.")
        if not 0 <= settings["rho"] < 1:
            raise ValueError(f"rho must be at least 0 and below 1, got {settings['rho']!r}.")
        if not 0 <= settings["eps"] < math.inf:
            raise ValueError(f"eps must be a finite number, zero or above, got {settings['eps']!r}.")
        if not isinstance(settings["window"], int) or settings["window"] < 1:
            raise ValueError(f"window must be a whole number of steps, 1 or more, got {settings['window']!r}.")
        super().add_param_group(param_group)

    @torch.no_grad()
    def step(self, closure: Callable[[], Any] | None = None) -> Any:
        """Take one step, and return the loss that ``closure`` gives."""
        with torch.enable_grad():
            loss = closure() if closure is not None else None
        for group in self.param_groups:
            for parameter in group["params"]:
                if parameter.grad is not None:
                    self._update(parameter, parameter.grad, group)
        return loss

    def _update(self, parameter: Tensor, gradient: Tensor, group: dict[str, Any]) -> None:
        if gradient.is_sparse:
            raise ValueError("RMSPropAF needs dense gradients, got a sparse one. Build the layer with sparse=False.")
        state = self.state[parameter]
        if parameter.is_complex():
            parameter, gradient = torch.view_as_real(parameter), torch.view_as_real(gradient.resolve_conj())
        if not state:
            state["step"] = 0
            state["squares"] = parameter.new_zeros(group["window"], *parameter.shape)
            state["square_average"] = torch.zeros_like(parameter)
        squares, average = state["squares"], state["square_average"]

        square = gradient.square()
        squares[state["step"] % len(squares)] = square
        state["step"] += 1
        least, most = squares.amin(0), squares.amax(0)
        # 1 − ρ, written out: subtracting would round to 0 for large gradients, and the step would be lr g / eps.
        share = ((2 * least + 1) / (most + least + 1)).clamp_(max=1 - group["rho"])
        average.lerp_(square, share)
        parameter.addcdiv_(gradient, average.sqrt().add_(group["eps"]), value=-group["lr"])
