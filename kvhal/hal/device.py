"""One device of one platform. A backend is a subclass of `Device`."""

import logging
import mmap
import resource
import weakref
from abc import ABC, abstractmethod
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, ClassVar, Protocol

import torch

from kvhal.hal.capability import Capability, Evidence, Feature
from kvhal.hal.errors import DeviceError, UnavailableError
from kvhal.hal.host import HostMemory, Segment, map_anonymous, prefault, withhold_from_children
from kvhal.hal.ipc import EventHandle, MemoryHandle, Token
from kvhal.hal.stream import Event, Stream

if TYPE_CHECKING:
    from kvhal.hal.kernel import Kernel

log = logging.getLogger(__name__)

# Drivers cap one registration, so memory is pinned in segments, halved while the driver refuses them.
LARGEST_SEGMENT_BYTES = 4 << 30
SMALLEST_SEGMENT_BYTES = 1 << 20


@dataclass(frozen=True)
class DeviceInfo:
    name: str
    identity: str
    """The same in every process that sees this device, whatever its index there."""
    total_memory_bytes: int
    shares_host_memory: bool = False
    """Device allocations come out of the host's memory."""
    numa_node: int | None = None
    versions: Mapping[str, str] = field(default_factory=dict)
    physical: bool = False
    """The backend has seen real hardware behind the runtime. Speeds are reported only then."""


class Driver(Protocol):
    """A vendor's C library. Call its functions only in work submitted to a stream, which sets the device."""

    def function(self, name: str) -> Callable[..., int] | None:
        """A ctypes function that returns a status, 0 for success; None if this release lacks it."""

    def failure(self, name: str, status: int) -> DeviceError:
        """Words a status, and clears it. Call it on the thread that got it."""


