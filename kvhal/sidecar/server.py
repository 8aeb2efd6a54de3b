"""The sidecar: a pool that engines map, the tiers below it, and a socket that only its owner can open."""

import contextlib
import fcntl
import grp
import logging
import mmap
import os
import socket
import stat
import threading
from pathlib import Path

import msgspec

from kvhal.config import Settings
from kvhal.config.values import format_size
from kvhal.engine.sizing import available_host_bytes, pool_size
from kvhal.engine.storage import Storage
from kvhal.errors import SetupError
from kvhal.hal.host import prefault
from kvhal.sidecar import protocol
from kvhal.sidecar.session import Common, Session
from kvhal.sidecar.shares import Opener
from kvhal.sidecar.wire import ProtocolError, Wire
from kvhal.stats import Stats

log = logging.getLogger(__name__)

_HELLO_S = 5.0
_ACCEPT_RETRY_S = 0.1


class Sidecar:
    """Serves from its creation until `close`, with a thread for each connection."""

    def __init__(self, path: Path, settings: Settings, group: str | None = None) -> None:
        self._path = path
        self._lock = threading.Lock()
        self._connections: set[socket.socket] = set()
        self._closing = threading.Event()
        with contextlib.ExitStack() as undo:
            undo.callback(os.close, _claim(path))
            size_bytes = pool_size(settings.memory_size, 1, available_host_bytes())
            self._pool_descriptor, mapping = _create_pool(max(size_bytes, 1))
            undo.callback(os.close, self._pool_descriptor)
            storage = Storage.open(memoryview(mapping), settings, Stats())
            undo.callback(storage.close, settings.timeout)
            self.common = Common(settings, storage, Opener(self._pool_descriptor, settings.transfer))
            self._listener = undo.enter_context(_listen(path, group))
            undo.callback(path.unlink, missing_ok=True)
            self._undo = undo.pop_all()
        threading.Thread(target=self._accept, name="kvhal-accept", daemon=True).start()
        log.info("Serving at %s, with a memory tier of %s", path, format_size(size_bytes))

    @property
    def connections(self) -> int:
        return len(self._connections)

    def close(self) -> None:
        """Finishes the writes to the lower tiers."""
        self._closing.set()
        # Ending a connection ends its leases, while its engine may still be copying from those slots.
        self.common.storage.pool.freeze()
        with self._lock:
            # Only the reading side: a copy must end before its client sees the connection end.
            for connection in (self._listener, *self._connections):
                with contextlib.suppress(OSError):
                    connection.shutdown(socket.SHUT_RD)
        self._undo.close()

    def _accept(self) -> None:
        while not self._closing.is_set():
            try:
                connection, _ = self._listener.accept()
            except OSError as error:
                if not self._closing.wait(_ACCEPT_RETRY_S):
                    log.warning("Cannot accept a connection: %s", error)
                continue
            wire = Wire(connection, msgspec.msgpack.Decoder(protocol.Request))
            if (refusal := self._admit(wire)) is not None:
                with connection:
                    _refuse(wire, refusal)

    def _admit(self, wire: Wire) -> str | None:
        """Returns why not."""
        with self._lock:
            if self._closing.is_set():
                return "the sidecar is closing"
            if len(self._connections) >= protocol.MOST_CONNECTIONS:
                return f"the sidecar already has its limit of {protocol.MOST_CONNECTIONS} connections"
            try:
                threading.Thread(target=self._serve, args=(wire,), name="kvhal-session", daemon=True).start()
            except RuntimeError:
                return "the sidecar cannot start another thread; raise its ulimit -u, or its pids limit"
            self._connections.add(wire.socket)
        return None

    def _serve(self, wire: Wire) -> None:
        try:
            serve_connection(wire, self.common, self._pool_descriptor)
        finally:
            with self._lock:
                self._connections.remove(wire.socket)
                wire.socket.close()


def serve_connection(wire: Wire, common: Common, pool_descriptor: int) -> None:
    """Until the client goes, or breaks the protocol. A client that is only slow keeps what it holds."""
    with contextlib.closing(Session(common)) as session:
        try:
            request = wire.receive(_HELLO_S)
            while True:
                if (reply := session.answer(request)) is not None:
                    with_pool = isinstance(request, protocol.Hello) and request.wants_pool
                    wire.send(reply, None, [pool_descriptor] if with_pool else [])
                request = wire.receive(None)
        except ProtocolError as error:
            log.warning("Ending a connection: %r", str(error)[:500])
            _refuse(wire, str(error)[:500])
        except OSError:
            pass


def _refuse(wire: Wire, reason: str) -> None:
    with contextlib.suppress(OSError):
        wire.send(protocol.Refusal(reason), _ACCEPT_RETRY_S)


def _claim(path: Path) -> int:
    """A lock beside the socket, which says that a sidecar lives there and ends with it."""
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
        descriptor = os.open(f"{path}.lock", os.O_RDWR | os.O_CREAT | os.O_NOFOLLOW, 0o600)
    except OSError as error:
        raise SetupError(
            f"server is {path}, where no socket can be made ({error.strerror}); name another"
        ) from None
    try:
        fcntl.flock(descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB)
    except OSError:
        os.close(descriptor)
        raise SetupError(f"a sidecar already serves {path}; stop it, or set server to another path") from None
    return descriptor


def _listen(path: Path, group: str | None) -> socket.socket:
    with contextlib.suppress(FileNotFoundError):
        if not stat.S_ISSOCK(path.lstat().st_mode):
            raise SetupError(f"server is {path}, which exists and is not a socket; name another path")
        path.unlink()  # Left by a sidecar that was killed.
    listener = socket.socket(socket.AF_UNIX)
    try:
        listener.bind(str(path))
        # Nobody can connect before `listen`, so the permissions are right from the first connection.
        if group is not None:
            os.chown(path, -1, int(group) if group.isdecimal() else grp.getgrnam(group).gr_gid)
        os.chmod(path, 0o600 if group is None else 0o660)
        listener.listen(protocol.MOST_CONNECTIONS)
    except (OSError, KeyError, OverflowError) as error:
        listener.close()
        path.unlink(missing_ok=True)
        whom = "" if group is None else f" for group {group!r}"
        raise SetupError(f"cannot listen at {path}{whom} ({error}); check server and --group") from None
    return listener


def _create_pool(size_bytes: int) -> tuple[int, mmap.mmap]:
    """A memory file: it reaches clients through the socket, and goes with the last process that maps it."""
    descriptor = os.memfd_create("kvhal-pool", os.MFD_CLOEXEC | os.MFD_ALLOW_SEALING)
    os.ftruncate(descriptor, size_bytes)
    fcntl.fcntl(descriptor, fcntl.F_ADD_SEALS, fcntl.F_SEAL_SHRINK | fcntl.F_SEAL_GROW | fcntl.F_SEAL_SEAL)
    mapping = mmap.mmap(descriptor, size_bytes)
    with contextlib.suppress(OSError):
        mapping.madvise(mmap.MADV_HUGEPAGE)
    prefault(mapping)
    return descriptor, mapping
