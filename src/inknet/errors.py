"""Exception and warning classes, and parameter validation."""

from collections.abc import Iterable
from numbers import Integral, Real

_MAX_NUMBER = 1e30  # Leaves headroom below float32's maximum.
_MAX_SEED = 2**63


class InknetError(ValueError):
    """Invalid input. The message names the parameter or file, the value and what was expected."""


class DivergedError(InknetError):
    """The weights overflowed during training."""


class InknetWarning(UserWarning):
    """Base class of inknet's warnings."""


class TrainingInterruptedWarning(InknetWarning):
    """KeyboardInterrupt ended training early, and the returned model is partly trained."""


def check_integer(name: str, value: object, minimum: int = 1, maximum: int = 10**9) -> None:
    """Raise InknetError unless parameter `name` is an integer in [minimum, maximum]."""
    if (
        isinstance(value, bool)
        or not isinstance(value, Integral)
        or not minimum <= int(value) <= maximum
    ):
        raise InknetError(
            f"{name} must be an integer from {minimum} to {maximum:,}, got {value!r}."
        )


def check_number(name: str, value: object, minimum: float = 0, below: float = _MAX_NUMBER) -> None:
    """Raise InknetError unless parameter `name` is a real number in [minimum, below)."""
    if not isinstance(value, Real) or not minimum <= float(value) < below:
        upper_bound = f" and below {below:g}" if below < _MAX_NUMBER else ""
        raise InknetError(
            f"{name} must be a finite number, at least {minimum:g}{upper_bound}, got {value!r}."
        )


def check_boolean(name: str, value: object) -> None:
    """Raise InknetError unless parameter `name` equals True or False."""
    if value not in (False, True):
        raise InknetError(f"{name} must be True or False, got {value!r}.")


def check_seed(seed: object) -> None:
    """Raise InknetError unless `seed` is a valid random seed."""
    check_integer("seed", seed, minimum=0, maximum=_MAX_SEED)


def check_choice(name: str, value: object, choices: Iterable[str]) -> None:
    """Raise InknetError unless parameter `name` is one of `choices`."""
    allowed = list(choices)
    if value not in allowed:
        raise InknetError(f"{name} must be one of {', '.join(allowed)}, got {value!r}.")
