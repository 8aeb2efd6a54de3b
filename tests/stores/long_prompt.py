"""Stores a long prompt, fills the pool with another, and restores the first. Prints its figures as JSON.

python -m tests.stores.long_prompt URL
"""

import json
import sys
import time
from pathlib import Path

import torch

from kvhal import Cache, Group
from kvhal.hal import open_device

TOKENS, BLOCK_TOKENS = 32_000, 16
LAYERS, TOKEN_BYTES = 28, 2 * 4 * 128 * 2  # K and V, 4 heads of 128, in 16 bits.
BLOCKS = TOKENS // BLOCK_TOKENS
WORDS = TOKENS * TOKEN_BYTES // 8


def memory_mib(name):
    status = dict(line.split(":", 1) for line in Path("/proc/self/status").read_text().splitlines())
    return int(status[name].split()[0]) // 1024


def layer_of(index):
    """No two words of the KV are alike."""
    return torch.arange(index * WORDS, (index + 1) * WORDS).view(BLOCKS, -1)


def main(url):
    torch.set_num_threads(1)
    device, kv = open_device("cpu"), [layer_of(index) for index in range(LAYERS)]
    prompt, other = list(range(TOKENS)), [7] * 5120
    idle_mib = memory_mib("VmRSS")
    with Cache(device, memory_size="256MiB", remote_url=url, timeout="60s") as cache:
        shard = cache.attach(Group(kv, BLOCK_TOKENS), model="model")
        for tokens in (prompt, other):
            assert shard.store(tokens, range(BLOCKS)).result().tokens == len(tokens)
            assert cache.flush()
        free_bytes = cache.stats()["pool_bytes"] - cache.stats()["pool_used_bytes"]
        assert free_bytes < shard.spaces[0].record_bytes, "the pool is not full"
        for layer in kv:
            layer.zero_()
        began = time.monotonic()
        assert shard.lookup(prompt) == TOKENS
        result = shard.restore(prompt, range(BLOCKS)).result()
        seconds, peak_mib = time.monotonic() - began, memory_mib("VmHWM")
    figures = {"tokens_by_tier": result.tokens_by_tier, "size_bytes": sum(layer.nbytes for layer in kv)}
    figures["right"] = all(torch.equal(layer, layer_of(index)) for index, layer in enumerate(kv))
    print(json.dumps({**figures, "restore_s": round(seconds, 2), "idle_mib": idle_mib, "peak_mib": peak_mib}))


if __name__ == "__main__":
    main(sys.argv[1])
