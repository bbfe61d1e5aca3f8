"""Symbols, and the channels that carry them.

A signal is a real tensor [batch, ...]. Adjacent pairs of its flattened values are complex symbols.
"""

import functools
import math
from collections.abc import Sequence
from dataclasses import dataclass, fields, replace
from numbers import Integral, Real

import torch
from torch import Tensor

from lipsense.data.arrays import is_iq
from lipsense.errors import InputError
from lipsense.threat import per_sample

CONFIDENCE = 0.999  # of the certificates that are statements of probability
ESTIMATE_RISK = (1 - CONFIDENCE) / 2  # the chance that a `Channel`'s estimate leaves its bound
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


def has_rows(shape: Sequence[int]) -> bool:
    """Whether a sample is shaped like a row of I and a row of Q: [2, T], but for axes of size 1."""
    return is_iq([1, *(size for size in shape if size != 1)])


def paired(given: Tensor) -> Tensor:
    """`as_signal`, which also reads real rows of I and Q, and makes them [N, 2T]."""
    if has_rows(given.shape[1:]) and not given.is_complex():
        given = given.flatten(1).unflatten(1, (2, -1)).transpose(1, 2).flatten(1)
    return as_signal(given)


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


def largest_modulus(count: int, risk: float) -> float:
    """What the largest of `count` independent CN(0, 1) moduli passes with probability `risk`."""
    return math.sqrt(-math.log(-math.expm1(math.log1p(-risk) / count)))


def as_columns(values: Tensor) -> Tensor:
    """Values [batch] or [batch, k], as [batch, 1] or [batch, k]."""
    return values[:, None] if values.ndim == 1 else values


def per_value(values: Tensor, signal: Tensor) -> Tensor:
    """Shape real values [batch] or [batch, k] so that they broadcast over `signal`."""
    if values.ndim == 1:
        return per_sample(values, signal)
    return values.repeat_interleave(2, 1).view(signal.shape)


def _multiply(signal: Tensor, factors: Tensor) -> Tensor:
    symbols = as_symbols(signal)
    return torch.view_as_real(symbols * as_columns(factors).to(symbols.dtype)).view(signal.shape)


def _expanded(name: str, given: Tensor | complex, signal: Tensor) -> Tensor:
    """A field of `Reception` as [batch], or as [batch, k] if it has a column for each symbol."""
    dtype = torch.complex128 if name == "coupling" else torch.float64
    if not dtype.is_complex and torch.as_tensor(given).is_complex():
        raise InputError(f"{name} must be real; give its modulus")
    values = torch.as_tensor(given, dtype=dtype, device=signal.device)
    batch, symbols = len(signal), symbol_count(signal)
    if not values.ndim or len(values) in (1, batch):
        if math.prod(values.shape[1:]) == 1:
            return values.flatten().expand(batch)
        if values.shape[1:] == (symbols,) and name != "sent_power":
            return values.expand(batch, symbols)
    other = f", or the shape [{batch} or 1, {symbols}] for each symbol" * (name != "sent_power")
    raise InputError(
        f"{name} needs one value for each of {batch} samples{other}, not {list(values.shape)}"
    )


