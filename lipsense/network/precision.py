"""The arithmetic in which a model runs, and how much it can round."""

import math
from collections.abc import Callable
from dataclasses import dataclass

import torch
from torch import Tensor, nn

from lipsense.errors import InputError
from lipsense.specification import ROUNDOFF, LogitBounds

DTYPES = ("float16", "bfloat16", "float32", "float64")
ENDINGS: dict[str, Callable[[Tensor], Tensor]] = {  # last steps that keep the order of the classes
    "softmax": lambda z: z.softmax(1),
    "log_softmax": lambda z: z.log_softmax(1),
    "sigmoid": torch.sigmoid,
}
_OPERAND_BITS = {"tf32": 10, "bf16": 7}  # what torch's reduced float32 modes keep of a mantissa


@dataclass(frozen=True)
class Precision:
    """The default is lipsense's own arithmetic: distances in their weights' dtype, sums in float64.

    With a `dtype`, it is that of a user's module: every step may round to that dtype, sums come
    in any order, and the logits then pass through the `ending`. Matrix products and convolutions
    may first cut their operands to `operand_bits` of mantissa, as TF32 does.
    """

    dtype: str | None = None
    ending: str | None = None
    operand_bits: int | None = None

    def __post_init__(self) -> None:
        known = self.dtype in (None, *DTYPES) and self.ending in (None, *ENDINGS)
        if not known or self.operand_bits not in (None, *_OPERAND_BITS.values()):
            raise InputError(f"cannot bound the rounding of {self}")

    @classmethod
    def of_module(
        cls, network: nn.Module, dtypes: set[torch.dtype], device: torch.device, ending: str | None
    ) -> "Precision":
        """For a module that has the layers of `network`, and holds or computes these dtypes."""
        coarsest = max(dtypes, key=lambda dtype: torch.finfo(dtype).eps)
        kinds, backends = set(map(type, network.modules())), torch.backends
        on_gpu = device.type == "cuda"
        if on_gpu and nn.Conv2d in kinds and backends.cudnn.enabled:
            raise InputError(
                "cuDNN may convolve by FFT or Winograd, whose rounding has no useful bound; wrap "
                "the module in lipsense.Classifier, or set torch.backends.cudnn.enabled = False"
            )
        one_dnn = backends.mkldnn.is_available() and backends.mkldnn.enabled
        nnpack = backends.nnpack.is_available() and torch._C._get_nnpack_enabled()
        if not on_gpu and nn.Conv2d in kinds and torch.float32 in dtypes and nnpack and not one_dnn:
            raise InputError(
                "without oneDNN, NNPACK may convolve by FFT or Winograd, whose rounding has no "
                "useful bound; wrap the module in lipsense.Classifier, or call "
                "torch.backends.nnpack.set_flags(False)"
            )
        products = [backends.cuda.matmul if on_gpu else backends.mkldnn.matmul]  # type: ignore[attr-defined]
        products += [backends.mkldnn.conv] * (not on_gpu and nn.Conv2d in kinds)  # type: ignore[attr-defined]
        modes = {each.fp32_precision for each in products} if torch.float32 in dtypes else set()
        bits = min((_OPERAND_BITS[mode] for mode in modes & set(_OPERAND_BITS)), default=None)
        return cls(str(coarsest).removeprefix("torch."), ending, bits)

    @property
    def limits(self) -> torch.finfo:
        # Our own models hold float32 values in their distance layers.
        return torch.finfo(getattr(torch, self.dtype or "float32"))

    @property
    def underflow(self) -> float:
        """What one operation can lose, whatever the size of its result."""
        return torch.finfo(getattr(torch, self.dtype or "float64")).tiny

    def relative(self, roundings: float, products: bool = False) -> float:
        """The relative error of that many roundings in a row, and of their bound in float64."""
        growth = roundings * self.limits.eps / 2 if self.dtype else 0.0
        if products and self.operand_bits:
            growth += 2 * 2.0**-self.operand_bits
        return roundings * ROUNDOFF + math.expm1(min(growth, 700))

    def round(self, x: Tensor) -> Tensor:
        """x as the module holds it. Rounding is monotone."""
        return x if self.dtype is None else x.to(getattr(torch, self.dtype)).double()

    def finish(self, scores: Tensor) -> Tensor:
        """Class scores as the module returns them. Rounding here can tie them."""
        if self.dtype is None:
            return scores
        scores = scores.to(getattr(torch, self.dtype))
        return (ENDINGS[self.ending](scores) if self.ending else scores).double()

    def least_margin(self, bounds: LogitBounds, winner: Tensor, rivals: Tensor) -> Tensor | float:
        """How far winner . z must lead each of rivals . z to stay ahead after the ending.

        A softmax rounds relative to the largest logit. A sigmoid saturates: with an error of c on
        both values, sigmoid(u + t) must pass (1 + c) sigmoid(u), which takes
        t = log(1 + c) - log(1 - c exp(u)).
        """
        if self.ending is None:
            return 0.0
        error = self.relative(32)
        if self.ending != "sigmoid":
            size = bounds.lower(torch.stack([winner, -winner])).abs().amax(1, keepdim=True)
            return error * (size + math.log(len(rivals) + 1) + 1)
        ends = bounds.lower(torch.cat([winner[None], -rivals]))
        lead = math.log1p(error) - (-error * (-ends[:, 1:]).exp()).log1p()
        return lead.where(ends[:, :1] > math.log(self.underflow / error), torch.nan)


OWN = Precision()
