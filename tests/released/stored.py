"""The KV and tensors that each release stores once, and that every later one must restore."""

import torch

from kvhal import Cache, Group, Media, Prompt, TensorStore, fingerprint
from kvhal.hal import open_device
from tests.released.snapshots import INPUTS

TOKENS = list(range(1000, 1064))
SETTINGS = {"memory_size": "16MiB", "chunk_tokens": 32}


def pattern(shape, dtype, seed):
    """The same on every machine. Its period is prime, so it packs well and a misplaced byte still shows."""
    count = torch.Size(shape).numel()
    return ((torch.arange(count) * 7 + seed) % 251 + 1).to(dtype).view(shape)


def cases(large):
    """For each: the settings, the arguments of `attach`, the prompt, and the groups' tensors and options."""
    layers = [pattern((2, 4, 16, 2, 4), torch.bfloat16, seed) for seed in (1, 2)]
    full, state = (layers, 16, {"block_axis": 1}), [pattern((2, 100), torch.float32, 3)]
    files, tensors = fingerprint(INPUTS / "model"), fingerprint({"w": pattern((9000,), torch.float32, 4)})
    private = Prompt(TOKENS, "a tenant", "an adapter", [Media(40, 8, "an image")])
    yield {}, {"model": files, "name": "tiny"}, TOKENS, [full]
    yield {"namespace": "prod-a"}, {"model": tensors, "shard": "2 of 2"}, private, [full]
    yield {}, {"model": "a hybrid"}, TOKENS, [full, (state, 32, {"window_tokens": 32})]
    if large:  # Valkey cuts these records into parts.
        yield {}, {"model": "large"}, TOKENS, [([pattern((4, 600_000), torch.uint8, 5)], 16, {})]


def named_tensors():
    return {"image-7/embedding": pattern((6, 5), torch.bfloat16, 6), "ids": pattern((9,), torch.int64, 7)}


def attach(cache, groups, names):
    shard = cache.attach([Group(kv, tokens, **options) for kv, tokens, options in groups], **names)
    return shard, [range(len(TOKENS) // tokens) for _, tokens, _ in groups]


def store(large=False, **tier):
    device = open_device("cpu")
    for settings, names, prompt, groups in cases(large):
        with Cache(device, **SETTINGS, **settings, **tier) as cache:
            shard, tables = attach(cache, groups, names)
            assert shard.store(prompt, tables).result().tokens == len(TOKENS)
    with TensorStore(device, **tier) as tensors:
        for name, tensor in named_tensors().items():
            tensors.put(name, tensor)


def assert_restores(source, large=False, **tier):
    device = open_device("cpu")
    for settings, names, prompt, groups in cases(large):
        blank = [([torch.zeros_like(one) for one in kv], *rest) for kv, *rest in groups]
        with Cache(device, **SETTINGS, **settings, **tier) as cache:
            shard, tables = attach(cache, blank, names)
            assert shard.lookup(prompt) == len(TOKENS), names
            assert shard.restore(prompt, tables).result().tokens_by_tier == {source: len(TOKENS)}
        for (restored, *_), (expected, _, options) in zip(blank, groups, strict=True):
            if "window_tokens" in options:  # Only the last state is needed.
                expected[0][0] = 0
            assert all(map(torch.equal, restored, expected)), names
    with TensorStore(device, **tier) as tensors:
        for name, expected in named_tensors().items():
            torch.testing.assert_close(tensors.get(name), expected, rtol=0, atol=0)
