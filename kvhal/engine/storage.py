"""Records by key, in the host pool and the tiers below it. Nothing here touches a device."""

import contextlib
import logging
import threading
from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from functools import partial
from typing import NamedTuple

from kvhal.config import Settings
from kvhal.engine.lookup import MEMORY, locate
from kvhal.engine.pool import Entry, Pool
from kvhal.format import record
from kvhal.format.space import KeySpace
from kvhal.stats import Stats
from kvhal.tiers.guard import GuardedTier, TierDownError, open_tiers
from kvhal.tiers.tier import Recency

log = logging.getLogger(__name__)

# Touches and deletions take no pool room, so their queue needs a bound of its own.
_MOST_QUEUED_CHORES = 4096


class Item(NamedTuple):
    """One record, as one request uses it."""

    space: KeySpace
    key: bytes
    recency: Recency


class Storage:
    def __init__(self, memory: memoryview, tiers: Sequence[GuardedTier], stats: Stats) -> None:
        self.pool = Pool(len(memory))
        self.tiers = tiers
        self._memory = memory
        self.stats = stats
        self._changed = threading.Condition()
        self._unwritten_bytes = dict.fromkeys(tiers, 0)
        self._being_read: dict[bytes, tuple[GuardedTier, Entry]] = {}
        self._on_change: Callable[[str, bytes, bool], None] = lambda _tier, _key, _held: None
        self._withheld: Callable[[bytes], bool] | None = None

    @classmethod
    def open(cls, memory: memoryview, settings: Settings, stats: Stats) -> "Storage":
        tiers = open_tiers(settings, stats)
        with contextlib.ExitStack() as undo:
            for tier in tiers:
                undo.callback(tier.close)
            for tier in tiers:
                tier.tier.use_pool(memory)
                tier.prepare()
            undo.pop_all()
        return cls(memory, tiers, stats)

    def figures(self) -> Counter[str]:
        figures, pool = self.stats.snapshot(), self.pool
        figures.update(evicted_records=pool.evictions, pool_bytes=pool.size_bytes)
        figures.update(pool_used_bytes=pool.used_bytes, pool_leased_bytes=pool.leased_bytes)
        figures.update({f"tier_healthy.{tier.name}": int(tier.healthy) for tier in self.tiers})
        return figures

    def close(self, patience_s: float) -> bool:
        """False if a tier stalled with records unwritten; it may then still read the pool."""
        if not (written := self.flush(patience_s)):
            log.warning("Closing with records unwritten: a tier made no progress for %g s", patience_s)
        for tier in self.tiers:
            tier.close()
        return written

    def watch(self, on_change: Callable[[str, bytes, bool], None]) -> None:
        """Have `on_change(tier, key, held)` told, on any thread, of what is seen to arrive or leave."""
        self._on_change = on_change
        self.pool.on_change = partial(on_change, MEMORY)
        for tier in self.tiers:
            tier.tier.on_removed = partial(lambda name, key: on_change(name, key, False), tier.name)

    def locate(self, keys: Sequence[bytes], timeout_s: float | None = None) -> list[str | None]:
        return locate(
            keys, self.pool.holds(keys), [partial(tier.locate, timeout_s=timeout_s) for tier in self.tiers]
        )

    def keep(self, items: Sequence[Item]) -> None:
        """Mark records as used everywhere, and give a tier those that it lacks and memory still has."""
        uses = [(item.key, item.recency) for item in items]
        self.pool.touch(uses)
        # Judged now: a record that arrives later is queued for the tiers by whoever brings it.
        held = self.pool.holds(key for key, _ in uses)
        for tier in self.tiers:
            if tier.writer.unfinished < _MOST_QUEUED_CHORES:
                tier.writer.submit(partial(self._touch_and_refill, tier, items, held))

    def await_writers(self, entry: Entry, wait_s: float) -> bool:
        """Whether every tier that works has room in its queue for the entry, within `wait_s`."""
        tiers = [tier for tier in self.tiers if tier.worth_waiting_for]
        with self._changed:
            return self._changed.wait_for(lambda: all(self._has_room(tier, entry) for tier in tiers), wait_s)

    def write_behind(self, item: Item, entry: Entry) -> bool:
        """Queue a filled entry for each tier. False unless every tier took it."""
        taken = bool(self.tiers)
        for tier in self.tiers:
            if tier.writable and self._claim_room(tier, entry):
                self.pool.share(entry)
                tier.writer.submit(partial(self._write_queued, tier, item, entry))
            else:
                self.stats.add(f"unwritten_records.{tier.name}")
                taken = False
        return taken

    def fetch(self, item: Item, entry: Entry) -> None:
        """Start filling a reserved entry from the nearest tier that has it whole; that settles it.

        The read holds a lease of its own, so one that outlives its deadline writes to bytes nobody uses.
        """
        if item.key in self._being_read:  # An earlier read still hangs: spare the next thread.
            self.pool.settle(entry, failure="timeout")
        else:
            self._try_tier(item, entry, 0, "missing")

    def give_up(self, entry: Entry) -> None:
        """The wait for a fetch ran out. The tier's other reads fail too, so their keys can be stored anew."""
        reads = self._being_read.copy()
        if entry.key in reads:
            stalled, _ = reads[entry.key]
            stalled.report_stall([entry.key])
            for tier, other in reads.values():
                if tier is stalled:
                    self.pool.settle(other, failure="timeout")
        self.pool.settle(entry, failure="timeout")

    def flush(self, patience_s: float) -> bool:
        return all([tier.writer.drain(patience_s) for tier in self.tiers])  # noqa: C419 - wait for each

    @contextlib.contextmanager
    def withholding(self, covers: Callable[[bytes], bool]) -> Iterator[None]:
        """Meanwhile no read of those keys starts, so a tier that is being cleared refills no other."""
        self._withheld = covers
        try:
            yield
        finally:
            self._withheld = None

    def _try_tier(self, item: Item, entry: Entry, index: int, failure: str) -> None:
        withheld = self._withheld
        if index == len(self.tiers) or entry.failure or (withheld is not None and withheld(item.key)):
            self.pool.settle(entry, failure=failure)
        elif not (tier := self.tiers[index]).readable:
            self._try_tier(item, entry, index + 1, "tier_error")
        else:
            self.pool.share(entry)
            self._being_read[item.key] = tier, entry
            tier.readers.submit(lambda: self._read_then_verify(item, entry, index, failure))

    def _read_then_verify(self, item: Item, entry: Entry, index: int, earlier_failure: str) -> None:
        tier = self.tiers[index]
        got: int | str = "tier_error"
        try:
            got = entry.failure or self._read(tier, item, entry)
        finally:
            self._being_read.pop(item.key, None)
            conclude = partial(self._verify_then_settle, item, entry, index, earlier_failure, got)
            try:
                tier.verifiers.submit(conclude)
            except RuntimeError:  # The read has outlived the cache, or no thread can be started.
                conclude()

    def _verify_then_settle(
        self, item: Item, entry: Entry, index: int, earlier_failure: str, got: int | str
    ) -> None:
        tier = self.tiers[index]
        try:
            failure = got if isinstance(got, str) else self._verify(tier, item, entry, got)
            if failure is None:
                self._keep_nearer(item, entry, self.tiers[:index])
                self.pool.settle(entry, source=tier.name)
            else:
                self._try_tier(item, entry, index + 1, earlier_failure if failure == "missing" else failure)
        except Exception:
            self.pool.settle(entry, failure="tier_error")
            raise
        finally:
            self.pool.release(entry)

    def _keep_nearer(self, item: Item, entry: Entry, tiers: Sequence[GuardedTier]) -> None:
        """Only while such writes hold a quarter of the pool at most, so no restore waits for them."""
        for tier in tiers:
            with self._changed:
                cheap = self._unwritten_bytes[tier] + entry.size_bytes <= self.pool.size_bytes // 4
                claimed = cheap and tier.writable and self._claim_room(tier, entry)
            if claimed:
                self.pool.share(entry)
                with contextlib.suppress(RuntimeError):  # The read has outlived the cache.
                    tier.writer.submit(partial(self._write_queued, tier, item, entry))

    def _read(self, tier: GuardedTier, item: Item, entry: Entry) -> int | str:
        """The size of the tier's record, or why there is none."""
        try:
            size_bytes = tier.read(item.key, self._slot(entry))
        except TierDownError:
            return "tier_error"
        except Exception as error:  # noqa: BLE001 - the guard has logged and counted it
            if tier.tier.blames_record(error):
                self._drop(tier, item.key)
            return "tier_error"
        return "missing" if size_bytes is None else size_bytes

    def _verify(self, tier: GuardedTier, item: Item, entry: Entry, size_bytes: int) -> str | None:
        """Returns why not, if the entry does not now hold the whole record."""
        slot = self._slot(entry)
        try:
            if size_bytes != len(slot):
                raise record.CorruptRecordError(f"it has {size_bytes} bytes, not {len(slot)}")
            record.verify(slot, item.key, item.space.payload_bytes)
        except record.CorruptRecordError as error:
            log.warning("Dropping record %s from the %s tier: %s", item.key.hex(), tier.name, error)
            self.stats.add(f"corrupt_records.{tier.name}")
            self._drop(tier, item.key)
            return "corrupt"
        self.stats.add(f"read_bytes.{tier.name}", len(slot))
        self._on_change(tier.name, item.key, True)
        return None

    @staticmethod
    def _drop(tier: GuardedTier, key: bytes) -> None:
        if tier.writer.unfinished < _MOST_QUEUED_CHORES:
            with contextlib.suppress(RuntimeError):  # The read has outlived the cache.
                tier.writer.submit(lambda: tier.delete(key))

    def _has_room(self, tier: GuardedTier, entry: Entry) -> bool:
        """Unwritten records may hold half of the pool, so that a slow tier leaves restores the rest."""
        return self._unwritten_bytes[tier] <= max(self.pool.size_bytes // 2 - entry.size_bytes, 0)

    def _claim_room(self, tier: GuardedTier, entry: Entry) -> bool:
        with self._changed:
            if fits := self._has_room(tier, entry):
                self._unwritten_bytes[tier] += entry.size_bytes
            return fits

    def _write_queued(self, tier: GuardedTier, item: Item, entry: Entry) -> None:
        try:
            self._write(tier, item, entry)
        finally:
            with self._changed:
                self._unwritten_bytes[tier] -= entry.size_bytes
                self._changed.notify_all()

    def _touch_and_refill(self, tier: GuardedTier, items: Sequence[Item], in_memory: Sequence[bool]) -> None:
        in_tier = tier.touch([(item.key, item.recency) for item in items]) or ()
        for item, held, found in zip(items, in_memory, in_tier, strict=False):
            entry = self.pool.lease(item.key) if held and not found else None
            if entry is not None and not self._write(tier, item, entry):
                return

    def _write(self, tier: GuardedTier, item: Item, entry: Entry) -> bool:
        """Ends the lease that the caller took for it."""
        try:
            if entry.failure:  # Cleared while it waited.
                return False
            slot = self._slot(entry)
            record.seal(slot, item.key, item.space.payload_bytes, item.space.description)
            written = tier.write(item.key, slot, item.recency)
            self.stats.add(f"{'written' if written else 'unwritten'}_records.{tier.name}")
            if written:
                self._on_change(tier.name, item.key, True)
            return written
        finally:
            self.pool.release(entry)

    def _slot(self, entry: Entry) -> memoryview:
        return self._memory[entry.offset : entry.offset + entry.size_bytes]
