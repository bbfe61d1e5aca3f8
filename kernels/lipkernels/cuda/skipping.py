"""Prepares the CUDA kernels that skip pairs. `skip.cuh` describes them."""

import torch
from torch import Tensor

# Under these, the dense kernel ends before the lists are made and read. They were measured on an
# H100 for the l-infinity distance alone.
_FEWEST_INSTRUCTIONS, _LEAST_WORK = 4, 1 << 34  # for a pair, and for all pairs
# These come from counting instructions and loads.
_FEWEST_SAMPLES, _FEWEST_OUTPUTS = 128, 256  # under these, selecting or transposing does
_LOAD = 16  # a pair in a list costs this many more instructions than one in a tile
_LEAST_RATIO = 0.5  # a lower cut keeps most inputs
_CAPACITY = 1024  # as in skip.cuh


def longest_list(x: Tensor, w: Tensor, instructions: int, ratio: float, length: int = 0) -> int:
    """The longest list that beats a dense kernel of so many instructions a pair; 0 if none does.

    The list is of inputs, unless it is drawn from some other `length`.
    """
    (batch, inputs), outputs = x.shape, len(w)
    small = batch < _FEWEST_SAMPLES or outputs < _FEWEST_OUTPUTS
    cheap = instructions < _FEWEST_INSTRUCTIONS or batch * w.numel() * instructions < _LEAST_WORK
    if small or cheap or ratio < _LEAST_RATIO:
        return 0
    return min((length or inputs) * instructions // (instructions + _LOAD), _CAPACITY)


def transposed(a: Tensor, c: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    """a.T, c.T, and [4, in]: the least and greatest of each input of a, then of c."""
    first = a.T.contiguous()
    ends = torch.aminmax(first, dim=1)
    if a.data_ptr() == c.data_ptr():
        return first, first, torch.stack([*ends, *ends])
    second = c.T.contiguous()
    return first, second, torch.stack([*ends, *torch.aminmax(second, dim=1)])


def flags(x: Tensor, count: int) -> Tensor:
    """Room for the blocks that give up to mark their tiles."""
    return x.new_zeros(count, dtype=torch.uint8)
