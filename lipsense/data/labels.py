"""Turns labels as written in a file into class names and class indices."""

import re
import unicodedata
from collections.abc import Sequence
from decimal import Decimal

import numpy as np
import torch
from torch import Tensor

from lipsense.data.reading import Part, Source
from lipsense.errors import InputError, listing
from lipsense.io.cells import folded, plain_number

MAX_CLASSES = 1000
_TRUTH_VALUES = {"true": "1", "false": "0"}


def _canonical(label: str) -> str:
    """One spelling for equal labels: 01 and 1.0 are 1, and macOS's split accents are joined."""
    return plain_number(label) or unicodedata.normalize("NFC", label)


def classes_in(source: Source, name: str, with_test_set: bool = False) -> list[str]:
    """The source's own list, else its labels in order. Numbers are compared and ordered by value,
    except as the names of folders, which torchvision orders as text."""
    own, parts = source.parts[0].classes, source.parts[: 1 + with_test_set]
    labels = {label for part in parts for label in part.labels}
    by_value = source.numeric or bool(source.layout.features)
    spelled = (_canonical(t) if by_value else unicodedata.normalize("NFC", t) for t in labels)
    found = own or sorted(set(spelled))
    if not 2 <= len(found) <= MAX_CLASSES:
        raise InputError(
            f"{name} needs 2 to {MAX_CLASSES} classes, and has {len(found)}: {listing(found)}"
        )
    if own:
        return own
    spellings: dict[str, str] = {}
    for text in found:
        key = folded(text).rstrip(".") if len(text) > 1 else text
        if (other := spellings.setdefault(_TRUTH_VALUES.get(key, key), text)) != text:
            raise InputError(f"{name} has both {other!r} and {text!r}; spell each class one way")
    return sorted(found, key=Decimal) if by_value and all(map(plain_number, found)) else found


def _class_index(label: str, classes: Sequence[str], by_position: bool) -> int | None:
    """The class that is spelled the same, else the only one that is equal in value or in case."""
    canonical = _canonical(label)
    for spelling in label, canonical:
        if spelling in classes:
            return classes.index(spelling)
    if by_position and re.fullmatch(r"\d{1,9}", canonical):
        return int(canonical) if int(canonical) < len(classes) else None
    key = canonical.casefold()
    alike = [place for place, name in enumerate(classes) if _canonical(name).casefold() == key]
    return alike[0] if len(alike) == 1 else None


def label_indices(part: Part, source: Source, classes: Sequence[str], name: str) -> Tensor:
    """Each label's index in `classes`, matched by name in any letter case.

    A number in an array is an index into the part's own list of classes, or else into `classes`,
    unless those are numbers themselves.
    """
    places = {}
    for label in sorted(set(part.labels)):
        text = label
        if part.classes and re.fullmatch(r"\d{1,9}", number := _canonical(label)):
            text = part.classes[int(number)] if int(number) < len(part.classes) else f"#{label}"
        by_position = source.numeric and not part.classes and not any(map(str.isdigit, classes))
        if (place := _class_index(text, classes, by_position)) is None:
            raise InputError(
                f"{name} has the unknown label {text!r}; the classes are {listing(classes)}"
            )
        places[label] = place
    return torch.from_numpy(np.fromiter(map(places.__getitem__, part.labels), np.int64))
