"""The fields of a result row that tell of attributes and of possible classes."""

from collections.abc import Sequence
from typing import Any

import numpy as np
import torch

from lipsense.data import Split
from lipsense.experiment.evaluation import Outcome
from lipsense.model import Classifier
from lipsense.reasoning.hierarchy import Hierarchy
from lipsense.reporting.attributes import MEASURES
from lipsense.reporting.tables import FLAGS, Row
from lipsense.training.trainer import attribute_accuracies


def attribute_fields(model: Classifier, test: Split, labelled: Sequence[str], seed: int) -> Row:
    """Each measure by attribute, or nothing if no attribute has a known value."""
    with torch.random.fork_rng():
        torch.manual_seed(seed)  # a smoothed model draws noise
        found = attribute_accuracies(model, test, labelled)
    return {
        f"attribute_{measure}": {atom: shares[measure] for atom, shares in found.items()}
        for measure in (MEASURES if found else ())
    }


def set_fields(outcome: Outcome, hierarchy: Hierarchy) -> tuple[Row, dict[str, Any]]:
    """The row's fields, and the columns of its per-sample file."""
    if outcome.possible is None or outcome.family is None:
        return {}, {}
    possible = outcome.possible.cpu()
    row = {"possible_classes": int(possible.sum()) / len(possible)}
    listed = [" ".join(map(str, np.flatnonzero(each))) for each in possible.numpy()]
    columns: dict[str, Any] = {"possible": np.array(listed, object)}
    if hierarchy.atoms:
        columns["statement"] = np.array([atom or "" for atom in hierarchy.finest(possible)], object)
    for flag, flags in zip(FLAGS, outcome.family.T, strict=True) if hierarchy.kinds else ():
        row[f"family_{flag}"], columns[f"family_{flag}"] = (
            int(flags.sum()) / len(flags),
            flags.int(),
        )
    return row, columns
