"""Hands out byte ranges of the host pool."""

from array import array
from collections.abc import Iterator
from itertools import islice

_END = -1


class Allocator:
    """Best fit, joining free neighbours. Records come in few sizes, so there are few sizes of hole.

    The pool is a list of extents in address order. There may be millions, so an extent is a row in columns of
    plain numbers, which leave the garbage collector nothing to walk.
    """

    def __init__(self, size_bytes: int) -> None:
        self.free_bytes = 0
        self.offsets, self.sizes = array("q", [0]), array("q", [size_bytes])
        self._before, self._after = array("i", [_END]), array("i", [_END])
        self._spare_rows = array("i")
        self._holes: dict[int, set[int]] = {}
        """The rows that are free, by their size."""
        self._add_hole(0)

    def take(self, size_bytes: int) -> int | None:
        """The row of a new extent, or None if no hole is large enough."""
        if size_bytes > self.free_bytes:
            return None
        hole_bytes = min((size for size in self._holes if size >= size_bytes), default=None)
        if hole_bytes is None:
            return None
        self.take_hole(row := self._holes[hole_bytes].pop())
        if hole_bytes > size_bytes:
            rest = self._spare_rows.pop() if self._spare_rows else self._new_row()
            self.offsets[rest], self.sizes[rest] = self.offsets[row] + size_bytes, hole_bytes - size_bytes
            self.sizes[row] = size_bytes
            self._link(rest, self._after[row])
            self._link(row, rest)
            self._add_hole(rest)
        return row

    def take_hole(self, row: int) -> None:
        rows = self._holes[self.sizes[row]]
        rows.discard(row)
        if not rows:
            del self._holes[self.sizes[row]]
        self.free_bytes -= self.sizes[row]

    def free(self, row: int) -> None:
        if self.is_hole(after := self._after[row]):
            self.take_hole(after)
            self._join(row, after)
        if self.is_hole(before := self._before[row]):
            self.take_hole(before)
            self._join(before, row)
            row = before
        self._add_hole(row)

    def is_hole(self, row: int) -> bool:
        return row != _END and row in self._holes.get(self.sizes[row], ())

    def largest_holes(self, count: int) -> list[int]:
        by_size = (row for size in sorted(self._holes, reverse=True) for row in self._holes[size])
        return list(islice(by_size, count))

    def rows_from(self, row: int = 0) -> Iterator[int]:
        """In address order. Row 0 is always the pool's first extent."""
        while row != _END:
            yield row
            row = self._after[row]

    def _add_hole(self, row: int) -> None:
        self._holes.setdefault(self.sizes[row], set()).add(row)
        self.free_bytes += self.sizes[row]

    def _new_row(self) -> int:
        for column in (self.offsets, self.sizes, self._before, self._after):
            column.append(0)
        return len(self.offsets) - 1

    def _link(self, first: int, second: int) -> None:
        self._after[first] = second
        if second != _END:
            self._before[second] = first

    def _join(self, first: int, second: int) -> None:
        self.sizes[first] += self.sizes[second]
        self._link(first, self._after[second])
        self._spare_rows.append(second)
