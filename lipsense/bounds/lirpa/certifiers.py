"""The certifiers that auto_LiRPA computes. Their bounds assume real arithmetic."""

import contextlib
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn

from lipsense import layers
from lipsense.bounds.base import Certifier
from lipsense.bounds.gain import leading_scaling
from lipsense.bounds.interval import Interval, propagate
from lipsense.bounds.lirpa.compat import auto_lirpa, quietly
from lipsense.bounds.lirpa.lowering import lower
from lipsense.errors import InputError
from lipsense.network import run
from lipsense.specification import LogitBounds
from lipsense.threat import NORMS, Domain, Units, enclosing_box


@contextlib.contextmanager
def _working_in(dtype: torch.dtype) -> Iterator[None]:
    before = torch.get_default_dtype()  # auto_LiRPA makes its own tensors in the default dtype
    torch.set_default_dtype(dtype)
    try:
        with quietly():
            yield
    except (AssertionError, IndexError, NotImplementedError, RuntimeError) as error:
        raise InputError(f"auto_LiRPA failed on this network: {error!r}") from error
    finally:
        torch.set_default_dtype(before)


def _starts_linearly(layer: nn.Module) -> bool:
    if isinstance(layer, layers.Residual):
        return all(len(p) and _starts_linearly(p[0]) for p in (layer.branch, layer.shortcut))
    return isinstance(layer, nn.Linear | nn.Conv2d)


def split_preprocessing(network: nn.Sequential) -> tuple[nn.Sequential, nn.Sequential]:
    """The leading scalings and reshapes, and the rest, which must start with a linear layer.

    auto_LiRPA 0.3 forgets an l2 ball at any other first operation, and then certifies anything.
    """
    modules = list(network)
    start = next(
        (i for i, m in enumerate(modules) if not isinstance(m, layers.Affine | nn.Flatten)), None
    )
    if start is None or not _starts_linearly(modules[start]):
        found = "nothing" if start is None else type(modules[start]).__name__
        raise InputError(f"auto_LiRPA needs a Linear or Conv2d after any scaling, not {found}")
    return nn.Sequential(*modules[:start]), nn.Sequential(*modules[start:])


def _is_square(body: nn.Module, x: Tensor) -> bool:
    """auto_LiRPA's quick "patches" mode confuses height and width, and is then unsound in l2."""
    convolutions = [layer for layer in body.modules() if isinstance(layer, nn.Conv2d)]
    pairs = [pair for c in convolutions for pair in (c.kernel_size, c.stride, c.padding)]
    return all(len(set(pair)) <= 1 for pair in [x.shape[2:], *pairs])


