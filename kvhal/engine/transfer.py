"""Streams a prompt between device blocks and the storage, through as little of the pool as is free.

Deadlines cut off only the waits on tiers and on pool room. A device copy cannot be cancelled, so a transfer
ends, well or badly, only once none of its copies can still touch a block or a slot.
"""

import logging
import threading
import time
from collections import Counter, deque
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass, field
from itertools import islice

from kvhal.engine.lookup import MEMORY
from kvhal.engine.mover import Copying, Mover, Placed
from kvhal.engine.visit import Place, UnreachableError, Visit
from kvhal.format.space import KeySpace, Move
from kvhal.hal import SKIP, Direction, HalError
from kvhal.tiers.guard import READS_AT_ONCE

log = logging.getLogger(__name__)

# Records being copied for one restore, and those being read or verified: enough to keep each stage busy.
_WINDOW = 4
_READ_WINDOW = 2 * READS_AT_ONCE
# A store publishes in batches, so that the lower tiers start early.
_LARGEST_BATCH_BYTES = 64 << 20
_MOST_IN_A_BATCH = 256
# How often a waiting store looks whether it must hurry.
_GLANCE_S = 0.01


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

    @classmethod
    def of_nothing(cls, job: Job, failure: str) -> "Outcome":
        return cls(job.moves[0].chunk, failure) if job.moves else cls()


@dataclass
class Transfer:
    """One job's run."""

    job: Job
    spaces: Sequence[KeySpace]
    visit: Visit
    mover: Mover
    timeout_s: float
    on_progress: Callable[[], object]

    def __post_init__(self) -> None:
        self._outcome = Outcome()
        self._unmoved = set(_places(self.job.moves))
        self._copies: deque[tuple[list[Placed], Copying]] = deque()

    def restore(self) -> Outcome:
        try:
            moves = self.job.moves
            offsets = self.visit.lease(_places(moves)) if moves else []
            # What memory holds goes first, in one plan a group; its slots are then free to stream through.
            held = [Placed(move, at) for move, at in zip(moves, offsets, strict=True) if at is not None]
            self._launch(Direction.TO_DEVICE, held)
            self._stream_in(deque(move for move, at in zip(moves, offsets, strict=True) if at is None))
        except UnreachableError as error:
            self._fail(error.args[0])
        finally:
            while self._copies:
                self._retire_restored()
        return self._conclude()

    def prefetch(self) -> Outcome:
        """Bring records into the pool, as far as it has room at once, for a restore that is to come."""
        reading: deque[Place] = deque()
        for place in _places(self.job.moves):
            if len(reading) == _WINDOW:
                if self.visit.await_fetch(reading[0], self.timeout_s).offset is None:
                    break
                self.visit.release([reading.popleft()])
            if not self.visit.fetch(place, 0):
                break
            reading.append(place)
        return Outcome()

    def store(self, hurry: threading.Event) -> Outcome:
        """It waits for a busy pool or a slow tier while they make progress, until `hurry` is set."""
        todo = deque(self.job.moves)
        try:
            while todo and self._outcome.failure is None:
                batch = self._reserve(todo, hurry)
                try:
                    self._launch(Direction.TO_HOST, batch)
                finally:
                    copied = [placed for _ in range(len(self._copies)) for placed in self._retire()]
                self._publish(sorted(copied, key=lambda placed: placed.move.chunk), hurry)
        except UnreachableError as error:
            self._fail(error.args[0])
        return self._conclude()

    def _stream_in(self, todo: deque[Move]) -> None:
        reading: deque[Move] = deque()
        while (todo or reading) and self._outcome.failure is None:
            while self._copies and (len(self._copies) > _WINDOW or self._copies[0][1].ended()):
                self._retire_restored()
            while todo and len(reading) < _READ_WINDOW:
                # Waiting for room while holding some could wait for ever.
                if not self.visit.fetch(_place(todo[0]), 0 if reading or self._copies else self.timeout_s):
                    break
                reading.append(todo.popleft())
            if reading:
                move = reading.popleft()
                offset, outcome = self.visit.await_fetch(_place(move), self.timeout_s)
                if offset is None:
                    self._fail(outcome)
                else:
                    self._launch(Direction.TO_DEVICE, [Placed(move, offset, outcome)])
            elif self._copies:
                self._retire_restored()
            else:
                self._fail("no_room")

    def _reserve(self, todo: deque[Move], hurry: threading.Event) -> list[Placed]:
        """Takes the moves that got room, or need none, off `todo`."""
        places = _places(islice(todo, _MOST_IN_A_BATCH))
        most_bytes = min(_LARGEST_BATCH_BYTES, self.visit.pool_bytes // 4)
        for wait_s in self._waits(hurry):
            offsets, lack = self.visit.reserve(places, most_bytes, wait_s or 0)
            if offsets or lack != "busy":
                break
        if not offsets:
            self._fail("no_room")
        taken = [(todo.popleft(), offset) for offset in offsets]
        self._unmoved.difference_update(_place(move) for move, offset in taken if offset is None)
        return [Placed(move, offset) for move, offset in taken if offset is not None]

    def _publish(self, records: list[Placed], hurry: threading.Event) -> None:
        places = _places(placed.move for placed in records)
        while places:
            for wait_s in self._waits(hurry):
                if count := self.visit.publish(places, wait_s):
                    break
            self._count_moved(records[:count])
            del places[:count], records[:count]

    def _waits(self, hurry: threading.Event) -> Iterator[float | None]:
        """Short waits until the time-out or the hurry, then None for a last try."""
        deadline = time.monotonic() + self.timeout_s
        while not hurry.is_set() and time.monotonic() < deadline:
            yield _GLANCE_S
        yield None

    def _launch(self, direction: Direction, records: Sequence[Placed]) -> None:
        for group in range(len(self.spaces)):
            if mine := [placed for placed in records if placed.move.group == group]:
                self._copies.append((mine, self.mover.copy(direction, mine)))

    def _retire(self) -> list[Placed]:
        """Wait for the oldest copy. Returns its records, or none if it failed."""
        records, copying = self._copies.popleft()
        try:
            kernel = copying.finish()
        except HalError as error:
            log.warning("A copy failed: %s", error)
            self._fail("device_error")
            return []
        blocks = sum(len(placed.move.block_ids) - placed.move.block_ids.count(SKIP) for placed in records)
        size_bytes = blocks * self.spaces[records[0].move.group].block_bytes
        self._outcome.size_bytes += size_bytes
        self._outcome.kernels[kernel] += size_bytes
        return records

    def _retire_restored(self) -> None:
        held = _places(placed.move for placed in self._copies[0][0])
        self._count_moved(self._retire())
        self.visit.release(held)

    def _count_moved(self, records: Sequence[Placed]) -> None:
        for placed in records:
            self._unmoved.remove(_place(placed.move))
            if self._outcome.tiers.get(placed.move.chunk, MEMORY) == MEMORY:
                self._outcome.tiers[placed.move.chunk] = placed.tier
        self.on_progress()

    def _fail(self, failure: str) -> None:
        self._outcome.failure = self._outcome.failure or failure

    def _conclude(self) -> Outcome:
        self._outcome.failed_chunk = min((chunk for _, chunk in self._unmoved), default=None)
        return self._outcome


def _place(move: Move) -> Place:
    return move.group, move.chunk


def _places(moves: Iterable[Move]) -> list[Place]:
    return [_place(move) for move in moves]
