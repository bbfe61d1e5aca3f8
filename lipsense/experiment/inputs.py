"""The data and the budget of a run, from its settings and from any trained model."""

import functools
from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import torch
from torch import nn

from lipsense.certification import Certificate
from lipsense.data import HELD_OUT, NAMES, Dataset, Split, load_dataset
from lipsense.errors import InputError, listing
from lipsense.experiment import held_out
from lipsense.experiment.settings import READING, Options, Settings
from lipsense.model import Classifier
from lipsense.network.frozen import copy_of

_PROBES = 5  # samples; a batch that no layer mistakes for an image's channels


def is_trained(made: dict[str, Any]) -> bool:
    """Whether lipsense trained the model with these settings. If not, it is the user's own."""
    return "dataset" in made


def check_deviations(made: dict[str, Any]) -> None:
    """A trained model's standard deviations are those of its training set, and never new ones."""
    if made.get("layout", {}).get("unit") != "std":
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


def _order(option: str, asked: Sequence[str], stated: Any) -> list[str] | None:
    """The names from the option or from the model. If both give them, they must agree."""
    stated = stated.tolist() if hasattr(stated, "tolist") else stated
    names = list(map(str, stated if isinstance(stated, list | tuple) else asked))
    if asked and list(asked) != names:
        raise InputError(f"the model's {option} are {listing(names)}, so leave out --{option}")
    if len(set(names)) < len(names):
        raise InputError(f"the {option} include {max(names, key=names.count)!r} twice")
    return names or None


def expectations(settings: Options, model: nn.Module | None) -> dict[str, Any]:
    """How to read data: as the user asks, and as `model` needs it."""
    asked = {name: getattr(settings, name) for name in READING}
    classes = getattr(settings, "classes", ())
    if model is None:
        if classes:
            raise InputError("--classes gives the order of your own model's outputs")
        return asked | {"features": _order("features", settings.features, None)}
    if not settings.rules:  # with rules, further outputs are other atoms and not classes
        asked["scores"] = functools.cache(functools.partial(count_scores, model))
    if not isinstance(model, Classifier):
        features = getattr(model, "feature_names_in_", None)
        return asked | {
            "own": True,
            "features": _order("features", settings.features, features),
            "classes": _order("classes", classes, getattr(model, "classes_", None)),
        }
    made, layout = model.settings, model.settings.get("layout", {})
    if settings.domain or (is_trained(made) and (settings.size or settings.mode)):
        raise InputError("a trained model brings its own --domain, --size and --mode")
    if settings.budgets == "std":
        check_deviations(made)
    return asked | {
        "own": not is_trained(made),
        "budgets": None if settings.budgets == "std" else settings.budgets,
        "shape": model.input_shape,
        "classes": _order("classes", classes, model.classes),
        "features": _order("features", settings.features, layout.get("features")),
        "pixels": layout.get("pixels"),
        **{name: asked[name] or layout.get(name) for name in ("label", "size", "mode")},
    }


def choose_data(
    settings: Options,
    made: dict[str, Any],
    loaded: Dataset | None = None,
    tests: bool = True,
    **reading: Any,
) -> tuple[str, Dataset]:
    """The data set's name, and its content with no training sample in the test set.

    `made` is a checkpoint's settings, or empty. Without `tests`, the test set is left as it is.
    """
    name = settings.dataset or str(made.get("dataset", NAMES[0])).removesuffix(HELD_OUT)
    if not settings.dataset and name not in NAMES:
        raise InputError(f"the model was trained on {name!r}; name the data to test it on")
    if not reading:
        features = _order("features", settings.features, made.get("layout", {}).get("features"))
        reading = expectations(settings, None) | {"features": features}
        reading["own"] = bool(getattr(settings, "own_encoder", None))
    data = loaded or load_dataset(name, settings.data_dir, **reading)
    if settings.checkpoint:
        return name, held_out.for_checkpoint(data, made, settings.validation)
    return name, held_out.for_training(data, settings.validation, tests)


def file_certificate(found: Certificate, samples: Split, eps: float) -> Certificate:
    """The certificate for the samples' files, from one for their tensors at a padded eps."""
    if samples.stretch is None:
        return found
    radius = samples.file_radius(found.radius, found.norm)
    return replace(found, radius=radius, certified=found.certified & (radius >= eps), eps=eps)


def default_budget(settings: Settings, made: dict[str, Any]) -> float:
    """The model's own, while it still means the same."""
    if settings.budgets not in (None, "std", "raw"):
        return 1.0
    other_units = settings.budgets == "raw" and made.get("units")
    return made.get("eps", 0.1) if made.get("norm") == settings.norm and not other_units else 0.1


def own_units(made: dict[str, Any]) -> tuple[list[float] | None, str | None]:
    """The units that a model was trained in, and what they count."""
    return made.get("units"), made.get("layout", {}).get("unit")
