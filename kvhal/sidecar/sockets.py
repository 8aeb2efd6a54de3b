"""Socket calls that keep the GIL, for those that do not wait.

Python's own let go of it, and beside a busy thread each then waits 5 ms to get it back.
"""

import ctypes
import functools
import os
import select
import socket
import struct
from ctypes import c_char_p, c_int, c_size_t, c_ssize_t, c_ulong, c_void_p


@functools.cache
def _libc() -> ctypes.PyDLL:
    libc = ctypes.PyDLL(None, use_errno=True)
    libc.send.argtypes = libc.recv.argtypes = [c_int, c_void_p, c_size_t, c_int]
    libc.send.restype = libc.recv.restype = c_ssize_t
    libc.ppoll.argtypes = [c_void_p, c_ulong, c_char_p, c_void_p]
    return libc


def send(connection: socket.socket, data: bytes) -> int:
    """Raises `BlockingIOError` where it would wait, as `recv` does."""
    return _checked(
        _libc().send(connection.fileno(), data, len(data), socket.MSG_DONTWAIT | socket.MSG_NOSIGNAL)
    )


def recv(connection: socket.socket, size_bytes: int) -> bytes:
    buffer = (ctypes.c_char * size_bytes)()
    count = _checked(_libc().recv(connection.fileno(), buffer, size_bytes, socket.MSG_DONTWAIT))
    return buffer.raw[:count]


def is_readable(connection: socket.socket, timeout_s: float) -> bool:
    """No other thread runs while it waits, so `timeout_s` is a small part of a second."""
    watched = ctypes.create_string_buffer(struct.pack("ihh", connection.fileno(), select.POLLIN, 0))
    return bool(_libc().ppoll(watched, 1, struct.pack("ll", 0, int(timeout_s * 1e9)), None) > 0)


def _checked(count: int) -> int:
    if count < 0:
        raise OSError(code := ctypes.get_errno(), os.strerror(code))
    return count
