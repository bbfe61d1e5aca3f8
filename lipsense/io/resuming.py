"""Stores unfinished work, so that a resumed run gives the results of an uninterrupted one."""

from dataclasses import dataclass
from pathlib import Path

from lipsense import distributed
from lipsense.io import container
from lipsense.io.container import Header, Tensors

_KEY = "lipsense-progress"


@dataclass(frozen=True)
class ResumeStore:
    """Entries are files that share `stem`. With no stem, nothing is kept.

    A damaged entry counts as missing, so its work is done again.
    """

    stem: Path | None = None

    def __truediv__(self, name: object) -> "ResumeStore":
        return ResumeStore(self.stem and self.stem.with_name(f"{self.stem.name}_{name}"))

    def read(self) -> tuple[Header, Tensors] | None:
        if self.stem is None or not container.is_intact(self._path):
            return None
        return container.read(self._path, _KEY, lambda *entry: entry)

    def write(self, header: Header, tensors: Tensors) -> None:
        if self.stem is not None and not distributed.rank():
            self.stem.parent.mkdir(parents=True, exist_ok=True)
            container.write(self._path, _KEY, header, tensors)

    @property
    def _path(self) -> Path:
        return Path(f"{self.stem}.safetensors")
