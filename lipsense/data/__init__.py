"""Data sets: by name, from the user's files, or from a torch `Dataset`."""

from lipsense.data.loading import NAMES, load_dataset, read_inputs, read_rows
from lipsense.data.reading import Reading
from lipsense.data.samples import Split
from lipsense.data.sets import HELD_OUT, Dataset

__all__ = [
    "HELD_OUT",
    "NAMES",
    "Dataset",
    "Reading",
    "Split",
    "load_dataset",
    "read_inputs",
    "read_rows",
]
