"""Traces a module, and reads its graph as layers in a row, with sums and concatenations."""

import contextlib
import copy
import functools
import itertools
import operator
from collections.abc import Callable, Iterator
from typing import Any
from unittest import mock

import torch
from torch import Tensor, fx, nn
from torch.nn.utils import parametrize

from lipsense import layers
from lipsense.errors import InputError
from lipsense.network import freeze
from lipsense.network.conversion.operations import (
    ARITHMETIC,
    COPIES,
    JOINS,
    RESHAPES,
    SHAPED,
    SHAPES,
    SOFTMAXES,
    arithmetic,
    reshape,
)
from lipsense.network.frozen import located
from lipsense.network.registry import FUNCTIONS, REWRITES, TYPES, full_name

UNTRACEABLE = AssertionError, LookupError, NameError, RuntimeError, TypeError, ValueError
_MOST_STEPS = 10_000  # paths that cross are read once for each way through them


class _Root(nn.Module):
    """Holds the module, and those that it calls without holding them, as `Compose` does."""

    def __init__(self, model: nn.Module) -> None:
        super().__init__()
        self.model = model

    def forward(self, x: Tensor) -> Tensor:
        return self.model(x)


class _Proxy(fx.Proxy):
    """Records `a += b` as what it is; fx would write a + b, and hide that `a` changed."""

    def _in_place(self, function: Callable[..., Any], other: Any) -> fx.Proxy:
        return self.tracer.create_proxy("call_function", function, (self, other), {})

    __iadd__ = functools.partialmethod(_in_place, operator.iadd)
    __isub__ = functools.partialmethod(_in_place, operator.isub)
    __imul__ = functools.partialmethod(_in_place, operator.imul)
    __itruediv__ = functools.partialmethod(_in_place, operator.itruediv)


def _length(value: Any, built_in: Callable[[Any], int] = len) -> Any:
    """`len`, which Python would not let a proxy answer with another proxy."""
    if isinstance(value, _Proxy):
        return value.tracer.create_proxy("call_function", built_in, (value,), {})
    return built_in(value)


class _Tracer(fx.Tracer):
    def proxy(self, node: fx.Node) -> fx.Proxy:
        return _Proxy(node, self)

    def is_leaf_module(self, m: nn.Module, module_qualified_name: str) -> bool:
        kind = parametrize.type_before_parametrizations(m)
        if kind in (nn.Sequential, nn.DataParallel):
            return False
        torchs = kind.__module__.startswith(("torch.nn", "torch.ao.nn"))
        return torchs or kind in TYPES or full_name(kind) in REWRITES

    def call_module(self, m: nn.Module, forward: Any, args: Any, kwargs: Any) -> Any:
        forward = m.module if type(m) is nn.DataParallel else forward
        try:
            return super().call_module(m, forward, args, kwargs)
        except UNTRACEABLE as error:
            root, _, name = self.path_of_module(m).partition(".")
            if isinstance(error, InputError) or root != "model" or not name:
                raise
            raise InputError(f"layer {name}: in {type(m).__name__}, {error}") from None

    def path_of_module(self, mod: nn.Module) -> str:
        try:
            return super().path_of_module(mod)
        except NameError:
            if mod.state_dict():  # it may be drawn afresh at each call, or still be training
                raise InputError(f"{type(mod).__name__} must be a submodule") from None
            self.root.add_module(name := f"loose{len(self.root._modules)}", mod)
            return name


