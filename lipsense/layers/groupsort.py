"""Activations that permute their input, and so are 1-Lipschitz in every norm."""

from torch import Tensor, nn

import lipkernels


class GroupSort(nn.Module):
    """Sorts each run of `size` adjacent channels, largest first."""

    def __init__(self, size: int = 2) -> None:
        super().__init__()
        self.size = size

    def forward(self, x: Tensor) -> Tensor:
        return lipkernels.group_sort(x, self.size)

    def extra_repr(self) -> str:
        return str(self.size)


class MaxMin(GroupSort):
    """(a, b) -> (max(a, b), min(a, b)) on adjacent channels."""

    def __init__(self) -> None:
        super().__init__(2)


class Sort(nn.Module):
    """Sorts each run of `size` adjacent channels, smallest first. By default, all channels."""

    def __init__(self, size: int | None = None) -> None:
        super().__init__()
        self.size = size

    def forward(self, x: Tensor) -> Tensor:
        size = min(self.size or x.shape[1], x.shape[1])
        return x.unflatten(1, (-1, size)).sort(2).values.flatten(1, 2)
