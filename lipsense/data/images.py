"""Image files, and folders with one folder of them for each class."""

import collections
import itertools
import re
from collections.abc import Iterator, Sequence
from dataclasses import replace
from pathlib import Path

import numpy as np
from PIL import Image

from lipsense import distributed
from lipsense.data.pixels import Decoder, Header
from lipsense.data.reading import Part, Reading, Source
from lipsense.data.spool import DiskSplit, check_sample, collect
from lipsense.errors import InputError
from lipsense.io.metadata import DataLayout

LONGEST_SIDE = 64  # of the default size
_TEST_NAMES = ("test", "testing", "val", "valid", "validation", "dev", "eval")
_UNREADABLE = (".heic", ".heif", ".svg", ".dcm")  # images, so skipping them would lose samples
_RUN_INDEXES = ("results.json", "figures.json")
_RUN_FOLDERS = ("certificates", "unfinished", "stages")


def _entries(folder: Path) -> list[Path]:
    hidden = ".", "__MACOSX", "@eaDir"
    return sorted(path for path in folder.iterdir() if not path.name.startswith(hidden))


def _is_run(folder: Path) -> bool:
    """Whether lipsense wrote its results here."""
    for index in filter(Path.is_file, (folder / name for name in _RUN_INDEXES)):
        with index.open("rb") as file:
            if re.match(rb'{\s*"format": \d+,\s*"run"', file.read(64)):
                return True
    return False


def image_files(folder: Path) -> Iterator[Path]:
    """The image files at any depth, without hidden files and the plots of earlier runs."""
    known = {s for s, kind in Image.registered_extensions().items() if kind in Image.OPEN}
    known = known - {".eps", ".ps", ".h5", ".hdf"} | set(_UNREADABLE)
    is_run = _is_run(folder)
    for path in _entries(folder):
        if path.is_dir():
            yield from image_files(path)
        elif path.suffix.lower() in known and not (is_run and path.with_suffix(".pdf").exists()):
            yield path


def _is_output(folder: Path) -> bool:
    """Whether it holds what lipsense wrote, and no sample."""
    if any(image_files(folder)):
        return False
    ours = folder.name == "runs" or (folder.name in _RUN_FOLDERS and _is_run(folder.parent))
    return ours or any(_is_run(path.parent) for path in folder.rglob("*.json"))


def _folders(root: Path) -> list[Path]:
    return [path for path in _entries(root) if path.is_dir() and not _is_output(path)]


def _as_displayed(headers: Sequence[Header], reading: Reading) -> Decoder:
    """The decoder for a model that lipsense trains: at its input size, or the commonest size."""
    if reading.shape:
        if len(reading.shape) != 3 or reading.shape[0] not in (1, 3):
            raise InputError(f"the model takes inputs of shape {list(reading.shape)}, not images")
        return Decoder(reading.shape[1:], reading.shape[0], as_displayed=True)
    usual = collections.Counter(header.size for header in headers).most_common(1)[0][0]
    size = tuple(max(1, round(side * min(1, LONGEST_SIDE / max(usual)))) for side in usual)
    grey = reading.mode == "L" if reading.mode else all(header.is_grey for header in headers)
    return Decoder(reading.sides or size, 1 if grey else 3, as_displayed=True)


def _as_stored(path: Path, header: Header, reading: Reading) -> Decoder:
    """The decoder for the user's own model, which converts only as --size and --mode ask."""
    if header.mode in ("P", "PA") and not reading.mode:
        raise InputError(f"{path} has a palette; say how your model reads it, with --mode RGB or L")
    channels = Image.getmodebands(reading.mode) if reading.mode else header.channels
    decoder = Decoder(reading.sides or header.size, channels, as_displayed=False, mode=reading.mode)
    if reading.shape and len(reading.shape) != 3:
        raise InputError(f"the model takes inputs of shape {list(reading.shape)}, not images")
    if reading.shape and reading.shape[1:] != decoder.size:
        height, width = reading.shape[1:]
        raise InputError(
            f"the model takes images of {height} x {width}, and {path} is {decoder.size[0]} x "
            f"{decoder.size[1]}; --size {height}x{width} resizes it"
        )
    if reading.shape and reading.shape[0] != channels:
        kind = "grey" if channels == 1 else reading.mode or header.mode
        raise InputError(
            f"the model takes {reading.shape[0]}-channel images, and this one is {kind}: {path}; "
            "--mode RGB or L converts it"
        )
    return decoder


