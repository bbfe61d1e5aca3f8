"""The sum of two paths."""

from collections.abc import Callable

from torch import Tensor, nn

from lipsense.errors import InputError


class Residual(nn.Module):
    """y = branch(x) + shortcut(x). The shortcut defaults to the identity."""

    def __init__(self, branch: nn.Sequential, shortcut: nn.Sequential | None = None) -> None:
        super().__init__()
        self.branch, self.shortcut = branch, nn.Sequential() if shortcut is None else shortcut

    def forward(self, x: Tensor) -> Tensor:
        return self.add(lambda path: path(x))

    def add(self, output_of: Callable[[nn.Sequential], Tensor]) -> Tensor:
        one, other = output_of(self.branch), output_of(self.shortcut)
        if one.shape != other.shape:  # broadcasting would copy values, and stretch
            raise InputError(f"Residual cannot add {list(one.shape)} and {list(other.shape)}")
        return one + other
