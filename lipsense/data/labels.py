"""From the labels as they were written to classes, and to a test set with a share of each."""

import re
import unicodedata
from collections.abc import Sequence

import torch
from torch import Tensor

from lipsense.data.reading import Part, Source
from lipsense.errors import InputError, listing

MAX_CLASSES = 1000
_TEST_SHARE = 5  # one in this many


def _canonical(label: str) -> str:
    """A spreadsheet or a float array writes the class 1 as 1.0, and macOS splits off accents."""
    label = unicodedata.normalize("NFC", label)
    return re.sub(r"^(-?\d+)(\.0+|,00?)$", r"\1", label)


def classes_in(source: Source, name: str) -> list[str]:
    """The source's own list, else its labels in order. Numbers go by value, except as the names of
    folders, which torchvision orders as text."""
    own, labels = source.parts[0].classes, set(source.parts[0].labels)
    found = own or sorted(set(map(_canonical, labels)))
    if not 2 <= len(found) <= MAX_CLASSES:
        raise InputError(
            f"{name} needs 2 to {MAX_CLASSES} classes, and has {len(found)}: {listing(found)}"
        )
    if own:
        return own
    spellings: dict[str, str] = {}
    for text in found:
        bare = unicodedata.normalize("NFKC", text).casefold().rstrip(".")
        if len(text) > 1 and (other := spellings.setdefault(bare, text)) != text:
            raise InputError(f"{name} has both {other!r} and {text!r}; spell each class one way")
    by_value = source.numeric or "features" in source.layout
    numbers = by_value and all(re.fullmatch(r"-?\d{1,18}", text) for text in found)
    return sorted(found, key=int) if numbers else found


def _place(label: str, classes: Sequence[str], by_position: bool) -> int | None:
    for spelling in label, _canonical(label):
        if spelling in classes:
            return classes.index(spelling)
    alike = [place for place, name in enumerate(classes) if name.casefold() == label.casefold()]
    if by_position and re.fullmatch(r"\d{1,9}", number := _canonical(label)):
        alike = [int(number)] * (int(number) < len(classes))
    return alike[0] if len(alike) == 1 else None


def numbered(part: Part, source: Source, classes: Sequence[str], name: str) -> Tensor:
    """Each label's place in `classes`, by name in any letter case.

    A number in an array is a position in the part's own list of classes, or else in `classes`,
    unless those are numbers themselves.
    """
    places = {}
    for label in sorted(set(part.labels)):
        text = label
        if part.classes and re.fullmatch(r"\d{1,9}", number := _canonical(label)):
            text = part.classes[int(number)] if int(number) < len(part.classes) else f"#{label}"
        by_position = source.numeric and not part.classes and not any(map(str.isdigit, classes))
        if (place := _place(text, classes, by_position)) is None:
            raise InputError(
                f"{name} has the unknown label {text!r}; the classes are {listing(classes)}"
            )
        places[label] = place
    return torch.tensor([places[label] for label in part.labels])


def held_out(y: Tensor) -> Tensor:
    """Boolean: a fifth of each class, the same on every run. A lone sample is kept to train on."""
    order = torch.randperm(len(y), generator=torch.Generator().manual_seed(0))
    held = torch.zeros(len(y), dtype=torch.bool)
    for rows in order[y[order].argsort(stable=True)].split(y.bincount().tolist()):
        held[rows[: max(round(len(rows) / _TEST_SHARE), len(rows) > 1)]] = True
    return held
