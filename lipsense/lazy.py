"""Public names that resolve on first use, so that `--help` does not wait for torch."""

import importlib
from collections.abc import Callable
from typing import Any


def exports(
    package: str, modules: tuple[str, ...] = (), **homes: list[str]
) -> tuple[list[str], Callable[[str], Any], Callable[[], list[str]]]:
    """A package's `__all__`, `__getattr__` and `__dir__`, from the names in each submodule."""
    home_of = {name: home for home, names in homes.items() for name in names}
    names = sorted([*home_of, *modules])

    def find(name: str) -> Any:
        if name not in names:
            raise AttributeError(f"module {package!r} has no attribute {name!r}")
        module = importlib.import_module(f"{package}.{home_of.get(name, name)}")
        return getattr(module, name) if name in home_of else module

    return names, find, lambda: names
