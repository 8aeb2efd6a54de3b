"""An engine's KV memory as the sidecar sees it in `server` mode: exported there, opened here."""

import logging
import mmap
import threading
from collections.abc import Sequence
from dataclasses import dataclass

import torch

from kvhal.errors import SetupError
from kvhal.hal import (
    Copier,
    Device,
    Feature,
    HostMemory,
    MemoryHandle,
    Pages,
    PageTable,
    UnavailableError,
    open_device,
    platforms,
)
from kvhal.sidecar.protocol import PagesFields, Share

log = logging.getLogger(__name__)

REMEDY = "set transfer_mode to worker, which needs only the socket"


def require_exportable(device: Device) -> None:
    for feature in (Feature.MEMORY_IPC, Feature.EVENT_IPC):
        if not (capability := device.capability(feature)).works:
            raise SetupError(
                f"transfer_mode is server, but {device} has no {feature.value}: {capability.reason}; {REMEDY}"
            )


def make_exportable(device: Device, tables: Sequence[PageTable]) -> None:
    """On the CPU, move the tensors' bytes into shared memory, under every view of them.

    Nothing may use them meanwhile. An accelerator's memory stays put: captured graphs hold its address.
    """
    if device.torch_type != "cpu":
        return
    for memory in _memories(tables):
        try:
            device.export_memory(memory)
        except ValueError:
            shared = device.allocate(memory.numel(), shareable=True).copy_(memory)
            if not hasattr(storage := memory.untyped_storage(), "_swap_data_ptr_"):
                raise SetupError(
                    f"torch {torch.__version__} cannot move a tensor into shared memory; {REMEDY}"
                ) from None
            storage._swap_data_ptr_(shared.untyped_storage())


def export(device: Device, tables: Sequence[PageTable]) -> Share:
    memories = _memories(tables)
    numbers = {memory.data_ptr(): number for number, memory in enumerate(memories)}

    def fields(pages: Pages) -> PagesFields:
        strides = (pages.block_stride, pages.run_bytes, pages.repeat, pages.inner_stride)
        return PagesFields(numbers[pages.memory.data_ptr()], pages.offset, pages.blocks, *strides)

    handles = [device.export_memory(memory) for memory in memories]
    return Share(handles, [[fields(pages) for pages in table.pages] for table in tables])


def _memories(tables: Sequence[PageTable]) -> list[torch.Tensor]:
    return list({pages.memory.data_ptr(): pages.memory for table in tables for pages in table.pages}.values())


@dataclass(frozen=True)
class Opened:
    """The mappings last as long as this does."""

    copier: Copier
    host: HostMemory
    tables: Sequence[PageTable]


class Opener:
    """Touches a device only once an engine shares memory on it."""

    def __init__(self, pool_descriptor: int, transfer: str) -> None:
        self._pool_descriptor = pool_descriptor
        self._transfer = transfer
        self._lock = threading.Lock()
        self._prepared: dict[Device, tuple[Copier, HostMemory]] = {}

    def open(self, share: Share) -> Opened:
        """Raises `HalError` or `ValueError`."""
        device = _device_of(share.memories[0])
        with self._lock:
            if device not in self._prepared:
                # A mapping for each device, as a driver may refuse to register one address range twice.
                host = device.register_host(mmap.mmap(self._pool_descriptor, 0))
                self._prepared[device] = Copier(device, self._transfer), host
        memories = [device.open_memory(handle) for handle in share.memories]

        def pages(fields: PagesFields) -> Pages:
            if fields.memory >= len(memories):
                raise ValueError(
                    f"there is no memory {fields.memory} among the {len(memories)} that are shared"
                )
            strides = (fields.block_stride, fields.run_bytes, fields.repeat, fields.inner_stride)
            return Pages(memories[fields.memory], fields.offset, fields.blocks, *strides)

        return Opened(*self._prepared[device], [PageTable(map(pages, table)) for table in share.tables])


def _device_of(handle: MemoryHandle) -> Device:
    if handle.platform in platforms():
        for index in range(open_device(handle.platform).count()):
            if (device := open_device(handle.platform, index)).info.identity == handle.device_identity:
                return device
    raise UnavailableError(f"the sidecar does not see {handle.platform} device {handle.device_identity}")
