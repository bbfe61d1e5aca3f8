"""The model that is stored, run and certified: sensors, then reasoning."""

import copy
import math
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace
from types import MappingProxyType
from typing import Any

import torch
from torch import Tensor, nn

from lipsense.bounds.search import holds
from lipsense.errors import InputError, listing
from lipsense.io.metadata import DataLayout, Metadata
from lipsense.layers import Smoothed
from lipsense.network import chunk_size, freeze, refuse_hooks, registry, run
from lipsense.network.conversion import read_module
from lipsense.network.frozen import run_surrogate
from lipsense.network.precision import OWN, Precision
from lipsense.reasoning.columns import Ties, find_ties, refuse_untied
from lipsense.reasoning.decision import Reasoner, class_atoms_in
from lipsense.reasoning.hierarchy import Hierarchy
from lipsense.reasoning.interface import Interface
from lipsense.reasoning.knowledge_base import KnowledgeBase
from lipsense.reasoning.naming import Headings
from lipsense.reasoning.odds import Method
from lipsense.schema import Schema
from lipsense.specification import Box, LogitBounds
from lipsense.threat import Domain, GivenUnits, Threat, checked_units

ABSTAIN = -1
MEANINGFUL = 0.8  # the balanced accuracy from which a sensor is taken to mean its name


