"""Streams a prompt between device blocks and the storage, through as little of the pool as is free.

Deadlines cut off only the waits on tiers and on pool room. A device copy cannot be cancelled, so a transfer
ends, well or badly, only once none of its copies can still touch a block or a slot.
"""

import logging
import time
from collections import Counter, deque
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

from kvhal.engine.lookup import MEMORY
from kvhal.engine.space import Move, Space
from kvhal.engine.storage import Item
from kvhal.engine.visit import Reservation, Visit
from kvhal.hal import (
    Copier,
    CopyPlan,
    Direction,
    Event,
    HalError,
    HostMemory,
    PageTable,
    Stream,
    WaitTimeoutError,
)
from kvhal.tiers.record import HEADER_BYTES
from kvhal.tiers.tier import Recency

log = logging.getLogger(__name__)

# Records being read, and again records being copied, for one restore: enough to overlap the stages.
_WINDOW = 4
# A store publishes in batches, so that the lower tiers start early.
_LARGEST_BATCH_BYTES = 64 << 20


@dataclass(frozen=True)
class Job:
    """Plain data. `hashes` is the whole prefix, which counts as used even where nothing moves."""

    hashes: Sequence[bytes]
    moves: Sequence[Move]
    """In prompt order."""
    stamp_ns: int


@dataclass
class Outcome:
    failed_chunk: int | None = None
    """The first chunk that was not moved. Every move before it was."""
    failure: str | None = None
    tiers: dict[int, str] = field(default_factory=dict)
    """For each chunk that was copied, the furthest tier that it came from."""
    size_bytes: int = 0
    kernels: Counter[str] = field(default_factory=Counter)

    def fail(self, chunk: int, failure: str) -> None:
        if self.failed_chunk is None or chunk < self.failed_chunk:
            self.failed_chunk, self.failure = chunk, failure


class _Placed(NamedTuple):
    move: Move
    offset: int
    tier: str = MEMORY


class _Copy(NamedTuple):
    records: list[_Placed]
    event: Event
    plan: CopyPlan


