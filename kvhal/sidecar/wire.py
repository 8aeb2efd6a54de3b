"""Messages on a Unix socket: a 32-bit little-endian length, then that many bytes of MessagePack."""

import os
import socket
import struct
import time
from collections.abc import Sequence
from typing import Any

import msgspec

from kvhal.sidecar.control import LARGEST_MESSAGE_BYTES, Message

_LENGTH = struct.Struct("<I")


class ProtocolError(ConnectionError):
    """The peer sent something that is not a message, or not one that is allowed now."""


def encode(message: Message) -> bytes:
    body = msgspec.msgpack.encode(message)
    if len(body) > LARGEST_MESSAGE_BYTES:
        raise ValueError(f"a message of {len(body)} bytes is over the limit of {LARGEST_MESSAGE_BYTES}")
    return _LENGTH.pack(len(body)) + body


class Wire:
    """One end of a connection. After any error, a time-out included, it is good only for closing."""

    def __init__(self, connection: socket.socket, decoder: "msgspec.msgpack.Decoder[Any]") -> None:
        self.socket = connection
        self._decoder = decoder

    def send(self, message: Message, timeout_s: float | None, descriptors: Sequence[int] = ()) -> None:
        data = encode(message)
        self.socket.settimeout(timeout_s)
        sent = socket.send_fds(self.socket, [data], descriptors) if descriptors else 0
        if sent < len(data):
            self.socket.sendall(data[sent:], socket.MSG_NOSIGNAL)

    def receive(self, timeout_s: float | None, descriptors: list[int] | None = None) -> Any:
        """A descriptor that comes with the message is added to `descriptors`, or else dropped."""
        deadline = None if timeout_s is None else time.monotonic() + timeout_s
        (length,) = _LENGTH.unpack(self._read(_LENGTH.size, deadline, descriptors))
        if length > LARGEST_MESSAGE_BYTES:
            raise ProtocolError(f"a message of {length} bytes is over the limit of {LARGEST_MESSAGE_BYTES}")
        try:
            return self._decoder.decode(self._read(length, deadline, None))
        except (msgspec.DecodeError, UnicodeDecodeError, RecursionError) as error:
            raise ProtocolError(f"a malformed message: {error}") from None

    def _read(self, size_bytes: int, deadline: float | None, descriptors: list[int] | None) -> bytearray:
        data = bytearray()
        while len(data) < size_bytes:
            self.socket.settimeout(None if deadline is None else max(deadline - time.monotonic(), 1e-6))
            wanted = min(size_bytes - len(data), 1 << 18)
            if descriptors is None:
                part = self.socket.recv(wanted)
            else:
                part, received, _, _ = socket.recv_fds(self.socket, wanted, 1)
                for descriptor in received:
                    os.set_inheritable(descriptor, False)
                descriptors += received
            if not part:
                raise ConnectionResetError("the connection was closed")
            data += part
        return data
