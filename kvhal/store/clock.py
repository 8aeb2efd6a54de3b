"""Orders the uses of prompts, for eviction."""

import time
from collections import OrderedDict

from kvhal.store.interface import MOST_RECORDS, Batch

_MOST_USES = 4096


class Clock:
    """Follows the wall clock, which the processes on one folder have in common, but never runs backwards."""

    def __init__(self) -> None:
        self._last_ns = 0
        self._stamps_ns: OrderedDict[int, int] = OrderedDict()
        """By use id, the latest last."""

    def stamp_ns(self, batch: Batch) -> int:
        """A rank is a stamp less a chunk's number, so stamps are far enough apart that prompts never mix."""
        if (stamp_ns := self._stamps_ns.pop(batch.use_id, None)) is None:
            # Later batches of the same use may have more chunks.
            chunks = max(len(batch.hashes), MOST_RECORDS if batch.use_id else 0)
            stamp_ns = self._last_ns = max(time.time_ns(), self._last_ns + chunks + 1)
        if batch.use_id:
            self._stamps_ns[batch.use_id] = stamp_ns
            if len(self._stamps_ns) > _MOST_USES:
                self._stamps_ns.popitem(last=False)
        return stamp_ns
