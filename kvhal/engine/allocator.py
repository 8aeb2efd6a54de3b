"""Hands out byte ranges of the host pool."""


class Allocator:
    """Best fit, joining free neighbours. Records come in few sizes, so there are few sizes of hole."""

    def __init__(self, size_bytes: int) -> None:
        self._size_at: dict[int, int] = {}
        self._start_before: dict[int, int] = {}
        self._starts_by_size: dict[int, set[int]] = {}
        self._add(0, size_bytes)

    def take(self, size_bytes: int) -> int | None:
        """The offset of a range, or None if no hole is large enough."""
        hole = min((size for size in self._starts_by_size if size >= size_bytes), default=None)
        if hole is None:
            return None
        start = self._starts_by_size[hole].pop()
        self._remove(start)
        if hole > size_bytes:
            self._add(start + size_bytes, hole - size_bytes)
        return start

    def give_back(self, start: int, size_bytes: int) -> None:
        if start + size_bytes in self._size_at:
            size_bytes += self._remove(start + size_bytes)
        if start in self._start_before:
            start = self._start_before[start]
            size_bytes += self._remove(start)
        self._add(start, size_bytes)

    def _add(self, start: int, size_bytes: int) -> None:
        self._size_at[start] = size_bytes
        self._start_before[start + size_bytes] = start
        self._starts_by_size.setdefault(size_bytes, set()).add(start)

    def _remove(self, start: int) -> int:
        size_bytes = self._size_at.pop(start)
        del self._start_before[start + size_bytes]
        starts = self._starts_by_size[size_bytes]
        starts.discard(start)
        if not starts:
            del self._starts_by_size[size_bytes]
        return size_bytes
