"""The messages on the sidecar's socket, version 1. docs/sidecar.md describes the framing.

A connection opens with `Hello`. Each later request gets one reply, in order, unless its class says it gets
none. A request that is malformed or out of turn gets `Refusal`, and the connection ends. The greeting and the
operator's requests are in `control`.
"""

from typing import Annotated, Literal

import msgspec
from msgspec import Meta

from kvhal.format.record import KEY_BYTES, LONGEST_DESCRIPTION_BYTES
from kvhal.hal import EventHandle, MemoryHandle
from kvhal.sidecar.control import LARGEST_MESSAGE_BYTES as LARGEST_MESSAGE_BYTES
from kvhal.sidecar.control import VERSION as VERSION
from kvhal.sidecar.control import Await, Clear, Cleared, Name, Size, Survey, Surveyed, Working
from kvhal.sidecar.control import Hello as Hello
from kvhal.sidecar.control import Message as Message
from kvhal.sidecar.control import Refusal as Refusal
from kvhal.sidecar.control import Welcome as Welcome

MOST_CONNECTIONS = 512
MOST_RECORDS = 1 << 17
"""In one visit: chunks times groups."""
WAIT_SHARE = 0.9
"""Of its time-out, what a client asks the sidecar to wait, so that the answer comes before the deadline."""
DEAD_WRITER_S = 1.0
"""A process's socket may close before its device has finished a copy, so its target rests this long."""

Count = Annotated[int, Meta(ge=0, le=(1 << 63) - 1)]
Seconds = Annotated[float, Meta(ge=0, le=86_400)]
Place = tuple[Count, Count]
Places = Annotated[list[Place], Meta(max_length=MOST_RECORDS)]
Figures = Annotated[dict[Name, Count], Meta(max_length=256)]


class SpaceFields(msgspec.Struct):
    digest: Annotated[bytes, Meta(min_length=16, max_length=16)]
    description: Annotated[bytes, Meta(max_length=LONGEST_DESCRIPTION_BYTES)]
    chunk_tokens: Size
    block_tokens: Size
    window_tokens: Size | None
    block_bytes: Size


class PagesFields(msgspec.Struct):
    memory: Count
    """An index into `Share.memories`."""
    offset: Count
    blocks: Size
    block_stride: Count
    run_bytes: Size
    repeat: Size
    inner_stride: Count


class Ping(Message):
    """Its figures are how far the engine's counters have risen since the last."""

    figures: Figures


class Flush(Message):
    pass


class Done(Message):
    count: int = 0


class Locate(Message):
    keys: Annotated[
        list[Annotated[bytes, Meta(min_length=KEY_BYTES, max_length=KEY_BYTES)]], Meta(max_length=4096)
    ]
    wait_s: Seconds


class Located(Message):
    tiers: list[str | None]


class Share(Message):
    """Lets the sidecar copy to and from the engine's KV. The reply is `Shared` or `Failed`."""

    memories: Annotated[list[MemoryHandle], Meta(min_length=1, max_length=4096)]
    tables: Annotated[list[Annotated[list[PagesFields], Meta(max_length=65_536)]], Meta(max_length=256)]


class Shared(Message):
    name: str


class Failed(Message):
    reason: str


# A visit, as `kvhal.engine.visit.Visit` specifies it. A connection has one at a time.


class Begin(Message):
    """No reply."""

    spaces: Annotated[list[SpaceFields], Meta(min_length=1, max_length=256)]
    hashes: Annotated[
        list[Annotated[bytes, Meta(min_length=32, max_length=32)]], Meta(max_length=MOST_RECORDS)
    ]
    stamp_ns: Annotated[int, Meta(ge=MOST_RECORDS, le=(1 << 63) - 1)]


class Lease(Message):
    places: Places


class Reserve(Message):
    places: Places
    most_bytes: Count
    wait_s: Seconds


class Offsets(Message):
    offsets: list[Count | None]
    lack: Literal["busy", "full"] | None = None


class Fetch(Message):
    place: Place
    wait_s: Seconds


class AwaitFetch(Message):
    place: Place
    wait_s: Seconds


class Arrived(Message):
    offset: Count | None
    outcome: str


class Publish(Message):
    places: Places
    wait_s: Seconds | None


class Release(Message):
    """No reply."""

    places: Places


class Copy(Message):
    """The reply, `Copied` or `Failed`, comes only once nothing of the copy is running."""

    share: Name
    after: EventHandle
    to_device: bool
    group: Count
    chunks: Annotated[list[Count], Meta(min_length=1, max_length=MOST_RECORDS)]
    block_ids: list[Annotated[int, Meta(ge=-1, le=1 << 48)]]
    wait_s: Seconds
    """For `after`."""


class Copied(Message):
    kernel: str


class End(Message):
    """No reply."""


Request = (
    Hello
    | Ping
    | Flush
    | Locate
    | Share
    | Begin
    | Lease
    | Reserve
    | Fetch
    | AwaitFetch
    | Publish
    | Release
    | Copy
    | End
    | Survey
    | Clear
    | Await
)
Reply = (
    Welcome
    | Refusal
    | Done
    | Located
    | Shared
    | Failed
    | Offsets
    | Arrived
    | Copied
    | Working
    | Surveyed
    | Cleared
)
