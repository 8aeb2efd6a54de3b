"""The `Store` that owns a pool and its tiers. The sidecar is this one, behind a socket."""

import contextlib
import logging
from collections import Counter
from collections.abc import Callable, Iterator, Sequence

from kvhal.config import Settings
from kvhal.stats import Stats
from kvhal.store.clock import Clock
from kvhal.store.fetch import Fetcher
from kvhal.store.interface import Batch, Leases, OnChange, Store, locate
from kvhal.store.leases import Client, Quota
from kvhal.store.pool import Pool, Record, Slot
from kvhal.store.reading import Reading
from kvhal.store.write_behind import WriteBehind
from kvhal.store.writing import Writing
from kvhal.tiers.guard import GuardedTier, open_tiers

log = logging.getLogger(__name__)


class LocalStore(Store):
    """`read` and `write` take the `Client` that they count against. By default it is this process."""

    def __init__(
        self, memory: memoryview, tiers: Sequence[GuardedTier], timeout_s: float, stats: Stats
    ) -> None:
        self.pool = Pool(memory)
        self.tiers = tiers
        self.stats = stats
        self.queues = [WriteBehind(tier, self.pool, stats) for tier in tiers]
        self._timeout_s = timeout_s
        self._fetcher = Fetcher(self.pool, self.queues, stats)
        self._clock = Clock()
        self._own_client = Client()
        self._filling: dict[bytes, Slot] = {}
        self._paused: dict[Reading, None] = {}
        for tier in tiers:
            tier.on_tick.append(self._tick)

    @classmethod
    def open(cls, memory: memoryview, settings: Settings, stats: Stats) -> "LocalStore":
        return cls(memory, open_tiers(settings, stats, prepare=True, pool=memory), settings.timeout, stats)

    @property
    def pool_bytes(self) -> int:
        return self.pool.size_bytes

    def locate(self, keys: Sequence[bytes]) -> list[str | None]:
        with self.pool.lock:
            in_memory = self.pool.index.holds(keys)
        return locate(keys, in_memory, [tier.locate for tier in self.tiers])

    def read(self, batch: Batch, client: Client | None = None) -> Leases:
        quota = Quota(self.pool, client or self._own_client)
        with self.pool.lock:
            records = self._use(batch)
        return Reading(records, quota, self._fetcher, self._timeout_s, batch.held_together).leases(
            self._paused
        )

    def write(self, batch: Batch, hurry: Callable[[], bool], client: Client | None = None) -> Leases:
        quota = Quota(self.pool, client or self._own_client)
        with self.pool.lock:
            return Writing(self._use(batch), quota, self.queues, self._filling, self._timeout_s).leases(hurry)

    def watch(self, on_change: OnChange) -> None:
        self.pool.listeners.append(on_change)

    def figures(self) -> Counter[str]:
        figures, pool = self.stats.snapshot(), self.pool
        figures["evicted_records"], figures["pool_bytes"] = pool.evictions, pool.size_bytes
        figures["pool_used_bytes"], figures["pool_leased_bytes"] = pool.used_bytes, pool.pinned_bytes
        for tier in self.tiers:
            figures[f"tier_healthy.{tier.name}"] = int(tier.health.healthy)
        return figures

    def flush(self) -> bool:
        return all([queue.flush() for queue in self.queues])  # noqa: C419 - wait for each

    def close(self) -> bool:
        with self.pool.lock:
            self.pool.closed = True
            self.pool.lock.notify_all()
        if not self.flush():
            log.warning("Closing with records unwritten: a tier made no progress for %g s", self._timeout_s)
        with self.pool.lock:
            for queue in self.queues:
                queue.close()
            self._fetcher.collect()
            unused = not self.pool.pinned_bytes
        for tier in self.tiers:
            tier.close()
        return unused

    @contextlib.contextmanager
    def withholding(self, covers: Callable[[bytes], bool]) -> Iterator[None]:
        """Meanwhile no read of those keys starts, so a tier that is being cleared refills no other."""
        self._fetcher.withheld = covers
        try:
            yield
        finally:
            self._fetcher.withheld = None

    def clear_memory(self, covers: Callable[[bytes], bool]) -> int:
        with self.pool.lock:
            return self.pool.clear(covers)

    def _tick(self) -> None:
        with self.pool.lock:
            self._fetcher.time_native_reads()
            for reading in list(self._paused):
                reading.give_up_borrowed_room()

    def _use(self, batch: Batch) -> list[Record]:
        """Mark the whole prompt as used, in memory and in each tier. Returns the records to move."""
        stamp_ns, groups = self._clock.stamp_ns(batch), len(batch.spaces)
        if any(group >= groups or chunk >= len(batch.hashes) for group, chunk in batch.records):
            raise ValueError("a record is outside its prompt")
        # A prompt that is stored step by step would otherwise be marked from its start on every step.
        first = min([self._clock.repeated_chunks(batch), *(chunk for _, chunk in batch.records)])
        sized = [(space, space.record_bytes, space.payload_bytes) for space in batch.spaces]
        prompt = [
            Record(space.digest + link, size_bytes, payload_bytes, stamp_ns, stamp_ns - chunk, space)
            for chunk, link in enumerate(batch.hashes[first:], first)
            for space, size_bytes, payload_bytes in sized
        ]
        in_memory = [self.pool.index.raise_rank(record.key, record.rank) for record in prompt]
        for queue in self.queues:
            queue.touch(prompt, in_memory)
        return [prompt[(chunk - first) * groups + group] for group, chunk in batch.records]