class Graph(fx.Interpreter):
    """A traced module, run once so that every shape and constant is known."""

    def __init__(self, module: nn.Module, x: Tensor) -> None:
        root = _Root(module)
        with mock.patch("builtins.len", _length):
            graph = _Tracer().trace(root)
        super().__init__(root, False, graph=graph)
        self._steps = itertools.count()
        self.extra_traceback, self.live = False, set[fx.Node]()
        self._versions: dict[fx.Node, int] = {}
        self.run(x.clone())
        nodes = list(self.graph.nodes)
        self.first, self.last = nodes[0], nodes[-1].args[0]
        for node in nodes[:-1]:  # the tensors that depend on the input's values
            if node is self.first or (self.inputs(node) and isinstance(self.env[node], Tensor)):
                self.live.add(node)
            elif self.inputs(node) and self.called(node) not in SHAPES:
                with self._located(node):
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

    def as_layers(self) -> list[nn.Module]:
        self._reuse_concatenations()
        return self.between(self.first, self.last)

    def replay(self, x: Tensor) -> Tensor:
        """The trace on another batch, with the same refusals of changes in place."""
        other = copy.copy(self)
        other._versions = {}
        return other.run(x)

    def refuse_batch_sizes(self) -> None:
        """Only a reshape may read the number of samples."""
        sizes, counts = set[fx.Node](), set[fx.Node]()  # shapes that start with it, and the rest
        for node in self.graph.nodes:
            name, given, value = self.called(node), node.all_input_nodes, self.env[node]
            counted = any(each in sizes | counts for each in given)
            if node in self.live:
                if counted and name not in RESHAPES:
                    raise InputError(f"{name} makes a sample's scores depend on its batch's size")
            elif self.inputs(node) and isinstance(value, torch.Size):
                sizes.add(node)
            elif self.inputs(node):
                args, named = self.fetch_args_kwargs_from_env(node)
                dim = named.get("dim", args[-1]) % args[0].ndim if name == "size" else None
                if name in ("len", "numel") or dim == 0 or counted:
                    counts.add(node)
            elif name == "getitem" and given == [node.args[0]] and given[0] in sizes:
                dims = range(len(self.env[given[0]]))[node.args[1]]
                if dims == 0 or (isinstance(dims, range) and 0 in dims):
                    (sizes if isinstance(dims, range) and dims[0] == 0 else counts).add(node)
            elif counted:
                counts.add(node)

    def _reuse_concatenations(self) -> None:
        """Reads cat(a, b, c) as cat(cat(a, b), c) where that exists, so dense blocks are chains."""
        seen: dict[tuple[Any, ...], fx.Node] = {}
        for node in self.graph.nodes:
            if node in self.live and self.called(node) in JOINS:
                parts, dim = self._concatenated(node)
                if earlier := seen.get((dim, *parts[:-1])):
                    node.args, node.kwargs = ([earlier, parts[-1]], dim), {}
                seen[(dim, *parts)] = node

    def _concatenated(self, node: fx.Node) -> tuple[list[fx.Node], int]:
        given: dict[str, Any] = dict(
            zip(("tensors", "dim"), node.args, strict=False), **node.kwargs
        )
        parts, dim = given.pop("tensors"), given.pop("dim", given.pop("axis", 0))
        if given or not all(part in self.live for part in parts):
            with self._located(node):
                raise InputError("cat may only join tensors that depend on the input")
        return list(parts), self.env.get(dim, dim) % self.env[node].ndim

    @contextlib.contextmanager
    def _located(self, node: fx.Node) -> Iterator[None]:
        """Starts a refusal with the qualified name and the class of the submodule at fault."""
        stack = node.meta["nn_module_stack"].values()
        *_, (name, owner) = (each for each in stack if each[0].startswith("model"))
        with located(name.partition(".")[2]):
            try:
                yield
            except InputError as error:
                if node.op == "call_module" or name == "model":
                    raise
                raise InputError(f"in {owner.__name__}, {error}") from None

    def _harmless(self, node: fx.Node) -> bool:
        """Whether any change that it makes to another tensor would be noticed."""
        ours_or_torchs = node.op == "call_module" or "." not in self.called(node)
        return ours_or_torchs and self.called(node) not in ("getattr", "apply")

    def run_node(self, n: fx.Node) -> Any:
        """Refuses a read of a tensor that has since changed in place, through any view of it."""
        if any(map(self._changed, n.all_input_nodes)):
            raise InputError(f"{self.called(n)} reads a tensor that was changed in place")
        if isinstance(value := super().run_node(n), Tensor):
            self._versions[n] = value._version
        return value

    def _changed(self, node: fx.Node) -> bool:
        return node in self._versions and self.env[node]._version != self._versions[node]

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
        """The layers from `start` to `end`. Paths may fork, if a sum or a cat joins them again."""
        found: list[nn.Module] = []
        while end is not start:
            if next(self._steps) > _MOST_STEPS:
                raise InputError("its paths cross too often")
            fork, name = self._fork(end), self.called(end)
            operands: list[Any] = []
            fx.node.map_arg((end.args, end.kwargs), operands.append)
            operands = [each for each in operands if each in self.live]
            paths = [nn.Sequential(*self.between(fork, each)) for each in operands]
            with self._located(end):
                if name in JOINS:
                    step: list[nn.Module] = [layers.Concat(paths, self._concatenated(end)[1])]
                elif len(operands) == 1:
                    step = self._layers(end, fork)
                elif name in ("add", "sub") and len(end.args) == 2 and not end.kwargs:
                    paths[1].extend([layers.Affine(-1.0)] * (name == "sub"))
                    step = [layers.Residual(*paths)]
                else:
                    raise InputError(f"{name} joins paths, which only a + b, a - b and cat may do")
            found, end = step + found, fork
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
        if any(self._changed(each) for each in node.all_input_nodes if each is not source):
            raise InputError(f"{name} reads a tensor that is later changed in place")
        if name in ARITHMETIC and len(args) == 2 and not named and before == after:
            leads = node.args[0] is source
            return arithmetic(ARITHMETIC[name], args[leads], self.env[source], leads)
        if node.args[:1] == (source,):
            same_dtype = self.env[node].dtype == self.env[source].dtype
            if name in RESHAPES and before[0] == after[0] and same_dtype:
                return reshape(after)
            if name in COPIES and same_dtype:
                return []
            if name in SHAPED:
                return SHAPED[name](before, after, *args[1:], **named)
            if name in FUNCTIONS:
                return list(freeze(FUNCTIONS[name](*args[1:], **named)))
        raise InputError(f"the operation {name} has no known bound here")
