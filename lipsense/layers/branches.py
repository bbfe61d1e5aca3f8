"""Networks that read the same input, and whose outputs are summed or concatenated."""

from collections.abc import Callable, Sequence

import torch
from torch import Tensor, nn

from lipsense.errors import InputError


class Residual(nn.Module):
    """y = branch(x) + shortcut(x). The shortcut defaults to the identity."""

    def __init__(self, branch: nn.Sequential, shortcut: nn.Sequential | None = None) -> None:
        super().__init__()
        self.branch, self.shortcut = branch, nn.Sequential() if shortcut is None else shortcut

    def forward(self, x: Tensor) -> Tensor:
        return self.join(x, lambda path, part: path(part))

    def join(self, x: Tensor, output_of: Callable[..., Tensor]) -> Tensor:
        one, other = output_of(self.branch, x), output_of(self.shortcut, x)
        if one.shape != other.shape:  # broadcasting would copy values, and stretch a change
            raise InputError(f"Residual cannot add {list(one.shape)} and {list(other.shape)}")
        return one + other


class Concat(nn.Module):
    """The networks' outputs, concatenated along `dim`. An empty `nn.Sequential` passes x on."""

    def __init__(self, networks: Sequence[nn.Module], dim: int = 1) -> None:
        super().__init__()
        if dim < 1 or not len(networks):
            raise InputError("Concat needs at least one network, and a dim of at least 1")
        self.networks, self.dim = nn.Sequential(*networks), dim

    def forward(self, x: Tensor) -> Tensor:
        return self.join(x, lambda path, part: path(part))

    def join(self, x: Tensor, output_of: Callable[..., Tensor]) -> Tensor:
        return torch.cat([output_of(network, x) for network in self.networks], self.dim)
