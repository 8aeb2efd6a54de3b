"""A sidecar of an engine's own, which its ranks on a host share when none is configured.

It has no file: its socket is in the abstract namespace and its pool is a memory file. The first rank to bind
the socket starts the process, which ends when every rank has gone, however they went.
"""

import contextlib
import dataclasses
import errno
import hashlib
import logging
import mmap
import os
import socket
import subprocess
import sys
import threading
import time
from collections import Counter
from collections.abc import Callable

import msgspec

from kvhal.config import Settings
from kvhal.errors import SetupError
from kvhal.forks import close_in_children
from kvhal.sidecar import protocol as p
from kvhal.sidecar.client import PING_S, Instance, SidecarClient
from kvhal.sidecar.connection import Connection
from kvhal.sidecar.private_process import Launch
from kvhal.sidecar.wire import Wire
from kvhal.stats import METRICS, Stats
from kvhal.store.interface import MEMORY, OnChange, StoreError
from kvhal.store.sizing import available_host_bytes, pool_size
from kvhal.tiers.health import RETRY_S
from kvhal.workers import start_thread

log = logging.getLogger(__name__)

# Faulting in a large pool takes minutes.
_START_S = 900.0


class Supervisor:
    """Runs the sidecar's process, and starts another if it dies. Raises `SetupError` if the first cannot."""

    def __init__(self, listener: socket.socket, settings: Settings) -> None:
        self._listener, self._launch = listener, Launch.of(settings, listener.fileno())
        self._closing = threading.Event()
        self._start()
        start_thread("kvhal-supervise", self._supervise)

    def close(self) -> None:
        self._closing.set()
        self._channel.close()
        self._listener.close()

    def _start(self) -> None:
        ours, theirs = map(close_in_children, socket.socketpair())
        with contextlib.ExitStack() as undo:
            undo.enter_context(ours)
            try:
                with theirs:
                    self.process = subprocess.Popen(
                        [sys.executable, "-m", Launch.__module__],
                        stdin=theirs.fileno(),
                        pass_fds=[self._listener.fileno()],
                        env=os.environ | {"PYTHONPATH": os.pathsep.join(sys.path)},
                    )
                undo.callback(self.process.wait)
                undo.callback(self.process.kill)
                wire = Wire(ours, msgspec.msgpack.Decoder(p.Done | p.Refusal))
                wire.send(self._launch, _START_S)
                reply = wire.receive(_START_S)
            except OSError as error:
                raise SetupError(
                    f"the sidecar that this engine's ranks share did not start ({error}); see the log above, "
                    "or run kvhal serve and set server"
                ) from None
            if isinstance(reply, p.Refusal):
                raise SetupError(reply.reason)
            undo.pop_all()
        self._channel = ours

    def _supervise(self) -> None:
        while True:
            self.process.wait()
            self._channel.close()
            if self._closing.wait(RETRY_S):
                return
            log.warning(
                "The engine's own sidecar ended with status %d; starting another", self.process.returncode
            )
            try:
                self._start()
            except SetupError as error:
                log.error("%s", error)
            if self._closing.is_set():
                self._channel.close()


class PrivateSidecar(SidecarClient):
    """To its rank it looks like a `LocalStore`: it reports changes, and the first rank gives its figures."""

    def __init__(
        self,
        name: str,
        settings: Settings,
        engines_on_host: int,
        stats: Stats,
        map_pool: Callable[[mmap.mmap], object],
    ) -> None:
        address = "\0kvhal-" + hashlib.sha256(f"{name} {settings}".encode(errors="replace")).hexdigest()
        self.supervisor = _start_or_join(address, settings, engines_on_host)
        self._on_change: OnChange = lambda *_: None
        self._changes_lock = threading.Lock()
        self._in_memory: set[bytes] = set()
        self._figures, self._earlier_counts = Counter[str](), Counter[str]()
        self._run = ""
        try:
            super().__init__(address, settings.timeout, stats, f"process {os.getpid()}", map_pool)
        except BaseException:
            self._stop_supervisor()
            raise
        self.on_ping = lambda _: self._take_changes()
        self._take_changes()

    def watch(self, on_change: OnChange) -> None:
        self._on_change = on_change

    def figures(self) -> Counter[str]:
        figures = self.stats.snapshot()
        if self.supervisor is not None:
            figures.update(self._figures)
            for name in () if self.readable else self._figures.keys() - _counters_in(self._figures):
                figures[name] = 0
        return figures

    def flush(self) -> bool:
        flushed = super().flush()
        self._take_changes()
        return flushed

    def close(self) -> bool:
        self.flush()
        self._stop_supervisor()
        return super().close()

    def _stop_supervisor(self) -> None:
        if self.supervisor is not None:
            self.supervisor.close()

    def _ping_message(self) -> p.Ping:
        """The rank reports its counts itself, so the sidecar's figures must not hold them too."""
        return p.Ping({})

    def _end_exchange(self, instance: Instance, connection: Connection, error: OSError | None) -> None:
        """What a store put in memory is reported before the store's result is."""
        super()._end_exchange(instance, connection, error)
        self._take_changes()

    def _lose(self) -> None:
        super()._lose()
        with self._changes_lock:
            while self._in_memory:
                self._on_change(MEMORY, self._in_memory.pop(), False)

    def _take_changes(self) -> None:
        with self._changes_lock, contextlib.suppress(StoreError), self.connection() as (_, connection):
            more = True
            while more:
                reply = connection.ask(p.TakeChanges(), p.Changes)
                for tier, key, held in reply.changes:
                    if tier == MEMORY:
                        (self._in_memory.add if held else self._in_memory.discard)(key)
                    self._on_change(tier, key, held)
                more = len(reply.changes) == p.MOST_KEYS
            if (
                connection.welcome.run != self._run
            ):  # A new process counts from zero, but a counter never falls.
                self._run, self._earlier_counts = connection.welcome.run, _counters_in(self._figures)
            figures = Counter(reply.figures)
            figures.update(self._earlier_counts)
            self._figures = figures


def _counters_in(figures: Counter[str]) -> Counter[str]:
    return Counter({name: count for name, count in figures.items() if not METRICS[name.split(".")[0]].gauge})


def _start_or_join(address: str, settings: Settings, engines_on_host: int) -> Supervisor | None:
    """Returns once the sidecar serves. If another rank fails to start it, this one tries, and says why."""
    deadline = time.monotonic() + _START_S
    while True:
        with contextlib.ExitStack() as undo:
            listener = undo.enter_context(close_in_children(socket.socket(socket.AF_UNIX)))
            try:
                listener.bind(address)
            except OSError as error:
                if error.errno != errno.EADDRINUSE or time.monotonic() > deadline:
                    raise SetupError(
                        f"the ranks of this engine cannot share a socket ({error}); run kvhal serve, and "
                        "set server"
                    ) from None
            else:
                listener.listen(p.MOST_CONNECTIONS)
                size_bytes = pool_size(settings.memory_size, engines_on_host, available_host_bytes())
                supervisor = Supervisor(listener, dataclasses.replace(settings, memory_size=size_bytes))
                undo.pop_all()
                return supervisor
        with contextlib.suppress(ConnectionError):
            Connection(address, _START_S).close()
            return None
        time.sleep(PING_S)
