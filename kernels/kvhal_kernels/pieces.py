"""The pointer table that the Triton and CUDA kernels read: one launch for any number of layers and blocks.

It is int64 words: the pieces of a block, then the block ids, then the slot offsets. A piece is a part of one
run, and has six words:

    its address in block 0, its pages' block stride, its pages' start in a block,
    its pages' block bytes, its offset among those, and its size

For each block id and each piece, a kernel copies between these two addresses:

    address + id * block stride
    base + slot offset + blocks per slot * start + the block's place in its slot * block bytes + offset
"""

import math
from array import array
from collections.abc import Sequence
from typing import NamedTuple

import torch

from kvhal.hal import CopyPlan, PageTable
from kvhal_kernels.batches import Batch

_WORDS = 6


class PointerTable(NamedTuple):
    words: torch.Tensor
    pieces: int
    blocks: int
    blocks_per_slot: int
    alignment: int
    """A number that divides every size and every address, given a base that it divides."""


class _Cut(NamedTuple):
    words: "array[int]"
    starts: list[int]
    """The first word of each `Pages`, and the end."""
    alignment: int


def table_of_plan(plan: CopyPlan, piece_bytes: int) -> PointerTable:
    """The table's base is the host memory."""
    cut = plan.table.cached(_cut, piece_bytes)
    return _table(cut, range(len(plan.table.pages)), plan.block_ids, plan.slot_offsets)


def table_of_batch(batch: Batch, piece_bytes: int) -> PointerTable:
    """The table's base is the staging buffer, whose rows lack the pages before the batch's."""
    table = batch.plan.table
    first = -batch.blocks_per_row * table.starts[batch.pages.start]
    rows = range(first, first + batch.size_bytes, batch.row_bytes)
    return _table(table.cached(_cut, piece_bytes), batch.pages, batch.ids, rows)


def _table(cut: _Cut, pages: range, ids: Sequence[int], slots: Sequence[int]) -> PointerTable:
    pieces = cut.words[cut.starts[pages.start] : cut.starts[pages.stop]]
    words = torch.frombuffer(pieces + array("q", ids) + array("q", slots), dtype=torch.int64)
    alignment = math.gcd(cut.alignment, *slots)
    return PointerTable(words, len(pieces) // _WORDS, len(ids), len(ids) // len(slots), alignment)


def _cut(table: PageTable, piece_bytes: int) -> _Cut:
    words, starts = array("q"), [0]
    for pages, start in zip(table.pages, table.starts, strict=True):
        shared = (pages.block_stride, start, pages.block_bytes)
        for run in range(pages.repeat):
            for at in range(0, pages.run_bytes, piece_bytes):
                address, offset = pages.address + run * pages.inner_stride, run * pages.run_bytes
                size = min(piece_bytes, pages.run_bytes - at)
                words.extend((address + at, *shared, offset + at, size))
        starts.append(len(words))
    return _Cut(words, starts, math.gcd(*words))
