"""An engine's use of the sidecar. Either may start first, die or come back; meanwhile everything misses."""

import contextlib
import logging
import mmap
import os
import threading
from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field
from pathlib import Path

from kvhal.config import Settings
from kvhal.config.values import format_size
from kvhal.engine.home import Attachment, Home, require_kernel, require_room
from kvhal.engine.mover import LocalMover, Mover
from kvhal.engine.transfer import Job
from kvhal.engine.visit import UnreachableError, Visit
from kvhal.errors import SetupError
from kvhal.hal import Copier, Device, Event, HalError, HostMemory, Stream
from kvhal.sidecar import protocol as p
from kvhal.sidecar import shares
from kvhal.sidecar.directory import SidecarDirectory
from kvhal.sidecar.link import Link, RemoteMover, RemoteVisit, close_all, failure_of

log = logging.getLogger(__name__)

_RETRY_S = 0.25
_PING_S = 1.0
# The first share on a device makes the sidecar start its runtime and pin the pool.
_SHARE_S = 300.0


@dataclass(eq=False)
class _Run:
    """One life of the sidecar. A transfer keeps the pool mapped by holding this."""

    control: Link
    host: HostMemory | None
    shares: dict[Attachment, str] = field(default_factory=dict)
    idle: list[Link] = field(default_factory=list)
    stalled: bool = False
    ended: bool = False


