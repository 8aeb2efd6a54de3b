"""A thread pool that never holds up the end of the process.

`ThreadPoolExecutor` joins its threads at exit, so one read from a hung file server would hang the exit.
"""

import queue
import threading
from collections.abc import Callable
from concurrent.futures import Future
from typing import Any, TypeVar

Result = TypeVar("Result")


class Workers:
    """Jobs start in the order given. Threads start when they are first needed."""

    def __init__(self, name: str, threads: int) -> None:
        self._name = name
        self._most_threads = threads
        self._threads = 0
        self._jobs: queue.SimpleQueue[tuple[Callable[[], Any], Future[Any]] | None] = queue.SimpleQueue()
        self._changed = threading.Condition()
        self._closed = False
        self._ended = 0
        self.unfinished = 0

    def submit(self, job: Callable[[], Result]) -> "Future[Result]":
        future: Future[Result] = Future()
        with self._changed:
            if self._closed:
                raise RuntimeError(f"{self._name} is closed")
            if self._threads < min(self.unfinished + 1, self._most_threads):
                threading.Thread(target=self._run, name=self._name, daemon=True).start()
                self._threads += 1
            self.unfinished += 1
            self._jobs.put((job, future))
        return future

    def drain(self, patience_s: float) -> bool:
        """Wait for as many jobs as there are now. False as soon as none has ended for `patience_s`."""
        with self._changed:
            enough = self._ended + self.unfinished  # Others may go on giving jobs for ever.
            while self._ended < enough:
                ended = self._ended
                if not self._changed.wait_for(lambda: self._ended != ended, patience_s):  # noqa: B023
                    return False
        return True

    def close(self) -> None:
        """Take no more jobs. Those already given still run."""
        with self._changed:
            self._closed = True
            for _ in range(self._threads):
                self._jobs.put(None)

    def _run(self) -> None:
        while (item := self._jobs.get()) is not None:
            _complete(*item)
            del item  # An idle thread keeps nothing alive.
            with self._changed:
                self.unfinished -= 1
                self._ended += 1
                self._changed.notify_all()


def _complete(job: Callable[[], Result], future: "Future[Result]") -> None:
    if future.set_running_or_notify_cancel():
        try:
            result = job()
        except Exception as error:  # noqa: BLE001 - the future carries it
            future.set_exception(error)
        else:
            future.set_result(result)
