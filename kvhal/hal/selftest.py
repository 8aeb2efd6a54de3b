"""The byte-for-byte check that a kernel passes on the real device before its first use.

The right bytes are worked out on the host, from the definition of a slot. So the check needs no compute
operator, holds for the torch kernel too, and does not depend on that kernel working.
"""

import random
from collections.abc import Sequence
from itertools import product

from kvhal.hal.errors import DeviceError, UnavailableError
from kvhal.hal.kernel import Kernel
from kvhal.hal.pages import Pages, PageTable
from kvhal.hal.plan import SKIP, CopyPlan, Direction

_TIMEOUT_S = 60.0
_BLOCKS = 6
_BLOCK_IDS = (4, 1, SKIP, 2, 3, 0)
_MEMORY_BYTES = 512 << 10
_SLOTS = (_MEMORY_BYTES // 2, 0)
# For each Pages: offset, block stride, run bytes, repeat, inner stride. A kernel may refuse some tables.
_TABLES = (
    ((0, 1024, 1024, 1, 0), (8192, 1024, 1024, 1, 0)),
    ((64, 2048, 512, 3, 640), (16384, 256, 256, 2, 4096)),
    ((3, 1331, 1201, 1, 0), (9001, 517, 33, 5, 97)),
    ((5, 65600, 32790, 2, 32800),),  # Large enough for the paths that kernels keep for large copies.
)


def self_test(kernel: Kernel) -> None:
    """Raises `DeviceError` unless the kernel leaves the right bytes in all of device and host memory."""
    device, compared = kernel.device, False
    memory, noise = device.allocate(_MEMORY_BYTES), random.Random(0).randbytes(2 * _MEMORY_BYTES)
    # The second half of the host memory is the image of the device's.
    host = device.allocate_host(len(noise))
    image = host.tensor[_MEMORY_BYTES:]
    with device.create_stream() as stream:
        stream.wait(device.current_stream().record())
        for layout, direction in product(_TABLES, Direction):
            table = PageTable(Pages(memory, offset, _BLOCKS, *shape) for offset, *shape in layout)
            plan = CopyPlan(direction, table, _BLOCK_IDS, host, _SLOTS)
            if kernel.refusal(plan) is not None:
                continue
            host.view[:] = noise
            try:
                stream.copy(memory, image)
                kernel.launch(plan, stream)
                stream.copy(image, memory)
            finally:  # Even after a failed launch, nothing may be running when the memory is unpinned.
                stream.synchronize(_TIMEOUT_S)
            expected = memoryview(bytearray(noise))
            copy_by_definition(plan, expected, [(pages, expected[_MEMORY_BYTES:]) for pages in table.pages])
            if bytes(host.view) != bytes(expected):
                raise DeviceError(f"its {direction.value} leaves wrong bytes")
            compared = True
    host.close()
    if not compared:
        raise UnavailableError("it refuses every plan that it could be checked with")


def copy_by_definition(plan: CopyPlan, host: memoryview, images: Sequence[tuple[Pages, memoryview]]) -> None:
    """Carry out `plan` between `host` and, for each of its pages, an image of that one's device memory."""
    count = plan.blocks_per_slot
    for number, cursor in enumerate(plan.slot_offsets):
        for pages, image in images:
            for block, run in product(plan.block_ids[number * count :][:count], range(pages.repeat)):
                start = pages.offset + block * pages.block_stride + run * pages.inner_stride
                paged, packed = (slice(at, at + pages.run_bytes) for at in (start, cursor))
                if block != SKIP and plan.direction is Direction.TO_HOST:
                    host[packed] = image[paged]
                elif block != SKIP:
                    image[paged] = host[packed]
                cursor += pages.run_bytes
