"""The options for reading a source, and what a reader returns."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field

from lipsense.data.spool import DiskSplit
from lipsense.errors import InputError
from lipsense.io.metadata import DataLayout


@dataclass(frozen=True, kw_only=True)
class Reading:
    """How to read a source: first the user's options, then what an existing model requires."""

    label: str | None = None
    ignore: Sequence[str] = ()
    features: Sequence[str] | None = None  # a table's columns, in the model's order
    classes: Sequence[str] | None = None  # in the model's order
    size: Sequence[int] | None = None
    mode: str | None = None  # Pillow's "L" or "RGB"
    budgets: str | None = None
    domain: Sequence[float] | None = None
    shift: int | None = None
    flip: bool = False
    # A table's columns of attribute labels, the names of an array's, or a table for images.
    attributes: Sequence[str] = ()
    categories: Sequence[str] = ()  # a table's columns that hold names, even if they are numbers
    category_changes: int | None = None
    numbers_only: bool = False  # a table may have no categories and no missing cells
    tolerant: bool = False  # a table's bad rows go into `Source.errors`, and the rest are read
    new_classes: bool = False  # the test set may have classes that the training set lacks

    layout: DataLayout = field(default_factory=DataLayout)  # how its own table was read
    shape: tuple[int, ...] | None = None
    pixels: bool | None = None  # whether it was trained on bytes divided by 255
    own: bool = False  # lipsense did not train the model, so images stay as they are stored
    # For a sample's shape, the number of classes that the model scores, or None if it fails on it.
    scores: Callable[[tuple[int, ...]], int | None] | None = None
    orders_colours: bool = False  # the model itself moves colours from first to where it has them
    test_only: bool = False  # a source's own training set need not be read
    labelled: bool = True

    @property
    def for_model(self) -> bool:
        """Whether the data is read for an existing model, and not to train one."""
        return self.own or bool(self.classes)

    @property
    def learns_columns(self) -> bool:
        """Whether a table's categories and ranges are found from it, for a new model."""
        return self.labelled and not (self.for_model or self.numbers_only)

    @property
    def sides(self) -> tuple[int, int] | None:
        return (self.size[0], self.size[-1]) if self.size else None

    def check_pixels(self, source: object) -> None:
        if self.pixels is False:
            raise InputError(
                f"{source} holds 8-bit pixels, and the model was trained on numbers of their own "
                "scale; give it floats on that scale"
            )


@dataclass
class Part:
    samples: DiskSplit
    labels: list[str]
    classes: list[str] | None = None  # the part's own list, which its labels index


@dataclass
class Source:
    """What a reader returns: one part, or a training and a test part."""

    parts: list[Part]
    has_test_set: bool = False  # the last part is the source's own test set
    numeric: bool = False  # its labels come from arrays
    layout: DataLayout = field(default_factory=DataLayout)
    attributes: Sequence[str] = ()  # the names of the samples' attribute labels
    errors: dict[int, str] = field(default_factory=dict)  # why some rows, by number, are unusable
