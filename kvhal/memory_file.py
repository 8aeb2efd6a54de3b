"""Anonymous memory files, which processes share by descriptor and which go with their last user."""

import ctypes
import fcntl
import os

# Linux's numbers. Conda's Python lacks them and `os.memfd_create`, as it is built against an old C library.
_CLOEXEC, _ALLOW_SEALING = 1, 2
_ADD_SEALS = 1033
_SEAL_SEAL, _SEAL_SHRINK, _SEAL_GROW = 1, 2, 4


def create_memory_file(name: str, size_bytes: int) -> int:
    """Returns its descriptor. Its size is sealed: a peer that shrank it would crash all that map it."""
    libc = ctypes.CDLL(None, use_errno=True)
    descriptor: int = libc.memfd_create(name.encode(), _CLOEXEC | _ALLOW_SEALING)
    if descriptor < 0:
        raise OSError(number := ctypes.get_errno(), os.strerror(number))
    try:
        os.ftruncate(descriptor, size_bytes)
        fcntl.fcntl(descriptor, _ADD_SEALS, _SEAL_SEAL | _SEAL_SHRINK | _SEAL_GROW)
    except OSError:
        os.close(descriptor)
        raise
    return descriptor
