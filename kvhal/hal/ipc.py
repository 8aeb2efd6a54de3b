"""Handles that name device memory and events to another process.

They are plain data: send them with msgspec, as JSON or MessagePack. On some platforms anyone who
holds one can read the memory, so keep them as private as the memory itself.
"""

from collections.abc import Mapping

import msgspec

Token = Mapping[str, int | str]
"""The backend's own part of a handle. Binary values are written as hex."""


class MemoryHandle(msgspec.Struct, frozen=True):
    platform: str
    device_identity: str
    size_bytes: int
    token: Token

    def __repr__(self) -> str:
        return f"MemoryHandle({self.size_bytes} bytes on {self.platform} device {self.device_identity})"


class EventHandle(msgspec.Struct, frozen=True):
    platform: str
    device_identity: str
    token: Token

    def __repr__(self) -> str:
        return f"EventHandle({self.platform} device {self.device_identity})"
