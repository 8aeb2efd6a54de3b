"""Cuts a plan into batches that each fit a staging buffer."""

from bisect import bisect_left, bisect_right
from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from itertools import groupby, pairwise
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


@dataclass(frozen=True)
class Batch:
    """Some pages of stretches of equal length. The buffer has one row for each stretch, packed as a slot."""

    plan: CopyPlan
    pages: range
    stretches: Sequence[Stretch]

    @property
    def ids(self) -> list[int]:
        return [block for stretch in self.stretches for block in stretch.ids]

    @property
    def blocks_per_row(self) -> int:
        return len(self.stretches[0].ids)

    @property
    def row_bytes(self) -> int:
        return self.start_in_row(self.pages.stop)

    @property
    def size_bytes(self) -> int:
        return len(self.stretches) * self.row_bytes

    def start_in_row(self, page: int) -> int:
        return self.blocks_per_row * _block_bytes(self.plan.table, range(self.pages.start, page))

    def spans(self, cuts: Sequence[int]) -> list[Span]:
        """As few as can be. `cuts` are the offsets at which the host memory's registrations meet."""
        joined: list[Span] = []
        for span in self._packed_spans():
            if joined and joined[-1].host + joined[-1].size_bytes == span.host:
                joined[-1] = joined[-1]._replace(size_bytes=joined[-1].size_bytes + span.size_bytes)
            else:
                joined.append(span)
        spans: list[Span] = []
        for staged, host, size_bytes in joined:
            inside = cuts[bisect_right(cuts, host) : bisect_left(cuts, host + size_bytes)]
            ends = pairwise([host, *inside, host + size_bytes])
            spans += (Span(staged + start - host, start, end - start) for start, end in ends)
        return spans

    def _packed_spans(self) -> Iterator[Span]:
        table, per_slot, count = self.plan.table, self.plan.blocks_per_slot, self.blocks_per_row
        # The pages of a whole slot follow each other on the host. Those of a part of it do not.
        groups = [self.pages] if count == per_slot else [range(page, page + 1) for page in self.pages]
        staged = 0
        for slot_offset, place, _ in self.stretches:
            for group in groups:
                block_bytes = _block_bytes(table, group)
                host = slot_offset + per_slot * table.starts[group.start] + place * block_bytes
                yield Span(staged, host, count * block_bytes)
                staged += count * block_bytes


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
