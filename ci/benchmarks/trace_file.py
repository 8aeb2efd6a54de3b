"""Mooncake's public conversation trace, which is not part of kvhal. It needs only the standard library.

It is FAST25-release/traces/conversation_trace.jsonl in the GitHub repository kvcache-ai/Mooncake, which the
Mooncake project publishes under Apache-2.0. Its paper is Ruoyu Qin, Zheming Li, Weiran He, Jialei Cui,
Feng Ren, Mingxing Zhang, Yongwei Wu, Weimin Zheng and Xinran Xu, "Mooncake: Trading More Storage for Less
Computation", USENIX FAST 2025, pages 155-170.
"""

import itertools
import json
import lzma
from collections import OrderedDict
from collections.abc import Iterable
from pathlib import Path
from typing import NamedTuple

BLOCK_TOKENS = 512
REQUESTS = 2000
ABSENT = "no trace; give --trace PATH"


class Request(NamedTuple):
    arrival_ms: int
    tokens: int
    block_ids: list[int]
    """One for each block, a last partial one included. An id stands for its block and all before it."""

    @property
    def whole_blocks(self) -> list[int]:
        return self.block_ids[: self.tokens // BLOCK_TOKENS]


def read(path: Path) -> list[Request]:
    """The first `REQUESTS` lines. Raises ValueError with the cause."""
    try:
        with (lzma.open if path.suffix == ".xz" else open)(path, "rb") as file:
            lines = [json.loads(line) for line in itertools.islice(file, REQUESTS)]
        requests = [Request(line["timestamp"], line["input_length"], line["hash_ids"]) for line in lines]
    except (OSError, EOFError, lzma.LZMAError, ValueError, KeyError, TypeError) as error:
        raise ValueError(
            f"cannot read {path} as Mooncake's trace ({type(error).__name__}: {error})"
        ) from None
    if len(requests) < REQUESTS:
        raise ValueError(f"{path} has {len(requests)} requests; give at least the trace's first {REQUESTS}")
    return requests


def ideal_lru_hits(prompts: Iterable[list[int]], capacity: int) -> int:
    """The blocks hit by a cache of `capacity` blocks that evicts a prompt's end before its start."""
    held, hits = OrderedDict[int, None](), 0
    for blocks in prompts:
        hits += next((at for at, block in enumerate(blocks) if block not in held), len(blocks))
        for block in reversed(blocks):
            held[block] = None
            held.move_to_end(block)
        while len(held) > capacity:
            held.popitem(last=False)
    return hits
