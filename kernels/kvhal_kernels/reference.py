"""The reference kernel, in torch operations alone. Every other kernel must match it byte for byte."""

import math
from collections.abc import Iterator
from dataclasses import dataclass
from itertools import islice
from typing import NamedTuple

import torch

from kvhal.hal import CopyPlan, Device, Direction, Pages, PageTable, Stream
from kvhal_kernels.batches import Batch, stretches_of
from kvhal_kernels.staging import Packer, StagedKernel

# torch scatters one element at a time, so bytes are moved as the widest element that divides the layout.
# Elements are only ever copied, so every bit pattern survives.
_ELEMENTS = {1: torch.uint8, 2: torch.int16, 4: torch.int32, 8: torch.int64, 16: torch.complex128}
# Views are made ahead of their copies, as each copy drives the code that makes them out of the caches.
_OPERANDS_AT_ONCE = 256


class _Steps(NamedTuple):
    """The figures of a `Pages`, counted in rows."""

    block_stride: int
    inner_stride: int
    run: int
    repeat: int

    def rows_of(self, ids: torch.Tensor) -> torch.Tensor:
        runs = torch.arange(self.repeat, device="cpu")[:, None] * self.inner_stride
        inside = (runs + torch.arange(self.run, device="cpu")).view(-1)
        return (ids[:, None] * self.block_stride + inside).view(-1)


@dataclass
class _Sweep:
    """The same stretch of slots that lie `slot_stride` bytes apart. `ids` has a row for each slot."""

    first_slot: int
    slot_stride: int
    place: int
    ids: list[list[int]]


class TorchKernel(StagedKernel):
    name = "torch"
    priority = -100

    @classmethod
    def serves(cls, device: Device) -> bool:
        return True

    def launch(self, plan: CopyPlan, stream: Stream) -> None:
        if self.device.cpu_addressable:
            stream.submit(lambda: _copy_in_host_memory(plan))
        else:
            super().launch(plan, stream)

    def _packer(self, batch: Batch) -> Packer:
        table = batch.plan.table
        matrices = table.cached(_as_rows)
        ids = torch.tensor(batch.ids, device="cpu")
        kinds = {steps: steps.rows_of(ids) for steps in {matrices[page][1] for page in batch.pages}}
        sizes = [len(rows) for rows in kinds.values()]
        upload = self._uploads.prepare(torch.cat(list(kinds.values())))

        def pack(staging: torch.Tensor) -> None:
            uploaded, dtype = upload(), matrices[0][0].dtype
            indices = dict(zip(kinds, uploaded.split_with_sizes(sizes), strict=True))
            widths = [batch.blocks_per_row * table.pages[page].block_bytes for page in batch.pages]
            rows = staging.view(dtype).view(len(batch.stretches), -1)
            parts = rows.split_with_sizes([width // dtype.itemsize for width in widths], dim=1)
            for page, part in zip(batch.pages, parts, strict=True):
                matrix, steps = matrices[page]
                index, shape = indices[steps], (-1, matrix.shape[1])
                if batch.plan.direction is Direction.TO_DEVICE:
                    matrix.index_copy_(0, index, part.contiguous().view(shape))
                elif part.is_contiguous():
                    torch.index_select(matrix, 0, index, out=part.view(shape))
                else:
                    part.copy_(matrix.index_select(0, index).view(part.shape))

        return pack


def _as_rows(table: PageTable) -> list[tuple[torch.Tensor, _Steps]]:
    """Each `Pages` as a contiguous matrix, gaps and all, whose rows are as long as its strides allow.

    A plug-in may index a strided view through a copy of all of it, and write all of it back: that would be
    slow, and would undo the model's own writes to other blocks.
    """
    units = [math.gcd(pages.run_bytes, pages.block_stride, pages.inner_stride) for pages in table.pages]
    starts = (figure for pages in table.pages for figure in (pages.address, _storage_offset(pages)))
    dtype = torch.uint8 if math.gcd(*units, *starts) % 4 else torch.int32  # Not every device has wider ones.
    matrices = []
    for pages, unit in zip(table.pages, units, strict=True):
        last_run = (pages.blocks - 1) * pages.block_stride + (pages.repeat - 1) * pages.inner_stride
        covered = pages.memory[pages.offset : pages.offset + last_run + pages.run_bytes]
        figures = (figure // unit for figure in (pages.block_stride, pages.inner_stride, pages.run_bytes))
        block_stride, inner_stride, run = figures
        steps = _Steps(block_stride, inner_stride, run, pages.repeat)
        matrices.append((covered.view(dtype).view(-1, unit // dtype.itemsize), steps))
    return matrices


def _copy_in_host_memory(plan: CopyPlan) -> None:
    """Straight between the pages and the slots, with no temporary."""
    operands = _operands(plan)
    while some := list(islice(operands, _OPERANDS_AT_ONCE)):
        for blocks, ids, packed in some:
            if plan.direction is Direction.TO_HOST:
                torch.ops.aten.index.Tensor_out(blocks, [ids], out=packed)
            else:
                blocks.index_put_((ids,), packed)


def _operands(plan: CopyPlan) -> Iterator[tuple[torch.Tensor, torch.Tensor, torch.Tensor]]:
    """For each `Pages` and sweep: its blocks, the ids of some, and their places in the slots."""
    sweeps = [(sweep, torch.tensor(sweep.ids, device="cpu")) for sweep in _sweeps(plan)]
    slot_alignment = math.gcd(plan.host.address, *plan.slot_offsets)
    for pages, start in zip(plan.table.pages, plan.table.starts, strict=True):
        start_in_slot = plan.blocks_per_slot * start
        blocks = _as_blocks(pages, math.gcd(slot_alignment, start_in_slot))
        width, (_, repeat, run) = blocks.element_size(), blocks.shape
        host = plan.host.tensor[: plan.host.size_bytes // width * width].view(blocks.dtype)
        for sweep, ids in sweeps:
            first = (sweep.first_slot + start_in_slot + sweep.place * pages.block_bytes) // width
            strides = (sweep.slot_stride // width, repeat * run, run, 1)
            yield blocks, ids, host.as_strided((*ids.shape, repeat, run), strides, first)


def _sweeps(plan: CopyPlan) -> list[_Sweep]:
    """A call into torch costs as much as copying 100 KiB, so evenly spaced slots share one."""
    sweeps: list[_Sweep] = []
    for slot, place, ids in sorted(stretches_of(plan), key=lambda one: (one.place, len(one.ids), one)):
        last = sweeps[-1] if sweeps else None
        if last and (last.place, len(last.ids[0])) == (place, len(ids)):
            if len(last.ids) == 1:
                last.slot_stride = slot - last.first_slot
            if slot == last.first_slot + len(last.ids) * last.slot_stride:
                last.ids.append(ids)
                continue
        sweeps.append(_Sweep(slot, 0, place, [ids]))
    return sweeps


def _as_blocks(pages: Pages, alignment: int) -> torch.Tensor:
    """A view by block, run and element. The element's width also divides `alignment`."""
    offset = _storage_offset(pages)
    figures = (pages.address, offset, pages.block_stride, pages.inner_stride, pages.run_bytes)
    width = math.gcd(max(_ELEMENTS), alignment, *figures)
    shape = (pages.blocks, pages.repeat, pages.run_bytes)
    strides = (pages.block_stride, pages.inner_stride, 1)
    return pages.memory.as_strided(shape, strides, offset).view(_ELEMENTS[width])


def _storage_offset(pages: Pages) -> int:
    return int(pages.memory.storage_offset()) + pages.offset
