"""How the commands read their flags' values, and print their reports."""

import argparse
import reprlib
from collections.abc import Callable, Iterable
from typing import TypeVar

import msgspec
from rich.console import Console, RenderableType

JSON_HELP = "print the report as one JSON object"

View = Iterable[RenderableType]
"""A report's lines and tables. Text is printed as it is, never read as markup."""

Value = TypeVar("Value")


def flag(reader: Callable[[str], Value]) -> Callable[[str], Value]:
    """A reader as an argparse type, which would otherwise hide the cause."""

    def read(text: str) -> Value:
        try:
            return reader(text)
        except ValueError as error:
            raise argparse.ArgumentTypeError(f"{reprlib.repr(text)}: {error}") from None

    return read


def whole_number(least: int, most: int) -> Callable[[str], int]:
    def read(text: str) -> int:
        if not text.strip().isdecimal() or not least <= int(text) <= most:
            raise argparse.ArgumentTypeError(f"{text!r} is not a whole number from {least} to {most}")
        return int(text)

    return read


def print_report(report: object, view: View, *, as_json: bool, indent: int = -1) -> None:
    """A negative `indent` puts the JSON on one line."""
    if as_json:
        print(msgspec.json.format(msgspec.json.encode(report), indent=indent).decode())
    else:
        console = Console(markup=False, highlight=False, emoji=False)
        for part in view:
            console.print(part)
