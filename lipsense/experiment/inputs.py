"""The data and the budget of a run, from its settings and from any trained model."""

from dataclasses import replace
from typing import Any

from lipsense.data import HELD_OUT, NAMES, Dataset, load_dataset
from lipsense.errors import InputError
from lipsense.experiment.settings import READING, Options, Settings
from lipsense.model import Classifier


def check_deviations(model: Classifier) -> None:
    """A trained model's standard deviations are those of its training set, and never new ones."""
    if model.settings.get("layout", {}).get("unit") != "std":
        raise InputError("--budgets std needs a model that was trained with it")


def expectations(settings: Options, model: Classifier | None) -> dict[str, Any]:
    """How to read data: as the user asks, and as `model` read its own."""
    asked = {name: getattr(settings, name) for name in READING}
    if model is None:
        return asked
    if settings.domain or settings.size:
        raise InputError("a trained model brings its own --domain and --size")
    layout = model.settings.get("layout", {})
    if settings.budgets == "std":
        check_deviations(model)
    return asked | {
        "budgets": None if settings.budgets == "std" else settings.budgets,
        "shape": model.input_shape,
        "classes": model.classes,
        "features": layout.get("features"),
        "pixels": layout.get("pixels"),
        "label": settings.label or layout.get("label"),
    }


def choose_data(
    settings: Options, made: dict[str, Any], loaded: Dataset | None = None, **reading: Any
) -> tuple[str, Dataset]:
    """The data set's name and content. `made` is a checkpoint's settings, or empty."""
    name = settings.dataset or str(made.get("dataset", NAMES[0])).removesuffix(HELD_OUT)
    if not settings.dataset and name not in NAMES:
        raise InputError(f"the model was trained on {name!r}; name the data to test it on")
    data = loaded or load_dataset(name, settings.data_dir, **expectations(settings, None) | reading)
    if (whole := data.whole) is not None:
        data = replace(data, layout=data.layout | {"digest": data.digest})
        if settings.checkpoint and not _trained_on(made, data):
            data = replace(data, name=f"{data.name} (every sample)", test=whole)
        elif settings.checkpoint and settings.validation and not made["dataset"].endswith(HELD_OUT):
            raise InputError(f"the model was trained on the test samples of {data.name}{HELD_OUT}")
    return name, data.for_validation() if settings.validation else data


def _trained_on(made: dict[str, Any], data: Dataset) -> bool:
    """Whether the model learned from this source, so that only its held-out part can test it."""
    before = made.get("layout", {}).get("digest")
    if before not in (None, data.digest) and made["dataset"].removesuffix(HELD_OUT) == data.name:
        raise InputError(
            f"{data.name} has changed since the model was trained on part of it, so its held-out "
            "samples are unknown; put new samples under another name"
        )
    return before == data.digest


def default_budget(settings: Settings, made: dict[str, Any]) -> float:
    """The model's own, while it still means the same."""
    if settings.budgets not in (None, "std", "raw"):
        return 1.0
    same = made.get("norm") == settings.norm and settings.budgets != "raw"
    return made.get("eps", 0.1) if same else 0.1


def own_units(made: dict[str, Any]) -> tuple[list[float] | None, str | None]:
    """The units that a model was trained in, and what they count."""
    return made.get("units"), made.get("layout", {}).get("unit")
