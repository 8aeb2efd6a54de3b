"""The disk tier: one file for each record, in a folder that processes and hosts may share.

Readers take no lock. Writers hold the ledger's lock to make, rename or remove a file, never to fill it.
A file's modification time is its eviction rank.
"""

import bisect
import contextlib
import errno
import fcntl
import heapq
import logging
import os
import re
import shutil
import threading
from collections.abc import Callable, Collection, Iterator, Sequence
from pathlib import Path

from kvhal.config.values import format_size
from kvhal.errors import SetupError
from kvhal.format.record import KEY_BYTES, VERSION
from kvhal.tiers import ledger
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
_DISK_FAULTS = (errno.EROFS, errno.ENOSPC, errno.EDQUOT, errno.EIO, errno.ESTALE)
_GONE = (errno.ENOENT, errno.ESTALE)  # Stale: on NFS, evicted by another host while open.
_DAMAGE = (errno.EIO, errno.EBADMSG, errno.EUCLEAN)


_Files = Sequence[tuple[str, os.stat_result]]


class _UncountedError(Exception):
    pass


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
        self._victims: list[tuple[int, int, str]] = []
        """(negated rank, bucket, file name), the next to go last. Changed only under the ledger's lock."""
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
        try:
            with self._locked(_recount_later) as usage:
                limit, used = self._limit(usage) + _FOLDERS_BYTES, usage.total_bytes
            log.info("Disk tier: %s, using %s of %s", folder, format_size(used), format_size(limit))
        except _UncountedError:
            log.info("Disk tier: %s; its ledger is rebuilt in the background", folder)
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
        bucket, path = key[-1], self._path(key)
        draft = path + DRAFT_SUFFIX
        for attempt in range(4):
            if attempt == 1 and self._settler.is_alive():
                self._settler.join()
            elif attempt:
                self._scan()
            with self._locked() as usage:
                if _stat(path) is not None or not self._remove_if_abandoned(usage, bucket, draft):
                    return True
                fits = self._make_room(usage, len(record) + _NAME_BYTES, recency)
                if fits is None:
                    continue
                if not fits:
                    return False
                if self._needs_victims_soon(usage, len(record)) and not self._settler.is_alive():
                    self._start_settling(find_victims=True)
                descriptor = self._start_draft(usage, bucket, draft, len(record))
                break
        else:
            return False
        try:
            self._fill(descriptor, record, recency.rank)
            with self._locked():
                os.rename(draft, path)
                if self._victims and -recency.rank >= self._victims[0][0]:
                    bisect.insort(self._victims, (-recency.rank, bucket, os.path.basename(path)))
        except OSError:
            with self._locked() as usage:
                _remove(usage, bucket, draft)
            raise
        finally:
            os.close(descriptor)
        return True

    def touch(self, uses: Sequence[tuple[bytes, Recency]]) -> list[bool]:
        found = []
        for key, recency in uses:
            status = _stat(path := self._path(key))
            found.append(status is not None)
            if status is not None and status.st_mtime_ns < recency.rank:
                with contextlib.suppress(OSError):  # Evicted since, another user's, or on a read-only disk.
                    os.utime(path, ns=(recency.rank, recency.rank))
        return found

    def delete(self, key: bytes) -> None:
        with self._locked() as usage:
            self._remove_record(usage, key[-1], self._path(key))

    def records(self) -> Iterator[tuple[bytes, int]]:
        for bucket in range(ledger.BUCKETS):
            for name, status in self._files(bucket):
                if name.endswith(RECORD_SUFFIX):
                    yield bytes.fromhex(name.removesuffix(RECORD_SUFFIX)), status.st_size

    def head(self, key: bytes, size_bytes: int) -> bytes | None:
        try:
            with open(self._path(key), "rb") as file:
                return file.read(size_bytes)
        except OSError as error:
            if error.errno in _GONE:
                return None
            raise

    def clear(self, spaces: Collection[bytes] | None) -> int:
        starts, count = ("",) if spaces is None else tuple(space.hex() for space in spaces), 0
        for bucket in range(ledger.BUCKETS):
            for name, _ in self._files(bucket):
                if name.startswith(starts):
                    path = f"{self._folder(bucket)}/{name}"
                    with self._locked() as usage:  # For one file at a time, so that no save waits long.
                        if name.endswith(DRAFT_SUFFIX):
                            self._remove_if_abandoned(usage, bucket, path)
                        elif _stat(path) is not None:
                            self._remove_record(usage, bucket, path)
                            count += 1
        return count

    def blames_record(self, error: Exception) -> bool:
        """Left on a bad sector, a record would be listed and fail for ever."""
        return isinstance(error, OSError) and error.errno in _DAMAGE

    def close(self) -> None:
        self._closed = True
        if self._settler.is_alive():  # Or it might make the folder again after its owner has removed it.
            self._settler.join(_CLOSE_WAIT_S)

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

    def _folder(self, bucket: int) -> str:
        return f"{self._root}/{bucket:02x}"

    def _path(self, key: bytes) -> str:
        return f"{self._folder(key[-1])}/{key.hex()}{RECORD_SUFFIX}"

    def _locked(
        self, cost: Callable[[_Files], int] | None = None
    ) -> contextlib.AbstractContextManager[ledger.Usage]:
        if not self._root.is_dir():
            self._root.mkdir(mode=0o700, parents=True, exist_ok=True)  # KV reveals the prompt.
        return ledger.locked(self._root / "ledger", lambda bucket: (cost or _cost)(self._files(bucket)))

    def _limit(self, usage: ledger.Usage) -> int:
        """With no size given it follows the disk, so one that was full at the start is used once freed."""
        size_bytes = self._size_bytes or (shutil.disk_usage(self._root).free + usage.total_bytes) // 2
        return size_bytes - _FOLDERS_BYTES

    def _files(self, bucket: int) -> list[tuple[str, os.stat_result]]:
        try:
            with os.scandir(self._folder(bucket)) as entries:
                ours = [entry for entry in entries if _OUR_NAME.fullmatch(entry.name)]
        except FileNotFoundError:
            return []
        return [(entry.name, status) for entry in ours if (status := _stat(entry.path)) is not None]

    def _make_room(self, usage: ledger.Usage, size_bytes: int, recency: Recency | None) -> bool | None:
        """Evict until `size_bytes` fit. None if it takes a scan to find more victims."""
        if size_bytes > (limit := self._limit(usage)):
            return False
        while usage.total_bytes + size_bytes > limit:
            if not self._victims:
                return None
            negated_rank, bucket, name = self._victims[-1]
            status = _stat(path := f"{self._folder(bucket)}/{name}")
            unused_since_scan = status is not None and status.st_mtime_ns <= -negated_rank
            if unused_since_scan and recency is not None and recency.builds_on(-negated_rank):
                return False
            self._victims.pop()  # First, so that a file that cannot be removed does not shield the rest.
            if unused_since_scan:
                self._remove_record(usage, bucket, path)
        return True

    def _needs_victims_soon(self, usage: ledger.Usage, record_bytes: int) -> bool:
        many = usage.total_bytes >= _MANY_RECORDS * record_bytes
        few_victims = len(self._victims) <= self._few_victims
        return many and few_victims and usage.total_bytes > _NEARLY_FULL * self._limit(usage)

    def _remove_record(self, usage: ledger.Usage, bucket: int, path: str) -> None:
        _remove(usage, bucket, path)
        if self.on_removed is not None:
            self.on_removed(bytes.fromhex(os.path.basename(path).removesuffix(RECORD_SUFFIX)))

    def _start_draft(self, usage: ledger.Usage, bucket: int, draft: str, size_bytes: int) -> int:
        """A draft has its full size at once, for recounts, and is locked while its writer lives."""
        with contextlib.suppress(FileExistsError):
            os.mkdir(self._folder(bucket))
        usage.add(bucket, size_bytes + _NAME_BYTES)
        with contextlib.ExitStack() as undo:
            undo.callback(usage.add, bucket, -size_bytes - _NAME_BYTES)
            descriptor = os.open(draft, os.O_WRONLY | os.O_CREAT | os.O_EXCL, 0o666)
            undo.callback(os.unlink, draft)
            undo.callback(os.close, descriptor)
            fcntl.flock(descriptor, fcntl.LOCK_EX)
            os.ftruncate(descriptor, size_bytes)
            undo.pop_all()
        return descriptor

    def _remove_if_abandoned(self, usage: ledger.Usage, bucket: int, draft: str) -> bool:
        """False if a living process is writing the draft."""
        try:
            with open(draft, "r+b", buffering=0) as file:
                fcntl.flock(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except FileNotFoundError:
            return True
        except BlockingIOError:
            return False
        _remove(usage, bucket, draft)
        return True

    def _scan(self) -> None:
        """Recount each bucket, remove what killed writers left, and find the next victims."""
        wanted = max(_FEWEST_VICTIMS, self._estimated_records() // _VICTIM_SHARE)
        victims = heapq.nlargest(wanted, self._recount())
        with self._locked():
            self._victims, self._few_victims = victims[::-1], len(victims) // 2

    def _estimated_records(self) -> int:
        return len(self._files(0)) * ledger.BUCKETS

    def _recount(self) -> Iterator[tuple[int, int, str]]:
        for bucket in range(ledger.BUCKETS):
            if self._closed:
                return
            with self._locked() as usage:
                files = self._files(bucket)
                usage.set(bucket, _cost(files))
                for name, _ in files:
                    if name.endswith(DRAFT_SUFFIX):
                        self._remove_if_abandoned(usage, bucket, f"{self._folder(bucket)}/{name}")
            yield from (
                (-status.st_mtime_ns, bucket, name) for name, status in files if name.endswith(RECORD_SUFFIX)
            )

    def _start_settling(self, *, find_victims: bool = False) -> None:
        settler = threading.Thread(
            target=self._settle, args=[find_victims], name="kvhal-disk-scan", daemon=True
        )
        settler.start()
        self._settler = settler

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
                    if self._make_room(usage, 0, None) is not None:
                        return
                self._scan()
                if not self._victims:
                    return
        except OSError as error:
            log.warning("Could not check the size of %s: %s", self._root, error)


def used_bytes(folder: Path) -> int:
    """By the folder's ledger, which it leaves as it is."""
    with contextlib.suppress(FileNotFoundError):
        if counts := ledger.parse((folder / f"kvhal-v{VERSION}" / "ledger").read_bytes()):
            return sum(counts)
    return sum(size_bytes for _, size_bytes in DiskTier(folder, None).records())


def _stat(path: str) -> os.stat_result | None:
    try:
        return os.stat(path)
    except FileNotFoundError:
        return None


def _recount_later(files: _Files) -> int:
    """The start does not wait for a lost ledger, unless the folder is empty."""
    if files:
        raise _UncountedError
    return 0


def _cost(files: _Files) -> int:
    return sum(status.st_size + _NAME_BYTES for _, status in files)


def _remove(usage: ledger.Usage, bucket: int, path: str) -> None:
    if (status := _stat(path)) is not None:
        with contextlib.suppress(FileNotFoundError):
            os.unlink(path)
        usage.add(bucket, -_cost([(path, status)]))
