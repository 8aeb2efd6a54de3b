"""What one process needs to run transfers: the pool, the tiers, and threads that each have a stream."""

import contextlib
import logging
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
        log.info(
            "Memory tier: %s for %s%s%s",
            *(format_size(size_bytes), device),
            f", {format_size(size_bytes * ranks_on_host)} in total for {ranks_on_host} ranks on this host"
            * (ranks_on_host > 1),
            " (chosen to fit; set memory_size to change it)" * (settings.memory_size is None),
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
        self._require_open()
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
        self._require_open()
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
        return self._storer.drain(self.settings.timeout) and self.storage.flush(self.settings.timeout)

    def close(self) -> None:
        if self._closed:
            return
        self._closed = True
        self._restorers.close()
        self._storer.close()
        # A wait on a tier ends within the time-out, so only a stuck device outlasts twice that.
        idle = all(workers.drain(2 * self.settings.timeout) for workers in (self._restorers, self._storer))
        if not self.storage.flush(self.settings.timeout):
            log.warning(
                "Closing with records unwritten: a tier made no progress for %g s", self.settings.timeout
            )
        for tier in self.storage.tiers:
            tier.close()
        if idle:  # Otherwise a copy may still use the memory, which is then unpinned when it is dropped.
            self.host.close()

    def _require_open(self) -> None:
        if self._closed:
            raise ValueError("the cache is closed; open another")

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
            if job.moves:
                stream.wait(after)
            with contextlib.closing(Visit(self.storage)) as visit:
                timeout_s = self.settings.timeout
                return move(Transfer(job, spaces, tables, visit, self.host, self.copier, stream, timeout_s))
        except Exception:
            log.exception("A transfer failed; its tokens are treated as not cached")
            return Outcome(0, "device_error")

    def _stream(self, urgent: bool) -> Stream:
        """Each thread has its own, so that a failure reaches only the transfer that caused it."""
        if not hasattr(self._streams, "stream"):
            self._streams.stream = self.device.create_stream(high_priority=urgent)
        stream: Stream = self._streams.stream
        return stream
