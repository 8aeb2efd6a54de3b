"""The bytes in use in a disk folder, shared by every process that writes there.

Use is counted for each bucket, so that a bucket can be recounted while the others are in use. A count is
raised before a file is made and lowered after it is removed: a kill can only leave it too high.
"""

import contextlib
import fcntl
import os
import struct
import time
from collections.abc import Callable, Iterator
from pathlib import Path

import xxhash

BUCKETS = 256
_COUNTS = struct.Struct(f"<{BUCKETS}Q")
_CHECKSUM_BYTES = 8
_LONGEST_POLL_S = 0.005


class Usage:
    """The counts, while the folder's lock is held. They are saved as it is let go."""

    def __init__(self, descriptor: int, counts: list[int], *, saved: bool) -> None:
        self._descriptor, self._saved = descriptor, saved
        self._counts = counts
        self.total_bytes = sum(counts)

    def add(self, bucket: int, size_bytes: int) -> None:
        self.set(bucket, max(0, self._counts[bucket] + size_bytes))

    def set(self, bucket: int, size_bytes: int) -> None:
        if size_bytes != self._counts[bucket]:
            self.total_bytes += size_bytes - self._counts[bucket]
            self._counts[bucket], self._saved = size_bytes, False

    def save(self) -> None:
        if not self._saved:
            data = _COUNTS.pack(*self._counts)
            os.pwrite(self._descriptor, data + xxhash.xxh3_64_digest(data), 0)
            self._saved = True


def read(file: Path) -> list[int] | None:
    """The counts, with no lock taken. None if the ledger is missing or damaged."""
    with contextlib.suppress(FileNotFoundError), file.open("rb") as opened:
        return _parse(opened.fileno())
    return None


def _parse(descriptor: int) -> list[int] | None:
    data = os.pread(descriptor, _COUNTS.size + _CHECKSUM_BYTES, 0)
    whole = data[_COUNTS.size :] == xxhash.xxh3_64_digest(data[: _COUNTS.size])
    return list(_COUNTS.unpack_from(data)) if whole else None


def _lock(descriptor: int) -> None:
    """It polls, as an NFS 4.0 client that waits for another host's lock sleeps for 1 to 30 s at a time."""
    started = time.monotonic()
    while True:
        with contextlib.suppress(BlockingIOError):
            return fcntl.flock(descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB)
        time.sleep(min((time.monotonic() - started) / 8, _LONGEST_POLL_S))


@contextlib.contextmanager
def locked(file: Path, recount: Callable[[int], int]) -> Iterator[Usage]:
    """Exclude every other thread, process and host. A missing or damaged ledger is rebuilt by `recount`.

    The file is opened for each use: that makes NFS fetch it afresh, and survives the folder's removal.
    """
    descriptor = os.open(file, os.O_RDWR | os.O_CREAT | os.O_NOFOLLOW, 0o666)
    try:
        _lock(descriptor)
        counts = _parse(descriptor)
        usage = Usage(descriptor, counts or list(map(recount, range(BUCKETS))), saved=bool(counts))
        try:
            yield usage
        finally:
            usage.save()
    finally:
        with contextlib.suppress(OSError):  # A forked child may share the descriptor, and so the lock.
            fcntl.flock(descriptor, fcntl.LOCK_UN)
        os.close(descriptor)
