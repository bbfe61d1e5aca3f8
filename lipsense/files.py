"""Reading files, naming them by content, and writing them so that none is seen half done."""

import contextlib
import hashlib
import os
import uuid
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any, TextIO

from lipsense.errors import InputError

_MAX_TEXT = 1 << 26  # characters; every reader of whole texts refuses far fewer


def digest(*buffers: Any) -> str:
    return digest_stream(buffers)


def digest_stream(buffers: Iterable[Any]) -> str:
    state = hashlib.sha256()
    for buffer in buffers:
        state.update(buffer)
    return state.hexdigest()[:16]


@contextlib.contextmanager
def open_text(path: str | Path) -> Iterator[TextIO]:
    try:
        with Path(path).open(encoding="utf-8-sig") as file:
            yield file
    except UnicodeDecodeError:
        raise InputError(f"{path} is not UTF-8 text; save it as UTF-8") from None


def read_text(path: str | Path) -> str:
    with open_text(path) as file:
        return file.read(_MAX_TEXT)


def write_atomically(path: Path, content: bytes) -> None:
    draft = path.with_name(f".{path.name}.{uuid.uuid4().hex}.tmp")
    try:
        with draft.open("xb") as file:
            file.write(content)
            file.flush()
            os.fsync(file.fileno())
        draft.replace(path)
    except OSError as error:  # name the user's file, and not the draft
        raise OSError(error.errno, error.strerror or str(error), str(path)) from None
    finally:
        draft.unlink(missing_ok=True)
