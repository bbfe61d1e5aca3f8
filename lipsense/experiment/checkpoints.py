"""Loading a trained model, and checking it against the data that it is tested on."""

from collections.abc import Sequence
from dataclasses import replace

from torch import Tensor, nn

from lipsense import bounds, distributed
from lipsense.certification import default_certifier
from lipsense.data import HELD_OUT, Dataset
from lipsense.errors import InputError, listing
from lipsense.experiment.inputs import count_scores
from lipsense.experiment.settings import Options, Settings
from lipsense.io.files import read_text
from lipsense.io.metadata import DataLayout, Metadata, Origin
from lipsense.io.plugins import is_reference, user_module
from lipsense.model import Classifier, as_classifier
from lipsense.network.conversion import convert
from lipsense.reasoning.columns import refuse_untied
from lipsense.reasoning.decision import Reasoner
from lipsense.reasoning.knowledge_base import KnowledgeBase
from lipsense.storage import model_file
from lipsense.storage.onnx import OnnxModule, is_onnx, read_onnx
from lipsense.threat import Domain, Threat


def read_checkpoint(settings: Options) -> nn.Module | None:
    """A stored `Classifier`, the user's own module, or None if the settings name neither."""
    if settings.checkpoint and is_reference(str(settings.checkpoint)):
        return user_module(str(settings.checkpoint), settings.weights, "model")
    if settings.weights:
        raise InputError("--weights goes with your own model, named as package.module:factory")
    if not settings.checkpoint:
        return None
    return (read_onnx if is_onnx(settings.checkpoint) else model_file.load)(settings.checkpoint)


def _wrap_module(
    settings: Settings, module: nn.Module, x: Tensor, domain: Domain, classes: Sequence[str] | None
) -> Classifier:
    """The user's module as a `Classifier` for inputs like x.

    With rules, its outputs are the logits of the classes, or else of every atom in order.
    """
    try:
        # Under rules lipsense runs the model. Otherwise its user does, in its own dtype.
        if isinstance(module, OnnxModule):
            model = module.classifier(x.shape[1:])
            model = Classifier(model.network) if settings.rules else model
        else:
            model = Classifier(convert(module, x)) if settings.rules else as_classifier(module, x)
        outputs = model.logits(x[:1]).shape[1]
    except InputError as error:
        if x.ndim != 4 or count_scores(module, tuple(x.shape[1:])):
            raise
        raise InputError(f"{error}; --size and --mode convert image files") from None
    model.input_shape, model.domain = tuple(x.shape[1:]), domain
    certifier = default_certifier(model, settings.norm)
    if not settings.certifier:
        try:
            bounds.create("crown", model.network, x[:1], Threat(settings.norm, domain))
            certifier += "+crown"
        except InputError as error:
            distributed.say(f"{error}; using {certifier} alone")
    model.metadata = replace(
        model.metadata, backend=str(settings.checkpoint), norm=settings.norm, certifier=certifier
    )
    if settings.rules and classes and outputs > len(classes):
        model.reasoner = Reasoner.for_classes(KnowledgeBase.read(settings.rules), classes)
    model.classes = list(classes or map(str, range(max(outputs, 2))))
    return model


def prepare(
    model: nn.Module,
    settings: Settings,
    x: Tensor,
    domain: Domain,
    classes: Sequence[str] | None,
    source: DataLayout | None = None,
) -> Classifier:
    """A checkpoint as a `Classifier`, under the rules and the decision that the settings give.

    `source` is the layout of the file that x comes from, whose columns the rules may name.
    """
    if not isinstance(model, Classifier):
        model = _wrap_module(settings, model, x, domain, classes)
    model.classes = model.classes or list(classes or ()) or None
    source, layout = source or DataLayout(), model.metadata.layout
    if source.features and not layout.features:
        model.metadata = replace(model.metadata, layout=replace(layout, features=source.features))
    if (changes := settings.category_changes) is not None and (changes or model.schema):
        model.threat("linf", x, None, category_changes=changes)  # refuses what it cannot cover
        layout = replace(model.metadata.layout, category_changes=changes)
        model.metadata = replace(model.metadata, layout=layout)
    if settings.rules:
        if not model.classes:
            raise InputError("--rules needs a model that names its classes")
        model = model.with_rules(read_text(settings.rules), model.classes, str(settings.rules))
        ruled = model.reasoner
        assert ruled is not None
        known = {*ruled.kb.sensors, *ruled.class_atoms}
        refuse_untied([a for a in ruled.kb.atoms if a not in known], (), source.unused or ())
    if settings.decision and model.reasoner:
        model.reasoner = model.reasoner.replace(decision=settings.decision)
    return model


def metadata_to_save(model: Classifier, settings: Settings, data: Dataset) -> Metadata:
    """Metadata by which the saved copy of a checkpoint reads data and counts eps as this run."""
    metadata, layout = model.metadata, model.metadata.layout
    if not metadata.is_trained:
        layout = replace(
            layout,
            features=layout.features if layout.ranges else data.layout.features or layout.features,
            label=data.layout.label or layout.label,
            size=settings.size or layout.size,
            mode=settings.mode or layout.mode,
        )
    if metadata.eps is None or metadata.units != data.units:
        if metadata.norm not in (None, settings.norm):
            metadata = replace(metadata, certifier=default_certifier(model, settings.norm))
        metadata = replace(metadata, norm=settings.norm, eps=settings.eps[0], units=data.units)
        layout = replace(layout, unit=data.layout.unit)
    return replace(metadata, layout=layout)


def check_checkpoint(
    settings: Options, origin: Origin, classes: Sequence[str] | None, data: Dataset
) -> None:
    if settings.backend or settings.epochs:
        raise InputError("the model is trained, so --backend and --epochs do not apply")
    if classes and [c.lower() for c in classes] != [c.lower() for c in data.classes]:
        raise InputError(
            f"the model has the classes {listing(classes)}, not {listing(data.classes)}"
        )
    trained = str(origin.dataset)
    whole = trained.removesuffix(HELD_OUT)
    # `mnist-5k` and every validation split are cut from a training set.
    if (whole == "mnist" and data.name.startswith("mnist-5k")) or data.name == trained + HELD_OUT:
        raise InputError(
            f"the checkpoint was trained on the test images of {data.name}; test it on "
            f"{whole}, without --validation"
        )
