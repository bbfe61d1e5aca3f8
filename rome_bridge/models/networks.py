"""The paper's residual networks: the semantic encoder and the base classifier."""

from collections.abc import Sequence

import torch
from torch import Tensor, nn

from lipsense.layers import Affine, Residual
from rome_bridge.channel import normalise_power

Stages = Sequence[Sequence[int]]  # (channels, blocks, stride) of each stage


class Part(nn.Module):
    """A module that a model file rebuilds from the constructor arguments named in `stored`.

    Each of them is kept as the attribute of the same name.
    """

    stored: tuple[str, ...] = ()


def convolution(inputs: int, outputs: int, size: int = 3, stride: int = 1) -> list[nn.Module]:
    layer = nn.Conv2d(inputs, outputs, size, stride, size // 2, bias=False)
    return [layer, nn.BatchNorm2d(outputs)]


def _projection(inputs: int, outputs: int, stride: int) -> list[nn.Module]:
    """On AVX2, torch 2.14 gives a strided 1 x 1 convolution of under 8 channels wrong gradients
    in the channels-last layout, and corrupts memory. A pool of one pixel takes the stride there."""
    if stride > 1 and inputs < 8:
        mix, normalise = convolution(inputs, outputs, 1)
        return [mix, nn.AvgPool2d(1, stride), normalise]
    return convolution(inputs, outputs, 1, stride)


def residual_blocks(inputs: int, stages: Stages) -> list[Residual]:
    """The stages' residual blocks, without the ReLU that must follow each."""
    if sum(blocks for _, blocks, _ in stages) > 100:
        raise ValueError("a network may have at most 100 residual blocks")
    result = []
    for outputs, blocks, first_stride in stages:
        for stride in [first_stride] + [1] * (blocks - 1):
            first, second = convolution(inputs, outputs, 3, stride), convolution(outputs, outputs)
            same = (inputs, stride) == (outputs, 1)
            shortcut = [] if same else _projection(inputs, outputs, stride)
            branch = nn.Sequential(*first, nn.ReLU(), *second)
            result.append(Residual(branch, nn.Sequential(*shortcut)))
            inputs = outputs
    return result


def pooled_features(inputs: int, width: int, blocks: int) -> nn.Sequential:
    """Residual blocks, the first of stride 2, then each channel's mean."""
    network = nn.Sequential()
    for block in residual_blocks(inputs, [(width, blocks, 2)]):
        network.extend([block, nn.ReLU()])
    return network.extend([nn.AdaptiveAvgPool2d(1), nn.Flatten()])


class Encoder(Part):
    """Images in [0, 1] -> symbols of unit mean power in each sample."""

    stored = ("channels", "mean", "std", "stem", "stages", "rectified")

    def __init__(
        self,
        channels: int,
        mean: float,
        std: float,
        stem: int,
        stages: Stages,
        rectified: bool = True,
    ) -> None:
        super().__init__()
        self.channels, self.mean, self.std = channels, mean, std
        self.stem, self.stages, self.rectified = stem, stages, rectified
        self.network = nn.Sequential(Affine.normalise(mean, std), *convolution(channels, stem))
        for block in residual_blocks(stem, stages):
            self.network.extend([nn.ReLU(), block])
        if rectified:
            self.network.append(nn.ReLU())

    def forward(self, images: Tensor) -> Tensor:
        return normalise_power(self.network(images.contiguous(memory_format=torch.channels_last)))


class ResNet(Part):
    """The paper's base classifier, while it trains. `Classifier(resnet.network)` freezes it."""

    stored = ("channels", "width", "classes")

    def __init__(self, channels: int, width: int, classes: int) -> None:
        super().__init__()
        self.channels, self.width, self.classes = channels, width, classes
        self.network = pooled_features(channels, width, 2).append(nn.Linear(width, classes))

    def forward(self, signal: Tensor) -> Tensor:
        return self.network(signal.contiguous(memory_format=torch.channels_last)).float()


class Baseline(Part):
    """The undefended system: an encoder and the classifier G0, trained end to end."""

    stored = ("encoder", "classifier")

    def __init__(self, encoder: Part, classifier: ResNet) -> None:
        super().__init__()
        self.encoder, self.classifier = encoder, classifier


class DecidingEncoder(Part):
    """An encoder that ends in a bottleneck of class probabilities, which mix learned codewords.

    With no `sharpness` it sends the likeliest class's codeword.
    """

    stored = ("baseline", "shape", "sharpness")

    def __init__(self, baseline: Baseline, shape: Sequence[int], sharpness: float | None) -> None:
        super().__init__()
        self.baseline, self.shape, self.sharpness = baseline, shape, sharpness
        self.codebook = nn.Embedding(baseline.classifier.classes, torch.Size(shape).numel())

    def forward(self, images: Tensor) -> Tensor:
        return self.send(self.logits(images))

    def logits(self, images: Tensor) -> Tensor:
        return self.baseline.classifier(self.baseline.encoder(images))

    def send(self, logits: Tensor) -> Tensor:
        if self.sharpness is None:
            signal = self.codebook(logits.argmax(1))
        else:
            signal = (logits * self.sharpness).softmax(1) @ self.codebook.weight
        return normalise_power(signal.view(-1, *self.shape))
