"""Text on its way in from the command line, and out to the terminal."""

import argparse
import re
import reprlib
from collections.abc import Callable
from typing import TypeVar

from kvhal.config import values

Value = TypeVar("Value")


def flag(reader: Callable[[str], Value]) -> Callable[[str], Value]:
    """A reader as an argparse type, which would otherwise hide the cause."""

    def read(text: str) -> Value:
        try:
            return reader(text)
        except ValueError as error:
            raise argparse.ArgumentTypeError(f"{reprlib.repr(text)}: {error}") from None

    return read


def prompt_tokens(text: str) -> int:
    if not (match := re.fullmatch(r"([1-9][0-9]{0,8})\s*([km]?)", values.word(text))):
        raise ValueError("it must be a whole number from 1, such as 4096 or 32k")
    return int(match[1]) << {"": 0, "k": 10, "m": 20}[match[2]]


def printable(text: str) -> str:
    """Keeps control characters in a server's or a file's text from the terminal."""
    return "".join(char if char.isprintable() else " " for char in text)
