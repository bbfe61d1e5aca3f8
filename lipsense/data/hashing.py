"""Hashes that recognise a sample by its values, whatever its file, position or dtype."""

import base64
import hashlib
import math

import numpy as np

from lipsense.data.samples import Split
from lipsense.errors import InputError

MAX_RECORDED = 8_000_000  # hashes; a safetensors header holds at most 100 MB
_LOW = np.uint64(0xFFFF)
_EXACT = 2.0**24  # float32 holds every whole number up to this


def _hashed(values: np.ndarray, weights: np.ndarray) -> np.ndarray:
    """Multiply-shift hashing of each row's float32 bits. The high bits are the well-mixed ones."""
    bits = (values.astype(np.float32) + np.float32(0)).view(np.uint32)  # -0.0 + 0.0 is 0.0
    return np.einsum("ij,j->i", bits ^ (bits >> 16), weights)


def sample_hashes(split: Split) -> np.ndarray:
    """One uint64 a sample.

    The high 48 bits hash its values rounded to float32, so they survive a change of dtype, and
    the digits that a spreadsheet drops. The low 16 hash the whole numbers that this rounding
    loses, so that timestamps stay apart. They are 0 if it loses none.
    """
    seed = hashlib.shake_128(b"lipsense samples")  # stored models depend on these weights
    weights = np.frombuffer(seed.digest(8 * math.prod(split.shape)), "<u8")
    hashes = [np.zeros(0, np.uint64)]
    with np.errstate(over="ignore"):
        for chunk in split.chunks():
            values = chunk.detach().cpu().flatten(1).numpy()
            found = _hashed(values, weights) & ~_LOW
            if values.dtype == np.float64 and (np.abs(values) > _EXACT).any():
                values = np.nan_to_num(values)  # a missing cell loses nothing
                found |= _hashed(np.rint(values - values.astype(np.float32)), weights) >> 48
            hashes.append(found)
    return np.concatenate(hashes)


def among(hashes: np.ndarray, known: np.ndarray) -> np.ndarray:
    """Boolean: which samples are known. If either side is float32, both are compared in it."""
    if not ((hashes & _LOW).any() and (known & _LOW).any()):
        hashes, known = hashes & ~_LOW, known & ~_LOW
    return np.isin(hashes, known)


def encode(hashes: np.ndarray) -> str:
    """Base64 of the distinct hashes in order, or "" if a model file cannot hold them."""
    distinct = np.unique(hashes).astype("<u8")
    return base64.b64encode(distinct.tobytes()).decode() if len(distinct) <= MAX_RECORDED else ""


def decode(text: str) -> np.ndarray:
    try:
        return np.frombuffer(base64.b64decode(text, validate=True), "<u8")
    except (TypeError, ValueError):
        raise InputError("the model's record of its training samples is damaged") from None
