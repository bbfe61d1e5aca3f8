"""The errors that lipsense raises on purpose."""


class InputError(ValueError):
    """A file, an option or a tensor cannot be used. The message names the cause."""


class UnsoundCertificateError(RuntimeError):
    """An attack changed a certified prediction."""
