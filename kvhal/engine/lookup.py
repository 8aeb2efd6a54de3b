"""Finds where a hit ends: at the last chunk from which every group and shard can resume."""

from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from itertools import repeat

from kvhal.format.space import KeySpace
from kvhal.store.interface import MEMORY, Locate

# Batches grow, so that a miss costs one small question and a long hit a few large ones.
_FIRST_BATCH = 4
_LARGEST_BATCH = 1024


@dataclass(frozen=True)
class Hit:
    chunks: int = 0
    """Counted from the prompt's start. 0 if the cache adds nothing."""
    tiers: dict[int, str] = field(default_factory=dict)
    """For each chunk that must be loaded, a tier below memory if any of its records is only there."""


def tokens_by_tier(
    tiers: Mapping[int, str], start_token: int, end_token: int, chunk_tokens: int
) -> Counter[str]:
    """Divide a range of tokens by the tier of their chunks. One that needs no record counts as in memory."""
    chunks = range(start_token // chunk_tokens, -(-end_token // chunk_tokens))
    counts = Counter(map(tiers.get, chunks, repeat(MEMORY)))
    tokens = Counter({tier: count * chunk_tokens for tier, count in counts.items()})
    if chunks:  # The first and the last may be partly outside.
        tokens[tiers.get(chunks[0], MEMORY)] -= start_token % chunk_tokens
        tokens[tiers.get(chunks[-1], MEMORY)] -= -end_token % chunk_tokens
    return +tokens


def find_hit(holders: Sequence[tuple[KeySpace, Locate]], hashes: Sequence[bytes], start_token: int) -> Hit:
    """The longest hit beyond `start_token`, given that the device holds what resuming there takes."""
    first, end = start_token // holders[0][0].chunk_tokens, len(hashes)
    found: list[tuple[KeySpace, list[str | None]]] = []
    # Groups that need every chunk go first: their first miss bounds what the others are asked.
    for space, where in sorted(holders, key=lambda holder: holder[0].window_tokens is not None):
        places: list[str | None] = []
        batch = _FIRST_BATCH
        while (asked := first + len(places)) < end:
            answers = where([space.key(link) for link in hashes[asked : min(asked + batch, end)]])
            if space.window_tokens is None and None in answers:
                end = asked + answers.index(None)
            places += answers
            batch = min(batch * 8, _LARGEST_BATCH)
        found.append((space, places))

    def needed(windows_only: bool) -> list[tuple[int, str | None]]:
        return [
            (chunk, places[chunk - first])
            for space, places in found
            if space.window_tokens or not windows_only
            for chunk in space.needed_chunks(start_token, end)
        ]

    while end > first:
        if not (missing := [chunk for chunk, place in needed(windows_only=True) if place is None]):
            places_needed = needed(windows_only=False)
            return Hit(end, {chunk: place for chunk, place in places_needed if place and place != MEMORY})
        end = min(missing)  # Every end between needs that chunk too.
    return Hit()
