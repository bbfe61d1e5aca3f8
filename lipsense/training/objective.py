"""The class margins that a backend trains on, as linear functions of its sensors' logits."""

import torch
from torch import Tensor, nn

from lipsense.errors import InputError
from lipsense.reasoning.decision import Reasoner
from lipsense.specification import Goal

_MOST_RIVALS = 32  # the closest ones


class Objective(nn.Module):
    """Margins through the reasoner and, where they differ, between the class sensors alone.

    With `learn`, the weights of the soft formulas are its parameter.
    """

    def __init__(self, reasoner: Reasoner, device: torch.device, learn: bool = False) -> None:
        super().__init__()
        if learn and not len(reasoner.kb.weights):
            raise InputError("the rules have no soft formula whose weight could be learned")
        self.weights = nn.Parameter(reasoner.kb.weights.to(device)) if learn else None
        self.reasoner, count = reasoner, len(reasoner.class_atoms)
        zero = torch.zeros(1, len(reasoner.kb.sensors), device=device)
        slopes, offsets = reasoner.linearise(zero)
        self.truth = slopes[0].float()
        # Where these never change they stay on the device, since a copy a step would stall a GPU.
        self.constant = (slopes, offsets) if reasoner.linear and not learn else None
        self.rivals = (torch.arange(count)[:, None] + torch.arange(1, count)).to(device) % count
        self.plain = None
        if reasoner.class_sensors is not None:
            plain = torch.eye(zero.shape[1], device=device)[reasoner.class_sensors]
            self.plain = None if torch.equal(plain, self.truth) else plain

    def forward(self, labels: Tensor, logits: Tensor) -> Goal:
        if self.constant:
            slopes, offsets = (each.expand(len(logits), *each.shape[1:]) for each in self.constant)
        else:
            slopes, offsets = self.reasoner.linearise(logits, self.weights)
        rows, rivals = torch.arange(len(labels), device=labels.device), self.rivals[labels]
        if rivals.shape[1] > _MOST_RIVALS:  # a margin for every rival would take classes^2 memory
            table = slopes[0] if self.reasoner.linear else slopes
            scores = (logits.detach().to(table)[:, None] @ table.mT)[:, 0] + offsets
            rivals = rivals.gather(1, scores.gather(1, rivals).topk(_MOST_RIVALS).indices)
        matrix = slopes[rows, labels, None] - slopes[rows[:, None], rivals]
        offset = offsets[rows, labels, None] - offsets[rows[:, None], rivals]
        scale = 2 / matrix.abs().sum(2).clamp_min(2)
        matrix, offset = (matrix * scale[..., None]).float(), (offset * scale).float()
        if self.plain is not None:
            matrix = torch.cat([matrix, self.plain[labels, None] - self.plain[rivals]], 1)
            offset = torch.cat([offset, torch.zeros_like(offset)], 1)
        return Goal(matrix, offset, self.truth[labels], rivals.shape[1])
