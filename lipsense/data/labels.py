"""From the labels as they were written to classes, and to a test set with a share of each."""

import re
from collections.abc import Sequence

import torch
from torch import Tensor

from lipsense.errors import InputError, listing

MAX_CLASSES = 1000
_TEST_SHARE = 5  # one in this many


def _canonical(label: str) -> str:
    """A spreadsheet or a float array writes the class 1 as 1.0."""
    return re.sub(r"^(-?\d+)[.,]0+$", r"\1", label)


def classes_in(labels: Sequence[str], own: list[str] | None, source: object) -> list[str]:
    """The source's own list, else the labels in order, and numbers by value."""
    found = own or sorted(set(map(_canonical, set(labels))))
    if not 2 <= len(found) <= MAX_CLASSES:
        raise InputError(
            f"{source} needs 2 to {MAX_CLASSES} classes, and has {len(found)}: {listing(found)}"
        )
    if own:
        return own
    spellings: dict[str, str] = {}
    for name in found:
        if len(name) > 1 and (other := spellings.setdefault(name.casefold(), name)) != name:
            raise InputError(f"{source} has both {other!r} and {name!r}; spell each class one way")
    return sorted(found, key=int) if all(re.fullmatch(r"-?\d{1,18}", c) for c in found) else found


def _places(labels: set[str], classes: Sequence[str]) -> dict[str, int]:
    """By name, in any letter case. Where no class is a number, a number is a position."""
    places = {name.casefold(): place for place, name in enumerate(classes)}
    if not any(name.isdigit() for name in classes):
        places |= {str(place): place for place in range(len(classes))}
    places |= {name: place for place, name in enumerate(classes)}
    spellings = {label: (label, _canonical(label), label.casefold()) for label in labels}
    return {
        label: next((places[text] for text in texts if text in places), -1)
        for label, texts in spellings.items()
    }


def numbered(
    labels: Sequence[str], own: list[str] | None, classes: Sequence[str], source: object
) -> Tensor:
    """Each label's place in `classes`. With the source's `own` list, labels index that."""
    names = {label: label for label in set(labels)}
    if own:
        by_position = all(_canonical(label).isdigit() for label in names)
        known = _places(set(names), [f"#{n}" for n in range(len(own))] if by_position else own)
        if by_position and set(map(_canonical, names)) <= set(own) and min(known.values()) < 0:
            known = _places(set(names), own)
        names = {label: own[place] if place >= 0 else f"{label}?" for label, place in known.items()}
    places = _places(set(names.values()), classes)
    if unknown := sorted(label for label, name in names.items() if places[name] < 0):
        raise InputError(
            f"{source} has the unknown label {unknown[0]!r}; the classes are {listing(classes)}"
        )
    return torch.tensor([places[names[label]] for label in labels])


def held_out(y: Tensor) -> Tensor:
    """Boolean: a fifth of each class, the same on every run. A lone sample is kept to train on."""
    order = torch.randperm(len(y), generator=torch.Generator().manual_seed(0))
    held = torch.zeros(len(y), dtype=torch.bool)
    for rows in order[y[order].argsort(stable=True)].split(y.bincount().tolist()):
        held[rows[: max(round(len(rows) / _TEST_SHARE), len(rows) > 1)]] = True
    return held
