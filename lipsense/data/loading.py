"""Chooses the reader for a source, and makes a `Dataset` of what it reads."""

import os
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor

from lipsense import distributed
from lipsense.data import arrays, attributes, labels, table
from lipsense.data.named import NAMES, load_named, with_known_defaults
from lipsense.data.ranges import deviations, with_ranges
from lipsense.data.reading import Reading, Source
from lipsense.data.samples import Split
from lipsense.data.sets import Dataset
from lipsense.data.splitting import hold_out
from lipsense.errors import InputError, listing
from lipsense.io import workbooks
from lipsense.io.cells import plain_number
from lipsense.io.metadata import DataLayout
from lipsense.io.plugins import is_reference, resolve
from lipsense.model import Classifier

_TABLES = (".csv", ".tsv", ".txt", *workbooks.READERS)
_ARRAYS = {".npz": arrays.read_npz, ".npy": arrays.read_npy}


def _read_path(path: Path, reading: Reading) -> Source:
    suffix = path.suffix.lower()
    if path.is_file() and suffix in _TABLES:
        return table.read_table(path, reading)
    if path.is_file() and suffix in _ARRAYS:
        return _ARRAYS[suffix](path, reading)
    if path.is_file() and suffix in (".xls", ".xlsb", ".ods"):
        raise InputError(f"cannot read {path}: save it as .xlsx or .csv")
    if path.is_dir() and arrays.is_idx(path):
        return arrays.read_idx(path, reading)
    from lipsense.data import images

    if reading.labelled and path.is_dir():
        source = images.read_folder(path, reading)
        if reading.attributes:
            attributes.attach_file(source, reading.attributes, path)
        return source
    if reading.labelled:
        raise InputError(f"cannot read {path}: data is a folder, or .csv, .xlsx, .parquet or .npz")
    return images.read_images(path, reading)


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


def _classes(source: Source, reading: Reading, name: str) -> list[str]:
    """The class names, in the order of the model's scores. If the data has fewer classes than the
    model, its labels must be the scores' indices."""
    if reading.classes:
        return list(reading.classes)
    part, count = source.parts[0], reading.scores and reading.scores(source.parts[0].samples.shape)
    written = {plain_number(label) or label for label in set(part.labels)}
    if count and not part.classes and len(written) < count:
        positions = list(map(str, range(count)))
        # Outside arrays, labels may count from 1, and folders are ordered 0, 1, 10, 2.
        from_zero = "0" in written and (source.layout.features or count <= 10)
        if written <= set(positions) and (source.numeric or from_zero):
            return positions
        raise InputError(
            f"the model scores {count} classes, and {name} has only {listing(sorted(written))}; "
            "list them all, in the model's order, with --classes"
        )
    return labels.classes_in(source, name, reading.new_classes)


def _labelled(name: str, source: Source, reading: Reading) -> Dataset:
    classes = _classes(source, reading, name)
    for part in source.parts:
        part.samples.y = labels.label_indices(part, source, classes, name)
        if part.samples.shape != source.parts[0].samples.shape:
            raise InputError(f"the training and test samples of {name} differ in shape")
    splits, whole = [part.samples.in_memory_if_small() for part in source.parts], None
    if not source.has_test_set:
        splits = list(hold_out(whole := splits[0]))
        if not (len(splits[1]) or reading.for_model):
            raise InputError(
                f"{name} has one sample a class, not counting repeats, which leaves none to test on"
            )
    train = splits[0] if len(splits) == 2 else splits[0].subset(slice(0))
    domain = (0.0, 1.0) if source.layout.pixels else None
    data = with_known_defaults(name, train, splits[-1], classes)
    layout = source.layout
    if layout.features and reading.learns_columns:
        layout = with_ranges(layout, train)
    return replace(data, domain=domain, whole=whole, layout=layout, attributes=source.attributes)


