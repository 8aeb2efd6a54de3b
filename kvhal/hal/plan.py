"""The one paged copy. A plan is checked here, so that no kernel has to."""

import ctypes
import functools
from array import array
from collections.abc import Sequence
from ctypes import c_int, c_int64, c_void_p
from enum import Enum
from itertools import pairwise
from typing import Any

from kvhal import native
from kvhal.hal.host import HostMemory
from kvhal.hal.pages import PageTable

SKIP = -1
"""In place of a block id: leave that part of the slot, and the device, untouched."""


class Direction(Enum):
    TO_HOST = "gather"
    TO_DEVICE = "scatter"


class CopyPlan:
    """Copy device blocks to or from slots of host memory.

    The blocks are dealt to the slots in order, the same number to each. A slot is packed: for each `Pages`
    of the table, for each of the slot's blocks, its runs. So block `j` of pages `p` starts at
    `slot + blocks_per_slot * table.starts[p] + j * table.pages[p].block_bytes`.
    """

    def __init__(
        self,
        direction: Direction,
        table: PageTable,
        block_ids: Sequence[int],
        host: HostMemory,
        slot_offsets: Sequence[int] = (0,),
    ) -> None:
        if not isinstance(direction, Direction):
            raise ValueError(f"direction is {direction!r}; use Direction.TO_HOST or Direction.TO_DEVICE")
        self.direction = direction
        self.table = table
        self.host = host
        self.block_ids = _int64("block_ids", block_ids)
        self.slot_offsets = _int64("slot_offsets", slot_offsets)
        blocks, slots = len(self.block_ids), len(self.slot_offsets)
        if not blocks or not slots or blocks % slots:
            raise ValueError(f"{blocks} blocks do not fill {slots} slots equally; pad a short slot with SKIP")
        self.blocks_per_slot = blocks // slots
        self.slot_bytes = self.blocks_per_slot * table.block_bytes
        skips = count_skips(self.block_ids, table.blocks, distinct=direction is Direction.TO_DEVICE)
        if skips is None:
            raise ValueError(self._fault_in_blocks())
        self.size_bytes = (blocks - skips) * table.block_bytes
        self._check_slots()

    def _fault_in_blocks(self) -> str:
        for block in (min(self.block_ids), max(self.block_ids)):
            if not SKIP <= block < self.table.blocks:
                return f"block id {block} is outside the table's 0 to {self.table.blocks - 1}"
        twice = next(a for a, b in pairwise(sorted(self.block_ids)) if a == b != SKIP)
        return f"block {twice} would be written twice; name each target block once"

    def _check_slots(self) -> None:
        if self.host.closed:
            raise ValueError("the host memory is closed; allocate another")
        offsets = sorted(self.slot_offsets)
        for offset in (offsets[0], offsets[-1]):
            if not 0 <= offset <= self.host.size_bytes - self.slot_bytes:
                raise ValueError(
                    f"a slot of {self.slot_bytes} bytes at offset {offset} is outside the host memory's "
                    f"{self.host.size_bytes} bytes"
                )
        if self.direction is Direction.TO_HOST:
            for first, second in pairwise(offsets):
                if second - first < self.slot_bytes:
                    raise ValueError(
                        f"the slots at {first} and {second} overlap; keep them {self.slot_bytes} bytes apart"
                    )


def count_skips(ids: "array[int]", blocks: int, *, distinct: bool) -> int | None:
    """How many 64-bit ids are `SKIP`. None unless the rest are below `blocks` and, if asked, distinct."""
    if (in_c := _native_count()) and (skips := in_c(ids.buffer_info()[0], len(ids), blocks, distinct)) >= 0:
        return int(skips)
    others, skips = set(ids) - {SKIP}, ids.count(SKIP)
    in_range = not others or 0 <= min(others) <= max(others) < blocks
    return skips if in_range and (not distinct or len(others) + skips == len(ids)) else None


@functools.cache
def _native_count() -> Any:
    if (library := native.load_optional("block_ids", 1)) is None:
        return None
    function = ctypes.PyDLL(library._name).kvhal_count_skips  # It is over too soon to let go of the GIL.
    function.restype, function.argtypes = c_int64, [c_void_p, c_int64, c_int64, c_int]
    return function


def _int64(name: str, values: Sequence[int]) -> "array[int]":
    try:  # An array would take the raw contents of bytes for its own.
        return array("q", list(values) if isinstance(values, bytes | bytearray) else values)
    except (TypeError, OverflowError) as error:
        raise ValueError(f"{name} must be whole numbers of at most 64 bits: {error}") from error