class Classifier(nn.Module):
    """Raw inputs -> float64 class scores [batch, classes]. Train and eval mode are the same.

    With a reasoner the scores are log marginals. Without one they are the network's outputs, or
    the `columns` among them; a single logit z stands for the two scores (0, z).
    `domain` is the range of every input feature. `metadata` records how the model was made.
    A `precision` makes it stand for a user's module, whose rounding its certificates then cover.
    """

    def __init__(
        self,
        network: nn.Module,
        reasoner: Reasoner | None = None,
        *,
        input_shape: Sequence[int] | None = None,
        domain: Domain = None,
        classes: Sequence[str] | None = None,
        columns: Sequence[int] | None = None,
        settings: Mapping[str, Any] | Metadata | None = None,
        precision: Precision = OWN,
    ) -> None:
        super().__init__()
        self.network, self.reasoner = freeze(network), reasoner
        self.input_shape = None if input_shape is None else tuple(input_shape)
        self.domain = None if domain is None else (float(domain[0]), float(domain[1]))
        self.classes = None if classes is None else [str(name) for name in classes]
        self.columns = None if columns is None else list(columns)
        self.metadata, self.precision = Metadata.read(settings), precision
        if reasoner and precision != OWN:
            raise InputError("lipsense runs a model that has rules, so it takes no precision")
        if self.domain and not self.domain[0] <= self.domain[1]:
            raise InputError(f"a domain needs its low end first, got {self.domain}")
        if self.columns is not None and len(set(self.columns)) < max(2, len(self.columns)):
            raise InputError("each of at least two classes needs a column of its own")

    def __setattr__(self, name: str, value: Any) -> None:
        """Whichever of the rules and the table's layout comes last, the columns get tied."""
        super().__setattr__(name, value)
        if name in ("reasoner", "metadata") and hasattr(self, "metadata") and self.reasoner:
            features = self.metadata.layout.features
            if features and list(features) != self.reasoner.features:
                self.reasoner = self.reasoner.replace(features=features)

    @property
    def ties(self) -> Ties | None:
        """The atoms that are read from a table's columns, if there are any."""
        return self.reasoner.ties if self.reasoner else None

    @property
    def schema(self) -> Schema | None:
        """The categories and ranges of the table that it was trained on, if it records them."""
        return self.metadata.layout.schema

    def filled(self, x: Tensor) -> Tensor:
        """The inputs that the network gets. With a `schema`, NaN stands for a missing cell."""
        check_shape(x, self.input_shape, self.domain)
        return self.schema.filled(x) if self.schema else x

    @property
    def settings(self) -> Mapping[str, Any]:
        """`metadata` as a model file stores it. It is read-only."""
        return MappingProxyType(self.metadata.as_dict())

    def forward(self, x: Tensor) -> Tensor:
        return self.decide(self.logits(x))

    def predict(self, x: Tensor) -> Tensor:
        """Each sample's class, or -1 where a smoothed model abstains."""
        return best_class(self(x))

    def surrogate(self, x: Tensor, p: float) -> Tensor:
        """Nearly the scores, but quicker, and with gradients that suit an attack."""
        x = self.schema.filled(x) if self.schema else x
        logits = run_surrogate(self.network, x, p)
        if ties := self.ties:
            logits = ties.join(logits, ties.surrogate(x, min(p, 256) / 4))
        return self._scores(logits)

    def logits(self, x: Tensor) -> Tensor:
        """The sensors' outputs, as float64 [batch, sensors]."""
        return self.with_columns(self.outputs(x), x)

    def with_columns(self, outputs: Tensor, x: Tensor) -> Tensor:
        """Every sensor's logit, from the network's outputs and the columns that rules name."""
        return self.ties.read(outputs, self.filled(x)) if self.ties else outputs

    def outputs(self, x: Tensor) -> Tensor:
        """The network's outputs, in float64."""
        x, network = self.filled(x), self.network
        if self.ties and any(isinstance(layer, Smoothed) for layer in network):
            raise InputError("rules that name a table's columns need a model that is not smoothed")
        if len(network) == 1 and isinstance(smoothed := network[0], Smoothed):
            for path in registry.type_of(smoothed).paths(smoothed, x[:0]):
                run(*path)  # names a layer that does not fit
            logits = smoothed.vote(x, self._is_settled)
        else:
            parts = x.split(chunk_size(network, x)) if len(x) > 1 else [x]
            logits = torch.cat([run(network, part) for part in parts])
        return self._checked(logits.double(), x)

    def _is_settled(self, logits: Tensor, lower: Tensor, upper: Tensor) -> Tensor:
        """Whether every logit between the bounds gives the class that `logits` give."""
        classes = self._scores(self._checked(logits, logits)).argmax(1)
        settled = torch.zeros_like(classes, dtype=torch.bool)
        for y, rows in by_class(classes, len(classes)):
            settled[rows] = holds(self.margins(Box(lower[rows], upper[rows]), y))
        return settled

    def _checked(self, logits: Tensor, x: Tensor) -> Tensor:
        expected = len(self.reasoner.kb.sensors) if self.reasoner else logits.shape[-1]
        if self.reasoner and self.reasoner.outputs <= logits.shape[-1] < expected:
            expected = logits.shape[-1]
        if logits.shape != (len(x), expected):
            raise InputError(f"the network gives {list(logits.shape)}, not {[len(x), expected]}")
        decided = self.reasoner.class_atoms if self.reasoner else self.columns
        if not all(0 <= column < expected for column in self.columns or ()):
            raise InputError(f"the class columns are not all among the {expected} outputs")
        if self.classes and len(self.classes) != (found := len(decided or ()) or max(expected, 2)):
            raise InputError(f"the model has {found} class scores for {len(self.classes)} classes")
        return logits

    def decide(self, logits: Tensor) -> Tensor:
        """The class scores for these logits. They are NaN where a smoothed model abstains."""
        unknown = logits.isnan().any(1, keepdim=True)
        scores = self._scores(logits.masked_fill(unknown, 0))
        return self.precision.finish(scores).masked_fill(unknown, torch.nan)

    def _scores(self, logits: Tensor) -> Tensor:
        if self.reasoner:
            return self.reasoner.scores(logits)
        if self.columns is not None:
            return logits[:, self.columns].double()
        return nn.functional.pad(logits.double(), (int(logits.shape[1] == 1), 0))

    def attribute_sensors(self) -> dict[str, bool]:
        """The learned sensors that are no classes, and whether each is known to mean its name.

        lipsense measures that when it trains a model. Of any other model, its maker says so.
        """
        if not (reasoner := self.reasoner):
            return {}
        accuracy, given = self.metadata.attribute_accuracy or {}, not self.metadata.is_trained
        others = {*reasoner.class_atoms, *reasoner.tied}
        learned = (atom for atom in reasoner.kb.sensors if atom not in others)
        return {atom: given or accuracy.get(atom, 0) >= MEANINGFUL for atom in learned}

    def hierarchy(self, classes: int) -> Hierarchy:
        """What the rules say of sets of the model's `classes` classes."""
        return Hierarchy(self.reasoner, self.classes or list(map(str, range(classes))))

    def flagged(self, x: Tensor) -> Tensor:
        """Boolean [batch]: the sensors' readings are too unlikely under the rules to be trusted."""
        return self._reasoner("flagging").flagged(self.logits(x))

    def margins(
        self, bounds: LogitBounds, y: int, method: Method | None = None, faults: int = 0
    ) -> Tensor:
        """[batch, classes - 1]: lower bounds on score[y] minus each other score."""
        if self.reasoner or faults:
            reasoner = self._reasoner("certifying against faulty sensors")
            return reasoner.margins(bounds, y, method or Method(reasoner.best_method), faults)
        readout = self._readout(bounds)
        rivals = torch.cat([readout[:y], readout[y + 1 :]])
        least = self.precision.least_margin(bounds, readout[y], rivals)
        return bounds.lower(readout[y] - rivals) - least

    def differences(self, bounds: LogitBounds) -> Tensor:
        """[batch, i, j]: lower bounds on score[i] - score[j], for a model without reasoning."""
        readout = self._readout(bounds)
        pairs = readout[:, None] - readout
        return bounds.lower(pairs.flatten(0, 1)).unflatten(1, pairs.shape[:2])

    def _reasoner(self, purpose: str) -> Reasoner:
        if not self.reasoner:
            raise InputError(f"{purpose} needs a model with rules")
        return self.reasoner

    def _readout(self, bounds: LogitBounds) -> Tensor:
        return self._scores(torch.eye(bounds.sensors, device=bounds.magnitude.device)).T

    def without_reasoning(self) -> "Classifier":
        """The same sensors, deciding by the class sensors alone."""
        plain = copy.copy(self)
        if self.reasoner:
            if self.reasoner.class_sensors is None:
                raise InputError("some classes have no sensor, so only the rules can decide")
            plain.reasoner, plain.columns = None, self.reasoner.class_sensors
        return plain

    def with_rules(self, text: str, classes: Sequence[str], source: str = "rules") -> "Classifier":
        """The same sensors under other rules. Class sensors follow their class, whatever its atom
        is called there; other sensors keep their atoms' names."""
        whole = KnowledgeBase.parse(text, source=source)
        sensors = atoms = class_atoms_in(whole, classes)
        if self.reasoner:
            if len(atoms) != len(self.reasoner.class_atoms):
                raise InputError(f"the model does not have {len(atoms)} classes")
            renamed = dict(zip(self.reasoner.class_atoms, atoms, strict=True))
            sensors = [renamed.get(atom, atom) for atom in self.reasoner.kb.sensors]
            while len(sensors) > self.reasoner.outputs and not set(sensors) <= set(whole.atoms):
                sensors.pop()  # a column that only the old rules name
        elif self.columns is not None:
            raise InputError("the model does not say which atoms its other outputs sense")
        named = [atom for atom in whole.atoms if atom not in atoms]
        check_named_columns(named, self.metadata.layout)
        ruled, kb = copy.copy(self), KnowledgeBase.parse(text, sensors, source=source)
        ruled.precision = OWN  # lipsense runs a model that has rules
        ruled.reasoner = (self.reasoner.replace if self.reasoner else Reasoner)(
            kb=kb, class_atoms=atoms
        )
        return ruled

    def with_interface(self, interface: Interface | None) -> "Classifier":
        """The same sensors and rules, with `interface` between them."""
        changed = copy.copy(self)
        changed.reasoner = self._reasoner("an interface").replace(interface=interface)
        return changed

    def threat(
        self,
        norm: str | Threat,
        x: Tensor,
        units: GivenUnits,
        faults: int = 0,
        category_changes: int | None = None,
    ) -> Threat:
        """Changes of inputs like x that stay in the model's domain. A `Threat` is passed on, and
        gains only the model's schema. Raw units leave a table's categories fixed."""
        if not isinstance(threat := norm, Threat):
            if isinstance(units, str) and units != "raw":
                raise InputError(
                    f"units must be one number for each feature, or 'raw', not {units!r}"
                )
            units, scales = self.metadata.units if units is None else units, None
            if units is not None and not isinstance(units, str):
                scales = checked_units(units, x, moving=not self.metadata.layout.categories)
            threat = Threat(threat, self.domain, scales, faults)
        if not (schema := threat.schema or self.schema):
            if category_changes:
                raise InputError("category changes need a model that records a table's categories")
            return threat
        if category_changes is not None:
            schema = replace(schema, changes=category_changes)
        if threat.units is None and schema.categorical:
            threat = replace(threat, units=checked_units(schema.fixing_categories(None), x, False))
        return replace(threat, schema=schema)

    def check_weights(self) -> None:
        ends = (end for t in self.state_dict().values() if t.numel() for end in t.aminmax())
        if not all(math.isfinite(end) for end in ends):
            raise InputError("the model's weights hold a NaN or an infinity")

    def check_inputs(self, x: Tensor) -> None:
        """Refuse inputs about which a certificate would say nothing. A caller that covers missing
        cells checks the `filled` rows."""
        check_shape(x, self.input_shape, self.domain)
        check_range(x, self.domain)
        if self.schema:
            self.schema.check(x)
        if self.ties and len(x):
            self.ties.check(x)


