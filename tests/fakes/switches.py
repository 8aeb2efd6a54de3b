"""Controls the fake from inside a process that runs on it."""

import ctypes
import functools
import os
from contextlib import contextmanager


@functools.cache
def library():
    """The fake vendor library of this process."""
    loaded = ctypes.CDLL(os.environ["FAKE_LIBRARY"])
    loaded.fake_count.restype = ctypes.c_long
    return loaded


def counted(name):
    """How often a vendor function was called, or one of the runtime's own counters."""
    return library().fake_count(name.encode())


@contextmanager
def switched(**switches):
    for name, value in switches.items():
        library().fake_set(name.encode(), str(value).encode())
    try:
        yield
    finally:
        for name in switches:
            library().fake_set(name.encode(), None)
