"""Dense and convolutional layers that train under a norm constraint.

`plain()` gives the standard torch layer with the same output. Certificates measure that layer's
weights afresh, so they do not rely on a constraint having been met exactly.
"""

from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from lipsense.errors import InputError


def _parameter(values: Tensor) -> nn.Parameter:
    # With one input channel, channels-last strides count as contiguous, yet sum in another order.
    values = values.detach().contiguous().view(-1).view(values.shape)
    return nn.Parameter(values.clone() if values.is_inference() else values)


def filled(layer: nn.Linear | nn.Conv2d, weight: Tensor, bias: Tensor | None) -> nn.Module:
    """Give a layer that was built on the meta device these values."""
    layer.weight, layer.bias = _parameter(weight), None if bias is None else _parameter(bias)
    return layer


class _OrthonormalRows(torch.autograd.Function):
    """Q of W = L Q, by Cholesky factorisation of the Gram. Its gradient has a short closed form."""

    @staticmethod
    def forward(ctx: Any, weight: Tensor) -> Tensor:
        gram = weight @ weight.T
        gram.diagonal().mul_(1 + 1e-4).add_(1e-12)  # keeps it definite
        factor, failure = torch.linalg.cholesky_ex(gram)  # raising on it would stall a GPU
        factor.diagonal().masked_fill_(failure != 0, torch.nan)
        rows = torch.linalg.solve_triangular(factor.T, weight.T, upper=True, left=False).T
        ctx.save_for_backward(factor, rows)
        return rows

    @staticmethod
    @torch.autograd.function.once_differentiable
    def backward(ctx: Any, grad: Tensor) -> Tensor:
        factor, rows = ctx.saved_tensors
        overlap = grad @ rows.T
        pull = grad.addmm(overlap.tril() + overlap.tril(-1).T, rows, alpha=-1)
        return torch.linalg.solve_triangular(factor, pull.T, upper=False, left=False).T


def _orthogonal(weight: Tensor) -> Tensor:
    """Orthonormal rows or columns, whichever are fewer."""
    if weight.shape[0] > weight.shape[1]:
        return _orthogonal(weight.T).T
    return _OrthonormalRows.apply(weight)


class ConstrainedLinear(nn.Module):
    def __init__(self, in_features: int, out_features: int) -> None:
        super().__init__()
        self.weight = nn.Parameter(nn.init.orthogonal_(torch.empty(out_features, in_features)))
        self.bias = nn.Parameter(torch.zeros(out_features))

    def matrix(self) -> Tensor:
        raise NotImplementedError

    def forward(self, x: Tensor) -> Tensor:
        return F.linear(x, self.matrix(), self.bias)

    def plain(self) -> nn.Module:
        outputs, inputs = self.weight.shape
        return filled(nn.Linear(inputs, outputs, device="meta"), self.matrix(), self.bias)


class RowL1Linear(ConstrainedLinear):
    """A dense layer whose rows have unit l1 norm: 1-Lipschitz in l-infinity.

    The weights are a signed cube of the parameters. That favours the sparse rows which such a
    layer needs to pass a signal on undiminished.
    """

    def __init__(self, in_features: int, out_features: int) -> None:
        super().__init__(in_features, out_features)
        with torch.no_grad():
            self.weight.normal_(0, 0.3 * in_features ** (-1 / 3))
            picks = torch.randperm(max(in_features, out_features))[:out_features] % in_features
            self.weight[torch.arange(out_features), picks] = 1

    def matrix(self) -> Tensor:
        return F.normalize(self.weight * self.weight.square(), p=1, dim=1)


class OrthogonalLinear(ConstrainedLinear):
    """A dense layer with orthonormal rows or columns: 1-Lipschitz in l2."""

    def matrix(self) -> Tensor:
        return _orthogonal(self.weight)


class ConstrainedConv2d(nn.Module):
    def __init__(self, inputs: int, outputs: int, size: int, stride: int, padding: int) -> None:
        super().__init__()
        self.stride, self.padding = stride, padding
        self.weight = nn.Parameter(nn.init.orthogonal_(torch.empty(outputs, inputs, size, size)))
        self.bias = nn.Parameter(torch.zeros(outputs))

    def kernel(self) -> Tensor:
        raise NotImplementedError

    def forward(self, x: Tensor) -> Tensor:
        return F.conv2d(x, self.kernel(), self.bias, self.stride, self.padding)

    def plain(self) -> nn.Module:
        outputs, inputs, size, _ = self.weight.shape
        layer = nn.Conv2d(inputs, outputs, size, self.stride, self.padding, device="meta")
        return filled(layer, self.kernel(), self.bias)


class RowL1Conv2d(ConstrainedConv2d):
    """A convolution whose filters have unit l1 norm: 1-Lipschitz in l-infinity.

    The weights are a signed square of the parameters, which favours sparse filters.
    """

    def __init__(
        self,
        in_channels: int,
        out_channels: int,
        kernel_size: int,
        stride: int = 1,
        padding: int = 0,
    ) -> None:
        super().__init__(in_channels, out_channels, kernel_size, stride, padding)
        nn.init.normal_(self.weight)

    def kernel(self) -> Tensor:
        squares = self.weight * self.weight.abs()
        return F.normalize(squares.flatten(1), p=1, dim=1).view(squares.shape)

    def forward(self, x: Tensor) -> Tensor:
        # Max-pooling, which usually follows, is several times faster with the channels last.
        return super().forward(x.contiguous(memory_format=torch.channels_last))


class OrthogonalConv2d(ConstrainedConv2d):
    """An orthogonal map of each patch, at a stride equal to the patch size: 1-Lipschitz in l2."""

    def __init__(self, in_channels: int, out_channels: int, kernel_size: int) -> None:
        super().__init__(in_channels, out_channels, kernel_size, kernel_size, 0)

    def kernel(self) -> Tensor:
        return _orthogonal(self.weight.flatten(1)).reshape(self.weight.shape)


class AOLConv2d(ConstrainedConv2d):
    """An almost-orthogonal convolution that keeps the image's size: 1-Lipschitz in l2.

    Each input channel is divided by the root of its absolute row sum in the layer's Gram matrix
    (Prach and Lampert, 2022).
    """

    def __init__(self, in_channels: int, out_channels: int, kernel_size: int = 3) -> None:
        if kernel_size % 2 == 0:
            raise InputError(f"AOLConv2d needs an odd kernel size, got {kernel_size}")
        super().__init__(in_channels, out_channels, kernel_size, 1, kernel_size // 2)
        nn.init.zeros_(self.weight)  # an orthogonal centre tap loses nothing to the rescaling
        with torch.no_grad():
            centre = nn.init.orthogonal_(torch.empty(out_channels, in_channels))
            self.weight[:, :, self.padding, self.padding] = centre

    def kernel(self) -> Tensor:
        by_input = self.weight.transpose(0, 1)
        gram = F.conv2d(by_input, by_input, padding=2 * self.padding)
        return self.weight * (gram.abs().sum((1, 2, 3)) + 1e-12).rsqrt()[:, None, None]
