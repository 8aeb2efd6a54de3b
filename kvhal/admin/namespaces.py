"""Puts spaces into words, from the descriptions in their records' headers."""

import json
from collections.abc import Collection, Mapping
from typing import Annotated, TypeVar

import msgspec

from kvhal.admin.inventory import Holding
from kvhal.admin.messages import Namespace, sendable
from kvhal.format.space import LONGEST_NAME

Holdings = Mapping[str, Mapping[bytes, Holding]]
"""By the tier's name, then by the space's digest."""


class _Words(msgspec.Struct, frozen=True):
    model: str | None = None
    fingerprint: str = ""
    namespace: str = ""
    dtypes: tuple[str, ...] = ()
    layout: str = ""
    chunk_tokens: Annotated[int, msgspec.Meta(ge=0, le=1 << 48)] = 0
    shard: str = ""


Named = TypeVar("Named", _Words, Namespace)


def of_model(asked: str, rows: Collection[Named]) -> list[Named]:
    """By fingerprint, or by name; a folder's may end in a slash or not. Other names of the same come too."""
    names: set[str] = {form[-LONGEST_NAME:] for form in (asked, asked.rstrip("/"), asked.rstrip("/") + "/")}
    fingerprints = {asked, *(row.fingerprint for row in rows if row.model in names)} - {""}
    return [row for row in rows if row.model in names or row.fingerprint in fingerprints]


def spaces_of(model: str, holdings: Holdings) -> set[bytes]:
    described = [
        (digest, _read(description))
        for spaces in holdings.values()
        for digest, holding in spaces.items()
        for description in holding.descriptions
    ]
    chosen = set(of_model(model, [words for _, words in described]))
    return {digest for digest, words in described if words in chosen}


def namespaces_in(holdings: Holdings) -> list[Namespace]:
    """The largest first."""
    words: dict[bytes, _Words] = {}
    for spaces in holdings.values():
        for digest, holding in spaces.items():
            if words.get(digest, _Words()).model is None:
                words[digest] = _read(holding.description)
    found: dict[_Words, Namespace] = {}
    shards: dict[_Words, set[str]] = {}
    for tier, spaces in holdings.items():
        for digest, holding in spaces.items():
            said = msgspec.structs.replace(words[digest], shard="")
            names = (said.model, said.fingerprint, said.namespace)
            blank = Namespace(*names, list(said.dtypes), said.layout, said.chunk_tokens, 0, {}, {})
            row = found.setdefault(said, blank)
            shards.setdefault(said, set()).add(words[digest].shard)
            row.shards = len(shards[said])
            row.records[tier] = row.records.get(tier, 0) + holding.records
            row.used_bytes[tier] = row.used_bytes.get(tier, 0) + holding.size_bytes
    return sorted(found.values(), key=lambda row: -sum(row.used_bytes.values()))


def _read(description: bytes) -> _Words:
    """A header may be damaged in any way."""
    try:
        text = sendable(json.dumps(json.loads(description), ensure_ascii=False))
        return msgspec.json.decode(text, type=_Words)
    except (ValueError, RecursionError):
        return _Words()
