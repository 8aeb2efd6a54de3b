import math

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from kvhal.hal import Pages, PageTable


def offsets_of(parts, block):
    return [
        pages.offset + block * pages.block_stride + run * pages.inner_stride + byte
        for pages in parts
        for run in range(pages.repeat)
        for byte in range(pages.run_bytes)
    ]


@st.composite
def views(draw):
    """A function that slices and permutes a flat tensor, and that tensor's length."""
    shape = draw(st.lists(st.integers(1, 5), min_size=1, max_size=5))
    cuts = []
    for size in shape:
        start = draw(st.integers(0, size - 1))
        some = slice(start, draw(st.integers(start + 1, size)), draw(st.integers(1, 2)))
        cuts.append(draw(st.sampled_from([slice(None), some])))
    order, lead = draw(st.permutations(range(len(shape)))), draw(st.integers(0, 3))
    return lambda flat: flat[lead:].view(shape)[tuple(cuts)].permute(order), lead + math.prod(shape)


@given(views(), st.sampled_from([torch.uint8, torch.bfloat16, torch.float32]), st.data())
def test_pages_name_the_bytes_that_torch_indexes_in_memory_order(drawn, dtype, data):
    view, length = drawn
    tensor, elements = view(torch.zeros(length, dtype=dtype)), view(torch.arange(length))
    axis, width = data.draw(st.integers(0, tensor.dim() - 1)), tensor.element_size()
    parts = Pages.of(tensor, axis)
    table = PageTable(parts)
    assert table.blocks == tensor.shape[axis]
    assert table.block_bytes == tensor.nbytes // table.blocks
    assert {pages.memory.data_ptr() for pages in parts} == {tensor.untyped_storage().data_ptr()}
    for block in range(table.blocks):
        indexed = sorted(elements.select(axis, block).flatten().tolist())
        expected = [element * width + byte for element in indexed for byte in range(width)]
        assert offsets_of(parts, block) == offsets_of(table.pages, block) == expected


def test_a_contiguous_block_is_one_run_whatever_the_order_of_its_axes():
    [pages] = Pages.of(torch.zeros(7, 4, 3, 8, dtype=torch.float16).permute(0, 2, 1, 3))
    assert (pages.blocks, pages.block_stride, pages.run_bytes, pages.repeat) == (7, 192, 192, 1)


def test_an_axis_outside_the_blocks_becomes_the_repeat():
    [pages] = Pages.of(torch.zeros(2, 7, 16, dtype=torch.float16), block_axis=1)
    assert (pages.run_bytes, pages.repeat, pages.inner_stride) == (32, 2, 224)


@pytest.mark.parametrize(
    ("tensor", "axis", "message"),
    [
        (torch.zeros(4, 2), 2, "no blocks on axis 2"),
        (torch.zeros(4, 2), -1, "no blocks on axis -1"),
        (torch.zeros(0, 2), 0, "no blocks"),
        (torch.zeros(()), 0, "no blocks"),
        (torch.zeros(1, 2).expand(4, 2), 0, "some bytes twice"),
        (torch.zeros(8).unfold(0, 4, 2), 0, "some bytes twice"),
    ],
)
def test_a_tensor_without_distinct_blocks_is_refused(tensor, axis, message):
    with pytest.raises(ValueError, match=message):
        Pages.of(tensor, axis)


@pytest.mark.parametrize(
    ("figures", "message"),
    [
        ((1, 4, 16, 16), "ends at byte 65 of a memory of 64"),
        ((0, 4, 8, 16), "overlap"),
        ((0, 2, 32, 8, 2, 4), "overlap"),
        ((0, 2, 16, 8, 2, 16), "overlap"),
        ((0, 0, 16, 16), "positive"),
        ((0, 4, 16, 0), "positive"),
        ((-1, 4, 16, 8), "not negative"),
        ((0, 4, 16.0, 16), "whole numbers"),
        ((0, 1, 1 << 63, 16), "64 bits"),
    ],
)
def test_impossible_pages_are_refused(figures, message):
    with pytest.raises(ValueError, match=message):
        Pages(torch.zeros(64, dtype=torch.uint8), *figures)


@pytest.mark.parametrize("memory", [torch.zeros(64), torch.zeros(8, 8).byte(), torch.zeros(128).byte()[::2]])
def test_memory_must_be_flat_bytes(memory):
    with pytest.raises(ValueError, match="give flat bytes"):
        Pages(memory, 0, 1, 1, 1)


def test_a_table_joins_pages_that_continue_each_other():
    layers = torch.zeros(5, 3, 16, dtype=torch.uint8).unbind(1)
    table = PageTable(pages for layer in layers for pages in Pages.of(layer))
    assert [(pages.block_stride, pages.run_bytes) for pages in table.pages] == [(48, 48)]


@pytest.mark.parametrize(
    "second",
    [(17, 4, 64, 16), (16, 3, 64, 16), (16, 4, 80, 16), (16, 4, 64, 8, 2, 8), (16, 4, 64, 49)],
    ids=["gap", "fewer blocks", "other stride", "repeats", "into the next block"],
)
def test_a_table_keeps_other_pages_apart(second):
    memory = torch.zeros(512, dtype=torch.uint8)
    table = PageTable([Pages(memory, 0, 4, 64, 16), Pages(memory, *second)])
    assert (table.starts, table.blocks) == ((0, 16), second[1])


def test_a_table_never_joins_two_allocations():
    first, second = (Pages(torch.zeros(256, dtype=torch.uint8), offset, 4, 64, 16) for offset in (0, 16))
    assert len(PageTable([first, second]).pages) == 2


def test_a_table_needs_pages_of_one_device():
    here, there = (
        Pages(torch.zeros(8, dtype=torch.uint8, device=name), 0, 1, 8, 8) for name in ("cpu", "meta")
    )
    for pages, message in (
        ([], "at least one"),
        ([[here]], "cannot hold a list"),
        ([here, there], "each device"),
    ):
        with pytest.raises(ValueError, match=message):
            PageTable(pages)
