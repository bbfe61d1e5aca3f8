"""A command-line parser whose options may also come from a TOML file."""

import argparse
import tomllib
from collections.abc import Sequence
from pathlib import Path
from typing import Any, NoReturn

from lipsense.errors import InputError
from lipsense.files import read_text

_KEYWORDS = ("std", "raw", "mnist-5k", "mnist", "fashion-mnist", "cifar10")
_FILES = ("dataset", "budgets", "checkpoint", "inputs")  # each may also be a name


class Parser(argparse.ArgumentParser):
    """Options that are not given are left out, so that the settings' own defaults apply."""

    def __init__(self, description: str | None = None, prog: str | None = None) -> None:
        super().__init__(prog, description=description, argument_default=argparse.SUPPRESS)
        text = "a TOML file of options, such as eps = [0.1, 0.3]; the command line overrides it"
        self.add_argument("--config", type=Path, metavar="FILE", help=text)

    def error(self, message: str) -> NoReturn:
        self.exit(2, f"error: {' '.join(message.split())}\n")

    def read(self, argv: Sequence[str] | None) -> dict[str, Any]:
        given = vars(self.parse_intermixed_args(argv))
        if not (path := given.pop("config", None)):
            return given
        try:
            table = tomllib.loads(read_text(path))
            return dict(self._option(*entry, path.parent) for entry in table.items()) | given
        except (InputError, OSError) as error:
            self.error(str(error))
        except (argparse.ArgumentError, ValueError, RecursionError) as error:
            self.error(f"{path}: {error}")

    def _option(self, key: str, value: Any, folder: Path) -> tuple[str, Any]:
        """Checked as on the command line. A path is relative to the file."""
        actions = {a.dest: a for a in self._actions if a.dest not in ("help", "config")}
        if not (action := actions.get(key.replace("-", "_"))):
            raise ValueError(f"{key} is not one of {', '.join(actions)}")
        if (action.nargs == 0) != isinstance(value, bool) or isinstance(value, dict):
            raise ValueError(f"{key} cannot be {value!r}")
        if action.nargs == 0:
            return action.dest, value
        texts = list(map(str, value if isinstance(value, list) else [value]))
        single = action.nargs in (None, "?")
        if len(texts) != (1 if single else action.nargs) and not (
            action.nargs in ("+", "*") and texts
        ):
            raise ValueError(f"{key} cannot take {len(texts)} values")
        for place, text in enumerate(texts):
            path = folder / Path(text).expanduser()
            named = action.dest in _FILES and (
                text in _KEYWORDS or (not path.exists() and ":" in text)
            )
            if (action.type is Path or action.dest in _FILES) and not named:
                texts[place] = str(path)
        values = [self._get_value(action, text) for text in texts]
        for each in values:
            self._check_value(action, each)
        return action.dest, values[0] if single else values
