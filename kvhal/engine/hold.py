"""Records that are read, verified and leased ahead of their restore, which then cannot miss one."""

import contextlib
import dataclasses
from collections.abc import Callable, Sequence

from kvhal.engine.moves import Job
from kvhal.format.space import KeySpace
from kvhal.store.interface import Lease, Leases, Store, StoreError


class Hold:
    """It is restored or released once. The block ids of its job are not used."""

    def __init__(
        self, store: Store, spaces: Sequence[KeySpace], job: Job, on_progress: Callable[[], object]
    ) -> None:
        """Reads the job's records, as far as they can be had and the pool has room."""
        self._job = job
        self._leases: list[Lease] = []
        self.failure: str | None = None
        batch = dataclasses.replace(job.batch(spaces), held_together=True)
        try:
            with contextlib.closing(store.read(batch)) as leases:
                for lease in leases:
                    self._leases += [lease] if lease.indexes else []
                    on_progress()
        except StoreError as error:
            self.failure = error.failure
        held = {index for lease in self._leases for index in lease.indexes}
        lacking = (move.chunk for index, move in enumerate(job.moves) if index not in held)
        self.end_chunk = min(lacking, default=len(job.hashes))
        """Every record of the job before this chunk is held."""

    def leases_for(self, job: Job) -> Leases:
        """In place of `Store.read`, for a job that moves some of the held records."""
        positions = {(move.group, move.chunk): index for index, move in enumerate(job.moves)}
        for lease in self._leases:
            part = _Part()
            part.mapping = lease.mapping
            for index, offset, tier in zip(lease.indexes, lease.offsets, lease.tiers, strict=True):
                move = self._job.moves[index]
                if (position := positions.get((move.group, move.chunk))) is not None:
                    part.indexes.append(position)
                    part.offsets.append(offset)
                    part.tiers.append(tier)
            yield part

    def release(self) -> None:
        while self._leases:
            self._leases.pop().release()


class _Part(Lease):
    """Slots of a hold. They stay the holder's even if the sidecar dies, as nobody else then assigns slots."""

    def release(self) -> bool:
        return True

    def commit(self) -> bool:
        return False
