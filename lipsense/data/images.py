"""Image files, and folders with one folder of them for each class."""

import collections
import contextlib
import warnings
from collections.abc import Iterator, Sequence
from pathlib import Path

import numpy as np
import torch
from PIL import Image, ImageOps

from lipsense import team
from lipsense.data.reading import Part, Reading, Source
from lipsense.data.spool import Spooled, check_sample, collect
from lipsense.errors import InputError

LONGEST_SIDE = 64  # of the default size
_TEST_NAMES = ("test", "testing", "val", "valid", "validation")
_UNREADABLE = (".heic", ".heif", ".svg", ".dcm")  # images, so skipping them would lose samples
_TURNED, _ORIENTATION = (5, 6, 7, 8), 0x0112


def _visible(name: str) -> bool:
    return not name.startswith((".", "__MACOSX", "@eaDir"))


def _folders(root: Path) -> list[Path]:
    return sorted(path for path in root.iterdir() if path.is_dir() and _visible(path.name))


def image_files(folder: Path) -> list[Path]:
    """At any depth. Hidden files, and those whose suffix is not an image's, are left out."""
    known = {s for s, kind in Image.registered_extensions().items() if kind in Image.OPEN}
    known = known - {".eps", ".ps", ".h5", ".hdf"} | set(_UNREADABLE)
    paths = (path for path in folder.iterdir() if _visible(path.name))
    found = []
    for path in sorted(paths):
        if path.is_dir():
            found += image_files(path)
        elif path.suffix.lower() in known:
            found.append(path)
    return found


@contextlib.contextmanager
def _opened(path: Path) -> Iterator[Image.Image]:
    try:
        with warnings.catch_warnings(action="error", category=Image.DecompressionBombWarning):
            image = Image.open(path)
        with image:
            yield image
    except (OSError, SyntaxError, Image.DecompressionBombError, Warning) as error:
        raise InputError(f"cannot read {path} as an image: {error}") from None


def _survey(path: Path) -> tuple[tuple[int, int], str]:
    """From the header: the upright height and width, and Pillow's mode."""
    with _opened(path) as image:
        if image.mode in ("I", "F"):
            raise InputError(f"{path} has 32 bits a channel, and so no known range; convert it")
        turned = "exif" in image.info and image.getexif().get(_ORIENTATION) in _TURNED
        return image.size if turned else image.size[::-1], image.mode


def _pixels(path: Path) -> np.ndarray:
    """[3, height, width] as a viewer shows it, which is upright and over white."""
    with _opened(path) as image:
        ImageOps.exif_transpose(image, in_place=True)
        if image.mode.startswith("I"):
            return np.stack([np.asarray(image, np.float32) / 65535] * 3)
        if image.has_transparency_data:
            image = Image.alpha_composite(
                Image.new("RGBA", image.size, "white"), image.convert("RGBA")
            )
        return np.asarray(image.convert("RGB")).transpose(2, 0, 1)


def _resized(pixels: np.ndarray, size: tuple[int, ...]) -> np.ndarray:
    """Each new pixel is a mean of old ones and is not rounded to a byte, so a change within an
    l-infinity budget stays within it."""
    values = torch.tensor(pixels, dtype=torch.float32) / (255 if pixels.dtype == np.uint8 else 1)
    return torch.nn.functional.adaptive_avg_pool2d(values, size).clamp(0, 1).numpy()  # type: ignore[arg-type]


def _size(sizes: collections.Counter[tuple[int, int]], reading: Reading) -> tuple[int, ...]:
    if reading.shape:
        if len(reading.shape) != 3 or reading.shape[0] not in (1, 3):
            raise InputError(f"the model takes inputs of shape {list(reading.shape)}, not images")
        return reading.shape[1:]
    if reading.size:
        return reading.size[0], reading.size[-1]
    usual = sizes.most_common(1)[0][0]
    return tuple(max(1, round(side * min(1, LONGEST_SIDE / max(usual)))) for side in usual)


def read_files(groups: Sequence[Sequence[Path]], reading: Reading, root: Path) -> list[Spooled]:
    """All at one size, and with one channel if the model has one or every image is grey."""
    surveys = [_survey(path) for group in groups for path in group]
    sizes = collections.Counter(size for size, _ in surveys)
    size, coloured = _size(sizes, reading), list[Path]()
    check_sample((3, *size), "--size")
    reading.check_pixels(root)
    if not reading.enlarges and any(h < size[0] or w < size[1] for h, w in sizes):
        raise InputError(f"an l2 radius needs images of at least the model's {size[0]} x {size[1]}")
    modes = {mode for _, mode in surveys}
    grey = any(Image.getmodebase(mode) == "L" for mode in modes)
    if not reading.enlarges and grey and reading.shape and reading.shape[0] == 3:
        raise InputError("an l2 radius of a colour model needs colour files, and one is grey")
    exact = set(sizes) == {size} and not any(mode.startswith("I") for mode in modes)
    if set(sizes) != {size}:
        team.say(f"resizing images to {size[0]} x {size[1]}")

    def images(paths: Sequence[Path]) -> Iterator[np.ndarray]:
        for path in paths:
            pixels = _pixels(path)
            if not coloured and (pixels[1:] != pixels[0]).any():
                coloured.append(path)
            if coloured and reading.shape and reading.shape[0] == 1:
                raise InputError(f"{path} is in colour, and the model takes grey images")
            yield (pixels if exact else _resized(pixels, size))[None]

    found = [collect(images(group), root) for group in groups]
    for samples, group in zip(found, groups, strict=True):
        samples.shape = reading.shape or (3 if coloured else 1, *size)
        samples.names = np.array([str(path.relative_to(root)) for path in group], object)
    return found


def _labelled(folder: Path, is_training: bool) -> tuple[list[Path], list[str]]:
    files, labels = [], []
    for each in _folders(folder):
        if not (found := image_files(each)) and is_training:
            raise InputError(f"{each} has no images")
        files += found
        labels += [each.name] * len(found)
    if not files:
        raise InputError(f"{folder} has no images in class folders")
    return files, labels


def read_folder(root: Path, reading: Reading) -> Source:
    """Class folders, directly in `root` or in its train/ and test/."""
    named = {path.name.lower(): path for path in _folders(root)}
    train = named.get("train") or named.get("training")
    test = next(
        (named[name] for name in _TEST_NAMES if name in named and _folders(named[name])), None
    )
    if train and not _folders(train):  # a class of that name
        train = None
    if test and not (train or reading.test_only):
        raise InputError(f"{root} has {test.name}/ but no train/")
    folders = [test] if test and reading.test_only else [train or root, *filter(None, [test])]
    listed = [_labelled(each, each != test and not reading.classes) for each in folders]
    samples = read_files([files for files, _ in listed], reading, root)
    parts = [Part(x, labels) for x, (_, labels) in zip(samples, listed, strict=True)]
    return Source(parts, test is not None, layout={"pixels": True})
