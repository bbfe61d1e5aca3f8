"""The output folder of every script: which run it belongs to, and what that run has done."""

import contextlib
import importlib.metadata
import json
import platform
import shutil
import tempfile
import time
from collections.abc import Callable
from dataclasses import asdict
from pathlib import Path
from typing import Any, Self

import torch
from filelock import Timeout

from lipsense import distributed
from lipsense.data import Dataset
from lipsense.devices import describe
from lipsense.errors import InputError
from lipsense.experiment.provenance import own_code, user_code
from lipsense.experiment.settings import Options
from lipsense.io import container
from lipsense.io.files import digest, locked, write_atomically
from lipsense.io.resuming import ResumeStore
from lipsense.reporting.tables import Row

FORMAT = 1
Files = dict[str, dict[str, Any]]  # by name: the `digest`, and how many rows came before the file
_LOCK = ".lock"
INDEX, UNFINISHED = "results.json", "unfinished"
_OUTPUT_PATTERNS = (
    *(
        "model*.safetensors",
        "table.*",
        "details.*",
        "classes.*",
        "contest.*",
        "attribute_accuracy.*",
        "*.p[nd][gf]",
    ),
    *("certificates/*", "counterexamples/*", f"{UNFINISHED}/results/*"),
)
_PACKAGES = ("lipsense", "torch", "numba", "numpy")
_PATH_OPTIONS = ("out", "data_dir", "stages")  # where files lie does not change a result


def file_digest(path: Path | None) -> str | None:
    return digest(path.read_bytes()) if path and path.is_file() else None


def _version(package: str) -> str | None:
    """None for a source tree that is not installed."""
    return next((found.version for found in importlib.metadata.distributions(name=package)), None)


def describe_run(
    settings: Options,
    data: Dataset,
    rules: str | None,
    device: torch.device,
    checkpoint: str | None = None,
    **inputs: object,
) -> dict[str, Any]:
    """The `run` part of a folder's index. A run resumes another only if they share its settings and
    inputs. `checkpoint` is the digest of the given model, and `inputs` are further inputs."""
    encoder = getattr(settings, "own_encoder", None)
    named = *settings.backend, settings.dataset, settings.checkpoint, encoder
    run = {
        "data": data.name,
        "classes": data.classes,
        "overlap": data.overlap,
        "settings": {k: v for k, v in asdict(settings).items() if k not in _PATH_OPTIONS},
        "inputs": {
            "version of lipsense's code": own_code(),
            **{f"code of {name}": code for name in named if (code := user_code(name))},
            "data content": data.digest,
            "list of test files, or their modes": data.test.provenance(),
            "class names": data.classes,
            "rule text": rules and digest(rules.encode()),
            "checkpoint content": checkpoint,
            **inputs,
        },
        "versions": {"python": platform.python_version()}
        | {name: _version(name) for name in _PACKAGES},
        "hardware": describe(device),
    }
    return json.loads(json.dumps(run, default=str))


def holds_outputs(folder: Path, patterns: tuple[str, ...] = _OUTPUT_PATTERNS) -> bool:
    return any(next(folder.glob(pattern), None) for pattern in patterns)


def checksum(rows: list[Row], files: Files) -> str:
    return digest(json.dumps([rows, files]).encode())


def _read_index(path: Path, run: dict[str, Any]) -> tuple[list[Row], Files]:
    """A stored run's rows and files. It must have the same settings, inputs and code as `run`."""
    try:
        stored = json.loads(path.read_bytes())
        if stored["format"] != FORMAT:
            raise InputError(f"it has format {stored['format']}, not {FORMAT}")
        theirs, ours = ({**r["settings"], **r["inputs"]} for r in (stored["run"], run))
        if changed := [key for key in ours if theirs.get(key, ours[key] and None) != ours[key]]:
            raise InputError(f"that run differs in its {', '.join(changed)}")
        if stored["checksum"] != checksum(stored["rows"], stored["files"]):
            raise InputError("it has changed since the run wrote it")
        return stored["rows"], stored["files"]
    except (ValueError, LookupError, TypeError) as error:
        raise InputError(f"cannot resume {path}: {error}; choose another --out") from None


def _remove_if_empty(folder: Path) -> None:
    with contextlib.suppress(OSError):
        folder.rmdir()


def train_unless_stored(path: Path, train: Callable[[], Any], save: Callable[..., None]) -> None:
    """Trains and saves a model unless `path` holds one. Callers then load it from the file, so a
    resumed run uses exactly the same weights."""
    if not distributed.lead(lambda: container.is_intact(path)):
        model = train()
        distributed.lead(lambda: save(model, path))


