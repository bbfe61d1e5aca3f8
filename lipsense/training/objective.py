"""The margins that a backend trains on, as linear functions of its sensors' logits."""

from collections.abc import Sequence

import numpy as np
import torch
from torch import Tensor, nn

from lipsense.errors import InputError
from lipsense.reasoning.attributes import Attributes
from lipsense.reasoning.columns import CERTAIN
from lipsense.reasoning.decision import Reasoner
from lipsense.specification import Goal

_MOST_RIVALS = 32  # the closest ones
_MOST_ATTRIBUTES = 128  # the same
_ATTRIBUTE_SCALE = 2.0  # a logit z is the margin between the scores z and -z
_RESTATED_SHARE = 0.25  # of each batch, on which such attributes train
_BIAS_SCALE = 5.0  # a bias shares the small learning rate of the rules' weights
_SATISFIED = 1e4  # a margin that no longer pulls


class Objective(nn.Module):
    """Margins through the reasoner and, where they differ, between the class sensors alone. Each
    attribute with a known value adds a margin, which gives its logit the right sign.

    With `learn`, the weights of the soft formulas are its parameter. `labelled` names the data's
    attribute labels. If the logits are `centred` distances, it learns a `bias` for them.
    """

    def __init__(
        self,
        reasoner: Reasoner,
        device: torch.device,
        learn: bool = False,
        labelled: Sequence[str] = (),
        centred: bool = False,
    ) -> None:
        super().__init__()
        if learn and len(reasoner.kb.weights) == len(reasoner.kb.program.fixed):
            raise InputError("the rules have no soft formula whose weight could be learned")
        self.weights = nn.Parameter(reasoner.kb.weights.to(device)) if learn else None
        self.reasoner, count = reasoner, len(reasoner.class_atoms)
        zero = torch.zeros(1, len(reasoner.kb.sensors), device=device)
        slopes, offsets = reasoner.linearise(zero)
        self.truth = slopes[0, :, : reasoner.outputs].float()
        # Where these never change they stay on the device, since a copy a step would stall a GPU.
        self.constant = (slopes, offsets) if reasoner.linear and not learn else None
        self.rivals = (torch.arange(count)[:, None] + torch.arange(1, count)).to(device) % count
        identity, self.plain = torch.eye(reasoner.outputs, device=device), None
        if reasoner.class_sensors is not None:
            plain = identity[reasoner.class_sensors]
            self.plain = None if torch.equal(plain, self.truth) else plain
        self.attributes = attributes = Attributes(reasoner, labelled)
        attributes.implied, self.signs = attributes.implied.to(device), identity[attributes.sensors]
        self.is_supervised = bool(attributes.labels or attributes.implied.any())
        # Behind a dense layer, attributes that restate the class only take room from its margins.
        restates = not (centred or attributes.labels or reasoner.class_sensors is None)
        self.share, shifts = _RESTATED_SHARE if restates else 1, centred and self.is_supervised
        self.shift = nn.Parameter(torch.zeros_like(identity[0])) if shifts else None

    @property
    def bias(self) -> Tensor | None:
        return None if self.shift is None else _BIAS_SCALE * self.shift

    def forward(
        self,
        labels: Tensor,
        logits: Tensor,
        x: Tensor | None = None,
        attributes: np.ndarray | None = None,
    ) -> Goal:
        """Rules that name columns need the raw inputs x. `attributes` are the samples' labels."""
        bias = self.bias
        logits = logits if bias is None else logits + bias
        slopes, offsets = self._scores(logits, x)
        rows, rivals = torch.arange(len(labels), device=labels.device), self.rivals[labels]
        if rivals.shape[1] > _MOST_RIVALS:  # a margin for every rival would take classes^2 memory
            table = slopes[0] if self.reasoner.linear else slopes
            scores = (logits.detach().to(table)[:, None] @ table.mT)[:, 0] + offsets
            rivals = rivals.gather(1, scores.gather(1, rivals).topk(_MOST_RIVALS).indices)
        matrix = slopes[rows, labels, None] - slopes[rows[:, None], rivals]
        offset = offsets[rows, labels, None] - offsets[rows[:, None], rivals]
        if self.reasoner.ties:  # no logit can help where the columns rule out either class
            offset = offset.where(offset.abs() < CERTAIN / 2, _SATISFIED)
        scale = 2 / matrix.abs().sum(2).clamp_min(2)
        views = [((matrix * scale[..., None]).float(), (offset * scale).float())]
        if self.plain is not None:
            matrix = self.plain[labels, None] - self.plain[rivals]
            views.append((matrix, torch.zeros_like(views[0][1])))
        truth = self.truth[labels]
        if self.is_supervised:
            values = self.attributes.values(labels, attributes).float()
            chosen = rows[:, None] < self.share * len(rows)
            views.append(self._signs(values * chosen, logits, rivals.shape[1]))
            known, true = values.abs() @ self.signs, values.clamp_min(0) @ self.signs
            truth = truth * (1 - known) + true
        matrix, offset = (torch.cat(parts, 1) for parts in zip(*views, strict=True))
        if bias is not None:
            offset = offset + matrix @ bias
        return Goal(matrix, offset, truth, rivals.shape[1])

    def _scores(self, logits: Tensor, x: Tensor | None) -> tuple[Tensor, Tensor]:
        """`Reasoner.linearise` in the learned logits alone: tied ones go into the offsets."""
        outputs = logits.shape[1]
        if ties := self.reasoner.ties:
            assert x is not None
            logits = ties.join(logits, tied := ties.logits(x))
        if self.constant:
            slopes, offsets = (each.expand(len(logits), *each.shape[1:]) for each in self.constant)
        else:
            slopes, offsets = self.reasoner.linearise(logits, self._weights())
        if ties:
            offsets = offsets + (slopes[:, :, ties.sensors] * tied[:, None]).sum(2)
            slopes = slopes.index_fill(2, torch.tensor(ties.sensors, device=slopes.device), 0)
        return slopes[:, :, :outputs], offsets

    def _weights(self) -> Tensor | None:
        """No gradient reaches a weight that the rule file fixes."""
        if self.weights is None or not (fixed := list(self.reasoner.kb.program.fixed)):
            return self.weights
        weights = self.weights.clone()
        weights[fixed] = self.reasoner.kb.weights[fixed].to(weights.device)
        return weights

    def _signs(self, values: Tensor, logits: Tensor, rivals: int) -> tuple[Tensor, Tensor]:
        """The attributes' margins, padded with satisfied ones to whole views of `rivals` each."""
        count = min(values.shape[1], _MOST_ATTRIBUTES)
        places = torch.arange(count, device=values.device).expand(len(values), -1)
        if count < values.shape[1]:
            margins = (logits.detach().float() @ self.signs.T * values).where(
                values != 0, torch.inf
            )
            places = margins.topk(count, largest=False).indices
        padding = 0, -count % rivals
        values = nn.functional.pad(values.gather(1, places), padding)
        rows = self.signs[nn.functional.pad(places, padding)] * _ATTRIBUTE_SCALE
        return rows * values.where(values != 0, 1)[..., None], (values == 0) * _SATISFIED
