"""What must hold on every remote store."""

import itertools
import time

import pytest

from kvhal.config import load_settings
from kvhal.stats import Stats
from kvhal.tiers.guard import open_tiers
from tests.engine.rig import CHUNK, WAIT_S, Layers, Rig, eventually, tokens_of
from tests.tiers.prompts import RECORD, uses_of

PROMPT = tokens_of(1, 4)
LARGE = {"blocks": 16, "memory_size": "32MiB"}
LARGE_LAYERS = Layers(token_bytes=20_000)  # Records of 1.3 MB.
_NAMES = itertools.count(100)


def open_tier(url, timeout="10s"):
    (guarded,) = open_tiers(load_settings({"remote_url": url, "timeout": timeout}), Stats())
    return guarded.tier


def key_of(rig, prompt, chunk):
    return rig.shard.spaces[0].key(rig.shard._hashes(prompt)[chunk])


def share_a_prompt(device, url, tier):
    with Rig(device, LARGE_LAYERS, remote_url=url, **LARGE) as rig:
        assert rig.shard.lookup(PROMPT) == 0
        rig.store(PROMPT)
    with Rig(device, LARGE_LAYERS, remote_url=url, **LARGE) as rig:
        assert rig.shard.lookup(PROMPT) == len(PROMPT)
        assert rig.restore(PROMPT).tokens_by_tier == {tier: len(PROMPT)}


def serve_without(tier, rig):
    """With the store away, nothing raises or hangs, and memory still hits."""
    assert rig.restore(tokens_of(2, 4)).tokens == 0
    for _ in range(5):
        prompt = tokens_of(next(_NAMES), 2)
        assert rig.shard.lookup(prompt) == 0
        assert rig.store(prompt).tokens == len(prompt)
        assert rig.restore(prompt).tokens_by_tier == {"memory": len(prompt)}
    eventually(lambda: not rig.count(f"tier_healthy.{tier}"))


def assert_recovers(tier, writer, reader):
    """Call it as the store comes back: one cache then hits what the other saves, and neither restarts."""
    began = time.monotonic()
    while True:
        prompt = tokens_of(next(_NAMES), 6)
        writer.store(prompt)
        writer.cache.flush()
        hit = reader.shard.lookup(prompt)
        if hit and reader.restore(prompt).tokens_by_tier == {tier: 6 * CHUNK}:
            break
        assert time.monotonic() - began < WAIT_S, "it never recovered"
        time.sleep(0.1)
    print(f"hits again after {time.monotonic() - began:.1f} s")


def assert_refused_at_once(tier):
    """The error is kvhal's own, so the client library was not left to retry."""
    ((key, recency),) = uses = uses_of("refused", 1)
    for call, *arguments in 2 * [
        (tier.contains, [key]),
        (tier.read, key, memoryview(bytearray(len(RECORD)))),
        (tier.write, key, RECORD, recency),
        (tier.touch, uses),
        (tier.delete, key),
        (tier.head, key, 1),
        (tier.clear, None),
        (tier.prepare,),
    ]:
        with pytest.raises(ConnectionError, match=r"does not answer \(.*refused\)"):
            call(*arguments)
