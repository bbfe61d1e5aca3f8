"""The data and the budget of a run, from its settings and from any trained model."""

import functools
from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import torch
from torch import nn

from lipsense.data import HELD_OUT, NAMES, Dataset, Reading, load_dataset
from lipsense.errors import InputError, listing
from lipsense.experiment import held_out
from lipsense.experiment.settings import READING, Options, Settings
from lipsense.io.metadata import Metadata, Origin
from lipsense.model import Classifier
from lipsense.network.frozen import copy_of
from lipsense.storage.onnx import OnnxModule
from lipsense.threat import Threat, check_budget

_PROBES = 5  # samples; a batch that no layer mistakes for an image's channels


def metadata_of(model: nn.Module | None) -> Metadata:
    return model.metadata if isinstance(model, Classifier) else Metadata()


def check_deviations(metadata: Metadata) -> None:
    """--budgets std on a stored model means the standard deviations of its training set."""
    if metadata.layout.unit != "std":
        raise InputError("--budgets std needs a model that was trained with it")


@torch.no_grad()
def count_scores(module: nn.Module, shape: tuple[int, ...]) -> int | None:
    """How many classes it scores for samples of this shape, or None if it fails on them."""
    like = next(module.parameters(), torch.zeros(()))
    try:
        scores = copy_of(module)(like.new_zeros(_PROBES, *shape))
        return max(2, scores[0].numel()) if len(scores) == _PROBES else None
    except Exception:  # the user's code may raise anything, and conversion reports it
        return None


def agreed_order(option: str, asked: Sequence[str], stated: Any) -> list[str] | None:
    """The names from the option or from the model. If both give them, they must agree."""
    stated = stated.tolist() if hasattr(stated, "tolist") else stated
    names = list(map(str, stated if isinstance(stated, list | tuple) else asked))
    if asked and list(asked) != names:
        raise InputError(f"the model's {option} are {listing(names)}, so leave out --{option}")
    if len(set(names)) < len(names):
        raise InputError(f"the {option} include {max(names, key=names.count)!r} twice")
    return names or None


def reading_for(settings: Options, model: nn.Module | None) -> Reading:
    """How to read data: as the user asks, and as `model` needs it."""
    asked = Reading(**{name: getattr(settings, name) for name in READING})
    classes, layout = getattr(settings, "classes", ()), (metadata := metadata_of(model)).layout
    if model is None and classes:
        raise InputError("--classes gives the order of your own model's outputs")
    if model is not None and isinstance(settings, Settings) and settings.categories:
        raise InputError("--categories is for training; an existing model fixes its columns")
    if isinstance(model, Classifier):
        if settings.domain or (metadata.is_trained and (settings.size or settings.mode)):
            raise InputError("a trained model brings its own --domain, --size and --mode")
        if settings.budgets == "std":
            check_deviations(metadata)
            asked = replace(asked, budgets=None)
        asked = replace(asked, shape=model.input_shape)
    if model is not None and not settings.rules:  # with rules, some outputs may be no classes
        asked = replace(asked, scores=functools.cache(functools.partial(count_scores, model)))
    # A user's module may state its columns and classes under scikit-learn's names.
    features = getattr(model, "feature_names_in_", list(layout.spans) or None)
    stated = model.classes if isinstance(model, Classifier) else getattr(model, "classes_", None)
    return replace(
        asked,
        orders_colours=isinstance(model, OnnxModule),
        own=model is not None and not metadata.is_trained,
        features=agreed_order("features", settings.features, features),
        classes=agreed_order("classes", classes, stated),
        attributes=getattr(settings, "attributes", ()),
        categories=getattr(settings, "categories", ()),
        category_changes=getattr(settings, "category_changes", None),
        numbers_only=not isinstance(settings, Settings),
        layout=layout,
        new_classes=model is None and bool(settings.rules) and isinstance(settings, Settings),
        pixels=layout.pixels,
        label=asked.label or layout.label,
        size=asked.size or layout.size,
        mode=asked.mode or layout.mode,
    )


def choose_data(
    settings: Options,
    origin: Origin,
    reading: Reading,
    loaded: Dataset | None = None,
    tests: bool = True,
) -> tuple[str, Dataset]:
    """The data set's name, and its content with no training sample in the test set.

    `origin` is a checkpoint's metadata, or empty. Without `tests`, the test set is left as it is.
    """
    name = settings.dataset or (origin.dataset or NAMES[0]).removesuffix(HELD_OUT)
    if not settings.dataset and name not in NAMES:
        raise InputError(f"the model was trained on {name!r}; name the data to test it on")
    data = loaded or load_dataset(name, settings.data_dir, reading)
    if settings.checkpoint:
        return name, held_out.for_checkpoint(data, origin, settings.validation)
    return name, held_out.for_training(data, settings.validation, tests)


def with_budget(settings: Settings, metadata: Metadata) -> Settings:
    """The settings with a checked norm and eps. Each defaults to the model's own, eps only if
    the norm and the units are the model's too."""
    norm, eps = settings.norm or metadata.norm or "linf", 0.1
    if settings.budgets not in (None, "std", "raw"):
        eps = 1.0
    elif norm == metadata.norm and not (settings.budgets == "raw" and metadata.units):
        eps = eps if metadata.eps is None else metadata.eps
    budgets = list(map(check_budget, settings.eps or [eps]))
    return replace(settings, norm=Threat(norm).norm, eps=budgets)
