"""Turns an ordinary module, with its own `forward`, into a sequence of known layers."""

import copy

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from lipsense.conversion.graph import Graph
from lipsense.errors import InputError
from lipsense.network import freeze, refuse_hooks, run

_CHECKED = 32  # inputs on which the result must agree with the module
_TOLERANCE = 1e-3


def _decisive(scores: Tensor, original: Tensor) -> list[Tensor]:
    """The converted scores under each ending that conversion leaves off."""
    endings = scores, scores.softmax(1), F.log_softmax(scores, 1), scores.sigmoid()
    return [each.reshape(original.shape) for each in endings if each.numel() == original.numel()]


@torch.inference_mode(False)  # inference tensors do not count their changes
@torch.no_grad()
def convert(module: nn.Module, x: Tensor) -> nn.Sequential:
    """What `module` computes in eval mode on inputs shaped like the batch x, as known layers.

    A last softmax or sigmoid is left off. The result is checked against the module on x.
    """
    name = type(module).__name__
    for part in module.modules():
        refuse_hooks(part)
    module, x = copy.deepcopy(module).eval(), x[:_CHECKED]
    like = next(module.parameters(), x)
    # An odd batch size keeps the batch apart from the other dimensions.
    x = torch.cat([x, torch.zeros(1, *x.shape[1:]).to(x)] * 3)[: max(len(x), 3) | 1].to(like.dtype)
    try:
        with torch.autocast(x.device.type, enabled=False):
            original, fewer = module(x.clone()), module(x[:2].clone())
            graph = Graph(nn.Sequential(module), x)
        network = freeze(nn.Sequential(*graph.between(graph.first, graph.last)))
        endings = _decisive(run(network, x), original)
    except torch.OutOfMemoryError:
        raise
    except (AssertionError, LookupError, RuntimeError, TypeError, ValueError) as error:
        raise InputError(f"cannot convert {name}: {str(error).partition(chr(10))[0]}") from None
    tolerance = _TOLERANCE * original.abs().max()
    if fewer.shape != original[:2].shape or (fewer - original[:2]).abs().max() > tolerance:
        raise InputError(
            f"cannot convert {name}: a sample's scores depend on the rest of its batch"
        )
    if not any(bool(((each - original).abs() <= tolerance).all()) for each in endings):
        raise InputError(f"cannot convert {name}: its traced layers give other scores than it does")
    return network
