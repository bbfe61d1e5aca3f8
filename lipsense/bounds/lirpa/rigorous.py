"""Makes auto_LiRPA's bounds hold in floating point, sample by sample, within a memory budget.

Each node gets a `slack` that covers every rounding error made at it. Interval passes widen by it,
and backward passes give up |coefficients| . slack. docs/lirpa.md has the argument.
"""

import functools
import math
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor, nn

from lipsense.bounds.lirpa.compat import backward_from
from lipsense.bounds.lirpa.cost import Cost, chunk_values
from lipsense.bounds.lirpa.relaxation import Relaxation
from lipsense.bounds.scaling import scaling_error
from lipsense.errors import InputError
from lipsense.network import blocks, run
from lipsense.specification import ROUNDOFF
from lipsense.threat import per_sample

Box = tuple[Tensor, Tensor]
_UNDERFLOW, _OVERFLOW = 1e-140, 1e300
_POINT = 1e-100  # a narrower interval is not worth tightening


@dataclass
class Memo:
    """What is known of each node, by name, for one batch and its budgets."""

    boxes: dict[str, Box] = field(default_factory=dict)
    slack: dict[str, Box] = field(default_factory=dict)  # for each neuron, and for underflow
    tightened: set[str] = field(default_factory=set)


class Rigorous(Relaxation):
    """The relaxation of a lowered network. With `tune_hidden`, alpha-CROWN also tunes the bounds
    of hidden neurons."""

    def __init__(
        self, preprocessing: nn.Sequential, body: nn.Sequential, *arguments: Any, **options: Any
    ) -> None:
        self.cost: Cost = options.pop("cost")
        self.tune_hidden, self.patches = options.pop("tune_hidden"), options["patches"]
        super().__init__(
            preprocessing, body, *arguments, sparse_intermediate_bounds=False, **options
        )
        self.memo, self.method, self.kinds = Memo(), "", self.library.bound_ops
        self.input = self.graph[self.graph.input_name[0]]
        nodes = [node for node in self.graph._modules.values() if node.inputs]
        # No sum has more terms than the largest tensor has values, or than there are nodes.
        terms = max(math.prod(node.output_shape[1:]) for node in [self.input, *nodes]) + len(nodes)
        self.rounding = 8 * (terms + 16) * ROUNDOFF
        self.underflow = terms * self.precision.underflow
        for node in nodes:
            block = self._block(node, body)
            magnitude = self._magnitude_rule(node, block)
            # The model's own error, which lowering notes on the last block of each layer.
            node.share = getattr(block, "share", 0.0)
            if isinstance(node, self.kinds.BoundAdd):
                node.share = self.precision.relative(1)
            node.interval_propagate = functools.partial(
                self._interval, node, node.interval_propagate, magnitude
            )
            if magnitude is not None:
                node.bound_backward = functools.partial(self._backward, node, node.bound_backward)
        self.graph.compute_intermediate_bounds = functools.partial(
            self._intermediate, self.graph.compute_intermediate_bounds
        )

    def _is_affine(self, node: Any) -> bool:
        return isinstance(node, self.kinds.BoundLinear | self.kinds.BoundConv)

    def _is_ball(self, node: Any) -> bool:
        return node is self.input and self.threat.norm == "l2"

    def _block(self, node: Any, body: nn.Sequential) -> Any:
        if self._is_affine(node):
            return body.get_submodule(node.inputs[1].ori_name.removesuffix(".weight"))
        return getattr(node, "block", None)

    def _magnitude_rule(self, node: Any, block: Any) -> Callable[..., Tensor] | None:
        """From bounds on |inputs| to the sum of |terms| of each output. None if nothing rounds."""
        if self._is_affine(node):
            weight, bias = block.weight.abs(), getattr(block, "bias_magnitude", block.bias.abs())
            return lambda x: node.forward(x, weight, bias)
        if isinstance(node, self.kinds.BoundAdd):
            return torch.add
        if isinstance(node, self.kinds.BoundRelu):
            return torch.positive
        if isinstance(block, blocks.Sparse):
            return block.magnitude
        if isinstance(block, blocks.Smooth):
            return lambda x: 1 + block.offset + 3 * block.slope * x
        if isinstance(block, blocks.Reshape | blocks.Increasing):
            return None
        raise InputError(f"the rounding of auto_LiRPA's {type(node).__name__} is not known")

    def radius(self, x: Tensor, eps: Tensor) -> Tensor:
        """[batch, 1]: each sample's l2 budget after the preprocessing, its rounding included."""
        terms, share = scaling_error(self.preprocessing, x, self.precision)
        error = (terms.flatten(1).norm(dim=1) + 1e-150) * (2 * share)  # squares may underflow
        return (eps * self.stretch * (1 + 2 * share) + error)[:, None]

    def _enclose(self, node: Any, box: Any) -> Box:
        """auto_LiRPA gives an l2 ball's centre as the input's interval."""
        if not self._is_ball(node):
            return box
        reach = per_sample(node.perturbation.eps, box[0])
        return box[0] - reach, box[0] + reach

    def _interval(self, node: Any, plain: Any, magnitude: Any, *inputs: Any, **named: Any) -> Box:
        """A node's interval rule, widened by its slack."""
        boxes = [self._enclose(*pair) for pair in zip(node.inputs, inputs, strict=True)]
        if self._is_affine(node):
            boxes = boxes[:1]
            if isinstance(node, self.kinds.BoundConv) and self._is_ball(node.inputs[0]):
                centre = node.forward(*(value for value, _ in inputs))  # its own rule takes one eps
                reach = (self.input.perturbation.eps * inputs[1][0].flatten(1).norm(dim=1))[
                    ..., None, None
                ]
                lower, upper = centre - reach, centre + reach
            else:
                lower, upper = plain(*inputs, **named)
        else:
            lower, upper = plain(*boxes)
        if magnitude is None:
            return lower, upper
        sizes = [low.abs().maximum(high.abs()) for low, high in boxes]
        size = magnitude(*sizes)
        largest = torch.stack([part.flatten(1).amax(1) for part in [size, *sizes]]).sum(0)
        floor = ((1 + largest) * _UNDERFLOW).where(largest < _OVERFLOW, torch.inf)
        slack = size * (self.rounding + node.share) + per_sample(floor + self.underflow, size)
        self.memo.slack[node.name] = slack, floor
        if isinstance(node, self.kinds.BoundRelu):  # only its lines round
            return lower, upper
        if (matrix := named.get("C")) is not None:
            slack = (matrix.abs() @ slack[..., None])[..., 0] + floor[:, None]
        return lower - slack, upper + slack

    def _box(self, node: Any) -> Any:
        """The node's interval, from the tightest that are known of the nodes before it."""
        if not node.inputs:
            return node.interval
        if node.name not in self.memo.boxes:
            with torch.no_grad():
                self.memo.boxes[node.name] = node.interval_propagate(*map(self._box, node.inputs))
        return self.memo.boxes[node.name]

    def _backward(self, node: Any, plain: Any, *arguments: Any, **named: Any) -> Any:
        """A node's backward rule, with its slack taken from the offsets."""
        if node.name not in self.memo.slack:
            self._box(node)
        slack, floor = self.memo.slack[node.name]

        def loss(rows: Any) -> Tensor:
            if isinstance(rows, Tensor):
                sizes = rows.detach().abs().flatten(2).transpose(0, 1)
                return (sizes @ slack.flatten(1)[..., None])[..., 0].T + floor
            if isinstance(rows, self.library.patches.Patches) and not rows.identity:
                total = rows.patches.detach().abs().sum((2, 3, 4))
                return total * slack.flatten(1).amax(1) + floor
            return floor  # no rows, or those of an identity, for which `_tighten` pays

        coefficients, lower, upper = plain(*arguments, **named)
        if arguments[0] is not None:
            lower = lower - loss(arguments[0])
        if arguments[1] is not None:
            upper = upper + loss(arguments[1])
        return coefficients, lower, upper

    def _rows(self, node: Any, index: Tensor, like: Tensor) -> tuple[Any, Any]:
        """The rows of the identity that pick some neurons, and auto_LiRPA's index of those."""
        batch, *shape = like.shape
        if isinstance(node, self.kinds.BoundLinear):
            one_hot = self.library.utils.OneHotC
            return one_hot([batch, len(index), *shape], like.device, index, None), index
        if not self.patches or like.ndim != 4:
            rows = like.new_zeros(len(index), math.prod(shape)).scatter_(1, index[:, None], 1)
            return rows.view(-1, *shape).expand(batch, -1, *shape), index
        places, size = torch.unravel_index(index, shape), [len(index), batch, shape[0], 1, 1]
        where = {"shape": size, "unstable_idx": places, "output_shape": like.shape}
        if isinstance(node, self.kinds.BoundConv):
            return self.library.patches.Patches(identity=1, **where), places
        rows = torch.eye(shape[0]).to(like)[places[0]][:, None, :, None, None].expand(size)
        return self.library.patches.Patches(rows, **where), places

    def _tighten(self, node: Any, box: Box, tuning: bool) -> Box:
        """CROWN's bounds where a sample's own interval leaves the next activation bent."""
        lower, upper = box
        wanted = upper - lower > _POINT
        smooth = any(isinstance(self.graph[n], self.smooth) for n in node.output_name)
        if not smooth:
            wanted &= (lower < 0) & (upper > 0)
        index = wanted.flatten(1).any(0).nonzero()[:, 0]
        if not len(index):
            return lower, upper
        values = self.cost.patch_values if lower.ndim == 4 else self.cost.values
        parts = [index] if tuning else index.split(chunk_values(lower) // (len(lower) * values) + 1)
        found = [backward_from(self.graph, node, *self._rows(node, p, lower)) for p in parts]
        slack = self.memo.slack.get(node.name, [0.0])[0]
        ends = []
        for sign, old, new in zip((1, -1), (lower, upper), zip(*found, strict=True), strict=True):
            joined = torch.cat([part.reshape(len(old), -1) for part in new], 1)
            end = sign * old.flatten(1).index_copy(1, index, joined).view_as(old) - slack
            if tuning or smooth:  # the better value, with the gradient of the new one
                end = end.detach().maximum(sign * old) + (end - end.detach())
            ends.append((sign * end).where(wanted, old))
        return ends[0], ends[1]

    @property
    def smooth(self) -> type:
        return self.graph.custom_ops["lipsense::Smooth"]

    def _intermediate(self, plain: Any, node: Any, prior_checked: bool = False) -> None:
        """Replaces auto_LiRPA's choice of hidden bounds, which depends on the whole batch."""
        if not node.inputs or "IBP" in self.method:
            plain(node, prior_checked)
            return
        box, first = self._box(node), node.name not in self.memo.tightened
        exact = self._is_affine(node) and node.inputs[0] is self.input
        if not exact and not isinstance(node, self.kinds.BoundRelu | self.smooth):
            if first:
                box = self.memo.boxes[node.name] = self._tighten(node, box, tuning=False)
                self.memo.tightened.add(node.name)
            elif self.tune_hidden and self.method != "CROWN":
                box = self._tighten(node, box, tuning=True)
        node.lower, node.upper = node.interval = box[0].clone(), box[1].clone()

    def lower_given(
        self, memo: Memo, x: Tensor, eps: Tensor, matrix: Tensor, method: str
    ) -> Tensor:
        """`lower`, which reuses and extends what `memo` knows of these samples and budgets."""
        self.memo, self.method = memo, method
        with torch.set_grad_enabled(method == "CROWN-Optimized"):
            return self.lower(x, eps, matrix, method).detach()

    @torch.no_grad()
    def planes(self, x: Tensor, eps: Tensor) -> tuple[Tensor, Tensor]:
        """CROWN's planes under and over the logits, in raw units.

        Slopes are [2, batch, logits, inputs], and offsets [2, batch, logits].
        """
        self.memo, self.method = Memo(), "CROWN"
        first, last = self.graph.input_name[0], self.graph.output_name[0]
        wanted = {"return_A": True, "needed_A_dict": {last: [first]}, "bound_upper": True}
        found = self.compute(x, eps, method="CROWN", **wanted)[2][last][first]
        slopes = torch.stack([found["lA"], found["uA"]]).flatten(3)
        shift, one = (run(self.preprocessing, x[:1] * 0 + v).flatten() for v in (0, 1))
        offsets = torch.stack([found["lbias"], found["ubias"]]) + slopes @ shift.to(slopes)
        return slopes * (one - shift), offsets
