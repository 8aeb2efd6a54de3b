"""Reads a whole record from a Valkey server's socket straight into its slot.

The client library stages every value, which costs many times what the socket does. A hit's reply is known in
advance but for the record's own bytes, so nothing is parsed here: any other reply is left to the library.
"""

import socket
import struct
import threading
from collections import deque
from collections.abc import Sequence
from itertools import islice

from kvhal.config.remote_url import RemoteUrl

Address = tuple[str, int]

# A socket holds a few MiB at most, so more buffers than this would never be filled by one call.
_BUFFERS_PER_CALL = 32
# Sooner than gateways forget an idle connection.
_KEEPALIVE_S = 60


class DirectReader:
    """Thread-safe. Each read has a connection to itself, which is used again only after a whole reply."""

    def __init__(self, url: RemoteUrl, timeout_s: float, connect_s: float) -> None:
        self._login = login_commands(url)
        self._timeout_s, self._connect_s = timeout_s, connect_s
        self._lock = threading.Lock()
        self._idle: dict[Address, list[socket.socket]] | None = {}

    def read(
        self, address: Address, names: Sequence[bytes], head: bytes, parts: Sequence[memoryview]
    ) -> bool:
        """False unless the server has just that head, and parts of just those sizes.

        Raises `TimeoutError` if it falls silent, and another `OSError` if the connection fails.
        """
        with self._lock:
            idle = (self._idle or {}).get(address)
            connection = idle.pop() if idle else None
        login = [] if connection else self._login
        connection, whole = connection or self._connect(address), False
        frames = [b"\r\n$%d\r\n" % len(part) for part in parts] + [b"\r\n"]
        frames[0] = b"+OK\r\n" * len(login) + b"*%d\r\n$%d\r\n%b" % (len(names), len(head), head) + frames[0]
        try:
            request = b"".join(map(encode, [*login, [b"MGET", *names]]))
            connection.sendall(request, socket.MSG_NOSIGNAL)
            whole = _receive(connection, frames, parts)
        except BlockingIOError:
            with self._lock:  # The others may be as dead, and each would cost a time-out.
                for other in (self._idle or {}).pop(address, []):
                    other.close()
            raise TimeoutError(f"no answer in {self._timeout_s:g} s") from None
        finally:
            with self._lock:
                if whole and self._idle is not None:
                    self._idle.setdefault(address, []).append(connection)
                else:
                    connection.close()
        return whole

    def close(self) -> None:
        with self._lock:
            for connections in (self._idle or {}).values():
                for connection in connections:
                    connection.close()
            self._idle = None

    def _connect(self, address: Address) -> socket.socket:
        try:
            connection = socket.create_connection(address, self._connect_s)
        except TimeoutError:  # A Cluster may have moved on from that node.
            raise ConnectionError(f"no connection in {self._connect_s:g} s") from None
        # The kernel's own time-outs: Python's would add a poll, and so a wait for the GIL, to every call.
        connection.settimeout(None)
        interval = struct.pack("ll", *divmod(max(round(self._timeout_s * 1e6), 1), 10**6))
        for option in (socket.SO_RCVTIMEO, socket.SO_SNDTIMEO):
            connection.setsockopt(socket.SOL_SOCKET, option, interval)
        connection.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
        connection.setsockopt(socket.SOL_SOCKET, socket.SO_KEEPALIVE, 1)
        connection.setsockopt(socket.IPPROTO_TCP, socket.TCP_KEEPIDLE, _KEEPALIVE_S)
        return connection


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
