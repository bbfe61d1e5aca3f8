"""What lipsense knows of each type of layer. The files in `types/` fill this registry."""

from collections.abc import Callable, Iterable
from dataclasses import dataclass
from typing import Any, ClassVar

from torch import Tensor, nn

from lipsense.errors import InputError, UnknownLayerError
from lipsense.network.lipschitz import LipschitzBound
from lipsense.network.precision import Precision

Box = tuple[Tensor, Tensor]
Rewrite = Callable[[Any], Iterable[nn.Module]]

TYPES: dict[type, "LayerType"] = {}  # types match exactly, since a subclass may compute anything
REWRITES: dict[str, Rewrite] = {}  # by a class's full name, so that its library need not load
FUNCTIONS: dict[str, Callable[..., nn.Module]] = {}  # by the name of a function or tensor method


@dataclass(frozen=True)
class Site:
    """Where a layer stands in a network that is being rewritten for auto_LiRPA."""

    x: Tensor  # an empty float64 batch of its input
    rectified: bool  # whether that input is never negative
    paths: list[nn.Sequential]  # the networks inside the layer, rewritten already


class LayerType:
    """One description of a layer: how it is stored, run and bounded.

    A subclass that sets `module` is registered. A bound that it leaves out is refused.
    """

    module: ClassVar[type[nn.Module]]
    settings: ClassVar[tuple[str, ...]] = ()  # the constructor arguments that a model file stores
    branches: ClassVar[tuple[str, ...]] = ()  # those that are networks themselves
    limits: ClassVar[dict[str, int]] = {}  # the largest value that a file may give a setting
    multiplies: ClassVar[bool] = False  # whether torch may run it as a TF32 matrix product

    def __init_subclass__(cls) -> None:
        if "module" in vars(cls):
            TYPES[cls.module] = cls()

    def freeze(self, layer: Any) -> nn.Module:
        """The layer in eval mode, changing nothing in place. It shares the weights."""
        if getattr(layer, "inplace", False):
            return self.module(**settings_of(layer))
        return layer

    def build(self, arguments: dict[str, Any], tensors: dict[str, Tensor]) -> nn.Module:
        """A layer that can take these stored tensors."""
        return self.module(**arguments)

    def paths(self, layer: Any, x: Tensor) -> list[tuple[nn.Sequential, Tensor]]:
        """Each network inside the layer, with its input."""
        return []

    def run(self, layer: Any, x: Tensor) -> Tensor:
        """The layer as it is certified."""
        return layer(x.double())

    def surrogate(self, layer: Any, x: Tensor, p: float) -> Tensor:
        """Nearly `run`, but quicker, and with gradients that suit an attack."""
        return layer(x)

    def export(self, layer: Any, x: Tensor) -> Tensor:
        """`run`, in standard torch operators alone."""
        return self.run(layer, x)

    def gain(self, layer: Any, x: Tensor, outputs: int) -> LipschitzBound:
        """The Lipschitz constants on inputs shaped like x."""
        raise self.lacks("proven Lipschitz constant")

    def interval(self, layer: Any, lower: Tensor, upper: Tensor) -> Box:
        """A box around `run(x)`, rounding included, for every lower <= x <= upper."""
        raise self.lacks("interval rule")

    def lirpa(self, layer: Any, site: Site) -> list[nn.Module]:
        """The same function in `lipsense.network.blocks`, which auto_LiRPA can bound.

        If the layer rounds, the last block's terms must be at least as large as its own.
        """
        raise self.lacks("linear bounds")

    def roundings(self, layer: Any, x: Tensor) -> float:
        """How many times a term of an output can be rounded. It is 0 for an exact layer."""
        raise self.lacks("bound on its rounding")

    def terms(self, layer: Any, size: Tensor) -> Tensor:
        """For each output, the sum of its terms' magnitudes when |x| <= size."""
        raise self.lacks("bound on its rounding")

    def headroom(self, layer: Any, x: Tensor) -> float:
        """How many times its `terms` a value on the way to an output can be."""
        return 1.0

    def relative_error(self, layer: Any, x: Tensor, precision: Precision) -> float:
        """A computed output is within this share of its `terms` of the exact one."""
        return precision.relative(self.roundings(layer, x), self.multiplies)

    def rounding_error(self, layer: Any, size: Tensor, precision: Precision) -> Tensor | None:
        """How far a user's module can be from `run` when |x| <= size. None if it is the same.

        It is NaN where the module's sums could overflow.
        """
        if not (roundings := self.roundings(layer, size)):
            return None
        terms, share = self.terms(layer, size), self.relative_error(layer, size, precision)
        error = terms * share + roundings * precision.underflow
        peak = (terms + error) * self.headroom(layer, size)
        return error.where(peak < precision.limits.max, float("nan"))

    def enclose(self, layer: Any, lower: Tensor, upper: Tensor, precision: Precision) -> Box:
        """`interval`, widened to hold what a user's module computes."""
        low, high = self.interval(layer, lower, upper)
        if precision.dtype is None:
            return low, high
        error = self.rounding_error(layer, upper.maximum(-lower).double(), precision)
        return (low, high) if error is None else (low - error, high + error)

    def lacks(self, rule: str) -> InputError:
        return InputError(f"the layer {self.module.__name__} has no {rule}")


def type_of(layer: nn.Module) -> LayerType:
    if type(layer) not in TYPES:
        raise UnknownLayerError(f"cannot bound the layer {type(layer).__name__}")
    return TYPES[type(layer)]


def full_name(kind: type) -> str:
    return f"{kind.__module__}.{kind.__qualname__}"


def rewrites(*kinds: type | str) -> Callable[[Rewrite], Rewrite]:
    """Registers a function from a module of these classes to known layers that compute the same."""

    def register(rewrite: Rewrite) -> Rewrite:
        REWRITES.update({k if isinstance(k, str) else full_name(k): rewrite for k in kinds})
        return rewrite

    return register


def function[Factory: Callable[..., nn.Module]](*names: str) -> Callable[[Factory], Factory]:
    """Registers the layer that stands for a torch function, made from its other arguments."""

    def register(factory: Factory) -> Factory:
        FUNCTIONS.update(dict.fromkeys(names, factory))
        return factory

    return register


def settings_of(layer: nn.Module, kind: type | None = None) -> dict[str, Any]:
    return {name: getattr(layer, name) for name in TYPES[kind or type(layer)].settings}


def run_layer(layer: nn.Module, x: Tensor) -> Tensor:
    return type_of(layer).run(layer, x)


def pair(size: int | tuple[int, ...]) -> tuple[int, int]:
    """A layer's setting, for the height and the width."""
    return (size, size) if isinstance(size, int) else (size[0], size[-1])
