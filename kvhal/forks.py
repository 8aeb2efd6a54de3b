"""A forked child inherits kvhal's objects and sockets, but none of its threads."""

import functools
import os
import socket
import weakref


def require_process(opened_in: int) -> None:
    if os.getpid() != opened_in:
        raise ValueError(f"this was opened in process {opened_in}, before a fork; open another in the child")


def close_in_children(connection: socket.socket) -> socket.socket:
    """For a socket whose end tells the peer that this process is dead. A child's copy would hide that."""
    _sockets().add(connection)
    return connection


@functools.cache
def _sockets() -> "weakref.WeakSet[socket.socket]":
    sockets: weakref.WeakSet[socket.socket] = weakref.WeakSet()

    def close_all() -> None:
        for connection in list(sockets):
            connection.close()

    os.register_at_fork(after_in_child=close_all)
    return sockets
