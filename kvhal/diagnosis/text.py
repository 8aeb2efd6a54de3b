"""Text on its way in from the command line, and out to the terminal."""

import argparse
import reprlib
from collections.abc import Callable
from typing import TypeVar

Value = TypeVar("Value")


def flag(reader: Callable[[str], Value]) -> Callable[[str], Value]:
    """A reader as an argparse type, which would otherwise hide the cause."""

    def read(text: str) -> Value:
        try:
            return reader(text)
        except ValueError as error:
            raise argparse.ArgumentTypeError(f"{reprlib.repr(text)}: {error}") from None

    return read


def printable(text: str) -> str:
    """Keeps control characters in a server's or a file's text from the terminal."""
    return "".join(char if char.isprintable() else " " for char in text)
