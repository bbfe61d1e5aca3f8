"""`smooth`: standard randomised smoothing of any classifier (Cohen, Rosenfeld and Kolter, 2019)."""

import contextlib
from dataclasses import replace

import torch
from torch import Tensor, nn

from lipsense.errors import InputError
from lipsense.layers import MajorityVote, Smoothed
from lipsense.layers.smoothed import MAX_DRAWS, Untraced
from lipsense.model import Classifier, check_range, check_shape
from lipsense.network.conversion import convert
from lipsense.network.frozen import copy_of

DRAWS = 100_000


@torch.inference_mode(False)
def smooth(
    module: nn.Module, x: Tensor, sigma: float, *, draws: int = DRAWS, confidence: float = 0.999
) -> Classifier:
    """The classifier whose answer is the one that `module` gives most often under Gaussian noise.

    `module` gives a logit or a probability for each class, and may hold any layers. The result runs
    a copy of it in eval mode, on inputs shaped like the batch x. `sigma` is the noise's standard
    deviation, in x's units. A certificate takes `draws` noisy copies of its sample.
    """
    check_shape(x, None, None)
    x = module.filled(x) if isinstance(module, Classifier) else x
    check_range(x, None)
    if not len(x) or not isinstance(draws, int) or draws > MAX_DRAWS:
        raise InputError(f"smoothing needs an example, and a whole number of draws to {MAX_DRAWS}")
    if any(isinstance(layer, Smoothed) for layer in module.modules()):
        raise InputError("the model is smoothed already")
    vote = MajorityVote(Untraced(copy_of(module)), sigma, samples=draws, confidence=confidence)
    vote.check_base(x)
    model = Classifier(vote, input_shape=x.shape[1:])
    if isinstance(module, Classifier):
        model.domain, model.classes, model.metadata = module.domain, module.classes, module.metadata
    else:
        with contextlib.suppress(InputError):  # only known layers can be saved
            model.network[0].base = convert(module, x)
    model.metadata = replace(model.metadata, certifier="smoothing")
    return model


def is_storable(model: Classifier) -> bool:
    """Whether a model file can hold it."""
    return not any(isinstance(layer, Untraced) for layer in model.modules())
