"""The model of several inputs: sensors, then the most probable world under one set of rules."""

from collections.abc import Mapping
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor, nn

from lipsense.certification import Certificate
from lipsense.errors import InputError, listing
from lipsense.model import as_classifier
from lipsense.network import refuse_hooks
from lipsense.specification import ROUNDOFF
from lipsense.structured.attack import attack
from lipsense.structured.budgets import Budget, Eps
from lipsense.structured.margins import SHARES, Margins
from lipsense.structured.sensors import (
    PreparedSensor,
    Sensor,
    answer,
    covered_categories,
    input_threats,
)
from lipsense.structured.structure import Inputs, Structure

_CHUNK_VALUES = 1 << 22  # leads that are held at once


class Reader(nn.Module):
    """Named inputs -> the answer to a query in the most probable world.

    `sensors` gives a `Classifier` or an `nn.Sequential` for each sensor that the structure names.
    Inputs are a batch for each name, or one tensor [batch, inputs, ...] in the structure's order.
    """

    def __init__(self, structure: Structure, sensors: Mapping[str, nn.Module]) -> None:
        super().__init__()
        if not isinstance(sensors, Mapping) or set(sensors) != set(structure.sensors):
            names = listing(list(structure.sensors))
            raise InputError(f"give a model for each of the sensors {names}, by name")
        self.structure = structure
        self.models = nn.ModuleList(as_classifier(sensors[name]) for name in structure.sensors)
        self._wired()

    @property
    def sensors(self) -> dict[str, Any]:
        """Each sensor's `Classifier`, by name."""
        return dict(zip(self.structure.sensors, self.models, strict=True))

    def forward(self, x: Inputs, query: str | None = None) -> Tensor:
        """The answers. `Query` says what can be asked, and what an answer holds."""
        structure = self.structure
        return answer(structure, self._wired(), structure.split(x), structure.query(query))

    @torch.inference_mode(False)
    @torch.no_grad()
    def certify(
        self,
        x: Inputs,
        norm: str = "linf",
        eps: Eps = 0.0,
        *,
        query: str | None = None,
        shared: bool = False,
        faults: int = 0,
        certifier: str | Mapping[str, str] | None = None,
        search: bool = True,
    ) -> Certificate:
        """As `lipsense.certify`, for the answer to `query`, when every input moves by eps at once.

        With an eps for each input by name, the radius counts multiples of those. If `shared`, eps
        bounds the norm of all changes together. Any `faults` inputs may also be replaced outright.
        `certifier` is one name, or one for some of the sensors.
        """
        budget = Budget.of(self.structure, norm, eps, shared, faults)
        return self.prepare(x, budget.norm, certifier).certificate(query, budget, search)

    def attack(
        self,
        x: Inputs,
        answers: Tensor,
        norm: str = "linf",
        eps: Eps = 0.0,
        *,
        query: str | None = None,
        shared: bool = False,
        faults: int = 0,
        **effort: int,
    ) -> tuple[Inputs, Tensor]:
        """As `lipsense.pgd`, through the sensors and the rules, on all inputs at once.

        Returns the inputs found, in the form of x, and a Boolean [batch] that marks those whose
        answer to `query` is not `answers`. The other arguments are those of `certify`.
        """
        structure, budget = self.structure, Budget.of(self.structure, norm, eps, shared, faults)
        parts, asked = structure.split(x), structure.query(query)
        found, fooled = attack(structure, self._wired(), parts, asked, answers, budget, **effort)
        if isinstance(x, Tensor):
            return torch.stack(found, 1), fooled
        return dict(zip(structure.inputs, found, strict=True)), fooled

    def prepare(
        self, x: Inputs, norm: str, certifier: str | Mapping[str, str] | None = None
    ) -> "PreparedReader":
        """Runs the sensors once, for any number of queries and budgets."""
        structure, sensors = self.structure, self._wired()
        parts = structure.split(x)
        covers = covered_categories(structure, input_threats(structure, sensors, parts, norm))
        if not isinstance(certifier, Mapping):
            certifier = dict.fromkeys(structure.sensors, certifier or "")
        if unknown := certifier.keys() - structure.sensors.keys():
            raise InputError(f"there is no sensor {min(unknown)!r} to give a certifier to")
        return PreparedReader(
            structure,
            [
                PreparedSensor(s, structure.read_by(s.name, parts), norm, certifier.get(s.name))
                for s in sensors
            ],
            covers,
        )

    def _wired(self) -> list[Sensor]:
        """Made afresh, which catches layers that were swapped in or hooked."""
        refuse_hooks(self)
        layouts = self.structure.sensors
        return [Sensor(name, model, layouts[name]) for name, model in self.sensors.items()]


