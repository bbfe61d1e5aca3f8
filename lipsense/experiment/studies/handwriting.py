"""Reads a file of handwritten words, letter by letter, and the word list that goes with it."""

import string
from collections.abc import Sequence
from dataclasses import dataclass, replace
from pathlib import Path

import numpy as np
import torch
from torch import Tensor

from lipsense import distributed
from lipsense.data import HELD_OUT, Dataset, Split, hashing
from lipsense.errors import InputError
from lipsense.experiment.studies.groups import read_arrays
from lipsense.structured.word_lists import read_words

ALPHABET = tuple(string.ascii_lowercase)


def spelled(letters: Sequence[int]) -> str:
    return "".join(ALPHABET[letter] for letter in letters)


@dataclass(frozen=True)
class Words:
    """Letters, word after word. `numbers` has each word's place in the file."""

    letters: Split
    lengths: Tensor
    numbers: Tensor

    def subset(self, kept: Tensor) -> "Words":
        """The words that the Boolean `kept` marks."""
        letters = self.letters[kept.repeat_interleave(self.lengths)]
        return Words(letters, self.lengths[kept], self.numbers[kept])

    def texts(self) -> list[str]:
        return [spelled(word.tolist()) for word in self.letters.y.split(self.lengths.tolist())]

    def of_length(self, length: int) -> Tensor:
        """[words, length]: the rows of their letters."""
        starts = self.lengths.cumsum(0) - self.lengths
        return starts[self.lengths == length, None] + torch.arange(length)


def _read(path: Path) -> tuple[Words, Tensor]:
    """The words, and each one's fold."""
    x, y, lengths, folds = read_arrays(path, "x", "y", "word_length", "word_fold")
    if not all(each.ndim == 1 and each.dtype.kind in "iu" for each in (y, lengths, folds)):
        raise InputError(f"y, word_length and word_fold in {path} must be lists of integers")
    if x.ndim != 3 or not 0 < len(x) == len(y) == lengths.sum() or len(folds) != len(lengths):
        raise InputError(
            f"{path} needs images x [letters, height, width], a label y for each, and a "
            "word_length and a word_fold for each word"
        )
    if lengths.min() < 1 or y.min() < 0 or y.max() >= len(ALPHABET):
        raise InputError(f"{path} needs labels from 0 for a to 25 for z, and no empty word")
    images = torch.from_numpy(x.astype(np.float32))[:, None]
    images = images / 255 if x.dtype == np.uint8 and x.max() > 1 else images
    labels, sizes, fold = (torch.from_numpy(each.astype(np.int64)) for each in (y, lengths, folds))
    return Words(Split(images, labels), sizes, torch.arange(len(sizes))), fold


def _without_test_images(train: Words, test: Words) -> Words:
    """Simple letters repeat pixel for pixel. Each training image that is also a test image gives
    way to another of its letter, and a word for which there is none is dropped."""
    x, y = train.letters.x.clone(), train.letters.y
    hashes = map(hashing.sample_hashes, (train.letters, test.letters))
    seen, random = torch.from_numpy(hashing.among(*hashes)), torch.Generator().manual_seed(0)
    for letter in y[seen].unique().tolist():
        rows = seen & (y == letter)
        if len(others := x[~seen & (y == letter)]):
            x[rows] = others[torch.randint(len(others), (int(rows.sum()),), generator=random)]
            seen = seen & ~rows
    clean = torch.tensor([not word.any() for word in seen.split(train.lengths.tolist())])
    return replace(train, letters=Split(x, y)).subset(clean)


def read_folds(path: Path, fold: int, validation: bool) -> tuple[Words, Words, Dataset]:
    """The training words, the test words, and their letters as a data set.

    With `validation`, the next fold is the test set, and `fold` is left out.
    """
    words, folds = _read(path)
    if fold not in (present := folds.unique().tolist()) or len(present) < 2 + validation:
        raise InputError(f"{path} needs words in fold {fold}, and in others to train on")
    tested = present[(present.index(fold) + validation) % len(present)]
    test = words.subset(folds == tested)
    train = _without_test_images(words.subset((folds != fold) & (folds != tested)), test)
    if not len(train.lengths):
        raise InputError(f"every training word of {path} repeats images of fold {tested}")
    test.letters.names = test.numbers.repeat_interleave(test.lengths).numpy()
    name = f"{path.name}, fold {fold}{HELD_OUT * validation}"
    return train, test, Dataset(name, train.letters, test.letters, list(ALPHABET))


def read_lexicon(path: Path, training_words: Sequence[str]) -> list[str]:
    """The file's words of letters from a to z, in lower case.

    Kassel's words lack their first letters. The list's are dropped too if it then holds more of
    the training words.
    """
    whole = {word.lower() for word in read_words(path) if word.isascii() and word.isalpha()}
    cut = {word[1:] for word in whole if len(word) > 1}
    if not whole:
        raise InputError(f"{path} has no word of letters from a to z")
    if len(cut.intersection(training_words)) > len(whole.intersection(training_words)):
        distributed.say(f"dropping the first letters in {path.name}, as the training words do")
        return sorted(cut)
    return sorted(whole)
