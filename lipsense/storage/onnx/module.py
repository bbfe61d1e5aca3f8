"""An imported graph as a torch module, and the shapes of data that it takes."""

import math
from collections.abc import Callable, Sequence

import torch
from torch import Tensor, nn

from lipsense.errors import InputError
from lipsense.model import Classifier
from lipsense.network.conversion import read_module
from lipsense.storage.onnx.precision import RuntimePrecision

Shape = tuple[int, ...]


class Call(nn.Module):
    def __init__(self, function: Callable[..., Tensor]) -> None:
        super().__init__()
        self.function = function

    def forward(self, *inputs: Tensor) -> Tensor:
        return self.function(*inputs)


class Steps(nn.Module):
    """Modules in order. Value 0 is the input, and value i is the result of the i-th module."""

    def __init__(self) -> None:
        super().__init__()
        self.sources: list[list[int]] = []  # the values that each module reads
        self.result = 0

    def forward(self, x: Tensor) -> Tensor:
        values = [x]
        for step, sources in zip(self.children(), self.sources, strict=True):
            values.append(step(*(values[index] for index in sources)))
        return values[self.result]


def _long_axes(shape: Shape) -> Shape:
    return tuple(size for size in shape if size != 1)


class OnnxModule(nn.Module):
    """The user's network. It takes every shape of sample whose values have one obvious order."""

    def __init__(self, steps: Steps, shape: Shape, dtype: torch.dtype) -> None:
        super().__init__()
        self.steps, self.shape, self.dtype = steps, shape, dtype

    def _for_shape(self, shape: Shape) -> nn.Module:
        """Axes of size 1 may differ, a vector may be a grey image's rows, and colour may come
        first. A flat colour image is refused, since both of its orders are common."""
        given, wanted = _long_axes(shape), _long_axes(self.shape)
        if shape == self.shape:
            return self.steps
        rows = {len(given), len(wanted)} == {1, 2} and math.prod(given) == math.prod(wanted)
        if given == wanted or (rows and min(*given, *wanted) > 4):  # 3 or 4 could be colours
            return nn.Sequential(Call(lambda x: x.reshape(-1, *self.shape)), self.steps)
        if len(shape) == 3 and shape[0] in (3, 4) and (*shape[1:], shape[0]) == self.shape:
            return nn.Sequential(Call(lambda x: x.permute(0, 2, 3, 1)), self.steps)
        raise InputError(f"the model takes samples of shape {list(self.shape)}, not {list(shape)}")

    def forward(self, x: Tensor) -> Tensor:
        return self._for_shape(tuple(x.shape[1:]))(x.to(self.dtype))

    def classifier(self, shape: Sequence[int] | None = None) -> Classifier:
        """For samples of this shape. Without one, a model of vectors flattens whatever it gets."""
        flat = shape is None and len(_long_axes(self.shape)) < 2
        shape = (math.prod(self.shape),) if flat else tuple(shape or self.shape)
        x = torch.rand(3, *shape, dtype=self.dtype, generator=torch.Generator().manual_seed(0))
        module = self._for_shape(shape)
        try:
            network, precision = read_module(module, x)
        except InputError as error:  # a step is named after its node
            cause = str(error).partition(": ")[2] or error
            raise InputError(f"cannot bound the ONNX graph: {cause}") from None
        model = Classifier(
            nn.Sequential(nn.Flatten(), network) if flat else network,
            input_shape=None if flat else shape,
            precision=RuntimePrecision.of_network(network, precision),
        )
        model.check_weights()
        return model.eval()
