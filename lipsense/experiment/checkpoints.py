"""Loading a trained model, and checking it against the data that it is tested on."""

from collections.abc import Sequence
from typing import Any

from torch import Tensor, nn

from lipsense import bounds, distributed
from lipsense.certification import default_certifier
from lipsense.data import HELD_OUT, Dataset
from lipsense.errors import InputError, listing
from lipsense.experiment.inputs import count_scores
from lipsense.experiment.settings import Options, Settings
from lipsense.io.files import read_text
from lipsense.io.plugins import is_reference, user_module
from lipsense.model import Classifier, as_classifier
from lipsense.network.conversion import convert
from lipsense.reasoning.decision import Reasoner
from lipsense.reasoning.knowledge_base import KnowledgeBase
from lipsense.storage import model_file
from lipsense.threat import Domain


def read_checkpoint(settings: Options) -> nn.Module | None:
    """A stored `Classifier`, the user's own module, or None if the settings name neither."""
    if settings.checkpoint and is_reference(str(settings.checkpoint)):
        return user_module(str(settings.checkpoint), settings.weights, "model")
    if settings.weights:
        raise InputError("--weights goes with your own model, named as package.module:factory")
    return model_file.load(settings.checkpoint) if settings.checkpoint else None


def own_model(
    settings: Settings, module: nn.Module, x: Tensor, domain: Domain, classes: Sequence[str] | None
) -> Classifier:
    """With rules, its outputs are the logits of the classes, or else of every atom in order."""
    try:
        # Under rules lipsense runs the model. Otherwise its user does, in its own dtype.
        model = Classifier(convert(module, x)) if settings.rules else as_classifier(module, x)
    except InputError as error:
        if x.ndim != 4 or count_scores(module, tuple(x.shape[1:])):
            raise
        raise InputError(f"{error}; --size and --mode convert image files") from None
    model.input_shape, model.domain = tuple(x.shape[1:]), domain
    made = {"backend": str(settings.checkpoint), "norm": (norm := settings.norm or "linf")}
    model.settings = made = model.settings | made
    made["certifier"] = default_certifier(model, norm)
    if not settings.certifier:
        try:
            bounds.create("crown", model.network, x[:1], norm, domain)
            made["certifier"] += "+crown"
        except InputError as error:
            distributed.say(f"{error}; using {made['certifier']} alone")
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


def check_checkpoint(
    settings: Options, made: dict[str, Any], classes: Sequence[str] | None, data: Dataset
) -> None:
    if settings.backend or settings.epochs:
        raise InputError("the model is trained, so --backend and --epochs do not apply")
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
