"""NumPy files, IDX files and torch data sets, read a batch at a time. Nothing is unpickled."""

import gzip
import math
import re
import struct
import zipfile
import zlib
from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path
from typing import IO, Any

import numpy as np
import torch
from PIL import Image

from lipsense.data import attributes
from lipsense.data.reading import Part, Reading, Source
from lipsense.data.spool import check_sample, collect
from lipsense.errors import InputError, listing
from lipsense.io.metadata import DataLayout

DAMAGED = zipfile.BadZipFile, gzip.BadGzipFile, zlib.error, EOFError, struct.error
_BATCH_BYTES = 1 << 22
_MAX_REORDERED = 1 << 30  # bytes; an array in Fortran order cannot be read by rows
_INPUTS = ("x", "data", "images", "inputs", "features", "symbols", "arr0")
_LABELS = ("y", "labels", "label", "target", "targets", "arr1")
_IDX = "{}-images?idx3-ubyte*", "{}-labels?idx1-ubyte*"


def _rows(file: IO[bytes], shape: tuple[int, ...], dtype: np.dtype) -> Iterator[np.ndarray]:
    size = math.prod(shape[1:]) * dtype.itemsize
    for start in range(0, shape[0], step := max(1, _BATCH_BYTES // size)):
        count = min(step, shape[0] - start)
        if len(content := file.read(count * size)) < count * size:
            raise EOFError("it ends before its last sample")
        yield np.frombuffer(content, dtype).reshape(count, *shape[1:])


def _npy(file: IO[bytes], source: object) -> Iterator[np.ndarray]:
    formats = np.lib.format
    try:
        first = formats.read_magic(file) == (1, 0)
        header = formats.read_array_header_1_0 if first else formats.read_array_header_2_0
        shape, fortran, dtype = header(file)
    except ValueError as error:
        raise InputError(f"{source} is no NumPy array: {error}") from None
    if dtype.kind not in "biufcUS" or not shape or not 0 < dtype.itemsize < 1 << 16:
        raise InputError(f"{source} must be an array of numbers or of text, not {dtype} {shape}")
    check_sample(shape[1:] or (1,), source)
    if not fortran:
        return _rows(file, shape, dtype)
    if math.prod(shape) * dtype.itemsize > _MAX_REORDERED:
        raise InputError(f"{source} is too large for Fortran order; use np.ascontiguousarray")
    return (whole[0].T for whole in _rows(file, (1, *shape[::-1]), dtype))


class SymbolReading(Reading):
    """Also reads real arrays [N, 2, T] as I and Q. Samples become [1, T, 2], so that adjacent
    values are one symbol, as they are for complex arrays."""


def is_iq(shape: Sequence[int]) -> bool:
    """Whether a batch is shaped [N, 2, T], like a row of I and a row of Q for each sample."""
    return len(shape) == 3 and shape[1] == 2 and shape[2] > 2


def _fits(batch: np.ndarray, reading: Reading) -> bool:
    """Whether the model takes these numbers in the shape that they are stored in."""
    if reading.shape or not reading.scores or batch.dtype == np.uint8 or batch.ndim < 3:
        return batch.shape[1:] == reading.shape
    return reading.scores(batch.shape[1:]) is not None


def _standard_form(batch: np.ndarray, reading: Reading, source: object) -> np.ndarray:
    """Puts channels first, unless the model takes the batch as stored. Only pixels stay bytes."""
    if batch.dtype.kind == "c":  # adjacent real values are one symbol
        batch = np.ascontiguousarray(batch, batch.dtype.newbyteorder("="))
        return batch.view(batch.real.dtype).reshape(len(batch), -1, 1, 1)
    if batch.dtype.kind not in "biuf":
        raise InputError(f"{source} holds {batch.dtype}, not numbers")
    if not _fits(batch, reading):
        if batch.ndim == 4 and batch.shape[3] in (1, 3) and batch.shape[1] not in (1, 3):
            unknown = not (reading.shape or reading.orders_colours)
            if unknown and reading.scores and reading.scores(batch.shape[1:]):
                raise InputError(
                    f"{source} has its colours last, and the model runs with them first or last; "
                    "store them first, or store floats in the order and scale that it takes"
                )
            batch = batch.transpose(0, 3, 1, 2)
        batch = batch[:, None] if batch.ndim in (1, 3) else batch
    if batch.dtype == np.uint8 and batch.ndim > 2:
        reading.check_pixels(source)
        return batch
    return batch.astype(np.float32 if np.can_cast(batch.dtype, np.float32) else np.float64)


def _text(labels: np.ndarray, source: object) -> list[str]:
    binary = labels.ndim == 2 and labels.shape[1] > 1 and np.isin(labels, (0, 1)).all()
    if binary and (labels.sum(1) == 1).all():
        labels = labels.argmax(1)
    if labels.size != len(labels):
        raise InputError(f"{source} needs one label a sample, or one-hot rows")
    if labels.dtype.kind in "fc" and not np.isfinite(labels).all():
        raise InputError(f"{source} has a label that is a NaN or an infinity")
    texts = (
        np.char.decode(labels, errors="backslashreplace") if labels.dtype.kind == "S" else labels
    )
    return texts.astype(str).ravel().tolist()


class _Arrays:
    """Gathers the parts of one source."""

    def __init__(self, reading: Reading, name: object) -> None:
        self.reading, self.name, self.source = reading, name, Source([], numeric=True)

    def add(self, inputs: Iterable[np.ndarray], labels: Iterable[np.ndarray]) -> None:
        def standard(batch: np.ndarray) -> np.ndarray:
            ready = _standard_form(batch, self.reading, self.name)
            symbols = batch.dtype.kind == "c"
            if not symbols and isinstance(self.reading, SymbolReading) and is_iq(batch.shape):
                if batch.dtype.kind not in "if":
                    raise InputError(
                        f"{self.name} holds I and Q as {batch.dtype}, which has no sign; subtract "
                        "their offset, and store them as floats"
                    )
                ready, symbols = ready.reshape(len(batch), 1, 2, -1).swapaxes(2, 3).copy(), True
            layout = DataLayout(pixels=ready.dtype == np.uint8, symbols=symbols)
            if self.source.layout not in (DataLayout(), layout):
                raise InputError(f"{self.name} mixes bytes, real numbers or complex numbers")
            self.source.layout = layout
            return ready

        samples = collect(map(standard, inputs), self.name)
        texts = [text for batch in labels for text in _text(batch, self.name)]
        if self.reading.labelled and len(texts) != len(samples):
            raise InputError(f"{self.name} has {len(samples)} samples and {len(texts)} labels")
        self.source.parts.append(Part(samples, texts))

    def add_attributes(self, names: Sequence[str], rows: Iterable[np.ndarray]) -> None:
        """Labels the part that was added last."""
        self.source.attributes = attributes.check_names(names, self.name)
        samples = self.source.parts[-1].samples
        samples.attributes = attributes.from_arrays(rows, (len(samples), len(names)), self.name)


def read_npy(path: Path, reading: Reading) -> Source:
    if reading.labelled:
        raise InputError(f"{path} has no labels; save x and y together with numpy.savez")
    with path.open("rb") as file:
        (arrays := _Arrays(reading, path)).add(_npy(file, path), ())
    return arrays.source


def read_npz(path: Path, reading: Reading) -> Source:
    """`x` and `y`, or `x_train`, `y_train`, `x_test` and `y_test`, and perhaps `classes`.

    `attributes`, or `attributes_train` and `attributes_test`, go with `attribute_names`.
    """
    with zipfile.ZipFile(path) as archive:
        stems = {name: name.removesuffix(".npy") for name in archive.namelist()}

        def find(words: Sequence[str], part: str = "") -> str | None:
            spellings = {text for word in words for text in (word + part, part + word)}
            found = [n for n, stem in stems.items() if re.sub("_", "", stem.lower()) in spellings]
            if len(found) > 1:
                raise InputError(f"{path} has both {stems[found[0]]} and {stems[found[1]]}")
            return found[0] if found else None

        def rows(name: str | None) -> Iterator[np.ndarray]:
            if name:
                with archive.open(name) as file:
                    yield from _npy(file, f"{path}: {stems[name]}")

        def texts(*words: str) -> list[str]:
            return [text for batch in rows(find(words)) for text in _text(batch, path)]

        arrays, names = _Arrays(reading, path), reading.attributes or texts("attributenames")
        if (stated := texts("attributenames")) not in ([], list(names)):
            raise InputError(f"{path} names its attributes {listing(stated)}; omit --attributes")
        test = next((part for part in ("test", "val", "valid") if find(_INPUTS, part)), None)
        train = "train" if find(_INPUTS, "train") else ""
        alone = reading.test_only or not reading.labelled
        alone = alone or (reading.own and not find(_INPUTS, train))
        for part in [test] if test and alone else [train, *filter(None, [test])]:
            x, y = find(_INPUTS, part), find(_LABELS, part)
            if not x or (reading.labelled and not y):
                raise InputError(
                    f"{path} needs the arrays x and y, or x_train, y_train, x_test and y_test; "
                    f"it has {', '.join(stems.values()) or 'none'}"
                )
            arrays.add(rows(x), rows(y if reading.labelled else None))
            if names and reading.labelled and (found := find(["attributes"], part)):
                arrays.add_attributes(names, rows(found))
        classes = texts("classes", "classnames", "targetnames") or None
    for each in arrays.source.parts:
        each.classes = classes
    arrays.source.has_test_set = test is not None
    return arrays.source


def is_idx(folder: Path) -> bool:
    return any(folder.glob(_IDX[0].format("t10k")))


def _idx(folder: Path, pattern: str) -> Iterator[np.ndarray]:
    if not (path := min(filter(Path.is_file, folder.glob(pattern)), default=None)):
        raise InputError(f"{folder} has no file {pattern}")
    with (gzip.open if path.suffix == ".gz" else open)(path, "rb") as file:
        *magic, dimensions = struct.unpack(">HBB", file.read(4))
        if magic != [0, 8] or not dimensions:
            raise InputError(f"{path} is no IDX file of bytes")
        shape = struct.unpack(f">{dimensions}I", file.read(4 * dimensions))
        check_sample(shape[1:] or (1,), path)
        yield from _rows(file, shape, np.dtype(np.uint8))  # type: ignore[arg-type]


def read_idx(folder: Path, reading: Reading) -> Source:
    """MNIST's four files, gzipped or not."""
    arrays = _Arrays(reading, folder)
    alone = reading.test_only or not reading.labelled
    alone = alone or (reading.own and not any(folder.glob(_IDX[0].format("train"))))
    for part in ["t10k"] if alone else ["train", "t10k"]:
        arrays.add(*(_idx(folder, pattern.format(part)) for pattern in _IDX))
    arrays.source.has_test_set = True
    return arrays.source


def _array(value: Any, reading: Reading) -> np.ndarray:
    if isinstance(value, Image.Image) and value.mode not in ("L", "RGB"):
        if reading.own or value.mode not in ("1", "P", "LA", "RGBA"):
            raise InputError(f"the data set gives {value.mode} images; convert them to RGB or L")
        value = value.convert("RGB")
    return np.asarray(value.detach().cpu() if isinstance(value, torch.Tensor) else value)[None]


def read_torch(sets: Any, reading: Reading, name: str) -> Source:
    """One `Dataset` of (input, label) pairs, or a training and a test one. One that has
    `attribute_names` gives (input, label, attributes)."""
    sets = list(sets) if isinstance(sets, tuple | list) else [sets]
    if len(sets) not in (1, 2) or not all(isinstance(s, torch.utils.data.Dataset) for s in sets):
        raise InputError(f"{name} must be a torch Dataset, or a (train, test) pair of them")

    def inputs(dataset: Any, labels: list[np.ndarray], third: Any) -> Iterator[np.ndarray]:
        endless = isinstance(dataset, torch.utils.data.IterableDataset)
        for item in dataset if endless else (dataset[row] for row in range(len(dataset))):
            if not isinstance(item, tuple | list) or len(item) < 1 + reading.labelled:
                raise InputError(
                    f"{name} must give (input, label) pairs, not {type(item).__name__}"
                )
            labels += [_array(label, reading) for label in item[1:2]]
            if third is not None:
                third += [_array(values, reading) for values in item[2:3]]
            yield _array(item[0], reading)

    arrays = _Arrays(reading, name)
    with torch.random.fork_rng():
        torch.manual_seed(0)  # a random transform is drawn once, and alike on every run
        for dataset in sets[-1:] if reading.test_only else sets:
            labels: list[np.ndarray] = []
            values: list[np.ndarray] = []
            names = list(map(str, reading.attributes or getattr(dataset, "attribute_names", ())))
            arrays.add(inputs(dataset, labels, values if names else None), labels)
            if names and reading.labelled:
                if arrays.source.attributes not in ((), names):
                    raise InputError(f"the two parts of {name} differ in their attribute_names")
                arrays.add_attributes(names, values)
    arrays.source.has_test_set = len(sets) == 2
    for part, dataset in zip(arrays.source.parts[::-1], sets[::-1], strict=False):
        part.classes = list(map(str, getattr(dataset, "classes", ()))) or None
    return arrays.source
