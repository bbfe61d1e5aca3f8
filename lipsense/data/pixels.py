"""Decodes an image file, and bounds how much decoding can amplify a change to the file."""

import contextlib
import math
import warnings
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import torch
from PIL import Image, ImageOps

from lipsense.errors import InputError

_CHANNELS = {"L": 1, "I;16": 1, "LA": 2, "RGB": 3, "P": 3, "RGBA": 4, "PA": 4, "CMYK": 4}
_BLENDED = ("LA", "RGBA", "PA", "CMYK")  # the last channel scales the others
_QUARTER_TURNS, _ORIENTATION = (5, 6, 7, 8), 0x0112
_LUMA = np.array([0.299, 0.587, 0.114])
_ROUNDOFF = 2.0**-24


@contextlib.contextmanager
def _opened(path: Path) -> Iterator[Image.Image]:
    try:
        with warnings.catch_warnings(action="error", category=Image.DecompressionBombWarning):
            image = Image.open(path)
        with image:
            yield image
    except InputError:
        raise
    except (OSError, SyntaxError, ValueError, Image.DecompressionBombError, Warning) as error:
        raise InputError(f"cannot read {path} as an image: {error}") from None


def _mode(image: Image.Image, path: Path) -> str:
    if image.mode.startswith("I;16") or (image.mode, image.format) == ("I", "PPM"):
        return "I;16"
    if image.mode in ("I", "F"):
        raise InputError(f"{path} has 32 bits a channel, and so no known range; convert it")
    if image.mode == "P" and image.has_transparency_data:
        return "PA"
    if image.mode not in ("1", *_CHANNELS):
        raise InputError(f"{path} has the colour mode {image.mode}; save it as RGB")
    return "L" if image.mode == "1" else image.mode


def _decoder_error(image: Image.Image, mode: str) -> float:
    """How far Pillow's value can be from the file's: it keeps 8 bits of 16-bit colour, and
    rescales a PGM or PPM file whose maximum is unusual."""
    full = 65535 if mode == "I;16" else 255
    for decoder, *_, arguments in getattr(image, "tile", ())[:1]:
        if decoder.startswith("ppm") and image.mode != "1" and full % arguments[-1]:
            return 1 / full
        if full == 255 and ";16" in str(arguments):
            return 1 / full
    return 0.0


@dataclass(frozen=True)
class Header:
    """What a file says about its pixels. `keyed` means that one colour stands for transparent."""

    size: tuple[int, int]
    mode: str
    keyed: bool
    error: float

    @classmethod
    def read(cls, path: Path, upright: bool) -> "Header":
        with _opened(path) as image:
            mode = _mode(image, path)
            rotated = upright and image.format != "TIFF"  # Pillow turns a TIFF as it opens it
            turned = rotated and image.getexif().get(_ORIENTATION) in _QUARTER_TURNS
            keyed = mode in ("L", "RGB") and image.has_transparency_data
            size = image.size if turned else image.size[::-1]
            return cls(size, mode, keyed, _decoder_error(image, mode))

    @property
    def channels(self) -> int:
        return _CHANNELS[self.mode]

    @property
    def is_grey(self) -> bool:
        return self.channels < 3


def _fractions(pixels: np.ndarray) -> np.ndarray:
    return pixels.astype(np.float32) / 255 if pixels.dtype == np.uint8 else pixels


def _enlargement(old: int, new: int) -> float:
    """The largest total weight of one old pixel in the new ones. By Schur's test, its root bounds
    the l2 norm of the resizing along one side."""
    if old >= new:
        return 1.0
    starts, ends = np.arange(new) * old // new, -(-np.arange(1, new + 1) * old // new)
    weights = 1 / (ends - starts)  # a new pixel is one old one, or the mean of two
    shares = np.bincount(np.r_[starts, ends - 1], np.r_[weights, weights * (weights < 1)])
    return float(shares.max())


@dataclass(frozen=True)
class Decoder:
    """Turns files into arrays [channels, *size], of bytes or of float32 in [0, 1].

    With `as_displayed`, an image is as a viewer shows it: upright, and over white. Otherwise it is
    as `PIL.Image.open` gives it, after `convert(mode)` if there is a `mode`.
    """

    size: tuple[int, ...]
    channels: int
    as_displayed: bool
    mode: str | None = None

    def keeps_bytes(self, header: Header) -> bool:
        blends = header.mode in _BLENDED or header.keyed or header.channels > self.channels
        return (
            header.size == self.size
            and header.mode != "I;16"
            and not (self.as_displayed and blends)
        )

    def __call__(self, path: Path, header: Header, as_bytes: bool) -> np.ndarray:
        with _opened(path) as image:
            if self.as_displayed:
                ImageOps.exif_transpose(image, in_place=True)
            pixels = np.atleast_3d(self._decode(image, header)).transpose(2, 0, 1)
        if len(pixels) > self.channels:
            pixels = np.tensordot(_LUMA, _fractions(pixels), 1).astype(np.float32)[None]
        if not as_bytes:  # each new pixel is a mean of old ones, and is not rounded to a byte
            values = torch.tensor(_fractions(pixels))
            pixels = torch.nn.functional.adaptive_avg_pool2d(values, self.size).clamp(0, 1).numpy()  # type: ignore[arg-type]
        return np.broadcast_to(pixels, (self.channels, *self.size))

    def _decode(self, image: Image.Image, header: Header) -> np.ndarray:
        if header.mode == "I;16":
            return np.asarray(image, np.float32) / 65535
        if not self.as_displayed:
            return np.asarray(image.convert(self.mode or header.mode))
        if header.mode == "CMYK":
            light = 255 - np.asarray(image, np.int32)
            return (light[..., :3] * light[..., 3:] / 255**2).astype(np.float32)
        if header.mode in _BLENDED or header.keyed:
            values = np.asarray(image.convert("RGBA"), np.int32)
            ink = (255 - values[..., :3]) * values[..., 3:]
            return ((255**2 - ink) / 255**2).astype(np.float32)
        return np.asarray(image.convert("L" if header.is_grey else "RGB"))

    def stretch(self, header: Header) -> tuple[float, float, float]:
        """Gains in l-infinity and l2, and a slack: a change d of the file's values, as fractions
        of their range, moves the array by at most gain * |d|, plus the slack in each value."""
        if self.as_displayed and header.keyed:  # the smallest change can turn a pixel white
            return math.inf, math.inf, 0.0
        # A product of two values in [0, 1] moves by at most the sum of their changes.
        blends = (
            header.mode in _BLENDED if self.as_displayed else self.mode and header.mode == "CMYK"
        )
        linf = 2.0 if blends else 1.0
        copied = header.is_grey and self.channels == 3
        squared = 3.0 if copied else 1.0
        squared += self.channels if blends else 0
        squared *= math.prod(map(_enlargement, header.size, self.size))
        # Each error counts twice: once for the file, and once for the changed file.
        slack = 2 * linf * header.error + _ROUNDOFF
        greyed = self.channels == 1 and not header.is_grey
        if self.mode:  # Pillow rounds each conversion to a byte
            slack += 1.01 * (greyed + bool(blends)) / 255
        if greyed or header.size != self.size:  # a float32 mean of n values errs by (n + 9) u / 2
            sides = (old // new + 2 for old, new in zip(header.size, self.size, strict=True))
            slack += (math.prod(sides) + 9) * _ROUNDOFF
        return linf, math.sqrt(squared), slack
