"""Matches the atoms of a rule file to the headings of a table, or to the names of attributes."""

import collections
import re
from collections.abc import Iterable, Sequence

from lipsense.errors import InputError, listing
from lipsense.io.cells import folded
from lipsense.reasoning.syntax import split_atom


def _letters(text: str) -> str:
    return re.sub(r"[\W_]+", "", folded(text))


class Headings:
    """Finds a heading by its letters and digits, so `HasFur` and `Has(Fur)` both find `has_fur`."""

    def __init__(self, headings: Sequence[str]) -> None:
        self.headings, self._places = headings, collections.defaultdict(list)
        for place, heading in enumerate(headings):
            self._places[_letters(heading)].append(place)
        self._places.pop("", None)

    def find(self, name: str) -> int | None:
        """The position of the heading with this name."""
        alike = self._places.get(_letters(name), [])
        alike = [place for place in alike if self.headings[place] == name] or alike
        if len(alike) > 1:
            names = listing([self.headings[place] for place in alike])
            raise InputError(f"{name} in the rules could be any of {names}; rename one")
        return alike[0] if alike else None

    def mentioned_by(self, atom: str) -> int | None:
        """The heading that the atom, its predicate or one of its constants names."""
        predicate, constants = split_atom(atom)
        found = (self.find(name) for name in (atom, predicate, *constants))
        return next((place for place in found if place is not None), None)

    def match(self, atoms: Iterable[str]) -> dict[str, int]:
        """The heading that each atom stands for: its whole name or, as in `Has(Fur)` for `fur`,
        its only constant, if no other atom has that constant alone."""
        whole, by_constant = {}, collections.defaultdict(list)
        for atom in atoms:
            if (place := self.find(atom)) is not None:
                whole[atom] = place
            elif len(constants := split_atom(atom)[1]) == 1:
                by_constant[self.find(constants[0])].append(atom)
        first: dict[tuple[str, int], str] = {}
        for atom, place in whole.items():  # Grade("A+") and Grade("A-") have the same letters
            if (other := first.setdefault((split_atom(atom)[0], place), atom)) != atom:
                raise InputError(
                    f"{other} and {atom} in the rules could both be {self.headings[place]!r}; "
                    "give them names that differ in a letter or a digit"
                )
        taken = set(whole.values())
        return whole | {
            named[0]: place
            for place, named in by_constant.items()
            if place is not None and place not in taken and len(named) == 1
        }
