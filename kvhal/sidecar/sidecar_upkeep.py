"""The sidecar's upkeep: its memory, its queued writes and its engines, beside the tiers below."""

import contextlib
import logging
import threading
from collections import Counter, OrderedDict
from collections.abc import Collection, Sequence
from concurrent.futures import wait

from kvhal.admin.inventory import SPACE_BYTES, Holding, Progress
from kvhal.config import Settings
from kvhal.engine.lookup import MEMORY
from kvhal.engine.storage import Storage
from kvhal.format.space import KeySpace
from kvhal.sidecar.control import Clear, Cleared, Survey, Surveyed, TierCleared, TierState, sendable
from kvhal.sidecar.upkeep import Found, Job, Upkeep
from kvhal.tiers.guard import GuardedTier

log = logging.getLogger(__name__)

_MOST_SPACES = 4096
_MOST_EVICTED_KEYS = 1 << 16
_GLANCE_S = 0.05


class SidecarUpkeep(Upkeep):
    """It counts records as they come and go, so that a survey never holds the pool's lock."""

    def __init__(self, settings: Settings, storage: Storage) -> None:
        super().__init__(settings, storage.tiers)
        self._storage = storage
        self._lock = threading.Lock()
        self._clearing = threading.Lock()
        self._spaces: OrderedDict[bytes, KeySpace] = OrderedDict()
        self._in_memory = Counter[bytes]()
        self._evicted: OrderedDict[int, None] = OrderedDict()
        self._look_ups = Counter[str]()
        storage.watch(self._note_change)

    def note_spaces(self, spaces: Sequence[KeySpace]) -> None:
        with self._lock:
            for space in spaces:
                self._spaces[space.digest] = space
                self._spaces.move_to_end(space.digest)
            while len(self._spaces) > _MOST_SPACES:
                self._spaces.popitem(last=False)

    def note_look_up(self, keys: Sequence[bytes], tiers: Sequence[str | None]) -> None:
        with self._lock:
            self._look_ups["look_ups"] += bool(keys)
            if None in tiers:
                evicted = hash(keys[tiers.index(None)]) in self._evicted
                self._look_ups["missed_look_ups.evicted" if evicted else "missed_look_ups.not_stored"] += 1

    def survey(self, request: Survey, job: Job) -> Surveyed:
        surveyed = super().survey(request, job)
        with self._lock:
            look_ups = dict(self._look_ups)
        surveyed.figures = dict(sorted({**self._storage.figures(), **look_ups}.items()))
        return surveyed

    def clear(self, request: Clear, job: Job) -> Cleared:
        with self._clearing:
            cleared = super().clear(request, job)
        for tier in cleared.tiers:
            outcome = f"failed: {tier.problem}" if tier.problem else f"deleted {tier.deleted_records} records"
            scope = "all models" if request.model is None else repr(request.model)
            log.info("Clearing the %s tier of %s %s", tier.name, scope, outcome)
        return cleared

    def _look(self, job: Job, *, check: bool) -> list[Found]:
        lower, pool = super()._look(job, check=check), self._storage.pool
        for one in lower:
            if one.state.problem is None and not (tier := self._tiers[one.state.name]).healthy:
                doing = "saves to it fail" if tier.readable else "reads of it fail"
                one.state.problem = f"the sidecar's {doing}; its log has the cause"
        with self._lock:
            counts = [(digest, count, self._spaces.get(digest)) for digest, count in self._in_memory.items()]
        spaces = {
            digest: Holding(count, count * space.record_bytes, [space.description])
            if space
            else Holding(count)
            for digest, count, space in counts
        }
        place, records = sendable(self._settings.server or ""), sum(count for _, count, _ in counts)
        memory = TierState(MEMORY, "memory", place, records, pool.used_bytes, pool.size_bytes)
        return [Found(memory, spaces), *lower]

    def _clear(
        self, chosen: Sequence[Found], spaces: Collection[bytes] | None, job: Job
    ) -> list[TierCleared]:
        """Records flow both ways between memory and a tier, so neither is left to refill the other."""

        def covers(key: bytes) -> bool:
            return spaces is None or key[:SPACE_BYTES] in spaces

        states = {one.state.name: one.state for one in chosen}
        cleared = []
        if MEMORY in states:
            for name in self._tiers.keys() - states.keys():  # A tier that stays gets what it was promised.
                with contextlib.suppress(TimeoutError):
                    self._await_writes(self._tiers[name], job)
        with self._storage.withholding(covers):
            if MEMORY in states:
                count = self._storage.pool.clear(covers)
                cleared.append(TierCleared(MEMORY, "memory", states[MEMORY].place, count))
            cleared += super()._clear([one for one in chosen if one.state.name != MEMORY], spaces, job)
        with self._lock:
            self._evicted.clear()
        return cleared

    def _await_writes(self, tier: GuardedTier, job: Job) -> None:
        def wait_in_line(progress: Progress) -> None:
            turn, before = tier.writer.submit(lambda: None), self._writes(tier)
            while not (wait([turn], _GLANCE_S).done or progress.stopped):
                progress.records = self._writes(tier) - before

        job.run(f"finishing the writes to the {tier.name} tier", wait_in_line, self._settings.timeout)

    def _writes(self, tier: GuardedTier) -> int:
        return self._storage.stats.snapshot()[f"written_records.{tier.name}"]

    def _note_change(self, tier: str, key: bytes, held: bool) -> None:
        with self._lock:
            if tier == MEMORY:
                self._in_memory[digest := key[:SPACE_BYTES]] += 1 if held else -1
                if not self._in_memory[digest]:
                    del self._in_memory[digest]
            if not held:
                self._evicted[hash(key)] = None
                if len(self._evicted) > _MOST_EVICTED_KEYS:
                    self._evicted.popitem(last=False)
