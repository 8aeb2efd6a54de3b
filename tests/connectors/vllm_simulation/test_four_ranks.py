"""A DeepSeek-style model at TP=4: a 1.75 GB prompt goes through a pool a tenth its size."""

import gc

import pytest

from tests.connectors.vllm_simulation.rank import Layers
from tests.tiny_models import random_prompt

INDEXER, MLA = (132,) * 22, (656,) * 79
TOKENS, CHUNK, RANKS = 32_000, 256, 4
PROMPT_BYTES = TOKENS * sum(INDEXER + MLA)


def largest_hole(store):
    return max(store.pool._allocator._holes, default=0)


@pytest.mark.parametrize(
    "groups", [[Layers(INDEXER + MLA)], [Layers(INDEXER), Layers(MLA)]], ids=["one group", "two groups"]
)
def test_every_rank_gets_every_byte_and_the_shared_tier_holds_one_copy(start_engine, tmp_path, groups):
    gc.collect()
    engine = start_engine(
        groups=groups,
        ranks=RANKS,
        replicas=RANKS,
        blocks=len(groups) * (TOKENS // 16 + 2) + 1,
        step_tokens=TOKENS + 1,
        chunk_tokens=CHUNK,
        memory_size=f"{PROMPT_BYTES // 10}B",
        disk_path=str(tmp_path),
        disk_size="8GiB",
        timeout="60s",
    )
    prompt = random_prompt(0, TOKENS + 1)
    assert engine.serve(prompt, max_tokens=1) == {}
    engine.flush()
    files = list(tmp_path.glob("*/*/*.kv"))
    assert len(files) == len(groups) * TOKENS // CHUNK
    assert PROMPT_BYTES <= sum(file.stat().st_size for file in files) < PROMPT_BYTES * 1.01

    engine.serve(random_prompt(1, TOKENS // 10 + CHUNK), max_tokens=1)  # It fills the pool.
    # With records of two sizes, the order of evictions decides what holes are left.
    for seed in range(2, 10):
        if largest_hole(engine.store) < CHUNK * sum(MLA):
            break
        engine.serve(random_prompt(seed, CHUNK + 1), max_tokens=1)
    else:
        pytest.fail("the pool still has room for a record of MLA layers")
    engine.forget_device_cache()

    assert engine.serve(prompt, max_tokens=1) == {"disk": TOKENS}
    assert engine.counts["restored_bytes"] == RANKS * PROMPT_BYTES
    engine.assert_nothing_leaked()
    for file in files:
        file.unlink()
