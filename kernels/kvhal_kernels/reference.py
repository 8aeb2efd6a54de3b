"""The reference kernel, in torch operations alone. Every other kernel must match it byte for byte."""

import torch

from kvhal.hal import SKIP, CopyPlan, Device, Direction, Kernel, Stream


class TorchKernel(Kernel):
    name = "torch"
    priority = -100

    @classmethod
    def serves(cls, device: Device) -> bool:
        return True

    def launch(self, plan: CopyPlan, stream: Stream) -> None:
        stream.submit(lambda: _copy(plan))


def _copy(plan: CopyPlan) -> None:
    count = plan.blocks_per_slot
    for number, slot in enumerate(plan.slot_offsets):
        ids = torch.tensor(plan.block_ids[number * count : (number + 1) * count])
        kept = (ids != SKIP).nonzero().flatten()
        for pages, start in zip(plan.table.pages, plan.table.starts, strict=True):
            shape = (pages.blocks, pages.repeat, pages.run_bytes)
            offset = int(pages.memory.storage_offset()) + pages.offset
            blocks = pages.memory.as_strided(shape, (pages.block_stride, pages.inner_stride, 1), offset)
            first = slot + count * start
            packed = plan.host.tensor[first : first + count * pages.block_bytes].view(count, *shape[1:])
            if plan.direction is Direction.TO_HOST:
                packed[kept] = blocks[ids[kept]]
            else:
                blocks[ids[kept]] = packed[kept]
