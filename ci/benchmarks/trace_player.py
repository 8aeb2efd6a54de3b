"""Plays the trace through memory and disk: `python -m benchmarks.trace_player TRACE FOLDER`.

It uses only what every release of kvhal has, so that it can run on another one. It prints a line of JSON.
"""

import json
import sys
import time
from pathlib import Path

import torch

import kvhal
from benchmarks import trace_file
from benchmarks.trace_file import BLOCK_TOKENS
from kvhal.hal import device_of

MEMORY_BLOCKS, DISK_BLOCKS = 2_000, 10_000
# As the disk tier counts them: a header, 8 bytes a token and a name; and its folders and ledger.
RECORD_BYTES, FOLDER_BYTES = 4096 + BLOCK_TOKENS * 8 + 256, 259 * 4096


def play(prompts: list[list[int]], folder: Path) -> dict[str, object]:
    """A block's id is its tokens, and its KV too."""
    kv = torch.zeros(max(map(len, prompts)), BLOCK_TOKENS, dtype=torch.int64)
    settings = {
        "memory_size": f"{MEMORY_BLOCKS * RECORD_BYTES}B",
        "disk_path": str(folder),
        "disk_size": f"{DISK_BLOCKS * RECORD_BYTES + FOLDER_BYTES}B",
        "chunk_tokens": BLOCK_TOKENS,
    }
    hits, started = 0, time.perf_counter()
    with kvhal.Cache(device_of(kv), **settings) as cache:
        shard = cache.attach(kvhal.Group([kv], BLOCK_TOKENS), model="trace")
        for ids in filter(None, prompts):
            right = torch.tensor(ids)[:, None].expand(-1, BLOCK_TOKENS)
            tokens, blocks = right.flatten().tolist(), range(len(ids))
            kv.fill_(-1)
            restored = shard.restore(tokens[: shard.lookup(tokens)], blocks).result().tokens // BLOCK_TOKENS
            if not torch.equal(kv[:restored], right[:restored]):
                sys.exit("a restore gave other bytes than were stored")
            kv[: len(ids)] = right
            shard.store(tokens, blocks).result()
            hits += restored
    return {"hits": hits, "seconds": time.perf_counter() - started, "package": kvhal.__path__[0]}


if __name__ == "__main__":
    requests = trace_file.read(Path(sys.argv[1]))
    print(json.dumps(play([request.whole_blocks for request in requests], Path(sys.argv[2]))))
