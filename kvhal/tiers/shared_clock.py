"""Keeps new records ahead of old ones in a tier that was written by a clock that ran ahead of this one."""

from kvhal.tiers.tier import Recency

# More than a save waits in a queue, or processes would push each other's clocks ahead for ever.
_TOLERANCE_NS = 10 * 10**9
_MOST_CHUNKS = 10**6


class SharedClock:
    def __init__(self) -> None:
        self._stored_rank = self._newest_stamp_ns = self._offset_ns = 0

    def observe(self, stored_rank: int) -> None:
        self._stored_rank = max(self._stored_rank, stored_rank)

    def adjust(self, recency: Recency) -> Recency:
        """Moves this process's stamps past the ranks that it has observed."""
        self._newest_stamp_ns = max(self._newest_stamp_ns, recency.stamp_ns)
        if (lag_ns := self._stored_rank - self._newest_stamp_ns) > self._offset_ns + _TOLERANCE_NS:
            self._offset_ns = lag_ns + _MOST_CHUNKS
        return Recency(recency.stamp_ns + self._offset_ns, recency.chunk)
