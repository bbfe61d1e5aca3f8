"""The `orthogonal` backend as an expert."""

import math
from dataclasses import replace

from lipsense.backends.base import Task
from lipsense.backends.orthogonal import OrthogonalNet

_WIDTHS = {"quick": [128] * 2, "standard": [256] * 3, "paper": [1024] * 4}


def enclosing_l2(task: Task) -> Task:
    """The task of resisting the l2 ball around the jammer's set, energy-limited or peak-limited."""
    symbols = math.prod(task.input_shape) // 2 if task.norm == "linf" else 1
    return replace(task, norm="l2", eps=task.eps * math.sqrt(symbols))


class DenseOrthogonal(OrthogonalNet):
    """Dense layers only. A signal is already a set of features, and the convolutions that suit
    images would drop half of it."""

    def __init__(self, task: Task) -> None:
        super().__init__(enclosing_l2(task), stages=[], widths=_WIDTHS[task.preset])
