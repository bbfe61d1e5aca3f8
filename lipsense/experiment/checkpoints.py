"""Matching a trained model to the data that it may be tested on."""

from collections.abc import Sequence
from dataclasses import replace
from typing import Any

from torch import Tensor

from lipsense import storage
from lipsense.conversion import convert
from lipsense.data import HELD_OUT, NAMES, Dataset, load_dataset
from lipsense.errors import InputError, listing
from lipsense.experiment.settings import READING, Options, Settings
from lipsense.files import read_text
from lipsense.model import Classifier
from lipsense.plugins import is_reference, user_module
from lipsense.reasoning.decision import Reasoner
from lipsense.reasoning.knowledge_base import KnowledgeBase
from lipsense.threat import Domain


def stored_model(settings: Options) -> Classifier | None:
    """None if there is no checkpoint, or if it is the user's own module."""
    if settings.checkpoint and is_reference(str(settings.checkpoint)):
        return None
    if settings.weights:
        raise InputError("--weights goes with your own model, named as package.module:factory")
    return storage.load(settings.checkpoint) if settings.checkpoint else None


def own_model(
    settings: Settings, x: Tensor, domain: Domain, classes: Sequence[str] | None
) -> Classifier:
    """With rules, its outputs are the logits of the classes, or else of every atom in order."""
    network = convert(user_module(str(settings.checkpoint), settings.weights, "model"), x)
    tight = "interval+crown" if settings.norm != "l2" else "radius+crown"
    made = {
        "backend": str(settings.checkpoint),
        "norm": settings.norm or "linf",
        "certifier": tight,
    }
    model = Classifier(network, input_shape=x.shape[1:], domain=domain, settings=made)
    outputs = model.logits(x[:1]).shape[1]
    if settings.rules and classes and outputs > len(classes):
        model.reasoner = Reasoner.for_classes(KnowledgeBase.read(settings.rules), classes)
    model.classes = list(classes or map(str, range(max(outputs, 2))))
    return model


def with_settings(model: Classifier, settings: Settings) -> Classifier:
    """Under any new rules or decision."""
    if settings.rules:
        if not model.classes:
            raise InputError("--rules needs a model that names its classes")
        model = model.with_rules(read_text(settings.rules), model.classes, str(settings.rules))
    if settings.decision and model.reasoner:
        model.reasoner = model.reasoner.replace(decision=settings.decision)
    return model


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


def check_checkpoint(
    settings: Options, made: dict[str, Any], classes: Sequence[str] | None, data: Dataset
) -> None:
    if settings.backend or settings.epochs:
        raise InputError("--checkpoint skips training, so --backend and --epochs do not apply")
    if classes and [c.lower() for c in classes] != [c.lower() for c in data.classes]:
        raise InputError(
            f"the model has the classes {listing(classes)}, not {listing(data.classes)}"
        )
    trained = str(made.get("dataset"))
    whole = trained.removesuffix(HELD_OUT)
    # `mnist-5k` and every validation split are cut from a training set.
    if (whole == "mnist" and data.name.startswith("mnist-5k")) or data.name == trained + HELD_OUT:
        raise InputError(
            f"the checkpoint was trained on the test images of {data.name}; test it on "
            f"{whole}, without --validation"
        )


def default_budget(settings: Settings, made: dict[str, Any]) -> float:
    """The model's own, while it still means the same."""
    if settings.budgets not in (None, "std", "raw"):
        return 1.0
    same = made.get("norm") == settings.norm and settings.budgets != "raw"
    return made.get("eps", 0.1) if same else 0.1
