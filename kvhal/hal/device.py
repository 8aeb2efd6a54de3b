"""The three classes that a backend subclasses: a device, its streams and its events.

Streams run work in order and apart from the caller; events mark a point in a stream.
"""

import logging
import mmap
import resource
import weakref
from abc import ABC, abstractmethod
from collections.abc import Callable, Mapping, Sequence
from contextlib import AbstractContextManager
from dataclasses import dataclass, field
from itertools import pairwise
from typing import Any, ClassVar, Protocol

import torch

from kvhal.hal.capability import Capability, Evidence, Feature
from kvhal.hal.errors import DeviceError, UnavailableError, WaitTimeoutError
from kvhal.hal.host import HostMemory, Segment, map_anonymous, prefault, withhold_from_children
from kvhal.hal.ipc import EventHandle, MemoryHandle, Token

log = logging.getLogger(__name__)

# Drivers cap one registration, so memory is pinned in segments, halved while the driver refuses them.
LARGEST_SEGMENT_BYTES = 4 << 30
SMALLEST_SEGMENT_BYTES = 1 << 20


@dataclass(frozen=True)
class DeviceInfo:
    name: str
    identity: str
    """A name that is the same in every process that sees this device, whatever its index there."""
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


class Event(ABC):
    """Completes when the work queued before its latest `Stream.record` has ended.

    One that was never recorded is complete. If that work failed, `done` and `wait` raise
    `DeviceError`, and by then none of it is still running. Any thread may query or wait.
    """

    def __init__(self, device: "Device", *, timing: bool = False, shareable: bool = False) -> None:
        self.device = device
        self.timing = timing
        self.shareable = shareable
        self.imported = False
        """Opened from a handle: only the process that created an event records it."""

    def done(self) -> bool:
        """Never blocks."""
        return self._wait(0)

    def wait(self, timeout_s: float | None = None) -> None:
        """Block the calling thread. A time-out raises `WaitTimeoutError` and cancels nothing."""
        if timeout_s is not None and not timeout_s >= 0:
            raise ValueError(f"timeout_s is {timeout_s}; give seconds from 0 up, or None to wait for ever")
        if not self._wait(timeout_s):
            raise WaitTimeoutError(f"work on {self.device} did not end in {timeout_s} s and is still queued")

    def seconds_since(self, start: "Event") -> float:
        """The device's time from `start` to this event. Both must be timed, recorded and complete."""
        if not (self.timing and start.timing):
            raise ValueError("only timed events can be compared; create both with timing=True")
        if start.device is not self.device:
            raise ValueError(f"the events are on {start.device} and {self.device}; time one device at once")
        if not (self.done() and start.done()):
            raise ValueError("an event has not completed; wait for both before comparing them")
        return self._seconds_since(start)

    @abstractmethod
    def _wait(self, timeout_s: float | None) -> bool:
        """False on a time-out. Must release the GIL."""

    def _seconds_since(self, start: "Event") -> float:
        """For a backend that offers timing. Raises `ValueError` if either was never recorded."""
        raise self.device._unwritten("Event._seconds_since")


class Stream(AbstractContextManager["Stream"]):
    """Work runs in the order it was queued. Two streams are unordered unless one waits for the other.

    A failure surfaces on the next event recorded, and reaches any stream that waits for that event.
    Work queued between the two may be skipped. Queue from one thread at a time.
    """

    takes_every_core = False
    """Whether a kernel that runs on the CPU may use more threads than torch does, as someone waits for it."""

    def __init__(self, device: "Device") -> None:
        self.device = device
        self._closed = False

    def submit(self, work: Callable[[], object]) -> None:
        """Call `work` so that the torch operations or launches it issues are ordered on this stream.

        An accelerator calls it at once with the stream current; the CPU calls it later, on the stream's
        thread. The stream keeps `work`, and so all that it refers to, alive until its operations end.
        """
        self._require_open()
        self._submit(work)

    def copy(self, target: torch.Tensor, source: torch.Tensor) -> None:
        """Queue a copy of bytes between two contiguous tensors, each on this device or on the host."""
        for role, tensor in (("target", target), ("source", source)):
            if not tensor.is_contiguous():
                raise ValueError(
                    f"the {role} has strides {tensor.stride()}; use a CopyPlan for strided bytes"
                )
            if tensor.device.type != "cpu" and not self.device.owns(tensor):
                raise ValueError(f"the {role} is on {tensor.device}; use a stream of that device")
        if target.nbytes != source.nbytes:
            raise ValueError(
                f"the target has {target.nbytes} bytes and the source {source.nbytes}; slice one"
            )
        if not target.nbytes:
            return
        into, out_of = _as_bytes(target), _as_bytes(source)
        cuts = {0, into.nbytes}
        for tensor in (into, out_of):
            if tensor.device.type == "cpu":
                cuts.update(self.device.host_cuts(tensor.data_ptr(), tensor.nbytes))

        def work() -> None:
            for start, end in pairwise(sorted(cuts)):
                into[start:end].copy_(out_of[start:end], non_blocking=True)

        self.submit(work)

    def record(self, event: Event | None = None) -> Event:
        """Mark the work queued so far, with `event` or a new one. Earlier waits keep their earlier mark."""
        self._require_open()
        if event is None:
            event = self.device.create_event()
        self._require_own(event)
        if event.imported:
            raise ValueError("an event opened from a handle cannot be recorded; export one from this side")
        self._record(event)
        return event

    def wait(self, event: Event) -> None:
        """Hold later work on this stream until `event`'s latest record completes."""
        self._require_open()
        self._require_own(event)
        self._wait(event)

    def synchronize(self, timeout_s: float | None = None) -> None:
        """Block the calling thread until the work queued so far has ended."""
        self.record().wait(timeout_s)

    def native_handle(self) -> int:
        """The driver's name for this stream, or 0 where it has none.

        Read it inside `submit`, just before each driver call, and never keep it: on some platforms the
        read is what orders that call after earlier torch operations.
        """
        return 0

    def close(self) -> None:
        """Take no more work. What is queued still runs."""
        self._closed = True

    def __exit__(self, *_: object) -> None:
        self.close()

    def _require_open(self) -> None:
        if self._closed:
            raise ValueError(f"this stream of {self.device} is closed; create another")

    def _require_own(self, event: Event) -> None:
        if event.device is not self.device:
            raise ValueError(
                f"the event is on {event.device} and the stream on {self.device}; wait for it on the host"
            )

    @abstractmethod
    def _submit(self, work: Callable[[], object]) -> None:
        """An exception from `work` is not raised here: it surfaces on the next event."""

    @abstractmethod
    def _record(self, event: Event) -> None: ...

    @abstractmethod
    def _wait(self, event: Event) -> None: ...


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
        self.loaded_kernels: dict[str, tuple[Any, Capability]] = {}
        """Kept by `KernelLoader`, so that each kernel is checked once."""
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
        """The vendor's library, for kernels that call it themselves."""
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

    def create_worker_stream(self, *, high_priority: bool = False) -> Stream:
        """As `create_stream`, for a thread that only queues work and awaits it. It may do the work."""
        return self.create_stream(high_priority=high_priority)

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


def _as_bytes(tensor: torch.Tensor) -> torch.Tensor:
    flat = tensor.detach().view(-1)
    # A lone element counts as contiguous whatever its stride, but cannot be seen as bytes with that stride.
    return (flat if flat.stride(0) == 1 else flat.as_strided((1,), (1,))).view(torch.uint8)
