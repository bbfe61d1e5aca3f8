"""Deterministic test and validation splits, which keep equal samples on the same side."""

import numpy as np
import torch
from torch import Tensor

from lipsense.data.hashing import sample_hashes
from lipsense.data.samples import Split, spread_sample

_TEST_SHARE, _VALIDATION_SHARE = 5, 6  # one in this many


def _groups(samples: Split, by_content: bool) -> tuple[Tensor, Tensor]:
    """The first row of each group of equal samples, in the file's order, and each row's group."""
    if not by_content:
        return torch.arange(len(samples)), torch.arange(len(samples))
    hashes = sample_hashes(samples)
    ordered = np.sort(hashes)
    if (ordered[1:] != ordered[:-1]).all():
        return _groups(samples, by_content=False)
    _, first, group = np.unique(hashes, return_index=True, return_inverse=True)
    return torch.from_numpy(first[group]).unique(return_inverse=True)


def _split_by(samples: Split, held: Tensor) -> tuple[Split, Split]:
    return samples.subset((~held).nonzero()[:, 0]), samples.subset(held.nonzero()[:, 0])


def hold_out(samples: Split, by_content: bool = True) -> tuple[Split, Split]:
    """A training set, and a test set with a fifth of each class's distinct samples.

    A class's only sample is kept to train on. Without `by_content`, every row counts as distinct.
    """
    first, group = _groups(samples, by_content)
    y = samples.y[first]
    order = torch.randperm(len(y), generator=torch.Generator().manual_seed(0))
    held = torch.zeros(len(y), dtype=torch.bool)
    for rows in order[y[order].argsort(stable=True)].split(y.bincount().tolist()):
        held[rows[: max(round(len(rows) / _TEST_SHARE), len(rows) > 1)]] = True
    return _split_by(samples, held[group])


def hold_out_validation(samples: Split, by_content: bool = True) -> tuple[Split, Split]:
    """A training set, and a validation set with a sixth of the distinct samples."""
    first, group = _groups(samples, by_content)
    held = torch.zeros(len(first), dtype=torch.bool)
    held[spread_sample(len(first), max(1, len(first) // _VALIDATION_SHARE))] = True
    return _split_by(samples, held[group])
