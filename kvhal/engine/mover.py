"""Copies records between their slots in the pool and device blocks."""

import logging
from abc import ABC, abstractmethod
from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

from kvhal.engine.lookup import MEMORY
from kvhal.format.record import HEADER_BYTES
from kvhal.format.space import Move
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

log = logging.getLogger(__name__)


class Placed(NamedTuple):
    move: Move
    offset: int
    tier: str = MEMORY


class Copying(ABC):
    @abstractmethod
    def ended(self) -> bool:
        """Never blocks or raises."""

    @abstractmethod
    def finish(self) -> str:
        """Wait until it can touch no block, however long that takes. Returns the kernel's name.

        Raises `HalError` if it failed.
        """


class Mover(ABC):
    """Its copies run in order, after the device work that the transfer must follow."""

    @abstractmethod
    def copy(self, direction: Direction, records: Sequence[Placed]) -> Copying:
        """The records are of one group."""


@dataclass
class LocalMover(Mover):
    tables: Sequence[PageTable]
    host: HostMemory
    copier: Copier
    stream: Stream
    after: Event | None
    overdue_s: float

    def copy(self, direction: Direction, records: Sequence[Placed]) -> Copying:
        block_ids = [block for placed in records for block in placed.move.block_ids]
        slots = [placed.offset + HEADER_BYTES for placed in records]
        plan = CopyPlan(direction, self.tables[records[0].move.group], block_ids, self.host, slots)
        kernel = self.copier.kernel_for(plan).name
        # Before each copy, as a failure reaches only the next event: if the awaited work failed, no group's
        # blocks are to be trusted.
        if self.after is not None:
            self.stream.wait(self.after)
        return _Queued(self.copier.copy(plan, self.stream), kernel, self.overdue_s)


@dataclass
class _Queued(Copying):
    event: Event
    kernel: str
    overdue_s: float

    def ended(self) -> bool:
        try:
            return self.event.done()
        except HalError:
            return True

    def finish(self) -> str:
        while True:
            try:
                self.event.wait(self.overdue_s)
                return self.kernel
            except WaitTimeoutError:
                log.warning(
                    "A copy on %s is overdue. It cannot be cancelled, so it is awaited.", self.event.device
                )