class RunFolder:
    """An output folder, locked within a `with` statement. With no `folder`, it takes that of a
    stopped run with the same settings, or a new one.

    The `index` file holds the run's description and rows, and is written after the files that it
    names. A folder with no index is refused if a file there matches a pattern in `outputs`.
    With several processes, all hold the rows, and rank 0 locks and writes.
    """

    def __init__(
        self,
        folder: Path | None,
        run: dict[str, Any],
        index: str = INDEX,
        outputs: tuple[str, ...] = _OUTPUT_PATTERNS,
    ) -> None:
        self.run, self._asked, self._index, self._outputs = run, folder, index, outputs

    def __enter__(self) -> Self:
        with contextlib.ExitStack() as lock:
            self.folder, self.rows, self._files = distributed.lead(lambda: self._open(lock))
            self._done = len(self.rows)
            distributed.lead(self._start)
            self._lock = lock.pop_all()
        self.resume_store = ResumeStore(self._work / "work")
        return self

    def __exit__(self, error: type[BaseException] | None, *_: object) -> None:
        with self._lock:
            if error is None:
                self.finish()

    def finish(self) -> None:
        distributed.lead(lambda: shutil.rmtree(self._work, ignore_errors=True))

    def has(self, **fields: object) -> bool:
        """Whether rows with these fields exist, from before the run was resumed."""
        if found := any(fields.items() <= row.items() for row in self.rows):
            distributed.say(f"{self.folder} has {', '.join(map(str, fields.values()))} already")
        return found

    def model_file(self, stem: str, train: Callable[[], Any], save: Callable[..., None]) -> Path:
        """The path of a stored model, which `train` makes if there is none."""
        path = self.folder / f"{stem}.safetensors"

        def save_and_clear(model: Any, path: Path) -> None:
            save(model, path)
            self._clear_work()  # it may hold the certificates of a model that was deleted

        train_unless_stored(path, train, save_and_clear)
        distributed.lead(lambda: self._record(path.name))
        return path

    def write(self, name: str, content: bytes) -> None:
        """Write a file that the next rows depend on. If it goes missing, they are made again."""
        (self.folder / name).parent.mkdir(exist_ok=True)
        write_atomically(self.folder / name, content)
        self._files.pop(name, None)
        self._record(name)

    def commit(self, reports: Callable[[], dict[str, bytes]] = dict) -> None:
        """Write these tables and plots, and record the rows so far as done."""

        def write() -> None:
            for name, content in reports().items():
                write_atomically(self.folder / name, content)
            self._write_index()
            self._clear_work()

        self._done = len(self.rows)
        distributed.lead(write)

    @property
    def _work(self) -> Path:
        return self.folder / UNFINISHED / Path(self._index).stem

    def _clear_work(self) -> None:
        for entry in self._work.glob("*"):
            entry.unlink()

    def _record(self, name: str) -> None:
        if name not in self._files:
            self._files[name] = {"digest": file_digest(self.folder / name), "after": self._done}

    def _write_index(self) -> None:
        index = {"format": FORMAT, "run": self.run, "rows": self.rows, "files": self._files}
        text = json.dumps(index | {"checksum": checksum(self.rows, self._files)}, indent=1)
        write_atomically(self.folder / self._index, f"{text}\n".encode())

    def _open(self, lock: contextlib.ExitStack) -> tuple[Path, list[Row], Files]:
        if self._asked:
            return self._claim(self._asked, lock)
        for marker in sorted(Path().glob(f"runs/*/{UNFINISHED}"), reverse=True):
            folder = marker.parent
            abandoned = folder.match("[0-9]*-*-*") and set(folder.glob("[!.]*")) == {marker}
            if abandoned or (folder / self._index).exists():
                with contextlib.suppress(InputError, OSError):  # it is another run's, or in use
                    return self._claim(folder, lock)
        Path("runs").mkdir(exist_ok=True)
        while True:
            created = tempfile.mkdtemp(prefix=time.strftime("%Y%m%d-%H%M%S-"), dir="runs")
            with contextlib.suppress(InputError):  # another run took it as abandoned
                return self._claim(Path("runs", Path(created).name), lock)

    def _claim(self, folder: Path, lock: contextlib.ExitStack) -> tuple[Path, list[Row], Files]:
        self._read(folder)  # a folder that is not this run's gets not even a lock file
        with contextlib.ExitStack() as attempt:
            attempt.callback(_remove_if_empty, folder / UNFINISHED)
            folder.mkdir(parents=True, exist_ok=True)
            try:
                (folder / UNFINISHED).mkdir(exist_ok=True)
                attempt.enter_context(locked(folder / UNFINISHED / _LOCK, wait=False))
            except (Timeout, FileNotFoundError, FileExistsError):  # the last two: it is just ending
                raise InputError(f"another run is using {folder}; choose another --out") from None
            found = self._read(folder)
            lock.push(attempt.pop_all())
        return folder, *found

    def _read(self, folder: Path) -> tuple[list[Row], Files]:
        """The stored rows that need not be computed again, and their files."""
        if not (folder / self._index).exists():
            if holds_outputs(folder, self._outputs):
                raise InputError(f"{folder} holds another run's files; choose another --out")
            return [], {}
        rows, files = _read_index(folder / self._index, self.run)
        for name, entry in files.items():
            if (found := file_digest(folder / name)) is None:
                rows = rows[: entry["after"]]
            elif found != entry["digest"]:
                raise InputError(
                    f"{folder / name} has changed since the run wrote it; delete it to have it "
                    "made again, or choose another --out"
                )
        return rows, {name: entry for name, entry in files.items() if entry["after"] < len(rows)}

    def _start(self) -> None:
        if (self.folder / self._index).exists():
            distributed.say(f"resuming in {self.folder}")
        self._work.mkdir(exist_ok=True)
        self._write_index()
