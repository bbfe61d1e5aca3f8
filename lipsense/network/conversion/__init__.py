"""Turns an ordinary module, with its own `forward`, into a sequence of known layers."""

import contextlib

import torch
from torch import Tensor, nn

from lipsense.errors import InputError, UnknownLayerError
from lipsense.layers import Smoothed
from lipsense.network import freeze, refuse_hooks, run
from lipsense.network.conversion.fingerprint import digest_of, fingerprint
from lipsense.network.conversion.graph import UNTRACEABLE, Graph
from lipsense.network.frozen import copy_of, located
from lipsense.network.precision import ENDINGS, OWN, Precision

_CHECKED = 32  # inputs on which the result must agree with the module
_TOLERANCE = 1e-3


def convert(module: nn.Module, x: Tensor) -> nn.Sequential:
    """What `module` computes in eval mode on inputs shaped like the batch x, as known layers.

    A last softmax or sigmoid is left off. The result is checked against the module on x.
    """
    return _traced(module, x)[0]


def read_module(module: nn.Module, x: Tensor) -> tuple[nn.Sequential, Precision]:
    """A module's known layers, and the arithmetic in which it runs on inputs like x."""
    dtypes, ending = {x.dtype, *(p.dtype for p in module.parameters())}, None
    try:
        network = freeze(module)
    except UnknownLayerError:
        network, graph = _traced(module, x)
        dtypes, ending = dtypes | graph.dtypes, graph.ending
    if any(isinstance(layer, Smoothed) for layer in network):
        return network, OWN  # its certificate is about the votes that the module itself casts
    squashed = ending is None and len(network) and isinstance(network[-1], nn.Sigmoid)
    if squashed and run(network, x[:1]).shape[-1] > 1:
        network, ending = network[:-1], "sigmoid"
    floating = {dtype for dtype in dtypes if dtype.is_floating_point}
    return network, Precision.of_module(network, floating, x.device, ending)


def _random_state(device: torch.device) -> Tensor:
    on_gpu = [torch.cuda.get_rng_state(device)] if device.type == "cuda" else []
    return torch.cat([torch.get_rng_state(), *on_gpu])


@torch.inference_mode(False)  # inference tensors do not count their changes
@torch.no_grad()
def _traced(module: nn.Module, x: Tensor) -> tuple[nn.Sequential, Graph]:
    name = type(module).__name__
    for place, part in module.named_modules():
        with located(place):
            refuse_hooks(part)
    module, x = copy_of(module), x[:_CHECKED]
    for part in module.modules():
        if type(part) is nn.DataParallel:
            part.device_ids = []  # it then calls its module directly
    like = next(module.parameters(), x)
    # An odd batch size keeps the batch apart from the other dimensions.
    x = torch.cat([x, torch.zeros(1, *x.shape[1:]).to(x)] * 3)[: max(len(x), 3) | 1].to(like.dtype)
    try:
        with torch.autocast(x.device.type, enabled=False):
            return _checked_trace(module, x)
    except torch.OutOfMemoryError:
        raise
    except UNTRACEABLE as error:
        raise InputError(f"cannot convert {name}: {str(error).partition(chr(10))[0]}") from None


def _checked_trace(module: nn.Module, x: Tensor) -> tuple[nn.Sequential, Graph]:
    """Tracing runs `forward` on stand-ins, so a module may do something else with real tensors."""
    generators, buffers = _random_state(x.device), digest_of(list(module.buffers()))
    original, real = fingerprint(module, x)
    if not isinstance(original, Tensor):
        raise InputError("it must return one tensor of class scores")
    runs, fewer = [(x, False, real)], [module(x[:2].clone())]
    with contextlib.suppress(*UNTRACEABLE):  # some modules cannot take a lone sample
        alone, real = fingerprint(module, x[:1])
        runs.append((x[:1], False, real))
        fewer.append(alone.reshape(original[:1].shape))
    with contextlib.suppress(RuntimeError):  # and some cannot run with gradients
        runs.append((x, True, fingerprint(module, x, grad=True)[1]))
    if buffers != digest_of(list(module.buffers())):
        raise InputError("running it changes its buffers, even in eval mode")
    graph = Graph(module, x)
    faithful = all(fingerprint(graph.replay, batch, grad)[1] == real for batch, grad, real in runs)
    network = freeze(nn.Sequential(*graph.as_layers()))
    scores = run(network, x)
    scores = ENDINGS[graph.ending](scores) if graph.ending else scores

    if not torch.equal(generators, _random_state(x.device)):
        raise InputError("it draws random numbers, even in eval mode")
    share = max(_TOLERANCE, *(8 * torch.finfo(d).eps for d in graph.dtypes if d.is_floating_point))
    tolerance = share * original.abs().max()
    for part in fewer:
        expected = original[: len(part)]
        if part.shape != expected.shape or (part - expected).abs().max() > tolerance:
            raise InputError("a sample's scores depend on the rest of its batch")
    same_size = scores.numel() == original.numel()
    if not (same_size and ((scores.flatten() - original.flatten()).abs() <= tolerance).all()):
        raise InputError("its traced layers give other scores than it does")
    if not faithful:
        raise InputError(
            "it runs other operations than its trace shows, as happens with autocast, `.data`, "
            "a test of a tensor's type or of the gradient mode, `try`, or state that is kept "
            "between calls"
        )
    graph.refuse_batch_sizes()
    return network, graph
