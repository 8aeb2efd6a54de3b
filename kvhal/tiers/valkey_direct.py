"""Reads a whole record from a Valkey server's socket straight into its slot.

The client library stages every value, which costs many times what the socket does. A hit's reply is known in
advance but for the record's own bytes, so nothing is parsed here: any other reply is left to the library.
"""

import socket
import weakref
from collections import deque
from collections.abc import Sequence
from itertools import islice

from kvhal.config.remote_url import RemoteUrl
from kvhal.tiers.connections import Address, SocketPool

# A socket holds a few MiB at most, so more buffers than this would never be filled by one call.
_BUFFERS_PER_CALL = 32


class DirectReader:
    """Thread-safe. Each read has a connection to itself, which is used again only after a whole reply."""

    def __init__(self, url: RemoteUrl, sockets: SocketPool) -> None:
        self._login, self._sockets = login_commands(url), sockets
        self._logged_in = weakref.WeakSet[socket.socket]()

    def read(
        self, address: Address, names: Sequence[bytes], head: bytes, parts: Sequence[memoryview]
    ) -> bool:
        """False unless the server has just that head, and parts of just those sizes.

        Raises `TimeoutError` if it falls silent, and another `OSError` if the connection fails.
        """
        connection, whole = self._sockets.take(address), False
        login = [] if connection in self._logged_in else self._login
        self._logged_in.add(connection)
        frames = [b"\r\n$%d\r\n" % len(part) for part in parts] + [b"\r\n"]
        frames[0] = b"+OK\r\n" * len(login) + b"*%d\r\n$%d\r\n%b" % (len(names), len(head), head) + frames[0]
        try:
            request = b"".join(map(encode, [*login, [b"MGET", *names]]))
            connection.sendall(request, socket.MSG_NOSIGNAL)
            whole = _receive(connection, frames, parts)
        except BlockingIOError:
            self._sockets.clear()  # The others may be as dead, and each would cost a time-out.
            raise TimeoutError("a read got no answer within the timeout") from None
        finally:
            if whole:
                self._sockets.give_back(connection, address)
            else:
                connection.close()
        return whole


def login_commands(url: RemoteUrl) -> list[list[bytes]]:
    commands = []
    if url.password:
        commands.append([b"AUTH", *(word.encode() for word in (url.user, url.password) if word)])
    if database := int(url.path or 0):
        commands.append([b"SELECT", b"%d" % database])
    return commands


def encode(words: Sequence[bytes]) -> bytes:
    return b"*%d\r\n" % len(words) + b"".join(b"$%d\r\n%b\r\n" % (len(word), word) for word in words)


def _receive(connection: socket.socket, frames: Sequence[bytes], parts: Sequence[memoryview]) -> bool:
    """A frame goes before each part and after the last. It stops at the first byte of one that differs."""
    pending: deque[tuple[memoryview, bytes]] = deque()
    for frame, part in zip(frames, [*parts, None], strict=True):
        pending.append((memoryview(bytearray(len(frame))), frame))
        if part is not None:
            pending.append((part, b""))
    while pending:
        count = connection.recvmsg_into([buffer for buffer, _ in islice(pending, _BUFFERS_PER_CALL)])[0]
        if not count:
            raise ConnectionResetError("the server hung up")
        while count:
            buffer, expected = pending.popleft()
            if expected and buffer[:count] != expected[:count]:
                return False
            if count < len(buffer):
                pending.appendleft((buffer[count:], expected[count:]))
            count = max(count - len(buffer), 0)
    return True
