"""Reading text, content digests, file locks and atomic writes."""

import contextlib
import hashlib
import os
import uuid
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any, TextIO

from filelock import FileLock, Timeout

from lipsense.errors import InputError

TEMPORARY = ".lipsense-"  # starts the name of every draft, and of its lock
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


@contextlib.contextmanager
def locked(path: Path, wait: bool = True) -> Iterator[None]:
    """Hold the lock file `path`, and delete it afterwards. Without `wait`, raise `Timeout` if it
    is held. The system frees the locks of a process that is killed."""
    with FileLock(path, timeout=-1 if wait else 0):
        try:
            yield
        finally:
            with contextlib.suppress(OSError):
                path.unlink()


def remove_leftovers(folder: Path) -> None:
    """Deletes the temporary files of killed processes. A running writer holds its file's lock."""
    for path in folder.glob(f"{TEMPORARY}*"):
        with contextlib.suppress(OSError, Timeout), locked(path.with_suffix(".lock"), wait=False):
            path.with_suffix(".tmp").unlink(missing_ok=True)


def write_atomically(path: Path, content: bytes) -> None:
    draft = path.parent / f"{TEMPORARY}{uuid.uuid4().hex}.tmp"
    try:
        path.parent.stat()  # a lock would create a mistyped folder
        remove_leftovers(path.parent)
        with locked(draft.with_suffix(".lock")):
            try:
                with draft.open("xb") as file:
                    file.write(content)
                    file.flush()
                    os.fsync(file.fileno())
                draft.replace(path)
            finally:
                draft.unlink(missing_ok=True)
    except OSError as error:  # name the user's file, and not the draft
        raise OSError(error.errno, error.strerror or str(error), str(path)) from None
