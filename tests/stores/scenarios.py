"""What must hold on every remote store."""

import time

from kvhal.config import load_settings
from kvhal.stats import Stats
from kvhal.tiers.guard import open_tiers
from tests.engine.rig import CHUNK, Layers, Rig, eventually, tokens_of

PROMPT = tokens_of(1, 4)
LARGE = {"blocks": 16, "memory_size": "32MiB"}
LARGE_LAYERS = Layers(token_bytes=20_000)  # Records of 1.3 MB.
RECOVERY_S = 5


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
    for name in range(3, 8):
        prompt = tokens_of(name, 2)
        assert rig.shard.lookup(prompt) == 0
        assert rig.store(prompt).tokens == len(prompt)
        assert rig.restore(prompt).tokens_by_tier == {"memory": len(prompt)}
    eventually(lambda: not rig.count(f"tier_healthy.{tier}"))


def assert_recovers(tier, writer, reader):
    """Call it as the store comes back: one cache then hits what the other saves, and neither restarts."""
    began, name = time.monotonic(), 100
    while True:
        prompt = tokens_of(name := name + 1, 6)
        writer.store(prompt)
        writer.cache.flush()
        hit = reader.shard.lookup(prompt)
        if hit and reader.restore(prompt).tokens_by_tier == {tier: 6 * CHUNK}:
            break
        assert time.monotonic() - began < 6 * RECOVERY_S, "it never recovered"
        time.sleep(0.1)
    print(f"hits again after {(seconds := time.monotonic() - began):.1f} s")
    assert seconds < RECOVERY_S
