"""The Mooncake tier. A record is one object, which moves between the store and the pool with no copy here.

Mooncake's client reports failures as negative codes. Its `health_check` calls a dead master healthy, so only
the outcome of real calls counts.
"""

import atexit
import contextlib
import logging
import math
import mmap
import os
import re
import socket
import threading
import time
from collections import deque
from collections.abc import Collection, Iterator, Sequence
from concurrent.futures import Future
from typing import Any, NamedTuple

from kvhal.config.remote_url import RemoteUrl
from kvhal.config.values import format_size
from kvhal.errors import SetupError
from kvhal.format.record import VERSION
from kvhal.native import address_of
from kvhal.tiers.connections import Address, NativeClient, SocketPool
from kvhal.tiers.mooncake_config import read_config
from kvhal.tiers.registry import import_client
from kvhal.tiers.tier import AbandonedReadError, Recency, Tier

log = logging.getLogger(__name__)

_PREFIX = f"kvhal-v{VERSION}-"
KEYS_PER_CALL = 512
"""Thousands of transfers in one call overflow the client's queues, and can leave it unusable."""
_BAD_ARGUMENT, _BEING_WRITTEN, _NOT_FOUND, _LEASE_EXPIRED, _TRANSFER_FAILED = -600, -703, -704, -707, -800
_ABSENT = (_NOT_FOUND, _BEING_WRITTEN, _LEASE_EXPIRED)
_FULL = (-200, -1700)  # The store has no room, or the tenant is at its quota.
_CAUSES = {
    _TRANSFER_FAILED: "a member of the store did not take the transfer",
    -900: "the master cannot be reached",
    -901: "the master did not answer",
}
_LONGEST_CALL_S = 3.0
# The master evicts in the background, so a burst of saves can find a store full that soon has room.
_EVICTION_WAIT_S = 1.0
_EVICTION_GLANCE_S = 0.05
_REJOIN_PAUSE_S = 30.0
# After this long the client reports a transfer as failed, but does not cancel it.
_GIVES_UP_S = 60.0
_ADDRESS = re.compile(r"(?:\[([0-9a-fA-F:.]+)\]|([\w.-]+)):([0-9]{1,5})\b", re.ASCII)


class _Read(NamedTuple):
    name: str
    into: memoryview
    code: "Future[int]"


