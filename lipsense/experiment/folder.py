"""Which run an output folder belongs to, and whether this one may go on in it."""

import contextlib
import importlib.metadata
import json
import platform
import tempfile
import time
from dataclasses import asdict
from pathlib import Path
from typing import Any

import torch

from lipsense import team
from lipsense.data import Dataset
from lipsense.devices import describe
from lipsense.errors import InputError
from lipsense.experiment.settings import Options
from lipsense.experiment.tables import Row
from lipsense.files import digest, write_atomically

FORMAT = 1
INDEX, UNFINISHED = "results.json", "unfinished"
_TRACES = (
    "model*.safetensors",
    "table.*",
    "classes.*",
    "certificates/*",
    UNFINISHED,
    "*.p[nd][gf]",
)
_PACKAGES = ("lipsense", "torch", "numba", "numpy")
_PLACES = ("out", "data_dir", "stages")  # where files lie does not change a result


def new_folder() -> Path:
    Path("runs").mkdir(exist_ok=True)
    folder = Path(tempfile.mkdtemp(prefix=time.strftime("%Y%m%d-%H%M%S-"), dir="runs"))
    return Path("runs", folder.name)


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


def resume(path: Path, run: dict[str, Any]) -> list[Row]:
    """The rows in the index at `path`, which must come from the same settings and inputs."""
    if not path.exists():
        return []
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


def write_index(path: Path, run: dict[str, Any], rows: list[Row]) -> None:
    index = {"format": FORMAT, "run": run, "rows": rows}
    write_atomically(path, (json.dumps(index, indent=1) + "\n").encode())


def stopped_run(run: dict[str, Any], index: str = INDEX) -> Path | None:
    """The latest unfinished folder in runs/ that has these settings and inputs."""
    for folder in sorted(
        (path.parent for path in Path().glob(f"runs/*/{UNFINISHED}")), reverse=True
    ):
        with contextlib.suppress(InputError):
            if (folder / index).exists():
                resume(folder / index, run)
                return folder
    return None


def claim(folder: Path | None, run: dict[str, Any]) -> tuple[Path, list[Row]]:
    """The folder, marked as unfinished, and the rows that it has."""
    folder = folder or stopped_run(run) or new_folder()
    if (index := folder / INDEX).exists():
        rows = resume(index, run)
        team.say(f"resuming in {folder}")
    elif any(next(folder.glob(pattern), None) for pattern in _TRACES):
        raise InputError(f"{folder} holds another run's files; choose another --out")
    else:
        folder.mkdir(parents=True, exist_ok=True)
        write_index(index, run, rows := [])
    for name in "certificates", UNFINISHED:
        (folder / name).mkdir(exist_ok=True)
    return folder, rows
