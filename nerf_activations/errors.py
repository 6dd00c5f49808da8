"""The error for a mistake that the user can put right."""

import math
from collections.abc import Iterable, Iterator
from contextlib import contextmanager


class UserError(ValueError):
    """A wrong name, value or file. The message is one line and names the cause."""


def check_choice(what: str, value: object, choices: Iterable[object]) -> None:
    """Refuse a value that is not among the choices, and list them."""
    choices = list(choices)
    if value not in choices:
        raise UserError(f"unknown {what} {value!r}; choose from: {', '.join(map(str, choices)) or '(none)'}")


def check_range(what: str, value: float, low: float, high: float = math.inf) -> None:
    """Refuse a value outside [low, high], or not finite."""
    if not (low <= value <= high and math.isfinite(value)):
        allowed = f"at least {low:g}" if high == math.inf else f"from {low:g} to {high:g}"
        raise UserError(f"{what} must be {allowed}, not {value}")


@contextmanager
def one_line_errors() -> Iterator[None]:
    """End the command with one line and status 1 on a `UserError`, instead of a traceback."""
    try:
        yield
    except UserError as error:
        raise SystemExit(f"error: {error}") from None
