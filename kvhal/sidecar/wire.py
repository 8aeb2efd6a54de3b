"""Messages on a Unix socket: a 32-bit little-endian length, then that many bytes of MessagePack."""

import contextlib
import os
import select
import socket
import struct
import time
from collections.abc import Sequence
from typing import Any

import msgspec

from kvhal.admin.messages import Message

LARGEST_MESSAGE_BYTES = 8 << 20
DEAD_WRITER_S = 1.0
"""A dead process's device may not have finished a copy, so the copy's target rests this long."""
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

    def has_news(self, timeout_s: float) -> bool:
        """Whether a message, or the end of the connection, has arrived."""
        poll = select.poll()
        poll.register(self.socket, select.POLLIN)
        return bool(poll.poll(timeout_s * 1000))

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


class Lifeline:
    """One end of a socket pair beside a connection. It carries no message, so no fault can end it early.

    A connection may fail while its peer still copies to the pool, or to an engine's blocks. That memory is
    reused only when the peer's end of this pair has closed: the peer has let go, or it is dead.
    """

    def __init__(self, end: socket.socket) -> None:
        self._end = end

    def let_go(self) -> None:
        with self._end, contextlib.suppress(OSError):
            self._end.send(b"\0", socket.MSG_NOSIGNAL)

    def await_peer(self) -> None:
        with contextlib.suppress(ConnectionError):
            if self._end.recv(1):
                return
        time.sleep(DEAD_WRITER_S)


def is_own_user(connection: socket.socket) -> bool:
    """A socket with no file has no permissions, so its two ends check each other."""
    credentials = struct.Struct("iII")  # pid, uid, gid
    peer = connection.getsockopt(socket.SOL_SOCKET, socket.SO_PEERCRED, credentials.size)
    return bool(credentials.unpack(peer)[1] == os.geteuid())
