import random
from array import array

import pytest
import torch

from kvhal.hal import SKIP, CopyPlan, Direction, Pages, PageTable
from kvhal.hal import plan as hal_plan

TABLE = PageTable(Pages.of(torch.zeros(4, 10, dtype=torch.uint8)))
TO_HOST, TO_DEVICE = Direction.TO_HOST, Direction.TO_DEVICE


@pytest.mark.parametrize(
    ("direction", "block_ids", "slots", "message"),
    [
        ("gather", [0], [0], "direction is 'gather'"),
        (TO_HOST, [], [0], "0 blocks do not fill 1 slots"),
        (TO_HOST, [0], [], "1 blocks do not fill 0 slots"),
        (TO_HOST, [0, 1, 2], [0, 50], "3 blocks do not fill 2 slots"),
        (TO_HOST, [0, 4], [0], "block id 4 is outside the table's 0 to 3"),
        (TO_HOST, [0, -2], [0], "block id -2"),
        (TO_HOST, [0.0], [0], "block_ids must be whole numbers"),
        (TO_HOST, [1 << 64], [0], "block_ids must be whole numbers"),
        (TO_HOST, [0], ["0"], "slot_offsets must be whole numbers"),
        (TO_DEVICE, [SKIP, 2, SKIP, 2], [0], "block 2 would be written twice"),
        (TO_DEVICE, [0], [-1], "at offset -1 is outside"),
        (TO_DEVICE, [0, 1], [0, 91], "at offset 91 is outside the host memory's 100 bytes"),
        (TO_DEVICE, [0, SKIP], [81], "a slot of 20 bytes at offset 81"),
        (TO_HOST, [0, 1], [9, 0], "the slots at 0 and 9 overlap"),
    ],
)
def test_refusals(cpu, direction, block_ids, slots, message):
    with pytest.raises(ValueError, match=message):
        CopyPlan(direction, TABLE, block_ids, cpu.allocate_host(100), slots)


def test_closed_host_memory_is_refused(cpu):
    (host := cpu.allocate_host(100)).close()
    with pytest.raises(ValueError, match="closed"):
        CopyPlan(TO_HOST, TABLE, [0], host)


def test_a_plan_may_reach_both_ends_and_counts_only_copied_bytes(cpu):
    plan = CopyPlan(TO_HOST, TABLE, [3, SKIP, 0, 3], cpu.allocate_host(40), [20, 0])
    assert (plan.blocks_per_slot, plan.slot_bytes, plan.size_bytes) == (2, 20, 30)


@pytest.mark.parametrize("kind", [list, tuple, bytes, torch.tensor])
def test_ids_may_be_any_sequence_of_whole_numbers(cpu, kind):
    ids = [0, 1, 2, 3] * 2
    assert list(CopyPlan(TO_HOST, TABLE, kind(ids), cpu.allocate_host(100)).block_ids) == ids


def test_a_plan_does_not_follow_later_changes_to_its_lists(cpu):
    plan = CopyPlan(TO_HOST, TABLE, ids := [1], cpu.allocate_host(100))
    ids[0] = 99
    assert list(plan.block_ids) == [1]


@pytest.mark.parametrize("in_c", [True, False])
def test_ids_are_checked_alike_in_c_and_in_python(monkeypatch, in_c):
    native_count, dice = hal_plan._native_count(), random.Random(0)
    monkeypatch.setattr(hal_plan, "_native_count", lambda: in_c and native_count)
    for _ in range(3000):
        ids, distinct = array("q", dice.choices(range(-2, 21), k=dice.randrange(7))), dice.random() < 0.5
        real = [block for block in ids if block != -1]
        valid = all(0 <= block < 20 for block in real) and not (distinct and len(set(real)) < len(real))
        skips = len(ids) - len(real)
        assert hal_plan.count_skips(ids, 20, distinct=distinct) == (skips if valid else None)
        assert native_count(ids.buffer_info()[0], len(ids), 20, distinct) == (skips if valid else -1)
