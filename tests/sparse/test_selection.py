import pytest
import torch

from kvhal.hal import open_device
from kvhal.hal.loader import best_hash_kernel
from kvhal.sparse.policy import Policy, Role, Shape
from kvhal.sparse.selection import Selector

BLOCKS = 100
SHAPES = {
    "SmolLM2": Shape(30, 3, 64, 32, 256),
    "Llama 70B in blocks of 16": Shape(80, 8, 128, 16, 512),
    "heads of 64 in blocks of 16": Shape(16, 8, 64, 16, 256),
    "heads of 80": Shape(32, 32, 80, 16, 320),
    "DeepSeek-V2-Lite": Shape(27, 1, 576, 16, 1152),
    "DeepSeek-V3": Shape(61, 1, 576, 16, 1152),
}


class Cache:
    def __init__(self, policy):
        shape = policy.shape
        torch.manual_seed(0)
        self.keys = torch.randn(BLOCKS, shape.kv_heads, shape.block_tokens, shape.key_size) + 2
        self.selector = Selector(policy, range(shape.layers), BLOCKS, best_hash_kernel(open_device("cpu")))
        self.read = []

    def step(self, tables, lengths, queries):
        """Each sparse layer's choice, and the lengths that go with it."""
        step = self.selector.begin(tables.int(), torch.tensor(lengths))
        layers = [layer for layer, role in self.selector.roles.items() if role is not Role.DENSE]
        return [self.selector.select(step, layer, queries, 0.1, self._keys) for layer in layers], step.lengths

    def _keys(self, blocks):
        self.read += blocks.tolist()
        return self.keys[blocks]


@pytest.mark.parametrize("name", SHAPES)
def test_codes_take_under_7_percent_and_usual_heads_need_no_reuse_for_that(name):
    shape = SHAPES[name]
    selector = Cache(Policy.of(shape, 2048)).selector
    kv_bytes = shape.layers * BLOCKS * shape.kv_heads * shape.block_tokens * shape.token_bytes
    assert selector.code_bytes < 0.07 * kv_bytes
    roles = selector.policy.roles
    assert (roles[0], Role.REUSES in roles) == (Role.DENSE, shape.key_size not in (64, 128))
    assert all(roles[at - 1] is Role.CHOOSES for at, role in enumerate(roles) if role is Role.REUSES)


def test_a_pipeline_stage_never_starts_by_reusing():
    policy = Policy.of(SHAPES["DeepSeek-V2-Lite"], 2048)
    first = policy.roles.index(Role.REUSES)
    assert policy.roles_of(range(first, 27))[first] is Role.CHOOSES


@pytest.mark.parametrize("key_size", [64, 80])
def test_each_head_of_each_request_finds_its_own_needle(key_size):
    cache = Cache(Policy.of(Shape(2, 2, key_size, 16, 4 * key_size), 128))
    tables, lengths, places = torch.randperm(BLOCKS).view(2, 50), [50 * 16, 20 * 16 + 3], [[7, 30], [11, 2]]
    queries = torch.randn(2, 6, key_size)
    for request, head in torch.cartesian_prod(torch.arange(2), torch.arange(2)):
        cache.keys[tables[request, places[request][head]], head, 5] += 1.5 * queries[request, 3 * head + 1]
    (chosen,), read_tokens = cache.step(tables, lengths, queries)
    assert read_tokens.tolist() == [128, 7 * 16 + 3]
    for request, last in enumerate([49, 20]):
        for head in range(2):
            found = [tables[request].tolist().index(block) for block in chosen[request, head]]
            assert found == sorted(set(found))
            assert (found[0], found[-2:]) == (0, [last - 1, last])
            assert places[request][head] in found


def test_a_reusing_layer_reads_what_the_one_before_it_chose():
    cache = Cache(Policy.of(Shape(3, 1, 576, 16, 1152), 128))
    (first, second), _ = cache.step(torch.arange(BLOCKS)[None], [1000], torch.randn(1, 4, 576))
    assert list(cache.selector.codes) == [1]
    assert torch.equal(first, second)


def test_a_block_is_encoded_once_until_it_is_written_again():
    cache = Cache(Policy.of(Shape(2, 1, 64, 16, 256), 128))
    given = torch.arange(BLOCKS)[None], [30 * 16 + 1], torch.randn(1, 1, 64)
    cache.selector.begin(given[0].int(), torch.tensor(given[1]))  # Prepared, and never run.
    (before,), _ = cache.step(*given)
    cache.step(*given)
    assert cache.read == list(range(30))
    unread = min(set(range(30)) - set(before.flatten().tolist()))
    cache.keys[unread, 0, 0] += 3 * given[2][0, 0]
    cache.selector.forget(torch.tensor([unread, -1]))
    assert unread in cache.step(*given)[0][0]
    assert cache.read[30:] == [unread]


def test_keys_that_are_not_numbers_still_give_a_valid_table():
    cache = Cache(Policy.of(Shape(2, 1, 64, 16, 256), 128))
    cache.keys[3] = torch.nan
    (chosen,), _ = cache.step(torch.arange(BLOCKS).view(2, 50), [200, 800], torch.randn(2, 1, 64))
    assert len(set(chosen[0, 0].tolist()) & set(range(13))) == 8
