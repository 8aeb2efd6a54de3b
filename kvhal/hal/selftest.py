"""The byte-for-byte check that a kernel passes on the real device before its first use."""

import mmap
import random

import torch

from kvhal.hal.device import Device
from kvhal.hal.errors import DeviceError, UnavailableError
from kvhal.hal.kernel import Kernel
from kvhal.hal.pages import Pages, PageTable
from kvhal.hal.plan import SKIP, CopyPlan, Direction

_TIMEOUT_S = 60.0
_BLOCKS = 6
_BLOCK_IDS = (4, 1, SKIP, 2, 3, 0)
_MEMORY_BYTES = 16 * mmap.PAGESIZE
# For each Pages: offset, block stride, run bytes, repeat, inner stride. A kernel may refuse some tables.
_TABLES = (
    ((0, 1024, 1024, 1, 0), (8192, 1024, 1024, 1, 0)),
    ((64, 2048, 512, 3, 640), (16384, 256, 256, 2, 4096)),
    ((3, 1331, 1201, 1, 0), (9001, 517, 33, 5, 97)),
)


def compare_with_reference(kernel: Kernel, reference: Kernel) -> None:
    """Raises `DeviceError` unless both leave the same bytes in the whole of device and host memory."""
    compared = False
    for layout in _TABLES:
        for direction in Direction:
            if (got := _outcome(kernel, layout, direction)) is None:
                continue
            if got != _outcome(reference, layout, direction):
                raise DeviceError(f"its {direction.value} differs from the {reference.name} kernel's")
            compared = True
    if not compared:
        raise UnavailableError("it refuses every plan that it could be checked with")


def _outcome(kernel: Kernel, layout: tuple[tuple[int, ...], ...], direction: Direction) -> bytes | None:
    device: Device = kernel.device
    memory = device.allocate(_MEMORY_BYTES)
    table = PageTable(Pages(memory, offset, _BLOCKS, *shape) for offset, *shape in layout)
    with device.allocate_host(2 * _MEMORY_BYTES) as host, device.create_stream() as stream:
        slots = (_MEMORY_BYTES // 2, 0)
        plan = CopyPlan(direction, table, _BLOCK_IDS, host, slots)
        if kernel.refusal(plan) is not None:
            return None
        host.view[:] = random.Random(0).randbytes(host.size_bytes)
        device_image: torch.Tensor = host.tensor[_MEMORY_BYTES:]
        stream.wait(device.current_stream().record())
        try:
            stream.copy(memory, device_image)
            kernel.launch(plan, stream)
            stream.copy(device_image, memory)
        finally:  # Even after a failed launch, nothing may be running when the memory is unpinned.
            stream.synchronize(_TIMEOUT_S)
        return bytes(host.view)
