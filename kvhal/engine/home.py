"""Where a cache's records live: in this process or, through `kvhal.sidecar`, in a sidecar."""

import contextlib
import logging
import mmap
from abc import ABC, abstractmethod
from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass

from kvhal.config import Settings
from kvhal.config.values import format_size
from kvhal.engine.mover import LocalMover, Mover
from kvhal.engine.sizing import available_host_bytes, pool_size
from kvhal.engine.storage import Storage
from kvhal.engine.transfer import Job
from kvhal.engine.visit import LocalVisit, Visit
from kvhal.errors import SetupError
from kvhal.format.space import KeySpace
from kvhal.hal import SKIP, Copier, CopyPlan, Device, Direction, Event, HostMemory, PageTable, Stream
from kvhal.stats import Stats

log = logging.getLogger(__name__)


@dataclass(frozen=True, eq=False)
class Attachment:
    """One shard's groups: their records, and their device memory."""

    spaces: Sequence[KeySpace]
    tables: Sequence[PageTable]


class Home(ABC):
    def __init__(self, device: Device, settings: Settings) -> None:
        self.device = device
        self.settings = settings
        self.stats = Stats()

    @abstractmethod
    def attach(self, attachment: Attachment) -> None:
        """Raises `SetupError` or `HalError` if it could never be stored or restored here."""

    @abstractmethod
    def locate(self, keys: Sequence[bytes]) -> list[str | None]:
        """The nearest tier that holds each key. A tier that fails holds nothing."""

    @abstractmethod
    def open(
        self, attachment: Attachment, job: Job, stream: Stream, after: Event
    ) -> contextlib.AbstractContextManager[tuple[Visit, Mover]]: ...

    @abstractmethod
    def watch(self, on_change: Callable[[str, bytes, bool], None]) -> None:
        """As `Storage.watch`."""

    @abstractmethod
    def figures(self) -> Counter[str]:
        """The counts of `stats`, and the gauges."""

    @abstractmethod
    def flush(self) -> bool: ...

    @abstractmethod
    def close(self, *, idle: bool) -> None:
        """Unless `idle`, a copy may still be using the pool."""


class LocalHome(Home):
    def __init__(self, device: Device, settings: Settings, ranks_on_host: int) -> None:
        super().__init__(device, settings)
        self._copier = Copier(device, settings.transfer)
        size_bytes = pool_size(settings.memory_size, ranks_on_host, available_host_bytes())
        self.host = device.allocate_host(max(size_bytes, 1))
        self.storage = Storage.open(self.host.view, settings, self.stats)
        total = f", {format_size(size_bytes * ranks_on_host)} in total for {ranks_on_host} ranks on this host"
        log.info(
            "Memory tier: %s for %s%s%s",
            format_size(size_bytes),
            device,
            total if ranks_on_host > 1 else "",
            " (chosen to fit; set memory_size to change it)" if settings.memory_size is None else "",
        )

    def attach(self, attachment: Attachment) -> None:
        require_room(attachment, self.host.size_bytes, "this process's")
        require_kernel(attachment, self._copier, self.host)

    def locate(self, keys: Sequence[bytes]) -> list[str | None]:
        return self.storage.locate(keys)

    @contextlib.contextmanager
    def open(
        self, attachment: Attachment, job: Job, stream: Stream, after: Event
    ) -> Iterator[tuple[Visit, Mover]]:
        mover = LocalMover(attachment.tables, self.host, self._copier, stream, after, self.settings.timeout)
        with contextlib.closing(
            LocalVisit(self.storage, attachment.spaces, job.hashes, job.stamp_ns)
        ) as visit:
            yield visit, mover

    def watch(self, on_change: Callable[[str, bytes, bool], None]) -> None:
        self.storage.watch(on_change)

    def figures(self) -> Counter[str]:
        return self.storage.figures()

    def flush(self) -> bool:
        return self.storage.flush(self.settings.timeout)

    def close(self, *, idle: bool) -> None:
        written = self.storage.close(self.settings.timeout)
        if idle:  # Otherwise the memory is unpinned when it is dropped.
            self.host.close()
            if written and isinstance(mapping := self.host.view.obj, mmap.mmap):
                with contextlib.suppress(OSError):  # Locked pages go only when the cache is dropped.
                    mapping.madvise(mmap.MADV_DONTNEED)


def require_room(attachment: Attachment, pool_bytes: int, whose: str) -> None:
    for space in attachment.spaces:
        if space.record_bytes > pool_bytes:
            raise SetupError(
                f"one chunk of {space.chunk_tokens} tokens takes {format_size(space.record_bytes)}, but "
                f"{whose} pool has {format_size(pool_bytes)}; raise memory_size or lower chunk_tokens"
            )


def require_kernel(attachment: Attachment, copier: Copier, host: HostMemory) -> None:
    """A kernel that was asked for by name refuses now, not while serving."""
    for space, table in zip(attachment.spaces, attachment.tables, strict=True):
        for direction in Direction:
            copier.kernel_for(CopyPlan(direction, table, [0] + [SKIP] * (space.record_blocks - 1), host))