@dataclass(frozen=True)
class Reception:
    """One draw of the channel h, after division by its estimate g: received = (h sent + n) / g.

    With a perfect estimate that is equation 18. A PSR is relative to each sample's `power`.
    `coupling`, `deviation` and `estimate_error` are [batch], or [batch, k] for each symbol.
    """

    sent: Tensor
    received: Tensor
    coupling: Tensor  # complex: h_a / g, which multiplies whatever the jammer sends
    deviation: Tensor  # the root of the equalised noise's power a symbol
    sent_power: Tensor | None = None  # [batch]: given only where `sent` is unknown
    estimate_error: Tensor | None = None  # a bound on |h / g - 1|; None if the estimate is perfect

    def __post_init__(self) -> None:
        """One number, or one row of k, stands for all samples."""
        sent, received = self.sent, self.received
        as_symbols(sent[:0])
        if (sent.shape, sent.dtype) != (received.shape, received.dtype):
            raise InputError("the sent and the received signal must have one shape and dtype")
        for name in "coupling", "deviation", "sent_power", "estimate_error":
            if (given := getattr(self, name)) is not None:
                object.__setattr__(self, name, _expanded(name, given, sent))
        if bool((self.deviation < 0).any()):
            raise InputError("the noise's deviation cannot be negative")
        if self.sent_power is not None and not bool((self.sent_power > 0).all()):
            raise InputError("the power of what was sent must be positive")
        if self.estimate_error is not None and not bool((self.estimate_error >= 0).all()):
            raise InputError("the bound on the estimate's error cannot be negative or NaN")
        if has_rows(sent.shape[1:]) and (self.is_selective or self.estimate_error is not None):
            raise InputError(
                f"a signal of {list(sent.shape)} looks like rows of I and Q, but this channel acts "
                "on adjacent pairs; transpose it to [N, T, 2], and back inside the receiver"
            )

    @property
    def is_selective(self) -> bool:
        """Whether the channel is given symbol by symbol."""
        parts = self.coupling, self.deviation, self.estimate_error
        return any(part is not None and part.ndim > 1 for part in parts)

    @functools.cached_property
    def gains(self) -> Tensor:
        """Float64 [batch, 1] or [batch, k]: the modulus of `coupling`."""
        return as_columns(self.coupling).abs()

    @functools.cached_property
    def profile(self) -> Tensor:
        """Each symbol's gain over its sample's largest. It broadcasts over a signal."""
        shares = (self.gains / self.gains.amax(1, keepdim=True)).nan_to_num(1)
        return per_value(shares.squeeze(1), self.sent).to(self.sent.dtype)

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
        estimate_error: Tensor | float | None = None,
    ) -> "Reception":
        """Complex [batch, k], or I and Q [batch, 2, k], after equalisation. `shape` is the
        receiver's input shape; a receiver that takes real symbols as they are needs none.

        `power` is the mean power a symbol of what was sent, on the recording's scale. It defaults
        to 1, or to a sample's measured power if that is higher, and must be given for a recording
        that is far from unit power. The noise is unknown, so certify it as "received".

        `coupling` is h_a / h, or any bound on its modulus. If the equaliser divided by an estimate
        g, `estimate_error` bounds |h / g - 1|, and the jammer's gain is raised by that share.
        """
        given = torch.as_tensor(symbols)
        if shape and has_rows(shape) and (given.is_complex() or given.shape[1:] != tuple(shape)):
            raise InputError(
                f"the shape {list(shape)} could hold rows of I and Q or adjacent pairs; pass real "
                "values in that shape, as the receiver takes them"
            )
        signal = paired(given) if shape and given.shape[1:] != tuple(shape) else as_signal(given)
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
        for name, values in ("coupling", coupling), ("estimate_error", estimate_error):
            sizes = () if values is None else torch.as_tensor(values).shape
            if sizes == (len(signal),) and len(signal) == symbol_count(signal) > 1:
                raise InputError(
                    f"{name} could hold a value for each sample or for each symbol; shape it "
                    f"[{len(signal)}, 1] or [1, {len(signal)}]"
                )
        stated = cls(signal, signal, coupling, math.nan, power, estimate_error)  # type: ignore[arg-type]
        if stated.estimate_error is None:
            return stated
        widened = as_columns(stated.coupling) * (1 + as_columns(stated.estimate_error))
        return replace(stated, coupling=widened)

    def __len__(self) -> int:
        return len(self.sent)

    def __getitem__(self, rows: Tensor | slice) -> "Reception":
        values = {field.name: getattr(self, field.name) for field in fields(self)}
        return Reception(**{name: each[rows] for name, each in values.items() if each is not None})

    def jammed(self, jamming: Tensor) -> Tensor:
        """What is received when the jammer transmits `jamming`."""
        return self.received + _multiply(jamming, self.coupling)


@dataclass(frozen=True)
class Channel:
    """`name` is "awgn", "rayleigh" or "rician:K". Symbol i is sent on subcarrier i mod
    `subcarriers`, and each sample has an independent fade of mean power 1 on each subcarrier.

    The jammer's channel is an independent draw of the same kind. The SNR is relative to each
    sample's own power. The receiver divides by an estimate of each fade, whose error is
    CN(0, `estimate_mse`) and is not moved by the jammer.
    """

    name: str = "awgn"
    snr_db: float = 13.0
    subcarriers: int = 1
    estimate_mse: float = 0.0

    def __post_init__(self) -> None:
        if not self.k_factor >= 0:
            raise InputError(f"the channel must be awgn, rayleigh or rician:K, got {self.name!r}")
        if not self.snr_db >= -100:
            raise InputError(f"the SNR must be at least -100 dB, got {self.snr_db}")
        if not isinstance(self.subcarriers, Integral) or self.subcarriers < 1:
            raise InputError(f"subcarriers must be a whole number from 1, got {self.subcarriers!r}")
        if not isinstance(self.estimate_mse, Real) or not 0 <= self.estimate_mse <= 1:
            raise InputError(
                "the estimate's mean squared error must be from 0 to 1, such as 0.01 for -20 dB, "
                f"got {self.estimate_mse!r}"
            )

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
        return Reception(sent, **self.draw(sent, generator))

    def draw(self, sent: Tensor, generator: torch.Generator | None = None) -> dict[str, Tensor]:
        """A `Reception`'s fields without its checks, which would break a CUDA graph's capture."""
        power, symbols = mean_power(sent), symbol_count(sent)
        count, scattered = min(self.subcarriers, symbols), 1 / (self.k_factor + 1)
        normal = functools.partial(torch.randn, generator=generator, device=sent.device)
        carrier = torch.arange(symbols if count > 1 else 1, device=sent.device) % count
        paths = normal(2, len(sent), count, dtype=torch.complex128)[..., carrier]
        own, jammers = math.sqrt(1 - scattered) + math.sqrt(scattered) * paths
        # Noise is circular, so the equaliser's phase leaves it as it is.
        noise = normal(sent.shape, dtype=sent.dtype)
        estimate, equalised, error = own, sent, {}
        if spread := math.sqrt(self.estimate_mse):
            estimate = own + spread * normal(len(sent), count, dtype=own.dtype)[:, carrier]
            equalised = _multiply(sent, own / estimate)
            bound = spread * largest_modulus(count, ESTIMATE_RISK)  # on every fade's error
            error["estimate_error"] = bound / estimate.abs()
        deviation = ((self.noise_power * power).sqrt()[:, None] / estimate.abs()).squeeze(1)
        received = equalised + noise * per_value(deviation / math.sqrt(2), sent).to(sent.dtype)
        return {
            "received": received,
            "coupling": jammers / estimate,
            "deviation": deviation,
        } | error
