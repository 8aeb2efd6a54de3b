"""Prompts as a tier sees them: a run of keys that share a stamp."""

import time

from kvhal.tiers import Recency
from tests.tiers.writer import key_of

CHUNKS = 8
RECORD = memoryview(bytearray(b"x") * (68 << 10))
DAY_NS = 86400 * 10**9


def keys_of(prompt, chunks=CHUNKS):
    return [key_of((prompt, chunk)) for chunk in range(chunks)]


def uses_of(prompt, chunks=CHUNKS, skew_ns=0):
    stamp_ns = time.time_ns() + skew_ns
    return [(key, Recency(stamp_ns, chunk)) for chunk, key in enumerate(keys_of(prompt, chunks))]


def save(tier, prompt, chunks=CHUNKS, skew_ns=0):
    """How many records the tier took."""
    return sum(tier.write(key, RECORD, recency) for key, recency in uses_of(prompt, chunks, skew_ns))


def held(tier, prompts):
    return [sum(tier.contains(keys_of(prompt))) for prompt in prompts]


def assert_keeps_the_newest(tiers, prompts, newest=3, skews_ns=None):
    """The tiers share a store, too small for the prompts, and take turns to save one."""
    for turn, prompt in enumerate(prompts):
        index = turn % len(tiers)
        assert save(tiers[index], prompt, skew_ns=skews_ns[index] if skews_ns else 0) == CHUNKS
    assert held(tiers[0], prompts[-newest:]) == [CHUNKS] * newest
    assert held(tiers[0], prompts[:3]) == [0] * 3