class SidecarHome(Home):
    def __init__(self, device: Device, settings: Settings, path: Path) -> None:
        super().__init__(device, settings)
        self._path = path
        if settings.transfer_mode == "server":
            shares.require_exportable(device)
        self._copier = None if settings.transfer_mode == "server" else Copier(device, settings.transfer)
        self._directory = SidecarDirectory(path, settings.timeout)
        self._control_lock = threading.Lock()
        self._to_share: list[Attachment] = []
        self._signals = threading.local()
        self._closing = threading.Event()
        self._run: _Run | None = None
        self._complaint = ""
        self._reported = Counter[str]()
        self._connect()
        threading.Thread(target=self._watch, name="kvhal-sidecar-watch", daemon=True).start()

    def attach(self, attachment: Attachment) -> None:
        with self._control_lock:
            if (run := self._run) is not None:
                require_room(attachment, run.control.welcome.pool_bytes, "the sidecar's")
            if self._copier is not None:
                if run is not None and run.host is not None:
                    require_kernel(attachment, self._copier, run.host)
                return
            shares.make_exportable(self.device, attachment.tables)
            if run is None or run.stalled:
                self._export(attachment)  # Only to refuse now what could never be shared.
            else:
                try:
                    self._share(run, attachment)
                except OSError:
                    run.control.hang_up()
            self._to_share.append(attachment)

    def locate(self, keys: Sequence[bytes]) -> list[str | None]:
        return self._directory.locate(keys)

    @contextlib.contextmanager
    def open(
        self, attachment: Attachment, job: Job, stream: Stream, after: Event
    ) -> Iterator[tuple[Visit, Mover]]:
        run = self._run
        if run is None or run.stalled or (run.host is None and attachment not in run.shares):
            raise UnreachableError("tier_error")
        link, visit = self._take_link(run), None
        try:
            visit = RemoteVisit(link, attachment.spaces, job, lambda error: self._note(run, error))
            with contextlib.closing(visit):
                yield visit, self._mover(run, attachment, visit, stream, after)
        finally:
            if visit is None or visit.failure or run.ended:
                link.close()
            else:
                run.idle.append(link)

    def watch(self, on_change: Callable[[str, bytes, bool], None]) -> None:
        """Other engines change the sidecar's contents too, so nothing of them is mirrored."""

    def figures(self) -> Counter[str]:
        figures, run = self.stats.snapshot(), self._run
        usable = run is not None and not run.stalled and all(one in run.shares for one in self._to_share)
        figures["tier_healthy.sidecar"] = int(usable)
        figures["sidecar_pool_bytes"] = run.control.welcome.pool_bytes if run is not None else 0
        return figures

    def flush(self) -> bool:
        if (run := self._run) is None or run.stalled:
            return False
        with (
            contextlib.suppress(OSError),
            contextlib.closing(Link(self._path, self.settings.timeout)) as link,
        ):
            link.send(p.Flush())
            while not (run.stalled or run.ended):  # It takes as long as the tiers make progress.
                if link.has_news(_RETRY_S):
                    return bool(link.expect(p.Done, link.receive(link.timeout_s)).count)
        return False

    def close(self, *, idle: bool) -> None:
        self._closing.set()
        self._directory.close()
        if (run := self._run) is not None:
            with contextlib.suppress(OSError):  # Its last counts; the reply is not awaited.
                run.control.send(p.Ping(dict(self.stats.snapshot() - self._reported)))
            run.control.hang_up()

    def _mover(
        self, run: _Run, attachment: Attachment, visit: RemoteVisit, stream: Stream, after: Event
    ) -> Mover:
        if run.host is not None and self._copier is not None:
            return LocalMover(attachment.tables, run.host, self._copier, stream, after, self.settings.timeout)
        if not hasattr(self._signals, "event"):
            self._signals.event = self.device.create_event(shareable=True)
            self._signals.handle = self.device.export_event(self._signals.event)
        return RemoteMover(
            visit, run.shares[attachment], stream, after, self._signals.event, self._signals.handle
        )

    def _take_link(self, run: _Run) -> Link:
        with contextlib.suppress(IndexError):
            return run.idle.pop()
        try:
            link = Link(self._path, self.settings.timeout)
        except OSError as error:
            self._note(run, error)
            raise UnreachableError(failure_of(error)) from None
        if link.welcome.run != run.control.welcome.run:  # Its offsets would be in another pool.
            link.close()
            raise UnreachableError("tier_error")
        return link

    def _note(self, run: _Run, error: OSError) -> None:
        self.stats.add("tier_errors.sidecar")
        run.stalled |= isinstance(error, TimeoutError)
        self._complain(f"The sidecar at {self._path} failed: {error}")

    def _complain(self, message: str, level: int = logging.WARNING) -> None:
        if message != self._complaint:
            self._complaint = message
            log.log(level, "%s. Serving goes on without it.", message)

    def _watch(self) -> None:
        while not self._closing.is_set():
            try:
                if self._run is None:
                    self._closing.wait(_RETRY_S)
                    self._connect()
                else:
                    self._check(self._run)
            except OSError as error:
                self._lose(error)
            except (SetupError, HalError) as error:
                self._complain(str(error), logging.ERROR)
                self._closing.wait(_PING_S)
        self._lose(None)

    def _connect(self) -> None:
        hello = p.Hello(p.VERSION, f"process {os.getpid()} on {self.device}", self._copier is not None)
        try:
            control = Link(self._path, self.settings.timeout, hello)
        except OSError as error:
            self._complain(f"No sidecar answers at {self._path} ({error.strerror or error})")
            return
        try:
            flags = mmap.MAP_SHARED | mmap.MAP_POPULATE
            mappings = [mmap.mmap(descriptor, 0, flags) for descriptor in control.pool_descriptors]
            self._run = _Run(control, self.device.register_host(mappings[0]) if hello.wants_pool else None)
        except BaseException:
            control.close()
            raise
        self._complaint = ""
        mode, size = "worker" if hello.wants_pool else "server", format_size(control.welcome.pool_bytes)
        log.info("Using the sidecar at %s, with a memory tier of %s, in %s mode", self._path, size, mode)

    def _check(self, run: _Run) -> None:
        """Raises `OSError` if the sidecar is gone."""
        with self._control_lock:
            for attachment in self._to_share:
                if attachment not in run.shares:
                    self._share(run, attachment)
            counts = self.stats.snapshot()
            run.control.send(p.Ping(dict(counts - self._reported)))
            self._reported = counts
            answered = run.control.has_news(self.settings.timeout)
            if answered:
                run.control.expect(p.Done, run.control.receive(self.settings.timeout))
            run.stalled = not answered
        if not answered:
            self._complain(f"The sidecar at {self._path} does not answer")
            while not (self._closing.is_set() or run.control.has_news(_RETRY_S)):
                pass
            run.control.expect(p.Done, run.control.receive(_RETRY_S))
            run.stalled, self._complaint = False, ""
            log.info("The sidecar at %s answers again", self._path)
        # It never speaks first, so this ends early only when it dies, or for a moment while memory is shared.
        run.control.has_news(_PING_S)

    def _export(self, attachment: Attachment) -> p.Share:
        try:
            return shares.export(self.device, attachment.tables)
        except HalError as error:
            raise SetupError(
                f"transfer_mode is server, but the KV memory cannot be exported ({error}); turn off the "
                f"allocator's expandable segments, or {shares.REMEDY}"
            ) from None

    def _share(self, run: _Run, attachment: Attachment) -> None:
        run.control.send(self._export(attachment))
        if isinstance(reply := run.control.receive(_SHARE_S), p.Failed):
            raise SetupError(
                f"transfer_mode is server, but the sidecar cannot open the KV memory ({reply.reason}); run "
                "both as one user, with the same devices, in the same IPC and process namespaces, or "
                f"{shares.REMEDY}"
            )
        run.shares[attachment] = run.control.expect(p.Shared, reply).name

    def _lose(self, error: OSError | None) -> None:
        with self._control_lock:
            run, self._run = self._run, None
        if run is None:
            return
        run.ended = True
        run.control.close()
        close_all(run.idle)
        if error is not None and not self._closing.is_set():
            self._complain(f"The sidecar at {self._path} is gone ({error})")
