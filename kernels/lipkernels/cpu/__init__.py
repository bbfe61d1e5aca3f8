"""Numba kernels for contiguous float32 tensors. `lipkernels.reference` defines each function."""

from lipkernels.cpu.distance import distance, distance_backward, interval
from lipkernels.cpu.groups import permute_groups
from lipkernels.cpu.ranked import ranked_sum, ranking

__all__ = ["distance", "distance_backward", "interval", "permute_groups", "ranked_sum", "ranking"]
