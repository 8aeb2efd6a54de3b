"""The memory tier's bookkeeping: which record is where, who is using it, and what goes next."""

import threading
import time
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from typing import Literal

from kvhal.engine.allocator import Allocator
from kvhal.engine.catalog import Catalog
from kvhal.engine.lookup import MEMORY
from kvhal.tiers.tier import Recency


@dataclass(eq=False, slots=True)
class Entry:
    """A record while it is leased."""

    key: bytes
    offset: int
    size_bytes: int
    rank: int = 0
    """What it enters the catalog with."""
    leases: int = 1
    source: str | None = None
    """Where its bytes came from. None until they are there."""
    failure: str | None = None
    """Why they never will be, or are withdrawn. It is out of the index, and freed with its last lease."""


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
        self._catalog = Catalog()
        self._leased: dict[bytes, Entry] = {}
        self._changed = threading.Condition()
        self._frozen = False

    def holds(self, keys: Iterable[bytes]) -> list[bool]:
        with self._changed:
            return self._catalog.holds(keys)

    def records(self) -> dict[bytes, int]:
        """The size of each, by key."""
        with self._changed:
            return {key: place[1] for key in self._catalog if (place := self._catalog.place(key))}

    def touch(self, uses: Iterable[tuple[bytes, Recency]]) -> None:
        with self._changed:
            for key, recency in uses:
                self._raise_rank(key, recency.rank)

    def lease(self, key: bytes) -> Entry | None:
        """The record, if its bytes are there."""
        with self._changed:
            if (entry := self._entry(key)) is None or entry.source is None:
                return None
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
            while (entry := self._entry(key)) is None:
                if self._frozen:
                    return "full"
                if (offset := self._allocator.take(size_bytes)) is not None:
                    entry = self._leased[key] = Entry(key, offset, size_bytes, recency.rank)
                    self.used_bytes += size_bytes
                    self.leased_bytes += size_bytes
                    return entry, True
                may_fit = self.leased_bytes + size_bytes <= self.size_bytes
                victim = self._catalog.next_victim(self._leased) if may_fit else None
                if victim is None:
                    if (left_s := deadline - time.monotonic()) <= 0:
                        return "busy"
                    self._changed.wait(left_s)
                elif spare_own and recency.builds_on(victim[1]):
                    return "full"
                else:
                    self._free(*self._catalog.remove_victim())
                    self.evictions += 1
                    self.on_change(victim[0], False)
            self._raise_rank(key, recency.rank)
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
                    del self._leased[entry.key]
                else:
                    self._catalog.add(entry.key, entry.offset, entry.size_bytes, entry.rank)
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
                self._free(entry.offset, entry.size_bytes)
            else:
                del self._leased[entry.key]
                self._catalog.queue(entry.key)
            self._changed.notify_all()

    def clear(self, covers: Callable[[bytes], bool]) -> int:
        """Withdraw records by key, and count them. A copy from one ends well; a filling comes to nothing."""
        with self._changed:
            keys = list(filter(covers, self._catalog))
            for key, place in zip(keys, self._catalog.remove(keys), strict=True):
                self.on_change(key, False)
                if key not in self._leased:
                    self._free(*place)
            for key in list(filter(covers, self._leased)):
                self._leased.pop(key).failure = "missing"
            self._changed.notify_all()
            return len(keys)

    def _entry(self, key: bytes) -> Entry | None:
        if (entry := self._leased.get(key)) is None and (place := self._catalog.place(key)):
            entry = Entry(key, *place, leases=0, source=MEMORY)
        return entry

    def _add_lease(self, entry: Entry) -> None:
        if not entry.leases:
            self.leased_bytes += entry.size_bytes
            self._leased[entry.key] = entry
        entry.leases += 1

    def _raise_rank(self, key: bytes, rank: int) -> None:
        if not self._catalog.raise_rank(key, rank) and (filling := self._leased.get(key)):
            filling.rank = max(filling.rank, rank)

    def _free(self, offset: int, size_bytes: int) -> None:
        self._allocator.give_back(offset, size_bytes)
        self.used_bytes -= size_bytes
