"""`certify_scrambled`: how rarely a jammer that does not know the scrambler changes the answer.

Descrambling turns any such jammer into a uniformly random direction. A ray is one draw of that
direction from the received signal. Certified balls cover a ray as far as they can, and the number
of rays that they do not cover to the jammer's reach bounds the chance of a flip.

The direction must be independent of the received signal. It is where the noise is white and the
equaliser's error is one factor for all symbols, since both then commute with the scrambler.
"""

import math
from dataclasses import dataclass, replace

import numpy as np
import torch
from torch import Tensor, nn

from lipsense.errors import InputError
from lipsense.layers.smoothed import least_probability
from lipsense.threat import per_sample
from rome_bridge import certification
from rome_bridge.certification import PreparedReceiver, ReceiverCertifier
from rome_bridge.channel import CONFIDENCE, Reception, symbol_count
from rome_bridge.threat import ENERGY, amplitude

RAYS = 300
TOLERATED = 0.05  # a sample is certified where its chance of a flip is proven to be below this
NEEDS_FLAT_FADING = (
    "scrambling is proven only with one fade a sample, and not on subcarriers: noise that differs "
    "by symbol depends on the key once it is descrambled"
)
_MOST_RAYS = 100_000
_MOST_BALLS = 64  # tried on one ray
_SHORTEST = 1 / 256  # of a ray; a walk ends where only shorter steps hold
_VALUES = 1 << 21  # in the rays of one pass


@dataclass(frozen=True)
class Certificate(certification.Certificate):
    """With `confidence`, a jammer of the PSR asked for changes `prediction` with a chance of at
    most `flip_bound`, and one of up to `max_psr_db` with a chance below 5%."""

    flip_bound: Tensor


def flip_bound(unproven: Tensor, rays: int) -> Tensor:
    """The Clopper-Pearson upper bound on the share of all rays that hold a flip."""
    return 1 - least_probability(rays - unproven.double(), rays, 1 - CONFIDENCE)


def _prepared(certifier: ReceiverCertifier, points: Tensor) -> PreparedReceiver:
    """At unit power and coupling, so that a PSR stands for a plain radius."""
    return PreparedReceiver(certifier, Reception(points, points, 1, 0, 1))  # type: ignore[arg-type]


def walk(
    certifier: ReceiverCertifier, centres: Tensor, directions: Tensor, limit: Tensor
) -> Tensor:
    """[batch, rays]: how far each centre's prediction is proven along each of its `directions`,
    which are float64 [batch, rays, ...] of unit length, up to its `limit`.

    A ball on the ray covers a stretch of twice its radius. The next starts where that ends, and is
    a little larger; after one that does not hold, a smaller one is tried.
    """
    start, threat, rays = _prepared(certifier, centres), certifier.threat, directions.shape[1]
    owner = torch.arange(len(centres), device=centres.device).repeat_interleave(rays)
    directions, limit = directions.flatten(0, 1), limit[owner]
    # How far along each ray a ball of 0 dB reaches.
    unit = threat.budget_at_0_db(symbol_count(centres)) / threat.least_budget(directions)
    done = amplitude(start.largest_psr(), centres)[owner] * unit
    radius = 0.9 * done
    for _ in range(_MOST_BALLS):
        if not len(rows := ((done < limit) & (2 * radius > _SHORTEST * limit)).nonzero()[:, 0]):
            break
        tried = radius[rows].minimum((limit - done)[rows] * 0.501)
        offset = directions[rows] * per_sample(done[rows] + tried, directions)
        ball = _prepared(certifier, (centres[owner[rows]] + offset).to(centres.dtype))
        held = ball.holds(20 * (tried / unit[rows]).log10())
        held &= ball.prediction == start.prediction[owner[rows]]
        done[rows] += 2 * tried * held
        radius[rows] = tried * torch.where(held, 1.1, 0.6)
    return done.minimum(limit).view(-1, rays)


class Rays:
    """Fresh rays from each received signal, walked as far as a jammer of `psr_db` reaches."""

    @torch.no_grad()
    def __init__(
        self, certifier: ReceiverCertifier, reception: Reception, psr_db: float, rays: int = RAYS
    ) -> None:
        if reception.is_selective:
            raise InputError(NEEDS_FLAT_FADING)
        if type(rays) is not int or not 0 < rays <= _MOST_RAYS:
            raise InputError(f"rays must be a whole number up to {_MOST_RAYS}, got {rays!r}")
        self._spare = int((flip_bound(torch.arange(rays), rays) < TOLERATED).sum()) - 1
        if self._spare < 0:
            least = math.ceil(math.log(1 - CONFIDENCE) / math.log(1 - TOLERATED))
            raise InputError(f"{rays} rays can certify nothing; it takes at least {least}")
        self._whole, self._psr_db = PreparedReceiver(certifier, reception), psr_db
        signal, random = reception.received, np.random.default_rng()
        limit = ENERGY.equalised_budget(psr_db + 0.02, reception)  # past `psr_db` when rounded
        limit = limit.clamp_min(1e-100)  # a jammer that cannot be heard still needs a ray
        shape, lengths = (rays, *signal.shape[1:]), [limit.new_zeros(0, rays)]
        chunk = max(1, _VALUES // math.prod(shape))
        for first in range(0, len(signal), chunk):
            centres = signal[first : first + chunk]
            drawn = torch.from_numpy(random.standard_normal((len(centres), *shape))).to(limit)
            drawn /= torch.linalg.vector_norm(drawn, dim=tuple(range(2, drawn.ndim)), keepdim=True)
            lengths.append(walk(certifier, centres, drawn, limit[first : first + chunk]))
        self._lengths = torch.cat(lengths).sort(1).values

    def certificate(self, psr_db: float) -> Certificate:
        reception, rays = self._whole.reception, self._lengths.shape[1]
        powers = 20 * (self._lengths / ENERGY.equalised_budget(0, reception)[:, None]).log10()
        powers = ((100 * powers).floor() / 100).nan_to_num(-math.inf, math.inf, -math.inf)
        plain = self._whole.certificate(psr_db, powers[:, self._spare].clamp_max(self._psr_db))
        bound = flip_bound((powers < psr_db).sum(1), rays)
        return Certificate(**vars(replace(plain, confidence=CONFIDENCE)), flip_bound=bound)


@torch.inference_mode(False)  # auto_LiRPA needs ordinary tensors
def certify_scrambled(
    receiver: nn.Module,
    reception: Reception,
    psr_db: float,
    *,
    threat: str = "energy",
    certifier: str = "radius",
    rays: int = RAYS,
) -> Certificate:
    """Bound each sample's chance of a flip, if both ends use a fresh, secret `Scrambler`.

    `reception` is descrambled and unjammed. The jammer may know the symbols before scrambling, the
    channels and the models, but not the key, the scrambled symbols or the noise. `max_psr_db` is
    searched up to `psr_db`. Each call draws new rays, so to call it until it succeeds is unsound.
    """
    how = certification.checked(receiver, reception, psr_db, threat, "received", certifier)
    return Rays(*how, float(psr_db), rays).certificate(float(psr_db))
