"""Imports auto_LiRPA, supplying what its 0.3 release misses in today's NumPy and torch."""

import contextlib
import functools
import importlib
import importlib.util
import io
import logging
import sys
import types
import warnings
from collections.abc import Iterator
from typing import Any
from unittest import mock

import numpy as np
import torch

from lipsense.errors import InputError

INSTALL = "pip install appdirs ninja && pip install --no-deps auto_LiRPA==0.3"


def _supply_missing_names() -> None:
    if importlib.util.find_spec("numpy.lib.arraysetops") is None:
        module = sys.modules["numpy.lib.arraysetops"] = types.ModuleType("numpy.lib.arraysetops")
        vars(module).update(isin=np.isin, __spec__=importlib.util.spec_from_loader("", None))
    helper = importlib.import_module("torch.onnx.symbolic_helper")
    vars(helper).setdefault("_set_opset_version", lambda version: None)
    if not hasattr(torch._C.Node, "__getitem__"):
        torch._C.Node.__getitem__ = lambda node, key: getattr(node, node.kindOf(key))(key)  # type: ignore[method-assign]


def _is_not_about_cuda(record: logging.LogRecord) -> bool:
    return "No CUDA runtime" not in record.getMessage()  # nothing here builds an extension


def _free_the_slopes(relu: Any) -> None:
    """alpha-CROWN's slopes start at 0 or 1, where `clamp` has no gradient in torch 2.14, so they
    would never move. Any slope in [0, 1] is sound: keep them just inside."""
    mask = relu._relu_mask_alpha

    def masked(lower: Any, upper: Any, one: Any, other: Any, *args: Any, **named: Any) -> Any:
        # The slopes are float32, in which 1 - 2e-9 is 1.
        inside = (None if s is None else s.double() * (1 - 2e-9) + 1e-9 for s in (one, other))
        return mask(lower, upper, *inside, *args, **named)

    relu._relu_mask_alpha = staticmethod(masked)


@contextlib.contextmanager
def quietly() -> Iterator[None]:
    """Hide auto_LiRPA's progress notes, and the deprecation notices that it draws from torch."""
    with warnings.catch_warnings(record=True), contextlib.redirect_stdout(io.StringIO()):
        warnings.simplefilter("ignore")
        yield


@contextlib.contextmanager
def working_in(dtype: torch.dtype) -> Iterator[None]:
    """Surrounds each call of auto_LiRPA, which makes its own tensors in the default dtype."""
    before = torch.get_default_dtype()
    torch.set_default_dtype(dtype)
    try:
        with quietly():
            yield
    except torch.OutOfMemoryError:
        raise
    except (AssertionError, IndexError, NotImplementedError, RuntimeError) as error:
        if any(words in str(error) for words in ("allocate memory", "out of memory", "bad_alloc")):
            raise MemoryError("out of memory while bounding the network") from error
        raise InputError(f"auto_LiRPA failed on this network: {error!r}") from error
    finally:
        torch.set_default_dtype(before)


def backward_from(graph: Any, node: Any, rows: Any, index: Any) -> Any:
    """CROWN's bounds on the neurons `index` of a node. The releases order the first two apart."""
    first = (rows, node) if auto_lirpa().__version__ == "0.3" else (node, rows)
    return graph.backward_general(*first, unstable_idx=index)[:2]


@functools.cache
def auto_lirpa() -> Any:
    depth, handlers = sys.getrecursionlimit(), logging.root.handlers[:]
    logging.getLogger("torch.utils.cpp_extension").addFilter(_is_not_about_cuda)
    try:
        # It decorates functions with torch.jit.script, which torch 2.16 lacks. They run as written.
        with quietly(), mock.patch.object(torch.jit, "script", lambda plain: plain, create=True):
            _supply_missing_names()
            library = importlib.import_module("auto_LiRPA")
    except ModuleNotFoundError as error:
        raise InputError(f"{error.name} is not installed. Run: {INSTALL}") from None
    finally:  # the import changes both for the whole process
        sys.setrecursionlimit(depth)
        logging.root.handlers[:] = handlers
    if library.__version__ == "0.3":
        members = library.BoundedModule._named_members
        library.BoundedModule._named_members = lambda *args, remove_duplicate=True, **named: (
            members(*args, **named)
        )
    _free_the_slopes(library.bound_ops.BoundRelu)
    return library
