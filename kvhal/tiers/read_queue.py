"""Reads that csrc/record_io.c carries out and verifies, on threads that need no GIL between records."""

import contextlib
import ctypes
import functools
import itertools
import logging
from array import array
from collections.abc import Callable, Iterable, Sequence
from ctypes import c_bool, c_char_p, c_int, c_int64, c_void_p
from typing import Any, NamedTuple

import xxhash

from kvhal import native
from kvhal.errors import SetupError
from kvhal.format.record import write_checksum
from kvhal.workers import start_thread

log = logging.getLogger(__name__)

ABI_VERSION = 1
VERIFIED, MISSING, UNSURE, TIMED_OUT = range(4)
"""How a read ended. Verified speaks of the checksum alone. An unsure read is repeated by `Tier.read`."""
_XXHASH_CALLS = ("createState", "freeState", "128bits_reset", "128bits_update", "128bits_digest")
_SIGNATURES: dict[str, tuple[Any, list[Any]]] = {
    "write_checksums": (c_bool, [c_void_p, c_void_p, c_int64]),
    "submit": (c_bool, [c_void_p, c_int64, c_void_p, c_int64, c_char_p, c_int64]),
    "collect": (c_int64, [c_void_p, c_void_p, c_int64]),
    "await_end": (None, [c_void_p, c_int64, c_int64]),
    "await_work": (c_bool, [c_void_p]),
    "read_valkey": (None, [c_void_p, c_void_p, c_int, c_char_p, c_int64]),
}


class Library(NamedTuple):
    blocking: ctypes.CDLL
    """Its calls release the GIL."""
    keeping_gil: ctypes.PyDLL
    """For the calls that never wait."""
    xxhash: object


@functools.cache
def library() -> Library | None:
    """None if it was not built, or if the xxhash package does not export its C functions."""
    blocking = native.load_optional("record_io", ABI_VERSION)
    hashing = ctypes.CDLL(xxhash._xxhash.__file__)  # type: ignore[attr-defined]
    # A function that dispatches uses the widest vectors that the processor has.
    calls: list[Any] = [
        getattr(hashing, f"XXH3_{name}_dispatch", None) or getattr(hashing, f"XXH3_{name}", None)
        for name in _XXHASH_CALLS
    ]
    if not all(calls):
        log.warning("Records are read in Python, as this build of xxhash hides its C functions; upgrade it")
    if blocking is None or not all(calls):
        return None
    keeping_gil = ctypes.PyDLL(blocking._name)
    for form, (name, signature) in itertools.product((blocking, keeping_gil), _SIGNATURES.items()):
        function = getattr(form, f"kvhal_{name}")
        function.restype, function.argtypes = signature
    return Library(blocking, keeping_gil, (c_void_p * len(calls))(*(ctypes.cast(c, c_void_p) for c in calls)))


def write_checksums(records: Sequence[memoryview]) -> None:
    """As `write_checksum` for each, with one release of the GIL."""
    spans = array("q", [number for view in records for number in (native.address_of(view), len(view))])
    loaded = library()
    if not (
        loaded and loaded.blocking.kvhal_write_checksums(loaded.xxhash, spans.buffer_info()[0], len(records))
    ):
        for record in records:
            write_checksum(record)


class ReadQueue:
    """The reads from one folder or one server. Call `submit` and `collect` under one lock.

    `serve` runs on each thread, and is given the library and the queue's state. It is called again whenever
    there are reads. If it raises `OSError`, those that wait end as unsure.
    """

    def __init__(self, name: str, serve: Callable[[Library, object], object], loaded: Library) -> None:
        self.threads = 0
        self._most_threads = native.io_threads()
        self._name, self._serve, self._library = name, serve, loaded
        self._state = ctypes.create_string_buffer(loaded.keeping_gil.kvhal_queue_size())
        loaded.keeping_gil.kvhal_open(self._state)
        self._unended = self._address = 0
        self._memory: memoryview | None = None
        """It keeps the pool mapped for as long as a thread may write to it, and no longer."""

    def submit(self, number: int, memory: memoryview, offset: int, size_bytes: int, request: bytes) -> bool:
        """False if the read was not queued. Otherwise its target is written until `collect` gives `number`.

        Every call gives the same `memory`. Follow the last of several by `wake`.
        """
        if not self._unended:
            self._memory, self._address = memory, native.address_of(memory)
            with contextlib.suppress(SetupError):
                while self.threads < self._most_threads:
                    start_thread(self._name, self._work)
                    self.threads += 1
        queued = bool(self.threads) and self._library.keeping_gil.kvhal_submit(
            self._state, number, self._address + offset, size_bytes, request, len(request)
        )
        self._unended += queued
        return queued

    def wake(self) -> None:
        self._library.keeping_gil.kvhal_wake(self._state)

    def collect(self) -> Iterable[tuple[int, int]]:
        """The number and the outcome of each read that has ended since the last call."""
        ended = array("q", bytes(16 * self._unended))
        count = self._library.keeping_gil.kvhal_collect(self._state, ended.buffer_info()[0], self._unended)
        self._unended -= count
        self._memory = self._memory if self._unended else None
        return zip(ended[: 2 * count : 2], ended[1::2], strict=False)

    def await_end(self, number: int, timeout_s: float) -> None:
        self._library.blocking.kvhal_await_end(self._state, number, int(timeout_s * 1e9))

    def drop(self) -> None:
        """End the reads that have not begun, as unsure."""
        self._library.keeping_gil.kvhal_drop(self._state, False)

    def close(self) -> None:
        self._library.keeping_gil.kvhal_drop(self._state, True)

    def _work(self) -> None:
        self._library.keeping_gil.kvhal_give_way()
        while self._library.blocking.kvhal_await_work(self._state):
            try:
                self._serve(self._library, self._state)
            except OSError:
                self.drop()
