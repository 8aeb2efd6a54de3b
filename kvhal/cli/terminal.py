"""How the commands read their flags' values, and print their reports."""

import argparse
import reprlib
from collections.abc import Callable, Iterable, Sequence
from typing import TypeVar

import msgspec
from rich.console import Console, Group, RenderableType
from rich.table import Column, Table
from rich.text import Text

JSON_HELP = "print the report as one JSON object"
_PIPE_COLUMNS = 10_000

View = Iterable[RenderableType]
"""A report's lines and tables. A line that is a string is printed as by `plain`."""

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
        with (console := open_console()).capture() as captured:  # rich would exit on a broken pipe.
            console.print(render(view))
        print(captured.get(), end="")


def render(view: View) -> Group:
    return Group(*(plain(part) if isinstance(part, str) else part for part in view))


def open_console(*, stderr: bool = False) -> Console:
    """Lines that go to a pipe are not wrapped, so that they can be searched."""
    console = Console(stderr=stderr, markup=False, highlight=False, emoji=False)
    if not console.is_terminal:
        console.width = _PIPE_COLUMNS
    return console


def plain(text: str) -> Text:
    """Names come from users and from records, so neither markup nor control characters take effect."""
    return Text("".join(char if char.isprintable() else "?" for char in text))


def table(heads: Sequence[str], rows: Iterable[Sequence[str]]) -> Table:
    made = Table(*(Column(head, overflow="fold") for head in heads), box=None, pad_edge=False)
    for row in rows:
        made.add_row(*map(plain, row))
    return made


def count_of(count: int, noun: str) -> str:
    return f"{count:,} {noun}{'' if count == 1 else 's'}"
