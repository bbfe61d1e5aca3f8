"""Fits a new model's rules to its data: columns, attribute labels and classes without samples."""

from dataclasses import replace

import torch

from lipsense import distributed
from lipsense.data import Dataset
from lipsense.data.labels import MAX_CLASSES
from lipsense.errors import InputError, listing
from lipsense.model import check_named_columns
from lipsense.reasoning.attributes import Attributes
from lipsense.reasoning.decision import Reasoner, with_sensors
from lipsense.reasoning.knowledge_base import KnowledgeBase
from lipsense.reasoning.syntax import split_atom
from lipsense.rules.builders import declared


def with_attribute_labels(reasoner: Reasoner, data: Dataset) -> Reasoner:
    """Each labelled attribute that the rules do not name gets an atom and a sensor."""
    kb, named = reasoner.kb, set(Attributes(reasoner, data.attributes).labels.values())
    if not (others := [name for place, name in enumerate(data.attributes) if place not in named]):
        return reasoner
    predicate = "Has"
    while any(atom.partition("(")[0] == predicate for atom in kb.atoms):
        predicate += "Attribute"
    text = f"{kb.text}\n{declared('attributeName', others, f'{predicate}(attributeName)')}"
    whole = KnowledgeBase.parse(text)
    added = [atom for atom in whole.atoms if atom.startswith(f"{predicate}(")]
    return reasoner.replace(kb=with_sensors(whole, [*kb.sensors, *added]))


def with_columns(reasoner: Reasoner, data: Dataset) -> Reasoner:
    """Atoms that name a table's column are read from it, and need no output of the network."""
    if not (features := data.layout.features):
        return reasoner
    reasoner, labelled = reasoner.replace(features=features), Attributes(reasoner, data.attributes)
    known = {*reasoner.class_atoms, *labelled.labels}
    others = [atom for atom in reasoner.kb.atoms if atom not in known]
    check_named_columns(others, data.layout, data.layout.unused or ())
    for atom, tie in reasoner.tied.items():
        distributed.say(f"{atom} is read from the column {features[tie.feature]!r}")
    sensors = sorted(reasoner.kb.sensors, key=reasoner.tied.__contains__)
    return reasoner.replace(kb=with_sensors(reasoner.kb, sensors))


def _further_classes(reasoner: Reasoner) -> dict[str, str]:
    """The atoms and names of the classes that the rules allow, and the data does not list."""
    kb, (predicate, constants) = reasoner.kb, split_atom(reasoner.class_atoms[0])
    listed, pairs = set(reasoner.class_atoms), zip(kb.atoms, kb.tree.settled(), strict=True)
    allowed = (atom for atom, sign in pairs if sign >= 0 and atom not in listed and constants)
    return {atom: split_atom(atom)[1][0] for atom in allowed if atom.startswith(f"{predicate}(")}


def _stand_out(reasoner: Reasoner) -> torch.Tensor:
    """Boolean [classes]: for every other class, an attribute or a column tells the two apart."""
    attributes, tied = Attributes(reasoner), list(map(reasoner.kb.index, reasoner.tied))
    others = [n for n, atom in enumerate(attributes.atoms) if atom not in reasoner.class_atoms]
    signs = torch.cat([attributes.implied[:, others], torch.tensor(reasoner.settled[:, tied])], 1)
    opposed = (signs > 0).double() @ (signs < 0).double().T
    return ((opposed + opposed.T) > 0).sum(1) == len(signs) - 1


def with_defined_classes(reasoner: Reasoner, data: Dataset) -> tuple[Reasoner, Dataset]:
    """A class with no training samples is recognised by its attributes, if they single it out.

    A class sensor would learn to outvote such a class, so only the classes that their attributes
    do not single out keep theirs.
    """
    further, listed = _further_classes(reasoner), len(data.classes)
    sampled = data.train.y.cpu().bincount(minlength=listed + len(further)) > 0
    if sampled.all():
        return reasoner, data
    if len(sampled) > MAX_CLASSES:
        raise InputError(f"the rules have over {MAX_CLASSES} classes")
    atoms, names = [*reasoner.class_atoms, *further], [*data.classes, *further.values()]
    unique = _stand_out(reasoner.replace(class_atoms=atoms))
    if not (defined := (unique & ~sampled).nonzero()[:, 0].tolist()):
        return reasoner, data
    kept = [n for n in range(len(atoms)) if n < listed or n in defined]
    silent = {atom for n, atom in enumerate(atoms) if unique[n] or n >= listed}
    sensors = [atom for atom in reasoner.kb.sensors if atom not in silent]
    if set(sensors) <= set(reasoner.tied):  # the columns alone decide, but a network needs outputs
        sensors = reasoner.kb.sensors
    distributed.say(f"attributes alone define {listing([names[n] for n in defined])}")
    kb = with_sensors(reasoner.kb, sensors)
    reasoner = reasoner.replace(kb=kb, class_atoms=[atoms[n] for n in kept])
    return reasoner, replace(data, classes=[names[n] for n in kept])
