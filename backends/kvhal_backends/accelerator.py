"""A device behind a torch device module: `torch.cuda`, or a plug-in's module of the same shape."""

import importlib
import mmap
import os
import socket
from abc import abstractmethod
from collections.abc import Iterator, Mapping
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any, ClassVar

import msgspec
import torch

from kvhal.hal import (
    Capability,
    Device,
    DeviceError,
    DeviceInfo,
    Event,
    EventHandle,
    Feature,
    HalError,
    MemoryHandle,
    OutOfMemoryError,
    State,
    Token,
    UnavailableError,
)
from kvhal_backends import numa
from kvhal_backends.accelerator_streams import ExportedEvent, ImportedEvent, StreamDevice
from kvhal_backends.host_ipc import SharedBytes


class _SharedStorage(msgspec.Struct):
    """What torch's storage IPC needs besides the device's index, in its order. Handles are hex."""

    handle: str
    size_bytes: int
    offset: int
    counter_handle: str
    counter_offset: int
    event_handle: str
    waits_for_event: int


class Accelerator(StreamDevice):
    """A vendor's subclass adds detection, versions, its PCI address and host registration."""

    priority = 10
    plugin: ClassVar[str]
    """The module that provides `torch.<torch_type>`."""
    install_hint: ClassVar[str]
    visible_variable: ClassVar[str]
    device_files: ClassVar[tuple[str, ...]]
    """Path prefixes of the kernel driver's device files."""
    needs: ClassVar[Mapping[Feature, str]] = {}
    """For each feature that older software lacks, the releases that are known to bring it."""

    def __init__(self, index: int) -> None:
        self._attach(index, self._load_api())
        self._capabilities: dict[Feature, Capability] = {}
        with self.calling("describe itself"):
            super().__init__(index, self._describe(self.api.get_device_properties(index)))

    @classmethod
    def count(cls) -> int:
        api = cls._load_api()
        try:
            if api.is_available() and (count := int(api.device_count())):
                return count
        except RuntimeError as error:
            raise UnavailableError(f"{cls.plugin} cannot count devices: {error}") from error
        reason = cls._driver_fault()
        if reason is None and (visible := os.environ.get(cls.visible_variable)) is not None:
            reason = f"{cls.visible_variable}={visible!r} leaves no device visible; unset it, or name one"
        raise UnavailableError(reason or "the driver reports no device; in a container, pass one in")

    def capability(self, feature: Feature) -> Capability:
        if feature not in self._capabilities:
            if (lack := self._lack(feature)) is None:
                self._capabilities[feature] = Capability(State.WORKS, self._caveat(feature))
            else:
                remedy = f"; it comes with {self.needs[feature]}" if feature in self.needs else ""
                self._capabilities[feature] = Capability(State.ABSENT, lack + remedy)
        return self._capabilities[feature]

    def free_memory_bytes(self) -> int:
        with self.calling("report its free memory"):
            free = int(self.api.mem_get_info(self.index)[0])
        # The driver counts the page cache as used, though Linux gives it up.
        if self.info.shares_host_memory:
            _, _, rest = Path("/proc/meminfo").read_text().partition("MemAvailable:")
            free = min(int(rest.split()[0]) << 10, self.info.total_memory_bytes)
        return free

    @classmethod
    def _load_api(cls) -> Any:
        try:
            importlib.import_module(cls.plugin)
        except Exception as error:
            if isinstance(error, ModuleNotFoundError) and error.name == cls.plugin:
                raise UnavailableError(f"{cls.plugin} is not installed; {cls.install_hint}") from error
            cause = f"{type(error).__name__}: {error}"
            raise UnavailableError(f"{cls.plugin} does not load ({cause}); {cls.install_hint}") from error
        return getattr(torch, cls.torch_type)

    @classmethod
    def _create(cls, index: int) -> Device:
        return cls(index)

    def _describe(self, properties: Any) -> DeviceInfo:
        try:
            pci_address = self._pci_address()
        except HalError:
            pci_address = None
        return DeviceInfo(
            name=properties.name,
            identity=self._identity(str(getattr(properties, "uuid", None) or ""), pci_address),
            total_memory_bytes=int(properties.total_memory),
            shares_host_memory=bool(getattr(properties, "is_integrated", False)),
            numa_node=numa.node_of(pci_address) if pci_address else None,
            versions={"torch": str(torch.__version__), **self._versions(properties)},
            physical=any(path.startswith(self.device_files) for path in _open_files()),
        )

    def _identity(self, uuid: str, pci_address: str | None) -> str:
        if uuid.strip("0-"):  # Some releases give no UUID, and some give every device one of zeros.
            return uuid
        boot = Path("/proc/sys/kernel/random/boot_id").read_text().strip()
        # Each container numbers its devices anew, so a number holds only under one host name.
        return f"{boot}/{pci_address or f'{socket.gethostname()}/{self._unfiltered_index()}'}"

    def _unfiltered_index(self) -> int:
        """The index that this device would have without the visible-devices variable."""
        visible = os.environ.get(self.visible_variable, "").split(",")[self.index :]
        return int(visible[0]) if visible and visible[0].strip().isdecimal() else self.index

    def _lack(self, feature: Feature) -> str | None:
        """Why the software here does not offer the feature, if it does not."""
        if feature is Feature.MEMORY_IPC and not hasattr(torch.UntypedStorage, f"_share_{self.torch_type}_"):
            return f"this {self.plugin} cannot share device memory"
        if feature is Feature.EVENT_IPC:
            try:  # The plug-in, the runtime, the driver and the page size all have a say, so try it.
                with self.current():
                    self.api.Event(interprocess=True).ipc_handle()
            except (AttributeError, TypeError, RuntimeError) as error:
                first_line = str(error).strip().partition("\n")[0]
                return f"{self.plugin} cannot share events here ({first_line})"
            return SharedBytes.unavailable()
        return None

    def _caveat(self, feature: Feature) -> str:
        return ""

    def _allocate(self, size_bytes: int, shareable: bool) -> torch.Tensor:
        if size_bytes > (total := self.info.total_memory_bytes):
            raise OutOfMemoryError(f"{self} could not allocate {size_bytes} bytes: it has {total} in all")
        with self.calling(f"allocate {size_bytes} bytes"):
            self.in_flight.release_ended()
            return torch.empty(size_bytes, dtype=torch.uint8, device=self.torch_device)

    def _place_near(self, mapping: mmap.mmap) -> None:
        if self.info.numa_node is not None:
            numa.prefer(mapping, self.info.numa_node)

    def _export_event(self, event: Event) -> Token:
        assert isinstance(event, ExportedEvent)
        return event.token

    def _open_event(self, handle: EventHandle) -> Event:
        with self._opening(handle):
            return ImportedEvent(self, handle.token)

    def _export_memory(self, tensor: torch.Tensor) -> Token:
        storage = tensor.untyped_storage()
        with self.calling("export memory (only torch's own allocator can, and not what it opened itself)"):
            _, *fields = getattr(storage, f"_share_{self.torch_type}_")()
        plain = (part.hex() if isinstance(part, bytes) else int(part) for part in fields)
        token: dict[str, int | str] = dict(zip(_SharedStorage.__struct_fields__, plain, strict=True))
        return {**token, "start": tensor.data_ptr() - storage.data_ptr()}

    def _open_memory(self, handle: MemoryHandle) -> torch.Tensor:
        with self._opening(handle):
            shared, start = msgspec.convert(handle.token, _SharedStorage), int(handle.token["start"])
            if shared.offset < 0 or not 0 <= start < start + handle.size_bytes <= shared.size_bytes:
                raise ValueError("it names bytes outside its memory")
            *fields, waits = (
                bytes.fromhex(part) if isinstance(part, str) else part
                for part in msgspec.structs.astuple(shared)
            )
            # The exporter's index for this device means nothing here.
            storage = getattr(torch.UntypedStorage, f"_new_shared_{self.torch_type}")(
                self.index, *fields, bool(waits)
            )
            memory = torch.empty(0, dtype=torch.uint8, device=self.torch_device)
            return memory.set_(storage, start, (handle.size_bytes,), (1,))

    @contextmanager
    def _opening(self, handle: MemoryHandle | EventHandle) -> Iterator[None]:
        try:
            with self.calling(f"open {handle} (its exporter must be another process, and alive)"):
                yield
        except (KeyError, ValueError, msgspec.ValidationError) as error:
            raise DeviceError(f"{handle} is damaged ({error}); export it again") from error

    @classmethod
    @abstractmethod
    def _driver_fault(cls) -> str | None:
        """Asked when torch sees no device: what is wrong with the driver, if anything is."""

    @abstractmethod
    def _versions(self, properties: Any) -> Mapping[str, str]: ...

    @abstractmethod
    def _pci_address(self) -> str:
        """Raises a `HalError` if it is not known."""


def _open_files() -> Iterator[str]:
    for link in Path("/proc/self/fd").iterdir():
        with suppress(OSError):  # Closed since it was listed.
            yield os.readlink(link)
