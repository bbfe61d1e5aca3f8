"""What a model records about how it was made. Files store it under the key `settings`."""

import functools
import math
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field, fields
from typing import Any, Self

import numpy as np

from lipsense.errors import InputError
from lipsense.schema import Schema


def is_text(value: Any) -> bool:
    return isinstance(value, str)


def _is_amount(value: Any) -> bool:
    return isinstance(value, int | float) and 0 <= value < 1e300


def _list_of(is_valid: Callable[[Any], bool]) -> Callable[[Any], bool]:
    return lambda values: isinstance(values, list | tuple) and all(map(is_valid, values))


def _is_by_name(values: Any) -> bool:
    return isinstance(values, Mapping) and all(map(_is_amount, values.values()))


def _is_range(ends: Any) -> bool:
    numbers = _list_of(lambda end: isinstance(end, int | float) and math.isfinite(end))
    return numbers(ends) and len(ends) == 3 and ends[0] <= ends[1] <= ends[2]


def _is_categories(columns: Any) -> bool:
    return isinstance(columns, Mapping) and all(map(_list_of(is_text), columns.values()))


def features_of(heading: str, names: Sequence[str] | None) -> list[str]:
    """A column's features: one such as `colour(red)` for each of its names, or else itself."""
    return [f"{heading}({name})" for name in names] if names else [heading]


def checked(is_valid: Callable[[Any], bool]) -> Any:
    """An optional field whose value must pass this test."""
    return field(default=None, metadata={"is_valid": is_valid})


@dataclass(frozen=True, kw_only=True)
class _Record:
    """`stored` is the mapping that it was read from, which keeps the keys that are no fields."""

    stored: Mapping[str, Any] = field(default_factory=dict, repr=False, compare=False)

    def __post_init__(self) -> None:
        for each in fields(self):
            value, is_valid = getattr(self, each.name), each.metadata.get("is_valid")
            if is_valid and value is not None and not is_valid(value):
                raise InputError(f"the model's setting {each.name} is {value!r}")

    @classmethod
    def read(cls, stored: Mapping[str, Any] | Self | None) -> Self:
        if stored is None or isinstance(stored, cls):
            return stored or cls()
        if not isinstance(stored, Mapping):
            raise InputError(f"settings must map names to values, got {stored!r}")
        known = {}
        for each in (each for each in fields(cls)[1:] if each.name in stored):
            value = stored[each.name]
            value = value.tolist() if hasattr(value, "tolist") else value
            known[each.name] = each.default.read(value) if each.name == "layout" else value  # type: ignore[union-attr]
        return cls(stored=dict(stored), **known)

    def as_dict(self) -> dict[str, Any]:
        """The file form. A field at its default is left out, unless it was read."""
        found = dict(self.stored)
        for each in fields(self)[1:]:
            if (value := getattr(self, each.name)) != each.default or each.name in found:
                found[each.name] = value.as_dict() if isinstance(value, _Record) else value
        return found


@dataclass(frozen=True, kw_only=True)
class DataLayout(_Record):
    """How the training data was read, so that more files can be read in the same way."""

    features: Sequence[str] | None = checked(_list_of(is_text))  # a table's, in order
    label: str | None = checked(is_text)  # a table's column of classes
    unused: Sequence[str] | None = checked(_list_of(is_text))  # its columns that were not read
    size: Sequence[int] | None = checked(_list_of(lambda side: type(side) is int and side > 0))
    mode: str | None = checked(is_text)  # Pillow's "L" or "RGB"
    pixels: bool | None = None  # whether the values are bytes divided by 255
    symbols: bool | None = None  # whether they are a transmitter's complex symbols
    unit: str | None = checked(lambda unit: unit in ("std", "budgets"))  # what eps counts
    digest: str | None = None  # of the source, if the test set was cut from it
    training_samples: str | None = checked(is_text)  # their hashes, from `hashing.encode`
    # The names in each categorical column. One that holds 0 and 1 has none.
    categories: Mapping[str, Sequence[str]] | None = checked(_is_categories)
    ranges: Sequence[Sequence[float]] | None = checked(_list_of(_is_range))  # as in `Schema`
    category_changes: int | None = checked(lambda count: type(count) is int)

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.ranges and len(self.ranges) != len(self.features or ()):
            raise InputError("the model's setting ranges needs an entry for each feature")

    @functools.cached_property
    def spans(self) -> dict[str, slice]:
        """The features of each of a table's columns."""
        features, found, start = list(self.features or ()), {}, 0
        owned = {h: features_of(h, names) for h, names in (self.categories or {}).items()}
        by_first = {own[0]: heading for heading, own in owned.items()}
        while start < len(features):
            heading = by_first.get(features[start], features[start])
            found[heading] = slice(start, start := start + len(owned.get(heading, [heading])))
        if any(features[found.get(h, slice(0))] != own for h, own in owned.items()):
            raise InputError("the model's categories do not match its features")
        return found

    @functools.cached_property
    def schema(self) -> Schema | None:
        """None unless the ranges of a table's features were recorded in training."""
        if not self.ranges:
            return None
        categorical = {heading: self.spans[heading] for heading in self.categories or ()}
        return Schema(np.array(self.ranges, float), categorical, self.category_changes or 0)


@dataclass(frozen=True, kw_only=True)
class Origin(_Record):
    """What classifiers and links both record. `dataset` is None unless lipsense trained it."""

    dataset: str | None = checked(is_text)
    layout: DataLayout = DataLayout()
    backend: str | None = None
    preset: str | None = None
    seed: int | None = None
    train_seconds: float | None = checked(_is_amount)

    @property
    def is_trained(self) -> bool:
        return self.dataset is not None


@dataclass(frozen=True, kw_only=True)
class Metadata(Origin):
    """A classifier's origin, the budget that it was trained for, and its default certifier."""

    norm: str | None = checked(is_text)
    eps: float | None = checked(_is_amount)
    units: Sequence[float] | None = checked(_list_of(_is_amount))  # feature i moves eps * units[i]
    certifier: str | None = checked(is_text)
    epochs: float | None = None
    # Each attribute sensor's balanced accuracy, on training samples.
    attribute_accuracy: Mapping[str, float] | None = checked(_is_by_name)

    @property
    def unit(self) -> str | None:
        """What eps counts. Units that were given in Python are budgets."""
        return self.layout.unit or ("budgets" if self.units else None)

    def as_dict(self) -> dict[str, Any]:
        """A budget is always stored with its units, which are null for the data's own."""
        return super().as_dict() | ({} if self.eps is None else {"units": self.units})
