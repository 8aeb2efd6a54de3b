"""One store's or restore's hold on the storage. Its leases end with it, however it ends."""

from collections.abc import Iterable, Sequence
from enum import Enum
from typing import NamedTuple

from kvhal.engine.lookup import MEMORY
from kvhal.engine.pool import Entry
from kvhal.engine.storage import Item, Storage


class Reservation(Enum):
    PRESENT = "present"
    NO_ROOM = "no_room"


class Fetched(NamedTuple):
    offset: int | None
    """Of the record in the pool, or None if it could not be had."""
    outcome: str
    """The tier it came from, or why it did not."""


class Visit:
    """Use it from one thread. Offsets stay valid until their item is released."""

    def __init__(self, storage: Storage) -> None:
        self._storage = storage
        self._pool = storage.pool
        self._leases: dict[bytes, Entry] = {}
        self._unfilled: set[bytes] = set()
        self._found_in_memory: set[bytes] = set()
        self._all_written = any(tier.writable for tier in storage.tiers)

    def keep(self, items: Sequence[Item]) -> None:
        self._storage.keep(items)

    def lease(self, items: Iterable[Item]) -> list[int | None]:
        """The offsets of those that are in memory now."""
        offsets: list[int | None] = []
        for item in items:
            if (entry := self._pool.lease(item.key)) is not None:
                self._leases[item.key] = entry
            offsets.append(entry.offset if entry else None)
        return offsets

    def fetch(self, item: Item, wait_s: float) -> bool:
        """Start bringing a record into memory, unless another visit has. False if there is no room."""
        size_bytes = item.space.record_bytes
        reserved = self._pool.reserve(item.key, size_bytes, item.recency, spare_own=False, wait_s=wait_s)
        if reserved is None:
            return False
        entry, fresh = reserved
        self._leases[item.key] = entry
        if fresh:
            self._storage.fetch(item, entry)
        elif entry.source is not None:
            self._found_in_memory.add(item.key)
        return True

    def await_fetch(self, item: Item, timeout_s: float) -> Fetched:
        entry = self._leases[item.key]
        if not self._pool.wait_settled(entry, timeout_s):
            self._storage.give_up(entry)
        if entry.source is None:
            return Fetched(None, entry.failure or "timeout")
        return Fetched(entry.offset, MEMORY if item.key in self._found_in_memory else entry.source)

    def reserve(self, item: Item, wait_s: float) -> int | Reservation:
        """Room for a new record. A prompt displaces its own start only if a lower tier has all of it."""
        reserved = self._pool.reserve(
            item.key, item.space.record_bytes, item.recency, spare_own=not self._all_written, wait_s=wait_s
        )
        if reserved is None:
            return Reservation.NO_ROOM
        entry, fresh = reserved
        if not fresh:
            self._pool.release(entry)
            return Reservation.PRESENT
        self._leases[item.key] = entry
        self._unfilled.add(item.key)
        return entry.offset

    def publish(self, items: Sequence[Item], wait_s: float) -> None:
        """Make filled reservations visible, queue them for the lower tiers, and release them."""
        for item in items:
            self._unfilled.remove(item.key)
            self._pool.settle(self._leases[item.key], source=MEMORY)
        for item in items:
            entry = self._leases[item.key]
            self._all_written &= self._storage.write_behind(item, entry, wait_s if self._all_written else 0)
            self._release(item.key)

    def release(self, items: Iterable[Item]) -> None:
        for item in items:
            self._release(item.key)

    def close(self) -> None:
        for key in list(self._leases):
            self._release(key)

    def _release(self, key: bytes) -> None:
        entry = self._leases.pop(key)
        if key in self._unfilled:
            self._unfilled.remove(key)
            self._pool.settle(entry, failure="missing")
        self._pool.release(entry)
