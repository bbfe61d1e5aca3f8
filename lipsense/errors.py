"""The errors that lipsense raises on purpose."""

from collections.abc import Sequence


class InputError(ValueError):
    """A file, an option or a tensor cannot be used. The message names the cause."""


class UnknownLayerError(InputError):
    """A module is not among the layers that have bounds."""


class DivergenceError(RuntimeError):
    """Training reached a NaN or an infinity."""


class UnsoundCertificateError(RuntimeError):
    """An attack changed a certified prediction."""


def listing(names: Sequence[str], most: int = 8) -> str:
    """For a message: the first few, quoted."""
    shown = ", ".join(repr(name[:40]) for name in names[:most])
    return shown + (f" and {len(names) - most} more" if len(names) > most else "")
