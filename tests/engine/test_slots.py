import random

import pytest
import torch

from kvhal import Cache, Group, SetupError
from kvhal.hal import SKIP, device_of

BLOCKS, BLOCK_TOKENS = 6, 4
# A shape, its block and token axes, and the order of its axes in memory.
LAYOUTS = {
    "NHD": ((2, BLOCKS, BLOCK_TOKENS, 3, 8), 1, 2, (0, 1, 2, 3, 4)),
    "HND": ((BLOCKS, 2, BLOCK_TOKENS, 3, 8), 0, 2, (0, 1, 3, 2, 4)),
    "heads outermost": ((BLOCKS, 3, BLOCK_TOKENS, 16), 0, 2, (1, 0, 2, 3)),
    "MLA": ((BLOCKS, BLOCK_TOKENS, 9), 0, 1, (0, 1, 2)),
    "tokens before blocks": ((BLOCK_TOKENS, BLOCKS), 1, 0, (0, 1)),
}


def noise(shape, order, dtype, seed):
    """Any bit pattern, NaNs included."""
    stored = [shape[axis] for axis in order]
    stored[-1] *= dtype.itemsize
    data = torch.randint(256, stored, dtype=torch.uint8, generator=torch.Generator().manual_seed(seed))
    return data.view(dtype).permute(*(order.index(axis) for axis in range(len(shape))))


def bits(tensor):
    return tensor.flatten().clone(memory_format=torch.contiguous_format).view(torch.uint8).tolist()


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float8_e4m3fn, torch.float32], ids=str)
@pytest.mark.parametrize("layout", LAYOUTS)
def test_tokens_move_between_slots_and_nothing_else_changes(layout, dtype):
    shape, block_axis, token_axis, order = LAYOUTS[layout]
    sources, targets, expected = (
        [noise(shape, order, dtype, seed + layer) for layer in range(2)] for seed in (0, 10, 10)
    )

    def token(tensor, slot):
        index = [slice(None)] * len(shape)
        index[block_axis], index[token_axis] = divmod(slot, BLOCK_TOKENS)
        return tensor[tuple(index)]

    def group(tensors):
        return Group(tensors, BLOCK_TOKENS, block_axis=block_axis, token_axis=token_axis)

    here, there = (random.Random(seed).sample(range(BLOCKS * BLOCK_TOKENS), 9) for seed in (1, 2))
    values = group(sources).read_slots([*here, SKIP])
    for source, value, wanted in zip(sources, values, expected, strict=True):
        assert [bits(row) for row in value[:-1]] == [bits(token(source, slot)) for slot in here]
        assert not any(bits(value[-1]))
        for old, new in zip(here, there, strict=True):
            token(wanted, new).copy_(token(source, old))
    group(targets).write_slots(torch.tensor([*there, SKIP]), values)
    assert [bits(target) for target in targets] == [bits(wanted) for wanted in expected]


@pytest.mark.parametrize(
    ("slots", "shapes", "message"),
    [
        ([0, 24], [(2, 9)] * 2, "no slot 24; give slots from 0 to 23"),
        ([0, -2], [(2, 9)] * 2, "no slot -2"),
        ([3, 3], [(2, 9)] * 2, "slot 3 is in the mapping twice"),
        ([0.5, 1], [(2, 9)] * 2, "whole numbers"),
        ([[0, 1]], [(2, 9)] * 2, "flat list"),
        ("01", [(2, 9)] * 2, "flat list"),
        ([0, 1], [(2, 9)], "1 values for 2 tensors"),
        ([0, 1], [(2, 9), (1, 9)], r"value 1 is .*\(1, 9\).* give a tensor of .*\(2, 9\)"),
    ],
)
def test_a_bad_write_changes_nothing(slots, shapes, message):
    layers = [torch.zeros(BLOCKS, BLOCK_TOKENS, 9) for _ in range(2)]
    with pytest.raises(ValueError, match=message):
        Group(layers, BLOCK_TOKENS, token_axis=1).write_slots(slots, [torch.ones(shape) for shape in shapes])
    assert not any(layer.any() for layer in layers)


def test_a_layout_without_a_token_axis_is_refused():
    layer = torch.zeros(BLOCKS, BLOCK_TOKENS, 9)
    for axis in (0, 2, 3, -2):
        with pytest.raises(SetupError, match=f"token_axis is {axis}, but"):
            Group([layer], BLOCK_TOKENS, token_axis=axis)
    with pytest.raises(SetupError, match="give token_axis"):
        Group([layer], BLOCK_TOKENS).read_slots([0])
    assert Group([layer], BLOCK_TOKENS, token_axis=1).read_slots([])[0].shape == (0, 9)


def test_with_blocks_of_one_token_a_slot_mapping_is_a_block_table():
    layer, slots = torch.randn(600, 2, 8), torch.randperm(600, generator=torch.Generator().manual_seed(0))
    tokens, here, there = list(range(256)), slots[:256], slots[256:512]
    with Cache(device_of(layer), memory_size="1MiB") as cache:
        shard = cache.attach(Group([layer], 1), model="by token")
        shard.store(tokens, here).result()
        assert shard.restore(tokens, there).result().tokens == 256
    assert torch.equal(layer[there], layer[here])
