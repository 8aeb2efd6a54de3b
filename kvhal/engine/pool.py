"""The memory tier's bookkeeping: which record is where, who is using it, and what goes next."""

import heapq
import threading
import time
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from typing import Literal

from kvhal.engine.allocator import Allocator
from kvhal.tiers.tier import Recency


@dataclass(eq=False, slots=True)
class Entry:
    key: bytes
    offset: int
    size_bytes: int
    rank: int
    leases: int = 1
    source: str | None = None
    """Where its bytes came from. None until they are there."""
    failure: str | None = None
    """Why they never will be, or are withdrawn. It is out of the index, and freed with its last lease."""
    queued: bool = False


class Pool:
    """A leased entry is never evicted, and its bytes never reused. All methods are thread-safe."""

    def __init__(self, size_bytes: int) -> None:
        self.size_bytes = size_bytes
        self.used_bytes = 0
        self.leased_bytes = 0
        self.evictions = 0
        self.on_change: Callable[[bytes, bool], None] = lambda _key, _held: None
        """Told, under the pool's lock, of each record that arrives or leaves."""
        self._allocator = Allocator(size_bytes)
        self._entries: dict[bytes, Entry] = {}
        # At most one item for an entry. Ranks only rise, so an outdated item is put right when it surfaces.
        self._queue: list[tuple[int, bytes]] = []
        self._changed = threading.Condition()
        self._frozen = False

    def holds(self, keys: Iterable[bytes]) -> list[bool]:
        with self._changed:
            return [self._ready(key) is not None for key in keys]

    def touch(self, uses: Iterable[tuple[bytes, Recency]]) -> None:
        with self._changed:
            for key, recency in uses:
                if (entry := self._entries.get(key)) is not None:
                    entry.rank = max(entry.rank, recency.rank)

    def lease(self, key: bytes) -> Entry | None:
        """The record, if its bytes are there."""
        with self._changed:
            if (entry := self._ready(key)) is not None:
                self._add_lease(entry)
            return entry

    def share(self, entry: Entry) -> None:
        """One more lease on an entry that the caller holds."""
        with self._changed:
            self._add_lease(entry)

    def reserve(
        self, key: bytes, size_bytes: int, recency: Recency, *, spare_own: bool, wait_s: float = 0
    ) -> tuple[Entry, bool] | Literal["busy", "full"]:
        """Lease the key's entry, evicting to make one if there is none. True if the caller must fill it.

        Busy if leases left no room for `wait_s`. Full if no wait would help: the record is too large or, with
        `spare_own`, room would cost the same prompt's earlier chunks.
        """
        if size_bytes > self.size_bytes:
            return "full"
        deadline = time.monotonic() + wait_s
        with self._changed:
            while (entry := self._entries.get(key)) is None:
                if self._frozen:
                    return "full"
                if (offset := self._allocator.take(size_bytes)) is not None:
                    entry = self._entries[key] = Entry(key, offset, size_bytes, recency.rank)
                    self.used_bytes += size_bytes
                    self.leased_bytes += size_bytes
                    return entry, True
                victim = self._next_victim() if self.leased_bytes + size_bytes <= self.size_bytes else None
                if victim is None:
                    if (left_s := deadline - time.monotonic()) <= 0:
                        return "busy"
                    self._changed.wait(left_s)
                elif spare_own and recency.builds_on(victim.rank):
                    return "full"
                else:
                    self._evict(victim)
            entry.rank = max(entry.rank, recency.rank)
            self._add_lease(entry)
            return entry, False

    def freeze(self) -> None:
        """From now on no slot is given out, so each keeps its bytes even once its leases have ended."""
        with self._changed:
            self._frozen = True
            self._changed.notify_all()

    def settle(self, entry: Entry, *, source: str | None = None, failure: str | None = None) -> None:
        """End the filling of a leased entry, one way or the other. Only the first call counts."""
        with self._changed:
            if entry.source is None and entry.failure is None:
                entry.source, entry.failure = source, failure
                if source is None:
                    del self._entries[entry.key]
                else:
                    self.on_change(entry.key, True)
                self._changed.notify_all()

    def wait_settled(self, entry: Entry, timeout_s: float) -> bool:
        with self._changed:
            return self._changed.wait_for(lambda: bool(entry.source or entry.failure), timeout_s)

    def release(self, entry: Entry) -> None:
        """An entry whose last lease ends before it is filled is dropped."""
        with self._changed:
            entry.leases -= 1
            if entry.leases:
                return
            self.leased_bytes -= entry.size_bytes
            if entry.source is None or entry.failure:
                self.settle(entry, failure="abandoned")
                self._free(entry)
            elif not entry.queued:
                entry.queued = True
                heapq.heappush(self._queue, (entry.rank, entry.key))
            self._changed.notify_all()

    def clear(self, covers: Callable[[bytes], bool]) -> int:
        """Withdraw records by key, and count them. A copy from one ends well; a filling comes to nothing."""
        with self._changed:
            entries = [self._entries.pop(key) for key in list(self._entries) if covers(key)]
            self._queue = sorted(item for item in self._queue if item[1] in self._entries)
            for entry in entries:
                entry.failure = "missing"
                if entry.source is not None:
                    self.on_change(entry.key, False)
                if not entry.leases:
                    self._free(entry)
            self._changed.notify_all()
            return sum(entry.source is not None for entry in entries)

    def _ready(self, key: bytes) -> Entry | None:
        entry = self._entries.get(key)
        return entry if entry is not None and entry.source is not None else None

    def _add_lease(self, entry: Entry) -> None:
        if not entry.leases:
            self.leased_bytes += entry.size_bytes
        entry.leases += 1

    def _next_victim(self) -> Entry | None:
        """It is left at the top of the queue."""
        while self._queue:
            rank, key = self._queue[0]
            entry = self._entries[key]
            if entry.leases:
                entry.queued = False
                heapq.heappop(self._queue)
            elif entry.rank != rank:
                heapq.heapreplace(self._queue, (entry.rank, key))
            else:
                return entry
        return None

    def _evict(self, victim: Entry) -> None:
        heapq.heappop(self._queue)
        del self._entries[victim.key]
        self._free(victim)
        self.evictions += 1
        self.on_change(victim.key, False)

    def _free(self, entry: Entry) -> None:
        self._allocator.give_back(entry.offset, entry.size_bytes)
        self.used_bytes -= entry.size_bytes
