"""One transfer's hold on the records of one prompt. Its leases end with it, however it ends."""

from abc import ABC, abstractmethod
from collections.abc import Sequence
from typing import Literal, NamedTuple

from kvhal.engine.lookup import MEMORY
from kvhal.engine.pool import Entry
from kvhal.engine.storage import Item, Storage
from kvhal.format.space import KeySpace
from kvhal.tiers.tier import Recency

Place = tuple[int, int]
"""A record of the prompt: its group and its chunk."""


class UnreachableError(OSError):
    """The records are in another process, which does not answer. `args[0]` is the failure to count."""


class Fetched(NamedTuple):
    offset: int | None
    """Of the record in the pool, or None if it could not be had."""
    outcome: str
    """The tier it came from, or why it did not."""


class Reserved(NamedTuple):
    offsets: list[int | None]
    """For the first of the places asked for: where to put the record, or None if it is there already."""
    lack: Literal["busy", "full"] | None
    """Why the next got no room. A busy pool may have some later."""


class Visit(ABC):
    """Use it from one thread. An offset stays valid until its place is released.

    Arguments and results are plain data, so that the records may be in a sidecar; then any method but
    `release` and `close` may raise `UnreachableError`. Opening a visit marks the whole prompt as used.
    """

    pool_bytes: int

    @abstractmethod
    def lease(self, places: Sequence[Place]) -> list[int | None]:
        """The offsets of those that are in memory now."""

    @abstractmethod
    def fetch(self, place: Place, wait_s: float) -> bool:
        """Start bringing a record into memory, unless another visit has. False if there is no room."""

    @abstractmethod
    def await_fetch(self, place: Place, timeout_s: float) -> Fetched: ...

    @abstractmethod
    def reserve(self, places: Sequence[Place], most_bytes: int, wait_s: float) -> Reserved:
        """Room for new records, in order, until `most_bytes` are reserved. It waits only for the first.

        A prompt displaces its own start only if a lower tier has all of it.
        """

    @abstractmethod
    def publish(self, places: Sequence[Place], wait_s: float | None) -> int:
        """Make filled reservations visible, then queue each for the lower tiers and release it.

        Returns how many got that far: it stops at one that a slow tier has no room for within `wait_s`.
        With None it neither waits nor stops, and such a tier goes without.
        """

    @abstractmethod
    def release(self, places: Sequence[Place]) -> None: ...

    @abstractmethod
    def close(self) -> None: ...


class LocalVisit(Visit):
    def __init__(
        self, storage: Storage, spaces: Sequence[KeySpace], hashes: Sequence[bytes], stamp_ns: int
    ) -> None:
        self.pool_bytes = storage.pool.size_bytes
        self._storage = storage
        self._pool = storage.pool
        self._items = {
            (group, chunk): Item(space, space.key(link), Recency(stamp_ns, chunk))
            for chunk, link in enumerate(hashes)
            for group, space in enumerate(spaces)
        }
        self._leases: dict[Place, Entry] = {}
        self._unfilled: set[Place] = set()
        self._found_in_memory: set[Place] = set()
        self._all_written = any(tier.writable for tier in storage.tiers)
        storage.keep(list(self._items.values()))

    def lease(self, places: Sequence[Place]) -> list[int | None]:
        entries = (self._hold(place, self._pool.lease(self._unheld(place).key)) for place in places)
        return [entry.offset if entry else None for entry in entries]

    def fetch(self, place: Place, wait_s: float) -> bool:
        item = self._unheld(place)
        size_bytes = item.space.record_bytes
        reserved = self._pool.reserve(item.key, size_bytes, item.recency, spare_own=False, wait_s=wait_s)
        if isinstance(reserved, str):
            return False
        entry, fresh = reserved
        self._hold(place, entry)
        if fresh:
            self._storage.fetch(item, entry)
        elif entry.source is not None:
            self._found_in_memory.add(place)
        return True

    def await_fetch(self, place: Place, timeout_s: float) -> Fetched:
        entry = self._leases[place]
        if not self._pool.wait_settled(entry, timeout_s):
            self._storage.give_up(entry)
        if entry.source is None:
            return Fetched(None, entry.failure or "timeout")
        return Fetched(entry.offset, MEMORY if place in self._found_in_memory else entry.source)

    def reserve(self, places: Sequence[Place], most_bytes: int, wait_s: float) -> Reserved:
        offsets: list[int | None] = []
        for place in places:
            item, spare_own = self._unheld(place), not self._all_written
            size_bytes = item.space.record_bytes
            reserved = self._pool.reserve(
                item.key, size_bytes, item.recency, spare_own=spare_own, wait_s=wait_s
            )
            if isinstance(reserved, str):
                return Reserved(offsets, reserved)
            entry, fresh = reserved
            offsets.append(entry.offset if fresh else None)
            if not fresh:
                self._pool.release(entry)
                continue
            self._hold(place, entry)
            self._unfilled.add(place)
            wait_s, most_bytes = 0, most_bytes - size_bytes
            if most_bytes <= 0:
                break
        return Reserved(offsets, None)

    def publish(self, places: Sequence[Place], wait_s: float | None) -> int:
        for place in self._unfilled.intersection(places):
            self._unfilled.remove(place)
            self._pool.settle(self._leases[place], source=MEMORY)
        for count, place in enumerate(places):
            entry = self._leases[place]
            # Once a tier has missed a record, the later ones would not hit there either.
            if wait_s is not None and self._all_written and not self._storage.await_writers(entry, wait_s):
                return count
            self._all_written &= entry.source is not None and self._storage.write_behind(
                self._items[place], entry
            )
            self.release([place])
        return len(places)

    def release(self, places: Sequence[Place]) -> None:
        for place in places:
            entry = self._leases.pop(place)
            if place in self._unfilled:
                self._unfilled.remove(place)
                self._pool.settle(entry, failure="missing")
            self._pool.release(entry)

    def close(self) -> None:
        self.release(list(self._leases))

    def offset_to_copy(self, place: Place, *, filling: bool) -> int:
        """For a copy made on the visitor's behalf: of a reservation to fill, or else of a whole record."""
        entry = self._leases[place]
        if not (place in self._unfilled if filling else entry.source is not None):
            raise ValueError(f"record {place} is {'not reserved' if filling else 'not loaded'}")
        return entry.offset

    def abandon(self) -> list[Entry]:
        """End the visit of a process that is gone. The caller releases the slots that it was filling."""
        filling = [self._leases[place] for place in self._unfilled]
        for entry in filling:
            self._pool.share(entry)
        self.close()
        return filling

    def _unheld(self, place: Place) -> Item:
        if place in self._leases:
            raise ValueError(f"record {place} is already held")
        return self._items[place]

    def _hold(self, place: Place, entry: Entry | None) -> Entry | None:
        if entry is not None:
            self._leases[place] = entry
            if entry.size_bytes != self._items[place].space.record_bytes:
                raise ValueError(
                    f"record {place} has {entry.size_bytes} bytes, which its space does not match"
                )
        return entry
