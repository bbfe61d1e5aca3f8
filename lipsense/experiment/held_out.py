"""Chooses a run's test samples, so that none of them is one that the model was trained on."""

from dataclasses import replace

import numpy as np
import torch

from lipsense import distributed
from lipsense.data import HELD_OUT, Dataset, hashing
from lipsense.data.splitting import hold_out
from lipsense.errors import InputError
from lipsense.io.metadata import Origin


def _drop_known(data: Dataset, known: np.ndarray) -> Dataset:
    seen = torch.from_numpy(hashing.among(hashing.sample_hashes(data.test), known))
    if not (count := int(seen.sum())):
        return data
    if count == len(seen):
        kind = "images" if len(data.test.shape) == 3 else "samples"
        raise InputError(
            f"all {count} test {kind} of {data.name} are training samples, and a model that is "
            f"trained on the test {kind} has no test accuracy"
        )
    distributed.say(
        f"leaving out {count} of the {len(seen)} test samples, which are training samples"
    )
    return replace(data, test=data.test.subset(~seen), overlap=count)


def for_training(data: Dataset, validation: bool, tests: bool) -> Dataset:
    """The data to train on. Its layout records the source and the training samples."""
    layout = data.layout if data.whole is None else replace(data.layout, digest=data.digest)
    data = data.for_validation() if validation else data
    known = hashing.sample_hashes(data.train)
    data = replace(data, layout=replace(layout, training_samples=hashing.encode(known)))
    return _drop_known(data, known) if tests else data


def _as_trained(data: Dataset, origin: Origin) -> Dataset | None:
    """The source as it was split in training, or None if it is another source."""
    layout = origin.layout
    if (whole := data.whole) is None or layout.digest is None:
        return None
    if layout.training_samples is None:  # such a model's split ignored repeated samples
        train, test = hold_out(whole, by_content=False)
        data = replace(data, train=train, test=test)
    if data.digest == layout.digest:
        return data
    if (origin.dataset or "").removesuffix(HELD_OUT) == data.name:
        # An edited training sample has a new hash, so a file may only gain rows or reorder them.
        record, present = layout.training_samples, hashing.sample_hashes(whole)
        if not (record and hashing.among(hashing.decode(record), present).all()):
            raise InputError(
                f"{data.name} has changed since the model was trained on part of it, so its "
                "held-out samples are unknown; put new samples under another name"
            )
    return None


def for_checkpoint(data: Dataset, origin: Origin, validation: bool) -> Dataset:
    """The data without a trained model's training samples in its test set.

    If the model does not record them, they are taken to be the source's own training set.
    """
    record, same = origin.layout.training_samples, _as_trained(data, origin)
    data, is_new = same or data, same is None and data.whole is not None
    if validation:
        if same and not (origin.dataset or "").endswith(HELD_OUT):
            raise InputError(f"the model was trained on the test samples of {data.name}{HELD_OUT}")
        data = data.for_validation(by_content=record is not None or not origin.is_trained)
    elif is_new:
        assert data.whole is not None
        data = replace(data, test=data.whole)
    if record:
        data = _drop_known(data, hashing.decode(record))
    elif not is_new and len(data.train):
        data = _drop_known(data, hashing.sample_hashes(data.train))
    if is_new and not (validation or data.overlap):
        return replace(data, name=f"{data.name} (every sample)")
    return data