def _decoder(paths: Sequence[Path], headers: Sequence[Header], reading: Reading) -> Decoder:
    if not reading.own:
        return _as_displayed(headers, reading)
    first = _as_stored(paths[0], headers[0], reading)
    for path, header in zip(paths, headers, strict=True):
        if (other := _as_stored(path, header, reading)).size != first.size:
            raise InputError(f"{paths[0]} and {path} differ in size; --size resizes them")
        if other != first:
            raise InputError(f"{paths[0]} and {path} differ in channels; --mode converts them")
    return first


def _read_files(groups: Sequence[Sequence[Path]], reading: Reading, root: Path) -> list[DiskSplit]:
    """Decodes each group of files to one shape. Training images get one channel if all are grey."""
    headers = {path: Header.read(path, not reading.own) for group in groups for path in group}
    decoder, kinds = _decoder(list(headers), list(headers.values()), reading), {*headers.values()}
    check_sample((decoder.channels, *decoder.size), "--size")
    if any(header.size != decoder.size for header in kinds):
        distributed.say(f"resizing images to {decoder.size[0]} x {decoder.size[1]}")
    as_bytes = all(map(decoder.keeps_bytes, kinds))
    grey = not (reading.own or reading.shape or reading.mode)

    def images(paths: Sequence[Path]) -> Iterator[np.ndarray]:
        nonlocal grey
        for path in paths:
            pixels = decoder(path, headers[path], as_bytes)
            grey = grey and bool((pixels[1:] == pixels[0]).all())
            yield pixels[None]

    found = [collect(images(group), root) for group in groups]
    final = replace(decoder, channels=1) if grey else decoder
    stretches = {header: final.stretch(header) for header in kinds}
    if any(gain > 1 for gain, *_ in stretches.values()):
        distributed.say("transparency and CMYK stretch a change, so those images get smaller radii")
    for samples, group in zip(found, groups, strict=True):
        samples.shape = final.channels, *final.size
        samples.names = np.array([str(path.relative_to(root)) for path in group], object)
        samples.stretch = np.array([stretches[headers[path]] for path in group])
    return found


def read_images(path: Path, reading: Reading) -> Source:
    """An unlabelled file or folder. For the user's own model, each image keeps its shape, and
    each run of images of one shape is a part."""
    if not (files := list(image_files(path)) if path.is_dir() else [path]):
        raise InputError(f"{path} has no images")
    reading.check_pixels(path)
    runs = itertools.groupby(
        files, lambda file: reading.own and _as_stored(file, Header.read(file, False), reading)
    )
    found = (_read_files([list(run)], reading, path.parent)[0] for _, run in runs)
    return Source([Part(samples, []) for samples in found], layout=DataLayout(pixels=True))


def _labelled(folder: Path, is_training: bool) -> tuple[list[Path], list[str]]:
    files, labels = [], []
    for each in _folders(folder):
        if not (found := list(image_files(each))) and is_training:
            raise InputError(f"{each} has no images")
        files += found
        labels += [each.name] * len(found)
    if not files:
        raise InputError(f"{folder} has no images in class folders")
    return files, labels


def _refuse_unnamed_splits(root: Path, train: Path | None, folders: Sequence[Path]) -> None:
    """Folders such as training_set/ and test_set/ would be taken for classes, or left out."""
    for first in [train] if train else [each for each in folders if "train" in each.name.lower()]:
        classes = {each.name for each in _folders(first)}
        for other in (each for each in folders if each != first):
            is_split = train or any(word in other.name.lower() for word in _TEST_NAMES)
            if is_split and classes & {each.name for each in _folders(other)}:
                raise InputError(
                    f"{root}: {first.name}/ and {other.name}/ look like two parts of one data "
                    "set; name them train/ and test/, or give one of them as the data"
                )


def read_folder(root: Path, reading: Reading) -> Source:
    """Class folders, directly in `root` or in its train/ and test/."""
    reading.check_pixels(root)
    named = {path.name.lower(): path for path in _folders(root)}
    train = named.get("train") or named.get("training")
    test = next(
        (named[name] for name in _TEST_NAMES if name in named and _folders(named[name])), None
    )
    if train and not _folders(train):  # a class of that name
        train = None
    if test and not (train or reading.test_only or reading.own):
        raise InputError(f"{root} has {test.name}/ but no train/")
    if not test:
        _refuse_unnamed_splits(root, train, list(named.values()))
    alone = reading.test_only or not train
    folders = [test] if test and alone else [train or root, *filter(None, [test])]
    listed = [_labelled(each, each != test and not reading.for_model) for each in folders]
    samples = _read_files([files for files, _ in listed], reading, root)
    parts = [Part(x, labels) for x, (_, labels) in zip(samples, listed, strict=True)]
    return Source(parts, test is not None, layout=DataLayout(pixels=True))
