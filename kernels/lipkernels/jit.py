"""Compiles functions with Numba, and caches them on disk wherever a folder can be written."""

import contextlib
import hashlib
from collections.abc import Callable
from pathlib import Path
from types import FunctionType
from typing import Any

import numba


def compiler(*sources: str, **options: Any) -> Callable[[Any], Any]:
    """`numba.njit(**options)`, for functions that also compile in code from the files `sources`.

    Numba keys its cache on a function's name and its own file alone. So the name gets a digest of
    the options and of those other files.
    """
    contents = b"".join(Path(source).read_bytes() for source in sources)
    digest = hashlib.sha256(repr(options).encode() + contents).hexdigest()[:12]

    def decorate(function: Any) -> Any:
        renamed = FunctionType(function.__code__, function.__globals__)
        renamed.__qualname__ = f"{function.__name__}_{digest}"
        with contextlib.suppress(RuntimeError):  # no cache folder can be written
            return numba.njit(cache=True, error_model="numpy", **options)(renamed)
        return numba.njit(error_model="numpy", **options)(renamed)

    return decorate
