"""Host memory that a device copies to and from."""

import contextlib
import mmap
import weakref
from collections.abc import Callable, Sequence
from dataclasses import dataclass

import torch

from kvhal.hal.errors import OutOfMemoryError

_MADV_WIPEONFORK = 18


@dataclass(frozen=True)
class Segment:
    """One registration with the driver. No single driver copy may cross its ends."""

    address: int
    size_bytes: int
    device_address: int | None
    """Where a device kernel sees the first byte, if it can."""


class HostMemory(contextlib.AbstractContextManager["HostMemory"]):
    """A page-aligned mapping, from `Device.allocate_host` or `Device.register_host`.

    `tensor` and `view` are the same bytes. Close it, or drop it, only after the copies that use it end.
    """

    def __init__(
        self, mapping: mmap.mmap, segments: Sequence[Segment], unpin: Callable[[Sequence[Segment]], None]
    ) -> None:
        self.view = memoryview(mapping)
        # Through a view of its own, so that the mapping cannot be closed under the tensor.
        self.tensor = torch.frombuffer(memoryview(mapping), dtype=torch.uint8)
        self.address = self.tensor.data_ptr()
        self.size_bytes = len(mapping)
        self.segments = tuple(segments)
        """Empty if the memory is pageable: copies are still right, but slower and perhaps synchronous."""
        # The finalizer holds the mapping, so that it is never unmapped while still registered.
        self._unpin = weakref.finalize(self, lambda _mapping: unpin(segments), memoryview(mapping))
        self._unpin.atexit = False  # At exit copies may still run, and the driver releases it anyway.

    @property
    def pinned(self) -> bool:
        return bool(self.segments)

    @property
    def closed(self) -> bool:
        return not self._unpin.alive

    @property
    def device_address(self) -> int | None:
        """Where a device kernel sees the whole of this memory as one range, or None if it does not."""
        if not self.segments or (first := self.segments[0].device_address) is None:
            return None
        in_line = all(part.device_address == first + part.address - self.address for part in self.segments)
        return first if in_line else None

    def close(self) -> None:
        """Unpin. The mapping itself goes when the last tensor or view of it does."""
        self._unpin()

    def __exit__(self, *_: object) -> None:
        self.close()


def map_anonymous(size_bytes: int) -> mmap.mmap:
    """Private, zeroed and not yet faulted in, so that a backend can still choose its NUMA node."""
    try:
        mapping = mmap.mmap(-1, size_bytes, flags=mmap.MAP_PRIVATE | mmap.MAP_ANONYMOUS)
    except (OSError, OverflowError) as error:
        raise OutOfMemoryError(
            f"cannot map {size_bytes} bytes of host memory ({error}); ask for less, or raise the "
            "address-space limit (ulimit -v)"
        ) from error
    with contextlib.suppress(OSError):  # A kernel without huge pages refuses the hint.
        mapping.madvise(mmap.MADV_HUGEPAGE)
    return mapping


def withhold_from_children(mapping: mmap.mmap) -> None:
    """A forked child gets zeros in place of an anonymous mapping's bytes.

    Otherwise a fork copies every pinned page or, on an older Linux, this process's next write moves it to a
    new page while the device keeps the old one.
    """
    with contextlib.suppress(OSError):  # Linux before 4.14, and some sandboxes.
        mapping.madvise(_MADV_WIPEONFORK)


def prefault(mapping: mmap.mmap) -> None:
    """Touch every page of a fresh mapping now: a first touch during a copy is many times slower."""
    torch.frombuffer(mapping, dtype=torch.uint8)[:: mmap.PAGESIZE].zero_()
