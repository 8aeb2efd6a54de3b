"""Brings records from the tiers into the pool, on each tier's own threads, and verifies them."""

import logging
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial

from kvhal.format import record as record_format
from kvhal.stats import Stats
from kvhal.store.interface import MEMORY, Failure
from kvhal.store.pool import Pool, Record, Slot
from kvhal.store.write_behind import WriteBehind
from kvhal.tiers.tier import AbandonedReadError

log = logging.getLogger(__name__)


@dataclass(eq=False, slots=True)
class Fetch:
    """One record on its way into a slot. Reads that want the same record share it."""

    record: Record
    slot: Slot
    level: int = 0
    """The position of the tier that is being asked."""
    source: str | None = None
    """The tier that had the record, once it is verified and published."""
    failure: Failure | None = None
    """Why the slot will not be filled."""
    awaited: bool = False
    """Whether its success wakes a reader. Readers wait for the last of several, not for each."""

    @property
    def ended(self) -> bool:
        return self.source is not None or self.failure is not None


class Fetcher:
    """Hold the pool's lock for every public call."""

    def __init__(self, pool: Pool, queues: Sequence[WriteBehind], stats: Stats) -> None:
        self._pool, self._queues, self._stats = pool, queues, stats
        self._running: dict[bytes, Fetch] = {}
        self.withheld: Callable[[bytes], bool] | None = None
        """The keys that are being cleared. No read of one starts, so that no tier refills another."""

    def next_level(self, key: bytes, level: int, failure: Failure) -> int | Failure:
        """The first tier from `level` on that is worth asking, or else why the record cannot be had."""
        if self._pool.closed or (self.withheld is not None and self.withheld(key)):
            return failure
        for candidate in range(level, len(self._queues)):
            tier = self._queues[candidate].tier
            if tier.readable and not tier.health.hangs_on(key):
                return candidate
            failure = "tier_error" if failure == "missing" else failure
        return failure

    def join(self, record: Record) -> Fetch | None:
        """The record if memory has it or it is on its way, with a pin on its slot."""
        if (slot := self._pool.pin(record)) is not None:
            return Fetch(record, slot, source=MEMORY)
        fetch = self._running.get(record.key)
        if fetch is None or not fetch.slot.pins or fetch.slot.size_bytes != record.size_bytes:
            return None
        fetch.slot.pins += 1
        fetch.record = max(fetch.record, record, key=lambda use: use.recency.rank)
        return fetch

    def start(self, record: Record, slot: Slot, level: int) -> Fetch:
        fetch = self._running[record.key] = Fetch(record, slot)
        self._queue(fetch, level, "missing")
        return fetch

    def abandon_if_stalled(self, fetch: Fetch) -> None:
        """A read that has begun keeps its own pin, so that its late bytes land where nobody looks."""
        if not fetch.ended:
            health = self._queues[fetch.level].tier.health
            if health.stalled or health.hangs_on(fetch.record.key):
                self._end(fetch, None, "timeout")

    def _queue(self, fetch: Fetch, level: int, failure: Failure) -> None:
        fetch.level = level
        self._queues[level].tier.readers.run(partial(self._read, fetch, failure))

    def _end(self, fetch: Fetch, source: str | None, failure: Failure | None) -> None:
        fetch.source, fetch.failure = source, failure
        if self._running.get(fetch.record.key) is fetch:
            del self._running[fetch.record.key]
        if fetch.awaited or failure:
            self._pool.lock.notify_all()

    # The methods below run on a tier's threads.

    def _read(self, fetch: Fetch, earlier_failure: Failure) -> None:
        with self._pool.lock:
            if fetch.ended or fetch.slot.withdrawn or not fetch.slot.pins or self._pool.closed:
                self._end(fetch, None, fetch.failure or "missing")
                return
            fetch.slot.pins += 1
        queue = self._queues[fetch.level]
        failure: Failure | None = "tier_error"
        try:
            if queue.tier.readable:
                failure = self._read_and_verify(queue, fetch.record, self._pool.view(fetch.slot))
        except AbandonedReadError:
            with self._pool.lock:
                fetch.slot.pins += 1  # For good. No farther tier may fill the slot either.
                self._end(fetch, None, fetch.failure or "timeout")
        finally:
            with self._pool.lock:
                if not fetch.ended:
                    self._conclude(fetch, earlier_failure if failure == "missing" else failure)
                self._pool.unpin([fetch.slot])

    def _read_and_verify(self, queue: WriteBehind, record: Record, view: memoryview) -> Failure | None:
        tier = queue.tier
        try:
            if (size_bytes := tier.read(record.key, view)) is None:
                return "missing"
        except AbandonedReadError:
            raise
        except Exception as error:  # noqa: BLE001 - the guard has logged and counted it
            if tier.tier.blames_record(error):
                self._delete(queue, record)
            return "tier_error"
        try:
            if size_bytes != len(view):
                raise record_format.CorruptRecordError(f"it has {size_bytes} bytes, not {len(view)}")
            record_format.verify(view, record.key, record.space.payload_bytes)
        except record_format.CorruptRecordError as error:
            log.warning("Dropping record %s from the %s tier: %s", record.key.hex(), tier.name, error)
            self._stats.add(f"corrupt_records.{tier.name}")
            self._delete(queue, record)
            return "corrupt"
        self._stats.add(f"read_bytes.{tier.name}", len(view))
        return None

    def _delete(self, queue: WriteBehind, record: Record) -> None:
        with self._pool.lock:
            queue.delete(record.key)

    def _conclude(self, fetch: Fetch, failure: Failure | None) -> None:
        record, slot, name = fetch.record, fetch.slot, self._queues[fetch.level].tier.name
        if slot.withdrawn:
            self._end(fetch, None, "missing")
        elif failure is None:
            slot.sealed = True
            self._pool.publish(slot, record.recency.rank)
            self._pool.emit(name, record.key, True)
            self._end(fetch, name, None)
            for nearer in self._queues[: fetch.level]:
                # Only while such writes hold a quarter of the pool at most, so no restore waits for them.
                if (
                    nearer.tier.writable
                    and nearer.backlog_bytes + slot.size_bytes <= self._pool.size_bytes // 4
                ):
                    nearer.put(record, slot)
        elif isinstance(level := self.next_level(record.key, fetch.level + 1, failure), int):
            self._queue(fetch, level, failure)
        else:
            self._end(fetch, None, level)