def _with_category_changes(data: Dataset, reading: Reading) -> Dataset:
    """A trained model has its own, which `checkpoints.prepare` sets."""
    if reading.for_model:
        return data
    if (reading.categories or reading.category_changes) and not data.layout.ranges:
        raise InputError(f"--categories and --category-changes need a table, and not {data.name}")
    layout = replace(data.layout, category_changes=reading.category_changes or None)
    if (schema := layout.schema) and schema.categorical:
        distributed.say(f"the categorical columns are {listing(list(schema.categorical))}")
        if not (schema.changes or schema.numeric.any()):
            distributed.say("they are fixed, so nothing can move without --category-changes")
    return replace(data, layout=layout)


def _with_units(data: Dataset, reading: Reading) -> Dataset:
    features = data.layout.features
    budgets = reading.budgets or ("std" if features and not reading.for_model else "raw")
    if budgets == "raw":
        return data
    if len(data.test.shape) != 1:
        raise InputError(f"--budgets needs vectors, not samples of {list(data.test.shape)}")
    if budgets == "std":
        units, unit = deviations(data.train if len(data.train) else data.test, data.layout), "std"
    else:
        units, unit = table.read_budgets(Path(budgets), data.layout, data.test.shape[0]), "budgets"
    if not (any(units) or data.layout.categories):
        raise InputError("every feature is constant or has a budget of 0, so nothing can move")
    return replace(data, units=units, layout=replace(data.layout, unit=unit))


def _with_options(data: Dataset, reading: Reading) -> Dataset:
    side = min(data.test.shape[1:]) if len(data.test.shape) == 3 else 0
    if (reading.shift or reading.flip) and (reading.shift or 0) >= side:
        raise InputError("--shift and --flip need images, and a shift smaller than they are")
    if reading.mode and data.test.stretch is None:
        raise InputError(f"--mode converts image files, and {data.name} is no folder of them")
    if reading.size and reading.sides != data.test.shape[1:]:
        raise InputError(f"--size resizes image files, and {data.name} is no folder of them")
    names_columns = reading.label or reading.ignore or reading.features
    if names_columns and not data.layout.features and not reading.for_model:
        raise InputError(f"--label, --features and --ignore name columns; {data.name} is no table")
    if reading.attributes and not data.attributes:
        raise InputError(f"{data.name} has no attribute labels for --attributes to name")
    if reading.domain:
        low, high = reading.domain
        if not low < high:
            raise InputError(f"a domain needs its low end first, got {low:g} and {high:g}")
        data = replace(data, domain=(low, high))
    shift = data.shift if reading.shift is None else reading.shift
    data = replace(data, shift=shift, flip=data.flip or reading.flip)
    return _with_units(_with_category_changes(data, reading), reading)


def load_dataset(
    source: Any, data_dir: str | Path = "data", reading: Reading | None = None, **options: Any
) -> Dataset:
    """A data set by name, from a folder, a table or an .npz file, or from torch `Dataset`s.

    `options` set fields of `reading`. A source with no test set gives up a fifth of each class,
    and equal samples stay on one side.
    """
    reading = replace(reading or Reading(), **options)
    if isinstance(source, str) and source in NAMES:
        return _with_options(load_named(source, Path(data_dir).expanduser()), reading)
    return _with_options(_labelled(*_read(source, reading), reading), reading)


def read_unlabelled(source: Any, reading: Reading) -> tuple[list[Split], Source]:
    """Named samples in batches of one shape, and their source."""
    name, found = _read(source, replace(reading, labelled=False))
    parts = [part.samples for part in (found.parts[-1:] if found.has_test_set else found.parts)]
    for samples in parts:
        if samples.names is None:
            samples.names = np.array([f"{name}[{row}]" for row in range(len(samples))], object)
    return [samples.in_memory_if_small() for samples in parts], found


def read_inputs(source: Any, reading: Reading | None = None) -> tuple[list[Split], DataLayout]:
    """Named, unlabelled samples in batches of one shape, and the layout of their source."""
    splits, found = read_unlabelled(source, reading or Reading())
    return splits, found.layout


def read_rows(path: str | Path, model: Classifier) -> Tensor:
    """A table's rows as the inputs of a model that was trained on such a table."""
    if not (layout := model.metadata.layout).features:
        raise InputError("the model does not name a table's columns")
    splits, _ = read_inputs(path, Reading(features=list(layout.spans), layout=layout))
    return torch.cat([split.x for split in splits])
