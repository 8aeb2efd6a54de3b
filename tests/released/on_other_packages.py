"""Stores and restores with a backend, a kernel and a tier of other packages. Run by test_programs.py."""

import torch

from kvhal import Cache, Group, TensorStore
from kvhal.hal import open_device

device, tokens, url = open_device("toy"), list(range(512)), "sqlite:///records.db"
expected = torch.randint(256, (32, 64), dtype=torch.uint8)
kv = device.allocate(2 * expected.numel()).view(64, 64)
settings = {"memory_size": "1MiB", "remote_url": url, "transfer": "memmove"}


def assert_restores(shard, tier):
    kv.zero_()
    assert shard.lookup(tokens) == 512
    result = shard.restore(tokens, range(32, 64)).result()
    assert (result.tokens_by_tier, result.kernel) == ({tier: 512}, "memmove"), result
    assert torch.equal(kv[32:], expected)
    assert not kv[:32].any()


with Cache(device, **settings) as cache:
    shard = cache.attach(Group([kv], 16), model="a model")
    kv[:32] = expected
    assert shard.store(tokens, range(32)).result().tokens == 512
    assert_restores(shard, "memory")
with Cache(device, **settings) as cache:
    assert_restores(cache.attach(Group([kv], 16), model="a model"), "sqlite")
with TensorStore(device, remote_url=url) as tensors:
    tensors.put("a name", expected)
    assert torch.equal(tensors.get("a name"), expected)
print("restored")
