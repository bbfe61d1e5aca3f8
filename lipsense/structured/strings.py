"""Reading a string of images under rules, such as a check digit, and certifying all of it."""

import torch
from torch import Tensor, nn

from lipsense.certification import Certificate, ModelCertifier
from lipsense.errors import InputError
from lipsense.model import as_classifier
from lipsense.reasoning.knowledge_base import MAX_LOGIT, KnowledgeBase
from lipsense.reasoning.syntax import atom_name
from lipsense.threat import check_budget

_MAX_SCORE = 1e4


class StringReader(nn.Module):
    """Images [batch, length, ...] -> the classes [batch, length] of the most probable world.

    `rules` declares `Symbol(place, value!)`, as `lipsense.rules.symbols` does, with places from 0
    and the model's classes as values. The model's scores for each image are that place's logits.
    """

    def __init__(self, model: nn.Module, rules: str, length: int) -> None:
        super().__init__()
        self.model, self.length = as_classifier(model), length
        if not self.model.classes:
            raise InputError("a StringReader needs a Classifier that names its classes")
        names = [
            atom_name("Symbol", (str(place), name))
            for place in range(length)
            for name in self.model.classes
        ]
        self.kb = KnowledgeBase.parse(rules, names)
        blocks = {frozenset(v.atoms) for v in self.kb.program.variables if not v.optional}
        places = torch.tensor(self.kb.columns).view(length, -1).tolist()
        if not places or not blocks.issuperset(map(frozenset, places)):
            raise InputError("the rules must declare Symbol(place, value!) over just the classes")

    def forward(self, x: Tensor) -> Tensor:
        return self._symbols(self._world(self.model(self._images(x))))

    @torch.inference_mode(False)
    @torch.no_grad()
    def certify(
        self,
        x: Tensor,
        norm: str = "linf",
        eps: float = 0.0,
        *,
        certifier: str | None = None,
        search: bool = True,
    ) -> Certificate:
        """As `lipsense.certify`, for the whole string, when every image may move by eps at once.

        The step from the images' class margins to the string loses nothing.
        """
        check_budget(eps)
        images = self._images(x)
        reader = ModelCertifier(self.model, images, norm, certifier=certifier)
        if reader.stages[0].confidence is not None:
            raise InputError("a string's certificate needs bounds that are proofs")
        batch = reader.prepare(images)
        world = self._world(batch.scores)
        symbols, places = self._symbols(world), torch.arange(self.length, device=x.device)
        # The reader refuses larger scores, so this covers its rounding too.
        slack = self.kb.rounding(batch.scores.new_tensor(_MAX_SCORE))

        def margins(rows: Tensor, budget: Tensor, stages: int | None) -> Tensor:
            chosen = (rows[:, None] * self.length + places).flatten()
            budgets = budget.repeat_interleave(self.length)
            leads = batch.margins(chosen, budgets, stages, symbols.flatten())
            leads = leads.unflatten(0, (len(rows), self.length)).flatten(1)
            known = (leads.abs() <= MAX_LOGIT).all(1, keepdim=True)
            # Each world has one symbol a place, so only differences from the chosen one count.
            chosen = world[rows][:, self.kb.columns]
            corner = leads.new_zeros(chosen.shape).masked_scatter(~chosen, -leads.where(known, 0))
            found = self.kb.world_margin(world[rows], corner, corner)[:, None] - slack
            return found.where(known, torch.nan)

        return batch.certificate_of(margins, symbols, eps, search, "exact")

    def _images(self, x: Tensor) -> Tensor:
        if not isinstance(x, Tensor) or x.ndim < 3 or x.shape[1] != self.length:
            raise InputError(f"expected a tensor of images [batch, {self.length}, ...]")
        return x.flatten(0, 1)

    def _world(self, scores: Tensor) -> Tensor:
        scores = scores - scores.amax(1, keepdim=True)
        if not bool((scores >= -_MAX_SCORE).all()):
            raise InputError(f"an image's class scores are NaN, or differ by over {_MAX_SCORE:g}")
        return self.kb.most_probable(scores.reshape(-1, len(self.kb.sensors)))

    def _symbols(self, world: Tensor) -> Tensor:
        return world[:, self.kb.columns].unflatten(1, (self.length, -1)).int().argmax(2)
