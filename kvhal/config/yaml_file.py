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
_TOO_LARGE = f"it has over {_MOST_VALUES} values or {_DEEPEST} levels, counting aliases; write them out"
# Text pasted from a web page has no-break spaces, and YAML then blames the next line.
_NO_BREAK_SPACE = re.compile(rb"^[ \t-]*(\w+(:\xc2\xa0|\xc2\xa0:)|\xc2\xa0)", re.MULTILINE)
_USUAL_FIX = "write one `key: value` on each line"
_FIXES = {
    r"character '\t'": "indent and separate with spaces, not tabs",
    "character '`'": "remove the ``` lines that came with the pasted text",
    "scanning an a": "put a value that starts with * or & in quotes",
    "undefined alias": "put a value that starts with * in quotes",
}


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
    with values.blaming(printable(path)):
        return SettingsFile(path, _parse(data))


def file_named_by(variable: str) -> SettingsFile | None:
    return read_file(name, variable) if (name := values.variable(variable)) else None


def _parse(data: bytes) -> dict[str, object]:
    if len(data) > LARGEST_FILE_BYTES:
        raise ValueError("it is over 1 MiB, which no settings file needs; check the path")
    if pasted := _NO_BREAK_SPACE.search(data):
        number = data.count(b"\n", 0, pasted.start()) + 1
        raise ValueError(f"line {number}: there is a no-break space; type a plain space")
    try:
        fits = _fits_limits(data)
        root = yaml.compose(data, Loader=yaml.SafeLoader) if fits else None
    except yaml.MarkedYAMLError as error:
        line = f"line {error.problem_mark.line + 1}: " if error.problem_mark else ""
        cause = ", ".join(filter(None, (error.context, error.problem)))
        cause = re.sub(r"(alias|anchor|handle) '.*?'", r"\1", cause)  # A password may start with * or &.
        fix = next((fix for sign, fix in _FIXES.items() if sign in cause), _USUAL_FIX)
        raise ValueError(f"{line}{cause}; {fix}") from None
    except yaml.YAMLError:
        raise ValueError("it is not text in UTF-8 or UTF-16; save it as UTF-8") from None
    except (ValueError, OverflowError):  # PyYAML lets these out.
        raise ValueError("it has a \\U escape or a directive that is out of range; remove it") from None
    if not fits:
        raise ValueError(_TOO_LARGE)
    content = None if root is None else _convert(root, itertools.count(1), 0)
    if content is not None and not isinstance(content, dict):
        raise ValueError(f"it holds no settings; {_USUAL_FIX}, with a space after ':'")
    return content or {}


def _fits_limits(data: bytes) -> bool:
    """Asked before composing, which recurses and takes seconds on a large file."""
    depth = 0
    for count, event in enumerate(yaml.parse(data, Loader=yaml.SafeLoader)):
        depth += isinstance(event, yaml.CollectionStartEvent) - isinstance(event, yaml.CollectionEndEvent)
        if count > _MOST_VALUES or depth > _DEEPEST:
            return False
    return True


def _convert(node: yaml.Node, counter: Iterator[int], depth: int) -> object:
    if next(counter) > _MOST_VALUES or depth > _DEEPEST:
        raise ValueError(_TOO_LARGE)
    if isinstance(node, yaml.ScalarNode):
        return None if node.tag == "tag:yaml.org,2002:null" else node.value
    if isinstance(node, yaml.SequenceNode):
        return [_convert(item, counter, depth + 1) for item in node.value]
    mapping: dict[str, object] = {}
    merged: dict[str, object] = {}
    for key, value in node.value:
        line = key.start_mark.line + 1
        if not isinstance(key, yaml.ScalarNode):
            raise ValueError(f"the key on line {line} is not a name; write `key: value`")
        if key.value in mapping:
            raise ValueError(f"{named(key.value)} is set a second time on line {line}; keep one")
        content = _convert(value, counter, depth + 1)
        if key.tag != "tag:yaml.org,2002:merge":
            mapping[key.value] = content
            continue
        for other in content if isinstance(content, list) else [content]:
            if not isinstance(other, dict):
                raise ValueError(f"the << on line {line} does not name a mapping; write the settings out")
            merged = other | merged
    return merged | mapping
