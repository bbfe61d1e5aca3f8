"""One model in its place in a structure: its scores, and bounds on them."""

import torch
from torch import Tensor, nn

from lipsense.certification import ModelCertifier, gives_probabilities
from lipsense.errors import InputError, listing
from lipsense.layers import Smoothed
from lipsense.model import as_classifier
from lipsense.network.frozen import run_surrogate
from lipsense.network.precision import OWN
from lipsense.structured.queries import Query
from lipsense.structured.structure import SensorLayout, Structure
from lipsense.threat import Threat


class Sensor:
    """Gives the model's class scores in the order of `layout.classes`, or else its logits."""

    def __init__(self, name: str, model: nn.Module, layout: SensorLayout) -> None:
        self.name, self.model, self.layout = name, as_classifier(model), layout
        if not layout.classes and self.model.precision.ending in ("softmax", "log_softmax"):
            raise InputError(
                f"the sensor {name!r} ends in a softmax, so it has no logit for each atom; wire "
                "its classes to a pattern such as Digit(*)"
            )
        # lipsense runs this copy, and leaves off a last softmax or sigmoid: the rules add up, and
        # the bounds are on, the scores before it.
        self.model.precision = OWN
        if any(isinstance(layer, Smoothed) for layer in self.model.modules()):
            raise InputError(f"the sensor {name!r} is smoothed, and needs bounds that are proofs")
        if self.model.ties and not layout.classes:
            raise InputError(f"the sensor {name!r} has rules on its columns; wire its classes")
        self.order = list(range(layout.atoms.shape[1]))  # the model's output for each column
        if layout.classes and (named := self.model.classes):
            if sorted(named) != sorted(layout.classes):
                raise InputError(
                    f"the sensor {name!r} has the classes {listing(named)}, so the rules must "
                    f"declare just those, and not {listing(layout.classes)}"
                )
            self.order = list(map(named.index, layout.classes))

    def scores(self, x: Tensor, p: float | None = None) -> Tensor:
        """With `p`, a stand-in for them whose gradients suit an attack."""
        model = self.model
        if self.layout.classes:
            return self.ordered(model(x) if p is None else model.surrogate(x, p))
        return self.ordered(model.logits(x) if p is None else run_surrogate(model.network, x, p))

    def ordered(self, outputs: Tensor) -> Tensor:
        if outputs.shape[1] != len(self.order):
            raise InputError(
                f"the sensor {self.name!r} gives {outputs.shape[1]} scores for "
                f"{len(self.order)} atoms"
            )
        if not bool(outputs.isfinite().all()):
            raise InputError(f"the sensor {self.name!r} gives a NaN or an infinity")
        return outputs[:, self.order]


class PreparedSensor:
    """A sensor after its forward pass on x [samples * inputs, ...]."""

    def __init__(self, sensor: Sensor, x: Tensor, norm: str, certifier: str | None) -> None:
        self.sensor, schema = sensor, sensor.model.schema
        if schema and schema.changes and not sensor.layout.classes:
            raise InputError(
                f"the sensor {sensor.name!r} lets categories change, which only the bounds on "
                "classes cover; wire its classes"
            )
        self.batch = ModelCertifier(sensor.model, x, norm, certifier=certifier).prepare(x)
        network = sensor.model.network
        squashes = {nn.Hardtanh, nn.Sigmoid, nn.Tanh} & set(map(type, network.modules()))
        if (
            squashes
            and len(x)
            and not sensor.layout.classes
            and gives_probabilities(network, x[:1])
        ):
            raise InputError(
                f"the outputs of the sensor {sensor.name!r} lie in [0, 1], and each must be a "
                "logit; lipsense.convert drops a last sigmoid"
            )
        self.scores = (
            sensor.ordered(self.batch.scores) if sensor.layout.classes else sensor.scores(x)
        )

    def leads(self, rows: Tensor, eps: Tensor, true: Tensor, stages: int | None) -> Tensor:
        """[rows, outputs]: the leads of `true`, as in `margins.py`, by the first `stages`
        certifiers. A class leads itself by 0."""
        batch, stages = self.batch, stages or len(self.batch.stages)
        if self.sensor.layout.classes:
            order = rows.new_tensor(self.sensor.order)
            own = order[true.int().argmax(1)]
            # One batch has one class a row, and an input that is listed twice keeps its own.
            classes = torch.zeros_like(batch.prediction).index_copy_(0, rows, own)
            found = batch.margins(rows, eps, stages, classes)
            others = torch.arange(len(order), device=rows.device) != own[:, None]
            return found.new_zeros(true.shape).masked_scatter(others, found)[:, order]
        found = eps.new_full(true.shape, torch.nan)
        for stage, prepared in batch.stages[:stages]:
            for part in torch.arange(len(rows), device=rows.device).split(stage.batch_size):
                lower, upper = stage.bounds(prepared[rows[part]], eps[part]).box()
                found[part] = found[part].fmax(lower.where(true[part], -upper))
        return found


def scores(
    structure: Structure, sensors: list[Sensor], parts: list[Tensor], p: float | None = None
) -> Tensor:
    """[batch, columns]: every sensor's scores for its inputs."""
    return structure.joined(s.scores(structure.read_by(s.name, parts), p) for s in sensors)


@torch.no_grad()
def answer(
    structure: Structure, sensors: list[Sensor], parts: list[Tensor], query: Query
) -> Tensor:
    """The query's answer in the most probable world."""
    evidence = structure.clipped(scores(structure, sensors, parts))
    return query.answer(query.worlds.best(structure.spread(evidence, query.worlds))[1])


def input_threats(
    structure: Structure, sensors: list[Sensor], parts: list[Tensor], norm: str
) -> list[Threat]:
    """Each input's domain, units and category changes. All sensors that read it must agree."""
    found: dict[int, Threat] = {}
    for sensor in sensors:
        for number in sensor.layout.inputs:
            sensor.model.check_inputs(parts[number])
            threat = sensor.model.threat(norm, parts[number], None)
            first = found.setdefault(number, threat)
            units = [None if t.units is None else t.units.tolist() for t in (first, threat)]
            if first.domain != threat.domain or units[0] != units[1]:
                raise InputError(
                    f"the sensors of the input {structure.inputs[number]!r} differ in their "
                    "domain, or in the units of their budgets"
                )
            if _changing(first) != _changing(threat):
                raise InputError(
                    f"the sensors of the input {structure.inputs[number]!r} differ in the "
                    "categories that may change"
                )
    return [found[number] for number in range(len(parts))]


def _changing(threat: Threat) -> object:
    schema = threat.schema
    return (schema.changes, list(schema.categorical.values())) if schema and schema.changes else ()


def covered_categories(structure: Structure, threats: list[Threat]) -> str | None:
    """What a certificate covers of the categories, by input if there are several inputs."""
    schemas = {name: threat.schema for name, threat in zip(structure.inputs, threats, strict=True)}
    texts = (
        f"{name}: " * (len(schemas) > 1) + schema.covered_categories
        for name, schema in schemas.items()
        if schema and schema.categorical
    )
    return "; ".join(texts) or None
