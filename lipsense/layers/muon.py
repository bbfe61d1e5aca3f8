"""The optimiser of the Stiefel layers."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn

from lipsense.layers.stiefel import StiefelLayer

_QUINTIC = 3.4445, -4.7750, 2.0315  # Jordan et al. (2024): it drives singular values to about 1
_ITERATIONS = 3


def stiefel_weights(network: nn.Module) -> list[nn.Parameter]:
    return [layer.weight for layer in network.modules() if isinstance(layer, StiefelLayer)]


def _wide(matrix: Tensor) -> Tensor:
    return matrix.T if len(matrix) > matrix.shape[1] else matrix


def _whitened(rows: Tensor) -> Tensor:
    """The matrix with its larger singular values brought near 1, by Newton-Schulz iterations.

    They run on the Gram matrix, which is the smaller one.
    """
    gram, (a, b, c) = rows @ rows.T, _QUINTIC
    square_norm = gram.diagonal().float().sum().clamp_min(1e-30)
    gram, product = gram / square_norm, None
    for remaining in reversed(range(_ITERATIONS)):
        factor = gram.addmm(gram, gram, beta=b, alpha=c)
        factor.diagonal().add_(a)
        product = factor * square_norm.rsqrt() if product is None else factor @ product
        if remaining:
            gram = factor @ gram @ factor
    assert product is not None
    return product @ rows


@torch.no_grad()
def retract(weight: Tensor, dtype: torch.dtype) -> None:
    """W -= (W W' - I) W / 2, multiplied in `dtype`. It squares a small distance to the manifold."""
    rows = _wide(weight).to(dtype)
    identity = torch.eye(len(rows), dtype=dtype, device=rows.device)
    _wide(weight).sub_(identity.addmm(rows, rows.T, beta=-1) @ rows, alpha=0.5)


class StiefelMuon(torch.optim.Optimizer):
    """Muon for the weights of a network's Stiefel layers, which it keeps orthogonal.

    Nesterov's momentum is projected on the manifold's tangent space, and whitened, so a step turns
    the weights by about `lr` radians. Its products run in `dtype`. Biases and all other parameters
    need an optimiser of their own.
    """

    def __init__(
        self,
        network: nn.Module,
        lr: float = 0.025,
        momentum: float = 0.9,
        dtype: torch.dtype = torch.float32,
    ) -> None:
        super().__init__(stiefel_weights(network), {"lr": lr, "momentum": momentum, "dtype": dtype})

    def step(self, closure: Callable[[], Any] | None = None) -> Any:
        loss = closure() if closure else None
        for group in self.param_groups:
            for weight in group["params"]:
                if weight.grad is not None:
                    self._update(weight, group["lr"], group["momentum"], group["dtype"])
        return loss

    @torch.no_grad()
    def _update(self, weight: Any, lr: float, momentum: float, dtype: torch.dtype) -> None:
        if not (state := self.state[weight]):
            state["momentum"] = torch.zeros_like(weight)
        average = state["momentum"].lerp_(weight.grad, 1 - momentum)
        pull, rows = _wide(weight.grad.lerp(average, momentum)).to(dtype), _wide(weight).to(dtype)
        overlap = pull @ rows.T
        tangent = pull.addmm(overlap + overlap.T, rows, alpha=-0.5)
        _wide(weight).sub_(_whitened(tangent), alpha=lr)
        retract(weight, dtype)
