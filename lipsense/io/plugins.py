"""The user's own code, which is imported only where the user names it."""

import pkgutil
import re
from pathlib import Path
from typing import Any

import safetensors.torch
import torch
from torch import nn

from lipsense.errors import InputError

_CHECKPOINT_KEYS = ("state_dict", "model_state_dict", "model")
_WRAPPERS = re.compile(r"(?<![^.])(module|_orig_mod)\.")


def is_reference(text: str) -> bool:
    """Whether this is `package.module:name`, and not a file."""
    return bool(re.fullmatch(r"[\w.]+:[\w.]+", text)) and not Path(text).exists()


def resolve(reference: str, role: str) -> Any:
    try:
        return pkgutil.resolve_name(re.sub(r"\.py:", ":", reference))
    except (ImportError, AttributeError, ValueError, SyntaxError) as error:
        raise InputError(f"cannot import the {role} {reference}: {error}") from None


def _checkpoint(path: Path) -> Any:
    if not path.is_file():
        raise InputError(f"there are no weights at {path}")
    try:
        if path.suffix == ".safetensors":
            return safetensors.torch.load_file(path)
        return torch.load(path, "cpu", weights_only=True)  # tensors and plain containers alone
    except Exception:
        raise InputError(
            f"{path} must hold only tensors; write it with torch.save(model.state_dict(), path)"
        ) from None


def _state_dict(path: Path, module: nn.Module) -> dict[Any, Any]:
    """The weights in a file, bare or in a training checkpoint, under the module's own names.

    DataParallel and torch.compile put a prefix on each name, in the file or in the module.
    """
    state = _checkpoint(path)
    if isinstance(state, dict):
        inner = [key for key in _CHECKPOINT_KEYS if isinstance(state.get(key), dict)]
        if len(inner) > 1:
            raise InputError(f"{path} holds weights under {' and '.join(inner)}; keep one")
        state = state[inner[0]] if inner else state
    if not isinstance(state, dict) or not all(isinstance(key, str) for key in state):
        raise InputError(f"{path} holds no state dict")
    names = {_WRAPPERS.sub("", name): name for name in module.state_dict()}
    renamed = {names.get(_WRAPPERS.sub("", key), key): value for key, value in state.items()}
    return renamed if len(renamed) == len(state) and renamed.keys() != state.keys() else state


def user_module(reference: str, weights: Path | None, role: str) -> nn.Module:
    """A module, or a factory that takes no argument, in eval mode and with these weights."""
    found = resolve(reference, role)
    if isinstance(found, type) and not weights:
        raise InputError(f"{reference} is a class, so it starts untrained; give its --weights")
    try:
        with torch.random.fork_rng():
            torch.manual_seed(0)
            module = found if isinstance(found, nn.Module) else found()
    except TypeError as error:
        raise InputError(f"{reference} must be a module, or make one unaided: {error}") from None
    if not isinstance(module, nn.Module):
        raise InputError(f"{reference} gives a {type(module).__name__}, not a torch module")
    if weights:
        state = _state_dict(weights, module)
        try:
            module.load_state_dict(state)
        except (RuntimeError, TypeError, AttributeError) as error:
            raise InputError(
                f"{weights} does not fit: {' '.join(str(error).split())[:300]}"
            ) from None
    return module.eval()