@dataclass
class Transfer:
    """One job's run, on one stream."""

    job: Job
    spaces: Sequence[Space]
    tables: Sequence[PageTable]
    visit: Visit
    host: HostMemory
    copier: Copier
    stream: Stream
    after: Event
    timeout_s: float

    def __post_init__(self) -> None:
        self._outcome = Outcome()
        self._copies: deque[_Copy] = deque()

    def restore(self) -> Outcome:
        try:
            self._keep_prefix()
            moves = self.job.moves
            offsets = self.visit.lease(map(self._item, moves))
            # What memory holds goes first, in one plan a group; its slots are then free to stream through.
            held = [_Placed(move, at) for move, at in zip(moves, offsets, strict=True) if at is not None]
            self._launch(Direction.TO_DEVICE, held)
            self._stream_in(deque(move for move, at in zip(moves, offsets, strict=True) if at is None))
        finally:
            while self._copies:
                self._retire_restored()
        return self._outcome

    def store(self, deadline: float | None) -> Outcome:
        """Waits for room, and for a slow tier, end at `deadline`; with None, after a time-out each."""
        self._keep_prefix()
        batch_bytes = min(_LARGEST_BATCH_BYTES, self.host.size_bytes // 4)
        todo = deque(self.job.moves)
        while todo and self._outcome.failure is None:
            batch, size_bytes = list[_Placed](), 0
            while todo and (not batch or size_bytes < batch_bytes):
                item = self._item(todo[0])
                reserved = self.visit.reserve(item, 0 if batch else self._patience_s(deadline))
                if reserved is Reservation.NO_ROOM:
                    if not batch:
                        self._outcome.fail(todo[0].chunk, "no_room")
                    break
                move = todo.popleft()
                if isinstance(reserved, int):
                    batch.append(_Placed(move, reserved))
                    size_bytes += item.space.record_bytes
            try:
                self._launch(Direction.TO_HOST, batch)
            finally:
                copied = [placed for _ in range(len(self._copies)) for placed in self._retire()[0]]
            copied.sort(key=lambda placed: placed.move.chunk)
            self.visit.publish([self._item(placed.move) for placed in copied], self._patience_s(deadline))
        return self._outcome

    def _stream_in(self, todo: deque[Move]) -> None:
        reading: deque[Move] = deque()
        while (todo or reading) and self._outcome.failure is None:
            while self._copies and (len(self._copies) > _WINDOW or self._has_ended(self._copies[0].event)):
                self._retire_restored()
            while todo and len(reading) < _WINDOW:
                # Waiting for room while holding some could wait for ever.
                if not self.visit.fetch(
                    self._item(todo[0]), 0 if reading or self._copies else self.timeout_s
                ):
                    break
                reading.append(todo.popleft())
            if reading:
                move = reading.popleft()
                offset, outcome = self.visit.await_fetch(self._item(move), self.timeout_s)
                if offset is None:
                    self._outcome.fail(move.chunk, outcome)
                else:
                    self._launch(Direction.TO_DEVICE, [_Placed(move, offset, outcome)])
            elif self._copies:
                self._retire_restored()
            else:
                self._outcome.fail(todo[0].chunk, "no_room")
        if unmoved := reading or todo:
            self._outcome.fail(unmoved[0].chunk, self._outcome.failure or "device_error")

    def _launch(self, direction: Direction, records: Sequence[_Placed]) -> None:
        for group, table in enumerate(self.tables):
            if mine := [placed for placed in records if placed.move.group == group]:
                block_ids = [block for placed in mine for block in placed.move.block_ids]
                slots = [placed.offset + HEADER_BYTES for placed in mine]
                plan = CopyPlan(direction, table, block_ids, self.host, slots)
                # Before each copy, as a failure reaches only the next event: if the awaited work failed, no
                # group's blocks are to be trusted.
                self.stream.wait(self.after)
                self._copies.append(_Copy(mine, self.copier.copy(plan, self.stream), plan))

    def _retire(self) -> tuple[list[_Placed], list[_Placed]]:
        """Wait for the oldest copy. Returns its records: those that were copied, and those that were not."""
        records, event, plan = self._copies.popleft()
        while True:
            try:
                event.wait(self.timeout_s)
                break
            except WaitTimeoutError:
                log.warning(
                    "A copy on %s is overdue. It cannot be cancelled, so it is awaited.", event.device
                )
            except HalError as error:
                log.warning("A copy on %s failed: %s", event.device, error)
                self._outcome.fail(records[0].move.chunk, "device_error")
                return [], records
        self._outcome.size_bytes += plan.size_bytes
        self._outcome.kernels[self.copier.kernel_for(plan).name] += plan.size_bytes
        for placed in records:
            if self._outcome.tiers.get(placed.move.chunk, MEMORY) == MEMORY:
                self._outcome.tiers[placed.move.chunk] = placed.tier
        return records, []

    def _retire_restored(self) -> None:
        copied, failed = self._retire()
        self.visit.release(self._item(placed.move) for placed in (*copied, *failed))

    @staticmethod
    def _has_ended(event: Event) -> bool:
        try:
            return event.done()
        except HalError:
            return True

    def _patience_s(self, deadline: float | None) -> float:
        return (
            self.timeout_s if deadline is None else max(0.0, min(self.timeout_s, deadline - time.monotonic()))
        )

    def _keep_prefix(self) -> None:
        chunks, groups = range(len(self.job.hashes)), range(len(self.spaces))
        self.visit.keep([self._item(Move(group, chunk, ())) for chunk in chunks for group in groups])

    def _item(self, move: Move) -> Item:
        space = self.spaces[move.group]
        return Item(space, space.key(self.job.hashes[move.chunk]), Recency(self.job.stamp_ns, move.chunk))
