"""Chooses the reader for a source, and makes a `Dataset` of what it reads."""

import os
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np
import torch

from lipsense.data import arrays, labels, table
from lipsense.data.named import NAMES, described, load_named
from lipsense.data.reading import Part, Reading, Source
from lipsense.data.sets import Dataset, Split
from lipsense.errors import InputError
from lipsense.plugins import is_reference, resolve

_TABLES = (".csv", ".tsv", ".txt")
_ARRAYS = {".npz": arrays.read_npz, ".npy": arrays.read_npy}


def _read_path(path: Path, reading: Reading) -> Source:
    suffix = path.suffix.lower()
    if path.is_file() and suffix in _TABLES:
        return table.read_table(path, reading)
    if path.is_file() and suffix in _ARRAYS:
        return _ARRAYS[suffix](path, reading)
    if path.is_dir() and arrays.is_idx(path):
        return arrays.read_idx(path, reading)
    from lipsense.data import images

    if reading.labelled and path.is_dir():
        return images.read_folder(path, reading)
    if reading.labelled:
        raise InputError(f"cannot read {path}: data is a folder, a .csv table or an .npz file")
    if not (files := images.image_files(path) if path.is_dir() else [path]):
        raise InputError(f"{path} has no images")
    return Source([Part(images.read_files([files], reading, path.parent)[0], [])])


def _read(source: Any, reading: Reading) -> tuple[str, Source]:
    """The source's name and content."""
    if not isinstance(source, str | os.PathLike):
        return "dataset", arrays.read_torch(source, reading, "the data")
    if is_reference(source := os.fspath(source)):
        made = resolve(source, "data set")
        return source, arrays.read_torch(made() if callable(made) else made, reading, source)
    if not (path := Path(source).expanduser()).exists():
        named = f", nor one of {', '.join(NAMES)}" if reading.labelled else ""
        raise InputError(f"{source!r} is no file or folder{named}")
    try:
        return path.resolve().name, _read_path(path, reading)
    except arrays.DAMAGED as error:
        raise InputError(f"cannot read {path}: {error}") from None


def _labelled(name: str, source: Source, reading: Reading) -> Dataset:
    classes = list(reading.classes or labels.classes_in(source, name))
    for part in source.parts:
        part.samples.y = labels.numbered(part, source, classes, name)
        if part.samples.shape != source.parts[0].samples.shape:
            raise InputError(f"the training and test samples of {name} differ in shape")
    splits, whole = [part.samples.settled() for part in source.parts], None
    if not source.divided:
        whole, held = splits[0], labels.held_out(splits[0].y)
        if not (held.any() or reading.classes):
            raise InputError(f"{name} has one sample a class, which leaves none to test on")
        splits = [whole.subset(~held), whole.subset(held)]
    train = splits[0] if len(splits) == 2 else splits[0].subset(slice(0))
    domain = (0.0, 1.0) if source.layout.get("pixels") else None
    data = described(name, train, splits[-1], classes)
    return replace(data, domain=domain, whole=whole, layout=source.layout)


def _deviations(split: Split) -> list[float]:
    first = split[:1].x.double()  # measuring from a sample leaves a constant feature exactly 0
    mean = sum((x - first).sum(0) for x in split.chunks()) / len(split)
    squares = sum((x - first - mean).square().sum(0) for x in split.chunks())
    return torch.as_tensor(squares / len(split)).sqrt().tolist()


def _with_units(data: Dataset, reading: Reading) -> Dataset:
    features = data.layout.get("features")
    budgets = reading.budgets or ("std" if features and not reading.classes else "raw")
    if budgets == "raw":
        return data
    if len(data.test.shape) != 1:
        raise InputError(f"--budgets needs vectors, not samples of {list(data.test.shape)}")
    if budgets == "std":
        units, unit = _deviations(data.train if len(data.train) else data.test), "std"
    else:
        units, unit = table.read_budgets(Path(budgets), features, data.test.shape[0]), "budgets"
    if not any(units):
        raise InputError("every feature is constant or has a budget of 0, so nothing can move")
    return replace(data, units=units, layout=data.layout | {"unit": unit})


def _as_asked(data: Dataset, reading: Reading) -> Dataset:
    side = min(data.test.shape[1:]) if len(data.test.shape) == 3 else 0
    if (reading.shift or reading.flip) and (reading.shift or 0) >= side:
        raise InputError("--shift and --flip need images, and a shift smaller than they are")
    if reading.size and (reading.size[0], reading.size[-1]) != data.test.shape[1:]:
        raise InputError(f"--size resizes image files, and {data.name} is no folder of them")
    if (reading.label or reading.ignore) and "features" not in data.layout and not reading.classes:
        raise InputError(f"--label and --ignore name columns, and {data.name} is no table")
    if reading.domain:
        low, high = reading.domain
        if not low < high:
            raise InputError(f"a domain needs its low end first, got {low:g} and {high:g}")
        data = replace(data, domain=(low, high))
    shift = data.shift if reading.shift is None else reading.shift
    return _with_units(replace(data, shift=shift, flip=data.flip or reading.flip), reading)


def load_dataset(source: Any, data_dir: str | Path = "data", **options: Any) -> Dataset:
    """A data set by name, from a folder, a table or an .npz file, or from torch `Dataset`s.

    `options` are the fields of `Reading`. A source with no test set gives up a fifth of each class.
    """
    reading = Reading(**options)
    if isinstance(source, str) and source in NAMES:
        return _as_asked(load_named(source, Path(data_dir).expanduser()), reading)
    return _as_asked(_labelled(*_read(source, reading), reading), reading)


def read_inputs(source: Any, **options: Any) -> Split:
    """Unlabelled samples from images, a table or an array. Each has a name."""
    name, found = _read(source, Reading(**options, labelled=False))
    samples = found.parts[-1].samples
    if samples.names is None:
        samples.names = np.array([f"{name}[{row}]" for row in range(len(samples))], object)
    return samples.settled()
