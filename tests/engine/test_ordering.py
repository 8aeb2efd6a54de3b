"""Copies overlap computation. On the simulated device, a missing wait always gives wrong bytes."""

import concurrent.futures

import pytest
import torch

from kvhal_backends.sim import SimStream
from tests.engine.rig import CHUNK, WAIT_S, Layers, Rig, tokens_of

PROMPT = tokens_of(1, 4)


@pytest.fixture(params=[True, False], ids=["as it is", "with the wait removed"])
def waits(request):
    return request.param


def remove_waits_unless(waits, patch):
    if not waits:
        patch.setattr(SimStream, "_wait", lambda *_: None)


def test_a_save_waits_for_the_work_that_writes_its_blocks(sim, open_rig, monkeypatch, waits):
    rig = open_rig(sim)
    with monkeypatch.context() as patch:
        remove_waits_unless(waits, patch)
        assert rig.store(PROMPT).tokens == len(PROMPT)
    rig.wipe()
    tables = rig.allocate(PROMPT)
    assert rig.holds([(PROMPT, tables, rig.shard.restore(PROMPT, tables).result())]) is waits


def test_a_load_waits_for_the_work_that_reads_its_blocks(sim, open_rig, monkeypatch, waits):
    rig = open_rig(sim)
    rig.store(PROMPT)
    rig.wipe()
    before, read = rig.download(), torch.empty_like(rig.image)
    sim.current_stream().copy(read, rig.memory)
    remove_waits_unless(waits, monkeypatch)
    assert rig.shard.restore(PROMPT, rig.allocate(PROMPT)).result().tokens == len(PROMPT)
    sim.current_stream().synchronize()
    assert torch.equal(read, before) is waits


def test_no_group_is_saved_from_a_computation_that_failed(sim, open_rig):
    rig = open_rig(sim, Layers(), Layers(count=1))
    sim.current_stream().submit(lambda: 1 / 0)
    failed = rig.store(PROMPT)
    assert (failed.tokens, failed.failure, rig.count("pool_used_bytes")) == (0, "device_error", 0)
    assert rig.store(PROMPT).tokens == rig.restore(PROMPT).tokens == len(PROMPT)


def test_a_failed_computation_does_not_fail_a_later_save(sim, open_rig):
    rig = open_rig(sim)
    rig.store(PROMPT)
    sim.current_stream().submit(lambda: 1 / 0)
    assert rig.store(PROMPT).tokens == 0  # All of it is there, so nothing is copied.
    assert rig.store(tokens_of(2, 4)).tokens == 4 * CHUNK


def test_a_failed_save_is_never_visible_and_can_be_made_afresh(sim, open_rig):
    rig = open_rig(sim, Layers(), Layers(count=1))
    sim.faults.failing_work = 1
    failed = rig.store(PROMPT)
    assert (failed.tokens, failed.failure, failed.failed_at) == (0, "device_error", 0)
    assert (rig.shard.lookup(PROMPT), rig.count("dropped_tokens.device_error")) == (0, len(PROMPT))
    assert rig.store(PROMPT).tokens == rig.restore(PROMPT).tokens == len(PROMPT)
    rig.assert_idle()


@pytest.mark.parametrize("tier", ["memory", "disk"])
def test_a_failed_copy_is_reported_only_once_nothing_can_write(sim, open_rig, tmp_path, tier):
    groups, prompt = (Layers(), Layers(count=1)), tokens_of(1, 12)
    rig = open_rig(sim, *groups, disk_path=tmp_path)
    rig.store(prompt)
    if tier == "disk":
        rig.cache.close()
        rig = open_rig(sim, *groups, disk_path=tmp_path)
    streams, create = [], sim.create_stream
    sim.create_stream = lambda **options: streams.append(create(**options)) or streams[-1]
    sim.faults.failing_work = 1
    result = rig.restore(prompt)
    assert (result.tokens, result.failure) == (0, "device_error")
    assert [len(stream.steps) for stream in streams] == [0]
    assert rig.restore(prompt).tokens == len(prompt)
    rig.assert_idle()


def test_the_time_out_does_not_cut_off_a_device_copy(sim, open_rig, caplog):
    rig = open_rig(sim, timeout="10ms")
    rig.store(PROMPT)
    tables = rig.allocate(PROMPT)
    with sim.stalled():
        future = rig.shard.restore(PROMPT, tables)
        assert not concurrent.futures.wait([future], 0.15).done
    assert future.result(WAIT_S).tokens == len(PROMPT)
    assert rig.holds([(PROMPT, tables, future.result())])
    assert "overdue" in caplog.text


def test_close_finishes_what_was_started(sim, open_rig, tmp_path):
    with Rig(sim, disk_path=tmp_path) as rig:
        future = rig.shard.store(PROMPT, rig.compute(PROMPT))
    assert future.result(0).tokens == len(PROMPT)
    assert sim.pinned == {}
    assert open_rig(sim, disk_path=tmp_path).restore(PROMPT).tokens_by_tier == {"disk": len(PROMPT)}
