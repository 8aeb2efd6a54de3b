"""The records that are in memory: which of the allocator's rows holds each, and which is evicted next."""

import heapq
from array import array
from collections.abc import Container, Iterable, Iterator

_ROW_BITS = 32
_ROW = (1 << _ROW_BITS) - 1


class Index:
    """A record's ticket is one integer: its rank when it was last queued, and below that its row."""

    def __init__(self) -> None:
        self._tickets: dict[bytes, int] = {}
        # A heap. Ranks only rise, so a ticket that is out of date is put right when it surfaces.
        self._queue: list[int] = []
        self.keys: list[bytes] = []
        self.ranks = array("q")
        """Eviction ranks, by row like `keys`. The lowest goes first."""
        self._queued = bytearray()

    def __iter__(self) -> Iterator[bytes]:
        return iter(self._tickets)

    def holds(self, keys: Iterable[bytes]) -> list[bool]:
        return list(map(self._tickets.__contains__, keys))

    def row_of(self, key: bytes) -> int | None:
        return None if (ticket := self._tickets.get(key)) is None else ticket & _ROW

    def add(self, key: bytes, row: int, rank: int) -> None:
        """The record cannot be a victim until it is queued."""
        while len(self.keys) <= row:
            self.keys.append(b"")
            self.ranks.append(0)
            self._queued.append(False)
        self.keys[row], self.ranks[row], self._tickets[key] = key, rank, row

    def remove(self, row: int) -> None:
        del self._tickets[self.keys[row]]
        self.keys[row], self._queued[row] = b"", False
        if len(self._queue) > 2 * len(self._tickets) + 64:  # Most tickets are of records that have gone.
            self._queue = sorted(filter(self._is_current, set(self._queue)))

    def raise_rank(self, key: bytes, rank: int) -> bool:
        """False if there is no such record."""
        if (ticket := self._tickets.get(key)) is not None and rank > self.ranks[ticket & _ROW]:
            self.ranks[ticket & _ROW] = rank
        return ticket is not None

    def remove_victim(self, row: int) -> bytes:
        """As `remove`, for the row that `next_victim` has just given. Returns its key."""
        heapq.heappop(self._queue)
        del self._tickets[key := self.keys[row]]
        self.keys[row], self._queued[row] = b"", False
        return key

    def queue(self, row: int) -> None:
        if not self._queued[row]:
            self._queued[row] = True
            heapq.heappush(self._queue, self._new_ticket(row))

    def next_victim(self, in_use: Container[int]) -> int | None:
        """The row with the lowest rank. Rows in use that it passes must be queued again."""
        while self._queue:
            rank, row = (ticket := self._queue[0]) >> _ROW_BITS, ticket & _ROW
            if not self._is_current(ticket):
                heapq.heappop(self._queue)
            elif row in in_use:
                self._queued[row] = False
            elif rank != self.ranks[row]:
                heapq.heapreplace(self._queue, self._new_ticket(row))
            else:
                return row
        return None

    def _is_current(self, ticket: int) -> bool:
        return bool(self._queued[row := ticket & _ROW]) and self._tickets[self.keys[row]] == ticket

    def _new_ticket(self, row: int) -> int:
        ticket = self._tickets[self.keys[row]] = self.ranks[row] << _ROW_BITS | row
        return ticket