class Relaxation:
    """auto_LiRPA's view of `body`, behind `preprocessing`. It shares the body's parameters."""

    def __init__(
        self,
        preprocessing: nn.Sequential,
        body: nn.Sequential,
        example: Tensor,
        norm: str,
        domain: Domain,
        units: Units = None,
        *,
        equal_slopes: bool = False,
    ) -> None:
        self.preprocessing, self.norm, self.domain = preprocessing, norm, domain
        ones = torch.ones_like(example[0], dtype=torch.float64)
        self.units = units
        self.stretch = leading_scaling(preprocessing, ones if units is None else units)[1]
        self.dtype, self.library = next(body.parameters()).dtype, auto_lirpa()
        slopes = "same-slope" if equal_slopes else "adaptive"
        options: dict[str, object] = {"relu": slopes, "activation_bound_option": slopes}
        # With sparse slopes alpha-CROWN can fail, or start below CROWN.
        options |= {"sparse_spec_alpha": False, "sparse_features_alpha": False}
        pair = run(preprocessing, example[:1].contiguous()).to(self.dtype).repeat_interleave(2, 0)
        plain = not any(isinstance(layer, layers.Residual) for layer in body)
        options["conv_mode"] = "patches" if plain and _is_square(body, pair) else "matrix"
        with _working_in(self.dtype):
            self.graph = self.library.BoundedModule(body, pair, options, device=example.device)
        self.graph.train()  # only a body in training has batch norm; a frozen one has no modes

    def forward(self, x: Tensor) -> Tensor:
        """The logits. In train mode this sets the batch norm statistics that `lower` then uses."""
        with _working_in(self.dtype):
            return self.graph(run(self.preprocessing, x.contiguous()).to(self.dtype))

    def lower(self, x: Tensor, eps: Tensor, matrix: Tensor, method: str) -> Tensor:
        """Lower bounds [batch, m] on matrix[b] . z. In l2 every sample gets the largest eps."""
        return self._compute(x, eps, C=matrix.to(self.dtype).contiguous(), method=method)[0]

    def planes(self, x: Tensor, eps: Tensor) -> tuple[Tensor, Tensor]:
        """CROWN's planes under and over the logits, in raw units.

        Slopes are [2, batch, logits, inputs], and offsets [2, batch, logits].
        """
        first, last = self.graph.input_name[0], self.graph.output_name[0]
        wanted = {"return_A": True, "needed_A_dict": {last: [first]}, "bound_upper": True}
        found = self._compute(x, eps, method="CROWN", **wanted)[2][last][first]
        slopes = torch.stack([found["lA"], found["uA"]]).flatten(3)
        shift, one = (run(self.preprocessing, x[:1] * 0 + v).flatten() for v in (0, 1))
        offsets = torch.stack([found["lbias"], found["ubias"]]) + slopes @ shift.to(slopes)
        return slopes * (one - shift), offsets

    def _compute(self, x: Tensor, eps: Tensor, **options: object) -> Any:
        x = x.contiguous()  # auto_LiRPA takes views, which fail on channels-last images
        if self.norm == "linf":
            box = enclosing_box(x, eps, self.domain, self.units)
            low, high = propagate(self.preprocessing, *box)
            extent = {"x_L": low.to(self.dtype), "x_U": high.to(self.dtype)}
        else:
            extent = {"eps": eps.max().item() * self.stretch}  # type: ignore[dict-item]
        ball = self.library.PerturbationLpNorm(norm=NORMS[self.norm], **extent)
        bounded = self.library.BoundedTensor(run(self.preprocessing, x).to(self.dtype), ball)
        with _working_in(self.dtype):
            return self.graph.compute_bounds(x=(bounded,), **{"bound_upper": False} | options)


@dataclass
class _Relaxed(LogitBounds):
    certifier: "_Lirpa"
    x: Tensor
    eps: Tensor

    def __post_init__(self) -> None:
        rough = self.certifier.interval.bounds(self.x, self.eps)
        self.sensors, self.magnitude = rough.sensors, rough.magnitude

    def lower(self, matrix: Tensor) -> Tensor:
        method, batched = self.certifier.method, matrix.expand(len(self.x), -1, -1)
        least = matrix.new_full(batched.shape[:2], torch.nan)
        shared = self.eps if self.certifier.norm == "l2" else torch.zeros_like(self.eps)
        for rows in shared == shared.unique()[:, None]:  # one call takes one l2 budget
            with torch.set_grad_enabled(method == AlphaCrown.method):
                part = self.x[rows], self.eps[rows], batched[rows]
                least[rows] = self.certifier.relaxation.lower(*part, method).detach()
        # No proof of the rounding, but enough that a tie is never certified.
        return least - (1 + self.magnitude[:, None]) * matrix.abs().sum(1) * 2.0**-44


class _Lirpa(Certifier):
    method: str
    equal_slopes = False
    batch_size = 50
    search_steps = 0

    def set_up(self, example: Tensor) -> None:
        network, threat = self.network, (self.norm, self.domain, self.units)
        preprocessing, body = split_preprocessing(network)
        body = lower(body, run(preprocessing, example))
        self.relaxation = Relaxation(
            preprocessing, body, example, *threat, equal_slopes=self.equal_slopes
        )
        self.interval = Interval(network, example, *threat)
        if self.norm == "l2":  # auto_LiRPA takes one l2 budget for a whole batch
            self.search_steps = 0

    def bounds(self, prepared: Tensor, eps: Tensor) -> LogitBounds:
        return _Relaxed(self, prepared, eps)


class Ibp(_Lirpa):
    method, batch_size, search_steps = "IBP", 250, 8


class CrownIbp(_Lirpa):
    method, search_steps = "CROWN-IBP", 8


class Crown(_Lirpa):
    method = "CROWN"


class Cap(_Lirpa):
    """Wong and Kolter's bound: CROWN with one slope for both sides of each ReLU."""

    method, equal_slopes = "CROWN", True


class AlphaCrown(_Lirpa):
    method, batch_size = "CROWN-Optimized", 10
