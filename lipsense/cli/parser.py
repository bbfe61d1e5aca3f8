"""A command-line parser whose options may also come from a TOML file."""

import argparse
import sys
import tomllib
from collections.abc import Sequence
from pathlib import Path
from typing import IO, Any, NoReturn

import configargparse

from lipsense.errors import InputError
from lipsense.io.files import read_text

_KEYWORDS = ("std", "raw", "mnist-5k", "mnist", "fashion-mnist", "cifar10")
_FILES = ("dataset", "budgets", "checkpoint", "inputs", "runs")  # each may also be a name


class _Toml(configargparse.ConfigFileParser):
    """Gives ConfigArgParse the file's values as text. A path is relative to the file."""

    options: dict[str, argparse.Action]  # those that the file may set, by name

    def get_syntax_description(self) -> str:
        return ""

    def parse(self, stream: IO[str]) -> dict[str, Any]:
        path = Path(stream.name)
        try:
            table = tomllib.loads(read_text(path))
            return dict(self._entry(*entry, path.parent) for entry in table.items())
        except (InputError, ValueError, RecursionError) as error:
            raise configargparse.ConfigFileParserException(f"{path}: {error}") from None

    def _entry(self, key: str, value: Any, folder: Path) -> tuple[str, str | list[str]]:
        if not (action := self.options.get(key.replace("-", "_"))):
            raise ValueError(f"{key} is not one of {', '.join(self.options)}")
        if (action.nargs == 0) != isinstance(value, bool) or isinstance(value, dict):
            raise ValueError(f"{key} cannot be {value!r}")
        texts = list(map(str, value if isinstance(value, list) else [value]))
        if len(texts) != 1 and action.nargs in (None, 1):
            raise ValueError(f"{key} cannot take {len(texts)} values")
        for place, text in enumerate(texts):
            path = folder / Path(text).expanduser()
            is_name = text in _KEYWORDS or (":" in text and not path.exists())
            if not is_name if action.dest in _FILES else action.type is Path:
                texts[place] = str(path)
        return action.dest.replace("_", "-"), texts if action.nargs else texts[0]


class Parser(configargparse.ArgumentParser):
    """Options that are not given are left out, so that the settings' own defaults apply."""

    def __init__(self, description: str | None = None, prog: str | None = None) -> None:
        self.options: dict[str, argparse.Action] = {}
        super().__init__(
            prog,
            description=description,
            argument_default=argparse.SUPPRESS,
            add_config_file_help=False,
            config_file_parser_class=type("Toml", (_Toml,), {"options": self.options}),
        )
        text = "a TOML file of options, such as eps = [0.1, 0.3]; the command line overrides it"
        self.add_argument("--config", is_config_file=True, metavar="FILE", help=text)

    def add_argument(self, *names: str, **keywords: Any) -> argparse.Action:
        """A file sets an optional positional argument through a hidden option of its name."""
        action = super().add_argument(*names, **keywords)
        if not action.option_strings and action.nargs in ("?", "*"):
            many = "+" if action.nargs == "*" else None
            self.add_argument(f"--{action.dest}", nargs=many, help=argparse.SUPPRESS)
        elif action.option_strings and action.dest not in ("help", "config"):
            self.options[action.dest] = action
        return action

    def error(self, message: str) -> NoReturn:
        print(f"error: {' '.join(message.split())}", file=sys.stderr)
        sys.exit(2)

    def read(self, argv: Sequence[str] | None) -> dict[str, Any]:
        given = vars(self.parse_intermixed_args(argv))
        given.pop("config", None)
        return given