class MooncakeTier(Tier):
    name = "mooncake"

    def __init__(self, url: RemoteUrl, timeout_s: float) -> None:
        self._url, self._config = url, read_config(url)
        self._timeout_s, self._call_s = timeout_s, min(timeout_s, _LONGEST_CALL_S)
        # The client takes these only from the environment. Its own are 30 s a call and 90 s to join.
        for variable, value in {
            "MC_RPC_TIMEOUT_MS": self._call_s * 1000,
            "MC_RPC_CONNECT_TIMEOUT_MS": self._call_s * 1000,
            "MC_TCP_PROGRESS_TIMEOUT_SEC": timeout_s,
            "MC_TCP_STATUS_TIMEOUT_SEC": timeout_s,
            "MC_STORE_CLIENT_SETUP_RETRIES": 2,
        }.items():
            os.environ.setdefault(variable, str(math.ceil(value)))
        hint = ", and install libibverbs, libnuma and libcurl"
        self._mooncake = import_client("mooncake.store", url, "mooncake", hint)
        self._client, self._sockets = NativeClient(self._join), SocketPool(self._call_s, self._call_s)
        master = _ADDRESS.fullmatch(self._config.master_server_address)
        self._masters = [_address(master)] if master else []  # Unknown if etcd names it.
        self._pool: memoryview | None = None
        self._rejoin_at = 0.0
        self._reading = threading.Lock()
        self._waiting: deque[_Read] = deque()
        self._lends = self._full = self._stale = False

    def use_pool(self, memory: memoryview) -> None:
        self._pool = memory

    def prepare(self) -> None:
        self._lends = True
        with self.connection():
            lent = format_size(self._config.global_segment_size)
            master, protocol = self._config.master_server_address, self._config.protocol
            log.info("Mooncake tier: %s over %s; this process lends it %s", master, protocol, lent)

    def contains(self, keys: Sequence[bytes]) -> list[bool]:
        found: list[bool] = []
        with self.connection() as store:
            for start in range(0, len(keys), KEYS_PER_CALL):
                codes = store.batch_is_exist([name_of(key) for key in keys[start : start + KEYS_PER_CALL]])
                found += (self._checked(code, *_ABSENT) == 1 for code in codes)
        return found

    def read(self, key: bytes, into: memoryview) -> int | None:
        """Reads that arrive while a call is under way go together in the next."""
        with self.connection() as store, self._registered(store, into):
            self._waiting.append(read := _Read(name_of(key), into, Future()))
            while not read.code.done():
                with self._reading:
                    if not read.code.done():
                        self._read_waiting(store)
            code = read.code.result()
            # The buffer is too short, unless the size says otherwise.
            if code == _BAD_ARGUMENT and (size_bytes := store.get_size(read.name)) != len(into):
                code = size_bytes
        return self._size_read(code)

    def write(self, key: bytes, record: memoryview, recency: Recency) -> bool:
        deadline = time.monotonic() + (0 if self._full else min(_EVICTION_WAIT_S, self._call_s / 2))
        with self.connection() as store, self._registered(store, record):
            while True:
                # A put succeeds on an object that another has begun, and may never finish.
                if (code := store.get_size(name_of(key))) == _NOT_FOUND:
                    (code,) = store.batch_put_from([name_of(key)], [address_of(record)], [len(record)])
                if self._checked(code, *_FULL, *_ABSENT) >= 0 or time.monotonic() >= deadline:
                    break
                time.sleep(_EVICTION_GLANCE_S)
        if code in _FULL and not self._full:
            log.warning(
                "%s is full, or no member lends it memory (global_segment_size), so saves to it are dropped "
                "until it has room",
                self._url,
            )
        self._full = code in _FULL
        return bool(code >= 0)

    def touch(self, uses: Sequence[tuple[bytes, Recency]]) -> list[bool]:
        """A look-up renews an object's lease, and the oldest lease is evicted first. So a start goes last."""
        return self.contains([key for key, _ in reversed(uses)])[::-1]

    def delete(self, key: bytes) -> None:
        with self.connection() as store:  # By force, as the read that found it damaged has leased it.
            self._checked(store.remove(name_of(key), True), *_ABSENT)

    def head(self, key: bytes, size_bytes: int) -> bytes | None:
        with self.connection() as store:
            if (stored_bytes := self._size_read(store.get_size(name_of(key)))) is None:
                return None
            wanted = min(size_bytes, stored_bytes)
            with self._registered(store, into := memoryview(mmap.mmap(-1, wanted))):
                codes = store.get_into_ranges(
                    [address_of(into)], [[name_of(key)]], [[[0]]], [[[0]]], [[[wanted]]]
                )
        return bytes(into) if self._size_read(codes[0][0][0]) == wanted else None

    def clear(self, spaces: Collection[bytes] | None) -> int:
        starts = [b""] if spaces is None else spaces
        with self.connection() as store:
            patterns = (f"^{name_of(start)}[0-9a-f]*$" for start in starts)
            return sum(self._checked(store.remove_by_regex(pattern, True)) for pattern in patterns)

    def close(self) -> None:
        self._sockets.close()
        self._client.close()

    def _read_waiting(self, store: Any) -> None:
        """Given a name twice in one call, the client fills one buffer and reports success for both."""
        batch: dict[str, _Read] = {}
        for _ in range(min(len(self._waiting), KEYS_PER_CALL)):
            read = self._waiting.popleft()
            if batch.setdefault(read.name, read) is not read:
                self._waiting.append(read)
        buffers, started = [read.into for read in batch.values()], time.monotonic()
        try:
            codes = store.batch_get_into(list(batch), list(map(address_of, buffers)), list(map(len, buffers)))
            outcomes = list(zip(batch.values(), codes, strict=True))
        except Exception as error:  # noqa: BLE001 - each reader raises it
            for read in batch.values():
                read.code.set_exception(error)
        else:
            for read, code in outcomes:
                if code == _TRANSFER_FAILED and time.monotonic() - started >= _GIVES_UP_S:
                    read.code.set_exception(AbandonedReadError(f"{self._url} gave up on a transfer"))
                else:
                    read.code.set_result(code)

    def _size_read(self, code: int) -> int | None:
        """The master lists a lost member's objects for some seconds. They are misses; the rest still hit."""
        if code == _TRANSFER_FAILED and not self._stale:
            log.warning("A member of %s did not send a record; its records count as misses", self._url)
        if code not in _ABSENT:
            self._stale = code == _TRANSFER_FAILED
        return code if self._checked(code, _TRANSFER_FAILED, *_ABSENT) >= 0 else None

    def _checked(self, code: int, *expected: int) -> int:
        if code < 0 and code not in expected:
            raise ConnectionError(f"{self._url}: {_CAUSES.get(code, 'the client failed')} (code {code})")
        return code

    @contextlib.contextmanager
    def _registered(self, store: Any, buffer: memoryview) -> Iterator[None]:
        """The pool is registered once; other memory for one call."""
        if self._pool is not None and 0 <= address_of(buffer) - address_of(self._pool) < len(self._pool):
            yield
            return
        self._checked(store.register_buffer(address_of(buffer), len(buffer)))
        try:
            yield
        finally:
            store.unregister_buffer(address_of(buffer))

    def connection(self) -> contextlib.AbstractContextManager[Any]:
        """One client for good: it rejoins a restarted master by itself."""
        try:
            self._sockets.check(self._masters)
        except ConnectionError as error:
            raise ConnectionError(f"{self._url}: its master at {error}") from None
        return self._client.use()

    def _join(self) -> Any:
        """`setup` holds the interpreter's lock, which stops serving: so only with servers that answer."""
        config = self._config
        if time.monotonic() < self._rejoin_at:
            raise ConnectionError(f"{self._url} would not let this process join; it is tried again later")
        own_address = self._greet("master", config.master_server_address)
        self._greet("metadata server", config.metadata_server)
        # A process that only looks keys up needs no memory.
        sizes = (config.global_segment_size, config.local_buffer_size) if self._lends else (0, 0)
        store = self._mooncake.MooncakeDistributedStore()
        try:
            if store.setup(
                config.local_hostname or own_address or socket.gethostname(),
                config.metadata_server,
                *sizes,
                config.protocol,
                config.device_name,
                config.master_server_address,
                **({"tenant_id": config.tenant_id} if config.tenant_id else {}),
            ):
                self._greet("master", config.master_server_address)  # If it has gone, no setting is at fault.
                raise self._url.refusal(
                    f"its master answers, but the client could not join over {config.protocol!r}; check "
                    "protocol, device_name, local_hostname and metadata_server against Mooncake's log"
                )
            if self._pool is not None and (
                code := store.register_buffer(address_of(self._pool), len(self._pool))
            ):
                store.close()
                raise self._url.refusal(
                    f"the client could not register the pool's {format_size(len(self._pool))} (code {code}); "
                    "raise the locked-memory limit, or lower memory_size"
                )
        except SetupError:
            self._rejoin_at = time.monotonic() + _REJOIN_PAUSE_S
            raise
        # A call that returns while the interpreter is ending aborts the process.
        atexit.register(self._client.close, self._timeout_s + 2 * _LONGEST_CALL_S)
        return store

    def _greet(self, role: str, servers: str) -> str | None:
        """Raises unless one of the servers runs. Returns this host's address towards it.

        The kernel accepts connections for a stopped process too, but only a running one answers a hang-up.
        """
        failure = None
        for match in _ADDRESS.finditer(servers.rpartition("@")[2]):
            try:
                with socket.create_connection(_address(match), self._call_s) as peer:
                    own_address: str = peer.getsockname()[0]
                    peer.shutdown(socket.SHUT_WR)
                    peer.recv(1)
                return own_address
            except (OSError, ValueError, OverflowError) as error:
                failure = ConnectionError(f"{self._url}: its {role} at {match[0]} does not answer ({error})")
        if failure is not None:
            raise failure
        return None


def _address(match: re.Match[str]) -> Address:
    return match[1] or match[2], int(match[3])


def name_of(key: bytes) -> str:
    return _PREFIX + key.hex()
