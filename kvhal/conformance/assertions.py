"""How a check says that something is wrong, or that it does not apply."""

from collections.abc import Iterator
from contextlib import contextmanager

from kvhal.hal import HalError


class CheckError(Exception):
    """The device or kernel broke a rule of the HAL."""


class Skip(Exception):
    """The check does not apply here. The message says why."""


def require(condition: bool, otherwise: str) -> None:
    if not condition:
        raise CheckError(otherwise)


def require_same(what: str, got: bytes | bytearray, expected: bytes | bytearray) -> None:
    require(len(got) == len(expected), f"{what} has {len(got)} bytes, not {len(expected)}")
    if got != expected:
        at = next(at for at, (one, other) in enumerate(zip(got, expected, strict=True)) if one != other)
        raise CheckError(f"{what}: byte {at} of {len(got)} is {got[at]:#04x}, not {expected[at]:#04x}")


@contextmanager
def raises(kind: type[Exception], what: str, *, naming: str = "") -> Iterator[None]:
    try:
        yield
    except kind as error:
        require(naming in str(error), f"{what} raised {str(error)!r}, which does not name the cause")
    else:
        raise CheckError(f"{what} did not raise {kind.__name__}")


def describe(error: BaseException) -> str:
    """The project's own messages stand alone; any other needs its type."""
    return (
        str(error) if isinstance(error, CheckError | Skip | HalError) else f"{type(error).__name__}: {error}"
    )
