"""Runs transfers, on threads that each have a stream."""

import logging
import threading
from collections.abc import Callable
from concurrent.futures import Future
from typing import TypeVar

from kvhal.engine.home import Attachment, Home
from kvhal.engine.transfer import Job, Outcome, Transfer
from kvhal.engine.visit import UnreachableError
from kvhal.hal import Event, Stream
from kvhal.workers import Workers

log = logging.getLogger(__name__)

Report = TypeVar("Report")

# Several, so that a hit in memory need not wait behind one from a slow tier.
_RESTORE_THREADS = 4
_MOST_QUEUED_STORES = 1024
_MOST_QUEUED_PREFETCHES = 16


class Runtime:
    def __init__(self, home: Home) -> None:
        self.home = home
        self.device = home.device
        self.settings = home.settings
        self.stats = home.stats
        self._restorers = Workers("kvhal-restore", _RESTORE_THREADS)
        self._storer = Workers("kvhal-store", 1)
        self._prefetcher = Workers("kvhal-prefetch", 1)
        self._streams = threading.local()
        self._steps_made = 0
        self._closed = False

    def restore(
        self, attachment: Attachment, job: Job, after: Event, report: Callable[[Outcome], Report]
    ) -> "Future[Report]":
        self.require_open()
        return self._restorers.submit(
            lambda: report(self._run(attachment, job, after, Transfer.restore, True))
        )

    def prefetch(self, attachment: Attachment, job: Job, after: Event) -> None:
        if self._prefetcher.unfinished < _MOST_QUEUED_PREFETCHES:
            self._prefetcher.submit(lambda: self._run(attachment, job, after, Transfer.prefetch, False))

    def store(
        self,
        attachment: Attachment,
        job: Job,
        after: Event,
        hurry: threading.Event,
        report: Callable[[Outcome], Report],
    ) -> "Future[Report]":
        self.require_open()
        if self._storer.unfinished >= _MOST_QUEUED_STORES:
            dropped: Future[Report] = Future()
            dropped.set_result(report(Outcome.of_nothing(job, "no_room")))
            return dropped
        return self._storer.submit(
            lambda: report(self._run(attachment, job, after, lambda transfer: transfer.store(hurry), False))
        )

    def flush(self) -> bool:
        return self._drain(self._storer) and self.home.flush()

    def close(self) -> None:
        if self._closed:
            return
        self._closed = True
        everyone = (self._restorers, self._storer, self._prefetcher)
        for workers in everyone:
            workers.close()
        self.home.close(idle=all(self._drain(workers) for workers in everyone))

    def require_open(self) -> None:
        if self._closed:
            raise ValueError("the cache is closed; open another")

    def _drain(self, workers: Workers) -> bool:
        """A transfer may take any time while records move. Between two, it waits on tiers twice at most."""
        steps = -1
        while steps != self._steps_made:
            steps = self._steps_made
            if workers.drain(3 * self.settings.timeout):
                return True
        return False

    def _note_progress(self) -> None:
        self._steps_made += 1

    def _run(
        self,
        attachment: Attachment,
        job: Job,
        after: Event,
        move: Callable[[Transfer], Outcome],
        urgent: bool,
    ) -> Outcome:
        try:
            with self.home.open(attachment, job, self._stream(urgent), after) as (visit, mover):
                timeout_s = self.settings.timeout
                return move(Transfer(job, attachment.spaces, visit, mover, timeout_s, self._note_progress))
        except UnreachableError as error:
            return Outcome.of_nothing(job, error.args[0])
        except Exception:
            log.exception("A transfer failed; its tokens are treated as not cached")
            return Outcome.of_nothing(job, "device_error")

    def _stream(self, urgent: bool) -> Stream:
        """Each thread has its own, so that a failure reaches only the transfer that caused it."""
        if not hasattr(self._streams, "stream"):
            self._streams.stream = self.device.create_stream(high_priority=urgent)
        stream: Stream = self._streams.stream
        return stream
