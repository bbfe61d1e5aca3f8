"""Digests of the code behind a run, so that a changed program never continues an earlier run."""

import ast
import contextlib
import functools
import importlib.util
import inspect
import sys
import sysconfig
from collections.abc import Iterator
from importlib.machinery import ModuleSpec, PathFinder
from pathlib import Path

from lipsense.backends import BACKENDS
from lipsense.io.files import digest
from lipsense.io.plugins import is_reference

_OURS = ("lipkernels", "lipsense", "rome_bridge")
_SOURCES = (".py", ".cu", ".cuh", ".lark", ".mln")


def _specs(name: str) -> Iterator[tuple[str, ModuleSpec]]:
    """The packages above a module and then the module, as far as they exist. Nothing is run."""
    name, *rest = name.split(".")
    with contextlib.suppress(ImportError, ValueError):
        spec = importlib.util.find_spec(name)
        while spec:
            yield name, spec
            if not rest:
                return
            name = f"{name}.{rest[0]}"
            spec = PathFinder.find_spec(rest.pop(0), list(spec.submodule_search_locations or ()))


@functools.cache
def own_code() -> str:
    """The digest of our packages' source. It is read once, as the modules are."""
    roots = [Path(str(spec.origin)).parent for name in _OURS for _, spec in _specs(name)]
    paths = (path for root in roots for path in sorted(root.rglob("[!.]*")))
    return digest(*(path.read_bytes() for path in paths if path.suffix in _SOURCES))


def _imports(name: str, path: Path) -> Iterator[str]:
    """Names that may be modules which this one uses, if only inside a function."""
    for value in list(getattr(sys.modules.get(name), "__dict__", {}).values()):
        if inspect.ismodule(value):  # it may have been imported by a computed name
            yield value.__name__
    package = name if path.stem == "__init__" else name.rpartition(".")[0]
    with contextlib.suppress(SyntaxError, ValueError, ImportError):  # such as a compiled module
        for node in ast.walk(ast.parse(path.read_bytes())):
            if isinstance(node, ast.Import):
                yield from (alias.name for alias in node.names)
            elif isinstance(node, ast.ImportFrom):
                base = importlib.util.resolve_name("." * node.level + (node.module or ""), package)
                yield from (f"{base}.{alias.name}" for alias in node.names)


def _is_library(path: Path) -> bool:
    installed = {"site-packages", "dist-packages"} & set(path.parts)
    return bool(installed) or path.is_relative_to(sysconfig.get_path("stdlib"))


def user_code(choice: object) -> str | None:
    """The digest of the module that a `module:name` option or a registered backend names, with the
    modules of its package and the local modules that it imports. None for any other choice."""
    if not is_reference(reference := BACKENDS.get(str(choice), str(choice))):
        return None
    waiting, found = [reference.partition(":")[0].removesuffix(".py")], dict[str, bytes]()
    home, tried = waiting[0].partition(".")[0], set(waiting)
    while waiting:
        for name, spec in _specs(waiting.pop()):
            top, path = name.partition(".")[0], Path(spec.origin or "")
            if top in _OURS or (top != home and _is_library(path)):
                break
            if name not in found and spec.has_location and path.is_file():
                found[name] = path.read_bytes()
                waiting += (new := set(_imports(name, path)) - tried)
                tried |= new
    return digest(*(found[name] for name in sorted(found))) if found else None
