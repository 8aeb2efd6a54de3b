"""The disk tier: one file for each record, in a folder that processes and hosts may share.

Readers take no lock. Writers hold the ledger's lock to make, rename or remove a file, never to fill it.
A file's modification time is its eviction rank.
"""

import bisect
import contextlib
import errno
import fcntl
import heapq
import itertools
import logging
import os
import re
import shutil
import threading
from collections.abc import Callable, Collection, Iterable, Iterator, Sequence
from pathlib import Path

from kvhal.config.values import format_size
from kvhal.errors import SetupError
from kvhal.format.record import KEY_BYTES, VERSION
from kvhal.tiers import ledger
from kvhal.tiers.shared_clock import SharedClock
from kvhal.tiers.tier import Recency, Tier

log = logging.getLogger(__name__)

RECORD_SUFFIX = ".kv"
DRAFT_SUFFIX = ".draft"
_OUR_NAME = re.compile(rf"[0-9a-f]{{{2 * KEY_BYTES}}}\.kv(\.draft)?")  # No other file is counted or removed.
# What the folders, the ledger and each file's name take on common file systems; it counts toward the limit.
_FOLDERS_BYTES = (ledger.BUCKETS + 3) * 4096
_NAME_BYTES = 256
SMALLEST_SIZE_BYTES = 2 << 20
# One scan finds this share of the records to evict next, so eviction costs the same at any size.
_VICTIM_SHARE = 8
_FEWEST_VICTIMS = 64
# With this many records a scan is slow enough to hold up saves, so it runs ahead of them, in the background.
_MANY_RECORDS = 4096
_NEARLY_FULL = 15 / 16
_CLOSE_WAIT_S = 1.0
# Other writers may take the room that an eviction makes, so a write to a full file system evicts again.
_EVICTIONS_WHEN_FULL = 4
_FULL = (errno.ENOSPC, errno.EDQUOT)
_DISK_FAULTS = (*_FULL, errno.EROFS, errno.EIO, errno.ESTALE)
_GONE = (errno.ENOENT, errno.ESTALE)  # Stale: on NFS, evicted by another host while open.
_DAMAGE = (errno.EIO, errno.EBADMSG, errno.EUCLEAN)


