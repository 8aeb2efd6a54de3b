"""Decides what to save, and keeps a save's device blocks from being reused until every rank is done."""

import itertools
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass, field
from typing import Any

from kvhal.config.settings import log_once
from kvhal.connectors.vllm.index import Index
from kvhal.connectors.vllm.messages import Save
from kvhal.connectors.vllm.search import Tracked, new_use_id
from kvhal.connectors.vllm.versions import NULL_BLOCK, GroupInfo
from kvhal.engine.moves import Job, Move, blocks_to_store
from kvhal.engine.shard import Result
from kvhal.stats import Stats


@dataclass
class _InFlight:
    request_id: str
    blocks: list[Any]
    chunks: int
    results: list[Result] = field(default_factory=list)


class Saver:
    def __init__(self, groups: Sequence[GroupInfo], index: Index, stats: Stats, cache_config: Any) -> None:
        self._cache_config = cache_config
        self.block_pool: Any = None
        """If vLLM gives none, no block can be kept from reuse, so each save must end within its step."""
        self.unsent: list[Save] = []
        self._groups = groups
        self._index = index
        self._stats = stats
        self._numbers = itertools.count()
        self._in_flight: dict[int, _InFlight] = {}

    @property
    def busy(self) -> bool:
        return bool(self._in_flight)

    def busy_with(self, request_id: str) -> bool:
        return any(save.request_id == request_id for save in self._in_flight.values())

    def start(
        self,
        tracked: Tracked,
        hashes: Sequence[bytes],
        chunks: int,
        tables: Callable[[], Sequence[Sequence[int]]],
        offers: Iterable[tuple[int, int, int]],
    ) -> Sequence[bytes]:
        """Save what ranks lack of the first `chunks` and of the states offered. Returns the hashes used."""
        candidates = [*self._state_moves(offers)]
        if chunks > tracked.saved_chunks:
            candidates += self._attention_moves(range(tracked.saved_chunks, chunks), tables())
        moves = [
            move
            for move in sorted(candidates, key=lambda move: move.chunk)
            if move.chunk < len(hashes)
            and move.chunk not in tracked.loaded_chunks
            and not self._index.in_every_memory(move.group, hashes[move.chunk])
        ]
        hashes = hashes[: max([chunks, *(move.chunk + 1 for move in moves)])]
        # With no moves, a save still marks a longer prefix as used.
        if not moves and len(hashes) <= max(tracked.loaded_chunks.stop, tracked.saved_chunks):
            return ()
        request_id = tracked.request.request_id
        # Generated tokens may come long after the prompt, so each save of them is a use of its own.
        generated = len(hashes) * self._index.chunk_tokens > tracked.request.num_prompt_tokens
        job = Job(hashes, moves, new_use_id() if generated else tracked.use_id)
        save = Save(next(self._numbers), request_id, job, tracked.adapter)
        self.unsent.append(save)
        if moves:
            blocks = []
            if self.block_pool is not None:
                blocks = [self.block_pool.blocks[block] for move in moves for block in move.block_ids]
                self.block_pool.touch(blocks)
            self._in_flight[save.number] = _InFlight(request_id, blocks, len({move.chunk for move in moves}))
        return hashes

    def report(self, number: int, result: Result) -> None:
        if (save := self._in_flight.get(number)) is None:
            return
        save.results.append(result)
        if len(save.results) < self._index.ranks:
            return
        del self._in_flight[number]
        if save.blocks:
            self.block_pool.free_blocks(reversed(save.blocks))  # The end of a prompt is reused first.
        failed = [result for result in save.results if result.failure]
        stored = min(one.tokens for one in failed) if failed else max(one.tokens for one in save.results)
        self._stats.add("stored_tokens", stored)
        if failed:
            asked = save.chunks * self._index.chunk_tokens
            self._stats.add(f"dropped_tokens.{failed[0].failure}", asked - stored)

    def _attention_moves(self, chunks: range, tables: Sequence[Sequence[int]]) -> Iterator[Move]:
        """One for each of the chunks that the request still holds."""
        for group, (info, space) in enumerate(zip(self._groups, self._index.spaces, strict=True)):
            if info.recurrent:  # Its table does not say which block holds which state.
                continue
            for chunk in chunks:
                if (ids := blocks_to_store(space, tables[info.index], chunk)) and NULL_BLOCK not in ids:
                    yield Move(group, chunk, ids)

    def _state_moves(self, offers: Iterable[tuple[int, int, int]]) -> Iterable[Move]:
        positions = {info.index: group for group, info in enumerate(self._groups)}
        moves = {}
        for vllm_group, block_id, tokens in offers:
            group = positions[vllm_group]
            chunks, partial = divmod(tokens, self._index.chunk_tokens)
            # The scheduler ends a prefill's steps on its own blocks, whose size may change after the start.
            step_tokens, state_tokens = self._cache_config.block_size, self._groups[group].block_tokens
            if step_tokens % state_tokens:
                log_once(
                    f"No recurrent state is saved, as it may be wrong: vLLM schedules by blocks of "
                    f"{step_tokens} tokens, and states by {state_tokens}; give --block-size {state_tokens}"
                )
            elif chunks and not partial:
                moves[group, chunks] = Move(group, chunks - 1, [block_id])
        return moves.values()
