"""A CPU tensor's storage can move under a page table that kernels have already used."""

import pytest
import torch

from kvhal.hal import Copier, CopyPlan, Direction, Pages, PageTable, open_device
from kvhal_kernels.pieces import table_of_plan

TIMEOUT_S = 60
BLOCKS, BLOCK_BYTES = 4, 64


@pytest.fixture
def layers():
    """Their first buffers outlive a move, so a stale address gives wrong bytes and never a crash."""
    buffers = [bytearray([1]) * (BLOCKS * BLOCK_BYTES) for _ in range(3)]
    yield [torch.frombuffer(buffer, dtype=torch.uint8).view(BLOCKS, BLOCK_BYTES) for buffer in buffers]
    del buffers


def table_of(layers):
    return PageTable(pages for layer in layers for pages in Pages.of(layer))


def move(layer):
    before = layer.data_ptr()
    layer.share_memory_()
    assert layer.data_ptr() != before


@pytest.mark.parametrize("kernel", ["native", "torch"])
@pytest.mark.parametrize("direction", Direction)
@pytest.mark.parametrize("moved", [0, 2])
def test_a_copy_follows_moved_memory(layers, kernel, direction, moved):
    device = open_device("cpu")
    copier, table = Copier(device, kernel), table_of(layers)
    with device.allocate_host(table.block_bytes) as host, device.create_stream() as stream:
        plan = CopyPlan(direction, table, [1], host)
        copier.copy(plan, stream).wait(TIMEOUT_S)
        move(layers[moved])
        sides = (layers[moved][1], host.tensor.view(len(layers), BLOCK_BYTES)[moved])
        source, target = sides if direction is Direction.TO_HOST else reversed(sides)
        source.fill_(7)
        copier.copy(plan, stream).wait(TIMEOUT_S)
        assert target.tolist() == [7] * BLOCK_BYTES


def test_a_pointer_table_follows_moved_memory(layers):
    table = table_of(layers)
    plan = CopyPlan(Direction.TO_HOST, table, [1], open_device("cpu").allocate_host(table.block_bytes))
    assert layers[2].data_ptr() in table_of_plan(plan, BLOCK_BYTES).words
    move(layers[2])
    assert layers[2].data_ptr() in table_of_plan(plan, BLOCK_BYTES).words


def test_what_is_derived_from_a_table_is_built_again_only_after_a_move(layers):
    table, built = table_of(layers), []

    def build(table, label):
        built.append(label)
        return len(built)

    assert [table.cached(build, label) for label in "aaba"] == [1, 1, 2, 1]
    move(layers[1])
    assert [table.cached(build, label) for label in "aab"] == [3, 3, 4]
