"""CuPy kernels for contiguous float32 tensors. `lipkernels.reference` defines each function."""

import math

import torch
from torch import Tensor

from lipkernels.cuda import runtime
from lipkernels.cuda.runtime import THREADS, Program


def distance_program(p: float) -> Program:
    return Program("distance.cu", 4, ("LEVELS", 0 if math.isinf(p) else int(math.log2(p))))


def ranked_program(k: int) -> Program:
    """Deeper stacks leave registers for fewer outputs."""
    return Program("ranked.cu", 4 if k <= 2 else 2 if k <= 12 else 1, ("RANKS", k))


def groups_program(size: int) -> Program:
    return Program("groups.cu", 1, ("SIZE", size))


def _over_pairs(program: Program, name: str, x: Tensor, w: Tensor, *args: Tensor | None) -> None:
    runtime.launch(program, name, program.tiles(len(x), len(w)), *args, len(x), *w.shape)


def distance(x: Tensor, w: Tensor, p: float, mask: Tensor | None, tolerance: float) -> Tensor:
    y = x.new_empty(len(x), len(w))
    _over_pairs(distance_program(p), "distance", x, w, x, w, mask, y)
    return y


def distance_backward(
    x: Tensor,
    w: Tensor,
    scale: Tensor,
    grad: Tensor,
    p: float,
    mask: Tensor | None,
    need_x: bool,
    need_w: bool,
    tolerance: float,
) -> tuple[Tensor, Tensor]:
    program, dx, dw = distance_program(p), torch.empty_like(x), torch.empty_like(w)
    if need_x:
        blocks = program.tiles(*x.shape)
        runtime.launch(
            program, "gradient", blocks, x, w, scale, grad, mask, dx, *x.shape, len(w), 1
        )
    if need_w:
        scale, grad, blocks = scale.T.contiguous(), grad.T.contiguous(), program.tiles(*w.shape)
        runtime.launch(
            program, "gradient", blocks, w, x, scale, grad, mask, dw, *w.shape, len(x), 0
        )
    return dx, dw


def interval(lower: Tensor, upper: Tensor, w: Tensor) -> tuple[Tensor, Tensor]:
    low, high = lower.new_empty(len(lower), len(w)), lower.new_empty(len(lower), len(w))
    _over_pairs(distance_program(math.inf), "interval", lower, w, lower, upper, w, low, high)
    return low, high


def ranked_sum(a: Tensor, c: Tensor, w: Tensor, coefficients: Tensor) -> Tensor:
    y = a.new_empty(len(a), len(w))
    _over_pairs(ranked_program(len(coefficients)), "ranked_sum", a, w, a, c, w, coefficients, y)
    return y


def ranking(a: Tensor, c: Tensor, w: Tensor, k: int) -> Tensor:
    index = a.new_empty(k, len(a), len(w), dtype=torch.int32)
    _over_pairs(ranked_program(k), "ranking", a, w, a, c, w, index)
    return index


def permute_groups(x: Tensor, values: Tensor, inverse: bool) -> Tensor:
    out, (count, size, inner) = torch.empty_like(values), x.shape
    name, blocks = f"permute_{8 * x.element_size()}", -(-count * inner // THREADS**2)
    runtime.launch(groups_program(size), name, blocks, x, values, out, count, inner, int(inverse))
    return out
