"""The Valkey and Redis tier, for one server or a Cluster.

A record is a head, which holds its size, and parts. They share a hash tag, so that one command writes or
reads them all. The server may evict any of them, so a record exists only while all of them do.
"""

import binascii
import contextlib
import logging
import re
import threading
from collections.abc import Collection, Iterator, Sequence
from pathlib import Path
from typing import Any

from kvhal.config.remote_url import RemoteUrl
from kvhal.format.record import KEY_BYTES, VERSION
from kvhal.tiers.registry import import_client
from kvhal.tiers.tier import Recency, Tier
from kvhal.tiers.valkey_direct import Address, DirectReader

log = logging.getLogger(__name__)

PART_BYTES = (1 << 20) - 4096
"""With the server's own header, a whole MiB would take the next size of allocation, a quarter larger."""
LARGEST_RECORD_BYTES = 1000 << 20
"""By default a server drops a client whose command passes 1 GiB."""
_LONGEST_HEAD_BYTES = len(str(LARGEST_RECORD_BYTES))
DEFAULT_PORT = 6379
_SCHEME = re.compile(r"(valkey|redis)(s?)(\+cluster)?")
_PREFIX = f"kvhal-v{VERSION}:"
_OUR_NAME = re.compile(rf"{_PREFIX}\{{([0-9a-f]{{{2 * KEY_BYTES}}})\}}(:[0-9]+)?".encode())
HASH_SLOTS = 16384
_NAMES_PER_SCAN = 1000
_KEYS_PER_BATCH = 256
# Short, so that an attempt made while the server was away does not delay the next.
_CONNECT_MS = 2000
_IN_A_CLUSTER = "the server is part of a Cluster; add +cluster to the scheme"
_REFUSALS = {
    "WRONGPASS|NOAUTH|Authentication": "the server refused the login; check the user and the password",
    "NOPERM|(?i:no permissions)": "the user lacks a permission; docs/tiers.md has the access rule",
    "certificate": "the server's certificate is not trusted; name its authority with ?ca_file=PATH",
    r"(?i)\bmoved": _IN_A_CLUSTER,
    "switch database": "the server has no such database; give a lower number",
}


