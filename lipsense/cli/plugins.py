"""Hands a command over to the package that wrote its model file.

A package adds a `lipsense.models` entry point, named as the key of its files' metadata. It is a
mapping from command names to functions, which take a `Parser` and the arguments.
"""

import contextlib
import itertools
import tomllib
from collections.abc import Callable, Iterator, Sequence
from importlib.metadata import entry_points
from pathlib import Path

import safetensors

from lipsense.cli.parser import Parser
from lipsense.io.files import read_text

Command = Callable[[Parser, Sequence[str] | None], None]


def _candidates(argv: Sequence[str]) -> Iterator[Path]:
    """What could be the model. The options depend on it, so they cannot be parsed yet."""
    words = [part for word in argv for part in word.split("=", int(word.startswith("--")))]
    yield from map(Path, words)
    for option, value in itertools.pairwise(words):
        # A bad file is left for the command to report, and a pipe can be read only once.
        with contextlib.suppress(OSError, ValueError, KeyError, RuntimeError):
            if option == "--config" and (file := Path(value)).is_file():
                named = tomllib.loads(read_text(file))["checkpoint"]
                yield file.parent / Path(str(named)).expanduser()


def _packages(path: Path) -> set[str]:
    """The keys of a safetensors file's metadata. Any other path has none."""
    with contextlib.suppress(OSError, ValueError, safetensors.SafetensorError):
        if path.is_file():
            with safetensors.safe_open(path, "numpy") as file:
                return set(file.metadata() or ())
    return set()


def is_model_file(path: Path) -> bool:
    return path.suffix.lower() in (".onnx", ".safetensors") or bool(_packages(path))


def plugged_in(name: str, argv: Sequence[str]) -> Command | None:
    """Another package's form of this command, if the arguments name one of its models."""
    for packages in filter(None, map(_packages, _candidates(argv))):
        if "lipsense" in packages:
            break
        for point in entry_points(group="lipsense.models"):
            if point.name in packages:
                return point.load().get(name)
    return None
