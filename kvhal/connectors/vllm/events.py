"""Tells prefix-aware routers what the tiers hold, in vLLM's KV events and under vLLM's own block hashes."""

from array import array
from collections import OrderedDict
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any

from vllm.distributed.kv_events import BlockRemoved, BlockStored
from vllm.v1.core import kv_cache_utils

from kvhal.connectors.vllm import versions
from kvhal.connectors.vllm.index import Index
from kvhal.connectors.vllm.messages import Reports
from kvhal.store.interface import MEMORY

# Beyond this many, the chunks that were used longest ago are withdrawn, though a tier may still hold them.
_MOST_CHUNKS = 65_536
_CHUNK_HASH = slice(-32, None)


@dataclass
class _Chunk:
    position: int
    tokens: "array[int]"
    blocks: list[dict[str, Any]]
    """The fields of its `BlockStored` event, for each announced group."""
    lower_keys: dict[str, set[bytes]] = field(default_factory=dict)
    media: set[str] = field(default_factory=set)
    """Where it has been announced to be."""


class Announcer:
    """A chunk is announced once every rank has its full-attention groups; other groups are not announced."""

    def __init__(
        self, config: Any, kv_cache_config: Any, groups: Sequence[versions.GroupInfo], index: Index
    ) -> None:
        wanted = config.kv_events_config and config.kv_events_config.enable_kv_cache_events
        self._groups = {at: info for at, info in enumerate(groups) if wanted and info.window_tokens is None}
        self._hash_tokens = getattr(kv_cache_config, "hash_block_size", None) or groups[0].block_tokens
        self._index = index
        self._chunks: OrderedDict[bytes, _Chunk] = OrderedDict()
        self._events: list[Any] = []

    def learn(self, request: Any, hashes: Sequence[bytes]) -> None:
        """Call it before the workers can report these chunks."""
        if not self._groups:
            return
        chunk_tokens = self._index.chunk_tokens
        hashed_chunks = len(request.block_hashes) * self._hash_tokens // chunk_tokens
        for position, link in enumerate(hashes[:hashed_chunks]):
            if link in self._chunks:
                self._chunks.move_to_end(link)
                continue
            start, end = position * chunk_tokens, (position + 1) * chunk_tokens
            blocks = [self._describe(request, info, start, end) for info in self._groups.values()]
            self._chunks[link] = _Chunk(position, array("I", request.all_token_ids[start:end]), blocks)
        while len(self._chunks) > _MOST_CHUNKS:
            self._announce(self._chunks.popitem(last=False)[1], set())

    def update(self, reports: Reports) -> None:
        if not self._chunks:
            return
        changed: dict[bytes, _Chunk] = {}
        for report in reports.ranks:
            for (tier, key), held in report.changes.items():
                if (chunk := self._chunks.get(key[_CHUNK_HASH])) is not None:
                    changed[key[_CHUNK_HASH]] = chunk
                    if tier != MEMORY:
                        keys = chunk.lower_keys.setdefault(tier, set())
                        (keys.add if held else keys.discard)(key)
        hellos = self._index.hellos.values()
        spaces = {space for hello in hellos for group, space in hello.spaces.items() if group in self._groups}
        # A router links each event to its parent's, so the start of a prompt goes first.
        for link, chunk in sorted(changed.items(), key=lambda item: item[1].position):
            needed, media = {space.key(link) for space in spaces}, set()
            if all(self._index.in_every_memory(group, link) for group in self._groups):
                media.add("CPU")
            if any(needed <= keys for keys in chunk.lower_keys.values()):
                media.add("STORAGE")
            self._announce(chunk, media)

    def withdraw_all(self) -> None:
        while self._chunks:
            self._announce(self._chunks.popitem()[1], set())

    def take(self) -> list[Any]:
        events, self._events = self._events, []
        return events

    def _announce(self, chunk: _Chunk, media: set[str]) -> None:
        for fields in chunk.blocks:
            for medium in sorted(media - chunk.media):
                self._events.append(BlockStored(**fields, token_ids=chunk.tokens.tolist(), medium=medium))
            for medium in sorted(chunk.media - media):
                self._events.append(
                    BlockRemoved(fields["block_hashes"], medium, group_idx=fields["group_idx"])
                )
        chunk.media = media

    def _describe(self, request: Any, info: versions.GroupInfo, start: int, end: int) -> dict[str, Any]:
        def hash_at(token: int) -> Any:
            if not token:
                return None
            return kv_cache_utils.maybe_convert_block_hash(
                request.block_hashes[token // self._hash_tokens - 1]
            )

        return {
            "block_hashes": [
                hash_at(token + info.block_tokens) for token in range(start, end, info.block_tokens)
            ],
            "parent_block_hash": hash_at(start),
            "block_size": info.block_tokens,
            "group_idx": info.index,
            **versions.event_fields(request, start, end, info.block_tokens),
        }
