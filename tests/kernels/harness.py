"""Puts a case of the model on a device."""

import torch

from kvhal.hal import CopyPlan, Direction, Pages, PageTable
from tests.kernels.model import assert_same_memory

TIMEOUT_S = 60


def plan_of(case, device, storage_offset=0):
    memory = device.allocate(storage_offset + case.device_bytes)[storage_offset:]
    table = PageTable(Pages(memory, *part) for part in case.parts)
    direction = Direction.TO_HOST if case.to_host else Direction.TO_DEVICE
    return CopyPlan(
        direction, table, case.block_ids, device.allocate_host(case.host_bytes), case.slot_offsets
    )


def check(case, device, launch, storage_offset=0, high_priority=False):
    """Call `launch(plan, stream)`, and compare all of both memories with the model."""
    plan = plan_of(case, device, storage_offset)
    memory = plan.table.pages[0].memory
    device_image, plan.host.view[:] = case.before()
    image = bytearray(device_image)
    with device.create_stream(high_priority=high_priority) as stream:
        stream.copy(memory, torch.frombuffer(image, dtype=torch.uint8))
        launch(plan, stream)
        stream.copy(torch.frombuffer(image, dtype=torch.uint8), memory)
        stream.synchronize(TIMEOUT_S)
    assert_same_memory((image, bytes(plan.host.view)), case.after())
