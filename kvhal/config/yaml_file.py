"""Reads a settings file, within limits, leaving every value as the text that was typed."""

import itertools
import re
from collections.abc import Iterator
from pathlib import Path
from typing import NamedTuple

import yaml

from kvhal.config import values
from kvhal.config.wording import named, printable, shown
from kvhal.errors import SetupError

LARGEST_FILE_BYTES = 1 << 20
_MOST_VALUES = 10_000
_DEEPEST = 16
# Text pasted from a web page has no-break spaces, and YAML then blames the next line.
_NO_BREAK_SPACE = re.compile(rb"^[ \t-]*(\w+(:\xc2\xa0|\xc2\xa0:)|\xc2\xa0)", re.MULTILINE)
_FIXES = {
    r"character '\t'": "indent and separate with spaces, not tabs",
    "character '`'": "remove the ``` lines that came with the pasted text",
    "scanning an a": "put a value that starts with * or & in quotes",
    "undefined alias": "put a value that starts with * in quotes",
}


class _ShapeError(Exception):
    """The file is YAML, but not of a kind that settings need."""


class SettingsFile(NamedTuple):
    path: Path
    content: dict[str, object]
    """Values are text, None, lists and mappings."""

    @property
    def name(self) -> str:
        return printable(self.path)


def read_file(name: object, named_by: str) -> SettingsFile:
    """UTF-8 and, with a byte-order mark, UTF-16 are read."""
    with values.blaming(f"{named_by} is {shown(name)}"):
        path = values.path(name, Path())
    try:
        with open(path, "rb") as stream:
            data = stream.read(LARGEST_FILE_BYTES + 1)
    except OSError as error:
        raise SetupError(
            f"cannot read the settings file {printable(path)}: {error.strerror}; check {named_by}"
        ) from None
    return SettingsFile(path, _parse(data, printable(path)))


def file_named_by(variable: str) -> SettingsFile | None:
    return read_file(name, variable) if (name := values.variable(variable)) else None


def _parse(data: bytes, file: str) -> dict[str, object]:
    if len(data) > LARGEST_FILE_BYTES:
        raise SetupError(f"{file} is over 1 MiB, which no settings file needs; check the path")
    if pasted := _NO_BREAK_SPACE.search(data):
        number = data.count(b"\n", 0, pasted.start()) + 1
        raise SetupError(f"{file}, line {number}: there is a no-break space; type a plain space")
    try:
        _check_size(data)
        root = yaml.compose(data, Loader=yaml.SafeLoader)
        content = None if root is None else _convert(root, itertools.count(1), 0)
    except yaml.MarkedYAMLError as error:
        line = f", line {error.problem_mark.line + 1}" if error.problem_mark else ""
        cause = ", ".join(filter(None, (error.context, error.problem)))
        cause = re.sub(r"(alias|anchor|handle) '.*?'", r"\1", cause)  # A password may start with * or &.
        fix = next(
            (fix for sign, fix in _FIXES.items() if sign in cause), "write one `key: value` on each line"
        )
        raise SetupError(f"{file}{line}: {cause}; {fix}") from None
    except yaml.YAMLError:
        raise SetupError(f"{file} is not text in UTF-8 or UTF-16; save it as UTF-8") from None
    except _ShapeError as error:
        raise SetupError(f"{file}: {error}") from None
    except (ValueError, OverflowError):  # PyYAML lets these out.
        raise SetupError(f"{file} has a \\U escape or a directive that is out of range; remove it") from None
    if content is not None and not isinstance(content, dict):
        raise SetupError(
            f"{file} holds no settings; write one `key: value` on each line, with a space after ':'"
        )
    return content or {}


def _check_size(data: bytes) -> None:
    """Checks the limits before composing, which recurses and takes seconds on a large file."""
    depth = 0
    for count, event in enumerate(yaml.parse(data, Loader=yaml.SafeLoader)):
        depth += isinstance(event, yaml.CollectionStartEvent) - isinstance(event, yaml.CollectionEndEvent)
        _check_limits(count, depth)


def _check_limits(count: int, depth: int) -> None:
    if count > _MOST_VALUES or depth > _DEEPEST:
        limits = f"{_MOST_VALUES} values or {_DEEPEST} levels"
        raise _ShapeError(f"it has over {limits}, counting aliases; write the settings out")


def _convert(node: yaml.Node, counter: Iterator[int], depth: int) -> object:
    _check_limits(next(counter), depth)
    if isinstance(node, yaml.ScalarNode):
        return None if node.tag == "tag:yaml.org,2002:null" else node.value
    if isinstance(node, yaml.SequenceNode):
        return [_convert(item, counter, depth + 1) for item in node.value]
    mapping: dict[str, object] = {}
    merged: dict[str, object] = {}
    for key, value in node.value:
        line = key.start_mark.line + 1
        if not isinstance(key, yaml.ScalarNode):
            raise _ShapeError(f"the key on line {line} is not a name; write `key: value`")
        if key.value in mapping:
            raise _ShapeError(f"{named(key.value)} is set a second time on line {line}; keep one")
        content = _convert(value, counter, depth + 1)
        if key.tag != "tag:yaml.org,2002:merge":
            mapping[key.value] = content
            continue
        for other in content if isinstance(content, list) else [content]:
            if not isinstance(other, dict):
                raise _ShapeError(f"the << on line {line} does not name a mapping; write the settings out")
            merged = other | merged
    return merged | mapping
