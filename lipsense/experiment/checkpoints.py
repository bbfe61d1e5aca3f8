"""Matching a stored model to the data that it may be tested on."""

from collections.abc import Sequence
from typing import Any

from lipsense.data import HELD_OUT, NAMES, Dataset, load_dataset
from lipsense.errors import InputError
from lipsense.experiment.settings import Options


def choose_data(
    settings: Options, made: dict[str, Any], loaded: Dataset | None = None
) -> tuple[str, Dataset]:
    """The data set's name and content. `made` is a checkpoint's settings, or empty."""
    name = settings.dataset or str(made.get("dataset", NAMES[0])).removesuffix(HELD_OUT)
    if not settings.dataset and name not in NAMES:
        raise InputError(f"the checkpoint was trained on {name!r}; give its folder as --dataset")
    data = loaded or load_dataset(name, settings.data_dir)
    return name, data.for_validation() if settings.validation else data


def check_checkpoint(
    settings: Options, made: dict[str, Any], classes: Sequence[str] | None, data: Dataset
) -> None:
    if settings.backend or settings.epochs:
        raise InputError("--checkpoint skips training, so --backend and --epochs do not apply")
    if classes and [c.lower() for c in classes] != [c.lower() for c in data.classes]:
        raise InputError(f"the checkpoint has the classes {classes}, not {data.classes}")
    trained = str(made.get("dataset"))
    whole = trained.removesuffix(HELD_OUT)
    # `mnist-5k` and every validation split are cut from a training set.
    if (whole == "mnist" and data.name.startswith("mnist-5k")) or data.name == trained + HELD_OUT:
        raise InputError(
            f"the checkpoint was trained on the test images of {data.name}; pass "
            f"--dataset {whole}, without --validation"
        )
