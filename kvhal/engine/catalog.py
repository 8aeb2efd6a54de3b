"""The records that are in memory: where each lies, and which goes next.

There may be millions, so their figures are columns of plain numbers and not an object each. That halves the
memory, and leaves the garbage collector nothing to walk.
"""

import heapq
from array import array
from collections.abc import Container, Iterable, Iterator

_ROW_BITS = 32
_ROW = (1 << _ROW_BITS) - 1


class Catalog:
    """A record's ticket is its rank when it was last queued, and below that its row in the columns."""

    def __init__(self) -> None:
        self._tickets: dict[bytes, int] = {}
        # At most one ticket for a record. Ranks only rise, so an outdated one is put right when it surfaces.
        self._queue: list[int] = []
        self._keys: list[bytes] = []
        self._offsets, self._sizes, self._ranks = array("q"), array("q"), array("q")
        self._queued = bytearray()
        self._spare_rows = array("q")

    def __iter__(self) -> Iterator[bytes]:
        return iter(self._tickets)

    def holds(self, keys: Iterable[bytes]) -> list[bool]:
        return list(map(self._tickets.__contains__, keys))

    def place(self, key: bytes) -> tuple[int, int] | None:
        """The record's offset and size."""
        if (ticket := self._tickets.get(key)) is None:
            return None
        return self._offsets[ticket & _ROW], self._sizes[ticket & _ROW]

    def add(self, key: bytes, offset: int, size_bytes: int, rank: int) -> None:
        """It cannot be a victim until it is queued."""
        if self._spare_rows:
            row = self._spare_rows.pop()
        else:
            row = len(self._keys)
            self._keys.append(key)
            for column in (self._offsets, self._sizes, self._ranks, self._queued):
                column.append(0)
        self._keys[row], self._offsets[row], self._sizes[row] = key, offset, size_bytes
        self._ranks[row], self._queued[row], self._tickets[key] = rank, False, row

    def raise_rank(self, key: bytes, rank: int) -> bool:
        """False if there is no such record."""
        if (ticket := self._tickets.get(key)) is not None and rank > self._ranks[ticket & _ROW]:
            self._ranks[ticket & _ROW] = rank
        return ticket is not None

    def queue(self, key: bytes) -> None:
        if not self._queued[row := self._tickets[key] & _ROW]:
            self._queued[row] = True
            heapq.heappush(self._queue, self._new_ticket(row))

    def next_victim(self, in_use: Container[bytes]) -> tuple[bytes, int] | None:
        """The key and rank of the lowest. Records in use that it passes must be queued again."""
        while self._queue:
            rank, row = self._queue[0] >> _ROW_BITS, self._queue[0] & _ROW
            if self._keys[row] in in_use:
                self._queued[row] = False
                heapq.heappop(self._queue)
            elif rank != self._ranks[row]:
                heapq.heapreplace(self._queue, self._new_ticket(row))
            else:
                return self._keys[row], rank
        return None

    def remove_victim(self) -> tuple[int, int]:
        """The one that `next_victim` has just named. Returns its offset and size."""
        return self._remove(self._keys[heapq.heappop(self._queue) & _ROW])

    def remove(self, keys: Iterable[bytes]) -> list[tuple[int, int]]:
        """It walks the whole queue."""
        places = [self._remove(key) for key in keys]
        self._queue = [ticket for ticket in self._queue if self._queued[ticket & _ROW]]
        heapq.heapify(self._queue)
        return places

    def _new_ticket(self, row: int) -> int:
        ticket = self._tickets[self._keys[row]] = self._ranks[row] << _ROW_BITS | row
        return ticket

    def _remove(self, key: bytes) -> tuple[int, int]:
        row = self._tickets.pop(key) & _ROW
        self._keys[row], self._queued[row] = b"", False
        self._spare_rows.append(row)
        return self._offsets[row], self._sizes[row]
