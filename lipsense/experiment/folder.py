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

from lipsense import team
from lipsense.data import Dataset
from lipsense.devices import describe
from lipsense.errors import InputError
from lipsense.experiment.settings import Options
from lipsense.experiment.tables import Row
from lipsense.files import digest, write_atomically
from lipsense.journal import Journal

FORMAT = 1
INDEX, UNFINISHED = "results.json", "unfinished"
_TRACES = ("model*.safetensors", "table.*", "classes.*", "certificates/*", "*.p[nd][gf]")
_PACKAGES = ("lipsense", "torch", "numba", "numpy")
_PLACES = ("out", "data_dir", "stages")  # where files lie does not change a result


def _checkpoint_digest(path: Path | None) -> str | None:
    return digest(path.read_bytes()) if path and path.is_file() else None


def describe_run(
    settings: Options, data: Dataset, rules: str | None, device: torch.device, **inputs: object
) -> dict[str, Any]:
    """`inputs` adds to what a run must share with the one that it resumes."""
    run = {
        "data": data.name,
        "classes": data.classes,
        "settings": {k: v for k, v in asdict(settings).items() if k not in _PLACES},
        "inputs": {
            "release": importlib.metadata.version("lipsense"),
            "data content": data.digest,
            "class names": data.classes,
            "rule text": rules and digest(rules.encode()),
            "checkpoint content": _checkpoint_digest(settings.checkpoint),
            **inputs,
        },
        "versions": {"python": platform.python_version()}
        | {name: importlib.metadata.version(name) for name in _PACKAGES},
        "hardware": describe(device),
    }
    return json.loads(json.dumps(run, default=str))


def _stored_rows(path: Path, run: dict[str, Any]) -> list[Row]:
    """The rows in the index at `path`, which must come from the same settings and inputs."""
    try:
        stored = json.loads(path.read_bytes())
        if stored["format"] != FORMAT:
            raise InputError(f"it has format {stored['format']}, not {FORMAT}")
        theirs, ours = ({**r["settings"], **r["inputs"]} for r in (stored["run"], run))
        if changed := [key for key in ours if theirs.get(key, ours[key] and None) != ours[key]]:
            raise InputError(f"that run differs in its {', '.join(changed)}")
        return stored["rows"]
    except (ValueError, LookupError, TypeError) as error:
        raise InputError(f"cannot resume {path}: {error}; choose another --out") from None


def train_unless_stored(path: Path, train: Callable[[], Any], save: Callable[..., None]) -> None:
    """Callers then load the file, so that what they use is always what was stored."""
    if not team.lead(path.exists):
        model = train()
        team.lead(lambda: save(model, path))


class RunFolder:
    """Use it in a `with` statement. With no `folder`, it is a stopped run's or a new one in runs/.

    The `index` file holds the run's description and rows. It is written after the files that it
    names. `traces` match the files that only another run can have left in a folder with no index.
    With several processes, all hold the rows and the first one writes.
    """

    def __init__(
        self,
        folder: Path | None,
        run: dict[str, Any],
        index: str = INDEX,
        traces: tuple[str, ...] = _TRACES,
    ) -> None:
        self.run, self._index, self._traces = run, index, traces
        self.folder, self.rows = team.lead(lambda: self._claim(folder or self._choose()))
        self._work = self.folder / UNFINISHED / Path(index).stem
        self.journal = Journal(self._work / "work")

    def __enter__(self) -> Self:
        team.lead(lambda: self._work.mkdir(parents=True, exist_ok=True))
        return self

    def __exit__(self, error: type[BaseException] | None, *_: object) -> None:
        if error is None and not team.rank():
            shutil.rmtree(self._work, ignore_errors=True)
            with contextlib.suppress(OSError):  # another script's work may be in it
                self._work.parent.rmdir()

    def has(self, **fields: object) -> bool:
        """Whether an earlier start made rows with these fields."""
        if found := any(fields.items() <= row.items() for row in self.rows):
            team.say(f"{self.folder} has {', '.join(map(str, fields.values()))} already")
        return found

    def write(self, name: str, content: bytes) -> None:
        (self.folder / name).parent.mkdir(exist_ok=True)
        write_atomically(self.folder / name, content)

    def commit(self, reports: Callable[[], dict[str, bytes]] = dict) -> None:
        """Write these tables and plots, and record the rows so far as done."""

        def write() -> None:
            for name, content in reports().items():
                self.write(name, content)
            self._write_index(self.folder, self.rows)
            for done in self._work.iterdir():
                done.unlink()

        team.lead(write)

    def _write_index(self, folder: Path, rows: list[Row]) -> None:
        index = {"format": FORMAT, "run": self.run, "rows": rows}
        write_atomically(folder / self._index, (json.dumps(index, indent=1) + "\n").encode())

    def _choose(self) -> Path:
        for marker in sorted(Path().glob(f"runs/*/{UNFINISHED}"), reverse=True):
            with contextlib.suppress(InputError, FileNotFoundError):
                _stored_rows(marker.parent / self._index, self.run)
                return marker.parent
        Path("runs").mkdir(exist_ok=True)
        created = tempfile.mkdtemp(prefix=time.strftime("%Y%m%d-%H%M%S-"), dir="runs")
        return Path("runs", Path(created).name)

    def _claim(self, folder: Path) -> tuple[Path, list[Row]]:
        if (folder / self._index).exists():
            rows = _stored_rows(folder / self._index, self.run)
            team.say(f"resuming in {folder}")
        elif any(next(folder.glob(pattern), None) for pattern in self._traces):
            raise InputError(f"{folder} holds another run's files; choose another --out")
        else:
            folder.mkdir(parents=True, exist_ok=True)
            self._write_index(folder, rows := [])
        return folder, rows
