"""The part of the sidecar's protocol that needs no torch: the greeting, and the operator's requests."""

from typing import Annotated, Literal

import msgspec
from msgspec import Meta

VERSION = 1
LARGEST_MESSAGE_BYTES = 8 << 20
LONGEST_MODEL_NAME = 100
"""A record's header keeps this much of the end of a model's name."""

Size = Annotated[int, Meta(ge=1, le=1 << 48)]
Name = Annotated[str, Meta(max_length=256)]
Level = Literal["memory", "disk", "remote"]


def sendable(text: object) -> str:
    """A path or a name may hold bytes that are not UTF-8, which no message can. Each becomes `?`."""
    return str(text).encode(errors="replace").decode()


class Message(msgspec.Struct, tag=True):
    """A map with its class's name under "type". Unknown fields are ignored, so a release may add some."""


class Hello(Message):
    version: int
    engine: Name | None = None
    """Given on an engine's one lasting connection. What it shares ends with that connection."""
    wants_pool: bool = False


class Welcome(Message):
    """If the pool was wanted, its file descriptor comes with this."""

    run: str
    """Changes when the sidecar restarts."""
    pool_bytes: Size


class Refusal(Message):
    reason: str


# `Survey` and `Clear` may take long. Until their reply is ready they get `Working`, which `Await` follows.


class Survey(Message):
    """The reply is `Surveyed`."""

    check: bool = False
    """Also verify every record on disk."""


class Clear(Message):
    """The reply is `Cleared`. Once begun, it runs to its end even if the connection does not."""

    levels: Annotated[list[Level], Meta(max_length=3)]
    model: Name | None = None


class Await(Message):
    pass


class Working(Message):
    step: str
    records: int


class TierState(msgspec.Struct):
    name: str
    level: Level
    place: str
    records: int | None = None
    """None, like `used_bytes`, if the tier was not listed."""
    used_bytes: int | None = None
    limit_bytes: int | None = None
    problem: str | None = None
    damaged_records: int | None = None
    """None unless they were checked."""
    damaged_keys: list[str] = []
    """The first few, in hex."""


class Namespace(msgspec.Struct):
    """The records whose headers agree in these words, over all shards and groups."""

    model: str | None
    """None if no header could be read."""
    fingerprint: str
    namespace: str
    dtypes: list[str]
    layout: str
    chunk_tokens: int
    shards: int
    records: dict[str, int]
    """By the tier's name, like `used_bytes`."""
    used_bytes: dict[str, int]


class EngineState(msgspec.Struct):
    name: str
    shares_memory: bool


class Surveyed(Message):
    tiers: list[TierState]
    namespaces: list[Namespace]
    """The largest first."""
    more_namespaces: int = 0
    engines: list[EngineState] | None = None
    """None, like `figures`, without a sidecar."""
    figures: dict[str, int] | None = None


class TierCleared(msgspec.Struct):
    name: str
    level: Level
    place: str
    deleted_records: int | None = None
    """None if it failed, perhaps part of the way."""
    problem: str | None = None


class Cleared(Message):
    tiers: list[TierCleared]