def check_named_columns(
    atoms: Sequence[str], layout: DataLayout, unused: Sequence[str] = ()
) -> None:
    """Refuses an atom that names one of a table's columns, and cannot be tied to it."""
    features, named = (
        layout.features or (),
        {h: n for h, n in (layout.categories or {}).items() if n},
    )
    refuse_untied(atoms, features, unused)
    headings, ties = Headings(list(named)), find_ties(atoms, features)
    for atom in (atom for atom in atoms if named and atom not in ties):
        if (place := headings.mentioned_by(atom)) is not None:
            heading = headings.headings[place]
            raise InputError(
                f"the rules cannot tie {atom} to the column {heading!r}: name one of its "
                f"categories, {listing(named[heading])}, as in Colour(Red)"
            )


def check_shape(x: Tensor, shape: tuple[int, ...] | None, domain: Domain) -> None:
    if not isinstance(x, Tensor) or x.dtype not in (torch.float32, torch.float64):
        found = x.dtype if isinstance(x, Tensor) else type(x).__name__
        within = f" in [{domain[0]:g}, {domain[1]:g}]" if domain else ""
        raise InputError(f"inputs must be a float32 or float64 tensor{within}, got {found}")
    if x.ndim < 2 or (shape and x.shape[1:] != shape):
        sizes = ", ".join(map(str, shape or ["..."]))
        raise InputError(f"expected inputs of shape [batch, {sizes}], got {list(x.shape)}")