class DiskTier(Tier):
    name = "disk"
    host_local = True

    def __init__(self, folder: Path, size_bytes: int | None, direct: bool = False) -> None:
        if size_bytes is not None and size_bytes < SMALLEST_SIZE_BYTES:
            raise SetupError(
                f"disk_size leaves {folder} {format_size(size_bytes)}, too little for a record; give 2 MiB "
                "or more for each folder"
            )
        self._root = folder / f"kvhal-v{VERSION}"
        self._size_bytes = size_bytes
        self._direct = direct
        self._clock = SharedClock()
        self._victims: list[tuple[int, str]] = []
        """(negated rank, path), the next to go last. Changed only under the ledger's lock."""
        self._few_victims = 0
        self._settler = threading.Thread()
        self._closed = False

    def prepare(self) -> None:
        folder = self._root.parent
        try:
            folder.mkdir(parents=True, exist_ok=True)
        except OSError as error:
            if error.errno in _DISK_FAULTS:
                raise
            raise SetupError(
                f"disk_path is {folder}, which cannot be made a folder ({error.strerror}); name one that "
                "this user can write"
            ) from None
        if ledger.read(self._root / "ledger") is None and any(self._root.glob("*/*")):
            log.info("Disk tier: %s; its ledger is rebuilt in the background", folder)
        else:
            with self._locked() as usage:
                limit, used = self._limit(usage) + _FOLDERS_BYTES, usage.total_bytes
            log.info("Disk tier: %s, using %s of %s", folder, format_size(used), format_size(limit))
        self._start_settling()

    def contains(self, keys: Sequence[bytes]) -> list[bool]:
        return [_stat(self._path(key)) is not None for key in keys]

    def read(self, key: bytes, into: memoryview) -> int | None:
        try:
            with open(self._path(key), "rb", buffering=0) as file:
                if (size_bytes := os.fstat(file.fileno()).st_size) != len(into):
                    return size_bytes
                return self._move(file.fileno(), into, os.preadv)
        except OSError as error:
            if error.errno in _GONE:
                return None
            raise

    def write(self, key: bytes, record: memoryview, recency: Recency) -> bool:
        for attempt in range(_EVICTIONS_WHEN_FULL):
            try:
                return self._write(key, record, recency, may_grow=not attempt)
            except OSError as error:
                if error.errno not in _FULL:
                    raise
        return self._write(key, record, recency, may_grow=False)

    def touch(self, uses: Sequence[tuple[bytes, Recency]]) -> list[bool]:
        found = []
        for key, recency in uses:
            status = _stat(path := self._path(key))
            found.append(status is not None)
            if status is not None:
                self._clock.observe(status.st_mtime_ns)
                if status.st_mtime_ns < (rank := self._clock.adjust(recency).rank):
                    with contextlib.suppress(OSError):  # Evicted since, another user's, or read-only.
                        os.utime(path, ns=(rank, rank))
        return found

    def delete(self, key: bytes) -> None:
        with self._locked() as usage:
            self._remove(usage, self._path(key))

    def records(self) -> Iterator[tuple[bytes, int]]:
        for bucket in range(ledger.BUCKETS):
            files = self._files(bucket).items()
            yield from ((_key_of(path), status.st_size) for path, status in files if _is_record(path))

    def head(self, key: bytes, size_bytes: int) -> bytes | None:
        try:
            with open(self._path(key), "rb") as file:
                return file.read(size_bytes)
        except OSError as error:
            if error.errno in _GONE:
                return None
            raise

    def clear(self, spaces: Collection[bytes] | None) -> int:
        starts, count = (b"",) if spaces is None else tuple(spaces), 0
        for bucket in range(ledger.BUCKETS):
            for path in self._files(bucket):
                if _key_of(path).startswith(starts):
                    with self._locked() as usage:  # For one file at a time, so that no save waits long.
                        if _is_record(path):
                            count += self._remove(usage, path)
                        else:
                            self._remove_if_abandoned(usage, path)
        return count

    def blames_record(self, error: Exception) -> bool:
        """Left on a bad sector, a record would be listed and fail for ever."""
        return isinstance(error, OSError) and error.errno in _DAMAGE

    def close(self) -> None:
        self._closed = True
        if self._settler.is_alive():  # Or it might make the folder again after its owner has removed it.
            self._settler.join(_CLOSE_WAIT_S)

    def _write(self, key: bytes, record: memoryview, recency: Recency, *, may_grow: bool) -> bool:
        path, cost = self._path(key), len(record) + _NAME_BYTES
        for attempt in range(4):
            if attempt == 1 and self._settler.is_alive():
                self._settler.join()
            elif attempt:
                self._scan()
            with self._locked() as usage:
                if _stat(path) is not None:
                    return True
                # Another writer's draft is no record, as that writer may never finish.
                if not self._remove_if_abandoned(usage, draft := path + DRAFT_SUFFIX):
                    draft = self._path(os.urandom(KEY_BYTES - 1) + key[-1:]) + DRAFT_SUFFIX
                limit, adjusted = self._limit(usage), self._clock.adjust(recency)
                if not may_grow and cost <= usage.total_bytes:
                    limit = min(limit, usage.total_bytes)
                if (fits := self._evict_to(usage, limit - cost, adjusted)) is None:
                    continue
                if not fits:
                    return False
                many = usage.total_bytes >= max(_MANY_RECORDS * len(record), _NEARLY_FULL * limit)
                if many and len(self._victims) <= self._few_victims:
                    self._start_settling(find_victims=True)
                descriptor = _start_draft(usage, draft, len(record))
                break
        else:
            return False
        try:
            self._fill(descriptor, record, adjusted.rank)
            with self._locked() as usage:
                if _stat(path) is not None:  # The other writer has finished first.
                    self._remove(usage, draft)
                else:
                    os.rename(draft, path)
                    if self._victims and -adjusted.rank >= self._victims[0][0]:
                        bisect.insort(self._victims, (-adjusted.rank, path))
        except OSError:
            with self._locked() as usage:
                self._remove(usage, draft)
            raise
        finally:
            os.close(descriptor)
        return True

    def _move(
        self, descriptor: int, buffer: memoryview, call: Callable[[int, list[memoryview], int], int]
    ) -> int:
        """Read or write the whole buffer, or up to the file's end. Returns the bytes moved."""

        def move() -> int:
            done = 0
            while done < len(buffer) and (count := call(descriptor, [buffer[done:]], done)):
                done += count
            return done

        if self._direct:
            try:
                fcntl.fcntl(descriptor, fcntl.F_SETFL, os.O_DIRECT)
                return move()
            except OSError as error:
                if error.errno not in (errno.EINVAL, errno.EFAULT):
                    raise
                if self._direct:
                    self._direct = False
                    log.warning(
                        "%s refuses direct I/O (%s); using the page cache", self._root, error.strerror
                    )
                fcntl.fcntl(descriptor, fcntl.F_SETFL, 0)
        return move()

    def _fill(self, descriptor: int, record: memoryview, rank: int) -> None:
        """There is no fsync: what a power cut tears fails its checksum."""
        self._move(descriptor, record, os.pwritev)
        os.close(os.dup(descriptor))  # On NFS a close is what sends the bytes and reports a full disk.
        os.utime(descriptor, ns=(rank, rank))

    def _path(self, key: bytes) -> str:
        return f"{self._root}/{key[-1]:02x}/{key.hex()}{RECORD_SUFFIX}"

    def _locked(self) -> contextlib.AbstractContextManager[ledger.Usage]:
        if not self._root.is_dir():
            self._root.mkdir(mode=0o700, parents=True, exist_ok=True)  # KV reveals the prompt.
        return ledger.locked(self._root / "ledger", lambda bucket: _cost(self._files(bucket).values()))

    def _limit(self, usage: ledger.Usage) -> int:
        """With no size given it follows the disk, so one that was full at the start is used once freed."""
        size_bytes = self._size_bytes or (shutil.disk_usage(self._root).free + usage.total_bytes) // 2
        return size_bytes - _FOLDERS_BYTES

    def _files(self, bucket: int) -> dict[str, os.stat_result]:
        """The bucket's records and drafts, by path."""
        paths = []
        with contextlib.suppress(FileNotFoundError), os.scandir(f"{self._root}/{bucket:02x}") as entries:
            paths = [entry.path for entry in entries if _OUR_NAME.fullmatch(entry.name)]
        return {path: status for path in paths if (status := _stat(path)) is not None}

    def _evict_to(self, usage: ledger.Usage, size_bytes: int, recency: Recency | None) -> bool | None:
        """Whether the folder is now within `size_bytes`. None if it takes a scan to find more victims."""
        while 0 <= size_bytes < usage.total_bytes:
            if not self._victims:
                return None
            negated_rank, path = self._victims[-1]
            unused_since_scan = (status := _stat(path)) is not None and status.st_mtime_ns <= -negated_rank
            if unused_since_scan and recency is not None and recency.builds_on(-negated_rank):
                return False
            self._victims.pop()  # First, so that a file that cannot be removed does not shield the rest.
            if unused_since_scan:
                self._remove(usage, path)
        return size_bytes >= 0

    def _remove(self, usage: ledger.Usage, path: str) -> bool:
        """False if there was no such file."""
        if (status := _stat(path)) is not None:
            with contextlib.suppress(FileNotFoundError):
                os.unlink(path)
            usage.add(_bucket_of(path), -_cost([status]))
        if _is_record(path) and self.on_removed is not None:
            self.on_removed(_key_of(path))
        return status is not None

    def _remove_if_abandoned(self, usage: ledger.Usage, draft: str) -> bool:
        """False if a living process is writing the draft."""
        try:
            with contextlib.suppress(FileNotFoundError), open(draft, "r+b", buffering=0) as file:
                fcntl.flock(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except BlockingIOError:
            return False
        self._remove(usage, draft)
        return True

    def _scan(self) -> None:
        """Recount each bucket, remove what killed writers left, and find the next victims."""
        wanted = max(_FEWEST_VICTIMS, self._estimated_records() // _VICTIM_SHARE)
        victims = heapq.nlargest(wanted, self._recount())
        with self._locked():
            self._victims, self._few_victims = victims[::-1], len(victims) // 2

    def _estimated_records(self) -> int:
        return len(self._files(0)) * ledger.BUCKETS

    def _recount(self) -> Iterator[tuple[int, str]]:
        for bucket in range(ledger.BUCKETS):
            if self._closed:
                return
            with self._locked() as usage:
                files = self._files(bucket)
                usage.set(bucket, _cost(files.values()))
                for draft in itertools.filterfalse(_is_record, files):
                    self._remove_if_abandoned(usage, draft)
            for path in filter(_is_record, files):
                self._clock.observe(rank := files[path].st_mtime_ns)
                yield -rank, path

    def _start_settling(self, *, find_victims: bool = False) -> None:
        if not self._settler.is_alive():
            self._settler = threading.Thread(
                target=self._settle, args=[find_victims], name="kvhal-disk-scan", daemon=True
            )
            with contextlib.suppress(RuntimeError):  # With no thread, the write that needs victims scans.
                self._settler.start()

    def _settle(self, find_victims: bool) -> None:
        """Beside serving: correct the ledger after a kill or a power cut, and shrink to a lowered limit."""
        try:
            # In a small folder, the records that are written meanwhile may be the next to go.
            if find_victims or self._estimated_records() >= _MANY_RECORDS:
                self._scan()
            else:
                for _ in self._recount():
                    pass
            while not self._closed:
                with self._locked() as usage:
                    if self._evict_to(usage, self._limit(usage), None) is not None:
                        return
                self._scan()
                if not self._victims:
                    return
        except OSError as error:
            log.warning("Could not check the size of %s: %s", self._root, error)


def used_bytes(folder: Path) -> int:
    """By the folder's ledger, which it leaves as it is."""
    if counts := ledger.read(folder / f"kvhal-v{VERSION}" / "ledger"):
        return sum(counts)
    return sum(size_bytes for _, size_bytes in DiskTier(folder, None).records())


def _stat(path: str) -> os.stat_result | None:
    try:
        return os.stat(path)
    except FileNotFoundError:
        return None


def _is_record(path: str) -> bool:
    return path.endswith(RECORD_SUFFIX)


def _key_of(path: str) -> bytes:
    return bytes.fromhex(os.path.basename(path)[: 2 * KEY_BYTES])


def _bucket_of(path: str) -> int:
    return int(os.path.dirname(path)[-2:], 16)


def _cost(files: Iterable[os.stat_result]) -> int:
    return sum(status.st_size + _NAME_BYTES for status in files)


def _start_draft(usage: ledger.Usage, draft: str, size_bytes: int) -> int:
    """A draft has its full size at once, for recounts, and is locked while its writer lives."""
    with contextlib.suppress(FileExistsError):
        os.mkdir(os.path.dirname(draft))
    usage.add(bucket := _bucket_of(draft), size_bytes + _NAME_BYTES)
    with contextlib.ExitStack() as undo:
        undo.callback(usage.add, bucket, -size_bytes - _NAME_BYTES)
        descriptor = os.open(draft, os.O_WRONLY | os.O_CREAT | os.O_EXCL, 0o666)
        undo.callback(os.unlink, draft)
        undo.callback(os.close, descriptor)
        fcntl.flock(descriptor, fcntl.LOCK_EX)
        os.ftruncate(descriptor, size_bytes)
        undo.pop_all()
    return descriptor
