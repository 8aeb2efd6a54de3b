"""The disk tier: one file for each record, in a folder that processes and hosts may share.

Readers take no lock. Writers hold the ledger's lock to make, rename or remove a file, never to fill it.
A file's modification time is its eviction rank.
"""

import binascii
import bisect
import contextlib
import ctypes
import errno
import fcntl
import heapq
import logging
import os
import re
import shutil
import threading
from collections.abc import Collection, Iterable, Iterator, Sequence
from pathlib import Path

from kvhal.config.values import format_size
from kvhal.errors import SetupError
from kvhal.format.record import KEY_BYTES, VERSION
from kvhal.native import address_of
from kvhal.tiers import file_batch, ledger, read_queue
from kvhal.tiers.file_batch import File, apply, check, find
from kvhal.tiers.shared_clock import SharedClock
from kvhal.tiers.tier import Recency, Tier, Write

log = logging.getLogger(__name__)

RECORD_SUFFIX = b".kv"
DRAFT_SUFFIX = b".draft"
_OUR_NAME = re.compile(rb"[0-9a-f]{%d}\.kv(\.draft)?" % (2 * KEY_BYTES))  # No other is counted or removed.
# What the folders, the ledger and each file's name take on common file systems; it counts toward the limit.
_FOLDERS_BYTES = (ledger.BUCKETS + 3) * 4096
_NAME_BYTES = 256
SMALLEST_SIZE_BYTES = 2 << 20
# One scan finds this share of the records to evict next, so eviction costs the same at any size.
_VICTIM_SHARE = 8
_FEWEST_VICTIMS = 8192
# With this many records a scan is slow enough to hold up saves, so it runs ahead of them, in the background.
_MANY_RECORDS = 4096
# A scan lets go of the ledger's lock after so many, so that no save waits long.
_BUCKETS_PER_LOCK, _RECORDS_PER_LOCK = 16, 512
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
    write_batch_bytes = 32 << 20

    def __init__(self, folder: Path, size_bytes: int | None, direct: bool = False) -> None:
        if size_bytes is not None and size_bytes < SMALLEST_SIZE_BYTES:
            raise SetupError(
                f"disk_size leaves {folder} {format_size(size_bytes)}, too little for a record; give 2 MiB "
                "or more for each folder"
            )
        self._root = folder / f"kvhal-v{VERSION}"
        self._size_bytes = size_bytes
        self._prefix = os.fsencode(self._root)
        self._direct = direct_flag = ctypes.c_bool(direct)
        self._reads = (library := read_queue.library()) and read_queue.ReadQueue(
            "kvhal-disk-stream",
            lambda loaded, queue: loaded.blocking.kvhal_read_files(
                queue, loaded.xxhash, ctypes.byref(direct_flag)
            ),
            library,
        )
        self._clock = SharedClock()
        self._victims: list[tuple[int, bytes]] = []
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
        return [file is not None for file in find(map(self._path, keys))]

    def read(self, key: bytes, into: memoryview) -> int | None:
        direct = self._direct.value
        try:
            with open(self._path(key), "rb", buffering=0) as file:
                if (size_bytes := os.fstat(file.fileno()).st_size) != len(into):
                    return size_bytes
                fcntl.fcntl(file, fcntl.F_SETFL, os.O_DIRECT * direct)
                done = 0
                while done < len(into) and (count := file.readinto(into[done:])):
                    done += count
                return done
        except OSError as error:
            if direct and self._refuses_direct_io(error.errno):
                return self.read(key, into)
            if error.errno in _GONE:
                return None
            raise

    def write(self, key: bytes, record: memoryview, recency: Recency) -> bool:
        return self.write_many(
            [(key, memoryview(bytearray(record)) if record.readonly else record, recency)]
        )[0]

    def write_many(self, writes: Sequence[Write]) -> list[bool]:
        for attempt in range(_EVICTIONS_WHEN_FULL + 1):
            try:
                if (written := self._write(writes, may_grow=not attempt)) or len(writes) == 1:
                    return [written] * len(writes)
                break
            except OSError as error:
                if error.errno not in _FULL or (attempt == _EVICTIONS_WHEN_FULL and len(writes) == 1):
                    raise
        half = len(writes) // 2  # There may be room for some.
        return self.write_many(writes[:half]) + self.write_many(writes[half:])

    def touch(self, uses: Sequence[tuple[bytes, Recency]]) -> list[bool]:
        files, stale = find(self._path(key) for key, _ in uses), []
        for file, (_, recency) in zip(files, uses, strict=True):
            if file is not None:
                self._clock.observe(file.time_ns)
                if file.time_ns < (rank := self._clock.adjust(recency).rank):
                    stale.append(File(file.path, time_ns=rank))
        apply(file_batch.set_time, stale)  # It fails for a file that is evicted, another user's or read-only.
        return [file is not None for file in files]

    def delete(self, key: bytes) -> None:
        with self._locked() as usage:
            self._remove(usage, [self._path(key)])

    def records(self) -> Iterator[tuple[bytes, int]]:
        for bucket in range(ledger.BUCKETS):
            yield from (
                (_key_of(file.path), file.size) for file in self._files(bucket) if _is_record(file.path)
            )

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
            for path in (file.path for file in self._files(bucket)):
                if _key_of(path).startswith(starts):
                    with self._locked() as usage:  # For one file at a time, so that no save waits long.
                        if _is_record(path):
                            count += self._remove(usage, [path])
                        else:
                            self._remove_if_abandoned(usage, path)
        return count

    def blames_record(self, error: Exception) -> bool:
        """Left on a bad sector, a record would be listed and fail for ever."""
        return isinstance(error, OSError) and error.errno in _DAMAGE

    def close(self) -> None:
        self._closed = True
        if self._reads is not None:
            self._reads.close()
        if self._settler.is_alive():  # Or it might make the folder again after its owner has removed it.
            self._settler.join(_CLOSE_WAIT_S)

    def _queue_for(self, key: bytes, size_bytes: int) -> tuple[read_queue.ReadQueue, bytes] | None:
        return None if self._reads is None else (self._reads, self._path(key))

    def _write(self, writes: Sequence[Write], *, may_grow: bool) -> bool:
        """False unless there is room for all."""
        for attempt in range(4):
            if attempt == 1 and self._settler.is_alive():
                self._settler.join()
            elif attempt:
                self._scan()
            with self._locked() as usage:
                drafts, recencies = self._plan_drafts(usage, writes)
                if not drafts:
                    return True
                limit, cost = self._limit(usage), _cost(drafts)
                if not may_grow and cost <= usage.total_bytes:
                    limit = min(limit, usage.total_bytes)
                if (fits := self._evict_to(usage, limit - cost, recencies)) is None:
                    continue
                if not fits:
                    return False
                many = usage.total_bytes >= max(_MANY_RECORDS * drafts[0].size, _NEARLY_FULL * limit)
                if many and len(self._victims) <= self._few_victims:
                    self._start_settling(find_victims=True)
                drafts = _create_drafts(usage, drafts)
                break
        else:
            return False
        self._finish_drafts(drafts)
        return True

    def _plan_drafts(self, usage: ledger.Usage, writes: Sequence[Write]) -> tuple[list[File], list[Recency]]:
        """For the records that the folder lacks."""
        paths = [self._path(key) for key, _, _ in writes]
        found = find([*paths, *(path + DRAFT_SUFFIX for path in paths)])
        drafts, recencies = [], []
        for index, (path, (key, record, recency)) in enumerate(zip(paths, writes, strict=True)):
            if found[index] is None:
                draft = path + DRAFT_SUFFIX
                # Another writer's draft is no record, as that writer may never finish.
                if found[len(paths) + index] and not self._remove_if_abandoned(usage, draft):
                    draft = self._path(os.urandom(KEY_BYTES - 1) + key[-1:]) + DRAFT_SUFFIX
                recencies.append(adjusted := self._clock.adjust(recency))
                drafts.append(File(draft, path, address_of(record), len(record), adjusted.rank))
        if 0 < len(drafts) < len(writes):  # Making room for the drafts must not evict the others.
            self.touch(
                [(key, recency) for (key, _, recency), file in zip(writes, found, strict=False) if file]
            )
        return drafts, recencies

    def _finish_drafts(self, drafts: list[File]) -> None:
        """Each becomes a record or is removed. One that another writer has overtaken is no failure."""
        unpublished = {draft.path for draft in drafts}
        try:
            filled = self._fill(drafts)
            with self._locked():
                published = apply(file_batch.publish, (draft for draft in filled if not draft.error))
                for draft in (draft for draft in published if not draft.error):
                    unpublished.remove(draft.path)
                    if self._victims and -draft.time_ns >= self._victims[0][0]:
                        bisect.insort(self._victims, (-draft.time_ns, draft.target))
            check(filled + published, errno.EEXIST)
        finally:
            with contextlib.ExitStack() as last:
                last.callback(apply, file_batch.close, drafts)
                if unpublished:
                    self._remove(last.enter_context(self._locked()), unpublished)

    def _fill(self, drafts: list[File]) -> list[File]:
        """There is no fsync: what a power cut tears fails its checksum."""
        direct = self._direct.value
        for draft in drafts:
            draft.flags = os.O_DIRECT * direct
        filled = apply(file_batch.fill, drafts)
        refused = direct and any(self._refuses_direct_io(draft.error) for draft in filled)
        return self._fill(drafts) if refused else filled

    def _refuses_direct_io(self, code: int | None) -> bool:
        """If the error means that, the page cache is used from now on."""
        if (refuses := code in (errno.EINVAL, errno.EFAULT)) and self._direct:
            self._direct.value = False
            log.warning(
                "%s refuses direct I/O (%s); using the page cache", self._root, os.strerror(code or 0)
            )
        return refuses

    def _path(self, key: bytes) -> bytes:
        return b"%b/%02x/%b%b" % (self._prefix, key[-1], binascii.hexlify(key), RECORD_SUFFIX)

    def _locked(self) -> contextlib.AbstractContextManager[ledger.Usage]:
        if not self._root.is_dir():
            self._root.mkdir(mode=0o700, parents=True, exist_ok=True)  # KV reveals the prompt.
        return ledger.locked(self._root / "ledger", lambda bucket: _cost(self._files(bucket)))

    def _limit(self, usage: ledger.Usage) -> int:
        """With no size given it follows the disk, so one that was full at the start is used once freed."""
        size_bytes = self._size_bytes or (shutil.disk_usage(self._root).free + usage.total_bytes) // 2
        return size_bytes - _FOLDERS_BYTES

    def _files(self, bucket: int) -> list[File]:
        """The bucket's records and drafts."""
        folder = b"%b/%02x/" % (self._prefix, bucket)
        names = filter(_OUR_NAME.fullmatch, file_batch.names_in(folder))
        return list(filter(None, find(folder + name for name in names)))

    def _evict_to(self, usage: ledger.Usage, size_bytes: int, recencies: Sequence[Recency]) -> bool | None:
        """Whether the folder is now within `size_bytes`. None if it takes a scan to find more victims.

        It stops at a record that one with those recencies builds on.
        """
        furthest = {recency.stamp_ns: recency for recency in sorted(recencies)}.values()
        while 0 <= size_bytes < usage.total_bytes:
            if not self._victims:
                return None
            doomed, excess_bytes, blocked = [], usage.total_bytes - size_bytes, False
            for file in find(path for _, path in reversed(self._victims[-max(len(recencies), 1) :])):
                rank = -self._victims[-1][0]
                if file is not None and file.time_ns <= rank:  # It has not been used since the scan.
                    if blocked := any(recency.builds_on(rank) for recency in furthest):
                        break
                    doomed.append(file)
                    excess_bytes -= _cost([file])
                self._victims.pop()  # First, so that a file that cannot be removed does not shield the rest.
                if excess_bytes <= 0:
                    break
            self._unlink(usage, doomed)
            if blocked:
                return False
        return size_bytes >= 0

    def _remove(self, usage: ledger.Usage, paths: Collection[bytes]) -> int:
        """Returns how many of them existed."""
        files = dict(zip(paths, find(paths), strict=True))
        self._unlink(usage, existing := list(filter(None, files.values())))
        for path in (path for path, file in files.items() if file is None):
            self._announce_removal(path)
        return len(existing)

    def _unlink(self, usage: ledger.Usage, files: list[File]) -> None:
        for file in (files := apply(file_batch.unlink, files)):
            if file.error in (0, errno.ENOENT):
                usage.add(_bucket_of(file.path), -_cost([file]))
                self._announce_removal(file.path)
        check(files, errno.ENOENT)

    def _announce_removal(self, path: bytes) -> None:
        if _is_record(path) and self.on_removed is not None:
            self.on_removed(_key_of(path))

    def _remove_if_abandoned(self, usage: ledger.Usage, draft: bytes) -> bool:
        """False if a living process is writing the draft."""
        try:
            with contextlib.suppress(FileNotFoundError), open(draft, "r+b", buffering=0) as file:
                fcntl.flock(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except BlockingIOError:
            return False
        self._remove(usage, [draft])
        return True

    def _scan(self) -> None:
        """Recount each bucket, remove what killed writers left, and find the next victims."""
        wanted = max(_FEWEST_VICTIMS, self._estimated_records() // _VICTIM_SHARE)
        victims = heapq.nlargest(wanted, self._recount())
        with self._locked():
            self._victims, self._few_victims = victims[::-1], len(victims) // 2

    def _estimated_records(self) -> int:
        return len(self._files(0)) * ledger.BUCKETS

    def _recount(self) -> Iterator[tuple[int, bytes]]:
        buckets = list(range(ledger.BUCKETS))
        while buckets and not self._closed:
            records: list[tuple[int, bytes]] = []
            with self._locked() as usage:
                for _ in range(_BUCKETS_PER_LOCK):
                    if buckets and len(records) < _RECORDS_PER_LOCK:
                        records += self._recount_bucket(usage, buckets.pop(0))
            self._clock.observe(-min(records, default=(0,))[0])
            yield from records

    def _recount_bucket(self, usage: ledger.Usage, bucket: int) -> Iterator[tuple[int, bytes]]:
        usage.set(bucket, _cost(files := self._files(bucket)))
        for file in files:
            if _is_record(path := file.path):
                yield -file.time_ns, path
            else:
                self._remove_if_abandoned(usage, path)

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
                    if self._evict_to(usage, self._limit(usage), []) is not None:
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


def _is_record(path: bytes) -> bool:
    return path.endswith(RECORD_SUFFIX)


def _key_of(path: bytes) -> bytes:
    return binascii.unhexlify(path.rpartition(b"/")[2][: 2 * KEY_BYTES])


def _bucket_of(path: bytes) -> int:
    return int(path.rpartition(b"/")[0][-2:], 16)


def _cost(files: Iterable[File]) -> int:
    return sum(file.size + _NAME_BYTES for file in files)


def _create_drafts(usage: ledger.Usage, drafts: list[File]) -> list[File]:
    """All or none. A draft has its full size at once, for recounts, and is locked while its writer lives."""
    for draft in drafts:
        usage.add(_bucket_of(draft.path), _cost([draft]))
    usage.save()
    drafts = apply(file_batch.create, drafts)
    for index, draft in enumerate(drafts):
        if draft.error == errno.ENOENT:
            try:
                Path(os.fsdecode(draft.path)).parent.mkdir(exist_ok=True)
                (drafts[index],) = apply(file_batch.create, [draft])
            except OSError as error:
                draft.error = error.errno
    if any(draft.error for draft in drafts):
        apply(file_batch.unlink, apply(file_batch.close, (draft for draft in drafts if not draft.error)))
        for draft in drafts:
            usage.add(_bucket_of(draft.path), -_cost([draft]))
        check(drafts)
    return drafts
