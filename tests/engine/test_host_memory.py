import gc
import mmap
import random
import threading
import tracemalloc
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest

from kvhal_backends.sim import SimDevice
from tests.engine.rig import CHUNK, RECORD_BYTES, Layers, Rig, tokens_of

MIXED = (Layers(), Layers(count=3, token_bytes=150), Layers(count=1, token_bytes=160))


def pool_of(records):
    return f"{records * RECORD_BYTES}B"


def put_on_disk(device, folder, prompts, *groups):
    with Rig(device, *groups, blocks=200, disk_path=folder) as rig:
        for prompt in prompts:
            assert rig.store(prompt).tokens == len(prompt)


@pytest.mark.parametrize(
    ("groups", "records"),
    [((), 4), ((), 1), (MIXED, 20), (MIXED, 3)],
    ids=["a tenth", "one record", "three sizes, a tenth", "three sizes, the largest only"],
)
def test_a_whole_prompt_is_restored_through_a_small_full_pool(device, open_rig, tmp_path, groups, records):
    prompt = tokens_of(1, 40)
    put_on_disk(device, tmp_path, [prompt], *groups)
    rig = open_rig(device, *groups, blocks=200, disk_path=tmp_path, memory_size=pool_of(records))
    assert rig.store(tokens_of(2, 8)).tokens == 8 * CHUNK
    rig.assert_idle()
    assert rig.count("evicted_records") > 0  # The other prompt has filled the pool.
    assert rig.restore(prompt).tokens_by_tier == {"disk": len(prompt)}
    rig.assert_idle()


@pytest.mark.parametrize("records", [1, 5])
def test_a_whole_prompt_is_stored_through_a_small_pool(device, open_rig, tmp_path, records):
    rig, prompt = open_rig(device, disk_path=tmp_path, memory_size=pool_of(records)), tokens_of(1, 30)
    assert rig.store(prompt).tokens == len(prompt)
    rig.assert_idle()
    assert rig.count("written_records.disk") == 30
    assert rig.restore(prompt).tokens == len(prompt)


@pytest.mark.parametrize("records", [3, 9])
def test_concurrent_restores_share_a_small_pool(device, open_rig, tmp_path, records):
    prompts = [tokens_of(name, 8) for name in range(6)]
    put_on_disk(device, tmp_path, prompts, *MIXED)
    rig = open_rig(device, *MIXED, blocks=200, disk_path=tmp_path, memory_size=pool_of(records))
    assert [result.tokens for result in rig.restore_together(prompts)] == [8 * CHUNK] * 6
    rig.assert_idle()


def test_many_requests_for_one_prefix_read_it_once(device, open_rig, tmp_path):
    prompt = tokens_of(1, 6)
    put_on_disk(device, tmp_path, [prompt])
    rig = open_rig(device, blocks=200, disk_path=tmp_path)
    assert [result.tokens for result in rig.restore_together([prompt] * 8)] == [len(prompt)] * 8
    assert rig.count("read_bytes.disk") == 6 * RECORD_BYTES


def test_a_look_up_with_no_load_reserves_nothing(cpu, open_rig):
    rig = open_rig(cpu, memory_size=pool_of(4))
    rig.store(tokens_of(1, 4))
    assert (rig.shard.lookup(tokens_of(1, 4)), rig.count("pool_leased_bytes")) == (4 * CHUNK, 0)
    assert rig.store(tokens_of(2, 4)).tokens == 4 * CHUNK


def test_a_promised_hit_that_was_evicted_stops_short(device, open_rig):
    rig, prompt = open_rig(device, memory_size=pool_of(6)), tokens_of(1, 5)
    rig.store(prompt)
    assert rig.shard.lookup(prompt) == 5 * CHUNK
    rig.store(tokens_of(2, 3))
    result = rig.restore(prompt)
    assert (result.tokens, result.failure, result.failed_at) == (3 * CHUNK, "missing", 3 * CHUNK)
    assert rig.count("failed_restores.missing") == 1


