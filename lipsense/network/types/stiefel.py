"""The layers of orthogonal networks. All but the roll are standard layers once trained."""

from torch import nn

from lipsense import layers
from lipsense.layers.stiefel import StiefelLayer
from lipsense.network.families import Rearrangement
from lipsense.network.registry import rewrites
from lipsense.network.types.linear import convolution, dense
from lipsense.network.types.rectifiers import prelu
from lipsense.network.types.signals import convolution_1d


class RollChannels(Rearrangement):
    module = layers.RollChannels


@rewrites(layers.StiefelLinear, layers.StiefelConv1d, layers.StiefelConv2d)
def _stiefel(layer: StiefelLayer) -> list[nn.Module]:
    bias, size = layer.bias - layer.weight @ layer.running_mean, layer.kernel_size
    if not layer.axes:
        return [dense(layer.weight, bias)]
    kernel = layer.weight.unflatten(1, (-1, *[size] * layer.axes))
    return [(convolution_1d if layer.axes == 1 else convolution)(kernel, bias, size)]


@rewrites(layers.HalfAbs)
def _half_abs(layer: layers.HalfAbs) -> list[nn.Module]:
    return [prelu(layer.slopes)]
