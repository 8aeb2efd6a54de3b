"""A space holds the records of one group of layers, on one shard of one model, in one byte layout."""

import hashlib
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import NamedTuple

from kvhal.format import record
from kvhal.format.keys import canonical
from kvhal.hal import SKIP

_DIGEST_BYTES = 16


class Move(NamedTuple):
    """One record, and the device blocks that it is stored from or restored to."""

    group: int
    chunk: int
    block_ids: Sequence[int]


@dataclass(frozen=True)
class KeySpace:
    """Plain data, so that a process with no device can look prompts up and plan their moves."""

    digest: bytes
    """Of everything that determines the bytes, apart from the prompt."""
    description: bytes
    """The same in words, as JSON, for each record's header."""
    chunk_tokens: int
    block_tokens: int
    window_tokens: int | None
    block_bytes: int

    @staticmethod
    def digest_of(identity: Mapping[str, object]) -> bytes:
        return hashlib.sha256(canonical({**identity, "format": record.VERSION})).digest()[:_DIGEST_BYTES]

    @property
    def record_blocks(self) -> int:
        """A record holds the last blocks of its chunk: all of them, unless the window is shorter."""
        reach = min(self.window_tokens or self.chunk_tokens, self.chunk_tokens)
        return -(-reach // self.block_tokens)

    @property
    def payload_bytes(self) -> int:
        return self.record_blocks * self.block_bytes

    @property
    def record_bytes(self) -> int:
        return record.record_bytes(self.payload_bytes)

    def key(self, chunk_hash: bytes) -> bytes:
        return self.digest + chunk_hash

    def table_range(self, chunk: int) -> range:
        """The positions in a block table that the chunk's record holds."""
        end = (chunk + 1) * self.chunk_tokens // self.block_tokens
        return range(end - self.record_blocks, end)

    def first_needed_token(self, start_token: int, end_token: int) -> int:
        """To resume at `end_token`, when the device already holds what resuming at `start_token` takes."""
        return max(start_token, end_token - self.window_tokens) if self.window_tokens else start_token

    def needed_chunks(self, start_token: int, end_chunk: int) -> range:
        first = self.first_needed_token(start_token, end_chunk * self.chunk_tokens)
        return range(first // self.chunk_tokens, end_chunk)

    def blocks_to_store(self, table: Sequence[int], chunk: int) -> list[int] | None:
        """None unless the table holds the whole record."""
        places = self.table_range(chunk)
        ids = list(table[places.start : places.stop])
        return ids if len(ids) == len(places) and SKIP not in ids else None


def restore_moves(
    spaces: Sequence[KeySpace], tables: Sequence[Sequence[int]], start_token: int, end_chunk: int
) -> list[Move]:
    """What it takes to resume after `end_chunk` chunks, in prompt order. No other block is written."""
    moves = []
    for group, (space, table) in enumerate(zip(spaces, tables, strict=True)):
        end_token = end_chunk * space.chunk_tokens
        first, end = space.first_needed_token(start_token, end_token), end_token // space.block_tokens
        first //= space.block_tokens
        if len(table) < end or SKIP in table[first:end]:
            raise ValueError(
                f"group {group} has no block for some of tokens {first * space.block_tokens} to {end_token}; "
                f"give block ids at positions {first} to {end - 1} of its table"
            )
        for chunk in space.needed_chunks(start_token, end_chunk):
            places = space.table_range(chunk)
            skipped = min(max(first - places.start, 0), len(places))
            ids = [*[SKIP] * skipped, *table[places.start + skipped : places.stop]]
            moves.append(Move(group, chunk, ids))
    return sorted(moves, key=lambda move: move.chunk)
