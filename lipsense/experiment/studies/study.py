"""What the studies that train several models share."""

from collections.abc import Callable, Sequence
from dataclasses import replace

import torch

from lipsense import rules
from lipsense.errors import InputError
from lipsense.experiment.results import Report, Results, file_stem
from lipsense.experiment.runner import Experiment
from lipsense.experiment.settings import Settings
from lipsense.model import Classifier
from lipsense.reasoning.decision import Reasoner
from lipsense.reasoning.knowledge_base import KnowledgeBase


def attribute_table(reasoner: Reasoner) -> torch.Tensor:
    """Boolean [classes, attributes]: which attributes the rules give each class."""
    others = [n for n, atom in enumerate(reasoner.kb.sensors) if atom not in reasoner.class_atoms]
    if not (others and reasoner.linear):
        raise InputError("this study needs --rules with attributes that hard rules tie to classes")
    return reasoner.linearise(torch.zeros(1, len(reasoner.kb.sensors)))[0][0][:, others].bool()


def coded(table: torch.Tensor, class_sensors: bool) -> Reasoner:
    """A reasoner whose hard rules tie attributes to classes as in `table` [classes, attributes]."""
    if not (table.any(0) & ~table.all(0)).all():
        raise InputError("each attribute must hold for some classes, and not for all")
    holds = {label: row.nonzero()[:, 0].tolist() for label, row in enumerate(table)}
    classes = [f"Class({label})" for label in holds]
    sensors = classes * class_sensors + [f"Has({n})" for n in range(table.shape[1])]
    return Reasoner(KnowledgeBase.parse(rules.class_attributes(holds), sensors), classes)


class Study:
    """Checks the settings as the main experiment does, and keeps each trained model."""

    def __init__(self, settings: Settings, default_backends: Sequence[str] = ()) -> None:
        self.experiment = Experiment(
            replace(settings, backend=settings.backend or default_backends)
        )
        self.settings, self.data = self.experiment.settings, self.experiment.data
        assert self.experiment.reasoner is not None
        self.reasoner = self.experiment.reasoner
        self.test = self.experiment.test.to(self.experiment.device)

    def run(self, report: Report, measure: Callable[[str, float, int], None]) -> Results:
        """Call `measure` for each backend, budget and seed that has no rows yet."""
        with self.experiment.open(report) as self.results:
            for cell in self.experiment.pending(self.results):
                measure(*cell)
                self.results.publish()
        return self.results

    def model(self, train: Callable[[], Classifier], seed: int, *name: object) -> Classifier:
        def seeded() -> Classifier:
            torch.manual_seed(seed)
            return train()

        return self.results.model(file_stem("model", *name, seed), seeded, self.experiment.device)
