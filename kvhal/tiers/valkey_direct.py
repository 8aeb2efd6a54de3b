"""Reads records from a Valkey server's socket straight into their slots.

The client library stages every value, which costs many times what the socket does. A hit's reply is known in
advance but for the record's own bytes, so nothing is parsed: any other reply is left to the library.
"""

import contextlib
import socket
from collections.abc import Callable, Sequence

from kvhal.config.remote_url import RemoteUrl
from kvhal.tiers.connections import Address, SocketPool
from kvhal.tiers.read_queue import Library, ReadQueue


def open_read_queue(
    url: RemoteUrl,
    address: Address,
    sockets: SocketPool,
    part_bytes: int,
    library: Library,
    on_failure: Callable[[], object],
) -> ReadQueue:
    """Each request is an `MGET` of a record's head and parts. Each thread has a connection to itself."""
    login = login_commands(url)

    def serve(library: Library, queue: object) -> None:
        with contextlib.ExitStack() as stack:
            stack.callback(on_failure)
            connection = stack.enter_context(sockets.connect(address))
            connection.sendall(b"".join(map(encode, login)), socket.MSG_NOSIGNAL)
            greeting = b"+OK\r\n" * len(login)
            library.blocking.kvhal_read_valkey(
                queue, library.xxhash, connection.fileno(), greeting, part_bytes
            )

    return ReadQueue("kvhal-valkey-stream", serve, library)


def login_commands(url: RemoteUrl) -> list[list[bytes]]:
    commands = []
    if url.password:
        commands.append([b"AUTH", *(word.encode() for word in (url.user, url.password) if word)])
    if database := int(url.path or 0):
        commands.append([b"SELECT", b"%d" % database])
    return commands


def encode(words: Sequence[bytes]) -> bytes:
    return b"*%d\r\n" % len(words) + b"".join(b"$%d\r\n%b\r\n" % (len(word), word) for word in words)
