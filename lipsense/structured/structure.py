"""Rules over several named inputs, and which sensor gives which of their atoms."""

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import NamedTuple

import torch
from torch import Tensor

from lipsense.errors import InputError, listing
from lipsense.reasoning.syntax import atom_name, split_atom
from lipsense.structured.queries import Query, matching
from lipsense.structured.word_lists import Word
from lipsense.structured.worlds import Worlds

MAX_EVIDENCE = 1e4  # it bounds the scores at any input, and so their rounding
Inputs = Tensor | Mapping[str, Tensor]


class Wire(NamedTuple):
    """The `sensor` of this name reads the `input` of this name, and scores `atoms`.

    `atoms` is a pattern such as "Digit(A, *)", whose star ranges over a `!` argument and the
    sensor's classes, or a list with one atom for each of the sensor's logits.
    """

    input: str
    sensor: str
    atoms: str | Sequence[str]


@dataclass(frozen=True)
class SensorLayout:
    """The inputs that one sensor reads, by number, and the atoms that it scores for each."""

    inputs: list[int]
    atoms: Tensor  # [inputs, outputs]
    classes: list[str] | None  # None for a logit on each atom


class Structure:
    """Rules, and wires from inputs through sensors to atoms. It holds no network.

    With `words`, `Symbol(place, value!)` must spell one of them; those of another length, or with
    other symbols, are left out. A class scores at most `limit` below its input's best class, and a
    logit is clipped to ±`limit`.

    Scores are [batch, columns]: sensor by sensor, then input by input, then output by output.
    """

    def __init__(
        self,
        rules: str,
        wires: Iterable[Wire | tuple[str, str, str | Sequence[str]]],
        *,
        words: Sequence[Word] | None = None,
        limit: float | None = None,
    ) -> None:
        if limit is not None and not 0 < limit <= MAX_EVIDENCE:
            raise InputError(f"the limit must be positive and at most {MAX_EVIDENCE:g}: {limit}")
        try:
            self.wires = [Wire(*wire) for wire in wires]
        except TypeError:
            self.wires = []
        if not self.wires or not all(isinstance(n, str) for wire in self.wires for n in wire[:2]):
            raise InputError("wires must be a list of (input name, sensor name, atoms)")
        self.worlds, self.limit = Worlds(rules, words), limit
        self.reach = float(limit or MAX_EVIDENCE)
        self.inputs = list(dict.fromkeys(wire.input for wire in self.wires))
        names = dict.fromkeys(wire.sensor for wire in self.wires)
        self.sensors = {name: self._layout(name) for name in names}
        layouts, self._queries = self.sensors.values(), dict[str | None, Query]()
        self.widths = [layout.atoms.numel() for layout in layouts]
        self.atoms = torch.cat([layout.atoms.flatten() for layout in layouts])  # of each column
        self.sources = torch.tensor(  # the input of each column
            [n for each in layouts for n in each.inputs for _ in each.atoms[0]], device="cpu"
        )
        self.is_class = (
            torch.cat([torch.full_like(e.atoms, bool(e.classes)).flatten() for e in layouts]) > 0
        )

    def query(self, text: str | None) -> Query:
        if not isinstance(text, str | None) or text not in self._queries:
            self._queries[text] = Query(self.worlds, text, self.atoms.tolist())
        return self._queries[text]

    def split(self, x: Inputs) -> list[Tensor]:
        """Each input's batch, from a mapping by name or one tensor [batch, inputs, ...]."""
        if isinstance(x, Tensor) and x.ndim >= 3 and x.shape[1] == len(self.inputs):
            return list(x.unbind(1))
        if not isinstance(x, Mapping) or set(x) != set(self.inputs):
            raise InputError(
                f"expected a tensor [batch, {len(self.inputs)}, ...], or one for each of the "
                f"inputs {listing(self.inputs)} by name"
            )
        parts = [x[name] for name in self.inputs]
        if not all(isinstance(p, Tensor) and p.ndim >= 2 for p in parts):
            raise InputError("each input must be a tensor [batch, ...]")
        if len({(len(part), part.device) for part in parts}) > 1:
            raise InputError("the inputs differ in their number of samples, or their device")
        return parts

    def read_by(self, sensor: str, parts: Sequence[Tensor]) -> Tensor:
        """[batch * inputs, ...]: all that this sensor reads, sample by sample."""
        chosen = [parts[number] for number in self.sensors[sensor].inputs]
        if len({(part.shape, part.dtype) for part in chosen}) > 1:
            raise InputError(f"the inputs of the sensor {sensor!r} differ in shape or dtype")
        return torch.stack(chosen, 1).flatten(0, 1)

    def joined(self, outputs: Iterable[Tensor]) -> Tensor:
        """Float64 [batch, columns], from each sensor's [batch * inputs, outputs]."""
        pairs = zip(outputs, self.widths, strict=True)
        return torch.cat([each.double().reshape(-1, width) for each, width in pairs], 1)

    def by_sensor(self, columns: Tensor) -> list[Tensor]:
        """The inverse of `joined`."""
        pairs = zip(columns.split(self.widths, 1), self.sensors.values(), strict=True)
        return [part.reshape(-1, layout.atoms.shape[1]) for part, layout in pairs]

    def clipped(self, scores: Tensor) -> Tensor:
        """The evidence that these scores give the rules."""
        pairs = zip(self.by_sensor(scores), self.sensors.values(), strict=True)
        shifted = (s - s.amax(1, keepdim=True) if layout.classes else s for s, layout in pairs)
        return self.joined(shifted).clamp(-self.reach, self.reach)

    def leads(self, scores: Tensor, true: Tensor) -> Tensor:
        """How far each column's score is from beating the world whose columns are `true`."""
        parts = zip(
            self.by_sensor(scores), self.by_sensor(true), self.sensors.values(), strict=True
        )
        return self.joined(
            (s * own).sum(1, keepdim=True) - s if layout.classes else s.where(own, -s)
            for s, own, layout in parts
        )

    def spread(self, columns: Tensor, worlds: Worlds) -> Tensor:
        """[batch, atoms]: the sum of the columns that score each atom."""
        z = columns.new_zeros(len(columns), len(worlds.atoms))
        return z.index_add(1, self.atoms.to(columns.device), columns)

    def _layout(self, sensor: str) -> SensorLayout:
        wires = [wire for wire in self.wires if wire.sensor == sensor]
        found = [self._atoms(wire.atoms) for wire in wires]
        if any(each.keys() != found[0].keys() for each in found):
            raise InputError(f"the wires of the sensor {sensor!r} differ in their classes or size")
        atoms = torch.tensor([[each[key] for key in found[0]] for each in found], device="cpu")
        classes = list(map(str, found[0])) if isinstance(wires[0].atoms, str) else None
        return SensorLayout([self.inputs.index(wire.input) for wire in wires], atoms, classes)

    def _atoms(self, named: str | Sequence[str]) -> dict[str | int, int]:
        """A wire's atoms, by class name or by the logit's position."""
        atoms = self.worlds.atoms
        if not isinstance(named, str):
            names = [atom_name(*split_atom(atom)) for atom in named]
            if missing := sorted(set(names) - set(atoms)) or ["in an empty list"] * (not names):
                raise InputError(f"the rules have no atom {missing[0]}")
            if closed := set(names) & {atoms[atom] for atom in self.worlds.program.known}:
                raise InputError(
                    f"{min(closed)} is closed-world, so no sensor could make it true; declare it "
                    "without the *"
                )
            return dict(enumerate(map(atoms.index, names)))
        found = matching(atoms, named) or {}
        blocks = {v.atoms for v in self.worlds.program.variables if not v.optional}
        if len(found) < 2 or tuple(found) not in blocks or len(next(iter(found.values()))) > 1:
            raise InputError(
                f"{named} needs one * at an argument that the rules must declare with '!', as in "
                "Symbol(place, value!); for a logit on each atom, give a list of atoms"
            )
        return {constants[0]: atom for atom, constants in found.items()}
