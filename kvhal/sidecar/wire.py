"""Messages on a Unix socket: a 32-bit little-endian length, then that many bytes of MessagePack."""

import contextlib
import math
import os
import select
import socket
import struct
import time
from array import array
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import msgspec

from kvhal.admin.messages import Message
from kvhal.sidecar import sockets
from kvhal.store.interface import WAIT_S

LARGEST_MESSAGE_BYTES = 8 << 20
DEAD_WRITER_S = 1.0
"""A dead process's device may not have finished a copy, so the copy's target rests this long."""
_LONGEST_WAIT_S = 3600.0
_READ, _WRITE = select.POLLIN, select.POLLOUT
_LENGTH = struct.Struct("<I")


class ProtocolError(ConnectionError):
    """The peer sent something that is not a message, or not one that is allowed now."""


def encode(message: Message) -> bytes:
    body = msgspec.msgpack.encode(message)
    return _LENGTH.pack(_checked(len(body))) + body


def _checked(size_bytes: int) -> int:
    if size_bytes > LARGEST_MESSAGE_BYTES:
        raise ProtocolError(f"a message of {size_bytes} bytes is over the limit of {LARGEST_MESSAGE_BYTES}")
    return size_bytes


@dataclass
class Wire:
    """One end of a connection. After any error, a time-out included, it is good only for closing."""

    socket: socket.socket
    decoder: "msgspec.msgpack.Decoder[Any]"
    stalled: Callable[[], bool] | None = None
    """While it is true, any wait to send or receive ends as a time-out."""

    def __post_init__(self) -> None:
        self.socket.setblocking(False)

    def send(self, message: Message, timeout_s: float | None, descriptors: Sequence[int] = ()) -> None:
        data, deadline = encode(message), _deadline(timeout_s)
        if descriptors:
            rights = [(socket.SOL_SOCKET, socket.SCM_RIGHTS, array("i", descriptors))]
            data = data[
                self._call(deadline, _WRITE, self.socket.sendmsg, [data], rights, socket.MSG_NOSIGNAL) :
            ]
        while data:
            data = data[self._call(deadline, _WRITE, sockets.send, self.socket, data) :]

    def receive(self, timeout_s: float | None, descriptors: list[int] | None = None) -> Any:
        """A descriptor that comes with the message is added to `descriptors`, or else dropped."""
        deadline = _deadline(timeout_s)
        (length,) = _LENGTH.unpack(self._read(_LENGTH.size, deadline, descriptors))
        try:
            return self.decoder.decode(self._read(_checked(length), deadline, None))
        except (msgspec.DecodeError, UnicodeDecodeError, RecursionError) as error:
            raise ProtocolError(f"a malformed message: {error}") from None

    def has_news(self, timeout_s: float) -> bool:
        """Whether a message, or the end of the connection, has arrived."""
        return sockets.is_readable(self.socket, 0) or (timeout_s > 0 and self._await(_READ, timeout_s))

    def hang_up(self) -> None:
        """It lets go of nothing, and is safe while another thread uses the connection."""
        with contextlib.suppress(OSError):
            self.socket.shutdown(socket.SHUT_RDWR)

    def _read(self, size_bytes: int, deadline: float, descriptors: list[int] | None) -> bytearray:
        data = bytearray()
        while len(data) < size_bytes:
            wanted = min(size_bytes - len(data), 1 << 18)
            if descriptors is None:
                part = self._call(deadline, _READ, sockets.recv, self.socket, wanted)
            else:
                part, received, _, _ = self._call(deadline, _READ, socket.recv_fds, self.socket, wanted, 1)
                for descriptor in received:
                    os.set_inheritable(descriptor, False)
                descriptors += received
            if not part:
                raise ConnectionResetError("the connection was closed")
            data += part
        return data

    def _call(self, deadline: float, event: int, operation: Callable[..., Any], *arguments: object) -> Any:
        while True:
            with contextlib.suppress(BlockingIOError):
                return operation(*arguments)
            left_s = max(deadline - time.monotonic(), 1e-6)
            ready = self._await(event, min(left_s, WAIT_S if self.stalled else _LONGEST_WAIT_S))
            if not ready and (time.monotonic() >= deadline or (self.stalled and self.stalled())):
                raise TimeoutError("it does not answer")

    def _await(self, event: int, timeout_s: float) -> bool:
        if self.socket.fileno() < 0:
            raise ConnectionResetError("the connection was closed")
        poll = select.poll()
        poll.register(self.socket, event)
        return bool(poll.poll(timeout_s * 1000))


def _deadline(timeout_s: float | None) -> float:
    return math.inf if timeout_s is None else time.monotonic() + timeout_s


class Lifeline:
    """One end of a socket pair beside a connection. It carries no message, so no fault can end it early.

    A connection may fail while its peer still copies to the pool, or to an engine's blocks. That memory is
    reused only when the peer's end of this pair has closed: the peer has let go, or it is dead.
    """

    def __init__(self, end: socket.socket) -> None:
        self._end = end
        end.settimeout(None)  # A program's default time-out must not end `await_peer`.

    def let_go(self) -> None:
        with self._end, contextlib.suppress(OSError):
            self._end.send(b"\0", socket.MSG_NOSIGNAL)

    def await_peer(self) -> None:
        with contextlib.suppress(OSError):
            if self._end.recv(1):
                return
        time.sleep(DEAD_WRITER_S)


def is_own_user(connection: socket.socket) -> bool:
    """A socket with no file has no permissions, so its two ends check each other."""
    credentials = struct.Struct("iII")  # pid, uid, gid
    peer = connection.getsockopt(socket.SOL_SOCKET, socket.SO_PEERCRED, credentials.size)
    return bool(credentials.unpack(peer)[1] == os.geteuid())