class Device(ABC):
    """Get one from `open_device` or `device_of`. Any thread may call any method."""

    platform: ClassVar[str]
    """The name of the backend's entry point."""
    torch_type: ClassVar[str]
    """The `torch.device.type` of its memory."""
    evidence: ClassVar[Evidence]
    priority: ClassVar[int] = 0
    """Backends are asked from the highest down, to detect a platform and to claim a tensor."""
    detected: ClassVar[bool] = True
    """False for a backend that is used only when asked for by name."""

    _opened: ClassVar[dict[tuple[type["Device"], int], "Device"]] = {}

    def __init__(self, index: int, info: DeviceInfo) -> None:
        self.index = index
        self.info = info
        self.loaded_kernels: dict[str, tuple[Kernel | None, Capability]] = {}
        """Kept by `Copier`, so that each kernel is checked once."""
        self._host_memories: list[weakref.ref[HostMemory]] = []

    def __repr__(self) -> str:
        return f"{self.platform}:{self.index}"

    @classmethod
    @abstractmethod
    def count(cls) -> int:
        """How many devices this process sees. Raises `UnavailableError`, with the reason, if none."""

    @classmethod
    def open(cls, index: int = 0) -> "Device":
        """The process's one object for that device."""
        if (device := cls._opened.get((cls, index))) is None:
            if index not in range(count := cls.count()):
                raise UnavailableError(
                    f"there is no {cls.platform}:{index}; use an index from 0 to {count - 1}"
                )
            device = cls._opened.setdefault((cls, index), cls._create(index))
        return device

    @classmethod
    def claim(cls, tensor: torch.Tensor) -> "Device | None":
        """The device of this backend that holds `tensor`, if one does."""
        return cls.open(tensor.device.index or 0) if tensor.device.type == cls.torch_type else None

    @property
    def torch_device(self) -> torch.device:
        return torch.device("cpu") if self.torch_type == "cpu" else torch.device(self.torch_type, self.index)

    @property
    def cpu_addressable(self) -> bool:
        """Whether code on the host may read and write its memory, in work on its streams."""
        return self.torch_type == "cpu"

    def driver(self) -> Driver:
        """For kernels that call the vendor's library themselves."""
        raise UnavailableError(f"the {self.platform} backend has no driver to call")

    def owns(self, tensor: torch.Tensor) -> bool:
        """Raises `UnavailableError` for a tensor that is here, but in a form that no copy can take."""
        return tensor.device == self.torch_device

    @abstractmethod
    def capability(self, feature: Feature) -> Capability:
        """What the backend offers. `kvhal probe` tries it, and reports it broken if that fails."""

    @abstractmethod
    def free_memory_bytes(self) -> int: ...

    def allocate(self, size_bytes: int, *, shareable: bool = False) -> torch.Tensor:
        """Uninitialised device bytes, freed with the tensor. `shareable` ones can always be exported."""
        _require_size(size_bytes)
        if shareable:
            self._require(Feature.MEMORY_IPC)
        return self._allocate(size_bytes, shareable)

    def allocate_host(self, size_bytes: int, *, segment_bytes: int | None = None) -> HostMemory:
        """Zeroed, faulted-in host memory near this device, pinned as by `register_host`."""
        _require_size(size_bytes)
        mapping = map_anonymous(size_bytes)
        self._place_near(mapping)
        prefault(mapping)
        memory = self.register_host(mapping, segment_bytes=segment_bytes)
        if memory.pinned:
            withhold_from_children(mapping)
        return memory

    def register_host(self, mapping: mmap.mmap, *, segment_bytes: int | None = None) -> HostMemory:
        """Pin a writable mapping, in segments. If the driver refuses, log why and leave it pageable.

        `segment_bytes` caps one registration; by default they are as large as the driver takes.
        """
        step = LARGEST_SEGMENT_BYTES if segment_bytes is None else segment_bytes
        if step <= 0 or step % mmap.PAGESIZE:
            raise ValueError(f"segment_bytes is {step}; give a positive multiple of {mmap.PAGESIZE}")
        if memoryview(mapping).readonly:
            raise ValueError("the mapping is read-only; map it with write access")
        segments: list[Segment] = []
        if self.capability(Feature.PINNED_HOST_MEMORY).works:
            address = torch.frombuffer(mapping, dtype=torch.uint8).data_ptr()
            whole_pages_bytes = -(-len(mapping) // mmap.PAGESIZE) * mmap.PAGESIZE
            segments = self._pin_in_segments(address, whole_pages_bytes, step)
        memory = HostMemory(mapping, segments, self._unpin_segments)
        self._host_memories.append(weakref.ref(memory, self._host_memories.remove))
        return memory

    def host_cuts(self, address: int, size_bytes: int) -> list[int]:
        """The offsets inside a host range at which a driver copy must be split, in order."""
        memories = (reference() for reference in tuple(self._host_memories))
        starts = (part.address for memory in memories if memory for part in memory.segments)
        return sorted({start - address for start in starts if address < start < address + size_bytes})

    @abstractmethod
    def create_stream(self, *, high_priority: bool = False) -> Stream:
        """A stream apart from the caller's torch work. Priority is a hint."""

    @abstractmethod
    def current_stream(self) -> Stream:
        """The stream on which the calling thread's torch operations run."""

    def create_event(self, *, timing: bool = False, shareable: bool = False) -> Event:
        if timing and shareable:
            raise ValueError("an event cannot be both timed and shareable; create one of each")
        if timing:
            self._require(Feature.EVENT_TIMING)
        if shareable:
            self._require(Feature.EVENT_IPC)
        return self._create_event(timing, shareable)

    def export_memory(self, tensor: torch.Tensor) -> MemoryHandle:
        """Name a contiguous tensor's bytes to other processes. Keep it alive while they use them."""
        self._require(Feature.MEMORY_IPC)
        if not self.owns(tensor):
            raise ValueError(f"the tensor is not in the memory of {self}; export it from its own device")
        if not tensor.is_contiguous() or not tensor.nbytes:
            raise ValueError(
                f"a tensor of shape {tuple(tensor.shape)} and strides {tensor.stride()} is not one run of "
                "bytes; export the tensor that it is a view of"
            )
        return MemoryHandle(self.platform, self.info.identity, tensor.nbytes, self._export_memory(tensor))

    def open_memory(self, handle: MemoryHandle) -> torch.Tensor:
        """Another process's bytes, mapped until the tensor and its views are dropped."""
        self._require(Feature.MEMORY_IPC)
        self._require_mine(handle)
        return self._open_memory(handle)

    def export_event(self, event: Event) -> EventHandle:
        """Name an event to other processes, which see every later record too. Keep it alive meanwhile."""
        if event.device is not self or not event.shareable or event.imported:
            raise ValueError(f"only an event that {self} created with shareable=True can be exported")
        return EventHandle(self.platform, self.info.identity, self._export_event(event))

    def open_event(self, handle: EventHandle) -> Event:
        """Another process's event, to query and wait for."""
        self._require(Feature.EVENT_IPC)
        self._require_mine(handle)
        event = self._open_event(handle)
        event.imported = True
        return event

    def _require(self, feature: Feature) -> None:
        if not (capability := self.capability(feature)).works:
            raise UnavailableError(f"{self} has no {feature.value}: {capability.reason}")

    def _require_mine(self, handle: MemoryHandle | EventHandle) -> None:
        if (handle.platform, handle.device_identity) != (self.platform, self.info.identity):
            raise ValueError(
                f"{handle} is not for {self}, whose identity is {self.info.identity}; open it on the device "
                "with the handle's identity"
            )

    def _pin_in_segments(self, address: int, size_bytes: int, step: int) -> list[Segment]:
        segments: list[Segment] = []
        pinned = 0
        while pinned < size_bytes:
            step = min(step, size_bytes - pinned)
            try:
                segments.append(Segment(address + pinned, step, self._pin(address + pinned, step)))
                pinned += step
            except DeviceError as error:
                if step <= SMALLEST_SEGMENT_BYTES:
                    self._unpin_segments(segments)
                    _warn_unpinned(self, size_bytes, pinned, error)
                    return []
                step = 1 << (step - 1).bit_length() - 1
        return segments

    def _unpin_segments(self, segments: Sequence[Segment]) -> None:
        for segment in segments:
            try:
                self._unpin(segment.address)
            except DeviceError as error:
                log.warning("%s did not unpin %d bytes: %s", self, segment.size_bytes, error)

    @classmethod
    @abstractmethod
    def _create(cls, index: int) -> "Device": ...

    @abstractmethod
    def _allocate(self, size_bytes: int, shareable: bool) -> torch.Tensor:
        """A one-dimensional uint8 tensor. Raises `OutOfMemoryError`."""

    @abstractmethod
    def _create_event(self, timing: bool, shareable: bool) -> Event: ...

    # The hooks below are called only if the backend offers their feature.

    def _place_near(self, mapping: mmap.mmap) -> None:  # noqa: B027
        """Ask for the untouched pages of `mapping` to come from the device's NUMA node."""

    def _pin(self, address: int, size_bytes: int) -> int | None:
        """Register whole pages. Returns the address that kernels use, if any. Raises `DeviceError`."""
        raise self._unwritten("_pin")

    def _unpin(self, address: int) -> None:
        raise self._unwritten("_unpin")

    def _export_memory(self, tensor: torch.Tensor) -> Token:
        raise self._unwritten("_export_memory")

    def _open_memory(self, handle: MemoryHandle) -> torch.Tensor:
        raise self._unwritten("_open_memory")

    def _export_event(self, event: Event) -> Token:
        raise self._unwritten("_export_event")

    def _open_event(self, handle: EventHandle) -> Event:
        raise self._unwritten("_open_event")

    def _unwritten(self, hook: str) -> DeviceError:
        return DeviceError(f"the {self.platform} backend offers a feature but does not define its {hook}")


def _require_size(size_bytes: int) -> None:
    if not isinstance(size_bytes, int) or not 0 < size_bytes < 1 << 63:
        raise ValueError(f"size_bytes is {size_bytes!r}; give a positive whole number of bytes")


def _warn_unpinned(device: Device, size_bytes: int, pinned_bytes: int, error: DeviceError) -> None:
    limit, _ = resource.getrlimit(resource.RLIMIT_MEMLOCK)
    if limit != resource.RLIM_INFINITY and limit < size_bytes:
        cause = f"the locked-memory limit of {limit} bytes: raise it (ulimit -l, or --ulimit memlock=-1)"
    else:
        cause = "the driver's cap on registered memory: raise it"
    log.warning(
        "%s pinned only %d of %d bytes of host memory (%s), so all of it stays pageable and copies are "
        "slower. The likely limit is %s, or ask for less.",
        *(device, pinned_bytes, size_bytes, error, cause),
    )
