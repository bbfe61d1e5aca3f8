"""CuPy kernels for contiguous float32 tensors. `lipkernels.reference` defines each function."""

import math

import torch
from torch import Tensor

from lipkernels.cuda import runtime, skipping
from lipkernels.cuda.runtime import THREADS, Program

_TILES, _ENOUGH_TILES = (4, 2), 200


def _levels(p: float) -> int:
    return 0 if math.isinf(p) else int(math.log2(p))


def distance_program(p: float, rows: int, columns: int) -> Program:
    """With the largest tiles that still fill a card, for an output of this shape."""
    programs = [Program("distance.cu", each, ("LEVELS", _levels(p))) for each in _TILES]
    return next((it for it in programs if it.tiles(rows, columns) >= _ENOUGH_TILES), programs[-1])


def ranked_program(k: int) -> Program:
    """Deeper stacks leave registers for fewer outputs."""
    return Program("ranked.cu", 4 if k <= 2 else 2 if k <= 12 else 1, ("RANKS", k))


def groups_program(size: int) -> Program:
    return Program("groups.cu", 1, ("SIZE", size))


def _over_pairs(
    program: Program,
    name: str,
    inputs: tuple[Tensor, ...],
    w: Tensor,
    *args: Tensor | None,
    instructions: int,
    ratio: float | None = None,
) -> None:
    """Run the kernel that skips pairs if it may pay, then the dense one on the tiles it left."""
    x, todo = inputs[0], None
    sizes = len(x), *w.shape
    if most := skipping.longest_list(x, w, instructions, 1 if ratio is None else ratio):
        todo, ratios = skipping.flags(x, len(w)), [] if ratio is None else [x.new_full((1,), ratio)]
        given = *skipping.transposed(x, inputs[-1]), *ratios, w, *args
        runtime.launch(program, "sparse_" + name, len(w), *given, todo, *sizes, most)
    runtime.launch(program, name, program.tiles(len(x), len(w)), *inputs, w, *args, todo, *sizes)


def distance(x: Tensor, w: Tensor, p: float, mask: Tensor | None, tolerance: float) -> Tensor:
    y, cost = x.new_empty(len(x), len(w)), 2 if math.isinf(p) else 4 + _levels(p)
    ratio = tolerance ** (1 / p)  # 1 at p = infinity
    program = distance_program(p, *y.shape)
    _over_pairs(program, "distance", (x,), w, mask, y, instructions=cost, ratio=ratio)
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
    dx, dw = torch.empty_like(x), torch.empty_like(w)
    of_x, of_w = distance_program(p, *x.shape), distance_program(p, *w.shape)
    ratio, cost, todo_x, todo_w = tolerance ** (1 / p), 4 + 3 * _levels(p) // 2, None, None
    most = skipping.longest_list(x, w, cost, ratio)
    turned = [scale.T.contiguous(), grad.T.contiguous()] if need_w or most else []
    if most:
        samples, _, ends = skipping.transposed(x, x)
        cuts = ratio / turned[0].amax(1)
        cuts += turned[1].sum(1) * 0  # a gradient that is not finite keeps every input
        given, sizes = (samples, ends, w, *turned, cuts, mask), (len(x), *w.shape)
        if need_x:
            todo_x = skipping.flags(x, x.shape[1])
            neurons = skipping.longest_list(x, w, cost, ratio, len(w))
            runtime.launch(
                of_x, "sparse_gradient", x.shape[1], *given, dx, todo_x, *sizes, neurons, 1
            )
        if need_w:
            todo_w = skipping.flags(x, len(w))
            runtime.launch(
                of_w, "sparse_gradient", len(w), *given, dw.zero_(), todo_w, *sizes, most, 0
            )
    if need_x:
        arguments = x, w, scale, grad, mask, dx, todo_x, *x.shape, len(w), 1
        runtime.launch(of_x, "gradient", of_x.tiles(*x.shape), *arguments)
    if need_w:
        arguments = w, x, *turned, mask, dw, todo_w, *w.shape, len(x), 0
        runtime.launch(of_w, "gradient", of_w.tiles(*w.shape), *arguments)
    return dx, dw


def interval(lower: Tensor, upper: Tensor, w: Tensor) -> tuple[Tensor, Tensor]:
    low, high = lower.new_empty(len(lower), len(w)), lower.new_empty(len(lower), len(w))
    program = distance_program(math.inf, *low.shape)
    _over_pairs(program, "interval", (lower, upper), w, low, high, instructions=3)
    return low, high


def ranked_sum(a: Tensor, c: Tensor, w: Tensor, coefficients: Tensor) -> Tensor:
    y, k = a.new_empty(len(a), len(w)), len(coefficients)
    _over_pairs(ranked_program(k), "ranked_sum", (a, c), w, coefficients, y, instructions=5 + k)
    return y


def ranking(a: Tensor, c: Tensor, w: Tensor, k: int) -> Tensor:
    index = a.new_empty(k, len(a), len(w), dtype=torch.int32)
    _over_pairs(ranked_program(k), "ranking", (a, c), w, index, instructions=4 + 3 * k)
    return index


def permute_groups(x: Tensor, values: Tensor, inverse: bool) -> Tensor:
    out, (count, size, inner) = torch.empty_like(values), x.shape
    name, blocks = f"permute_{8 * x.element_size()}", -(-count * inner // THREADS**2)
    runtime.launch(groups_program(size), name, blocks, x, values, out, count, inner, int(inverse))
    return out
