"""Symbols, and the channels that carry them.

A signal is a real tensor [batch, ...]. Adjacent pairs of its flattened values are complex symbols.
"""

import functools
import math
from collections.abc import Sequence
from dataclasses import dataclass, fields

import torch
from torch import Tensor

from lipsense.errors import InputError
from lipsense.threat import per_sample

_UNIT_SCALE = 0.5, 1.5  # the median powers at which a recording passes for one of unit power


def as_symbols(signal: Tensor) -> Tensor:
    """Complex [batch, k]."""
    if signal.dtype not in (torch.float32, torch.float64):
        raise InputError(f"a signal must be real, in float32 or float64, not {signal.dtype}")
    if signal.ndim < 2 or math.prod(signal.shape[1:]) % 2:
        raise InputError(f"a signal needs an even number of values a sample: {list(signal.shape)}")
    return torch.complex(*signal.flatten(1).unflatten(1, (-1, 2)).unbind(2))


def as_signal(symbols: Tensor) -> Tensor:
    """Complex [batch, ...] as real [batch, 2k]. A real signal is only checked."""
    if symbols.is_complex():
        return torch.view_as_real(symbols.resolve_conj()).flatten(1)
    as_symbols(symbols[:0])
    return symbols


def symbol_count(signal: Tensor) -> int:
    return math.prod(signal.shape[1:]) // 2


def normalise_power(signal: Tensor) -> Tensor:
    """Scale each sample to a mean power of 1 a symbol (equation 1)."""
    signal = signal.float()
    signal = signal.where(per_sample(signal.flatten(1).any(1), signal), 1)  # zero has no direction
    length = signal.flatten(1).norm(dim=1, dtype=torch.float64)
    return signal * per_sample(math.sqrt(symbol_count(signal)) / length, signal).float()


def mean_power(signal: Tensor) -> Tensor:
    """Float64 [batch]: each sample's mean power a symbol.

    A power within float32's rounding of 1 is 1. So is that of silence, which has no scale.
    """
    as_symbols(signal[:0])
    power = signal.detach().flatten(1).double().square().sum(1) / symbol_count(signal)
    return power.where(((power - 1).abs() > 5e-7) & (power > 0), 1)


def _multiply(signal: Tensor, factors: Tensor) -> Tensor:
    symbols = as_symbols(signal)
    return torch.view_as_real(symbols * factors.to(symbols.dtype)[:, None]).view(signal.shape)


