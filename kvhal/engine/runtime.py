"""What one process needs to run transfers: the pool, the tiers, and threads that each have a stream."""

import contextlib
import logging
import mmap
import threading
from collections.abc import Callable, Sequence
from concurrent.futures import Future
from typing import TypeVar

from kvhal.config import Settings
from kvhal.config.values import format_size
from kvhal.engine.sizing import available_host_bytes, pool_size
from kvhal.engine.space import Space
from kvhal.engine.storage import Storage
from kvhal.engine.transfer import Job, Outcome, Transfer
from kvhal.engine.visit import Visit
from kvhal.hal import Copier, Device, Event, PageTable, Stream
from kvhal.stats import Stats
from kvhal.tiers.guard import open_tiers
from kvhal.workers import Workers

log = logging.getLogger(__name__)

Report = TypeVar("Report")

# Several, so that a hit in memory need not wait behind one from a slow tier.
_RESTORE_THREADS = 4
_MOST_QUEUED_STORES = 1024


class Runtime:
    def __init__(self, device: Device, settings: Settings, ranks_on_host: int = 1) -> None:
        self.device = device
        self.settings = settings
        self.stats = Stats()
        self.copier = Copier(device, settings.transfer)
        size_bytes = pool_size(settings.memory_size, ranks_on_host, available_host_bytes())
        tiers = open_tiers(settings, self.stats)
        with contextlib.ExitStack() as undo:
            for tier in tiers:
                undo.callback(tier.close)
                tier.prepare()
            self.host = device.allocate_host(max(size_bytes, 1))
            undo.pop_all()
        total = f", {format_size(size_bytes * ranks_on_host)} in total for {ranks_on_host} ranks on this host"
        log.info(
            "Memory tier: %s for %s%s%s",
            format_size(size_bytes),
            device,
            total if ranks_on_host > 1 else "",
            " (chosen to fit; set memory_size to change it)" if settings.memory_size is None else "",
        )
        self.storage = Storage(self.host.view, tiers, self.stats)
        self._restorers = Workers("kvhal-restore", _RESTORE_THREADS)
        self._storer = Workers("kvhal-store", 1)
        self._streams = threading.local()
        self._closed = False

    def restore(
        self,
        job: Job,
        spaces: Sequence[Space],
        tables: Sequence[PageTable],
        after: Event,
        report: Callable[[Outcome], Report],
    ) -> "Future[Report]":
        self.require_open()
        return self._restorers.submit(
            lambda: report(self._run(job, spaces, tables, after, Transfer.restore, True))
        )

    def store(
        self,
        job: Job,
        spaces: Sequence[Space],
        tables: Sequence[PageTable],
        after: Event,
        deadline: float | None,
        report: Callable[[Outcome], Report],
    ) -> "Future[Report]":
        self.require_open()
        if self._storer.unfinished >= _MOST_QUEUED_STORES:
            dropped: Future[Report] = Future()
            dropped.set_result(report(Outcome(0, "no_room")))
            return dropped
        return self._storer.submit(
            lambda: report(
                self._run(job, spaces, tables, after, lambda transfer: transfer.store(deadline), False)
            )
        )

    def flush(self) -> bool:
        return self._drain(self._storer) and self.storage.flush(self.settings.timeout)

    def close(self) -> None:
        if self._closed:
            return
        self._closed = True
        self._restorers.close()
        self._storer.close()
        idle = self._drain(self._restorers) and self._drain(self._storer)
        if not (written := self.storage.flush(self.settings.timeout)):
            log.warning(
                "Closing with records unwritten: a tier made no progress for %g s", self.settings.timeout
            )
        for tier in self.storage.tiers:
            tier.close()
        if idle:  # Otherwise a copy may still use the memory, which is then unpinned when it is dropped.
            self.host.close()
            if written and isinstance(mapping := self.host.view.obj, mmap.mmap):
                with contextlib.suppress(OSError):  # Locked pages go only when the cache is dropped.
                    mapping.madvise(mmap.MADV_DONTNEED)

    def require_open(self) -> None:
        if self._closed:
            raise ValueError("the cache is closed; open another")

    def _drain(self, workers: Workers) -> bool:
        """A transfer may take any time while records move. Between two, it waits on tiers twice at most."""
        pool, arrivals = self.storage.pool, -1
        while arrivals != pool.arrivals:
            arrivals = pool.arrivals
            if workers.drain(3 * self.settings.timeout):
                return True
        return False

    def _run(
        self,
        job: Job,
        spaces: Sequence[Space],
        tables: Sequence[PageTable],
        after: Event,
        move: Callable[[Transfer], Outcome],
        urgent: bool,
    ) -> Outcome:
        try:
            stream = self._stream(urgent)
            with contextlib.closing(Visit(self.storage)) as visit:
                host, timeout_s = self.host, self.settings.timeout
                return move(Transfer(job, spaces, tables, visit, host, self.copier, stream, after, timeout_s))
        except Exception:
            log.exception("A transfer failed; its tokens are treated as not cached")
            return Outcome(0, "device_error")

    def _stream(self, urgent: bool) -> Stream:
        """Each thread has its own, so that a failure reaches only the transfer that caused it."""
        if not hasattr(self._streams, "stream"):
            self._streams.stream = self.device.create_stream(high_priority=urgent)
        stream: Stream = self._streams.stream
        return stream
