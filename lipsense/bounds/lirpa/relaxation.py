"""Hands a network and a threat to auto_LiRPA."""

from typing import Any

import torch
from torch import Tensor, nn

from lipsense.bounds.lirpa.compat import auto_lirpa, working_in
from lipsense.bounds.lirpa.operators import custom_operators
from lipsense.bounds.scaling import count_scalings, stretched_unit
from lipsense.network import propagate, run
from lipsense.network.precision import OWN, Precision
from lipsense.threat import NORMS, Threat

# Every sample takes the same steps, so that none depends on the rest of its batch.
_OPTIMISER = {"iteration": 30, "lr_alpha": 0.25, "lr_decay": 0.95, "early_stop_patience": 1000}


def split_preprocessing(network: nn.Sequential) -> tuple[nn.Sequential, nn.Sequential]:
    """The leading scalings and reshapes, which are applied to the threat, and the rest."""
    count = count_scalings(network)
    return network[:count], network[count:]


class Relaxation:
    """auto_LiRPA's graph of `body`, behind `preprocessing`. It shares the body's parameters.

    By itself it ignores rounding. `Rigorous` gives proofs.
    """

    def __init__(
        self,
        preprocessing: nn.Sequential,
        body: nn.Sequential,
        example: Tensor,
        threat: Threat,
        *,
        precision: Precision = OWN,
        patches: bool,
        equal_slopes: bool = False,
        **options: object,
    ) -> None:
        self.preprocessing, self.threat, self.precision = preprocessing, threat, precision
        unit = torch.ones_like(example[0]) if threat.units is None else threat.units
        self.stretch = stretched_unit(preprocessing, unit)
        self.dtype, self.library = next(body.parameters()).dtype, auto_lirpa()
        slopes = "same-slope" if equal_slopes else "adaptive"
        options |= {"relu": slopes, "activation_bound_option": slopes}
        # With sparse slopes alpha-CROWN can fail, or start below CROWN.
        options |= {"sparse_spec_alpha": False, "sparse_features_alpha": False}
        options["conv_mode"] = "patches" if patches else "matrix"
        pair = run(preprocessing, example[:1].contiguous()).to(self.dtype).repeat_interleave(2, 0)
        with working_in(self.dtype):
            self.graph = self.library.BoundedModule(
                body, pair, options, device=example.device, custom_ops=custom_operators()
            )
        self.graph.set_bound_opts({"optimize_bound_args": dict(_OPTIMISER)})
        self.graph.train()  # only a body in training has batch norm; a frozen one has no modes

    def radius(self, x: Tensor, eps: Tensor) -> Tensor | float:
        """The l2 budget after the preprocessing. auto_LiRPA takes one for the whole batch."""
        return eps.max().item() * self.stretch

    def lower(self, x: Tensor, eps: Tensor, matrix: Tensor, method: str) -> Tensor:
        """Lower bounds [batch, m] on matrix[b] . z."""
        return self.compute(x, eps, C=matrix.to(self.dtype).contiguous(), method=method)[0]

    def compute(self, x: Tensor, eps: Tensor, **options: object) -> Any:
        """auto_LiRPA's `compute_bounds` over the threat."""
        x = x.contiguous()  # auto_LiRPA takes views, which fail on channels-last images
        extent: dict[str, object]
        if self.threat.norm == "linf":
            low, high = map(self.precision.round, self.threat.box(x, eps))
            low, high = propagate(self.preprocessing, low, high, self.precision)
            extent = {"x_L": low.to(self.dtype), "x_U": high.to(self.dtype)}
        else:
            extent = {"eps": self.radius(x, eps)}
        ball = self.library.PerturbationLpNorm(norm=NORMS[self.threat.norm], **extent)
        bounded = self.library.BoundedTensor(run(self.preprocessing, x).to(self.dtype), ball)
        with working_in(self.dtype):
            return self.graph.compute_bounds(x=(bounded,), **{"bound_upper": False} | options)
