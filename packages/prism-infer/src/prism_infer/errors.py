"""The one exception for bad input, and how commands show it."""

import sys
from collections.abc import Iterator
from contextlib import contextmanager

from pydantic import ValidationError


class PrismError(ValueError):
    """Something the user can fix. The message names the cause."""


class NotFinite(PrismError):
    def __init__(self, message: str = "the model's logits are not finite: its weights are damaged or have diverged"):
        super().__init__(message)


def summary(error: BaseException) -> str:
    """The cause of another library's exception, on one line."""
    if isinstance(error, ValidationError):
        return "; ".join(
            f"{'.'.join(map(str, item['loc']))}: {item['msg']}".removeprefix(": ").replace("Value error, ", "")
            for item in error.errors()[:3]
        )
    return (str(error).strip().splitlines() or [type(error).__name__])[0][:300]


@contextmanager
def blame(context: str) -> Iterator[None]:
    """Turn whatever a loader raises on the user's files into a PrismError that starts with `context`."""
    try:
        yield
    except PrismError:
        raise
    except Exception as error:
        cause = error.__cause__ if type(error).__name__ == "DatasetGenerationError" else None
        raise PrismError(f"{context}: {summary(cause or error)}") from error


@contextmanager
def short_errors(*kinds: type[Exception]) -> Iterator[None]:
    """End a command with a message in place of a traceback."""
    expected: tuple[type[Exception], ...] = (PrismError, OSError, *kinds)
    try:
        yield
    except expected as error:
        sys.exit(f"error: {summary(error) if isinstance(error, ValidationError) else error}")
    except KeyboardInterrupt as interrupt:
        print(str(interrupt) or "Interrupted.", file=sys.stderr)
        sys.exit(130)