class PreparedReader:
    """One batch after the sensors' forward passes."""

    def __init__(
        self, structure: Structure, sensors: list[PreparedSensor], covers: str | None = None
    ) -> None:
        self.structure, self.sensors, self.covers = structure, sensors, covers
        self.evidence = structure.clipped(structure.joined(each.scores for each in sensors))

    def leads(self, rows: Tensor, eps: Tensor, true: Tensor, stages: int | None) -> Tensor:
        """[rows, columns]: every sensor's leads, for a budget eps [rows, inputs] on each input."""
        found = []
        for sensor, own in zip(self.sensors, self.structure.by_sensor(true), strict=True):
            inputs = sensor.sensor.layout.inputs
            chosen = rows[:, None] * len(inputs) + torch.arange(len(inputs), device=rows.device)
            found.append(sensor.leads(chosen.flatten(), eps[:, inputs].flatten(), own, stages))
        return self.structure.joined(found)

    def certificate(self, text: str | None, budget: Budget, search: bool) -> Certificate:
        structure, query = self.structure, self.structure.query(text)
        world = query.worlds.best(structure.spread(self.evidence, query.worlds))[1]
        bounds, scales = Margins(structure, query, world), self.evidence.new_tensor(budget.scales)
        steps = SHARES if budget.shared else 1
        shares = torch.arange(1, steps + 1).to(scales)[:, None] / steps * scales
        if budget.shared or set(budget.scales) != {1}:
            shares *= 1 + 4 * ROUNDOFF  # its product with eps must not round down

        def chunk(rows: Tensor, eps: Tensor, stages: int | None) -> Tensor:
            listed, budgets = rows.repeat_interleave(steps), (eps[:, None, None] * shares)
            leads = self.leads(listed, budgets.flatten(0, 1), bounds.true[listed], stages)
            leads = bounds.clipped(leads).unflatten(0, (len(rows), steps))
            known = ~leads.isnan().flatten(1).any(1)
            if budget.shared:
                found = bounds.with_shared_budget(rows, leads.nan_to_num(), budget.faults)
            else:
                found = bounds.with_faults(rows, leads[:, 0].nan_to_num(), budget.faults)
            return found.where(known, torch.nan)

        def margins(rows: Tensor, eps: Tensor, stages: int | None) -> Tensor:
            size = max(1, _CHUNK_VALUES // (steps * self.evidence.shape[1]))
            pairs = zip(rows.split(size), eps.split(size), strict=True)
            return torch.cat([chunk(*pair, stages) for pair in pairs])[:, None]

        # The search follows the sensor with the most certifiers, or else with the costliest one.
        batches = [each.batch for each in self.sensors]
        leader = max(batches, key=lambda b: (len(b.stages), -b.stages[-1][0].search_steps))
        reasoning = "lagrangian" if budget.shared or bounds.prices(budget.faults) else "exact"
        found = leader.certificate_of(margins, query.answer(world), budget.eps, search, reasoning)
        names = ", ".join(dict.fromkeys(batch.certifier.name for batch in batches))
        return replace(found, certifier=names, covers=self.covers)