class ValkeyTier(Tier):
    name = "valkey"

    def __init__(self, url: RemoteUrl, timeout_s: float) -> None:
        if not (scheme := _SCHEME.fullmatch(url.scheme)):
            raise url.refusal("the only form after the scheme is +cluster; for TLS write valkeys://")
        self._url, self._timeout_ms = url, max(1, round(timeout_s * 1000))
        self._tls, self._cluster = bool(scheme[2]), bool(scheme[3])
        url.allow_options(["ca_file"] if self._tls else [])
        if not url.addresses or (len(url.addresses) > 1 and not self._cluster):
            raise url.refusal("give one host, or several with +cluster after the scheme")
        if not re.fullmatch("0?" if self._cluster else "[0-9]{0,5}", url.path):
            raise url.refusal("only a database's number may follow the host, and none for a Cluster")
        if url.user and not url.password:
            raise url.refusal("it has a user and no password; write user:password@ or :password@")
        self._glide = import_client("glide_sync", url, "valkey")
        self._configuration = self._configure(self._cluster)
        self._lock = threading.Lock()
        self._client: Any = None
        self._calls = 0
        self._closed = False
        self._full = False
        self._direct = DirectReader(url, timeout_s, min(timeout_s, _CONNECT_MS / 1000))
        self._direct_failed = False
        self._owners: list[tuple[range, Address]] = []

    def prepare(self) -> None:
        try:
            with self._connection() as client:
                client.touch(names_of(bytes(KEY_BYTES), 0))
        except ConnectionError as error:
            answer = str(error.__context__)  # Unmasked: a short password may be part of a word.
            for pattern, cause in _REFUSALS.items():
                if re.search(pattern, answer):
                    raise self._url.refusal(cause) from None
            if "topology" in answer and self._is_one_server():
                raise self._url.refusal("the server is not a Cluster; leave +cluster out") from None
            raise
        with contextlib.suppress(ConnectionError), self._connection() as client:  # The user may lack INFO.
            info = str(client.custom_command(["INFO"]))
            if "cluster_enabled:1" in info and not self._cluster:
                raise self._url.refusal(_IN_A_CLUSTER)
            if "maxmemory_policy:allkeys" not in info or "\\nmaxmemory:0" in info:
                log.warning(
                    "%s will never evict kvhal's records; set its maxmemory, and maxmemory-policy "
                    "allkeys-lru",
                    self._url,
                )
        log.info("Valkey tier: %s", self._url)

    def contains(self, keys: Sequence[bytes]) -> list[bool]:
        whole = self._whole(keys, "EXISTS")
        return [key in whole for key in keys]

    def read(self, key: bytes, into: memoryview) -> int | None:
        """A hit takes one command."""
        if not self._tls and self._read_directly(key, into):
            return len(into)
        head, lengths = bytearray(_LONGEST_HEAD_BYTES), None
        with self._connection() as client:
            try:
                lengths = client.mget(names_of(key, len(into)), buffers=[memoryview(head), *parts_of(into)])
            except self._glide.RequestError as error:
                if "buffer" not in str(error).lower():
                    raise
            if lengths is None:  # A value is too long: the record has another size, or is damaged.
                (size_bytes,) = _sizes(client, [key])
                return len(into) + 1 if size_bytes == len(into) else size_bytes
        if (size_bytes := _size(bytes(head[: int(lengths[0] or 0)]))) != len(into):
            return size_bytes
        return None if None in lengths else sum(map(int, lengths[1:]))

    def write(self, key: bytes, record: memoryview, recency: Recency) -> bool:
        if len(record) > LARGEST_RECORD_BYTES:
            return False
        if self.contains([key])[0]:
            return True
        contents = [b"%d" % len(record), *parts_of(record)]
        with self._connection() as client:
            try:
                client.mset(dict(zip(names_of(key, len(record)), contents, strict=True)))
            except self._glide.RequestError as error:
                if "maxmemory" not in str(error):
                    raise
                if not self._full:
                    log.warning("%s is full, so saves to it are dropped until it has room", self._url)
                self._full = True
                return False
        self._full = False
        return True

    def touch(self, uses: Sequence[tuple[bytes, Recency]]) -> list[bool]:
        # Backwards, so that a prompt's start is the last of it to be used.
        whole = self._whole([key for key, _ in reversed(uses)], "TOUCH")
        return [key in whole for key, _ in uses]

    def delete(self, key: bytes) -> None:
        with self._connection() as client:
            client.unlink(names_of(key, _sizes(client, [key])[0] or 0))

    def records(self) -> Iterator[tuple[bytes, int]]:
        seen: set[bytes] = set()  # A scan may give a name twice.
        for found in self._scan():
            keys = list({key for key, name in found if name.endswith(b"}")} - seen)
            seen.update(keys)
            yield from self._whole(keys, "EXISTS").items()

    def head(self, key: bytes, size_bytes: int) -> bytes | None:
        with self._connection() as client:
            if (stored_bytes := _sizes(client, [key])[0]) is None:
                return None
            wanted = min(size_bytes, stored_bytes)
            parts = zip(names_of(key, wanted)[1:], range(wanted, 0, -PART_BYTES), strict=True)
            start = b"".join(client.getrange(name, 0, left - 1) for name, left in parts)
        return start if len(start) == wanted else None

    def clear(self, spaces: Collection[bytes] | None) -> int:
        """Parts whose head was evicted go too."""
        starts, count = (b"",) if spaces is None else tuple(spaces), 0
        for found in self._scan():
            if doomed := [(key, name) for key, name in found if key.startswith(starts)]:
                batch = self._batch()
                for _, name in doomed:
                    batch.unlink([name])
                with self._connection() as client:
                    counts = client.exec(batch, raise_on_error=True)
                for (key, name), removed in zip(doomed, counts, strict=True):
                    if removed and name.endswith(b"}"):
                        count += 1
                        if self.on_removed is not None:
                            self.on_removed(key)
        return count

    def close(self) -> None:
        with self._lock:
            self._closed = True
            self._direct.close()
            self._close_if_idle()

    def _read_directly(self, key: bytes, into: memoryview) -> bool:
        """False leaves the record to the library, which tells a miss from damage and follows a moved key."""
        if self._closed or not into or (address := self._owner(key)) is None:
            return False
        try:
            if self._direct.read(address, names_of(key, len(into)), b"%d" % len(into), parts_of(into)):
                self._direct_failed = False
                return True
        except TimeoutError as error:
            self._owners = []
            raise ConnectionError(f"{self._url}: {error}") from None
        except (OSError, ValueError) as error:
            if not self._direct_failed:
                log.info("A direct read from %s failed (%s), so its client library tries", self._url, error)
            self._direct_failed = True
        self._owners = []
        return False

    def _owner(self, key: bytes) -> Address | None:
        host, port = self._url.addresses[0]
        if not self._cluster:
            return host, port or DEFAULT_PORT
        if not (owners := self._owners):
            shares = []
            with (
                contextlib.suppress(ConnectionError),
                self._connection() as client,
            ):  # It may ask a dead node.
                shares = client.custom_command(["CLUSTER", "SLOTS"])
            owners = self._owners = [
                (range(first, last + 1), (node[0].decode(), node[1]))
                for first, last, node, *_ in shares
                if node[0] not in (None, b"", b"?")
            ]
        slot = hash_slot(key)
        return next((address for slots, address in owners if slot in slots), None)

    def _whole(self, keys: Sequence[bytes], counting_command: str) -> dict[bytes, int]:
        """The size of each record that has all of its parts, in two round trips for a batch of keys."""
        whole: dict[bytes, int] = {}
        with self._connection() as client:
            for start in range(0, len(keys), _KEYS_PER_BATCH):
                some = keys[start : start + _KEYS_PER_BATCH]
                sizes = zip(some, _sizes(client, some), strict=True)
                if not (listed := [(key, size, names_of(key, size)) for key, size in sizes if size]):
                    continue
                batch = self._batch()
                for _, _, names in listed:
                    batch.custom_command([counting_command, *names])
                counts = zip(listed, client.exec(batch, raise_on_error=True), strict=True)
                whole.update((key, size) for (key, size, names), count in counts if count == len(names))
        return whole

    def _scan(self) -> Iterator[list[tuple[bytes, bytes]]]:
        """Batches of kvhal's heads and parts, each as its record's key and its own name."""
        cursor = self._glide.ClusterScanCursor() if self._cluster else b"0"
        while True:
            with self._connection() as client:
                cursor, names = client.scan(cursor, match=f"{_PREFIX}*", count=_NAMES_PER_SCAN)
            ours = filter(None, map(_OUR_NAME.fullmatch, names))
            yield [(bytes.fromhex(match[1].decode()), match[0]) for match in ours]
            if cursor.is_finished() if self._cluster else cursor == b"0":
                return

    def _batch(self) -> Any:
        return (self._glide.ClusterBatch if self._cluster else self._glide.Batch)(is_atomic=False)

    @contextlib.contextmanager
    def _connection(self) -> Iterator[Any]:
        """One client for good: it reconnects by itself, and the library never frees one."""
        with self._lock:
            if self._closed:
                raise ConnectionError(f"{self._url} is closed")
            if self._client is None:
                # Unless the program has set it up, the library would log every retry to standard output.
                self._glide.Logger.init(self._glide.LogLevel.OFF)
                kind = self._glide.GlideClusterClient if self._cluster else self._glide.GlideClient
                self._client = kind.create(self._configuration)
            self._calls += 1
        try:
            yield self._client
        except self._glide.GlideError as error:
            cause = " ".join(str(error).split())
            if self._url.password:  # A server's error may quote the command that logs in.
                cause = cause.replace(" ".join(self._url.password.split()), "***")
            raise ConnectionError(f"{self._url}: {cause}") from None
        finally:
            with self._lock:
                self._calls -= 1
                self._close_if_idle()

    def _close_if_idle(self) -> None:
        """Closing frees native memory that a call under way still uses."""
        if self._closed and not self._calls and self._client is not None:
            self._client.close()

    def _is_one_server(self) -> bool:
        """The Cluster client fails alike on such a server and on a Cluster that is still forming."""
        with contextlib.suppress(self._glide.GlideError):
            client = self._glide.GlideClient.create(self._configure(cluster=False))
            with contextlib.closing(client):
                return "cluster_enabled:0" in str(client.custom_command(["INFO"]))
        return False

    def _configure(self, cluster: bool) -> Any:
        glide, url = self._glide, self._url
        addresses = url.addresses if cluster else url.addresses[:1]
        advanced = {"connection_timeout": min(self._timeout_ms, _CONNECT_MS), "tls_config": self._trust()}
        common = {
            "addresses": [glide.NodeAddress(host, port or DEFAULT_PORT) for host, port in addresses],
            "use_tls": self._tls,
            "credentials": glide.ServerCredentials(url.password, url.user or None) if url.password else None,
            "request_timeout": self._timeout_ms,
            "reconnect_strategy": glide.BackoffStrategy(num_of_retries=2, factor=100, exponent_base=2),
            "lazy_connect": True,
            # Version 3 logs in with HELLO. A server that lacks it quotes the command, password and all, and
            # the library prints such errors itself.
            "protocol": glide.ProtocolVersion.RESP2,
        }
        if cluster:
            return glide.GlideClusterClientConfiguration(
                advanced_config=glide.AdvancedGlideClusterClientConfiguration(**advanced), **common
            )
        return glide.GlideClientConfiguration(
            advanced_config=glide.AdvancedGlideClientConfiguration(**advanced),
            database_id=int(url.path or 0),
            **common,
        )

    def _trust(self) -> Any:
        if (file := self._url.options.get("ca_file")) is None:
            return None
        try:
            authorities = Path(file).read_bytes()
        except (OSError, ValueError):
            authorities = b""
        if b"BEGIN CERTIFICATE" not in authorities:
            raise self._url.refusal("ca_file must name a readable file of PEM certificates")
        return self._glide.TlsAdvancedConfiguration(root_pem_cacerts=authorities)


def names_of(key: bytes, size_bytes: int) -> list[bytes]:
    """The head, then the parts."""
    head = f"{_PREFIX}{{{key.hex()}}}".encode()
    return [head, *(b"%b:%d" % (head, part) for part in range(-(-size_bytes // PART_BYTES)))]


def hash_slot(key: bytes) -> int:
    return binascii.crc_hqx(key.hex().encode(), 0) % HASH_SLOTS


def parts_of(record: memoryview) -> list[memoryview]:
    return [record[start : start + PART_BYTES] for start in range(0, len(record), PART_BYTES)]


def _sizes(client: Any, keys: Sequence[bytes]) -> list[int | None]:
    return [_size(head) for head in client.mget([names_of(key, 0)[0] for key in keys])]


def _size(head: bytes | None) -> int | None:
    """A head that makes no sense counts as none, so the next save replaces it."""
    size_bytes = int(head) if head and len(head) <= _LONGEST_HEAD_BYTES and head.isdigit() else 0
    return size_bytes if 0 < size_bytes <= LARGEST_RECORD_BYTES else None
