"""Plans a transfer: which records go to or from which device blocks. A plan is plain data."""

from array import array
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass
from operator import attrgetter
from typing import Annotated

from msgspec import Meta, Struct

from kvhal.format.space import KeySpace
from kvhal.hal import SKIP
from kvhal.hal.plan import count_skips
from kvhal.store.interface import MOST_COUNT, Batch, ChunkHash, Count


class Move(Struct, array_like=True, frozen=True, gc=False):
    """One record, and the device blocks that it is stored from or restored to.

    A long prompt has thousands. As a struct with an array, each gives the garbage collector nothing to track.
    """

    group: Count
    chunk: Count
    block_ids: Sequence[Annotated[int, Meta(ge=SKIP, le=MOST_COUNT)]]


@dataclass(frozen=True)
class Job:
    hashes: Sequence[ChunkHash]
    """The whole prefix, which counts as used even where nothing moves."""
    moves: Sequence[Move]
    """In prompt order."""
    use_id: Count = 0
    """As `Batch.use_id`."""

    def batch(self, spaces: Sequence[KeySpace]) -> Batch:
        return Batch(spaces, self.hashes, [(move.group, move.chunk) for move in self.moves], self.use_id)


def blocks_to_store(space: KeySpace, table: Sequence[int], chunk: int) -> list[int] | None:
    """None unless the table holds the chunk's whole record."""
    places = space.table_range(chunk)
    ids = list(table[places.start : places.stop])
    return ids if len(ids) == len(places) and SKIP not in ids else None


def store_moves(spaces: Sequence[KeySpace], tables: Sequence["array[int]"], chunks: int) -> list[Move]:
    """In prompt order. A record with `SKIP` among its blocks is left out."""
    has_skips = [count_skips(table, MOST_COUNT, distinct=False) for table in tables]
    shapes = [(space.record_blocks, space.chunk_tokens // space.block_tokens) for space in spaces]
    return [
        Move(group, chunk, ids)
        for chunk in range(chunks)
        for group, (blocks, chunk_blocks) in enumerate(shapes)
        if (ids := tables[group][(chunk + 1) * chunk_blocks - blocks : (chunk + 1) * chunk_blocks])
        and not (has_skips[group] and SKIP in ids)
    ]


def restore_moves(
    spaces: Sequence[KeySpace], tables: Sequence[Sequence[int]], start_token: int, end_chunk: int
) -> list[Move]:
    """What it takes to resume after `end_chunk` chunks, in prompt order. No other block is written."""
    moves = []
    for group, (space, table) in enumerate(zip(spaces, tables, strict=True)):
        end_token = end_chunk * space.chunk_tokens
        first, end = space.first_needed_token(start_token, end_token), end_token // space.block_tokens
        first //= space.block_tokens
        targets = array("q", table[first:end])
        valid = len(table) >= end and count_skips(targets, MOST_COUNT, distinct=True) == 0
        if not valid and (len(table) < end or SKIP in targets):
            raise ValueError(
                f"group {group} has no block for some of tokens {first * space.block_tokens} to {end_token}; "
                f"give block ids at positions {first} to {end - 1} of its table"
            )
        if not valid:
            twice = next(block for block, count in Counter(targets).items() if count > 1)
            raise ValueError(f"block {twice} is in a table twice; give each position a block of its own")
        blocks, chunk_blocks = space.record_blocks, space.chunk_tokens // space.block_tokens
        wanted = array("q", [SKIP]) * first + targets
        for chunk in space.needed_chunks(start_token, end_chunk):
            stop = (chunk + 1) * chunk_blocks
            moves.append(Move(group, chunk, wanted[stop - blocks : stop]))
    return sorted(moves, key=attrgetter("chunk"))
