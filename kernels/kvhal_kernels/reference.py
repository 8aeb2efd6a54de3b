"""The reference kernel, in torch operations alone. Every other kernel must match it byte for byte."""

import math
from collections.abc import Iterator
from itertools import groupby

import torch

from kvhal.hal import SKIP, CopyPlan, Device, Direction, Kernel, Pages, Stream

# torch scatters one element at a time, so bytes are moved as the widest element that divides the layout.
# Elements are only ever copied, so every bit pattern survives.
_ELEMENTS = {1: torch.uint8, 2: torch.int16, 4: torch.int32, 8: torch.int64, 16: torch.complex128}


class TorchKernel(Kernel):
    name = "torch"
    priority = -100

    @classmethod
    def serves(cls, device: Device) -> bool:
        return True

    def launch(self, plan: CopyPlan, stream: Stream) -> None:
        stream.submit(lambda: _copy_in_host_memory(plan))


def _copy_in_host_memory(plan: CopyPlan) -> None:
    """Straight between the pages and the slots, with no temporary."""
    stretches = list(_stretches(plan))
    slot_alignment = math.gcd(plan.host.address, *plan.slot_offsets)
    for pages, start in zip(plan.table.pages, plan.table.starts, strict=True):
        start_in_slot = plan.blocks_per_slot * start
        blocks = _as_blocks(pages, math.gcd(slot_alignment, start_in_slot))
        width, (_, repeat, run) = blocks.element_size(), blocks.shape
        host = plan.host.tensor[: plan.host.size_bytes // width * width].view(blocks.dtype)
        for slot, place, ids in stretches:
            first = (slot + start_in_slot + place * pages.block_bytes) // width
            packed = host.as_strided((ids.numel(), repeat, run), (repeat * run, run, 1), first)
            if plan.direction is Direction.TO_HOST:
                torch.index_select(blocks, 0, ids, out=packed)
            else:
                blocks.index_copy_(0, ids, packed)


def _stretches(plan: CopyPlan) -> Iterator[tuple[int, int, torch.Tensor]]:
    """Each row of a slot's block ids with no SKIP in it: the slot's offset, the row's place, and the ids."""
    count = plan.blocks_per_slot
    for number, slot in enumerate(plan.slot_offsets):
        place = 0
        for skipped, group in groupby(plan.block_ids[number * count : (number + 1) * count], SKIP.__eq__):
            ids = list(group)
            if not skipped:
                yield slot, place, torch.tensor(ids, device="cpu")
            place += len(ids)


def _as_blocks(pages: Pages, alignment: int) -> torch.Tensor:
    """A view by block, run and element. The element's width also divides `alignment`."""
    offset = int(pages.memory.storage_offset()) + pages.offset
    figures = (pages.address, offset, pages.block_stride, pages.inner_stride, pages.run_bytes)
    width = math.gcd(max(_ELEMENTS), alignment, *figures)
    shape, strides = (
        (pages.blocks, pages.repeat, pages.run_bytes),
        (pages.block_stride, pages.inner_stride, 1),
    )
    return pages.memory.as_strided(shape, strides, offset).view(_ELEMENTS[width])