@dataclass(frozen=True)
class Reception:
    """One draw of the channel, after equalisation: received = sent + n / h (equation 18).

    A PSR is relative to each sample's `power`.
    """

    sent: Tensor
    received: Tensor
    coupling: Tensor  # complex [batch]: h_a / h, which multiplies whatever the jammer sends
    deviation: Tensor  # [batch]: the root of the equalised noise's power a symbol
    sent_power: Tensor | None = None  # [batch]: given only where `sent` is unknown

    def __post_init__(self) -> None:
        """`coupling`, `deviation` and `sent_power` may each be one number for all samples."""
        sent, received = self.sent, self.received
        as_symbols(sent[:0])
        if (sent.shape, sent.dtype) != (received.shape, received.dtype):
            raise InputError("the sent and the received signal must have one shape and dtype")
        for name in ["coupling", "deviation"] + ["sent_power"] * (self.sent_power is not None):
            dtype = torch.complex128 if name == "coupling" else torch.float64
            values = torch.as_tensor(getattr(self, name), dtype=dtype, device=sent.device).flatten()
            if len(values) not in (1, len(sent)):
                raise InputError(f"{name} needs one value for each of {len(sent)} samples")
            object.__setattr__(self, name, values.expand(len(sent)))
        if bool((self.deviation < 0).any()):
            raise InputError("the noise's deviation cannot be negative")
        if self.sent_power is not None and not bool((self.sent_power > 0).all()):
            raise InputError("the power of what was sent must be positive")

    @functools.cached_property
    def power(self) -> Tensor:
        """Float64 [batch]: the mean power a symbol of what was sent."""
        return mean_power(self.sent) if self.sent_power is None else self.sent_power

    @classmethod
    def recorded(
        cls,
        symbols: Tensor,
        shape: Sequence[int] | None = None,
        coupling: Tensor | complex = 1,
        power: Tensor | float | None = None,
    ) -> "Reception":
        """Complex [batch, k] after equalisation. `shape` is the receiver's input shape.

        `power` is the mean power a symbol of what was sent, on the recording's scale. It defaults
        to 1, or to a sample's measured power if that is higher, and must be given for a recording
        that is far from unit power. The noise is unknown, so certify it as "received".
        """
        signal = as_signal(torch.as_tensor(symbols))
        if shape and math.prod(shape) != math.prod(signal.shape[1:]):
            raise InputError(f"{symbol_count(signal)} symbols do not fill the shape {list(shape)}")
        signal = signal.reshape(len(signal), *shape) if shape else signal
        if power is None:
            power = mean_power(signal)
            if (typical := power.median().item()) < _UNIT_SCALE[0] or typical > _UNIT_SCALE[1]:
                raise InputError(
                    f"the recording has a power of {typical:.3g} a symbol, not about 1, and part "
                    "of that may be noise or jamming; give the sent signal's own as power="
                )
            power = power.clamp_min(1)
        return cls(signal, signal, coupling, math.nan, power)  # type: ignore[arg-type]

    def __len__(self) -> int:
        return len(self.sent)

    def __getitem__(self, rows: Tensor | slice) -> "Reception":
        values = (getattr(self, field.name) for field in fields(self))
        return Reception(*(value[rows] for value in values if value is not None))

    def jammed(self, jamming: Tensor) -> Tensor:
        """What is received when the jammer transmits `jamming`."""
        return self.received + _multiply(jamming, self.coupling)


@dataclass(frozen=True)
class Channel:
    """`name` is "awgn", "rayleigh" or "rician:K". Each image has one fade, of mean power 1.

    The jammer's channel is an independent draw of the same kind. The SNR is relative to each
    sample's own power.
    """

    name: str = "awgn"
    snr_db: float = 13.0

    def __post_init__(self) -> None:
        if not self.k_factor >= 0:
            raise InputError(f"the channel must be awgn, rayleigh or rician:K, got {self.name!r}")
        if not self.snr_db >= -100:
            raise InputError(f"the SNR must be at least -100 dB, got {self.snr_db}")

    @property
    def k_factor(self) -> float:
        """The power of the direct path over that of the scattered ones."""
        named = {"awgn": math.inf, "rayleigh": 0.0, "rician": 1.0}
        kind, colon, factor = self.name.partition(":")
        try:
            return float(factor) if colon and kind == "rician" else named[self.name]
        except (KeyError, ValueError):
            return math.nan

    @property
    def noise_power(self) -> float:
        """The variance of one complex symbol's noise, for a signal of unit power."""
        return 10 ** (-self.snr_db / 10)

    def __call__(self, sent: Tensor, generator: torch.Generator | None = None) -> Reception:
        scattered = 1 / (self.k_factor + 1)
        paths = torch.randn(
            2, len(sent), dtype=torch.complex128, generator=generator, device=sent.device
        )
        own, jammers = math.sqrt(1 - scattered) + math.sqrt(scattered) * paths
        deviation = (self.noise_power * mean_power(sent)).sqrt() / own.abs()
        # Noise is circular, so the equaliser's phase leaves it as it is.
        noise = torch.randn(sent.shape, dtype=sent.dtype, generator=generator, device=sent.device)
        received = sent + noise * per_sample(deviation / math.sqrt(2), sent).to(sent.dtype)
        return Reception(sent, received, jammers / own, deviation)
