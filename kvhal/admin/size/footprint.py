"""What one prompt takes as records."""

import math

from msgspec import Struct

from kvhal.admin.size.architectures import Architecture, Layers
from kvhal.format.record import record_bytes


class Bytes(Struct):
    per_rank: int
    all_ranks: int
    one_copy: int
    """Ranks that hold the same bytes count once."""


class Footprint(Struct):
    block_tokens: int
    chunk_tokens: int
    cached_tokens: int
    """The prompt's tokens that are in whole chunks."""
    token_bytes: Bytes
    state_bytes: Bytes
    stored_bytes: Bytes
    restored_bytes: Bytes
    """A restore reads less than is stored if a window needs only the prompt's end."""


def footprint(
    model: Architecture, tp: int, tokens: int, chunk_tokens: int, block_tokens: int | None
) -> Footprint:
    block_tokens = block_tokens or model.block_tokens
    if state := next((kind for kind in model.kinds if kind.state_bytes), None):
        # vLLM lengthens its blocks until a layer's block is as large as a state; a chunk is then one block.
        attention = model.kinds[0]
        layer_block_bytes = attention.token_bytes // attention.layers * block_tokens
        chunk_tokens = block_tokens = block_tokens * math.ceil(
            state.state_bytes // state.layers / layer_block_bytes
        )
    chunk_tokens = math.ceil(chunk_tokens / block_tokens) * block_tokens
    chunks, stored_bytes, restored_bytes = tokens // chunk_tokens, 0, 0
    for kind in model.kinds:
        held_tokens = (
            math.ceil(min(kind.window_tokens or chunk_tokens, chunk_tokens) / block_tokens) * block_tokens
        )
        payload_bytes = (kind.state_bytes + kind.token_bytes * held_tokens) / kind.layers
        chunk_bytes = sum(record_bytes(round(payload_bytes * layers)) for layers in _groups(model, kind))
        needed = min(math.ceil(kind.window_tokens / chunk_tokens), chunks) if kind.window_tokens else chunks
        # vLLM offers a recurrent state only at the prompt's last boundary.
        stored_bytes += chunk_bytes * (needed if kind.state_bytes else chunks)
        restored_bytes += chunk_bytes * needed
    token_bytes = sum(kind.token_bytes for kind in model.kinds)
    per_rank = (token_bytes, state.state_bytes if state else 0, stored_bytes, restored_bytes)
    sizes = (Bytes(size, size * tp, size * tp // model.replicas) for size in per_rank)
    return Footprint(block_tokens, chunk_tokens, chunks * chunk_tokens, *sizes)


def _groups(model: Architecture, kind: Layers) -> list[int]:
    """The layers in each of the groups that vLLM deals them into. Each group has records of its own."""
    counts = [other.layers for other in model.kinds]
    most = max(counts) if max(counts) < 1.5 * min(counts) else min(counts)
    groups = math.ceil(kind.layers / most)
    return [len(range(group, kind.layers, groups)) for group in range(groups)]
