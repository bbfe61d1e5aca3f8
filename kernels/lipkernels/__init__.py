"""Distance and sorting operators with autograd: Numba on the CPU, CuPy on CUDA."""

from lipkernels.boxes import rectify_box, signed_square
from lipkernels.functional import (
    distance,
    distance_interval,
    distance_stack,
    distance_stack_interval,
    group_sort,
    group_sort_interval,
    smoothed_distance,
    topk_distance,
    topk_distance_interval,
)
from lipkernels.reference import MASK_ROWS

__all__ = [
    "MASK_ROWS",
    "distance",
    "distance_interval",
    "distance_stack",
    "distance_stack_interval",
    "group_sort",
    "group_sort_interval",
    "rectify_box",
    "signed_square",
    "smoothed_distance",
    "topk_distance",
    "topk_distance_interval",
]
