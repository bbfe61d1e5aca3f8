"""Reading a string of images under rules, such as a check digit, and certifying all of it."""

from dataclasses import replace

from torch import Tensor, nn

from lipsense.certification import Certificate
from lipsense.errors import InputError
from lipsense.model import Classifier
from lipsense.network import refuse_hooks
from lipsense.structured import builders
from lipsense.structured.reader import Reader

_QUERY = "Symbol"


class StringReader(nn.Module):
    """Images [batch, length, ...] -> the classes [batch, length] of the most probable world.

    `rules` declares `Symbol(place, value!)`, as `lipsense.rules.symbols` does, with places from 0
    and the model's classes as values. `reader` is the `Reader` that does the work.
    """

    def __init__(self, model: nn.Module, rules: str, length: int) -> None:
        super().__init__()
        if not (isinstance(model, Classifier) and model.classes):
            raise InputError("a StringReader needs a Classifier that names its classes")
        self.reader = Reader(builders.string(rules, length), {builders.SENSOR: model})
        self.length = length

    @property
    def model(self) -> Classifier:
        return self.reader.sensors[builders.SENSOR]

    def forward(self, x: Tensor) -> Tensor:
        return self._classes(self.reader(x, _QUERY))

    def certify(
        self,
        x: Tensor,
        norm: str = "linf",
        eps: float = 0.0,
        *,
        certifier: str | None = None,
        search: bool = True,
    ) -> Certificate:
        """As `lipsense.certify`, for the whole string, when every image may move by eps at once."""
        refuse_hooks(self)
        found = self.reader.certify(x, norm, eps, query=_QUERY, certifier=certifier, search=search)
        return replace(found, prediction=self._classes(found.prediction))

    def _classes(self, answers: Tensor) -> Tensor:
        """The model's index of each symbol."""
        structure = self.reader.structure
        layout, names = structure.sensors[builders.SENSOR], self.model.classes or []
        chosen = structure.query(_QUERY).observed(answers)[:, layout.atoms].argmax(2)
        return answers.new_tensor([names.index(name) for name in layout.classes or []])[chosen]
