"""Traces a module, and reads its graph as layers in a row and sums of two paths."""

import functools
import operator
from collections.abc import Callable
from typing import Any

from torch import Tensor, fx, nn

from lipsense import layers
from lipsense.errors import InputError
from lipsense.network import freeze
from lipsense.network.conversion.operations import (
    ARITHMETIC,
    RESHAPES,
    SHAPES,
    SOFTMAXES,
    affine,
    averages_pixels,
)
from lipsense.network.registry import FUNCTIONS


class _Proxy(fx.Proxy):
    """Records `a += b` as what it is; fx would write a + b, and hide that `a` changed."""

    def _in_place(self, function: Callable[..., Any], other: Any) -> fx.Proxy:
        return self.tracer.create_proxy("call_function", function, (self, other), {})

    __iadd__ = functools.partialmethod(_in_place, operator.iadd)
    __isub__ = functools.partialmethod(_in_place, operator.isub)
    __imul__ = functools.partialmethod(_in_place, operator.imul)
    __itruediv__ = functools.partialmethod(_in_place, operator.itruediv)


class _Tracer(fx.Tracer):
    def proxy(self, node: fx.Node) -> fx.Proxy:
        return _Proxy(node, self)

    def is_leaf_module(self, m: nn.Module, module_qualified_name: str) -> bool:
        ours = type(m).__module__.startswith(layers.__name__)
        return ours or super().is_leaf_module(m, module_qualified_name)


class Graph(fx.Interpreter):
    """A traced module, run once so that every shape and constant is known."""

    def __init__(self, module: nn.Module, x: Tensor) -> None:
        super().__init__(module, False, graph=_Tracer().trace(module))
        self.extra_traceback, self.live = False, set[fx.Node]()
        self._versions: dict[fx.Node, int] = {}
        self.run(x.clone())
        nodes = list(self.graph.nodes)
        self.first, self.last = nodes[0], nodes[-1].args[0]
        for node in nodes[:-1]:  # the tensors that depend on the input's values
            if node is self.first or (self.inputs(node) and isinstance(self.env[node], Tensor)):
                self.live.add(node)
            elif self.inputs(node) and self.called(node) not in SHAPES:
                raise InputError(f"the operation {self.called(node)} has no known bound here")
        if not isinstance(self.last, fx.Node) or self.last not in self.live:
            raise InputError("it must return one tensor of class scores")
        self.dtypes = {self.env[node].dtype for node in self.live}
        self.ending: str | None = None  # a last softmax or sigmoid, which `between` leaves off
        for node in reversed(nodes[:-1]):  # a module may keep a value that its scores do not use
            if node in self.live and node is not self.last and not self.users(node):
                if not self._harmless(node):
                    raise InputError(f"{self.called(node)} has a result that no layer reads")
                self.live.remove(node)

    def _harmless(self, node: fx.Node) -> bool:
        """Whether any change that it makes to another tensor would be noticed."""
        ours_or_torchs = node.op == "call_module" or "." not in self.called(node)
        return ours_or_torchs and self.called(node) not in ("getattr", "apply")

    def run_node(self, n: fx.Node) -> Any:
        """Refuses a read of a tensor that has since changed in place, through any view of it."""
        for source in filter(self._versions.__contains__, n.all_input_nodes):
            if self.env[source]._version != self._versions[source]:
                raise InputError(f"{self.called(n)} reads a tensor that was changed in place")
        if isinstance(value := super().run_node(n), Tensor):
            self._versions[n] = value._version
        return value

    def inputs(self, node: fx.Node) -> list[fx.Node]:
        return [each for each in node.all_input_nodes if each in self.live]

    def users(self, node: fx.Node) -> list[fx.Node]:
        return [each for each in node.users if each in self.live]

    def called(self, node: fx.Node) -> str:
        if node.op == "call_module":
            return type(self.submodules[node.target]).__name__
        if node.op == "call_function":
            home = getattr(node.target, "__module__", None) or ""
            if home.partition(".")[0] not in ("torch", "builtins", operator.add.__module__):
                return f"{home}.{node.name}"
        name = getattr(node.target, "__name__", str(node.target)).removesuffix("_")
        return name[1:] if name in ("iadd", "isub", "imul", "itruediv") else name

    def between(self, start: fx.Node, end: fx.Node) -> list[nn.Module]:
        """The layers from `start` to `end`. Paths may fork, if a sum joins them again."""
        found: list[nn.Module] = []
        while end is not start:
            inputs = self.inputs(end)
            if (
                len(inputs) == 2
                and self.called(end) == "add"
                and len(end.args) == 2
                and not end.kwargs
            ):
                fork = self._fork(end)
                paths = (nn.Sequential(*self.between(fork, each)) for each in inputs)
                found, end = [layers.Residual(*paths), *found], fork
            elif len(inputs) == 1:
                try:
                    found, end = [*self._layers(end, inputs[0]), *found], inputs[0]
                except InputError as error:
                    *_, (_, owner) = end.meta["nn_module_stack"].values()
                    raise InputError(f"in {owner.__name__}, {error}") from None
            else:
                raise InputError(f"{self.called(end)} joins paths, which only a + b may do")
            if len(found) > 10_000:
                raise InputError("its paths cross too often")
        return found

    def _fork(self, join: fx.Node) -> fx.Node:
        """The last node that every path to `join` passes through."""
        frontier = set(self.inputs(join))
        while len(frontier) > 1:
            frontier.remove(latest := max(frontier))
            frontier.update(self.inputs(latest))
        return frontier.pop()

    def _ends(self, node: fx.Node) -> bool:
        """Whether only reshapes follow it."""
        if node is self.last:
            return True
        first, *others = self.users(node)
        return not others and self.called(first).lower() in RESHAPES and self._ends(first)

    def _layers(self, node: fx.Node, source: fx.Node) -> list[nn.Module]:
        name, before, after = self.called(node), self.env[source].shape, self.env[node].shape
        args, named = self.fetch_args_kwargs_from_env(node)
        module = self.submodules[node.target] if node.op == "call_module" else None
        if name in SOFTMAXES and self._ends(node) and len(after) == 2:
            dim = module.dim if module else named.get("dim", (*args, None)[1])
            if dim in (1, -1, None) and after[1] > 1:  # it keeps the order of the classes
                self.ending = SOFTMAXES[name]
                return []
        if self._ends(node) and name.lower() == "sigmoid":  # one logit decides at 0, not at 1/2
            self.ending = "sigmoid"
            return []
        if module is not None:
            return list(freeze(module))
        if name in RESHAPES and before[0] == after[0] and self.env[node].is_floating_point():
            shape = tuple(after[1:]) or (1,)
            return [nn.Flatten(), *[nn.Unflatten(1, shape)] * (len(shape) > 1)]
        if name in ARITHMETIC and len(args) == 2 and not named and before == after:
            return [
                affine(
                    ARITHMETIC[name], node.args, args, source, (*before, 1)[: max(len(before), 2)]
                )
            ]
        if name == "mean" and len(before) == 4 and averages_pixels(args[1:], named):
            return [nn.AdaptiveAvgPool2d(1), *[nn.Flatten()] * (len(after) == 2)]
        if name in FUNCTIONS and node.args[:1] == (source,):
            return list(freeze(FUNCTIONS[name](*args[1:], **named)))
        raise InputError(f"the operation {name} has no known bound here")
