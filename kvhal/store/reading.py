"""One `Store.read`: the records in memory first, then the others through a window of fetches."""

import time
from collections import deque
from collections.abc import Sequence

from kvhal.store.fetch import Fetch, Fetcher
from kvhal.store.interface import WAIT_S, Leases, StoreError
from kvhal.store.leases import LocalLease, Quota
from kvhal.store.pool import Record, Slot
from kvhal.tiers.guard import READS_AT_ONCE

# The window starts at this many records. While they arrive it grows, up to the limits below, so that small
# records move in large leases and yet a prompt that is gone evicts little.
FIRST_WINDOW = 2 * READS_AT_ONCE
_LARGEST_WINDOW = 256
_LARGEST_WINDOW_BYTES = 16 << 20
# A lease waits for its records to add up to this, or to half of the window.
_LEASE_BYTES = 4 << 20


class Reading:
    def __init__(
        self, records: Sequence[Record], quota: Quota, fetcher: Fetcher, timeout_s: float, held_together: bool
    ) -> None:
        self._records, self._quota, self._fetcher, self._timeout_s = records, quota, fetcher, timeout_s
        self._pool, self._held_together = quota.pool, held_together
        self._unseen = deque(range(len(records)))
        self._unfetched: deque[int] = deque()
        """The records that memory lacked."""
        self._window: deque[tuple[int, Fetch]] = deque()
        self._window_bytes = 0
        self._delivered = 0
        self._restarts = 0
        self._first_sources: dict[int, str] = {}
        """Where records came from before a restart, after which they are found in memory."""
        self._moved_at = time.monotonic()

    def leases(self) -> Leases:
        try:
            while self._unseen or self._unfetched or self._window:
                with self._pool.lock:
                    if self._pool.closed:
                        raise StoreError("tier_error")
                    # Memory goes first, as streaming the other records through the pool might evict it.
                    lease = self._from_memory() if self._unseen else self._from_tiers()
                if lease is not None:
                    yield lease
        finally:
            with self._pool.lock:
                self._drop_window()

    def _from_memory(self) -> LocalLease | None:
        lease = LocalLease(self._quota)
        while self._unseen and self._quota.allows((record := self._records[self._unseen[0]]).size_bytes):
            if (slot := self._pool.pin(record)) is None:
                self._unfetched.append(self._unseen.popleft())
            else:
                self._quota.charge(slot.size_bytes)
                lease.add(self._unseen.popleft(), slot)
        if self._unseen and not lease.slots and self._held_together:
            raise StoreError("no_room")
        return lease if lease.slots or self._unseen else None

    def _from_tiers(self) -> LocalLease:
        lease = LocalLease(self._quota)
        self._widen()
        if not self._window:
            if self._quota.held_bytes and not self._held_together:  # The caller can make room.
                self._moved_at = time.monotonic()
            elif self._quota.held_bytes or time.monotonic() - self._moved_at >= self._timeout_s:
                raise StoreError("no_room")
            else:
                self._pool.lock.wait(WAIT_S)
            return lease
        if not self._pool.lock.wait_for(self._lease_is_ready, WAIT_S):
            for _, fetch in self._window:
                self._fetcher.abandon_if_stalled(fetch)
        while self._window and (source := self._window[0][1].source) is not None:
            index, fetch = self._window.popleft()
            self._window_bytes -= fetch.slot.size_bytes
            lease.add(index, fetch.slot, self._first_sources.pop(index, source))
        self._delivered += len(lease.slots)
        self._moved_at = time.monotonic()
        if not lease.slots and (failure := (fetch := self._window[0][1]).failure) is not None:
            # A stalled tier may still write to these slots, so the next tier gets new ones.
            farther = self._fetcher.next_level(fetch.record.key, fetch.level + 1, failure)
            if failure != "timeout" or not isinstance(farther, int) or self._restarts >= farther:
                raise StoreError(failure)
            self._restarts += 1
            self._first_sources = {i: f.source for i, f in self._window if f.source} | self._first_sources
            self._unfetched.extendleft(index for index, _ in reversed(self._window))
            self._drop_window()
        return lease

    def _widen(self) -> None:
        """Start fetches, as far as the window, the quota and the pool allow."""
        most = min(FIRST_WINDOW + self._delivered, _LARGEST_WINDOW)
        while self._unfetched and len(self._window) < most:
            record = self._records[self._unfetched[0]]
            wide = len(self._window) >= FIRST_WINDOW and self._window_bytes >= _LARGEST_WINDOW_BYTES
            if wide or not self._quota.allows(record.size_bytes):
                return
            if (fetch := self._fetcher.join(record)) is None:
                level = self._fetcher.next_level(record.key, 0, "missing")
                slot = self._pool.allocate(record, spare_own=False) if isinstance(level, int) else None
                if slot == "busy" or (self._window and not isinstance(slot, Slot)):
                    return
                if not isinstance(level, int) or not isinstance(slot, Slot):
                    raise StoreError("no_room" if isinstance(level, int) else level)
                fetch = self._fetcher.start(record, slot, level)
            self._quota.charge(record.size_bytes)
            self._window.append((self._unfetched.popleft(), fetch))
            self._window_bytes += record.size_bytes

    def _lease_is_ready(self) -> bool:
        """If it is not, the last fetch that it lacks is asked to wake this thread."""
        last, size_bytes = None, 0
        for position, (_, fetch) in enumerate(self._window):
            if fetch.failure or size_bytes >= _LEASE_BYTES or 2 * position >= len(self._window):
                break
            size_bytes += fetch.slot.size_bytes
            last = last if fetch.ended else fetch
        if last is not None:
            last.awaited = True
        return last is None

    def _drop_window(self) -> None:
        self._quota.unpin([fetch.slot for _, fetch in self._window])
        self._window.clear()
        self._window_bytes = 0
