"""Cuts a plan into batches that each fit a staging buffer."""

from bisect import bisect_left, bisect_right
from collections import defaultdict
from collections.abc import Iterator, Sequence
from itertools import groupby, pairwise, product
from typing import NamedTuple

from kvhal.hal import SKIP, CopyPlan, PageTable


class Stretch(NamedTuple):
    """Neighbouring blocks of one slot, with no SKIP among them."""

    slot_offset: int
    place: int
    ids: list[int]


class Span(NamedTuple):
    """Bytes that are contiguous both in the staging buffer and in one registration of the host memory."""

    staged: int
    host: int
    size_bytes: int


class Batch:
    """Some pages of stretches of equal length. The buffer has one row for each stretch, packed as a slot."""

    def __init__(self, plan: CopyPlan, pages: range, stretches: Sequence[Stretch]) -> None:
        self.plan, self.pages, self.stretches = plan, pages, stretches
        self.ids = [block for stretch in stretches for block in stretch.ids]
        self.blocks_per_row = len(stretches[0].ids)
        self.row_bytes = self.blocks_per_row * _block_bytes(plan.table, pages)
        self.size_bytes = len(stretches) * self.row_bytes

    def spans(self, cuts: Sequence[int]) -> Iterator[Span]:
        """As few as can be. `cuts` are the offsets at which the host memory's registrations meet."""
        staged = 0
        for first, last in self._host_ranges():
            inside = cuts[bisect_right(cuts, first) : bisect_left(cuts, last)]
            for start, end in pairwise([first, *inside, last]):
                yield Span(staged, start, end - start)
                staged += end - start

    def _host_ranges(self) -> list[tuple[int, int]]:
        """The start and the end of each, in the buffer's order. Neighbours are joined."""
        table, per_slot, count = self.plan.table, self.plan.blocks_per_slot, self.blocks_per_row
        # The pages of a whole slot follow each other on the host. Those of a part of it do not.
        groups = [self.pages] if count == per_slot else [range(page, page + 1) for page in self.pages]
        ranges: list[tuple[int, int]] = []
        for (slot_offset, place, _), group in product(self.stretches, groups):
            block_bytes = _block_bytes(table, group)
            start = slot_offset + per_slot * table.starts[group.start] + place * block_bytes
            end = start + count * block_bytes
            if ranges and ranges[-1][1] == start:
                start, _ = ranges.pop()
            ranges.append((start, end))
        return ranges


def stretches_of(plan: CopyPlan) -> Iterator[Stretch]:
    count = plan.blocks_per_slot
    for number, slot_offset in enumerate(plan.slot_offsets):
        place = 0
        for skipped, group in groupby(plan.block_ids[number * count : (number + 1) * count], SKIP.__eq__):
            ids = list(group)
            if not skipped:
                yield Stretch(slot_offset, place, ids)
            place += len(ids)


def batches_of(plan: CopyPlan, most_bytes: int) -> Iterator[Batch]:
    """A batch is larger than `most_bytes` only if one block of one `Pages` is."""
    table = plan.table
    most_blocks = max(1, most_bytes // max(pages.block_bytes for pages in table.pages))
    by_length: defaultdict[int, list[Stretch]] = defaultdict(list)
    for slot_offset, place, ids in stretches_of(plan):
        for first in range(0, len(ids), most_blocks):
            some = ids[first : first + most_blocks]
            by_length[len(some)].append(Stretch(slot_offset, place + first, some))
    ends = [*table.starts[1:], table.block_bytes]
    for count, stretches in by_length.items():
        pages = range(0)
        while (start := pages.stop) < len(ends):
            pages = range(start, bisect_right(ends, table.starts[start] + most_bytes // count, start + 1))
            rows = max(1, most_bytes // (count * _block_bytes(table, pages)))
            for first in range(0, len(stretches), rows):
                yield Batch(plan, pages, stretches[first : first + rows])


def _block_bytes(table: PageTable, pages: range) -> int:
    end = table.starts[pages.stop] if pages.stop < len(table.pages) else table.block_bytes
    return end - table.starts[pages.start]
