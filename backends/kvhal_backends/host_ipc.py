"""Memory and signals shared between processes of one user, through anonymous memory files.

A memory file has no name in any folder, so a killed process leaves nothing behind. Another process opens
it through the owner's entry in /proc, which needs the same user and process namespace.
"""

import ctypes
import mmap
import os
import secrets
import threading
import time
import weakref
from collections.abc import Callable
from typing import ClassVar

import torch

from kvhal.hal import DeviceError, Token
from kvhal.memory_file import create_memory_file

_LONGEST_POLL_S = 0.001


class SharedBytes(mmap.mmap):
    """A mapping of a memory file. The file stays open for as long as the mapping lives."""

    _created: ClassVar["weakref.WeakValueDictionary[int, SharedBytes]"] = weakref.WeakValueDictionary()

    address: int
    token: Token

    @staticmethod
    def unavailable() -> str | None:
        return None if os.path.isdir("/proc/self/fd") else "/proc is not mounted"

    @classmethod
    def create(cls, size_bytes: int) -> "SharedBytes":
        name = f"kvhal-{secrets.token_hex(8)}"
        descriptor = create_memory_file(name, size_bytes)
        try:
            shared = cls(descriptor, size_bytes)
        except OSError:
            os.close(descriptor)
            raise
        weakref.finalize(shared, os.close, descriptor)
        shared.token = {"pid": os.getpid(), "fd": descriptor, "name": name}
        shared.address = ctypes.addressof(ctypes.c_char.from_buffer(shared))
        cls._created[shared.address] = shared
        return shared

    @classmethod
    def open(cls, token: Token) -> "SharedBytes":
        try:
            # Descriptor numbers are reused, so the name is checked before opening and again after.
            if _names(path := _path(token), token):
                with open(path, "r+b", buffering=0) as file:
                    if _names(f"/proc/self/fd/{file.fileno()}", token):
                        shared = cls(file.fileno(), 0)
                        shared.token = token
                        return shared
            cause = "it is gone, or out of reach"
        except (KeyError, ValueError, OSError) as error:
            cause = f"{type(error).__name__}: {error}"
        raise DeviceError(
            f"cannot open what process {token.get('pid')} exported ({cause}); the exporter must keep it "
            "alive, and run as the same user in the same process namespace"
        )

    @classmethod
    def holding(cls, tensor: torch.Tensor) -> "SharedBytes | None":
        return cls._created.get(tensor.untyped_storage().data_ptr())

    def tensor(self) -> torch.Tensor:
        return torch.frombuffer(self, dtype=torch.uint8)

    def still_exported(self) -> bool:
        return _names(_path(self.token), self.token)


def _path(token: Token) -> str:
    return f"/proc/{int(token['pid'])}/fd/{int(token['fd'])}"


def _names(path: str, token: Token) -> bool:
    try:
        return os.readlink(path) == f"/memfd:{token['name']} (deleted)"
    except OSError:
        return False


class _Counters(ctypes.Structure):
    """Records are numbered from 1. All those up to `ended` have ended; `failed` is the last that failed."""

    _fields_ = (
        ("begun", ctypes.c_uint64),
        ("ended", ctypes.c_uint64),
        ("failed", ctypes.c_uint64),
        ("message", ctypes.c_char * 1024),
    )


class SharedSignal:
    """The state of an event: one process writes it and any number read it."""

    def __init__(self, shared: SharedBytes) -> None:
        if len(shared) != ctypes.sizeof(_Counters):
            raise DeviceError("the handle does not name an event; export it again")
        self.memory = shared
        self._counters = _Counters.from_buffer(shared)
        self._lock = threading.Lock()
        self._running: set[int] = set()

    @classmethod
    def create(cls) -> "SharedSignal":
        return cls(SharedBytes.create(ctypes.sizeof(_Counters)))

    @classmethod
    def open(cls, token: Token) -> "SharedSignal":
        return cls(SharedBytes.open(token))

    @property
    def ever_recorded(self) -> bool:
        return bool(self._counters.begun)

    def begin(self) -> Callable[[BaseException | None], None]:
        """Start a record. Call the result, with the work's error if any, when it ends."""
        counters = self._counters
        with self._lock:
            number = counters.begun = counters.begun + 1
            self._running.add(number)

        def end(error: BaseException | None) -> None:
            with self._lock:
                if error is not None:
                    counters.message = (str(error) or type(error).__name__).encode(errors="replace")[:1023]
                    counters.failed = max(counters.failed, number)
                self._running.remove(number)
                counters.ended = min(self._running, default=counters.begun + 1) - 1

        return end

    def latest(self) -> Callable[[float | None], bool]:
        """A wait for the record that is the latest now."""
        number = self._counters.begun
        return lambda timeout_s: self._wait(number, timeout_s)

    def _wait(self, number: int, timeout_s: float | None) -> bool:
        counters, started = self._counters, time.monotonic()
        while counters.ended < number:
            if not self.memory.still_exported() and counters.ended < number:
                raise DeviceError("the process that recorded the event ended before its work did")
            waited = time.monotonic() - started
            if timeout_s is not None and waited >= timeout_s:
                return False
            time.sleep(min(waited / 8, _LONGEST_POLL_S))
        # A later failure hides whether this record failed too, so it counts as one.
        if counters.failed >= number > 0:
            message = counters.message.decode(errors="replace")
            raise DeviceError(f"work on another process's stream failed: {message}")
        return True