def test_a_pool_turned_over_many_times_keeps_memory_flat(cpu, open_rig, tmp_path):
    rig = open_rig(cpu, blocks=16, memory_size=pool_of(6), disk_path=tmp_path, disk_size="2MiB")

    def traced_bytes_after(names):
        for name in names:
            assert rig.store(tokens_of(name, 4)).tokens == rig.restore(tokens_of(name, 4)).tokens == 4 * CHUNK
        rig.assert_idle()
        gc.collect()
        snapshot = tracemalloc.take_snapshot().filter_traces([tracemalloc.Filter(True, "*/kvhal*/*")])
        return sum(trace.size for trace in snapshot.traces)

    tracemalloc.start()
    try:
        warm = traced_bytes_after(range(35))
        # The disk's list of victims comes and goes; 100 bytes left behind by each record would show.
        assert traced_bytes_after(range(35, 135)) - warm < 30_000
    finally:
        tracemalloc.stop()
    assert rig.count("evicted_records") >= 135 * 4 - 6


@pytest.mark.parametrize("seed", range(2))
def test_stores_and_restores_at_once_never_give_wrong_bytes(cpu, open_rig, tmp_path, seed):
    cache = open_rig(cpu, memory_size=pool_of(12), disk_path=tmp_path, disk_size="2MiB").cache
    rigs = [Rig(cpu, *MIXED[:2], blocks=32, cache=cache) for _ in range(4)]

    def serve(number):
        chance, rig, restored = random.Random(4 * seed + number), rigs[number], 0
        for _ in range(25):
            prompt = tokens_of(chance.randrange(10), chance.randint(1, 8))
            restored += rig.restore(prompt).tokens
            rig.store(prompt)
        return restored

    with ThreadPoolExecutor(4) as pool:
        assert all(pool.map(serve, range(4)))
    rigs[0].assert_idle()
    assert rigs[0].count("restored_tokens.disk") > 0
    assert rigs[0].count("corrupt_records.disk") == rigs[0].count("tier_errors.disk") == 0


def test_a_prompt_stored_in_steps_loses_its_end_before_its_start(device, open_rig):
    rig, prompt = open_rig(device, memory_size=pool_of(9)), tokens_of(1, 9)
    for chunks in (3, 6, 9):
        assert rig.store(prompt[: chunks * CHUNK]).tokens == 3 * CHUNK
    for name in range(2, 9):
        rig.store(tokens_of(name, 1))
        assert rig.shard.lookup(prompt) == (10 - name) * CHUNK


def test_a_prefix_served_from_the_device_counts_as_used(cpu, open_rig):
    rig, older, newer = open_rig(cpu, memory_size=pool_of(4)), tokens_of(1, 2), tokens_of(2, 2)
    rig.store(older)
    rig.store(newer)
    assert rig.restore(older, start_token=len(older)).size_bytes == 0
    rig.store(tokens_of(3, 2))
    assert (rig.shard.lookup(older), rig.shard.lookup(newer)) == (2 * CHUNK, 0)


def test_a_prompt_larger_than_memory_keeps_its_start(device, open_rig):
    rig, prompt = open_rig(device, memory_size=pool_of(5)), tokens_of(1, 12)
    result = rig.store(prompt)
    assert (result.tokens, result.failure, result.failed_at) == (5 * CHUNK, "no_room", 5 * CHUNK)
    assert rig.count("dropped_tokens.no_room") == 7 * CHUNK
    assert rig.shard.lookup(prompt) == rig.restore(prompt).tokens == 5 * CHUNK


def test_a_pool_that_the_driver_refuses_whole_is_pinned_in_segments(open_rig):
    device = SimDevice()
    device.faults.largest_pin_bytes = 1 << 20
    rig, prompt = open_rig(device, Layers(token_bytes=1500), blocks=32, memory_size="3MiB"), tokens_of(1, 8)
    assert sum(device.pinned.values()) == 3 << 20
    for name in range(1, 5):
        assert rig.store([name, *prompt[1:]]).tokens == rig.restore([name, *prompt[1:]]).tokens == len(prompt)


def test_close_gives_back_the_memory_and_the_threads(cpu, tmp_path):
    def resident_bytes():
        return int(Path("/proc/self/statm").read_text().split()[1]) * mmap.PAGESIZE

    before = set(threading.enumerate())
    with Rig(cpu, memory_size="64MiB", disk_path=tmp_path) as rig:
        rig.store(tokens_of(1, 2))
        rig.restore(tokens_of(1, 2))
        while_open = resident_bytes()
    assert while_open - resident_bytes() > 48 << 20
    for thread in set(threading.enumerate()) - before:
        thread.join(10)
        assert not thread.is_alive(), thread.name
