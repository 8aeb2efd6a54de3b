"""A thread pool that never holds up the end of the process, and works on when no thread can be started.

`ThreadPoolExecutor` joins its threads at exit, so one read from a hung file server would hang the exit.
"""

import contextlib
import logging
import queue
import threading
from collections.abc import Callable
from concurrent.futures import Future
from functools import partial
from typing import TypeVar

from kvhal.errors import SetupError

log = logging.getLogger(__name__)

Result = TypeVar("Result")


class ClosedError(ValueError):
    def __init__(self) -> None:
        super().__init__("the cache is closed; open another")


def start_thread(name: str, target: Callable[[], object]) -> None:
    try:
        threading.Thread(target=target, name=name, daemon=True).start()
    except RuntimeError:
        raise SetupError(f"cannot start the thread {name}; raise ulimit -u, or the pids limit") from None


class Workers:
    """Jobs start in the order given. One thread starts at once, and the others when they are needed."""

    def __init__(self, name: str, threads: int) -> None:
        self._name = name
        self._most_threads = threads
        self._jobs: queue.SimpleQueue[Callable[[], object] | None] = queue.SimpleQueue()
        self._lock = threading.Condition()
        self._closed = False
        self._ended = 0
        self.unfinished = 0
        start_thread(name, self._work)
        self.threads = 1

    def run(self, job: Callable[[], object]) -> None:
        """Queue a job whose result nobody waits for. Raises `ClosedError` after `close`."""
        with self._lock:
            if self._closed:
                raise ClosedError
            self.unfinished += 1
            self._jobs.put(job)
            if self.threads < min(self.unfinished, self._most_threads):
                with contextlib.suppress(SetupError):  # The threads that exist will get to the job.
                    start_thread(self._name, self._work)
                    self.threads += 1

    def submit(self, job: Callable[[], Result]) -> "Future[Result]":
        future: Future[Result] = Future()
        self.run(partial(_complete, job, future))
        return future

    def drain(self, goes_on: Callable[[], bool], glance_s: float) -> bool:
        """Wait for as many jobs as there are now. After each `glance_s` it gives up, unless `goes_on`."""
        with self._lock:
            enough = self._ended + self.unfinished  # Others may go on giving jobs for ever.
            while not self._lock.wait_for(lambda: self._ended >= enough, glance_s):
                if not goes_on():
                    return False
        return True

    def close(self) -> None:
        """Take no more jobs. Those already given still run."""
        with self._lock:
            self._closed = True
            for _ in range(self.threads):
                self._jobs.put(None)

    def _work(self) -> None:
        while (job := self._jobs.get()) is not None:
            try:
                job()
            except Exception:
                log.exception("A job on the thread %s failed", self._name)
            del job  # An idle thread keeps nothing alive.
            with self._lock:
                self.unfinished -= 1
                self._ended += 1
                self._lock.notify_all()


def _complete(job: Callable[[], Result], future: "Future[Result]") -> None:
    if future.set_running_or_notify_cancel():
        try:
            result = job()
        except Exception as error:  # noqa: BLE001 - the future carries it
            future.set_exception(error)
        else:
            future.set_result(result)