def check_range(x: Tensor, domain: Domain) -> None:
    if not x.numel():
        return
    low, high = x.aminmax()
    if not (low.isfinite() and high.isfinite()):
        raise InputError("the inputs hold a NaN or an infinity")
    if domain and (low < domain[0] or high > domain[1]):
        raise InputError(
            f"the inputs span [{low:g}, {high:g}], outside the model's range "
            f"[{domain[0]:g}, {domain[1]:g}]"
        )


def best_class(scores: Tensor) -> Tensor:
    return scores.argmax(1).masked_fill(scores.isnan().all(1), ABSTAIN)


def by_class(classes: Tensor, size: int) -> Iterator[tuple[int, Tensor]]:
    """Rows in batches of one class, because those share their matrix C. Class -1 is left out."""
    if len(classes) == 1:
        labels, counts, order = classes.tolist(), [1], torch.zeros_like(classes)
    else:
        ordered, order = classes.sort(stable=True)
        labels, counts = torch.stack(ordered.unique_consecutive(return_counts=True)).tolist()
    for y, rows in zip(labels, order.split(counts), strict=True):
        yield from ((y, part) for part in rows.split(size) if y != ABSTAIN)


def as_classifier(model: nn.Module, x: Tensor | None = None) -> Classifier:
    """A `Classifier` frozen afresh, which catches layers that were swapped in or hooked.

    Any other module is wrapped. Given inputs x, the wrapper stands for the module as its user runs
    it, in its own dtype.
    """
    if type(model) is Classifier:
        refuse_hooks(model)
        frozen = copy.copy(model)
        frozen._modules = {"network": freeze(model.network)}
        return frozen
    if x is None:
        return Classifier(model)
    check_shape(x, None, None)
    check_range(x, None)
    network, precision = read_module(model, x)
    return Classifier(network, input_shape=x.shape[1:], precision=precision)
