"""An engine's KV memory as the sidecar sees it in `server` mode: exported there, opened here."""

from collections.abc import Sequence
from concurrent.futures import Future
from typing import Annotated, Any

import msgspec
import torch
from msgspec import Meta

from kvhal.engine.transfer import Attachment
from kvhal.errors import SetupError
from kvhal.format.space import KeySpace, Size
from kvhal.hal import (
    Device,
    Feature,
    HalError,
    MemoryHandle,
    Pages,
    PageTable,
    UnavailableError,
    open_device,
    platforms,
)
from kvhal.store.interface import Count

REMEDY = "set transfer_mode to worker, which needs only the socket"

_in_transfer: dict[Future[Any], Attachment] = {}


class ExportedPages(msgspec.Struct):
    memory: Count
    """An index into `Export.memories`."""
    offset: Count
    blocks: Size
    block_stride: Count
    run_bytes: Size
    repeat: Size
    inner_stride: Count


class Export(msgspec.Struct):
    """The body of a `Share`."""

    spaces: Annotated[list[KeySpace], Meta(min_length=1)]
    memories: Annotated[list[MemoryHandle], Meta(min_length=1, max_length=4096)]
    tables: list[list[ExportedPages]]


def keep_in_place(attachment: Attachment, transfer: Future[Any]) -> None:
    """Until the transfer is done, `make_exportable` will not move its memory."""
    _in_transfer[transfer] = attachment
    transfer.add_done_callback(_in_transfer.pop)


def require_exportable(device: Device) -> None:
    if not (capability := device.capability(Feature.MEMORY_IPC)).works:
        raise SetupError(
            f"transfer_mode is server, but {device} has no {Feature.MEMORY_IPC.value}: {capability.reason}; "
            f"{REMEDY}"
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
            busy = [one.tables for transfer, one in _in_transfer.copy().items() if not transfer.done()]
            if any(other.data_ptr() == memory.data_ptr() for some in busy for other in _memories(some)):
                raise SetupError(
                    "transfer_mode is server, which moves the KV tensors into shared memory, but another "
                    "cache is copying them; wait for its stores and restores first"
                ) from None
            shared = device.allocate(memory.numel(), shareable=True).copy_(memory)
            if not hasattr(storage := memory.untyped_storage(), "_swap_data_ptr_"):
                raise SetupError(
                    f"torch {torch.__version__} cannot move a tensor into shared memory; {REMEDY}"
                ) from None
            storage._swap_data_ptr_(shared.untyped_storage())


def export(device: Device, attachment: Attachment) -> bytes:
    memories = _memories(attachment.tables)
    numbers = {memory.data_ptr(): number for number, memory in enumerate(memories)}

    def fields(pages: Pages) -> ExportedPages:
        strides = (pages.block_stride, pages.run_bytes, pages.repeat, pages.inner_stride)
        return ExportedPages(numbers[pages.memory.data_ptr()], pages.offset, pages.blocks, *strides)

    try:
        handles = [device.export_memory(memory) for memory in memories]
    except HalError as error:
        raise SetupError(
            f"transfer_mode is server, but the KV memory cannot be exported ({error}); turn off the "
            f"allocator's expandable segments, or {REMEDY}"
        ) from None
    tables = [[fields(pages) for pages in table.pages] for table in attachment.tables]
    return msgspec.msgpack.encode(Export(list(attachment.spaces), handles, tables))


def open_export(body: bytes) -> tuple[Device, Attachment]:
    """Raises `HalError` or `ValueError`."""
    exported = msgspec.msgpack.decode(body, type=Export)
    device = _device_of(exported.memories[0])
    memories = [device.open_memory(handle) for handle in exported.memories]

    def pages(fields: ExportedPages) -> Pages:
        if fields.memory >= len(memories):
            raise ValueError(f"there is no memory {fields.memory} among the {len(memories)} that are shared")
        return Pages(memories[fields.memory], *msgspec.structs.astuple(fields)[1:])

    tables = [PageTable(map(pages, table)) for table in exported.tables]
    if [table.block_bytes for table in tables] != [space.block_bytes for space in exported.spaces]:
        raise ValueError("the blocks do not fit the records")
    return device, Attachment(exported.spaces, tables)


def _memories(tables: Sequence[PageTable]) -> list[torch.Tensor]:
    return list({pages.memory.data_ptr(): pages.memory for table in tables for pages in table.pages}.values())


def _device_of(handle: MemoryHandle) -> Device:
    if handle.platform in platforms():
        for index in range(open_device(handle.platform).count()):
            if (device := open_device(handle.platform, index)).info.identity == handle.device_identity:
                return device
    raise UnavailableError(f"the sidecar does not see {handle.platform} device {handle.device_identity}")
